"""Exports and their answers, beside stock Keras's SavedModel."""

import functools
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

import keras_sharded_emb as kse
from benchmarks.server.processes import PREDICT, ServerProcess
from benchmarks.wide import samples
from benchmarks.wide.cases import Bench, case
from benchmarks.wide.saving import model_of, row_case, write_plainly
from benchmarks.wide.timing import Timing, assert_close, race

_ROWS = 400_000
_STOCK = "stock Keras's SavedModel"
request_case = functools.partial(case, sizes=(1, 500), unit="examples")


def _export_stock(model: keras.Model, path: Path) -> None:
    specs = {name: tf.TensorSpec((None,), tf.int64, name) for name in model.input}
    model.export(str(path), verbose=False, input_signature=[specs])


def _load_and_answer(path: Path, inputs: dict[str, np.ndarray]) -> tf.Tensor:
    # The function does not keep its variables alive.
    stock = tf.saved_model.load(path)
    return stock.serve(inputs)


def _export_both(rows: int, folder: Path) -> None:
    kse.export(samples.our_model(rows), folder / "ours")
    _export_stock(samples.stock_model(rows), folder / "stock")


def _assert_same_exports(rows: int, folder: Path) -> None:
    inputs, _ = samples.clicks(rows, 1_000)
    found = kse.Predictor(folder / "ours").predict(inputs)
    assert_close(found, _load_and_answer(folder / "stock", inputs))


def _race_exports(rows: int, folder: Path, **options: Any) -> Timing:
    ours = samples.our_model(rows)
    stock = samples.stock_model(rows)
    return race(
        lambda: kse.export(ours, folder / "ours", **options),
        lambda: _export_stock(stock, folder / "stock"),
        check=lambda *_: _assert_same_exports(rows, folder),
    )


@row_case("export", peer=_STOCK)
def export(rows: int, bench: Bench) -> Timing:
    return _race_exports(rows, bench.folder)


@row_case("export", peer=_STOCK)
def export_self_contained(rows: int, bench: Bench) -> Timing:
    return _race_exports(rows, bench.folder, self_contained=True)


@row_case("export", peer="NumPy's rounding and a plain write")
def export_int8(count: int, bench: Bench) -> Timing:
    rows = samples.random_rows(count)
    model = model_of(samples.fixed_table(rows, name="items"))

    def by_hand() -> np.ndarray:
        scales = np.abs(rows).max(axis=1, keepdims=True) / 127
        rounded = np.rint(rows / scales).astype(np.int8)
        write_plainly(bench.folder / "plain", rounded, scales)
        return rounded[:1_000] * scales[:1_000]

    def check(_: Any, expected: np.ndarray) -> None:
        found = kse.Predictor(bench.folder / "ours").read_rows("items", np.arange(1_000))
        np.testing.assert_allclose(found, expected, atol=0.5 / 127)

    return race(
        lambda: kse.export(model, bench.folder / "ours", dtype="int8"), by_hand, check=check
    )


@row_case("Publisher", peer=f"fit and {_STOCK}")
def fit_and_publish(rows: int, bench: Bench) -> Timing:
    dataset = samples.click_batches(rows, 512).take(32)
    ours = samples.our_model(rows)
    stock = samples.stock_model(rows)

    def fit_and_export() -> None:
        stock.fit(dataset, shuffle=False, verbose=0)
        _export_stock(stock, bench.folder / "stock")

    return race(
        lambda: ours.fit(
            dataset, shuffle=False, callbacks=[kse.Publisher(bench.folder / "ours")], verbose=0
        ),
        fit_and_export,
        check=lambda *_: _assert_same_exports(rows, bench.folder),
    )


@row_case("Predictor", peer=_STOCK)
def open_and_answer(rows: int, bench: Bench) -> Timing:
    _export_both(rows, bench.folder)
    inputs, _ = samples.clicks(rows, 1)
    return race(
        lambda: kse.Predictor(bench.folder / "ours").predict(inputs),
        lambda: _load_and_answer(bench.folder / "stock", inputs),
    )


@row_case("Predictor.reload", peer=_STOCK)
def reload_and_answer(rows: int, bench: Bench) -> Timing:
    """Takes up an increment of one training step. The peer can only load the whole model."""
    inputs, labels = samples.clicks(rows, 512)
    ours = samples.our_model(rows)
    stock = samples.stock_model(rows)
    stock.train_on_batch(inputs, labels)
    _export_stock(stock, bench.folder / "stock")
    kse.export(ours, bench.folder / "ours")
    predictor = kse.Predictor(bench.folder / "ours")

    def train_and_export() -> None:
        ours.train_on_batch(inputs, labels)
        kse.export(ours, bench.folder / "ours", incremental=True)

    def reload() -> np.ndarray:
        predictor.reload()
        return predictor.predict(inputs)

    return race(
        reload,
        lambda: _load_and_answer(bench.folder / "stock", inputs),
        prepare=train_and_export,
    )


@request_case("Predictor.predict", peer=_STOCK)
def predict(count: int, bench: Bench) -> Timing:
    _export_both(_ROWS, bench.folder)
    predictor = kse.Predictor(bench.folder / "ours")
    stock = tf.saved_model.load(bench.folder / "stock")
    inputs, _ = samples.clicks(_ROWS, count)
    return race(lambda: predictor.predict(inputs), lambda: stock.serve(inputs).numpy())


def _predictor(folder: Path) -> kse.Predictor:
    kse.export(samples.our_model(_ROWS), folder / "ours")
    return kse.Predictor(folder / "ours")


@request_case("Predictor.predict", peer="the same from arrays")
def predict_frame(count: int, bench: Bench) -> Timing:
    predictor = _predictor(bench.folder)
    inputs, _ = samples.clicks(_ROWS, count)
    frame = pd.DataFrame(inputs)
    return race(lambda: predictor.predict(frame), lambda: predictor.predict(inputs))


@request_case("serve", peer="Predictor in this process")
def predict_over_http(count: int, bench: Bench) -> Timing:
    """The time includes a new connection, and the client's own JSON."""
    predictor = _predictor(bench.folder)
    inputs, _ = samples.clicks(_ROWS, count)
    body = {"inputs": {name: ids.tolist() for name, ids in inputs.items()}}
    with ServerProcess(bench.folder / "ours", bench.folder / "log") as server:
        return race(
            lambda: np.array(server.call(PREDICT, body)[1]["outputs"]),
            lambda: predictor.predict(inputs),
        )


@case("Predictor.read_rows", peer="a mapped NumPy file", sizes=(100, _ROWS), unit="ids")
def read_rows(count: int, bench: Bench) -> Timing:
    rows = samples.random_rows(_ROWS)
    kse.export(model_of(samples.fixed_table(rows, name="items")), bench.folder / "ours")
    predictor = kse.Predictor(bench.folder / "ours")
    np.save(bench.folder / "rows.npy", rows)
    mapped = np.load(bench.folder / "rows.npy", mmap_mode="r")
    ids = samples.random_ids(_ROWS, count)
    return race(lambda: predictor.read_rows("items", ids), lambda: mapped[ids])
