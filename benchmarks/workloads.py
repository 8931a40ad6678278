"""The tables, batches and optimizer settings that every contender gets."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

LEARNING_RATE = 0.05
INITIAL_ACCUMULATOR = 0.1
EPSILON = 1e-7
BATCHES = 8

_POWER_LAW_EXPONENT = 1.05
_SCATTERING_PRIME = 2_654_435_761


@dataclasses.dataclass(frozen=True)
class TableShape:
    """A table, and the bags of the one feature that uses it."""

    name: str
    rows: int
    width: int
    shortest_bag: int = 1
    longest_bag: int = 1
    power_law: bool = False

    @property
    def mean_bag(self) -> float:
        return (self.shortest_bag + self.longest_bag) / 2


class Bags(NamedTuple):
    """Bag `i` holds `ids[offsets[i]:offsets[i + 1]]`."""

    ids: np.ndarray
    offsets: np.ndarray


@dataclasses.dataclass(frozen=True)
class Workload:
    """Global batches, each with one `Bags` per table, and the gradient of each table's output."""

    tables: list[TableShape]
    batches: list[list[Bags]]
    upstream: list[np.ndarray]

    @property
    def batch_size(self) -> int:
        return len(self.upstream[0])

    def part(self, rank: int, ranks: int) -> "Workload":
        """One rank's examples. Ranks average their gradients, so theirs are scaled to match."""
        start, stop = self.batch_size * rank // ranks, self.batch_size * (rank + 1) // ranks
        batches = [
            [
                Bags(
                    ids[offsets[start] : offsets[stop]], offsets[start : stop + 1] - offsets[start]
                )
                for ids, offsets in batch
            ]
            for batch in self.batches
        ]
        return Workload(self.tables, batches, [each[start:stop] * ranks for each in self.upstream])

    def save(self, path: Path) -> None:
        """Workers load this file, since NumPy's random streams differ between its versions."""
        with open(path, "wb") as file:
            np.save(file, json.dumps([dataclasses.asdict(table) for table in self.tables]))
            for batch in self.batches:
                for ids, offsets in batch:
                    np.save(file, ids)
                    np.save(file, offsets)
            for gradient in self.upstream:
                np.save(file, gradient)

    @classmethod
    def load(cls, path: str) -> "Workload":
        with open(path, "rb") as file:
            tables = [TableShape(**fields) for fields in json.loads(np.load(file).item())]
            batches = [[Bags(np.load(file), np.load(file)) for _ in tables] for _ in range(BATCHES)]
            return cls(tables, batches, [np.load(file) for _ in tables])


def generate(tables: Sequence[TableShape], batch_size: int) -> Workload:
    random = np.random.default_rng(0)
    batches = [[_draw(table, batch_size, random) for table in tables] for _ in range(BATCHES)]
    upstream = [
        0.1 * random.standard_normal((batch_size, table.width), np.float32) for table in tables
    ]
    return Workload(list(tables), batches, upstream)


def _draw(table: TableShape, batch_size: int, random: np.random.Generator) -> Bags:
    lengths = random.integers(table.shortest_bag, table.longest_bag + 1, batch_size)
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    if not table.power_law:
        return Bags(random.integers(0, table.rows, offsets[-1]), offsets)
    popularity = random.zipf(_POWER_LAW_EXPONENT, offsets[-1]) % table.rows
    return Bags(popularity * _SCATTERING_PRIME % table.rows, offsets)


# Each table is (rows, width, shortest bag, longest bag, whether ids follow the power law).
_SMALL_TABLES = [
    (1_100, 16, 1, int(h), False) for h in np.random.default_rng(0).integers(1, 100, 26)
]
_MIXED_TABLES = [
    (3, 4, 1, 1, False),
    (24, 8, 1, 1, False),
    (300, 8, 0, 6, True),
    (1_500, 12, 1, 1, True),
    (7_000, 20, 1, 40, True),
    (20_000, 32, 5, 5, False),
    (60_000, 128, 1, 1, True),
    (150_000, 24, 0, 12, True),
    (400_000, 100, 1, 8, True),
    (1_000_000, 48, 1, 60, True),
    (2_000_000, 64, 1, 1, False),
    (10_000_000, 4, 10, 90, False),
]
_SHAPES = {
    "small-tables": (1_024, _SMALL_TABLES),
    "one-hot": (4_096, [(1_000_000, 32, 1, 1, True)] * 26),
    "multi-hot": (2_048, [(1_000_000, 64, 20, 20, True)] * 8),
    "wide": (1_024, [(100_000_000, 1, 100, 100, False)]),
    "mixed": (2_048, _MIXED_TABLES),
}
WORKLOADS = tuple(_SHAPES)


def named(name: str, scale: float = 1.0) -> Workload:
    """One of `WORKLOADS`, with `scale` times its rows and its batch."""
    batch_size, shapes = _SHAPES[name]
    tables = [
        TableShape(f"table_{index}", scaled(rows, scale), width, shortest, longest, power_law)
        for index, (rows, width, shortest, longest, power_law) in enumerate(shapes)
    ]
    return generate(tables, scaled(batch_size, scale))


def scaled(count: int, scale: float) -> int:
    """Shrinks a count for a trial run. The result is even, so two ranks get equal batches."""
    return count if scale == 1 else 2 * max(2, round(count * scale / 2))
