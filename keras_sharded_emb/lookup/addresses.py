"""From what was asked of this rank to addresses in its stores."""

import numpy as np
import tensorflow as tf

from keras_sharded_emb.distributed import job
from keras_sharded_emb.distributed.errors import refuse_if
from keras_sharded_emb.kernels.interface import Bags
from keras_sharded_emb.lookup.interception import Lookup
from keras_sharded_emb.tables.dynamic import DynamicStore
from keras_sharded_emb.tables.store import Store
from keras_sharded_emb.text import quoted


def refuse_bad_ids(lookups: list[Lookup], faults: tf.Tensor, first_rank: int) -> tf.Tensor:
    """An op that fails on the first of the ranks' `Kernels.find_bad_id`."""
    subjects = [
        f"{lookup.store.label} has {lookup.store.input_dim or 0:,} rows, but "
        + ("a lookup" if lookup.feature is None else f"feature {quoted(lookup.feature)}")
        for lookup in lookups
    ]

    def describe(found: np.ndarray) -> str:
        culprit = int(np.argmax(found[:, 0] >= 0))
        where = f" (on rank {first_rank + culprit})" if job.size() > 1 else ""
        return (
            f"{subjects[found[culprit, 0]]} asked for id {found[culprit, 1]}{where}. "
            "Raise input_dim, hash the ids, set padding_id, or use DynamicEmbedding."
        )

    return refuse_if(tf.reduce_any(faults[:, 0] >= 0), describe, faults)


def to_addresses(
    stores: list[Store],
    requests: list[Bags],
    creating: set[Store],
    undecided: dict[Store, tf.Tensor],
) -> list[Bags]:
    """Requests from other ranks already hold a fixed table's addresses.

    A store in `undecided` creates rows only if its flag there turns out to be 1.
    """
    addressed = list(requests)
    places: dict[DynamicStore, list[int]] = {}
    for place, (store, bags) in enumerate(zip(stores, requests, strict=True)):
        if isinstance(store, DynamicStore):
            places.setdefault(store, []).append(place)
        elif not store.is_remote:
            addressed[place] = bags._replace(ids=store.partition.address(bags.ids, tf))

    keys = {store: _joined([requests[place].ids for place in places[store]]) for store in places}
    for store in filter(undecided.__contains__, places):
        store.find_in_training(keys[store][: tf.size(keys[store], tf.int64) * undecided[store]])
    found: dict[DynamicStore, tf.Tensor] = {}
    for create in (False, True):
        batch = [s for s in places if (s in creating) == create and (s.is_plain or not create)]
        if batch:
            tables, wanted = [store.keyed for store in batch], [keys[store] for store in batch]
            found.update(
                zip(batch, batch[0].kernels.find_rows(tables, wanted, create), strict=True)
            )
    for store, own_places in places.items():
        parts = [found[store] if store in found else store.find_in_training(keys[store])]
        if len(own_places) > 1:
            parts = tf.split(parts[0], [tf.size(requests[place].ids) for place in own_places])
        gaps = store not in creating or store.candidates is not None
        for place, addresses in zip(own_places, parts, strict=True):
            addressed[place] = requests[place]._replace(ids=addresses, gaps=gaps)
    return addressed


def _joined(tensors: list[tf.Tensor]) -> tf.Tensor:
    return tensors[0] if len(tensors) == 1 else tf.concat(tensors, 0)
