"""Measures the readers: their speed beside a model, their memory, and their time on many ranks."""

import argparse
import concurrent.futures
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.harness.session import Verdict, make_parser, open_session
from benchmarks.readers.tables import write_clicks
from benchmarks.workloads import scaled

_ROWS = 200_000
_BATCH_SIZES = (256, 4096)
_SHUFFLE = 100_000
# Each is some 20 MiB, so that even the smaller file fills every buffer.
_ROWS_IN_A_FILE = {
    "criteo": 100_000,
    "ratings": 1_000_000,
    "libsvm": 200_000,
    "text": 300_000,
    "csv": 500_000,
    "jsonl": 300_000,
    "parquet": 1_000_000,
}
_DISTINCT_ROWS = 20_000
_FILES = 16
_SIZES = (4, 16)


def write_file(kind: str, path: Path, count: int) -> None:
    """Writes about `count` rows for `read_<kind>`, by repeating some."""
    distinct = min(count, _DISTINCT_ROWS)
    repeats = count // distinct
    ids = np.random.default_rng(0).integers(10**6, size=(distinct, 10)).tolist()
    table = pa.table(
        {
            "user": [row[0] for row in ids],
            "item": [f"B{row[1]:09}" for row in ids],
            "price": [row[2] / 100 for row in ids],
            "tags": [row[3 : 3 + row[3] % 5] for row in ids],
        }
    )
    if kind == "parquet":
        # One row group is the hardest case for memory.
        whole = pa.concat_tables([table] * repeats)
        pq.write_table(whole, path, row_group_size=count, use_dictionary=False)
        return
    if kind == "criteo":
        write_clicks(path, distinct)
    elif kind == "csv":
        tags = pa.array(["|".join(map(str, bag)) for bag in table["tags"].to_pylist()])
        options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
        pyarrow.csv.write_csv(table.set_column(3, "tags", tags), path, options)
    elif kind == "jsonl":
        path.write_text("".join(f"{json.dumps(row)}\n" for row in table.to_pylist()))
    else:
        lines: dict[str, Callable[[list[int]], str]] = {
            "ratings": lambda row: f"{row[0]},{row[1]},{row[2] % 10 / 2}",
            "libsvm": lambda row: " ".join([str(row[0] % 2), *(f"{n}:1" for n in sorted(row))]),
            "text": lambda row: " ".join(f"w{n}" for n in row),
        }
        path.write_text("".join(f"{lines[kind](row)}\n" for row in ids))
    content = path.read_bytes()
    with open(path, "wb") as file:
        file.write(b"user,item,price,tags\n" if kind == "csv" else b"")
        file.writelines([content] * repeats)


def open_reader(kind: str, files: Path, **selection: Any) -> Any:
    from keras_sharded_emb import data

    options = {"separators": {"tags": "|"}} if kind == "csv" else {}
    return getattr(data, f"read_{kind}")(files, max(_BATCH_SIZES), **options, **selection)


def drain(dataset: Any) -> int:
    """Counts the rows inside `tf.data`, where a model would take them."""
    import tensorflow as tf

    def add(count: Any, batch: dict[str, Any]) -> Any:
        return count + tf.shape(next(iter(batch.values())))[0]

    return int(dataset.reduce(0, add))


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


def measure_memory(kind: str, path: Path) -> int:
    """How far opening and reading the file raises this process's peak memory, in bytes."""
    import tensorflow as tf

    def status(name: str) -> int:
        return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) * 1024

    # Starts TensorFlow's runtime, whose memory is not the reader's.
    drain(tf.data.Dataset.from_tensors({"x": [0]}))
    idle = status("VmRSS")
    drain(open_reader(kind, path, rank=0, size=1))
    return status("VmHWM") - idle


def measure_shares(kind: str, files: Path, rounds: int) -> dict[str, list[float]]:
    """Seconds for the last rank's pass, alone on the machine, as if each rank had its own."""
    datasets = {"one rank": open_reader(kind, files, rank=0, size=1)}
    for size in _SIZES:
        for by in ("rows", "files"):
            selection = {"rank": size - 1, "size": size, "shard_by": by}
            datasets[f"{by} of {size}"] = open_reader(kind, files, **selection)
    seconds: dict[str, list[float]] = {name: [] for name in datasets}
    for _ in range(rounds):
        for name, dataset in datasets.items():
            start = time.perf_counter()
            drain(dataset)
            seconds[name].append(time.perf_counter() - start)
    return seconds


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare_speeds(scratch: Path, flags: argparse.Namespace) -> tuple[list[Verdict], Any]:
    path = scratch / "clicks.tsv"
    write_clicks(path, scaled(_ROWS, flags.scale))
    verdicts, speeds = [], {}
    for size in _BATCH_SIZES:
        speeds[size] = in_new_process(measure_speeds, path, size, flags.rounds)
        reader, model = (statistics.median(speeds[size][name]) for name in ("reader", "dlrm"))
        claim = f"Batches of {size:,}: {reader:,.0f} rows/s read, over {model:,.0f} trained on"
        verdicts.append(Verdict(claim, reader / model, at_least=2))
    return verdicts, speeds


def compare_memory(scratch: Path, flags: argparse.Namespace) -> tuple[list[Verdict], Any]:
    verdicts, path = [], scratch / "rows"
    peaks: dict[str, dict[int, int]] = {kind: {} for kind in _ROWS_IN_A_FILE}
    for kind, count in _ROWS_IN_A_FILE.items():
        for times in (1, 10):
            write_file(kind, path, times * scaled(count, flags.scale))
            peaks[kind][path.stat().st_size] = in_new_process(measure_memory, kind, path)
        small, large = (
            f"{peak / 2**20:,.0f} MiB for a file of {size / 2**20:,.0f} MiB"
            for size, peak in peaks[kind].items()
        )
        first, second = peaks[kind].values()
        claim = f"read_{kind}: peak memory above idle of {large}, over {small}"
        verdicts.append(Verdict(claim, second / first, at_most=1.25))
    return verdicts, peaks


def compare_shares(scratch: Path, flags: argparse.Namespace) -> tuple[list[Verdict], Any]:
    verdicts, seconds = [], {}
    for kind in ("criteo", "csv", "parquet"):
        for number in range(_FILES):
            count = scaled(_ROWS_IN_A_FILE[kind] // 5, flags.scale)
            write_file(kind, scratch / f"{kind}-{number:02}", count)
        seconds[kind] = in_new_process(measure_shares, kind, scratch / f"{kind}-*", flags.rounds)
        median = {name: statistics.median(values) for name, values in seconds[kind].items()}
        for size in _SIZES:
            by_rows, by_files = median[f"rows of {size}"], median[f"files of {size}"]
            claim = (
                f"read_{kind}, {_FILES} files ({median['one rank']:.2f} s on one rank): one of "
                f"{size} ranks takes {by_rows:.2f} s by rows, over {by_files:.2f} s by files"
            )
            verdicts.append(Verdict(claim, by_rows / by_files, at_least=1))
    return verdicts, seconds


_PARTS = {"speed": compare_speeds, "memory": compare_memory, "ranks": compare_shares}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", choices=_PARTS, help="runs one part")
    flags = parser.parse_args()
    with open_session("reader", flags) as session:
        verdicts, measurements = [], {}
        for name in [flags.only] if flags.only else _PARTS:
            found, measurements[name] = _PARTS[name](session.scratch, flags)
            verdicts += found
        session.finish(verdicts, measurements)


if __name__ == "__main__":
    main()
