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


class Waiting(NamedTuple):
    """The keys that wait for a table's admission, and the column of how often each was seen."""

    candidates: KeyedRows
    counts: Shards
    admit_after: int


class Admission(NamedTuple):
    """What a lookup means for the keys that have no row in a table.

    Attributes:
        due: The distinct keys that have now been seen `admit_after` times.
        carried: How often each of those was seen before this lookup.
        unknown: All distinct keys without a row, also those that are due.
        changes: What each of those adds to its count as a candidate. For a key that is due it takes
            that count back to 0, so that the key starts from nothing if it is evicted later.
    """

    due: KeyQuery
    carried: tf.Tensor
    unknown: tf.Tensor
    changes: tf.Tensor


class Counters(NamedTuple):
    """The variables with which a dynamic table records the use of its rows.

    Attributes:
        clock: The number of steps before the present one.
        counts: int64 `(rows, 1)`, how often each row has been seen.
        last_steps: int64 `(rows, 1)`, the step that last saw each row, from 1.
        changed_bits: As in `Update`.
        ranking: None for a table without a capacity.
    """

    size: tf.Variable
    clock: tf.Variable
    counts: Shards
    last_steps: Shards
    changed_bits: tf.Variable
    ranking: EvictionRanking | None


class Sightings(NamedTuple):
    """What one lookup adds to a table's counts.

    Attributes:
        seen: Addresses, each occurrence of which adds 1. The address -1 is skipped.
        adjusted: Distinct addresses, to which `adjustments` are added.
    """

    seen: tf.Tensor
    adjusted: tf.Tensor
    adjustments: tf.Tensor


class Removal(NamedTuple):
    """Rows that leave a table, and the moves of its last rows that close the gaps.

    Attributes:
        holes: Those of `addresses` that are still in use afterwards.
        moved_from: For each hole, the address of the row that fills it.
    """

    keys: tf.Tensor
    addresses: tf.Tensor
    holes: tf.Tensor
    moved_from: tf.Tensor


class Shrinking(NamedTuple):
    """A removal, and the variables that it changes. `changed_bits` is as in `Update`."""

    removal: Removal
    table: KeyedRows
    changed_bits: tf.Variable
    ranking: EvictionRanking | None


class KeyKernels(Protocol):
    """The part of `Kernels` that finds, adds and evicts the keys of dynamic tables.

    Rows to evict travel as *proposals*, int64 `(n, 5)`: the table's position in the call, the row's
    three scores, and its address. They ascend by table.
    """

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

    def keys_in_cells(self, table: KeyedRows, cells: tf.Tensor, cell_count: tf.Tensor) -> tf.Tensor:
        """Returns int64 `(n, 2)`: a position in `cells`, and a key of the table in that cell.

        A key's *cell* is its `mix` modulo `cell_count`, a power of two. `cells` may have repeats.
        """

    def admit(
        self, tables: list[KeyedRows], waiting: list[Waiting], wanted: list[KeyQuery]
    ) -> list[Admission]:
        """Returns which of a lookup's keys are due a row in each table. It changes nothing."""

    def count_keys(self, tables: list[Counters], sightings: list[Sightings]) -> None:
        """Adds to the rows' counts, and records that the present step has seen those rows.

        A row whose count comes to 0 counts as never seen.
        """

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

    def lowest(self, rankings: list[EvictionRanking], counts: tf.Tensor) -> tf.Tensor:
        """Returns proposals for each table's `counts` lowest rows, or for all if it has fewer."""

    def choose_evicted(
        self, proposals: tf.Tensor, counts: tf.Tensor, lengths: tf.Tensor, rank: int, ranks: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns which of this rank's proposals are among the lowest, and whether that is final.

        Args:
            proposals: Those of all ranks, in rank order, with the rank in place of the address.
            counts: How many rows each table is to lose.
            lengths: How many proposals each rank was asked for, for each table.

        Returns:
            The ascending positions of the rows to evict, among this rank's proposals. They are not
            final if all of some rank's proposals are taken, since it may have more that are lower.
        """

    def plan_removals(self, sizes: list[tf.Variable], proposals: tf.Tensor) -> list[Removal]:
        """Returns how tables with these `sizes` lose the proposed rows, whatever their scores."""

    def remove_rows(self, tables: list[Shrinking]) -> None:
        """Removes and moves rows in every column, and sets the freed addresses back to their fills.

        The freed addresses keep their keys and their rows' values.
        """
