"""Sums and tensors of the joined batch, for losses that couple its examples.

The optimizer weighs each rank's gradients by its batch fraction. So on the way back these add up
what every rank's loss asks of a value, each by its fraction, and then undo this rank's own.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_sharded_emb.distributed import faults
from keras_sharded_emb.distributed.errors import refuse_if
from keras_sharded_emb.distributed.job import Job, current_job
from keras_sharded_emb.internals.conventions import mask_of, with_mask
from keras_sharded_emb.internals.graphs import custom_gradient, in_control_flow
from keras_sharded_emb.internals.ops import GATHER
from keras_sharded_emb.kernels.portable.texts import bytes_of, texts_of
from keras_sharded_emb.lookup import mode
from keras_sharded_emb.lookup.interception import interceptor


@tf.autograph.experimental.do_not_convert
def global_sum(x: Any) -> Any:
    """Returns the sum of `x` over the ranks, with the gradients of one process.

    Every rank must call it, in the same order. In one process, and in an export, it returns `x`.

    ```python
    loss = kse.global_sum(ops.sum(losses * mask)) / kse.global_sum(ops.sum(mask))
    ```

    Args:
        x: A dense tensor, an array or a number, of the same shape on every rank.

    Shapes:
        The result is shaped as `x`. NumPy values and numbers give NumPy values.
    """
    return _apply(current_job(), "kse.global_sum", _sum, x)


@tf.autograph.experimental.do_not_convert
def all_gather(x: Any) -> Any:
    """Returns the ranks' `x` joined along the first axis, with the gradients of one process.

    Every rank must call it, in the same order. In one process, and in an export, it returns `x`.

    ```python
    logits = kse.all_gather(queries) @ ops.transpose(kse.all_gather(items))
    ```

    Args:
        x: A dense or ragged tensor or an array, of numbers, booleans or strings. Its length may
            differ between ranks, or be 0. A Keras mask is joined with it.

    Shapes:
        `(n, ...)` gives `(sum of n, ...)`, in rank order. Arrays and lists give arrays.
    """
    return _apply(current_job(), "kse.all_gather", _gather, x)


def _apply(job: Job, name: str, operation: Callable[[Job, Any], Any], x: Any) -> Any:
    if isinstance(x, keras.KerasTensor):
        raise TypeError(f"{name} got a symbolic tensor. Call it inside a layer's `call`.")
    if job.size == 1 or interceptor.get() is not None:
        return x
    if isinstance(x, tf.SparseTensor | dict):
        raise TypeError(f"{name} got a {type(x).__name__}. Give it one dense tensor at a time.")
    if in_control_flow() and mode.in_step():
        raise ValueError(
            f"{name} is called inside tf.cond or tf.while_loop, which the ranks need not run "
            "equally often. Call it before, and pass the result in."
        )
    is_tensor = isinstance(x, keras.Variable) or any(map(tf.is_tensor, tf.nest.flatten(x)))
    given = x if is_tensor else np.asarray(x)
    tensor = given if isinstance(given, tf.RaggedTensor) else _to_tensor(given)
    if not tf.executing_eagerly():
        return operation(job, tensor)
    with faults.waiting(name):
        result = operation(job, tensor if is_tensor else _typed_alike(job, name, tensor))
    if is_tensor:
        return result
    is_text = result.dtype == tf.string and not any(isinstance(s, bytes) for s in given.flat[:1])
    return np.vectorize(bytes.decode, [object])(result.numpy()) if is_text else result.numpy()


def _to_tensor(x: Any) -> tf.Tensor:
    # TensorFlow takes an empty array of text for one of floats.
    is_text = isinstance(x, np.ndarray) and x.dtype.kind in "OSU"
    return tf.zeros(x.shape, tf.string) if is_text and not x.size else tf.convert_to_tensor(x)


def _typed_alike(job: Job, name: str, tensor: tf.Tensor) -> tf.Tensor:
    """An empty list has no type of its own, and a number may be an int on one rank alone."""
    kinds = set(job.all_gather_object(name, tensor.dtype.name if tf.size(tensor) else None)) - {
        None
    }
    if not kinds or kinds == {tensor.dtype.name}:
        return tensor
    if "string" in kinds and len(kinds) > 1:
        raise TypeError(f"{name} got text on some ranks and numbers on others. Give one type.")
    kind = "string" if "string" in kinds else np.result_type(*sorted(kinds))
    return tf.cast(tensor, kind) if tf.size(tensor) else tf.zeros(tensor.shape, kind)


def _sum(job: Job, x: Any) -> tf.Tensor:
    if isinstance(x, tf.RaggedTensor) or not (x.dtype.is_floating or x.dtype.is_integer):
        raise TypeError(f"kse.global_sum got {x!r:.80}. Give a dense tensor of numbers.")
    if x.dtype.is_integer:
        return tf.cast(job.sum_over_ranks([tf.cast(x, tf.int64)], "kse_global_sum")[0], x.dtype)

    @custom_gradient
    def total(own: tf.Tensor) -> tuple[tf.Tensor, Callable[[Any], tf.Tensor]]:
        (summed,) = job.sum_over_ranks([_wide(own)], "kse_global_sum")
        return tf.cast(summed, x.dtype), functools.partial(of_all_losses, job)

    return total(x)


def _gather(job: Job, x: Any) -> Any:
    if isinstance(x, tf.RaggedTensor):
        values, lengths = _gather(job, x.values), _gather(job, x.row_lengths())
        return tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)
    if not x.shape.rank:
        raise ValueError(f"kse.all_gather got shape {x.shape}. Give it a first axis, as in [x].")
    joined, mask = _gather_dense(job, x), mask_of(x)
    return joined if mask is None else with_mask(joined, _gather(job, mask))


def _gather_dense(job: Job, x: tf.Tensor) -> tf.Tensor:
    start, shape = _joined_shape(job, x)

    def join(own: tf.Tensor) -> tf.Tensor:
        joined = tf.reshape(join_flat(job, tf.reshape(own, (-1,))), shape)
        joined.set_shape([None, *x.shape[1:]] if not tf.executing_eagerly() else None)
        return joined

    @custom_gradient
    def with_gradient(own: tf.Tensor) -> tuple[tf.Tensor, Callable[[Any], tf.Tensor]]:
        def gradient(upstream: Any) -> tf.Tensor:
            part = of_all_losses(job, upstream)[start : start + tf.shape(x, tf.int64)[0]]
            return tf.reshape(part, tf.shape(x))

        return join(own), gradient

    return with_gradient(x) if x.dtype.is_floating else join(x)


def _joined_shape(job: Job, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Where this rank's part starts, and the result's shape. An empty part may have any shape."""
    own = tf.one_hot(job.rank, job.size, dtype=tf.int64)[:, None] * tf.shape(x, tf.int64)
    (shapes,) = job.sum_over_ranks([own], "kse_shapes")
    lengths = shapes[:, 0]
    inner = shapes[tf.argmax(lengths), 1:]
    check = refuse_if(
        tf.reduce_any((lengths > 0)[:, None] & tf.not_equal(shapes[:, 1:], inner)),
        lambda found: (
            f"kse.all_gather got the shapes {found.tolist()} from the ranks. Only the first axis "
            "may differ: pad the others to one length, or pass a ragged tensor."
        ),
        shapes,
    )
    with tf.control_dependencies([check]):
        shape = tf.concat([[tf.reduce_sum(lengths)], inner], 0)
    return tf.reduce_sum(lengths[: job.rank]), shape


def join_flat(job: Job, flat: tf.Tensor, name: str = GATHER) -> tf.Tensor:
    """`Job.join_over_ranks` for any type."""
    if flat.dtype == tf.bool:
        return tf.cast(join_flat(job, tf.cast(flat, tf.int8), name), tf.bool)
    if flat.dtype != tf.string:
        return job.join_over_ranks(flat, name)
    return texts_of(*(job.join_over_ranks(part, name) for part in bytes_of(flat)))


def of_all_losses(job: Job, upstream: Any) -> tf.Tensor:
    """From this rank's gradient for a value that all ranks hold, to that of all their losses."""
    given = tf.convert_to_tensor(upstream)
    weight = tf.cast(job.batch_fraction, _wide(given).dtype)
    # A rank without examples may have NaN gradients, and its fraction is zero.
    weighed = tf.math.multiply_no_nan(_wide(given), weight)
    (total,) = job.sum_over_ranks([weighed], "kse_global_gradient")
    return tf.cast(tf.math.divide_no_nan(total, weight), given.dtype)


def _wide(x: tf.Tensor) -> tf.Tensor:
    return x if x.dtype == tf.float64 else tf.cast(x, tf.float32)
