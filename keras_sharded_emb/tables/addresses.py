"""Making the keys of a lookup ready: from keys to addresses, for many stores in one call."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import tensorflow as tf

from keras_sharded_emb.internals.graphs import in_control_flow
from keras_sharded_emb.kernels.interface import Bags
from keras_sharded_emb.tables.dynamic import DynamicStore
from keras_sharded_emb.tables.store import Store


class Creation(NamedTuple):
    """Which stores give an unknown key a row.

    Attributes:
        condition: If given, they do so only in runs in which its tensor is 1.
    """

    stores: Collection[Store] = ()
    condition: Callable[[], tf.Tensor] | None = None


def make_ready(stores: list[Store], requests: list[Bags], creation: Creation) -> list[Bags]:
    """Each request with addresses for its keys."""
    ready = list(requests)
    places: dict[DynamicStore, list[int]] = {}
    for place, store in enumerate(stores):
        if isinstance(store, DynamicStore):
            places.setdefault(store, []).append(place)
        else:
            ready[place] = requests[place]._replace(ids=store.find(requests[place].ids))
    keys = {store: _joined([requests[place].ids for place in places[store]]) for store in places}
    creating = [store for store in places if store in creation.stores]
    for store in creating:
        store.note_filled()
    if (condition := creation.condition) is not None:
        for store in creating:
            store.find_in_training(keys[store][: tf.size(keys[store], tf.int64) * condition()])
        creating = []
    found: dict[DynamicStore, tf.Tensor] = {}
    for create in (False, True):
        if batch := [x for x in places if (x in creating) == create and (x.is_plain or not create)]:
            tables, wanted = [store.keyed for store in batch], [keys[store] for store in batch]
            addresses = batch[0].kernels.find_rows(tables, wanted, create)
            found.update(zip(batch, addresses, strict=True))
    for store, own_places in places.items():
        parts = [found[store] if store in found else store.find_in_training(keys[store])]
        if in_control_flow():
            parts = [store.once_written(parts[0])]
        if len(own_places) > 1:
            parts = tf.split(parts[0], [tf.size(requests[place].ids) for place in own_places])
        gaps = store not in creating or store.candidates is not None
        for place, part in zip(own_places, parts, strict=True):
            ready[place] = requests[place]._replace(ids=part, gaps=gaps)
    return ready


def prefetch(stores: list[Store], keys: list[tf.Tensor]) -> None:
    """Tells the stores on disk of a coming lookup's keys."""
    for store in dict.fromkeys(store for store in stores if store.is_on_disk):
        store.prefetch(_joined([own for x, own in zip(stores, keys, strict=True) if x is store]))


def _joined(tensors: list[tf.Tensor]) -> tf.Tensor:
    return tensors[0] if len(tensors) == 1 else tf.concat(tensors, 0)
