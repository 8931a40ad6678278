"""The rows of a table that score highest for each query."""

import numbers
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from typing_extensions import Unpack

from keras_sharded_emb.analysis.regions import declared
from keras_sharded_emb.compat.graphs import may_be_differentiated, unrecorded
from keras_sharded_emb.distributed.errors import require
from keras_sharded_emb.embedding.layers.arguments import LayerOptions
from keras_sharded_emb.embedding.layers.batch_axis import scored
from keras_sharded_emb.embedding.layers.borrowing import BorrowedTable
from keras_sharded_emb.embedding.lookup import leader, phases
from keras_sharded_emb.embedding.lookup.inputs import AnyTensor, check_id_type, flatten
from keras_sharded_emb.embedding.lookup.interception import Lookup, Search, interceptor
from keras_sharded_emb.embedding.retrieval.base import (
    ScoringLayer,
    with_gradients,
)
from keras_sharded_emb.embedding.retrieval.exchange import JoinedQueries
from keras_sharded_emb.embedding.tables.blockwise_gradient import Term
from keras_sharded_emb.embedding.tables.scans import scan_of
from keras_sharded_emb.format.specs.string_keys import as_bytes
from keras_sharded_emb.kernels.interface import Bags, BestRows
from keras_sharded_emb.kernels.portable import top_k
from keras_sharded_emb.kernels.portable.bags import bag_count, bag_numbers, splits_of

MOST_ROWS = 1 << 24


