"""DotInteraction against NumPy."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.reference import close, using_kernels

import keras_sharded_emb as kse

VECTORS = np.array([[[1, 0], [1, 1], [2, 3]]], "float32")


def by_numpy(vectors, upstream, with_self):
    """The products, and the vectors' gradient."""
    count = vectors.shape[1]
    rows, columns = np.tril_indices(count, 0 if with_self else -1)
    weights = np.zeros((len(vectors), count, count))
    weights[:, rows, columns] = upstream
    products = np.einsum("biw,bjw->bij", vectors, vectors)[:, rows, columns]
    return products, (weights + weights.transpose(0, 2, 1)) @ vectors


def op_types(function, *arguments):
    return {op.type for op in function.get_concrete_function(*arguments).graph.get_operations()}


@pytest.mark.parametrize("kernels", ["native", "portable"])
def test_three_vectors(kernels):
    with using_kernels(kernels):
        assert kse.DotInteraction()(VECTORS).numpy().tolist() == [[1, 2, 5]]
        with_self = kse.DotInteraction(self_interaction=True)(VECTORS)
    assert with_self.numpy().tolist() == [[1, 1, 2, 2, 5, 13]]


@pytest.mark.parametrize(
    ("policy", "tolerance"),
    [("float32", 1e-5), ("float64", 1e-12), ("mixed_float16", 2**-10), ("mixed_bfloat16", 2**-8)],
)
@pytest.mark.parametrize(
    ("batch", "count", "width", "with_self"),
    [
        (300, 27, 16, False),
        (5, 40, 10, True),
        (3, 3, 1, False),
        (2, 9, 130, True),
        (0, 4, 8, False),
    ],
)
def test_products_and_gradients(policy, tolerance, batch, count, width, with_self):
    layer = kse.DotInteraction(with_self, dtype=policy)
    random = np.random.default_rng(0)
    pairs = count * (count + (1 if with_self else -1)) // 2
    vectors = tf.cast(random.normal(size=(batch, count, width)), layer.compute_dtype)
    upstream = tf.cast(random.normal(size=(batch, pairs)), layer.compute_dtype)

    @tf.function
    def run(vectors):
        with tf.GradientTape() as tape:
            tape.watch(vectors)
            products = layer([vectors[:, 0], vectors[:, 1:-1], vectors[:, -1]])
        return products, tape.gradient(products, vectors, upstream)

    assert ("KseInteractBackward" in op_types(run, vectors)) == (policy != "float64")
    wanted = by_numpy(vectors.numpy().astype("f8"), upstream.numpy().astype("f8"), with_self)
    for found, expected in zip(run(vectors), wanted, strict=True):
        assert found.dtype == layer.compute_dtype
        found = found.numpy().astype("f8")
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=min(tolerance * 10, 1e-4))


@pytest.mark.parametrize("wrap", [tf.function, lambda function: function])
def test_a_gradient_penalty_of_a_tensor_that_is_given_twice(wrap):
    vectors = tf.constant(np.random.default_rng(0).normal(size=(4, 3, 5)), tf.float32)

    def penalty_gradient():
        with tf.GradientTape() as outer:
            outer.watch(vectors)
            with tf.GradientTape() as inner:
                inner.watch(vectors)
                loss = tf.reduce_sum(tf.sin(kse.DotInteraction()([vectors, vectors]) / 9))
            penalty = tf.reduce_sum(inner.gradient(loss, vectors) ** 2)
        return outer.gradient(penalty, vectors)

    with using_kernels("portable"):
        expected = penalty_gradient()
    close(wrap(penalty_gradient)(), expected)


def test_xla_and_other_tools_get_stock_ops(tmp_path):
    vectors = keras.Input((3, 2))
    model = keras.Model(vectors, keras.layers.Dense(1)(kse.DotInteraction(True)(vectors)))
    model.compile("sgd", "mse", jit_compile=True)
    model.fit(VECTORS, np.ones(1), verbose=0)
    assert not any("Kse" in name for name in op_types(tf.function(lambda x: model(x)), VECTORS))
    model.save(tmp_path / "model.keras")
    close(keras.saving.load_model(tmp_path / "model.keras")(VECTORS), model(VECTORS))


@pytest.mark.parametrize("shapes", [[(3, 4), (5,)], [(None, 4)], [(2, 3, 4)], [()]])
def test_shapes_that_do_not_fit(shapes):
    with pytest.raises(ValueError, match=r"got the shapes \(None.*one width and a fixed n"):
        kse.DotInteraction()([keras.Input(shape) for shape in shapes])


def test_batches_of_different_sizes():
    with pytest.raises(tf.errors.InvalidArgumentError, match="differ in their number of examples"):
        kse.DotInteraction()([np.ones((2, 4)), np.ones((3, 2, 4))])


def test_a_collections_other_outputs_are_refused():
    for vectors in (keras.Input((6,)), np.ones((1, 6)), {"a": keras.Input((3,))}):
        with pytest.raises((TypeError, ValueError), match='output="stack"'):
            kse.DotInteraction()(vectors)
