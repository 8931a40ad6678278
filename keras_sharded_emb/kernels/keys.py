"""The `KeyKernels` protocol, which keeps a dynamic table's keys, and its types."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import tensorflow as tf

from keras_sharded_emb.kernels.portable.ranking import MinimumTree
from keras_sharded_emb.kernels.shards import Fill, Shards, Uniform


class HashTable(Protocol):
    """A hash table from int64 keys to addresses, in which a missing key gives -1."""

    def lookup(self, keys: tf.Tensor) -> tf.Tensor: ...

    def insert(self, keys: tf.Tensor, addresses: tf.Tensor) -> None: ...

    def remove(self, keys: tf.Tensor) -> None: ...


# The native set keeps these two as C++ objects, each inside a variable.
KeyIndex: TypeAlias = HashTable | tf.Variable
EvictionTree: TypeAlias = MinimumTree | tf.Variable


@dataclass
class KeyedRows:
    """The variables of a dynamic table on one rank. Its addresses run from 0 to `size - 1`.

    `size` and the columns of integers or strings are on the host, even if the rows are on a GPU.

    Attributes:
        index: The map from key to address, from `Kernels.new_index`.
        keys: int64 `(rows, 1)`, the key at each address.
        rows: None for a table that only counts keys, or is on disk.
        other_columns: Each with its fill. A key is added only if all have room for it.
        strings: string `(rows, 1)`, for a table with string keys. `keys` then has their ids.
    """

    index: KeyIndex
    size: tf.Variable
    seed: tf.Variable
    keys: Shards
    rows: Shards | None
    initial: Uniform
    other_columns: list[tuple[Shards, float]]
    strings: Shards | None = None


class KeyQuery(NamedTuple):
    """Keys to find in a dynamic table. With `strings`, a new row is also given its string key."""

    keys: tf.Tensor
    strings: tf.Tensor | None = None

    def select(self, pick: Callable[[tf.Tensor], tf.Tensor]) -> "KeyQuery":
        """Returns the query that results from applying `pick` to the keys and to any strings."""
        return KeyQuery(pick(self.keys), None if self.strings is None else pick(self.strings))

    def where(self, mask: tf.Tensor) -> "KeyQuery":
        """Returns the keys at which `mask` is true."""
        return self.select(lambda values: tf.boolean_mask(values, mask))

    def unique_with_counts(self) -> tuple["KeyQuery", tf.Tensor, tf.Tensor]:
        """Returns the distinct keys, each key's position among them, and how often each occurs."""
        keys, positions, counts = tf.unique_with_counts(self.keys, tf.int64)
        if self.strings is None:
            return KeyQuery(keys), positions, counts
        first_occurrences = tf.math.unsorted_segment_min(
            tf.range(tf.size(positions)), positions, tf.size(keys)
        )
        return KeyQuery(keys, tf.gather(self.strings, first_occurrences)), positions, counts


class EvictionRanking(NamedTuple):
    """The variables that order a dynamic table's rows for eviction, the lowest score first.

    Attributes:
        tree: Finds the lowest rows without a scan. It comes from `Kernels.new_tree`.
        size: The number of rows.
        scores: Three int64 columns, compared in turn. The last is the keys.
    """

    tree: EvictionTree
    size: tf.Variable
    scores: list[Shards]


class KeyKernels(Protocol):
    """The part of `Kernels` that finds, adds and evicts the keys of dynamic tables."""

    # The number of variables, or *stripes*, to which a dynamic table's column is dealt in turn.
    stripes: int

    def reserve(self, shards: Shards, size: tf.Tensor, fill: Fill) -> None:
        """Grows a dynamic table's column to at least `size` addresses."""

    def new_index(self) -> KeyIndex:
        """Returns an empty map from a dynamic table's keys to the addresses of their rows."""

    def find_string_ids(
        self, table: KeyedRows, strings: tf.Tensor, key_hashes: tf.Tensor, create: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the int64 ids of string keys, without changing the table.

        A string's id is its key hash, or the number after it if another string has taken that. An
        unknown string gets -1 or, with `create`, an id that no other key has. The second result is
        empty, or has one string for which both ids are taken.
        """

    def find_rows(
        self, tables: list[KeyedRows], wanted: list[KeyQuery], create: bool
    ) -> list[tf.Tensor]:
        """Returns the keys' addresses. An unknown key gets -1 or, with `create`, a new row."""

    def reindex(self, table: KeyedRows, removed: tf.Tensor, moved: tf.Tensor) -> None:
        """Drops the `removed` keys from the index, and indexes those now at addresses `moved`."""

    def empty_index(self, table: KeyedRows) -> None:
        """Drops every key from the index of a table whose size has become 0."""

    def new_tree(self) -> EvictionTree:
        """Returns an empty tree, which finds a dynamic table's next rows to evict."""

    def rerank(self, ranking: EvictionRanking, addresses: tf.Tensor) -> None:
        """Updates the eviction tree after the rows at `addresses` have changed, come or gone.

        For a table without rows, `addresses` may be empty.
        """

    def lowest(self, ranking: EvictionRanking, count: tf.Tensor) -> tf.Tensor:
        """Returns at most `count` rows to evict, the lowest score first.

        The result is int64 `(n, 4)`: each row's three scores, then its address.
        """
