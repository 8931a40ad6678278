"""The dot products among each example's vectors, by the native ops, with their gradients."""

from collections.abc import Callable
from types import ModuleType

import tensorflow as tf

from keras_sharded_emb.compat.graphs import custom_gradient
from keras_sharded_emb.kernels.native.op_inputs import shaped
from keras_sharded_emb.kernels.portable import interaction as stock

NATIVE_TYPES = (tf.float32, tf.float16, tf.bfloat16)

Backward = Callable[..., list[tf.Tensor]]


def dot_products(ops: ModuleType, parts: list[tf.Tensor], with_self: bool) -> tf.Tensor:
    """Returns the products of `(examples, vectors, width)` parts, as `np.tril_indices` has them."""
    if parts[0].dtype not in NATIVE_TYPES:
        return stock.dot_products(parts, with_self)
    pairs = stock.pair_count(sum(part.shape[1] for part in parts), with_self)

    @custom_gradient
    def forward(*given: tf.Tensor) -> tuple[tf.Tensor, Backward]:
        def gradient(upstream: tf.Tensor) -> list[tf.Tensor]:
            return _backward(ops, list(given), tf.convert_to_tensor(upstream), with_self)

        products = ops.kse_interact(given, with_self=with_self)
        return shaped(products, given[0].shape[0], pairs), gradient

    return forward(*parts)


def _backward(
    ops: ModuleType, parts: list[tf.Tensor], upstream: tf.Tensor, with_self: bool
) -> list[tf.Tensor]:
    """Returns the parts' gradients. Their own, which a gradient penalty needs, take stock ops."""

    @custom_gradient
    def backward(*given: tf.Tensor) -> tuple[list[tf.Tensor], Backward]:
        *vectors, of_products = given

        def gradient(*of_gradients: tf.Tensor) -> list[tf.Tensor]:
            with tf.GradientTape(watch_accessed_variables=False) as outer:
                outer.watch(given)
                with tf.GradientTape(watch_accessed_variables=False) as inner:
                    inner.watch(vectors)
                    products = stock.dot_products(vectors, with_self)
                gradients = inner.gradient(products, vectors, of_products)
            return list(outer.gradient(gradients, given, list(of_gradients)))

        gradients = ops.kse_interact_backward(vectors, of_products, with_self=with_self)
        return [
            shaped(found, *part.shape) for found, part in zip(gradients, vectors, strict=True)
        ], gradient

    # A tensor that is given twice would count twice in each of its gradients.
    return list(backward(*map(tf.identity, parts), upstream))
