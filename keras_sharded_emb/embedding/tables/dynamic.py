"""The local table of a table that takes any key and holds only the rows in use."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_sharded_emb.compat.gpus import HOST, on_host
from keras_sharded_emb.compat.graphs import call_python_if
from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.embedding.tables.columns import INTEGER_COLUMN, STRING_COLUMN, growing_column
from keras_sharded_emb.embedding.tables.key_map import HashKeyMap, KeyMap
from keras_sharded_emb.embedding.tables.local_table import LocalTable
from keras_sharded_emb.embedding.tables.row_storage import RowStorage
from keras_sharded_emb.embedding.tables.saving.changes import ChangeLog
from keras_sharded_emb.embedding.tables.saving.snapshot import setting_aside
from keras_sharded_emb.embedding.tables.spec import LocalTableSpec, table_device
from keras_sharded_emb.format.specs.layout import Column, row_chunks
from keras_sharded_emb.format.specs.string_keys import STRING, STRING_KEY_COLUMN
from keras_sharded_emb.kernels.interface import Kernels, Shards
from keras_sharded_emb.kernels.keys import (
    Counters,
    EvictionRanking,
    KeyedRows,
    KeyQuery,
    Removal,
    Shrinking,
)
from keras_sharded_emb.kernels.native.disk import on_disk
from keras_sharded_emb.kernels.portable.rows import (
    replace_shard,
    scatter_rows,
)
from keras_sharded_emb.kernels.portable.string_keys import key_hashes_of

# What an eviction keeps: the highest by the first column, then by the second, then by key.
PRIORITIES = {"age": ("last_step", "count"), "frequency": ("count", "last_step")}


class GrowingRowStorage(RowStorage):
    """Columns that grow as `key_map` gives out addresses.

    The kernels grow the rows when they add a key. Any other column may be shorter than the key map
    until it is next used.
    """

    def __init__(
        self, spec: LocalTableSpec, kernels: Kernels, changes: ChangeLog, key_map: KeyMap
    ) -> None:
        """Starts without columns. Those that are added grow to the size of `key_map`."""
        super().__init__(spec, kernels, changes)
        self._key_map = key_map

    def reserved(self, name: str) -> Shards:
        """Returns a column's variables, first grown to the key map's size if they may be short."""
        shards = self.variables[name]
        if name != "rows" and not on_disk(shards):
            self._kernels.reserve(shards, self._key_map.read_size(), self.columns[name].fill)
        return shards

    def in_memory(self) -> dict[str, Shards]:
        """Returns the variables of the columns that are not on disk."""
        return {name: shards for name, shards in self.variables.items() if not on_disk(shards)}

    def remove_from_disk(
        self, removed: tf.Tensor, moved_from: tf.Tensor, moved_to: tf.Tensor
    ) -> list[tf.Tensor]:
        """Returns the ops that drop the `removed` addresses and move others, in columns on disk."""
        return []

    def clear(self) -> None:
        """Drops every row of every column."""
        for shards in self.in_memory().values():
            for shard in shards:
                replace_shard(shard, tf.zeros((0, shard.shape[1]), shard.dtype))

    def _new_column(self, name: str, column: Column) -> Shards:
        return growing_column(column, self._kernels)


class DynamicTable(LocalTable):
    """A local table that gains a row for each new key, and may admit and evict rows by their use.

    The addresses in use have no gaps: a new row goes last, and the last rows fill any holes. A
    table that admits or evicts has the columns `"count"` and `"last_step"`: how often training has
    seen each key, and when last. Its `candidates` is a table of those alone (`has_rows=False`).

    Attributes:
        clock: The number of optimizer steps so far, in which ages are measured.
        capacity: The most keys that all ranks together keep after a step, or None.
    """

    key_map: HashKeyMap
    storage: GrowingRowStorage
    rows_are_weights = False
    candidates: "DynamicTable | None"

    def __init__(
        self, spec: LocalTableSpec, job: Job, kernels: Kernels, has_rows: bool = True
    ) -> None:
        """Makes this rank's part of a dynamic table, still without keys.

        With `has_rows=False` it only counts keys: it is another table's `candidates`, the keys that
        have not yet been seen `admit_after` times.
        """
        super().__init__(spec, job, kernels)
        table = spec.table
        self.capacity = table.capacity if has_rows else table.candidate_capacity
        # The two columns by which eviction orders the rows. The lowest go first.
        self._priority = PRIORITIES[table.eviction if has_rows else "age"]
        self.counts_keys = table.capacity is not None or table.admit_after > 1
        # This rank's rows and everyone's, when the ranks last counted.
        self._last_counts = (0, 0)
        with tf.init_scope(), table_device(table, kernels):
            # It holds no rows, and only receives the table's gradient.
            self.anchors = [tf.Variable(tf.zeros((0, table.output_dim)))]
            with tf.device(HOST):
                # The number of optimizer steps so far, in which ages are measured.
                self.clock = tf.Variable(np.int64(0), trainable=False)
            self.key_map = HashKeyMap(kernels, self.seed, self.initializer.uniform)
            # Keeps the rows in the order of eviction.
            self._tree = None if self.capacity is None else kernels.new_tree()
            self.storage = self._new_storage()
            if has_rows:
                self._add_rows()
        if has_rows and table.key_dtype == STRING:
            self.storage.add_column(STRING_KEY_COLUMN, STRING_COLUMN)
        if self.counts_keys:
            self.storage.add_column("count", INTEGER_COLUMN)
            self.storage.add_column("last_step", INTEGER_COLUMN)
        if has_rows and table.admit_after > 1:
            self.candidates = DynamicTable(spec, job, kernels, has_rows=False)

    def _new_storage(self) -> GrowingRowStorage:
        return GrowingRowStorage(self.spec, self.kernels, self.changes, self.key_map)

    # Finding and creating rows.

    @property
    def keyed(self) -> KeyedRows:
        """The key map with all columns in memory, so that the kernels can grow them together."""
        columns = self.storage.in_memory()
        rows = columns.pop("rows", None)
        strings = columns.pop(STRING_KEY_COLUMN, None)
        others = [(shards, self.storage.columns[name].fill) for name, shards in columns.items()]
        return dataclasses.replace(
            self.key_map.keyed, rows=rows, other_columns=others, strings=strings
        )

    @property
    def ranking(self) -> EvictionRanking | None:
        """The variables that order the rows for eviction, if the table has a capacity."""
        if self._tree is None:
            return None
        scores = [*(self.variables[name] for name in self._priority), self.key_map.keys]
        return EvictionRanking(self._tree, self.key_map.keyed.size, scores)

    @property
    def counters(self) -> Counters:
        """The variables that record the use of the rows, in a table that `counts_keys`."""
        return Counters(
            size=self.key_map.keyed.size,
            clock=self.clock,
            counts=self.variables["count"],
            last_steps=self.variables["last_step"],
            changed_bits=self.changes.marks,
            ranking=self.ranking,
        )

    def string_ids(self, strings: tf.Tensor, create: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the strings' int64 ids, and at most one string for which no id is free.

        An unknown string gets -1 or, with `create`, an unused id.
        """
        return self.kernels.find_string_ids(self.keyed, strings, key_hashes_of(strings), create)

    def find(self, keys: tf.Tensor, create: bool = False) -> tf.Tensor:
        return find_rows({self: KeyQuery(keys)}, create)[self]

    def after_new_rows(self, addresses: tf.Tensor) -> tf.Tensor:
        """Returns `addresses`, as a tensor that is ready only once their new rows are written.

        Inside control flow, rows are read through a view, which would not wait for them.
        """
        shards = self.storage.in_memory().get("rows", [])
        reads = [tf.raw_ops.VariableShape(input=shard.handle) for shard in shards]
        with tf.control_dependencies(reads):
            return tf.identity(addresses)

    def _rerank(self, addresses: tf.Tensor) -> None:
        """Updates the eviction order, if there is one, after the rows at `addresses` changed."""
        if self.ranking is not None:
            self.kernels.rerank(self.ranking, addresses)

    # Between steps.

    def total_rows(self) -> tuple[int, bool]:
        """Returns the number of rows on all ranks, and whether it is exact and not an estimate.

        The last count holds as long as this rank has as many rows as it had then.
        """
        own = self.local_rows()
        counted_own, counted_total = self._last_counts
        if own == counted_own and self.is_remote:
            return counted_total, True
        # A hash deals the keys evenly.
        return own * self.partition.ranks, not self.is_remote

    def note_total_rows(self, rows: int) -> None:
        """Records the row count over all ranks, and this rank's own at that moment."""
        self._last_counts = (self.local_rows(), rows)

    def write(self, ids: np.ndarray, values: dict[str, np.ndarray]) -> None:
        """Sets some columns of distinct, owned ids, and creates any rows that they lack.

        Unless `values` has `"last_step"`, the rows count as admitted and as seen by the next step.
        """
        if self.counts_keys and "last_step" not in values:
            counts = np.maximum(self.read(ids, "count"), self.table.admit_after)
            now = np.full_like(counts, int(self.clock) + 1)
            values = {"count": counts, "last_step": now, **values}
        try:
            super().write(ids, values)
        finally:
            if self._tree is not None:
                addresses = self._addresses(ids)
                self._rerank(tf.boolean_mask(addresses, addresses >= 0))

    def delete(self, ids: np.ndarray) -> None:
        """Removes the rows of ids that this rank owns, and skips unknown ids.

        The `holders`, which keep values by key, such as accumulated gradients, drop them too.
        """
        self.changes.writes += 1
        for holder in list(self.holders):
            holder.forget(ids)
        held = ids[self.contains(ids)]
        old_size = self.local_rows()
        for start, stop in row_chunks(len(held), self.output_dim):
            # The table's position in the call, and scores that end with the key, and the address.
            proposals = np.zeros((stop - start, 5), np.int64)
            proposals[:, 3] = held[start:stop]
            proposals[:, 4] = self.find(tf.constant(held[start:stop]))
            remove_rows([self], tf.constant(proposals))
        if "rows" in self.storage.in_memory():
            # An evicted row may linger beyond the last one, but a deleted row must not.
            for start, stop in row_chunks(len(held), self.output_dim):
                freed = tf.range(old_size - stop, old_size - start, dtype=tf.int64)
                self.storage.reset("rows", freed)

    def clear(self, overwritten: Sequence[str] = ()) -> None:
        """Removes all keys and their rows, whichever columns are to be `overwritten`."""
        self.changes.before_changing_all()
        self.changes.note_deletion()
        self.non_finite_reports.clear()
        self.key_map.clear()
        self.storage.clear()
        self.settler.load_history(None)
        self._rerank(tf.zeros(0, tf.int64))

    def get_state(self) -> dict[str, Any]:
        """Returns the seed, and the `clock`: the number of optimizer steps so far."""
        return {"seed": int(self.seed), "clock": int(self.clock)}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if "clock" in state:
            self.clock.assign(int(state["clock"]))


