"""Seeded tables of several shapes, and the files that hold them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

ID_RANGE = 100_000


class TableShape(NamedTuple):
    """How many rows a table has, and how many columns of each type."""

    rows: int
    ids: int
    strings: int
    floats: int
    lists: int


SHAPES = {
    "usual": TableShape(600_000, ids=16, strings=4, floats=7, lists=1),
    "narrow": TableShape(4_000_000, ids=2, strings=0, floats=1, lists=0),
    "wide": TableShape(40_000, ids=200, strings=20, floats=280, lists=2),
    "strings": TableShape(400_000, ids=1, strings=20, floats=1, lists=0),
}


def make_table(shape: TableShape) -> pa.Table:
    """Returns the columns id0, text0, float0, list0 and so on. Their values follow a power law."""
    random = np.random.default_rng(0)

    def ids(count: int) -> np.ndarray:
        ranks = (ID_RANGE ** random.random(count)).astype(np.int64)
        return ranks * 2654435761 % ID_RANGE

    columns = {}
    for number in range(shape.ids):
        columns[f"id{number}"] = ids(shape.rows)
    for number in range(shape.strings):
        digits = pa.array(ids(shape.rows)).cast(pa.string())
        columns[f"text{number}"] = pc.binary_join_element_wise("key", digits, "_")
    for number in range(shape.floats):
        columns[f"float{number}"] = random.random(shape.rows).astype(np.float32)
    for number in range(shape.lists):
        offsets = np.append(0, random.integers(0, 11, shape.rows).cumsum())
        columns[f"list{number}"] = pa.ListArray.from_arrays(offsets, ids(offsets[-1]))
    return pa.table(columns)


def write_csv(table: pa.Table, path: Path, quoted: bool) -> None:
    """Writes all but the lists. Arrow puts quotes around every string, and pandas around none."""
    names = [name for name in table.column_names if not name.startswith("list")]
    options = pyarrow.csv.WriteOptions(quoting_style="needed" if quoted else "none")
    pyarrow.csv.write_csv(table.select(names), path, options)


def write_clicks(path: Path, count: int) -> None:
    """Writes lines like Criteo's logs: power-law values, and a tenth of the fields empty."""
    random = np.random.default_rng(0)
    columns = {"label": pa.array((random.random(count) < 0.03).astype(np.int8))}
    for number in range(39):
        values = (2 ** (32 * random.random(count) ** 2)).astype(np.int64)
        is_empty = random.random(count) < 0.1
        if number < 13:
            column = pa.array(values % 10_000, mask=is_empty)
        else:
            digits = (values * 40503).astype(">u4").tobytes().hex().encode()
            column = pa.array(np.frombuffer(digits, "S8"), mask=is_empty).cast(pa.string())
        columns[str(number)] = column
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    pyarrow.csv.write_csv(pa.table(columns), path, options)
