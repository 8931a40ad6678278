"""The sum of exponentials under a softmax, and its gradients, a block of rows at a time."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from keras_sharded_emb.kernels.portable.blocks import block_length, over_blocks

# A block's logits pass through several ops, and should stay in the processor's cache.
LOGITS_PER_BLOCK = 1 << 19


class Rivals(NamedTuple):
    """The rows that compete with each query's target.

    Attributes:
        read: Gives the float32 rows at some consecutive places.
        targets: int64 `(queries,)`, the place that each query leaves out, or -1.
    """

    count: tf.Tensor
    read: Callable[[tf.Tensor], tf.Tensor]
    targets: tf.Tensor


class ExpSums(NamedTuple):
    """For each query, sums over rows of `exp(logit - peak)`, where `peak` is its highest logit.

    Attributes:
        rows: The rows times those terms. Its width is 0 unless it was asked for.
    """

    peak: tf.Tensor
    total: tf.Tensor
    rows: tf.Tensor


def exp_sums(queries: tf.Tensor, rivals: Rivals, with_rows: bool) -> ExpSums:
    def add(sums: ExpSums, places: tf.Tensor) -> ExpSums:
        rows = rivals.read(places)
        logits = _logits(queries, rows, rivals.targets - places[0])
        peak = tf.maximum(sums.peak, tf.reduce_max(logits, 1))
        terms, fade = tf.exp(logits - peak[:, None]), tf.exp(sums.peak - peak)
        total = sums.total * fade + tf.reduce_sum(terms, 1)
        if not with_rows:
            return ExpSums(peak, total, sums.rows)
        return ExpSums(peak, total, sums.rows * fade[:, None] + terms @ rows)

    count, width = tf.shape(queries)[0], queries.shape[1] * with_rows
    none = ExpSums(tf.fill([count], tf.float32.min), tf.zeros(count), tf.zeros((count, width)))
    return over_blocks(rivals.count, length_for(queries), add, none)


def join_sums(parts: ExpSums) -> ExpSums:
    """From sums over different rows, stacked on a first axis."""
    peak = tf.reduce_max(parts.peak, 0)
    fade = tf.exp(parts.peak - peak)
    rows = tf.reduce_sum(parts.rows * fade[..., None], 0)
    return ExpSums(peak, tf.reduce_sum(parts.total * fade, 0), rows)


def row_gradients(
    queries: tf.Tensor, rivals: Rivals, peak: tf.Tensor, weights: tf.Tensor
) -> Callable[[tf.Tensor], tf.Tensor]:
    """Gives a block's gradient of the queries' totals, each times its weight."""
    weighed = queries * weights[:, None]

    def of_block(places: tf.Tensor) -> tf.Tensor:
        logits = _logits(queries, rivals.read(places), rivals.targets - tf.reduce_min(places))
        # Another block's product may round upwards of the peak, by much if the logits are huge.
        terms = tf.exp(tf.minimum(logits - peak[:, None], 0.0))
        return tf.matmul(terms, weighed, transpose_a=True)

    return of_block


def length_for(queries: tf.Tensor) -> tf.Tensor:
    return block_length(queries, LOGITS_PER_BLOCK)


def _logits(queries: tf.Tensor, rows: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    inside = tf.where((targets >= 0) & (targets < tf.shape(rows, tf.int64)[0]))
    left_out = tf.concat([inside, tf.gather(targets, inside)], 1)
    lowest = tf.fill(tf.shape(inside)[:1], float("-inf"))
    return tf.tensor_scatter_nd_update(tf.matmul(queries, rows, transpose_b=True), left_out, lowest)
