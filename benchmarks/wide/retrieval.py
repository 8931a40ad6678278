"""Top-k, the softmax losses, and the metrics of retrieved lists."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import keras_sharded_emb as kse
from benchmarks.retrieval import speed
from benchmarks.wide import samples
from benchmarks.wide.cases import Bench, case
from benchmarks.wide.timing import Timing, race

_BATCH = 512
_NEGATIVES = 1_000
_LISTS = 1_024
loss_case = functools.partial(
    case, "SoftmaxLoss", "SoftmaxLoss.call", "PrecomputedLoss", unit="rows"
)
metric_case = functools.partial(case, peer="NumPy", sizes=(10, 1_000), unit="ids in a list")


@case("TopK", "TopK.call", peer="FAISS's flat index", sizes=(10_000, 500_000), unit="rows")
def top_k(rows: int, bench: Bench) -> Timing:
    ours, theirs = speed.top_k(rows, k=100, rounds=3)
    return Timing(ours / 1e3, theirs / 1e3)


class _StockLoss(keras.Layer):
    """A table whose rows are both the queries and the candidates of a loss."""

    def __init__(self, rows: np.ndarray, loss: Callable[..., tf.Tensor]) -> None:
        super().__init__()
        self.table = samples.stock_table(rows)
        self.compute = loss

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        return self.compute(self.table.embeddings.value, self.table(ids[:, 0]), ids[:, 1])

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[:1]


def _race_losses(
    count: int, negatives: Any, loss: Callable[..., tf.Tensor], tolerance: float = 1e-5
) -> Timing:
    """Times a training step on distinct targets, and compares the losses of the second one."""
    rows = samples.random_rows(count)
    batch = np.random.default_rng(0).choice(count, (_BATCH, 2), replace=False)
    ids = keras.Input((2,), dtype="int64")
    table = samples.fixed_table(rows)
    losses = kse.SoftmaxLoss(table, negatives=negatives)(table(ids[:, 0]), ids[:, 1])
    ours = kse.distribute(keras.Model(ids, losses))
    ours.compile(keras.optimizers.SGD(5.0), kse.PrecomputedLoss())
    stock = keras.Model(ids, _StockLoss(rows, loss)(ids))
    stock.compile(keras.optimizers.SGD(5.0), lambda _, losses: losses)
    unused = np.zeros(_BATCH)
    steps = [lambda: ours.train_on_batch(batch), lambda: stock.train_on_batch(batch, unused)]
    for step in steps:
        step()
    return race(*steps, check=functools.partial(np.testing.assert_allclose, rtol=tolerance))


@loss_case(peer="stock Keras", sizes=(2_000, 50_000))
def full_softmax(rows: int, bench: Bench) -> Timing:
    def loss(table: tf.Variable, queries: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        logits = tf.matmul(queries, table, transpose_b=True)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits)

    return _race_losses(rows, None, loss)


@loss_case(peer="stock Keras", sizes=(2_000, 1_000_000))
def batch_softmax(rows: int, bench: Bench) -> Timing:
    def loss(table: tf.Variable, queries: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        logits = tf.matmul(queries, tf.gather(table, targets), transpose_b=True)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(_BATCH), logits)

    return _race_losses(rows, "batch", loss)


@loss_case(peer="sampled_softmax_loss", sizes=(10_000, 1_000_000))
def sampled_softmax(rows: int, bench: Bench) -> Timing:
    """The two draw other rows, so their losses agree only as estimates of the full one."""

    def loss(table: tf.Variable, queries: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        labels = targets[:, None]
        drawn, _, counts = tf.random.uniform_candidate_sampler(labels, 1, _NEGATIVES, True, rows)
        # A target is always present, so its logit gets no correction.
        sample = (drawn, tf.ones((_BATCH, 1)), counts)
        return tf.nn.sampled_softmax_loss(
            table, tf.zeros(rows), labels, queries, _NEGATIVES, rows, sampled_values=sample
        )

    return _race_losses(rows, _NEGATIVES, loss, tolerance=0.01)


def _race_metric(
    metric: keras.Metric, length: int, targets: int, score: Callable[[np.ndarray], np.ndarray]
) -> Timing:
    """Times a traced update. `score` gets whether each position holds one of the `targets`."""
    random = np.random.default_rng(0)
    shuffled = np.tile(np.arange(2 * max(length, targets)), (_LISTS, 1))
    lists = random.permuted(shuffled, axis=1)[:, :length]
    wanted = random.permuted(shuffled, axis=1)[:, :targets]
    tensors = (tf.constant(wanted), tf.constant(lists))
    update = tf.function(metric)
    return race(
        lambda: update(*tensors),
        lambda: score((lists[:, None, :] == wanted[:, :, None]).any(axis=1)).mean(),
    )


@metric_case("RecallAtK")
def recall(length: int, bench: Bench) -> Timing:
    return _race_metric(kse.RecallAtK(), length, 20, lambda hits: hits.sum(axis=1) / 20)


@metric_case("NDCGAtK")
def ndcg(length: int, bench: Bench) -> Timing:
    gains = 1 / np.log2(2 + np.arange(length))
    return _race_metric(kse.NDCGAtK(), length, 5, lambda hits: hits @ gains / gains[:5].sum())


@metric_case("MeanReciprocalRank")
def reciprocal_rank(length: int, bench: Bench) -> Timing:
    return _race_metric(
        kse.MeanReciprocalRank(), length, 1, lambda hits: hits.any(1) / (1 + hits.argmax(1))
    )
