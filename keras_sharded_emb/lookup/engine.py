"""A fused lookup: route to owners, sum on each, return, divide; and the way back."""

import collections
import functools
import hashlib
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_sharded_emb.distributed import job
from keras_sharded_emb.internals.graphs import current_graph, custom_gradient, tape_graph
from keras_sharded_emb.kernels.interface import Bags, Gradient
from keras_sharded_emb.kernels.portable.bags import bag_numbers
from keras_sharded_emb.lookup import guards, phase
from keras_sharded_emb.lookup.addresses import refuse_bad_ids, to_addresses
from keras_sharded_emb.lookup.combiners import divisors, with_divisors_in_weights
from keras_sharded_emb.lookup.control_flow import Detour
from keras_sharded_emb.lookup.conversation import Conversation
from keras_sharded_emb.lookup.gradients import with_table_gradients
from keras_sharded_emb.lookup.interception import Lookup, interceptor
from keras_sharded_emb.tables.store import Store

_calls_in_graph: "weakref.WeakKeyDictionary[tf.Graph, itertools.count[int]]"
_calls_in_graph = weakref.WeakKeyDictionary()


def look_up(
    lookups: list[Lookup], learning: set[Store], training: bool | None, wire_dtype: str | None
) -> tuple[list[tf.Tensor], dict[Store, list[Bags]]]:
    """Returns each lookup's `(bags, width)` result, and the addresses that each store served.

    Stores in `learning` get gradients and, in training, new rows. `phase.is_training` gives
    `training`.
    """
    answer = interceptor.get()
    if answer is not None:
        folded = [
            lookup._replace(bags=with_divisors_in_weights(lookup.bags, lookup.combiner))
            for lookup in lookups
        ]
        return answer(folded), {}

    # A bag of one id is weighed here, so that its row travels only once.
    plain = [
        lookup._replace(bags=Bags(lookup.bags.ids)) if lookup.bags.splits is None else lookup
        for lookup in lookups
    ]
    plain = guards.in_lockstep(plain)
    stores = list(dict.fromkeys(lookup.store for lookup in lookups if lookup.store in learning))
    creating = set(stores) if training else set()
    dynamic = [store for store in stores if store.input_dim is None]
    is_open = dynamic and training is None and phase.may_create()
    undecided = dict.fromkeys(dynamic, phase.running_flag()) if is_open else {}
    guards.note_filled(creating | set(undecided))
    outside = tape_graph() if stores else None
    if outside is not None:
        guards.refuse_control_flow([lookup.store for lookup in lookups])
    detour = None if outside is None else Detour(stores, outside)
    forward = _Pass(plain, wire_dtype, creating, undecided, detour)
    forward.count(creating)
    backward = functools.partial(forward.backward, learning=stores, training=training)
    if detour is None:
        sums = with_table_gradients(forward.sums, stores, backward)
    else:
        sums = detour.attach(forward.sums, backward)
    sums = _with_weight_gradients(sums, plain, wire_dtype, detour)

    results = []
    for lookup, result in zip(lookups, sums, strict=True):
        if lookup.bags.splits is None and lookup.bags.weights is not None:
            result *= lookup.bags.weights[:, None]
        by_bag = divisors(lookup.bags, lookup.combiner)
        results.append(result if by_bag is None else tf.math.divide_no_nan(result, by_bag[:, None]))
    served = collections.defaultdict(list)
    for lookup, bags in zip(lookups, forward.served, strict=True):
        served[lookup.store].append(bags)
    return results, served


