"""Deals the rows of some files to the ranks, and cuts one rank's share into batches."""

import contextlib
import dataclasses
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

    Attributes:
        passes: The iterations so far. Each is shuffled in its own way.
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
        self.passes, self._seek = 0, (0, False)
        self._first_path, self.schema = self._first_schema()

    def seek(self, batches: int, is_repeated: bool) -> None:
        """Makes the next iteration skip some batches. They are counted, but mostly not parsed.

        If the iterations are repeated, those batches may fill several.
        """
        self._seek = batches, is_repeated

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        (skip, is_repeated), self._seek = self._seek, (0, False)
        while True:
            self.passes += 1
            total = yield from self._batches(self.passes - 1, skip)
            if not (is_repeated and 0 < total <= skip):
                return
            skip -= total

    def _batches(self, number: int, skip: int) -> Generator[pa.RecordBatch, None, int]:
        """Returns the number of batches in the whole pass."""
        selection, total = self._selection, 0
        window = selection.shuffle or 1
        windows, rest = divmod(skip * selection.batch_size, window)

        def own_rows() -> Iterator[pa.RecordBatch]:
            nonlocal total
            total = yield from self._own_rows(windows * window)

        def shuffled() -> Iterator[pa.RecordBatch]:
            random = np.random.default_rng([selection.seed, selection.rank, number])
            for place, part in enumerate(_regroup(own_rows(), window)):
                for _ in range(0 if place else windows):
                    random.permutation(window)
                yield part.take(random.permutation(len(part))[0 if place else rest :])

        yield from _regroup(shuffled() if selection.shuffle else own_rows(), selection.batch_size)
        return -(-total // selection.batch_size)

    def _first_schema(self) -> tuple[Path, pa.Schema]:
        # Parsing the first block now reports a wrong file before any training starts.
        for path in self._paths:
            with contextlib.closing(self._read_file(path)) as blocks:
                for block in blocks:
                    if block.num_rows:
                        return path, block.parse(np.arange(block.num_rows)).schema
        others = f", nor have the {len(self._paths) - 1} other files" if self._paths[1:] else ""
        raise ValueError(f"{self._paths[0]} has no data rows{others}.")

    def _own_rows(self, skip: int) -> Generator[pa.RecordBatch, None, int]:
        """This rank's rows after the first `skip`. Returns how many it has in all."""
        selection = self._selection
        seen = dealt = own = 0
        for path in self._paths:
            for block in self._read_file(path):
                indices = selection.in_split(seen, block.num_rows)
                turn = (selection.rank - dealt) % selection.size
                seen, dealt = seen + block.num_rows, dealt + len(indices)
                if self._owners is None:
                    indices = indices[turn :: selection.size]
                    unparsed = min(max(skip - own, 0), len(indices))
                    indices, own = indices[unparsed:], own + unparsed
                if len(indices):
                    rows = block.parse(indices)
                    self._check_schema(path, rows.schema)
                    rows = self._owned(rows)
                    yield rows[max(skip - own, 0) :]
                    own += len(rows)
        return own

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
