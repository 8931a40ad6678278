"""Running code around a method of one of Keras's classes, which have no hooks for that."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

# Takes the original method, and then its arguments.
Around = Callable[..., Any]


def wrap(owner: type, name: str, around: Around) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs)

    setattr(owner, name, _never_converted(wrapper))


@contextlib.contextmanager
def wrapped(owner: type, name: str, around: Around) -> Iterator[None]:
    """As `wrap`, for this thread and until the block ends."""
    original, thread = vars(owner)[name], threading.get_ident()

    def here(method: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return method(*args, **kwargs)
        return around(method, *args, **kwargs)

    wrap(owner, name, here)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _never_converted(function: Any) -> Any:
    # `do_not_convert` would also switch AutoGraph off for the user's code inside the method.
    function.autograph_info__ = None
    return function
