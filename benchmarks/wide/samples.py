"""The seeded rows, ids, tables and models that several groups of cases use."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import keras_sharded_emb as kse
from benchmarks.contenders.base import known_values
from benchmarks.contenders.fit_steps import FitContender
from benchmarks.contenders.tensorflow_step import cycle
from benchmarks.workloads import BATCHES

WIDTH = 32
FEATURES = 8


def random_rows(count: int, width: int = WIDTH) -> np.ndarray:
    return np.random.default_rng(0).random((count, width), np.float32) - 0.5


def random_ids(rows: int, *shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).integers(rows, size=shape)


def random_bags(rows: int, count: int, longest: int) -> tf.RaggedTensor:
    lengths = 1 + random_ids(longest, count)
    return tf.RaggedTensor.from_row_lengths(random_ids(rows, lengths.sum()), lengths)


def integer_keys(count: int) -> np.ndarray:
    """Returns distinct keys in no order, as hashes are."""
    return np.random.default_rng(0).choice(2**62, count, replace=False)


def string_keys(count: int) -> np.ndarray:
    return np.array([f"user-{key:x}" for key in integer_keys(count).tolist()], object)


def fixed_table(rows: np.ndarray, **options: Any) -> kse.ShardedEmbedding:
    return kse.ShardedEmbedding(len(rows), rows.shape[1], weights=rows, **options)


def stock_table(rows: np.ndarray) -> keras.layers.Embedding:
    return keras.layers.Embedding(*rows.shape, embeddings_initializer="zeros", weights=[rows])


def dynamic_table(keys: np.ndarray, rows: np.ndarray, **options: Any) -> kse.DynamicEmbedding:
    table = kse.DynamicEmbedding(
        rows.shape[1], key_dtype="string" if keys.dtype == object else "int64", **options
    )
    table.write_rows(keys, rows)
    return table


def click_model(make_table: Callable[[np.ndarray], keras.Layer], rows: int) -> keras.Model:
    """Builds a small ranking model with `rows` rows in all, and the same weights every time."""
    values = random_rows(rows // FEATURES)
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in _feature_names()}
    hidden = keras.layers.Concatenate()([make_table(values)(ids) for ids in inputs.values()])
    for units, activation in ((64, "relu"), (1, "sigmoid")):
        layer = keras.layers.Dense(units, activation)
        hidden = layer(hidden)
        layer.kernel.assign(known_values(tuple(layer.kernel.shape), seed=units, limit=0.2))
    return keras.Model(inputs, hidden)


def our_model(rows: int, optimizer: str = "sgd", **options: Any) -> keras.Model:
    """Returns a compiled `click_model` whose tables are ours, and have these `options`."""
    model = kse.distribute(click_model(lambda values: fixed_table(values, **options), rows))
    model.compile(optimizer, "binary_crossentropy")
    return model


def stock_model(rows: int, optimizer: str = "sgd") -> keras.Model:
    model = click_model(stock_table, rows)
    model.compile(optimizer, "binary_crossentropy")
    return model


def clicks(rows: int, count: int, seed: int = 0) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Returns the inputs and labels of `count` examples for a `click_model`."""
    ids = random_ids(rows // FEATURES, FEATURES, count, seed=seed)
    labels = (ids[0, :, None] % 4 == 0).astype(np.float32)
    return dict(zip(_feature_names(), ids, strict=True)), labels


def click_batches(rows: int, batch_size: int) -> tf.data.Dataset:
    return cycle([clicks(rows, batch_size, seed) for seed in range(BATCHES)])


def _feature_names() -> list[str]:
    return [f"feature_{index}" for index in range(FEATURES)]


class Fit(FitContender):
    """A compiled model and its endless batches."""

    def __init__(self, model: keras.Model, dataset: tf.data.Dataset) -> None:
        self.model = model
        self.dataset = dataset

    def step_seconds(self, steps: int = BATCHES) -> float:
        """Returns the time of a step, without the set-up of `fit`."""
        return float(np.mean(self.turn(steps, wake=True)))
