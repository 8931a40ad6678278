"""Who is calling, where the arguments of a call do not tell."""

import inspect
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import keras
import tensorflow as tf

EACH_TIME_STEP = keras.layers.TimeDistributed.call.__code__


def frames(innermost: FrameType | None = None) -> Iterator[FrameType]:
    frame = innermost or inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_called_from(package: str) -> bool:
    return any(str(frame.f_globals.get("__name__")).startswith(package) for frame in frames())


def in_input_pipeline() -> bool:
    """Whether `tf.data` is tracing a function, or running a generator."""
    return is_called_from("tensorflow.python.data.ops.")


def time_distributed_inputs() -> Any:
    """The whole input, time first, of a `TimeDistributed` that is calling; otherwise None."""
    return next((x.f_locals["inputs"] for x in frames() if x.f_code is EACH_TIME_STEP), None)


def training_models() -> Iterator[keras.Model]:
    """The models whose `train_step` is calling. A layer is not told who trains it."""
    owners = (x.f_locals.get("self") for x in frames() if x.f_code.co_name == "train_step")
    return (owner for owner in owners if isinstance(owner, keras.Model))


def main_thread_call(module: str) -> Any:
    """The concrete function that the main thread is running, or `module` if it is in that one."""
    for frame in frames(sys._current_frames().get(threading.main_thread().ident or 0)):
        name = str(frame.f_globals.get("__name__"))
        if name == module:
            return module
        if name.startswith("tensorflow.") and "self" in frame.f_code.co_varnames:
            owner = frame.f_locals.get("self")
            if isinstance(owner, tf.types.experimental.ConcreteFunction):
                return owner
    return None
