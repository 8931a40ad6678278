"""Cuts files into one share for each rank, so that no rank has to open them all."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from keras_sharded_emb.data.lines import Lines
from keras_sharded_emb.format.locations import Location

# So many rows tell the types of a text file's columns.
SAMPLE_ROWS = 1000
# A cut moves by this part of a share to fall between two files, which saves a rank one scan.
_SLACK = 0.05
# Multiples of 2**32 over the golden ratio fill any part of the 32-bit range evenly.
_GOLDEN_STEP = 2654435769

_Layout = TypeVar("_Layout")


class Block(NamedTuple):
    """Consecutive data rows. They are counted first, so that a rank parses only its own.

    Attributes:
        parse: Parses the rows at some ascending indices.
        cuts_rows: Whether a row may give several examples, which only parsing can count.
    """

    num_rows: int
    parse: Callable[[npt.NDArray[np.int64]], pa.RecordBatch]
    cuts_rows: bool = False


FileReader = Callable[[Location], Generator[Block, None, None]]


def block_of_lines(lines: Lines, parse: Callable[[Lines], pa.RecordBatch]) -> Block:
    """Returns a block with a row for each line, which calls `parse` on just the lines asked for."""
    return Block(len(lines), lambda indices: parse(lines.take(indices)))


class Portion(NamedTuple):
    """The part of a block that is in a rank's share.

    Attributes:
        rows_before: How many rows the files have before the block.
        indices: Which of the block's rows are in the share, and pass any filter.
    """

    path: Location
    block: Block
    rows_before: int
    indices: npt.NDArray[np.int64]


class FileSet(Protocol):
    """A reader's files, which can be divided among ranks.

    Attributes:
        filter_digest: Identifies the filter that chooses among the rows, or is "" for none.
    """

    paths: list[Location]
    filter_digest: str

    def share(self, rank: int, size: int, numbered: bool = True) -> Generator[Portion, None, None]:
        """Yields share `rank` of `size` shares, which together hold each row once.

        `share(0, 1)` is every row, in order. Unless `numbered`, `rows_before` may leave out the
        files of other shares.
        """


def no_rows(paths: Sequence[Location], is_filtered: bool = False) -> ValueError:
    """Returns the error for files of which none has a data row, or one that passes a filter."""
    which = " that pass the filter" if is_filtered else ""
    others = f", nor have the {len(paths) - 1} other files" if paths[1:] else ""
    return ValueError(f"{paths[0]} has no data rows{which}{others}.")


def first_rows(
    paths: Sequence[Location],
    read_file: Callable[[Location], Generator[tuple[_Layout, Lines], None, None]],
) -> list[tuple[_Layout, Lines]]:
    """Returns the files' first `SAMPLE_ROWS` rows in blocks, each with its file's layout.

    Raises ValueError if there are none.
    """
    sample = []
    rows_needed = SAMPLE_ROWS
    for path in paths:
        with contextlib.closing(read_file(path)) as blocks:
            for layout, lines in blocks:
                sample.append((layout, lines[:rows_needed]))
                rows_needed -= len(lines)
                if rows_needed <= 0:
                    return sample
    if not sample:
        raise no_rows(paths)
    return sample


class TextFiles:
    """Files that can only be read from their start. A share is a run of them, by their bytes.

    The ranks whose runs meet inside a file all scan it, and take rows in proportion.
    """

    def __init__(self, paths: list[Location], read_file: FileReader) -> None:
        """Notes the files' sizes. `read_file(path)` yields a file's rows in unparsed blocks."""
        self.paths = paths
        self.filter_digest = ""
        self._read_file = read_file
        # Where each file starts if all are laid end to end, and then their total of bytes.
        self._edges = [0, *itertools.accumulate(max(path.stat().st_size, 1) for path in paths)]
        # The number of rows in a file, by its path, size and modification time.
        self._counts: dict[tuple[Location, int, int], int] = {}

    def share(self, rank: int, size: int, numbered: bool = True) -> Generator[Portion, None, None]:
        """Yields the rows of rank `rank` of `size`, block by block.

        Each row's number in its file hashes to 32 bits. A rank that has a part of a file's bytes
        takes the rows whose hashes are in the same part of the 32-bit range. With `numbered`, the
        earlier files' rows are counted too, so that each block's `rows_before` is exact.
        """
        share_start = self._cut(rank, size)
        share_end = self._cut(rank + 1, size)
        rows_before = 0
        for path, (start, end) in zip(self.paths, itertools.pairwise(self._edges), strict=True):
            low = _hash_bound(share_start, start, end)
            high = _hash_bound(share_end, start, end)
            if low == high:
                if numbered and end <= share_start:
                    rows_before += self._count(path)
                continue
            rows_seen = 0
            with contextlib.closing(self._read_file(path)) as blocks:
                for block in blocks:
                    numbers = np.arange(rows_seen, rows_seen + block.num_rows).astype(np.uint32)
                    hashes = (numbers * np.uint32(_GOLDEN_STEP)).astype(np.int64)
                    own = np.flatnonzero((low <= hashes) & (hashes < high))
                    yield Portion(path, block, rows_before + rows_seen, own)
                    rows_seen += block.num_rows
            rows_before += rows_seen

    def _count(self, path: Location) -> int:
        """Returns a file's number of rows. It scans the file once, and again if it has changed."""
        status = path.stat()
        version = path, status.st_size, status.st_mtime_ns
        if version not in self._counts:
            self._counts[version] = sum(block.num_rows for block in self._read_file(path))
        return self._counts[version]

    def _cut(self, rank: int, size: int) -> int:
        """Returns the byte at which a rank's share starts, with all files laid end to end.

        Shares are even, except that a cut moves to a boundary between files if one is near.
        """
        total = self._edges[-1]
        even = total * rank // size
        nearest = min(self._edges, key=lambda edge: abs(edge - even))
        return nearest if abs(nearest - even) <= _SLACK * total / size else even


def _hash_bound(offset: int, start: int, end: int) -> int:
    """Scales an offset in the range `start` to `end` to 0 to 2**32. One outside is clamped."""
    clamped = min(max(offset, start), end)
    return (clamped - start) * 2**32 // (end - start)
