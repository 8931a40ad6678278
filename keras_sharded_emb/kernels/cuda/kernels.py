"""The CUDA kernel set. `interface.Kernels` has the details.

String keys, eviction, retrieval and the reading of messages are the portable set's.
"""

from pathlib import Path

import tensorflow as tf

from keras_sharded_emb.format.specs.layout import Column
from keras_sharded_emb.kernels.cuda.index import DeviceIndex
from keras_sharded_emb.kernels.interface import (
    Bags,
    Gradient,
    Messages,
    Requests,
    RequestSpec,
    Routes,
    Update,
)
from keras_sharded_emb.kernels.keys import KeyedRows, KeyIndex, KeyQuery
from keras_sharded_emb.kernels.lag import Lag
from keras_sharded_emb.kernels.native.op_inputs import (
    FusedUpdates,
    OpInputs,
    as_wide_as,
    bag_inputs,
    partition_numbers,
    shaped,
    spec_numbers,
)
from keras_sharded_emb.kernels.portable import rows
from keras_sharded_emb.kernels.portable.kernels import PortableKernels
from keras_sharded_emb.kernels.portable.rounding import ids_of
from keras_sharded_emb.kernels.portable.update import apply_rule
from keras_sharded_emb.kernels.shards import Shards, Uniform


class CudaKernels(PortableKernels):
    """The kernels as ops over the CUDA core, with stock ops for all that the core lacks."""

    name = "cuda"

    def __init__(self, library: Path, device: str = "/GPU:0") -> None:
        """Loads the op library at `library`, whose ops are registered for `device`."""
        self._ops = tf.load_op_library(str(library))
        self.device = device

    def find_bad_id(self, ids: list[tf.Tensor], limits: list[int]) -> tf.Tensor:
        """Returns the first feature that has an id out of range and that id, or `[-1, -1]`.

        A feature's ids must be from 0 to its limit minus 1. The limit 0 allows any id.
        """
        with tf.device(self.device):
            return shaped(self._ops.kse_cuda_find_bad_id(ids=ids, limits=limits), 2)

    def route(self, features: list[Bags], specs: list[RequestSpec], bad_id: tf.Tensor) -> Routes:
        """Splits each feature's bags into requests for the owners, and writes the messages.

        An owner is the rank that holds a row. Every message also carries `bad_id`, the result of
        `find_bad_id`. The answers' bags stay on the GPU, and the rest is in host memory.
        """
        ranks = specs[0].partition.ranks
        with tf.device(self.device):
            words, lengths, request_counts, word_counts, *answers = self._ops.kse_cuda_route(
                **bag_inputs(features),
                bad_id=bad_id,
                partitions=partition_numbers(specs),
                specs=spec_numbers(specs),
            )
        return Routes(
            Messages(shaped(words, None), shaped(lengths, ranks)),
            shaped(request_counts, len(specs), ranks),
            shaped(word_counts, len(specs), ranks),
            [_answer_bags(*own) for own in zip(features, *answers, strict=True)],
        )

    def read_requests(self, arrived: Messages, specs: list[RequestSpec]) -> Requests:
        """Returns each feature's requests, from the messages that have reached this rank.

        The host reads the messages, and one copy brings all features' bags to the GPU.
        """
        requests = super().read_requests(arrived, specs)
        on_host = [part for bags in requests.features for part in bags if tf.is_tensor(part)]
        with tf.device(self.device):
            on_device = self._ops.kse_cuda_upload(on_host)
        uploaded = (shaped(tensor, None) for tensor in on_device)
        features = [
            Bags(
                next(uploaded),
                next(uploaded) if spec.has_splits else None,
                next(uploaded) if spec.has_weights else None,
            )
            for spec in specs
        ]
        return requests._replace(features=features)

    def _pool_with(
        self, tables: list[Shards], features: list[Bags], lags: list[Lag | None]
    ) -> list[tf.Tensor]:
        """Returns the sums of `pool`, for tables that have these lags."""
        inputs = _table_inputs(tables, lags)
        with tf.device(self.device):
            sums = self._ops.kse_cuda_pool(
                **inputs,
                **bag_inputs(features),
                shard_counts=list(map(len, tables)),
                widths=[shards[0].shape[1] for shards in tables],
            )
        return as_wide_as(sums, [shards[0] for shards in tables])

    def combine(self, sources: list[tf.Tensor], features: list[Bags]) -> list[tf.Tensor]:
        """Returns the sums of `pool`, for rows that are in tensors and not in variables."""
        with tf.device(self.device):
            return as_wide_as(self._ops.kse_cuda_combine(sources, **bag_inputs(features)), sources)

    def spread(
        self, gradients: list[Gradient], counts: tf.Tensor, scale: tf.Tensor
    ) -> list[tf.Tensor]:
        """Returns dense gradients, times `scale`, of the matrices whose rows `combine` summed.

        `counts` has each matrix's number of rows.
        """
        with tf.device(self.device):
            inputs = _gradient_inputs([[gradient] for gradient in gradients])
            matrices = self._ops.kse_cuda_spread(counts, scale, **inputs)
        return as_wide_as(matrices, [gradient.values for gradient in gradients])

    def merge(self, tables: list[list[Gradient]]) -> list[Gradient]:
        """Returns each table's distinct addresses, with their summed gradients."""
        with tf.device(self.device):
            addresses, sums = self._ops.kse_cuda_merge(**_gradient_inputs(tables))
        sums = as_wide_as(sums, [gradients[0].values for gradients in tables])
        return [
            Gradient(Bags(shaped(found, None)), values)
            for found, values in zip(addresses, sums, strict=True)
        ]

    def update(self, updates: list[Update]) -> tf.Tensor:
        """Applies each table's gradients. Returns `(update, address)` of rows made non-finite."""
        fused = FusedUpdates.among(updates)
        fused_indices = set(fused.indices)
        non_finite = []
        if fused.updates:
            non_finite.append(fused.renumbered(self._apply(fused)))
        for index, update in enumerate(updates):
            # The fused CUDA op lacks some optimizer options, so those tables take stock ops.
            if index not in fused_indices:
                (merged,) = self.merge([update.gradients])
                non_finite.append(rows.with_update_index(index, apply_rule(update, merged)))
        return tf.concat(non_finite, 0)

    def new_shard(
        self, ids: range, column: Column, seed: int, initial: Uniform, trainable: bool = True
    ) -> tf.Variable:
        """Returns a variable with the initial rows of `ids`, made without a second copy."""
        # With a scale of 0 this only allocates. The CUDA op then draws the values in place.
        shard = super().new_shard(ids, column, seed, initial._replace(scale=0.0), trainable)
        if initial.scale:
            run = tf.constant([0, len(ids), ids.start, ids.step], tf.int64)
            self._fill([shard], run, tf.zeros(0, tf.int64), seed, initial)
        return shard

    def new_index(self) -> KeyIndex:
        """Returns an empty map from a dynamic table's keys to the addresses of their rows."""
        return DeviceIndex(self._ops, self.device)

    def empty_index(self, table: KeyedRows) -> None:
        """Drops every key from the index of a table whose size has become 0."""
        _device_index(table).clear()

    def _apply(self, fused: FusedUpdates) -> tf.Tensor:
        """Runs the fused update op. Returns its `(update, address)` pairs of non-finite rows."""
        updates = fused.updates
        row_ids = [
            _row_ids(update, gradient.bags) for update in updates for gradient in update.gradients
        ]
        seeds = [
            update.rounding.ids.seed if update.rounding else tf.constant(0, tf.int64)
            for update in updates
        ]
        columns = [shards for update in updates for shards in (update.rows, *update.slots)]
        inputs = _table_inputs(columns, [update.lag for update in updates])
        with tf.device(self.device):
            non_finite, changed = self._ops.kse_cuda_update(
                settings=tf.stack(fused.settings),
                seeds=tf.stack(seeds),
                step=fused.step,
                **inputs,
                **_gradient_inputs([update.gradients for update in updates]),
                row_ids=row_ids,
                rules=fused.rules,
                shard_counts=[len(update.rows) for update in updates],
            )
        for update, addresses in zip(updates, changed, strict=True):
            _mark_if_tracked(update.changed_bits, shaped(addresses, None))
        return non_finite

    def _missing(self, table: KeyedRows, wanted: KeyQuery) -> KeyQuery:
        """Returns the distinct keys of `wanted` that the table lacks, in their first order."""
        firsts = _device_index(table).first_missing(wanted.keys)
        return wanted.select(lambda values: tf.gather(values, firsts))

    def _prepare(self, table: KeyedRows, keys: tf.Tensor, size: tf.Tensor) -> tf.Operation | None:
        """Makes room in the index for `size` keys. New rows are later filled in place."""
        return _device_index(table).reserve(size)

    def _write_new_rows(
        self, table: KeyedRows, keys: tf.Tensor, first: tf.Tensor, prepared: tf.Operation | None
    ) -> None:
        """Fills in the initial rows of `keys`, at the addresses from `first` on.

        `prepared` is unused, since `_prepare` makes no rows here.
        """
        run = tf.stack([first, tf.size(keys, tf.int64), 0, 0])
        self._fill(table.rows or [], run, keys, table.seed, table.initial)

    def _fill(
        self,
        shards: Shards,
        run: tf.Tensor,
        ids: tf.Tensor,
        seed: tf.Variable | int,
        initial: Uniform,
    ) -> None:
        """Gives a run of consecutive rows their initial values.

        `run` has the first address and the number of rows. Its other two numbers are the first id
        and the step between ids, which count only if `ids` is empty.
        """
        seed = tf.convert_to_tensor(seed, tf.int64)
        width = shards[0].shape[1]
        with tf.device(self.device):
            self._ops.kse_cuda_fill_rows(run, ids, seed, _handles([shards]), width, *initial)


