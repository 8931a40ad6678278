"""`fit` from Parquet and from frames against cached batches, and `Predictor` on a frame's row.

python -m benchmarks.readers.models
"""

import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

import keras_sharded_emb as kse
from benchmarks.harness.session import Verdict, make_parser, open_session
from benchmarks.readers import tables
from benchmarks.readers.files import BATCH_SIZE, seconds_in_turns
from benchmarks.workloads import scaled

WIDTH = 16
REQUESTS = 300


def build_model(table: pa.Table) -> keras.Model:
    """Returns a small model with an input for each column, and a table for each but the floats."""
    keras.utils.set_random_seed(0)
    inputs = {}
    parts = []
    for name in table.column_names:
        if name.startswith("float"):
            inputs[name] = keras.Input((), name=name)
            parts.append(inputs[name][:, None])
        elif name.startswith("text"):
            inputs[name] = keras.Input((), dtype="string", name=name)
            parts.append(kse.DynamicEmbedding(WIDTH, key_dtype="string")(inputs[name]))
    features = {}
    for name in table.column_names:
        if name.startswith(("id", "list")):
            is_bag = name.startswith("list")
            shape = (None,) if is_bag else ()
            inputs[name] = keras.Input(shape, dtype="int64", ragged=is_bag, name=name)
            rows = kse.Table(name, tables.ID_RANGE, WIDTH)
            features[name] = kse.Feature(rows, combiner="sum" if is_bag else None)
    parts += kse.EmbeddingCollection(features)({name: inputs[name] for name in features}).values()
    hidden = keras.layers.Concatenate()(parts)
    for units in (256, 128):
        hidden = keras.layers.Dense(units, "relu")(hidden)
    model = kse.distribute(keras.Model(inputs, keras.layers.Dense(1)(hidden)))
    model.compile("adagrad", "mse")
    return model


def compare_fits(model: keras.Model, table: pa.Table, folder: Path, rounds: int) -> list[Verdict]:
    """Times one epoch from each source. A frame's time includes its conversion."""
    pq.write_table(table, folder / "table.parquet")
    rows = kse.data.read_parquet(folder / "table.parquet", BATCH_SIZE)
    examples = rows.map(lambda row: (row, row["float0"]))
    frame = table.to_pandas()
    from_frame = {"x": frame, "y": frame["float0"], "batch_size": BATCH_SIZE}
    sources: dict[str, dict[str, Any]] = {
        "cached batches": {"x": examples.cache(), "shuffle": False},
        "Parquet": {"x": examples, "shuffle": False},
        "a DataFrame": {**from_frame, "shuffle": False},
        "a DataFrame, shuffled": {**from_frame, "shuffle": True},
    }
    fits = {name: functools.partial(model.fit, **x, verbose=0) for name, x in sources.items()}
    seconds = {x: statistics.median(y) for x, y in seconds_in_turns(fits, rounds).items()}
    losses = [
        model.evaluate(x["x"], x.get("y"), x.get("batch_size"), verbose=0) for x in sources.values()
    ]
    np.testing.assert_allclose(losses, losses[0], rtol=1e-6)
    cached = seconds.pop("cached batches")
    return [
        Verdict(
            f"fit from {name}: {taken:.2f} s, over {cached:.2f} s from cached batches",
            taken / cached,
            at_most=1.15,
        )
        for name, taken in seconds.items()
    ]


def compare_requests(model: keras.Model, row: pa.Table, folder: Path, rounds: int) -> list[Verdict]:
    """Times `Predictor` on one row, as arrays and as each kind of frame."""
    kse.export(model, folder / "export")
    predictor = kse.Predictor(folder / "export")
    arrays = {}
    for name in row.column_names:
        values = row[name].to_numpy()
        arrays[name] = np.stack(values) if name.startswith("list") else values
    requests = {
        "arrays": arrays,
        "a pandas frame": row.to_pandas(),
        "a Polars frame": pl.from_arrow(row),
        "an Arrow table": row,
    }
    for request in requests.values():
        np.testing.assert_array_equal(predictor.predict(request), predictor.predict(arrays))

    def asking(request: Any) -> Callable[[], object]:
        return lambda: [predictor.predict(request) for _ in range(REQUESTS)]

    seconds = seconds_in_turns({name: asking(x) for name, x in requests.items()}, rounds)
    each = {name: statistics.median(values) / REQUESTS * 1e3 for name, values in seconds.items()}
    from_arrays = each.pop("arrays")
    return [
        Verdict(
            f"Predictor on {name} of one row: {taken:.2f} ms, over {from_arrays:.2f} ms on arrays",
            taken / from_arrays,
            at_most=3,
        )
        for name, taken in each.items()
    ]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument(
        "--shape", choices=tables.SHAPES, default="usual", help="the table's columns"
    )
    flags = parser.parse_args()
    kse.init()
    shape = tables.SHAPES[flags.shape]
    table = tables.make_table(shape._replace(rows=scaled(shape.rows, flags.scale)))
    model = build_model(table)
    with open_session("reader_models", flags) as session:
        verdicts = compare_fits(model, table, session.scratch, flags.rounds)
        verdicts += compare_requests(model, table[:1], session.scratch, flags.rounds)
        session.finish(verdicts, {"shape": flags.shape})


if __name__ == "__main__":
    main()
