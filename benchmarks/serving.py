"""Times Predictor on the DLRM, and compares every kind of export with the trained model."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np

import keras_sharded_emb as kse
from benchmarks.harness.session import describe_machine, make_parser
from benchmarks.workloads import scaled
from examples import dlrm

_ROWS = 1_000_000
_REQUESTS_PER_ROUND = 200
_BATCH_SIZES = (1, 1024)
_TOLERANCE = 1e-5
# 2.3 GB in one variable, where a protocol buffer ends at 2 GiB.
_LARGE_SHAPE = (18_000_000, 32)
_TENSORFLOW_ALONE = """
import sys
sys.modules["keras_sharded_emb"] = sys.modules["horovod"] = None
import numpy as np, tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
inputs = {name: tf.constant(array) for name, array in np.load(sys.argv[2]).items()}
(output,) = model.signatures["serving_default"](**inputs).values()
np.save(sys.argv[3], output)
"""
_FIRST_ANSWER = """
import json, sys, time
moments = [time.perf_counter()]
import numpy as np
from keras_sharded_emb import Predictor
moments.append(time.perf_counter())
predictor = Predictor(sys.argv[1])
moments.append(time.perf_counter())
predictor.predict(dict(np.load(sys.argv[2])))
print(json.dumps(np.diff([*moments, time.perf_counter()]).tolist()))
"""

Batch = dict[str, np.ndarray]


def make_batch(random: np.random.Generator, size: int, rows: int) -> Batch:
    """One id for each feature, as in Criteo's logs: a power law, scattered over the rows."""
    ids = {name: random.zipf(1.05, (size, 1)) % rows * 7919 % rows for name in dlrm.CATEGORIES}
    counts = random.lognormal(1.0, 1.0, (size, dlrm.NUM_INTEGERS)).round()
    return {"integers": counts.astype(np.float32), **ids}


def train(random: np.random.Generator, rows: int) -> keras.Model:
    model = kse.distribute(dlrm.build_model(rows, optimizer=keras.optimizers.Adagrad(0.1)))
    model.compile(keras.optimizers.Adam(0.002), "binary_crossentropy")
    for _ in range(50):
        batch = make_batch(random, 256, rows)
        model.train_on_batch(batch, np.float32(batch["C1"] % 2))
    return model


def serve_by_tensorflow_alone(export: Path, batch: Batch) -> np.ndarray:
    inputs, output = export.with_name("inputs.npz"), export.with_name("output.npy")
    np.savez(inputs, allow_pickle=False, **batch)
    subprocess.run([sys.executable, "-c", _TENSORFLOW_ALONE, export, inputs, output], check=True)
    return np.load(output)


def time_start(export: Path, batch: Batch) -> dict[str, float]:
    """In a new process, as a server starts."""
    inputs = export.with_name("inputs.npz")
    np.savez(inputs, allow_pickle=False, **batch)
    seconds = subprocess.check_output([sys.executable, "-c", _FIRST_ANSWER, export, inputs])
    names = ("import_seconds", "open_seconds", "first_answer_seconds")
    return dict(zip(names, json.loads(seconds), strict=True))


def measure(
    path: Path, batch: Batch, expected: np.ndarray, rows: int, requests: int
) -> dict[str, float]:
    """Each request has new ids. The files are in the page cache, as they were just written."""
    predictor, figures = kse.Predictor(path), time_start(path, batch)
    figures["difference"] = float(np.abs(predictor.predict(batch) - expected).max())
    random = np.random.default_rng(1)
    for size in _BATCH_SIZES:
        milliseconds = []
        for _ in range(requests):
            request = make_batch(random, size, rows)
            start = time.perf_counter()
            predictor.predict(request)
            milliseconds.append(1000 * (time.perf_counter() - start))
        figures[f"median_ms_{size}"] = float(np.median(milliseconds))
        figures[f"p99_ms_{size}"] = float(np.percentile(milliseconds, 99))
    return figures


def check_above_2_gb(path: Path) -> dict[str, float]:
    ids, layer = keras.Input((), dtype="int64", name="ids"), kse.ShardedEmbedding(*_LARGE_SHAPE)
    kse.export(keras.Model(ids, layer(ids)), path, self_contained=True)
    sample = np.linspace(0, _LARGE_SHAPE[0] - 1, 1000).astype(np.int64)
    served = serve_by_tensorflow_alone(path, {"ids": sample})
    return {
        "variable_bytes": sum(file.stat().st_size for file in (path / "variables").iterdir()),
        "graph_bytes": (path / "saved_model.pb").stat().st_size,
        "difference": float(np.abs(served - layer.read_rows(sample)).max()),
    }


def compare_exports(scratch: Path, rows: int, requests: int) -> dict[str, dict[str, float]]:
    random = np.random.default_rng(0)
    model, batch = train(random, rows), make_batch(random, 1024, rows)
    expected, path, results = model.predict_on_batch(batch), scratch / "export", {}
    kinds: dict[str, dict[str, Any]] = {
        "float32": {},
        "float16": {"dtype": "float16"},
        "int8": {"dtype": "int8"},
        "self-contained": {"self_contained": True},
    }
    for name, options in kinds.items():
        report = kse.export(model, path, **options)
        results[name] = {
            "table_bytes": report["bytes"],
            "largest_row_error": max(table["max_error"] for table in report["tables"].values()),
            **measure(path, batch, expected, rows, requests),
        }
        print_figures(name, results[name])
    difference = np.abs(serve_by_tensorflow_alone(path, batch) - expected).max()
    results["TensorFlow alone"] = {"difference": float(difference)}
    print_figures("TensorFlow alone", results["TensorFlow alone"])
    return results


def print_figures(name: str, figures: dict[str, float]) -> None:
    shown = (f"{key} {value:{',' if 'bytes' in key else '.3g'}}" for key, value in figures.items())
    print(f"{name}: {', '.join(shown)}", flush=True)


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument(
        "--above-2-gb", action="store_true", help="check a self-contained export of 2.3 GB instead"
    )
    flags = parser.parse_args()
    keras.utils.set_random_seed(0)
    flags.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=flags.out) as scratch:
        if flags.above_2_gb:
            results = {"above 2 GB": check_above_2_gb(Path(scratch, "export"))}
            print_figures("above 2 GB", results["above 2 GB"])
        else:
            requests = flags.rounds * scaled(_REQUESTS_PER_ROUND, flags.scale)
            results = compare_exports(Path(scratch), scaled(_ROWS, flags.scale), requests)
    exact = [figures for name, figures in results.items() if name not in ("float16", "int8")]
    met = all(figures["difference"] <= _TOLERANCE for figures in exact)
    print(f"Float32 predictions agree within {_TOLERANCE:g}: {'met' if met else 'missed'}.")
    path = flags.out / ("serving_above_2_gb.json" if flags.above_2_gb else "serving.json")
    document = {"machine": describe_machine(), "scale": flags.scale, "measurements": results}
    path.write_text(json.dumps({**document, "agreement_met": met}, indent=1))
    print(f"Results are in {path}.")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
