"""A lookup's five phases, and the way back. A *place* is a lookup's position in its call.

A table that this rank holds whole takes part in `serve` alone.
"""

import collections
from typing import NamedTuple

import tensorflow as tf

from keras_sharded_emb.kernels.interface import Bags, Gradient, Route
from keras_sharded_emb.lookup.control_flow import Detour
from keras_sharded_emb.lookup.guards import refuse_bad_ids
from keras_sharded_emb.lookup.interception import Lookup
from keras_sharded_emb.lookup.messages import LookupExchange, send_requests, send_vectors
from keras_sharded_emb.tables.addresses import Creation, make_ready
from keras_sharded_emb.tables.store import Store
from keras_sharded_emb.tables.updates import Terms


class ForwardPass(NamedTuple):
    """For each lookup, the addresses that this rank served, and the sums of its own bags."""

    exchange: LookupExchange
    served: list[Bags]
    sums: list[tf.Tensor]


def forward(
    lookups: list[Lookup], wire_dtype: str | None, creation: Creation, detour: Detour | None
) -> ForwardPass:
    routes = route(lookups)
    exchange = send(lookups, routes, wire_dtype)
    served, sums = serve(exchange, creation, detour)
    answers = return_sums(exchange, sums)
    return ForwardPass(exchange, served, combine(exchange, sums, answers))


def route(lookups: list[Lookup]) -> dict[int, Route]:
    """Sorts the ids by owner, into requests. It touches neither a store nor another rank."""
    remote = {place: lookup for place, lookup in enumerate(lookups) if lookup.store.is_remote}
    if not remote:
        return {}
    with tf.name_scope("route"):
        routes = lookups[0].store.kernels.route(
            [lookup.bags for lookup in remote.values()],
            [lookup.store.partition for lookup in remote.values()],
            [not lookup.store.counts_keys for lookup in remote.values()],
        )
    return dict(zip(remote, routes, strict=True))


def send(lookups: list[Lookup], routes: dict[int, Route], wire_dtype: str | None) -> LookupExchange:
    """Gives each owner its requests, and tells every rank of an id that is out of range."""
    store, limits = lookups[0].store, [lookup.store.partition.rows for lookup in lookups]
    fault = store.kernels.find_bad_id([lookup.bags.ids for lookup in lookups], limits)
    if not routes:
        return LookupExchange(store.job, lookups, {}, fault[None])
    with tf.name_scope("send_ids"):
        return send_requests(lookups, routes, fault, wire_dtype)


def serve(
    exchange: LookupExchange, creation: Creation, detour: Detour | None
) -> tuple[list[Bags], list[tf.Tensor]]:
    """Finds the rows that are asked of this rank. Returns their addresses, and each bag's sum."""
    stores, requests = [lookup.store for lookup in exchange.lookups], []
    check = refuse_bad_ids(exchange)
    for place, lookup in enumerate(exchange.lookups):
        leg = exchange.legs.get(place)
        bags = lookup.bags if leg is None else leg.requests
        # Only the ids wait for the check, so that later ops can serve the backward pass too.
        with tf.control_dependencies([check]):
            ids = tf.identity(bags.ids)
        requests.append(bags._replace(ids=ids if leg else lookup.store.partition.key(ids, tf)))
    with tf.name_scope("find_rows"):
        served = make_ready(stores, requests, creation)
    with tf.name_scope("pool"):
        rows = [detour.rows_of(store) if detour else store.rows for store in stores]
        return served, stores[0].kernels.pool(rows, served)


def return_sums(exchange: LookupExchange, sums: list[tf.Tensor]) -> list[tf.Tensor]:
    """Sends each sum to the rank that asked. Returns the answers to each leg's own requests."""
    if not exchange.legs:
        return []
    with tf.name_scope("return_rows"):
        return send_vectors(exchange, {place: sums[place] for place in exchange.legs}, False)


def combine(
    exchange: LookupExchange, sums: list[tf.Tensor], answers: list[tf.Tensor]
) -> list[tf.Tensor]:
    """Adds up the owners' answers for each of this rank's bags."""
    if not exchange.legs:
        return sums
    with tf.name_scope("combine"):
        bags = [leg.route.answers for leg in exchange.legs.values()]
        combined = exchange.lookups[0].store.kernels.combine(answers, bags)
    by_place = dict(zip(exchange.legs, combined, strict=True))
    return [by_place.get(place, own) for place, own in enumerate(sums)]


def backward(passed: ForwardPass, learning: list[Store], upstream: list[tf.Tensor]) -> Terms:
    """From the gradients of this rank's bags to those of the rows that it has served."""
    exchange, by_place = passed.exchange, dict(enumerate(upstream))
    legs = {n: leg for n, leg in exchange.legs.items() if exchange.lookups[n].store in learning}
    if legs:
        with tf.name_scope("send_gradients"):
            spread = learning[0].kernels.spread(
                [Gradient(leg.route.answers, upstream[place]) for place, leg in legs.items()],
                tf.reduce_sum(tf.stack([leg.route.bag_counts for leg in legs.values()]), 1),
                exchange.job.batch_fraction.read_value(),
            )
            arrived = send_vectors(exchange, dict(zip(legs, spread, strict=True)), True)
        by_place.update(zip(legs, arrived, strict=True))
    terms = collections.defaultdict(list)
    for place, lookup in enumerate(exchange.lookups):
        terms[lookup.store].append(Gradient(passed.served[place], by_place[place]))
    return terms
