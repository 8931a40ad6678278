"""The native kernel set. `interface.Kernels` has the details."""

import contextlib

import tensorflow as tf

from keras_sharded_emb.format.specs.layout import Column
from keras_sharded_emb.format.specs.partition import Partition
from keras_sharded_emb.kernels.interface import (
    Bags,
    BestRows,
    ExpSums,
    Gradient,
    GradientValues,
    Links,
    Messages,
    PackedLayout,
    PackedVectors,
    Requests,
    RequestSpec,
    Routes,
    RowIds,
    ScoredBlock,
    Shards,
    Uniform,
    Update,
)
from keras_sharded_emb.kernels.lag import Lag, LagLink, after_earlier_steps
from keras_sharded_emb.kernels.matrices import SumMatrices
from keras_sharded_emb.kernels.native import interaction
from keras_sharded_emb.kernels.native.build import library_path
from keras_sharded_emb.kernels.native.disk import DiskRows, on_disk
from keras_sharded_emb.kernels.native.in_place import (
    GradientColumns,
    ReceivedGradients,
    gradient_inputs,
    keep_matrices,
    matrices_and_columns,
    matrix_inputs,
)
from keras_sharded_emb.kernels.native.keys import NativeKeyKernels
from keras_sharded_emb.kernels.native.op_inputs import (
    FusedUpdates,
    OpInputs,
    as_wide_as,
    bag_inputs,
    partition_numbers,
    shaped,
    spec_numbers,
)
from keras_sharded_emb.kernels.native.variables import handles_of, new_holder
from keras_sharded_emb.kernels.portable.bags import keep_ids
from keras_sharded_emb.kernels.portable.rows import with_update_index
from keras_sharded_emb.kernels.portable.update import apply_rule


