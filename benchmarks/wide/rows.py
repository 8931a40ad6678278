"""Reading and writing rows by id, beside a stock variable or TensorFlow's own hash table."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

import keras_sharded_emb as kse
from benchmarks.wide import samples
from benchmarks.wide.cases import Bench, case
from benchmarks.wide.samples import WIDTH
from benchmarks.wide.timing import Timing, assert_close, race

_ROWS = 1_000_000
_KEYS = 300_000
fixed_case = functools.partial(case, sizes=(100, _ROWS), unit="ids")
dynamic_case = functools.partial(case, peer="DenseHashTable", sizes=(100, _KEYS), unit="keys")


@fixed_case("ShardedEmbedding.read_rows", peer="a stock variable's gather")
def read_fixed(count: int, bench: Bench) -> Timing:
    rows = samples.random_rows(_ROWS)
    table = samples.fixed_table(rows)
    variable = tf.Variable(rows)
    ids = samples.random_ids(_ROWS, count)
    return race(lambda: table.read_rows(ids), lambda: tf.gather(variable, ids).numpy())


@fixed_case("ShardedEmbedding.write_rows", peer="a stock variable's scatter")
def write_fixed(count: int, bench: Bench) -> Timing:
    table = kse.ShardedEmbedding(_ROWS, WIDTH, "zeros")
    variable = tf.Variable(tf.zeros((_ROWS, WIDTH)))
    ids = np.random.default_rng(0).permutation(_ROWS)[:count]
    rows = samples.random_rows(count)
    return race(
        lambda: table.write_rows(ids, rows),
        lambda: variable.scatter_update(tf.IndexedSlices(rows, ids)),
        check=lambda *_: assert_close(table.read_rows(ids), tf.gather(variable, ids)),
    )


@fixed_case("ShardedEmbedding.contains", peer="NumPy's comparisons")
def contains_fixed(count: int, bench: Bench) -> Timing:
    table = kse.ShardedEmbedding(1_000, WIDTH)
    ids = samples.random_ids(2_000, count)
    return race(lambda: table.contains(ids), lambda: (ids >= 0) & (ids < 1_000))


@case(
    "ShardedEmbedding.local_rows", peer="a stock variable's copy", sizes=(1_000, _ROWS), unit="rows"
)
def list_fixed(count: int, bench: Bench) -> Timing:
    rows = samples.random_rows(count)
    table = samples.fixed_table(rows)
    variable = tf.Variable(rows)
    return race(
        lambda: list(table.local_rows()),
        lambda: (np.arange(count), variable.numpy()),
        check=_assert_same_items,
    )


class Tables(NamedTuple):
    """A dynamic table and TensorFlow's hash table, which both hold `rows` under `keys`."""

    ours: kse.DynamicEmbedding
    stock: Any
    keys: np.ndarray
    rows: np.ndarray

    def assert_equal(self, *_: Any) -> None:
        assert_close(self.ours.read_rows(self.keys), self.stock.lookup(self.keys))


def _hash_table(keys: np.ndarray) -> Any:
    """Returns an empty hash table for keys of this type."""
    dtype, empty, deleted = (tf.string, "", "$") if keys.dtype == object else (tf.int64, -1, -2)
    return tf.lookup.experimental.DenseHashTable(
        dtype, tf.float32, tf.zeros(WIDTH), empty, deleted, initial_num_buckets=1_024
    )


def _filled(keys: np.ndarray) -> Tables:
    rows = samples.random_rows(len(keys))
    stock = _hash_table(keys)
    stock.insert(keys, rows)
    return Tables(samples.dynamic_table(keys, rows), stock, keys, rows)


def _read(keys: np.ndarray, count: int) -> Timing:
    tables = _filled(keys)
    asked = keys[samples.random_ids(len(keys), count)]
    return race(lambda: tables.ours.read_rows(asked), lambda: tables.stock.lookup(asked).numpy())


@dynamic_case("DynamicEmbedding.read_rows")
def read_dynamic(count: int, bench: Bench) -> Timing:
    return _read(samples.integer_keys(_KEYS), count)


