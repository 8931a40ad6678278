"""Keras's own layers on a rank that has run out of data.

Such a rank steps on an empty batch, which some of TensorFlow's kernels refuse and some die of. So
each stock layer runs on a made-up example, which is cut off again before anything else sees it.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_sharded_emb.internals.conventions import mask_of, with_mask
from keras_sharded_emb.internals.members import all_layers
from keras_sharded_emb.internals.patches import setting, wrapped
from keras_sharded_emb.layers.base import IdLayer

stock = keras.layers
# These run users' code on the batch as a whole, or may refuse a made-up value.
AS_THEY_ARE = (keras.Model, stock.Lambda, stock.StringLookup, stock.IntegerLookup, stock.Pipeline)
# A sequence that is made from this is long enough for a convolution's window.
FILLER_TEXT = " ".join("a" * 64)


_is_idle = contextvars.ContextVar("is_idle", default=False)


@contextlib.contextmanager
def padding_empty_inputs() -> Iterator[None]:
    # A layer comes here once it is built and has its masks, and before its activity counts.
    with setting(_is_idle, True), wrapped(keras.Operation, "__call__", _call_layer):
        yield


def for_any_batch(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function with a result for each example, made safe for a rank that has none."""
    return functools.partial(_on_made_up_examples, function, None) if _is_idle.get() else function


def _call_layer(call: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_stock(layer):
        return call(layer, *args, **kwargs)
    # A stateful RNN takes one size of batch, and must not learn from this one.
    stateful = [x for x in all_layers(layer) if isinstance(x, stock.RNN) and x.stateful]
    states = [(x, x.value.read_value()) for rnn in stateful for x in tf.nest.flatten(rnn.states)]
    size = states[0][0].shape[0] if states else None
    outputs = _on_made_up_examples(functools.partial(call, layer), size, *args, **kwargs)
    for state, before in states:
        state.assign(before)
    return outputs


def _on_made_up_examples(call: Any, fixed_size: int | None, /, *args: Any, **kwargs: Any) -> Any:
    tensors = [each for each in tf.nest.flatten((args, kwargs)) if tf.is_tensor(each)]
    if not (tensors and all(map(_is_dense, tensors)) and tensors[0].shape.rank):
        return call(*args, **kwargs)
    is_empty = tf.equal(tf.shape(tensors[0])[0], 0)

    def pad(value: Any) -> Any:
        if not (_is_dense(value) and value.shape.rank and not value.shape[0]):
            return value
        count = tf.where(is_empty & tf.equal(tf.shape(value)[0], 0), fixed_size or 1, 0)
        filler = FILLER_TEXT if value.dtype == tf.string else tf.ones((), value.dtype)
        filler = 0 * filler if value.dtype.is_integer else filler
        rows = tf.fill(tf.concat([[count], tf.shape(value)[1:]], 0), filler)
        padded = _like(tf.concat([value, rows], 0), value, pad)
        padded.set_shape([fixed_size, *value.shape[1:]])
        return padded

    def cut(value: Any) -> Any:
        if isinstance(value, tf.SparseTensor):
            size = value.dense_shape * tf.cast(
                ~is_empty | (tf.range(value.shape.rank) > 0), "int64"
            )
            return _like(tf.sparse.slice(value, 0 * size, size), value, cut)
        if not (tf.is_tensor(value) and value.shape.rank):
            return value
        length = value.nrows(tf.int32) if isinstance(value, tf.RaggedTensor) else tf.shape(value)[0]
        return _like(value[: tf.where(is_empty, 0, length)], value, cut)

    args, kwargs = tf.nest.map_structure(pad, (args, kwargs))
    return tf.nest.map_structure(cut, call(*args, **kwargs))


def _is_stock(layer: Any) -> bool:
    if not isinstance(layer, keras.Layer) or isinstance(layer, AS_THEY_ARE):
        return False
    # A made-up id would touch a real row.
    holds_table = any(isinstance(inner, IdLayer) for inner in all_layers(layer))
    return type(layer).call.__module__.startswith("keras.") and not holds_table


def _is_dense(value: Any) -> bool:
    return isinstance(value, tf.Tensor)


def _like(result: Any, original: Any, change: Any) -> Any:
    """Gives `result` the static shape and the mask of `original`, for another batch size."""
    if not (tf.executing_eagerly() or isinstance(result, tf.RaggedTensor)):
        result.set_shape([None, *original.shape[1:]])
    mask = mask_of(original)
    return result if mask is None else with_mask(result, change(mask))
