"""TensorFlow Recommenders Addons' cuckoo hash table, for one id per bag."""

from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_recommenders_addons import dynamic_embedding

from benchmarks.contenders.tensorflow_step import (
    ADAGRAD_SETTINGS,
    TensorFlowContender,
    compile_step,
)


class Tfra(TensorFlowContender):
    """Tries a hash table for each feature, and one for all with the features' keys kept apart."""

    def __init__(self, workload: str) -> None:
        super().__init__(workload)
        self.first_keys = np.cumsum([0, *(table.rows for table in self.tables[:-1])])

    def configurations(self) -> list[str]:
        return ["a hash table per feature", "one hash table"]

    def configure(self, configuration: str) -> None:
        self.shared = configuration == "one hash table"
        self.layers = [
            dynamic_embedding.keras.layers.Embedding(
                self.tables[0].width,
                initializer=tf.keras.initializers.Constant(0.01),
                with_unique=True,
                # TFRA hands back an earlier table of the same name.
                name=f"table_{tf.keras.backend.get_uid('table')}",
            )
            for _ in range(1 if self.shared else len(self.tables))
        ]
        keys = [np.stack([bags.ids for bags in batch]) for batch in self.part.batches]
        keys = [each + self.first_keys[:, None] for each in keys]
        upstream = self.part.upstream
        self.compiled_step = compile_step(
            lambda batch: [layer(ids) for layer, ids in zip(self.layers, batch, strict=True)],
            lambda: [variable for layer in self.layers for variable in layer.trainable_variables],
            dynamic_embedding.DynamicEmbeddingOptimizer(
                tf.keras.optimizers.legacy.Adagrad(**ADAGRAD_SETTINGS)
            ),
            [(each,) if self.shared else tuple(each) for each in keys],
            [np.stack(upstream)] if self.shared else upstream,
        )

    def outputs_to_numpy(self, outputs: Any) -> list[np.ndarray]:
        return super().outputs_to_numpy(outputs[0] if self.shared else outputs)

    def _storage(self, table: int) -> Any:
        return self.layers[0 if self.shared else table].params

    def write_rows(self, table: int, ids: np.ndarray, rows: np.ndarray) -> None:
        self._storage(table).upsert(tf.constant(ids + self.first_keys[table]), tf.constant(rows))

    def read_rows(self, table: int, ids: np.ndarray) -> np.ndarray:
        return self._storage(table).lookup(tf.constant(ids + self.first_keys[table])).numpy()
