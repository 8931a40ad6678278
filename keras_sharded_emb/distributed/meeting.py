"""Agreement between ranks outside a step. Every meeting names its purpose, so that ranks which
are in different calls find out at once."""

import builtins
import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from keras_sharded_emb.distributed import faults, job
from keras_sharded_emb.distributed.faults import RankLostError

Failure = TypeVar("Failure", bound=BaseException)

BYTES_PER_MESSAGE = 64 << 20
# The purpose of a rank that comes only to tell of its error. It fits any meeting.
FAILED = "a failure"
# On an exception that every rank has heard of.
SHARED = "_known_to_all_ranks"


def meet(purpose: str, value: Any = None) -> list[Any]:
    """Returns each rank's JSON value, once all have come for the same `purpose`."""
    purposes, values = _exchange(purpose, value)
    pairs = zip(purposes, values, strict=True)
    raise_first_failure([told if other == FAILED else None for other, told in pairs])
    for rank, other in enumerate(purposes):
        if other != purposes[0]:
            raise shared(
                RuntimeError(
                    f"Rank 0 is in {purposes[0]}, but rank {rank} is in {other}. The job cannot "
                    f"go on: every rank must call {purposes[0]}, and every rank must call {other}, "
                    "in the same order. Do not put them under `if rank() == 0`."
                )
            )
    return list(values)


def _exchange(purpose: str, value: Any) -> tuple[Any, ...]:
    line = json.dumps([purpose, value]).encode() + b"\n"
    if job.size() > 1:
        with _after_a_failed_op(), faults.waiting(purpose), _on_the_host():
            gathered = job.current().horovod.allgather(tf.constant(np.frombuffer(line, np.uint8)))
        line = gathered.numpy().tobytes()
    return tuple(zip(*map(json.loads, line.splitlines()), strict=True))


@contextlib.contextmanager
def _after_a_failed_op() -> Iterator[None]:
    """A custom loop may come here from `finally`, with the others stuck in the step that failed."""
    error = sys.exc_info()[1]
    failed = isinstance(error, tf.errors.OpError) and not hasattr(error, SHARED)
    if error is None or not failed or isinstance(error, tf.errors.OutOfRangeError):
        yield
        return
    with faults.announcing(shared(error)):
        yield


@contextlib.contextmanager
def together(purpose: str) -> Iterator[None]:
    """Runs local work and then meets. A failure on any rank is raised on all."""
    try:
        yield
    except Exception as error:
        meet(purpose, describe_failure(shared(error)))
        raise
    raise_first_failure(meet(purpose))


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Surrounds collective work. An error leaves it only once the other ranks know of it.

    If they cannot be told, since they wait inside a step, the job ends with that error. Otherwise
    a `finally` clause with a collective call would hide it until the timeout.
    """
    try:
        yield
    except Exception as error:
        if job.size() > 1 and not (hasattr(error, SHARED) or isinstance(error, RankLostError)):
            # If the others have left, this error is still the one to report.
            with faults.announcing(shared(error)), contextlib.suppress(Exception):
                _exchange(FAILED, describe_failure(error))
        raise


def shared(error: Failure) -> Failure:
    """Marks an error that every rank raises, or has been told of."""
    setattr(error, SHARED, True)
    return error


def describe_failure(error: Exception) -> list[str]:
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    return [kind.__name__, str(error)]


def raise_first_failure(failures: list[list[str] | None]) -> None:
    """Raises another rank's `describe_failure` here, as the same built-in type if possible."""
    for rank, failure in enumerate(failures):
        if failure is not None:
            name, message = failure[0], f"On rank {rank}: {failure[1]}"
            plain = name != "Exception" and not name.startswith(("Unicode", "Stop", "ExceptionG"))
            raise shared((getattr(builtins, name) if plain else RuntimeError)(message))


def gather_arrays(purpose: str, array: np.ndarray) -> list[np.ndarray]:
    """Returns each rank's array. They may differ in their first dimension."""
    lengths = meet(purpose, len(array))
    if job.size() == 1 or not sum(lengths):
        return [array] * job.size()
    with faults.waiting(purpose), _on_the_host():
        joined = job.current().horovod.allgather(tf.constant(array)).numpy()
    return np.split(joined, np.cumsum(lengths)[:-1])


def broadcast_arrays(purpose: str, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Returns rank 0's arrays. The caller has checked that the shapes and types agree."""
    packed = np.frombuffer(b"".join(array.tobytes() for array in arrays), np.uint8).copy()
    for start in range(0, len(packed) if job.size() > 1 else 0, BYTES_PER_MESSAGE):
        part = packed[start : start + BYTES_PER_MESSAGE]
        with faults.waiting(purpose), _on_the_host():
            part[:] = job.current().horovod.broadcast(tf.constant(part), 0).numpy()
    ends = np.cumsum([array.nbytes for array in arrays], dtype=np.int64)
    return [
        packed[end - array.nbytes : end].copy().view(array.dtype).reshape(array.shape)
        for array, end in zip(arrays, ends, strict=True)
    ]


@contextlib.contextmanager
def _on_the_host() -> Iterator[None]:
    # A meeting happens now, even if a layer is being built inside a trace.
    now = contextlib.nullcontext() if tf.executing_eagerly() else tf.init_scope()
    with now, tf.device("/CPU:0"):
        yield
