"""Parquet files, whose footers give the columns' types and each rank's rows."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from keras_sharded_emb.data.columns import ColumnChoices
from keras_sharded_emb.data.filters import RowFilter
from keras_sharded_emb.data.folders import TableListing, refuse_versioned_tables
from keras_sharded_emb.data.formats import START_BYTES, describe_format, is_utf16
from keras_sharded_emb.data.lines import GZIP_MAGIC
from keras_sharded_emb.data.shares import Block, Portion, no_rows
from keras_sharded_emb.data.stored_columns import StoredColumns, flat_schema, flatten_structs
from keras_sharded_emb.format.locations import Location
from keras_sharded_emb.format.objects.errors import ObjectStoreError
from keras_sharded_emb.format.storage.choice import storage_at

# A block has about so many bytes, and its rows are a power of two, as most batch sizes are.
BLOCK_BYTES = 1 << 23
_BYTES_IN_A_VALUE = 8


class _RowGroups(NamedTuple):
    """The row groups of one file.

    Attributes:
        sizes: The rows in each. The footer's own total is no use: some writers leave it at 0.
        wanted: The numbers of those in which a row may pass the filter.
    """

    sizes: list[int]
    wanted: list[int]

    def count_wanted(self) -> int:
        """Returns the number of rows in the wanted groups."""
        return sum(self.sizes[group] for group in self.wanted)


class ParquetFiles:
    """The files of one table."""

    def __init__(
        self, listing: TableListing, choices: ColumnChoices, condition: pc.Expression | None = None
    ) -> None:
        """Reads each file's footer, and settles the columns and their types.

        Args:
            listing: The table's files, with the columns that their folders' names give.
            choices: The user's `columns`, `types` and `defaults`.
            condition: The user's `filter`.
        """
        refuse_versioned_tables(listing.listed)
        self._groups: dict[Location, _RowGroups] = {}
        # The first file of each schema stands for all that have it.
        schemas: dict[pa.Schema, Location] = {}
        first_alike: dict[Location, Location] = {}
        # Hive leaves files of no bytes for tasks without rows.
        for path in filter(lambda path: path.stat().st_size, listing.paths):
            with _open(path, lambda: 0) as (_, file):
                sizes = _row_group_sizes(file)
                if any(sizes):
                    self._groups[path] = _RowGroups(sizes, list(range(len(sizes))))
                    first_alike[path] = schemas.setdefault(
                        file.schema_arrow.remove_metadata(), path
                    )
        if not self._groups:
            raise no_rows(listing.paths)
        self.paths = listing.paths
        listing = listing.only(self._groups)
        flat = {path: flat_schema(schema) for schema, path in schemas.items()}
        self._columns = StoredColumns(listing, choices, {x: path for path, x in flat.items()})
        # A file that lacks a column is reported before any training starts.
        for path, first_path in first_alike.items():
            self._columns.constants(path, flat[first_path].names)

        self._filter = (
            None if condition is None else RowFilter(condition, listing, choices, schemas)
        )
        self.filter_digest = self._filter.digest if self._filter else ""
        if self._filter:
            for path in self._groups:
                with _open(path, lambda: 0) as (stream, file):
                    self._groups[path] = self._find_groups(path, stream, file)

    def share(self, rank: int, size: int, numbered: bool = True) -> Generator[Portion, None, None]:
        """Yields a rank's even run of rows, from only the row groups that the run touches.

        `size` is the number of ranks. `numbered`, which asks for exact row numbers, is ignored,
        since the footers always give them.
        """
        paths = [path for path in self.paths if path in self._groups]
        edges = [0, *itertools.accumulate(self._groups[path].count_wanted() for path in paths)]
        low = edges[-1] * rank // size
        high = edges[-1] * (rank + 1) // size
        rows_before = 0
        for path, (start, end) in zip(paths, itertools.pairwise(edges), strict=True):
            if max(start, low) < min(end, high):
                # A file that is read whole may have been written anew since the last pass.
                own = None if size == 1 else range(low - start, high - start)
                yield from self._portions(path, rows_before, own)
            rows_before += sum(self._groups[path].sizes)

    def _find_groups(self, path: Location, stream: BinaryIO, file: pq.ParquetFile) -> _RowGroups:
        """Returns the row groups that an open file has now."""
        sizes = _row_group_sizes(file)
        if self._filter is None:
            return _RowGroups(sizes, list(range(len(sizes))))
        return _RowGroups(sizes, self._filter.possible_groups(path, stream, file))

    def _portions(self, path: Location, rows_before: int, own: range | None) -> Iterator[Portion]:
        """Yields the blocks of one file that hold the `own` rows, or all its rows for None.

        `own` counts the rows of the wanted groups. `rows_before` rows are in the earlier files.
        """
        seen = 0
        with _open(path, lambda: seen) as (stream, file):
            groups = self._groups[path]
            if _row_group_sizes(file) != groups.sizes and own is not None:
                raise ValueError(f"{path} has changed since it was listed. Call the reader again.")
            if own is None:
                groups = self._find_groups(path, stream, file)
                own = range(groups.count_wanted())
            stored = flat_schema(file.schema_arrow).names
            names = [name for name in stored if name in self._columns.forms]
            names += self._filter.stored_names(file.schema_arrow) if self._filter else []
            block_rows = _block_rows(file, names)
            uuids = _uuid_columns(file)
            for run, rows, seen in _runs(groups, own):
                for batch in file.iter_batches(block_rows, run, names):
                    stored_rows = pa.Table.from_batches([batch])
                    indices = np.arange(
                        max(rows.start - seen, 0), min(rows.stop - seen, len(batch))
                    )
                    if self._filter:
                        indices = indices[self._filter.passes(path, stored_rows)[indices]]
                    parse = functools.partial(self._parse, path, stored_rows, seen, uuids)
                    yield Portion(path, Block(len(batch), parse), rows_before + seen, indices)
                    seen += len(batch)
                    if seen >= rows.stop:
                        break

    def _parse(
        self,
        path: Location,
        stored: pa.Table,
        rows_before: int,
        uuids: set[str],
        indices: npt.NDArray[np.int64],
    ) -> pa.RecordBatch:
        """Converts the rows at `indices` of a block, before which its file has `rows_before`."""

        def error(index: int, cause: str) -> ValueError:
            return ValueError(f"{path}, row {rows_before + index + 1}: {cause}")

        return self._columns.convert(path, _with_uuids(stored, uuids), indices, error)


def _runs(groups: _RowGroups, own: range) -> Iterator[tuple[list[int], range, int]]:
    """Yields each run of neighbouring wanted groups that has some of the `own` rows.

    `own` counts the rows of the wanted groups. With a run come those of its rows that are among
    them, and its first row, both counted over the whole file.
    """
    starts = [0, *itertools.accumulate(groups.sizes)]
    wanted_before = 0
    touched = []
    for group in groups.wanted:
        if wanted_before < own.stop and own.start < wanted_before + groups.sizes[group]:
            touched.append((starts[group] - wanted_before, group))
        wanted_before += groups.sizes[group]
    # Neighbours have equally many unwanted rows before them.
    for unwanted, members in itertools.groupby(touched, key=lambda pair: pair[0]):
        run = [group for _, group in members]
        yield run, range(own.start + unwanted, own.stop + unwanted), starts[run[0]]


def _row_group_sizes(file: pq.ParquetFile) -> list[int]:
    return [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]


def _block_rows(file: pq.ParquetFile, names: list[str]) -> int:
    """Returns how many rows of the named columns to decode at a time, going by one row group."""
    group = file.metadata.row_group(int(np.argmax(_row_group_sizes(file))))
    tops = {name.partition(".")[0] for name in names}
    total = _BYTES_IN_A_VALUE * group.num_rows
    for chunk in map(group.column, range(group.num_columns)):
        if chunk.path_in_schema.partition(".")[0] in tops:
            total += max(chunk.total_uncompressed_size, _BYTES_IN_A_VALUE * chunk.num_values)
    return 1 << max(round(np.log2(BLOCK_BYTES * group.num_rows / total)), 0)


def _uuid_columns(file: pq.ParquetFile) -> set[str]:
    """Returns the names of the UUID columns, which older releases of pyarrow give as bytes."""
    leaves = [file.schema.column(index) for index in range(len(file.schema))]
    paths = [leaf.path for leaf in leaves if leaf.logical_type.type == "UUID"]
    return {path.partition(".list.")[0] for path in paths}


def _with_uuids(stored: pa.Table, uuids: set[str]) -> pa.Table:
    """Returns the table with Arrow's type of UUID for the bytes in the columns `uuids`."""
    if not uuids:
        return stored
    stored = flatten_structs(stored)
    for index, field in enumerate(stored.schema):
        if field.name in uuids and field.type in (pa.binary(16), pa.list_(pa.binary(16))):
            kind = pa.uuid() if field.type == pa.binary(16) else pa.list_(pa.uuid())
            stored = stored.set_column(index, field.name, stored[index].cast(kind))
    return stored


