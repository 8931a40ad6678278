"""Keras's own files, in one process."""

import keras
import numpy as np
from support.reference import close

import keras_sharded_emb as kse


def test_a_mask_that_is_a_node_of_the_model_loads(tmp_path):
    """Some versions of Keras make it one for any layer that takes a mask."""
    ids, table = keras.Input((3,), dtype="int64"), kse.ShardedEmbedding(9, 2, padding_id=-1)
    pooled = keras.layers.GlobalAveragePooling1D()(table(ids), mask=table.compute_mask(ids))
    keras.Model(ids, pooled).save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    close(loaded(np.array([[1, 2, -1]]))[0], table.read_rows([1, 2]).mean(0))
