"""Refusing a table that cannot fit, before any of it is allocated."""

import math
import os
from pathlib import Path

import tensorflow as tf

from keras_sharded_emb.distributed import job
from keras_sharded_emb.tables.partition import Partition
from keras_sharded_emb.tables.plan import format_bytes
from keras_sharded_emb.tables.specs import Table

CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def on_host(table: Table) -> bool:
    return table.host_memory or not tf.config.get_visible_devices("GPU")


def check_fit(tables: list[tuple[Table, Partition, int, int]]) -> None:
    """Raises MemoryError unless the host can hold these tables.

    Each comes with its values for each row: all of them, and those about to be allocated.
    """
    place = job.current()
    first = max(place.rank - place.local_rank, 0)
    needs = {
        table: 4 * values * sum(map(partition.local_rows, range(first, first + place.local_size)))
        for table, partition, values, _ in tables
        if on_host(table)
    }
    added = sum(
        4 * values * partition.local_rows(place.rank)
        for table, partition, _, values in tables
        if on_host(table)
    )
    total, available = _host_memory()
    # The neighbours allocate at the same time, so only this rank's part is held to what is free.
    if sum(needs.values()) <= total and added <= available:
        return
    largest = max(needs, key=needs.__getitem__)
    raise MemoryError(
        f"{largest.label} ({largest.input_dim:,} x {largest.output_dim}) does not fit. With their "
        f"optimizer state, the tables need {format_bytes(sum(needs.values()))} on this host, for "
        f"{place.local_size} of {place.size} ranks, and this rank is about to allocate "
        f"{format_bytes(added)}. The host has {format_bytes(total)}, of which "
        f"{format_bytes(available)} is free. Run on more hosts, use fewer or narrower rows, use "
        "RowWiseAdagrad or SGD, or use DynamicEmbedding to hold only the rows in use."
    )


def _host_memory() -> tuple[float, float]:
    total: float = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit in map(Path, CONTAINER_LIMITS):
        if limit.exists() and limit.read_text().strip().isdigit():
            total = min(total, int(limit.read_text()))
    available, report = math.inf, Path("/proc/meminfo")
    for line in report.read_text().splitlines() if report.exists() else []:
        if line.startswith("MemAvailable:"):
            available = int(line.split()[1]) * 1024
    return total, min(available, total)
