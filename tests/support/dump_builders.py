"""Builds dumps for tests without TensorFlow, from a store kept in a Python dict."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from keras_sharded_emb.format.dump import sorting
from keras_sharded_emb.format.dump.manifest import Manifest, checksum, new_id
from keras_sharded_emb.format.dump.reader import Dump
from keras_sharded_emb.format.dump.writer import DumpWriter, write_manifest
from keras_sharded_emb.format.specs.layout import Column
from keras_sharded_emb.format.specs.partition import Partition
from keras_sharded_emb.format.storage.choice import storage_at
from keras_sharded_emb.format.storage.validators import dump_validator
from keras_sharded_emb.saving.checkpoint.table_save import TableSave

EXTREME_KEYS = [0, -1, 2**63 - 1, -(2**63)]


class DictStore:
    """One rank's store and snapshot of `rows`, a dict by id. Slots are multiples of the row."""

    is_sparse = False
    lag = None
    scan = None
    changes = SimpleNamespace(last_deletion=None)

    def __init__(self, rows, width, partition, rank, optimizer=None, slots=()):
        self.rows, self.width, self.partition, self.rank = rows, width, partition, rank
        self.optimizer_name, self.names = optimizer, ["rows", *slots]
        self.input_dim = None if partition.kind == "hash" else partition.rows

    @property
    def storage(self):
        return SimpleNamespace(columns=dict.fromkeys(self.names, Column(self.width)))

    def get_state(self):
        return {}

    def owns(self, ids):
        return self.partition.owner(ids) == self.rank

    def contains(self, ids):
        return np.array([key in self.rows for key in ids.tolist()], bool)

    @property
    def segments(self):
        return [(len(self.ids()), None if self.input_dim is None else self.ids())]

    def ids(self):
        if self.input_dim is not None:
            return self.partition.shard_ids(self.rank)
        keys = np.array(list(self.rows), np.int64)
        return keys[self.owns(keys)]

    def sorted_keys(self, scratch):
        ids = self.ids()
        length = sorting.RUN_KEYS
        chunks = ((ids[start:][:length],) * 2 for start in range(0, len(ids), length))
        return sorting.sort_keyed(chunks, scratch)

    def read_run(self, index, start, stop):
        return self.read(self.ids()[start:stop])

    def read(self, ids):
        rows = np.array([self.rows[int(key)] for key in ids], np.float32)
        return {name: rows * (place + 1) for place, name in enumerate(self.names)}


def random_rows(ids, width=3, seed=0):
    values = np.random.default_rng(seed).normal(size=(len(ids), width)).astype(np.float32)
    return dict(zip(ids, values, strict=True))


def write_dump(
    path, tables, *, shards=2, dtype=None, incremental=False, optimizer=None, slots=(), arrays=None
):
    """`tables` maps a name to ("mod", "div" or "hash", a dict of rows)."""
    earlier = None
    if incremental:
        with storage_at(path).open_dump() as held:
            earlier = Dump(held.released(), streaming=True)
    kind = "tables" if arrays is None else "checkpoint"
    manifest = Manifest(new_id(), kind, {})
    with (new := storage_at(path).stage(dump_validator(kind))) as folder:
        with DumpWriter(folder, manifest.id, 0, new.sinks(folder, manifest.id, True)) as writer:
            for name, (scheme, rows) in tables.items():
                partition = Partition(scheme, 0 if scheme == "hash" else len(rows), shards, shards)
                before = earlier.tables[name] if earlier else None
                width = before.output_dim if before else len(next(iter(rows.values()), [0] * 3))
                pieces = []
                for rank in range(shards):
                    store = DictStore(rows, width, partition, rank, optimizer, slots)
                    save = TableSave(name, store, False, dtype)
                    if before:
                        pieces += save.write_differences(writer, store, before)
                    else:
                        pieces += save.write_all(writer, store)
                if before:
                    new.carry_over(before.table.files(), earlier.folder, folder)
                    groups = (*before.table.increments, tuple(pieces))
                    manifest.tables[name] = replace(before.table, increments=groups)
                else:
                    manifest.tables[name] = replace(save.table, pieces=tuple(pieces))
            for name, values in (arrays or {}).items():
                manifest.arrays[name] = writer.write_array(values)
        write_manifest(folder, manifest)
    return manifest


def edit_manifest(folder, edit):
    """Changes a manifest and renews its checksum, as a careless or hostile writer would."""
    path = folder / "manifest.json"
    document = json.loads(path.read_text())
    edit(document)
    path.write_text(json.dumps({**document, "checksum": checksum(document)}))


def all_rows(reader, column="rows"):
    """A dict of the rows in a table, in the order that they stream."""
    return {
        key: row.tolist()
        for keys, values in reader.chunks()
        for key, row in zip(keys.tolist(), values[column], strict=True)
    }


def as_lists(rows, factor=1):
    return {key: (rows[key] * factor).tolist() for key in sorted(rows)}


def shrink_buffers(monkeypatch):
    """Makes tiny tables cross every chunk, window, run and checksum boundary."""
    for name, value in {
        "dump.arrays.CHUNK_BYTES": 100,
        "dump.arrays.WINDOW_BYTES": 48,
        "dump.sorting.RUN_KEYS": 5,
        "dump.sorting.MERGE_KEYS": 12,
        "dump.manifest.BLOCK_BYTES": 56,
        "dump.verification.READ_BYTES": 24,
        "dump.sinks.BACKGROUND_BYTES": 30,
        "storage.bucket.uploads.OBJECT_BYTES": 200,
        "storage.bucket.arrays.CACHE_BYTES": 400,
    }.items():
        monkeypatch.setattr(f"keras_sharded_emb.format.{name}", value)
