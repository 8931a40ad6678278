"""Drawing distinct rows, each with the same probability, whatever the number of ranks."""

import math
from typing import NamedTuple

import tensorflow as tf

from keras_sharded_emb.compat.gpus import on_host
from keras_sharded_emb.embedding.retrieval.exchange import JoinedQueries
from keras_sharded_emb.embedding.tables.scans import DynamicScan, Scan
from keras_sharded_emb.kernels.portable.blocks import over_blocks
from keras_sharded_emb.kernels.portable.random import golden_ratio_bits, mix, shift_right

KEYS_PER_BLOCK = 1 << 16
# A dynamic table with at most so many keys for each drawn one is quickest to read whole.
MOST_SCANNED_PER_DRAW = 64
# The most keys that a cell is taken to have. On average it has at most one, and 17 or more with a
# probability of 1e-15.
CELL_ROOM = 16


class Sample(NamedTuple):
    """The positions of the drawn rows that this rank holds, and each row's probability."""

    positions: tf.Tensor
    probability: tf.Tensor


def draw(scan: Scan, joined: JoinedQueries, count: int, seed: tf.Tensor, step: tf.Tensor) -> Sample:
    """Draws `count` distinct rows of a table. Equal `seed` and `step` give equal rows.

    `scan` reads this rank's rows, and `joined` gathers from the ranks. The result has only the
    drawn rows that this rank holds.
    """
    salt = mix(mix(seed) + step * golden_ratio_bits())
    rows = scan.local_table.input_dim
    if rows is None:
        assert isinstance(scan, DynamicScan)
        return _draw_keys(scan, joined, count, salt)
    positions = scan.find(_draw_ids(rows, min(count, rows), salt))
    return Sample(tf.boolean_mask(positions, positions >= 0), tf.constant(min(count / rows, 1.0)))


def _draw_ids(rows: int, count: int, salt: tf.Tensor) -> tf.Tensor:
    """Returns `count` distinct ids of a fixed table, one from each of `count` runs of ids.

    The runs' lengths may differ by one, so all are shifted by a random offset to be fair. `salt` is
    the random number that fixes the draw.
    """
    bounds = tf.range(count + 1, dtype=tf.int64)
    bits = shift_right(mix(salt + bounds * golden_ratio_bits()), 1)
    bounds = bounds * (rows // count) + tf.minimum(bounds, rows % count)
    return (bounds[:-1] + bits[:-1] % (bounds[1:] - bounds[:-1]) + bits[-1] % rows) % rows


def _draw_keys(scan: DynamicScan, joined: JoinedQueries, count: int, salt: tf.Tensor) -> Sample:
    """Draws `count` keys of a dynamic table, of which every set is as likely as any other.

    Drawing positions would not do, since they depend on the number of ranks.
    """
    total_rows = tf.reduce_sum(joined.gather(scan.size()[None]))
    with on_host():
        keys = tf.cond(
            total_rows > MOST_SCANNED_PER_DRAW * count,
            lambda: _draw_by_cells(scan, joined, count, salt, total_rows),
            lambda: tf.zeros(0, tf.int64),
        )

    def own_positions() -> tf.Tensor:
        positions = scan.local_table.find(keys)
        return tf.boolean_mask(positions, positions >= 0)

    # Either way is fair, so it does not matter that chance can choose between them.
    positions = tf.cond(
        tf.equal(tf.size(keys), count),
        own_positions,
        lambda: _draw_by_scan(scan, joined, count, salt),
    )
    return Sample(positions, count / tf.cast(tf.maximum(total_rows, count), tf.float32))


def _draw_by_cells(
    scan: DynamicScan, joined: JoinedQueries, count: int, salt: tf.Tensor, total_rows: tf.Tensor
) -> tf.Tensor:
    """Returns `count` random keys from all ranks, or very rarely fewer, by rejection sampling.

    A hash deals the keys to about as many *cells*, whose keys an index finds at once. A trial picks
    a cell, succeeds with a probability of its number of keys over `CELL_ROOM`, and then picks one
    of those. So each trial picks every key with the same probability.
    """
    powers_of_two = tf.constant([1 << bits for bits in range(63)], tf.int64)
    cell_count = tf.gather(powers_of_two, tf.searchsorted(powers_of_two, total_rows[None])[0])
    # Enough successes to make up for repeated keys, with six standard deviations to spare.
    successes = count + count // MOST_SCANNED_PER_DRAW + 6 * math.isqrt(count) + 20
    trials = successes * (CELL_ROOM * cell_count // total_rows + 1)
    bits = mix(salt + tf.range(trials) * golden_ratio_bits())
    table = scan.local_table
    found = table.kernels.keys_in_cells(table.keyed, bits & (cell_count - 1), cell_count)
    found = joined.gather(found)

    sizes = tf.math.unsorted_segment_sum(tf.ones_like(found[:, 0]), found[:, 0], trials)
    # The cell has taken the low bits, and this takes the high ones.
    succeeds = shift_right(bits, 48) % CELL_ROOM < sizes
    trial_of, keys = tf.unstack(tf.boolean_mask(found, tf.gather(succeeds, found[:, 0])), axis=1)
    hashes = mix(tf.bitwise.bitwise_xor(keys, tf.gather(bits, trial_of)))
    is_picked = tf.equal(
        hashes, tf.gather(tf.math.unsorted_segment_max(hashes, trial_of, trials), trial_of)
    )
    by_trial = tf.math.unsorted_segment_sum(keys, tf.where(is_picked, trial_of, -1), trials)
    return tf.unique(tf.boolean_mask(by_trial, succeeds))[0][:count]


def _draw_by_scan(scan: Scan, joined: JoinedQueries, count: int, salt: tf.Tensor) -> tf.Tensor:
    """Returns this rank's positions among the `count` keys with the highest salted hashes."""

    def keep_highest(best: tuple[tf.Tensor, ...], positions: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Merges a block of positions into `best`: the highest hashes, and their positions."""
        best_hashes, best_positions = best
        hashes = mix(tf.bitwise.bitwise_xor(scan.numbers(positions), salt))
        threshold = tf.where(tf.size(best_hashes) < count, tf.int64.min, tf.reduce_min(best_hashes))
        passed = tf.where(hashes >= threshold)[:, 0]
        hashes = tf.concat([best_hashes, tf.gather(hashes, passed)], 0)
        positions = tf.concat([best_positions, tf.gather(positions, passed)], 0)
        hashes, chosen = tf.math.top_k(hashes, tf.minimum(count, tf.size(hashes)))
        return hashes, tf.gather(positions, chosen)

    empty = tf.zeros(0, tf.int64)
    hashes, positions = over_blocks(scan.size(), KEYS_PER_BLOCK, keep_highest, (empty, empty))
    all_hashes = joined.gather(hashes)
    highest = tf.math.top_k(all_hashes, tf.minimum(count, tf.size(all_hashes))).values
    return tf.boolean_mask(positions, hashes >= tf.reduce_min(highest))