class NativeKernels(NativeKeyKernels):
    """The kernels as C++ ops for the processor. Making one builds the ops if need be."""

    name = "native"
    follows_links = True
    checks_splits = True

    def __init__(self) -> None:
        super().__init__(tf.load_op_library(str(library_path())))

    def keep_ids(self, bags: Bags, is_kept: tf.Tensor) -> Bags:
        """Returns the same number of bags, with only the ids at which `is_kept` is true."""
        if bags.weights is not None or bags.ids.dtype == tf.string:
            # Stock ops give the weights their gradients.
            return keep_ids(bags, is_kept)
        ids, splits = self._ops.kse_keep_ids(is_kept=is_kept, **bag_inputs([bags]))
        return Bags(shaped(ids, None), shaped(splits, None))

    def find_bad_id(self, ids: list[tf.Tensor], limits: list[int]) -> tf.Tensor:
        """Returns the first feature that has an id out of range and that id, or `[-1, -1]`.

        A feature's ids must be from 0 to its limit minus 1. The limit 0 allows any id.
        """
        return shaped(self._ops.kse_find_bad_id(ids=ids, limits=limits), 2)

    def route(self, features: list[Bags], specs: list[RequestSpec], bad_id: tf.Tensor) -> Routes:
        """Splits each feature's bags into requests for the owners, and writes the messages.

        An owner is the rank that holds a row. Every message also carries `bad_id`, the result of
        `find_bad_id`.
        """
        words, lengths, request_counts, word_counts, answers = self._ops.kse_route(
            **bag_inputs(features),
            bad_id=bad_id,
            partitions=partition_numbers(specs),
            specs=spec_numbers(specs),
        )
        messages = Messages(shaped(words, None), shaped(lengths, specs[0].partition.ranks))
        return Routes(messages, request_counts, word_counts, answers)

    def read_requests(self, arrived: Messages, specs: list[RequestSpec]) -> Requests:
        """Returns each feature's requests, from the messages that have reached this rank."""
        request_counts, bad_ids, keys, all_splits, all_weights = self._ops.kse_read_requests(
            *arrived,
            specs=spec_numbers(specs),
            features=len(specs),
            with_splits=sum(spec.has_splits for spec in specs),
            with_weights=sum(spec.has_weights for spec in specs),
        )
        # The op lists splits and weights only for the features that have them.
        splits = (shaped(tensor, None) for tensor in all_splits)
        weights = (shaped(tensor, None) for tensor in all_weights)
        features = [
            Bags(
                shaped(own_keys, None),
                next(splits) if spec.has_splits else None,
                next(weights) if spec.has_weights else None,
            )
            for own_keys, spec in zip(keys, specs, strict=True)
        ]
        return Requests(features, request_counts, shaped(bad_ids, specs[0].partition.ranks, 2))

    def write_strings(
        self, strings: tf.Tensor, key_hashes: tf.Tensor, partition: Partition, sender: int
    ) -> tuple[tf.Tensor, Messages]:
        """Returns a *string index* for each string key, and a message for each owner.

        The index stands for the string in requests. It encodes the rank that owns the string's row,
        the `sender` rank, and the string's position in their message.
        """
        numbers = [partition.num_shards, partition.ranks, partition.first_rank]
        string_indices, words, lengths = self._ops.kse_write_strings(
            strings, key_hashes, numbers, sender
        )
        messages = Messages(shaped(words, None), shaped(lengths, partition.ranks))
        return shaped(string_indices, None), messages

    def read_strings(self, arrived: Messages, keys: tf.Tensor, ranks: int) -> tf.Tensor:
        """Returns the string for each of `keys`, from the messages of `write_strings`.

        A key is `n * ranks + sender`, for the `n`-th string in that sender's message.
        """
        return shaped(self._ops.kse_read_strings(*arrived, keys), None)

    def pool_packed(
        self, tables: list[Shards], features: list[Bags], served: PackedLayout, links: Links = ()
    ) -> PackedVectors:
        """Returns the sums of `pool`, laid out to be sent to the ranks that asked for them.

        `served` says how many of each feature's bags each rank asked for.
        """
        with _after_steps_behind(links):
            others, lengths, own = self._ops.kse_pool_packed(
                **_layout_inputs(served), **_source_inputs(tables, features, links)
            )
        return PackedVectors(Messages(shaped(others, None), shaped(lengths, None)), own, served)

    def combine_packed(
        self, arrived: PackedVectors, routes: Routes, output: SumMatrices, positions: list[int]
    ) -> None:
        """Makes each bag's sum, by adding up the answers from the ranks that own its rows.

        The features' sums go to those `positions` of `output`.
        """
        results = self._ops.kse_combine_packed(
            **_layout_inputs(arrived.layout),
            answers=routes.answers,
            others=arrived.messages.values,
            own=arrived.own,
            **matrix_inputs(output, positions),
        )
        keep_matrices(output, positions, results)

    def spread_packed(
        self,
        gradients: dict[int, GradientValues],
        routes: Routes,
        asked: PackedLayout,
        scale: tf.Tensor,
    ) -> PackedVectors:
        """Returns the gradients of some features' answers, times `scale`, laid out to be sent.

        An answer is a sum of rows that their owning rank sent. `gradients` are those of the bags'
        sums, by feature index in `routes`. `asked` counts those features' answers by rank.
        """
        matrices, columns = matrices_and_columns(list(gradients.values()))
        others, lengths, own = self._ops.kse_spread_packed(
            **_layout_inputs(asked),
            answers=routes.answers,
            scale=scale,
            gradients=matrices,
            columns=columns,
            chosen=list(gradients),
        )
        return PackedVectors(Messages(shaped(others, None), shaped(lengths, None)), own, asked)

    def unpack(self, arrived: PackedVectors) -> list[GradientValues]:
        """Returns each feature's vectors in rank order, for use as `Gradient.values`.

        Nothing is copied: `merge` and `update` read the vectors in place in the messages.
        """
        widths = arrived.layout.widths
        return [
            ReceivedGradients(arrived, index, (None, width)) for index, width in enumerate(widths)
        ]

    def pool(
        self, tables: list[Shards], features: list[Bags], links: Links = ()
    ) -> list[tf.Tensor]:
        """Returns the weighted sum of each bag's present rows, for each feature and its table."""
        output = SumMatrices([[shards[0].shape[1]] for shards in tables])
        self.pool_into(tables, features, links, output, list(range(len(tables))))
        return output.finished()

    def pool_into(
        self,
        tables: list[Shards],
        features: list[Bags],
        links: Links,
        output: SumMatrices,
        positions: list[int],
    ) -> None:
        """Makes the sums of `pool`, which go to those `positions` of `output`."""
        with _after_steps_behind(links):
            results = self._ops.kse_pool(
                **_source_inputs(tables, features, links),
                widths=[shards[0].shape[1] for shards in tables],
                **matrix_inputs(output, positions),
            )
        keep_matrices(output, positions, results)

    def split(self, gradient: tf.Tensor, widths: list[int]) -> list[GradientValues]:
        """Returns each feature's columns of the gradient of a matrix that holds several.

        Nothing is copied: the ops read the columns in place.
        """
        return [
            GradientColumns(gradient, first, (None, width))
            for _, first, width in SumMatrices([widths]).columns
        ]

    def link(self, link: LagLink, lag: Lag | None) -> None:
        """Makes every lookup that takes `link` catch up by `lag`, even one traced earlier."""
        link.point_to(lag)
        moving = link.lag_of_rows
        self._ops.kse_link(
            numbers=tf.constant(_lag_numbers(moving) if moving else [], tf.float64),
            index=link.index,
            variables=[link.holder.handle],
            linked=handles_of(_lag_variables(moving)) if moving else [],
        )

    def combine(self, sources: list[tf.Tensor], features: list[Bags]) -> list[tf.Tensor]:
        """Returns the sums of `pool`, for rows that are in tensors and not in variables."""
        return as_wide_as(self._ops.kse_combine(sources=sources, **bag_inputs(features)), sources)

    def spread(
        self, gradients: list[Gradient], counts: tf.Tensor, scale: tf.Tensor
    ) -> list[tf.Tensor]:
        """Returns dense gradients, times `scale`, of the matrices whose rows `combine` summed.

        `counts` has each matrix's number of rows.
        """
        values = [gradient.values for gradient in gradients]
        bags = bag_inputs([gradient.bags for gradient in gradients])
        spread = self._ops.kse_spread(counts=counts, scale=scale, gradients=values, **bags)
        return as_wide_as(spread, values)

    def pack_replicas(
        self, tables: list[list[Gradient]], shapes: list[tuple[int, int]], scale: tf.Tensor
    ) -> tf.Tensor:
        """Returns replicated tables' gradients, times `scale`, as one vector for an allreduce."""
        counts = [rows for rows, _ in shapes]
        flat = self._ops.kse_pack_replicas(scale=scale, **gradient_inputs(tables), rows=counts)
        return shaped(flat, sum(rows * (width + 1) for rows, width in shapes))

    def unpack_replicas(self, flat: tf.Tensor, shapes: list[tuple[int, int]]) -> list[Gradient]:
        """Returns each table's gradient from `pack_replicas`. Untouched rows get the address -1."""
        rows, widths = zip(*shapes, strict=True)
        all_addresses, sums = self._ops.kse_unpack_replicas(
            flat, rows=rows, widths=widths, tables=len(shapes)
        )
        return [
            Gradient(
                Bags(shaped(addresses, None), has_missing_rows=True), shaped(values, None, width)
            )
            for addresses, values, width in zip(all_addresses, sums, widths, strict=True)
        ]

    def merge(self, tables: list[list[Gradient]]) -> list[Gradient]:
        """Returns each table's distinct addresses, with their summed gradients."""
        addresses, sums = self._ops.kse_merge(**gradient_inputs(tables), tables=len(tables))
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
        for index, update in enumerate(updates):
            # The fused C++ op lacks some optimizer options, so those tables take stock ops.
            if index not in fused_indices:
                (merged,) = self.merge([update.gradients])
                non_finite.append(with_update_index(index, apply_rule(update, merged)))
        if fused.updates:
            columns = [shards for update in fused.updates for shards in _variables_of(update)]
            lags = {index: update.lag for index, update in enumerate(fused.updates) if update.lag}
            found = self._ops.kse_update(
                settings=tf.stack(fused.settings),
                step=fused.step,
                lags=tf.constant(list(map(_lag_numbers, lags.values())), tf.float64),
                lagging=list(lags),
                variables=handles_of(columns),
                **gradient_inputs([update.gradients for update in fused.updates]),
                rules=fused.rules,
                shard_counts=[_shard_count(update.rows) for update in fused.updates],
                details=[number for update in fused.updates for number in _details_of(update)],
            )
            non_finite.append(fused.renumbered(found))
        return tf.concat(non_finite, 0) if len(non_finite) > 1 else non_finite[0]

    def interact(self, parts: list[tf.Tensor], with_self: bool) -> tf.Tensor:
        """Returns the dot products among each example's vectors, in the order of `np.tril_indices`.

        Each part is `(examples, vectors, width)`. The result has gradients.
        """
        return interaction.dot_products(self._ops, parts, with_self)

    def keep_best(
        self, best: BestRows, queries: tf.Tensor, rows: tf.Tensor, ids: tf.Tensor, excluded: Bags
    ) -> BestRows:
        """Returns each query's top `k` among `best` and `rows`, in no promised order.

        `best` is the top so far, by dot product. `excluded` has each query's ids to skip.
        """
        scores, best_ids = self._ops.kse_keep_best(
            *best, queries, rows, ids, excluded.ids, excluded.splits
        )
        return BestRows(shaped(scores, None, None), shaped(best_ids, None, None))

    def add_exp_sums(self, sums: ExpSums, block: ScoredBlock) -> ExpSums:
        """Returns a softmax's running `sums`, plus `exp(logit - peak)` of the block's rows."""
        peak, total, rows = self._ops.kse_add_exp_sums(*block, *sums)
        return ExpSums(shaped(peak, None), shaped(total, None), shaped(rows, None, None))

    def softmax_gradient(
        self, block: ScoredBlock, peak: tf.Tensor, weighted_queries: tf.Tensor
    ) -> tf.Tensor:
        """Returns each row's sum over queries of `exp(logit - peak) * weighted_queries`.

        `peak` is each query's highest logit.
        """
        gradient = self._ops.kse_softmax_gradient(*block, peak, weighted_queries)
        return shaped(gradient, None, weighted_queries.shape[1])

    def new_shard(
        self, ids: range, column: Column, seed: int, initial: Uniform, trainable: bool = True
    ) -> tf.Variable:
        """Returns a variable with the initial rows of `ids`, made without a second copy."""
        layout = (len(ids), column.width, ids.start, ids.step, seed)
        return tf.Variable(self._ops.kse_new_shard(layout, *initial, dtype=column.dtype), trainable)

    def open_disk(
        self,
        descriptor: int,
        owner: str,
        *,
        rows: Column,
        size: int,
        ids: RowIds,
        initial: Uniform,
        cache_bytes: int,
        patience: int,
    ) -> DiskRows:
        """Returns a new table on disk, in the empty file that `descriptor` has open.

        Args:
            owner: Text that names the table and its folder at the start of an error message.
            rows: The width and type of a row.
            size: The number of rows, unless `ids` has keys.
            ids: The seed and each row's id, from which its initial values are drawn.
            patience: How many lookups in a row go on after a failed write, before one raises.
        """
        return DiskRows(
            self._ops,
            new_holder(),
            descriptor,
            owner,
            rows=rows,
            size=size,
            ids=ids,
            initial=initial,
            cache_bytes=cache_bytes,
            patience=patience,
        )


