"""Writes one rank's rows of a live table, in full or as the changes since an earlier dump."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from keras_sharded_emb.dump import sorting
from keras_sharded_emb.dump.arrays import as_array, spans
from keras_sharded_emb.dump.encoding import Encoder
from keras_sharded_emb.dump.manifest import ROWS, Piece, StoredColumn, StoredTable
from keras_sharded_emb.dump.reader import ABSENT, TableReader
from keras_sharded_emb.dump.writer import Chunk, DumpWriter

if TYPE_CHECKING:
    from keras_sharded_emb.tables.store import Store

MAX_INCREMENTS = 32


class TableSnapshot:
    """How a store is saved: `table` describes it, without pieces."""

    def __init__(self, name: str, store: "Store", rows_only: bool, dtype: str | None) -> None:
        self.store = store
        self._names = [ROWS] if rows_only else list(store.columns())
        columns = {
            key: StoredColumn(column.dtype, column.width)
            for key, column in store.columns().items()
            if key in self._names
        }
        self.encoder = Encoder(name, columns, dtype)
        optimizer, state = (None, {}) if rows_only else (store.optimizer_name, store.get_state())
        self.table = StoredTable(name, store.input_dim, self.encoder.columns, optimizer, state)

    def can_extend(self, earlier: StoredTable) -> bool:
        """Whether an increment on `earlier` is possible, and still better than starting over."""
        if (earlier.input_dim, earlier.columns) != (self.table.input_dim, self.table.columns):
            return False
        changed = sum(piece.size for group in earlier.increments for piece in group)
        held = sum(piece.size for piece in earlier.pieces)
        return changed < held and len(earlier.increments) < MAX_INCREMENTS

    def write(self, writer: DumpWriter, earlier: TableReader | None) -> list[Piece]:
        pieces = []
        for index, segment in enumerate(self.store.segments()):
            chunks = self._chunks(writer, index, segment.size, segment.ids)
            if earlier is None:
                pieces += writer.write_piece(self.table.columns, chunks, segment.ids)
            else:
                changes = (_changed(chunk, earlier) for chunk in chunks)
                pieces += writer.write_piece(self.table.columns, changes)
        if earlier is not None and self.table.input_dim is None:
            kept = earlier.keys(self.store.owns)
            pieces += writer.write_piece({}, ((k[~self.store.contains(k)], {}) for k, _ in kept))
        return pieces

    def _chunks(
        self, writer: DumpWriter, index: int, size: int, ids: range | None
    ) -> Iterator[Chunk]:
        # Sized by what is read, which is more than an int8 table writes.
        row_bytes = 8 + sum(self.store.columns()[name].row_bytes for name in self._names)
        if ids is not None:
            for start, stop in spans(size, row_bytes):
                values = {n: self.store.read_segment(index, n, start, stop) for n in self._names}
                yield ids[start:stop], self.encoder(values)
            return
        runs = (self.store.segment_keys(index, *span) for span in spans(size, 1, sorting.RUN_KEYS))
        for ascending, _ in sorting.sort_keys(runs, writer.folder):
            for start, stop in spans(len(ascending), row_bytes):
                keys = ascending[start:stop]
                yield keys, self.encoder({n: self.store.read(keys, n) for n in self._names})


def _changed(chunk: Chunk, earlier: TableReader) -> Chunk:
    ids, values = chunk
    if isinstance(ids, range):
        before = earlier.read_range(ids, list(values))
        differs = np.zeros(len(ids), bool)
    else:
        places = earlier.locate(ids)
        before = earlier.gather(places, list(values))
        differs = places == ABSENT
    for name, column in values.items():
        # By bits, so that NaN equals itself and -0.0 differs from 0.0.
        bits = f"u{before[name].itemsize}"
        unequal = np.asarray(column, before[name].dtype).view(bits) != before[name].view(bits)
        differs |= unequal.any(axis=1)
    return as_array(ids)[differs], {name: column[differs] for name, column in values.items()}
