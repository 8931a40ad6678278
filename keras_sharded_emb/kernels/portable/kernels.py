"""The portable kernel set. `interface.Kernels` has the details."""

from typing import Any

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
    ScoredBlock,
    Shards,
    Uniform,
    Update,
)
from keras_sharded_emb.kernels.lag import Lag, LagLink, read_present
from keras_sharded_emb.kernels.matrices import SumMatrices
from keras_sharded_emb.kernels.portable import (
    bags,
    interaction,
    messages,
    replicas,
    rows,
    softmax,
    string_keys,
    top_k,
)
from keras_sharded_emb.kernels.portable.bags import keep_ids
from keras_sharded_emb.kernels.portable.keys import PortableKeyKernels
from keras_sharded_emb.kernels.portable.present import present_rows
from keras_sharded_emb.kernels.portable.random import initial_rows
from keras_sharded_emb.kernels.portable.route import route_bags
from keras_sharded_emb.kernels.portable.update import apply_rule


class PortableKernels(PortableKeyKernels):
    """The kernels as stock TensorFlow ops, which run on any device and need no compiler."""

    name = "portable"
    follows_links = False
    checks_splits = False

    def keep_ids(self, bags: Bags, is_kept: tf.Tensor) -> Bags:
        """Returns the same number of bags, with only the ids at which `is_kept` is true."""
        return keep_ids(bags, is_kept)

    def find_bad_id(self, ids: list[tf.Tensor], limits: list[int]) -> tf.Tensor:
        """Returns the first feature that has an id out of range and that id, or `[-1, -1]`.

        A feature's ids must be from 0 to its limit minus 1. The limit 0 allows any id.
        """
        by_feature = []
        for feature, (values, limit) in enumerate(zip(ids, limits, strict=True)):
            if not limit:
                continue
            # A GPU has no int64 minimum.
            lowest = -1 - tf.reduce_max(-1 - values)
            highest = tf.reduce_max(values)
            extreme = tf.where(lowest < 0, lowest, highest)
            is_bad = (lowest < 0) | (highest >= limit)
            pair = tf.stack([tf.constant(feature, tf.int64), extreme])
            by_feature.append(tf.where(is_bad, pair, -1))
        stacked = tf.stack([*by_feature, tf.constant([-1, -1], tf.int64)])
        return stacked[tf.argmax(tf.cast(stacked[:, 0] >= 0, tf.float32))]

    def route(self, features: list[Bags], specs: list[RequestSpec], bad_id: tf.Tensor) -> Routes:
        """Splits each feature's bags into requests for the owners, and writes the messages.

        An owner is the rank that holds a row. Every message also carries `bad_id`, the result of
        `find_bad_id`.
        """
        # Routing is integer work with data-dependent shapes, which a GPU would only wait on.
        with tf.device("/CPU:0"):
            routes = [
                route_bags(feature, spec.partition, spec.may_merge)
                for feature, spec in zip(features, specs, strict=True)
            ]
            return messages.write_requests(routes, specs, bad_id)

    def read_requests(self, arrived: Messages, specs: list[RequestSpec]) -> Requests:
        """Returns each feature's requests, from the messages that have reached this rank."""
        with tf.device("/CPU:0"):
            return messages.read_requests(arrived, specs)

    def write_strings(
        self, strings: tf.Tensor, key_hashes: tf.Tensor, partition: Partition, sender: int
    ) -> tuple[tf.Tensor, Messages]:
        """Returns a *string index* for each string key, and a message for each owner.

        The index stands for the string in requests. It encodes the rank that owns the string's row,
        the `sender` rank, and the string's position in their message.
        """
        with tf.device("/CPU:0"):
            return string_keys.write_strings(strings, key_hashes, partition, sender)

    def read_strings(self, arrived: Messages, keys: tf.Tensor, ranks: int) -> tf.Tensor:
        """Returns the string for each of `keys`, from the messages of `write_strings`.

        A key is `n * ranks + sender`, for the `n`-th string in that sender's message.
        """
        with tf.device("/CPU:0"):
            return string_keys.read_strings(arrived, keys, ranks)

    def pool_packed(
        self, tables: list[Shards], features: list[Bags], served: PackedLayout, links: Links = ()
    ) -> PackedVectors:
        """Returns the sums of `pool`, laid out to be sent to the ranks that asked for them.

        `served` says how many of each feature's bags each rank asked for.
        """
        return messages.pack(self.pool(tables, features, links), served)

    def combine_packed(
        self, arrived: PackedVectors, routes: Routes, output: SumMatrices, positions: list[int]
    ) -> None:
        """Makes each bag's sum, by adding up the answers from the ranks that own its rows.

        The features' sums go to those `positions` of `output`.
        """
        sums = self.combine(messages.unpack(arrived), routes.answers)
        output.apart.update(zip(positions, sums, strict=True))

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
        terms = [Gradient(routes.answers[index], values) for index, values in gradients.items()]
        return messages.pack(self.spread(terms, tf.reduce_sum(asked.counts, 1), scale), asked)

    def unpack(self, arrived: PackedVectors) -> list[GradientValues]:
        """Returns each feature's vectors in rank order, for use as `Gradient.values`."""
        return messages.unpack(arrived)

    def pool(
        self, tables: list[Shards], features: list[Bags], links: Links = ()
    ) -> list[tf.Tensor]:
        """Returns the weighted sum of each bag's present rows, for each feature and its table."""
        linked = {position: link for position, link in enumerate(links) if link is not None}
        plain = [position for position in range(len(tables)) if position not in linked]
        sums: dict[int, tf.Tensor] = {}
        if plain:
            found = self._pool_with(
                [tables[position] for position in plain],
                [features[position] for position in plain],
                [None] * len(plain),
            )
            sums.update(zip(plain, found, strict=True))
        if linked:
            found = self._pool_linked(
                [tables[position] for position in linked],
                [features[position] for position in linked],
                list(linked.values()),
            )
            sums.update(zip(linked, found, strict=True))
        return [sums[position] for position in range(len(tables))]

    def pool_into(
        self,
        tables: list[Shards],
        features: list[Bags],
        links: Links,
        output: SumMatrices,
        positions: list[int],
    ) -> None:
        """Makes the sums of `pool`, which go to those `positions` of `output`."""
        output.apart.update(zip(positions, self.pool(tables, features, links), strict=True))

    def split(self, gradient: tf.Tensor, widths: list[int]) -> list[GradientValues]:
        """Returns each feature's columns of the gradient of a matrix that holds several."""
        return tf.split(gradient, widths, axis=1)

    def _pool_linked(
        self, tables: list[Shards], features: list[Bags], links: list[LagLink]
    ) -> list[tf.Tensor]:
        """Returns the sums of `pool`, with whatever lags the links have when the trace runs."""
        inputs = [part for feature in features for part in feature if tf.is_tensor(part)]
        # Each feature's fields, with `...` in place of a tensor.
        forms: list[list[Any]] = [
            [... if tf.is_tensor(part) else part for part in feature] for feature in features
        ]

        def again(links: list[LagLink], inputs: list[tf.Tensor]) -> list[tf.Tensor]:
            tensors = iter(inputs)
            features = [
                Bags(*(next(tensors) if part is ... else part for part in form)) for form in forms
            ]
            lags = [link.lag_of_rows for link in links]
            return self._pool_with([link.rows for link in links], features, lags)

        lags = [link.lag_of_rows for link in links]
        return read_present(links, lambda: self._pool_with(tables, features, lags), again, inputs)

    def _pool_with(
        self, tables: list[Shards], features: list[Bags], lags: list[Lag | None]
    ) -> list[tf.Tensor]:
        """Returns the sums of `pool`, for tables that have these lags."""
        return list(map(_pool, tables, features, lags))

    def link(self, link: LagLink, lag: Lag | None) -> None:
        """Makes every lookup that takes `link` catch up by `lag`, even one traced earlier."""
        link.point_to(lag)

    def combine(self, sources: list[tf.Tensor], features: list[Bags]) -> list[tf.Tensor]:
        """Returns the sums of `pool`, for rows that are in tensors and not in variables."""
        return list(map(bags.sum_bags, sources, features))

    def spread(
        self, gradients: list[Gradient], counts: tf.Tensor, scale: tf.Tensor
    ) -> list[tf.Tensor]:
        """Returns dense gradients, times `scale`, of the matrices whose rows `combine` summed.

        `counts` has each matrix's number of rows.
        """
        return [
            tf.math.multiply_no_nan(bags.spread_bags(gradient, gradient.bags.ids, count), scale)
            for gradient, count in zip(gradients, tf.unstack(counts, len(gradients)), strict=True)
        ]

    def pack_replicas(
        self, tables: list[list[Gradient]], shapes: list[tuple[int, int]], scale: tf.Tensor
    ) -> tf.Tensor:
        """Returns replicated tables' gradients, times `scale`, as one vector for an allreduce."""
        return replicas.pack(tables, shapes, scale)

    def unpack_replicas(self, flat: tf.Tensor, shapes: list[tuple[int, int]]) -> list[Gradient]:
        """Returns each table's gradient from `pack_replicas`. Untouched rows get the address -1."""
        return replicas.unpack(flat, shapes)

    def merge(self, tables: list[list[Gradient]]) -> list[Gradient]:
        """Returns each table's distinct addresses, with their summed gradients."""
        return list(map(bags.merge_gradients, tables))

    def update(self, updates: list[Update]) -> tf.Tensor:
        """Applies each table's gradients. Returns `(update, address)` of rows made non-finite."""
        non_finite = [
            apply_rule(update, bags.merge_gradients(update.gradients)) for update in updates
        ]
        pairs = [
            rows.with_update_index(index, addresses) for index, addresses in enumerate(non_finite)
        ]
        return tf.concat(pairs, 0)

    def interact(self, parts: list[tf.Tensor], with_self: bool) -> tf.Tensor:
        """Returns the dot products among each example's vectors, in the order of `np.tril_indices`.

        Each part is `(examples, vectors, width)`. The result has gradients.
        """
        return interaction.dot_products(parts, with_self)

    def keep_best(
        self, best: BestRows, queries: tf.Tensor, rows: tf.Tensor, ids: tf.Tensor, excluded: Bags
    ) -> BestRows:
        """Returns each query's top `k` among `best` and `rows`, in no promised order.

        `best` is the top so far, by dot product. `excluded` has each query's ids to skip.
        """
        return top_k.keep_best(best, queries, rows, ids, excluded)

    def add_exp_sums(self, sums: ExpSums, block: ScoredBlock) -> ExpSums:
        """Returns a softmax's running `sums`, plus `exp(logit - peak)` of the block's rows."""
        return softmax.add_exp_sums(sums, block)

    def softmax_gradient(
        self, block: ScoredBlock, peak: tf.Tensor, weighted_queries: tf.Tensor
    ) -> tf.Tensor:
        """Returns each row's sum over queries of `exp(logit - peak) * weighted_queries`.

        `peak` is each query's highest logit.
        """
        return softmax.softmax_gradient(block, peak, weighted_queries)

    def new_shard(
        self, ids: range, column: Column, seed: int, initial: Uniform, trainable: bool = True
    ) -> tf.Variable:
        """Returns a variable with the initial rows of `ids`, made without a second copy."""
        width = column.width
        fill = tf.cast(tf.constant(initial.offset, tf.float32), column.dtype)
        shard = tf.Variable(tf.fill(tf.constant((len(ids), width), tf.int64), fill), trainable)
        if initial.scale:
            rows.fill_in_chunks(shard, ids, lambda ids: initial_rows(ids, width, seed, initial))
        return shard


def _pool(shards: Shards, feature: Bags, lag: Lag | None) -> tf.Tensor:
    """Returns the float32 weighted sum of each of a feature's bags."""
    is_fixed = all(
        isinstance(shard, tf.Variable) and shard.shape[0] is not None for shard in shards
    )
    if is_fixed and shards[0].dtype == tf.float32 and lag is None:
        return bags.sum_shards(shards, feature)
    # A dynamic table is not summed variable by variable: a restore deals the rows to its variables
    # anew, so such sums would round differently afterwards.
    gather = rows.gather_or_fill if feature.has_missing_rows else rows.gather_rows
    return bags.pool_bags(lambda ids: present_rows(lag, ids, gather(shards, ids)), feature)
