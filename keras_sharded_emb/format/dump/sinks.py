"""Where a writer's bytes go: the interface, and its form for a local folder."""

import collections
import contextlib
import os
from pathlib import Path
from typing import Protocol

from keras_sharded_emb import background
from keras_sharded_emb.format.dump import files
from keras_sharded_emb.format.dump.arrays import CHUNK_BYTES
from keras_sharded_emb.format.dump.manifest import HEADER_BYTES

# Below this, handing a write to another thread costs more than it overlaps.
BACKGROUND_BYTES = 1 << 20
# Enough for all columns of a chunk, so that the caller can go on to fetch the next one.
PENDING_BYTES = 2 * CHUNK_BYTES


class Sink(Protocol):
    """One file. Its header comes last, since it holds the number of rows."""

    def write(self, data: memoryview) -> None:
        """Appends bytes after the header. They must not change until the sinks are flushed."""

    def finish(self, header: bytes) -> None:
        """Writes the header, and ends the file."""


class Sinks(Protocol):
    """Where one writer's files go: a local folder, or a folder in a bucket."""

    def create(self, name: str) -> Sink:
        """Begins a new file of this name."""

    def flush(self) -> None:
        """Returns once every finished file is durable."""

    def close(self) -> None:
        """Lets go of everything, also after a failure."""


class FileSinks:
    """Writes files to a local folder. `Sinks` describes `create`, `flush` and `close`.

    With `overlaps`, a second thread writes while the caller fetches the next chunk.
    """

    def __init__(self, folder: Path, overlaps: bool = True) -> None:
        """With `overlaps`, large writes to `folder` run in a thread while the caller goes on."""
        self._folder = folder
        self._overlaps = overlaps
        self._thread = background.Pool(1, "writer")
        # The size and the task of each write in the background, oldest first.
        self._pending: collections.deque[tuple[int, background.Task[None]]] = collections.deque()
        # The descriptors of the unfinished files.
        self._open: set[int] = set()

    def create(self, name: str) -> Sink:
        descriptor = files.create(self._folder / name)
        self._open.add(descriptor)
        return _FileSink(self, descriptor)

    def write(self, descriptor: int, data: memoryview, offset: int) -> None:
        """Writes `data` at `offset`, perhaps in the background."""
        if len(data) < BACKGROUND_BYTES:
            files.write_all(descriptor, data, offset)
        elif not self._overlaps:
            files.write_through(descriptor, data, offset)
        else:
            self._wait_until_pending(PENDING_BYTES - len(data))
            with background.uninterrupted():
                task = self._thread.submit(files.write_through, descriptor, data, offset)
                self._pending.append((len(data), task))

    def finish(self, descriptor: int) -> None:
        """Waits for all writes, and then syncs and closes the file."""
        self.flush()
        # Each rank syncs its own files: on a network file system no other host can.
        os.fsync(descriptor)
        self._open.remove(descriptor)
        os.close(descriptor)

    def flush(self) -> None:
        """Waits for the writes in the background, and raises the first one's error."""
        self._wait_until_pending(0)

    def close(self) -> None:
        """Ends the writing thread, and closes the files that a failure has left unfinished."""
        self._thread.close()
        for descriptor in self._open:
            with contextlib.suppress(OSError):
                os.close(descriptor)

    def _wait_until_pending(self, most_bytes: int) -> None:
        """Waits for the oldest writes until at most `most_bytes` are left, and raises any error."""
        while self._pending and sum(size for size, _ in self._pending) > most_bytes:
            _, task = self._pending.popleft()
            task.result()


class _FileSink:
    """The `Sink` for one local file, which keeps track of where the next bytes go."""

    def __init__(self, sinks: FileSinks, descriptor: int) -> None:
        """Starts after the room for the header. `sinks` does the writing, for all its files."""
        self._sinks = sinks
        self._descriptor = descriptor
        self._offset = HEADER_BYTES

    def write(self, data: memoryview) -> None:
        self._sinks.write(self._descriptor, data, self._offset)
        self._offset += len(data)

    def finish(self, header: bytes) -> None:
        """Writes the header into the room left for it, and syncs and closes the file."""
        self._sinks.write(self._descriptor, memoryview(header), 0)
        self._sinks.finish(self._descriptor)