@contextlib.contextmanager
def _open(
    path: Location, rows_seen: Callable[[], int]
) -> Iterator[tuple[BinaryIO, pq.ParquetFile]]:
    """Opens a Parquet file, and turns Arrow's errors in the block into a helpful ValueError.

    `rows_seen()` tells how many of the file's rows have been passed, for that error's message.
    """
    # Columns are read side by side, so reading ahead in the file would fetch what is not wanted.
    storage = storage_at(path)
    with storage.open_for_seeking() as stream:
        try:
            # By default Arrow loads whole row groups, which may be as large as the file. It also
            # reads Spark's INT96 as nanoseconds, which wrap around in the year 2262.
            file = pq.ParquetFile(
                stream,
                pre_buffer=False,
                buffer_size=storage.seek_buffer_bytes,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit="us",
            )
            yield stream, file
        except ObjectStoreError:
            raise
        except (pa.ArrowException, OSError) as failure:
            stream.seek(0)
            if description := _describe_other_format(stream.read(START_BYTES)):
                raise ValueError(f"{path}: {description}") from None
            raise ValueError(
                f"{path}, from row {rows_seen() + 1}: this is not a whole Parquet file ({failure}) "
                "Copy it again, or leave it out with a glob."
            ) from None


def _describe_other_format(start: bytes) -> str | None:
    """Returns what an unreadable file is, by its first bytes. None if it may be Parquet."""
    if start.startswith(b"PAR1"):
        return None
    if description := describe_format(start):
        return description
    if start.startswith(GZIP_MAGIC):
        return (
            "the whole file is gzipped, but Parquet is read from its end. Unpack it with gunzip, "
            "or use read_csv if it holds text."
        )
    if start and (is_utf16(start) or b"\0" not in start):
        return "this is text, not Parquet. Use read_csv, or leave it out with a glob."
    return None
