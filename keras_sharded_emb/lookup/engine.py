"""One call's lookups, from bags of ids to their results, with gradients attached."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_sharded_emb.internals.graphs import custom_gradient, tape_graph
from keras_sharded_emb.kernels.interface import Bags
from keras_sharded_emb.kernels.portable.bags import bag_numbers
from keras_sharded_emb.lookup import guards, mode, phases
from keras_sharded_emb.lookup.combiners import divisors
from keras_sharded_emb.lookup.control_flow import Detour
from keras_sharded_emb.lookup.gradients import with_table_gradients
from keras_sharded_emb.lookup.interception import Lookup, interceptor
from keras_sharded_emb.lookup.messages import bytes_sent
from keras_sharded_emb.specs.plan import replica_bytes
from keras_sharded_emb.tables.addresses import Creation
from keras_sharded_emb.tables.store import Store
from keras_sharded_emb.tables.updates import Terms


def look_up(
    lookups: list[Lookup], learning: set[Store], training: bool | None, wire_dtype: str | None
) -> tuple[list[tf.Tensor], dict[Store, list[Bags]]]:
    """Returns each lookup's `(bags, width)` result, and the addresses that each store served.

    Stores in `learning` get gradients and, in training, new rows. `mode.is_training` gives
    `training`.
    """
    answer = interceptor.get()
    if answer is not None:
        return answer(lookups), {}

    # A bag of one id is weighed here, so that its row travels only once.
    plain = [
        lookup._replace(bags=Bags(lookup.bags.ids)) if lookup.bags.splits is None else lookup
        for lookup in lookups
    ]
    plain = guards.in_lockstep(plain)
    stores = list(dict.fromkeys(lookup.store for lookup in lookups if lookup.store in learning))
    creation = Creation(learning if training else ())
    if training is None and mode.may_create():
        creation = Creation(learning, functools.cache(mode.running_flag))
    outside = tape_graph() if stores else None
    if outside is not None:
        guards.refuse_control_flow([lookup.store for lookup in lookups])
    detour = None if outside is None else Detour(stores, outside)
    passed = phases.forward(plain, wire_dtype, creation, detour)
    served = collections.defaultdict(list)
    for lookup, bags in zip(lookups, passed.served, strict=True):
        served[lookup.store].append(bags)
    for store in stores if training else ():
        if store.load is not None:
            store.load.add(*_load(store, passed, served[store]))

    def backward(upstream: list[tf.Tensor]) -> Terms:
        if not training:
            trained = {store: served[store] for store in stores}
            upstream = guards.once_rows_exist(upstream, trained, creation, training is None)
        return phases.backward(passed, stores, upstream)

    if detour is None:
        sums = with_table_gradients(passed.sums, stores, backward)
    else:
        sums = detour.attach(passed.sums, backward)
    sums = _with_weight_gradients(sums, plain, wire_dtype, detour)
    return list(map(_divided, lookups, sums)), served


def _divided(lookup: Lookup, sums: tf.Tensor) -> tf.Tensor:
    if lookup.bags.splits is None and lookup.bags.weights is not None:
        sums *= lookup.bags.weights[:, None]
    by_bag = divisors(lookup.bags, lookup.combiner)
    return sums if by_bag is None else tf.math.divide_no_nan(sums, by_bag[:, None])


def _load(store: Store, passed: phases.ForwardPass, served: list[Bags]) -> tuple[tf.Tensor, ...]:
    places = [place for place, lookup in enumerate(passed.lookups) if lookup.store is store]
    asked = sum(tf.size(passed.lookups[place].bags.ids, tf.int64) for place in places)
    if store.is_remote and passed.exchange is not None:
        sent = tf.add_n([bytes_sent(passed.exchange, place) for place in places])
    else:
        rows, ranks = store.partition.rows, store.partition.ranks
        sent = tf.constant(replica_bytes(rows, store.output_dim, ranks), tf.int64)
    return asked, tf.concat([bags.ids for bags in served], 0), sent


def _with_weight_gradients(
    sums: list[tf.Tensor], lookups: list[Lookup], wire_dtype: str | None, detour: Detour | None
) -> list[tf.Tensor]:
    """A node of its own, so that rows are fetched again only if a weight needs a gradient."""
    places = [place for place, lookup in enumerate(lookups) if lookup.bags.weights is not None]
    if not places:
        return sums
    weighted = [lookups[place] for place in places]
    # Not zeros_like, through which a tape would see the table behind this node, and always call it.
    zeros = [tf.zeros((tf.shape(sums[place])[0], sums[place].shape[1])) for place in places]
    single = [lookup._replace(bags=Bags(lookup.bags.ids)) for lookup in weighted]
    # A gradient inside control flow cannot reach the table.
    fetched = detour and phases.forward(single, wire_dtype, Creation(), detour).sums

    @custom_gradient
    def nothing(*weights: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[Any]]]:
        def gradient(*upstream: tf.Tensor) -> list[tf.Tensor]:
            rows = fetched or phases.forward(single, wire_dtype, Creation(), None).sums
            return [
                tf.reduce_sum(row * tf.gather(values, bag_numbers(lookup.bags)), 1)
                for row, values, lookup in zip(rows, upstream, weighted, strict=True)
            ]

        return zeros, gradient

    sums = list(sums)
    for place, zero in zip(
        places, nothing(*(lookup.bags.weights for lookup in weighted)), strict=True
    ):
        sums[place] += zero
    return sums
