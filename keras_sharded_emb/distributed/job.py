"""Joining the Horovod job, or running alone."""

import contextlib
import importlib.util
import json
import math
import os
import socket
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keras_sharded_emb.distributed import faults, threads

TIMEOUT_VARIABLE = "KERAS_SHARDED_EMB_TIMEOUT"
DEFAULT_TIMEOUT_SECONDS = 600.0
# Where horovodrun, Open MPI, MPICH, MVAPICH and srun say how many ranks they started.
SIZE_VARIABLES = (
    "HOROVOD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
)
# Milliseconds between the rounds of Horovod's thread; docs/performance.md has the trade.
CYCLE_TIME = "0.5"


@dataclass(frozen=True)
class Job:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    horovod: Any = None


_job: Job | None = None
_on_joining: list[Callable[[], None]] = []


def init(*, timeout: float | None = None) -> None:
    """Joins the Horovod job if a launcher started this process, and otherwise runs alone.

    Call it first, on every rank. It pins the rank's GPU and shares the host's cores among its
    ranks, unless you have chosen already. It is safe to call twice, or after `hvd.init()`.

    Args:
        timeout: Seconds that a rank waits for the others before it ends the job. The default is
            `KERAS_SHARDED_EMB_TIMEOUT`, or else 600.
    """
    global _job
    if timeout is not None or _job is None:
        faults.set_timeout(_checked_timeout(timeout))
    if _job is not None:
        return
    launched = _launched_ranks()
    imported = sys.modules.get("horovod.tensorflow")
    if launched == 1 and not (imported and imported.is_initialized() and imported.size() > 1):
        _job = Job()
        return
    horovod = _start_horovod(launched)
    _job = Job(horovod.rank(), horovod.size(), horovod.local_rank(), horovod.local_size(), horovod)
    from keras_sharded_emb.distributed.stalls import watch_custom_loops

    faults.end_job_on_exception(_job.rank, _job.size, horovod.shutdown, watch_custom_loops)
    _share_the_host(_job)
    for action in _on_joining:
        action()


def on_joining(action: Callable[[], None]) -> None:
    """Runs `action` once this process is one of several ranks."""
    if _job is None:
        _on_joining.append(action)
    elif _job.size > 1:
        action()


def current() -> Job:
    init()
    assert _job is not None
    return _job


def rank() -> int:
    """Returns this process's number, from 0 to `size() - 1`. Any rank may call it alone."""
    return current().rank


def size() -> int:
    """Returns the number of ranks: 1 without a launcher. Any rank may call it alone."""
    return current().size


def _launched_ranks() -> int:
    for name in SIZE_VARIABLES:
        given = os.environ.get(name, "").strip()
        if given.isdecimal() and int(given) > 0:
            return int(given)
        if given:
            raise ValueError(f"{name} is {given!r}. Unset it, or give the number of ranks.")
    return 1


def _checked_timeout(timeout: float | None) -> float:
    given = (
        os.environ.get(TIMEOUT_VARIABLE, DEFAULT_TIMEOUT_SECONDS) if timeout is None else timeout
    )
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(given) < math.inf:
            return float(given)
    raise ValueError(
        f"The timeout is {given!r}. Give timeout or {TIMEOUT_VARIABLE} seconds above zero."
    )


def _start_horovod(launched: int) -> Any:
    import tensorflow as tf

    def refuse(problem: str) -> RuntimeError:
        return RuntimeError(
            f"This job was started on {launched} ranks, but {problem}, so they could not "
            "synchronise. Run `keras-sharded-emb install-horovod` on every host. If the processes "
            "are meant to be independent, set HOROVOD_SIZE=1."
        )

    found = importlib.util.find_spec("horovod")
    if found is None or found.origin is None:
        raise refuse("Horovod is not installed")
    # Loading a library built for another TensorFlow can crash the process, so look first.
    metadata = Path(found.origin).with_name("metadata.json")
    built_for = json.loads(metadata.read_text()).get("tensorflow") if metadata.exists() else None
    if built_for not in (None, tf.__version__):
        raise refuse(f"Horovod was built for TensorFlow {built_for} and this is {tf.__version__}")

    os.environ.setdefault("HOROVOD_CYCLE_TIME", CYCLE_TIME)
    # Under MPI, Horovod warns of the missing ranks by number. Let it do so before the timeout.
    warn_after = max(1, min(60, int(faults.timeout()) // 4))
    os.environ.setdefault("HOROVOD_STALL_CHECK_TIME_SECONDS", str(warn_after))
    _warn_of_a_loopback_name()
    try:
        import horovod.tensorflow as horovod

        with threads.starting_horovod():
            horovod.init()
    except Exception as error:
        raise refuse(f"Horovod does not start ({error})") from error
    if horovod.size() == 1:
        raise refuse("Horovod sees only this one (was it built without this MPI?)")
    return horovod


def _warn_of_a_loopback_name() -> None:
    """Gloo also listens where the host's name points, whatever interface was chosen."""
    launcher = os.environ.get("HOROVOD_GLOO_RENDEZVOUS_ADDR", "127.0.0.1")
    one_host = os.environ.get("HOROVOD_SIZE") == os.environ.get("HOROVOD_LOCAL_SIZE")
    if one_host or launcher.startswith("127."):
        return
    with contextlib.suppress(OSError):
        name = socket.gethostname()
        if (address := socket.gethostbyname(name)).startswith("127."):
            warnings.warn(
                f"The name of this host, {name}, resolves to {address}, where other hosts cannot "
                "reach it, so Gloo will fail to connect. In /etc/hosts, give that name the "
                "host's network address.",
                stacklevel=1,
            )


def _share_the_host(job: Job) -> None:
    import tensorflow as tf

    cores = max(1, (os.cpu_count() or 1) // job.local_size)
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    threading = tf.config.threading
    # TensorFlow refuses these once it has run an op, and then its earlier choice stands.
    with contextlib.suppress(RuntimeError):
        gpus = tf.config.list_physical_devices("GPU")
        if len(gpus) > 1 and tf.config.get_visible_devices("GPU") == gpus:
            tf.config.set_visible_devices(gpus[job.local_rank % len(gpus)], "GPU")
        if not (
            threading.get_intra_op_parallelism_threads() or os.getenv("TF_NUM_INTRAOP_THREADS")
        ):
            threading.set_intra_op_parallelism_threads(cores)
        if not (
            threading.get_inter_op_parallelism_threads() or os.getenv("TF_NUM_INTEROP_THREADS")
        ):
            threading.set_inter_op_parallelism_threads(cores)