class _Pass:
    """The weighted sums of one forward pass, and what its backward pass needs."""

    def __init__(
        self,
        lookups: list[Lookup],
        wire_dtype: str | None,
        creating: set[Store],
        undecided: dict[Store, tf.Tensor],
        detour: Detour | None = None,
    ) -> None:
        self._lookups, self._undecided = lookups, undecided
        stores = [lookup.store for lookup in lookups]
        kernels = stores[0].kernels
        self._remote = [place for place, store in enumerate(stores) if store.is_remote]
        requests = [lookup.bags for lookup in lookups]
        fault = kernels.find_bad_id(
            [bags.ids for bags in requests], [store.input_dim or 0 for store in stores]
        )
        faults, first_rank = fault[None], job.rank()
        if self._remote:
            remote = [lookups[place] for place in self._remote]
            self._conversation = Conversation(remote, fault, _name(remote), wire_dtype)
            faults, first_rank = self._conversation.faults, 0
            for place, bags in zip(self._remote, self._conversation.requests, strict=True):
                requests[place] = bags
        # Only the ids wait for the check, so that later ops can serve the backward pass too.
        with tf.control_dependencies([refuse_bad_ids(lookups, faults, first_rank)]):
            checked = [bags._replace(ids=tf.identity(bags.ids)) for bags in requests]
        with tf.name_scope("find_rows"):
            self.served = to_addresses(stores, checked, creating, undecided)
        with tf.name_scope("pool"):
            rows = [detour.rows_of(x) if detour else x.variables["rows"] for x in stores]
            self.sums = kernels.pool(rows, self.served)
        if self._remote:
            answers = self._conversation.answer([self.sums[place] for place in self._remote])
            for place, sums in zip(self._remote, answers, strict=True):
                self.sums[place] = sums

    def backward(
        self, upstream: list[tf.Tensor], learning: list[Store], training: bool | None
    ) -> dict[Store, list[Gradient]]:
        if not training:
            upstream = self._once_rows_exist(upstream, learning, training is None)
        sent = {
            index: upstream[place]
            for index, place in enumerate(self._remote)
            if self._lookups[place].store in learning
        }
        if sent:
            for index, values in zip(sent, self._conversation.send_gradients(sent), strict=True):
                upstream[self._remote[index]] = values
        terms = collections.defaultdict(list)
        for lookup, bags, values in zip(self._lookups, self.served, upstream, strict=True):
            terms[lookup.store].append(Gradient(bags, values))
        return terms

    def _once_rows_exist(
        self, upstream: list[tf.Tensor], learning: list[Store], lacks_flag: bool
    ) -> list[tf.Tensor]:
        """A dynamic table that created no rows may have none to train."""
        checks = []
        for store in (store for store in learning if store.input_dim is None):
            pairs = zip(self._lookups, self.served, strict=True)
            if lacks_flag:
                served = [bags for lookup, bags in pairs if lookup.store is store]
                checks.append(guards.require_rows(store, served, self._undecided.get(store, 0)))
            else:
                guards.warn_if_never_filled(store)
        with tf.control_dependencies(checks):
            return list(map(tf.identity, upstream)) if checks else upstream

    def count(self, learning: set[Store]) -> None:
        """Adds ids asked, keys served, distinct rows and bytes sent to the stores that count."""
        for store in dict.fromkeys(lookup.store for lookup in self._lookups):
            if store.counters is None or store not in learning:
                continue
            places = [place for place, lookup in enumerate(self._lookups) if lookup.store is store]
            served = tf.concat([self.served[place].ids for place in places], 0)
            asked = sum(tf.size(self._lookups[place].bags.ids, tf.int64) for place in places)
            rows = tf.math.count_nonzero(tf.unique(served)[0] >= 0)
            sent = tf.constant(store.allreduce_bytes, tf.int64)
            for place in places if store.is_remote else []:
                sent += self._conversation.bytes_sent(self._remote.index(place))
            store.counters.assign_add([asked, tf.size(served, tf.int64), rows, sent])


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
    fetched = detour and _Pass(single, wire_dtype, set(), {}, detour).sums

    @custom_gradient
    def nothing(*weights: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[Any]]]:
        def gradient(*upstream: tf.Tensor) -> list[tf.Tensor]:
            rows = fetched or _Pass(single, wire_dtype, set(), {}).sums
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


def _name(lookups: list[Lookup]) -> str:
    """Names a call's collectives alike on every rank, however often each has retraced."""
    tables = [(lookup.store.label, lookup.store.output_dim) for lookup in lookups]
    digest = hashlib.sha256(ascii(tables).encode()).hexdigest()[:8]
    if tf.executing_eagerly():
        return f"kse_{digest}"
    calls = _calls_in_graph.setdefault(current_graph(), itertools.count())
    return f"kse_{digest}_{next(calls)}"
