"""Applying gradients to many stores in one call, and what follows: constraints and eviction."""

from collections.abc import Iterable, Mapping

import tensorflow as tf

from keras_sharded_emb.kernels.interface import Gradient, Kernels
from keras_sharded_emb.tables.dynamic import DynamicStore
from keras_sharded_emb.tables.store import Store

Terms = dict[Store, list[Gradient]]
Sizes = dict[DynamicStore, tf.Tensor]


def by_kernels(stores: Iterable[Store]) -> dict[Kernels, list[Store]]:
    grouped: dict[Kernels, list[Store]] = {}
    for store in stores:
        grouped.setdefault(store.kernels, []).append(store)
    return grouped


def counted_rows(stores: Iterable[Store]) -> Sizes:
    """This rank's rows in each store that needs their sum over the ranks at the end of a step."""
    counting = [x for x in stores if isinstance(x, DynamicStore) and x.counts_keys]
    return {
        each: each.keyed.size.read_value()
        for store in counting
        for each in filter(None, (store, store.candidates))
    }


def apply_gradients(
    terms: Terms, rates: Mapping[Store, tf.Tensor], step: tf.Tensor, total_rows: Sizes
) -> None:
    """It ends the step: afterwards its addresses may name other rows."""
    for kernels, stores in by_kernels(terms).items():
        kernels.update([store.update_for(terms[store], rates[store], step) for store in stores])
    for store, gradients in terms.items():
        store.constrain(gradients)
    for counting, rows in total_rows.items():
        counting.end_step(tf.cast(rows, tf.float64))
