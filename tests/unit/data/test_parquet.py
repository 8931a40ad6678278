"""Parquet as teams store it: folders, columns in their names, and Arrow's many types."""

import datetime
import decimal
import gzip
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from keras_sharded_emb import data
from keras_sharded_emb.data import parquet
from keras_sharded_emb.data.columns import choose_columns
from keras_sharded_emb.data.folders import find_table
from keras_sharded_emb.data.rows import Rows
from keras_sharded_emb.data.selection import Selection


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=7)
    return path


def examples_in(files, columns=None, types=None, defaults=None, **selection):
    table = parquet.ParquetFiles(find_table(files), choose_columns(columns, types, defaults))
    return [row for batch in Rows(table, Selection(2, **selection)) for row in batch.to_pylist()]


def column_in(files, name="x", **arguments):
    return [example[name] for example in examples_in(files, **arguments)]


@pytest.fixture
def spark(tmp_path):
    folder = tmp_path / "clicks"
    for number, partition in enumerate(["label=0/shop=007", "label=0/shop=7", "label=1/shop=7"]):
        write(folder / partition / "part-0.snappy.parquet", x=[number])
        (folder / partition / ".part-0.snappy.parquet.crc").write_bytes(b"crc\0")
    write(folder / "_temporary" / "0" / "part-1.parquet", x=[99])
    (folder / "_SUCCESS").touch()
    (folder / "._SUCCESS.crc").write_bytes(b"crc\0")
    return folder


@pytest.mark.parametrize("ending", ["", "/", "/*", "/label=*", "/*/*/*.parquet", "/**", "list"])
def test_a_folder_from_spark(spark, ending):
    files = sorted(spark.glob("label=*/*/*")) if ending == "list" else f"{spark}{ending}"
    assert examples_in(files) == [
        {"label": 0, "shop": b"007", "x": 0},
        {"label": 0, "shop": b"7", "x": 1},
        {"label": 1, "shop": b"7", "x": 2},
    ]


def test_the_columns_in_folder_names_take_types(spark):
    types = {"label": "string", "shop": "int64"}
    assert examples_in(spark, columns=list(types), types=types) == [
        {"label": label, "shop": 7} for label in (b"0", b"0", b"1")
    ]
    assert column_in(spark / "label=1", "label") == [1]
    assert column_in(spark / "label=0" / "shop=007", "shop", types={"shop": str}) == [b"007"]


def test_escapes_and_nulls_in_folder_names(tmp_path):
    cities = ["a/b", "São Paulo", "50%=x", None]
    pq.write_to_dataset(pa.table({"x": range(4), "city": cities}), tmp_path, ["city"])
    examples = examples_in(tmp_path, defaults={"city": "?"})
    assert {row["x"]: row["city"].decode() for row in examples} == dict(
        enumerate([*cities[:3], "?"])
    )
    with pytest.raises(ValueError, match="HIVE_DEFAULT_PARTITION.* has a null for the column"):
        examples_in(tmp_path)


def test_files_of_one_table_may_differ(tmp_path):
    write(tmp_path / "a", x=pa.array([1], pa.int32()), y=pa.nulls(1))
    write(tmp_path / "b", z=[0.5], y=["b"], x=[2**40])
    write(tmp_path / "c", x=pa.array([], pa.string()))
    (tmp_path / "d").touch()
    assert examples_in(tmp_path, defaults={"y": "", "z": -1}) == [
        {"x": 1, "y": b"", "z": -1},
        {"x": 2**40, "y": b"b", "z": 0.5},
    ]
    with pytest.raises(ValueError, match="a lacks the column 'z'"):
        examples_in(tmp_path)
    write(tmp_path / "e", x=[3.0])
    with pytest.raises(ValueError, match="e has float64 in column 'x', but .*a has int64"):
        examples_in(tmp_path, columns=["x"])
    assert column_in(tmp_path, columns=["x"], types={"x": "int64"}) == [1, 2**40, 3]


STRINGS = [
    *(pa.string(), pa.large_string(), pa.string_view()),
    *(pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(3)),
    pa.dictionary(pa.int8(), pa.string()),
]


def stored(path, values, kind):
    try:
        write(path, x=pa.array(values, kind))
        pq.read_table(path)
    except pa.ArrowNotImplementedError:
        pytest.skip(f"pyarrow {pa.__version__} cannot store {kind}")
    return path


@pytest.mark.parametrize("kind", STRINGS, ids=str)
def test_every_type_of_string(tmp_path, kind):
    path = stored(tmp_path / "table", ["007", "éa", None, "007"], kind)
    assert column_in(path, defaults={"x": ""}) == [b"007", "éa".encode(), b"", b"007"]


