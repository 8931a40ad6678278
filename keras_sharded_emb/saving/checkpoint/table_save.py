"""Writes one rank's rows of a live table, in full or as the changes since an earlier dump."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from keras_sharded_emb.embedding.tables.disk.tier import free_bytes
from keras_sharded_emb.embedding.tables.local_table import LocalTable
from keras_sharded_emb.embedding.tables.saving.changes import Changes
from keras_sharded_emb.embedding.tables.saving.snapshot import Snapshot
from keras_sharded_emb.format.dump.arrays import as_array, spans
from keras_sharded_emb.format.dump.encoding import Encoder
from keras_sharded_emb.format.dump.manifest import (
    DRIFT,
    LAST_DELETION,
    ROWS,
    Piece,
    StoredColumn,
    StoredTable,
)
from keras_sharded_emb.format.dump.row_sorting import sort_rows
from keras_sharded_emb.format.dump.sorting import Keyed
from keras_sharded_emb.format.dump.table_reader import TableReader
from keras_sharded_emb.format.dump.writer import Chunk, DumpWriter
from keras_sharded_emb.format.specs.string_keys import STRING_KEY_COLUMN

# A table with this many increments is written in full again.
MAX_INCREMENTS = 32
# A table that merges its increments does so once it has this many.
MERGE_FROM_INCREMENTS = 8
# Sorted rows of a table on disk are written in batches, of which so many fill a window.
BATCHES_PER_WINDOW = 4


class TableSave:
    """A writer of one local table's rows into a dump.

    Attributes:
        table: The table's entry in the manifest, still without pieces or history.
        names: The local table's columns that are written.
    """

    def __init__(
        self,
        name: str,
        local_table: LocalTable,
        rows_only: bool,
        dtype: str | None,
        merges: bool = False,
    ) -> None:
        """Chooses the columns to write, and describes the table for the manifest.

        Args:
            name: The table's name in the save.
            rows_only: Whether to leave out the optimizer's slots and other state, as an export
                does.
            dtype: The type in which to store the rows, or None for their own.
            merges: Whether a new increment, a save of only the changed rows, may replace the latest
                earlier ones by repeating their rows.
        """
        self.local_table = local_table
        self._merges = merges
        self._rows_only = rows_only
        columns = {
            key: StoredColumn(column.dtype, column.width)
            for key, column in local_table.storage.columns.items()
            if key in (ROWS, STRING_KEY_COLUMN) or not rows_only
        }
        self.names = list(columns)
        # Chunks are sized by what is read, which is more than an int8 table writes.
        self._row_bytes = 8 + sum(column.row_bytes for column in columns.values())
        self.encoder = Encoder(name, columns, dtype)
        optimizer = None if rows_only else local_table.optimizer_name
        state = {} if rows_only else local_table.get_state()
        if local_table.changes.last_deletion is not None:
            state[LAST_DELETION] = local_table.changes.last_deletion
        initial = local_table.describe_initial_rows(self.names) if local_table.is_sparse else None
        # A checkpoint holds rows as they are stored, and an export their present values.
        lag = local_table.lag
        catch_up = None if lag is None or rows_only else lag.catch_up
        if lag is not None and rows_only:
            timeline = lag.current_timeline()
            drift = lag.catch_up.drift(timeline)
            if drift is not None:
                state[DRIFT] = drift.hex()
            initial = initial and initial.times(lag.catch_up.initial_factor(timeline))
        self.table = StoredTable(
            name,
            local_table.input_dim,
            self.encoder.columns,
            optimizer,
            state,
            initial=initial,
            catch_up=catch_up,
        )

    def can_extend(self, earlier: StoredTable) -> bool:
        """Returns whether an increment on `earlier` is possible, and better than a full save.

        An increment holds only the changed rows. `earlier` is this table in the last save.
        """
        if (
            earlier.input_dim != self.table.input_dim
            or earlier.columns != self.table.columns
            or earlier.initial != self.table.initial
            or earlier.state.get(DRIFT) != self.table.state.get(DRIFT)
        ):
            return False
        changed = sum(piece.size for group in earlier.increments for piece in group)
        held = sum(piece.size for piece in earlier.pieces)
        return changed < held and len(earlier.increments) < MAX_INCREMENTS

    def has_deleted_since(self, earlier: StoredTable) -> bool:
        """Returns whether `earlier` may hold keys that the user has deleted.

        Only rank 0's answer counts: each rank draws its own ids, and the manifest has rank 0's.
        """
        return bool(earlier.state.get(LAST_DELETION) != self.table.state.get(LAST_DELETION))

    def kept_increments(self, earlier: StoredTable) -> int:
        """Returns how many of the earlier increments stay. The others merge into the new one.

        The latest increments merge, as far back as their sizes are alike. So a row is written
        again only a few times, and frequent exports need no full one.
        """
        sizes = [sum(piece.size for piece in group) for group in earlier.increments]
        if not self._merges or len(sizes) < MERGE_FROM_INCREMENTS:
            return len(sizes)
        kept = len(sizes) - 1
        while kept and sizes[kept - 1] <= 2 * sum(sizes[kept:]):
            kept -= 1
        return kept

    def with_merged(self, changes: Changes, earlier: TableReader) -> Changes:
        """Returns `changes` plus this rank's keys in the increments that the new one replaces.

        It adds to `changes.addresses` in place. A key that has left the table counts as removed.
        """
        removed = [changes.removed]
        table = earlier.table
        merged = table.increments[self.kept_increments(table) :]
        key_files = [piece.keys for increment in merged for piece in increment if piece.keys]
        for key_file in key_files:
            keys = earlier.contents(key_file)
            for start, stop in spans(len(keys), 64):
                ids = keys[start:stop][self.local_table.owns(keys[start:stop])]
                addresses = self.local_table.addresses_of(ids)
                changes.addresses.add(addresses[addresses >= 0])
                removed.append(ids[addresses < 0] if table.input_dim is None else ids[:0])
        return changes._replace(removed=np.unique(np.concatenate(removed)))

    def write_all(self, writer: DumpWriter, rows: Snapshot) -> list[Piece]:
        """Writes every row of a snapshot, and returns the pieces for the manifest."""
        segments = self._segments(writer, rows)
        # A lookup in an export searches every piece, so only a checkpoint has one for each run.
        if rows.scan is not None and not self._rows_only:
            segments = ((None, chunks) for chunks in self._runs(writer, rows))
        return [
            piece
            for ids, chunks in segments
            for piece in writer.write_piece(self.table.columns, chunks, ids)
        ]

    def write_changes(self, writer: DumpWriter, rows: Snapshot) -> list[Piece]:
        """Writes an increment from a snapshot of only the changed rows and the removed keys."""
        pieces = writer.write_piece(self.table.columns, self._chunks_by_key(writer, rows))
        # A piece with keys and no columns removes those keys.
        return pieces + writer.write_piece({}, [(rows.removed, {})])

    def write_differences(
        self, writer: DumpWriter, rows: Snapshot, earlier: TableReader
    ) -> list[Piece]:
        """Writes an increment by comparing each row with `earlier`, and returns its pieces.

        It is for a dump since which no changes were recorded, such as another job's export.
        """
        pieces = []
        for _, chunks in self._segments(writer, rows):
            changed = (_changed_rows(chunk, earlier) for chunk in chunks)
            pieces += writer.write_piece(self.table.columns, changed)
        if self.table.input_dim is None:
            earlier_keys = earlier.keys(self.local_table.owns)
            removed = (keys[~self.local_table.contains(keys)] for keys, _ in earlier_keys)
            # A piece with keys and no columns removes those keys.
            pieces += writer.write_piece({}, ((keys, {}) for keys in removed))
        return pieces

    def _segments(
        self, writer: DumpWriter, rows: Snapshot
    ) -> Iterator[tuple[range | None, Iterator[Chunk]]]:
        """Yields each segment's range of ids, or None if it goes by key, and its encoded chunks.

        A segment is a part of this rank's rows, such as one shard of a fixed table.
        """
        for index, (_, ids) in enumerate(rows.segments):
            if ids is None:
                yield ids, self._chunks_by_key(writer, rows)
            else:
                yield ids, self._chunks_of_range(rows, index, ids)

    def _chunks_of_range(self, rows: Snapshot, index: int, ids: range) -> Iterator[Chunk]:
        """Yields the ids and encoded columns of segment `index`, which holds `ids`, in chunks."""
        for start, stop in spans(len(ids), self._row_bytes):
            yield ids[start:stop], self.encoder(rows.read_run(index, start, stop))

    def _chunks_by_key(self, writer: DumpWriter, rows: Snapshot) -> Iterator[Chunk]:
        """Returns the snapshot's keys, in ascending order, and their encoded columns, in chunks.

        If they are a large part of a table on disk, its file is read in order and they are sorted.
        """
        scan = rows.scan
        count = 0 if scan is None else rows.count_rows()
        if scan is not None and scan.is_quicker_for(count):
            chunks = itertools.chain.from_iterable(self._runs(writer, rows))
            if scan.window_count <= 1:
                return chunks
            scratch = self._folder_to_sort(count)
            if scratch is not None:
                batch_rows = max(scan.window_bytes // BATCHES_PER_WINDOW // self._row_bytes, 1)
                return sort_rows(chunks, self.table.columns, batch_rows, scratch)
        return self._chunks_of_keys(rows, rows.sorted_keys(writer.folder))

    def _folder_to_sort(self, count: int) -> Path | None:
        """Returns the folder of the table's `Disk` if it has room to sort `count` rows, or None."""
        disk = self.local_table.table.disk
        assert disk is not None
        # Each key has a position beside it, and the host's other ranks may be sorting there too.
        size = count * (self.table.row_bytes + 8) * len(self.local_table.job.host.ranks)
        return Path(disk.folder) if size < free_bytes(disk) else None

    def _runs(self, writer: DumpWriter, rows: Snapshot) -> Iterator[Iterator[Chunk]]:
        """Yields the chunks of each of the snapshot's `sorted_runs`."""
        for run in rows.sorted_runs(writer.folder):
            yield self._chunks_of_keys(rows, run)

    def _chunks_of_keys(self, rows: Snapshot, keyed: Iterable[Keyed]) -> Iterator[Chunk]:
        """Yields some keys and the encoded columns at their addresses, in chunks."""
        for keys, addresses in keyed:
            for start, stop in spans(len(keys), self._row_bytes):
                yield keys[start:stop], self.encoder(rows.read(addresses[start:stop]))


def _changed_rows(chunk: Chunk, earlier: TableReader) -> Chunk:
    """Returns the rows of `chunk` that the earlier table lacks, or has with other values."""
    ids, values = chunk
    if isinstance(ids, range):
        before = earlier.read_range(ids, list(values))
        differs = np.zeros(len(ids), bool)
    else:
        before, differs = earlier.read_columns(ids, list(values))
    for name, column in values.items():
        if name == STRING_KEY_COLUMN:
            differs |= column[:, 0] != before[name][:, 0]
            continue
        # By bits, so that NaN equals itself and -0.0 differs from 0.0.
        bits = f"u{before[name].itemsize}"
        unequal = np.asarray(column, before[name].dtype).view(bits) != before[name].view(bits)
        differs |= unequal.any(axis=1)
    return as_array(ids)[differs], {name: column[differs] for name, column in values.items()}
