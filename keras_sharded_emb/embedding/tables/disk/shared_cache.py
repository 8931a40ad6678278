"""Divides a `Disk`'s cache among its tables as they come, in time linear in their number."""

import math
import weakref
from typing import Protocol

from keras_sharded_emb.format.specs.disk import CacheDemand, divide_cache

# A division leaves room for one more table for so many that there are. Then it is needed only each
# time that their number has grown by that part, and not for every new table.
TABLES_PER_SPARE_SHARE = 16


class CacheUser(Protocol):
    """A table that has a share of a cache."""

    @property
    def demand(self) -> CacheDemand:
        """What the table asks of the cache."""

    def resize_cache(self, share: int) -> None:
        """Makes the table's cache take at most `share` bytes."""


class SharedCache:
    """The shares of the tables on one `Disk`, which together never exceed its `cache_bytes`."""

    def __init__(self, cache_bytes: int) -> None:
        self._cache_bytes = cache_bytes
        self._shares: weakref.WeakKeyDictionary[CacheUser, int] = weakref.WeakKeyDictionary()
        # The number of tables that have shares, counting those that have gone since the division.
        self._count = 0
        self._free_bytes = cache_bytes
        # The bytes that the last division left for later tables.
        self._spare_bytes = 0
        # What it gave for each unit of `CacheDemand.weight`, unless a table needed less.
        self._bytes_per_weight = math.inf

    def update(self, user: CacheUser) -> None:
        """Gives a share to a table that is new, or whose demand has changed."""
        if user not in self._shares:
            self._shares[user] = 0
            self._count += 1
        demand = user.demand
        share = min(demand.most_bytes, self._bytes_per_weight * demand.weight)
        left = self._free_bytes + self._shares[user] - share
        # Each share is rounded down, which frees up to a byte.
        is_wasteful = left > 2 * self._spare_bytes + self._count
        if left < 0 or (is_wasteful and self._bytes_per_weight < math.inf):
            self._divide()
        else:
            self._give(user, math.floor(share))
        self.reclaim()

    def reclaim(self) -> None:
        """Gives the shares of tables that are gone to the others."""
        if self._count != len(self._shares):
            self._divide()

    def _divide(self) -> None:
        """Works out every table's share anew."""
        users = list(self._shares)
        demands = [user.demand for user in users]
        spare_shares = len(users) // TABLES_PER_SPARE_SHARE
        self._spare_bytes = self._cache_bytes * spare_shares // (len(users) + spare_shares)
        shares = divide_cache(self._cache_bytes - self._spare_bytes, demands)
        limited = [
            share / demand.weight
            for share, demand in zip(shares, demands, strict=True)
            if share + 1 <= demand.most_bytes
        ]
        self._bytes_per_weight = max(limited, default=math.inf)
        self._count = len(users)
        self._free_bytes = self._cache_bytes - sum(self._shares[user] for user in users)
        for user, share in zip(users, shares, strict=True):
            self._give(user, share)

    def _give(self, user: CacheUser, share: int) -> None:
        user.resize_cache(share)
        self._free_bytes -= share - self._shares[user]
        self._shares[user] = share
