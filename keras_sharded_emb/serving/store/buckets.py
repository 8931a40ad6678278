"""Writing and removing a table's buckets, in batches."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from keras_sharded_emb.dump import sorting
from keras_sharded_emb.dump.arrays import as_array, spans
from keras_sharded_emb.dump.reader import TableReader
from keras_sharded_emb.serving.store import layout
from keras_sharded_emb.serving.store.connection import StoreClient
from keras_sharded_emb.serving.store.layout import ID, Generation, StoreVersion
from keras_sharded_emb.specs.texts import TEXT

BATCH = 4096


class BucketWriter:
    """`rows` counts those that it has read from the export."""

    def __init__(self, client: StoreClient, keep_lock: Callable[[], Any]) -> None:
        self._client, self._keep_lock, self.rows = client, keep_lock, 0

    def write_all(self, generation: Generation, reader: TableReader, version: int) -> None:
        done = 0
        with tempfile.TemporaryDirectory() as scratch:
            for buckets, ids in _by_bucket(generation, reader, Path(scratch)):
                for first, last in _batches(buckets):
                    stop = int(buckets[last - 1]) + 1
                    records = self._records(generation, reader, ids[first:last])
                    self._put(generation, np.arange(done, done := stop), records, version)
        empty = np.zeros(0, generation.record)
        self._put(generation, np.arange(done, generation.buckets), empty, version)

    def write_changes(
        self, generation: Generation, reader: TableReader, ids: np.ndarray, version: int
    ) -> bool:
        """Returns False if the store has lost a bucket that it needs."""
        buckets = generation.buckets_of(ids)
        order = np.argsort(buckets)
        for first, last in _batches(buckets[order]):
            own, touched = ids[order[first:last]], np.unique(buckets[order[first:last]])
            pipeline = self._pipeline()
            self._client.evaluate(
                pipeline, layout.READ_BUCKETS, generation.keys(touched), version - 1
            )
            if None in (contents := list(itertools.chain(*pipeline.execute()))):
                return False
            old = np.frombuffer(b"".join(contents), generation.record)
            parts = old[~np.isin(old[ID], own)], self._records(generation, reader, own)
            self._put(generation, touched, np.concatenate(parts), version)
        self._client.redis.set(generation.changes_key(version), ids.astype("<i8").tobytes())
        return True

    def is_whole(self, generation: Generation) -> bool:
        found = sum(self._pipeline().exists(*keys).execute()[0] for keys in _all_keys(generation))
        return bool(found == generation.buckets)

    def trim(self, oldest: StoreVersion) -> None:
        """Removes what this version has replaced, now that no earlier one is left."""
        generations = list(oldest.tables.values())
        lists = [generation.changes_key(oldest.number) for generation in generations]
        for generation, data in zip(generations, self._client.redis.mget(lists), strict=True):
            touched = np.unique(generation.buckets_of(np.frombuffer(data or b"", "<i8")))
            for start, stop in spans(len(touched), 1, BATCH):
                keys, pipeline = generation.keys(touched[start:stop]), self._pipeline()
                self._client.evaluate(pipeline, layout.TRIM_BUCKETS, keys, oldest.number)
                pipeline.execute()
        self._client.redis.unlink(*lists)

    def remove(self, generation: Generation) -> None:
        for keys in _all_keys(generation):
            self._pipeline().unlink(*keys).execute()

    def _pipeline(self) -> Any:
        self._keep_lock()
        return self._client.redis.pipeline(transaction=False)

    def _records(self, generation: Generation, reader: TableReader, ids: np.ndarray) -> np.ndarray:
        """Those of the ids that the export has."""
        places = reader.locate(ids)
        ids, places = ids[places >= 0], places[places >= 0]
        records = np.zeros(len(ids), generation.record)
        records[ID] = ids
        for name, values in reader.gather(places, list(generation.table.columns)).items():
            records[name] = layout.digests(values[:, 0]) if name == TEXT else values
        self.rows += len(ids)
        return records

    def _put(
        self, generation: Generation, buckets: np.ndarray, records: np.ndarray, version: int
    ) -> None:
        """Sets some buckets, in ascending order, to the records that are theirs."""
        own = generation.buckets_of(records[ID])
        order = np.argsort(own, kind="stable")
        data, size = records[order].tobytes(), records.itemsize
        ends = (size * own[order].searchsorted(buckets, "right")).tolist()
        contents = zip(generation.keys(buckets.tolist()), [0, *ends], ends, strict=False)
        while batch := list(itertools.islice(contents, BATCH)):
            pipeline = self._pipeline()
            for key, start, end in batch:
                pipeline.hset(key, version, data[start:end])
            pipeline.execute()


def _by_bucket(
    generation: Generation, reader: TableReader, scratch: Path
) -> Iterator[sorting.Keyed]:
    """All ids, after their buckets, which ascend. No bucket lies in two chunks."""
    if not generation.table.has_keys:
        rows, each = reader.num_rows(), -(-reader.num_rows() // generation.buckets)
        runs = (as_array(range(*span)) for span in spans(rows, 1, each * BATCH))
        yield from ((generation.buckets_of(ids), ids) for ids in runs)
        return
    unsorted = ((generation.buckets_of(keys), keys) for keys, _ in reader.keys(None))
    buckets = ids = np.zeros(0, np.int64)
    for more_buckets, more_ids in sorting.sort_keyed(unsorted, scratch):
        buckets, ids = np.concatenate([buckets, more_buckets]), np.concatenate([ids, more_ids])
        cut = buckets.searchsorted(buckets[-1])
        yield buckets[:cut], ids[:cut]
        buckets, ids = buckets[cut:], ids[cut:]
    yield buckets, ids


def _batches(buckets: np.ndarray) -> Iterator[tuple[int, int]]:
    """Cuts ascending buckets into runs that hold `BATCH` different ones."""
    starts = np.flatnonzero(np.diff(buckets, prepend=-1))[::BATCH].tolist()
    return itertools.pairwise([*starts, len(buckets)])


def _all_keys(generation: Generation) -> Iterator[list[str]]:
    return (generation.keys(range(*span)) for span in spans(generation.buckets, 1, BATCH))
