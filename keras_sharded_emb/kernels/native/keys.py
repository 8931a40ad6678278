"""The native kernels for a dynamic table's keys. `keys.KeyKernels` has the details."""

import itertools
from collections.abc import Sequence
from types import ModuleType

import tensorflow as tf

from keras_sharded_emb.kernels.keys import (
    Admission,
    Counters,
    EvictionRanking,
    EvictionTree,
    KeyedRows,
    KeyIndex,
    KeyQuery,
    Removal,
    Shrinking,
    Sightings,
    Waiting,
)
from keras_sharded_emb.kernels.native.op_inputs import shaped
from keras_sharded_emb.kernels.native.variables import handles_of, new_holder
from keras_sharded_emb.kernels.shards import Fill, Shards, fill_value


class NativeKeyKernels:
    """Finds, adds and evicts keys with the C++ ops of the library `ops`."""

    # A column grows by remapping its pages, so one variable is enough.
    stripes = 1

    def __init__(self, ops: ModuleType) -> None:
        self._ops = ops

    def reserve(self, shards: Shards, size: tf.Tensor, fill: Fill) -> None:
        """Grows a dynamic table's column to at least `size` addresses."""
        value = tf.constant(fill_value(shards, fill))
        self._ops.kse_reserve(rows=size, fill=value, variables=handles_of([shards]))

    def new_index(self) -> KeyIndex:
        """Returns an empty map from a dynamic table's keys to the addresses of their rows."""
        return new_holder()

    def find_string_ids(
        self, table: KeyedRows, strings: tf.Tensor, key_hashes: tf.Tensor, create: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the ids of string keys, and at most one new string for which no id is left.

        A string's id is its key hash or the number after it. An unknown string gets -1 or, with
        `create`, one of the two that is free.
        """
        variables = handles_of([_index_variables(table), table.strings or []])
        ids, without_id = self._ops.kse_find_string_ids(strings, key_hashes, variables, create)
        return shaped(ids, None), shaped(without_id, None)

    def find_rows(
        self, tables: list[KeyedRows], wanted: list[KeyQuery], create: bool
    ) -> list[tf.Tensor]:
        """Returns the keys' addresses. An unknown key gets -1 or, with `create`, a new row."""
        # The op takes all tables' variables in one list, and the columns to fill only with
        # `create`.
        variables = []
        strings = []
        for table, query in zip(tables, wanted, strict=True):
            variables += _index_variables(table)
            if not create:
                continue
            if table.rows is not None:
                variables += [table.seed, *table.rows]
            variables += [shards[0] for shards, _ in table.other_columns]
            if query.strings is not None:
                variables += table.strings or []
                strings.append(query.strings)
        addresses = self._ops.kse_find_rows(
            keys=[query.keys for query in wanted],
            strings=strings,
            has_string_keys=[create and query.strings is not None for query in wanted],
            variables=handles_of([variables]),
            create=create,
            has_rows=[create and table.rows is not None for table in tables],
            others=[len(table.other_columns) if create else 0 for table in tables],
            offsets=[table.initial.offset for table in tables],
            scales=[table.initial.scale for table in tables],
        )
        return [shaped(found, None) for found in addresses]

    def keys_in_cells(self, table: KeyedRows, cells: tf.Tensor, cell_count: tf.Tensor) -> tf.Tensor:
        """Returns int64 `(n, 2)`: a position in `cells`, and a key of the table in that cell.

        A key's *cell* is its `mix` modulo `cell_count`, a power of two. `cells` may have repeats.
        """
        variables = handles_of([_index_variables(table)])
        return shaped(self._ops.kse_keys_in_cells(cells, cell_count, variables), None, 2)

    def admit(
        self, tables: list[KeyedRows], waiting: list[Waiting], wanted: list[KeyQuery]
    ) -> list[Admission]:
        """Returns which of a lookup's keys are due a row in each table. It changes nothing."""
        variables = []
        for table, (candidates, counts, _) in zip(tables, waiting, strict=True):
            variables += [_index_variables(table), _index_variables(candidates), counts]
        outputs = self._ops.kse_admit(
            keys=[query.keys for query in wanted],
            variables=handles_of(variables),
            admit_after=[own.admit_after for own in waiting],
        )
        admissions = []
        for query, own in zip(wanted, _vectors_by_table(outputs), strict=True):
            due, due_positions, *rest = own
            strings = None if query.strings is None else tf.gather(query.strings, due_positions)
            admissions.append(Admission(KeyQuery(due, strings), *rest))
        return admissions

    def count_keys(self, tables: list[Counters], sightings: list[Sightings]) -> None:
        """Adds to the rows' counts, and records that the present step has seen those rows.

        A row whose count comes to 0 counts as never seen.
        """
        variables = []
        for table in tables:
            variables += [table.size, table.clock, *table.counts, *table.last_steps]
            variables += [table.changed_bits, *_ranking_variables(table.ranking)]
        self._ops.kse_count_keys(
            seen=[own.seen for own in sightings],
            adjusted=[own.adjusted for own in sightings],
            adjustments=[own.adjustments for own in sightings],
            variables=handles_of([variables]),
            has_ranking=[table.ranking is not None for table in tables],
        )

    def reindex(self, table: KeyedRows, removed: tf.Tensor, moved: tf.Tensor) -> None:
        """Drops the `removed` keys from the index, and indexes those now at addresses `moved`."""
        self._ops.kse_reindex(removed, moved, handles_of([_index_variables(table)]))

    def empty_index(self, table: KeyedRows) -> None:
        """Drops every key from the index of a table whose size has become 0."""
        # The op clears the index of a table without rows, so it needs no keys.
        self.reindex(table, tf.zeros(0, tf.int64), tf.zeros(0, tf.int64))

    def new_tree(self) -> EvictionTree:
        """Returns an empty tree, which finds a dynamic table's next rows to evict."""
        return new_holder()

    def rerank(self, ranking: EvictionRanking, addresses: tf.Tensor) -> None:
        """Updates the eviction tree after the rows at `addresses` have changed, come or gone."""
        self._ops.kse_rerank(addresses, handles_of([_ranking_variables(ranking)]))

    def lowest(self, rankings: list[EvictionRanking], counts: tf.Tensor) -> tf.Tensor:
        """Returns proposals for each table's `counts` lowest rows, or for all if it has fewer."""
        variables = handles_of(list(map(_ranking_variables, rankings)))
        return shaped(self._ops.kse_lowest(counts, variables), None, 5)

    def choose_evicted(
        self, proposals: tf.Tensor, counts: tf.Tensor, lengths: tf.Tensor, rank: int, ranks: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the positions of this rank's proposals that go, and whether that is final."""
        taken, is_final = self._ops.kse_choose_evicted(proposals, counts, lengths, rank, ranks)
        return shaped(taken, None), shaped(is_final)

    def plan_removals(self, sizes: list[tf.Variable], proposals: tf.Tensor) -> list[Removal]:
        """Returns how tables with these `sizes` lose the proposed rows, whatever their scores."""
        outputs = self._ops.kse_plan_removals(proposals, handles_of([sizes]))
        return [Removal(*own) for own in _vectors_by_table(outputs)]

    def remove_rows(self, tables: list[Shrinking]) -> None:
        """Removes and moves rows in every column, and sets the freed addresses back to their fills.

        The freed addresses keep their keys and their rows' values.
        """
        variables = []
        fills = []
        for _, table, changed_bits, ranking in tables:
            variables += [*_index_variables(table), changed_bits]
            variables += [*(table.rows or []), *(table.strings or [])]
            for shards, fill in table.other_columns:
                variables += shards
                fills.append(fill_value(shards, fill).tobytes())
            variables += _ranking_variables(ranking)
        self._ops.kse_remove_rows(
            keys=[own.removal.keys for own in tables],
            holes=[own.removal.holes for own in tables],
            moved_from=[own.removal.moved_from for own in tables],
            variables=handles_of([variables]),
            has_rows=[own.table.rows is not None for own in tables],
            has_string_keys=[own.table.strings is not None for own in tables],
            others=[len(own.table.other_columns) for own in tables],
            fills=fills,
            has_ranking=[own.ranking is not None for own in tables],
        )


def _index_variables(table: KeyedRows) -> list[tf.Variable]:
    """Returns the variables that `KeyIndex` in ops/variables.h takes."""
    return [table.index, table.size, *table.keys]


def _ranking_variables(ranking: EvictionRanking | None) -> list[tf.Variable]:
    """Returns the variables that `Ranking` in ops/eviction.cc takes, or none without a ranking."""
    if ranking is None:
        return []
    return [ranking.tree, ranking.size, *itertools.chain(*ranking.scores)]


def _vectors_by_table(outputs: Sequence[list[tf.Tensor]]) -> list[list[tf.Tensor]]:
    """Regroups an op's outputs, each of which has a vector for every table."""
    return [[shaped(vector, None) for vector in own] for own in zip(*outputs, strict=True)]
