"""Tensors from Arrow's buffers, without a Python object for any value.

It takes two steps, so that a `tf.data` pipeline can do the first in Python and the second in its
graph: `to_buffers` gives NumPy arrays, and `from_buffers` makes a tensor of them.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import tensorflow as tf

from keras_sharded_emb.model_inputs.arrow_values import is_string, string_buffers


def to_buffers(values: pa.Array) -> list[np.ndarray]:
    """Returns the arrays that hold some numbers, booleans or strings, none of which is null.

    Numbers share Arrow's memory. Strings give all their bytes as one, their starts and lengths.
    """
    if not is_string(values.type):
        return [values.to_numpy(zero_copy_only=False)]
    content, offsets = string_buffers(values)
    return [np.array(content.tobytes(), object), offsets[:-1], np.diff(offsets)]


def from_buffers(buffers: Sequence[np.ndarray | tf.Tensor]) -> tf.Tensor:
    """Returns the tensor of the values that `to_buffers` has taken apart."""
    if len(buffers) == 1:
        return tf.convert_to_tensor(buffers[0])
    content, starts, lengths = buffers
    return tf.strings.substr(content, starts, lengths)
