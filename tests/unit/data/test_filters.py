"""`filter=` gives the rows that a plain Python test would, on any ranks and after any resume."""

import datetime

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from keras_sharded_emb import data
from keras_sharded_emb.data import parquet
from keras_sharded_emb.data.columns import choose_columns
from keras_sharded_emb.data.folders import find_table
from keras_sharded_emb.data.rows import Rows
from keras_sharded_emb.data.selection import Selection

START = datetime.datetime(2024, 1, 1)
NUMBERS = range(1, 121)
FILTERS = {
    "rows": (pc.field("rest") == 0, lambda n: n % 3 == 0),
    "row groups": ((pc.field("n") < 12) | (pc.field("n") > 30), lambda n: n < 12 or n > 30),
    "folders": (pc.field("day") >= 1, lambda n: n > 40),
    "both": ((pc.field("day") == 1) | (pc.field("n") <= 9), lambda n: 40 < n <= 80 or n <= 9),
    "nested": (pc.field("user", "id") > 1000, lambda n: n > 100),
    "dotted": (pc.field("user.id").isin([50, 990]), lambda n: n in (5, 99)),
    "times": (pc.field("time") < START + datetime.timedelta(17), lambda n: n < 17),
    "nulls": (pc.field("city") != "Oslo", lambda n: n % 4 in (2, 3)),
    "NaN": (pc.field("score") != 1, lambda n: n % 7 == 0),
    "absent": (pc.field("late").is_null(), lambda n: n <= 80),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("days")
    for day in range(3):
        rows = [
            {
                "n": n,
                "rest": n % 3,
                "user": {"id": 10 * n},
                "time": START + datetime.timedelta(n),
                "city": [None, "Oslo", "Rome", "Bern"][n % 4],
                "score": 1.0 if n % 7 else float("nan"),
                **({"late": 1} if day == 2 else {}),
            }
            for n in NUMBERS[40 * day : 40 * day + 40]
        ]
        (folder / f"day={day}").mkdir()
        pq.write_table(pa.Table.from_pylist(rows), folder / f"day={day}" / "a", row_group_size=7)
    return folder


def files_in(folder, condition):
    return parquet.ParquetFiles(find_table(folder), choose_columns(["n"], None, None), condition)


def numbers_in(blocks):
    return [n for block in blocks for n in block["n"].to_pylist()]


@pytest.mark.parametrize("shard_by", ["rows", "files"])
@pytest.mark.parametrize("name", FILTERS)
def test_each_row_that_passes_goes_to_one_rank(folder, monkeypatch, name, shard_by):
    monkeypatch.setattr(parquet, "BLOCK_BYTES", 300)
    condition, passes = FILTERS[name]
    files = files_in(folder, condition)
    selections = [Selection(4, "train", rank=rank, size=3, shard_by=shard_by) for rank in range(3)]
    shares = [numbers_in(Rows(files, selection)) for selection in selections]
    expected = [n for n in NUMBERS if passes(n) and n % 5]
    assert sorted(n for share in shares for n in share) == expected
    if shard_by == "rows":
        assert shares == [expected[rank::3] for rank in range(3)]


@pytest.mark.parametrize("shard_by", ["rows", "files"])
@pytest.mark.parametrize("name", ["rows", "row groups"])
def test_other_ranks_take_the_rows_that_are_left(folder, name, shard_by):
    condition, passes = FILTERS[name]
    files = files_in(folder, condition)
    options = {"shuffle": 10, "shard_by": shard_by}
    old = [Rows(files, Selection(4, rank=rank, size=2, **options)) for rank in range(2)]
    found = [n for rows in old for n in numbers_in(rows)[:12]]
    positions = [rows.position(0, 3, is_repeated=False) for rows in old]
    for rank in range(3):
        rows = Rows(files, Selection(5, rank=rank, size=3, **options))
        rows.seek(0, is_repeated=False, earlier=[positions])
        found += numbers_in(rows)
    assert sorted(found) == list(filter(passes, NUMBERS))


def test_what_cannot_match_is_neither_decoded_nor_shared_out(folder):
    files = files_in(folder, (pc.field("day") == 2) & (pc.field("n") > 108))
    assert sum(portion.block.num_rows for portion in files.share(0, 1)) == 12
    shares = [Rows(files, Selection(4, rank=rank, size=2, shard_by="files")) for rank in (0, 1)]
    assert list(map(numbers_in, shares)) == [list(range(109, 115)), list(range(115, 121))]


def test_another_filter_is_other_data(folder):
    def contents(values):
        return Rows(files_in(folder, pc.field("n").isin(values)), Selection(4)).contents

    values = list(range(100))
    assert contents(values) == contents(values) != contents([*values[:50], 0, *values[51:]])


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("day > 1", "must be a pyarrow expression"),
        (pc.field(0) > 1, "on named columns"),
        (pc.field("dya") > 1, "fails .*dya"),
        (pc.field("city") > 1, "fails .*types of its values"),
        (pc.field("n") + 1, "must give true or false"),
        (pc.field("n") < 0, "no data rows that pass the filter"),
    ],
    ids=str,
)
def test_a_bad_filter_is_refused_at_once(folder, condition, message):
    with pytest.raises(ValueError, match=message):
        data.read_parquet(folder, 4, columns=["n"], filter=condition, rank=0, size=1)


def test_the_dataset(folder):
    condition = (pc.field("day") == 1) & (pc.field("rest") == 0)
    (batch,) = data.read_parquet(folder, 99, columns=["user"], filter=condition, rank=0, size=1)
    assert batch["user.id"].numpy().tolist() == list(range(420, 800, 30))
