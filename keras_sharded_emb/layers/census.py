"""How many rows the tables have over all ranks, also for a rank that asks alone."""

import weakref
from collections.abc import Iterable

from keras_sharded_emb.distributed.meeting import meet
from keras_sharded_emb.lookup.guards import note_filled
from keras_sharded_emb.tables.store import Store

# This rank's rows and everyone's, when the ranks last counted.
_counted: "weakref.WeakKeyDictionary[Store, tuple[int, int]]" = weakref.WeakKeyDictionary()


def count_rows(purpose: str, stores: Iterable[Store]) -> list[int]:
    """Each table's rows. It is collective."""
    stores = list(stores)
    own = [store.local_rows() for store in stores]
    by_store = zip(*meet(purpose, own), strict=True)
    for store, rows, counts in zip(stores, own, by_store, strict=True):
        _counted[store] = rows, sum(counts) if store.is_remote else rows
    note_filled({store for store in stores if _counted[store][1]})
    return [_counted[store][1] for store in stores]


def known_rows(store: Store) -> tuple[int, bool]:
    """The table's rows, and whether that is a count and not an estimate. It is not collective."""
    own = store.local_rows()
    if store.input_dim is not None or not store.is_remote:
        return store.input_dim or own, True
    counted_own, total = _counted.get(store, (0, 0))
    # A hash deals the keys evenly.
    return (total, True) if own == counted_own else (own * store.partition.ranks, False)
