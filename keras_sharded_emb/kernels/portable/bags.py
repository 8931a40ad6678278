"""Sums over bags, and their transposes."""

from collections.abc import Callable

import tensorflow as tf

from keras_sharded_emb.kernels.interface import Bags, Gradient


def bag_count(bags: Bags) -> tf.Tensor:
    return tf.size(bags.ids) if bags.splits is None else tf.size(bags.splits) - 1


def bag_numbers(bags: Bags) -> tf.Tensor:
    """The int32 bag of each id."""
    count = tf.size(bags.ids)
    if bags.splits is None:
        return tf.range(count)
    # Several times as fast as tf.repeat, which builds a (bags, longest) mask.
    return tf.cumsum(tally(bags.splits[1:], count + 1)[:-1])


def tally(numbers: tf.Tensor, count: tf.Tensor | int) -> tf.Tensor:
    """How often each number below `count` occurs, in int32, since a GPU cannot sum int64."""
    return tf.math.unsorted_segment_sum(tf.ones_like(numbers, tf.int32), numbers, count)


def splits_of(lengths: tf.Tensor) -> tf.Tensor:
    return tf.concat([tf.zeros(1, tf.int64), tf.cumsum(tf.cast(lengths, tf.int64))], 0)


def sum_bags(source: tf.Tensor, bags: Bags) -> tf.Tensor:
    """Pools rows of a tensor."""
    if bags.splits is not None and bags.weights is None:
        return tf.sparse.segment_sum(
            source, bags.ids, bag_numbers(bags), num_segments=bag_count(bags)
        )
    rows = tf.gather(source, bags.ids)
    if bags.weights is not None:
        rows *= bags.weights[:, None]
    if bags.splits is None:
        return rows
    return tf.math.unsorted_segment_sum(rows, bag_numbers(bags), bag_count(bags))


def pool_bags(gather: Callable[[tf.Tensor], tf.Tensor], bags: Bags) -> tf.Tensor:
    """Pools rows of a table as `tf.nn.embedding_lookup_sparse` does, each distinct row read once.

    That function itself drops empty bags at the end and needs two-column sparse indices.
    """
    if bags.splits is None and bags.weights is None:
        return gather(bags.ids)
    distinct, positions = tf.unique(bags.ids)
    return sum_bags(gather(distinct), bags._replace(ids=positions))


def spread_bags(gradient: Gradient, count: tf.Tensor) -> tf.Tensor:
    """The gradient of `sum_bags` for a source of `count` rows."""
    bags, values = gradient
    if bags.splits is None:
        weighted = values if bags.weights is None else values * bags.weights[:, None]
        return tf.math.unsorted_segment_sum(weighted, bags.ids, count)
    # Quicker than SparseSegmentSumGrad, which also leaves its output unset when there are no ids.
    spread = tf.raw_ops.SparseTensorDenseMatMul(
        a_indices=tf.stack([tf.cast(bags.ids, tf.int32), bag_numbers(bags)], 1),
        a_values=tf.ones_like(bags.ids, tf.float32) if bags.weights is None else bags.weights,
        a_shape=tf.cast(tf.stack([count, bag_count(bags)]), tf.int64),
        b=values,
    )
    spread.set_shape((None, values.shape[1]))
    return spread


def merge_gradients(gradients: list[Gradient]) -> Gradient:
    if len(gradients) > 1:
        parts = [merge_gradients([gradient]) for gradient in gradients]
        addresses = tf.concat([part.bags.ids for part in parts], 0)
        gradients = [Gradient(Bags(addresses), tf.concat([part.values for part in parts], 0))]
    bags, values = gradients[0]
    distinct, positions = tf.unique(bags.ids)
    sums = spread_bags(Gradient(bags._replace(ids=positions), values), tf.size(distinct))
    if bags.gaps:
        present = distinct >= 0
        distinct, sums = tf.boolean_mask(distinct, present), tf.boolean_mask(sums, present)
    return Gradient(Bags(distinct), tf.ensure_shape(sums, (None, values.shape[1])))
