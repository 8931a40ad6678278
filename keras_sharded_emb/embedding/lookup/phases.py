"""A lookup's five phases, and the backward pass.

The phases are `route`, `send`, `serve`, `return_sums` and `combine`. A table that this rank holds
whole takes part in `serve` alone. A lookup's *position* is its index in the call's list.
"""

import collections
import functools
from collections.abc import Collection
from typing import NamedTuple

import tensorflow as tf

from keras_sharded_emb.embedding.lookup.control_flow import ControlFlowGradient
from keras_sharded_emb.embedding.lookup.guards import refuse_bad_ids
from keras_sharded_emb.embedding.lookup.interception import Lookup
from keras_sharded_emb.embedding.lookup.messages import (
    LookupExchange,
    collective_prefix,
    send_vectors,
)
from keras_sharded_emb.embedding.lookup.requests import read_requests, write_requests
from keras_sharded_emb.embedding.lookup.running_step import current_input_distribution
from keras_sharded_emb.embedding.lookup.side_by_side import widths_by_matrix
from keras_sharded_emb.embedding.tables.addresses import find_addresses, prefetch
from keras_sharded_emb.embedding.tables.local_table import LocalTable
from keras_sharded_emb.embedding.tables.saving.failed_restores import refuse_half_restored
from keras_sharded_emb.embedding.tables.updates import Terms
from keras_sharded_emb.format.specs.string_keys import MAX_KEY_BYTES
from keras_sharded_emb.kernels.interface import (
    Bags,
    Gradient,
    GradientValues,
    Links,
    Messages,
    PackedVectors,
    Routes,
    Shards,
)
from keras_sharded_emb.kernels.matrices import SumMatrices


class ForwardPass(NamedTuple):
    """The results of one call's lookups, with what the backward pass needs.

    Attributes:
        exchange: None if no lookup needed other ranks.
        served: For each lookup, the bags of addresses that this rank has summed, for any rank.
        sums: The sums of this rank's own bags, in a matrix for each lookup that is not `is_beside`.
    """

    lookups: list[Lookup]
    exchange: LookupExchange | None
    served: list[Bags]
    sums: list[tf.Tensor]


def forward(
    lookups: list[Lookup],
    wire_dtype: str | None,
    creating: Collection[LocalTable],
    control_flow: ControlFlowGradient | None,
    batch_size: int | tf.Tensor | None = None,
) -> ForwardPass:
    """Has the rows' owners sum each lookup's bags, and collects the sums. It attaches no gradient.

    Args:
        creating: The tables that make rows for new keys.
        control_flow: For a lookup inside control flow, gives the views to read the rows through.
        batch_size: This rank's number of examples, if the other ranks must learn it.
    """
    exchange = send(lookups, wire_dtype, batch_size) if _remote(lookups) else None
    _prefetch_local_rows(lookups)
    sums = SumMatrices(widths_by_matrix(lookups))
    served, packed = serve(lookups, exchange, creating, control_flow, sums)
    if exchange is not None and packed is not None:
        combine(exchange, return_sums(exchange, packed), sums)
    return ForwardPass(lookups, exchange, served, sums.finished())


def route(lookups: list[Lookup], batch_size: int | tf.Tensor | None = None) -> Routes:
    """Sorts the ids by owner, into requests. It touches neither a table's rows nor another rank.

    If no id is out of range, `batch_size` travels in the field that such an id would have.
    """
    with tf.name_scope("route"):
        bad_id = _find_bad_id(lookups)
        if batch_size is not None:
            bad_id = tf.where(bad_id[0] < 0, tf.stack([-1, tf.cast(batch_size, tf.int64)]), bad_id)
        return write_requests(list(_remote(lookups).values()), bad_id)


def send(
    lookups: list[Lookup], wire_dtype: str | None, batch_size: int | tf.Tensor | None = None
) -> LookupExchange:
    """Routes the ids and gives each owner its requests, with word of any id that is out of range.

    Where it can, the step's input distribution does both before the step. `batch_size`, if given,
    travels along, so that a custom loop can notice unequal batches.
    """
    remote = _remote(lookups)
    remote_lookups = list(remote.values())
    job = lookups[0].local_table.job
    name = collective_prefix(remote_lookups)
    routes = _routes_sent_early(name, lookups)
    with tf.name_scope("send_ids"):
        if routes is not None:
            arrived = routes.messages
        else:
            routes = route(lookups, batch_size)
            arrived = Messages(*job.all_to_all(*routes.messages, f"{name}_ids"))
        requests = read_requests(remote_lookups, arrived)
    return LookupExchange(job, remote, routes, requests, wire_dtype, name)


