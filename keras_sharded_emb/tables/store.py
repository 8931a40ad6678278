"""One table's rows on this rank: what fixed and dynamic storage have in common."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_sharded_emb.distributed import job
from keras_sharded_emb.kernels.interface import Kernels, Shards
from keras_sharded_emb.kernels.portable.rows import gather_or_fill, gather_rows, scatter_rows
from keras_sharded_emb.kernels.rules import Slot
from keras_sharded_emb.tables.buffers import Fill
from keras_sharded_emb.tables.partition import Partition
from keras_sharded_emb.tables.plan import Plan, replica_bytes
from keras_sharded_emb.tables.specs import Table


class Column(NamedTuple):
    """The rows themselves, an optimizer slot, or a dynamic table's counts or ages."""

    dtype: str
    width: int
    fill: float = 0.0


class Segment(NamedTuple):
    """Rows that can be read in order: a shard, or all of a dynamic table (without `ids`)."""

    size: int
    ids: range | None


class Store:
    """Nothing here is collective. The methods that take NumPy arrays are for use between steps.

    Attributes:
        variables: The shards of each column.
        anchors: The variables that receive the table's gradient. A rank without rows has an
            empty one, or its tape would never run the backward exchange.
        counters: Statistics that lookups add to, while a callback wants them.
        features: How its layer looks it up, for the ranks to compare.
        plan: Its layer's, which may have a memory budget.
    """

    candidates: "Store | None" = None
    plan: Plan | None = None
    counts_keys = False

    def __init__(self, table: Table, partition: Partition, kernels: Kernels) -> None:
        self.table = table
        self.partition = partition
        self.kernels = kernels
        self.input_dim, self.output_dim = table.input_dim, table.output_dim
        self.label = table.label
        self.optimizer_name: str | None = None
        self.variables: dict[str, Shards] = {}
        self.anchors: Shards = []
        self.counters: tf.Variable | None = None
        self.features: list[Any] = []
        self._columns: dict[str, Column] = {}
        self._slot_names: list[str] = []

    @property
    def shards(self) -> Shards:
        return self.variables["rows"] if self.partition.local_shards(job.rank()) else []

    @property
    def is_remote(self) -> bool:
        """Whether a lookup needs other ranks."""
        return self.partition.ranks > 1 and not self.partition.replicated

    @property
    def allreduce_bytes(self) -> int:
        ranks = self.partition.ranks if self.partition.replicated else 1
        return replica_bytes(self.partition.rows, self.output_dim, ranks)

    def columns(self) -> dict[str, Column]:
        return dict(self._columns)

    def owns(self, ids: np.ndarray) -> np.ndarray:
        if not self.is_remote:
            return np.ones(np.shape(ids), bool)
        return np.asarray(self.partition.owner(ids) == job.rank())

    def drop_slots(self) -> None:
        for name in self._slot_names:
            del self.variables[name], self._columns[name]
        self._slot_names, self.optimizer_name = [], None

    def set_slots(
        self, optimizer_name: str, slots: list[Slot], existing: list[Shards] | None = None
    ) -> list[Shards]:
        """Makes an optimizer's state, new or `existing`, the one that files hold."""
        self.drop_slots()
        for place, slot in enumerate(slots):
            column = Column("float32", 1 if slot.per_row else self.output_dim, float(slot.fill))
            if existing is None:
                self._add_column(slot.name, column)
            else:
                self.variables[slot.name], self._columns[slot.name] = existing[place], column
            self._slot_names.append(slot.name)
        self.optimizer_name = optimizer_name
        return [self.variables[name] for name in self._slot_names]

    def reset_slots(self) -> None:
        size = self.local_rows()
        for name in self._slot_names:
            step = (1 << 22) // self._columns[name].width + 1
            for start in range(0, size, step):
                self._reset(name, tf.range(start, min(start + step, size), dtype=tf.int64))

    def read(self, ids: np.ndarray, column: str = "rows") -> np.ndarray:
        """The values of owned ids, with the column's fill for a key that has no row."""
        addresses = self._addresses(np.asarray(ids, np.int64), create=False)
        shards = self._reserved(column)
        if (addresses >= 0).all():
            return np.asarray(gather_rows(shards, tf.constant(addresses)))
        fill = self._columns[column].fill
        return np.asarray(gather_or_fill(shards, tf.constant(addresses), fill))

    def contains(self, ids: np.ndarray) -> np.ndarray:
        return self._addresses(np.asarray(ids, np.int64), create=False) >= 0

    def write(self, ids: np.ndarray, values: dict[str, np.ndarray]) -> None:
        """Sets some columns of distinct, owned ids. A dynamic table creates their rows."""
        addresses = tf.constant(self._addresses(np.asarray(ids, np.int64), create=True))
        for column, rows in values.items():
            tensor = tf.convert_to_tensor(np.asarray(rows, self._columns[column].dtype))
            scatter_rows(self._reserved(column), addresses, tensor)

    def local_rows(self) -> int:
        return sum(segment.size for segment in self.segments())

    def segments(self) -> list[Segment]:
        raise NotImplementedError

    def read_segment(self, index: int, column: str, start: int, stop: int) -> np.ndarray:
        raise NotImplementedError

    def segment_keys(self, index: int, start: int, stop: int) -> np.ndarray:
        raise NotImplementedError

    def write_segment(self, index: int, column: str, count: int, fill: Fill) -> None:
        raise NotImplementedError

    def clear(self) -> None:
        raise NotImplementedError

    def ids_at(self, addresses: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def addresses_of(self, ids: np.ndarray) -> np.ndarray:
        return self._addresses(ids, create=False)

    def get_state(self) -> dict[str, Any]:
        """What a checkpoint needs besides the columns; the same on every rank."""
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        pass

    def device(self) -> contextlib.AbstractContextManager[Any]:
        pinned = self.table.host_memory or self.kernels.name == "native"
        return tf.device("/CPU:0") if pinned else contextlib.nullcontext()

    def _add_column(self, name: str, column: Column) -> None:
        with tf.init_scope(), self.device():
            self.variables[name] = self._new_column(name, column)
        self._columns[name] = column

    def _reset(self, name: str, addresses: tf.Tensor) -> None:
        column = self._columns[name]
        fill = tf.constant(np.array(column.fill, column.dtype))
        values = tf.fill((tf.size(addresses), column.width), fill)
        scatter_rows(self._reserved(name), addresses, values)

    def _reserved(self, column: str) -> Shards:
        """The column's variables, with room for every row."""
        return self.variables[column]

    def _new_column(self, name: str, column: Column) -> Shards:
        raise NotImplementedError

    def _addresses(self, ids: np.ndarray, create: bool) -> np.ndarray:
        raise NotImplementedError
