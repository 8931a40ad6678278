"""Writing and removing a table's hash buckets in the store, in batches."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from keras_sharded_emb.format.dump import sorting
from keras_sharded_emb.format.dump.arrays import as_array, spans
from keras_sharded_emb.format.dump.table_reader import ABSENT, TableReader
from keras_sharded_emb.format.specs.string_keys import STRING_KEY_COLUMN
from keras_sharded_emb.serving.store import layout
from keras_sharded_emb.serving.store.connection import (
    KEYS_PER_SCRIPT,
    Argument,
    StoreClient,
    StoreFullError,
)
from keras_sharded_emb.serving.store.layout import ID, Generation
from keras_sharded_emb.serving.store.lock import PublisherLock

# So many buckets are filled from the export at a time.
BATCH = 4096
# The store may pass its `maxmemory` by one script's rows.
BYTES_PER_SCRIPT = 1 << 20

_PUT = "for index = 1, count do redis.call('HSET', KEYS[index], ARGV[1], ARGV[index + 1]) end"
_SET = "redis.call('SET', KEYS[1], ARGV[1])"
_DELETE = "for index = 1, count do redis.call('DEL', KEYS[index]) end"
_DELETE_VERSION = "for index = 1, count do redis.call('HDEL', KEYS[index], ARGV[1]) end"


class BucketWriter:
    """Writes one version's buckets.

    Attributes:
        rows: How many rows it has read from the export.
    """

    def __init__(
        self, client: StoreClient, lock: PublisherLock, make_room: Callable[[], bool]
    ) -> None:
        """Prepares to write rows into hash buckets in Redis, through the publisher's `lock`.

        Args:
            make_room: Called when the store is full. It returns whether to try again.
        """
        self._client = client
        self._lock = lock
        self._make_room = make_room
        # How many rows it has read from the export.
        self.rows = 0

    def write_all(self, generation: Generation, reader: TableReader, version: int) -> None:
        """Writes all of a table's rows into `generation`, a new set of hash buckets.

        Empty buckets are written too, so that a missing one shows a loss.
        """
        done = 0
        with tempfile.TemporaryDirectory() as scratch:
            for buckets, positions in _positions_by_bucket(generation, reader, Path(scratch)):
                for first, last in _batches(buckets):
                    stop = int(buckets[last - 1]) + 1
                    records = self._export_records(generation, reader, positions[first:last])
                    self._write_buckets(generation, np.arange(done, stop), records, version)
                    done = stop
        empty = np.zeros(0, generation.record)
        self._write_buckets(generation, np.arange(done, generation.buckets), empty, version)

    def write_changes(
        self, generation: Generation, reader: TableReader, ids: np.ndarray, version: int
    ) -> bool:
        """Writes the hash buckets of the changed `ids` anew, as their contents for `version`.

        `generation` is the table's set of buckets. Returns False if the store has lost one of them.
        """
        buckets = generation.buckets_of(ids)
        order = np.argsort(buckets)
        for first, last in _batches(buckets[order]):
            changed = ids[order[first:last]]
            touched = np.unique(buckets[order[first:last]])
            old = self._read_records(generation, touched, version - 1)
            if old is None:
                return False
            unchanged = old[~np.isin(old[ID], changed)]
            positions = reader.locate(changed)
            new = self._export_records(generation, reader, positions[positions != ABSENT])
            records = np.concatenate([unchanged, new])
            self._write_buckets(generation, touched, records, version)
        # The list of ids tells readers which cached rows are stale, and the cleaner what to trim.
        self._write(_SET, [generation.changes_key(version)], [ids.astype("<i8").tobytes()])
        return True

    def has_all_buckets(self, generation: Generation) -> bool:
        """Returns whether Redis still has every one of a table's hash buckets."""
        found = sum(self._client.redis.exists(*keys) for keys in _all_keys(generation))
        return bool(found == generation.buckets)

    def _read_records(
        self, generation: Generation, buckets: np.ndarray, version: int
    ) -> np.ndarray | None:
        """Returns a version's rows, with ids, in some of a table's buckets. None if one is lost."""
        pipeline = self._client.redis.pipeline(transaction=False)
        self._client.queue_script(pipeline, layout.READ_BUCKETS, generation.keys(buckets), version)
        contents = list(itertools.chain(*pipeline.execute()))
        if None in contents:
            return None
        return np.frombuffer(b"".join(contents), generation.record)

    def _export_records(
        self, generation: Generation, reader: TableReader, positions: np.ndarray
    ) -> np.ndarray:
        """Returns the export's rows at `positions`, as records for their buckets."""
        records = np.zeros(len(positions), generation.record)
        records[ID] = reader.ids_at(positions)
        for name, values in reader.gather(positions, list(generation.table.columns)).items():
            records[name] = layout.digests(values[:, 0]) if name == STRING_KEY_COLUMN else values
        self.rows += len(positions)
        return records

    def _write_buckets(
        self, generation: Generation, buckets: np.ndarray, records: np.ndarray, version: int
    ) -> None:
        """Writes `records` into their `buckets`, which ascend. A bucket with none is left empty."""
        record_buckets = generation.buckets_of(records[ID])
        order = np.argsort(record_buckets, kind="stable")
        data = records[order].tobytes()
        ends = (records.itemsize * record_buckets[order].searchsorted(buckets, "right")).tolist()
        contents = [data[start:end] for start, end in itertools.pairwise([0, *ends])]
        bucket_bytes = max(len(data) // max(len(buckets), 1), BYTES_PER_SCRIPT // KEYS_PER_SCRIPT)
        for start, stop in spans(len(buckets), bucket_bytes, BYTES_PER_SCRIPT):
            keys = generation.keys(buckets[start:stop].tolist())
            # The script sets the field `version` of each bucket's Redis hash to its contents.
            self._write(_PUT, keys, [version, *contents[start:stop]])

    def _write(self, script: str, keys: list[str], arguments: list[Argument]) -> None:
        """Runs a script that adds data, and makes room and tries again while the store is full."""
        while True:
            try:
                self._lock.write(script, keys, arguments, needs_room=True)
                return
            except StoreFullError:
                if not self._make_room():
                    raise


class BucketCleaner:
    """Removes contents, also from a full store. Each method can be repeated after a kill."""

    def __init__(self, client: StoreClient, lock: PublisherLock) -> None:
        self._client = client
        self._lock = lock

    def trim(self, generation: Generation, versions: range) -> None:
        """Removes the bucket contents that `versions` have replaced, and their lists of changes.

        `generation` is one table's hash buckets. The last of `versions` must be the oldest that is
        still readable.
        """
        for key in map(generation.changes_key, versions):
            # There is no list if an earlier, interrupted call has dealt with this version.
            if (ids := self._client.redis.get(key)) is None:
                continue
            touched = np.unique(generation.buckets_of(np.frombuffer(ids, "<i8")))
            for start, stop in spans(len(touched), 1, KEYS_PER_SCRIPT):
                keys = generation.keys(touched[start:stop].tolist())
                # The script drops the contents that no version from this one on can see.
                self._lock.write(layout.TRIM_BUCKETS, keys, [versions[-1]])
            self._lock.write(_DELETE, [key])

    def undo(self, generation: Generation, version: int) -> None:
        """Removes what an unfinished `version` has written to a table's existing hash buckets."""
        for keys in _all_keys(generation):
            self._lock.write(_DELETE_VERSION, keys, [version])
        self._lock.write(_DELETE, [generation.changes_key(version)])

    def remove(self, generation: Generation, versions: range) -> None:
        """Removes all of a table's hash buckets, and the lists of ids that `versions` changed."""
        for keys in _all_keys(generation):
            self._lock.write(_DELETE, keys)
        for start, stop in spans(len(versions), 1, KEYS_PER_SCRIPT):
            self._lock.write(_DELETE, list(map(generation.changes_key, versions[start:stop])))


def _positions_by_bucket(
    generation: Generation, reader: TableReader, scratch: Path
) -> Iterator[sorting.Keyed]:
    """Yields all rows' buckets, ascending, and their positions. No bucket lies in two chunks.

    `generation` is the table's set of hash buckets, and `scratch` a folder for sorting on disk.
    """
    # A table that stores every row has a range of ids in each bucket, and needs no sorting.
    if not generation.table.has_keys:
        rows = reader.num_rows()
        ids_per_bucket = layout.divide_rounding_up(rows, generation.buckets)
        runs = (as_array(range(*span)) for span in spans(rows, 1, ids_per_bucket * BATCH))
        yield from ((generation.buckets_of(ids), reader.locate(ids)) for ids in runs)
        return
    unsorted = ((generation.buckets_of(keys), positions) for keys, positions in _key_runs(reader))
    buckets = np.zeros(0, np.int64)
    positions = np.zeros(0, np.int64)
    for more_buckets, more_positions in sorting.sort_keyed(unsorted, scratch):
        buckets = np.concatenate([buckets, more_buckets])
        positions = np.concatenate([positions, more_positions])
        # The last bucket may go on in the next chunk.
        cut = buckets.searchsorted(buckets[-1])
        yield buckets[:cut], positions[:cut]
        buckets = buckets[cut:]
        positions = positions[cut:]
    yield buckets, positions


def _key_runs(reader: TableReader) -> Iterator[sorting.Keyed]:
    """Yields the keys with their positions in long runs, since many short ones sort slowly."""
    parts: list[sorting.Keyed] = []
    count = 0
    for part in reader.keys(None):
        parts.append(part)
        count += len(part[0])
        if count >= sorting.RUN_KEYS:
            yield sorting.join(parts)
            parts = []
            count = 0
    if count:
        yield sorting.join(parts)


def _batches(buckets: np.ndarray) -> Iterator[tuple[int, int]]:
    """Cuts ascending bucket numbers into `(start, stop)` ranges with `BATCH` different ones."""
    starts = np.flatnonzero(np.diff(buckets, prepend=-1))[::BATCH].tolist()
    return itertools.pairwise([*starts, len(buckets)])


def _all_keys(generation: Generation) -> Iterator[list[str]]:
    """Yields the Redis keys of all of a table's hash buckets, in lists that fit one script."""
    for start, stop in spans(generation.buckets, 1, KEYS_PER_SCRIPT):
        yield generation.keys(range(start, stop))
