"""The best weights for `EarlyStopping`, with the tables on this rank's disk and not in memory."""

import tempfile
from typing import Any

import keras
import numpy as np

from keras_sharded_emb.layers.discovery import named_stores, replicated_weights
from keras_sharded_emb.specs.layout import row_chunks
from keras_sharded_emb.tables.store import Store


class BestWeights:
    def __init__(self, model: keras.Model) -> None:
        self._weights = [(weight, weight.numpy()) for weight in replicated_weights(model)]
        # It has no name, so it is gone when the process ends, however that happens.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._stores = list(named_stores(model).values())
        self._chunks: list[tuple[Store, list[str]]] = []
        for store in self._stores:
            # Keras leaves a weight's optimizer state as it is. Other rows come back with theirs.
            columns = ["rows"] if store.rows_are_weights else list(store.columns())
            for index, segment in enumerate(store.segments()):
                for start, stop in row_chunks(segment.size, store.output_dim):
                    np.save(self._file, store.segment_keys(index, start, stop))
                    for column in columns:
                        np.save(self._file, store.read_segment(index, column, start, stop))
                    self._chunks.append((store, columns))

    def __del__(self) -> None:
        self._file.close()

    def restore(self) -> None:
        for weight, value in self._weights:
            weight.assign(value)
        for store in self._stores:
            if not store.rows_are_weights:
                store.clear()
        self._file.seek(0)
        for store, columns in self._chunks:
            ids = np.load(self._file)
            store.write(ids, {column: np.load(self._file) for column in columns})


class EarlyStoppingView:
    """The model as `EarlyStopping` sees it."""

    def __init__(self, model: keras.Model) -> None:
        vars(self)["_model"] = model

    def get_weights(self) -> BestWeights:
        return BestWeights(self._model)

    def set_weights(self, snapshot: BestWeights) -> None:
        snapshot.restore()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)
