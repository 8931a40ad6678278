"""One table's rows on this rank: what fixed and dynamic storage have in common."""

import contextlib
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Final, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.internals.buffers import Fill
from keras_sharded_emb.internals.variables import watch_writes
from keras_sharded_emb.kernels.interface import Gradient, Kernels, Shards, Update
from keras_sharded_emb.kernels.portable.rows import (
    gather_or_fill,
    gather_rows,
    scatter_rows,
    spoiled_rows,
)
from keras_sharded_emb.kernels.rules import Rule
from keras_sharded_emb.specs.layout import Column, row_chunks
from keras_sharded_emb.specs.partition import Partition
from keras_sharded_emb.specs.plan import Plan
from keras_sharded_emb.tables.changes import ChangeRecord
from keras_sharded_emb.tables.suspects import Suspects
from keras_sharded_emb.tables.table import Table

# The name under which a dynamic store's keys are read beside its columns.
KEYS = "keys"


class StoreSpec(NamedTuple):
    """What a layer has decided for one table.

    Attributes:
        plan: The layer's, which may have a memory budget.
        label: How errors name the table.
        lookups: How the layer looks it up, for the ranks to compare.
    """

    table: Table
    partition: Partition
    plan: Plan
    seed: int
    label: str
    lookups: list[Any]


class OptimizerState(NamedTuple):
    """A store's slots for one optimizer, which keeps this record and hands it back."""

    name: str
    rule: Rule
    slots: dict[str, Shards]


class Segment(NamedTuple):
    """Rows that can be read in order: a shard, or all of a dynamic table (without `ids`)."""

    size: int
    ids: range | None


class Reader(Protocol):
    """A `Snapshot` that another thread reads."""

    def set_aside(self, addresses: np.ndarray) -> None: ...

    def wait(self) -> None: ...


