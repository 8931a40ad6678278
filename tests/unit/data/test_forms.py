"""Each form of a text file gives the clean file's examples, or an error that says where and why."""

import bz2
import functools
import gzip
import io
import lzma
import re
import tarfile

import numpy as np
import pytest
import tensorflow as tf
from support.paths import REAL_DATA

from keras_sharded_emb import data
from keras_sharded_emb.data import lines
from keras_sharded_emb.data.criteo import criteo_blocks
from keras_sharded_emb.data.libsvm import libsvm_blocks
from keras_sharded_emb.data.ratings import ratings_blocks
from keras_sharded_emb.data.rows import Rows
from keras_sharded_emb.data.selection import Selection
from keras_sharded_emb.data.shares import TextFiles
from keras_sharded_emb.data.text import text_blocks
from keras_sharded_emb.distributed.errors import readable


def examples_in(path, read_file, **arguments):
    files = TextFiles([path], functools.partial(read_file, **arguments))
    rows = Rows(files, Selection(batch_size=1000))
    return [example for batch in rows for example in batch.to_pylist()]


@pytest.fixture
def read(tmp_path):
    def read(read_file, content, **arguments):
        path = tmp_path / "misleading.csv.gz"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return examples_in(path, read_file, **arguments)

    return read


def refused(line, cause):
    return pytest.raises(ValueError, match=rf"misleading.csv.gz, line {line}: .*{re.escape(cause)}")


def table(rows, separator="\t"):
    return "".join(separator.join(row) + "\n" for row in rows)


def make_clicks(count=12):
    random = np.random.default_rng(0)
    rows = []
    for number in range(count):
        integers = [str(value) for value in random.integers(-3, 5000, 13)]
        hashes = [f"{value:08x}" for value in random.integers(2**32, size=26)]
        fields = [field if random.random() < 0.8 else "" for field in integers + hashes]
        rows.append([str(number % 2), *fields])
    rows[0][1], rows[0][-3:] = "", ["", "", ""]
    # Hashes that could pass for numbers.
    rows[1][2], rows[1][14:18] = "-1", ["12345678", "1234e567", "ffffffff", "00000000"]
    return rows


def click_example(row):
    return {
        "label": float(row[0]),
        "integers": [float(field or 0) for field in row[1:14]],
        "categories": [int(field or "-1", 16) for field in row[14:]],
    }


CLICKS = make_clicks()
CLICK_EXAMPLES = [click_example(row) for row in CLICKS]
HEADER = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
WITH_ID = [[str(1000 + number), *row] for number, row in enumerate(CLICKS)]
WITH_INDEX = [[str(number), *row] for number, row in enumerate(WITH_ID)]
RATINGS = [["1", "104257", "3.5"], ["9007199254740993", "7", "0.5"], ["-4", "0", "10"]]
RATING_EXAMPLES = [{"user": int(u), "item": int(i), "rating": float(r)} for u, i, r in RATINGS]
LIBSVM = "1 3:1 11:0.5\n0\n0 1:-2 99999999:250\n"
LIBSVM_EXAMPLES = [
    {"label": 1, "ids": [3, 11], "values": [1, 0.5]},
    {"label": 0, "ids": [], "values": []},
    {"label": 0, "ids": [1, 99999999], "values": [-2, 250]},
]
CLEAN = {
    "criteo": (criteo_blocks, table([HEADER, *CLICKS]), CLICK_EXAMPLES),
    "ratings": (ratings_blocks, table(RATINGS, ","), RATING_EXAMPLES),
    "libsvm": (libsvm_blocks, LIBSVM, LIBSVM_EXAMPLES),
    "text": (text_blocks, "é  b\n c\n", [{"words": ["é", "b"]}, {"words": ["c"]}]),
}
WRAPPINGS = {
    "plain": str.encode,
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\n  \n"),
    "no last line end": str.rstrip,
    "all at once": lambda text: gzip.compress(text.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
}


@pytest.mark.parametrize("block_length", [7, 1 << 20])
@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize("kind", CLEAN)
def test_wrappings_change_nothing(read, monkeypatch, kind, wrapping, block_length):
    monkeypatch.setattr(lines, "BLOCK_BYTES", block_length)
    read_file, text, expected = CLEAN[kind]
    assert read(read_file, WRAPPINGS[wrapping](text)) == expected


@pytest.mark.parametrize("kind", CLEAN)
def test_a_long_line_is_refused_without_reading_it_all(read, kind):
    read_file, text, _ = CLEAN[kind]
    # The archive is cut short, which a reader that went on to its end would report instead.
    endless = gzip.compress(text.encode() + b"1" * 5_000_000, compresslevel=1)[:-20]
    with refused(text.count("\n") + 1, "longer than 1,000,000 characters"):
        read(read_file, endless)


def test_the_line_limit_counts_characters(read):
    assert read(text_blocks, "a\nééé\n", max_line_length=3)[1] == {"words": ["ééé"]}
    with refused(2, "longer than 3"):
        read(text_blocks, "a\nabcd\n", max_line_length=3)


def tar_archive():
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("day_0"))
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        (gzip.compress(b"a b\n" * 1000)[:-10], 1, "cut short or damaged"),
        (b"PAR1\x15\x04", 1, "Use read_parquet"),
        (b"PK\x03\x04....", 1, "zip archive"),
        (tar_archive(), 1, "tar archive"),
        (b"a\n\nb\0\0\0", 3, "NUL byte"),
        ("a\ncafé\n".encode("latin-1"), 2, "not UTF-8"),
    ],
    ids=["cut", "parquet", "zip", "tar", "nul", "latin-1"],
)
def test_what_is_not_text_is_named(read, content, line, cause):
    with refused(line, cause):
        read(text_blocks, content)


