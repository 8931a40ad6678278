"""Well-known recommenders as Keras users write them, each with seeded synthetic batches.

recommender = RECOMMENDERS["din"]
model = kse.distribute(recommender.build(TINY))
model.compile("adagrad", recommender.loss)
model.train_on_batch(*recommender.make_batch(TINY, 0))
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import keras_sharded_emb as kse

Batch = tuple[dict[str, Any], Any]

_NUMBERS = 13
_CROSS_LAYERS = 3
_EXPERTS = 4
_TASKS = ("click", "watch_time")
_TRANSFORMER_BLOCKS = 2
_ATTENTION_HEADS = 2
_POWER_LAW_EXPONENT = 1.05


@dataclasses.dataclass(frozen=True)
class Size:
    """The dimensions of a model and of its batches.

    Attributes:
        rows: The rows of each table.
        width: The width of a row.
        length: The number of categorical features, or of items in the longest history.
        batch_size: The examples in a batch.
        hidden: The units of the two hidden layers.
        dropout: The rate of the transformer's dropout. The other models have none.
        stacked_outputs: Whether a collection joins its features' vectors, which older releases
            cannot.
    """

    rows: int
    width: int
    length: int
    batch_size: int
    hidden: tuple[int, int] = (256, 128)
    dropout: float = 0.0
    stacked_outputs: bool = False


TINY = Size(rows=50, width=4, length=5, batch_size=8, hidden=(8, 4), dropout=0.2)


class AttentionPooling(keras.Layer):
    """Sums a history, with each item weighted by how it relates to the candidate."""

    def __init__(self, hidden: Sequence[int] = (80, 40), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        stack = [layers.Dense(units, "sigmoid") for units in hidden]
        self.scorer = keras.Sequential([*stack, layers.Dense(1)])

    def build(self, history_shape: Any) -> None:
        self.scorer.build((*history_shape[:-1], 4 * history_shape[-1]))

    def call(self, history: Any, candidate: Any, history_mask: Any = None) -> Any:
        query = ops.tile(ops.expand_dims(candidate, 1), (1, ops.shape(history)[1], 1))
        pairs = ops.concatenate([query, history, query - history, query * history], axis=-1)
        scores = ops.where(history_mask, ops.squeeze(self.scorer(pairs), -1), 0.0)
        return ops.einsum("bl,bld->bd", scores, history)

    def compute_mask(self, history: Any, previous_mask: Any = None) -> None:
        return None

    def compute_output_shape(self, history_shape: Any) -> tuple[int | None, ...]:
        return history_shape[0], history_shape[-1]


class LowRankCross(keras.Layer):
    """Computes `first * (U V last + bias) + last`, a cross layer of DCNv2."""

    def __init__(self, rank: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rank = rank

    def build(self, first_shape: Any) -> None:
        width = first_shape[-1]
        self.down = self.add_weight(shape=(width, self.rank), name="down")
        self.up = self.add_weight(shape=(self.rank, width), name="up")
        self.bias = self.add_weight(shape=(width,), initializer="zeros", name="bias")

    def call(self, first: Any, last: Any) -> Any:
        return first * (ops.matmul(ops.matmul(last, self.down), self.up) + self.bias) + last


class AddPositions(keras.Layer):
    """Scales the items' vectors and adds a learnt vector for each position."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def build(self, shape: Any) -> None:
        self.positions = self.add_weight(shape=shape[1:], initializer="uniform", name="positions")

    def call(self, vectors: Any) -> Any:
        return vectors * vectors.shape[-1] ** 0.5 + self.positions


