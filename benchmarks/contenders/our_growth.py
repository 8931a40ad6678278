"""A dynamic table that grows by training on keys it has not seen."""

import numpy as np
import tensorflow as tf

import keras_sharded_emb as kse
from benchmarks.contenders.ours import Ours, adagrad


class Growth(Ours):
    def __init__(self, width: int) -> None:
        self.table = table = kse.DynamicEmbedding(width, combiner="sum", name="users")
        optimizer = kse.DistributedOptimizer(adagrad())

        @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)])
        def step(keys: tf.Tensor) -> None:
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.square(table(keys, training=True) - 1))
            gradients = tape.gradient(loss, table.trainable_variables)
            optimizer.apply(gradients, table.trainable_variables)

        self._step = step

    def train_on(self, keys: list[int]) -> int:
        """Every rank trains on all of `keys`. Returns the number of rows in the table."""
        self._step(np.array(keys, np.int64))
        return int(self.table.num_rows())

    def train_on_new_keys(self, count: int, batch_size: int) -> int:
        for start in range(0, count, batch_size):
            numbers = np.arange(start, min(start + batch_size, count), dtype=np.int64)
            # An odd multiplier scatters the keys over all of int64 and keeps them distinct.
            self._step(numbers[kse.rank() :: kse.size()] * 0x5851F42D4C957F2D)
        return int(self.table.num_rows())
