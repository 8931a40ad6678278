"""Applying gradients to many local tables at once, and what follows: constraints and eviction."""

import functools
import itertools
from collections.abc import Iterable, Mapping

import tensorflow as tf

from keras_sharded_emb.compat.gpus import on_host
from keras_sharded_emb.embedding.tables import catching_up
from keras_sharded_emb.embedding.tables.blockwise_gradient import BlockwiseGradient, Term, add_up
from keras_sharded_emb.embedding.tables.dynamic import DynamicTable
from keras_sharded_emb.embedding.tables.eviction import choose_evicted, end_step
from keras_sharded_emb.embedding.tables.local_table import LocalTable, StepCounts
from keras_sharded_emb.embedding.tables.saving.non_finite_rows import report_non_finite_rows
from keras_sharded_emb.embedding.tables.saving.snapshot import setting_aside
from keras_sharded_emb.format.specs.layout import ROW_DTYPE
from keras_sharded_emb.kernels.interface import Gradient, Kernels, Rounding, Update
from keras_sharded_emb.kernels.portable.rows import (
    gather_rows,
    non_finite_rows,
    scatter_rows,
    with_update_index,
)
from keras_sharded_emb.kernels.portable.update import to_storage_dtype

# Each table's gradient, as terms that have yet to be summed.
Terms = dict[LocalTable, list[Term]]
# For the tables that admit or evict and share their kernels, a vector of their numbers of rows.
RowCounts = dict[tuple[DynamicTable, ...], tf.Tensor]


def by_kernels(local_tables: Iterable[LocalTable]) -> dict[Kernels, list[LocalTable]]:
    """Groups local tables by their kernel set, so that each group can share one kernel call."""
    grouped: dict[Kernels, list[LocalTable]] = {}
    for local_table in local_tables:
        grouped.setdefault(local_table.kernels, []).append(local_table)
    return grouped


def counted_rows(local_tables: Iterable[LocalTable]) -> RowCounts:
    """Returns this rank's row count for each table that admits or evicts, and for its candidates.

    Those tables need the sum over the ranks at the end of a step.
    """
    groups: dict[Kernels, list[DynamicTable]] = {}
    for local_table in local_tables:
        if isinstance(local_table, DynamicTable) and local_table.counts_keys:
            group = groups.setdefault(local_table.kernels, [])
            group.append(local_table)
            if local_table.candidates is not None:
                group.append(local_table.candidates)
    with on_host():
        return {
            tuple(group): tf.stack([table.key_map.read_size() for table in group])
            for group in groups.values()
        }


def merge(tables: Terms) -> dict[LocalTable, Term]:
    """Returns the sum of each table's terms, as one term with distinct addresses.

    A term is a gradient for some rows, or a blockwise one for all rows, made a block at a time.
    """
    sparse = {
        local_table: [term for term in terms if isinstance(term, Gradient)]
        for local_table, terms in tables.items()
    }
    with_sparse_terms = [local_table for local_table in tables if sparse[local_table]]
    sparse_sums: dict[LocalTable, Gradient] = {}
    for kernels, local_tables in by_kernels(with_sparse_terms).items():
        sums = kernels.merge([sparse[local_table] for local_table in local_tables])
        sparse_sums.update(zip(local_tables, sums, strict=True))
    merged: dict[LocalTable, Term] = {}
    for local_table, terms in tables.items():
        blockwise = [term for term in terms if isinstance(term, BlockwiseGradient)]
        if blockwise:
            merged[local_table] = add_up(blockwise, sparse_sums.get(local_table))
        else:
            merged[local_table] = sparse_sums[local_table]
    return merged


def whole(term: Term) -> Gradient:
    """Returns a term as a plain `Gradient`, which for a blockwise one is as large as the rows."""
    return term.whole() if isinstance(term, BlockwiseGradient) else term


def lookup_results(tables: Terms) -> list[tf.Tensor]:
    """Returns tensors of the tables' gradients that exist only once their lookups succeed."""
    results = []
    for term, *_ in tables.values():
        if isinstance(term, BlockwiseGradient):
            results.append(term.source)
        else:
            tensors = filter(tf.is_tensor, tf.nest.flatten(term.values))
            results += [term.bags.ids, *itertools.islice(tensors, 1)]
    return results


