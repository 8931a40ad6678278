"""Holding Ctrl-C back while the main thread deals with helper threads."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Raises KeyboardInterrupt after the block instead of in it. A second Ctrl-C does not wait.

    Inside `threading` or a pool it can leave a lock held or a thread unknown, and the process then
    never ends.
    """
    usual, is_pressed = signal.default_int_handler, False
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not usual:
        yield
        return

    def note(*_: object) -> None:
        nonlocal is_pressed
        is_pressed = True
        signal.signal(signal.SIGINT, usual)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if is_pressed:
            raise KeyboardInterrupt
