"""Applying gradients to many stores in one call, and what follows: constraints and eviction."""

from collections.abc import Iterable, Mapping

import tensorflow as tf

from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.kernels.interface import Gradient, Kernels
from keras_sharded_emb.tables.dynamic import DynamicStore
from keras_sharded_emb.tables.store import Store

Terms = dict[Store, list[Gradient]]


def by_kernels(stores: Iterable[Store]) -> dict[Kernels, list[Store]]:
    grouped: dict[Kernels, list[Store]] = {}
    for store in stores:
        grouped.setdefault(store.kernels, []).append(store)
    return grouped


def apply_gradients(
    job: Job, terms: Terms, rates: Mapping[Store, tf.Tensor], step: tf.Tensor
) -> None:
    """It is collective, and ends the step: afterwards its addresses may name other rows."""
    for kernels, stores in by_kernels(terms).items():
        kernels.update([store.update_for(terms[store], rates[store], step) for store in stores])
    counting: list[DynamicStore] = []
    for store, gradients in terms.items():
        store.constrain(gradients)
        if isinstance(store, DynamicStore) and store.counts_keys:
            counting += filter(None, (store, store.candidates))
    sizes = [tf.cast(store.keyed.size, tf.float64) for store in counting]
    for store, total_rows in zip(counting, job.sum_over_ranks(sizes, "kse_rows"), strict=True):
        store.end_step(total_rows)
