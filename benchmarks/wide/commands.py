"""The commands, each beside a new Python process that does the least that the job needs."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import redis

import keras_sharded_emb as kse
from benchmarks.server.processes import empty_store, free_port
from benchmarks.wide import samples
from benchmarks.wide.cases import Bench, case
from benchmarks.wide.coverage import COMMAND
from benchmarks.wide.saving import model_of
from benchmarks.wide.timing import Timing, assert_close, race

file_case = functools.partial(case, sizes=(8_000, 1_000_000), unit="rows")

_COPY = """
with open(out, "wb") as file:
    np.save(file, np.load(source))
    file.flush()
    os.fsync(file.fileno())
"""
_TO_PARQUET = """
import pyarrow as pa, pyarrow.parquet as pq
rows = np.load(source)
vectors = pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
table = pa.table({"key": np.arange(len(rows)), "vector": vectors})
pq.write_table(table, out, use_dictionary=False)
"""
_TO_REDIS = """
import redis
rows = np.load(source)
client = redis.Redis.from_url(out)
for start in range(0, len(rows), 10_000):
    client.mset({start + i: row.tobytes() for i, row in enumerate(rows[start : start + 10_000])})
"""


def _command(*words: Any) -> str:
    return subprocess.check_output([*COMMAND, *map(str, words)], text=True)


def _python(program: str, source: Any = "", out: Any = "") -> str:
    """Runs a program that knows `np`, `os`, and the texts `source` and `out`."""
    opening = "import os, sys, numpy as np; source, out = sys.argv[1:]\n"
    command = [sys.executable, "-c", opening + program, str(source), str(out)]
    return subprocess.check_output(command, text=True)


def _saved_rows(count: int, folder: Path) -> Any:
    """Writes the same rows as the checkpoint "save" and as "rows.npy". Returns the model."""
    rows = samples.random_rows(count)
    model = model_of(samples.fixed_table(rows, name="items"))
    kse.save(model, folder / "save")
    np.save(folder / "rows.npy", rows)
    return model


@case("plan", peer="NumPy's product", sizes=(5, 500), unit="tables")
def plan(count: int, bench: Bench) -> Timing:
    tables = [word for index in range(count) for word in ("--table", index, 10**7, 64, 20)]

    def check(plan: str, row_bytes: str) -> None:
        planned = sum(json.loads(plan)["memory_bytes"])
        np.testing.assert_allclose(planned, int(row_bytes), rtol=0.01)

    return race(
        lambda: _command("plan", "--json", "--ranks", 64, "--optimizer", "sgd", *tables),
        lambda: _python(f"print(np.prod([{count}, 10**7, 64, 4]))"),
        check=check,
    )


@file_case("inspect", peer="a NumPy file's header")
def inspect(count: int, bench: Bench) -> Timing:
    _saved_rows(count, bench.folder)
    return race(
        lambda: _command("inspect", "--json", bench.folder / "save"),
        lambda: _python("print(len(np.load(source, 'r')))", bench.folder / "rows.npy"),
        check=lambda report, rows: assert_close(json.loads(report)["tables"][0]["rows"], int(rows)),
    )


@file_case("verify", peer="a plain read")
def verify(count: int, bench: Bench) -> Timing:
    _saved_rows(count, bench.folder)
    return race(
        lambda: _command("verify", "--json", bench.folder / "save"),
        lambda: _python("print(len(np.load(source)))", bench.folder / "rows.npy"),
        check=lambda report, rows: assert_close(
            (json.loads(report)["ok"], int(rows)), (True, count)
        ),
    )


def _race_rewrite(count: int, folder: Path, *words: Any) -> Timing:
    """Times a command that writes the checkpoint anew, beside a plain copy of its rows."""
    _saved_rows(count, folder)

    def check(*_: str) -> None:
        table = kse.load_model(folder / "new").get_layer("items")
        assert_close(table.read_rows(np.arange(count)), np.load(folder / "new.npy"))

    return race(
        lambda: _command(*words, folder / "save", folder / "new"),
        lambda: _python(_COPY, folder / "rows.npy", folder / "new.npy"),
        check=check,
    )


@file_case("copy", peer="a plain copy")
def copy(count: int, bench: Bench) -> Timing:
    return _race_rewrite(count, bench.folder, "copy")


@file_case("reshard", peer="a plain copy")
def reshard(count: int, bench: Bench) -> Timing:
    return _race_rewrite(count, bench.folder, "reshard", "--shards", 8)


@file_case("convert", peer="pyarrow's write")
def convert_to_parquet(count: int, bench: Bench) -> Timing:
    folder = bench.folder
    _saved_rows(count, folder)

    def vectors_in(path: Path) -> np.ndarray:
        return pq.read_table(path).sort_by("key")["vector"].combine_chunks().flatten().to_numpy()

    def check(*_: str) -> None:
        (ours,) = (folder / "new").rglob("*.parquet")
        assert_close(vectors_in(ours), vectors_in(folder / "new.parquet"))

    return race(
        lambda: _command("convert", "--to", "parquet", folder / "save", folder / "new"),
        lambda: _python(_TO_PARQUET, folder / "rows.npy", folder / "new.parquet"),
        check=check,
        prepare=lambda: shutil.rmtree(folder / "new", ignore_errors=True),
    )


@case("publish", peer="Redis's MSET", sizes=(8_000, 300_000), unit="rows")
def publish(count: int, bench: Bench) -> Timing:
    export = bench.folder / "export"
    kse.export(_saved_rows(count, bench.folder), export)
    ids = samples.random_ids(count, 1_000)
    with empty_store(free_port(), bench.folder) as url, redis.Redis.from_url(url) as client:

        def check(*_: str) -> None:
            stored: Any = client.mget(ids.tolist())
            found = kse.Predictor(export, store=url).read_rows("items", ids)
            assert_close(found.ravel(), np.frombuffer(b"".join(stored), np.float32))

        return race(
            lambda: _command("publish", export, url),
            lambda: _python(_TO_REDIS, bench.folder / "rows.npy", url),
            check=check,
            prepare=client.flushall,
        )