class Store:
    """An *address* is a place in its variables, and is good for one step. Keys and ids last.

    Nothing here is collective. The methods that take NumPy arrays are for use between steps.

    Attributes:
        rows_are_weights: Whether the anchors hold the rows, so that Keras can see them.
        counts_keys: Whether it must be sent every occurrence of a key, and not only one.
        candidates: The keys that wait for admission, as a store without rows.
        anchors: The variables that receive the table's gradient. A rank without rows has an
            empty one, or its tape would never run the backward exchange.
        variables: The shards of each column.
        readers: Those that must see each row before it changes.
        writes: How often rows have been set outside a step.
    """

    rows_are_weights: ClassVar[bool]
    counts_keys = False
    candidates: "Store | None" = None
    anchors: Shards

    def __init__(self, spec: StoreSpec, job: Job, kernels: Kernels) -> None:
        self.spec: Final = spec
        self.job: Final = job
        self.kernels: Final = kernels
        self.variables: Final[dict[str, Shards]] = {}
        self.table, self.partition, self.label = spec.table, spec.partition, spec.label
        self.input_dim, self.output_dim = spec.table.input_dim, spec.table.output_dim
        self._columns: dict[str, Column] = {}
        self._optimizer: OptimizerState | None = None
        self._load: tf.Variable | None = None
        self.changes: Final = ChangeRecord()
        self.suspects: Final = Suspects()
        self.readers: Final[list[Reader]] = []
        self.writes = 0

    @property
    def is_remote(self) -> bool:
        """Whether a lookup needs other ranks."""
        return self.partition.ranks > 1 and not self.partition.replicated

    @property
    def rows(self) -> Shards:
        """The variables that addresses point into."""
        return self.variables["rows"]

    @property
    def shards(self) -> Shards:
        return self.rows if self.partition.local_shards(self.job.rank) else []

    def columns(self) -> dict[str, Column]:
        return dict(self._columns)

    def shards_of(self, names: Iterable[str], with_keys: bool = False) -> dict[str, Shards]:
        """The variables of some columns, with room for every row."""
        return {name: self._reserved(name) for name in names}

    def find(self, keys: tf.Tensor, create: bool = False) -> tf.Tensor:
        """The keys' addresses. One without a row gets -1 or, with `create`, a new row."""
        raise NotImplementedError

    def keys_at(self, addresses: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    @property
    def optimizer_name(self) -> str | None:
        return None if self._optimizer is None else self._optimizer.name

    @property
    def slot_names(self) -> list[str]:
        return [] if self._optimizer is None else list(self._optimizer.slots)

    def new_state(self, optimizer_name: str, rule: Rule) -> OptimizerState:
        with tf.init_scope(), self._device():
            slots = {
                name: self._watched_column(name, x) for name, x in self._slots_of(rule).items()
            }
        self._adopt(state := OptimizerState(optimizer_name, rule, slots))
        return state

    def use_state(self, state: OptimizerState) -> None:
        """Makes an optimizer's state the one that updates change and files hold."""
        if self.counts_keys and state.slots and state is not self._optimizer:
            raise RuntimeError(
                f"{self.label} moves its rows as it evicts, and another optimizer has taken over "
                "their state. Train it with one optimizer, or compile with a new one."
            )
        self._adopt(state)

    def drop_state(self) -> None:
        for name in self.slot_names:
            del self.variables[name], self._columns[name]
        self._optimizer = None

    def update_for(self, gradients: list[Gradient], rate: tf.Tensor, step: tf.Tensor) -> Update:
        """What the kernels need to apply `gradients`, with the state that is in use."""
        assert self._optimizer is not None
        slots = list(map(self._reserved, self._optimizer.slots))
        rule, marks = self._optimizer.rule, self.changes.marks
        return Update(rule, rate, step, self.rows, slots, gradients, marks)

    def constrain(self, gradients: list[Gradient]) -> tf.Tensor:
        """Applies the constraint to the rows of `gradients`. Returns the addresses it spoils."""
        assert self.table.embeddings_constraint is not None
        addresses = tf.unique(tf.concat([gradient.bags.ids for gradient in gradients], 0))[0]
        addresses = tf.boolean_mask(addresses, addresses >= 0)
        before = gather_rows(self.rows, addresses)
        after = self.table.embeddings_constraint(before)
        scatter_rows(self.rows, addresses, after)
        return spoiled_rows(addresses, [before], [after])

    def set_aside(self, addresses: np.ndarray) -> None:
        for reader in list(self.readers):
            reader.set_aside(addresses)

    def measure_load(self, is_wanted: bool) -> None:
        """Steps that are traced from now on add to `take_load`, or do not."""
        self._load = tf.Variable(tf.zeros(4, tf.int64), trainable=False) if is_wanted else None

    @property
    def measures_load(self) -> bool:
        return self._load is not None

    def add_load(self, asked: tf.Tensor, served: tf.Tensor, sent: tf.Tensor) -> None:
        """For one call: how many ids this rank asked for, the addresses served, and bytes sent."""
        assert self._load is not None
        distinct = tf.math.count_nonzero(tf.unique(served)[0] >= 0)
        self._load.assign_add([asked, tf.size(served, tf.int64), distinct, sent])

    def take_load(self) -> list[int]:
        """Ids asked for, keys served, distinct rows and bytes sent, since the last call."""
        assert self._load is not None
        totals = self._load.numpy().tolist()
        self._load.assign(tf.zeros(4, tf.int64))
        return list(totals)

    def owns(self, ids: np.ndarray) -> np.ndarray:
        if not self.is_remote:
            return np.ones(np.shape(ids), bool)
        return np.asarray(self.partition.owner(ids) == self.job.rank)

    def out_of_range(self, ids: np.ndarray) -> np.ndarray:
        """The flat positions of the ids that the table can never hold."""
        return np.zeros(0, np.int64)

    def contains(self, ids: np.ndarray) -> np.ndarray:
        return np.asarray(self._addresses(ids)) >= 0

    def read(self, ids: np.ndarray, column: str = "rows") -> np.ndarray:
        """The values of owned ids, with the column's fill for a key that has no row."""
        addresses, shards = self._addresses(ids), self._reserved(column)
        if (np.asarray(addresses) >= 0).all():
            return np.asarray(gather_rows(shards, addresses))
        return np.asarray(gather_or_fill(shards, addresses, self._columns[column].fill))

    def write(self, ids: np.ndarray, values: dict[str, np.ndarray]) -> None:
        """Sets some columns of distinct, owned ids. A dynamic table creates their rows."""
        addresses = self._addresses(ids, create=True)
        self._before_changing(np.asarray(addresses))
        self.writes += 1
        for column, rows in values.items():
            tensor = tf.convert_to_tensor(np.asarray(rows, self._columns[column].dtype))
            scatter_rows(self._reserved(column), addresses, tensor)

    def clear(self, overwritten: Sequence[str] = ()) -> None:
        """Prepares for a load. It may skip the columns that will be `overwritten` for every row."""
        self._before_changing_all()
        self.suspects.clear()
        for name in self.slot_names:
            count = 0 if name in overwritten else self.local_rows()
            for start, stop in row_chunks(count, self._columns[name].width):
                self._reset(name, tf.range(start, stop, dtype=tf.int64))

    def local_rows(self) -> int:
        return sum(segment.size for segment in self.segments())

    def total_rows(self) -> tuple[int, bool]:
        """The rows of all ranks, and whether that is a count and not an estimate."""
        return self.partition.rows, True

    def note_total_rows(self, rows: int) -> None:
        """The ranks have just counted."""

    def warn_if_never_filled(self) -> None:
        """It is being trained by a lookup that creates no rows."""

    def segments(self) -> list[Segment]:
        raise NotImplementedError

    def read_segment(self, index: int, column: str, start: int, stop: int) -> np.ndarray:
        raise NotImplementedError

    def segment_keys(self, index: int, start: int, stop: int) -> np.ndarray:
        raise NotImplementedError

    def write_segment(self, index: int, column: str, count: int, fill: Fill) -> None:
        """Sets the first `count` rows of a segment that has `ids`, after `clear`."""
        raise NotImplementedError

    def get_state(self) -> dict[str, Any]:
        """What a checkpoint needs besides the columns; the same on every rank."""
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        pass

    def _device(self) -> contextlib.AbstractContextManager[Any]:
        pinned = self.table.host_memory or self.kernels.name == "native"
        return tf.device("/CPU:0") if pinned else contextlib.nullcontext()

    def _before_changing(self, addresses: np.ndarray) -> None:
        self.set_aside(addresses)
        self.changes.note(addresses)

    def _before_changing_all(self) -> None:
        for reader in list(self.readers):
            reader.wait()
        self.changes.forget()
        self.writes += 1

    def _before_another_writes(self) -> None:
        """Such as `set_weights` or a plain optimizer. A traced write may run at any later time."""
        self._before_changing_all()
        self.changes.is_complete &= tf.executing_eagerly()

    def _watched_column(self, name: str, column: Column) -> Shards:
        shards = self._new_column(name, column)
        weak = weakref.WeakMethod(self._before_another_writes)

        def writing(_: tf.Variable) -> contextlib.AbstractContextManager[None]:
            if (prepare := weak()) is not None:
                prepare()
            return contextlib.nullcontext()

        for shard in shards:
            watch_writes(shard, writing)
        return shards

    def _adopt(self, state: OptimizerState) -> None:
        self.drop_state()
        self._optimizer = state
        self.variables.update(state.slots)
        self._columns.update(self._slots_of(state.rule))

    def _slots_of(self, rule: Rule) -> dict[str, Column]:
        width = self.output_dim
        return {x.name: Column(1 if x.per_row else width, float(x.fill)) for x in rule.slots()}

    def _add_column(self, name: str, column: Column) -> None:
        with tf.init_scope(), self._device():
            self.variables[name] = self._watched_column(name, column)
        self._columns[name] = column

    def _reset(self, name: str, addresses: tf.Tensor) -> None:
        column = self._columns[name]
        fill = tf.constant(np.array(column.fill, column.dtype))
        values = tf.fill((tf.size(addresses), column.width), fill)
        scatter_rows(self._reserved(name), addresses, values)

    def _addresses(self, ids: np.ndarray, create: bool = False) -> tf.Tensor:
        return self.find(tf.constant(self.partition.key(np.asarray(ids, np.int64))), create)

    def _reserved(self, column: str) -> Shards:
        """The column's variables, with room for every row."""
        return self.variables[column]

    def _new_column(self, name: str, column: Column) -> Shards:
        raise NotImplementedError
