"""This library, through its public API."""

from collections.abc import Mapping
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

import keras_sharded_emb as kse
from benchmarks.contenders.base import Contender
from benchmarks.contenders.tensorflow_step import (
    ADAGRAD_SETTINGS,
    TensorFlowContender,
    compile_step,
    from_tensors,
)
from benchmarks.harness.launch import PATIENCE_SECONDS

kse.init(timeout=PATIENCE_SECONDS)


def adagrad(row_wise: bool = False) -> Any:
    kind = kse.RowWiseAdagrad if row_wise else keras.optimizers.Adagrad
    return kind(**ADAGRAD_SETTINGS)


class Ours(Contender):
    def traffic(self) -> dict[str, int]:
        return kse.traffic()


class Collection(Ours, TensorFlowContender):
    """All tables in one `EmbeddingCollection`."""

    table_options: Mapping[str, Any] = {}
    collection_options: Mapping[str, Any] = {}

    def __init__(
        self,
        workload: str,
        row_wise: bool = False,
        dynamic: bool = False,
        placement: Literal["auto", "rows"] = "auto",
    ) -> None:
        super().__init__(workload, kse.rank(), kse.size(), row_wise)
        self.dynamic, self.placement = dynamic, placement
        self.names = [table.name for table in self.tables]
        self.make_layers()
        self.make_step()

    def make_layers(self) -> None:
        features = {}
        for shape in self.tables:
            table = kse.Table(
                shape.name,
                None if self.dynamic else shape.rows,
                shape.width,
                placement=self.placement,
                optimizer=adagrad(row_wise=True) if self.row_wise else None,
                **self.table_options,
            )
            features[shape.name] = kse.Feature(table, combiner="sum", ids_per_bag=shape.mean_bag)
        self.collection = kse.EmbeddingCollection(
            features, batch_size=self.whole.batch_size, **self.collection_options
        )
        self.layers: list[Any] = [self.collection]
        self.storage: list[Any] = [self.collection.tables[name] for name in self.names]

    def make_optimizer(self) -> Any:
        return kse.DistributedOptimizer(adagrad())

    def make_step(self) -> None:
        self.compiled_step = compile_step(
            lambda batch: self.look_up([from_tensors(tensors) for tensors in batch]),
            lambda: [variable for layer in self.layers for variable in layer.trainable_variables],
            self.make_optimizer(),
            self.tensor_batches(),
            self.part.upstream,
        )

    def look_up(self, ids: list[Any]) -> list[tf.Tensor]:
        outputs = self.collection(dict(zip(self.names, ids, strict=True)), training=True)
        return [outputs[name] for name in self.names]

    def write_rows(self, table: int, ids: np.ndarray, rows: np.ndarray) -> None:
        self.storage[table].write_rows(ids, rows)

    def read_rows(self, table: int, ids: np.ndarray) -> np.ndarray:
        return self.storage[table].read_rows(ids)
