"""A local table's rows as of one moment, which another thread can read while training goes on.

Nothing is copied at that moment. Before a step changes a row that the reader has yet to read, the
old row is set aside.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from keras_sharded_emb.compat.buffers import array_view
from keras_sharded_emb.compat.graphs import call_python_if, host_variable
from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.embedding.tables.bitmap import Bitmap
from keras_sharded_emb.embedding.tables.disk.scan import FileScan
from keras_sharded_emb.embedding.tables.local_table import KEYS, LocalTable
from keras_sharded_emb.embedding.tables.saving.changes import Changes
from keras_sharded_emb.embedding.tables.saving.old_rows import OldRows, record_dtype
from keras_sharded_emb.format.dump import sorting
from keras_sharded_emb.format.dump.arrays import spans
from keras_sharded_emb.format.specs.catch_up import STAMPS, CatchUp, Timeline
from keras_sharded_emb.kernels.portable.rows import gather_columns

# The part of a table's rows that may be set aside in memory, and the least that is worth a file.
FRACTION_IN_MEMORY = 0.02
LEAST_BYTES = 1 << 20

# For each job, whether any snapshot is being kept. Traces read it, so a save needs no new trace.
_flags: "weakref.WeakKeyDictionary[Job, tf.Variable]" = weakref.WeakKeyDictionary()
_kept: set["Snapshot"] = set()
_kept_lock = threading.Lock()


class Snapshot:
    """A reader of some columns of a local table, as they were when it was made.

    Make it between steps. Unless `keep` is called, it must be read before the next step. Each row
    may be read once. With `changes`, it covers only the rows that have changed. It gives stored
    values if the stamps are among its columns, and otherwise present ones.

    Attributes:
        segments: The local table's `segments()` at that moment.
        removed: With `changes`, the keys that are gone, ascending.
        moving: Of the rows whose present values have been read, those that momentum still moves.
        scan: For a table on disk, the pass over its file that `sorted_runs` makes.
    """

    def __init__(
        self, local_table: LocalTable, names: Sequence[str], changes: Changes | None = None
    ) -> None:
        """Notes which rows a save is to read, and copies none. Call it between steps.

        Args:
            names: The columns to read.
            changes: What has changed since an earlier save, to read only that. None reads all rows.
        """
        local_table.require_not_half_restored()
        self._local_table = local_table
        self._names = list(names)
        lag = local_table.lag
        # How to get from stored values to present ones, unless those are the same or not wanted.
        self._catch_up: tuple[CatchUp, Timeline] | None = None
        self._stored_names = self._names
        if lag is not None and lag.catch_up.moves_rows and STAMPS not in names:
            self._catch_up = lag.catch_up, Timeline.of(lag.history.array(lag.member))
            self._stored_names = lag.catch_up.columns_for(names)
        self._columns = local_table.shards_of(self._stored_names, with_keys=True)
        self.segments = local_table.segments()
        self._size = local_table.address_limit()
        self.moving = Bitmap(self._size if self._catch_up else 0)
        # The addresses of the rows to read, but for those that a window's run has had.
        self._wanted = changes.addresses if changes else local_table.held_addresses()
        if changes and local_table.is_sparse and KEYS in self._columns:
            # A new address counts as changed, though its row may only have been read.
            self._wanted.bytes &= local_table.held_addresses().bytes
        self.removed = np.zeros(0, np.int64)
        if changes and len(changes.removed):
            self.removed = changes.removed[~local_table.contains(changes.removed)]
        self.scan = FileScan(local_table) if local_table.is_on_disk else None
        # After `keep`, the copies of rows that steps have changed, and any error in making them.
        self._old_rows: OldRows | None = None
        self._failure: Exception | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def keep(self, scratch: Path) -> None:
        """Keeps the snapshot valid through later steps until `close`, with files in `scratch`."""
        layouts = {
            name: (shards[0].dtype.name, shards[0].shape[1])
            for name, shards in self._columns.items()
        }
        record = record_dtype(layouts)
        counts = self._local_table.disk_counts()
        rows = min(self._size, counts.cache_rows) if counts else self._size
        self._capacity = max(int(FRACTION_IN_MEMORY * rows), LEAST_BYTES // record.itemsize, 1)
        self._old_rows = OldRows(record, self._capacity, scratch)
        self._unread = Bitmap(self._size)
        self._unread.merge(self._wanted.bytes)
        self._local_table.changes.readers.append(self)
        with _kept_lock:
            _kept.add(self)
            _flag(self._local_table.job).assign(True)

    def close(self) -> None:
        """Frees what the reading took, and undoes any `keep`: steps set no more rows aside."""
        with self._lock:
            old = self._old_rows
            self._old_rows = None
        if old is not None:
            self._local_table.changes.readers.remove(self)
            self._closed.set()
            with _kept_lock:
                _kept.remove(self)
                _flag(self._local_table.job).assign(bool(_kept))
            old.close()
        if self.scan is not None:
            self.scan.close()

    def wait(self) -> None:
        """Waits until a kept snapshot is closed."""
        self._closed.wait()

    def set_aside(self, addresses: np.ndarray) -> None:
        """Copies the rows at `addresses` that are still unread, since they are about to change.

        The addresses may repeat, or be -1.
        """
        addresses = addresses[(addresses >= 0) & (addresses < self._size)]
        with self._lock:
            # The snapshot is closed, or its save will fail anyway.
            if self._old_rows is None or self._failure:
                return
            needed = np.sort(addresses[self._unread.has(addresses)])
            needed = needed[np.diff(needed, prepend=-1) > 0]
            try:
                for start, stop in spans(len(needed), 1, self._capacity):
                    self._old_rows.add(needed[start:stop], self._gather(needed[start:stop]))
            except (OSError, MemoryError, tf.errors.OpError) as error:
                # It ends the save, and not the step.
                self._failure = error
            self._unread.remove(needed)

    def count_rows(self) -> int:
        """Returns how many rows there are to read. Call it before any is read."""
        return sum(map(len, self._wanted.chunks(sorting.RUN_KEYS)))

    def sorted_keys(self, scratch: Path) -> Iterator[sorting.Keyed]:
        """Yields the ids of the rows to read, ascending, with their addresses, in chunks."""
        chunks = self._wanted.chunks(sorting.RUN_KEYS)
        keyed = ((self._ids_at(addresses), addresses) for addresses in chunks)
        return sorting.sort_keyed(keyed, scratch)

    def sorted_runs(self, scratch: Path) -> Iterator[Iterable[sorting.Keyed]]:
        """Yields the ids of the rows to read in *runs*, each in the form of `sorted_keys`.

        A table on disk has a run for each window of its file. Read a run's rows before taking the
        next run, and the file is read in order.
        """
        scan = self.scan
        if scan is not None and scan.window_count:
            for index in range(scan.window_count - 1):
                yield [self._take_run(scan.load(index))]
            # The last run also has the rows that were in the cache, set aside or moved.
            scan.load(scan.window_count - 1)
        yield self.sorted_keys(scratch)

    def read(self, addresses: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the rows at distinct `addresses` as they were at the snapshot, by column.

        Read each row only once: afterwards, training no longer sets its old value aside.
        """
        return self._present(
            addresses, self._read(addresses, self._stored_names, is_final_read=True)
        )

    def read_run(self, index: int, start: int, stop: int) -> dict[str, np.ndarray]:
        """Returns the columns of rows `start` to `stop`, in a fixed table's local shard `index`."""
        # Addresses go to the shards in turn.
        addresses = np.arange(start, stop) * len(self.segments) + index
        if self._old_rows is not None:
            # Steps may have changed rows.
            return self.read(addresses)
        stored = {
            name: self._local_table.read_segment(index, name, start, stop)
            for name in self._stored_names
        }
        return self._present(addresses, stored)

    def _take_run(self, addresses: np.ndarray) -> sorting.Keyed:
        """Returns the ids to read at some addresses, ascending, and keeps them from later runs."""
        addresses = addresses[addresses < self._size]
        # Rows that were set aside are left to the last run, which finds them in one pass.
        candidates = self._wanted if self._old_rows is None else self._unread
        addresses = addresses[candidates.has(addresses)]
        self._wanted.remove(addresses)
        ids = self._ids_at(addresses)
        order = np.argsort(ids)
        return ids[order], addresses[order]

    def _ids_at(self, addresses: np.ndarray) -> np.ndarray:
        """Returns the id that the row at each address had at the snapshot."""
        keys = addresses
        if KEYS in self._columns:
            keys = self._read(addresses, [KEYS], is_final_read=False)[KEYS][:, 0]
        return self._local_table.partition.ids_of(keys, self._local_table.job.rank)

    def _present(
        self, addresses: np.ndarray, stored: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Returns the snapshot's columns from the stored ones, and notes the rows that move."""
        if self._catch_up is None:
            return stored
        catch_up, timeline = self._catch_up
        self.moving.add(addresses[catch_up.still_moving(stored, timeline)])
        return catch_up.present(stored, self._names, timeline)

    def _read(
        self, addresses: np.ndarray, names: list[str], is_final_read: bool
    ) -> dict[str, np.ndarray]:
        """Returns columns as of the snapshot: live values, or the copies of rows changed since.

        After a final read, steps no longer copy these rows before they change them.
        """
        if self._old_rows is None:
            return self._gather(addresses, names)
        live_addresses = addresses
        if self.scan is not None:
            # The live value of a row that was set aside is not worth a read from the disk.
            live_addresses = np.where(self._unread.has(addresses), addresses, addresses[:1])
        values = self._gather(live_addresses, names)
        with self._lock:
            if self._failure:
                raise self._failure
            # A row that is unread now had not been touched when it was gathered.
            is_intact = self._unread.has(addresses)
            if is_final_read:
                self._unread.remove(addresses[is_intact])
            positions = np.flatnonzero(~is_intact)
            if not len(positions):
                return values
            positions = positions[np.argsort(addresses[positions], kind="stable")]
            old = self._old_rows.find(addresses[positions], names)
        for name in names:
            values[name] = np.require(values[name], requirements="W")
            values[name][positions] = old[name]
        return values

    def _gather(
        self, addresses: np.ndarray, names: list[str] | None = None
    ) -> dict[str, np.ndarray]:
        """Returns the live values at `addresses` of the named columns, or by default of all."""
        names = list(names or self._columns)
        found = gather_columns([self._columns[name] for name in names], tf.constant(addresses))
        return dict(zip(names, map(array_view, found), strict=True))


def setting_aside(
    changing: Sequence[tuple[LocalTable, tf.Tensor]],
) -> contextlib.AbstractContextManager[None]:
    """Returns a scope whose ops run only after any kept snapshots have copied the rows in question.

    `changing` has the local tables that those ops change, each with the addresses. A kept snapshot
    is one that a background save reads while training goes on.
    """
    local_tables = [weakref.proxy(local_table) for local_table, _ in changing]

    def set_aside(*addresses: np.ndarray) -> None:
        for local_table, own in zip(local_tables, addresses, strict=True):
            local_table.changes.set_aside(own)

    is_kept = _flag(changing[0][0].job).read_value()
    done = call_python_if(is_kept, set_aside, lambda: [addresses for _, addresses in changing])
    return tf.control_dependencies([done])


def _flag(job: Job) -> tf.Variable:
    """Returns the job's boolean variable for "a snapshot is being kept", made on first use."""
    if job not in _flags:
        _flags[job] = host_variable(np.array(False))
    return _flags[job]
