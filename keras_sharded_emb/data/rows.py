"""Deals the rows of some files to the ranks, and cuts one rank's share into batches."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from keras_sharded_emb.data.files import Files, find_files
from keras_sharded_emb.data.lines import Lines

SPLITS = ("all", "train", "test")


class Block(NamedTuple):
    """Consecutive data rows. They are counted first, so that a rank parses only its own."""

    num_rows: int
    parse: Callable[[npt.NDArray[np.int64]], pa.RecordBatch]


FileReader = Callable[[Path], Generator[Block, None, None]]


def block_of_lines(lines: Lines, parse: Callable[[Lines], pa.RecordBatch]) -> Block:
    return Block(len(lines), lambda indices: parse(lines.take(indices)))


@dataclasses.dataclass(frozen=True)
class Selection:
    """Which rows a rank gets, and in what order. `read_criteo` describes the fields."""

    batch_size: int
    split: str = "all"
    test_every: int = 5
    shuffle: int = 0
    seed: int = 0
    rank: int = 0
    size: int = 1

    def __post_init__(self) -> None:
        if self.split not in SPLITS:
            raise ValueError(f"split is {self.split!r}, but must be one of {SPLITS}.")
        least = {"batch_size": 1, "test_every": 2, "shuffle": 0, "seed": 0, "rank": 0, "size": 1}
        for name, bound in least.items():
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < bound:
                raise ValueError(f"{name} is {value!r}, but must be an integer of {bound} or more.")
        if self.rank >= self.size:
            raise ValueError(f"rank is {self.rank}, but must be less than size ({self.size}).")

    def in_split(self, first: int, count: int) -> npt.NDArray[np.int64]:
        """Which of `count` rows belong to the split, when `first` rows came before them."""
        if self.split == "all":
            return np.arange(count)
        is_test = np.arange(first + 1, first + count + 1) % self.test_every == 0
        return np.flatnonzero(is_test == (self.split == "test"))


class Rows:
    """One rank's batches, as Arrow data. Each iteration reads the files once.

    Rows go to the ranks in turn, unless `owners` gives the rank of each parsed row.
    """

    def __init__(
        self,
        files: Files,
        read_file: FileReader,
        selection: Selection,
        owners: Callable[[pa.RecordBatch], npt.ArrayLike] | None = None,
    ) -> None:
        self._paths = find_files(files)
        self._read_file = read_file
        self._selection = selection
        self._owners = owners
        self._epochs = itertools.count()
        self._first_path, self.schema = self._first_schema()

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        selection = self._selection
        random = np.random.default_rng([selection.seed, selection.rank, next(self._epochs)])
        parts = self._own_rows()
        if selection.shuffle:
            windows = _regroup(parts, selection.shuffle)
            parts = (window.take(random.permutation(len(window))) for window in windows)
        return _regroup(parts, selection.batch_size)

    def _first_schema(self) -> tuple[Path, pa.Schema]:
        # Parsing the first block now reports a wrong file before any training starts.
        for path in self._paths:
            with contextlib.closing(self._read_file(path)) as blocks:
                for block in blocks:
                    if block.num_rows:
                        return path, block.parse(np.arange(block.num_rows)).schema
        others = f", nor have the {len(self._paths) - 1} other files" if self._paths[1:] else ""
        raise ValueError(f"{self._paths[0]} has no data rows{others}.")

    def _own_rows(self) -> Iterator[pa.RecordBatch]:
        selection = self._selection
        seen = dealt = 0
        for path in self._paths:
            for block in self._read_file(path):
                indices = selection.in_split(seen, block.num_rows)
                turn = (selection.rank - dealt) % selection.size
                seen, dealt = seen + block.num_rows, dealt + len(indices)
                if self._owners is None:
                    indices = indices[turn :: selection.size]
                if len(indices):
                    rows = block.parse(indices)
                    self._check_schema(path, rows.schema)
                    yield self._owned(rows)

    def _owned(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        if self._owners is None:
            return rows
        owners, size = np.asarray(self._owners(rows)), self._selection.size
        if owners.shape != (len(rows),) or not np.isin(owners, np.arange(size)).all():
            raise ValueError(f"owner_of must give one rank from 0 to {size - 1} for each id.")
        return rows.filter(owners == self._selection.rank)

    def _check_schema(self, path: Path, schema: pa.Schema) -> None:
        if schema != self.schema:
            raise ValueError(
                f"{path} has the columns {_describe(schema)}, but {self._first_path} has "
                f"{_describe(self.schema)}. Read them separately."
            )


def _describe(schema: pa.Schema) -> str:
    return ", ".join(f"{field.name} ({field.type})" for field in schema)


def _regroup(parts: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """Yields the same rows in groups of `size`, and then the rest."""
    pending, count = [], 0
    for part in parts:
        pending.append(part)
        count += len(part)
        if count >= size:
            joined = pa.concat_batches(pending)
            whole = count - count % size
            for start in range(0, whole, size):
                yield joined.slice(start, size)
            pending, count = [joined.slice(whole)], count - whole
    if count:
        yield pa.concat_batches(pending)
