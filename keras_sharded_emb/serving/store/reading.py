"""An export's rows from the store, through a cache that outlives its reloads."""

import itertools
import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_sharded_emb.dump.arrays import spans
from keras_sharded_emb.dump.encoding import decode
from keras_sharded_emb.dump.manifest import ROWS, SCALE
from keras_sharded_emb.dump.reader import TableReader
from keras_sharded_emb.serving.bags import JoinedBags, Pooler, sum_rows
from keras_sharded_emb.serving.errors import StoreError, VersionGoneError
from keras_sharded_emb.serving.store import layout
from keras_sharded_emb.serving.store.cache import RowShelf, slot_bytes
from keras_sharded_emb.serving.store.connection import StoreClient
from keras_sharded_emb.serving.store.layout import ID, Generation, StoreVersion
from keras_sharded_emb.specs.texts import IDS_PER_HASH, TEXT
from keras_sharded_emb.text import quoted

LEAST_CACHE_BYTES = 1 << 16
# A row's width, and whether its key is a string.
Kind = tuple[int, bool]


class _Miss(NamedTuple):
    """One table's distinct keys that the cache lacks. `target[places]` takes rows `numbers`."""

    table: str
    ids: np.ndarray
    texts: np.ndarray | None
    checks: np.ndarray | None
    target: np.ndarray
    places: np.ndarray
    numbers: np.ndarray


class CachedStore:
    """The cache holds the rows of one version. Requests for an older one go to the store."""

    def __init__(self, url: str, cache_bytes: int) -> None:
        if not (LEAST_CACHE_BYTES <= cache_bytes < 2**62):
            raise ValueError(f"cache_bytes is {cache_bytes!r}. Use at least {LEAST_CACHE_BYTES:,}.")
        self.client, self._bytes = StoreClient(url), int(cache_bytes)
        self.lock, self.hits, self.misses = threading.Lock(), 0, 0
        self.current: StoredRows | None = None
        self.shelves: dict[Kind, RowShelf] = {}
        self._fresh_tags = itertools.count(1)

    def open(self, export_id: str) -> "StoredRows":
        return StoredRows(self, self.version_of(export_id))

    def version_of(self, export_id: str) -> StoreVersion:
        with self.client.talking():
            data = self.client.redis.hget(layout.export_key(export_id), "record")
        if data is None:
            raise VersionGoneError(
                f"The store at {self.client.shown} lacks export {export_id}. Either a newer one "
                "has replaced it, which a reload takes, or it needs `keras-sharded-emb publish`."
            )
        version: StoreVersion = layout.decoded(data, StoreVersion, self.client.shown)
        return version

    def change_over(self, rows: "StoredRows") -> None:
        """Keeps what is cached of the rows that have not changed."""
        old, new = self.current, rows.version
        changed = {} if old is None else self._changed_since(old.version, new)
        kinds = [_kind(generation) for generation in new.tables.values()]
        with self.lock:
            if self.shelves.keys() != set(kinds):
                # Every table gets room for as many rows.
                each = self._bytes // sum(slot_bytes(*kind) for kind in kinds)
                self.shelves = {x: RowShelf(*x, each * kinds.count(x)) for x in set(kinds)}
            for (name, generation), kind in zip(new.tables.items(), kinds, strict=True):
                if old is None or name not in changed:
                    rows.tags[name] = next(self._fresh_tags)
                    continue
                rows.tags[name], ids = old.tags[name], changed[name]
                ids = ids - ids % IDS_PER_HASH if generation.table.has_texts else ids
                for start, stop in spans(len(ids), 256):
                    self.shelves[kind].forget(rows.tags[name], ids[start:stop])
            self.current = rows

    def _changed_since(self, old: StoreVersion, new: StoreVersion) -> dict[str, np.ndarray]:
        """For the tables of which the store can tell."""
        names = [x for x, own in new.tables.items() if old.tables.get(x) == own]
        if old.token not in new.earlier or not names:
            return {}
        between = range(old.number + 1, new.number + 1)
        with self.client.talking():
            keys = [new.tables[name].changes_key(number) for name in names for number in between]
            found = iter(self.client.redis.mget(keys))
        lists = {name: list(itertools.islice(found, len(between))) for name in names}
        return {
            x: np.frombuffer(b"".join(own), "<i8") for x, own in lists.items() if None not in own
        }


