"""Whether a lookup is part of training, which is when a dynamic table creates rows.

Keras's `training` flag cannot tell. A model whose `call` lacks the argument never passes it on,
and the flag that one layer is given leaks to the layers that are called after it.
"""

import contextlib
import contextvars
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_sharded_emb.internals.callers import in_input_pipeline
from keras_sharded_emb.internals.graphs import current_graph, function_graph, host_variable
from keras_sharded_emb.internals.patches import setting, wrapped


@dataclass
class _RunningStep:
    """A step of `fit`, `evaluate` or `predict` whose Python code is running.

    Attributes:
        overruled: Whether the innermost call that chose a flag chose the other mode's.
        inherited: Whether the running layer got that flag without its caller's choosing it.
        latest: The flag that Keras would give to a layer that is called without one.
    """

    graph: tf.Graph | None
    is_training: bool
    overruled: bool = False
    inherited: bool = False
    latest: Any = None
    depth: int = 0


_step: contextvars.ContextVar[_RunningStep | None] = contextvars.ContextVar("step", default=None)
# The variable behind `running_flag`, once a trace has needed it.
_flags: list[tf.Variable] = []
_is_running = False


@contextlib.contextmanager
def stepping(is_training: bool) -> Iterator[None]:
    """Surrounds a step's Python code, whether that is traced or run."""
    step = _RunningStep(current_graph(), is_training)
    with setting(_step, step), wrapped(keras.Layer, "__call__", _follow_flag):
        yield


@contextlib.contextmanager
def running_training_step() -> Iterator[None]:
    """Surrounds each run of a training step."""
    global _is_running
    try:
        _is_running = True
        for flag in _flags:
            flag.assign(1)
        yield
    finally:
        _is_running = False
        for flag in _flags:
            flag.assign(0)


def running_flag() -> tf.Tensor:
    """1 while a training step runs, and otherwise 0.

    A user's `tf.function` is traced once for training and inference, so it must ask as it runs.
    """
    if not _flags:
        _flags.append(host_variable(np.array(_is_running, np.int64)))
    return _flags[0].read_value()


def in_step() -> bool:
    return _step.get() is not None


def is_training(given: Any) -> bool | None:
    """The meaning of the flag that a layer got. None leaves it to `running_flag`."""
    step = _step.get()
    if step is None:
        return None if given is None else bool(given)
    if step.overruled:
        return not step.is_training
    return step.is_training if function_graph() is step.graph else None


def may_create() -> bool:
    """Whether a lookup without a flag can be part of a training step that runs later."""
    return not (tf.executing_eagerly() or in_input_pipeline())


def _follow_flag(call: Any, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
    step = _step.get()
    if step is None:
        return call(layer, *args, **kwargs)
    outer, other = (step.overruled, step.inherited), not step.is_training
    given = kwargs.get("training", next((arg for arg in args if isinstance(arg, bool)), None))
    if not step.depth:
        step.latest = None
    if given is None or (given is other and step.inherited):
        parameter = inspect.signature(layer.call).parameters.get("training")
        assumed = parameter and (parameter.default if step.latest is None else step.latest)
        step.inherited = given is other or assumed is other
    else:
        step.overruled, step.inherited = given is other, False
    step.latest = step.latest if given is None else given
    step.depth += 1
    try:
        return call(layer, *args, **kwargs)
    finally:
        step.depth -= 1
        step.overruled, step.inherited = outer
