"""Storage for a table that takes any int64 key and holds only the rows in use."""

import warnings
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.internals.graphs import call_python_if
from keras_sharded_emb.kernels.interface import Kernels, KeyedRows, Shards
from keras_sharded_emb.kernels.portable.rows import gather_rows, mark, replace, scatter_rows
from keras_sharded_emb.specs.layout import Column
from keras_sharded_emb.tables.eviction import choose_victims
from keras_sharded_emb.tables.snapshot import setting_aside
from keras_sharded_emb.tables.store import KEYS, Segment, Store, StoreSpec

# What an eviction keeps: the highest by the first column, then by the second, then by key.
PRIORITIES = {"age": ("last_step", "count"), "frequency": ("count", "last_step")}
INTEGERS = Column(1, dtype="int64")


class DynamicStore(Store):
    """Rows sit at addresses 0 to `size - 1`, in the order of their creation.

    A column other than the rows may be shorter than that until it is next used.

    Attributes:
        clock: The number of optimizer steps so far, in which ages are told.
    """

    rows_are_weights = False
    candidates: "DynamicStore | None"

    def __init__(self, spec: StoreSpec, job: Job, kernels: Kernels, has_rows: bool = True) -> None:
        super().__init__(spec, job, kernels)
        table = spec.table
        self._initializer = table.row_initializer()
        self.capacity = table.capacity if has_rows else table.candidate_capacity
        self._priority = PRIORITIES[table.eviction if has_rows else "age"]
        self.counts_keys = table.capacity is not None or table.admit_after > 1
        self._is_filled = False
        # This rank's rows and everyone's, when the ranks last counted.
        self._counted = (0, 0)
        if has_rows:
            self._add_column("rows", Column(table.output_dim))
        if self.counts_keys:
            self._add_column("count", INTEGERS)
            self._add_column("last_step", INTEGERS)
        if has_rows and table.admit_after > 1:
            self.candidates = DynamicStore(spec, job, kernels, has_rows=False)
        with tf.init_scope(), self._device():
            self.anchors = [tf.Variable(tf.zeros((0, table.output_dim)))]
            self.clock, size, seed = (
                tf.Variable(value, dtype=tf.int64, trainable=False) for value in (0, 0, spec.seed)
            )
            keys = self._new_column(KEYS, INTEGERS)
            rows, initial = self.variables.get("rows"), self._initializer.uniform
            self.keyed = KeyedRows(kernels.new_index(), size, seed, keys, rows, initial)

    def shards_of(self, names: Iterable[str], with_keys: bool = False) -> dict[str, Shards]:
        return super().shards_of(names) | ({KEYS: self.keyed.keys} if with_keys else {})

    def find(self, keys: tf.Tensor, create: bool = False) -> tf.Tensor:
        before = self.keyed.size.read_value()
        addresses = self.kernels.find_rows([self.keyed], [keys], create)[0]
        if create and self.keyed.rows and not self._initializer.is_uniform:
            fresh = tf.range(before, self.keyed.size.read_value())
            values = self._initializer.rows(self.keys_at(fresh), self.output_dim, self.keyed.seed)
            scatter_rows(self.keyed.rows, fresh, values)
        return addresses

    def keys_at(self, addresses: tf.Tensor) -> tf.Tensor:
        return gather_rows(self.keyed.keys, addresses)[:, 0]

    @property
    def is_plain(self) -> bool:
        """Whether the kernels alone can do a training lookup, with other tables in one call."""
        return self._initializer.is_uniform and not self.counts_keys

    def find_in_training(self, keys: tf.Tensor) -> tf.Tensor:
        """Counts the keys and creates the rows that are due. All of a key's occurrences agree."""
        if not self.counts_keys:
            return self.find(keys, create=True)
        distinct, positions, counts = tf.unique_with_counts(keys, tf.int64)
        if self.candidates is not None:
            self._admit(self.candidates, distinct, counts)
        addresses = self.find(distinct, create=self.candidates is None)
        present = addresses >= 0
        self._count(tf.boolean_mask(addresses, present), tf.boolean_mask(counts, present))
        return tf.gather(addresses, positions)

    def once_written(self, addresses: tf.Tensor) -> tf.Tensor:
        """Inside control flow rows are read through a view, which does not wait for new ones."""
        reads = [tf.raw_ops.VariableShape(input=shard.handle) for shard in self.rows]
        with tf.control_dependencies(reads):
            return tf.identity(addresses)

    def end_step(self, total_rows: tf.Tensor) -> None:
        """Ages the rows and evicts. It is collective; `total_rows` counts all ranks."""
        self.clock.assign_add(1, read_value=False)
        if self.capacity is not None:
            tf.cond(total_rows > self.capacity, self._evict, lambda: tf.constant(False))

    def before_removing(self, keys: np.ndarray, addresses: np.ndarray) -> None:
        """The keys are about to go, and the addresses to get other rows or none."""
        self._before_changing(addresses)
        self.changes.note_removed(keys.copy())

    def total_rows(self) -> tuple[int, bool]:
        own, (counted_own, total) = self.local_rows(), self._counted
        if own == counted_own and self.is_remote:
            return total, True
        # A hash deals the keys evenly.
        return own * self.partition.ranks, not self.is_remote

    def note_total_rows(self, rows: int) -> None:
        self._counted = self.local_rows(), rows
        self._is_filled |= rows > 0

    def note_filled(self) -> None:
        """A lookup that creates rows has been run or traced."""
        self._is_filled = True

    def warn_if_never_filled(self) -> None:
        with tf.init_scope():
            is_empty = not (self._is_filled or self.local_rows())
        if is_empty:
            warnings.warn(
                f"{self.label} is being trained, but it is empty and was only called with "
                "training=False, which creates no rows. Pass training=True, or freeze the table.",
                stacklevel=1,
            )

    def segments(self) -> list[Segment]:
        return [Segment(int(self.keyed.size), None)]

    def read_segment(self, index: int, column: str, start: int, stop: int) -> np.ndarray:
        return np.asarray(gather_rows(self._reserved(column), self._range(start, stop)))

    def segment_keys(self, index: int, start: int, stop: int) -> np.ndarray:
        return np.asarray(self.keys_at(self._range(start, stop)))

    def clear(self, overwritten: Sequence[str] = ()) -> None:
        self._before_changing_all()
        self.suspects.clear()
        removed = self.keys_at(tf.range(self.keyed.size.read_value()))
        self.keyed.size.assign(0)
        for shards in (self.keyed.keys, *self.variables.values()):
            for shard in shards:
                replace(shard, tf.zeros((0, shard.shape[1]), shard.dtype))
        self.kernels.reindex(self.keyed, removed)

    def get_state(self) -> dict[str, Any]:
        return {"seed": int(self.keyed.seed), "clock": int(self.clock)}

    def set_state(self, state: dict[str, Any]) -> None:
        for name, variable in (("seed", self.keyed.seed), ("clock", self.clock)):
            if name in state:
                variable.assign(int(state[name]))

    def _admit(self, candidates: "DynamicStore", distinct: tf.Tensor, counts: tf.Tensor) -> None:
        unknown = self.find(distinct) < 0
        keys, counts = tf.boolean_mask(distinct, unknown), tf.boolean_mask(counts, unknown)
        waiting = candidates.find(keys, create=True)
        totals = candidates._count(waiting, counts)
        due = totals >= self.table.admit_after
        # An admitted key starts from nothing if it is evicted later.
        for column in ("count", "last_step"):
            candidates._reset(column, tf.boolean_mask(waiting, due))
        addresses = self.find(tf.boolean_mask(keys, due), create=True)
        self._count(addresses, tf.boolean_mask(totals - counts, due))

    def _count(self, addresses: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        shards = self._reserved("count")
        totals = gather_rows(shards, addresses) + counts[:, None]
        now = tf.fill(tf.shape(totals), self.clock + 1)
        mark(self.changes.marks, addresses)
        with setting_aside([(self, addresses)]):
            scatter_rows(shards, addresses, totals)
            scatter_rows(self._reserved("last_step"), addresses, now)
        return totals[:, 0]

    def _evict(self) -> tf.Tensor:
        assert self.capacity is not None
        size = self.keyed.size.read_value()
        columns = {name: self._reserved(name) for name in self._columns}
        ranked = [*(columns[name] for name in self._priority), self.keyed.keys]
        scores = tf.concat([gather_rows(shards, tf.range(size)) for shards in ranked], 1)
        evicted = choose_victims(self.job, scores, self.capacity - self.capacity // 10)
        kept = size - tf.math.count_nonzero(evicted)
        # The last rows fill the holes, so that addresses stay contiguous.
        holes = tf.where(evicted[:kept])[:, 0]
        movers = kept + tf.where(~evicted[kept:])[:, 0]
        removed, freed = tf.boolean_mask(scores[:, -1], evicted), tf.range(kept, size)
        weak, changing = weakref.proxy(self), tf.concat([holes, freed], 0)
        noted = call_python_if(
            kept < size, lambda *values: weak.before_removing(*values), lambda: [removed, changing]
        )
        with tf.control_dependencies([noted]):
            for shards in (self.keyed.keys, *columns.values()):
                scatter_rows(shards, holes, gather_rows(shards, movers))
            for name in columns:
                self._reset(name, freed)
        self.keyed.size.assign(kept, read_value=False)
        self.kernels.reindex(self.keyed, removed)
        return tf.constant(True)

    def _range(self, start: int, stop: int) -> tf.Tensor:
        return tf.constant(np.arange(start, min(stop, int(self.keyed.size)), dtype=np.int64))

    def _reserved(self, column: str) -> Shards:
        shards = self.variables[column]
        self.kernels.reserve(shards, self.keyed.size.read_value(), self._columns[column].fill)
        return shards

    def _new_column(self, name: str, column: Column) -> Shards:
        empty = tf.zeros((0, column.width), column.dtype)
        return [
            tf.Variable(empty, shape=(None, column.width), trainable=False)
            for _ in range(self.kernels.stripes)
        ]
