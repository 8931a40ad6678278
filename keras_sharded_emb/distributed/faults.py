"""Ending the whole job, with its cause, when one rank fails or stalls."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import TracebackType

from keras_sharded_emb.internals.horovod_state import is_shutdown, seconds_since_shutdown

# Long enough for ranks that fail together to print before the launcher stops them.
GRACE_SECONDS = 1.0
# Horovod never answers a collective that arrives just as it shuts down. This is how long a wait
# may outlast a shutdown, since a step can have local work after its last collective.
SHUTDOWN_SECONDS = 15.0
# How long a rank that has failed waits for the others to hear of it, or for its step to return.
FAILURE_SECONDS = 10.0
# How long an uncaught exception leaves a background save to commit.
FINISH_SECONDS = 20.0
CUSTOM_LOOP = "a sharded layer or its optimizer"

_timeout = 0.0
# By thread, since when and for what it waits. The innermost wait is last.
_waits: dict[int, list[tuple[float, str]]] = {}
_finishing: list[threading.Thread] = []
# The error that this rank is trying to tell the others, and since when.
_failures: list[tuple[float, BaseException]] = []
# For the traced step that is running, whether one of its ops has failed.
_steps: list[Callable[[], bool]] = []


class RankLostError(RuntimeError):
    """This rank did nothing wrong: another one is gone."""


def timeout() -> float:
    return _timeout


def set_timeout(seconds: float) -> None:
    global _timeout
    _timeout = seconds


def is_overdue(started: float) -> bool:
    waited = time.monotonic() - started
    return waited > _timeout or min(waited, seconds_since_shutdown()) > SHUTDOWN_SECONDS


def end_job_on_exception(
    rank: int,
    size: int,
    shut_down: Callable[[], None],
    watch_custom_loops: Callable[[Callable[[], None]], None],
) -> None:
    """Makes an uncaught exception, or too long a wait, end this process at once.

    A normal exit would run Horovod's shutdown, which under MPI waits for every other rank.
    """
    print_exception = sys.excepthook

    def print_failure(error: BaseException) -> None:
        # In one write, or mpirun mixes the tracebacks of ranks that fail together, word by word.
        lines = [f"Rank {rank} of {size} failed:\n", *traceback.format_exception(error)]
        sys.stderr.write("".join(lines))

    def report(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        try:
            if isinstance(error, RankLostError) or is_shutdown(error):
                message = error if isinstance(error, RankLostError) else _lost(CUSTOM_LOOP)
                print(f"Rank {rank} of {size} stops. {message}", file=sys.stderr)
            elif print_exception is sys.__excepthook__:
                print_failure(error)
            else:
                print(f"Rank {rank} of {size} failed:", file=sys.stderr)
                print_exception(kind, error, trace)
            for thread in _finishing:
                thread.join(FINISH_SECONDS)
        finally:
            _exit()

    def give_up(purpose: str = CUSTOM_LOOP) -> None:
        try:
            if seconds_since_shutdown() > SHUTDOWN_SECONDS:
                print(f"Rank {rank} of {size} stops. {_lost(purpose)}", file=sys.stderr)
                return
            print(
                f"Rank {rank} of {size} waited over {_timeout:g} seconds in {purpose}, so the job "
                f"ends. Another rank has stalled or skipped it: every rank must call {purpose}. If "
                "the wait was expected, raise kse.init(timeout=...) or KERAS_SHARDED_EMB_TIMEOUT.",
                file=sys.stderr,
            )
        finally:
            _exit()

    def watch() -> None:
        sound = time.monotonic()
        while True:
            time.sleep(0.5)
            for started, error in _failures[-1:]:
                if time.monotonic() - started > FAILURE_SECONDS:
                    print_failure(error)
                    _exit()
            if not any(has_failed() for has_failed in _steps[-1:]):
                sound = time.monotonic()
            elif time.monotonic() - sound > FAILURE_SECONDS:
                # This fails the collectives that the step waits for, so it returns its own error.
                threading.Thread(target=shut_down, daemon=True).start()
                _steps.clear()
            for started, purpose in [x for waits in list(_waits.values()) for x in waits[-1:]]:
                if is_overdue(started):
                    give_up(purpose)

    sys.excepthook = report
    for target in (watch, lambda: watch_custom_loops(give_up)):
        threading.Thread(target=target, name="keras_sharded_emb watchdog", daemon=True).start()


def finish_before_exit(thread: threading.Thread) -> None:
    _finishing[:] = [thread]


def is_waiting() -> bool:
    """Whether the main thread is."""
    return threading.main_thread().ident in _waits


@contextlib.contextmanager
def waiting(purpose: str) -> Iterator[None]:
    """Bounds the time of collective work, and explains a rank that vanishes during it."""
    waits = _waits.setdefault(threading.get_ident(), [])
    waits.append((time.monotonic(), purpose))
    try:
        yield
    except Exception as error:
        if is_shutdown(error):
            raise RankLostError(_lost(purpose)) from None
        raise
    finally:
        waits.pop()
        if not waits:
            del _waits[threading.get_ident()]


@contextlib.contextmanager
def announcing(error: BaseException) -> Iterator[None]:
    """Ends the job with `error` unless the block ends soon: the others may be stuck in a step."""
    _failures.append((time.monotonic(), error))
    try:
        yield
    finally:
        _failures.pop()


@contextlib.contextmanager
def watching_step(has_failed: Callable[[], bool]) -> Iterator[None]:
    """Ends the job if the step fails, and then cannot return because a collective is pending."""
    _steps.append(has_failed)
    try:
        yield
    finally:
        _steps.clear()


def _lost(purpose: str) -> str:
    return (
        f"Another rank ended, was killed or stalled while this one waited in {purpose}. Look for "
        f'"failed:" in the ranks\' output for the first cause. If there is none, remember that '
        f"every rank must call {purpose}: do not put it under `if rank() == 0`."
    )


def _exit() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    time.sleep(GRACE_SECONDS)
    os._exit(1)
