"""Refusing tables that cannot fit, before any of their rows or state is allocated."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import psutil
import tensorflow as tf

from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.kernels.rules import Rule
from keras_sharded_emb.specs.layout import row_bytes
from keras_sharded_emb.specs.partition import Partition
from keras_sharded_emb.specs.plan import Plan, format_bytes
from keras_sharded_emb.tables.store import Store
from keras_sharded_emb.tables.table import Table

# psutil reports the machine's memory, also inside a container.
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Need(NamedTuple):
    """A table's values for each row: all of them, and those about to be allocated."""

    table: Table
    partition: Partition
    values: int
    new_values: int


def check_state_fits(job: Job, rules: Mapping[Store, Rule]) -> None:
    """Raises MemoryError unless the budgets and the host allow these optimizers' state."""
    widths = {store: rule.state_width(store.output_dim) for store, rule in rules.items()}
    by_plan: dict[Plan, dict[str, int]] = {}
    for store, width in widths.items():
        if store.table.name is not None:
            by_plan.setdefault(store.spec.plan, {})[store.table.name] = width
    for plan, named in by_plan.items():
        plan.check_budget(named)
    check_fit(job, [Need(x.table, x.partition, x.output_dim + n, n) for x, n in widths.items()])


def check_fit(job: Job, needs: list[Need]) -> None:
    """Raises MemoryError unless the host can hold these tables."""
    needs = [x for x in needs if x.table.host_memory or not tf.config.get_visible_devices("GPU")]
    first = max(job.rank - job.local_rank, 0)
    ranks = range(first, first + job.local_size)
    held = {x.table: row_bytes(x.values) * sum(map(x.partition.local_rows, ranks)) for x in needs}
    added = sum(row_bytes(x.new_values) * x.partition.local_rows(job.rank) for x in needs)
    total, available = _host_memory()
    # The neighbours allocate at the same time, so only this rank's part is held to what is free.
    if sum(held.values()) <= total and added <= available:
        return
    largest = max(held, key=held.__getitem__)
    raise MemoryError(
        f"{largest.label} ({largest.input_dim:,} x {largest.output_dim}) does not fit. With their "
        f"optimizer state, the tables need {format_bytes(sum(held.values()))} on this host, for "
        f"{job.local_size} of {job.size} ranks, and this rank is about to allocate "
        f"{format_bytes(added)}. The host has {format_bytes(total)}, of which "
        f"{format_bytes(available)} is free. Run on more hosts, use fewer or narrower rows, use "
        "RowWiseAdagrad or SGD, or use DynamicEmbedding to hold only the rows in use."
    )


def _host_memory() -> tuple[float, float]:
    memory = psutil.virtual_memory()
    limits = [path.read_text().strip() for path in map(Path, CONTAINER_LIMITS) if path.exists()]
    total = min([memory.total, *map(int, filter(str.isdigit, limits))])
    return total, min(memory.available, total)
