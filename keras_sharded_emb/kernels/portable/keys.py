"""The portable kernels for a dynamic table's keys. `keys.KeyKernels` has the details."""

import functools
import weakref
from typing import Any, NamedTuple

import tensorflow as tf

from keras_sharded_emb.compat.graphs import call_python, call_python_for_many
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
from keras_sharded_emb.kernels.portable import eviction, rows, string_keys
from keras_sharded_emb.kernels.portable.cells import scan_cells
from keras_sharded_emb.kernels.portable.random import initial_rows
from keras_sharded_emb.kernels.portable.ranking import MinimumTree
from keras_sharded_emb.kernels.shards import Fill, Shards, fill_value


class _NewKeys(NamedTuple):
    """Keys that a table is about to add, at the addresses from `first` to `end - 1`.

    Attributes:
        prepared: The result of `PortableKeyKernels._prepare`.
    """

    table: KeyedRows
    query: KeyQuery
    first: tf.Tensor
    end: tf.Tensor
    prepared: tf.Tensor | tf.Operation | None


class PortableKeyKernels:
    """Finds, adds and evicts keys with stock TensorFlow ops."""

    # Stock ops grow a variable by copying it, so a table is striped and grows a stripe at a time.
    stripes = 4

    def reserve(self, shards: Shards, size: tf.Tensor, fill: Fill) -> None:
        """Grows a dynamic table's column to at least `size` addresses."""
        rows.reserve_in_turn(shards, size, fill, [])

    def new_index(self) -> KeyIndex:
        """Returns an empty map from a dynamic table's keys to the addresses of their rows."""
        with tf.device("/CPU:0"):
            return tf.lookup.experimental.MutableHashTable(
                tf.int64, tf.int64, -1, checkpoint=False, experimental_is_anonymous=True
            )

    def find_string_ids(
        self, table: KeyedRows, strings: tf.Tensor, key_hashes: tf.Tensor, create: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the ids of string keys, and at most one new string for which no id is left.

        A string's id is its key hash or the number after it. An unknown string gets -1 or, with
        `create`, one of the two that is free.
        """

        def probe(ids: tf.Tensor, strings: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            """Returns whether each id is free, and whether its row has the string beside it."""
            addresses = _addresses(table, ids)
            held = rows.gather_or_fill(table.strings or [], addresses)[:, 0]
            return addresses < 0, (addresses >= 0) & tf.equal(held, strings)

        with tf.device("/CPU:0"):
            return string_keys.find_string_ids(probe, strings, key_hashes, create)

    def find_rows(
        self, tables: list[KeyedRows], wanted: list[KeyQuery], create: bool
    ) -> list[tf.Tensor]:
        """Returns the keys' addresses. An unknown key gets -1 or, with `create`, a new row."""
        if create:
            self._create(tables, wanted)
        return [_addresses(table, query.keys) for table, query in zip(tables, wanted, strict=True)]

    def keys_in_cells(self, table: KeyedRows, cells: tf.Tensor, cell_count: tf.Tensor) -> tf.Tensor:
        """Returns int64 `(n, 2)`: a position in `cells`, and a key of the table in that cell.

        A key's *cell* is its `mix` modulo `cell_count`, a power of two. `cells` may have repeats.
        """
        return scan_cells(table.keys, table.size.read_value(), cells, cell_count)

    def admit(
        self, tables: list[KeyedRows], waiting: list[Waiting], wanted: list[KeyQuery]
    ) -> list[Admission]:
        """Returns which of a lookup's keys are due a row in each table. It changes nothing."""
        return list(map(_admit, tables, waiting, wanted))

    def count_keys(self, tables: list[Counters], sightings: list[Sightings]) -> None:
        """Adds to the rows' counts, and records that the present step has seen those rows.

        A row whose count comes to 0 counts as never seen.
        """
        for table, own in zip(tables, sightings, strict=True):
            seen = tf.boolean_mask(own.seen, own.seen >= 0)
            addresses, positions = tf.unique(tf.concat([seen, own.adjusted], 0))
            terms = tf.concat([tf.ones_like(seen), own.adjustments], 0)
            added = tf.math.unsorted_segment_sum(terms, positions, tf.size(addresses))
            counts = rows.gather_rows(table.counts, addresses) + added[:, None]
            rows.scatter_rows(table.counts, addresses, counts)
            last_steps = tf.where(tf.equal(counts, 0), counts, table.clock + 1)
            rows.scatter_rows(table.last_steps, addresses, last_steps)
            rows.mark_changed(table.changed_bits, addresses)
            if table.ranking is not None:
                self.rerank(table.ranking, addresses)

    def reindex(self, table: KeyedRows, removed: tf.Tensor, moved: tf.Tensor) -> None:
        """Drops the `removed` keys from the index, and indexes those now at addresses `moved`."""
        table.index.remove(removed)
        table.index.insert(rows.gather_rows(table.keys, moved)[:, 0], moved)

    def empty_index(self, table: KeyedRows) -> None:
        """Drops every key from the index of a table whose size has become 0."""
        index: tf.lookup.experimental.MutableHashTable = table.index
        keys, _ = index.export()
        index.remove(keys)

    def new_tree(self) -> EvictionTree:
        """Returns an empty tree, which finds a dynamic table's next rows to evict."""
        return MinimumTree()

    def rerank(self, ranking: EvictionRanking, addresses: tf.Tensor) -> None:
        """Updates the eviction tree after the rows at `addresses` have changed, come or gone."""
        tree = weakref.proxy(ranking.tree)
        size = ranking.size.read_value()
        present = tf.boolean_mask(addresses, addresses < size)
        scores = tf.concat(rows.gather_columns(ranking.scores, present), 1)
        # The tree is in NumPy, so the graph calls back into Python.
        done = call_python(
            lambda *arrays: tree.refresh(*arrays), [addresses, scores, size], tf.bool, ()
        )
        # TensorFlow orders a branch or a loop by its variables alone, so one stands for the tree.
        with tf.control_dependencies([done]):
            ranking.size.assign_add(0, read_value=False)

    def lowest(self, rankings: list[EvictionRanking], counts: tf.Tensor) -> tf.Tensor:
        """Returns proposals for each table's `counts` lowest rows, or for all if it has fewer."""
        trees: list[Any] = [weakref.proxy(ranking.tree) for ranking in rankings]
        propose = functools.partial(eviction.propose, trees)
        with tf.control_dependencies([ranking.size.read_value() for ranking in rankings]):
            return call_python(propose, [counts], tf.int64, (None, 5))

    def choose_evicted(
        self, proposals: tf.Tensor, counts: tf.Tensor, lengths: tf.Tensor, rank: int, ranks: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the positions of this rank's proposals that go, and whether that is final."""
        choose = functools.partial(eviction.choose, rank)
        inputs = [proposals, counts, lengths]
        taken, is_final = call_python_for_many(choose, inputs, [tf.int64, tf.bool])
        return tf.ensure_shape(taken, (None,)), tf.ensure_shape(is_final, ())

    def plan_removals(self, sizes: list[tf.Variable], proposals: tf.Tensor) -> list[Removal]:
        """Returns how tables with these `sizes` lose the proposed rows, whatever their scores."""
        fields = len(Removal.__annotations__)
        inputs = [proposals, *(size.read_value() for size in sizes)]
        outputs = call_python_for_many(eviction.plan, inputs, [tf.int64] * fields * len(sizes))
        vectors = [tf.ensure_shape(output, (None,)) for output in outputs]
        starts = range(0, len(vectors), fields)
        return [Removal(*vectors[start : start + fields]) for start in starts]

    def remove_rows(self, tables: list[Shrinking]) -> None:
        """Removes and moves rows in every column, and sets the freed addresses back to their fills.

        The freed addresses keep their keys and their rows' values.
        """
        for table in tables:
            remove = functools.partial(self._remove_rows, table)
            tf.cond(tf.size(table.removal.keys) > 0, remove, lambda: tf.constant(False))

    def _remove_rows(self, shrinking: Shrinking) -> tf.Tensor:
        """Carries out one table's removal. Returns True, since a branch needs an output."""
        removal, table, changed_bits, ranking = shrinking
        old_size = table.size.read_value()
        new_size = old_size - tf.size(removal.keys, tf.int64)
        freed = tf.range(new_size, old_size)

        def move(shards: Shards) -> None:
            rows.scatter_rows(shards, removal.holes, rows.gather_rows(shards, removal.moved_from))

        move(table.keys)
        if table.rows is not None:
            move(table.rows)
        filled: list[tuple[Shards, Fill]] = list(table.other_columns)
        if table.strings is not None:
            filled.append((table.strings, b""))
        for shards, fill in filled:
            self.reserve(shards, old_size, fill)
            move(shards)
            fills = tf.fill((tf.size(freed), shards[0].shape[1]), fill_value(shards, fill))
            rows.scatter_rows(shards, freed, fills)
        table.size.assign(new_size, read_value=False)
        self.reindex(table, removal.keys, removal.holes)
        changed = tf.concat([removal.holes, freed], 0)
        rows.mark_changed(changed_bits, changed)
        if ranking is not None:
            self.rerank(ranking, changed)
        return tf.constant(True)

    def _create(self, tables: list[KeyedRows], wanted: list[KeyQuery]) -> None:
        """Adds the keys that the tables lack, with their initial rows.

        All that can run out of memory comes before any key is added.
        """
        additions = []
        reserved: list[tf.Tensor] = []
        for table, query in zip(tables, wanted, strict=True):
            missing = self._missing(table, query)
            first = table.size.read_value()
            end = first + tf.size(missing.keys, tf.int64)
            columns: list[tuple[Shards | None, Fill]]
            columns = [(table.keys, 0), *table.other_columns, (table.strings, b""), (table.rows, 0)]
            for shards, fill in columns:
                reserved = rows.reserve_in_turn(shards or [], end, fill, reserved)
            prepared = self._prepare(table, missing.keys, end)
            additions.append(_NewKeys(table, missing, first, end, prepared))
        allocated = [new.prepared for new in additions if new.prepared is not None]
        with tf.control_dependencies([*reserved, *allocated]):
            for new in additions:
                self._add_keys(new)

    def _add_keys(self, new: _NewKeys) -> None:
        """Writes new keys and their rows into columns that have room, and indexes the keys."""
        table, query, first, end, prepared = new
        addresses = tf.range(first, end)
        if table.strings and query.strings is not None:
            rows.scatter_rows(table.strings, addresses, query.strings[:, None])
        rows.scatter_rows(table.keys, addresses, query.keys[:, None])
        if table.rows is not None:
            self._write_new_rows(table, query.keys, first, prepared)
        table.index.insert(query.keys, addresses)
        table.size.assign(end, read_value=False)

    def _missing(self, table: KeyedRows, wanted: KeyQuery) -> KeyQuery:
        """Returns the distinct keys of `wanted` that the table lacks, in their first order."""
        return wanted.where(_addresses(table, wanted.keys) < 0).unique_with_counts()[0]

    def _prepare(self, table: KeyedRows, keys: tf.Tensor, size: tf.Tensor) -> tf.Tensor | None:
        """Allocates what new keys need besides room in the columns: here, their initial rows.

        Returns None for a table that only counts keys. `size`, the table's coming number of rows,
        is for the CUDA override.
        """
        if table.rows is None:
            return None
        return initial_rows(keys, table.rows[0].shape[1], table.seed, table.initial)

    def _write_new_rows(
        self, table: KeyedRows, keys: tf.Tensor, first: tf.Tensor, prepared: tf.Tensor
    ) -> None:
        """Writes the initial rows of `keys`, from `_prepare`, at the addresses from `first` on."""
        addresses = tf.range(first, first + tf.size(keys, tf.int64))
        rows.scatter_rows(table.rows or [], addresses, prepared)


def _addresses(table: KeyedRows, keys: tf.Tensor) -> tf.Tensor:
    """Returns each key's address in a dynamic table, or -1."""
    return tf.reshape(table.index.lookup(keys), (-1,))


def _admit(table: KeyedRows, waiting: Waiting, wanted: KeyQuery) -> Admission:
    """Returns which of a lookup's keys are due a row in one table."""
    unknown, _, counts = wanted.where(_addresses(table, wanted.keys) < 0).unique_with_counts()
    addresses = _addresses(waiting.candidates, unknown.keys)
    earlier = rows.gather_or_fill(waiting.counts, addresses)[:, 0]
    is_due = earlier + counts >= waiting.admit_after
    changes = tf.where(is_due, -earlier, counts)
    return Admission(unknown.where(is_due), tf.boolean_mask(earlier, is_due), unknown.keys, changes)
