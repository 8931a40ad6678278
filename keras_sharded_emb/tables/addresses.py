"""Making the keys of a lookup ready: from keys to addresses, for many stores in one call."""

from collections.abc import Collection

import numpy as np
import tensorflow as tf

from keras_sharded_emb.distributed.errors import refuse_if
from keras_sharded_emb.internals.graphs import in_control_flow
from keras_sharded_emb.kernels.interface import Bags, Wanted
from keras_sharded_emb.kernels.portable.texts import homes_of
from keras_sharded_emb.specs.texts import crowded_out
from keras_sharded_emb.tables.dynamic import DynamicStore
from keras_sharded_emb.tables.store import Store


def make_ready(
    stores: list[Store], requests: list[Bags], creation: Collection[Store]
) -> list[Bags]:
    """Returns each request with addresses for its keys. Stores in `creation` add unknown ones."""
    ready = list(requests)
    places: dict[DynamicStore, list[int]] = {}
    for place, store in enumerate(stores):
        if isinstance(store, DynamicStore):
            places.setdefault(store, []).append(place)
        else:
            ready[place] = requests[place]._replace(ids=store.find(requests[place].ids))
    creating = [store for store in places if store in creation]
    asked = {store: _joined([requests[place].ids for place in places[store]]) for store in places}
    keys = _identified(asked, creating)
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
        asked = _joined([own for x, own in zip(stores, keys, strict=True) if x is store])
        # All but a very few strings are at home.
        store.prefetch(homes_of(asked) if store.has_texts else asked)


def _identified(
    asked: dict[DynamicStore, tf.Tensor], creating: list[DynamicStore]
) -> dict[DynamicStore, Wanted]:
    """Each store's keys, with ids for its strings."""
    found = {x: x.identify(keys, x in creating) for x, keys in asked.items() if x.has_texts}
    wanted = {
        x: Wanted(found[x][0], keys) if x in found else Wanted(keys) for x, keys in asked.items()
    }
    if not (checked := [store for store in creating if store in found]):
        return wanted
    labels, crowded = [store.label for store in checked], [found[store][1] for store in checked]

    def describe(*keys: np.ndarray) -> str:
        return next(
            crowded_out(label, x[0]) for label, x in zip(labels, keys, strict=True) if len(x)
        )

    with tf.control_dependencies([refuse_if(tf.size(_joined(crowded)) > 0, describe, *crowded)]):
        passed = tf.identity_n([wanted[store].keys for store in checked])
    return wanted | {
        x: wanted[x]._replace(keys=ids) for x, ids in zip(checked, passed, strict=True)
    }


def _joined(tensors: list[tf.Tensor]) -> tf.Tensor:
    return tensors[0] if len(tensors) == 1 else tf.concat(tensors, 0)
