"""TorchRec's DLRM as a Keras model, trained by `fit`."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

import keras_sharded_emb as kse
from benchmarks.contenders.dlrm import BOTTOM_LAYERS, DENSE_FEATURES, TOP_LAYERS, Dlrm
from benchmarks.contenders.fit_steps import FitContender
from benchmarks.contenders.ours import Collection, adagrad
from benchmarks.contenders.tensorflow_step import cycle


class OurDlrm(FitContender, Collection, Dlrm):
    collection_options: Mapping[str, Any] = {"output": "stack"}

    def __init__(
        self, workload: str, bottom: Sequence[int] = BOTTOM_LAYERS, top: Sequence[int] = TOP_LAYERS
    ) -> None:
        self.bottom_units = bottom
        self.top_units = top
        super().__init__(workload)

    def interact(self, summary: Any, pooled: Any) -> Any:
        """Returns the products of each pair of vectors, in the order of `np.tril_indices`."""
        return kse.DotInteraction()([summary, pooled])

    def make_step(self) -> None:
        width = self.tables[0].width
        bottom = [keras.layers.Dense(units, "relu") for units in (*self.bottom_units, width)]
        top = [keras.layers.Dense(units, "relu") for units in self.top_units[:-1]]
        top.append(keras.layers.Dense(self.top_units[-1]))
        self.first_top_layer = top[0]
        self.dense_layers = bottom + top

        ids = {name: keras.Input((), dtype="int64", name=name) for name in self.names}
        dense = keras.Input((DENSE_FEATURES,), name="numbers")
        summary = _chain(bottom, dense)
        products = self.interact(summary, self.collection(ids))
        logits = _chain(top, keras.ops.concatenate([summary, products], axis=1))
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
            layer.set_weights([kernel[self._their_rows(layer)], np.zeros(layer.units)])

    def read_kernels(self) -> list[np.ndarray]:
        return [
            layer.get_weights()[0][np.argsort(self._their_rows(layer))]
            for layer in self.dense_layers
        ]

    def _their_rows(self, layer: keras.layers.Dense) -> np.ndarray:
        """Returns TorchRec's number for each row of a kernel. Its pairs are an upper triangle."""
        rows = np.arange(layer.kernel.shape[0])
        if layer is self.first_top_layer:
            later, earlier = np.tril_indices(1 + len(self.tables), -1)
            width = self.tables[0].width
            rows[width:] = width + np.argsort(np.lexsort((later, earlier)))
        return rows


class UnstackedDlrm(OurDlrm):
    """The same model from a dict of vectors and stock layers, as earlier commits can run it."""

    collection_options: Mapping[str, Any] = {}

    def interact(self, summary: Any, pooled: Any) -> Any:
        vectors = keras.ops.stack([summary, *(pooled[name] for name in self.names)], axis=1)
        count = vectors.shape[1]
        squares = keras.ops.reshape(keras.layers.Dot(axes=2)([vectors, vectors]), (-1, count**2))
        return keras.ops.take(squares, np.flatnonzero(np.tri(count, k=-1)), axis=1)


def _chain(layers: list[keras.Layer], values: Any) -> Any:
    for layer in layers:
        values = layer(values)
    return values
