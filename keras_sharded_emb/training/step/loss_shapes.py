"""The shape of a loss's values, from the targets alone, so that its divisor is known early."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

# Lengths that stand in for the unknown ones. No model has them, and none follows from another.
TARGET_LENGTHS = (10_007, 10_037, 10_061, 10_091, 10_133, 10_163)
OTHER_LENGTH = 10_193


def shape_of_values(
    call: Callable[..., Any], y_true: Any, y_pred: Any, traced: Any
) -> list[Any] | None:
    """That of `traced`, which is `call(y_true, y_pred)`. None unless TensorFlow can infer it: a
    loss may also leave examples out, or pair them."""
    if not all(isinstance(y, tf.Tensor) and y.shape.rank for y in (y_true, y_pred)):
        return None
    axes = {TARGET_LENGTHS[n]: n for n, size in enumerate(y_true.shape[:6]) if size is None}
    stand_ins = {axis: length for length, axis in axes.items()}
    specs = [
        tf.TensorSpec(
            [stand_ins.get(n, OTHER_LENGTH) if x is None else x for n, x in enumerate(y.shape)],
            y.dtype,
        )
        for y in (y_true, y_pred)
    ]
    try:
        probe = tf.function(call, specs, autograph=False).get_concrete_function()
    except (TypeError, ValueError):
        return None
    values = probe.structured_outputs
    if not (isinstance(values, tf.Tensor) and values.shape.is_fully_defined()):
        return None
    # What an unknown length has gone into is unknown too, unless it is that length itself.
    real = traced.shape
    if real.rank != values.shape.rank:
        return None
    if any(size is None and x not in axes for size, x in zip(real, values.shape, strict=True)):
        return None
    return [tf.shape(y_true)[axes[size]] if size in axes else size for size in values.shape]
