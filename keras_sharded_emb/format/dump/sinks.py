"""Where a writer's bytes go: the interface, and its form for a local folder."""

import collections
import contextlib
import os
from collections.abc import Callable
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
PENDING_CALLS = 32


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
        # The size and the task of each call in the background, oldest first.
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
            while sum(size for size, _ in self._pending) >= PENDING_BYTES:
                self._wait_for_oldest()
            self._submit(len(data), files.write_through, descriptor, data, offset)

    def finish(self, descriptor: int) -> None:
        """Syncs and closes a file, in the background if writes are still under way there."""
        # Many small files must not pile up open behind one large write.
        while len(self._pending) >= PENDING_CALLS:
            self._wait_for_oldest()
        if self._pending:
            self._submit(0, self._sync_and_close, descriptor)
        else:
            self._sync_and_close(descriptor)

    def flush(self) -> None:
        """Waits for the work in the background, and raises its first error."""
        while self._pending:
            self._wait_for_oldest()

    def close(self) -> None:
        """Ends the writing thread, and closes the files that a failure has left unfinished."""
        self._thread.close()
        for descriptor in self._open:
            with contextlib.suppress(OSError):
                os.close(descriptor)

    def _submit(self, size: int, function: Callable[..., None], *arguments: object) -> None:
        """Queues a call for the writing thread, which holds on to `size` bytes until it ends."""
        with background.uninterrupted():
            self._pending.append((size, self._thread.submit(function, *arguments)))

    def _wait_for_oldest(self) -> None:
        _, task = self._pending.popleft()
        task.result()

    def _sync_and_close(self, descriptor: int) -> None:
        # Each rank syncs its own files: on a network file system no other host can.
        os.fsync(descriptor)
        self._open.remove(descriptor)
        os.close(descriptor)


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
