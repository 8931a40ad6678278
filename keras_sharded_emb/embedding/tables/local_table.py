"""One table's rows on this rank: what fixed and dynamic tables have in common."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Final, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from keras_sharded_emb.compat.buffers import Fill
from keras_sharded_emb.compat.graphs import eagerly
from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.embedding.tables.bitmap import Bitmap
from keras_sharded_emb.embedding.tables.key_map import KeyMap
from keras_sharded_emb.embedding.tables.load import LoadMeter
from keras_sharded_emb.embedding.tables.optimizer_rules import may_lag
from keras_sharded_emb.embedding.tables.outside_access import watch_column
from keras_sharded_emb.embedding.tables.row_storage import OptimizerState, RowStorage
from keras_sharded_emb.embedding.tables.saving.changes import ChangeLog
from keras_sharded_emb.embedding.tables.saving.non_finite_reports import NonFiniteReports
from keras_sharded_emb.embedding.tables.settling import Settler
from keras_sharded_emb.embedding.tables.spec import LocalTableSpec, table_device
from keras_sharded_emb.format.dump.initial import InitialRows
from keras_sharded_emb.format.specs.catch_up import STAMPS
from keras_sharded_emb.format.specs.layout import (
    ROW_DTYPE,
    VALUES_PER_CHUNK,
    Column,
    first_overflow,
    row_chunks,
)
from keras_sharded_emb.format.specs.string_keys import STRING_KEY_COLUMN
from keras_sharded_emb.kernels.history import StepHistory
from keras_sharded_emb.kernels.interface import Kernels, RowIds, Shards
from keras_sharded_emb.kernels.lag import Lag, LagLink, read_present
from keras_sharded_emb.kernels.native.disk import DiskCounts
from keras_sharded_emb.kernels.portable.present import present_rows
from keras_sharded_emb.kernels.portable.rows import gather_rows
from keras_sharded_emb.kernels.rules import Rule

# The name under which the key map's keys are read beside the columns.
KEYS = "keys"


class StepCounts(NamedTuple):
    """How far training has come, the present step included.

    Attributes:
        updates: The number of optimizer updates, in int64.
        as_float: The same number in float32.
        batches: The number of batches, which is higher under gradient accumulation.
    """

    updates: tf.Tensor
    as_float: tf.Tensor
    batches: tf.Tensor


class Segment(NamedTuple):
    """Rows that can be read in order: a shard with its `ids`, or else all addresses."""

    size: int
    ids: range | None


class KeyHolder(Protocol):
    """Something outside the local table that holds values by key, such as accumulated gradients."""

    def forget(self, keys: np.ndarray) -> None:
        """Drops the values of keys that are being deleted."""


class LocalTable:
    """One rank's rows of a table: a key map, a row storage and a change log, kept in step.

    An *id* names a row of the whole table, and a *key* names it on its owner (`Partition.key`). An
    *address* is the row's position in the storage. It is good for one step; keys and ids last.

    Nothing here is collective. The methods that take NumPy arrays are for use between steps.

    The stored rows may *lag* behind their optimizer; see `format.specs.catch_up`. The methods that
    go by id read and write present values, and those that go by segment stored ones.

    Attributes:
        key_map: Turns keys into addresses. A subclass makes it.
        storage: Holds the rows and the other columns by address. A subclass makes it.
        changes: Tells saves which addresses have changed.
        rows_are_weights: Whether the anchors hold the rows, so that Keras can see them.
        is_sparse: Whether the table is fixed, and yet holds only the rows that were written.
        counts_keys: Whether the table must be sent every occurrence of a key, and not only one.
        candidates: The keys that wait for admission, as a local table without rows.
        anchors: The variables that receive the table's gradient. A rank without rows has an
            empty one, or its tape would never run the backward exchange.
        link: Tells lookups how the rows lag. None for a table whose rows never can.
        settler: Brings rows that lag up to date, for a change that is not a step.
        seed: For initial rows and for rounding. A restore may change it.
        load: While it is measured, what the steps have asked of the table.
        holders: The objects that must hear of a deleted key.
        is_half_restored: Whether the last restore failed after it had begun to change the model.
    """

    key_map: KeyMap
    storage: RowStorage
    rows_are_weights: ClassVar[bool]
    is_sparse: ClassVar[bool] = False
    counts_keys = False
    candidates: "LocalTable | None" = None
    anchors: Shards
    link: LagLink | None = None

    def __init__(self, spec: LocalTableSpec, job: Job, kernels: Kernels) -> None:
        """Sets up what all kinds of table share. A subclass adds the key map and the storage.

        Args:
            spec: What the layer has decided for the table, such as its partition and seed.
            job: The ranks, and the collectives between them.
            kernels: The implementation of the arithmetic on rows.
        """
        self.spec: Final = spec
        self.job: Final = job
        self.kernels: Final = kernels
        self.table = spec.table
        self.partition = spec.partition
        self.label = spec.label
        self.input_dim = spec.table.input_dim
        self.output_dim = spec.table.output_dim
        # Counts the lookups, while `TableStatistics` measures them.
        self.load: LoadMeter | None = None
        self.initializer: Final = spec.table.row_initializer()
        with tf.init_scope(), table_device(spec.table, kernels):
            self.seed: Final = tf.Variable(np.int64(spec.seed), trainable=False)
        self.changes: Final = ChangeLog()
        self.non_finite_reports: Final = NonFiniteReports()
        # Objects that keep values by key, and so must hear of a deleted key.
        self.holders: Final[weakref.WeakSet[KeyHolder]] = weakref.WeakSet()
        # Whether a failed restore has left a mix of old and saved rows.
        self.is_half_restored = False
        self.settler: Final = Settler(self)

    def _add_rows(self) -> None:
        """Makes the column of rows, once there is a storage."""
        self.storage.add_rows_column()
        if may_lag(self.table.optimizer, self.table):
            self.link = LagLink(self.rows, self.label)
        watch_column(self, "rows", self.rows)

    # Ownership, and the way from ids to addresses.

    @property
    def is_remote(self) -> bool:
        """Whether a lookup needs other ranks."""
        return self.partition.ranks > 1 and not self.partition.replicated

    @property
    def has_string_keys(self) -> bool:
        """Whether users' keys are strings. The methods still take int64 ids; see `string_ids`."""
        return STRING_KEY_COLUMN in self.storage.columns

    def owns(self, ids: np.ndarray) -> np.ndarray:
        """Returns, for each id, whether its row belongs on this rank."""
        if not self.is_remote:
            return np.ones(np.shape(ids), bool)
        return np.asarray(self.partition.owner(ids) == self.job.rank)

    def out_of_range(self, ids: np.ndarray) -> np.ndarray:
        """Returns the flat positions of the ids that the table can never hold."""
        if self.input_dim is None:
            return np.zeros(0, np.int64)
        return np.flatnonzero((ids < 0) | (ids >= self.input_dim))

    def string_ids(self, strings: tf.Tensor, create: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the int64 ids of string keys, and at most one string for which no id is free.

        An unknown string gets -1 or, with `create`, an unused id. The table does not change.
        """
        raise NotImplementedError

    def find(self, keys: tf.Tensor, create: bool = False) -> tf.Tensor:
        """Returns the keys' addresses. A key without a row gets -1 or, with `create`, a new row."""
        return self.key_map.find(keys, create)

    def keys_at(self, addresses: tf.Tensor) -> tf.Tensor:
        """Returns the key of the row at each address."""
        return self.key_map.keys_at(addresses)

    def addresses_of(self, ids: np.ndarray) -> np.ndarray:
        """Returns the addresses of ids that this rank owns, with -1 for an id that has none."""
        return np.asarray(self._addresses(ids))

    def contains(self, ids: np.ndarray) -> np.ndarray:
        """Returns whether each of some ids that this rank owns has a row."""
        return self.addresses_of(ids) >= 0

    def row_ids(self) -> RowIds:
        """Returns the seed and the way from address to id, which fix each row's random numbers."""
        return RowIds(self.seed, self.key_map.keys, *self.partition.id_pattern(self.job.rank))

    def _addresses(self, ids: np.ndarray, create: bool = False) -> tf.Tensor:
        """Returns the addresses of owned ids, for a read or, with `create`, for a write."""
        self.require_not_half_restored()
        keys = tf.constant(self.partition.key(np.asarray(ids, np.int64)))
        return self._find_outside_lookup(keys, create)

    def _find_outside_lookup(self, keys: tf.Tensor, create: bool = False) -> tf.Tensor:
        """Returns the keys' addresses like `find`, but never changes anything without `create`."""
        return self.find(keys, create)

    # The storage's columns.

    @property
    def variables(self) -> dict[str, Shards]:
        """The shards of each column."""
        return self.storage.variables

    @property
    def rows(self) -> Shards:
        """The variables of the embedding vectors, which addresses point into."""
        return self.storage.variables["rows"]

    @property
    def shards(self) -> Shards:
        """The variables of the rows, or none if they are on disk or this rank has no shard."""
        if self.is_on_disk or not self.partition.local_shards(self.job.rank):
            return []
        return self.rows

    def columns(self) -> dict[str, Column]:
        """Returns the width, fill value and dtype of each column but the stamps, by name."""
        return {name: column for name, column in self.storage.columns.items() if name != STAMPS}

    def shards_of(self, names: Iterable[str], with_keys: bool = False) -> dict[str, Shards]:
        """Returns the variables of some columns, with room for every row.

        `with_keys` adds the key map's column as `KEYS`, if the map has one.
        """
        shards = {name: self.storage.reserved(name) for name in names}
        if with_keys and self.key_map.keys:
            shards[KEYS] = self.key_map.keys
        return shards

    @property
    def is_on_disk(self) -> bool:
        return self.storage.is_on_disk

    def prefetch(self, keys: tf.Tensor) -> None:
        """Starts to read from disk the rows of a coming lookup's keys, which are not checked."""
        self.storage.prefetch(self._find_outside_lookup(keys))

    def read_uncached(self, positions: tf.Tensor) -> tf.Tensor:
        """Returns the float32 rows at a `Scan`'s positions, and leaves a disk's row cache as it is.

        A position is a fixed table's key on this rank, or a dynamic table's address.
        """
        stored = self._stored_uncached(positions)
        link = self.link
        if link is None:
            return present_rows(None, *stored)

        def read(links: list[LagLink], inputs: list[tf.Tensor]) -> list[tf.Tensor]:
            return [present_rows(links[0].lag_of_rows, *inputs)]

        return read_present([link], lambda: read([link], list(stored)), read, list(stored))[0]

    def _stored_uncached(self, positions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the addresses of the rows at a `Scan`'s positions, and their stored values."""
        return positions, gather_rows(self.rows, positions)

    def check_disk(self) -> None:
        """Raises if rows could not be written to the table's file."""
        self.storage.check_disk()

    def disk_counts(self) -> DiskCounts | None:
        """Returns the counters of the file and its row cache, or None for a table in memory."""
        return self.storage.disk_counts()

    # Optimizer state.

    @property
    def optimizer_name(self) -> str | None:
        """The name of the optimizer whose state is in use, if any."""
        state = self.storage.optimizer_state
        return None if state is None else state.name

    @property
    def slot_names(self) -> list[str]:
        """The names of those of `columns` that hold optimizer state."""
        return [name for name in self.storage.slot_names if name != STAMPS]

    @property
    def holds_one_state(self) -> bool:
        """Whether an optimizer's state is lost once another's is in use.

        Eviction moves only the state that is in use, and a file has room for only one.
        """
        return self.counts_keys or self.is_on_disk

    def new_state(
        self,
        optimizer_name: str,
        rule: Rule,
        history: tuple[StepHistory, int] | None,
        slots: Mapping[str, Shards],
    ) -> OptimizerState:
        """Makes and returns the optimizer state that `rule` needs, and puts it in use.

        Args:
            history: For a rule with a closed form, its history and the table's place in that.
            slots: The variables of those slots that exist already, and keep their values.
        """
        state = self.storage.new_state(optimizer_name, rule, history, slots)
        for name in state.slots.keys() - slots.keys():
            watch_column(self, name, state.slots[name])
        self._switch_to(state, has_old_slots=bool(slots))
        return state

    def uses(self, state: OptimizerState) -> bool:
        """Returns whether `state` is the one that updates change and files hold."""
        return state is self.storage.optimizer_state

    def use_state(self, state: OptimizerState) -> None:
        """Makes an optimizer's state the one that updates change and files hold.

        Raises RuntimeError if that state was lost when another optimizer took over.
        """
        if self.holds_one_state and state.columns and not self.uses(state):
            reason = "is on disk" if self.is_on_disk else "moves its rows as it evicts"
            raise RuntimeError(
                f"{self.label} {reason}, and another optimizer has taken over its state. Train it "
                "with one optimizer, or compile with a new one."
            )
        if self.uses(state):
            self.storage.use_state(state)
        else:
            self._switch_to(state)

    def drop_state(self) -> None:
        """Removes the columns of the optimizer state that is in use."""
        self._switch_to(None)

    @eagerly()
    def _switch_to(self, state: OptimizerState | None, has_old_slots: bool = False) -> None:
        """Puts another optimizer's state in use, or none, once no row lags behind the last one."""
        self.settler.unlink()
        if state is None:
            self.storage.drop_state()
            return
        self.storage.use_state(state)
        if state.lag is not None:
            self.settler.link(state.lag, has_old_slots)

    @property
    def lag(self) -> Lag | None:
        """What the stored rows need to catch up with the optimizer in use, if they must."""
        return None if self.link is None else self.link.lag

    # Reading and writing by id.

    @property
    def writes(self) -> int:
        """How often rows have been set or deleted outside a step."""
        return self.changes.writes

    def read(self, ids: np.ndarray, column: str = "rows") -> np.ndarray:
        """Returns one column's values for owned ids, as `read_columns` does."""
        return self.read_columns(ids, [column])[column]

    def read_columns(self, ids: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Returns owned ids' present values in their stored dtype, with fills for a missing row."""
        return self._present(functools.partial(self._stored_columns, ids), names)

    def read_addresses(self, addresses: np.ndarray, column: str) -> np.ndarray:
        """Returns one column's present values at `addresses`, in its stored dtype."""
        return self._present(functools.partial(self.storage.read, addresses), [column])[column]

    def _present(
        self, read_stored: Callable[[Sequence[str]], dict[str, np.ndarray]], names: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """Returns the present values of some columns, given a way to read stored ones."""
        lag = self.lag
        if lag is None:
            return read_stored(names)
        stored = read_stored(lag.catch_up.columns_for(names))
        return lag.catch_up.present(stored, names, lag.current_timeline())

    def _stored_columns(self, ids: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Returns the stored values of owned ids, with fills where no row exists."""
        return self.storage.read(self.addresses_of(ids), names)

    def initial_rows(self, ids: np.ndarray, seed: int | None = None) -> np.ndarray:
        """Returns the ids' initial rows in float32, for `seed` or else the table's own."""
        wanted = tf.constant(ids, tf.int64)
        return np.asarray(
            self.initializer.rows(wanted, self.output_dim, self.seed if seed is None else seed)
        )

    def describe_initial_rows(self, names: Iterable[str]) -> InitialRows:
        """Returns what a reader needs to make the rows that a file of these columns leaves out."""
        fills = {name: self.storage.columns[name].fill for name in names if name != "rows"}
        return self.initializer.describe(self.table.storage_dtype, int(self.seed), fills)

    def check_range(self, rows: np.ndarray) -> None:
        """Raises ValueError if a finite value would be infinite in the table's storage dtype."""
        value = first_overflow(rows, self.table.storage_dtype)
        if value is not None:
            raise ValueError(
                f"{self.label} holds its rows as {self.table.storage_dtype}, in which {value:g} "
                "would be infinite. Scale the values, or use another storage_dtype."
            )

    def write(self, ids: np.ndarray, values: dict[str, np.ndarray]) -> None:
        """Sets some columns of distinct, owned ids. A dynamic table creates their rows.

        The values count as present ones, unless the stamps are among them.
        """
        addresses = self._addresses(ids, create=True)
        values = self.settler.completed(ids, values)
        self.changes.before_change(np.asarray(addresses))
        self.changes.writes += 1
        self.storage.write(addresses, values)

    def store(self, ids: np.ndarray, values: dict[str, np.ndarray]) -> None:
        """Sets the stored values of distinct, owned ids, and tells nobody. It is for `settler`."""
        self.storage.write(self._addresses(ids, create=True), values)

    def delete(self, ids: np.ndarray) -> None:
        """Removes the rows of owned ids from a dynamic table, with their slots and counters."""
        raise NotImplementedError

    def clear(self, overwritten: Sequence[str] = ()) -> None:
        """Prepares for a load: resets a fixed table's slots, or empties a dynamic table.

        It may skip the columns that the load is to overwrite in every row, named in `overwritten`.
        """
        self._prepare_to_clear(overwritten)
        for name in self.storage.slot_names:
            if name in overwritten:
                continue
            for start, stop in row_chunks(self.local_rows(), self.storage.columns[name].width):
                self.storage.reset(name, tf.range(start, stop, dtype=tf.int64))

    def _prepare_to_clear(self, overwritten: Sequence[str]) -> None:
        """Drops all that a fixed table knows of its past, but keeps the rows that will stay."""
        if "rows" not in overwritten:
            self.settler.settle()
        self.changes.before_changing_all()
        self.non_finite_reports.clear()
        self.settler.load_history(None)

    # Counting and listing rows.

    def local_rows(self) -> int:
        """Returns the number of rows that this rank has."""
        return self.key_map.size()

    def address_limit(self) -> int:
        """Returns the number that all addresses in use are below."""
        return self.key_map.size()

    def held_addresses(self) -> Bitmap:
        """Returns all addresses in use, but for a fixed table on disk only the written ones."""
        return Bitmap(self.address_limit(), filled_from=0)

    def held_ids(self) -> Iterator[np.ndarray]:
        """Yields the ids at `held_addresses`, in chunks whose rows are small enough to read."""
        for addresses in self.held_addresses().chunks(VALUES_PER_CHUNK // self.output_dim):
            if len(addresses):
                keys = np.asarray(self.keys_at(tf.constant(addresses)))
                yield self.partition.ids_of(keys, self.job.rank)

    def ids_to_copy(self) -> Iterator[np.ndarray]:
        """Yields, as `held_ids` does, all ids whose rows may differ from their initial values."""
        return self.held_ids()

    def all_ids(self, count: int) -> Iterator[np.ndarray]:
        """Yields a fixed table's ids on this rank that are below `count`, in small chunks."""
        for start, stop in row_chunks(self.local_rows(), self.output_dim):
            ids = self.partition.ids_of(np.arange(start, stop), self.job.rank)
            yield ids[ids < count]

    def total_rows(self) -> tuple[int, bool]:
        """Returns the number of rows on all ranks, and whether it is exact and not an estimate."""
        return self.partition.rows, True

    def note_total_rows(self, rows: int) -> None:
        """Records the table's row count over all ranks. A fixed table knows it already."""

    def measure_load(self, is_wanted: bool) -> None:
        """Chooses whether the steps that are traced from now on count their lookups in `load`."""
        self.load = LoadMeter() if is_wanted else None

    # Saving and restoring.

    def segments(self) -> list[Segment]:
        """Returns the runs in which this rank's rows are saved and loaded."""
        return [Segment(self.address_limit(), None)]

    def read_segment(self, index: int, column: str, start: int, stop: int) -> np.ndarray:
        """Returns a column's rows `start` to `stop`, in a fixed table's local shard `index`."""
        raise NotImplementedError

    def write_segment(self, index: int, column: str, count: int, fill: Fill) -> None:
        """Has `fill` set a column's first `count` rows in local shard `index`, after `clear`."""
        raise NotImplementedError

    def get_state(self) -> dict[str, Any]:
        """Returns what a checkpoint needs besides the columns. It is the same on every rank."""
        # The seed fixes the rows that were never written, and the rounding to 16 bits.
        needs_seed = self.is_sparse or self.table.storage_dtype != ROW_DTYPE
        return {"seed": int(self.seed)} if needs_seed else {}

    def set_state(self, state: dict[str, Any]) -> None:
        """Restores what `get_state` returned. Rows that were never written change with the seed."""
        if "seed" in state:
            self.seed.assign(int(state["seed"]))

    @property
    def half_restored_message(self) -> str:
        """The error message for a table that a failed restore has left unusable."""
        return (
            f"{self.label} holds a mix of old and saved rows, since a restore failed while it read "
            "them. Call kse.restore again, or build the model anew."
        )

    def require_not_half_restored(self) -> None:
        """Raises ValueError if a failed restore has left a mix of old and saved rows."""
        if self.is_half_restored:
            raise ValueError(self.half_restored_message)
