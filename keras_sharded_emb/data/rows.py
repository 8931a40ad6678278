"""Deals the rows of some files to the ranks, and cuts one rank's share into batches."""

import collections
import contextlib
import copy
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from keras_sharded_emb import background
from keras_sharded_emb.data.selection import Selection
from keras_sharded_emb.data.shares import Block, FileSet, no_rows
from keras_sharded_emb.format.locations import Location

# So much of a file's beginning is compared, to tell it from another of its size.
COMPARED_BYTES = 1 << 16
# To tell two data sets of one size apart, so many bytes are read, from at most so many files.
SAMPLED_BYTES = 1 << 23
SAMPLED_FILES = 32
# When ranks share what is left of an earlier rank's rows, each takes runs of so many.
RUN_LENGTH = 64
# So many rows are parsed when a reader is made, to report a wrong file before any training.
FIRST_ROWS = 1000
# A shuffled window is handed on in pieces of so many rows, so that it is not held twice.
SHUFFLED_ROWS = 1 << 14
MOST_PARSING_THREADS = 4
# The `Rows.position` of each rank, when a job ended in the middle of a pass.
Positions = list[dict[str, Any]]
# Takes parsed rows, and returns the rank that gets each.
RowOwners = Callable[[pa.RecordBatch], npt.ArrayLike]


class _PendingSeek(NamedTuple):
    """The arguments of a `Rows.seek` that the next iteration will carry out."""

    batches: int = 0
    is_repeated: bool = False
    earlier: Sequence[Positions] = ()


