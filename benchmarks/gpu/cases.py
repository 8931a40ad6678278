"""Random tables, bags and gradients, each in NumPy and on the device."""

import itertools
from typing import NamedTuple

import numpy as np

from benchmarks.gpu import answers, interface
from benchmarks.gpu.trial import Trial

# Below a warp, across it and several times it, with and without vector loads.
WIDTHS = (1, 3, 4, 8, 20, 33, 64, 100, 128, 131, 260)
BAG_KINDS = ("single", "ragged", "hot")


def draw_values(trial: Trial, shape: tuple[int, int], exact: bool) -> np.ndarray:
    """`exact` ones add up without rounding in any order, so one lost term of a million shows."""
    if exact:
        return trial.random.integers(-4, 5, shape) / 4
    return trial.random.standard_normal(shape, np.float32).astype(np.float64)


def id_count(trial: Trial, width: int) -> int:
    """Fewer for wide rows, which keeps NumPy's share of the time even."""
    return trial.size * 16 // max(width, 16)


def encoded(values: np.ndarray, held_as: str) -> np.ndarray:
    """For values that the format can hold."""
    if held_as == "bfloat16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(held_as)


def decoded(held: np.ndarray) -> np.ndarray:
    if held.dtype == np.uint16:
        held = (held.astype(np.uint32) << 16).view(np.float32)
    return held.astype(np.float64)


class Matrix:
    """A table's rows, or one of its slots."""

    def __init__(
        self,
        trial: Trial,
        values: np.ndarray,
        held_as: str = "float32",
        shards: int = 1,
        aligned: bool = True,
    ) -> None:
        self.trial, self.held_as = trial, held_as
        self.values = answers.nearest(values, held_as)
        self.limit, self.width = values.shape
        self.label = f"{held_as}, width {self.width}, {shards} shards" + ", unaligned" * (
            not aligned
        )
        held = encoded(self.values, held_as)
        # One unaligned shard must be enough to turn vector loads off.
        self.shards = [
            trial.put(held[i::shards], aligned=aligned or i < shards - 1) for i in range(shards)
        ]
        self.struct = interface.rows_at(
            [x.at for x in self.shards], self.width, self.limit, held_as
        )

    def read(self) -> np.ndarray:
        values = np.empty_like(self.values)
        for i, shard in enumerate(self.shards):
            values[i :: len(self.shards)] = decoded(self.trial.get(shard))
        return values


class Feature:
    """Bags of ids. Without `lengths`, each has one."""

    def __init__(
        self,
        trial: Trial,
        ids: np.ndarray,
        lengths: np.ndarray | None = None,
        weights: np.ndarray | None = None,
    ) -> None:
        self.ids, self.has_splits, self.has_weights = ids, lengths is not None, weights is not None
        lengths = np.ones_like(ids) if lengths is None else lengths
        self.weights = np.ones(len(ids)) if weights is None else weights
        self.count = len(lengths)
        self.splits = np.concatenate([[0], np.cumsum(lengths)])
        self.bag_numbers = np.repeat(np.arange(self.count), lengths)
        self.struct = interface.Bags(
            trial.put(ids).at,
            trial.put(self.splits).at if self.has_splits else None,
            trial.put(weights, np.float32).at if self.has_weights else None,
            len(ids),
            self.count,
        )


def draw_feature(
    trial: Trial, kind: str, count: int, choices: np.ndarray, weighted: bool, exact: bool = True
) -> Feature:
    """About `count` of the `choices`, in bags of one of `BAG_KINDS`, or "long", or "empty"."""
    random = trial.random
    lengths = {
        "single": None,
        "ragged": random.integers(0, 9, count // 4),
        # Around the sizes of the blocks that the core sums beforehand.
        "hot": random.choice([0, 1, 31, 32, 33, 64, 95, 1024, 1100], count // 260 + 2),
        "long": np.array([0, 5, count, 0, 70, 0]),
        "empty": np.zeros(3, np.int64),
    }[kind]
    ids = random.choice(choices, count if lengths is None else lengths.sum())
    if share := {"hot": 0.6, "long": 0.97}.get(kind):
        ids = np.where(random.random(len(ids)) < share, random.choice(choices[choices != -1]), ids)
    weights = random.choice([-1, 0.5, 1, 2], len(ids))
    if not exact:
        weights = draw_values(trial, (len(ids), 1), exact)[:, 0]
    return Feature(trial, ids, lengths, weights if weighted else None)


def with_gaps(limit: int) -> np.ndarray:
    """Every address, and some negative ones."""
    return np.concatenate([np.arange(limit), [-1] * (limit // 20), [-2, -(2**40)]]).astype(np.int64)


class Gradient(NamedTuple):
    feature: Feature
    values: np.ndarray

    def struct(
        self, trial: Trial, table: int, row_ids: np.ndarray | None = None, aligned: bool = True
    ) -> interface.Gradient:
        values = trial.put(self.values, np.float32, aligned)
        ids = None if row_ids is None else trial.put(row_ids).at
        return interface.Gradient(self.feature.struct, values.at, table, ids)


def draw_gradients(
    trial: Trial, number: int, width: int, count: int, limit: int, exact: bool
) -> list[Gradient]:
    """One or two, whose kinds of bags and weights go by the table's number."""
    kinds = itertools.islice(itertools.cycle(BAG_KINDS), number, number + 1 + number % 2)
    features = [
        draw_feature(trial, kind, count, with_gaps(limit), (number // 2 + i) % 2 == 1, exact)
        for i, kind in enumerate(kinds)
    ]
    return [Gradient(x, draw_values(trial, (x.count, width), exact)) for x in features]


def merged(gradients: list[Gradient], limit: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct addresses, their sums, and the sums of their terms' sizes."""
    ids = np.concatenate([x.ids for x, _ in gradients])
    terms = np.concatenate([values[x.bag_numbers] * x.weights[:, None] for x, values in gradients])
    exists = (ids >= 0) & (ids < limit)
    addresses, groups = np.unique(ids[exists], return_inverse=True)
    sums, sizes = (answers.sums_by(groups, x[exists], len(addresses)) for x in (terms, abs(terms)))
    return addresses, sums, sizes