class StoredRows:
    """One export's. `readers` have no files: they check ids, and make initial rows."""

    def __init__(self, store: CachedStore, version: StoreVersion) -> None:
        self._store, self.version = store, version
        self.readers = {
            x: TableReader(Path(), own.table, True) for x, own in version.tables.items()
        }
        self.tags: dict[str, int] = {}

    def take_over(self) -> None:
        self._store.change_over(self)

    def pooler(self, names: list[list[str]]) -> Pooler:
        return lambda runs: list(map(sum_rows, self.read(names, runs), runs))

    def read(self, names: list[list[str]], runs: list[JoinedBags]) -> list[np.ndarray]:
        """A row for each id. All that the cache lacks are fetched in one round."""
        found = list(map(self._from_cache, names, runs))
        misses = [miss for _, own in found for miss in own]
        for miss, fetched in zip(misses, self._fetch(misses) if misses else (), strict=True):
            miss.target[miss.places] = fetched[miss.numbers]
            with self._store.lock:
                if self._store.current is self:
                    tags = np.full(len(fetched), self.tags[miss.table])
                    shelf = self._store.shelves[_kind(self.version.tables[miss.table])]
                    shelf.write(tags, miss.ids, miss.checks, fetched)
        return [rows for rows, _ in found]

    def _from_cache(self, names: list[str], bags: JoinedBags) -> tuple[np.ndarray, list[_Miss]]:
        shared, count, kind = self._store, len(bags.ids), _kind(self.version.tables[names[0]])
        checks = bags.texts.checks() if bags.texts else None
        with shared.lock:
            if shared.current is self:
                tags = np.array([self.tags[name] for name in names]).repeat(bags.id_counts)
                rows, lacking = shared.shelves[kind].read(tags, bags.ids, checks)
            else:
                rows, lacking = np.empty((count, kind[0]), np.float32), np.arange(count)
            shared.hits += count - len(lacking)
            shared.misses += len(lacking)
        if not len(lacking):
            return rows, []
        by_table: dict[str, list[np.ndarray]] = {}
        parts = np.split(lacking, lacking.searchsorted(bags.id_counts.cumsum()[:-1]))
        for name, places in zip(names, parts, strict=True):
            by_table.setdefault(name, []).append(places)
        misses = []
        for name, places in ((x, np.concatenate(own)) for x, own in by_table.items()):
            keys = bags.texts.strings(places) if bags.texts else bags.ids[places]
            _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
            ids = self.readers[name].checked(bags.ids[places[firsts]])
            texts, own = (None, None) if checks is None else (keys[firsts], checks[places[firsts]])
            misses += [_Miss(name, ids, texts, own, rows, places, numbers)] if len(ids) else []
        return rows, misses

    def _fetch(self, misses: list[_Miss]) -> list[np.ndarray]:
        client, version = self._store.client, self.version
        keys = [
            generation.keys(np.unique(generation.buckets_of(miss.ids)).tolist())
            for miss, generation in ((miss, version.tables[miss.table]) for miss in misses)
        ]
        with client.talking():
            pipeline = client.redis.pipeline(transaction=False)
            client.evaluate(
                pipeline, layout.READ_BUCKETS, [*itertools.chain(*keys)], version.number
            )
            *answers, token = pipeline.hget(layout.export_key(version.export), "token").execute()
        if token != version.token.encode():
            # It may have been published again, as after a restart of the store.
            self.version = self._store.version_of(version.export)
            return self._fetch(misses)
        contents = itertools.chain(*answers)
        return [
            self._rows_in(version, miss, list(itertools.islice(contents, len(own))))
            for miss, own in zip(misses, keys, strict=True)
        ]

    def _rows_in(self, version: StoreVersion, miss: _Miss, contents: list[bytes]) -> np.ndarray:
        generation = version.tables[miss.table]
        table, record = generation.table, generation.record
        lost = StoreError(
            f"The store at {self._store.client.shown} has lost rows of table {quoted(miss.table)}. "
            "Run `keras-sharded-emb publish` again, and set its maxmemory-policy to noeviction."
        )
        if any(each is None or len(each) % record.itemsize for each in contents):
            raise lost
        records = np.frombuffer(b"".join(contents), record)
        held, wanted = records[ID], miss.ids
        if miss.texts is not None:
            held, wanted = (
                x.view(f"S{x.itemsize}") for x in (records[TEXT], layout.digests(miss.texts))
            )
        _, places, sources = np.intersect1d(wanted, held, True, return_indices=True)
        rows, is_absent = (
            np.zeros((len(wanted), table.output_dim), np.float32),
            np.ones(len(wanted), bool),
        )
        rows[places] = decode({x: records[x][sources] for x in (ROWS, SCALE) if x in table.columns})
        is_absent[places] = False
        if table.input_dim is not None and is_absent.any():
            if table.initial is None:
                raise lost
            rows[is_absent] = self.readers[miss.table].read(miss.ids[is_absent])
        return rows


def _kind(generation: Generation) -> Kind:
    return generation.table.output_dim, generation.table.has_texts