@pytest.mark.parametrize("element", [pa.int16(), *STRINGS], ids=str)
@pytest.mark.parametrize("list_of", [pa.list_, pa.large_list, pa.list_view, pa.large_list_view, 2])
def test_every_type_of_list(tmp_path, list_of, element):
    a, b, c = (1, 2, 3) if element == pa.int16() else (b"007", b"abc", b"xyz")
    if list_of == 2:
        bags = [[a, b], [c, a], [b, b], [c, c]]
        kind = pa.list_(element, 2)
    else:
        bags = [[a], None, [], [c, b, a], [b], [a, a]]
        kind = list_of(element)
    path = stored(tmp_path / "table", bags, kind)
    for rank in range(2):
        assert column_in(path, rank=rank, size=2) == [bag or [] for bag in bags[rank::2]]


MOMENT = datetime.datetime(1969, 12, 30, 23, 59, 58)
FAR = datetime.datetime(9999, 12, 31)
UUID = uuid.UUID(int=7)


@pytest.mark.parametrize(
    ("value", "kind", "named", "expected"),
    [
        *[(MOMENT, pa.timestamp(unit), None, -86_402 * 10**6) for unit in ("s", "ms", "us", "ns")],
        (MOMENT, pa.timestamp("us", "Asia/Tokyo"), None, -86_402 * 10**6),
        (MOMENT.date(), pa.date32(), None, -2 * 86_400 * 10**6),
        (MOMENT.date(), pa.date64(), None, -2 * 86_400 * 10**6),
        (MOMENT.date(), pa.date32(), "string", b"1969-12-30"),
        ([MOMENT], pa.list_(pa.timestamp("ms")), None, [-86_402 * 10**6]),
        (datetime.time(0, 0, 2), pa.time32("s"), None, 2 * 10**6),
        (datetime.timedelta(seconds=2), pa.duration("ms"), None, 2 * 10**6),
        (3, pa.uint8(), None, 3),
        (2**64 - 1, pa.uint64(), "string", b"18446744073709551615"),
        (decimal.Decimal(2**53 + 1), pa.decimal128(20), None, 2**53 + 1),
        (decimal.Decimal(-7), pa.decimal32(5), None, -7),
        ([decimal.Decimal(7)], pa.list_(pa.decimal32(5)), None, [7]),
        (decimal.Decimal(10**17), pa.decimal64(18), None, 10**17),
        (decimal.Decimal("1.25"), pa.decimal32(5, 2), "float32", 1.25),
        (decimal.Decimal("1.25"), pa.decimal128(5, 2), "float32", 1.25),
        (UUID.bytes, pa.uuid(), None, str(UUID).encode()),
        ("007", pa.string(), "int64", 7),
        (0.1, pa.float64(), None, 0.1),
        (True, pa.bool_(), None, True),
    ],
    ids=str,
)
def test_other_types(tmp_path, value, kind, named, expected):
    path = stored(tmp_path / "table", [value], kind)
    assert repr(column_in(path, types=named and {"x": named})) == repr([expected])


def test_sparks_old_timestamps_do_not_wrap_around(tmp_path):
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table({"x": [FAR]}), tmp_path / "table", **options)
    since = FAR - datetime.datetime(1970, 1, 1)
    assert column_in(tmp_path / "table") == [since.days * 86_400 * 10**6]


@pytest.mark.parametrize(
    ("column", "arguments", "message"),
    [
        ([1] * 8 + [None], {}, "row 9: column 'x' has a null"),
        ([[1, 2], [], [3, None]], {}, "row 3: column 'x' has a null"),
        (pa.array([1, 2**63], pa.uint64()), {}, "row 2: column 'x' does not fit in int64"),
        ([1.0, 2.0**53], {"types": {"x": "int64"}}, "row 2: column 'x' is a float"),
        (["1", "A"], {"types": {"x": "int64"}}, "row 2: column 'x' is 'A'"),
        ([decimal.Decimal("1.5")], {}, "no tensor holds exactly"),
        ([[[1]]], {}, "column 'x' has the type list"),
        ([[{"a": 1}]], {}, "column 'x' has the type list<.*struct"),
        ([1], {"columns": ["y"]}, "no single column 'y'"),
        ([1], {"defaults": {"y": 0}}, "no single column 'y'"),
    ],
)
def test_bad_columns_are_named(tmp_path, monkeypatch, column, arguments, message):
    monkeypatch.setattr(parquet, "BLOCK_BYTES", 64)
    with pytest.raises(ValueError, match=f"table.*{message}"):
        examples_in(write(tmp_path / "table", x=column), **arguments)


