"""The Python side of one rank's part of a table on disk. core/disk.h does the work."""

import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_sharded_emb.format.specs.layout import STORAGE_DTYPES, Column, record_bytes
from keras_sharded_emb.kernels.interface import RowIds, Uniform

# The file is written in segments: large enough to keep a disk busy, and small beside the cache.
MIN_SEGMENT_BYTES = 64 << 10
MAX_SEGMENT_BYTES = 1 << 20
# A segment is larger if it must be, to hold so many records with so many slots each.
MIN_SEGMENT_RECORDS = 16
MAX_SLOTS = 3


class DiskCounts(NamedTuple):
    """The statistics of a table on disk. All but the last two add up from its creation.

    Attributes:
        ids: The ids that lookups have asked for.
        missed_ids: Those whose rows had to come from the file.
        rows_read: The distinct rows behind the missed ids.
        rows_prefetched: Those of `rows_read` that had been requested ahead of their lookup.
        cache_rows: How many rows the cache can hold.
    """

    ids: int
    missed_ids: int
    rows_read: int
    rows_prefetched: int
    bytes_read: int
    bytes_written: int
    file_bytes: int
    cache_rows: int


class DiskColumn:
    """A column of a table on disk. It stands in for the one variable of a `Shards`."""

    def __init__(self, rows: "DiskRows", number: int, column: Column) -> None:
        """Makes a handle on the rows, or on one optimizer slot, of a table on disk.

        Args:
            rows: The table that holds the values.
            number: Identifies this column to the ops. The embedding rows are number 0.
            column: Its width, type and initial value.
        """
        self.rows = rows
        self.number = number
        self.column = column
        self.shape = tf.TensorShape((None, column.width))
        self.dtype = tf.as_dtype(column.dtype)

    def sparse_read(self, addresses: tf.Tensor) -> tf.Tensor:
        """Returns the rows at `addresses`, as the method of a `tf.Variable` does."""
        _, (values,) = self.rows.read(addresses, [self])
        return values


