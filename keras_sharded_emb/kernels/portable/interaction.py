"""The dot products among each example's vectors, in stock ops."""

import numpy as np
import tensorflow as tf

from keras_sharded_emb.kernels.matrices import side_by_side


def pair_count(vectors: int, with_self: bool) -> int:
    """Returns the number of products among so many vectors."""
    return vectors * (vectors - 1) // 2 + (vectors if with_self else 0)


def dot_products(parts: list[tf.Tensor], with_self: bool) -> tf.Tensor:
    """Returns the products of `(examples, vectors, width)` parts, as `np.tril_indices` has them."""
    vectors = side_by_side(parts)
    count = vectors.shape[1]
    squares = tf.matmul(vectors, vectors, transpose_b=True)
    in_triangle = np.flatnonzero(np.tri(count, k=0 if with_self else -1))
    return tf.gather(tf.reshape(squares, (-1, count * count)), in_triangle, axis=1)
