"""A local table's file, and its share of the row cache of its `Disk`."""

import contextlib
import math
import os
import tempfile
import warnings
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import psutil
import tensorflow as tf

from keras_sharded_emb.embedding.tables.disk.shared_cache import SharedCache
from keras_sharded_emb.embedding.tables.spec import LocalTableSpec
from keras_sharded_emb.embedding.tables.table import Table
from keras_sharded_emb.format.dump.files import allow_open_files
from keras_sharded_emb.format.specs.disk import CacheDemand, Disk
from keras_sharded_emb.format.specs.layout import Column, record_bytes
from keras_sharded_emb.kernels.interface import Kernels, RowIds, Shards, Uniform
from keras_sharded_emb.kernels.native.disk import DiskColumn
from keras_sharded_emb.kernels.native.kernels import NativeKernels

MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs")
# How many lookups a rank goes on with once its disk is full. Step synchronization tells all ranks
# of it, and the next one may be two rounds of steps away.
PATIENCE = 70

_caches: "weakref.WeakKeyDictionary[Disk, SharedCache]" = weakref.WeakKeyDictionary()
_open_tiers: "weakref.WeakSet[DiskTier]" = weakref.WeakSet()


class DiskTier:
    """The file that holds one local table's rows and slots, with its part of the row cache.

    Attributes:
        rows: The native object that reads and writes the file.
    """

    def __init__(
        self,
        spec: LocalTableSpec,
        rank: int,
        kernels: Kernels,
        ids: RowIds,
        initial: Uniform,
        size: int,
    ) -> None:
        """Opens a temporary file for this rank's rows, and takes a share of the disk's cache.

        Args:
            ids: The table's seed, and the way from a row's address to its id.
            initial: With `ids`, fixes the values of rows that were never written.
            size: The number of addresses, unless `ids` has keys.
        """
        table = spec.table
        partition = spec.partition
        assert table.disk is not None and isinstance(kernels, NativeKernels)
        self._disk = table.disk
        self._spec = spec
        # The file's columns of optimizer state.
        self._slots: list[DiskColumn] = []
        # This table's bytes of the cache, or None if the records have yet to be laid out.
        self._share: int | None = None
        self._most_rows: float = partition.local_rows(rank)
        if table.input_dim is None:
            # A step's new keys come before its eviction, and a hash deals them a little unevenly.
            fraction = len(partition.local_shards(rank)) / partition.num_shards
            self._most_rows = fraction * 1.25 * (table.capacity or math.inf) if fraction else 0.0
        _open_tiers.add(self)
        # Each table keeps its file open, and a process often starts with a limit of 1,024.
        allow_open_files(len(_open_tiers))
        column = Column(table.output_dim, dtype=table.storage_dtype)
        with _explaining_os_errors(table), temporary_file(self._disk) as file:
            self.rows = kernels.open_disk(
                file.fileno(),
                f"{spec.label} keeps its rows in {os.path.abspath(self._disk.folder)}",
                rows=column,
                size=size,
                ids=ids,
                initial=initial,
                cache_bytes=self._disk.cache_bytes,
                # How many lookups go on once the disk is full, so that all ranks hear of it.
                patience=PATIENCE if partition.ranks > 1 else 0,
            )
        self._cache = _caches.setdefault(self._disk, SharedCache(self._disk.cache_bytes))
        self._cache.update(self)

    def new_column(self, column: Column) -> Shards:
        """Returns a new column of the file, which stands in for a column's variables."""
        return [self.rows.new_column(column)]

    def would_lose_slots(self, slots: Sequence[Shards]) -> bool:
        """Returns whether `use_slots(slots)` would drop optimizer state that the file has now."""
        return not set(self._slots) <= {shards[0] for shards in slots}

    def use_slots(self, slots: Sequence[Shards]) -> None:
        """Gives each record these columns of optimizer state. Any others are lost."""
        columns = [shards[0] for shards in slots]
        if columns != self._slots:
            self._slots = columns
            self._share = None
        if self._share is None:
            self._cache.update(self)
        else:
            self._cache.reclaim()

    @property
    def demand(self) -> CacheDemand:
        """What this table asks of the cache: its most rows, their size, and how much it is used."""
        table = self._spec.table
        state_width = sum(slot.column.width for slot in self._slots)
        size = record_bytes(table.output_dim, table.storage_dtype, state_width)
        return CacheDemand(self._most_rows, size, self._spec.ids_per_example)

    def resize_cache(self, share: int) -> None:
        """Resizes the cache to `share` bytes, and lays out the records if the slots are new."""
        if share != self._share:
            with tf.init_scope():
                self.rows.arrange(share, self._slots)
            self._share = share


def temporary_file(disk: Disk) -> IO[bytes]:
    """Opens a file without a name in the disk's folder.

    Such files leave the folder looking empty, so a cleaner may have removed it.
    """
    os.makedirs(disk.folder, exist_ok=True)
    return tempfile.TemporaryFile(dir=disk.folder)


def free_bytes(disk: Disk) -> int:
    """Returns the room that is left on the disk's file system."""
    with temporary_file(disk) as file:
        space = os.fstatvfs(file.fileno())
    return space.f_bavail * space.f_frsize


def check_folder(table: Table) -> None:
    """Makes the table's folder, and raises OSError unless it can hold a file.

    It warns if the folder's file system is in memory.
    """
    assert table.disk is not None
    with _explaining_os_errors(table):
        temporary_file(table.disk).close()
    folder = Path(table.disk.folder).resolve()
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((mounts[path] for path in (folder, *folder.parents) if path in mounts), None)
    if kind in MEMORY_FILE_SYSTEMS:
        warnings.warn(
            f"{folder} is on {kind}, so the files of kse.Disk take memory beyond cache_bytes. Give "
            "it a folder on a local SSD.",
            stacklevel=1,
        )


@contextlib.contextmanager
def _explaining_os_errors(table: Table) -> Iterator[None]:
    """Gives an OSError in the block a message that names the table, its folder and the cure."""
    assert table.disk is not None
    try:
        yield
    except OSError as error:
        raise type(error)(
            f"{table.label} cannot keep its rows in {table.disk.folder}: {error.strerror}. Give "
            "kse.Disk a folder that this process can write to."
        ) from None
