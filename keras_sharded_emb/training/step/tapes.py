"""A step's gradients: what the analysis may assume of them, and what cannot be done to them."""

import contextlib
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_sharded_emb.analysis.constants import axes_in
from keras_sharded_emb.analysis.regions import declared
from keras_sharded_emb.analysis.values import Coupled, Mean, Slices, Value, is_same, unfollowed
from keras_sharded_emb.internals.callers import is_called_from
from keras_sharded_emb.internals.patches import wrapped
from keras_sharded_emb.layers.variables import store_of
from keras_sharded_emb.tables.store import Store

REDUCTIONS = ("All", "Any", "EuclideanNorm", "L2Loss", "Max", "Mean", "Min", "Prod", "Sum")
SHAPES = ("Rank", "Shape", "ShapeN", "Size")
OF_TENSOR = "takes the gradient for a tensor that is no weight"


class Tapes:
    """Watches the gradients that one run of a step's Python code takes."""

    def __init__(self) -> None:
        # What comes from a shard's gradient, by `id`. Holding a tensor keeps its id from reuse.
        self._of_shards: dict[int, tuple[Any, Store]] = {}

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return wrapped(tf.GradientTape, "gradient", self._gradient)

    def check_op(self, kind: str, inputs: Sequence[Any], outputs: Sequence[tf.Tensor]) -> None:
        """Refuses an op that reduces a shard's gradient over its rows."""
        found = [self._of_shards[id(x)] for x in inputs if id(x) in self._of_shards]
        if not found or kind in SHAPES:
            return
        tensor, store = found[0]
        axes = (
            axes_in(tf.convert_to_tensor(inputs[-1]), tensor.shape.rank)
            if kind in REDUCTIONS and kind != "L2Loss"
            else None
        )
        if kind not in REDUCTIONS or (axes is not None and 0 not in axes):
            self._of_shards.update({id(output): (output, store) for output in outputs})
        elif not is_called_from("keras_sharded_emb.training.optimizers."):
            raise ValueError(
                f"The step takes a norm, or another reduction, over the gradient of {store.label}. "
                "Each rank has only that of its own rows. Give the optimizer clipnorm, "
                "global_clipnorm or clipvalue instead, or leave the table's gradient out."
            )

    def _gradient(
        self, method: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        leaves, gradients = tf.nest.flatten(sources), []
        upstream = args[0] if args else kwargs.get("output_gradients")

        def take() -> Any:
            found = method(tape, target, sources, *args, **kwargs)
            gradients.extend(tf.nest.flatten(found))
            return found

        def rule(op: tf.Operation, inputs: list[Value]) -> Value | list[Value]:
            # The gradient of a mean over the ranks is the mean of their gradients.
            count = len(tf.nest.flatten(target))
            others: list[Value] = []
            others += [x for x in inputs[:count] if not (isinstance(x, Mean) or is_same(x))]
            others += [x for x in inputs[count:] if not is_same(x)]
            if others:
                return unfollowed(op, others)
            return [_value_of(op, *pair) for pair in zip(leaves, gradients, strict=True)]

        found = declared(rule, [target, upstream], take)
        for source, gradient in zip(leaves, gradients, strict=True):
            store = store_of(source)
            if store is not None and store.is_remote and isinstance(gradient, tf.IndexedSlices):
                self._of_shards[id(gradient.values)] = gradient.values, store
        return found


def _value_of(op: tf.Operation, source: Any, gradient: Any) -> Value:
    if not isinstance(source, keras.Variable | tf.Variable):
        return Coupled(op, reason=OF_TENSOR)
    return Slices() if isinstance(gradient, tf.IndexedSlices) else Mean(op)