def cut_off(text):
    return re.sub("[\t,]+\n", "\n", text)


def with_points(row):
    return [field and field + ".0" for field in row[:14]] + row[14:]


CRITEO_FORMS = {
    "tabs": table(CLICKS),
    "commas": table(CLICKS, ","),
    "header": table([HEADER, *CLICKS], ","),
    "lower-case header": table([[name.lower() for name in HEADER], *CLICKS]),
    "upper case": table([HEADER, *CLICKS]).upper(),
    "id": table([["Id", *HEADER], *WITH_ID], ","),
    "id without header": table(WITH_ID),
    "index and id": table([["", "Id", *HEADER], *WITH_INDEX], ","),
    "index and id without header": table(WITH_INDEX),
    "label last": table([row[1:] + row[:1] for row in [HEADER, *CLICKS]]),
    "further column": table([["Id", *HEADER, "day"], *([*row, "Mon"] for row in WITH_ID)], ","),
    "further column first": table([["weight", *HEADER], *WITH_ID]),
    "points": table(map(with_points, CLICKS)),
    "cut off": cut_off(table(CLICKS)),
    "cut off with header": cut_off(table([["Id", *HEADER], *WITH_ID], ",")),
    "quotes": table([[f'"{field}"' for field in row] for row in [HEADER, *CLICKS]], ","),
    "spaces": table(CLICKS, ", "),
    "trailing separator": table([[*row, ""] for row in CLICKS]),
    "rows of separators": table([*CLICKS, [""] * 40], ","),
}
UNLABELLED_FORMS = {
    "39 fields": table(row[1:] for row in CLICKS),
    "cut off": cut_off(table(row[1:] for row in CLICKS)),
    "header": table(row[1:] for row in [HEADER, *CLICKS]),
    "id": table([row[:1] + row[2:] for row in [["Id", *HEADER], *WITH_ID]], ","),
}


@pytest.mark.parametrize("form", CRITEO_FORMS)
def test_criteo_forms(read, form):
    assert read(criteo_blocks, CRITEO_FORMS[form]) == CLICK_EXAMPLES


@pytest.mark.parametrize("form", UNLABELLED_FORMS)
def test_criteo_forms_without_a_label(read, form):
    expected = [{name: row[name] for name in ("integers", "categories")} for row in CLICK_EXAMPLES]
    assert read(criteo_blocks, UNLABELLED_FORMS[form]) == expected


def test_39_fields_are_labelled_when_the_last_is_cut_off_everywhere(read):
    rows = [[*row[:-1], ""] for row in CLICKS]
    assert read(criteo_blocks, cut_off(table(rows))) == [click_example(row) for row in rows]


def test_an_unlabelled_example_may_lack_every_field(read):
    examples = read(criteo_blocks, UNLABELLED_FORMS["39 fields"] + "\t" * 38 + "\n")
    assert examples[len(CLICKS) :] == [{"integers": [0] * 13, "categories": [-1] * 26}]


