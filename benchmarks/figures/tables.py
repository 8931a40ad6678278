"""Turns the benchmarks' results into the tables of docs/performance.md.

The page has each table between `<!-- figures: NAME -->` and `<!-- end -->`, where NAME is one of
the functions in `TABLES`. Each takes the results of all benchmarks, by name.
"""

import re
import statistics
from collections.abc import Callable
from typing import Any

from benchmarks.harness.environments import version_of_peer
from benchmarks.harness.heats import Measurement
from benchmarks.lineup import Results, speedups
from benchmarks.report import markdown_table

AllResults = dict[str, Any]

_PLACE = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
# For each row: our contender, and the peer's.
_PEERS = {
    "FBGEMM": ("ours", "fbgemm"),
    "FBGEMM, with row-wise Adagrad on both sides": ("ours-row-wise", "fbgemm-row-wise"),
    "PyTorch's sparse `EmbeddingBag`": ("ours", "pytorch"),
    "TFRA, against our dynamic table": ("ours-dynamic", "tfra"),
    "Stock Keras": ("ours", "keras"),
    "Stock Keras, against our portable kernels": ("ours-portable", "keras"),
    "TorchRec, on two ranks": ("ours-2-ranks", "torchrec"),
    "TorchRec, on two ranks 1 ms apart": ("ours-delayed", "torchrec-delayed"),
}


def filled(page: str, results: AllResults) -> str:
    """Returns the page with each table made anew."""
    return _PLACE.sub(lambda x: f"{x[1]}\n{TABLES[x[2]](results)}\n\n{x[3]}", page)


def setting(results: AllResults) -> str:
    peers = {
        "TorchRec": "torchrec",
        "FBGEMM": "fbgemm-gpu-cpu",
        "PyTorch": "torch",
        "TFRA": "tensorflow-recommenders-addons",
        "FAISS": "faiss-cpu",
    }
    versions = ", ".join(f"{name} {version_of_peer(package)}" for name, package in peers.items())
    return f"- Machine: {results['compare']['machine']}, no GPU.\n- Peers: {versions}."


def whole_model(results: AllResults) -> str:
    (heat,) = [heat for heat in _comparison(results)["one-hot"] if "ours-dlrm" in heat]
    ours = heat["ours-dlrm"].median
    theirs = heat["torchrec-dlrm"].median
    row = [_milliseconds(ours), _milliseconds(theirs), _ratio(theirs / ours)]
    return markdown_table(["Ours", "TorchRec", "Its time over ours"], [row])


def lookups(results: AllResults) -> str:
    compared = _comparison(results)
    own = [_milliseconds(heats[0]["ours"].median) for heats in compared.values()]
    rows = [["Our step, in one process", *own]]
    for label, pair in _PEERS.items():
        ratios = speedups(compared, *pair)
        rows.append([label, *(_ratio(ratios[x]) if x in ratios else "" for x in compared)])
    return markdown_table(["", *compared], rows)


def adam(results: AllResults) -> str:
    heats = {
        tuple(key.split(", ")): {name: Measurement(**each).median for name, each in heat.items()}
        for key, heat in results["adam"]["measurements"].items()
    }
    names = list(dict.fromkeys(workload for workload, _ in heats))
    labels = {
        "lazy": "With `lazy_updates=True`",
        "small": "With a quarter of the rows",
        "pytorch": "PyTorch's `SparseAdam`, which is lazy",
    }
    rows = [["Our step", *(_milliseconds(heats[name, "lazy"]["exact"]) for name in names)]]
    for rival, label in labels.items():
        ratios = (heats[name, rival][rival] / heats[name, rival]["exact"] for name in names)
        rows.append([label, *map(_ratio, ratios)])
    return markdown_table(["", *names], rows)


def ranks(results: AllResults) -> str:
    rows = []
    for title, heat in results["ranks"]["measurements"].items():
        medians = [Measurement(**heat[job]).median for job in ("1 process", "2 ranks")]
        rows.append([title, *map(_milliseconds, medians)])
    return markdown_table(["A step of", "One process", "Two ranks"], rows)


def coupling(results: AllResults) -> str:
    labels = {
        "deepfm": "Two `BatchNormalization` layers, split",
        "centred-deepfm": "Two layers that subtract the batch's mean, joined",
    }
    rows = []
    for model, heat in results["coupling"]["measurements"].items():
        medians = [Measurement(**heat[way]).median for way in ("join", "local")]
        rows.append([labels[model], *map(_milliseconds, medians)])
    return markdown_table(["DeepFM with", "Exact", '`coupling="local"`'], rows)