class CandidateScores(keras.Layer):
    """Scores the next item and a negative at each position, and keeps the history's mask."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def call(self, states: Any, positives: Any, negatives: Any) -> Any:
        scores = [ops.sum(states * items, axis=-1) for items in (positives, negatives)]
        return ops.stack(scores, axis=-1)


class FactorizationMachine(keras.Layer):
    """Sums the dot products of all pairs of features."""

    def call(self, vectors: Any) -> Any:
        square_of_sum = ops.square(ops.sum(vectors, axis=1))
        sum_of_squares = ops.sum(ops.square(vectors), axis=1)
        return 0.5 * ops.sum(square_of_sum - sum_of_squares, axis=1, keepdims=True)


class BatchCentring(keras.Layer):
    """Subtracts the batch's mean, which makes each example depend on all the others."""

    def call(self, values: Any) -> Any:
        return values - ops.mean(values, axis=0, keepdims=True)


def din(size: Size) -> keras.Model:
    """Builds a Deep Interest Network, in which the candidate attends to the user's history."""
    inputs = {
        "user": keras.Input((), dtype="int64", name="user"),
        "item": keras.Input((), dtype="int64", name="item"),
        "history": keras.Input((size.length,), dtype="int64", name="history"),
    }
    user = kse.ShardedEmbedding(size.rows, size.width, name="users")(inputs["user"])
    items = kse.ShardedEmbedding(size.rows, size.width, mask_zero=True, name="items")
    candidate = items(inputs["item"])
    interest = AttentionPooling()(items(inputs["history"]), candidate)
    hidden = ops.concatenate([user, candidate, interest, candidate * interest], axis=-1)
    for units in size.hidden:
        hidden = layers.PReLU()(layers.Dense(units)(hidden))
    return keras.Model(inputs, layers.Dense(1, "sigmoid")(hidden))


def dcn(size: Size) -> keras.Model:
    """Builds a DCNv2 with low-rank cross layers beside the deep ones."""
    inputs = _feature_inputs(size)
    first = layers.Concatenate()([*_embed(inputs, size, size.width), inputs["numbers"]])
    crossed = first
    for _ in range(_CROSS_LAYERS):
        crossed = LowRankCross(first.shape[-1] // 4)(first, crossed)
    both = layers.Concatenate()([crossed, _perceptron(first, size.hidden)])
    return keras.Model(inputs, layers.Dense(1, "sigmoid")(both))


def mmoe(size: Size) -> keras.Model:
    """Builds a multi-gate mixture of experts that predicts a click and a watch time."""
    inputs = _feature_inputs(size)
    shared = layers.Concatenate()([*_embed(inputs, size, size.width), inputs["numbers"]])
    experts = ops.stack([_perceptron(shared, size.hidden[:1]) for _ in range(_EXPERTS)], axis=1)
    outputs = {}
    for task, activation in zip(_TASKS, ("sigmoid", None), strict=True):
        gate = layers.Dense(_EXPERTS, "softmax")(shared)
        mixture = ops.sum(experts * ops.expand_dims(gate, -1), axis=1)
        tower = _perceptron(mixture, size.hidden[1:])
        outputs[task] = layers.Dense(1, activation, name=task)(tower)
    return keras.Model(inputs, outputs)


def transformer(size: Size) -> keras.Model:
    """Builds a SASRec: causal self-attention, trained on the next item and a negative."""
    inputs = {
        name: keras.Input((size.length,), dtype="int64", name=name)
        for name in ("history", "positives", "negatives")
    }
    items = kse.ShardedEmbedding(size.rows, size.width, mask_zero=True, name="items")
    states = layers.Dropout(size.dropout)(AddPositions()(items(inputs["history"])))
    for _ in range(_TRANSFORMER_BLOCKS):
        attention = layers.MultiHeadAttention(
            _ATTENTION_HEADS, size.width // _ATTENTION_HEADS, dropout=size.dropout
        )
        normal = layers.LayerNormalization()(states)
        states = layers.Add()([states, attention(normal, normal, use_causal_mask=True)])
        hidden = layers.Dense(size.width, "relu")(layers.LayerNormalization()(states))
        hidden = layers.Dropout(size.dropout)(layers.Dense(size.width)(hidden))
        states = layers.Add()([states, hidden])
    states = layers.LayerNormalization()(states)
    scores = CandidateScores()(states, items(inputs["positives"]), items(inputs["negatives"]))
    return keras.Model(inputs, layers.Activation("sigmoid")(scores))


def gru(size: Size, ragged: bool = False) -> keras.Model:
    """Builds a GRU over a history, which is padded with zeros or else ragged."""
    length = None if ragged else size.length
    inputs = {
        "user": keras.Input((), dtype="int64", name="user"),
        "item": keras.Input((), dtype="int64", name="item"),
        "history": keras.Input((length,), dtype="int64", ragged=ragged, name="history"),
    }
    user = kse.ShardedEmbedding(size.rows, size.width, name="users")(inputs["user"])
    items = kse.ShardedEmbedding(size.rows, size.width, mask_zero=not ragged, name="items")
    interest = layers.GRU(size.width)(items(inputs["history"]))
    joined = ops.concatenate([user, items(inputs["item"]), interest], axis=-1)
    return keras.Model(inputs, layers.Dense(1, "sigmoid")(_perceptron(joined, size.hidden)))


def deepfm(
    size: Size, normalization: Callable[[], keras.Layer] | None = layers.BatchNormalization
) -> keras.Model:
    """Builds a DeepFM, with a `normalization` layer in each of its two hidden layers."""
    inputs = _feature_inputs(size)
    linear = ops.sum(layers.Concatenate()(_embed(inputs, size, 1)), axis=1, keepdims=True)
    vectors = _embed_stacked(inputs, size)
    hidden = layers.Concatenate()([layers.Flatten()(vectors), inputs["numbers"]])
    for units in size.hidden:
        hidden = layers.Dense(units, use_bias=normalization is None)(hidden)
        if normalization is not None:
            hidden = normalization()(hidden)
        hidden = layers.ReLU()(hidden)
    logits = linear + FactorizationMachine()(vectors) + layers.Dense(1)(hidden)
    return keras.Model(inputs, layers.Activation("sigmoid")(logits))


def _feature_names(size: Size) -> list[str]:
    return [f"feature_{index}" for index in range(size.length)]


def _feature_inputs(size: Size) -> dict[str, Any]:
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in _feature_names(size)}
    return {**inputs, "numbers": keras.Input((_NUMBERS,), name="numbers")}


