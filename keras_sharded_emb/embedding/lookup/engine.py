"""One call's lookups, from bags of ids to their results, with gradients attached."""

import collections
from collections.abc import Callable

import tensorflow as tf

from keras_sharded_emb.compat.graphs import custom_gradient, may_be_differentiated, tape_graph
from keras_sharded_emb.embedding.lookup import guards, phases
from keras_sharded_emb.embedding.lookup.combiners import divisors
from keras_sharded_emb.embedding.lookup.control_flow import ControlFlowGradient
from keras_sharded_emb.embedding.lookup.custom_loops import (
    in_custom_loop,
    note_batch_sizes,
    size_of_batch,
)
from keras_sharded_emb.embedding.lookup.gradients import TermFilter, with_table_gradients
from keras_sharded_emb.embedding.lookup.interception import Lookup, interceptor
from keras_sharded_emb.embedding.lookup.leader import bags_to_leader, from_leader, needs_leader
from keras_sharded_emb.embedding.lookup.messages import bytes_sent
from keras_sharded_emb.embedding.lookup.side_by_side import by_matrix
from keras_sharded_emb.embedding.tables.local_table import LocalTable
from keras_sharded_emb.embedding.tables.updates import Terms
from keras_sharded_emb.format.specs.plan import replica_bytes
from keras_sharded_emb.kernels.interface import Bags
from keras_sharded_emb.kernels.portable.bags import bag_count, bag_numbers


def look_up(
    lookups: list[Lookup],
    learning: set[LocalTable],
    training: bool,
    wire_dtype: str | None,
    keep: TermFilter | None = None,
) -> tuple[list[tf.Tensor], dict[LocalTable, list[Bags]]]:
    """Returns each lookup's `(bags, width)` result, and the addresses that each table served.

    A lookup that `is_beside` the one before it adds columns to that one's result.

    Tables in `learning` get gradients, which `keep` may filter, and in training new rows. An
    address is a row's position in its owner's storage. While an export traces the model, its
    interceptor answers instead, and no table serves anything.
    """
    active_interceptor = interceptor.get()
    if active_interceptor is not None:
        return active_interceptor.look_up(lookups), {}

    # A bag of one id gets its weight afterwards, so that its row travels only once.
    to_sum = [
        lookup._replace(bags=Bags(lookup.bags.ids)) if lookup.bags.splits is None else lookup
        for lookup in lookups
    ]
    to_sum = guards.in_lockstep(to_sum)
    job = lookups[0].local_table.job
    # If every rank has the whole batch, rank 0 alone asks for rows, and then shares its results.
    on_leader = []
    if needs_leader():
        on_leader = [
            position for position, lookup in enumerate(to_sum) if lookup.local_table.is_remote
        ]
    for position in on_leader:
        to_sum[position] = to_sum[position]._replace(
            bags=bags_to_leader(job, to_sum[position].bags)
        )
    sums, served = _sum_bags(to_sum, learning, training, wire_dtype, keep)
    if on_leader:
        counts = [bag_count(lookups[position].bags) for position in on_leader]
        shared = from_leader(job, [sums[position] for position in on_leader], counts)
        for position, leaders_sums in zip(on_leader, shared, strict=True):
            sums[position] = leaders_sums
    return list(map(_apply_combiners, by_matrix(lookups), sums)), served


def _sum_bags(
    lookups: list[Lookup],
    learning: set[LocalTable],
    training: bool,
    wire_dtype: str | None,
    keep: TermFilter | None,
) -> tuple[list[tf.Tensor], dict[LocalTable, list[Bags]]]:
    """Fetches and sums each bag's rows, from all ranks, and attaches the backward pass.

    Returns the matrices of the bags' weighted sums, and the addresses that each table served. The
    arguments are those of `look_up`.
    """
    job = lookups[0].local_table.job
    trained_tables = list(
        dict.fromkeys(lookup.local_table for lookup in lookups if lookup.local_table in learning)
    )
    control_flow = _control_flow_gradient(lookups, trained_tables)
    # A custom loop weighs all ranks alike, so its optimizer must learn if their batches differ.
    checks_batch_sizes = in_custom_loop(job) and control_flow is None and may_be_differentiated()
    batch_size = size_of_batch() if trained_tables and checks_batch_sizes else None
    creating = learning if training else ()
    forward_pass = phases.forward(lookups, wire_dtype, creating, control_flow, batch_size)
    served = collections.defaultdict(list)
    for lookup, bags in zip(lookups, forward_pass.served, strict=True):
        served[lookup.local_table].append(bags)
    if training:
        _count_loads(trained_tables, forward_pass, served)

    def backward(upstream: list[tf.Tensor]) -> Terms:
        if batch_size is not None:
            # The ranks' batch sizes came with their requests; see `phases.route`.
            exchange = forward_pass.exchange
            by_rank = None if exchange is None else exchange.requests.bad_ids[:, 1]
            note_batch_sizes(job, batch_size, by_rank)
        if not training:
            trained = {local_table: served[local_table] for local_table in trained_tables}
            upstream = guards.after_checking_rows_exist(upstream, trained)
        return phases.backward(forward_pass, trained_tables, upstream)

    if control_flow is None:
        sums = with_table_gradients(forward_pass.sums, trained_tables, backward, keep)
    else:
        sums = control_flow.attach(forward_pass.sums, backward)
    # A lookup with weights has a matrix to itself.
    first_lookups = [own[0] for own in by_matrix(lookups)]
    return _with_weight_gradients(sums, first_lookups, wire_dtype, control_flow), served


