"""Times a few calls in turns."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

Result = TypeVar("Result")


def least_seconds(
    works: Sequence[Callable[[], Result]],
    check: Callable[[int, Result], None],
    turns: int,
) -> list[float]:
    """Returns each work's least time. `check(index, result)` follows each call, untimed."""
    least = [float("inf")] * len(works)
    for _ in range(turns):
        for index, work in enumerate(works):
            start = time.perf_counter()
            result = work()
            least[index] = min(least[index], time.perf_counter() - start)
            check(index, result)
    return least