def _embed(inputs: dict[str, Any], size: Size, width: int) -> list[Any]:
    """Returns the features' vectors, as tensors to concatenate."""
    if size.stacked_outputs:
        return [_look_up(inputs, size, width, output="concat")]
    vectors = _look_up(inputs, size, width)
    return [vectors[name] for name in _feature_names(size)]


def _embed_stacked(inputs: dict[str, Any], size: Size) -> Any:
    if size.stacked_outputs:
        return _look_up(inputs, size, size.width, output="stack")
    return ops.stack(_embed(inputs, size, size.width), axis=1)


def _look_up(inputs: dict[str, Any], size: Size, width: int, **options: Any) -> Any:
    """Looks each categorical feature up in a new table of its own."""
    features = {
        name: kse.Feature(kse.Table(f"{name}_width_{width}", size.rows, width), combiner="sum")
        for name in _feature_names(size)
    }
    return kse.EmbeddingCollection(features, **options)({name: inputs[name] for name in features})


def _perceptron(values: Any, hidden: Sequence[int]) -> Any:
    for units in hidden:
        values = layers.Dense(units, "relu")(values)
    return values


def feature_batch(size: Size, seed: int) -> Batch:
    """Makes categorical features, numbers and clicks, for DCNv2 and DeepFM."""
    random = np.random.default_rng(seed)
    inputs = {name: _ids(random, size, size.batch_size) for name in _feature_names(size)}
    numbers = random.standard_normal((size.batch_size, _NUMBERS), np.float32)
    return {**inputs, "numbers": numbers}, _clicks(random, numbers[:, 0])


