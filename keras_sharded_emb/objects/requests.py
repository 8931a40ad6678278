"""Running requests beside the caller, and telling them to stop trying."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")
Item = TypeVar("Item")

REQUESTS_AT_ONCE = 8

_threads = ThreadPoolExecutor(REQUESTS_AT_ONCE, "keras_sharded_emb objects")
_own = threading.local()


class Pending(Generic[Result]):
    """Work that has been started. It must not wait for other such work."""

    def __init__(self, work: Callable[..., Result], *arguments: Any) -> None:
        self._unwanted = unwanted = threading.Event()

        def run() -> Result:
            with _giving_up_on(unwanted):
                return work(*arguments)

        try:
            self._future = _threads.submit(run)
        except RuntimeError:
            # A background save may outlast the main thread, and then gets no other.
            self._future = Future()
            self._future.set_result(run())

    def result(self) -> Result:
        return self._future.result()

    def cancel(self) -> None:
        self._unwanted.set()
        self._future.cancel()

    def wait(self) -> None:
        if not self._future.cancelled():
            self._future.exception()


def for_each(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    started = [Pending(work, item) for item in items]
    try:
        return [each.result() for each in started]
    finally:
        settle(started)


def settle(started: list[Pending[Any]]) -> None:
    """Returns once none of them can still write."""
    for each in started:
        each.cancel()
    for each in started:
        each.wait()


def impatiently() -> contextlib.AbstractContextManager[None]:
    """For requests that are not worth waiting for, such as cleaning up after Ctrl-C."""
    (already := threading.Event()).set()
    return _giving_up_on(already)


def pause(seconds: float) -> bool:
    """Waits before another try. Returns False at once if none is wanted."""
    return not getattr(_own, "unwanted", threading.Event()).wait(seconds)


@contextlib.contextmanager
def _giving_up_on(unwanted: threading.Event) -> Iterator[None]:
    earlier, _own.unwanted = getattr(_own, "unwanted", threading.Event()), unwanted
    try:
        yield
    finally:
        _own.unwanted = earlier
