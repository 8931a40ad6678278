"""Streams arrays and pieces into a dump folder, with their checksums."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from keras_sharded_emb.dump import files
from keras_sharded_emb.dump import manifest as spec
from keras_sharded_emb.dump.checksums import crc32
from keras_sharded_emb.dump.manifest import File, Manifest, Piece, StoredColumn, little_endian
from keras_sharded_emb.dump.parsing import MAX_JSON_BYTES, parse_manifest
from keras_sharded_emb.specs.texts import TEXT, join_texts

Chunk = tuple[range | np.ndarray, dict[str, np.ndarray]]

# Below this, handing a write to another thread costs more than it overlaps.
BACKGROUND_BYTES = 1 << 20


class DumpWriter:
    """One process's share of a save. Use it in a `with` block.

    Files are named by the save, the process and a counter, never by a table's name. They are
    durable once the folder is committed. With `overlaps`, a second thread does the writing.
    """

    def __init__(self, folder: Path, save_id: str, rank: int = 0, overlaps: bool = True) -> None:
        self.folder, self._overlaps = folder, overlaps
        self._names = (f"{save_id}-{rank}-{number}.npy" for number in itertools.count())
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._open: set[int] = set()

    def __enter__(self) -> "DumpWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
        for descriptor in self._open:
            with contextlib.suppress(OSError):
                os.close(descriptor)

    def write_array(self, values: np.ndarray) -> File:
        stream = _ArrayStream(self, values.dtype.name)
        stream.append(values)
        return stream.finish(values.shape)

    def write_piece(
        self, columns: Mapping[str, StoredColumn], chunks: Iterable[Chunk], ids: range | None = None
    ) -> list[Piece]:
        """Writes the rows of `ids`, or without it ascending keys. No rows give no piece."""
        stream = PieceStream(self, columns, ids)
        for chunk in chunks:
            stream.append(*chunk)
        return stream.finish()

    def create(self) -> tuple[str, int]:
        name = next(self._names)
        descriptor = files.create(self.folder / name)
        self._open.add(descriptor)
        return name, descriptor

    def write(self, descriptor: int, data: memoryview, offset: int) -> None:
        """Starts a write that overlaps the caller's checksum and its fetch of the next chunk."""
        self._wait()
        if len(data) < BACKGROUND_BYTES:
            files.write_all(descriptor, data, offset)
        elif not self._overlaps:
            files.write_through(descriptor, data, offset)
        else:
            self._pending = self._thread.submit(files.write_through, descriptor, data, offset)

    def close(self, descriptor: int) -> None:
        self._wait()
        # Each rank syncs its own files: on a network file system no other host can.
        os.fsync(descriptor)
        self._open.remove(descriptor)
        os.close(descriptor)

    def _wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()


class PieceStream:
    """The files of one piece, created when its first rows arrive."""

    def __init__(
        self, writer: DumpWriter, columns: Mapping[str, StoredColumn], ids: range | None
    ) -> None:
        self._writer, self._columns, self._ids = writer, columns, ids
        self._streams: dict[str, _ArrayStream] = {}
        self._keys: _ArrayStream | None = None
        self._texts: _ArrayStream | None = None
        self._last_key: int | None = None
        self._size = 0

    def append(self, ids: range | np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        if not len(ids):
            return
        if not self._size:
            for name, column in self._columns.items():
                self._streams[name] = _ArrayStream(self._writer, column.file_dtype)
            if TEXT in self._columns:
                self._texts = _ArrayStream(self._writer, "uint8")
            if self._ids is None:
                self._keys = _ArrayStream(self._writer, "int64")
        if self._keys is not None:
            keys = np.asarray(ids, np.int64)
            follows = self._last_key is None or self._last_key < keys[0]
            if not follows or (keys[1:] <= keys[:-1]).any():
                raise ValueError("The keys of a piece must be distinct and ascending.")
            self._last_key = int(keys[-1])
            self._keys.append(keys)
        for name, stream in self._streams.items():
            if values[name].shape != (len(ids), self._columns[name].width):
                raise ValueError(f"Column {name} has shape {values[name].shape} in a chunk.")
            if name == TEXT and self._texts is not None:
                data, ends = join_texts(values[name])
                stream.append(ends + self._texts.written)
                self._texts.append(data)
            else:
                stream.append(values[name])
        self._size += len(ids)

    def finish(self) -> list[Piece]:
        if not self._size:
            return []
        files = {
            name: stream.finish((self._size, self._columns[name].width))
            for name, stream in self._streams.items()
        }
        keys = None if self._keys is None else self._keys.finish((self._size,))
        texts = None if self._texts is None else self._texts.finish((self._texts.written,))
        ids = self._ids or range(0)
        return [Piece(self._size, files, keys, ids.start, ids.step, texts)]


class _ArrayStream:
    def __init__(self, writer: DumpWriter, dtype: str) -> None:
        self._writer, self._dtype = writer, dtype
        self._name, self._descriptor = writer.create()
        self._checksums: list[int] = []
        self.written = 0

    def append(self, values: np.ndarray) -> None:
        flat = np.ascontiguousarray(values, little_endian(self._dtype)).reshape(-1)
        data = flat.view(np.uint8).data
        self._writer.write(self._descriptor, data, spec.HEADER_BYTES + self.written)
        while len(data):
            filled = self.written % spec.BLOCK_BYTES
            if not filled:
                self._checksums.append(0)
            part, data = data[: spec.BLOCK_BYTES - filled], data[spec.BLOCK_BYTES - filled :]
            self._checksums[-1] = crc32(part, self._checksums[-1])
            self.written += len(part)

    def finish(self, shape: tuple[int, ...]) -> File:
        file = File(self._name, self._dtype, shape, tuple(self._checksums))
        self._writer.write(self._descriptor, memoryview(file.header), 0)
        self._writer.close(self._descriptor)
        return file


def carry_over(kept: Iterable[File], source: Path, destination: Path) -> None:
    """Gives a new dump the files that it keeps from an earlier one, by hard link if possible."""
    for file in kept:
        files.link_or_copy(source / file.name, destination / file.name)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    path = folder / spec.MANIFEST_NAME
    text = manifest.to_json()
    # A save that could not be read back must fail now, while the earlier one still exists.
    if len(text) > MAX_JSON_BYTES:
        raise ValueError(
            f"{path} would have {len(text):,} bytes, and readers take {MAX_JSON_BYTES:,}. Use "
            "fewer shards, or fewer tables in one model."
        )
    parse_manifest(json.loads(text), path)
    path.write_text(text, encoding="ascii")
