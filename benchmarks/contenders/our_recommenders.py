"""The recommenders trained by `fit`, through the public API alone, so that any release runs."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import keras_sharded_emb as kse
from benchmarks.contenders.base import CHECKED_STEPS, known_values
from benchmarks.contenders.fit_steps import FitContender
from benchmarks.contenders.ours import Ours, adagrad
from benchmarks.contenders.tensorflow_step import cycle
from benchmarks.recommenders import RECOMMENDERS, Size
from benchmarks.workloads import BATCHES, scaled

_COMPARED_VALUES = 5_000


class OurRecommender(Ours, FitContender):
    """One of `RECOMMENDERS`. Each rank has its own part of every batch.

    Args:
        name: The model's key in `RECOMMENDERS`.
        scale: Shrinks the rows and the batch.
        package: The folder from which the library must have been imported.
        coupling: For `distribute`. None leaves the argument out, as older releases need.
    """

    def __init__(self, name: str, scale: float, package: str, coupling: str | None = None) -> None:
        imported = Path(kse.__file__).parent
        if not imported.samefile(package):
            raise ImportError(f"The worker imported {imported}, and not {package}.")
        self.recommender = RECOMMENDERS[name]
        self.coupling = coupling
        full = self.recommender.realistic
        self.size = dataclasses.replace(
            full, rows=scaled(full.rows, scale), batch_size=scaled(full.batch_size, scale)
        )
        self.batches = [self.recommender.make_batch(self.size, seed) for seed in range(BATCHES)]
        self.dataset = cycle([tf.nest.map_structure(_own_part, batch) for batch in self.batches])
        self.model = self._compiled_model(self.size)

    def _compiled_model(self, size: Size) -> keras.Model:
        options: dict[str, Any] = {} if self.coupling is None else {"coupling": self.coupling}
        model = kse.distribute(self.recommender.build(size), **options)
        model.compile(adagrad(), self.recommender.loss)
        return model

    def check(self) -> dict[str, Any]:
        """Returns how far the weights move from a known start, for the harness to compare."""
        model = self.model
        if self.size.dropout:
            # Releases draw different masks, so a twin without dropout is compared instead.
            model = self._compiled_model(dataclasses.replace(self.size, dropout=0.0))
        readers = _write_known_weights(model, self._checked_ids())
        before = {name: read() for name, read in readers.items()}
        model.fit(self.dataset, steps_per_epoch=CHECKED_STEPS, shuffle=False, verbose=0)
        if self.coupling == "local":
            # It trains another model than one process does, so it has nothing to agree with.
            return {}
        movements = {name: _sample(read() - before[name]) for name, read in readers.items()}
        return {"movements": movements}

    def _checked_ids(self) -> np.ndarray:
        """Returns every id in the checked steps, of any feature."""
        inputs = [batch[0] for batch in self.batches[:CHECKED_STEPS]]
        arrays = [
            np.ravel(values.flat_values if isinstance(values, tf.RaggedTensor) else values)
            for values in tf.nest.flatten(inputs)
        ]
        return np.unique(np.concatenate([array for array in arrays if array.dtype == np.int64]))


def _own_part(values: Any) -> Any:
    count = values.shape[0] // kse.size()
    return values[kse.rank() * count : (kse.rank() + 1) * count]


def _write_known_weights(
    model: keras.Model, ids: np.ndarray
) -> dict[str, Callable[[], np.ndarray]]:
    """Gives every contender the same start. Returns a reader for each table and each layer."""
    tables: list[Any] = []
    dense_layers = []
    for layer in model.layers:
        if isinstance(layer, kse.EmbeddingCollection):
            tables.extend(layer.tables.values())
        elif isinstance(layer, kse.ShardedEmbedding):
            tables.append(layer)
        elif layer.weights:
            dense_layers.append(layer)

    readers: dict[str, Callable[[], np.ndarray]] = {}
    for index, table in enumerate(tables):
        table.write_rows(ids, known_values((len(ids), table.output_dim), index, limit=0.05))
        readers[f"table {index}"] = functools.partial(table.read_rows, ids)
    # Weights with one axis start as constants.
    kernels = [each for layer in dense_layers for each in layer.weights if len(each.shape) > 1]
    for seed, kernel in enumerate(kernels):
        shape = tuple(kernel.shape)
        kernel.assign(known_values(shape, seed, limit=(6 / sum(shape)) ** 0.5))
    # A layer is compared as a whole, since a weight such as attention's key bias has no gradient.
    for index, layer in enumerate(dense_layers):
        readers[f"{type(layer).__name__} {index}"] = functools.partial(_flat_weights, layer)
    return readers


def _flat_weights(layer: keras.Layer) -> np.ndarray:
    return np.concatenate([weight.ravel() for weight in layer.get_weights()])


def _sample(values: np.ndarray) -> list[float]:
    """Returns evenly spaced values, few enough to send to the harness."""
    positions = np.linspace(0, values.size - 1, min(values.size, _COMPARED_VALUES), dtype=int)
    return values.ravel()[positions].tolist()
