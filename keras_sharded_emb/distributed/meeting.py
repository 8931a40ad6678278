"""Agreement between ranks outside a step. Every meeting names its purpose, so that ranks which
are in different calls find out at once."""

import builtins
import contextlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_sharded_emb.distributed import faults, job

BYTES_PER_MESSAGE = 64 << 20


def meet(purpose: str, value: Any = None) -> list[Any]:
    """Returns each rank's JSON value, once all have come for the same `purpose`."""
    line = json.dumps([purpose, value]).encode() + b"\n"
    if job.size() > 1:
        with faults.waiting(purpose), _on_the_host():
            gathered = job.current().horovod.allgather(tf.constant(np.frombuffer(line, np.uint8)))
        line = gathered.numpy().tobytes()
    purposes, values = zip(*map(json.loads, line.splitlines()), strict=True)
    for rank, other in enumerate(purposes):
        if other != purposes[0]:
            raise RuntimeError(
                f"Rank 0 is in {purposes[0]}, but rank {rank} is in {other}. The job cannot go on: "
                f"every rank must call {purposes[0]}, and every rank must call {other}, in the "
                "same order. Do not put them under `if rank() == 0`."
            )
    return list(values)


@contextlib.contextmanager
def together(purpose: str) -> Iterator[None]:
    """Runs local work and then meets. A failure on any rank is raised on all."""
    try:
        yield
    except Exception as error:
        meet(purpose, describe_failure(error))
        raise
    raise_first_failure(meet(purpose))


def describe_failure(error: Exception) -> list[str]:
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    return [kind.__name__, str(error)]


def raise_first_failure(failures: list[list[str] | None]) -> None:
    """Raises another rank's `describe_failure` here, as the same built-in type if possible."""
    for rank, failure in enumerate(failures):
        if failure is not None:
            name, message = failure[0], f"On rank {rank}: {failure[1]}"
            plain = name != "Exception" and not name.startswith(("Unicode", "Stop", "ExceptionG"))
            raise (getattr(builtins, name) if plain else RuntimeError)(message)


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
