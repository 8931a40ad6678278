"""`read_jsonl` gives the values that Python's `json` reads, or an error that says where and why."""

import gzip
import json
import math
import re

import pytest

from keras_sharded_emb import data
from keras_sharded_emb.data import lines, shares
from keras_sharded_emb.data.columns import choose_columns
from keras_sharded_emb.data.folders import find_table
from keras_sharded_emb.data.json_lines import JsonTable
from keras_sharded_emb.data.rows import Rows
from keras_sharded_emb.data.selection import Selection


@pytest.fixture
def read(tmp_path):
    def read(content, columns=None, types=None, defaults=None):
        path = tmp_path / "reviews"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        table = JsonTable(find_table(path), choose_columns(columns, types, defaults), 10_000)
        rows = Rows(shares.TextFiles([path], table.blocks), Selection(2))
        return [row for block in rows for row in block.to_pylist()]

    return read


def written(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


REVIEWS = [
    {"day": "2024-03-31", "ok": True, "stars": 4, "tags": ["é\n"], "user": {"id": 2**53 + 1}},
    {"user": {"id": -4}, "tags": [], "stars": 0.5, "ok": False, "day": "007"},
    {"day": "", "ok": True, "stars": 1e2, "user": {"id": 0}},
]
EXAMPLES = [
    {
        "day": b"2024-03-31",
        "ok": True,
        "stars": 4.0,
        "tags": ["é\n".encode()],
        "user.id": 2**53 + 1,
    },
    {"day": b"007", "ok": False, "stars": 0.5, "tags": [], "user.id": -4},
    {"day": b"", "ok": True, "stars": 100.0, "tags": [], "user.id": 0},
]
FORMS = {
    "plain": written(REVIEWS),
    "unescaped": written(REVIEWS, ensure_ascii=False).rstrip(),
    "blank lines": "\n " + written(REVIEWS).replace("\n", "\n \n"),
    "all at once": gzip.compress(written(REVIEWS).replace("\n", "\r\n").encode("utf-8-sig")),
}


@pytest.mark.parametrize("block_bytes", [50, 1 << 20])
@pytest.mark.parametrize("form", FORMS)
def test_forms(read, monkeypatch, form, block_bytes):
    monkeypatch.setattr(lines, "BLOCK_BYTES", block_bytes)
    # `repr` tells 1 from 1.0 and True.
    assert repr(read(FORMS[form])) == repr(EXAMPLES)


def test_fields_that_are_not_read_may_hold_anything(read):
    rows = [{"n": 1, "x": 3.5, "y": [{"a": 1}]}, {"n": 2, "x": "free", "y": {"b": [[1]]}}]
    assert read(written(rows), columns=["n"]) == [{"n": 1}, {"n": 2}]
    with pytest.raises(ValueError, match="column 'x' has values such as 3.5 and 'free'"):
        read(written(rows))


def test_an_id_is_never_a_float(read):
    assert repr(read('{"item": 17.0, "price": 17.0}')) == repr([{"item": 17, "price": 17.0}])
    with pytest.raises(ValueError, match="line 1: column 'item'"):
        read('{"item": NaN}')
    with pytest.raises(ValueError, match="line 2: column 'item'"):
        read('{"item": 17.0}\n{"item": 9007199254740993}')


@pytest.mark.parametrize("sample_rows", [1, 1000])
@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [
        (str, ["2.5", "9007199254740993", "1.10"], [b"2.5", b"9007199254740993", b"1.10"]),
        (str, ["1", '"A7"', "true", "9" * 30], [b"1", b"A7", b"true", b"9" * 30]),
        (int, ["1", '"7"', "2.0"], [1, 7, 2]),
        (int, ["[1]", '["7", 2.0]', "[]"], [[1], [7, 2], []]),
        ("float64", ['"0.5"', "2", "1e1"], [0.5, 2.0, 10.0]),
    ],
)
def test_a_typed_column_may_mix_values(read, monkeypatch, sample_rows, kind, values, expected):
    monkeypatch.setattr(shares, "SAMPLE_ROWS", sample_rows)
    content = "".join(f'{{"user": {{"sku": {value}, "x": 1.5}}}}\n' for value in values)
    rows = read(content, types={"user.sku": kind})
    assert repr(rows) == repr([{"user.sku": value, "user.x": 1.5} for value in expected])


def test_what_only_python_writes(read):
    content = written([{"n": 1, "x": 1.5, "text": "a"}, {"n": 2, "x": math.nan, "text": "\ud83d"}])
    assert repr(read(content, ["n", "x"])) == repr([{"n": 1, "x": 1.5}, {"n": 2, "x": math.nan}])
    with pytest.raises(ValueError, match="line 2: column 'text' has half a character"):
        read(content)


def test_types_and_defaults(read, monkeypatch):
    monkeypatch.setattr(shares, "SAMPLE_ROWS", 1)
    rows = [
        {"id": 2**64 - 1, "votes": "12", "stars": 4, "day": "1970-01-02", "user": None},
        {"id": 7, "stars": 4.5, "day": "1970-01-01T00:00:01Z", "user": {"age": 30}},
    ]
    types = {"id": str, "votes": int, "stars": "float32", "day": "timestamp", "user.age": int}
    assert read(written(rows), list(types), types, {"votes": 0, "user.age": -1}) == [
        {"id": b"%d" % (2**64 - 1), "votes": 12, "stars": 4, "day": 86_400e6, "user.age": -1},
        {"id": b"7", "votes": 0, "stars": 4.5, "day": 1e6, "user.age": 30},
    ]


@pytest.mark.parametrize("sample_rows", [1, 1000])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"n": 1, "x": 0.5', "is not JSON"),
        ('{"n": 1, "x": 0.5} {"n": 1, "x": 0.5}', "is not JSON"),
        ('{"n": 1,\n"x": 0.5}', "one whole object on each line"),
        ("null", "is no JSON object"),
        ('{"x": 0.5}', "column 'n' has a null. Give its value with defaults="),
        ('{"n": 18446744073709551615, "x": 0.5}', "'string' for long ids"),
        ('{"n": 1, "x": 9007199254740993}', "a float may round"),
    ],
)
def test_a_bad_line_is_named(read, monkeypatch, line, cause, sample_rows):
    monkeypatch.setattr(shares, "SAMPLE_ROWS", sample_rows)
    good = '{"n": 1, "x": 0.5}\n'
    with pytest.raises(ValueError, match=f"reviews, line 5: .*{re.escape(cause)}"):
        read(f"{good * 3}\n{line}\n{good}")


@pytest.mark.parametrize("late", ["3.5", '"7"', "[7]", "true"])
def test_a_late_value_never_changes_a_columns_type(read, late):
    with pytest.raises(ValueError, match="line 1002: a value does not fit the type"):
        read('{"n": 1}\n' * 1001 + f'{{"n": {late}}}\n')


def test_the_dataset_of_a_folder(tmp_path):
    for day, rows in enumerate([REVIEWS[:2], REVIEWS[2:]]):
        (tmp_path / f"part={day}").mkdir()
        (tmp_path / f"part={day}" / "a.json").write_text(written(rows))
    (batch,) = data.read_jsonl(tmp_path, 4, columns=["user", "tags", "part"], rank=0, size=2)
    assert batch["user.id"].numpy().tolist() == [2**53 + 1, 0]
    assert batch["tags"].to_list() == [["é\n".encode()], []]
    assert batch["part"].numpy().tolist() == [0, 1]
