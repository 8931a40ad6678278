"""Telling from a trace's ops how a loss reduces its batch, and whether gradients are clipped.

A traced loss ends in sums and means of the batch, and then in arithmetic on scalars.
"""

import enum
import functools
from typing import Any

import tensorflow as tf

from keras_sharded_emb.internals.ops import ancestors

DIVISIONS = ("RealDiv", "DivNoNan")
LINEAR = ("AddV2", "AddN", "Sub", "Neg", "Cast", "Identity", "Pack", "Sum", "Mean", "Reshape")
CURVED = ("Sqrt", "Rsqrt", "Log", "Exp", "Square", "Pow")
NORMS = ("L2Loss", "Sqrt", "Rsqrt")
LIMITS = ("ClipByValue", "Maximum", "Minimum")


class Form(enum.IntEnum):
    """Of a scalar. In a sum of scalars, the last in this order decides."""

    OTHER = 0
    MEAN = 1
    SUM = 2
    CURVED = 3
    RATIO = 4


def form_of(loss: tf.Tensor) -> Form:
    # What was gathered is the joined batch already.
    if any(op.type == "HorovodAllgather" for op in loss.graph.get_operations()):
        return Form.OTHER

    @functools.cache
    def form(op: tf.Operation) -> Form:
        # Compiled losses and global sums end in a custom gradient.
        if op.type == "IdentityN" or not op.inputs:
            return Form.OTHER
        if op.type in ("Sum", "L2Loss", "Mean") and not op.inputs[0].shape.is_fully_defined():
            is_whole = op.outputs[0].shape.is_fully_defined()
            return (Form.MEAN if op.type == "Mean" else Form.SUM) if is_whole else Form.OTHER
        parts = [form(x.op) if x.shape.is_fully_defined() else Form.OTHER for x in op.inputs]
        worst = max(parts)
        if op.type in DIVISIONS and parts[1]:
            return Form.RATIO
        if op.type in CURVED and worst:
            return max(worst, Form.CURVED)
        if op.type in (*DIVISIONS, "Mul") and worst == Form.SUM:
            # The other number may be the size of the batch, unless it scales the loss.
            is_scaling = any(x.op.type == "ReadVariableOp" for x in op.inputs)
            return worst if is_scaling else Form.MEAN
        return worst if op.type in (*LINEAR, *DIVISIONS, "Mul", "Maximum") else Form.OTHER

    return form(loss.op)


def is_clipped(gradient: Any, earlier: set[tf.Operation]) -> bool:
    """Whether the ops since the tape's clip it. A table's values are joined, but not its norm."""
    is_table = isinstance(gradient, tf.IndexedSlices)
    tensor = gradient.values if is_table else gradient
    ends = {tensor.op} - earlier if tf.is_symbolic_tensor(tensor) else set()
    since = ancestors(ends, lambda each: each.op not in earlier) - earlier
    return any(op.type in NORMS or (op.type in LIMITS and not is_table) for op in since)
