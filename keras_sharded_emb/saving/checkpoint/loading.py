"""Moves a saved table into one rank's local table: first the checks, then the rows."""

from functools import partial
from typing import Literal

import numpy as np

from keras_sharded_emb.embedding.tables.disk.tier import free_bytes
from keras_sharded_emb.embedding.tables.local_table import LocalTable
from keras_sharded_emb.embedding.tables.memory import check_room
from keras_sharded_emb.format.dump.arrays import as_array
from keras_sharded_emb.format.dump.encoding import decode
from keras_sharded_emb.format.dump.initial import InitialRows
from keras_sharded_emb.format.dump.manifest import (
    COUNTS_AND_AGES,
    ROWS,
    SAME_SLOTS,
    SCALE,
    StoredTable,
)
from keras_sharded_emb.format.dump.present_reader import PresentReader
from keras_sharded_emb.format.dump.reader import Dump
from keras_sharded_emb.format.dump.table_reader import TableReader
from keras_sharded_emb.format.specs.catch_up import STAMPS
from keras_sharded_emb.format.specs.plan import format_bytes
from keras_sharded_emb.format.specs.string_keys import STRING_KEY_COLUMN
from keras_sharded_emb.saving.checkpoint.row_exchange import OwnRows, RowExchange
from keras_sharded_emb.saving.checkpoint.table_save import TableSave
from keras_sharded_emb.text import quoted


