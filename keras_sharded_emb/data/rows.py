"""Deals the rows of some files to the ranks, and cuts one rank's share into batches."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from keras_sharded_emb.data.shares import Block, FileSet, no_rows
from keras_sharded_emb.objects.address import Place

SPLITS = ("all", "train", "test")
SHARD_BY = ("rows", "files")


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
    shard_by: str = "rows"

    def __post_init__(self) -> None:
        if self.split not in SPLITS:
            raise ValueError(f"split is {self.split!r}, but must be one of {SPLITS}.")
        if self.shard_by not in SHARD_BY:
            raise ValueError(f"shard_by is {self.shard_by!r}, but must be one of {SHARD_BY}.")
        least = {"batch_size": 1, "test_every": 2, "shuffle": 0, "seed": 0, "rank": 0, "size": 1}
        for name, bound in least.items():
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < bound:
                raise ValueError(f"{name} is {value!r}, but must be an integer of {bound} or more.")
        if self.rank >= self.size:
            raise ValueError(f"rank is {self.rank}, but must be less than size ({self.size}).")

    def in_split(self, first: int, indices: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
        """Those of a block's rows that belong to the split, when `first` rows came before it."""
        if self.split == "all":
            return indices
        is_test = (first + 1 + indices) % self.test_every == 0
        return indices[is_test == (self.split == "test")]


class Rows:
    """One rank's batches, as Arrow data. Each iteration reads the files once.

    Rows go to the ranks in turn, unless each rank has its share of the files, or `owners` gives the
    rank of each parsed row.

    Attributes:
        passes: The iterations so far. Each is shuffled in its own way.
    """

    def __init__(
        self,
        files: FileSet,
        selection: Selection,
        owners: Callable[[pa.RecordBatch], npt.ArrayLike] | None = None,
    ) -> None:
        if owners is not None and selection.shard_by == "files":
            raise ValueError(
                "owner_of needs every rank to read every file, to find its users, but "
                'shard_by="files" gives each rank a part of them. Pass one or the other.'
            )
        self._files = files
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

    def _first_schema(self) -> tuple[Place, pa.Schema]:
        # Parsing the first block now reports a wrong file before any training starts.
        with contextlib.closing(self._files.share(0, 1)) as portions:
            for path, block, _, indices in portions:
                if block.num_rows:
                    return path, block.parse(indices).schema
        raise no_rows(self._files.paths)

    def _own_rows(self, skip: int) -> Generator[pa.RecordBatch, None, int]:
        """This rank's rows after the first `skip`. Returns how many it has in all."""
        own = 0
        for path, block, indices in self._dealt():
            if self._owners is None and not block.cuts_rows:
                unparsed = min(max(skip - own, 0), len(indices))
                indices, own = indices[unparsed:], own + unparsed
            if len(indices):
                rows = block.parse(indices)
                self._check_schema(path, rows.schema)
                rows = self._owned(rows)
                yield rows[max(skip - own, 0) :]
                own += len(rows)
        return own

    def _dealt(self) -> Iterator[tuple[Place, Block, npt.NDArray[np.int64]]]:
        """Each block that this rank reads, and which of its rows it has to parse."""
        selection = self._selection
        if selection.shard_by == "files":
            # The test rows are the same however the ranks share them, or they would leak.
            numbered = selection.split != "all"
            portions = self._files.share(selection.rank, selection.size, numbered)
            for path, block, first, indices in portions:
                yield path, block, selection.in_split(first, indices)
            return
        dealt = 0
        for path, block, first, every_row in self._files.share(0, 1):
            indices = selection.in_split(first, every_row)
            turn = (selection.rank - dealt) % selection.size
            dealt += len(indices)
            yield path, block, indices[turn :: selection.size] if self._owners is None else indices

    def _owned(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        if self._owners is None:
            return rows
        owners, size = np.asarray(self._owners(rows)), self._selection.size
        if owners.shape != (len(rows),) or not np.isin(owners, np.arange(size)).all():
            raise ValueError(f"owner_of must give one rank from 0 to {size - 1} for each id.")
        return rows.filter(owners == self._selection.rank)

    def _check_schema(self, path: Place, schema: pa.Schema) -> None:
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
