"""TorchRec's DLRM as a Keras model, trained by `fit`."""

from typing import Any

import keras
import numpy as np

import keras_sharded_emb as kse
from benchmarks.contenders.dlrm import BOTTOM_LAYERS, DENSE_FEATURES, TOP_LAYERS, Dlrm
from benchmarks.contenders.fit_steps import FitContender
from benchmarks.contenders.ours import Collection, adagrad
from benchmarks.contenders.tensorflow_step import cycle


class OurDlrm(FitContender, Collection, Dlrm):
    def make_step(self) -> None:
        bottom = [
            keras.layers.Dense(units, "relu") for units in (*BOTTOM_LAYERS, self.tables[0].width)
        ]
        top = [keras.layers.Dense(units, "relu") for units in TOP_LAYERS[:-1]]
        top.append(keras.layers.Dense(TOP_LAYERS[-1]))
        self.dense_layers = bottom + top

        ids = {name: keras.Input((), dtype="int64", name=name) for name in self.names}
        dense = keras.Input((DENSE_FEATURES,), name="numbers")
        summary = _chain(bottom, dense)
        pooled = self.collection(ids)
        vectors = keras.ops.stack([summary, *(pooled[name] for name in self.names)], axis=1)
        logits = _chain(top, keras.ops.concatenate([summary, _pairwise_dots(vectors)], axis=1))
        self.model = kse.distribute(keras.Model({**ids, "numbers": dense}, logits))
        self.model.compile(adagrad(), keras.losses.BinaryCrossentropy(from_logits=True))

        features, labels = self.dense_features_and_labels()
        self.dataset = cycle(
            [
                ({**dict(zip(self.names, batch, strict=True)), "numbers": features}, labels)
                for batch in self.tensor_batches()
            ]
        )

    def kernel_shapes(self) -> list[tuple[int, int]]:
        return [tuple(layer.kernel.shape) for layer in self.dense_layers]

    def write_layers(self, kernels: list[np.ndarray]) -> None:
        for layer, kernel in zip(self.dense_layers, kernels, strict=True):
            layer.set_weights([kernel, np.zeros(layer.units)])

    def read_kernels(self) -> list[np.ndarray]:
        return [layer.get_weights()[0] for layer in self.dense_layers]


def _chain(layers: list[keras.Layer], values: Any) -> Any:
    for layer in layers:
        values = layer(values)
    return values


def _pairwise_dots(vectors: Any) -> Any:
    count = vectors.shape[1]
    dots = keras.layers.Dot(axes=2)([vectors, vectors])
    rows, columns = np.triu_indices(count, 1)
    flat = keras.ops.reshape(dots, (-1, count * count))
    return keras.ops.take(flat, rows * count + columns, axis=1)
