"""The best weights for `EarlyStopping`, with the tables on this rank's disk and not in memory."""

import tempfile
from typing import Any

import keras
import numpy as np

from keras_sharded_emb.layers.discovery import named_stores, replicated_weights
from keras_sharded_emb.tables.store import Store

VALUES_PER_CHUNK = 1 << 22


class Snapshot:
    def __init__(self, model: keras.Model) -> None:
        self._weights = [(weight, weight.numpy()) for weight in replicated_weights(model)]
        # It has no name, so it is gone when the process ends, however that happens.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._stores = list(named_stores(model).values())
        self._chunks: list[tuple[Store, list[str]]] = []
        for store in self._stores:
            # A dynamic table is rebuilt, so its rows' state has to come along.
            columns = ["rows"] if store.input_dim else list(store.columns())
            step = VALUES_PER_CHUNK // store.output_dim + 1
            for index, segment in enumerate(store.segments()):
                for start in range(0, segment.size, step):
                    np.save(self._file, store.segment_keys(index, start, start + step))
                    for column in columns:
                        np.save(self._file, store.read_segment(index, column, start, start + step))
                    self._chunks.append((store, columns))

    def __del__(self) -> None:
        self._file.close()

    def restore(self) -> None:
        for weight, value in self._weights:
            weight.assign(value)
        for store in self._stores:
            if store.input_dim is None:
                store.clear()
        self._file.seek(0)
        for store, columns in self._chunks:
            ids = np.load(self._file)
            store.write(ids, {column: np.load(self._file) for column in columns})


class SnapshotView:
    """The model as `EarlyStopping` sees it."""

    def __init__(self, model: keras.Model) -> None:
        vars(self)["_model"] = model

    def get_weights(self) -> Snapshot:
        return Snapshot(self._model)

    def set_weights(self, snapshot: Snapshot) -> None:
        snapshot.restore()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)
