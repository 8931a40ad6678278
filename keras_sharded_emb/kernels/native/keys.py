"""The native kernels for a dynamic table's keys. `keys.KeyKernels` has the details."""

from types import ModuleType

import numpy as np
import tensorflow as tf

from keras_sharded_emb.kernels.keys import (
    EvictionRanking,
    EvictionTree,
    KeyedRows,
    KeyIndex,
    KeyQuery,
)
from keras_sharded_emb.kernels.native.op_inputs import shaped
from keras_sharded_emb.kernels.native.variables import handles_of, new_holder
from keras_sharded_emb.kernels.shards import Fill, Shards


class NativeKeyKernels:
    """Finds, adds and evicts keys with the C++ ops of the library `ops`."""

    # A column grows by remapping its pages, so one variable is enough.
    stripes = 1

    def __init__(self, ops: ModuleType) -> None:
        self._ops = ops

    def reserve(self, shards: Shards, size: tf.Tensor, fill: Fill) -> None:
        """Grows a dynamic table's column to at least `size` addresses."""
        value = tf.constant(np.array(fill, shards[0].dtype.as_numpy_dtype))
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
        variables = handles_of([[table.index, table.size], table.keys, table.strings or []])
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
            variables += [table.index, table.size, *table.keys]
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

    def reindex(self, table: KeyedRows, removed: tf.Tensor, moved: tf.Tensor) -> None:
        """Drops the `removed` keys from the index, and indexes those now at addresses `moved`."""
        self._ops.kse_reindex(removed, moved, handles_of([[table.index, table.size], table.keys]))

    def empty_index(self, table: KeyedRows) -> None:
        """Drops every key from the index of a table whose size has become 0."""
        # The op clears the index of a table without rows, so it needs no keys.
        self.reindex(table, tf.zeros(0, tf.int64), tf.zeros(0, tf.int64))

    def new_tree(self) -> EvictionTree:
        """Returns an empty tree, which finds a dynamic table's next rows to evict."""
        return new_holder()

    def rerank(self, ranking: EvictionRanking, addresses: tf.Tensor) -> None:
        """Updates the eviction tree after the rows at `addresses` have changed, come or gone."""
        self._ops.kse_rerank(addresses, handles_of([[ranking.tree, ranking.size], *ranking.scores]))

    def lowest(self, ranking: EvictionRanking, count: tf.Tensor) -> tf.Tensor:
        """Returns at most `count` rows to evict, the lowest score first.

        The result is int64 `(n, 4)`: each row's three scores, then its address.
        """
        variables = handles_of([[ranking.tree, ranking.size], *ranking.scores])
        return shaped(self._ops.kse_lowest(count, variables), None, 4)