def disk(results: AllResults) -> str:
    labels = {
        "memory": "In memory",
        "all cached": "On disk, all cached",
        "a tenth cached": "On disk, a tenth cached",
        "limit": "The disk's own time for those misses",
        "mapped_file": "A memory-mapped file, with as much memory",
        "rocksdb": "RocksDB, with as much memory",
    }
    rows = [[label, _milliseconds(1e3 * results["disk"][key])] for key, label in labels.items()]
    return markdown_table(["", "A step"], rows)


def reader_speed(results: AllResults) -> str:
    rows = []
    for claim, seconds in results["reader_files"]["measurements"].items():
        ours = statistics.median(seconds["ours"])
        arrow = statistics.median(seconds["pyarrow"])
        label = re.sub(r"^(\w+)(, usual)?", r"`\1`", claim)
        rows.append([label, _seconds(ours), _seconds(arrow), _ratio(ours / arrow)])
    return markdown_table(["", "Ours", "pyarrow", "Our time over its"], rows)


def readers(results: AllResults) -> str:
    rows = []
    for kind, seconds in results["reader"]["measurements"]["ranks"].items():
        ways = ("one rank", "rows of 16", "files of 16")
        rows.append([f"`read_{kind}`", *(_seconds(statistics.median(seconds[x])) for x in ways)])
    return markdown_table(["", "One rank", "One of 16, by rows", "One of 16, by files"], rows)


def saving(results: AllResults) -> str:
    labels = {"save": "Save", "restore on 2": "Restore", "restore on 3": "Restore on three ranks"}
    rows = []
    for key, label in labels.items():
        found = results["checkpoint"][key]
        times = map(_seconds, (found["seconds"], found["plain_seconds"]))
        rows.append([label, *times, f"{found['mebibytes']:.0f} MiB"])
    return markdown_table(["", "Ours", "A plain write or read", "A rank's added memory"], rows)


def daily(results: AllResults) -> str:
    labels = {
        "increment": "An incremental save with 1% of the rows changed, against a full save",
        "pause": "The pause for a background save, against a full save",
        "speed_meanwhile": "The speed of training during it, with no core to spare",
    }
    rows = [[label, f"{results['daily'][key]:.1%}"] for key, label in labels.items()]
    return markdown_table(["", "Fraction"], rows)


def predictor(results: AllResults) -> str:
    rows = []
    for kind in ("float32", "float16", "int8", "self-contained"):
        found = results["serving"]["measurements"][kind]
        size = f"{found['table_bytes'] / 1e9:.2f} GB"
        times = map(_milliseconds, (found["median_ms_1"], found["median_ms_1024"]))
        rows.append([kind, size, _seconds(found["open_seconds"]), *times])
    return markdown_table(["Export", "Rows", "To open", "1 example", "1,024 examples"], rows)


def server(results: AllResults) -> str:
    labels = {
        "batched, 1": "1 client",
        "batched, 32": "32 clients",
        "unbatched, 32": "32 clients, with `--no-batching`",
    }
    rows = []
    for key, label in labels.items():
        found = results["server_batching"]["measurements"][key]
        times = map(_milliseconds, (found["median_ms"], found["p99_ms"]))
        rows.append([label, f"{found['requests_per_second']:,.0f}", *times])
    return markdown_table(["", "Requests a second", "Median", "99th percentile"], rows)


def retrieval(results: AllResults) -> str:
    labels = {
        "top 10": "The best 10 of 1,000,000 rows for 256 queries, against FAISS's flat index",
        "softmax": "A step of a full softmax over 200,000 rows, against stock Keras",
    }
    rows = [[x, *map(_milliseconds, results["retrieval"][key])] for key, x in labels.items()]
    return markdown_table(["", "Ours", "The peer"], rows)


def _comparison(results: AllResults) -> Results:
    """Returns the heats of `benchmarks.compare`, by workload."""
    return {
        workload: [{name: Measurement(**each) for name, each in heat.items()} for heat in heats]
        for workload, heats in results["compare"]["measurements"].items()
    }


def _milliseconds(value: float) -> str:
    return f"{value:,.0f} ms" if value >= 10 else f"{value:.1f} ms"


def _seconds(value: float) -> str:
    return f"{value:.1f} s" if value >= 1 else f"{value:.2f} s"


def _ratio(value: float) -> str:
    return f"{value:.0f}×" if value >= 10 else f"{value:.1f}×"


TABLES: dict[str, Callable[[AllResults], str]] = {
    table.__name__: table
    for table in (
        setting,
        whole_model,
        lookups,
        adam,
        ranks,
        coupling,
        disk,
        reader_speed,
        readers,
        saving,
        daily,
        predictor,
        server,
        retrieval,
    )
}
