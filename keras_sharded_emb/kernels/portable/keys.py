"""The portable kernels for a dynamic table's keys. `keys.KeyKernels` has the details."""

import weakref
from typing import NamedTuple

import tensorflow as tf

from keras_sharded_emb.compat.graphs import call_python
from keras_sharded_emb.kernels.keys import (
    EvictionRanking,
    EvictionTree,
    KeyedRows,
    KeyIndex,
    KeyQuery,
)
from keras_sharded_emb.kernels.portable import rows, string_keys
from keras_sharded_emb.kernels.portable.random import initial_rows
from keras_sharded_emb.kernels.portable.ranking import MinimumTree
from keras_sharded_emb.kernels.shards import Fill, Shards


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

    def lowest(self, ranking: EvictionRanking, count: tf.Tensor) -> tf.Tensor:
        """Returns at most `count` rows to evict, the lowest score first.

        The result is int64 `(n, 4)`: each row's three scores, then its address.
        """
        tree = weakref.proxy(ranking.tree)
        with tf.control_dependencies([ranking.size.read_value()]):
            return call_python(lambda count: tree.lowest(count), [count], tf.int64, (None, 4))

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
