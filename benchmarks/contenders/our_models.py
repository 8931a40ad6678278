"""The models whose `fit` is timed in one process and on two ranks."""

import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pyarrow.parquet as pq
import tensorflow as tf

import keras_sharded_emb as kse
from benchmarks.contenders.ours import Ours
from benchmarks.contenders.whole_model import (
    TINY_ROWS,
    TINY_WIDTH,
    TinyModel,
    WholeModel,
    tiny_model,
)
from benchmarks.workloads import BATCHES
from examples import dlrm

_PADDING = -1
# Each feature is (rows, width, longest bag, combiner).
_ORDINARY_FEATURES = {
    "user": (200_000, 50, 1, None),
    "history": (50_000, 50, 30, "mean"),
    "tags": (3_000, 12, 7, "sqrtn"),
    "country": (190, 5, 1, None),
}
_ORDINARY_NUMBERS = 9
_MANY_FEATURES = 40
_MANY_ROWS = 100_000


class Tiny(Ours, TinyModel):
    def __init__(self, **options: Any) -> None:
        self.embedding = kse.ShardedEmbedding(TINY_ROWS, TINY_WIDTH)
        model = kse.distribute(tiny_model(self.embedding))
        super().__init__(model, rank=kse.rank(), ranks=kse.size(), **options)

    def tables(self) -> list[tuple[Any, np.ndarray]]:
        return [(self.embedding, self.inputs)]


class ExampleDlrm(Ours, WholeModel):
    """The example's model, defaults and generated clicks, which are read before the clock runs."""

    def __init__(self, batch_size: int) -> None:
        options = dlrm.parse_arguments([])
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "clicks.parquet")
            dlrm.generate_clicks(path, options.seed, BATCHES * batch_size)
            columns = pq.read_table(path).combine_chunks()
        inputs = {"integers": np.stack(columns["integers"].to_numpy())}
        for name in dlrm.CATEGORIES:
            bags = columns[name].chunk(0)
            ids = tf.RaggedTensor.from_row_splits(bags.values.to_numpy(), bags.offsets.to_numpy())
            inputs[name] = ids.to_tensor(dlrm.PADDING).numpy()
        examples = inputs, columns["label"].to_numpy()
        super().__init__(dlrm.build_compiled_model(options), examples, kse.rank(), kse.size())

    def tables(self) -> list[tuple[Any, np.ndarray]]:
        tables = self.model.get_layer("embeddings").tables
        return [(tables[name], self.inputs[name]) for name in dlrm.CATEGORIES]


class Ordinary(Ours, WholeModel):
    """Unlike the other models in every way, to show whether a gain holds only for their shapes."""

    def __init__(self, batch_size: int) -> None:
        model = kse.distribute(_ordinary_model())
        model.compile(
            keras.optimizers.Adam(),
            {"click": "binary_crossentropy", "rating": "mean_squared_error"},
            loss_weights={"click": 1.0, "rating": 0.2},
            metrics={
                "click": [keras.metrics.AUC(), "binary_accuracy", keras.metrics.Precision()],
                "rating": ["mean_absolute_error", keras.metrics.RootMeanSquaredError()],
            },
        )
        super().__init__(model, _ordinary_examples(BATCHES * batch_size), kse.rank(), kse.size())

    def tables(self) -> list[tuple[Any, np.ndarray]]:
        return [
            (self.model.get_layer(f"{name}_table"), self.inputs[name])
            for name in _ORDINARY_FEATURES
        ]


class ManyFeatures(Ours, WholeModel):
    """A small model with many features, whose `fit` has a callback after each batch."""

    has_batch_callback = True

    def __init__(self, batch_size: int) -> None:
        names = [f"feature_{index}" for index in range(_MANY_FEATURES)]
        inputs = {name: keras.Input((), dtype="int64", name=name) for name in names}
        features = {name: kse.Feature(kse.Table(name, _MANY_ROWS, 16)) for name in names}
        self.collection = kse.EmbeddingCollection(features, output="concat")
        hidden = self.collection(inputs)
        for units in (128, 64):
            hidden = keras.layers.Dense(units, "relu")(hidden)
        model = kse.distribute(keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(hidden)))
        model.compile(keras.optimizers.Adagrad(0.05), "binary_crossentropy")
        random = np.random.default_rng(0)
        ids = {name: random.zipf(1.05, BATCHES * batch_size) % _MANY_ROWS for name in names}
        labels = (ids[names[0]][:, None] % 3 == 0).astype(np.float32)
        super().__init__(model, (ids, labels), kse.rank(), kse.size())

    def tables(self) -> list[tuple[Any, np.ndarray]]:
        return [(table, self.inputs[name]) for name, table in self.collection.tables.items()]


def _ordinary_model() -> keras.Model:
    inputs = {"numbers": keras.Input((_ORDINARY_NUMBERS,), name="numbers")}
    vectors = [inputs["numbers"]]
    for name, (rows, width, _, combiner) in _ORDINARY_FEATURES.items():
        inputs[name] = keras.Input((None,) if combiner else (), dtype="int64", name=name)
        pooling: Any = {"combiner": combiner, "padding_id": _PADDING} if combiner else {}
        layer = kse.ShardedEmbedding(rows, width, name=f"{name}_table", **pooling)
        vectors.append(layer(inputs[name]))
    hidden = keras.layers.Concatenate()(vectors)
    for units in (100, 30):
        hidden = keras.layers.Dense(units, "relu")(hidden)
    click = keras.layers.Dense(1, "sigmoid", name="click")(hidden)
    rating = keras.layers.Dense(1, name="rating")(hidden)
    return keras.Model(inputs, {"click": click, "rating": rating})


def _ordinary_examples(count: int) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    random = np.random.default_rng(0)
    numbers = random.standard_normal((count, _ORDINARY_NUMBERS), np.float32)
    inputs: dict[str, np.ndarray] = {"numbers": numbers}
    for name, (rows, _, longest, combiner) in _ORDINARY_FEATURES.items():
        ids = random.zipf(1.2, (count, longest)) % rows
        is_kept = np.arange(longest) < random.integers(0, longest + 1, (count, 1))
        inputs[name] = np.where(is_kept, ids, _PADDING) if combiner else ids[:, 0]
    clicks = (numbers[:, :1] + random.logistic(size=(count, 1)) > 1).astype(np.float32)
    return inputs, {"click": clicks, "rating": 3 + numbers[:, 1:2]}
