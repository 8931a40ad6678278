"""What a bag's weighted sum is divided by."""

import tensorflow as tf

from keras_sharded_emb.kernels.interface import Bags
from keras_sharded_emb.kernels.portable.bags import bag_count, bag_numbers


def is_divided(bags: Bags, combiner: str | None) -> bool:
    """Returns whether the combiner divides these bags' sums by anything but 1."""
    return combiner in ("mean", "sqrtn") and not (bags.splits is None and bags.weights is None)


def divisors(bags: Bags, combiner: str | None) -> tf.Tensor | None:
    """Returns what to divide each bag's sum by for "mean" or "sqrtn", or None for no division."""
    if not is_divided(bags, combiner):
        return None
    if bags.weights is None:
        totals = tf.cast(bags.splits[1:] - bags.splits[:-1], tf.float32)  # type: ignore[index]
    else:
        terms = bags.weights if combiner == "mean" else tf.square(bags.weights)
        terms = tf.cast(terms, tf.float64)
        bag_of_id = bag_numbers(bags)
        totals = tf.cast(
            tf.math.unsorted_segment_sum(terms, bag_of_id, bag_count(bags)), tf.float32
        )
    if combiner == "mean":
        return totals
    # The root's gradient at zero is infinite, so zero never reaches it.
    empty = tf.equal(totals, 0)
    return tf.where(empty, 0.0, tf.sqrt(tf.where(empty, 1.0, totals)))
