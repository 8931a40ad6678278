"""Checkpoints, Keras's own files and weights, and pretrained rows."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

import keras_sharded_emb as kse
from benchmarks.wide import samples
from benchmarks.wide.cases import Bench, case
from benchmarks.wide.samples import WIDTH
from benchmarks.wide.timing import Timing, assert_close, race

row_case = functools.partial(case, sizes=(8_000, 1_000_000), unit="rows")
key_case = functools.partial(case, sizes=(8_000, 500_000), unit="keys")


def write_plainly(path: Path, *arrays: np.ndarray) -> None:
    """Writes arrays to one file, and waits for the disk, as a save does."""
    with open(path, "wb") as file:
        for array in arrays:
            np.save(file, array)
        file.flush()
        os.fsync(file.fileno())


def read_plainly(path: Path, count: int = 1) -> list[np.ndarray]:
    with open(path, "rb") as file:
        return [np.load(file) for _ in range(count)]


def model_of(table: Any, dtype: Any = "int64") -> keras.Model:
    ids = keras.Input((), dtype=dtype, name="ids")
    return keras.Model(ids, table(ids))


def _keyed_model(keys: np.ndarray, rows: np.ndarray) -> keras.Model:
    table = samples.dynamic_table(keys, rows, name="items")
    return model_of(table, "string" if keys.dtype == object else "int64")


def _assert_same_answers(rows: int, ours: keras.Model, theirs: keras.Model) -> None:
    inputs, _ = samples.clicks(rows, 1_000)
    assert_close(ours(inputs), theirs(inputs))


def _race_save(model: keras.Model, keys: np.ndarray, arrays: list[np.ndarray], at: Path) -> Timing:
    """Times a save beside a plain write of `arrays`, whose first has the rows of `keys`."""

    def check(*_: Any) -> None:
        loaded = kse.load_model(at / "save")
        assert_close(loaded.layers[-1].read_rows(keys), read_plainly(at / "plain")[0])

    return race(
        lambda: kse.save(model, at / "save"),
        lambda: write_plainly(at / "plain", *arrays),
        check=check,
    )


def _race_restore(
    model: keras.Model, keys: np.ndarray, arrays: list[np.ndarray], at: Path
) -> Timing:
    """Times a restore beside a plain read of `arrays`. Both find their files in the page cache."""
    kse.save(model, at / "save")
    write_plainly(at / "plain", *arrays)
    table = model.layers[-1]
    table.write_rows(keys, np.zeros_like(arrays[0]))
    return race(
        lambda: kse.restore(model, at / "save"),
        lambda: read_plainly(at / "plain", len(arrays)),
        check=lambda _, read: assert_close(table.read_rows(keys), read[0]),
    )


def _fixed(count: int) -> tuple[keras.Model, np.ndarray, list[np.ndarray]]:
    """Returns a model of one table, the table's keys, and the arrays that a floor moves."""
    rows = samples.random_rows(count)
    return model_of(samples.fixed_table(rows)), np.arange(count), [rows]


def _dynamic(keys: np.ndarray) -> tuple[keras.Model, np.ndarray, list[np.ndarray]]:
    rows = samples.random_rows(len(keys))
    return (
        _keyed_model(keys, rows),
        keys,
        [rows, keys.astype(bytes) if keys.dtype == object else keys],
    )


@row_case("save", peer="a plain write")
def save_fixed(count: int, bench: Bench) -> Timing:
    return _race_save(*_fixed(count), bench.folder)


@key_case("save", peer="a plain write")
def save_dynamic(count: int, bench: Bench) -> Timing:
    return _race_save(*_dynamic(samples.integer_keys(count)), bench.folder)


@key_case("save", peer="a plain write")
def save_strings(count: int, bench: Bench) -> Timing:
    return _race_save(*_dynamic(samples.string_keys(count)), bench.folder)


@row_case("restore", peer="a plain read")
def restore_fixed(count: int, bench: Bench) -> Timing:
    return _race_restore(*_fixed(count), bench.folder)


@key_case("restore", peer="a plain read")
def restore_dynamic(count: int, bench: Bench) -> Timing:
    return _race_restore(*_dynamic(samples.integer_keys(count)), bench.folder)


@key_case("restore", peer="a plain read")
def restore_strings(count: int, bench: Bench) -> Timing:
    return _race_restore(*_dynamic(samples.string_keys(count)), bench.folder)


