"""Metrics for lists of retrieved ids. Each is a mean, so it is right across ranks."""

import math
import numbers
from typing import Any

import keras
import tensorflow as tf
from numpy.typing import ArrayLike

from keras_sharded_emb import keywords
from keras_sharded_emb.analysis.regions import by_example, declared
from keras_sharded_emb.compat.conventions import mask_of
from keras_sharded_emb.embedding.lookup.inputs import AnyTensor, is_present, widened
from keras_sharded_emb.embedding.lookup.padding import as_dense_values
from keras_sharded_emb.kernels.portable.top_k import missing_id
from keras_sharded_emb.text import quoted


class RetrievalMetric(keras.metrics.Mean):
    """The mean over the lists that have a target. In a sequence, each position has a list."""

    default_name: str

    @keywords.inherited
    def __init__(
        self,
        k: int | None = None,
        *,
        padding_id: int | str | None = None,
        name: str | None = None,
        dtype: str | keras.DTypePolicy | None = None,
    ) -> None:
        """Takes how many of a list's first ids count, `k`, and a target to skip, `padding_id`."""
        is_count = isinstance(k, numbers.Integral) and not isinstance(k, bool) and k > 0
        if k is not None and not is_count:
            raise ValueError(
                f"k is {k!r}. Use a positive whole number, or None for the whole list."
            )
        if not name:
            name = f"{self.default_name}_at_{k}" if k else self.default_name
        super().__init__(name, dtype)
        self.k = None if k is None else int(k)
        self.padding_id = padding_id
        # Callbacks ask this which way is better.
        self._direction = "up"

    def update_state(
        self,
        y_true: AnyTensor | ArrayLike,
        y_pred: tf.Tensor | ArrayLike,
        sample_weight: tf.Tensor | ArrayLike | None = None,
    ) -> None:
        """Adds the lists of ids `y_pred`, with their targets `y_true`, to the mean."""
        given = [y_true, y_pred, mask_of(y_pred), sample_weight]
        # `declared` tells the batch-axis analysis that each example is scored alone.
        values, weights = declared(by_example, given, lambda: self._values_and_weights(*given))
        # Flat, or Keras would weigh each example by one over its padded length.
        super().update_state(tf.reshape(values, (-1,)), tf.reshape(weights, (-1,)))

    def _values_and_weights(
        self,
        y_true: AnyTensor | ArrayLike,
        y_pred: tf.Tensor | ArrayLike,
        mask: tf.Tensor | None,
        sample_weight: tf.Tensor | ArrayLike | None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the metric's value for each list of retrieved ids, and its weight in the mean.

        A list that is masked, or has no target, weighs 0.
        """
        targets, ids = self._checked_tensors(y_true, y_pred)
        is_target = tf.not_equal(targets, missing_id(targets.dtype))
        if self.padding_id is not None:
            is_target &= is_present(targets, self.padding_id)
        is_target &= ~_is_repeat(targets)
        matches = tf.equal(targets[..., None], ids[..., None, :])
        # Only a target's first position in the list counts.
        positions = tf.reduce_min(tf.where(matches, _one_to_length(ids), math.inf), -1)
        counts = tf.reduce_sum(tf.cast(is_target, tf.float32), -1)
        values = self._score_lists(tf.where(is_target, positions, math.inf), counts, ids)
        weights = tf.sign(counts) * (1.0 if mask is None else tf.cast(mask, tf.float32))
        if sample_weight is not None:
            given = tf.cast(sample_weight, tf.float32)
            if given.shape.rank > weights.shape.rank:
                given = given[..., 0]
            # An example's weight holds for every position of its sequence.
            weights *= given[(..., *[None] * (weights.shape.rank - given.shape.rank))]
        return values, weights

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "k": self.k, "padding_id": self.padding_id}

    def _score_lists(self, positions: tf.Tensor, counts: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        """Returns the value of each list of `ids`.

        `positions` has each target's position in its list, counted from 1, or infinity if it is not
        there. `counts` has each list's number of targets.
        """
        raise NotImplementedError

    def _checked_tensors(
        self, y_true: AnyTensor | ArrayLike, y_pred: tf.Tensor | ArrayLike
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the targets, with a last axis for their bag, and each list's first `k` ids."""
        label = f"The metric {quoted(self.name)}"
        if y_true is None:
            raise ValueError(f"{label} got no targets. Give them as y, under its output's name.")
        targets = _as_tensor(y_true)
        ids = _as_tensor(y_pred)
        if ids.dtype.is_floating or targets.dtype.is_floating:
            raise TypeError(
                f"{label} got targets of {targets.dtype.name} and a list of {ids.dtype.name}. Give "
                "it ids as y, and as its output the ids of TopK, which come after the scores."
            )
        targets = widened(targets)
        ids = widened(ids)
        targets = as_dense_values(targets, missing_id(targets.dtype))
        if targets.dtype != ids.dtype or ids.shape.rank - targets.shape.rank not in (0, 1):
            raise ValueError(
                f"{label} got targets of {targets.dtype.name} {targets.shape} for lists of "
                f"{ids.dtype.name} {ids.shape}. Give an id, or a bag of ids, for each list."
            )
        if self.k and (ids.shape[-1] or self.k) < self.k:
            raise ValueError(
                f"{label} needs {self.k} ids, but gets {ids.shape[-1]}. Raise TopK's k."
            )
        if targets.shape.rank < ids.shape.rank:
            targets = targets[..., None]
        return targets, ids[..., : self.k]


@keras.saving.register_keras_serializable("keras_sharded_emb")
class RecallAtK(RetrievalMetric):
    """Measures the fraction of an example's targets that are among its first `k` ids.

    `y_pred` is the ids from `TopK`, `(batch, ..., n)`. `y_true` is one target for each list,
    `(batch, ...)`, or a dense, ragged or sparse bag of them. The result is the mean over the lists
    that have a target. In a sequence, each position has a list.

    Under `fit` and `evaluate` it counts the examples of all ranks. Any rank may use one alone.

    Args:
        k: How many of a list's first ids count. None takes all.
        padding_id: A target to skip. The targets -1 and `""` are always skipped.
        name: The name in the logs. The default is `recall`, or `recall_at_10` for `k=10`.
        dtype: The type of the result.

    Raises:
        ValueError: If `k` is neither None nor a positive integer, or an update gets lists of fewer
            than `k` ids.
        TypeError: If an update gets floats, such as `TopK`'s scores, in place of ids.

    Example:

    ```python
    recall = kse.RecallAtK(2)
    recall.update_state(np.array([7, 4]), np.array([[5, 7, 9], [1, 2, 4]]))
    assert recall.result() == 0.5
    ```
    """

    default_name = "recall"

    def _score_lists(self, positions: tf.Tensor, counts: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        hits = tf.reduce_sum(tf.cast(positions < math.inf, tf.float32), -1)
        return tf.math.divide_no_nan(hits, counts)


@keras.saving.register_keras_serializable("keras_sharded_emb")
class NDCGAtK(RetrievalMetric):
    """Measures the normalised discounted cumulative gain of an example's first `k` ids.

    A target at position `p`, counted from 1, gains `1 / log2(1 + p)`. A list's gain is divided by
    that of the best possible list.

    `y_pred` is the ids from `TopK`, `(batch, ..., n)`. `y_true` is one target for each list,
    `(batch, ...)`, or a dense, ragged or sparse bag of them. The result is the mean over the lists
    that have a target. In a sequence, each position has a list.

    Under `fit` and `evaluate` it counts the examples of all ranks. Any rank may use one alone.

    Args:
        k: How many of a list's first ids count. None takes all.
        padding_id: A target to skip. The targets -1 and `""` are always skipped.
        name: The name in the logs. The default is `ndcg`, or `ndcg_at_10` for `k=10`.
        dtype: The type of the result.

    Raises:
        ValueError: If `k` is neither None nor a positive integer, or an update gets lists of fewer
            than `k` ids.
        TypeError: If an update gets floats, such as `TopK`'s scores, in place of ids.

    Example:

    ```python
    ndcg = kse.NDCGAtK(3)
    ndcg.update_state(np.array([9]), np.array([[5, 7, 9]]))
    assert np.isclose(ndcg.result(), 0.5)
    ```
    """

    default_name = "ndcg"

    def _score_lists(self, positions: tf.Tensor, counts: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        gains = tf.reduce_sum(1 / tf.math.log1p(positions), -1)
        # The best list starts with as many of the targets as it has room for.
        most_by_count = tf.pad(tf.cumsum(1 / tf.math.log1p(_one_to_length(ids))), [[1, 0]])
        most = tf.gather(most_by_count, tf.minimum(tf.cast(counts, tf.int32), tf.shape(ids)[-1]))
        return tf.math.divide_no_nan(gains, most)


@keras.saving.register_keras_serializable("keras_sharded_emb")
class MeanReciprocalRank(RetrievalMetric):
    """Measures one over the position of the first target in an example's list of ids.

    Positions count from 1. A list whose first `k` ids hold no target gives 0.

    `y_pred` is the ids from `TopK`, `(batch, ..., n)`. `y_true` is one target for each list,
    `(batch, ...)`, or a dense, ragged or sparse bag of them. The result is the mean over the lists
    that have a target. In a sequence, each position has a list.

    Under `fit` and `evaluate` it counts the examples of all ranks. Any rank may use one alone.

    Args:
        k: How many of a list's first ids count. None takes all.
        padding_id: A target to skip. The targets -1 and `""` are always skipped.
        name: The name in the logs. The default is `mrr`, or `mrr_at_10` for `k=10`.
        dtype: The type of the result.

    Raises:
        ValueError: If `k` is neither None nor a positive integer, or an update gets lists of fewer
            than `k` ids.
        TypeError: If an update gets floats, such as `TopK`'s scores, in place of ids.

    Example:

    ```python
    mrr = kse.MeanReciprocalRank()
    mrr.update_state(np.array([7]), np.array([[5, 7, 9]]))
    assert mrr.result() == 0.5
    ```
    """

    default_name = "mrr"

    def _score_lists(self, positions: tf.Tensor, counts: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        return 1 / tf.reduce_min(positions, -1)


def _as_tensor(values: AnyTensor | ArrayLike) -> AnyTensor:
    return values if tf.is_tensor(values) else tf.convert_to_tensor(values)


def _one_to_length(ids: tf.Tensor) -> tf.Tensor:
    """Returns 1, 2, ... up to the length of a list, as floats."""
    return tf.cast(tf.range(tf.shape(ids)[-1]) + 1, tf.float32)


def _is_repeat(bags: tf.Tensor) -> tf.Tensor:
    """Returns, for each id, whether it occurs earlier in its bag, which is the last axis."""
    positions = tf.range(tf.shape(bags)[-1])
    return tf.reduce_any(
        tf.equal(bags[..., None], bags[..., None, :]) & (positions[:, None] > positions), -1
    )