def serve(
    lookups: list[Lookup],
    exchange: LookupExchange | None,
    creating: Collection[LocalTable],
    control_flow: ControlFlowGradient | None,
    sums: SumMatrices,
) -> tuple[list[Bags], PackedVectors | None]:
    """Finds the rows that are asked of this rank, and sums them.

    The sums for the tables that this rank holds whole go to `sums`.

    Returns:
        Each lookup's bags of addresses; and the other tables' sums, packed for the ranks that
        asked, or None.
    """
    local_tables = [lookup.local_table for lookup in lookups]
    requests = _checked_requests(lookups, exchange)
    with tf.name_scope("find_rows"):
        served = find_addresses(local_tables, requests, creating)

    def rows_and_bags(positions: Collection[int]) -> tuple[list[Shards], list[Bags]]:
        tables = [local_tables[position] for position in positions]
        rows = [control_flow.rows_of(table) if control_flow else table.rows for table in tables]
        return rows, [served[position] for position in positions]

    def links(positions: Collection[int]) -> Links:
        return [local_tables[position].link for position in positions]

    remote = exchange.lookups if exchange else {}
    local = [position for position in range(len(lookups)) if position not in remote]
    kernels = local_tables[0].kernels
    with tf.name_scope("pool"):
        if local:
            kernels.pool_into(*rows_and_bags(local), links(local), sums, local)
        if exchange is None:
            return served, None
        layout = exchange.packed_layout(exchange.requests.request_counts)
        return served, kernels.pool_packed(*rows_and_bags(remote), layout, links(remote))


def return_sums(exchange: LookupExchange, sums: PackedVectors) -> PackedVectors:
    """Sends each sum to the rank that asked. Returns the answers to this rank's own requests."""
    with tf.name_scope("return_rows"):
        return send_vectors(
            exchange, sums, exchange.packed_layout(exchange.routes.request_counts), "answers"
        )


def combine(exchange: LookupExchange, answers: PackedVectors, sums: SumMatrices) -> None:
    """Adds up the owners' answers for this rank's bags, into `sums`."""
    kernels = next(iter(exchange.lookups.values())).local_table.kernels
    with tf.name_scope("combine"):
        kernels.combine_packed(answers, exchange.routes, sums, list(exchange.lookups))


def backward(
    forward_pass: ForwardPass, learning: Collection[LocalTable], upstream: list[tf.Tensor]
) -> Terms:
    """Returns the gradients of the rows that this rank has served, from those of its own bags.

    `upstream` has the gradient of each of `forward_pass.sums`. Only the gradients for the tables in
    `learning` travel to their owners, so only those tables' terms may be used.
    """
    kernels = forward_pass.lookups[0].local_table.kernels
    by_lookup = []
    for gradient, widths in zip(upstream, widths_by_matrix(forward_pass.lookups), strict=True):
        by_lookup += kernels.split(gradient, widths) if len(widths) > 1 else [gradient]
    gradients = dict(enumerate(by_lookup))
    if forward_pass.exchange is not None:
        gradients.update(_send_gradients(forward_pass.exchange, set(learning), by_lookup))
    terms: Terms = collections.defaultdict(list)
    for position, lookup in enumerate(forward_pass.lookups):
        terms[lookup.local_table].append(
            Gradient(forward_pass.served[position], gradients[position])
        )
    return terms


def _send_gradients(
    exchange: LookupExchange, learning: set[LocalTable], upstream: list[GradientValues]
) -> dict[int, GradientValues]:
    """Sends the bags' gradients, times this rank's batch fraction, to the owners of their rows.

    Returns the gradients of the requests that this rank has served, by lookup position.
    """
    # From a lookup's index in the exchange to its position in the call.
    positions = {
        index: position
        for index, (position, lookup) in enumerate(exchange.lookups.items())
        if lookup.local_table in learning
    }
    if not positions:
        return {}
    kernels = next(iter(exchange.lookups.values())).local_table.kernels
    with tf.name_scope("send_gradients"):
        spread = kernels.spread_packed(
            {index: upstream[position] for index, position in positions.items()},
            exchange.routes,
            exchange.packed_layout(exchange.routes.request_counts, list(positions)),
            exchange.job.batch_fraction.read_value(),
        )
        served = exchange.packed_layout(exchange.requests.request_counts, list(positions))
        arrived = kernels.unpack(send_vectors(exchange, spread, served, "gradients"))
    return dict(zip(positions.values(), arrived, strict=True))


