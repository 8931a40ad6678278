"""What the analysis says of a function is what running it on the parts of a batch shows."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from ranks.cases.random_steps import ops as catalogue

from keras_sharded_emb.analysis.keras_layers import declaring_keras_layers
from keras_sharded_emb.analysis.values import Batched, Coupled, Mean, Same, Sum
from keras_sharded_emb.analysis.walk import BatchAnalysis

X = np.random.default_rng(0).normal(size=(5, 6, 4)).astype("float32")
WEIGHTS = np.random.default_rng(1).normal(size=(4, 3)).astype("float32")


def analysed(function, spec):
    """The value of the function's result, and the concrete function."""
    found = []

    def run(x):
        analysis = BatchAnalysis(tf.compat.v1.get_default_graph())
        analysis.add_inputs([x])
        with declaring_keras_layers():
            result = function(x)
        analysis.advance()
        found.append(
            [*analysis.couplings, *analysis.variables.unjoined(), analysis.value_of(result)]
        )
        return result

    traced = tf.function(run, autograph=False).get_concrete_function(spec)
    return found[-1][0], traced


def size(x):
    return ops.cast(ops.shape(x)[0], "float32")


def built(layer, **arguments):
    layer(X, **arguments)
    return lambda x: layer(x, **arguments)


def ids(x):
    return ops.cast(ops.abs(x[..., 0]) * 2, "int32") % 4


APART = {
    "folded": lambda x: ops.reshape(ops.reshape(x, (-1, 4)) @ WEIGHTS, (-1, ops.shape(x)[1], 3)),
    "heads": lambda x: ops.reshape(x, (ops.shape(x)[0], -1, 2, 2)),
    "time major": lambda x: ops.transpose(x, (1, 0, 2)),
    "tensordot": lambda x: ops.tensordot(x, WEIGHTS, 1),
    "softmax over time": lambda x: ops.softmax(x, 1),
    "argmax": lambda x: ops.argmax(x, 1),
    "take along": lambda x: ops.take_along_axis(x, ids(x)[:, :1, None], 1),
    "by position": lambda x: tf.gather_nd(x, tf.stack([tf.range(tf.shape(x)[0]), ids(x)[:, 0]], 1)),
    "some examples": lambda x: tf.boolean_mask(x, x[:, 0, 0] > 0),
    "silu": ops.silu,
    "cross-entropy": lambda x: ops.sparse_categorical_crossentropy(ids(x), x, from_logits=True),
    "lstm": built(layers.Bidirectional(layers.LSTM(2))),
    "dilated": built(layers.Conv1D(2, 2, dilation_rate=2)),
    "counts": lambda x: layers.CategoryEncoding(4, "count")(ids(x)),
}
SUMS = {
    "sum": ops.sum,
    "outer": lambda x: ops.einsum("bld,ble->de", x, x),
    "histogram": lambda x: ops.cumsum(ops.segment_sum(x[:, 0, 1], ids(x)[:, 0], 4)),
    "mean times size": lambda x: ops.mean(x) * size(x),
    "sums from zero": lambda x: sum([ops.sum(x), 2 * tf.nn.l2_loss(x)]),
}
MEANS = {
    "mean": lambda x: ops.mean(x, 0),
    "sum over size": lambda x: ops.sum(x) / size(x) + 1,
    "sum over entries": lambda x: ops.sum(x) / ops.cast(ops.size(x), "float32"),
    "loss": lambda x: keras.losses.Huber()(x, 2 * x),
}
COUPLED = {
    "sum plus one": lambda x: ops.sum(x) + 1,
    "product of means": lambda x: ops.mean(x) * ops.mean(x),
    "mean of some": lambda x: ops.mean(tf.boolean_mask(x, x[:, 0, 0] > 0)),
    "mean of integers": lambda x: tf.reduce_mean(ids(x)),
    "rounded sum": lambda x: ops.cast(ops.sum(x), "int32"),
    "over the size": lambda x: x / size(x),
    "interleaved": lambda x: ops.reshape(ops.transpose(x, (1, 0, 2)), (-1, 4)),
    "first flat rows": lambda x: tf.gather(ops.reshape(x, (-1, 4)), tf.range(tf.shape(x)[0])),
    "squeezed": lambda x: tf.squeeze(x[:, :1, :1]),
    "outer difference": lambda x: x[:, 0, :1] - x[:, 0, 0],
    "one bag": lambda x: layers.CategoryEncoding(4, "count")(ids(x)[:, 0]),
    "python": lambda x: tf.numpy_function(np.abs, [x], x.dtype),
    "own gradient": tf.custom_gradient(lambda x: (tf.identity(x), tf.nn.l2_normalize)),
}


@pytest.mark.parametrize("length", [6, None])
@pytest.mark.parametrize("name", [*APART, *SUMS, *MEANS])
def test_the_parts_give_the_whole_as_it_says(name, length):
    value, function = analysed({**APART, **SUMS, **MEANS}[name], tf.TensorSpec((None, length, 4)))
    first, second = function(X[:4]), function(X[4:])
    assert isinstance(value, Batched if name in APART else Sum if name in SUMS else Mean), value
    if isinstance(value, Batched):
        joined = np.concatenate([first, second], value.axis)
    else:
        joined = first + second if isinstance(value, Sum) else 0.8 * first + 0.2 * second
    np.testing.assert_allclose(joined, function(X), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", COUPLED)
def test_a_coupling_is_found(name):
    assert isinstance(analysed(COUPLED[name], tf.TensorSpec((None, 6, 4)))[0], Coupled)


@pytest.mark.parametrize("name", catalogue.ALONG)
def test_no_op_along_the_batch_axis_passes(name):
    value, _ = analysed(catalogue.ALONG[name], tf.TensorSpec((None, *catalogue.SHAPE[1:])))
    assert isinstance(value, Coupled)


def test_ragged_and_sparse_inputs_are_followed():
    bags = tf.RaggedTensorSpec((None, None))
    for function in (
        lambda x: x * 2,
        lambda x: x.row_lengths(),
        lambda x: x.to_tensor(shape=[None, 3]),
    ):
        assert analysed(function, bags)[0] == Batched()
    assert isinstance(analysed(lambda x: x.to_tensor(), bags)[0], Coupled)
    assert analysed(tf.sparse.to_dense, tf.SparseTensorSpec((None, 3)))[0] == Batched()
    assert isinstance(analysed(tf.sparse.to_dense, tf.SparseTensorSpec((None, None)))[0], Coupled)


def test_a_write_in_one_branch_or_a_later_round_counts():
    flag, kept = tf.Variable(True), tf.Variable(0.0)

    def in_one_branch(x):
        tf.cond(flag, lambda: kept.assign(ops.max(x)), lambda: kept.assign(0.0))
        return tf.constant(0)

    def read_in_a_later_round(x):
        def body(turn, _):
            before = kept.read_value()
            kept.assign(ops.max(x))
            return turn + 1, before

        last = tf.while_loop(lambda turn, _: turn < 2, body, (0, 0.0))[1]
        kept.assign(0.0)
        return last

    def under_the_batchs_condition(x):
        tf.cond(x[0] > 0, lambda: kept.assign(1.0), lambda: kept.assign(2.0))
        return tf.constant(0)

    spec = tf.TensorSpec((None,))
    for function in (in_one_branch, read_in_a_later_round, under_the_batchs_condition):
        assert isinstance(analysed(function, spec)[0], Coupled)
    assert isinstance(analysed(lambda x: kept.assign(kept * 2) + 1, spec)[0], Same)
