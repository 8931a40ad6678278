"""Reads a dump's arrays from objects, and checks them on the way."""

import bisect
import math
from collections.abc import Iterator

import numpy as np

from keras_sharded_emb.format.dump import manifest as spec
from keras_sharded_emb.format.dump.arrays import WindowedArray
from keras_sharded_emb.format.dump.checksums import crc32
from keras_sharded_emb.format.dump.manifest import HEADER_BYTES, File, little_endian
from keras_sharded_emb.format.dump.paths import SavePath
from keras_sharded_emb.format.dump.verification import checksum_error
from keras_sharded_emb.format.objects.pages import PAGES_AHEAD, PageCache, PagedFile, ReadRange

CACHE_BYTES = 256 << 20
LEAST_PAGE_BYTES = 64 << 10
MOST_PAGE_BYTES = 8 << 20


def page_bytes(files: int) -> int:
    """Returns a page size at which `files` files can be read side by side within the cache.

    It is a power of two that divides a checksum's block.
    """
    share = CACHE_BYTES // (max(files, 1) * (PAGES_AHEAD + 3))
    size = min(max(share, LEAST_PAGE_BYTES), MOST_PAGE_BYTES, spec.BLOCK_BYTES)
    return math.gcd(1 << (size.bit_length() - 1), spec.BLOCK_BYTES)


class CheckedPages(PagedFile):
    """The bytes after a file's header, in pages that are checked against the manifest.

    A checksum covers a block of many pages, so each block is read from its start, and a page may be
    used before its block is known to be sound. `finish` settles that.
    """

    def __init__(
        self, path: SavePath, read: ReadRange, file: File, size: int, cache: PageCache
    ) -> None:
        """Prepares to read a file's bytes after its header.

        Args:
            path: The file.
            read: `read(start, stop)` fetches those bytes of the whole file, counting the header.
            file: Its entry in the manifest, with a checksum for each block of `BLOCK_BYTES`.
            size: The bytes in a page, which must divide a block.
            cache: Keeps the pages. Other files may share it.
        """

        def after_header(start: int, stop: int) -> memoryview:
            return read(HEADER_BYTES + start, HEADER_BYTES + stop)

        super().__init__(after_header, file.data_bytes, size, cache)
        self._path = path
        self._file = file
        self._pages_per_block = spec.BLOCK_BYTES // size
        # For each block that was begun, the checksum before its first page and after each.
        self._running_checksums: dict[int, list[int]] = {}

    def page(self, number: int) -> memoryview:
        """Returns a page, after reading any earlier pages of its block that are not yet summed.

        A block is the run of pages that one checksum covers, so they must be summed in order.
        """
        block, position = divmod(number, self._pages_per_block)
        pages_summed = len(self._running_checksums.setdefault(block, [0])) - 1
        for earlier in range(pages_summed, position):
            super().page(block * self._pages_per_block + earlier)
        return super().page(number)

    def finish(self) -> None:
        """Reads each block that was begun to its end, and raises if one fails its checksum."""
        for block, checksums in self._running_checksums.items():
            pages = self._pages_of(block)
            if len(checksums) <= len(pages):
                self.page(pages[-1])

    def _pages_of(self, block: int) -> range:
        """Returns the numbers of the pages that one checksum's block consists of."""
        return range(self.num_pages)[block * self._pages_per_block :][: self._pages_per_block]

    def _check_page(self, number: int, data: memoryview) -> None:
        """Adds a page to its block's running checksum.

        Raises if the page differs from when it was fetched before, or if it ends a block whose
        checksum is not the manifest's.
        """
        block, position = divmod(number, self._pages_per_block)
        checksums = self._running_checksums[block]
        checksum = crc32(data, checksums[position])
        was_summed = position + 1 < len(checksums)
        if was_summed and checksum != checksums[position + 1]:
            raise checksum_error(self._path, self._file, block)
        is_last = number == self._pages_of(block)[-1]
        if is_last and checksum != self._file.crc32[block]:
            raise checksum_error(self._path, self._file, block)
        if not was_summed:
            checksums.append(checksum)


class ObjectArray(WindowedArray):
    """An array in a bucket, read a window at a time as a `FileArray` is. For one thread."""

    def __init__(self, pages: CheckedPages, file: File) -> None:
        """Views the bytes in `pages` with the type and shape of the manifest's entry `file`."""
        self.pages = pages
        self.dtype = little_endian(file.dtype)
        self.shape = file.shape or (1,)

    def window(self, start: int, stop: int, *, populate: bool = False) -> np.ndarray:
        """Returns rows `start` to `stop`. `populate`, a hint to read them in, is ignored."""
        shape = (stop - start, *self.shape[1:])
        if not math.prod(shape):
            return np.empty(shape, self.dtype)
        data = self.pages.read(start * self.row_bytes, stop * self.row_bytes)
        return np.ndarray(shape, self.dtype, data)

    def spans(self, rows: range) -> Iterator[tuple[int, int]]:
        """Yields (start, stop) spans of positions in `rows`, cut where pages end.

        A window across two pages would be a copy.
        """
        start = 0
        page_size = self.pages.page_bytes
        while start < len(rows):
            first_row_beyond_page = (
                (rows[start] * self.row_bytes // page_size + 1) * page_size // self.row_bytes
            )
            stop = max(bisect.bisect_left(rows, first_row_beyond_page), start + 1)
            yield start, stop
            start = stop

    def bisect(self, key: int) -> int:
        """Returns where `key` would go in this ascending 1-D array, by a binary search."""
        return bisect.bisect_left(
            range(len(self)), key, key=lambda row: self.window(row, row + 1)[0]
        )
