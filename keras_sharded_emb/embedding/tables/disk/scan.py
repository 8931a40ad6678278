"""Reads a table's file from start to end, so that a save need not read its rows at random."""

import itertools

import numpy as np

from keras_sharded_emb.embedding.tables.local_table import LocalTable
from keras_sharded_emb.kernels.native.disk import on_disk

# A window takes an eighth of `cache_bytes`, within these limits. A checkpoint has a piece for each.
WINDOWS_PER_CACHE = 8
MIN_WINDOW_BYTES = 128 << 20
MAX_WINDOW_BYTES = 1 << 30
# This limits the memory for sorting the keys of a window with narrow rows.
MAX_WINDOW_ROWS = 1 << 22
# Reading one row at random takes at least as long as reading so many bytes in order.
BYTES_PER_RANDOM_READ = 4096

_window_ids = itertools.count()


class FileScan:
    """One pass over a table's file, in *windows*: consecutive parts that are read whole.

    Reads of the loaded window's rows need no disk, and the next window is read meanwhile. A scan
    changes no value that a read returns, so training may go on.

    Attributes:
        window_bytes: The memory of one window. A scan holds up to two.
        window_count: How many windows cover the file, as long as it was when the scan was made.
    """

    def __init__(self, local_table: LocalTable) -> None:
        """Plans the windows of a table on disk, and reads nothing yet."""
        rows = on_disk(local_table.rows)
        disk = local_table.table.disk
        assert rows is not None and disk is not None
        row_bytes = sum(column.row_bytes for column in local_table.storage.columns.values())
        self._rows = rows
        self._counts = rows.counts()
        size = np.clip(disk.cache_bytes // WINDOWS_PER_CACHE, MIN_WINDOW_BYTES, MAX_WINDOW_BYTES)
        size = min(int(size), MAX_WINDOW_ROWS * row_bytes)
        segments_per_window = max(size // rows.segment_bytes, 1)
        segments = range(self._counts.file_bytes // rows.segment_bytes)
        self._windows = [
            segments[first : first + segments_per_window]
            for first in segments[::segments_per_window]
        ]
        self.window_bytes = segments_per_window * rows.segment_bytes
        self.window_count = len(self._windows)
        # The windows use these two buffers in turn.
        self._ids = (next(_window_ids), next(_window_ids))

    def is_quicker_for(self, row_count: int) -> bool:
        """Returns whether the scan is quicker than reading so many rows at random."""
        uncached = row_count - self._counts.cache_rows
        return uncached * BYTES_PER_RANDOM_READ >= self._counts.file_bytes

    def load(self, index: int) -> np.ndarray:
        """Loads a window in place of the one before, and returns its uncached rows' addresses."""
        if index == 0:
            self._start(index)
        addresses = self._rows.list_window(self._ids[index % 2])
        if index + 1 < self.window_count:
            self._start(index + 1)
        return addresses

    def close(self) -> None:
        """Frees the windows' memory."""
        for window_id in self._ids:
            self._rows.drop_window(window_id)

    def _start(self, index: int) -> None:
        self._rows.start_window(self._ids[index % 2], self._windows[index])