def find_rows(queries: dict[DynamicTable, KeyQuery], create: bool) -> dict[DynamicTable, tf.Tensor]:
    """Returns the keys' addresses in tables that share their kernels, and counts nothing.

    An unknown key gets -1 or, with `create`, a new row. It is one kernel call, so if memory runs
    out none of the tables gains a key.
    """
    if not queries:
        return {}
    # The kernels can only draw uniform initial values.
    old_sizes = {
        table: table.key_map.read_size()
        for table in queries
        if create and "rows" in table.variables and not table.initializer.is_uniform
    }
    kernels = next(iter(queries)).kernels
    found = kernels.find_rows([table.keyed for table in queries], list(queries.values()), create)
    for table, old_size in old_sizes.items():
        created = tf.range(old_size, table.key_map.read_size())
        values = table.initializer.rows(table.keys_at(created), table.output_dim, table.seed)
        scatter_rows(table.rows, created, values)
    return dict(zip(queries, found, strict=True))


def remove_rows(tables: list[DynamicTable], proposals: tf.Tensor) -> None:
    """Removes distinct rows from tables that share their kernels. The last rows fill the holes.

    `proposals` names the rows, in the form that `KeyKernels` describes.
    """
    kernels = tables[0].kernels
    removals = kernels.plan_removals([table.key_map.keyed.size for table in tables], proposals)
    changing: list[tuple[LocalTable, tf.Tensor]] = []
    shrinking = []
    for table, removal in zip(tables, removals, strict=True):
        changing += [(table, removal.addresses), (table, removal.moved_from)]
        shrinking.append(Shrinking(removal, table.keyed, table.changes.marks, table.ranking))
    logged = _log_removed_keys(tables, removals, tf.size(proposals) > 0)
    # Saves must hear of the removal, and copy any rows that they still need, before rows move.
    with setting_aside(changing), tf.control_dependencies([logged]):
        from_disk = []
        for table, (_, addresses, holes, moved_from) in zip(tables, removals, strict=True):
            from_disk += table.storage.remove_from_disk(addresses, moved_from, holes)
        with tf.control_dependencies(from_disk):
            kernels.remove_rows(shrinking)


def _log_removed_keys(
    tables: list[DynamicTable], removals: list[Removal], has_any: tf.Tensor
) -> tf.Tensor:
    """Returns an op that tells the tables' change logs which keys go, once a save needs that."""
    logs = [weakref.proxy(table.changes) for table in tables]

    def log(*keys_by_table: np.ndarray) -> None:
        for changes, keys in zip(logs, keys_by_table, strict=True):
            if len(keys):
                # The kernels mark the addresses.
                changes.before_removal(keys)

    # A log has marks from the first save that holds a row of its table.
    with on_host():
        shapes = [
            tf.raw_ops.VariableShape(input=table.changes.marks.handle, out_type=tf.int64)
            for table in tables
        ]
        is_tracked = tf.reduce_any(tf.stack(shapes) > 0)
    return call_python_if(has_any & is_tracked, log, lambda: [own.keys for own in removals])
