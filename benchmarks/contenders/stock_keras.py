"""Keras's own Adagrad on `tf.nn.embedding_lookup_sparse`."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.contenders.tensorflow_step import (
    ADAGRAD_SETTINGS,
    TensorFlowContender,
    compile_step,
    from_tensors,
)


class StockKeras(TensorFlowContender):
    """Keras's Adagrad does not merge repeated ids, but this lookup gathers each id only once.

    So the optimizer never sees a repeat, and the result gets the same check as the others'.
    """

    def __init__(self, workload: str) -> None:
        super().__init__(workload)
        self.variables = [
            keras.Variable(keras.initializers.Constant(0.01), (table.rows, table.width), "float32")
            for table in self.tables
        ]
        optimizer = keras.optimizers.Adagrad(**ADAGRAD_SETTINGS)
        optimizer.build(self.variables)
        batches = [tuple(map(tuple, batch)) for batch in self.part.batches]
        self.compiled_step = compile_step(
            self._look_up, lambda: self.variables, optimizer, batches, self.part.upstream
        )

    def _look_up(self, batch: Any) -> list[tf.Tensor]:
        outputs = []
        for table, variable, tensors in zip(self.tables, self.variables, batch, strict=True):
            ids = from_tensors(tensors)
            sums = tf.nn.embedding_lookup_sparse(variable.value, ids, None, combiner="sum")
            if table.shortest_bag == 0:
                # The lookup leaves out empty bags at the end of the batch.
                sums = tf.pad(sums, [[0, self.part.batch_size - tf.shape(sums)[0]], [0, 0]])
            outputs.append(sums)
        return outputs

    def write_rows(self, table: int, ids: np.ndarray, rows: np.ndarray) -> None:
        self.variables[table].value.scatter_update(tf.IndexedSlices(rows, ids))

    def read_rows(self, table: int, ids: np.ndarray) -> np.ndarray:
        return tf.gather(self.variables[table].value, ids).numpy()