@dynamic_case("DynamicEmbedding.read_rows")
def read_strings(count: int, bench: Bench) -> Timing:
    return _read(samples.string_keys(_KEYS), count)


def _overwrite(keys: np.ndarray, count: int) -> Timing:
    tables = _filled(keys)
    rows = -tables.rows[:count]
    return race(
        lambda: tables.ours.write_rows(keys[:count], rows),
        lambda: tables.stock.insert(keys[:count], rows),
        check=tables.assert_equal,
    )


@dynamic_case("DynamicEmbedding.write_rows")
def write_dynamic(count: int, bench: Bench) -> Timing:
    return _overwrite(samples.integer_keys(_KEYS), count)


@dynamic_case("DynamicEmbedding.write_rows")
def write_strings(count: int, bench: Bench) -> Timing:
    return _overwrite(samples.string_keys(_KEYS), count)


@dynamic_case("DynamicEmbedding", "DynamicEmbedding.write_rows")
def fill_new_table(count: int, bench: Bench) -> Timing:
    keys = samples.integer_keys(count)
    rows = samples.random_rows(count)

    def stock() -> Any:
        table = _hash_table(keys)
        table.insert(keys, rows)
        return table

    return race(
        lambda: samples.dynamic_table(keys, rows),
        stock,
        check=lambda ours, theirs: Tables(ours, theirs, keys, rows).assert_equal(),
    )


@dynamic_case("DynamicEmbedding.contains")
def contains_dynamic(count: int, bench: Bench) -> Timing:
    keys = samples.integer_keys(2 * _KEYS)
    table = samples.dynamic_table(keys[::2], samples.random_rows(_KEYS))
    stock = tf.lookup.experimental.DenseHashTable(tf.int64, tf.bool, False, -1, -2)
    stock.insert(keys[::2], np.ones(_KEYS, bool))
    return race(lambda: table.contains(keys[:count]), lambda: stock.lookup(keys[:count]).numpy())


@dynamic_case("DynamicEmbedding.num_rows")
def count_dynamic(count: int, bench: Bench) -> Timing:
    tables = _filled(samples.integer_keys(count))
    return race(tables.ours.num_rows, lambda: int(tables.stock.size()))


@case("DynamicEmbedding.delete_rows", peer="DenseHashTable", sizes=(100, 100_000), unit="keys")
def delete_dynamic(count: int, bench: Bench) -> Timing:
    tables = _filled(samples.integer_keys(_KEYS))
    keys = tables.keys[:count]

    def put_back() -> None:
        tables.ours.write_rows(keys, tables.rows[:count])
        tables.stock.insert(keys, tables.rows[:count])

    return race(
        lambda: tables.ours.delete_rows(keys),
        lambda: tables.stock.remove(keys),
        check=tables.assert_equal,
        prepare=put_back,
    )


def _list(keys: np.ndarray, is_key: Callable[[np.ndarray], np.ndarray]) -> Timing:
    tables = _filled(keys)

    def stock() -> tuple[np.ndarray, np.ndarray]:
        buckets, rows = (tensor.numpy() for tensor in tables.stock.export())
        used = is_key(buckets[:, 0])
        return buckets[used, 0], rows[used]

    return race(lambda: list(tables.ours.local_rows()), stock, check=_assert_same_items)


@dynamic_case("DynamicEmbedding.local_rows")
def list_dynamic(count: int, bench: Bench) -> Timing:
    return _list(samples.integer_keys(count), lambda keys: keys >= 0)


@dynamic_case("DynamicEmbedding.local_rows")
def list_strings(count: int, bench: Bench) -> Timing:
    return _list(samples.string_keys(count), lambda keys: keys != b"")


def _assert_same_items(
    chunks: list[tuple[np.ndarray, np.ndarray]], expected: tuple[np.ndarray, np.ndarray]
) -> None:
    """Compares the chunks of `local_rows` with keys and rows in any order."""
    found = [np.concatenate(parts) for parts in zip(*chunks, strict=True)]
    items = []
    for keys, rows in (found, expected):
        comparable = keys.astype(bytes) if keys.dtype == object else keys
        order = np.argsort(comparable)
        items.append((comparable[order], rows[order]))
    assert_close(*items)
