"""A table's single rows, with or without the means of groups of them."""

from typing import Any

import numpy as np
import tensorflow as tf

import keras_sharded_emb as kse
from benchmarks.contenders.ours import Ours, adagrad
from benchmarks.contenders.tensorflow_step import compile_step
from benchmarks.workloads import BATCHES


class Groups(Ours):
    def __init__(
        self,
        rows: int,
        width: int,
        groups: int,
        largest_group: int,
        groups_per_batch: int,
        batch_size: int,
        both_paths: bool,
    ) -> None:
        random = np.random.default_rng(0)
        sizes = random.integers(1, largest_group + 1, groups)
        members = [random.choice(rows, size, replace=False).tolist() for size in sizes]
        table = kse.ShardedEmbedding(rows, width, combiner="sum", name="rows")
        self.layers = [table, kse.GroupEmbedding(table, members)] if both_paths else [table]

        mine = slice(kse.rank(), None, kse.size())
        batches = []
        for _ in range(BATCHES):
            present = random.choice(groups, groups_per_batch, replace=False)
            ids = random.integers(0, rows, batch_size), random.choice(present, batch_size)
            batches.append(tuple(each[mine] for each in ids))
        upstream = [
            0.1 * random.standard_normal((batch_size, width), np.float32)[mine] for _ in self.layers
        ]
        self.compiled_step = compile_step(
            self._look_up,
            lambda: self.layers[-1].trainable_variables,
            kse.DistributedOptimizer(adagrad()),
            batches,
            upstream,
        )

    def _look_up(self, batch: Any) -> list[tf.Tensor]:
        return [layer(ids, training=True) for layer, ids in zip(self.layers, batch, strict=False)]

    def step(self) -> Any:
        return self.compiled_step()
