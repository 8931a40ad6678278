"""NumPy access to a table by global id."""

import hashlib
from typing import Any

import numpy as np
import tensorflow as tf

from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.internals.graphs import eagerly
from keras_sharded_emb.kernels.portable.route import owners_of
from keras_sharded_emb.lookup.inputs import check_id_type
from keras_sharded_emb.specs.layout import ROW_DTYPE
from keras_sharded_emb.tables.census import count_rows
from keras_sharded_emb.tables.store import Store


class RowAccess:
    """The row methods of a layer with one table, and of `collection.tables[name]`."""

    store: Store

    @property
    def shards(self) -> list[Any]:
        """The variables that hold this rank's rows, each `(rows, output_dim)`. Not collective."""
        return list(self.store.shards)

    @eagerly()
    def read_rows(self, ids: Any) -> np.ndarray:
        """Returns rows by id. Every rank must call it, with the same ids, and gets them all.

        Args:
            ids: Integers of any shape. A key that a dynamic table does not hold gives zeros.

        Shapes:
            `(...)` gives float32 `(..., output_dim)`.
        """
        with self.store.job.fail_on_all_ranks("read_rows"):
            wanted = self._checked(ids)
        flat, store = wanted.ravel(), self.store
        _check_same(store.job, "read_rows", "ids", flat)
        rows = np.array(store.read(flat[store.owns(flat)]), ROW_DTYPE)
        if store.is_remote:
            owners = store.partition.owner(flat)
            parts = store.job.all_gather_array("read_rows", rows)
            rows = np.empty((len(flat), store.output_dim), rows.dtype)
            for rank, part in enumerate(parts):
                rows[owners == rank] = part
        return rows.reshape(*wanted.shape, store.output_dim)

    @eagerly()
    def write_rows(self, ids: Any, values: Any) -> None:
        """Sets rows by id. Every rank must call it, with the same arguments.

        A dynamic table creates the rows, and counts them as just seen. Optimizer state stays as it
        is. Rows in 16 bits are rounded to the nearest.

        Args:
            ids: Integers of any shape. Of a repeated id, the last value counts.
            values: The new rows.

        Shapes:
            `ids` is `(...)` and `values` is `(..., output_dim)`.
        """
        with self.store.job.fail_on_all_ranks("write_rows"):
            wanted, rows = self._checked(ids), np.asarray(values, ROW_DTYPE)
            expected = (*wanted.shape, self.store.output_dim)
            if rows.shape != expected and (rows.size or wanted.size):
                raise ValueError(
                    f"{self.store.label} got values of shape {rows.shape}. Give one row for each "
                    f"id: {expected}."
                )
            self.store.check_range(rows)
        flat, rows = wanted.ravel(), rows.reshape(wanted.size, self.store.output_dim)
        _check_same(self.store.job, "write_rows", "ids or values", flat, rows)
        last = len(flat) - 1 - np.unique(flat[::-1], return_index=True)[1]
        last = last[self.store.owns(flat[last])]
        with self.store.job.fail_on_all_ranks("write_rows"):
            self.store.write(flat[last], {"rows": rows[last]})
        count_rows(self.store.job, "write_rows", [self.store])

    @tf.autograph.experimental.do_not_convert
    def owner_of(self, ids: Any) -> Any:
        """Returns the rank that holds each id. It is not collective, and works in `tf.data`.

        Args:
            ids: A dense or ragged tensor, which gives one, or else an array, which gives an
                array. A replicated table gives the caller's own rank.

        Shapes:
            `(...)` gives int64 `(...)`.
        """
        store = self.store
        if isinstance(ids, tf.RaggedTensor):
            return ids.with_flat_values(self.owner_of(ids.flat_values))
        if not tf.is_tensor(ids):
            ids = self._checked(ids)
            owners = store.partition.owner(ids) if store.is_remote else store.job.rank
            return np.broadcast_to(owners, ids.shape).astype(np.int64)
        check_id_type(ids.dtype, store.label)
        ids = tf.cast(ids, tf.int64)
        if not store.is_remote:
            return tf.zeros_like(ids) + store.job.rank
        return tf.cast(owners_of(ids, store.partition), tf.int64)

    @eagerly()
    def num_rows(self) -> int:
        """Returns the number of rows over all ranks. Every rank must call it."""
        count_rows(self.store.job, "num_rows", [self.store])
        return self.store.total_rows()[0]

    def _checked(self, ids: Any) -> np.ndarray:
        array, store = np.asarray(ids), self.store
        if array.size and (array.dtype.kind not in "iu" or array.max() >= 2**63):
            raise TypeError(f"{store.label} got ids of type {array.dtype}. Ids must fit int64.")
        array = array.astype(np.int64)
        for place in store.out_of_range(array):
            raise ValueError(
                f"{store.label} has {store.input_dim:,} rows, so it has no id {array.flat[place]}. "
                f"Use ids from 0 to {store.partition.rows - 1}."
            )
        return array


def _check_same(job: Job, method: str, what: str, *arrays: np.ndarray) -> None:
    if job.size > 1:
        digests = [hashlib.sha256(array.tobytes()).hexdigest() for array in arrays]
        problem = f"gave {method} different {what}. Every rank must pass the same arguments."
        job.agree(method, digests, lambda found: f"Ranks 0 and {found.rank} {problem}")
