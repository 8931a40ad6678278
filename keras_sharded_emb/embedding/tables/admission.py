"""A training lookup in dynamic tables: admitting keys, creating their rows and counting them."""

import tensorflow as tf

from keras_sharded_emb.embedding.tables.dynamic import DynamicTable, find_rows
from keras_sharded_emb.embedding.tables.saving.snapshot import setting_aside
from keras_sharded_emb.kernels.keys import Admission, KeyQuery, Sightings, Waiting


def find_in_training(queries: dict[DynamicTable, KeyQuery]) -> dict[DynamicTable, tf.Tensor]:
    """Returns the keys' addresses, after creating the rows that are due and counting the keys.

    The tables share their kernels, and each kernel call serves them all. A key that still waits for
    admission gets -1. All occurrences of a key get one result.
    """
    candidates_of = {table: table.candidates for table in queries if table.candidates is not None}
    admissions = _admit(queries, candidates_of)
    to_create = dict(queries)
    for table, admission in admissions.items():
        to_create[table] = admission.due
        to_create[candidates_of[table]] = KeyQuery(admission.unknown)
    created = find_rows(to_create, create=True)
    found = {table: created[table] for table in queries}
    found.update(find_rows({table: queries[table] for table in admissions}, create=False))

    counting = [table for table in queries if table.counts_keys]
    if not counting:
        return found
    nothing = tf.constant([], tf.int64)
    sightings = {table: Sightings(found[table], nothing, nothing) for table in counting}
    # The rows whose counts change. Those that were due are among the ones that were found.
    changing = [(table, found[table]) for table in counting]
    for table, admission in admissions.items():
        candidates = candidates_of[table]
        sightings[table] = Sightings(found[table], created[table], admission.carried)
        sightings[candidates] = Sightings(nothing, created[candidates], admission.changes)
        changing.append((candidates, created[candidates]))
    counters = [table.counters for table in sightings]
    with setting_aside(changing):
        counting[0].kernels.count_keys(counters, list(sightings.values()))
    return found


def _admit(
    queries: dict[DynamicTable, KeyQuery], candidates_of: dict[DynamicTable, DynamicTable]
) -> dict[DynamicTable, Admission]:
    """Returns which keys are due a row, for each of the tables that have candidates."""
    tables = list(candidates_of)
    if not tables:
        return {}
    waiting = [
        Waiting(candidates.keyed, candidates.counters.counts, table.table.admit_after)
        for table, candidates in candidates_of.items()
    ]
    keyed = [table.keyed for table in tables]
    admissions = tables[0].kernels.admit(keyed, waiting, [queries[table] for table in tables])
    return dict(zip(tables, admissions, strict=True))
