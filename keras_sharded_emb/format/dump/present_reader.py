"""Reads the present values of a checkpoint's table whose stored rows lag behind its optimizer."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from keras_sharded_emb.format.dump.arrays import spans
from keras_sharded_emb.format.dump.encoding import decode
from keras_sharded_emb.format.dump.manifest import ROWS, StoredTable
from keras_sharded_emb.format.dump.table_reader import TableReader
from keras_sharded_emb.format.specs.catch_up import STAMPS, Timeline

Columns = dict[str, np.ndarray]


class PresentReader(TableReader):
    """A table as if every row had been up to date when it was saved: it has no stamps.

    Attributes:
        stored: Reads the same table as its files have it.
    """

    def __init__(self, stored: TableReader, history: np.ndarray) -> None:
        """Takes the table's own reader, and the array that its `history` names."""
        catch_up = stored.table.catch_up
        assert catch_up is not None
        # It finds rows just as that reader does.
        vars(self).update(vars(stored))
        self.stored = stored
        self.history = history
        self._catch_up = catch_up
        self._timeline = Timeline.of(history)
        self.table = _without_lag(stored.table, catch_up.initial_factor(self._timeline))

    def with_initial_rows(self, rows: Callable[[np.ndarray], np.ndarray]) -> "PresentReader":
        reader = copy.copy(self)
        reader.stored = self.stored.with_initial_rows(rows)
        return reader

    def without_keyed_pieces(self) -> "PresentReader":
        reader = copy.copy(self)
        reader.stored = self.stored.without_keyed_pieces()
        return reader

    def count_stored_rows(self) -> int:
        return self.stored.count_stored_rows()

    def stored_names(self, names: Sequence[str]) -> list[str]:
        return self._catch_up.columns_for(names)

    def present(self, stored: Columns, names: Sequence[str]) -> Columns:
        return self._catch_up.present(stored, names, self._timeline)

    def read(self, ids: np.ndarray) -> np.ndarray:
        ids = self.checked(ids)
        rows = decode(self.read_columns(ids.reshape(-1), [ROWS])[0])
        return rows.reshape(*ids.shape, self.output_dim)

    def read_columns(self, ids: np.ndarray, names: Sequence[str]) -> tuple[Columns, np.ndarray]:
        values, lacking = self.stored.read_columns(ids, self.stored_names(names))
        return self.present(values, names), lacking

    def read_range(self, ids: range, names: Sequence[str]) -> Columns:
        return self.present(self.stored.read_range(ids, self.stored_names(names)), names)

    def read_into(self, ids: range, values: Columns) -> None:
        for start, stop in spans(len(ids), self.table.row_bytes):
            for name, column in self.read_range(ids[start:stop], list(values)).items():
                values[name][start:stop] = column

    def gather(self, positions: np.ndarray, names: Sequence[str]) -> Columns:
        return self.present(self.stored.gather(positions, self.stored_names(names)), names)

    def unordered_chunks(self) -> Iterator[tuple[np.ndarray, Columns]]:
        return self.chunks(self.table.vector_columns)


def _without_lag(table: StoredTable, initial_factor: float) -> StoredTable:
    """Describes a table once its rows are up to date. Unwritten ones are `initial_factor` times."""
    columns = {name: column for name, column in table.columns.items() if name != STAMPS}
    initial = table.initial
    if initial is not None:
        fills = {name: fill for name, fill in initial.fills.items() if name != STAMPS}
        initial = replace(initial.times(initial_factor), fills=fills)
    return replace(table, columns=columns, initial=initial, catch_up=None, history=None)
