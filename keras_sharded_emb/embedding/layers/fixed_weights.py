"""A fixed table as `get_weights` gives it: a float32 matrix whose row `i` is that of id `i`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from keras_sharded_emb.embedding.tables.local_table import LocalTable
from keras_sharded_emb.embedding.tables.memory import check_room
from keras_sharded_emb.format.specs.layout import ROW_DTYPE, row_chunks

GATHER = "the first read of a table from get_weights"
TOO_LARGE = "Use read_rows or local_rows, or kse.save."


class ShardedArray(np.lib.mixins.NDArrayOperatorsMixin):
    """A copy of a table that is split over the ranks, which acts as a NumPy array of all its rows.

    Each rank holds only its own rows until the values are first read, which every rank must do.
    So any rank may call `get_weights` alone, and `set_weights` takes the copy back with no traffic.
    """

    ndim = 2
    dtype = np.dtype(ROW_DTYPE)

    def __init__(self, local_table: LocalTable, rows: np.ndarray) -> None:
        """Takes `rows`, a copy of those rows of `local_table` that this rank holds."""
        self.shape = (local_table.partition.rows, local_table.output_dim)
        self.size = local_table.partition.rows * local_table.output_dim
        self.nbytes = self.size * self.dtype.itemsize
        self.is_gathered = False
        # This rank's rows in their local order or, once gathered, all rows in id order.
        self.rows = rows
        self._job = local_table.job
        self._label = local_table.label
        self._partition = local_table.partition

    def fits(self, local_table: LocalTable) -> bool:
        """Returns whether `self.rows` are just the rows that this rank holds of `local_table`."""
        return not self.is_gathered and local_table.partition == self._partition

    def gather(self) -> np.ndarray:
        """Returns all rows. The first call is collective."""
        if self.is_gathered:
            return self.rows
        job = self._job
        with job.fail_on_all_ranks(GATHER):
            check_room(self.nbytes, f"{self._label}, as one array on each rank,", TOO_LARGE, job)
            whole = np.empty(self.shape, self.dtype)
        job.agree(
            GATHER, [self._label, self.shape], lambda found: _different_tables_message(found.rank)
        )
        longest = max(map(self._partition.local_rows, range(job.size)))
        for start, stop in row_chunks(longest, self.shape[1]):
            for rank, part in enumerate(job.all_gather_array(GATHER, self.rows[start:stop])):
                whole[self._partition.ids_of(start + np.arange(len(part)), rank)] = part
        self.rows = whole
        self.is_gathered = True
        return whole

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return self.gather().astype(dtype or self.dtype, copy=bool(copy))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        """Applies a NumPy ufunc, after gathering each `ShardedArray` among its operands."""
        if "out" in kwargs:
            kwargs["out"] = tuple(map(_gathered, kwargs["out"]))
        return getattr(ufunc, method)(*map(_gathered, inputs), **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Returns a public NumPy attribute, such as `mean`, of the gathered array."""
        # Code that merely probes for an attribute must not start a collective.
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self.gather(), name)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[np.ndarray]:
        # A generator, so that asking whether this is iterable starts no collective.
        yield from self.gather()

    def __getitem__(self, index: Any) -> Any:
        return self.gather()[index]

    def __setitem__(self, index: Any, value: ArrayLike) -> None:
        self.gather()[index] = value

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedArray":
        """Copies the rows that are here, without gathering the other ranks'."""
        copied = object.__new__(ShardedArray)
        vars(copied).update(vars(self), rows=self.rows.copy())
        return copied

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles all rows as a plain array, which may need the collective `gather`."""
        return np.array, (self.gather(),)

    def __repr__(self) -> str:
        if self.is_gathered:
            return repr(self.rows)
        return f"<{self._label}, of shape {self.shape}; numpy.asarray on every rank gathers it>"


def read_fixed(local_table: LocalTable) -> np.ndarray | ShardedArray:
    """Returns a copy of the table. It is not collective."""
    rows = _own_rows(local_table)
    return ShardedArray(local_table, rows) if local_table.is_remote else rows


def _own_rows(local_table: LocalTable) -> np.ndarray:
    """Returns this rank's present rows: in its local order, or in id order if it has them all."""
    rows = np.empty((local_table.local_rows(), local_table.output_dim), ROW_DTYPE)
    if len(local_table.shards) == 1 and local_table.lag is None:
        # The shard holds just these values in this order, so no row has to be looked up.
        local_table.require_not_half_restored()
        for start, stop in row_chunks(*rows.shape):
            rows[start:stop] = local_table.read_segment(0, "rows", start, stop)
        return rows
    for ids in local_table.all_ids(local_table.partition.rows):
        # `key` gives an id's position among this rank's rows.
        positions = local_table.partition.key(ids) if local_table.is_remote else ids
        rows[positions] = local_table.read(ids)
    return rows


def check_fixed(local_table: LocalTable, value: ArrayLike) -> np.ndarray | ShardedArray:
    """Returns a matrix of the table's shape as `write_fixed` takes it. It is not collective.

    Raises ValueError if a value would overflow the table's `storage_dtype`.
    """
    if isinstance(value, ShardedArray) and not value.is_gathered:
        local_table.check_range(value.rows)
        return value
    rows = np.ascontiguousarray(value, ROW_DTYPE)
    local_table.check_range(rows)
    return rows


def write_fixed(local_table: LocalTable, value: np.ndarray | ShardedArray) -> None:
    """Sets this rank's rows from the whole table's matrix. Their optimizer state stays as it is."""
    for ids in local_table.all_ids(local_table.partition.rows):
        if isinstance(value, ShardedArray) and value.fits(local_table):
            rows = value.rows[local_table.partition.key(ids)]
        else:
            rows = value[ids]
        local_table.write(ids, {"rows": rows})


def _gathered(value: object) -> object:
    return value.gather() if isinstance(value, ShardedArray) else value


def _different_tables_message(rank: int) -> str:
    return f"Ranks 0 and {rank} read different tables from get_weights. Read them in one order."