class TableLoad:
    """The loading of one saved table. The constructor checks it, and `run` changes the rows.

    Attributes:
        optimizer_mismatch: Why the saved optimizer state cannot be used, or None.
    """

    def __init__(
        self,
        name: str,
        local_table: LocalTable,
        dump: Dump,
        saved_name: str,
        section: Literal["tables", "candidates"] = "tables",
        with_slots: bool = True,
    ) -> None:
        """Checks that a saved table fits this rank's table, and chooses the columns to load.

        Args:
            name: The table's name in the model.
            saved_name: Its name in `section` of the dump's manifest.
            section: "candidates" for the keys that await admission to a dynamic table.
            with_slots: Whether to load the optimizer's state too.

        Raises:
            ValueError: If the saved rows do not fit the table.
        """
        self.reader: TableReader = getattr(dump, section)[saved_name]
        self._local_table = local_table
        self._name = quoted(name)
        # The name under which the table will record its changes since this save.
        self._base = (dump.manifest.id, section, saved_name)
        self._path = dump.folder
        live = TableSave(name, local_table, rows_only=False, dtype=None).table
        self._candidates = None
        if local_table.candidates is not None and saved_name in dump.candidates:
            self._candidates = TableLoad(
                name, local_table.candidates, dump, saved_name, "candidates"
            )
        if ROWS in live.columns:
            self._check_rows()
        self.optimizer_mismatch: str | None = None
        self._with_slots = with_slots
        self._columns = self._choose_columns(live, with_slots)
        # The saved history, if the rows are loaded with their lag and not with present values.
        self._history: np.ndarray | None = None
        if isinstance(self.reader, PresentReader) and self._can_keep_lag(self.reader, live):
            self._history = self.reader.history
            self.reader = self.reader.stored
            self._columns.append(STAMPS)
        saved = self.reader.table
        # The columns that need no clearing, because the files have each of their rows.
        self._overwritten = self._columns if saved.input_dim == live.input_dim else []
        # Whether the local table can itself draw the rows that a sparse table's files lack.
        self._has_same_initial_rows = False
        if saved.initial is not None:
            self._plan_initial_rows(saved.initial)

    def run(self, exchange: RowExchange) -> None:
        """Replaces this rank's rows, and the keys that await admission, by the saved ones.

        It is collective. The table then records its changes, so that an incremental save can build
        on this one.
        """
        local_table = self._local_table
        if self._candidates is not None:
            self._candidates.run(exchange)
        elif local_table.candidates is not None:
            local_table.candidates.clear()
        self._load_state()
        self._clear_rows()
        local_table.settler.load_history(self._history)
        self._load_rows(exchange)
        local_table.changes.note_restored(self.reader.table.state)
        exact = local_table.shards_of(filter(self._is_exact, self._columns))
        if self._history is None and local_table.lag and local_table.lag.catch_up.moves_every_row:
            # The first step will leave no row as the files have it.
            exact = {}
        local_table.changes.start(
            self._base, self._path.resolve(), local_table.address_limit(), exact
        )

    def _choose_columns(self, live: StoredTable, with_slots: bool) -> list[str]:
        """Returns the columns to load: the rows, any keys and counts, and the optimizer's slots.

        `live` describes the model's table. Slots load only `with_slots`, and only if its optimizer
        has the saved ones. If it has others, this sets `optimizer_mismatch`.
        """
        saved = self.reader.table
        shared = [
            name
            for name, column in live.columns.items()
            if name in saved.columns and saved.columns[name].width == column.width
        ]
        kinds = {SAME_SLOTS.get(table.optimizer or "", table.optimizer) for table in (saved, live)}
        has_same_slots = len(kinds) == 1 and set(saved.slots) == set(live.slots) <= set(shared)
        if with_slots and has_same_slots:
            return shared
        if with_slots and saved.optimizer and live.optimizer:
            self.optimizer_mismatch = (
                f"Table {self._name} was saved with {_describe_optimizer(saved)}, but now has "
                f"{_describe_optimizer(live)}."
            )
        return [name for name in shared if name in (ROWS, STRING_KEY_COLUMN, *COUNTS_AND_AGES)]

    def _can_keep_lag(self, reader: PresentReader, live: StoredTable) -> bool:
        """Returns whether the table can go on just as the saved one would, with the same bits."""
        stored = reader.stored.table
        return (
            stored.catch_up == live.catch_up
            and stored.input_dim == live.input_dim
            and stored.columns[ROWS] == live.columns[ROWS]
            and set(stored.slots) <= set(self._columns)
            and self._with_slots
        )

    def _is_exact(self, column: str) -> bool:
        """Returns whether a column was loaded without rounding, and so equals that of the files."""
        saved_dtype = self.reader.table.columns[column].dtype
        if saved_dtype == "float64":
            return False
        return self._local_table.storage.columns[column].dtype in (saved_dtype, "float32")

    def _plan_initial_rows(self, initial: InitialRows) -> None:
        """Decides where the untouched rows, which a sparse table's files leave out, come from.

        Raises ValueError if they must be written out, and memory or the disk has no room for them.
        A sparse table is a fixed one that holds only the rows that were written. `initial` says how
        the saved one made the others.
        """
        local_table = self._local_table
        live_initial = local_table.initializer.describe(initial.dtype, initial.seed, initial.fills)
        if live_initial == initial and local_table.initializer.is_drawn:
            rows = partial(local_table.initial_rows, seed=initial.seed)
            self.reader = self.reader.with_initial_rows(rows)
            self._has_same_initial_rows = local_table.is_sparse
        size = self.reader.num_rows() * self.reader.table.row_bytes / local_table.job.size
        if local_table.table.disk is None and local_table.input_dim is None:
            subject = f"Table {self._name}, with the untouched rows that its files leave out,"
            check_room(size, subject, "Make it a fixed table on disk.", local_table.job)
        if local_table.table.disk is None or self._has_same_initial_rows:
            return
        if size > free_bytes(local_table.table.disk):
            raise ValueError(
                f"Table {self._name} was saved without its untouched rows, and now has other "
                f"initial rows. So all would be written, {format_bytes(size)} on each rank, for "
                f"which {local_table.table.disk.folder} has no room. Make it a fixed table with "
                "the embeddings_initializer and embeddings_constraint that it had."
            )

    def _load_state(self) -> None:
        """Gives the local table its saved scalars, such as its seed and its clock.

        This comes first, because the rows that a dynamic table creates take their age from it.
        """
        local_table = self._local_table
        saved = self.reader.table
        state = local_table.get_state()
        updates = {
            name: value
            for name, value in saved.state.items()
            if name in state and type(value) is type(state[name])
        }
        if local_table.input_dim is not None and not self._overwritten:
            # The rows that the checkpoint lacks may follow from the seed.
            updates.pop("seed", None)
        if self._has_same_initial_rows and saved.initial is not None:
            updates["seed"] = saved.initial.seed
        if updates:
            local_table.set_state({**state, **updates})

    def _clear_rows(self) -> None:
        """Resets whatever the saved rows will not overwrite."""
        local_table = self._local_table
        local_table.clear(self._overwritten)
        if self._has_same_initial_rows and not self._overwritten:
            # The files leave out untouched rows, which this table may have trained since.
            for held_ids in local_table.held_ids():
                covered = held_ids[held_ids < self.reader.table.input_dim]
                local_table.write(covered, {ROWS: local_table.initial_rows(covered)})

    def _load_rows(self, exchange: RowExchange) -> None:
        """Writes this rank's saved rows: by id range where that is cheap, and the rest by key."""
        local_table = self._local_table
        reader = self.reader
        names = list(self._columns)
        if SCALE in reader.table.columns:
            names.append(SCALE)
        is_read_by_range = self._can_read_by_range()
        needs_initial_rows = reader.table.initial is not None and not self._has_same_initial_rows
        if is_read_by_range or needs_initial_rows:
            self._load_ranges(names)
        stored = reader.stored if isinstance(reader, PresentReader) else reader
        own_rows = OwnRows(exchange, self._path, stored.table, local_table.partition)
        for ids, values in own_rows.chunks(reader.stored_names(names), not is_read_by_range):
            self._write(ids, reader.present(values, names))

    def _can_read_by_range(self) -> bool:
        """Returns whether each rank can copy its rows of the full save straight into its shards.

        The answer is the same on all ranks.
        """
        saved = self.reader.table
        partition = self._local_table.partition
        if saved.has_keys or not self._local_table.rows_are_weights:
            return False
        if self._path.is_mapped:
            return True
        # In a bucket, every shard that needs some of a piece's rows would fetch them all.
        for piece in saved.pieces:
            # Those tell whether all its ids are in one shard, under "mod" and under "div".
            ids = np.append(as_array(piece.ids[:2]), piece.ids[-1])
            if len(np.unique(partition.locate(ids)[0])) > 1:
                return False
        return True

    def _load_ranges(self, names: list[str]) -> None:
        """Writes the rows that a saved fixed table has before any piece with keys changes them."""
        local_table = self._local_table
        reader = self.reader.without_keyed_pieces()
        if not local_table.rows_are_weights:
            for keys, values in reader.chunks(names, local_table.owns):
                if len(keys):
                    self._write(keys, values)
            return
        # A segment is a shard, with the range of ids that it holds.
        for index, segment in enumerate(local_table.segments()):
            held = segment.ids or range(0)
            ids = range(held.start, min(held.stop, reader.num_rows()), held.step)
            for name in self._columns:
                local_table.write_segment(index, name, len(ids), partial(_fill, reader, ids, name))

    def _write(self, ids: np.ndarray, values: dict[str, np.ndarray]) -> None:
        """Writes the columns to load for some of this rank's ids, from values in saved types."""
        rows = {ROWS: decode(values)} if ROWS in values else {}
        self._local_table.write(ids, {name: values[name] for name in self._columns} | rows)

    def _check_rows(self) -> None:
        """Raises ValueError unless the saved keys, width, values and row count fit the table."""
        local_table = self._local_table
        saved = self.reader.table
        if saved.has_string_keys != local_table.has_string_keys:
            kinds = "int64", "string"
            raise ValueError(
                f"Table {self._name} has {kinds[local_table.has_string_keys]} keys, but was saved "
                f"with {kinds[saved.has_string_keys]} keys. Use that key_dtype, or leave it out "
                "with tables=[...]. To change the keys' type, go through local_rows and "
                "write_rows."
            )
        if saved.output_dim != local_table.output_dim:
            raise ValueError(
                f"Table {self._name} has width {local_table.output_dim}, but was saved with width "
                f"{saved.output_dim}. Use that width, or leave it out with tables=[...]."
            )
        if local_table.table.storage_dtype == "float16" and saved.columns[ROWS].dtype != "float16":
            names = [name for name in (ROWS, SCALE) if name in saved.columns]
            for _, values in self.reader.chunks(names, only_held=True):
                local_table.check_range(decode(values))
        if local_table.input_dim is None:
            return
        if saved.input_dim is not None and saved.input_dim > local_table.input_dim:
            raise ValueError(
                f"Table {self._name} has {local_table.input_dim:,} rows, but was saved with "
                f"{saved.input_dim:,}. A table can grow, not shrink: raise input_dim."
            )
        if saved.input_dim is None:
            self._check_keys_in_range()

    def _check_keys_in_range(self) -> None:
        """Raises ValueError if a saved dynamic table has a key that this fixed table lacks."""
        local_table = self._local_table
        key_chunks = self.reader.keys()
        for keys, _ in key_chunks:
            outside = local_table.out_of_range(keys)
            if len(outside):
                raise ValueError(
                    f"Table {self._name} has {local_table.input_dim:,} rows, but was saved with "
                    f"key {keys[outside[0]]}. Raise input_dim, or use DynamicEmbedding."
                )