def _routes_sent_early(name: str, lookups: list[Lookup]) -> Routes | None:
    """Arranges for the ids to be routed and sent before the step, and returns those routes.

    They hold the messages that have arrived, from which tables on disk prefetch. The result is None
    if the step has no input distribution, or that cannot take this lookup over.
    """
    input_distribution = current_input_distribution()
    if input_distribution is None:
        return None

    def route_features(features: list[Bags]) -> Routes:
        return route(
            [lookup._replace(bags=bags) for lookup, bags in zip(lookups, features, strict=True)]
        )

    routes = input_distribution.routes(name, [lookup.bags for lookup in lookups], route_features)
    remote = list(_remote(lookups).values())
    if routes is not None and any(lookup.local_table.is_on_disk for lookup in remote):
        input_distribution.prefetch_with_requests(functools.partial(_prefetch_requests, remote))
    return routes


def _checked_requests(lookups: list[Lookup], exchange: LookupExchange | None) -> list[Bags]:
    """Returns the bags of keys that this rank must sum for each lookup.

    The keys wait for the checks that no id is out of range, and no restore has failed midway.
    """
    local_tables = [lookup.local_table for lookup in lookups]
    if exchange is None:
        arrived = {}
        bad_ids = _find_bad_id(lookups)[None]
    else:
        arrived = dict(zip(exchange.lookups, exchange.requests.features, strict=True))
        bad_ids = exchange.requests.bad_ids
    checks = [refuse_bad_ids(lookups, bad_ids), refuse_half_restored(local_tables)]
    requests = [arrived.get(position, lookup.bags) for position, lookup in enumerate(lookups)]
    # Only the ids wait for the checks, so that later ops can serve the backward pass too.
    with tf.control_dependencies(checks):
        checked = tf.identity_n([bags.ids for bags in requests])
    for position, ids in enumerate(checked):
        # Requests from the exchange hold keys already.
        keys = ids if position in arrived else local_tables[position].partition.key(ids, tf)
        requests[position] = requests[position]._replace(ids=keys)
    return requests


def _prefetch_local_rows(lookups: list[Lookup]) -> None:
    """Has the tables on disk that need no other rank read a batch's rows ahead of its step."""
    local = [
        lookup
        for lookup in lookups
        if lookup.local_table.is_on_disk and not lookup.local_table.is_remote
    ]
    input_distribution = current_input_distribution() if local else None
    if input_distribution is not None:
        action = functools.partial(_prefetch_ids, [lookup.local_table for lookup in local])
        input_distribution.prefetch_with_ids([lookup.bags.ids for lookup in local], action)


def _prefetch_ids(local_tables: list[LocalTable], ids: list[tf.Tensor]) -> None:
    """Has each table on disk start to read the rows of its `ids`."""
    keys = [
        local_table.partition.key(own_ids, tf)
        for local_table, own_ids in zip(local_tables, ids, strict=True)
    ]
    prefetch(local_tables, keys)


def _prefetch_requests(lookups: list[Lookup], arrived: Messages) -> None:
    """Has the tables on disk start to read the rows that a coming step's requests ask for."""
    requests = read_requests(lookups, arrived)
    prefetch([lookup.local_table for lookup in lookups], [bags.ids for bags in requests.features])


def _remote(lookups: list[Lookup]) -> dict[int, Lookup]:
    """Returns the lookups that need other ranks, by their position."""
    return {
        position: lookup for position, lookup in enumerate(lookups) if lookup.local_table.is_remote
    }


def _find_bad_id(lookups: list[Lookup]) -> tf.Tensor:
    """Returns the position of the first lookup with an id out of range and that id, or `[-1, -1]`.

    For string keys, it is their lengths that must be in range.
    """
    values = []
    limits = []
    for lookup in lookups:
        if lookup.local_table.has_string_keys:
            values.append(tf.cast(tf.strings.length(lookup.bags.ids), tf.int64))
            limits.append(MAX_KEY_BYTES + 1)
        else:
            values.append(lookup.bags.ids)
            limits.append(lookup.local_table.partition.rows)
    return lookups[0].local_table.kernels.find_bad_id(values, limits)
