"""Seeing that a traced call has failed before it returns.

A call returns only once all its ops have, and Horovod's ignore cancellation. So an error can stay
hidden behind a collective that the other ranks will never join.
"""

from collections.abc import Callable
from typing import Any

from tensorflow.python.eager.cancellation import CancellationManager


class WatchedCall:
    """One call of a concrete function, which other threads may ask about."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._manager = CancellationManager()
        self.run = self._manager.get_cancelable_function(function)

    def has_failed(self) -> bool:
        return bool(self._manager.is_cancelled)
