"""Noticing a step of the user's own whose gradients cannot be joined exactly.

They are joined as those of means over each rank's examples. A traced loss ends in sums and means of
the batch, and then in arithmetic on scalars, which is enough to tell the usual exceptions.
"""

import contextlib
import enum
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_sharded_emb.internals.patches import wrapped
from keras_sharded_emb.training.optimizer import DistributedOptimizer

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


PROBLEMS = {
    Form.SUM: "is a sum over the batch",
    Form.CURVED: "is a curved function of a sum or a mean over the batch",
    Form.RATIO: "divides by a sum over the batch, such as that of a mask",
}


@contextlib.contextmanager
def checking_gradients() -> Iterator[None]:
    made: set[tf.Operation] = set()

    def gradient(method: Any, tape: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        if tf.is_symbolic_tensor(target) and (problem := _problem(target)):
            _warn(f"The loss {problem}", "Wrap each sum over the batch in kse.global_sum.")
        found = method(tape, target, *args, **kwargs)
        made.update(target.graph.get_operations() if tf.is_symbolic_tensor(target) else [])
        return found

    def apply(method: Any, optimizer: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
        if made and any(_is_clipped(each, made) for each in grads):
            cure = "Give the optimizer clipnorm, global_clipnorm or clipvalue instead."
            _warn("The step clips its gradients before the ranks have joined them", cure)
        return method(optimizer, grads, *args, **kwargs)

    with (
        wrapped(tf.GradientTape, "gradient", gradient),
        wrapped(DistributedOptimizer, "apply", apply),
    ):
        yield


def _warn(problem: str, cure: str) -> None:
    warnings.warn(
        f"{problem}, but each rank sees only its own examples, so the ranks do not train as one "
        f"process would. {cure}",
        stacklevel=1,
    )


def _is_clipped(gradient: Any, earlier: set[tf.Operation]) -> bool:
    """Whether the ops since the tape's clip it. A table's values are joined, but not its norm."""
    is_table = isinstance(gradient, tf.IndexedSlices)
    tensor = gradient.values if is_table else gradient
    pending, seen = [tensor.op] if tf.is_symbolic_tensor(tensor) else [], set()
    while pending:
        op = pending.pop()
        if op not in earlier and op not in seen:
            if op.type in NORMS or (op.type in LIMITS and not is_table):
                return True
            seen.add(op)
            pending += [each.op for each in op.inputs]
    return False


def _problem(loss: tf.Tensor) -> str | None:
    # What was gathered is the joined batch already.
    if any(op.type == "HorovodAllgather" for op in loss.graph.get_operations()):
        return None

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

    return PROBLEMS.get(form(loss.op))