def two_task_batch(size: Size, seed: int) -> Batch:
    """Makes a `feature_batch` that has a watch time as its second label, for MMoE."""
    inputs, clicks = feature_batch(size, seed)
    watch_time = np.abs(inputs["numbers"][:, 1:2])
    return inputs, dict(zip(_TASKS, (clicks, watch_time), strict=True))


def history_batch(size: Size, seed: int, ragged: bool = False) -> Batch:
    """Makes users, their histories, candidates and clicks, for DIN and the GRU."""
    random = np.random.default_rng(seed)
    history = _ids(random, size, size.batch_size, size.length) * _history_mask(random, size)
    inputs = {
        "user": _ids(random, size, size.batch_size),
        "item": _ids(random, size, size.batch_size),
        "history": tf.RaggedTensor.from_tensor(history, padding=0) if ragged else history,
    }
    return inputs, _clicks(random, inputs["item"] % 2)


def next_item_batch(size: Size, seed: int) -> Batch:
    """Makes histories with the next item and a negative at each position, for the transformer."""
    random = np.random.default_rng(seed)
    items = _ids(random, size, size.batch_size, size.length + 1)
    mask = _history_mask(random, size)
    inputs = {
        "history": items[:, :-1] * mask,
        "positives": items[:, 1:] * mask,
        "negatives": random.integers(1, size.rows, mask.shape) * mask,
    }
    return inputs, np.tile(np.array([1, 0], np.float32), (*mask.shape, 1))


def _ids(random: np.random.Generator, size: Size, *shape: int) -> np.ndarray:
    """Draws ids from a power law. Id 0 is left for padding."""
    return 1 + random.zipf(_POWER_LAW_EXPONENT, shape) % (size.rows - 1)


def _history_mask(random: np.random.Generator, size: Size) -> np.ndarray:
    lengths = random.integers(1, size.length + 1, (size.batch_size, 1))
    return np.arange(size.length) < lengths


def _clicks(random: np.random.Generator, signal: np.ndarray) -> np.ndarray:
    return (signal + random.logistic(size=len(signal)) > 1).astype(np.float32)[:, None]


@dataclasses.dataclass(frozen=True)
class Recommender:
    """A model with its data.

    Attributes:
        build: Makes the model, neither distributed nor compiled.
        make_batch: Makes the inputs and labels of one batch from a seed.
        realistic: The size at which the model is timed.
        loss: The loss for `compile`.
    """

    build: Callable[[Size], keras.Model]
    make_batch: Callable[[Size, int], Batch]
    realistic: Size
    loss: str | dict[str, str] = "binary_crossentropy"


_ROWS = 1_000_000
_FEATURES = Size(_ROWS, width=16, length=20, batch_size=2_048)
_HISTORIES = Size(_ROWS, width=32, length=50, batch_size=1_024)
_SEQUENCES = Size(_ROWS, width=48, length=50, batch_size=256, dropout=0.2)
_FACTORS = Size(_ROWS, width=10, length=30, batch_size=2_048, hidden=(400, 400))

RECOMMENDERS = {
    "din": Recommender(din, history_batch, _HISTORIES),
    "dcn": Recommender(dcn, feature_batch, _FEATURES),
    "mmoe": Recommender(
        mmoe, two_task_batch, _FEATURES, {"click": "binary_crossentropy", "watch_time": "mse"}
    ),
    "transformer": Recommender(transformer, next_item_batch, _SEQUENCES),
    "gru": Recommender(gru, history_batch, _HISTORIES),
    "ragged-gru": Recommender(
        functools.partial(gru, ragged=True),
        functools.partial(history_batch, ragged=True),
        _HISTORIES,
    ),
    "deepfm": Recommender(deepfm, feature_batch, _FACTORS),
    "plain-deepfm": Recommender(
        functools.partial(deepfm, normalization=None), feature_batch, _FACTORS
    ),
    "centred-deepfm": Recommender(
        functools.partial(deepfm, normalization=BatchCentring), feature_batch, _FACTORS
    ),
}
