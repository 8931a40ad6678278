"""The form of a case, and the list of all cases."""

import dataclasses
import importlib
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

from benchmarks.harness.workers import Pool
from benchmarks.wide.timing import Timing

GROUPS = (
    "layers",
    "rows",
    "training",
    "models",
    "ranks",
    "retrieval",
    "saving",
    "serving",
    "commands",
    "readers",
)


@dataclasses.dataclass(frozen=True)
class Bench:
    """What a case may use: an empty folder, and workers for the peers in other environments."""

    folder: Path
    pool: Pool


Measure: TypeAlias = Callable[[int, Bench], Timing]


@dataclasses.dataclass(frozen=True)
class Case:
    """One operation beside its peer.

    Attributes:
        name: The group and the function, as in "rows.read_fixed".
        covers: The public names and commands that it times.
        peer: What it is compared with.
        sizes: A small and a large size, in `unit`.
        ranks: How many ranks call `measure`.
        measure: Sets both up at a size, compares their results, and times them.
    """

    name: str
    covers: Sequence[str]
    peer: str
    sizes: Sequence[int]
    unit: str
    ranks: int
    measure: Measure

    def run(self, size: int, pool: Pool) -> Timing:
        with tempfile.TemporaryDirectory() as folder:
            return self.measure(size, Bench(Path(folder), pool))


_CASES: dict[str, Case] = {}


def case(
    *covers: str, peer: str, sizes: Sequence[int], unit: str, ranks: int = 1
) -> Callable[[Measure], Measure]:
    """Declares a function as the `measure` of a `Case`."""

    def declare(measure: Measure) -> Measure:
        name = f"{measure.__module__.rpartition('.')[2]}.{measure.__name__}"
        _CASES[name] = Case(name, covers, peer, sizes, unit, ranks, measure)
        return measure

    return declare


def all_cases() -> dict[str, Case]:
    for group in GROUPS:
        importlib.import_module(f"benchmarks.wide.{group}")
    return _CASES
