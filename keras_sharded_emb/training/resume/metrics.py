"""The running metrics of a half-done epoch, on their way back into a model."""

import warnings
from typing import Any

import keras
import numpy as np


def metric_values(model: keras.Model) -> list[Any]:
    return [np.asarray(variable.numpy()).tolist() for variable in _variables(model)]


class ResumedMetrics:
    """Keras makes its metrics when it traces the first step or, in eager code, when it runs it."""

    def __init__(self, model: keras.Model, values: list[Any], is_quiet: bool) -> None:
        self._model, self._is_quiet = model, is_quiet
        self._values = [np.array(each) for each in values]

    def before_first_step(self) -> None:
        self._load(keeps=False)

    def after_first_step(self) -> None:
        self._load(keeps=True)
        if self._values and not self._is_quiet:
            warnings.warn(
                "The model has other metrics than were saved, so this epoch's logs cover only the "
                "steps from here on.",
                stacklevel=1,
            )

    def _load(self, keeps: bool) -> None:
        variables = _variables(self._model)
        if [tuple(each.shape) for each in variables] == [each.shape for each in self._values]:
            for variable, value in zip(variables, self._values, strict=True):
                saved = value.astype(variable.dtype)
                variable.assign(variable.numpy() + saved if keeps else saved)
            self._values = []


def _variables(model: keras.Model) -> list[keras.Variable]:
    return list({id(each): each for metric in model.metrics for each in metric.variables}.values())