@keras.saving.register_keras_serializable("keras_sharded_emb")
class TopK(ScoringLayer):
    """Finds the `k` rows with the highest dot product for each query, exactly.

    Every rank must make the layer, and every rank must call it on data. Each rank gets the answers
    to its own queries. The table's padding, a deleted key and a row whose score is NaN are never
    returned.

    Args:
        embedding: The table: a `ShardedEmbedding`, a `DynamicEmbedding` or
            `collection.tables[name]`.
        k: How many rows to return for each query.
        **kwargs: `name` and `dtype`, as for any Keras layer.

    Raises:
        TypeError: If `embedding` is of another kind.
        ValueError: If `k` is not an integer from 1 to 2**24.

    Example:

    ```python
    items = kse.ShardedEmbedding(4, 1, weights=np.array([[1.0], [4.0], [3.0], [2.0]]))
    scores, ids = kse.TopK(items, 2)(np.array([[1.0]]), exclude=[[1]])
    assert ids.numpy().tolist() == [[2, 3]]
    ```
    """

    k: int

    def __init__(self, embedding: BorrowedTable, k: int, **kwargs: Unpack[LayerOptions]) -> None:
        if isinstance(k, bool) or not (isinstance(k, numbers.Integral) and 0 < k <= MOST_ROWS):
            raise ValueError(f"k is {k!r}. Use a whole number from 1 to {MOST_ROWS:,}.")
        super().__init__(embedding, **kwargs)
        self.k = int(k)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, queries: Any, exclude: Any = None, **kwargs: Any) -> Any:
        """Calls the layer, after turning nested lists in `exclude` into a ragged tensor."""
        if isinstance(exclude, list | tuple):
            # Lists without any id show no type.
            dtype = None if tf.nest.flatten(exclude) else self._id_type
            exclude = tf.ragged.constant(exclude, dtype)
        given = [queries] if exclude is None else [queries, exclude]
        return super().__call__(*given, **kwargs)

    def call(
        self, queries: tf.Tensor, exclude: AnyTensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the best scores and their ids.

        Args:
            queries: A dense tensor of floats, `(batch, ..., output_dim)`.
            exclude: For each query, a bag of ids that must not be returned: dense, ragged or
                sparse, `(batch, ..., length)`. A bag `(batch, length)` holds for all positions of a
                sequence. An id that the table lacks does no harm.

        Returns:
            The float32 scores, which have gradients, and the ids, each `(batch, ..., k)`. The best
                row comes first. Of equal scores the lower id does, and strings compare byte by
                byte. If fewer than `k` rows are left, the last places have the score `-inf`, and
                the id -1 or `""`.

        Raises:
            TypeError: If the queries are not dense floats, or the type of `exclude` does not fit
                the table.
            ValueError: If the queries' width is not the table's. In training or on several ranks,
                also inside `tf.cond` or `tf.while_loop`.
        """
        # Tells the batch-axis analysis that each example's results depend on it alone.
        return declared(
            scored(self.local_table), [queries, exclude], lambda: self._top_k(queries, exclude)
        )

    def _top_k(self, queries: tf.Tensor, exclude: AnyTensor | None) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the best scores and their ids, shaped `(batch, ..., k)`.

        While an export traces the model, its interceptor searches. If every rank has the whole
        batch, rank 0 asks for all. Otherwise each rank asks for its own queries.
        """
        flat = self._flat_queries(queries, self.local_table.is_remote)
        excluded = self._excluded_bags(exclude, tf.shape(queries))
        search = Search(self.local_table, flat, excluded, self.k)
        answering = interceptor.get()
        if answering is not None:
            is_matrix = isinstance(exclude, tf.Tensor) and exclude.shape.rank == 2
            matrix = exclude if is_matrix else None
            padding = next(iter(self.embedding.padding_ids(self.local_table)), None)
            best = answering.search(search._replace(matrix=matrix, padding=padding))
        elif self.local_table.is_remote and leader.needs_leader():
            best = self._search_on_leader(search)
        else:
            best = self._search(search)
        shape = tf.concat([tf.shape(queries)[:-1], [self.k]], 0)
        static_shape = (*queries.shape[:-1], self.k)
        scores, ids = (tf.ensure_shape(tf.reshape(part, shape), static_shape) for part in best)
        return scores, ids

    def compute_output_spec(
        self, queries: keras.KerasTensor, exclude: keras.KerasTensor | None = None
    ) -> tuple[keras.KerasTensor, keras.KerasTensor]:
        self._check_queries(queries)
        if exclude is not None:
            check_id_type(exclude.dtype, self.label, self.local_table.has_string_keys)
        shape = (*queries.shape[:-1], self.k)
        return keras.KerasTensor(shape, "float32"), keras.KerasTensor(shape, self._id_type.name)

    def compute_mask(
        self, queries: tf.Tensor, previous_mask: tf.Tensor | None = None
    ) -> tuple[tf.Tensor | None, tf.Tensor | None]:
        return previous_mask, previous_mask

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "k": self.k}

    def _excluded_bags(self, exclude: AnyTensor | None, shape: tf.Tensor) -> Bags:
        """Returns, for each query, the sorted ids that must not be found.

        They are its bag of `exclude` and the table's padding. `shape` is that of the queries.
        """
        count = tf.reduce_prod(shape[:-1])
        padding: list[int | str] | np.ndarray = self.embedding.padding_ids(self.local_table)
        if self.local_table.has_string_keys:
            padding = as_bytes(padding, self.label)
        ids = [tf.tile(tf.constant(padding, self._id_type), [count])]
        bags = [tf.repeat(tf.range(count), len(padding))]
        if exclude is not None:
            given = flatten(
                exclude, None, True, None, self.label, None, self.local_table.has_string_keys
            ).bags
            # One bag for each example serves all its positions.
            copies = tf.reduce_prod(shape[1:-1]) if exclude.shape.rank <= 2 else 1
            numbers = bag_numbers(given)[:, None] * copies + tf.range(copies)
            message = f"{self.label} needs one bag to exclude for each example, or for each query."
            check = require(tf.equal(bag_count(given) * copies, count), message)
            with tf.control_dependencies([check]):
                ids.append(tf.repeat(given.ids, copies))
            bags.append(tf.reshape(numbers, (-1,)))
        return top_k.sorted_bags(tf.concat(ids, 0), tf.concat(bags, 0), count)

    def _search(self, search: Search) -> BestRows:
        """Returns the best rows of all ranks, with gradients if a tape may want them."""
        with unrecorded():
            best = BestRows(*map(tf.stop_gradient, _search_owners(search)))
        if may_be_differentiated():
            best = best._replace(scores=self._scores_with_gradients(best, search.queries))
        return best

    def _search_on_leader(self, search: Search) -> BestRows:
        """Runs `_search` for a batch that every rank has: rank 0 asks, and shares the results."""
        job = self.local_table.job
        count = tf.shape(search.queries)[0]
        queries = leader.to_leader(job, search.queries)
        excluded = leader.bags_to_leader(job, search.excluded)
        best = self._search(search._replace(queries=queries, excluded=excluded))
        matrices = [tf.reshape(part, (-1, self.k)) for part in best]
        return BestRows(*(leader.from_leader(job, [matrix], [count])[0] for matrix in matrices))

    def _scores_with_gradients(self, best: BestRows, queries: tf.Tensor) -> tf.Tensor:
        """Returns the scores, with gradients for the queries and the table.

        Both come from a pooled lookup of the found ids, weighted by the scores' own gradients.
        """

        def looked_up(upstream: tf.Tensor) -> phases.ForwardPass:
            """Pools each query's found rows, weighted by `upstream`, the scores' gradient."""
            found = best.scores > top_k.NO_SCORE
            splits = splits_of(tf.math.count_nonzero(found, 1))
            bags = Bags(tf.boolean_mask(best.ids, found), splits, tf.boolean_mask(upstream, found))
            return phases.forward([Lookup(None, self.local_table, bags)], None, (), None)

        def rows_gradient(upstream: tf.Tensor) -> Term:
            terms = phases.backward(
                looked_up(upstream), [self.local_table], [tf.stop_gradient(queries)]
            )
            return terms[self.local_table][0]

        def queries_gradient(upstream: tf.Tensor) -> tf.Tensor:
            return looked_up(upstream).sums[0]

        return with_gradients(
            best.scores,
            queries,
            queries_gradient,
            self.local_table,
            rows_gradient if self._is_table_trainable else None,
        )


def _search_owners(search: Search) -> BestRows:
    """Searches this rank's rows for all ranks' queries, and returns the best for its own."""
    local_table, queries, excluded, k, *_ = search
    joined = JoinedQueries(local_table.job, queries, local_table.is_remote)
    scan = scan_of(local_table)
    assert excluded.splits is not None
    all_queries = joined.gather(queries)
    lengths = excluded.splits[1:] - excluded.splits[:-1]
    local_best = top_k.search_blocks(
        top_k.empty_best_rows(all_queries, k, excluded.ids.dtype),
        all_queries,
        Bags(joined.gather(excluded.ids), splits_of(joined.gather(lengths))),
        scan.size(),
        lambda positions: (scan.rows(positions), scan.ids(positions)),
        local_table.kernels.keep_best,
    )
    candidates = (tf.concat(tf.unstack(joined.answer(part)), 1) for part in local_best)
    return top_k.ranked(BestRows(*candidates), k)