@pytest.mark.parametrize("form", ["tabs", "cut off"])
def test_missing_integers_take_the_chosen_value(read, form):
    examples = read(criteo_blocks, CRITEO_FORMS[form], missing_integer=-7)
    expected = [[float(field or -7) for field in row[1:14]] for row in CLICKS]
    assert [example["integers"] for example in examples] == expected


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        (0, "2", "label is '2', not 0 or 1"),
        (0, "", "label is empty"),
        (3, "n/a", "I3 is 'n/a', not a number"),
        (12, "3.157", "I12 is '3.157', not a whole number"),
        (13, "NaN", "I13 is 'NaN', not a finite"),
        (1, "1e39", "I1 is '1e39', not a finite"),
        (14, "abcdefgh", "C1 is 'abcdefgh', not 8 hexadecimal digits"),
        (39, "abc", "C26 is 'abc', not 8 hexadecimal digits"),
        (39, "0000000a\t7", "has 41 field(s), but 40 are expected"),
        (20, '"0000000a', "none closes it"),
    ],
)
def test_a_bad_criteo_field_is_named(read, column, value, cause):
    rows = [list(row) for row in CLICKS]
    rows[4][column] = value
    with refused(7, cause):
        read(criteo_blocks, "\n\n" + table(rows))


def test_line_numbers_go_on_across_blocks(read, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 1000)
    with refused(38, "label is 'label'"):
        read(criteo_blocks, table([HEADER, *CLICKS * 3, HEADER]).replace("\n", "\r\n"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (table(row[:1] + row[2:] for row in WITH_ID), "If this column is an Id, add a header"),
        (table([["1", *["5"] * 12, "", *["abcdef01"] * 25]]), "Add a header line"),
        (table([["click", *HEADER[1:]], *CLICKS]), "unknown column 'click'"),
        (table(row[:-1] for row in [HEADER, *CLICKS]), "lacks the column C26"),
        (table([[*HEADER, "c1"], *CLICKS]), "C1 more than once"),
        (table(RATINGS), "has 3 field(s)"),
    ],
    ids=["id or label", "label or I1", "unknown", "lacking", "twice", "ratings"],
)
def test_an_unclear_criteo_layout_is_refused(read, text, cause):
    with refused(1, cause):
        read(criteo_blocks, text)


TIMED = [[*row, "1260759144"] for row in RATINGS]
TIMED_HEADER = ["userId", "movieId", "rating", "timestamp"]


@pytest.mark.parametrize("separator", [",", "\t", ";", "::", ", ", " ", "   "])
@pytest.mark.parametrize(
    "rows",
    [
        RATINGS,
        TIMED,
        [TIMED_HEADER, *TIMED],
        [["user_id:token", "item_id:token", "Score:float"], *RATINGS],
        [row[::-1] for row in [TIMED_HEADER, *TIMED]],
        [["", *TIMED_HEADER], *[["0", *row] for row in TIMED]],
        [[user, "00" + item, rating] for user, item, rating in RATINGS],
        [[user + ".0", "+" + item, f"+{float(rating):e}"] for user, item, rating in RATINGS],
        [[*row, ""] for row in RATINGS],
    ],
    ids=["bare", "time", "header", "words", "reversed", "index", "zeros", "points", "trailing"],
)
def test_ratings_forms(read, rows, separator):
    if separator.isspace() and separator != "\t":
        rows = [[field or "n" for field in row[:1]] + row[1:] for row in rows]
    assert read(ratings_blocks, table(rows, separator)) == RATING_EXAMPLES


TEXT_RATINGS = [["007", "034545104X", "3.5"], ["7", "0155061224", "4"], ["A1B2", "é", "0.5"]]


@pytest.mark.parametrize("separator", [",", "\t", ";", "::", " "])
@pytest.mark.parametrize("header", [[], [["User-ID", "ISBN", "Book-Rating"]]])
@pytest.mark.parametrize("quote", ["{}", '"{}"'])
def test_ratings_with_text_ids(read, header, separator, quote):
    text = table([map(quote.format, row) for row in [*header, *TEXT_RATINGS]], separator)
    expected = [{"user": u, "item": i, "rating": float(r)} for u, i, r in TEXT_RATINGS]
    assert read(ratings_blocks, text, text_ids=True) == expected


@pytest.mark.parametrize("role", ["user", "item"])
@pytest.mark.parametrize("shard_by", ["rows", "files"])
def test_ids_that_differ_by_leading_zeros_are_never_merged(tmp_path, role, shard_by):
    line = "{},1,5\n" if role == "user" else "1,{},5\n"
    (tmp_path / "a").write_text("".join(map(line.format, range(1000))))
    (tmp_path / "b").write_text("".join(map(line.format, [*range(1000, 1995), *["007"] * 5])))
    # This rank never has the row with 7.
    selection = {"rank": 4, "size": 5, "shard_by": shard_by}
    message = f"b, line 996: the {role} is '007', and an earlier one is '7'.*text_ids"
    with pytest.raises(tf.errors.InvalidArgumentError) as refusal:
        list(data.read_ratings(tmp_path, 500, **selection))
    assert re.search(message, str(readable(refusal.value)))
    (batch,) = data.read_ratings(tmp_path, 2000, text_ids=role, rank=0, size=1)
    assert len(set(batch[role].numpy())) == 1996