def _device_index(table: KeyedRows) -> DeviceIndex:
    assert isinstance(table.index, DeviceIndex)
    return table.index


def _answer_bags(feature: Bags, ids: tf.Tensor, splits: tf.Tensor, weights: tf.Tensor) -> Bags:
    """Returns the bags that pool a feature's answers, from the routing op's outputs for it."""
    return Bags(
        shaped(ids, None),
        None if feature.splits is None else shaped(splits, None),
        None if feature.weights is None else shaped(weights, None),
    )


def _handles(columns: list[Shards]) -> list[tf.Tensor]:
    return [shard.handle for shards in columns for shard in shards]


def _table_inputs(columns: list[Shards], lags: list[Lag | None]) -> OpInputs:
    """Returns an op's `variables`, and the inputs of `KSE_LAGS` in ops/support.h.

    `lags` has an entry for each of the op's tables or features.
    """
    lagging = {index: lag for index, lag in enumerate(lags) if lag is not None}
    of_lags = [
        shards for lag in lagging.values() for shards in ([lag.history.entries], *lag.fused_columns)
    ]
    numbers = [[*lag.numbers, lag.member, index] for index, lag in lagging.items()]
    histories = dict.fromkeys(lag.history for lag in lagging.values())
    with tf.device("/CPU:0"):
        cursors = {history: history.cursors.read_value() for history in histories}
        return {
            "variables": _handles([*columns, *of_lags]),
            "lags": tf.constant(numbers, tf.float64),
            "cursors": [cursors[lag.history] for lag in lagging.values()],
        }


