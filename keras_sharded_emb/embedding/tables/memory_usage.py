"""Adds up the memory that tables take on a host."""

import copy
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.embedding.tables.table import Table
from keras_sharded_emb.format.specs.disk import Disk, index_bytes
from keras_sharded_emb.format.specs.layout import record_bytes
from keras_sharded_emb.format.specs.partition import Partition


class MemoryNeed(NamedTuple):
    """The memory that a table needs, and which parts of it are allocated already.

    Attributes:
        state_width: The number of values of optimizer state for each row.
        has_rows: Whether the rows are allocated.
        has_state: Whether the optimizer state is allocated.
    """

    table: Table
    partition: Partition
    state_width: int
    has_rows: bool
    has_state: bool = False

    def bytes_on(self, rank: int, only_new: bool = False) -> int:
        """Returns the bytes of the rows and state on `rank`, or `only_new` unallocated ones."""
        width = 0 if only_new and self.has_rows else self.table.output_dim
        state_width = 0 if only_new and self.has_state else self.state_width
        size = record_bytes(width, self.table.storage_dtype, state_width)
        return size * self.partition.local_rows(rank)


class MemoryUsage:
    """The host's memory that some tables take together, on each of some `ranks`.

    Attributes:
        unallocated_bytes: The rows and state in memory that this rank has yet to allocate.
        tables: By rank, the bytes of rows and state in memory.
        indexes: By rank, the bytes of the indexes of tables on disk.
        cacheable: By disk and rank, the bytes that its tables could hold in a cache.
    """

    def __init__(self, job: Job, needs: Iterable[MemoryNeed]) -> None:
        """Adds up `needs` for the job's ranks on this host."""
        self.ranks = job.host.ranks
        self.unallocated_bytes = 0
        self._own_rank = job.rank
        self.tables: Counter[int] = Counter()
        self.indexes: Counter[int] = Counter()
        self.cacheable: Counter[tuple[Disk, int]] = Counter()
        for need in needs:
            self.add(need)

    def add(self, need: MemoryNeed) -> None:
        """Counts one more table."""
        disk = need.table.disk
        if disk is None:
            self.unallocated_bytes += need.bytes_on(self._own_rank, only_new=True)
        for rank in self.ranks:
            if disk is None:
                self.tables[rank] += need.bytes_on(rank)
                continue
            cacheable = need.bytes_on(rank) if need.table.input_dim else disk.cache_bytes
            self.cacheable[disk, rank] += cacheable
            local_rows = need.partition.local_rows(rank)
            self.indexes[rank] += int(index_bytes(local_rows, False, disk.cache_bytes))

    def table_bytes(self, ranks: Collection[int]) -> int:
        """Returns the bytes that the tables in memory take on `ranks` together."""
        return sum(self.tables[rank] for rank in ranks)

    def cache_bytes(self, ranks: Collection[int]) -> int:
        """Returns the most memory that the tables on disk take on `ranks`, for caches and indexes.

        An index that grows with the keys is not counted.
        """
        caches = sum(
            min(size, disk.cache_bytes)
            for (disk, rank), size in self.cacheable.items()
            if rank in ranks
        )
        return caches + sum(self.indexes[rank] for rank in ranks)

    def plus(self, needs: Iterable[MemoryNeed]) -> "MemoryUsage":
        """Returns a copy that also counts `needs`."""
        total = copy.copy(self)
        total.tables = self.tables.copy()
        total.indexes = self.indexes.copy()
        total.cacheable = self.cacheable.copy()
        for need in needs:
            total.add(need)
        return total
