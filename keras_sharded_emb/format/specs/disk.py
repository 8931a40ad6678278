"""Where tables keep their rows when memory is too small, and how they divide a cache."""

import itertools
import math
import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_sharded_emb.format.locations import require_local
from keras_sharded_emb.format.specs.layout import BYTES_PER_KEY

# As in kernels/native/core/disk.h: a cached row's bookkeeping, and the part of a table's share
# that is for rows on their way to and from the disk.
BYTES_PER_CACHED_ROW = 27
BUFFER_SHARE = 8
# An entry of the index, which says where a row is: in the cache, in the file or nowhere.
BYTES_PER_ENTRY = 8
# An index with an entry for every row may always take this much, however small the cache.
LEAST_DIRECT_BYTES = 64 << 20

_numbers = itertools.count()
_loaded: "weakref.WeakValueDictionary[tuple[str, int, int], Disk]" = weakref.WeakValueDictionary()


class Disk:
    """Keeps tables' rows and optimizer state in files, with the most used ones in memory.

    Give it to a table as `disk=`. Results have the same bits as in memory. It needs the native
    kernels. Any rank may make one alone, and the ranks' folders and cache sizes may differ.

    A full disk raises `tf.errors.ResourceExhaustedError` from a step, and any other failure raises
    `tf.errors.DataLossError`. A failed write loses no row, and is reported before a later step has
    changed a weight. In `fit`, `evaluate` and `predict` the other ranks then get a `RuntimeError`,
    so a program can catch both, and save elsewhere or free some space. A failed read, or any
    failure in a custom loop, is raised only on its own rank, and ends the job.

    Args:
        folder: A folder on a local SSD, which is made if it is missing. Ranks and jobs may share
            it. The files have no names and vanish when the process ends, so keep checkpoints.
        cache_bytes: The most bytes of rows and state in each rank's memory. Tables that are given
            this same object share them, in proportion to the bytes that an example looks up in
            each. What one table cannot use goes to the others. A lookup of more distinct rows than
            the cache holds still works, but is slow and takes the extra memory while it runs.

    Raises:
        TypeError: If `folder` is not a path, or `cache_bytes` is not a number.
        ValueError: If `folder` is an object store's address, or `cache_bytes` is not positive.

    Example:

    ```python
    disk = kse.Disk("scratch", cache_bytes=64 * 2**20)
    items = kse.ShardedEmbedding(10_000_000_000, 64, disk=disk)
    assert items(np.array([9_999_999_999])).shape == (1, 64)
    ```
    """

    def __init__(self, folder: str | os.PathLike[str], cache_bytes: float) -> None:
        if not (isinstance(folder, str | os.PathLike) and os.fspath(folder)):
            raise TypeError(f"Disk has folder={folder!r}. Give the path of a folder.")
        require_local(
            folder, "Disk needs a folder on a local SSD, and not an object store's address."
        )
        if isinstance(cache_bytes, bool) or not isinstance(cache_bytes, int | float | np.number):
            raise TypeError(f"Disk has cache_bytes={cache_bytes!r}. Give bytes, such as 4 * 2**30.")
        if not 1 <= float(cache_bytes) < 2**62:
            raise ValueError(
                f"Disk has cache_bytes={cache_bytes}. Use a positive number below 2^62."
            )
        self.folder: str = os.fsdecode(folder)
        self.cache_bytes: int = int(cache_bytes)
        # Tells equal Disks apart in configs, so that only tables which shared a cache do again.
        self._number: int = next(_numbers)

    def __repr__(self) -> str:
        return f"Disk({self.folder!r}, cache_bytes={self.cache_bytes})"

    def get_config(self) -> dict[str, Any]:
        return {"folder": self.folder, "cache_bytes": self.cache_bytes, "number": self._number}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Disk":
        """Returns the Disk of a config. Tables that shared one when saved share one again."""
        key = (config["folder"], config["cache_bytes"], config["number"])
        return _loaded.setdefault(key, cls(*key[:2]))


class CacheDemand(NamedTuple):
    """What one table could use of a cache on one rank.

    Attributes:
        rows: The most rows that the table can have there, or infinity.
        record_bytes: The bytes of a row with its optimizer state.
        ids: How many ids an example looks up.
    """

    rows: float
    record_bytes: int
    ids: float

    @property
    def weight(self) -> float:
        """The bytes of cache that an example looks up, to which a share is in proportion."""
        return self.ids * (self.record_bytes + BYTES_PER_CACHED_ROW)

    @property
    def most_bytes(self) -> float:
        """The share of the cache that would hold every row, and the buffers."""
        row_bytes = self.rows * (self.record_bytes + BYTES_PER_CACHED_ROW)
        return row_bytes * BUFFER_SHARE / (BUFFER_SHARE - 1) + BUFFER_SHARE


def divide_cache(cache_bytes: int, demands: Sequence[CacheDemand]) -> list[int]:
    """Returns each table's bytes of a cache, in proportion to the bytes that a batch looks up.

    What a small table cannot use goes to the others.
    """
    weights = [demand.weight for demand in demands]
    shares = [0] * len(demands)
    bytes_left = cache_bytes
    # The tables that are soonest full come first.
    order = sorted(
        range(len(demands)), key=lambda index: demands[index].most_bytes / weights[index]
    )
    weights_left = list(itertools.accumulate(weights[index] for index in reversed(order)))
    for index in order:
        fair_share = bytes_left * weights[index] / weights_left.pop()
        shares[index] = math.floor(min(fair_share, demands[index].most_bytes))
        bytes_left -= shares[index]
    return shares


def is_indexed_directly(local_rows: float, cache_bytes: int) -> bool:
    """Returns whether a fixed table's index has an entry for every row, or only for used rows."""
    return local_rows * BYTES_PER_ENTRY <= max(cache_bytes, LEAST_DIRECT_BYTES)


def index_bytes(local_rows: float, is_dynamic: bool, cache_bytes: int) -> float:
    """Returns the memory that the index of a table on disk takes outside the cache.

    It is 0 if the index grows with the keys that are used, and no capacity bounds them.
    """
    if is_dynamic:
        return local_rows * (BYTES_PER_KEY + BYTES_PER_ENTRY)
    if is_indexed_directly(local_rows, cache_bytes):
        return local_rows * BYTES_PER_ENTRY
    return 0
