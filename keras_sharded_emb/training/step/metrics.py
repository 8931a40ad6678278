"""Metrics, logs and moving statistics of the joined batch, from each rank's part of it."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_sharded_emb.distributed.collectives import flattened
from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.internals.classes import overrides
from keras_sharded_emb.internals.conventions import (
    KEEPS_FIRST_BATCH_SIZE,
    SUMS_ACTIVITY,
    is_rank_state,
)
from keras_sharded_emb.internals.graphs import host_variable
from keras_sharded_emb.internals.members import all_layers, output_loss_trackers
from keras_sharded_emb.internals.ops import is_overwritten
from keras_sharded_emb.internals.patches import wrapped
from keras_sharded_emb.layers.discovery import replicated_weights
from keras_sharded_emb.text import quoted

# A larger weight that is not trainable is taken for a constant.
LARGEST_STATISTIC = 1 << 20
VARIABLE_ARGUMENTS = ("initial_value", "trainable", "name", "dtype", "shape")

# Sums tensors over the ranks.
Join = Callable[[list[tf.Tensor]], list[tf.Tensor]]


class SharedState:
    """The variables that a step changes on each rank: metrics add up, and statistics average.

    Make it before the step, and call `make_global` after it.

    Attributes:
        was_missed: Whether the step changed a variable that was not known beforehand.
    """

    def __init__(self, job: Job, model: keras.Model, kind: str, given: list[keras.Metric]) -> None:
        self._job, self._model, self._kind = job, model, kind
        known = self._variables()[0] + [each for metric in given for each in metric.variables]
        self._before = {id(variable.value): variable.value.read_value() for variable in known}
        self.was_missed = False

    def noting_new_variables(self) -> contextlib.AbstractContextManager[None]:
        """Keras makes its metrics during the first step. Made outside the trace, they can be read
        before their first update, and TensorFlow has no reason to trace a second time."""

        def create(make: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
            if arguments.get("trainable") or not callable(arguments.get("initial_value")):
                return make(**arguments)
            if tf.executing_eagerly():
                variable = make(**arguments)
            else:
                with tf.init_scope():
                    variable = tf.Variable(**{key: arguments[key] for key in VARIABLE_ARGUMENTS})
            self._before[id(variable)] = variable.read_value()
            return variable

        return tf.variable_creator_scope(create)

    @property
    def metric_variables(self) -> list[tf.Variable]:
        variables, metric_count = self._variables()
        return [variable.value for variable in variables[:metric_count]]

    def make_global(self, logs: Any, join: Join) -> Any:
        """Joins the ranks' changes in one call of `join`. Returns the logs of the joined batch."""
        model = self._model
        variables, metric_count = self._variables()
        self.was_missed = any(id(variable.value) not in self._before for variable in variables)
        if not tf.executing_eagerly():
            _require_sums(list(_with_parts(model.metrics)))
        # Variables that are treated alike share their ops.
        groups: dict[tuple[bool, tf.DType], list[keras.Variable]] = {}
        for place, variable in enumerate(variables):
            dtype = _summing_type(variable)
            groups.setdefault((place < metric_count, dtype), []).append(variable)
        fraction, starts, parts = self._job.batch_fraction.read_value(), [], []
        for (is_metric, dtype), group in groups.items():
            before = [self._before.get(id(x.value)) for x in group]
            before = [
                tf.zeros(x.shape) if y is None else y for x, y in zip(group, before, strict=True)
            ]
            start, end = _joined(before, dtype), _joined([x.value for x in group], dtype)
            if dtype.is_floating:
                # A change from an infinite value, such as a mask's, would be NaN.
                start = tf.where(tf.math.is_finite(start), start, 0)
            change = end - start
            if not is_metric:
                change = tf.math.multiply_no_nan(change, tf.cast(fraction, dtype))
            elif dtype.is_floating:
                change = tf.where((fraction > 0) | tf.math.is_finite(change), change, 0)
            starts.append(start)
            parts.append(change)

        # A user's own step may log values that no metric holds. Those are averaged by example.
        own = logs if self._has_own_step() and isinstance(logs, dict) else {}
        local = model.get_metrics_result() if own else {}
        own = {name: _single(value) for name, value in own.items()}
        own = {name: value for name, value in own.items() if value.shape.is_fully_defined()}
        for name, value in own.items():
            same = name in local and tf.reduce_all(tf.equal(value, _single(local[name])))
            parts += [tf.math.multiply_no_nan(value, fraction), (1 - _single(same)) * fraction]

        sums = iter(join(parts))
        for group, start in zip(groups.values(), starts, strict=True):
            totals = tf.split(start + next(sums), [math.prod(each.shape) for each in group])
            for variable, total in zip(group, totals, strict=True):
                variable.assign(tf.cast(tf.reshape(total, variable.shape), variable.dtype))
        results = model.get_metrics_result()
        if not self._has_own_step():
            return results
        logs = dict(logs or {})
        for name in own:
            mean, differs = next(sums), next(sums) > 0
            logs[name] = tf.where(differs, mean, _single(results.get(name, mean)))
        return logs

    def _variables(self) -> tuple[list[keras.Variable], int]:
        """The metrics' variables and then the moving statistics, and how many the first are."""
        metrics = {id(v): v for metric in self._model.metrics for v in metric.variables}
        frozen = set(map(id, _frozen_weights(self._model)))
        moving = [
            weight
            for weight in (replicated_weights(self._model) if self._kind == "train" else [])
            if not (weight.trainable or weight.value.trainable or id(weight) in metrics)
            and "float" in weight.dtype
            and id(weight) not in frozen
            and math.prod(weight.shape) <= LARGEST_STATISTIC
            and not is_rank_state(weight)
        ]
        return [*metrics.values(), *moving], len(metrics)

    def _has_own_step(self) -> bool:
        return any(overrides(self._model, x) for x in (f"{self._kind}_step", "compute_metrics"))