def _variables_of(update: Update) -> list[Shards]:
    """Returns one table's part of the update op's `variables`, in the order that it reads them."""
    # A table on disk holds its own slots.
    slots = [] if on_disk(update.rows) else update.slots
    ids = update.rounding.ids.variables if update.rounding else []
    lag = _lag_variables(update.lag) if update.lag else []
    return [update.rows, *slots, [update.changed_bits, *ids], *lag]


def _lag_variables(lag: Lag) -> list[Shards]:
    """Returns the variables that `LagSpec::Take` in ops/lag.h takes."""
    in_memory = [shards for shards in lag.fused_columns if not on_disk(shards)]
    return [[lag.history.entries, lag.history.cursors], *in_memory]


def _lag_numbers(lag: Lag) -> list[float]:
    """Returns the numbers of a `LagSpec` in ops/lag.h."""
    column_ids = [shards[0].number for shards in lag.fused_columns if on_disk(shards)]
    return [*lag.numbers, lag.member, *column_ids, *[0] * (3 - len(column_ids))]


def _source_inputs(tables: list[Shards], features: list[Bags], links: Links) -> OpInputs:
    """Returns the inputs by which a lookup finds each feature's rows, bags and lag."""
    return {
        "variables": handles_of(tables),
        **bag_inputs(features),
        "shard_counts": list(map(_shard_count, tables)),
        "links": [-1 if link is None else link.index for link in links or [None] * len(tables)],
    }


def _after_steps_behind(links: Links) -> contextlib.AbstractContextManager[None]:
    """Returns a scope whose ops see what the trace's earlier steps have done to the lags."""
    has_lag = any(link is not None and link.lag is not None for link in links)
    return tf.control_dependencies(after_earlier_steps() if has_lag else [])


def _details_of(update: Update) -> list[int]:
    """Returns one table's part of the update op's `details`.

    These are the column numbers of its optimizer slots on disk and then, for 16-bit rows, the
    integers from which the op finds each row's id, to round it at random.
    """
    slots = [shards[0].number for shards in update.slots if on_disk(shards)]
    return slots + (update.rounding.ids.numbers if update.rounding else [])


def _shard_count(shards: Shards) -> int:
    """Returns a column's number of shards, or 0, by which the ops know a table on disk."""
    return 0 if on_disk(shards) else len(shards)


def _layout_inputs(layout: PackedLayout) -> OpInputs:
    """Returns the inputs by which an op knows the layout of packed vectors."""
    return {"counts": layout.counts, "widths": layout.widths, "rank": layout.own_rank}
