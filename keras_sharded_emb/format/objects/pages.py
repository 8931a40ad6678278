"""Reading an object in pages: few requests, some ahead of need, and in bounded memory."""

import collections
import io
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from keras_sharded_emb.format.objects.requests import Pending

# Returns the bytes of a file from one offset up to another.
ReadRange = Callable[[int, int], memoryview]
# What stands for a file in the cache, and the number of one of its pages.
PageKey = tuple[object, int]
PAGES_AHEAD = 4


@dataclass
class _Page:
    """A page that has been requested. `is_checked` is set when it is first read."""

    size: int
    data: Pending[memoryview]
    is_checked: bool = False


class PageCache:
    """A least-recently-used cache for the pages of several files. For one thread."""

    def __init__(self, most_bytes: int) -> None:
        self._free_bytes = most_bytes
        self.pages: collections.OrderedDict[PageKey, _Page] = collections.OrderedDict()

    def add(self, key: PageKey, page: _Page) -> None:
        """Adds a page, and drops the least recently used others while the cache is over full."""
        self.pages[key] = page
        self._free_bytes -= page.size
        while self._free_bytes < 0 and len(self.pages) > 1:
            self.drop(next(iter(self.pages)))

    def drop(self, key: PageKey) -> None:
        """Removes a page if it is cached, and cancels its request if that is still queued."""
        if page := self.pages.pop(key, None):
            page.data.cancel()
            self._free_bytes += page.size


class PagedFile:
    """A remote file of `size` bytes that is fetched in pages, through a cache.

    It reads ahead once two pages in a row have been read, so a look at one page costs one request.
    """

    def __init__(self, read: ReadRange, size: int, page_bytes: int, cache: PageCache) -> None:
        """Fetches nothing until a page is asked for.

        Args:
            read: `read(start, stop)` fetches those bytes of the file.
            size: The file's size in bytes.
            page_bytes: How much one request fetches.
            cache: Keeps the pages. Other files may share it.
        """
        self._read = read
        self.size = size
        self.page_bytes = page_bytes
        self._cache = cache
        # `self` in the cache's keys would make a reference cycle, and keep the pages for longer.
        self._cache_id = object()
        self.num_pages = -(-size // page_bytes)

    def read(self, start: int, stop: int) -> memoryview:
        """Returns bytes `start` to `stop`, which are copied only if they span pages."""
        parts = list(self.parts(start, stop))
        return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))

    def parts(self, start: int, stop: int) -> Iterator[memoryview]:
        """Yields bytes `start` to `stop`, in one part for each page that they touch."""
        for number in range(start // self.page_bytes, -(-stop // self.page_bytes)):
            first = number * self.page_bytes
            yield self.page(number)[max(start - first, 0) : stop - first]

    def page(self, number: int) -> memoryview:
        """Waits for a page and returns its bytes. Reading in order also requests later pages."""
        page = self.request(number)
        self._cache.pages.move_to_end((self._cache_id, number))
        is_in_order = (self._cache_id, number - 1) in self._cache.pages
        # `is_checked` is set on a page's first read, so each page moves the read-ahead once.
        if is_in_order and not page.is_checked:
            self._cache.drop((self._cache_id, number - 2))
            for later in range(number + 1, min(number + 1 + PAGES_AHEAD, self.num_pages)):
                self.request(later)
        try:
            data = page.data.result()
            if not page.is_checked:
                self._check_page(number, data)
        except BaseException:
            # A later read must not get this failure, and queued requests would delay an exit.
            for key in list(self._cache.pages):
                self._cache.drop(key)
            raise
        page.is_checked = True
        return data

    def request(self, number: int) -> _Page:
        """Starts fetching a page unless it is cached, and returns it without waiting."""
        key = (self._cache_id, number)
        page = self._cache.pages.get(key)
        if page is None:
            start = number * self.page_bytes
            stop = min(start + self.page_bytes, self.size)
            page = _Page(stop - start, Pending(self._read, start, stop))
            self._cache.add(key, page)
        return page

    def _check_page(self, number: int, data: memoryview) -> None:
        """Lets a subclass check a page that has arrived, and raise before any reader sees it."""


def read_ahead(read: ReadRange, start: int, stop: int, part_bytes: int) -> Iterator[memoryview]:
    """Returns an iterator over a file's bytes `start` to `stop`, with some parts on their way.

    The first parts are requested at once, so that several files' can travel side by side.
    """
    requests = (
        Pending(read, first, min(first + part_bytes, stop))
        for first in range(start, stop, part_bytes)
    )
    started = collections.deque(itertools.islice(requests, PAGES_AHEAD))

    def results() -> Iterator[memoryview]:
        try:
            while started:
                data = started.popleft().result()
                started.extend(itertools.islice(requests, 1))
                yield data
        finally:
            # After a failure, queued requests would delay an exit.
            for request in started:
                request.cancel()

    return results()


class RangeFile(io.RawIOBase):
    """A read-only, seekable file object over a function that reads ranges of `size` bytes."""

    def __init__(self, read: ReadRange, size: int) -> None:
        """Wraps `read(start, stop)`, which fetches those bytes of a file of `size` bytes."""
        self._read = read
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = (0, self._position, self._size)  # For SEEK_SET, SEEK_CUR and SEEK_END.
        self._position = max(origins[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._read_next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return bytes(self._read_next(self._size))

    def _read_next(self, count: int) -> memoryview:
        """Reads up to `count` bytes from the present position, and moves past them."""
        start = self._position
        stop = min(self._position + count, self._size)
        data = self._read(start, stop) if start < stop else memoryview(b"")
        self._position += len(data)
        return data
