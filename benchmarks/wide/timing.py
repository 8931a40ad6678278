"""Times two calls in turns, once their results have been found equal."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np

import keras_sharded_emb as kse

Call: TypeAlias = Callable[[], Any]

_TURN_SECONDS = 0.02
_SLOW_ROUND_SECONDS = 0.2
_ROUNDS = 7
_ROUNDS_WHEN_SLOW = 3


class Timing(NamedTuple):
    """The median seconds of our call, and of the peer's."""

    ours: float
    peer: float

    @property
    def gap(self) -> float:
        return self.ours / self.peer


def assert_close(ours: Any, theirs: Any) -> None:
    """Raises unless two arrays, or two structures of them, are equal up to rounding."""
    for found, expected in zip(keras.tree.flatten(ours), keras.tree.flatten(theirs), strict=True):
        if np.asarray(expected).dtype.kind == "f":
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
        else:
            np.testing.assert_array_equal(found, expected)


def race(
    ours: Call,
    peer: Call,
    *,
    check: Callable[[Any, Any], None] = assert_close,
    prepare: Call | None = None,
) -> Timing:
    """Calls each once, checks what they return, and then times them in turns.

    Args:
        check: Gets the two results, and raises if they disagree.
        prepare: Runs untimed before each pair of calls, to undo what the last pair did.
    """
    if prepare:
        prepare()
    check(ours(), peer())
    if prepare:
        return in_turns(lambda: seconds_of(ours), lambda: seconds_of(peer), prepare)
    return in_turns(_turn_of(ours), _turn_of(peer))


def in_turns(
    ours: Callable[[], float], peer: Callable[[], float], prepare: Call | None = None
) -> Timing:
    """Alternates two functions that each take a turn and return the seconds of one call in it."""
    seconds: dict[Callable[[], float], list[float]] = {ours: [], peer: []}
    order = [ours, peer]
    for finished in range(1, _ROUNDS + 1):
        start = time.perf_counter()
        if prepare:
            prepare()
        for turn in order:
            seconds[turn].append(turn())
        order.reverse()
        is_slow = _mean_over_ranks(time.perf_counter() - start) > _SLOW_ROUND_SECONDS
        if is_slow and finished >= _ROUNDS_WHEN_SLOW:
            break
    return Timing(statistics.median(seconds[ours]), statistics.median(seconds[peer]))


def seconds_of(call: Call, repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def _turn_of(call: Call) -> Callable[[], float]:
    """Returns a turn that repeats a quick call, as often as its last turn's time suggests."""
    last = _TURN_SECONDS

    def turn() -> float:
        nonlocal last
        last = _mean_over_ranks(seconds_of(call, max(1, round(_TURN_SECONDS / last))))
        return last

    return turn


def _mean_over_ranks(seconds: float) -> float:
    """Returns the same time on every rank, so that all make the same number of calls."""
    return float(kse.global_sum(seconds)) / kse.size()
