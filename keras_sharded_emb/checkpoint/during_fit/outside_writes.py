"""Noticing what code other than a step, such as a callback, writes into a model."""

from typing import Any

import keras
import numpy as np

from keras_sharded_emb.layers.discovery import named_stores, replicated_weights
from keras_sharded_emb.training.optimizers.dense_watch import watch_of


def table_writes(model: keras.Model) -> list[int]:
    return [store.writes for store in named_stores(model).values()]


def all_writes(model: keras.Model) -> list[int]:
    """Counts that change whenever such code does write."""
    return table_writes(model) + [x.writes for x in filter(None, map(watch_of, _dense(model)))]


class DenseCopy:
    """The dense weights and the optimizer's variables, as they are now."""

    def __init__(self, model: keras.Model) -> None:
        self._values = [(variable, np.asarray(variable.numpy())) for variable in _dense(model)]

    def put_back(self) -> None:
        for variable, value in self._values:
            if np.asarray(variable.numpy()).tobytes() != value.tobytes():
                variable.assign(value)


def _dense(model: keras.Model) -> list[Any]:
    return [*replicated_weights(model), *getattr(model.optimizer, "replicated_variables", [])]
