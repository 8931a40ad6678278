"""The messages of a lookup across ranks: requests, sums, and the gradients of those sums."""

import hashlib
import itertools
import weakref
from typing import NamedTuple

import tensorflow as tf

from keras_sharded_emb.distributed.exchange import exchange
from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.internals.graphs import current_graph
from keras_sharded_emb.kernels.interface import Bags, Route
from keras_sharded_emb.kernels.portable.bags import splits_of
from keras_sharded_emb.lookup.interception import Lookup
from keras_sharded_emb.specs.layout import VECTOR_VALUE_BYTES

# Requests travel as int32 words, and a fault is two int64 numbers.
FAULT_WORDS = 4
_calls_in_graph: "weakref.WeakKeyDictionary[tf.Graph, itertools.count[int]]"
_calls_in_graph = weakref.WeakKeyDictionary()


class Leg(NamedTuple):
    """One lookup's part in an exchange. The counts are int32, with one for each rank.

    Attributes:
        requests: What all ranks ask of this one, in rank order.
        served: How many of those came from each rank.
        words: The lengths of what this rank has sent for it.
    """

    route: Route
    requests: Bags
    served: tf.Tensor
    words: list[tf.Tensor]


class LookupExchange(NamedTuple):
    """A call's lookups, once their requests have reached the owners.

    Attributes:
        legs: For the place of each lookup that needs other ranks.
        faults: int64 `(ranks, 2)`, each rank's `Kernels.find_bad_id`, so that all fail together.
            Without legs, it has only this rank's.
        name: Starts the names of its collectives.
    """

    job: Job
    lookups: list[Lookup]
    legs: dict[int, Leg]
    faults: tf.Tensor
    wire_dtype: str | None = None
    name: str = ""


def send_requests(
    lookups: list[Lookup], routes: dict[int, Route], fault: tf.Tensor, wire_dtype: str | None
) -> LookupExchange:
    job, name = lookups[0].store.job, _name([lookups[place] for place in routes])
    packed = {place: _pack(lookups[place], route) for place, route in routes.items()}
    parts = [(tf.tile(_to_words(fault), [job.size]), [FAULT_WORDS] * job.size)]
    words, sizes = zip(*itertools.chain(parts, *packed.values()), strict=True)
    received, received_sizes = exchange(job, list(words), tf.stack(sizes), f"{name}_ids")
    arrivals = zip(received, tf.unstack(received_sizes, len(words)), strict=True)
    faults, legs = tf.reshape(_from_words(next(arrivals)[0]), (job.size, 2)), {}
    for place, own in packed.items():
        requests, served = _unpack(lookups[place], [next(arrivals) for _ in own])
        legs[place] = Leg(routes[place], requests, served, [size for _, size in own])
    return LookupExchange(job, lookups, legs, faults, wire_dtype, name)


def send_vectors(
    sent: LookupExchange, vectors: dict[int, tf.Tensor], to_owners: bool
) -> list[tf.Tensor]:
    """Sends a vector for each request: its sum to the rank that asked, or its gradient back."""
    widths = [[matrix.shape[1]] for matrix in vectors.values()]
    asked = tf.stack([sent.legs[place].route.bag_counts for place in vectors]) * widths
    served = tf.stack([sent.legs[place].served for place in vectors]) * widths
    sizes, expected = (asked, served) if to_owners else (served, asked)
    name = f"{sent.name}_{'gradients' if to_owners else 'answers'}"
    flat = [tf.reshape(matrix, (-1,)) for matrix in vectors.values()]
    received, _ = exchange(sent.job, flat, sizes, name, expected, sent.wire_dtype)
    return [tf.reshape(part, (-1, *width)) for part, width in zip(received, widths, strict=True)]


def bytes_sent(sent: LookupExchange, place: int) -> tf.Tensor:
    """What this rank sends for one lookup in a training step."""
    leg, width = sent.legs[place], sent.lookups[place].store.output_dim
    value_bytes = tf.as_dtype(sent.wire_dtype).size if sent.wire_dtype else VECTOR_VALUE_BYTES
    vectors = tf.cast(leg.served + leg.route.bag_counts, tf.int64)
    total = tf.int32.size * tf.cast(tf.add_n(leg.words), tf.int64) + value_bytes * width * vectors
    return tf.reduce_sum(total) - total[sent.job.rank]


def _pack(lookup: Lookup, route: Route) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Its keys, any lengths and any weights, each as words and their number for each rank."""
    if lookup.store.partition.has_short_keys:
        parts = [(tf.cast(route.keys, tf.int32), route.key_counts)]
    else:
        parts = [(_to_words(route.keys), 2 * route.key_counts)]
    if lookup.bags.splits is not None:
        parts.append((route.lengths, route.bag_counts))
    if route.weights is not None:
        parts.append((tf.bitcast(route.weights, tf.int32), route.key_counts))
    return parts


def _unpack(lookup: Lookup, parts: list[tuple[tf.Tensor, tf.Tensor]]) -> tuple[Bags, tf.Tensor]:
    """The requests in what `_pack` gave on all ranks, and their number from each rank."""
    words, counts = parts[0]
    if lookup.store.partition.has_short_keys:
        bags = Bags(tf.cast(words, tf.int64))
    else:
        bags, counts = Bags(_from_words(words)), counts // 2
    if lookup.bags.splits is not None:
        lengths, counts = parts[1]
        bags = bags._replace(splits=splits_of(lengths))
    if lookup.bags.weights is not None:
        bags = bags._replace(weights=tf.bitcast(parts[-1][0], tf.float32))
    return bags, counts


def _name(lookups: list[Lookup]) -> str:
    """Names a call's collectives alike on every rank, however often each has retraced."""
    tables = [(lookup.store.label, lookup.store.output_dim) for lookup in lookups]
    digest = hashlib.sha256(ascii(tables).encode()).hexdigest()[:8]
    if tf.executing_eagerly():
        return f"kse_{digest}"
    calls = _calls_in_graph.setdefault(current_graph(), itertools.count())
    return f"kse_{digest}_{next(calls)}"


def _to_words(numbers: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.bitcast(numbers, tf.int32), (-1,))


def _from_words(words: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(tf.reshape(words, (-1, 2)), tf.int64)
