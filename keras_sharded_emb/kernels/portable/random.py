"""Random numbers that depend on a seed and a row's id alone."""

import tensorflow as tf

from keras_sharded_emb.format.specs.partition import GOLDEN_RATIO_BITS, MIX_LAST_SHIFT, MIX_STEPS
from keras_sharded_emb.kernels.shards import Uniform


def mix(bits: tf.Tensor) -> tf.Tensor:
    """Hashes the bits of int64 tensors, as `mix` in format/specs/partition.py does."""
    for shift, multiplier in MIX_STEPS:
        bits = tf.bitwise.bitwise_xor(bits, shift_right(bits, shift)) * _signed(multiplier)
    return tf.bitwise.bitwise_xor(bits, shift_right(bits, MIX_LAST_SHIFT))


def shift_right(bits: tf.Tensor, count: int) -> tf.Tensor:
    """Shifts int64 numbers right by `count` bits, as if they were unsigned."""
    shifted = tf.bitwise.right_shift(bits, _signed(count))
    return tf.bitwise.bitwise_and(shifted, _signed((1 << 64 - count) - 1))


def uniform_rows(ids: tf.Tensor, width: int, seed: tf.Tensor | int) -> tf.Tensor:
    """Returns a row of `width` floats strictly between 0 and 1 for each id.

    They have the same bits as those of native/core/shared/random.h.
    """
    state = mix(tf.bitwise.bitwise_xor(ids, tf.convert_to_tensor(seed, tf.int64)))
    columns = tf.range(1, width + 1, dtype=tf.int64) * golden_ratio_bits()
    bits = shift_right(mix(state[:, None] + columns), 41)
    return (tf.cast(bits, tf.float32) + 0.5) * 2.0**-23


def initial_rows(
    ids: tf.Tensor, width: int, seed: tf.Variable | int, initial: Uniform
) -> tf.Tensor:
    """Returns the float32 initial rows of `ids`, which depend on the seed and each id alone."""
    return initial.offset + initial.scale * uniform_rows(ids, width, seed)


def golden_ratio_bits() -> tf.Tensor:
    """Returns 2^64 over the golden ratio, as an int64 whose multiples are spread evenly."""
    return _signed(GOLDEN_RATIO_BITS)


def _signed(bits: int) -> tf.Tensor:
    """Returns the int64 constant that has the bits of an unsigned 64-bit number."""
    return tf.constant(bits - (bits >> 63 << 64), tf.int64)
