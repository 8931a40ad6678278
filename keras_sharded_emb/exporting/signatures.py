"""The signatures of the two kinds of export."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from keras_sharded_emb.dump.export_format import PREPROCESS, SERVE, LookupNames
from keras_sharded_emb.exporting.fields import Names, Tensors, tensor_specs
from keras_sharded_emb.exporting.tracing import ModelGraph
from keras_sharded_emb.internals.ops import ancestors, is_check
from keras_sharded_emb.kernels.interface import Bags
from keras_sharded_emb.lookup.interception import Answer
from keras_sharded_emb.tables.store import Store

Signatures = dict[str, Any]


def whole_signature(trace: ModelGraph, answer: Answer) -> Signatures:
    """From raw inputs to outputs."""
    specs = tensor_specs(trace.inputs)
    return {SERVE: _signature(lambda tensors: trace.call(tensors, answer), specs)}


def split_signatures(
    trace: ModelGraph, tables: Mapping[Store, str]
) -> tuple[Signatures, list[LookupNames]]:
    """What comes before the lookups, and what comes after."""
    graph, stand_ins = trace.function.graph, {tensor.op for tensor in trace.stand_ins}

    def behind(*ends: tf.Operation) -> set[tf.Operation]:
        return {*ends} | ancestors({*ends} - stand_ins, lambda x: x.op not in stand_ins, True)

    requests: Tensors = {}
    lookups, vectors, outputs = [], {}, Names()
    for lookup, stand_in in zip(trace.lookups, trace.stand_ins, strict=True):
        if stand_in.graph is not graph:
            raise _needs_one_graph(f"{lookup.store.label} is looked up in a condition or a loop")
        with graph.as_default():
            parts = _request(lookup.bags)
        if behind(*(part.op for part in parts)) & stand_ins:
            raise _needs_one_graph(
                f"{lookup.store.label} gets ids or weights that depend on another lookup's result"
            )
        stem = tables[lookup.store] if lookup.feature is None else lookup.feature
        ids, lengths, weights = (
            outputs.take(stem, end) for end in ("_ids", "_row_lengths", "_weights")
        )
        answer = trace.names.take(stem, "_vectors")
        table, width = tables[lookup.store], lookup.store.output_dim
        lookups.append(LookupNames(table, width, ids, lengths, weights, answer))
        requests.update(zip((ids, lengths, weights), parts, strict=True))
        vectors[answer] = stand_in

    # Pruning drops an assertion that nothing depends on, and Grappler can cut such a dependency.
    ends = [tensor.op for tensor in trace.results.values()]
    checks = [op for op in graph.get_operations() if is_check(op)]
    late = [op for op in checks if not lookups or behind(op) & stand_ins]
    needed = behind(*ends, *late)
    raw = {name: tensor for name, tensor in trace.feeds.items() if tensor.op in needed}
    signatures = {SERVE: _cut(trace, {**raw, **vectors}, trace.results, late)}
    if lookups:
        early = [op for op in checks if op not in late]
        signatures[PREPROCESS] = _cut(trace, trace.feeds, requests, early)
    return signatures, lookups


def _request(bags: Bags) -> list[tf.Tensor]:
    splits = bags.splits
    return [
        bags.ids,
        tf.ones_like(bags.ids, tf.int64) if splits is None else splits[1:] - splits[:-1],
        tf.ones_like(bags.ids, tf.float32) if bags.weights is None else bags.weights,
    ]


def _cut(trace: ModelGraph, feeds: Tensors, fetches: Tensors, checks: list[tf.Operation]) -> Any:
    pruned = trace.function.prune(list(feeds.values()), [*fetches.values(), *checks])

    def run(tensors: Tensors) -> Tensors:
        return dict(zip(fetches, pruned(*(tensors[name] for name in feeds)), strict=False))

    specs = {name: tf.TensorSpec(feed.shape, feed.dtype, name) for name, feed in feeds.items()}
    return _signature(run, specs)


def _signature(run: Callable[[Tensors], Tensors], specs: dict[str, tf.TensorSpec]) -> Any:
    def signature(**tensors: tf.Tensor) -> Tensors:
        return run(tensors)

    return tf.function(signature, autograph=False).get_concrete_function(**specs)


def _needs_one_graph(reason: str) -> ValueError:
    return ValueError(
        f"{reason}, so the model cannot be split into a part before its lookups and a part "
        "after. Export it with self_contained=True."
    )
