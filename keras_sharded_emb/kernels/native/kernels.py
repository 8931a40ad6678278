"""The native kernel set. `interface.Kernels` says what each method does."""

from typing import Any

import tensorflow as tf

from keras_sharded_emb.kernels.interface import (
    Bags,
    Gradient,
    KeyedRows,
    Route,
    Shards,
    Uniform,
    Update,
)
from keras_sharded_emb.kernels.native.build import library_path
from keras_sharded_emb.kernels.portable.rows import apply_rule
from keras_sharded_emb.kernels.rules import NATIVE_RULES
from keras_sharded_emb.specs.partition import Partition

# The order of `Partition::Kind` in core/route.h.
PARTITION_KINDS = ("mod", "div", "hash")


class NativeKernels:
    name = "native"
    # A column grows by remapping its pages, so one variable is enough.
    stripes = 1

    def __init__(self) -> None:
        self._ops = tf.load_op_library(str(library_path()))

    def find_bad_id(self, ids: list[tf.Tensor], limits: list[int]) -> tf.Tensor:
        return _shaped(self._ops.kse_find_bad_id(ids=ids, limits=limits), 2)

    def route(
        self, features: list[Bags], partitions: list[Partition], may_merge: list[bool]
    ) -> list[Route]:
        numbers: list[int] = []
        for partition, merge in zip(partitions, may_merge, strict=True):
            numbers += [PARTITION_KINDS.index(partition.kind), partition.rows, partition.num_shards]
            numbers += [partition.ranks, partition.first_rank, int(merge)]
        outputs = self._ops.kse_route(**_bag_inputs(features), partitions=numbers)
        routes = []
        for feature, tensors in zip(features, zip(*outputs, strict=True), strict=True):
            keys, lengths, weights, key_counts, bag_counts, *answers = (
                _shaped(tensor, None) for tensor in tensors
            )
            sent_weights = None if feature.weights is None else weights
            routes.append(
                Route(keys, lengths, sent_weights, key_counts, bag_counts, Bags(*answers))
            )
        return routes

    def pool(self, tables: list[Shards], features: list[Bags]) -> list[tf.Tensor]:
        sums = self._ops.kse_pool(
            variables=_handles(tables),
            **_bag_inputs(features),
            shard_counts=[len(shards) for shards in tables],
            widths=[shards[0].shape[1] for shards in tables],
        )
        return _like(sums, [shards[0] for shards in tables])

    def combine(self, sources: list[tf.Tensor], features: list[Bags]) -> list[tf.Tensor]:
        return _like(self._ops.kse_combine(sources=sources, **_bag_inputs(features)), sources)

    def spread(
        self, gradients: list[Gradient], counts: tf.Tensor, scale: tf.Tensor
    ) -> list[tf.Tensor]:
        values = [gradient.values for gradient in gradients]
        bags = _bag_inputs([gradient.bags for gradient in gradients])
        spread = self._ops.kse_spread(counts=counts, scale=scale, gradients=values, **bags)
        return _like(spread, values)

    def merge(self, tables: list[list[Gradient]]) -> list[Gradient]:
        addresses, sums = self._ops.kse_merge(**_gradient_inputs(tables), tables=len(tables))
        sums = _like(sums, [gradients[0].values for gradients in tables])
        return [
            Gradient(Bags(_shaped(found, None)), values)
            for found, values in zip(addresses, sums, strict=True)
        ]

    def update(self, updates: list[Update]) -> None:
        fused, rules, settings = [], [], []
        known: dict[tuple[Any, ...], Any] = {}
        for update in updates:
            # Most tables share their optimizer, and so the few ops that give its settings.
            key = (update.rule, update.rate.ref(), update.step.ref())
            if key not in known:
                known[key] = _rule_and_settings(update)
            if known[key] is None:
                apply_rule(update, self.merge([update.gradients])[0])
                continue
            fused.append(update)
            rules.append(known[key][0])
            settings.append(known[key][1])
        if fused:
            self._ops.kse_update(
                settings=tf.stack(settings),
                variables=_handles([column for job in fused for column in (job.rows, *job.slots)]),
                **_gradient_inputs([update.gradients for update in fused]),
                rules=rules,
                shard_counts=[len(update.rows) for update in fused],
            )

    def new_shard(self, ids: range, width: int, seed: int, initial: Uniform) -> tf.Variable:
        layout = (len(ids), width, ids.start, ids.step, seed)
        return tf.Variable(self._ops.kse_new_shard(layout, initial.offset, initial.scale))

    def reserve(self, shards: Shards, size: tf.Tensor, fill: float) -> None:
        value = tf.constant(shards[0].dtype.as_numpy_dtype(fill))
        self._ops.kse_reserve(rows=size, fill=value, variables=_handles([shards]))

    def new_index(self) -> Any:
        return tf.Variable(tf.zeros((16, 2), tf.int64), shape=(None, 2), trainable=False)

    def find_rows(
        self, tables: list[KeyedRows], keys: list[tf.Tensor], create: bool
    ) -> list[tf.Tensor]:
        variables = []
        for table in tables:
            variables += [table.index, table.size, *table.keys]
            if table.rows is not None:
                variables += [table.seed, *table.rows]
        addresses = self._ops.kse_find_rows(
            keys=keys,
            variables=_handles([variables]),
            create=create,
            widths=[table.rows[0].shape[1] if table.rows else 0 for table in tables],
            offsets=[table.initial.offset for table in tables],
            scales=[table.initial.scale for table in tables],
        )
        return [_shaped(found, None) for found in addresses]

    def reindex(self, table: KeyedRows, removed: tf.Tensor) -> None:
        self._ops.kse_reindex(variables=_handles([[table.index, table.size, *table.keys]]))


def _rule_and_settings(update: Update) -> tuple[int, tf.Tensor] | None:
    form = update.rule.native(update.rate, update.step)
    if form is None:
        return None
    decay = update.rate * (update.rule.weight_decay or 0.0)
    numbers = (update.rate, decay, *form.settings, 0.0, 0.0, 0.0, 0.0)[:6]
    return NATIVE_RULES.index(form.name), tf.stack([tf.cast(n, tf.float32) for n in numbers])


def _handles(columns: list[Shards]) -> list[tf.Tensor]:
    return [shard.handle for shards in columns for shard in shards]


def _bag_inputs(features: list[Bags]) -> dict[str, list[tf.Tensor]]:
    no_splits, no_weights = tf.constant([], tf.int64), tf.constant([], tf.float32)
    return {
        "ids": [bags.ids for bags in features],
        "splits": [no_splits if bags.splits is None else bags.splits for bags in features],
        "weights": [no_weights if bags.weights is None else bags.weights for bags in features],
    }


def _gradient_inputs(tables: list[list[Gradient]]) -> dict[str, Any]:
    flat = [gradient for gradients in tables for gradient in gradients]
    return {
        **_bag_inputs([gradient.bags for gradient in flat]),
        "gradients": [gradient.values for gradient in flat],
        "table_of": [table for table, gradients in enumerate(tables) for _ in gradients],
        "widths": [gradients[0].values.shape[1] for gradients in tables],
    }


def _shaped(tensor: tf.Tensor, *shape: int | None) -> tf.Tensor:
    tensor.set_shape(shape)
    return tensor


def _like(tensors: list[tf.Tensor], models: list[Any]) -> list[tf.Tensor]:
    """Declares each tensor a matrix as wide as its model."""
    return [
        _shaped(tensor, None, model.shape[1]) for tensor, model in zip(tensors, models, strict=True)
    ]