def _gradient_inputs(tables: list[list[Gradient]]) -> OpInputs:
    """Returns the inputs by which an op reads each table's gradients."""
    flat = [gradient for gradients in tables for gradient in gradients]
    return {
        **bag_inputs([gradient.bags for gradient in flat]),
        "gradients": [gradient.values for gradient in flat],
        "table_of": [table for table, gradients in enumerate(tables) for _ in gradients],
        "tables": len(tables),
    }


def _row_ids(update: Update, bags: Bags) -> tf.Tensor:
    """Returns the id behind each address in `bags`, for rounding. Float32 rows need none."""
    if update.rounding is None:
        return tf.zeros(0, tf.int64)
    ids = update.rounding.ids
    keys = rows.gather_or_fill(ids.keys, bags.ids)[:, 0] if ids.keys else bags.ids
    return ids_of(keys, ids)


def _mark_if_tracked(changed_bits: tf.Variable, addresses: tf.Tensor) -> None:
    """Sets the changed bits of the non-negative `addresses`, unless the bitmap is empty.

    The bitmap is on the host, and is empty until a save needs it. Until then no address leaves the
    GPU.
    """
    with tf.device("/CPU:0"):
        size = tf.raw_ops.VariableShape(input=changed_bits.handle, out_type=tf.int64)[0]

    def record() -> tf.Tensor:
        rows.mark_changed(changed_bits, tf.boolean_mask(addresses, addresses >= 0))
        return tf.constant(True)

    tf.cond(size > 0, record, lambda: tf.constant(False))
