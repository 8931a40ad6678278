"""A model's step function, traced a bounded number of times and followed by global metrics."""

import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_sharded_emb.distributed import job
from keras_sharded_emb.distributed.collectives import share, sum_over_ranks
from keras_sharded_emb.layers.discovery import replicated_weights

# A larger weight that is not trainable is taken for a constant.
LARGEST_STATISTIC = 1 << 20
VARIABLE_ARGUMENTS = ("initial_value", "trainable", "name", "dtype", "shape")


class Step:
    """Runs `train_step`, `test_step` or `predict_step`.

    An axis that has had two sizes stays open, so changing shapes cannot retrace for ever.
    """

    def __init__(self, model: keras.Model, kind: str, given: list[keras.Metric]) -> None:
        self._model, self._kind = model, kind
        # Keras lists a metric given to `compile` only after its first update. A trace that could
        # not read one beforehand is repeated; knowing them here saves that.
        self._given, self._missed_state = given, False
        self._traces: dict[str, tuple[list[tf.TypeSpec], Callable[..., Any]]] = {}

    def __call__(self, batch: Any) -> Any:
        if self._model.run_eagerly:
            return self._run(batch)
        leaves = tf.nest.flatten(batch)
        tensors = [leaf for leaf in leaves if leaf is not None]
        form = repr(tf.nest.map_structure(_form, batch))
        specs, function = self._traces.get(form, (None, None))
        if specs is None or not all(map(_fits, specs, tensors)):
            wanted = list(map(tf.type_spec_from_value, tensors))
            if job.size() > 1:
                wanted = list(map(_with_any_batch_size, wanted))
            if specs is not None and len(specs) == len(wanted):
                wanted = [
                    new.most_specific_common_supertype([old]) or new
                    for new, old in zip(wanted, specs, strict=True)
                ]
            function = self._trace(batch, wanted)
            self._traces[form] = wanted, function
        assert function is not None
        return function(*tensors)

    def _trace(self, batch: Any, specs: list[tf.TypeSpec]) -> Callable[..., Any]:
        present = tf.nest.map_structure(lambda leaf: leaf is not None, batch)

        def run(*tensors: Any) -> Any:
            given = iter(tensors)
            leaves = [next(given) if is_there else None for is_there in tf.nest.flatten(present)]
            return self._run(tf.nest.pack_sequence_as(present, leaves))

        while True:
            function = tf.function(run, specs, autograph=False, jit_compile=self._jit_compile())
            traced = function.get_concrete_function()
            if not self._missed_state:
                return traced

    def _jit_compile(self) -> bool:
        return bool(self._model.jit_compile) and job.size() == 1

    def _run(self, batch: Any) -> Any:
        model = self._model
        step = getattr(model, f"{self._kind}_step")
        is_global = job.size() > 1 and self._kind != "predict"
        shared = self._shared_state()[0] if is_global else []
        shared += [variable for metric in self._given if is_global for variable in metric.variables]
        before = {id(variable.value): variable.value.read_value() for variable in shared}

        # Keras makes its metrics during the first step. Made outside the trace, they can be read
        # before their first update, and TensorFlow has no reason to trace a second time.
        def create(make: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
            if arguments.get("trainable") or not callable(arguments.get("initial_value")):
                return make(**arguments)
            if tf.executing_eagerly():
                variable = make(**arguments)
            else:
                with tf.init_scope():
                    variable = tf.Variable(**{key: arguments[key] for key in VARIABLE_ARGUMENTS})
            before[id(variable)] = variable.read_value()
            return variable

        with tf.variable_creator_scope(create):
            logs = step(batch)
        if not is_global:
            return logs
        with tf.name_scope("global_metrics"):
            return self._make_global(logs, before)

    def _shared_state(self) -> tuple[list[keras.Variable], int]:
        """The metrics' variables, which add up, then moving statistics, which are averaged."""
        metrics = {id(v): v for metric in self._model.metrics for v in metric.variables}
        frozen = set(map(id, _frozen_weights(self._model)))
        # A stateful RNN's state belongs to the rank's own examples.
        moving = [
            weight
            for weight in (replicated_weights(self._model) if self._kind == "train" else [])
            if not (weight.trainable or weight.value.trainable or id(weight) in metrics)
            and "float" in weight.dtype
            and id(weight) not in frozen
            and math.prod(weight.shape) <= LARGEST_STATISTIC
            and weight.name != "rnn_state"
        ]
        return [*metrics.values(), *moving], len(metrics)

    def _make_global(self, logs: Any, before: dict[int, tf.Tensor]) -> Any:
        variables, metric_count = self._shared_state()
        self._missed_state = any(id(variable.value) not in before for variable in variables)
        weight = _wide(share())
        starts = [_wide(before.get(id(variable.value), 0.0)) for variable in variables]
        parts = []
        for place, (variable, start) in enumerate(zip(variables, starts, strict=True)):
            change = _wide(variable.value) - start
            if place < metric_count:
                parts.append(tf.where((weight > 0) | tf.math.is_finite(change), change, 0))
            else:
                parts.append(tf.math.multiply_no_nan(change, weight))

        # A user's own step may log values that no metric holds. Those are averaged by example.
        own = logs if self._has_own_step() and isinstance(logs, dict) else {}
        local = self._model.get_metrics_result() if own else {}
        own = {name: _wide(value) for name, value in own.items()}
        own = {name: value for name, value in own.items() if value.shape.is_fully_defined()}
        for name, value in own.items():
            same = name in local and tf.reduce_all(tf.equal(value, _wide(local[name])))
            parts += [tf.math.multiply_no_nan(value, weight), (1 - _wide(same)) * weight]

        sums = iter(sum_over_ranks(parts, f"kse_{self._kind}_metrics"))
        for variable, start in zip(variables, starts, strict=True):
            variable.assign(tf.cast(start + next(sums), variable.dtype))
        results = self._model.get_metrics_result()
        if not self._has_own_step():
            return results
        logs = dict(logs or {})
        for name in own:
            mean, differs = next(sums), next(sums) > 0
            chosen = tf.where(differs, mean, _wide(results[name])) if name in results else mean
            logs[name] = tf.cast(chosen, tf.float32)
        return logs

    def _has_own_step(self) -> bool:
        return any(
            getattr(getattr(self._model, name), "__func__", None) is not getattr(keras.Model, name)
            for name in (f"{self._kind}_step", "compute_metrics")
        )


def _form(leaf: Any) -> Any:
    if leaf is None:
        return None
    open_axes = [size is None for size in leaf.shape] if isinstance(leaf, tf.RaggedTensor) else ()
    return repr((type(leaf).__name__, leaf.dtype.name, leaf.shape.rank, open_axes))


def _with_any_batch_size(spec: Any) -> tf.TypeSpec:
    shape = [None, *spec.shape[1:]] if spec.shape.rank else []
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    kind = tf.SparseTensorSpec if isinstance(spec, tf.SparseTensorSpec) else tf.TensorSpec
    return kind(shape, spec.dtype)


def _frozen_weights(layer: keras.Layer) -> list[keras.Variable]:
    if not layer.trainable:
        return list(layer.weights)
    return [weight for inner in getattr(layer, "layers", []) for weight in _frozen_weights(inner)]


def _fits(spec: tf.TypeSpec, tensor: Any) -> bool:
    return bool(tf.type_spec_from_value(tensor).is_subtype_of(spec))


def _wide(value: Any) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(value), tf.float64)
