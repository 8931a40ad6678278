"""The tiny model with Keras's own `Embedding` and `fit`."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.contenders.whole_model import TINY_ROWS, TINY_WIDTH, TinyModel, tiny_model


class StockTiny(TinyModel):
    def __init__(self, **options: Any) -> None:
        self.embedding = keras.layers.Embedding(TINY_ROWS, TINY_WIDTH)
        super().__init__(tiny_model(self.embedding), **options)

    def tables(self) -> list[tuple[Any, np.ndarray]]:
        return [(_Rows(self.embedding), self.inputs)]


class _Rows:
    def __init__(self, embedding: keras.layers.Embedding) -> None:
        self.variable, self.output_dim = embedding.embeddings.value, embedding.output_dim

    def write_rows(self, ids: np.ndarray, rows: np.ndarray) -> None:
        self.variable.scatter_update(tf.IndexedSlices(rows, ids))

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        return self.variable.numpy()[ids]