@contextlib.contextmanager
def weighing_by_fraction(job: Job, model: keras.Model) -> Iterator[None]:
    """Makes Keras's own sums and means over one rank's batch count as parts of the joined one's."""
    penalised = [(x, x.activity_regularizer) for x in all_layers(model) if SUMS_ACTIVITY]
    penalised = [(layer, penalty) for layer, penalty in penalised if penalty is not None]
    try:
        for layer, penalty in penalised:
            layer.activity_regularizer = _over_fraction(job, penalty)
        with wrapped(keras.metrics.Mean, "update_state", functools.partial(_counted_once, job)):
            yield
    finally:
        for layer, penalty in penalised:
            layer.activity_regularizer = penalty


class OutputLossWeight:
    """What a traced step weighs in each output's own logged loss, as in Keras.

    Keras weighs a step by its size where that is static, and otherwise by 1. From version 3.16 its
    first size stays static, and before that none does. `holder` has the compiled losses.
    """

    def __init__(self, job: Job, model: keras.Model, holder: keras.Model) -> None:
        self._job, self._model, self._holder = job, model, holder
        self.first, self._weight = 0, 1
        self._variable: tf.Variable | None = None

    def set_for(self, examples: int) -> None:
        """Call it before a step, with the size of the joined batch."""
        self.first = self.first or examples
        is_static = KEEPS_FIRST_BATCH_SIZE and self._model.steps_per_execution == 1
        weight = examples if is_static and examples == self.first else 1
        if weight != self._weight and self._variable is not None:
            self._variable.assign(weight)
        self._weight = weight

    def weighing(self) -> contextlib.AbstractContextManager[None]:
        def update(method: Any, metric: Any, values: Any, sample_weight: Any = None) -> Any:
            if any(metric is tracker for tracker in output_loss_trackers(self._holder)):
                if self._variable is None:
                    self._variable = host_variable(np.array(self._weight, np.float32))
                sample_weight = self._variable * self._job.batch_fraction
            return method(metric, values, sample_weight)

        return wrapped(keras.metrics.Mean, "update_state", update)


def _over_fraction(job: Job, penalty: Any) -> Callable[[tf.Tensor], tf.Tensor]:
    def weighed(outputs: tf.Tensor) -> tf.Tensor:
        total = penalty(outputs)
        return tf.math.divide_no_nan(total, tf.cast(job.batch_fraction, total.dtype))

    return weighed


def _counted_once(
    job: Job, update: Any, metric: Any, values: Any, sample_weight: Any = None
) -> Any:
    """One process would count such a value once, as with `tracker.update_state(loss)`."""
    if sample_weight is None and tf.TensorShape(getattr(values, "shape", ())).rank == 0:
        sample_weight = job.batch_fraction.read_value() if not tf.nest.is_nested(values) else None
    return update(metric, values, sample_weight)


def _with_parts(metrics: list[keras.Metric]) -> Iterator[keras.Metric]:
    """Keras keeps the compiled metrics inside containers."""
    for metric in metrics:
        yield metric
        yield from _with_parts(getattr(metric, "metrics", []))


def _require_sums(metrics: list[keras.Metric]) -> None:
    """Refuses a user's metric that the trace shows to keep a maximum or a latest value."""
    own = [metric for metric in metrics if not metric.update_state.__module__.startswith("keras.")]
    for metric in own:
        if any(is_overwritten(variable.value) for variable in metric.variables):
            raise ValueError(
                f"The metric {quoted(metric.name)} changes a variable in another way than by "
                "adding to it, so the ranks' values cannot be joined. Keep sums and counts in its "
                "variables, and compute the rest in result()."
            )


def _frozen_weights(layer: keras.Layer) -> list[keras.Variable]:
    if not layer.trainable:
        return list(layer.weights)
    return [weight for inner in getattr(layer, "layers", []) for weight in _frozen_weights(inner)]


def _summing_type(variable: keras.Variable) -> tf.DType:
    if "float" not in variable.dtype:
        return tf.int64
    return tf.float64 if variable.dtype == "float64" else tf.float32


def _joined(values: list[Any], dtype: tf.DType) -> tf.Tensor:
    return tf.concat([flattened(tf.cast(tf.convert_to_tensor(x), dtype)) for x in values], 0)


def _single(value: Any) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(value), tf.float32)