def _control_flow_gradient(
    lookups: list[Lookup], trained_tables: list[LocalTable]
) -> ControlFlowGradient | None:
    """Returns a way out for the gradients if control flow lies between the tape and the lookups.

    There it raises ValueError for a lookup that needs other ranks.
    """
    outer_graph = tape_graph() if trained_tables else None
    if outer_graph is None:
        return None
    guards.refuse_control_flow([lookup.local_table for lookup in lookups])
    return ControlFlowGradient(trained_tables, outer_graph)


def _count_loads(
    local_tables: list[LocalTable],
    forward_pass: phases.ForwardPass,
    served: dict[LocalTable, list[Bags]],
) -> None:
    """Adds this call to the traffic counters of each table that `TableStatistics` measures."""
    for local_table in local_tables:
        # If every rank has the whole batch, all read the same rows of a replicated table.
        is_repeat = needs_leader() and not local_table.is_remote and local_table.job.rank > 0
        if local_table.load is not None and not is_repeat:
            local_table.load.add(*_load_of(local_table, forward_pass, served[local_table]))


def _apply_combiners(lookups: list[Lookup], sums: tf.Tensor) -> tf.Tensor:
    """Returns the result of a matrix's lookups: weighs single ids, and divides for a mean."""
    first = lookups[0]
    if first.bags.splits is None and first.bags.weights is not None:
        sums *= first.bags.weights[:, None]
    found = [divisors(lookup.bags, lookup.combiner) for lookup in lookups]
    divided = [by_bag for by_bag in found if by_bag is not None]
    if not divided:
        return sums
    if len(lookups) == 1:
        return tf.math.divide_no_nan(sums, divided[0][:, None])
    # Lookups that are divided share a matrix only if all have one width.
    ones = tf.ones_like(divided[0])
    by_feature = tf.stack([ones if by_bag is None else by_bag for by_bag in found], 1)
    stacked = tf.reshape(sums, (-1, len(lookups), first.local_table.output_dim))
    quotients = tf.math.divide_no_nan(stacked, by_feature[..., None])
    return tf.reshape(quotients, (-1, sums.shape[1]))


def _load_of(
    local_table: LocalTable, forward_pass: phases.ForwardPass, served: list[Bags]
) -> tuple[tf.Tensor, ...]:
    """Returns one table's load in a call: ids asked for, the addresses served, and bytes sent."""
    positions = [
        position
        for position, lookup in enumerate(forward_pass.lookups)
        if lookup.local_table is local_table
    ]
    asked = sum(
        tf.size(forward_pass.lookups[position].bags.ids, tf.int64) for position in positions
    )
    if local_table.is_remote and forward_pass.exchange is not None:
        sent = tf.add_n([bytes_sent(forward_pass.exchange, position) for position in positions])
    else:
        # No rows travel, but a replicated table's gradient is summed over the ranks.
        rows = local_table.partition.rows
        ranks = local_table.partition.ranks
        sent = tf.constant(replica_bytes(rows, local_table.output_dim, ranks), tf.int64)
    return asked, tf.concat([bags.ids for bags in served], 0), sent


def _with_weight_gradients(
    sums: list[tf.Tensor],
    lookups: list[Lookup],
    wire_dtype: str | None,
    control_flow: ControlFlowGradient | None,
) -> list[tf.Tensor]:
    """Returns `sums` with unchanged values, but with gradients for the lookups' weights.

    A weight's gradient needs its id's row. It comes from a node of its own, whose zeros are added
    to the sums, so that the rows are fetched again only if a weight needs a gradient.
    """
    positions = [
        position for position, lookup in enumerate(lookups) if lookup.bags.weights is not None
    ]
    if not positions:
        return sums
    weighted = [lookups[position] for position in positions]
    # Not zeros_like, through which a tape would see the table behind this node, and always call it.
    zeros = [
        tf.zeros((tf.shape(sums[position])[0], sums[position].shape[1])) for position in positions
    ]
    unpooled = [lookup._replace(bags=Bags(lookup.bags.ids)) for lookup in weighted]
    fetched_rows = None
    if control_flow is not None:
        # A gradient inside control flow cannot reach the table.
        fetched_rows = phases.forward(unpooled, wire_dtype, (), control_flow).sums

    @custom_gradient
    def zeros_with_gradient(
        *weights: tf.Tensor,
    ) -> tuple[list[tf.Tensor], Callable[..., list[tf.Tensor]]]:
        def gradient(*upstream: tf.Tensor) -> list[tf.Tensor]:
            all_rows = fetched_rows or phases.forward(unpooled, wire_dtype, (), None).sums
            return [
                tf.reduce_sum(rows * tf.gather(by_bag, bag_numbers(lookup.bags)), 1)
                for rows, by_bag, lookup in zip(all_rows, upstream, weighted, strict=True)
            ]

        return zeros, gradient

    attached = zeros_with_gradient(*(lookup.bags.weights for lookup in weighted))
    sums = list(sums)
    for position, zero in zip(positions, attached, strict=True):
        sums[position] += zero
    return sums
