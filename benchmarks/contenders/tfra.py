"""TensorFlow Recommenders Addons' cuckoo hash table, for one id per bag."""

import numpy as np
import tensorflow as tf
from tensorflow_recommenders_addons import dynamic_embedding

from benchmarks.contenders.tensorflow_step import (
    ADAGRAD_SETTINGS,
    TensorFlowContender,
    compile_step,
)


class Tfra(TensorFlowContender):
    """A hash table for each feature: one table for all features was slower."""

    def __init__(self, workload: str) -> None:
        super().__init__(workload)
        self.layers = [
            dynamic_embedding.keras.layers.Embedding(
                table.width,
                initializer=tf.keras.initializers.Constant(0.01),
                with_unique=True,
                name=table.name,
            )
            for table in self.tables
        ]
        self.compiled_step = compile_step(
            lambda batch: [layer(ids) for layer, ids in zip(self.layers, batch, strict=True)],
            lambda: [variable for layer in self.layers for variable in layer.trainable_variables],
            dynamic_embedding.DynamicEmbeddingOptimizer(
                tf.keras.optimizers.legacy.Adagrad(**ADAGRAD_SETTINGS)
            ),
            self.tensor_batches(),
            self.part.upstream,
        )

    def write_rows(self, table: int, ids: np.ndarray, rows: np.ndarray) -> None:
        self.layers[table].params.upsert(tf.constant(ids), tf.constant(rows))

    def read_rows(self, table: int, ids: np.ndarray) -> np.ndarray:
        return self.layers[table].params.lookup(tf.constant(ids)).numpy()
