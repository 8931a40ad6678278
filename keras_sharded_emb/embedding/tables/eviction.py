"""The end of a step for dynamic tables, which evict the same rows on any number of ranks."""

from typing import NamedTuple

import tensorflow as tf

from keras_sharded_emb.compat.gpus import on_host
from keras_sharded_emb.embedding.tables.dynamic import DynamicTable, remove_rows
from keras_sharded_emb.kernels.keys import EvictionRanking

# More rows than any table can have. A larger capacity might not fit into int64.
UNLIMITED = 2**62


class Eviction(NamedTuple):
    """The rows that this rank is to evict from some tables, as proposals; see `KeyKernels`."""

    tables: list[DynamicTable]
    proposals: tf.Tensor


def choose_evicted(tables: tuple[DynamicTable, ...], total_rows: tf.Tensor) -> Eviction | None:
    """Returns this rank's part of the rows beyond the tables' capacities, or None if none has one.

    The tables share their kernels. `total_rows` has each one's rows on all ranks. It is collective,
    and changes no table.
    """
    rankings = {table: table.ranking for table in tables if table.ranking is not None}
    if not rankings:
        return None
    limited = list(rankings)
    with on_host():
        if len(limited) < len(tables):
            total_rows = tf.boolean_mask(total_rows, [table in rankings for table in tables])
        capacities = [min(table.capacity or UNLIMITED, UNLIMITED) for table in limited]
        counts = tf.maximum(total_rows - capacities, 0)
        if limited[0].job.size == 1:
            return Eviction(limited, limited[0].kernels.lowest(list(rankings.values()), counts))
        return Eviction(limited, _lowest_of_all_ranks(limited, list(rankings.values()), counts))


def end_step(tables: tuple[DynamicTable, ...], eviction: Eviction | None) -> None:
    """Advances the tables' clocks, and removes the rows that `choose_evicted` gave for them."""
    one = tf.constant(1, tf.int64)
    for table in tables:
        table.clock.assign_add(one, read_value=False)
    if eviction is not None:
        remove_rows(*eviction)


def _lowest_of_all_ranks(
    tables: list[DynamicTable], rankings: list[EvictionRanking], counts: tf.Tensor
) -> tf.Tensor:
    """Returns proposals for this rank's rows among each table's `counts` lowest on all ranks.

    Each rank proposes a little more than an even part, for all tables in one message. If all of
    one's rows are taken, it may have more that are lower than the others', and the proposals are
    doubled. Nothing is sent while no table is full.
    """
    job = tables[0].job
    kernels = tables[0].kernels

    def propose(lengths: tf.Tensor, *_: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Runs one round. Returns the next lengths, whether it was final, and the rows taken."""
        lengths = tf.minimum(lengths, counts)
        own = kernels.lowest(rankings, lengths)
        with_rank = tf.pad(own[:, :4], [[0, 0], [0, 1]], constant_values=job.rank)
        joined = job.join_over_ranks(tf.reshape(with_rank, (-1,)), "kse_eviction")
        proposals = tf.reshape(joined, (-1, 5))
        taken, is_final = kernels.choose_evicted(proposals, counts, lengths, job.rank, job.size)
        return 2 * lengths, is_final, tf.gather(own, taken)

    even_parts = counts // [table.partition.num_shards for table in tables]
    # A hash deals the keys, so a rank's part strays from an even one by about its square root.
    deviations = tf.cast(tf.sqrt(tf.cast(even_parts, tf.float32)), tf.int64)
    first_lengths = even_parts + 5 * deviations + 16
    start = (first_lengths, tf.reduce_all(tf.equal(counts, 0)), tf.zeros((0, 5), tf.int64))
    shapes = (tf.TensorShape((None,)), tf.TensorShape(()), tf.TensorShape((None, 5)))
    _, _, evicted = tf.while_loop(
        lambda _, is_final, __: tf.logical_not(is_final), propose, start, shapes
    )
    return evicted
