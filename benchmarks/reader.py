"""Times the Criteo reader beside the DLRM that it feeds, and reads a file ten times the size."""

import argparse
import concurrent.futures
import multiprocessing
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.session import Verdict, make_parser, open_session
from benchmarks.workloads import scaled

_ROWS = 200_000
_BATCH_SIZES = (256, 4096)
_SHUFFLE = 100_000


def write_clicks(path: Path, count: int) -> None:
    """Writes lines like the public logs': power-law values, and a tenth of the fields empty."""
    random = np.random.default_rng(0)
    with open(path, "w") as file:
        for _ in range(count):
            values = random.zipf(1.2, 39).tolist()
            fields = [str(value % 10_000) for value in values[:13]]
            fields += [f"{value * 2654435761 % 2**32:08x}" for value in values[13:]]
            kept = (
                field * keep
                for field, keep in zip(fields, (random.random(39) > 0.1).tolist(), strict=True)
            )
            print(int(random.random() < 0.03), "\t".join(kept), sep="\t", file=file)


def drain(dataset: Any) -> int:
    """Counts the rows inside `tf.data`, where a model would take them."""
    import tensorflow as tf

    return int(dataset.reduce(0, lambda count, batch: count + tf.size(batch["label"])))


def measure_speeds(path: Path, batch_size: int, rounds: int) -> dict[str, list[float]]:
    """Rows per second for the reader alone, and for the DLRM on batches that are in memory."""
    import keras_sharded_emb as kse
    from examples import dlrm
    from keras_sharded_emb.data import read_criteo

    kse.init()
    options = dlrm.parse_arguments(["--data", str(path), "--batch-size", str(batch_size)])
    model = dlrm.build_compiled_model(options)
    in_memory = dlrm.load(options, path.parent, shuffle=_SHUFFLE).cache()
    reader = read_criteo(path, batch_size, shuffle=_SHUFFLE)
    passes: dict[str, Callable[[], float]] = {
        "reader": lambda: drain(reader),
        "dlrm": lambda: model.fit(in_memory, shuffle=False, verbose=0).history["examples"][0],
    }
    speeds: dict[str, list[float]] = {name: [] for name in passes}
    for _ in range(1 + rounds):
        for name, one_pass in passes.items():
            start = time.perf_counter()
            speeds[name].append(one_pass() / (time.perf_counter() - start))
    # The first round traces the model and fills the cache.
    return {name: values[1:] for name, values in speeds.items()}


def measure_memory(path: Path) -> int:
    """How far reading the file raises this process's peak memory, in bytes."""
    from keras_sharded_emb.data import read_criteo

    def status(name: str) -> int:
        return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) * 1024

    dataset = read_criteo(path, max(_BATCH_SIZES), rank=0, size=1)
    idle = status("VmRSS")
    drain(dataset)
    return status("VmHWM") - idle


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare_speeds(path: Path, flags: argparse.Namespace) -> tuple[list[Verdict], dict[int, Any]]:
    verdicts, speeds = [], {}
    for size in _BATCH_SIZES:
        speeds[size] = in_new_process(measure_speeds, path, size, flags.rounds)
        reader, model = (statistics.median(speeds[size][name]) for name in ("reader", "dlrm"))
        claim = f"Batches of {size:,}: {reader:,.0f} rows/s read, over {model:,.0f} trained on"
        verdicts.append(Verdict(claim, reader / model, at_least=2))
    return verdicts, speeds


def main() -> None:
    flags = make_parser(__doc__).parse_args()
    with open_session("reader", flags) as session:
        small, large = session.scratch / "small.tsv", session.scratch / "large.tsv"
        write_clicks(small, scaled(_ROWS, flags.scale))
        with open(large, "wb") as target:
            for _ in range(10):
                with open(small, "rb") as source:
                    shutil.copyfileobj(source, target)

        verdicts, speeds = compare_speeds(small, flags)
        peaks = {
            path.stat().st_size: in_new_process(measure_memory, path) for path in (small, large)
        }
        described = [
            f"{peak / 2**20:,.0f} MiB for a file of {size / 2**20:,.0f} MiB"
            for size, peak in peaks.items()
        ]
        first, second = peaks.values()
        claim = f"Peak memory above idle of {described[1]}, over {described[0]}"
        verdicts.append(Verdict(claim, second / first, at_most=1.25))
        session.finish(verdicts, {"rows_per_second": speeds, "peak_bytes_by_file_bytes": peaks})


if __name__ == "__main__":
    main()