def apply_gradients(
    terms: Terms, rates: Mapping[LocalTable, tf.Tensor], counts: StepCounts, total_rows: RowCounts
) -> None:
    """Updates the tables by their gradients, and then has those in `total_rows` age and evict.

    It ends the step: afterwards the step's addresses may name other rows.

    Args:
        rates: Each table's learning rate.
        total_rows: The result of `counted_rows`, summed over the ranks.
    """
    with tf.control_dependencies(catching_up.before_step(rates, lookup_results(terms))):
        reports = _update_all(terms, rates, counts)
    # The choice does not wait for the update, and so can run beside it.
    evictions = {tables: choose_evicted(tables, rows) for tables, rows in total_rows.items()}
    with tf.control_dependencies(reports):
        catching_up.after_step(rates, counts.as_float)
        for tables, eviction in evictions.items():
            end_step(tables, eviction)


def _update_all(
    terms: Terms, rates: Mapping[LocalTable, tf.Tensor], counts: StepCounts
) -> list[tf.Tensor]:
    """Applies every table's terms, and returns the ops that report non-finite rows."""
    blockwise: Terms = {}
    sparse: dict[LocalTable, list[Gradient]] = {}
    for local_table, own_terms in terms.items():
        if any(isinstance(term, BlockwiseGradient) for term in own_terms):
            blockwise[local_table] = own_terms
        else:
            sparse[local_table] = list(map(whole, own_terms))
    reports = _update(sparse, rates, counts)

    # A blockwise gradient covers all rows, so it is computed and applied a block at a time.
    def update_block(local_table: LocalTable, _: tf.Tensor, block: Gradient) -> tf.Tensor:
        return tf.ensure_shape(_update({local_table: [block]}, rates, counts)[0], ())

    for local_table, gradient in merge(blockwise).items():
        assert isinstance(gradient, BlockwiseGradient)
        reports.append(
            gradient.fold(functools.partial(update_block, local_table), tf.constant(True))
        )
    return reports


def _update(
    gradients: dict[LocalTable, list[Gradient]],
    rates: Mapping[LocalTable, tf.Tensor],
    counts: StepCounts,
) -> list[tf.Tensor]:
    """Runs the optimizer and any constraint on the touched rows, in one call for each kernel set.

    Returns an op for each call, which reports the rows that became non-finite.
    """
    reports = []
    for kernels, local_tables in by_kernels(gradients).items():
        updates = [
            _update_for(local_table, gradients[local_table], rates[local_table], counts)
            for local_table in local_tables
        ]
        changing = [
            (local_table, gradient.bags.ids)
            for local_table in local_tables
            for gradient in gradients[local_table]
        ]
        with setting_aside(changing):
            non_finite = [kernels.update(updates)]
        for index, local_table in enumerate(local_tables):
            if local_table.table.embeddings_constraint is not None:
                addresses = _constrain(local_table, gradients[local_table], counts.updates)
                non_finite.append(with_update_index(index, addresses))
        reports.append(
            report_non_finite_rows(local_tables, tf.concat(non_finite, 0), counts.batches)
        )
    return reports


def _update_for(
    local_table: LocalTable, gradients: list[Gradient], rate: tf.Tensor, counts: StepCounts
) -> Update:
    """Returns what the kernels need to apply `gradients`, with the optimizer state in use."""
    state = local_table.storage.optimizer_state
    assert state is not None
    columns = {name: local_table.storage.reserved(name) for name in state.columns}
    return Update(
        rule=state.rule,
        rate=rate,
        step=counts.as_float,
        rows=local_table.rows,
        slots=[columns[name] for name in state.slots],
        gradients=gradients,
        changed_bits=local_table.changes.marks,
        rounding=_rounding(local_table, counts.updates),
        lag=state.lag,
    )


def _constrain(local_table: LocalTable, gradients: list[Gradient], step: tf.Tensor) -> tf.Tensor:
    """Applies the table's constraint to the rows that `gradients` touch.

    Returns the addresses of the rows that the constraint has made non-finite.
    """
    constraint = local_table.table.embeddings_constraint
    rows = local_table.rows
    addresses = tf.unique(tf.concat([gradient.bags.ids for gradient in gradients], 0))[0]
    addresses = tf.boolean_mask(addresses, addresses >= 0)
    before = tf.cast(gather_rows(rows, addresses), ROW_DTYPE)
    # The negated step gives other random bits than the update's.
    after = to_storage_dtype(rows, addresses, constraint(before), _rounding(local_table, -step))
    scatter_rows(rows, addresses, after)
    return non_finite_rows(addresses, [before], [after])


def _rounding(local_table: LocalTable, step: tf.Tensor) -> Rounding | None:
    """Returns what fixes the step's stochastic rounding to 16 bits, or None for float32 rows."""
    if local_table.table.storage_dtype == ROW_DTYPE:
        return None
    return Rounding(local_table.row_ids(), step)
