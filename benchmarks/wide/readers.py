"""The readers, from opening a file to its last batch, beside pyarrow's read into memory."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as csv
import pyarrow.json
import pyarrow.parquet as pq
import tensorflow as tf

import keras_sharded_emb as kse
from benchmarks.wide import samples
from benchmarks.wide.cases import Bench, case
from benchmarks.wide.timing import Timing, assert_close, race

_BATCH = 2_048
reader_case = functools.partial(case, peer="pyarrow", sizes=(5_000, 200_000), unit="rows")


def _clicks(count: int) -> pa.Table:
    """Returns a log with 16 ids, 4 strings and 7 floats in a row."""
    ids = samples.random_ids(10**7, 20, count)
    floats = samples.random_rows(7, count).astype(np.float64).round(4)
    return pa.table(
        {
            **{f"id_{index}": ids[index] for index in range(16)},
            **{f"tag_{index}": _texts("tag", ids[index] % 1_000) for index in range(16, 20)},
            **{f"number_{index}": values for index, values in enumerate(floats)},
        }
    )


def _texts(prefix: str, numbers: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines))


def _race_reader(
    ours: Callable[[], tf.data.Dataset], peer: Callable[[], pa.Table | Mapping[str, Any]]
) -> Timing:
    """Times two readers, and compares each column of the peer's with ours of that name."""

    def check(batches: list[dict[str, Any]], columns: Any) -> None:
        table = pa.table(columns)
        for name in table.column_names:
            found = tf.concat([batch[name] for batch in batches], axis=0)
            expected = table[name].combine_chunks()
            if isinstance(found, tf.RaggedTensor):
                assert_close(found.row_lengths(), expected.value_lengths().to_numpy())
                found = found.values
                expected = expected.flatten()
            if found.dtype == tf.string:
                expected = expected.cast(pa.binary())
            assert_close(found.numpy(), expected.to_numpy(zero_copy_only=False))

    return race(lambda: list(ours()), peer, check=check)


@reader_case("data.read_parquet")
def parquet(count: int, bench: Bench) -> Timing:
    path = bench.folder / "clicks.parquet"
    bags = samples.random_bags(10**6, count, longest=20)
    history = pa.ListArray.from_arrays(bags.row_splits.numpy(), bags.values.numpy())
    pq.write_table(_clicks(count).append_column("history", history), path)
    return _race_reader(lambda: kse.data.read_parquet(path, _BATCH), lambda: pq.read_table(path))


@reader_case("data.read_csv")
def comma_separated(count: int, bench: Bench) -> Timing:
    path = bench.folder / "clicks.csv"
    csv.write_csv(_clicks(count), path)
    return _race_reader(lambda: kse.data.read_csv(path, _BATCH), lambda: csv.read_csv(path))


@reader_case("data.read_jsonl", sizes=(5_000, 50_000))
def json_lines(count: int, bench: Bench) -> Timing:
    path = bench.folder / "clicks.jsonl"
    _write_lines(path, map(json.dumps, _clicks(count).to_pylist()))
    return _race_reader(
        lambda: kse.data.read_jsonl(path, _BATCH), lambda: pyarrow.json.read_json(path)
    )


@reader_case("data.read_parquet")
def filtered_parquet(count: int, bench: Bench) -> Timing:
    path = bench.folder / "clicks.parquet"
    pq.write_table(_clicks(count), path)
    half = pc.field("number_0") > 0
    return _race_reader(
        lambda: kse.data.read_parquet(path, _BATCH, filter=half),
        lambda: pq.read_table(path, filters=half),
    )


@reader_case("data.read_criteo")
def criteo(count: int, bench: Bench) -> Timing:
    """pyarrow leaves the hashes as text, so the labels are what is compared."""
    path = bench.folder / "day_0"
    line = "\t".join(["%d"] * 14 + ["%08x"] * 26)
    fields = samples.random_ids(2**32, count, 40) % np.array([2, *[1_000] * 13, *[2**32] * 26])
    _write_lines(path, (line % tuple(row) for row in fields.tolist()))
    options = {
        "read_options": csv.ReadOptions(column_names=["label", *map(str, range(39))]),
        "parse_options": csv.ParseOptions(delimiter="\t"),
    }
    return _race_reader(
        lambda: kse.data.read_criteo(path, _BATCH),
        lambda: csv.read_csv(path, **options).select(["label"]),
    )


@reader_case("data.read_ratings", sizes=(5_000, 1_000_000))
def ratings(count: int, bench: Bench) -> Timing:
    path = bench.folder / "ratings.csv"
    users, items, times = samples.random_ids(10**6, 3, count)
    columns = {"user": users, "item": items, "rating": (1 + times % 10) / 2, "timestamp": times}
    csv.write_csv(pa.table(columns), path)
    return _race_reader(
        lambda: kse.data.read_ratings(path, _BATCH),
        lambda: csv.read_csv(path).drop_columns("timestamp"),
    )


def _words_in(path: Path) -> pa.ListArray:
    """Reads a file as one list of words for each line."""
    lines = csv.read_csv(path, csv.ReadOptions(column_names=["line"]))["line"]
    return pc.utf8_split_whitespace(lines).combine_chunks()


@reader_case("data.read_libsvm", sizes=(5_000, 100_000))
def libsvm(count: int, bench: Bench) -> Timing:
    path = bench.folder / "clicks.svm"
    ids = np.cumsum(1 + samples.random_ids(10_000, count, 20), axis=1)
    line = " ".join(["%d", *["%d:0.5"] * 20])
    _write_lines(path, (line % (row[0] % 2, *row) for row in ids.tolist()))

    def peer() -> dict[str, pa.Array]:
        words = _words_in(path)
        fields = pc.list_slice(words, 1)
        pairs = pc.split_pattern(fields.flatten(), ":")
        ids = pc.list_element(pairs, 0).cast(pa.int64())
        values = pc.list_element(pairs, 1).cast(pa.float32())
        return {
            "label": pc.list_element(words, 0).cast(pa.float32()),
            "ids": pa.ListArray.from_arrays(fields.offsets, ids),
            "values": pa.ListArray.from_arrays(fields.offsets, values),
        }

    return _race_reader(lambda: kse.data.read_libsvm(path, _BATCH), peer)


@reader_case("data.read_text", sizes=(5_000, 100_000))
def text(count: int, bench: Bench) -> Timing:
    path = bench.folder / "story.txt"
    lines = samples.random_bags(50_000, count, longest=30).to_list()
    _write_lines(path, (" ".join(f"w{word}" for word in line) for line in lines))
    return _race_reader(
        lambda: kse.data.read_text(path, _BATCH), lambda: {"words": _words_in(path)}
    )
