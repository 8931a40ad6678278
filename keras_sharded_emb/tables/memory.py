"""Refusing tables that cannot fit, before any of their rows or state is allocated."""

import math
import resource
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import psutil
import tensorflow as tf

from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.kernels.rules import Rule
from keras_sharded_emb.specs.disk import Disk, index_bytes
from keras_sharded_emb.specs.layout import record_bytes
from keras_sharded_emb.specs.partition import Partition
from keras_sharded_emb.specs.plan import Plan, format_bytes
from keras_sharded_emb.tables.store import Store
from keras_sharded_emb.tables.table import Table

# psutil reports the machine's memory, also inside a container.
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Need(NamedTuple):
    """A table whose state is about to be allocated, and its rows too unless it `has_rows`."""

    table: Table
    partition: Partition
    state_width: int
    has_rows: bool

    def bytes_on(self, rank: int, only_new: bool = False) -> int:
        width = 0 if only_new and self.has_rows else self.table.output_dim
        size = record_bytes(width, self.table.storage_dtype, self.state_width)
        return size * self.partition.local_rows(rank)


def check_state_fits(job: Job, rules: Mapping[Store, Rule]) -> None:
    """Raises MemoryError unless the budgets and the host allow these optimizers' state."""
    widths = {store: rule.state_width(store.output_dim) for store, rule in rules.items()}
    by_plan: dict[Plan, dict[str, int]] = {}
    for store, width in widths.items():
        if store.table.name is not None:
            by_plan.setdefault(store.spec.plan, {})[store.table.name] = width
    for plan, named in by_plan.items():
        plan.check_budget(named)
    check_fit(job, [Need(x.table, x.partition, n, has_rows=True) for x, n in widths.items()])


def check_fit(job: Job, needs: list[Need]) -> None:
    """Raises MemoryError unless the host can hold these tables."""
    on_disk = [x for x in needs if x.table.disk is not None]
    on_host = bool(on_disk) or not tf.config.get_visible_devices("GPU")
    needs = [x for x in needs if x.table.disk is None and (on_host or x.table.host_memory)]
    first = max(job.rank - job.local_rank, 0)
    ranks = range(first, first + job.local_size)
    held = {x.table: sum(map(x.bytes_on, ranks)) for x in needs}
    added = sum(x.bytes_on(job.rank, only_new=True) for x in needs)
    total, available = _host_memory()
    caches = sum(_cache_bytes(on_disk, rank) for rank in ranks)
    if sum(held.values()) <= total < sum(held.values()) + caches:
        raise MemoryError(
            f"{on_disk[0].table.label} has too large a cache. The caches and indexes of the tables "
            f"on disk may take {format_bytes(caches)} on this host, for {job.local_size} of "
            f"{job.size} ranks, and other tables take {format_bytes(sum(held.values()))}. The host "
            f"has {format_bytes(total)}. Lower cache_bytes, which is for each rank."
        )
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
        'RowWiseAdagrad, SGD or storage_dtype="bfloat16", use DynamicEmbedding to hold only the '
        "rows in use, or keep them in files with disk=kse.Disk(folder, cache_bytes)."
    )


def check_room(size: float, subject: str, cure: str) -> None:
    """Raises MemoryError if the host could never hold so many bytes."""
    if size > (total := _host_memory()[0]):
        raise MemoryError(
            f"{subject} takes {format_bytes(size)}, and the host has {format_bytes(total)}. {cure}"
        )


def free_bytes() -> float:
    """What this process can still allocate, also under a limit on its address space."""
    limit, available = resource.getrlimit(resource.RLIMIT_AS)[0], _host_memory()[1]
    if limit == resource.RLIM_INFINITY:
        return available
    return min(available, limit - psutil.Process().memory_info().vms)


def _cache_bytes(needs: list[Need], rank: int) -> float:
    """The most that tables on disk take, apart from an index that grows with the keys."""
    wanted: dict[Disk, float] = {}
    indexes = 0.0
    for need in needs:
        disk = need.table.disk
        assert disk is not None
        wanted[disk] = wanted.get(disk, 0) + (
            need.bytes_on(rank) if need.table.input_dim else math.inf
        )
        indexes += index_bytes(need.partition.local_rows(rank), False, disk.cache_bytes)
    return indexes + sum(min(size, disk.cache_bytes) for disk, size in wanted.items())


def _host_memory() -> tuple[float, float]:
    memory = psutil.virtual_memory()
    limits = [path.read_text().strip() for path in map(Path, CONTAINER_LIMITS) if path.exists()]
    total = min([memory.total, *map(int, filter(str.isdigit, limits))])
    return total, min(memory.available, total)
