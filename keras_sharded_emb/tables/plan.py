"""Where each table lives, and what that costs each rank. Needs only NumPy.

Traffic is estimated for uniform ids, the worst case: skewed ids repeat more, and repeats do not
travel.
"""

import json
import math
from dataclasses import dataclass

import numpy as np

from keras_sharded_emb.tables.partition import Partition

PLACEMENTS = ("rows", "whole", "replicated")
DEFAULT_BATCH_PER_RANK = 1024
# A dynamic row's key, and its part of an index that is half full.
BYTES_PER_KEY = 40
# Keeping a table whole must save this much traffic, and may unbalance the ranks this much.
WORTHWHILE_TRAFFIC = 0.8
TOLERATED_IMBALANCE = 1.15


@dataclass(frozen=True)
class Demand:
    """What the plan knows of a table.

    Attributes:
        rows: The size of a fixed table, or the capacity of a dynamic one (0 if it has none).
        state_width: The optimizer's values for each row.
        features: Each feature's ids per example, and whether it pools them.
        may_replicate: Whether "auto" may choose that.
    """

    name: str
    rows: int
    width: int
    state_width: int
    features: tuple[tuple[float, bool], ...] = ((1.0, True),)
    kind: str = "mod"
    placement: str = "auto"
    num_shards: int | None = None
    may_replicate: bool = True

    @property
    def row_bytes(self) -> int:
        return 4 * (self.width + self.state_width) + BYTES_PER_KEY * (self.kind == "hash")


@dataclass(frozen=True)
class Placed:
    """One table of a plan, with the bytes that each rank holds and sends in a training step."""

    demand: Demand
    placement: str
    partition: Partition
    memory: np.ndarray
    traffic: np.ndarray


@dataclass(frozen=True)
class Plan:
    """Prints as a table. `memory` and `traffic` have each rank's bytes."""

    tables: tuple[Placed, ...]
    ranks: int
    batch_size: int

    @property
    def memory(self) -> np.ndarray:
        return np.sum([table.memory for table in self.tables], axis=0)

    @property
    def traffic(self) -> np.ndarray:
        return np.sum([table.traffic for table in self.tables], axis=0)

    def __str__(self) -> str:
        tables = [["Table", "Rows", "Width", "Placement", "Memory/rank", "Sent/rank/step"]]
        for table in self.tables:
            demand, where = table.demand, table.placement
            if where == "whole":
                where += f" on rank {table.partition.first_rank}"
            name = json.dumps(demand.name, ensure_ascii=False)[1:-1]
            rows = "dynamic" if demand.kind == "hash" else f"{demand.rows:,}"
            costs = [format_bytes(cost.max()) for cost in (table.memory, table.traffic)]
            tables.append([name, rows, str(demand.width), where, *costs])
        ranks, first = [["Ranks", "Memory", "Sent/step"]], 0
        totals = [
            [format_bytes(memory), format_bytes(traffic)]
            for memory, traffic in zip(self.memory, self.traffic, strict=True)
        ]
        for rank, total in enumerate(totals):
            if totals[rank + 1 : rank + 2] != [total]:
                ranks.append([f"{first}-{rank}" if first < rank else str(rank), *total])
                first = rank + 1
        heading = f"Estimate for {self.ranks} ranks and a global batch of {self.batch_size:,}"
        return "\n\n".join([heading, _aligned(tables), _aligned(ranks)])


