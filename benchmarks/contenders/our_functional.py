"""The tables as a functional Keras model, with an `Input` for each."""

from typing import Any

import keras
import tensorflow as tf

import keras_sharded_emb as kse
from benchmarks.contenders.ours import Collection
from benchmarks.workloads import TableShape


class CollectionModel(Collection):
    """The inputs go to one `EmbeddingCollection`."""

    def make_step(self) -> None:
        inputs = [_input_for(table) for table in self.tables]
        self.model = kse.distribute(keras.Model(inputs, self.connect(inputs)))
        super().make_step()

    def connect(self, inputs: list[Any]) -> list[Any]:
        outputs = self.collection(dict(zip(self.names, inputs, strict=True)))
        return [outputs[name] for name in self.names]

    def look_up(self, ids: list[Any]) -> list[tf.Tensor]:
        return keras.tree.flatten(self.model(ids, training=True))


class SeparateLayersModel(CollectionModel):
    """Each input goes to a `ShardedEmbedding` of its own."""

    def make_layers(self) -> None:
        self.layers = self.storage = [
            kse.ShardedEmbedding(table.rows, table.width, combiner="sum", name=table.name)
            for table in self.tables
        ]

    def connect(self, inputs: list[Any]) -> list[Any]:
        return [layer(ids) for layer, ids in zip(self.layers, inputs, strict=True)]


def _input_for(table: TableShape) -> Any:
    """Matches `tensorflow_step.to_tensors`."""
    name = f"{table.name}_ids"
    if table.shortest_bag != table.longest_bag:
        return keras.Input((None,), dtype="int64", ragged=True, name=name)
    shape = () if table.longest_bag == 1 else (table.longest_bag,)
    return keras.Input(shape, dtype="int64", name=name)
