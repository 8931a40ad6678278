"""Choosing the same rows to evict however they are spread over the ranks."""

import tensorflow as tf

from keras_sharded_emb.distributed.job import Job


def choose_victims(job: Job, scores: tf.Tensor, keep: int) -> tf.Tensor:
    """Marks this rank's rows that are not among the `keep` highest of all ranks.

    `scores` is int64 `(rows, columns)`, compared column by column, with no two rows equal. The
    cut is found a byte at a time, from histograms, so no scores travel.
    """
    signs = tf.constant([128] + [0] * 7, tf.int64)

    def narrow(
        place: tf.Tensor, wanted: tf.Tensor, tied: tf.Tensor, evicted: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        shifted = tf.bitwise.right_shift(scores[:, place // 8], 56 - 8 * (place % 8))
        digits = tf.bitwise.bitwise_xor(tf.bitwise.bitwise_and(shifted, 255), signs[place % 8])
        local = tf.math.unsorted_segment_sum(tf.cast(tied, tf.float64), digits, 256)
        (histogram,) = job.sum_over_ranks([tf.ensure_shape(local, (256,))], "kse_eviction")
        histogram = tf.cast(histogram, tf.int64)
        above = tf.cumsum(histogram, exclusive=True, reverse=True)
        cut = tf.math.count_nonzero(above >= wanted)
        evicted |= tied & (digits < cut)
        return place + 1, wanted - above[cut], tied & (digits == cut), evicted

    everyone = tf.ones(tf.shape(scores)[:1], tf.bool)
    start = (tf.constant(0, tf.int64), tf.constant(keep, tf.int64), everyone, ~everyone)
    return tf.while_loop(lambda place, *_: place < 8 * scores.shape[1], narrow, start)[-1]
