"""`read_csv` gives a table's values exactly, or an error that says where and why."""

import csv
import datetime
import gzip
import io
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.paths import REAL_DATA

from keras_sharded_emb import data
from keras_sharded_emb.data import lines, readers, shares
from keras_sharded_emb.data.rows import Rows
from keras_sharded_emb.data.selection import Selection


def examples_in(files, **arguments):
    """The public reader's rows before they reach TensorFlow, which costs 50 ms a dataset."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "_dataset", lambda files, size, _: Rows(files, Selection(size)))
        return [row for batch in data.read_csv(files, 3, **arguments) for row in batch.to_pylist()]


@pytest.fixture
def read(tmp_path):
    def read(content, **arguments):
        path = tmp_path / "table.dat"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return examples_in(path, **arguments)

    return read


def written(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


SHOP = [
    ["id", "click", "price", "code", "city", "tags", "member"],
    ["9007199254740993", "0", "0.1", "007", "Zürich", "a|b", "true"],
    ["-4", "1", "25000", "7", 'the "Loop"', "", "False"],
]
SHOP_EXAMPLES = [
    dict(zip(SHOP[0], values, strict=True))
    for values in [
        (2**53 + 1, 0, 0.1, "007", "Zürich", ["a", "b"], True),
        (-4, 1, 25000.0, "7", 'the "Loop"', [], False),
    ]
]
FORMS = {
    "commas": written(SHOP),
    "tabs": written(SHOP, delimiter="\t", lineterminator="\n"),
    "semicolons": written(SHOP, delimiter=";", lineterminator="\r"),
    "bars": written(SHOP, delimiter="|"),
    "all quoted": written(SHOP, quoting=csv.QUOTE_ALL),
    "padded": "\n".join(map(", ".join, SHOP)),
    "index": written([["", *SHOP[0]], ["0", *SHOP[1]], ["1", *SHOP[2]]]),
    "trailing commas": written([[*row, ""] for row in SHOP]),
    "empty rows": "\n" + written([SHOP[0], [], SHOP[1], [""] * 7, SHOP[2]]),
    "gzip and a mark": gzip.compress(written(SHOP).encode("utf-8-sig")),
    "utf-16": written(SHOP, delimiter="\t").encode("utf-16"),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(read, form):
    # `repr` tells 1 from 1.0 and True.
    assert repr(read(FORMS[form], separators={"tags": "|"})) == repr(SHOP_EXAMPLES)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    cells=st.lists(st.text('a7 ,;\t|"\r\né\ufeff', max_size=6), min_size=1, max_size=8),
    delimiter=st.sampled_from(",\t;"),
    block_length=st.sampled_from([100, 1 << 20]),
)
def test_any_text_that_python_writes_comes_back(tmp_path_factory, cells, delimiter, block_length):
    path = tmp_path_factory.mktemp("csv") / "table"
    rows = [{"text": cell, "n": number} for number, cell in enumerate(cells)]
    path.write_bytes(written([rows[0], *map(dict.values, rows)], delimiter=delimiter).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "BLOCK_BYTES", block_length)
        assert examples_in(path, types={"text": "string"}) == rows


@pytest.mark.parametrize(
    ("cells", "arguments", "expected"),
    [
        (["9223372036854775807", "1"], {}, [2**63 - 1, 1]),
        (["10000169349117863715", "1"], {}, ["10000169349117863715", "1"]),
        (["9007199254740993", ""], {"defaults": {"id": -1}}, [2**53 + 1, -1]),
        (["10000169349117863715", ""], {}, ["10000169349117863715", ""]),
        (["7.0", ""], {"defaults": {"id": -1}}, [7, -1]),
        (["7", "NA"], {"defaults": {"id": -1}, "missing": ["NA"]}, [7, -1]),
        (["1.10", "1.1"], {}, ["1.10", "1.1"]),
        (["12e45678", "1"], {}, ["12e45678", "1"]),
        (["007", "7"], {}, ["007", "7"]),
        (["8", "7"], {"types": {"id": str}}, ["8", "7"]),
        (["007", "7"], {"types": {"id": "int64"}}, [7, 7]),
        (["NA", "x"], {}, ["NA", "x"]),
        (["7", "8", "A1"], {}, ["7", "8", "A1"]),
        (["NA", "null"], {}, ["NA", "null"]),
        (["a", ""], {"defaults": {"id": "none"}}, ["a", "none"]),
        (["9007199254740993  2", ""], {"separators": {"id": " "}}, [[2**53 + 1, 2], []]),
        (["007::7", "1"], {"separators": {"id": "::"}}, [["007", "7"], ["1"]]),
    ],
)
def test_an_id_is_never_a_float(read, cells, arguments, expected):
    examples = read(written([["id", "n"], *([cell, 0] for cell in cells)]), **arguments)
    assert repr([example["id"] for example in examples]) == repr(expected)


@pytest.mark.parametrize("cell", ["[1, 2]", "['a']", "[]"])
def test_a_list_that_pandas_printed_is_refused(read, cell):
    with pytest.raises(ValueError, match="a list as Python prints it"):
        read(written([["tags", "n"], [cell, 0]]), separators={"tags": ","})


def test_named_types(read):
    text = "when;price;flag;skipped\n2024-03-31;3,5;1;x\n2024-03-31 02:00:01.5+02:00;-2;0;y\n"
    types = {"when": "timestamp", "price": "float32", "flag": bool}
    day = int(datetime.datetime(2024, 3, 31, tzinfo=datetime.timezone.utc).timestamp()) * 10**6
    assert read(text, columns=list(types), types=types) == [
        {"when": day, "price": 3.5, "flag": True},
        {"when": day + 1_500_000, "price": -2, "flag": False},
    ]


@pytest.mark.parametrize("form", ["commas", "tabs", "all quoted", "padded", "trailing commas"])
def test_names_stand_for_a_header(read, form):
    rows = "".join(FORMS[form].lstrip().splitlines(keepends=True)[1:])
    assert repr(read(rows, names=SHOP[0], separators={"tags": "|"})) == repr(SHOP_EXAMPLES)
    with pytest.raises(ValueError, match="has a header. Leave names= out"):
        read(FORMS[form], names=SHOP[0])


def test_names_may_skip_fields_but_must_count_them_all(read):
    assert read("1,x,2\n3,y,4\n", names=["a", "", "b"]) == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
    with pytest.raises(ValueError, match=r"line 1: the line has 3 field\(s\), but 2"):
        read("1,x,2\n", names=["a", "b"])


@pytest.mark.parametrize("block_bytes", [5, 1 << 20])
def test_a_stray_quote_swallows_no_row(read, monkeypatch, block_bytes):
    monkeypatch.setattr(lines, "BLOCK_BYTES", block_bytes)
    text = 'n\ttext\n1\t5" disk\n2\t"two\nlines"\n3\t3" disk\n'
    assert [row["text"] for row in read(text)] == ['5" disk', "two\nlines", '3" disk']
    with pytest.raises(ValueError, match="line 2: a quoted field is malformed.*quotes=False"):
        read('n\ttext\n1\t"Open\n2\tplain\n3\tSays "no" now\n')


def test_quotes_may_be_plain_text(read):
    assert read('a\tb\n"x\t5" disk\n', quotes=False) == [{"a": '"x', "b": '5" disk'}]


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("sep=;\na;b\n1;2\n", 1, "is a sep= line"),
        ("Clicks in March\n\na,b\n1,2\n", 1, "looks like a title"),
        ("Clicks,,\na,b,c\n1,2,3\n", 1, "delete what is above line 2"),
        ("1,2\n3,4\n", 1, "looks like data"),
        ("a,a\n1,2\n", 1, "'a' more than once"),
        ("a,b\n1,2\na,b\n", 3, "the header comes again"),
        ("a,b\n1,2\n\n3\n", 4, "has 1 field(s), but 2 are expected"),
        ('a,b\n"x\ny",2\nz,3,4\n', 4, "has 3 field(s)"),
        ('a,b\n"x,2\ny,3\n', 2, "none closes it"),
        ('a,b\n"x"y,2\n', 2, "a quoted field is malformed"),
        ("a,b\n1,2\n,3\n", 3, "defaults={'a': ...}"),
        ("a,b\n1,2\nNULL,3\n", 3, "list it in missing="),
        ("Clicks, March\nAll shops\na\tb\tc\n1\t2\t3\n", 2, "starts with a title"),
        ("Clicks\na;b\n1;2\n3;4\nSource: logs\n", 1, "delete what is above line 2"),
        ("```csv\na,b\n1,2\n```\n", 1, "delete what is above line 2"),
        ("a;b\nNA;2\n3,5;2\n", 2, "column 'a' is 'NA', among numbers"),
        ("a,b\n$3,2\n$4,2\nTotal,4\n", 4, "column 'a' is 'Total', among numbers"),
        ("tags\na;b\nc;d\n", 1, "If it is a CSV header, name it in columns="),
        ("a,b\n0.5,2\n1.5,2\n#DIV/0!,3\n", 4, "column 'a' is '#DIV/0!', among numbers"),
        ("a,b\n1,2\n#DIV/0!,3\n#REF!,3\n", 3, "column 'a' is '#DIV/0!', among numbers"),
        ("a,b\n1,2\ninf,3\n", 3, "column 'a' is 'inf', among numbers"),
        ("a,b\n1,2\n2,2\n5 kg,3\n", 4, "column 'a' is '5 kg', among numbers"),
        ("a,b\n1,2\n2,2\nTotal,4\n", 4, "column 'a' is 'Total', among numbers. Delete the row"),
        ("id,b\n1,2\n2,2\nTotal,4\n", 4, "column 'id' is 'Total', among numbers"),
        ("id,b\n1,2\n2,2\nTotal 2024,4\n", 4, "column 'id' is 'Total 2024', among numbers"),
        ("a,b\ntrue,2\nNA,3\n", 3, "column 'a' is 'NA', among booleans"),
        ('a,b\n5,2\n"1,234",3\n', 3, "not a plain number"),
        ("a;b\n3,5;2\n", 2, "decimal comma"),
        ("id,b\n1.00002E+19,2\n", 2, "a spreadsheet has rounded"),
        ("a,b\n0.5,2\n9007199254740993,2\n", 3, "a float would round"),
        ("a,b\nx,2\ncafé,3\n".encode("latin-1"), 3, "not UTF-8"),
    ],
)
def test_what_is_unclear_is_named(read, text, line, cause):
    with pytest.raises(ValueError, match=rf"table.dat, line {line}: .*{re.escape(cause)}"):
        read(text)


@pytest.mark.parametrize(
    ("rows", "delimiter"),
    [
        ([["id", "text"], ["x", "red, green, blue"]], "\t"),
        ([["id", "text"], ["x", "red, green, blue"], ["y", "one, two, three"]], "\t"),
        ([["id", "red, green, or blue"], ["x", "red"]], "\t"),
        ([["id", "tags"], ["x", "a;b;c"]], ","),
        ([["id", "tags"], ["x", "a;b;c"], ["y", "d;e;f"]], ","),
        ([["tags"], ["a;b;c"]], ","),
        ([["tags"], ["a;b;c"], ["d"], ["e;f"], ["g;h"]], ","),
        ([["isbn"], ["0155061224"], ["1558746218"], ["1567407781"], ["034545104X"]], ","),
        ([["title"], ["1984"], ["Heat"], ["Up"]], ","),
    ],
)
def test_text_is_taken_for_neither_a_title_nor_numbers(read, rows, delimiter):
    expected = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    assert read(written(rows, delimiter=delimiter)) == expected


def test_a_named_column_shows_which_line_is_the_header(read):
    expected = [{"tags": ["a", "b"]}, {"tags": ["c", "d"]}]
    assert read("tags\na;b\nc;d\n", separators={"tags": ";"}) == expected


@pytest.mark.parametrize("gap", ["", "NA"])
def test_numbers_after_a_thousand_gaps_never_become_strings(read, gap):
    start = "n,age\n" + f"1,{gap}\n" * 1000
    with pytest.raises(ValueError, match="line 1002: column 'age' is '41', .* types="):
        read(start + "1,41\n")
    assert read(start + "1,41\n", missing=["NA"], defaults={"age": -1})[-1]["age"] == 41
    assert read(start + "1,41\n", types={"age": "string"})[-1]["age"] == "41"
    assert read(start + "1,old\n")[-1]["age"] == "old"


@pytest.mark.parametrize("late", ["007", "-07", "0x7", "3.5", "A1", "10000169349117863715"])
def test_a_late_value_never_changes_a_columns_type(read, monkeypatch, late):
    monkeypatch.setattr(shares, "SAMPLE_ROWS", 2)
    text = f"key\n1\n2\n{late}\n"
    with pytest.raises(ValueError, match=r"line 4: column 'key' .*types=\{'key': 'string'"):
        read(text)
    assert read(text, types={"key": "string"}) == [{"key": key} for key in ("1", "2", late)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"columns": ["c"]}, "no column 'c'"),
        ({"separators": {"c": "|"}}, "no column 'c'"),
        ({"separators": "|"}, "a dict by column name"),
        ({"types": {"a": "text"}}, "must be one of"),
        ({"delimiter": "::"}, "one ASCII character"),
        ({"names": "ab"}, "must be a list of column names"),
        ({"missing": "NA"}, "must be a list"),
        ({"defaults": {"b": 0.5}}, "is 0.5, but the column is int64"),
    ],
)
def test_bad_arguments(read, arguments, message):
    with pytest.raises(ValueError, match=message):
        read("a,b\n1,2\n3,\n", **arguments)


def test_a_folder_from_spark(tmp_path):
    for name, text in [("day=1/part-0.csv", "a,b\nx,1\n"), ("day=2/part-0.csv", "b,a\n2,y\n")]:
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "day=1" / ".part-0.csv.crc").write_bytes(b"crc\0")
    assert examples_in(tmp_path) == [{"a": "x", "b": 1, "day": 1}, {"a": "y", "b": 2, "day": 2}]


def test_the_dataset(tmp_path):
    (tmp_path / "shop").write_text(written(SHOP), encoding="utf-8")
    (batch,) = data.read_csv(tmp_path / "shop", 4, separators={"tags": "|"}, rank=0, size=1)
    kinds = ["int64", "int64", "float64", "string", "string", "string", "bool"]
    assert [batch[name].dtype.name for name in SHOP[0]] == kinds
    assert batch["id"].numpy().tolist() == [2**53 + 1, -4]
    assert batch["city"][0].numpy() == "Zürich".encode()
    assert batch["tags"].to_list() == [[b"a", b"b"], []]


@pytest.mark.skipif(not REAL_DATA.is_dir(), reason=f"the real data is not at {REAL_DATA}")
def test_real_movies():
    path = REAL_DATA / "movielens" / "movies.csv"
    with open(path, encoding="utf-8", newline="") as file:
        expected = [
            {**row, "movieId": int(row["movieId"]), "genres": row["genres"].split("|")}
            for row in csv.DictReader(file)
        ]
    assert examples_in(path, separators={"genres": "|"}) == expected


def test_a_columns_separator_is_not_taken_for_the_delimiter(read):
    rows = read("1,a|b|c\n2,e\n", names=["user", "seen"], separators={"seen": "|"})
    assert rows == [{"user": 1, "seen": ["a", "b", "c"]}, {"user": 2, "seen": ["e"]}]
