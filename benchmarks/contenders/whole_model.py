"""A Keras model that must end with the same weights on any number of ranks."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from benchmarks.contenders.base import known_values
from benchmarks.contenders.fit_steps import FitContender
from benchmarks.contenders.tensorflow_step import cycle
from benchmarks.workloads import BATCHES

TINY_ROWS, TINY_WIDTH = 1_000, 16
# The same code on other ranks differs only in the order of its sums.
_TOLERANCE = 2e-3


class WholeModel(FitContender):
    checked_steps = BATCHES

    def __init__(self, model: keras.Model, examples: Any, rank: int = 0, ranks: int = 1) -> None:
        """`examples` are the inputs and labels of all ranks' batches, as nested arrays."""
        self.model, self.inputs = model, examples[0]

        def part(index: int) -> Any:
            return keras.tree.map_structure(
                lambda array: np.split(array, BATCHES * ranks)[index * ranks + rank], examples
            )

        self.dataset = cycle([part(index) for index in range(BATCHES)])

    def tables(self) -> list[tuple[Any, np.ndarray]]:
        """Each table, with `read_rows` and `write_rows`, and the ids that it is asked for."""
        raise NotImplementedError

    def check(self) -> dict[str, Any]:
        """Returns how far the weights move from a known start, for the harness to compare."""
        readers: dict[str, Callable[[], np.ndarray]] = {}
        for seed, (table, asked) in enumerate(self.tables()):
            ids = np.unique(asked[asked >= 0])
            table.write_rows(ids, known_values((len(ids), table.output_dim), seed, limit=0.05))
            readers[f"table {seed}"] = functools.partial(table.read_rows, ids)
        layers = [each for each in self.model.layers if isinstance(each, keras.layers.Dense)]
        for seed, layer in enumerate(layers):
            shape = tuple(layer.kernel.shape)
            layer.kernel.assign(known_values(shape, seed, limit=(6 / sum(shape)) ** 0.5))
            readers[f"kernel {seed}"], readers[f"bias {seed}"] = (
                layer.kernel.numpy,
                layer.bias.numpy,
            )
        before = {name: read() for name, read in readers.items()}
        self.time(self.checked_steps)
        movements = {
            name: (read() - before[name]).ravel().tolist() for name, read in readers.items()
        }
        return {"movements": movements, "tolerance": _TOLERANCE}


class TinyModel(WholeModel):
    """One small table and one dense layer, so that a step is nearly all overhead."""

    # Whole groups for any `steps_per_execution` up to this; stock Keras does not cut one short.
    checked_steps = 32

    def __init__(
        self,
        model: keras.Model,
        batch_size: int,
        rank: int = 0,
        ranks: int = 1,
        steps_per_execution: int = 1,
        has_batch_callback: bool = False,
    ) -> None:
        model.compile(
            keras.optimizers.SGD(0.5),
            "binary_crossentropy",
            metrics=[keras.metrics.AUC()],
            steps_per_execution=steps_per_execution,
        )
        ids = np.random.default_rng(0).integers(0, TINY_ROWS, BATCHES * batch_size)
        super().__init__(model, (ids, (ids[:, None] % 3 == 0).astype(np.float32)), rank, ranks)
        self.has_batch_callback = has_batch_callback


def tiny_model(embedding: keras.Layer) -> keras.Model:
    ids = keras.Input((), dtype="int64")
    return keras.Model(ids, keras.layers.Dense(1, "sigmoid")(embedding(ids)))