def make_plan(
    demands: list[Demand], ranks: int, batch_size: int | None = None, budget: int | None = None
) -> Plan:
    """Places tables so that ranks send little, work evenly, and hold at most `budget` bytes."""
    batch_size = batch_size or DEFAULT_BATCH_PER_RANK * ranks
    bags = batch_size / ranks
    placed = [
        _place(demand, "replicated" if demand.placement == "replicated" else "rows", ranks, bags)
        for demand in demands
    ]
    free = [
        index
        for index, demand in enumerate(demands)
        if demand.placement == "auto" and demand.num_shards is None and ranks > 1
    ]
    even_share = sum(table.memory for table in placed).max()  # type: ignore[union-attr]
    limit = budget if budget is not None else even_share * TOLERATED_IMBALANCE + (64 << 20)

    def fits(tables: list[Placed]) -> bool:
        return bool(Plan(tuple(tables), ranks, batch_size).memory.max() <= limit)

    for index in sorted(free, key=lambda index: demands[index].rows * demands[index].row_bytes):
        if demands[index].may_replicate and demands[index].kind != "hash":
            trial = list(placed)
            trial[index] = _place(demands[index], "replicated", ranks, bags)
            if trial[index].traffic.sum() <= placed[index].traffic.sum() and fits(trial):
                placed = trial
                free.remove(index)

    asked = [index for index, demand in enumerate(demands) if demand.placement == "whole"]
    cheaper = [
        index
        for index in sorted(free, key=lambda index: _work(demands[index]))
        if _place(demands[index], "whole", ranks, bags).traffic.sum()
        < WORTHWHILE_TRAFFIC * placed[index].traffic.sum()
    ]
    while True:
        trial, imbalance = _deal(placed, asked + cheaper, ranks, bags)
        if not cheaper or (imbalance <= TOLERATED_IMBALANCE and fits(trial)):
            break
        cheaper.pop()

    plan = Plan(tuple(trial), ranks, batch_size)
    if budget is not None and not fits(trial):
        raise MemoryError(
            f"The tables need {format_bytes(plan.memory.max())} on rank {plan.memory.argmax()}, "
            f"but the memory budget is {format_bytes(budget)}. Use more ranks, narrower rows, "
            f'RowWiseAdagrad or placement="rows", or raise the budget.\n\n{plan}'
        )
    return plan


def format_bytes(count: float) -> str:
    power = min(int(math.log2(max(count, 1))) // 10, 5)
    unit = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")[power]
    return f"{count / 1024**power:.{1 if power else 0}f} {unit}"


def _work(demand: Demand) -> float:
    return demand.width * sum(ids for ids, _ in demand.features)


def _deal(
    placed: list[Placed], whole: list[int], ranks: int, bags: float
) -> tuple[list[Placed], float]:
    """Gives the busiest tables to the idlest ranks. Also returns the most work over the mean."""
    dealt = list(placed)
    shared = sum(_work(table.demand) for index, table in enumerate(placed) if index not in whole)
    work, memory = np.full(ranks, shared / ranks), np.zeros(ranks)
    for index in sorted(whole, key=lambda i: (-_work(placed[i].demand), -placed[i].demand.rows)):
        rank = int(np.lexsort((memory, work))[0])
        dealt[index] = _place(placed[index].demand, "whole", ranks, bags, rank)
        work[rank] += _work(dealt[index].demand)
        memory += dealt[index].memory
    return dealt, float(work.max() / work.mean())


def _place(demand: Demand, placement: str, ranks: int, bags: float, first_rank: int = 0) -> Placed:
    dynamic = demand.kind == "hash"
    shards = (demand.num_shards or ranks) if placement == "rows" else 1
    rows = 0 if dynamic else demand.rows
    partition = Partition(demand.kind, rows, shards, ranks, first_rank, placement == "replicated")
    if partition.replicated:
        owned = np.ones(ranks)
        traffic = owned * 4 * demand.rows * (demand.width + 1) * 2 * (ranks - 1) / ranks
    else:
        owned = np.array([len(partition.local_shards(rank)) / shards for rank in range(ranks)])
        traffic = sum(_sent(demand, *feature, owned, bags) for feature in demand.features)
    held = owned * demand.rows if dynamic else [partition.local_rows(r) for r in range(ranks)]
    memory = np.array(held, float) * demand.row_bytes
    return Placed(demand, placement, partition, memory, np.asarray(traffic))


def _sent(demand: Demand, ids: float, pooled: bool, owned: np.ndarray, bags: float) -> np.ndarray:
    """One feature's requests and gradients to the other ranks, and its answers to them."""
    count = bags * ids
    distinct = -demand.rows * math.expm1(-count / demand.rows) if demand.rows else count
    parts = bags * (1 - (1 - owned) ** max(ids, 1)) * min(ids, 1)
    pools = pooled and ids > 1
    if pools and distinct > parts.sum():
        keys, answers = count * owned, parts
    else:
        keys = answers = distinct * owned
    key_bytes = 8 if demand.kind == "hash" or demand.rows >= 2**31 else 4
    outgoing = keys * key_bytes + answers * (4 * pools + 4 * demand.width)
    return outgoing.sum() - outgoing + (len(owned) - 1) * answers * 4 * demand.width


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    )