def test_a_default_must_fit_its_column(tmp_path):
    with pytest.raises(ValueError, match="is 0.5, but the column is int64"):
        examples_in(write(tmp_path / "table", x=[1, None]), defaults={"x": 0.5})


@pytest.mark.parametrize(
    ("damage", "cause"), [(lambda raw: raw[:-5], "not a whole Parquet"), (gzip.compress, "gunzip")]
)
def test_a_bad_file_in_a_folder_is_named(tmp_path, damage, cause):
    (tmp_path / "b").write_bytes(damage(write(tmp_path / "a", x=[1, 2, 3]).read_bytes()))
    with pytest.raises(ValueError, match=f"/b[,:].*{cause}"):
        examples_in(tmp_path)


def test_a_folder_of_markers_is_refused(tmp_path):
    (tmp_path / "_SUCCESS").touch()
    with pytest.raises(FileNotFoundError, match="holds no data files"):
        examples_in(tmp_path)


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("_delta_log/00000000000000000000.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_no_part_of_a_table_with_deleted_rows_is_searched(tmp_path, monkeypatch, log, kind):
    root = tmp_path / "table"
    current = write(root / "data/date=1/part-1.parquet", x=[1])
    write(root / "data/date=1/part-0.parquet", x=[1, 2])
    (root / log).parent.mkdir()
    (root / log).write_text("{}")
    (tmp_path / "link").symlink_to(current.parent)
    monkeypatch.chdir(current.parent)
    below = [root / pattern for pattern in ("", "*", "**", "data/date=1", "data/*/*.parquet")]
    for files in [*below, tmp_path / "t*", tmp_path / "link", ".", "*.parquet"]:
        with pytest.raises(ValueError, match=f"{kind} table"):
            examples_in(files)
    assert column_in([current]) == [1]


def test_a_folders_column_is_never_left_out(tmp_path):
    paths = [write(tmp_path / "label=1" / "a", x=[1]), write(tmp_path / "rest" / "b", x=[2])]
    for files in (paths, tmp_path / "*" / "*"):
        with pytest.raises(ValueError, match="b lacks the column 'label'"):
            examples_in(files)
        assert column_in(files, "label", defaults={"label": 0}) == [1, 0]


@pytest.mark.parametrize("claimed", [0, 4, 9])
@pytest.mark.parametrize("shard_by", ["rows", "files"])
def test_the_row_groups_tell_the_number_of_rows(tmp_path, claimed, shard_by):
    path = write(tmp_path / "a", x=range(6))
    write(tmp_path / "b", x=[6, 7])
    # In Thrift's compact form, the footer's total is 0x16 and twice the number, before a list.
    before, total, after = path.read_bytes().partition(b"\x16\x0c\x19\x1c\x19")
    path.write_bytes(before + bytes([0x16, 2 * claimed]) + total[2:] + after)
    assert pq.read_metadata(path).num_rows == claimed
    shares = [column_in(tmp_path, rank=rank, size=2, shard_by=shard_by) for rank in range(2)]
    assert sorted(shares[0] + shares[1]) == list(range(8))


USERS = [{"id": 7, "home": {"city": "Oslo"}, "seen": [1, 2]}, None, {"id": 9, "seen": []}]


def test_a_structs_fields_are_columns(tmp_path):
    path = write(tmp_path / "table", user=USERS, user_age=[1, 2, 3])
    defaults = {"user.id": -1, "user.home.city": ""}
    expected = [
        {"user.home.city": city, "user.id": number, "user.seen": seen}
        for city, number, seen in [(b"Oslo", 7, [1, 2]), (b"", -1, []), (b"", 9, [])]
    ]
    assert examples_in(path, columns=["user"], defaults=defaults) == expected
    assert column_in(path, "user.id", columns=["user.id"], defaults=defaults) == [7, -1, 9]
    with pytest.raises(ValueError, match="row 2: column 'user.id' has a null"):
        examples_in(path, columns=["user.id"])


def test_the_dataset(tmp_path):
    pairs = pa.array([[1, 2]], pa.list_(pa.float32(), 2))
    write(tmp_path / "shop=007" / "part-0", day=[datetime.date(1970, 1, 2)], pairs=pairs)
    (batch,) = data.read_parquet(tmp_path, 4, types={"shop": "string"}, rank=0, size=1)
    assert {name: tensor.numpy().tolist() for name, tensor in batch.items()} == {
        "day": [86_400 * 10**6],
        "pairs": [[1, 2]],
        "shop": [b"007"],
    }