@row_case("load_model", peer="stock Keras's load_model")
def load_model(rows: int, bench: Bench) -> Timing:
    kse.save(samples.our_model(rows), bench.folder / "save")
    samples.stock_model(rows).save(bench.folder / "stock.keras")
    return race(
        lambda: kse.load_model(bench.folder / "save"),
        lambda: keras.saving.load_model(bench.folder / "stock.keras"),
        check=functools.partial(_assert_same_answers, rows),
    )


@row_case("Checkpoint", peer="stock Keras's ModelCheckpoint")
def fit_with_checkpoints(rows: int, bench: Bench) -> Timing:
    """Trains 64 steps of a new run, and saves after every 32."""
    dataset = samples.click_batches(rows, 512).take(32)

    def fit_of(model: keras.Model, make_callback: Callable[[Path], Any]) -> Callable[[], Any]:
        def fit() -> Any:
            run = bench.folder / f"{model.name}-{int(model.optimizer.iterations)}"
            return model.fit(
                dataset, epochs=2, shuffle=False, callbacks=[make_callback(run)], verbose=0
            ).history

        return fit

    return race(
        fit_of(samples.our_model(rows), kse.Checkpoint),
        fit_of(
            samples.stock_model(rows),
            lambda run: keras.callbacks.ModelCheckpoint(str(run / "model.keras")),
        ),
    )


@row_case("ShardedEmbedding", peer="stock Keras")
def keras_file(rows: int, bench: Bench) -> Timing:
    """Writes a `.keras` file and reads it."""

    def there_and_back(model: keras.Model) -> keras.Model:
        model.save(bench.folder / "model.keras")
        return keras.saving.load_model(bench.folder / "model.keras")

    ours = samples.our_model(rows)
    stock = samples.stock_model(rows)
    return race(
        lambda: there_and_back(ours),
        lambda: there_and_back(stock),
        check=functools.partial(_assert_same_answers, rows),
    )


@row_case("ShardedEmbedding", peer="stock Keras")
def get_weights(rows: int, bench: Bench) -> Timing:
    return race(samples.our_model(rows).get_weights, samples.stock_model(rows).get_weights)


@row_case("ShardedEmbedding", peer="stock Keras")
def set_weights(rows: int, bench: Bench) -> Timing:
    ours = samples.our_model(rows)
    stock = samples.stock_model(rows)
    weights = [-weight for weight in stock.get_weights()]
    return race(
        lambda: ours.set_weights(weights),
        lambda: stock.set_weights(weights),
        check=lambda *_: _assert_same_answers(rows, ours, stock),
    )


@row_case("load_rows", peer="NumPy's load and a variable's assign")
def load_npy(count: int, bench: Bench) -> Timing:
    path = bench.folder / "rows.npy"
    np.save(path, samples.random_rows(count))
    table = kse.ShardedEmbedding(count, WIDTH)
    variable = tf.Variable(tf.zeros((count, WIDTH)))
    return race(
        lambda: kse.load_rows(table, path),
        lambda: variable.assign(np.load(path)),
        check=lambda *_: assert_close(table.read_rows(np.arange(count)), variable.numpy()),
    )


@key_case("load_rows", peer="pyarrow's read")
def load_parquet(count: int, bench: Bench) -> Timing:
    path = bench.folder / "rows.parquet"
    vectors = pa.FixedSizeListArray.from_arrays(samples.random_rows(count).ravel(), WIDTH)
    pq.write_table(pa.table({"key": samples.integer_keys(count), "vector": vectors}), path)
    table = kse.DynamicEmbedding(WIDTH)

    def check(_: None, read: pa.Table) -> None:
        rows = read["vector"].combine_chunks().flatten().to_numpy()
        assert_close(table.read_rows(read["key"].to_numpy()).ravel(), rows)

    return race(lambda: kse.load_rows(table, path), lambda: pq.read_table(path), check=check)


@row_case("to_keras_embedding", peer="a copy of a stock Embedding")
def to_keras_embedding(count: int, bench: Bench) -> Timing:
    rows = samples.random_rows(count)
    table = samples.fixed_table(rows)
    stock = samples.stock_table(rows)
    return race(
        lambda: kse.to_keras_embedding(table),
        lambda: samples.stock_table(stock.get_weights()[0]),
        check=lambda ours, theirs: assert_close(ours.get_weights(), theirs.get_weights()),
    )
