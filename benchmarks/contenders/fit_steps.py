"""Training with `fit`, timed without a callback between its steps."""

import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.contenders.base import Contender

_TIMED_EPOCHS = 2
# Fewer would let an epoch's start and end count for too much.
_FEWEST_STEPS = 8


class FitContender(Contender):
    """Times whole epochs, since a callback that has a batch hook changes how `fit` runs."""

    model: keras.Model
    dataset: tf.data.Dataset
    has_batch_callback = False

    def time(self, steps: int) -> list[float]:
        return self._fit(1, steps) * steps

    def turn(self, steps: int, wake: bool) -> list[float]:
        """One time for each epoch but the first, which has the set-up of `fit` in it."""
        group = self.model.steps_per_execution
        steps = -(-max(steps, _FEWEST_STEPS) // group) * group
        return self._fit(1 + _TIMED_EPOCHS, steps)[1:]

    def _fit(self, epochs: int, steps: int) -> list[float]:
        """Starts from the first batch. Returns the mean seconds of a step in each epoch."""
        clock = _EpochClock()
        self.model.fit(
            self.dataset,
            epochs=epochs,
            steps_per_epoch=steps,
            shuffle=False,
            verbose=0,
            callbacks=[clock, _BatchCounter()] if self.has_batch_callback else [clock],
        )
        return np.divide(clock.seconds, steps).tolist()


class _EpochClock(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.seconds.append(time.perf_counter() - self.start)


class _BatchCounter(keras.callbacks.Callback):
    batches = 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.batches += 1
