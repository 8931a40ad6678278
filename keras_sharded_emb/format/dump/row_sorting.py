"""Sorts rows by their keys in bounded memory, through scratch files. It needs Linux."""

import contextlib
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from keras_sharded_emb.format.dump import files, sorting
from keras_sharded_emb.format.dump.arrays import FileArray, as_array, take_strings
from keras_sharded_emb.format.dump.manifest import StoredColumn
from keras_sharded_emb.format.dump.writer import Chunk
from keras_sharded_emb.format.specs.string_keys import STRING_KEY_COLUMN, join_strings


def sort_rows(
    chunks: Iterable[Chunk], columns: Mapping[str, StoredColumn], batch_rows: int, scratch: Path
) -> Iterator[Chunk]:
    """Yields rows with distinct keys in ascending order, once it has taken in all of them.

    The scratch files are read in long stretches if the chunks form a few runs of ascending keys.

    Args:
        columns: The type and width of each column of the chunks.
        batch_rows: How many rows to put in order in memory at a time.
        scratch: The folder for the scratch files, which have no names.
    """
    with contextlib.ExitStack() as stack, files.naming(scratch):

        def new_file() -> IO[bytes]:
            return stack.enter_context(tempfile.TemporaryFile(dir=scratch))

        arrays = {
            name: _ScratchArray(new_file(), column.file_dtype, column.width)
            for name, column in columns.items()
        }
        string_bytes = _ScratchArray(new_file(), "uint8")
        if STRING_KEY_COLUMN in arrays:
            # The column has the offset at which each string starts, and then the end of the last.
            arrays[STRING_KEY_COLUMN].append(np.zeros((1, 1), np.int64))

        def store(chunk: Chunk) -> tuple[np.ndarray]:
            """Appends a chunk's values to the scratch files, and returns its keys."""
            keys, values = chunk
            for name, array in arrays.items():
                if name == STRING_KEY_COLUMN:
                    data, ends = join_strings(values[name])
                    array.append(ends + string_bytes.length)
                    string_bytes.append(data)
                else:
                    array.append(values[name])
            return (as_array(keys),)

        def take(name: str, positions: np.ndarray) -> np.ndarray:
            """Returns a column's values for the rows that came in at `positions`."""
            array = arrays[name].stored()
            if name != STRING_KEY_COLUMN:
                return array.take(positions)
            starts = array.take(positions)[:, 0]
            ends = array.take(positions + 1)[:, 0]
            return take_strings(string_bytes.stored(), starts, ends)[:, None]

        key_runs = (keys for (keys,) in _in_batches(map(store, chunks), sorting.RUN_KEYS))
        for keys, positions in _in_batches(sorting.sort_keys(key_runs, scratch), batch_rows):
            yield keys, {name: take(name, positions) for name in columns}


class _ScratchArray:
    """An array in a temporary file, which grows at its end. It has `length` rows."""

    def __init__(self, file: IO[bytes], dtype: str, *row_shape: int) -> None:
        self._file = file
        self._dtype = np.dtype(dtype)
        self._row_shape = row_shape
        self.length = 0

    def append(self, rows: np.ndarray) -> None:
        data = np.ascontiguousarray(rows, self._dtype).reshape(-1).view(np.uint8).data
        offset = self.length * math.prod(self._row_shape) * self._dtype.itemsize
        files.write_through(self._file.fileno(), data, offset)
        self.length += len(rows)

    def stored(self) -> FileArray:
        """Returns a reader of the rows so far."""
        # The file has no name of its own.
        path = Path(f"/proc/self/fd/{self._file.fileno()}")
        shape = (self.length, *self._row_shape)
        return FileArray(path, 0, self._dtype, shape, follow_links=True)


def _in_batches(
    chunks: Iterable[tuple[np.ndarray, ...]], length: int
) -> Iterator[tuple[np.ndarray, ...]]:
    """Joins and cuts tuples of equally long arrays, so that all but the last have `length`."""
    waiting: list[tuple[np.ndarray, ...]] = []
    count = 0
    for chunk in chunks:
        start = 0
        while start < len(chunk[0]):
            stop = min(start + length - count, len(chunk[0]))
            waiting.append(tuple(array[start:stop] for array in chunk))
            count += stop - start
            start = stop
            if count == length:
                yield tuple(map(np.concatenate, zip(*waiting, strict=True)))
                waiting = []
                count = 0
    if waiting:
        yield tuple(map(np.concatenate, zip(*waiting, strict=True)))
