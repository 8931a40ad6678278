"""What these benchmarks share: skewed ids, a model of one table, and timed steps of `fit`."""

import json
import time
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

import keras_sharded_emb as kse
from benchmarks.harness.session import Verdict

EXPONENT = 1.05
SCATTERING_PRIME = 2_654_435_761


def power_law(random: np.random.Generator, rows: int, shape: tuple[int, ...]) -> np.ndarray:
    """The id of popularity `k` has a chance in proportion to `k ** -EXPONENT`."""
    top = (rows + 1) ** (1 - EXPONENT)
    popularity = (1 + random.random(shape) * (top - 1)) ** (1 / (1 - EXPONENT)) - 1
    return (popularity.astype(np.uint64) * np.uint64(SCATTERING_PRIME) % np.uint64(rows)).astype(
        np.int64
    )


def model_of(
    layer: keras.Layer, bag: int, optimizer: Any = None, key_dtype: str = "int64"
) -> keras.Model:
    ids = keras.Input((bag,), dtype=key_dtype)
    model = kse.distribute(keras.Model(ids, keras.layers.Dense(1)(layer(ids))))
    model.compile(optimizer or keras.optimizers.Adagrad(0.05), "mse")
    return model


def seconds_per_step(model: keras.Model, ids: np.ndarray) -> float:
    """One `fit` on `(steps, batch, bag)` ids, with all that it does before and after the steps."""
    flat, start = ids.reshape(-1, ids.shape[-1]), time.perf_counter()
    model.fit(flat, np.ones((len(flat), 1), np.float32), ids.shape[1], shuffle=False, verbose=0)
    return (time.perf_counter() - start) / len(ids)


def report(verdicts: Iterable[Verdict], figures: object = None) -> int:
    """Prints the verdicts, and then any figures as a line of JSON. Returns the exit status."""
    verdicts = list(verdicts)
    if kse.rank() == 0:
        print(*verdicts, sep="\n")
        if figures is not None:
            print(json.dumps(figures))
    return int(kse.rank() == 0 and any(verdict.outcome == "missed" for verdict in verdicts))
