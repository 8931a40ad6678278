"""Putting an export's rows into the store, as a new version beside those that are being read."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from keras_sharded_emb.dump.export_format import FOLLOWS, check_shards, read_description
from keras_sharded_emb.dump.folders import SHARDS, surviving
from keras_sharded_emb.dump.manifest import new_id
from keras_sharded_emb.dump.reader import Dump, TableReader
from keras_sharded_emb.dump.verification import verify
from keras_sharded_emb.serving.store import layout
from keras_sharded_emb.serving.store.buckets import BucketWriter
from keras_sharded_emb.serving.store.connection import StoreClient
from keras_sharded_emb.serving.store.layout import Generation, StoreVersion

KEPT_VERSIONS = 4
# A publisher that has died gives way after this long.
LOCK_SECONDS = 30
# Their list must fit one of the store's values.
MOST_CHANGES = 1 << 25


@dataclass
class Series:
    """One model's versions, the oldest first.

    Attributes:
        generations: All that may have buckets, also those of a publication that failed.
        unfinished: The exports whose publications have failed since the last version.
    """

    versions: list[StoreVersion] = field(default_factory=list)
    generations: list[Generation] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)
    layout: int = layout.LAYOUT_VERSION


def check_kept(count: Any, name: str) -> None:
    if not (hasattr(count, "__index__") and count >= 2):
        raise ValueError(
            f"{name} is {count!r}. Use at least 2: servers are still reading the last."
        )


class Publication:
    """Making one opens the export, which may then be replaced.

    Args:
        name: Of the series. By default it follows from the tables' names.
    """

    def __init__(self, path: Path, client: StoreClient, name: str | None = None) -> None:
        folder = surviving(path)
        description = read_description(folder)
        if not description.table_uses:
            raise ValueError(
                f"{path} has no rows for a store: it is self-contained, or has no tables. Export "
                "without self_contained."
            )
        self._dump, self._client, self._export = Dump(folder / SHARDS), client, description.id
        check_shards(folder, description, self._dump.manifest)
        digest = hashlib.sha256(ascii(name or sorted(self._dump.tables)).encode()).hexdigest()
        self._key = f"kse:series:{digest[:16]}"

    def verify_files(self) -> None:
        verify(self._dump.folder, self._dump.manifest)

    def run(self, kept: int = KEPT_VERSIONS, checks_store: bool = True) -> dict[str, Any]:
        """With `checks_store` it also finds, and mends, buckets that the store has lost."""
        redis = self._client.redis
        lock = redis.lock(f"{self._key}:lock", LOCK_SECONDS, blocking_timeout=2 * LOCK_SECONDS)
        with self._client.talking(), lock:
            self._writer = BucketWriter(self._client, lock.reacquire)
            data = redis.get(self._key)
            self._series = layout.decoded(data, Series, self._client.shown) if data else Series()
            version = self._write(checks_store)
            self._commit(version, kept)
        return {"export": self._export, "version": version.number, "rows": self._writer.rows}

    def _write(self, checks_store: bool) -> StoreVersion:
        series, readers = self._series, self._dump.tables
        last = series.versions[-1] if series.versions else None
        changes = {} if last is None else {x: self._changes(last, x) for x in readers}
        changed = {name: ids for name, ids in changes.items() if ids is not None}
        if last is not None and checks_store:
            changed = {
                x: ids for x, ids in changed.items() if self._writer.is_whole(last.tables[x])
            }
        if last is not None and last.export == self._export and changed.keys() == readers.keys():
            return last
        series.unfinished.append(self._export)
        number, tables = 1 if last is None else last.number + 1, {}
        self._save_series(self._client.redis)
        for name, ids in changed.items():
            assert last is not None
            if self._writer.write_changes(last.tables[name], readers[name], ids, number):
                tables[name] = last.tables[name]
        fresh = {x: _new_generation(reader) for x, reader in readers.items() if x not in tables}
        series.generations += list(fresh.values())
        self._save_series(self._client.redis)
        for name, generation in fresh.items():
            self._writer.write_all(generation, readers[name], number)
        earlier = [version.token for version in reversed(series.versions)]
        files = {name: list(_changed_keys(reader)) for name, reader in readers.items()}
        return StoreVersion(self._export, new_id(), number, earlier, tables | fresh, files)

    def _changes(self, last: StoreVersion, name: str) -> np.ndarray | None:
        """The ids that may differ from the last version's, or None if any may."""
        reader, held = self._dump.tables[name], last.tables.get(name)
        lineage = {self._export, *self._dump.manifest.metadata.get(FOLLOWS, [])}
        if held is None or held.base != _base_of(reader):
            return None
        # A failed publication's buckets are written again only if this export builds on it.
        if not lineage >= {last.export, *self._series.unfinished}:
            return None
        known = set(last.files[name])
        parts = [keys for file, keys in _changed_keys(reader).items() if file not in known]
        if sum(map(len, parts)) > MOST_CHANGES:
            return None
        return np.unique(np.concatenate([np.zeros(0, np.int64), *parts]))

    def _commit(self, version: StoreVersion, kept: int) -> None:
        series = self._series
        versions = [*(x for x in series.versions if x is not version), version]
        dropped, series.versions, series.unfinished = versions[:-kept], versions[-kept:], []
        with self._client.redis.pipeline() as together:
            for old in dropped:
                if all(old.export != x.export for x in series.versions):
                    together.delete(layout.export_key(old.export))
            record = {"token": version.token, "record": msgspec.json.encode(version)}
            together.hset(layout.export_key(self._export), mapping=record)
            self._save_series(together)
            together.execute()
        # Readers check after their reads that their version is there, so its rows go last.
        for old in [*dropped, series.versions[0]] if dropped else ():
            self._writer.trim(old)
        used = {x.name for own in series.versions for x in own.tables.values()}
        for generation in (x for x in series.generations if x.name not in used):
            self._writer.remove(generation)
        series.generations = [x for x in series.generations if x.name in used]
        self._save_series(self._client.redis)

    def _save_series(self, redis: Any) -> None:
        redis.set(self._key, msgspec.json.encode(self._series))


def _new_generation(reader: TableReader) -> Generation:
    table = replace(reader.table, pieces=(), increments=(), error=None)
    return Generation(new_id(), table, 1, _base_of(reader)).sized_for(reader.held_rows())


def _base_of(reader: TableReader) -> str:
    table = reader.table
    facts = msgspec.json.encode([table.input_dim, table.columns, table.initial, table.pieces])
    return hashlib.sha256(facts).hexdigest()[:16]


def _changed_keys(reader: TableReader) -> dict[str, np.ndarray]:
    """Those of each piece of the increments, by the name of their file."""
    files = (piece.keys for group in reader.table.increments for piece in group)
    return {file.name: reader.contents(file) for file in files if file}
