"""Times contenders against each other in heats: rounds in which each has the cores in turn."""

import concurrent.futures
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from benchmarks.harness.launch import Launch
from benchmarks.harness.workers import Pool, Worker, WorkerError
from benchmarks.workloads import BATCHES

_TURN_SECONDS = 0.3
_SLOW_STEP_SECONDS = 0.5
_ROUNDS_WHEN_SLOW = 3
_TRIALS = 3
_MOVEMENT_TOLERANCE = 0.02


@dataclasses.dataclass(frozen=True)
class Entry:
    """A contender: its class in `benchmarks.contenders` as "module:Class", and its arguments."""

    factory: str
    launch: Launch = dataclasses.field(default_factory=Launch)
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def using(self, **options: Any) -> "Entry":
        return dataclasses.replace(self, options={**self.options, **options})


@dataclasses.dataclass
class Measurement:
    """One contender in one heat. Traffic is the sum over ranks; memory is listed by rank."""

    milliseconds: list[float]
    peak_bytes: list[int]
    idle_bytes: list[int]
    bytes_per_step: float
    collectives_per_step: float
    configuration: str | None
    tried_milliseconds: dict[str, float]
    largest_error: float | None

    @property
    def median(self) -> float:
        return float(np.median(self.milliseconds))


class _Runner:
    """A built contender in its worker."""

    def __init__(self, entry: Entry, worker: Worker) -> None:
        self.entry, self.worker = entry, worker
        self.configuration: str | None = None
        self.tried: dict[str, float] = {}
        self.checked: dict[str, Any] = {}
        self.step_seconds = 0.0

    def build(self) -> None:
        self.worker.call("build", self.entry.factory, self.entry.options)

    def tune(self) -> None:
        configurations = self.worker.call("configurations")[0]
        # In turns, so that a slow moment of the machine cannot rule a setting out.
        for configuration in configurations * _TRIALS:
            self.worker.call("configure", configuration)
            self.step_seconds = self._time(2)[-1]
            median = float(np.median(self._time(max(2, self._steps())))) * 1e3
            self.tried[configuration] = min(median, self.tried.get(configuration, median))
        if self.tried:
            self.configuration = min(self.tried, key=self.tried.__getitem__)
            self.worker.call("configure", self.configuration)

    def check_and_warm_up(self) -> None:
        self.checked = self.worker.call("check")[0]
        self.step_seconds = self._time(1)[0]
        if self.step_seconds < _SLOW_STEP_SECONDS or not self.checked:
            self.step_seconds = min(self._time(BATCHES))
        if self.step_seconds < _SLOW_STEP_SECONDS:
            # Only a turn leaves out the set-up of `fit`, which dwarfs a few small steps.
            self.step_seconds = float(np.median(self.turn()))

    def turn(self) -> list[float]:
        return self._seconds("turn", self._steps(), self.step_seconds < _SLOW_STEP_SECONDS)

    def _steps(self) -> int:
        return max(1, round(_TURN_SECONDS / self.step_seconds))

    def _time(self, steps: int) -> list[float]:
        return self._seconds("time", steps)

    def _seconds(self, method: str, *arguments: Any) -> list[float]:
        seconds: list[float] = np.mean(self.worker.call(method, *arguments), axis=0).tolist()
        return seconds

    def summarize(self, seconds: list[float]) -> Measurement:
        sent = {"bytes": 0.0, "collectives": 0.0}
        if self.entry.launch.ranks > 1:
            before = self.worker.call("traffic")
            self._time(BATCHES)
            after = self.worker.call("traffic")
            for key in sent:
                totals = [sum(rank[key] for rank in ranks) for ranks in (before, after)]
                sent[key] = (totals[1] - totals[0]) / BATCHES
        memory = self.worker.call("memory")
        return Measurement(
            milliseconds=[round(each * 1e3, 3) for each in seconds],
            peak_bytes=[rank["peak"] for rank in memory],
            idle_bytes=[rank["idle"] for rank in memory],
            bytes_per_step=sent["bytes"],
            collectives_per_step=sent["collectives"] / self.entry.launch.ranks,
            configuration=self.configuration,
            tried_milliseconds=self.tried,
            largest_error=self.checked.get("largest_error"),
        )


class Track:
    """Runs heats. A contender that is in consecutive heats is built once."""

    def __init__(self, pool: Pool, rounds: int) -> None:
        self._pool, self._rounds = pool, rounds
        self._runners: dict[str, _Runner] = {}

    def run(self, entries: Mapping[str, Entry]) -> dict[str, Measurement]:
        self._admit(entries)
        runners = {name: self._runners[name] for name in entries}
        slow = any(runner.step_seconds >= _SLOW_STEP_SECONDS for runner in runners.values())
        seconds: dict[str, list[float]] = {name: [] for name in runners}
        order = list(runners)
        for _ in range(min(self._rounds, _ROUNDS_WHEN_SLOW) if slow else self._rounds):
            for name in order:
                seconds[name] += runners[name].turn()
            order.reverse()
        return {name: runner.summarize(seconds[name]) for name, runner in runners.items()}

    def abandon(self) -> None:
        """Ends the workers of a heat that failed, since their ranks may be out of step."""
        while self._runners:
            self._pool.discard(self._runners.popitem()[1].worker)

    def _admit(self, entries: Mapping[str, Entry]) -> None:
        for name, runner in list(self._runners.items()):
            if entries.get(name) != runner.entry:
                self._pool.give_back(runner.worker)
                del self._runners[name]
        new = {
            name: _Runner(entry, self._pool.take(entry.launch))
            for name, entry in entries.items()
            if name not in self._runners
        }
        self._runners.update(new)
        _together(_Runner.build, new.values())
        for runner in new.values():
            runner.tune()
        _together(_Runner.check_and_warm_up, new.values())
        _compare_movements([runner.checked for runner in self._runners.values()])


def _together(action: Callable[[_Runner], None], runners: Iterable[_Runner]) -> None:
    executor = concurrent.futures.ThreadPoolExecutor()
    try:
        futures = [executor.submit(action, runner) for runner in runners]
        concurrent.futures.wait(futures)
        for future in futures:
            future.result()
    finally:
        # After an interrupt the threads end only once the pool has closed their workers.
        executor.shutdown(wait=False)


def _compare_movements(checks: list[dict[str, Any]]) -> None:
    """Whole models have no NumPy reference: their weights must move as each other's do."""
    models = [check for check in checks if "movements" in check]
    for other in models[1:]:
        errors = {
            name: np.linalg.norm(np.subtract(moved, other["movements"][name]))
            / np.linalg.norm(moved)
            for name, moved in models[0]["movements"].items()
        }
        for name, error in errors.items():
            if not error <= other.get("tolerance", _MOVEMENT_TOLERANCE):
                raise WorkerError("Mismatch", f"The updates of {name} differ by {error:.2%}.")
        models[0]["largest_error"] = other["largest_error"] = float(max(errors.values()))
