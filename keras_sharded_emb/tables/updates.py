"""Applying gradients to many stores in one call, and what follows: constraints and eviction."""

import functools
from collections.abc import Iterable, Mapping

import tensorflow as tf

from keras_sharded_emb.kernels.interface import Gradient, Kernels
from keras_sharded_emb.kernels.portable.rows import numbered
from keras_sharded_emb.tables.dynamic import DynamicStore
from keras_sharded_emb.tables.every_row import EveryRow, Term, add_up
from keras_sharded_emb.tables.saving.snapshot import setting_aside
from keras_sharded_emb.tables.saving.spoilage import report_spoiled
from keras_sharded_emb.tables.store import StepCounts, Store

Terms = dict[Store, list[Term]]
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


def merge(tables: Terms) -> dict[Store, Term]:
    """One term for each table, with distinct addresses."""
    sparse = {x: [y for y in terms if isinstance(y, Gradient)] for x, terms in tables.items()}
    sums: dict[Store, Gradient] = {}
    for kernels, stores in by_kernels(store for store in tables if sparse[store]).items():
        sums.update(zip(stores, kernels.merge([sparse[store] for store in stores]), strict=True))
    recipes = {x: [y for y in terms if isinstance(y, EveryRow)] for x, terms in tables.items()}
    return {x: add_up(recipes[x], sums.get(x)) if recipes[x] else sums[x] for x in tables}


def whole(term: Term) -> Gradient:
    return term.whole() if isinstance(term, EveryRow) else term


def apply_gradients(
    terms: Terms, rates: Mapping[Store, tf.Tensor], counts: StepCounts, total_rows: Sizes
) -> None:
    """It ends the step: afterwards its addresses may name other rows."""
    dense = {x: own for x, own in terms.items() if any(isinstance(y, EveryRow) for y in own)}
    sparse = {x: list(map(whole, own)) for x, own in terms.items() if x not in dense}
    reports = _update(sparse, rates, counts)

    def update_block(store: Store, _: tf.Tensor, block: Gradient) -> tf.Tensor:
        return tf.ensure_shape(_update({store: [block]}, rates, counts)[0], ())

    for store, recipe in merge(dense).items():
        assert isinstance(recipe, EveryRow)
        reports.append(recipe.fold(functools.partial(update_block, store), tf.constant(True)))
    with tf.control_dependencies(reports):
        for counting, rows in total_rows.items():
            counting.end_step(tf.cast(rows, tf.float64))


def _update(
    terms: dict[Store, list[Gradient]], rates: Mapping[Store, tf.Tensor], counts: StepCounts
) -> list[tf.Tensor]:
    """Returns the ops that report spoiled rows."""
    reports = []
    for kernels, stores in by_kernels(terms).items():
        updates = [store.update_for(terms[store], rates[store], counts) for store in stores]
        with setting_aside([(store, term.bags.ids) for store in stores for term in terms[store]]):
            spoiled = [kernels.update(updates)]
        for place, store in enumerate(stores):
            if store.table.embeddings_constraint is not None:
                spoiled.append(numbered(place, store.constrain(terms[store], counts.updates)))
        reports.append(report_spoiled(stores, tf.concat(spoiled, 0), counts.batches))
    return reports
