"""A pass of each reader over a file, against pyarrow's time to read that file into memory.

python -m benchmarks.readers.files
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq
import tensorflow as tf

from benchmarks.harness.session import Verdict, make_parser, open_session
from benchmarks.readers import tables
from benchmarks.workloads import scaled
from keras_sharded_emb import data

BATCH_SIZE = 2048
SMALL_BATCH_SIZE = 256


class FileCase(NamedTuple):
    """One file, with both ways to read it.

    Attributes:
        as_ours: Arranges pyarrow's table as our batches are, to compare them.
    """

    claim: str
    dataset: tf.data.Dataset
    read_with_arrow: Callable[[], pa.Table]
    at_most: float | None
    as_ours: Callable[[pa.Table], pa.Table] = lambda table: table


def seconds_in_turns(
    contenders: Mapping[str, Callable[[], object]], rounds: int
) -> dict[str, list[float]]:
    """Times each contender once in every round, after a round to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: values[1:] for name, values in seconds.items()}


def draining(dataset: tf.data.Dataset) -> Callable[[], object]:
    """Returns a function that makes every batch inside `tf.data`, where a model would take it."""
    return functools.partial(list, dataset.filter(lambda _: False))


def check_values(dataset: tf.data.Dataset, expected: pa.Table) -> None:
    """Raises unless the batches together hold the table's values."""
    batches = list(dataset)
    assert sorted(batches[0]) == sorted(expected.column_names)
    for name in expected.column_names:
        column = expected[name].combine_chunks()
        parts = [batch[name] for batch in batches]
        if isinstance(parts[0], tf.RaggedTensor):
            lengths = np.concatenate([np.diff(part.row_splits) for part in parts])
            assert np.array_equal(lengths, column.value_lengths()), name
            parts = [part.values for part in parts]
        if hasattr(column, "values"):
            column = column.flatten()
        found = pa.array(np.concatenate([part.numpy().ravel() for part in parts]))
        assert found.equals(column.cast(found.type)), name


def clicks_as_ours(table: pa.Table) -> pa.Table:
    """Returns the label, the integers and the categories of Criteo logs that pyarrow has read."""
    integers = np.column_stack([column.fill_null(0) for column in table.columns[1:14]])
    categories = np.column_stack(
        [[int(text or "-1", 16) for text in column.to_pylist()] for column in table.columns[14:]]
    )
    return pa.table(
        {
            "label": table[0],
            "integers": pa.FixedSizeListArray.from_arrays(integers.ravel(), 13),
            "categories": pa.FixedSizeListArray.from_arrays(categories.ravel(), 26),
        }
    )


def table_cases(name: str, folder: Path, scale: float) -> Iterator[FileCase]:
    """Writes a table of the named shape in each format, and yields the cases."""
    shape = tables.SHAPES[name]
    table = tables.make_table(shape._replace(rows=scaled(shape.rows, scale)))
    path = folder / name
    pq.write_table(table, path)
    for batch_size, at_most in ((BATCH_SIZE, 2), (SMALL_BATCH_SIZE, 4)):
        yield FileCase(
            f"read_parquet, {name}, batches of {batch_size:,}",
            data.read_parquet(path, batch_size, rank=0, size=1),
            lambda: pq.read_table(path),
            at_most,
        )
    for quoted in (False, True) if shape.strings else (False,):
        tables.write_csv(table, path, quoted)
        yield FileCase(
            f"read_csv, {name}, with quotes" if quoted else f"read_csv, {name}",
            data.read_csv(path, BATCH_SIZE, rank=0, size=1),
            lambda: pyarrow.csv.read_csv(path),
            1.5,
        )
    if name == "usual":
        table[: len(table) // 4].to_pandas().to_json(path, orient="records", lines=True)
        dataset = data.read_jsonl(path, BATCH_SIZE, rank=0, size=1)
        yield FileCase(f"read_jsonl, {name}", dataset, lambda: pyarrow.json.read_json(path), None)


def criteo_cases(folder: Path, scale: float) -> Iterator[FileCase]:
    """Writes click logs, and yields their case."""
    path = folder / "clicks"
    tables.write_clicks(path, scaled(tables.SHAPES["usual"].rows, scale))
    read_with_arrow = functools.partial(
        pyarrow.csv.read_csv,
        path,
        pyarrow.csv.ReadOptions(autogenerate_column_names=True),
        pyarrow.csv.ParseOptions(delimiter="\t"),
    )
    dataset = data.read_criteo(path, BATCH_SIZE, rank=0, size=1)
    yield FileCase("read_criteo", dataset, read_with_arrow, 1.5, clicks_as_ours)


def main() -> None:
    parser = make_parser(__doc__)
    names = [*tables.SHAPES, "criteo"]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the files to time")
    flags = parser.parse_args()
    verdicts = []
    measurements = {}
    with open_session("reader_files", flags) as session:
        for name in flags.only:
            if name == "criteo":
                cases = criteo_cases(session.scratch, flags.scale)
            else:
                cases = table_cases(name, session.scratch, flags.scale)
            for case in cases:
                contenders = {
                    "ours": draining(case.dataset),
                    "pyarrow": case.read_with_arrow,
                }
                seconds = seconds_in_turns(contenders, flags.rounds)
                check_values(case.dataset, case.as_ours(case.read_with_arrow()))
                ours, arrow = map(statistics.median, seconds.values())
                claim = f"{case.claim}: {ours * 1e3:,.0f} ms, over pyarrow's {arrow * 1e3:,.0f} ms"
                verdicts.append(Verdict(claim, ours / arrow, at_most=case.at_most))
                measurements[case.claim] = seconds
                print(f"Timed {claim}.", flush=True)
        session.finish(verdicts, measurements)


if __name__ == "__main__":
    main()