class DiskRows:
    """One rank's rows and slots of a table, in a file behind a cache.

    A row that was never written reads as its initial values.
    """

    def __init__(
        self,
        ops: ModuleType,
        holder: tf.Variable,
        descriptor: int,
        owner: str,
        *,
        rows: Column,
        size: int,
        ids: RowIds,
        initial: Uniform,
        cache_bytes: int,
        patience: int,
    ) -> None:
        """Opens the C++ table.

        Args:
            ops: The library of native ops.
            holder: An empty variable, which comes to own the C++ table.
            descriptor: That of an empty file, which the table keeps open.
            owner: Text that names the table and its folder at the start of an error message.
            rows: The width and type of a row.
            size: The number of rows, unless `ids` has keys.
            ids: The seed and each row's id, from which its initial values are drawn.
            cache_bytes: The cache's expected size, from which that of the file's segments is
                chosen. `arrange` sizes the cache itself.
            patience: How many lookups in a row go on after a failed write, so that `check` can
                report it first.
        """
        self._ops = ops
        self.variables = [holder, *ids.variables]
        # Gives each new column its number.
        self._numbers = itertools.count()
        self.segment_bytes = _segment_bytes(rows, cache_bytes)
        dtype_number = STORAGE_DTYPES.index(rows.dtype)
        numbers = [descriptor, rows.width, dtype_number, self.segment_bytes, size]
        encoded_owner = owner.encode(errors="backslashreplace")
        ops.kse_open_disk(
            [*numbers, patience, *ids.numbers], encoded_owner, *initial, variables=[holder.handle]
        )

    def new_column(self, column: Column) -> DiskColumn:
        """Returns a column with a number that was never used before.

        The first column holds the embedding rows. A later one is an optimizer slot, and holds
        values only while it is among the `slots` last given to `arrange`.
        """
        return DiskColumn(self, next(self._numbers), column)

    def arrange(self, cache_bytes: int, slots: Sequence[DiskColumn]) -> None:
        """Sets the cache's size and the optimizer's slots. A slot that stays keeps its values."""
        widths = tf.constant([slot.column.width for slot in slots], tf.int64)
        fills = tf.constant([slot.column.fill for slot in slots], tf.float32)
        self._ops.kse_arrange_disk(
            cache_bytes, _column_numbers(slots), widths, fills, self._handles()
        )

    def read(
        self, addresses: tf.Tensor, columns: Sequence[DiskColumn]
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Returns whether each row was ever written, and each column's values for those rows.

        The cache stays as it is.
        """
        types = [column.dtype for column in columns]
        written, values = self._ops.kse_read_disk(
            addresses, _column_numbers(columns), self._handles(), types
        )
        written.set_shape((None,))
        for tensor, column in zip(values, columns, strict=True):
            tensor.set_shape(column.shape)
        return written, list(values)

    def start_window(self, window_id: int, segments: range) -> None:
        """Starts to read consecutive segments of the file into a window, in place of its last."""
        self._ops.kse_start_disk_window(window_id, segments.start, len(segments), self._handles())

    def list_window(self, window_id: int) -> np.ndarray:
        """Waits for a window, and returns the addresses of the rows that `read` now finds in it."""
        return np.asarray(self._ops.kse_list_disk_window(window_id, self._handles()))

    def drop_window(self, window_id: int) -> None:
        """Frees a window's memory, if it was ever started."""
        self._ops.kse_drop_disk_window(window_id, self._handles())

    def write(
        self, addresses: tf.Tensor, columns: Sequence[DiskColumn], values: Sequence[tf.Tensor]
    ) -> None:
        """Sets the rows at distinct `addresses`, with a matrix of `values` for each column."""
        self._ops.kse_write_disk(addresses, _column_numbers(columns), list(values), self._handles())

    def prefetch(self, addresses: tf.Tensor) -> None:
        """Starts to read the rows that a coming lookup will miss."""
        self._ops.kse_prefetch_disk(addresses, self._handles())

    def remove(self, removed: tf.Tensor, movers: tf.Tensor, holes: tf.Tensor) -> tf.Tensor:
        """Returns an op that deletes the rows at `removed`, and moves `movers` to `holes`.

        All three are addresses, and the holes are among the removed ones.
        """
        return self._ops.kse_remove_from_disk(removed, movers, holes, self._handles())

    def check(self) -> None:
        """Raises the error of a background write that has failed, unless it succeeds now."""
        self._ops.kse_check_disk(self._handles())

    def clear(self) -> None:
        """Empties the file and the cache, so that every row has its initial values again."""
        self._ops.kse_clear_disk(self._handles())

    def counts(self) -> DiskCounts:
        return DiskCounts(*self._ops.kse_disk_counts(self._handles()).numpy().tolist())

    def _handles(self) -> list[tf.Tensor]:
        """Returns the `variables` input of an op on this table."""
        return [variable.handle for variable in self.variables]


def on_disk(shards: Sequence[tf.Variable | DiskColumn]) -> DiskRows | None:
    """Returns the table on disk that holds a column, or None for a column in memory."""
    return shards[0].rows if isinstance(shards[0], DiskColumn) else None


def _segment_bytes(rows: Column, cache_bytes: int) -> int:
    """Returns the size of the segments in which the file is written, a power of two."""
    # A record is a row with its optimizer slots. A segment also lists its address, in 8 bytes.
    largest_record = record_bytes(rows.width, rows.dtype, MAX_SLOTS * rows.width) + 8
    preferred = int(np.clip(cache_bytes // 256, MIN_SEGMENT_BYTES, MAX_SEGMENT_BYTES))
    needed = max(preferred, MIN_SEGMENT_RECORDS * largest_record)
    return 1 << (needed - 1).bit_length()


def _column_numbers(columns: Sequence[DiskColumn]) -> tf.Tensor:
    return tf.constant([column.number for column in columns], tf.int64)