def test_leading_zeros_are_refused_only_beside_another_spelling(read):
    examples = read(ratings_blocks, "7,007,1\n7.0,007,2\n+7,12,3\n")
    assert [(row["user"], row["item"]) for row in examples] == [(7, 7), (7, 7), (7, 12)]
    with refused(3, "the item is '7', and an earlier one is '007'"):
        read(ratings_blocks, "1,007,1\n1,8,1\n2,7,1\n")


def test_ratings_may_have_more_commas_than_tabs(read):
    text = table([*row, "a, b, c, d, e"] for row in RATINGS)
    assert read(ratings_blocks, text, columns=(0, 1, 2)) == RATING_EXAMPLES


def test_one_id_may_be_text(read):
    expected = [{"user": 7, "item": "007", "rating": 1}]
    assert read(ratings_blocks, "007,007,1\n", text_ids="item") == expected
    with refused(1, 'pass text_ids="user"'):
        read(ratings_blocks, "A7,007,1\n", text_ids="item")
    with refused(2, "not UTF-8"):
        read(ratings_blocks, "a,b,1\né,b,1\n".encode("latin-1"), text_ids=True)


@pytest.mark.parametrize(
    ("top", "cause"),
    [
        ("sep=,\n", "'sep=,' is a sep= line"),
        ("Clicks of day 3\n\n", "'Clicks of day 3' looks like a title"),
        ("Report,,,\nExported,2024-03-31,,\n", "a title"),
    ],
)
@pytest.mark.parametrize(
    ("read_file", "rows"),
    [(criteo_blocks, [HEADER, *CLICKS]), (ratings_blocks, [TIMED_HEADER, *TIMED])],
    ids=["criteo", "ratings"],
)
def test_what_is_above_the_header_is_named(read, read_file, rows, top, cause):
    with refused(1, cause):
        read(read_file, top + table(rows, ","))


@pytest.mark.parametrize("compression", ["", "GZIP"])
@pytest.mark.parametrize("reader", ["criteo", "ratings", "libsvm", "text", "csv"])
def test_a_tfrecord_file_is_named(tmp_path, reader, compression):
    path = tmp_path / "misleading.csv.gz"
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        writer.write(b"1,2,3\n")
    with refused(1, "this is a TFRecord file"):
        getattr(data, f"read_{reader}")(path, 4, rank=0, size=1)


def test_ratings_from_a_spreadsheet(read):
    rows = [['"Amélie; 2"', user, item, rating.replace(".", ",")] for user, item, rating in RATINGS]
    text = table([["title", "user", "item", "rating"], *rows, [""] * 4], ";")
    assert read(ratings_blocks, text.encode("latin-1")) == RATING_EXAMPLES


@pytest.mark.parametrize("columns", [("who", "what", "mark"), (2, 1, 0)])
def test_ratings_columns_can_be_named(read, columns):
    text = table(row[::-1] for row in [["who", "what", "mark"], *RATINGS])
    assert read(ratings_blocks, text, columns=columns) == RATING_EXAMPLES
    with refused(1, "no single column 'whom'"):
        read(ratings_blocks, text, columns=("whom", 1, 0))


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("1,2,3\n1,2\n", 2, "has 2 field(s), but 3"),
        ("1,2,3\n1,2,3,5\n", 2, "has 4 field(s), but 3"),
        ("1,2,3\n\nA7,2,3\n", 3, "the user is 'A7', not a whole number"),
        ("1,2.5,3\n", 1, "the item is '2.5'"),
        ("1,0x10,3\n", 1, "the item is '0x10'"),
        ("1,1.2E+17,3\n", 1, "the item is '1.2E+17'"),
        ("1,9223372036854775808,3\n", 1, "does not fit in int64"),
        ("1,2,3\n1,2,\n", 2, "the rating is empty"),
        ("1,2,nan\n", 1, "not a finite"),
        ("1;2;3,500\n", 1, "the rating is '3,500'"),
        ("1,2,1260759144,4000\n", 1, "looks like a timestamp"),
        ("0,1,2,3.5\n1,1,3,4\n", 1, "do not look like user, item, rating"),
        ("who,what,mark\n1,2,3\n", 1, "does not say which column is the user"),
        ("Ratings\n1,2,3\n", 1, "starts with a title"),
        ("1,2\n1,2\n", 1, "'1,2' is neither a header nor"),
    ],
)
def test_bad_ratings_are_named(read, text, line, cause):
    with refused(line, cause):
        read(ratings_blocks, text)


