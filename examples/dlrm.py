"""Trains a DLRM on click logs, saves and exports it, and checks the export against the model.

python examples/dlrm.py --data day_0.tsv --out results
horovodrun -np 2 python examples/dlrm.py --data day_0.tsv --out results

DLRM is a click model for Criteo's 13 integer and 26 categorical features. A bottom MLP takes the
integers, and the dot products between its output and the 26 features' vectors feed a top MLP. A
category's id is its hash modulo --rows. Without --data, the script generates logs in Parquet, which
may have several ids for a feature. Other programs can import `build_model`.

--out receives `checkpoint/` and `serving/`; `dlrm_client.py` sends a request to such an export. The
script fails if `Predictor` differs from the trained model by more than 1e-5 on a test batch.

The last line of output is a JSON object with `auc`, `kernels`, `examples`, `examples_per_second`,
`predictor_difference` and `ranks`. The examples are those of all ranks in the last epoch, and the
time includes reading them.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras_sharded_emb.quiet

# isort: split
import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

import keras_sharded_emb as kse
from keras_sharded_emb.data import read_criteo, read_parquet

NUM_INTEGERS = 13
CATEGORIES = [f"C{number}" for number in range(1, 27)]
PADDING = -1
LEARNING_RATE = 0.002


def build_model(
    rows: int = 100_000,
    width: int = 16,
    *,
    bottom: Sequence[int] = (64,),
    top: Sequence[int] = (128, 64),
    **table_arguments: Any,
) -> keras.Model:
    """Maps `integers` (batch, 13) and the bags `C1` to `C26`, padded with -1, to a click rate."""
    integers = keras.Input((NUM_INTEGERS,), name="integers")
    bags = {name: keras.Input((None,), dtype="int64", name=name) for name in CATEGORIES}

    # The counts run into millions; this brings them to about 1.
    dense = 0.3 * keras.ops.log1p(keras.ops.relu(integers))
    for units in (*bottom, width):
        dense = keras.layers.Dense(units, activation="relu")(dense)

    features = {
        name: kse.Feature(
            kse.Table(name, rows, width, **table_arguments), combiner="sum", padding_id=PADDING
        )
        for name in CATEGORIES
    }
    vectors = kse.EmbeddingCollection(features, output="stack", name="embeddings")(bags)

    hidden = keras.layers.Concatenate()([dense, kse.DotInteraction()([dense, vectors])])
    for units in top:
        hidden = keras.layers.Dense(units, activation="relu")(hidden)
    # Starting at a usual click rate, 3%, saves the first steps from having to learn it.
    usual_rate = keras.initializers.Constant(-3.5)
    click = keras.layers.Dense(1, "sigmoid", bias_initializer=usual_rate, name="click")(hidden)
    return keras.Model({"integers": integers, **bags}, click)


class ExampleCount(keras.metrics.Sum):
    """Counts the examples of an epoch. Like every metric, it covers all ranks."""

    def update_state(self, labels: Any, scores: Any, sample_weight: Any = None) -> None:
        super().update_state(keras.ops.ones_like(scores), sample_weight)


def build_compiled_model(options: argparse.Namespace) -> keras.Model:
    model = build_model(
        options.rows,
        options.width,
        embeddings_initializer=keras.initializers.RandomUniform(-0.01, 0.01),
        optimizer=keras.optimizers.Adagrad(0.1),
    )
    model = kse.distribute(model)
    # Clicks are rare, so the scores crowd near zero, where 200 thresholds cannot tell them apart.
    metrics = [keras.metrics.AUC(num_thresholds=2000, name="auc"), ExampleCount(name="examples")]
    model.compile(keras.optimizers.Adam(LEARNING_RATE), "binary_crossentropy", metrics=metrics)
    return model


def generate_clicks(path: Path, seed: int, count: int = 10_000) -> None:
    """Writes multi-hot logs in which a few integers and categories decide the clicks."""
    random = np.random.default_rng(seed)
    counts = random.lognormal(1.0, 1.0, (count, NUM_INTEGERS)).astype(np.float32).round()
    logits = np.log1p(counts[:, 0]) - np.log1p(counts[:, 1]) - 3.5
    columns = {"integers": pa.FixedSizeListArray.from_arrays(counts.ravel(), NUM_INTEGERS)}
    for number, name in enumerate(CATEGORIES):
        sizes = random.integers(0, 5, count)
        ids = random.zipf(1.5, sizes.sum()) % 1000
        columns[name] = pa.ListArray.from_arrays(np.append(0, sizes.cumsum()), ids)
        if number < 4:
            effects = random.normal(0.0, 1.0, 1000)
            logits += np.bincount(np.repeat(np.arange(count), sizes), effects[ids], count)
    columns["label"] = (logits + random.logistic(size=count) > 0).astype(np.float32)
    pq.write_table(pa.table(columns), path)


def load(options: argparse.Namespace, scratch: Path, **selection: Any) -> tf.data.Dataset:
    def from_criteo(batch: dict[str, Any]) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        if "label" not in batch:
            raise SystemExit(f"{options.data} has no label column, so it cannot train a model.")
        hashes = batch["categories"]
        ids = tf.where(hashes == PADDING, hashes, hashes % options.rows)
        bags = dict(zip(CATEGORIES, tf.split(ids, len(CATEGORIES), axis=1), strict=True))
        return {"integers": batch["integers"], **bags}, batch["label"]

    def from_parquet(batch: dict[str, Any]) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        bags = {name: (batch[name] % options.rows).to_tensor(PADDING) for name in CATEGORIES}
        return {"integers": batch["integers"], **bags}, batch["label"]

    batch_size = max(1, options.batch_size // kse.size())
    if options.data:
        return read_criteo(options.data, batch_size, **selection).map(from_criteo)
    return read_parquet(scratch / "clicks.parquet", batch_size, **selection).map(from_parquet)


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains, saves and exports a DLRM.")
    parser.add_argument("--data", help="Criteo logs, a file or a glob; every fifth row tests")
    parser.add_argument("--out", type=Path, default="dlrm_results", help="folder for the results")
    parser.add_argument("--rows", type=int, default=100_000, help="rows in each of the 26 tables")
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=256, help="over all ranks")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(arguments)


def train_and_export(options: argparse.Namespace, scratch: Path) -> None:
    train = load(options, scratch, split="train", shuffle=100_000, seed=options.seed)
    test = load(options, scratch, split="test")
    model = build_compiled_model(options)

    times = [time.perf_counter()]
    clock = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: times.append(time.perf_counter())
    )
    decay = keras.callbacks.LearningRateScheduler(
        lambda epoch: LEARNING_RATE * (1 - epoch / options.epochs)
    )
    history = model.fit(train, epochs=options.epochs, shuffle=False, callbacks=[clock, decay])
    scores = model.evaluate(test, verbose=0, return_dict=True)

    kse.save(model, options.out / "checkpoint")
    kse.export(model, options.out / "serving")
    trained = model.predict(test.take(1), verbose=0)
    if kse.rank() == 0:
        inputs, _ = next(test.as_numpy_iterator())
        served = kse.Predictor(options.out / "serving").predict(inputs)
        np.testing.assert_allclose(served, trained, rtol=0, atol=1e-5)
        examples = round(history.history["examples"][-1])
        result = {
            "auc": scores["auc"],
            "ranks": kse.size(),
            "kernels": kse.active_kernels(),
            "examples": examples,
            # From the last epoch, since the first also traces the model.
            "examples_per_second": round(examples / (times[-1] - times[-2])),
            "predictor_difference": float(np.abs(served - trained).max()),
        }
        print(json.dumps(result))


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_arguments(arguments)
    kse.init()
    keras.utils.set_random_seed(options.seed)
    with tempfile.TemporaryDirectory() as scratch:
        if not options.data:
            if kse.rank() == 0:
                print("No --data given: training on generated multi-hot click logs.")
            generate_clicks(Path(scratch) / "clicks.parquet", options.seed)
        train_and_export(options, Path(scratch))


if __name__ == "__main__":
    main()
