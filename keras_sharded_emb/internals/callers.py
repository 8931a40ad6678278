"""Who is calling, where the arguments of a call do not tell."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

import keras

EACH_TIME_STEP = keras.layers.TimeDistributed.call.__code__


def frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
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
