"""Noticing a step of the user's own whose gradients cannot be joined exactly.

They are joined as those of means over each rank's examples.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_sharded_emb.internals.loss_forms import Form, form_of, is_clipped
from keras_sharded_emb.internals.patches import wrapped
from keras_sharded_emb.training.optimizers.wrapper import DistributedOptimizer

PROBLEMS = {
    Form.SUM: "is a sum over the batch",
    Form.CURVED: "is a curved function of a sum or a mean over the batch",
    Form.RATIO: "divides by a sum over the batch, such as that of a mask",
}


@contextlib.contextmanager
def checking_gradients() -> Iterator[None]:
    made: set[tf.Operation] = set()

    def gradient(method: Any, tape: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        if tf.is_symbolic_tensor(target) and (problem := PROBLEMS.get(form_of(target))):
            _warn(f"The loss {problem}", "Wrap each sum over the batch in kse.global_sum.")
        found = method(tape, target, *args, **kwargs)
        made.update(target.graph.get_operations() if tf.is_symbolic_tensor(target) else [])
        return found

    def apply(method: Any, optimizer: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
        if made and any(is_clipped(each, made) for each in grads):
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
