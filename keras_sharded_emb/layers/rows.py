"""NumPy access to a table by global id."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import tensorflow as tf

from keras_sharded_emb.distributed import job
from keras_sharded_emb.distributed.meeting import gather_arrays, meet, together
from keras_sharded_emb.kernels.portable.route import owners_of
from keras_sharded_emb.layers.census import count_rows
from keras_sharded_emb.lookup.inputs import check_id_type
from keras_sharded_emb.tables.store import Store

Method = TypeVar("Method", bound=Callable[..., Any])


def _outside_any_trace(method: Method) -> Method:
    """Keras may run a parent's `build` inside a trace, which would drop a write."""

    @functools.wraps(method)
    def at_once(*args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if tf.executing_eagerly() else tf.init_scope():
            return method(*args, **kwargs)

    return cast(Method, at_once)


class RowAccess:
    """The row methods of a layer with one table, and of `collection.tables[name]`."""

    store: Store

    @property
    def shards(self) -> list[Any]:
        """The variables that hold this rank's rows, each `(rows, output_dim)`. Not collective."""
        return list(self.store.shards)

    @_outside_any_trace
    def read_rows(self, ids: Any) -> np.ndarray:
        """Returns rows by id. Every rank must call it, with the same ids, and gets them all.

        Args:
            ids: Integers of any shape. A key that a dynamic table does not hold gives zeros.

        Shapes:
            `(...)` gives float32 `(..., output_dim)`.
        """
        with together("read_rows"):
            wanted = self._checked(ids)
        flat, store = wanted.ravel(), self.store
        _check_same("read_rows", "ids", flat)
        rows = np.array(store.read(flat[store.owns(flat)]))
        if store.is_remote:
            owners = store.partition.owner(flat)
            parts, rows = (
                gather_arrays("read_rows", rows),
                np.empty((len(flat), rows.shape[1]), "f4"),
            )
            for rank, part in enumerate(parts):
                rows[owners == rank] = part
        return rows.reshape(*wanted.shape, store.output_dim)

    @_outside_any_trace
    def write_rows(self, ids: Any, values: Any) -> None:
        """Sets rows by id. Every rank must call it, with the same arguments.

        A dynamic table creates the rows. Optimizer state stays as it is.

        Args:
            ids: Integers of any shape. Of a repeated id, the last value counts.
            values: The new rows.

        Shapes:
            `ids` is `(...)` and `values` is `(..., output_dim)`.
        """
        with together("write_rows"):
            wanted, rows = self._checked(ids), np.asarray(values, np.float32)
            expected = (*wanted.shape, self.store.output_dim)
            if rows.shape != expected and (rows.size or wanted.size):
                raise ValueError(
                    f"{self.store.label} got values of shape {rows.shape}. Give one row for each "
                    f"id: {expected}."
                )
        flat, rows = wanted.ravel(), rows.reshape(wanted.size, self.store.output_dim)
        _check_same("write_rows", "ids or values", flat, rows)
        last = len(flat) - 1 - np.unique(flat[::-1], return_index=True)[1]
        last = last[self.store.owns(flat[last])]
        self.store.write(flat[last], {"rows": rows[last]})
        count_rows("write_rows", [self.store])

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
            owners = store.partition.owner(ids) if store.is_remote else job.rank()
            return np.broadcast_to(owners, ids.shape).astype(np.int64)
        check_id_type(ids.dtype, store.label)
        ids = tf.cast(ids, tf.int64)
        if not store.is_remote:
            return tf.zeros_like(ids) + job.rank()
        return tf.cast(owners_of(ids, store.partition), tf.int64)

    @_outside_any_trace
    def num_rows(self) -> int:
        """Returns the number of rows over all ranks. Every rank must call it."""
        return count_rows("num_rows", [self.store])[0]

    def _checked(self, ids: Any) -> np.ndarray:
        array, store = np.asarray(ids), self.store
        if array.size and (array.dtype.kind not in "iu" or array.max() >= 2**63):
            raise TypeError(f"{store.label} got ids of type {array.dtype}. Ids must fit int64.")
        array = array.astype(np.int64)
        if store.input_dim is not None:
            bad = array[(array < 0) | (array >= store.input_dim)]
            if bad.size:
                raise ValueError(
                    f"{store.label} has {store.input_dim:,} rows, so it has no id {bad[0]}. Use "
                    f"ids from 0 to {store.input_dim - 1}."
                )
        return array


def _check_same(method: str, what: str, *arrays: np.ndarray) -> None:
    if job.size() == 1:
        return
    digests = meet(method, [hashlib.sha256(array.tobytes()).hexdigest() for array in arrays])
    for rank, digest in enumerate(digests):
        if digest != digests[0]:
            raise ValueError(
                f"Ranks 0 and {rank} gave {method} different {what}. Every rank must pass the "
                "same arguments."
            )
