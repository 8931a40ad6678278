"""Noticing a loss of the user's own that is no mean over the rank's examples.

Gradients are joined as those of such means. The last steps of a traced loss are sums and means of
the batch, and then arithmetic on scalars, which is enough to tell the usual exceptions.
"""

import contextlib
import enum
import functools
import warnings
from typing import Any

import tensorflow as tf

from keras_sharded_emb.internals.patches import wrapped

DIVISIONS = ("RealDiv", "DivNoNan")
LINEAR = ("AddV2", "AddN", "Sub", "Neg", "Cast", "Identity", "Pack", "Sum", "Mean", "Reshape")
CURVED = ("Sqrt", "Rsqrt", "Log", "Exp", "Square", "Pow")


class Form(enum.IntEnum):
    """Of a scalar. In a sum of scalars, the last in this order decides."""

    OTHER = 0
    MEAN = 1
    SUM = 2
    CURVED = 3
    RATIO = 4


PROBLEMS = {
    Form.SUM: "is a sum over the batch",
    Form.CURVED: "is a curved function of a sum or a mean over the batch",
    Form.RATIO: "divides by a sum over the batch, such as that of a mask",
}


def checking_losses() -> contextlib.AbstractContextManager[None]:
    def gradient(method: Any, tape: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        if tf.is_symbolic_tensor(target) and (problem := _problem(target)):
            warnings.warn(
                f"The loss {problem}, but each rank sees only its own examples, so the ranks do "
                "not train as one process would. Wrap each sum over the batch in kse.global_sum.",
                stacklevel=1,
            )
        return method(tape, target, *args, **kwargs)

    return wrapped(tf.GradientTape, "gradient", gradient)


def _problem(loss: tf.Tensor) -> str | None:
    # What was gathered is the joined batch already.
    if any(op.type == "HorovodAllgather" for op in loss.graph.get_operations()):
        return None

    @functools.cache
    def form(op: tf.Operation) -> Form:
        # Compiled losses and global sums end in a custom gradient.
        if op.type == "IdentityN" or not op.inputs:
            return Form.OTHER
        if op.type in ("Sum", "Mean") and not op.inputs[0].shape.is_fully_defined():
            is_whole = op.outputs[0].shape.is_fully_defined()
            return Form[op.type.upper()] if is_whole else Form.OTHER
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

    return PROBLEMS.get(form(loss.op))
