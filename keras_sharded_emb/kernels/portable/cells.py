"""Finding the keys whose hashes fall into some cells, by a pass over a table's keys."""

import tensorflow as tf

from keras_sharded_emb.kernels.portable.blocks import over_blocks
from keras_sharded_emb.kernels.portable.random import mix
from keras_sharded_emb.kernels.portable.rows import gather_rows
from keras_sharded_emb.kernels.shards import Shards

KEYS_PER_BLOCK = 1 << 16
# The length of the filter that spares most keys a search among the cells.
FILTER_LENGTH = 1 << 20


def scan_cells(keys: Shards, size: tf.Tensor, cells: tf.Tensor, cell_count: tf.Tensor) -> tf.Tensor:
    """Returns the result of `KeyKernels.keys_in_cells`, for a column of `size` keys.

    A stock hash table does not show its slots, so every key is hashed.
    """
    order = tf.argsort(cells)
    sorted_cells = tf.gather(cells, order)
    marks = tf.ones_like(cells, tf.uint8)
    may_be_wanted = tf.math.unsorted_segment_max(marks, cells & (FILTER_LENGTH - 1), FILTER_LENGTH)

    def add_block(found: tf.Tensor, addresses: tf.Tensor) -> tf.Tensor:
        block = gather_rows(keys, addresses)[:, 0]
        own_cells = mix(block) & (cell_count - 1)
        passed = tf.where(tf.gather(may_be_wanted, own_cells & (FILTER_LENGTH - 1)))[:, 0]
        own_cells = tf.gather(own_cells, passed)
        matches = tf.ragged.range(
            tf.searchsorted(sorted_cells, own_cells, "left"),
            tf.searchsorted(sorted_cells, own_cells, "right"),
        )
        positions = tf.cast(tf.gather(order, matches.values), tf.int64)
        matched = tf.gather(block, tf.gather(passed, matches.value_rowids()))
        return tf.concat([found, tf.stack([positions, matched], 1)], 0)

    return over_blocks(size, KEYS_PER_BLOCK, add_block, tf.zeros((0, 2), tf.int64))