class Rows:
    """One rank's batches, as Arrow data. Each iteration, or pass, reads the files once.

    It yields blocks of whole batches, and then any smaller last batch by itself.

    Rows go to the ranks round-robin, unless each rank has its share of the files, or `owners`
    gives the rank of each parsed row.

    Attributes:
        passes: The iterations so far. Each is shuffled in its own way.
        schema: The columns of every batch.
        threads: How many blocks are parsed at once.
    """

    def __init__(
        self,
        files: FileSet,
        selection: Selection,
        owners: RowOwners | None = None,
    ) -> None:
        """Parses the first rows, to learn the columns.

        Args:
            files: The files of all ranks.
            selection: The batch size, the split, the shuffling, and which rank this is.
            owners: If given, takes parsed rows and returns the rank that gets each.
        """
        if owners is not None and selection.shard_by == "files":
            raise ValueError(
                "owner_of needs every rank to read every file, to find its users, but "
                'shard_by="files" gives each rank a part of them. Pass one or the other.'
            )
        self._files = files
        self._selection = selection
        self._owners = owners
        # How many passes over the files have begun.
        self.passes = 0
        self.threads = min(pa.cpu_count(), MOST_PARSING_THREADS)
        # What the next iteration is to skip, when a job resumes.
        self._seek = _PendingSeek()
        # The number of batches in each pass that has ended since the last `seek`.
        self._lengths: dict[int, int] = {}
        self._first_path, self.schema = self._first_schema()

    @property
    def layout(self) -> dict[str, Any]:
        """All that decides which of the files' rows are in which of this rank's batches."""
        layout: dict[str, Any] = {}
        for name, value in dataclasses.asdict(self._selection).items():
            # JSON cannot hold NumPy's integers.
            layout[name] = value if isinstance(value, str) else int(value)
        layout["has_owners"] = self._owners is not None
        return layout

    @functools.cached_property
    def contents(self) -> int:
        """A 64-bit hash that identifies the data: split, filter, file sizes and sampled bytes."""
        paths = self._files.paths
        sizes = [path.stat().st_size for path in paths]
        split = self._selection.split, int(self._selection.test_every)
        sampled = np.linspace(0, len(paths) - 1, min(len(paths), SAMPLED_FILES)).round().astype(int)
        bytes_per_file = SAMPLED_BYTES // len(sampled)
        digests = [_digest_of_ends(paths[index], sizes[index], bytes_per_file) for index in sampled]
        description = repr((sizes, split, digests)) + self._files.filter_digest
        return int.from_bytes(hashlib.sha256(description.encode()).digest()[:8], "little")

    def describe_files(self) -> tuple[list[str], str]:
        """Returns the files' paths, and a digest of the first one's beginning."""
        return list(map(str, self._files.paths)), _digest_of_beginning(self._files.paths[0])

    def select(self, layout: dict[str, Any]) -> None:
        """Adopts the batch size, rank, split and shuffling in a saved value of `self.layout`."""
        names = [field.name for field in dataclasses.fields(Selection)]
        self._selection = Selection(**{name: layout[name] for name in names})

    def seek(self, batches: int, is_repeated: bool, earlier: Sequence[Positions] = ()) -> None:
        """Makes the next iteration skip some batches. They are counted, but mostly not parsed.

        Args:
            batches: How many to skip.
            is_repeated: Whether the iterations are repeated, so that the batches may fill several.
            earlier: Each rank's `position` in each job that stopped in this pass over the files
                with other ranks or batches. The pass then has only the rows that they have left.
        """
        self._seek = _PendingSeek(batches, is_repeated, earlier)
        self._lengths = {}

    def position(self, first_pass: int, batches: int, is_repeated: bool) -> dict[str, Any]:
        """Returns where reading stands after `batches` batches, counted from pass `first_pass`.

        The result is saved in checkpoints. It has the "pass" under way, the rows "done" in it,
        and the "layout". Only if `is_repeated` may the batches run on into later passes.
        """
        pass_number = first_pass
        while is_repeated and batches > self._lengths.get(pass_number, batches):
            batches -= self._lengths[pass_number]
            pass_number += 1
        return {
            "layout": self.layout,
            "pass": pass_number,
            "done": batches * self.layout["batch_size"],
            "is_repeated": is_repeated,
        }

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        """Yields the batches of the next pass, less those that `seek` asked to skip.

        If the iterations are repeated and the skip covers a whole pass, it goes on to the next.
        """
        skip, is_repeated, earlier = self._seek
        self._seek = _PendingSeek()
        while True:
            pass_number = self.passes
            self.passes += 1
            total = yield from self._batches(pass_number, skip, earlier)
            self._lengths[pass_number] = total
            # An empty iteration would end a repetition, though only this pass has nothing left.
            goes_on = total > 0 or _is_remainder(pass_number, earlier)
            if not (is_repeated and goes_on and total <= skip):
                return
            skip -= total

    def _batches(
        self, pass_number: int, skip: int, earlier: Sequence[Positions]
    ) -> Generator[pa.RecordBatch, None, int]:
        """Yields a pass's batches after the first `skip`, and returns how many it has in all.

        `earlier` has where each rank of earlier jobs stopped, if they left part of a pass unread.
        """
        size = self._selection.batch_size
        total = 0

        def rows() -> Iterator[pa.RecordBatch]:
            nonlocal total
            total = yield from self.rows_of_pass(pass_number, skip * size, earlier)

        yield from _whole_groups(rows(), size)
        return -(-total // size)

    def rows_of_pass(
        self, pass_number: int, skip: int, earlier: Sequence[Positions]
    ) -> Generator[pa.RecordBatch, None, int]:
        """Yields a pass's rows after the first `skip`, and returns how many it has in all.

        The rows come in pieces of any size.
        `earlier` has where each rank of earlier jobs stopped, if they left part of a pass unread.
        """
        if _is_remainder(pass_number, earlier):
            return (yield from self._remainder(skip, earlier))
        if self._selection.shuffle:
            return (yield from self._shuffled_rows(pass_number, skip))
        return (yield from self._own_rows(skip))

    def _shuffled_rows(self, pass_number: int, skip: int) -> Generator[pa.RecordBatch, None, int]:
        """Yields this rank's rows after the first `skip`, shuffled one window at a time.

        Returns how many rows the pass has in all.
        """
        selection = self._selection
        window_size = selection.shuffle
        skipped_windows, skipped_in_window = divmod(skip, window_size)
        total = 0

        def own_rows() -> Iterator[pa.RecordBatch]:
            nonlocal total
            total = yield from self._own_rows(skipped_windows * window_size)

        random = np.random.default_rng([selection.seed, selection.rank, pass_number])
        for index, window in enumerate(_regroup(own_rows(), window_size)):
            start = 0
            if index == 0:
                # Drawing the skipped windows' orders gives the later ones their usual orders.
                for _ in range(skipped_windows):
                    random.permutation(window_size)
                start = skipped_in_window
            order = random.permutation(len(window))
            for first in range(start, len(order), SHUFFLED_ROWS):
                yield window.take(order[first : first + SHUFFLED_ROWS])
        return total

    def _remainder(
        self, skip: int, earlier: Sequence[Positions]
    ) -> Generator[pa.RecordBatch, None, int]:
        """Yields this rank's part of the rows that the last job left unread, after `skip` rows.

        Returns how many rows that part has in all. `earlier` has the position of every rank of
        each earlier job, oldest job first.

        Each old rank's rows are cut into `size` slices. Laid end to end, the slices are dealt
        out in equal runs, so that a rank reads the rows of as few old ranks as it can.
        """
        rank = self._selection.rank
        size = self._selection.size
        old_size = len(earlier[-1])
        streams = []
        for old_rank in range(old_size):
            low = max(rank * old_size - old_rank * size, 0)
            high = min((rank + 1) * old_size - old_rank * size, size)
            if low < high:
                streams.append(_slices(self._left_by(old_rank, earlier), low, high, size))
        total = 0
        for part in itertools.chain.from_iterable(itertools.zip_longest(*streams)):
            if part is not None:
                yield part[max(skip - total, 0) :]
                total += len(part)
        return total

    def _left_by(self, rank: int, earlier: Sequence[Positions]) -> Iterator[pa.RecordBatch]:
        """Yields the rows that a rank of the last job had not read when that job stopped.

        `earlier` has the position of every rank of each earlier job, oldest job first.
        """
        *before, positions = earlier
        position = positions[rank]
        old = copy.copy(self)
        old.select(position["layout"])
        # The rows of many old ranks may be read side by side, each with its own blocks in memory.
        old.threads = 0
        yield from old.rows_of_pass(position["pass"], position["done"], before)
        if position["is_repeated"]:
            # Ranks with more rows had fallen behind the others.
            for pass_number in range(position["pass"], _last_pass(positions)):
                yield from old.rows_of_pass(pass_number + 1, 0, before)

    def _first_schema(self) -> tuple[Location, pa.Schema]:
        """Returns the first file that has rows, and their schema. Raises if no file has any."""
        with contextlib.closing(self._files.share(0, 1)) as portions:
            for path, block, _, indices in portions:
                if len(indices):
                    return path, block.parse(indices[:FIRST_ROWS]).schema
        raise no_rows(self._files.paths, is_filtered=bool(self._files.filter_digest))

    def _own_rows(self, skip: int) -> Generator[pa.RecordBatch, None, int]:
        """Yields this rank's rows in file order, after the first `skip`.

        Returns how many rows it has in all, the skipped ones too.
        """
        unparsed = 0

        def parsers() -> Iterator[Callable[[], pa.RecordBatch]]:
            nonlocal unparsed
            for path, block, indices in self._dealt():
                # Where the count is known without parsing, skipped rows are not parsed.
                if self._owners is None and not block.cuts_rows:
                    count = min(skip - unparsed, len(indices))
                    indices = indices[count:]
                    unparsed += count
                if len(indices):
                    yield functools.partial(self._parse, path, block, indices)

        parsed = 0
        for rows in map(self._owned, _results_in_order(parsers(), self.threads)):
            yield rows[max(skip - unparsed - parsed, 0) :]
            parsed += len(rows)
        return unparsed + parsed

    def _dealt(self) -> Iterator[tuple[Location, Block, npt.NDArray[np.int64]]]:
        """Yields each block that this rank reads: its file, itself, and the rows to parse."""
        selection = self._selection
        if selection.shard_by == "files":
            # The test rows are the same however the ranks share them, or they would leak.
            numbered = selection.split != "all"
            portions = self._files.share(selection.rank, selection.size, numbered)
            for path, block, rows_before, indices in portions:
                yield path, block, selection.in_split(rows_before, indices)
            return
        rows_dealt = 0
        for path, block, rows_before, every_row in self._files.share(0, 1):
            indices = selection.in_split(rows_before, every_row)
            first_own = (selection.rank - rows_dealt) % selection.size
            rows_dealt += len(indices)
            # With `owners`, only parsing tells whose a row is.
            if self._owners is None:
                indices = indices[first_own :: selection.size]
            yield path, block, indices

    def _owned(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Returns the rows that the user's `owner_of` gives to this rank, or all without one."""
        if self._owners is None:
            return rows
        owners = np.asarray(self._owners(rows))
        size = self._selection.size
        if owners.shape != (len(rows),) or not np.isin(owners, np.arange(size)).all():
            raise ValueError(f"owner_of must give one rank from 0 to {size - 1} for each id.")
        return rows.filter(owners == self._selection.rank)

    def _parse(
        self, path: Location, block: Block, indices: npt.NDArray[np.int64]
    ) -> pa.RecordBatch:
        """Parses rows of the file `path`. Raises unless they have the first file's columns."""
        rows = block.parse(indices)
        if rows.schema != self.schema:
            raise ValueError(
                f"{path} has the columns {_describe_columns(rows.schema)}, but {self._first_path} "
                f"has {_describe_columns(self.schema)}. Read them separately."
            )
        return rows


def _results_in_order(
    parsers: Iterable[Callable[[], pa.RecordBatch]], threads: int
) -> Iterator[pa.RecordBatch]:
    """Calls the parsers on other threads, a few ahead. With 0 `threads`, calls each in its turn."""
    if not threads:
        yield from (parse() for parse in parsers)
        return
    with background.Pool(threads, "parser") as pool:
        pending: collections.deque[background.Task[pa.RecordBatch]] = collections.deque()
        for parse in parsers:
            pending.append(pool.submit(parse))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (task.result() for task in pending)


def _digest_of_beginning(path: Location) -> str:
    """Returns a digest of a file's first `COMPARED_BYTES`."""
    with path.open("rb", buffering=0) as file:
        return hashlib.sha256(file.read(COMPARED_BYTES)).hexdigest()


def _digest_of_ends(path: Location, size: int, count: int) -> str:
    """Returns a digest of `count` bytes of a file of `size` bytes, half from each of its ends."""
    with path.open("rb", buffering=0) as file:
        digest = hashlib.sha256(file.read(count // 2))
        if size > count:
            file.seek(size - count // 2)
        digest.update(file.read(count - count // 2))
    return digest.hexdigest()


def _last_pass(positions: Positions) -> int:
    """Returns the furthest pass that any rank had reached."""
    return max(position["pass"] for position in positions)


def _is_remainder(pass_number: int, earlier: Sequence[Positions]) -> bool:
    """Returns whether the last of the `earlier` jobs stopped in this pass, and left a part."""
    return bool(earlier) and pass_number == _last_pass(earlier[-1])


def _slices(
    parts: Iterable[pa.RecordBatch], low: int, high: int, count: int
) -> Iterator[pa.RecordBatch]:
    """Cuts each `count * RUN_LENGTH` rows into `count` slices, and yields slices `low:high`."""
    for group in _regroup(parts, count * RUN_LENGTH):
        yield group[len(group) * low // count : len(group) * high // count]


def _describe_columns(schema: pa.Schema) -> str:
    return ", ".join(f"{field.name} ({field.type})" for field in schema)


def _regroup(parts: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """Yields the same rows in groups of `size`. The last group may be smaller."""
    for groups in _whole_groups(parts, size):
        for start in range(0, len(groups), size):
            yield groups.slice(start, size)


def _whole_groups(parts: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """Yields the same rows in multiples of `size`, and then any rest of fewer rows."""
    pending = []
    count = 0
    for part in parts:
        pending.append(part)
        count += len(part)
        if count >= size:
            joined = pa.concat_batches(pending) if pending[1:] else part
            count %= size
            yield joined[: len(joined) - count]
            pending = [joined[-count:]] if count else []
    if count:
        yield pa.concat_batches(pending)
