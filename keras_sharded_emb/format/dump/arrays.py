"""Reads arrays that lie in files, a window at a time or through one lasting memory map."""

import abc
import itertools
import math
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from keras_sharded_emb.format.dump.errors import DumpError
from keras_sharded_emb.format.dump.files import map_file, open_regular
from keras_sharded_emb.format.specs.string_keys import cut_strings

CHUNK_BYTES = 8 << 20
# Mapped pages count as the process's memory, so streaming never maps more than this at once.
WINDOW_BYTES = 32 << 20
SMALL_BYTES = 32 << 10


def spans(count: int, row_bytes: int, limit: int | None = None) -> Iterator[tuple[int, int]]:
    """Cuts `count` rows into (start, stop) spans of `limit` bytes, by default `CHUNK_BYTES`."""
    step = max(1, (limit or CHUNK_BYTES) // max(row_bytes, 1))
    for start in range(0, count, step):
        yield start, min(start + step, count)


def as_array(ids: range | np.ndarray) -> np.ndarray:
    """Returns a range of ids as an int64 array, and an array as it is."""
    if isinstance(ids, range):
        return np.arange(ids.start, ids.stop, ids.step, dtype=np.int64)
    return ids


def as_records(rows: np.ndarray) -> np.ndarray:
    """Returns a 1-D view with one opaque item per row, which NumPy copies and compares whole."""
    return rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]


def indices_by_value(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each number in `values`, ascending, with the ascending indices at which it occurs.

    The numbers must not be negative.
    """
    if not len(values):
        return
    # NumPy sorts integers of up to 16 bits in linear time.
    narrow = values.astype(np.min_scalar_type(values.max()))
    order = np.argsort(narrow, kind="stable")
    ascending = narrow[order]
    starts = np.flatnonzero(ascending[1:] != ascending[:-1]) + 1
    for start, stop in itertools.pairwise([0, *starts.tolist(), len(values)]):
        yield int(ascending[start]), order[start:stop]


class WindowedArray(abc.ABC):
    """An array that may be larger than memory."""

    dtype: np.dtype
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @abc.abstractmethod
    def window(self, start: int, stop: int, *, populate: bool = False) -> np.ndarray:
        """Returns rows `start` to `stop`, read-only. `populate` says that all will be read."""

    @abc.abstractmethod
    def bisect(self, key: int) -> int:
        """Returns where one key would go in this ascending 1-D array."""

    def spans(self, rows: range) -> Iterator[tuple[int, int]]:
        """Cuts evenly spaced `rows` into (start, stop) spans, each small enough to read at once."""
        return spans(len(rows), self.row_bytes * rows.step)

    def take(self, positions: np.ndarray) -> np.ndarray:
        """Returns the rows at `positions`, which it reads in order, `WINDOW_BYTES` at a time."""
        rows_per_window = max(1, WINDOW_BYTES // self.row_bytes)
        if len(positions):
            first = int(positions.min())
            last = int(positions.max())
            if last - first < rows_per_window:
                return self.window(first, last + 1).take(positions - first, axis=0)
        result = np.empty((len(positions), *self.shape[1:]), self.dtype)
        order = np.argsort(positions, kind="stable")
        ascending = positions[order]
        done = 0
        while done < len(ascending):
            start = int(ascending[done])
            end = int(np.searchsorted(ascending, start + rows_per_window))
            rows = self.window(start, int(ascending[end - 1]) + 1)
            result[order[done:end]] = rows.take(ascending[done:end] - start, axis=0)
            done = end
        return result

    def searchsorted(self, keys: np.ndarray) -> np.ndarray:
        """Returns where `keys` would go in this ascending 1-D array, a window at a time."""
        order = np.argsort(keys, kind="stable")
        ascending = keys[order]
        positions = np.full(len(keys), len(self), np.int64)
        done = 0
        while done < len(ascending):
            start = self.bisect(ascending[done])
            if start >= len(self):
                break
            window = self.window(start, min(start + WINDOW_BYTES // self.row_bytes, len(self)))
            end = max(done + 1, int(ascending.searchsorted(window[-1], "right")))
            positions[order[done:end]] = start + window.searchsorted(ascending[done:end])
            done = end
        return positions


@dataclass(frozen=True)
class FileArray(WindowedArray):
    """A row-major array at `offset` in a file. It holds no descriptor and no memory."""

    path: Path
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    follow_links: bool = False
    folder_descriptor: int | None = None

    def open(self) -> BinaryIO:
        """Opens the file to read, in the open folder `folder_descriptor` if there is one."""
        return open_regular(
            self.path, follow_links=self.follow_links, folder_descriptor=self.folder_descriptor
        )

    def window(self, start: int, stop: int, *, populate: bool = False) -> np.ndarray:
        """Returns read-only rows `start` to `stop`, mapped for as long as the result lives.

        With `populate`, all their pages are read in at once.
        """
        shape = (stop - start, *self.shape[1:])
        if not math.prod(shape):
            return np.empty(shape, self.dtype)
        start_byte = self.offset + start * self.row_bytes
        stop_byte = self.offset + stop * self.row_bytes
        # A map must start at a page boundary.
        skip = start_byte % mmap.ALLOCATIONGRANULARITY
        flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if populate else 0)
        with self.open() as file:
            if os.fstat(file.fileno()).st_size < stop_byte:
                raise DumpError(f"{self.path} is cut short. Copy it again.")
            mapped = mmap.mmap(
                file.fileno(),
                stop_byte - start_byte + skip,
                flags,
                mmap.PROT_READ,
                offset=start_byte - skip,
            )
        return np.ndarray(shape, self.dtype, mapped, skip)

    def bisect(self, key: int) -> int:
        """Returns where `key` would go in this ascending 1-D array."""
        return int(self.window(0, len(self)).searchsorted(key))


class MappedArray:
    """A `FileArray` mapped once, with the methods that `WindowedArray` describes.

    It stays readable after its file is replaced or removed.
    """

    def __init__(self, array: FileArray) -> None:
        """Maps the array's whole file, or reads it if it is small."""
        size = len(array) * array.row_bytes
        with array.open() as file:
            if os.fstat(file.fileno()).st_size < array.offset + size:
                raise DumpError(f"{array.path} is cut short. Copy it again.")
            # A process may have only so many maps, and increments leave many small files.
            data = file.read() if size <= SMALL_BYTES else map_file(file, array.offset + size)
        self._rows = np.ndarray(array.shape, array.dtype, data, array.offset)
        self._rows.flags.writeable = False
        self.spans = array.spans

    def __len__(self) -> int:
        return len(self._rows)

    def window(self, start: int, stop: int, *, populate: bool = False) -> np.ndarray:
        """Returns rows `start` to `stop`. `populate`, a hint to read them in, is ignored."""
        return self._rows[start:stop]

    def take(self, positions: np.ndarray) -> np.ndarray:
        return self._rows.take(positions, axis=0)

    def searchsorted(self, keys: np.ndarray) -> np.ndarray:
        return self._rows.searchsorted(keys)

    def bisect(self, key: int) -> int:
        return int(self._rows.searchsorted(key))


def take_strings(
    data: WindowedArray | MappedArray, starts: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    """Returns `data[start:end]` as `bytes` for each pair of offsets, a window at a time."""
    strings = np.empty(len(starts), object)
    windows = starts // WINDOW_BYTES
    for window in np.unique(windows):
        chosen = np.flatnonzero(windows == window)
        first = int(starts[chosen].min())
        last = int(ends[chosen].max())
        strings[chosen] = cut_strings(
            data.window(first, last), starts[chosen] - first, ends[chosen] - first
        )
    return strings