def _fill(reader: TableReader, ids: range, name: str, start: int, target: np.ndarray) -> None:
    """Fills `target` with the saved column `name` for the ids from `ids[start]` on."""
    ids = ids[start : start + len(target)]
    saved = reader.table.columns
    # Rows that were saved as int8 need their scales to be decoded.
    names = [name, SCALE] if name == ROWS and SCALE in saved else [name]
    if names == [name] and saved[name].dtype == target.dtype:
        reader.read_into(ids, {name: target})
    else:
        values = reader.read_range(ids, names)
        target[:] = decode(values) if name == ROWS else values[name]


def _describe_optimizer(table: StoredTable) -> str:
    """Returns the name of a table's optimizer, with its slots in brackets, for a message."""
    return f"{table.optimizer} ({', '.join(table.slots) or 'no state'})"


def plan_loads(
    local_tables: dict[str, LocalTable],
    dump: Dump,
    names: dict[str, str],
    must_fit: bool,
    with_slots: bool,
) -> dict[str, TableLoad]:
    """Returns a load for each table in `names`, which maps the model's names to the dump's.

    A table that the dump lacks is left out. So is one that does not fit, unless tables `must_fit`.
    `with_slots` also loads the optimizer's state.
    """
    loads = {}
    for name, saved_name in names.items():
        if saved_name not in dump.manifest.tables:
            continue
        try:
            loads[name] = TableLoad(
                name, local_tables[name], dump, saved_name, with_slots=with_slots
            )
        except ValueError:
            if must_fit:
                raise
    return loads
