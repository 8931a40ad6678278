"""A table's gradient for a lookup inside `tf.cond` or `tf.while_loop`, with the tape outside.

TensorFlow would carry it out as a dense tensor of the shard's shape. So the backward pass puts its
rows aside as it goes, and a scalar that was made outside collects them when its own turn comes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_sharded_emb.internals.graphs import custom_gradient, host_variable
from keras_sharded_emb.internals.variables import UnwatchedView
from keras_sharded_emb.kernels.interface import Bags, Gradient
from keras_sharded_emb.lookup.gradients import Backward, as_dense, with_table_gradients
from keras_sharded_emb.tables.store import Store
from keras_sharded_emb.tables.updates import Terms, merge, whole


class Detour:
    """For one lookup. `outside` is the graph in which the tape was opened."""

    def __init__(self, stores: list[Store], outside: tf.Graph) -> None:
        self._aside = {store: _AsideGradients(store.output_dim) for store in stores}
        with outside.as_default():
            for rows in self._aside.values():
                rows.clear()
            (self._token,) = with_table_gradients([tf.zeros(())], stores, self._collect)
            self._views = {
                store: list(map(UnwatchedView, store.rows))
                for store in stores
                if not store.is_on_disk
            }

    def rows_of(self, store: Store) -> list[Any]:
        return self._views.get(store, store.rows)

    def attach(self, outputs: list[tf.Tensor], backward: Backward) -> list[tf.Tensor]:
        """As `with_table_gradients`."""
        # A gradient inside control flow may use only variables that the forward pass took in.
        handles = {store: rows.handles() for store, rows in self._aside.items()}

        @custom_gradient
        def attached(*tensors: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[Any]]]:
            def gradient(*upstream: Any) -> list[Any]:
                terms = backward(list(map(as_dense, upstream, outputs)))
                merged = {store: whole(merge({store: terms[store]})[store]) for store in handles}
                writes = [
                    _append(handle, part)
                    for store, sums in merged.items()
                    for handle, part in zip(
                        handles[store], (sums.bags.ids, sums.values), strict=True
                    )
                ]
                with tf.control_dependencies(writes):
                    return [*[None] * len(outputs), tf.identity(0.0)]

            return list(tensors[:-1]), gradient

        return list(attached(*outputs, self._token))

    def _collect(self, upstream: list[tf.Tensor]) -> Terms:
        with tf.control_dependencies(upstream):
            return {store: [rows.take()] for store, rows in self._aside.items()}


class _AsideGradients:
    """Gradients by address."""

    def __init__(self, width: int) -> None:
        self._empty = np.zeros(0, np.int64), np.zeros((0, width), np.float32)
        self._parts = [host_variable(empty, (None, *empty.shape[1:])) for empty in self._empty]

    def handles(self) -> list[tf.Tensor]:
        return [tf.convert_to_tensor(part.handle) for part in self._parts]

    def take(self) -> Gradient:
        addresses, values = (part.read_value() for part in self._parts)
        self.clear()
        return Gradient(Bags(addresses), values)

    def clear(self) -> None:
        for part, empty in zip(self._parts, self._empty, strict=True):
            part.assign(empty, read_value=False)


def _append(handle: tf.Tensor, part: tf.Tensor) -> tf.Operation:
    earlier = tf.raw_ops.ReadVariableOp(resource=handle, dtype=part.dtype)
    return tf.raw_ops.AssignVariableOp(resource=handle, value=tf.concat([earlier, part], 0))
