"""Errors that are found while a step runs, with their messages intact."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_sharded_emb.internals.ops import REFUSAL


class StepError(tf.errors.InvalidArgumentError, ValueError):
    """A graph reports a ValueError as an InvalidArgumentError, so eager code raises both."""


def refuse_if(
    condition: tf.Tensor, message: str | Callable[..., str], *facts: tf.Tensor
) -> tf.Tensor:
    """An op that fails if `condition` holds. A function makes the message from `facts`."""

    # Python writes the message, since tf.Assert would escape the quotes in it.
    def fail(*values: np.ndarray) -> np.ndarray:
        raise StepError(None, None, message if isinstance(message, str) else message(*values))

    return tf.cond(
        condition,
        lambda: tf.numpy_function(fail, list(facts), tf.bool, name=REFUSAL),
        lambda: tf.constant(True),
    )