@pytest.mark.parametrize(
    "text",
    [
        "+1 3:1 11:0.5\n-1\n-1 1:-2 99999999:250\n",
        "1 3:1 11:.5 \n-1 \n-1\t1:-2   99999999:250  \n",
        "1.0 3:1e0 11:5E-1\n0.0\n0.0 1:-2. 99999999:+2.5e+2\n",
        "# made by hand\n1 3:1 11:0.5 # 12:1\n0#\n  # 1 2:3\n0 1:-2 99999999:250\n",
        "1 qid:4 3:1 11:0.5\n0 qid:4\n0 qid:5 1:-2 99999999:250\n",
    ],
    ids=["signs", "spaces", "exponents", "comments", "qid"],
)
def test_libsvm_forms(read, text):
    assert read(libsvm_blocks, text) == LIBSVM_EXAMPLES


def test_libsvm_ids_from_zero_and_from_one(read):
    expected = [{"label": 1, "ids": [0, 4], "values": [1, 2]}]
    assert read(libsvm_blocks, "1 0:1 4:2\n") == expected
    assert read(libsvm_blocks, "1 1:1 5:2\n", first_id=1) == expected
    with refused(1, "id is '0', but first_id is 1"):
        read(libsvm_blocks, "1 0:1 4:2\n", first_id=1)


def test_libsvm_labels_as_written(read):
    examples = read(libsvm_blocks, "2.5\n-1\n0\n", binary=False)
    assert examples == [{"label": label, "ids": [], "values": []} for label in (2.5, -1, 0)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("2 1:1", "the label is '2', not 1, 0 or -1"),
        ("-1 1:1", "other lines use 0 for no"),
        ("1:1 2:1", "the label is '1:1'"),
        ("1 1:1 7", "a feature is '7', not id:value"),
        ("1 1:2:3", "a feature is '1:2:3'"),
        ("1 a:1", "id is 'a'"),
        ("1 -3:1", "id is '-3'"),
        ("1 3:", "value is empty"),
        ("1 3:inf", "not a finite"),
    ],
)
def test_bad_libsvm_lines_are_named(read, line, cause):
    with refused(4, cause):
        read(libsvm_blocks, f"{LIBSVM}{line}\n1 5:1\n")


def test_accents_have_one_spelling(read):
    assert read(text_blocks, "cafe\u0301 caf\u00e9\n") == [{"words": ["caf\u00e9"] * 2}]


def test_long_lines_of_text_are_cut_up(read):
    examples = read(text_blocks, "a b c d e\nf\u00a0g\nh\n", max_words=2)
    assert ["".join(example["words"]) for example in examples] == ["ab", "cd", "e", "fg", "h"]


def rating_example(fields):
    return {"user": int(fields[0]), "item": int(fields[1]), "rating": float(fields[2])}


def libsvm_example(fields):
    ids, values = zip(*(map(int, pair.split(":")) for pair in fields[1:]), strict=True)
    return {"label": fields[0] == "+1", "ids": list(ids), "values": list(values)}


@pytest.mark.skipif(not REAL_DATA.is_dir(), reason=f"the real data is not at {REAL_DATA}")
@pytest.mark.parametrize(
    ("name", "read_file", "separator", "header_lines", "to_example"),
    [
        ("criteo/day_0_sample.tsv", criteo_blocks, "\t", 0, click_example),
        ("movielens/ratings.csv", ratings_blocks, ",", 1, rating_example),
        ("movietweetings/ratings_100K.dat", ratings_blocks, "::", 0, rating_example),
        ("a9a/a9a.t", libsvm_blocks, None, 0, libsvm_example),
    ],
)
def test_real_files(name, read_file, separator, header_lines, to_example):
    rows = (REAL_DATA / name).read_text().splitlines()[header_lines:]
    expected = [to_example(row.split(separator)) for row in rows]
    assert examples_in(REAL_DATA / name, read_file) == expected


@pytest.mark.skipif(not REAL_DATA.is_dir(), reason=f"the real data is not at {REAL_DATA}")
def test_real_ratings_with_text_ids():
    path = REAL_DATA / "movietweetings" / "ratings_100K.dat"
    (batch,) = data.read_ratings(path, 200_000, text_ids=True, rank=0, size=1)
    expected = [tuple(line.split(b"::")[:2]) for line in path.read_bytes().splitlines()]
    assert list(zip(batch["user"].numpy(), batch["item"].numpy(), strict=True)) == expected
