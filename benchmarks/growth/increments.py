"""Restoring, converting, serving and publishing a table that has many increments.

PYTHONPATH=tests python -m benchmarks.growth.increments [restore convert predict publish swell]

Each increment changes 1% of the rows. The files are in the page cache, and every row is checked.
"""

import contextlib
import io
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import keras
import numpy as np
from support.checkpoint_models import plain_model
from support.increments import rewrite_table, rows_of, scattered_keys
from support.redis_server import RedisServer

import keras_sharded_emb as kse
from benchmarks.growth.turns import least_seconds
from benchmarks.harness.session import Verdict
from benchmarks.storage.fitting import report
from keras_sharded_emb.cli.main import main as run_command
from keras_sharded_emb.format.dump.reader import Dump

WIDTH = 32
KEYS = 3_000_000
PUBLISHED_KEYS = 4_000_000
INCREMENTS = 24
# An export merges its increments, and so has no more.
EXPORT_INCREMENTS = 8
RANKS = (2, 32)
KINDS = ("dynamic", "fixed")


def new_model(kind: str) -> keras.Model:
    if kind == "fixed":
        return plain_model(kse.ShardedEmbedding(KEYS, WIDTH, name="items"))
    return plain_model(kse.DynamicEmbedding(WIDTH, name="items"))


def command(*words: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        assert run_command(list(map(str, words))) == 0


def checkpoints(folder: Path, kind: str) -> tuple[list[Path], np.ndarray, np.ndarray]:
    """Returns one table as each number of `RANKS` has saved it, and its ids and rows."""
    keys = np.arange(KEYS) if kind == "fixed" else scattered_keys(KEYS)
    paths = [folder / f"{kind}-{ranks}" for ranks in RANKS]
    for path, ranks in zip(paths, RANKS, strict=True):
        kse.save(new_model(kind), path)
        ids, rows = rewrite_table(path, keys, ranks, INCREMENTS)
    return paths, ids, rows


def by_ranks(claim: str, seconds: list[float], at_most: float) -> Verdict:
    few, many = seconds
    claim = (
        f"{claim} that {RANKS[1]} ranks wrote, and not {RANKS[0]}, {many:.3g} s over {few:.3g} s"
    )
    return Verdict(claim, many / few, None, at_most)


def restore(folder: Path, kind: str) -> Verdict:
    paths, ids, rows = checkpoints(folder, kind)
    model = new_model(kind)
    table = model.get_layer("items")

    def check(*_: object) -> None:
        assert table.num_rows() == len(ids) and np.array_equal(table.read_rows(ids), rows)
        table.write_rows(ids[::10], np.zeros_like(rows[::10]))

    seconds = least_seconds([partial(kse.restore, model, path) for path in paths], check, 3)
    return by_ranks(f"Restoring a {kind} table with {INCREMENTS} increments", seconds, 2)


def convert(folder: Path, kind: str) -> Verdict:
    paths, ids, rows = checkpoints(folder, kind)
    target = folder / "converted"

    def check(*_: object) -> None:
        assert np.array_equal(Dump(target).tables["items"].read(ids), rows)

    seconds = least_seconds([partial(command, "convert", path, target) for path in paths], check, 2)
    return by_ranks(f"Converting a {kind} table with {INCREMENTS} increments", seconds, 2)


def read_batches(predictor: kse.Predictor, batches: np.ndarray) -> list[np.ndarray]:
    return [predictor.read_rows("items", batch) for batch in batches]


def predict(folder: Path, kind: str) -> Verdict:
    keys = np.arange(KEYS) if kind == "fixed" else scattered_keys(KEYS)
    chosen = np.random.default_rng(0).integers(len(keys), size=(100, 256))
    works = []
    for ranks in RANKS:
        path = folder / f"export-{ranks}"
        kse.export(new_model(kind), path)
        ids, rows = rewrite_table(path, keys, ranks, EXPORT_INCREMENTS)
        works.append(partial(read_batches, kse.Predictor(path), ids[chosen]))

    def check(_: int, found: list[np.ndarray]) -> None:
        assert np.array_equal(found, rows[chosen])

    claim = (
        f"100 calls of Predictor.read_rows on a {kind} table with {EXPORT_INCREMENTS} increments"
    )
    return by_ranks(claim, least_seconds(works, check, 5), 2)


def publish(folder: Path) -> Verdict:
    keys = scattered_keys(PUBLISHED_KEYS)
    paths = [folder / "full", folder / "increments"]
    tables = []
    for path, increments in zip(paths, (0, EXPORT_INCREMENTS), strict=True):
        kse.export(new_model("dynamic"), path)
        tables.append(rewrite_table(path, keys, RANKS[1], increments))
    with RedisServer(folder) as server:

        def check(index: int, _: object) -> None:
            ids, rows = tables[index]
            predictor = kse.Predictor(paths[index], store=server.url)
            assert np.array_equal(predictor.read_rows("items", ids[::200]), rows[::200])
            server.client.flushall()

        works = [partial(command, "publish", path, server.url) for path in paths]
        without, with_increments = least_seconds(works, check, 2)
    claim = (
        f"Publishing {len(keys):,} keys with {EXPORT_INCREMENTS} increments to an empty store, "
        f"{with_increments:.3g} s over {without:.3g} s without them"
    )
    return Verdict(claim, with_increments / without, None, 1.25)


def swell(folder: Path) -> Verdict:
    model = new_model("dynamic")
    path = folder / "export"
    with RedisServer(folder) as server:
        for count in (32, 1_000_000):
            ids = np.arange(count)
            rows = rows_of(ids, 0, WIDTH)
            model.get_layer("items").write_rows(ids, rows)
            kse.export(model, path, incremental=True)
            command("publish", path, server.url)
        predictor = kse.Predictor(path, store=server.url)
        readings = [server.client.info("stats")["total_net_output_bytes"] for _ in range(2)]
        assert np.array_equal(predictor.read_rows("items", [7]), rows[[7]])
        last = server.client.info("stats")["total_net_output_bytes"]
    # Asking for the count adds to it.
    sent = last - readings[1] - (readings[1] - readings[0])
    claim = f"Reading a row after 32 keys and then a million, {sent:,} bytes over the row's own"
    return Verdict(claim, sent / rows[0].nbytes, None, 32)


def verdicts(names: list[str]) -> Iterator[Verdict]:
    measures: dict[str, list[Callable[[Path], Verdict]]] = {
        "restore": [partial(restore, kind=kind) for kind in KINDS],
        "convert": [partial(convert, kind=kind) for kind in KINDS],
        "predict": [partial(predict, kind=kind) for kind in KINDS],
        "publish": [publish],
        "swell": [swell],
    }
    for name in names or measures:
        for measure in measures[name]:
            with tempfile.TemporaryDirectory() as folder:
                yield measure(Path(folder))


if __name__ == "__main__":
    sys.exit(report(verdicts(sys.argv[1:])))
