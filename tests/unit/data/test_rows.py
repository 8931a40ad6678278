"""Which rows a rank gets, from text and from Parquet, and the datasets that carry them."""

import functools
import os
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.paths import ROOT

from keras_sharded_emb import data
from keras_sharded_emb.data import lines, parquet
from keras_sharded_emb.data.columns import choose_columns
from keras_sharded_emb.data.criteo import criteo_blocks
from keras_sharded_emb.data.csv_tables import CsvOptions, CsvTable
from keras_sharded_emb.data.files import find_files
from keras_sharded_emb.data.folders import find_table
from keras_sharded_emb.data.parquet import ParquetFiles
from keras_sharded_emb.data.ratings import ratings_blocks
from keras_sharded_emb.data.rows import Rows
from keras_sharded_emb.data.selection import Selection
from keras_sharded_emb.data.shares import TextFiles
from keras_sharded_emb.data.text import text_blocks


def write_ratings(path, users):
    path.write_text("user,item,rating\n" + "".join(f"{user},7,1\n\n" for user in users))
    return path


def write_parquet(path, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=7)
    return path


def users_in(rows):
    return [user for batch in rows for user in batch["user"].to_pylist()]


def text_files(files, read_file=ratings_blocks):
    return TextFiles(find_files(files), read_file)


def parquet_files(files):
    return ParquetFiles(find_table(files), choose_columns(None, None, None))


def write_parts(folder, kind, counts):
    """Files of these many rows, whose users count from 1."""
    numbers = np.arange(1, sum(counts) + 1)
    for index, users in enumerate(np.split(numbers, np.cumsum(counts)[:-1])):
        if kind == "parquet":
            write_parquet(folder / f"part-{index}", user=users)
        else:
            write_ratings(folder / f"part-{index}", users)
    if kind == "csv":
        table = CsvTable(find_table(folder), choose_columns(None, None, None), CsvOptions())
        return text_files(folder, table.blocks)
    return parquet_files(folder) if kind == "parquet" else text_files(folder / "part-*")


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    counts=st.lists(st.integers(0, 30), min_size=1, max_size=3).filter(any),
    kind=st.sampled_from(["ratings", "csv", "parquet"]),
    size=st.integers(1, 4),
    batch_size=st.integers(1, 9),
    split=st.sampled_from(["all", "train", "test"]),
    shuffle=st.sampled_from([0, 4, 1000]),
)
def test_each_row_goes_to_one_rank(
    tmp_path_factory, counts, kind, size, batch_size, split, shuffle
):
    files = write_parts(tmp_path_factory.mktemp("parts"), kind, counts)
    numbers = range(1, sum(counts) + 1)
    wanted = [n for n in numbers if split == "all" or (n % 5 == 0) == (split == "test")]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "BLOCK_BYTES", 50)
        patch.setattr(parquet, "BLOCK_BYTES", 64)
        for rank in range(size):
            selection = Selection(batch_size, split, shuffle=shuffle, rank=rank, size=size)
            batches = list(Rows(files, selection))
            users = users_in(batches)
            assert (sorted(users) if shuffle else users) == wanted[rank::size]
            assert all(len(block) % batch_size == 0 for block in batches[:-1])
            assert all(len(x) < batch_size or len(x) % batch_size == 0 for x in batches[-1:])
            assert all(map(len, batches))


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(
    counts=st.lists(st.integers(0, 30), min_size=1, max_size=6).filter(any),
    kind=st.sampled_from(["ratings", "csv", "parquet"]),
    size=st.integers(1, 7),
    split=st.sampled_from(["all", "train", "test"]),
    shuffle=st.sampled_from([0, 4, 1000]),
    skip=st.integers(0, 5),
)
def test_ranks_with_their_own_files_read_each_row_once_and_resume(
    tmp_path_factory, counts, kind, size, split, shuffle, skip
):
    files = write_parts(tmp_path_factory.mktemp("parts"), kind, counts)
    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "BLOCK_BYTES", 700 if kind == "csv" else 100)
        patch.setattr(parquet, "BLOCK_BYTES", 64)
        for rank in range(size):
            selection = Selection(3, split, shuffle=shuffle, rank=rank, size=size, shard_by="files")
            rows = Rows(files, selection)
            users = users_in(rows)
            found += users
            rows.passes = 0
            rows.seek(skip, is_repeated=False)
            assert users_in(rows) == users[3 * skip :]
    numbers = range(1, sum(counts) + 1)
    assert sorted(found) == [
        n for n in numbers if split == "all" or (n % 5 == 0) == (split == "test")
    ]


@pytest.mark.parametrize("kind", ["ratings", "csv", "parquet"])
def test_a_rank_opens_only_its_own_files(tmp_path, kind):
    files = write_parts(tmp_path, kind, [100] * 4)
    rows = Rows(files, Selection(8, rank=1, size=2, shard_by="files"))
    for name in ("part-0", "part-1"):
        (tmp_path / name).unlink()
    # Text is shared by its bytes, and the first file has shorter numbers.
    users = users_in(rows)
    assert set(range(301, 401)) < set(users) <= set(range(201, 401))


def test_a_rank_decodes_only_its_own_row_groups(tmp_path):
    files = write_parts(tmp_path, "parquet", [70])
    blocks = [portion.block for portion in files.share(3, 5)]
    assert users_in(block.parse(np.arange(block.num_rows)) for block in blocks) == [*range(43, 57)]


@pytest.mark.parametrize("kind", ["ratings", "parquet"])
@pytest.mark.parametrize("counts", [[600], [500, 10, 90]])
def test_uneven_files_give_even_shares(tmp_path, kind, counts):
    files = write_parts(tmp_path, kind, counts)
    for rank in range(4):
        rows = Rows(files, Selection(50, rank=rank, size=4, shard_by="files"))
        assert 135 <= len(users_in(rows)) <= 165


def test_resuming_counts_the_pieces_of_cut_lines(tmp_path):
    (tmp_path / "text").write_text("a b c\nd e\nf\n")
    files = text_files(tmp_path / "text", functools.partial(text_blocks, max_words=1))
    rows = Rows(files, Selection(2))
    rows.seek(1, is_repeated=False)
    assert [block["words"].to_pylist() for block in rows] == [[["c"], ["d"], ["e"], ["f"]]]


def test_shuffling_is_seeded_and_new_in_each_epoch(tmp_path):
    path = write_ratings(tmp_path / "ratings", range(100))

    def two_epochs(seed):
        rows = Rows(text_files(path), Selection(8, shuffle=50, seed=seed))
        return users_in(rows), users_in(rows)

    first, second = two_epochs(0)
    assert first != second
    assert sorted(first[:50]) == list(range(50)) != first[:50]
    assert two_epochs(0) == (first, second) != two_epochs(1)


def test_reading_is_lazy(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 6000)
    path = tmp_path / "ratings"
    path.write_text("1,2,3\n" * 40_000 + "broken\n")
    batches = iter(Rows(text_files(path), Selection(1000)))
    assert len(next(batches)) == 1000
    with pytest.raises(ValueError, match="line 40001"):
        list(batches)


def test_a_name_that_looks_like_a_glob(tmp_path):
    first = write_ratings(tmp_path / "day[1].csv", [1])
    second = write_ratings(tmp_path / "day1.csv", [2])
    assert users_in(Rows(text_files([second, str(first)]), Selection(5))) == [2, 1]


def test_files_that_cannot_be_read_are_refused_at_once(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").touch()
    write_ratings(tmp_path / "header", [])
    for name, error, message in [
        ("absent*", FileNotFoundError, "No file matches"),
        ("pipe", ValueError, "not a regular file"),
        ("empty", ValueError, "empty has no data rows"),
        ("header", ValueError, "header has no data rows"),
    ]:
        with pytest.raises(error, match=message):
            data.read_ratings(tmp_path / name, 4, rank=0, size=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "batch_size is 0"),
        ({"split": "valid"}, "split is 'valid'"),
        ({"shuffle": True}, "shuffle is True"),
        ({"rank": 2, "size": 2}, "less than size"),
        ({"shard_by": "groups"}, "shard_by is 'groups'"),
        ({"shard_by": "files", "owner_of": abs}, "Pass one or the other"),
        ({"text_ids": "both"}, "text_ids is 'both'"),
        ({"columns": "abc"}, "columns is 'abc'"),
    ],
)
def test_bad_arguments(tmp_path, arguments, message):
    path = write_ratings(tmp_path / "ratings", [1])
    with pytest.raises(ValueError, match=message):
        data.read_ratings(path, **{"batch_size": 4, "rank": 0, "size": 1, **arguments})


def test_labelled_and_unlabelled_files_do_not_mix(tmp_path):
    fields = ["5"] * 13 + ["abcdef01"] * 26
    (tmp_path / "a").write_text("\t".join(["1", *fields]))
    (tmp_path / "b").write_text("\t".join(fields))
    with pytest.raises(ValueError, match=r"b has the columns integers.*a has label"):
        list(Rows(text_files(tmp_path / "*", criteo_blocks), Selection(4)))


def run_python(code):
    root = str(ROOT)
    return subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)


def test_the_parsers_load_without_tensorflow():
    result = run_python("import sys, keras_sharded_emb.data; print('tensorflow' in sys.modules)")
    assert result.stdout == "False\n"


def batches_of(dataset):
    def plain(tensor):
        return tensor.to_list() if hasattr(tensor, "to_list") else tensor.numpy().tolist()

    return [{name: plain(tensor) for name, tensor in batch.items()} for batch in dataset]


def test_criteo_dataset(tmp_path):
    (tmp_path / "day").write_text("\t".join(["1", *["5"] * 13, *["ffffffff"] * 25, ""]))
    dataset = data.read_criteo(tmp_path / "day", 4)
    specs = {name: (s.dtype.name, s.shape.as_list()) for name, s in dataset.element_spec.items()}
    assert specs == {
        "label": ("float32", [None]),
        "integers": ("float32", [None, 13]),
        "categories": ("int64", [None, 26]),
    }
    assert batches_of(dataset) == [
        {"label": [1], "integers": [[5] * 13], "categories": [[2**32 - 1] * 25 + [-1]]}
    ]


def test_a_pass_ends_when_its_iterator_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 100)

    def reading_threads():
        return {thread for thread in threading.enumerate() if "data reader" in thread.name}

    (tmp_path / "svm").write_text("1 3:0.5\n" * 1000)
    before = reading_threads()
    iterator = iter(data.read_libsvm(tmp_path / "svm", 2))
    next(iterator)
    (thread,) = reading_threads() - before
    del iterator
    thread.join(30)
    assert not thread.is_alive()


def test_ragged_datasets_can_be_read_again(tmp_path):
    (tmp_path / "svm").write_text("1 3:0.5 4:1\n-1\n1 9:2\n")
    dataset = data.read_libsvm(tmp_path / "svm", 2)
    expected = [
        {"label": [1, 0], "ids": [[3, 4], []], "values": [[0.5, 1], []]},
        {"label": [1], "ids": [[9]], "values": [[2]]},
    ]
    assert batches_of(dataset) == batches_of(dataset) == expected


def test_text_and_parquet_datasets(tmp_path):
    (tmp_path / "text").write_text("a é\nb\n", encoding="utf-8")
    words = [[b"a", "é".encode()], [b"b"]]
    assert batches_of(data.read_text(tmp_path / "text", 2)) == [{"words": words}]
    columns = {"words": words, "flag": [True, False], "name": [b"x", b"y\0"], "score": [0.1, 0.2]}
    path = write_parquet(tmp_path / "table", **columns)
    assert batches_of(data.read_parquet(path, 2)) == [columns]


@pytest.mark.parametrize("selection", [{}, {"rank": 1, "size": 3}])
def test_blocks_of_every_type_are_cut_into_the_same_batches(tmp_path, monkeypatch, selection):
    monkeypatch.setattr(parquet, "BLOCK_BYTES", 3000)
    numbers = range(101)
    words = [b"w\0" * (n % 15) for n in numbers]
    columns = {
        "a": list(numbers),
        "b": [-n for n in numbers],
        "flag": [n % 3 == 0 for n in numbers],
        "left": words,
        "right": words[::-1],
        "ids": [[n] * (n % 4) for n in numbers],
        "more_ids": [[-n] * (n % 3) for n in numbers],
        "tags": [words[n : n + n % 3] for n in numbers],
        "pairs": [[n, n / 2] for n in numbers],
        "names": [[word, b""] for word in words],
    }
    types = {"pairs": pa.list_(pa.float64(), 2), "names": pa.list_(pa.binary(), 2)}
    arrays = {name: pa.array(values, types.get(name)) for name, values in columns.items()}
    dataset = data.read_parquet(write_parquet(tmp_path / "table", **arrays), 5, **selection)
    own = numbers[1::3] if selection else numbers
    assert batches_of(dataset) == [
        {name: [values[n] for n in own[start : start + 5]] for name, values in columns.items()}
        for start in range(0, len(own), 5)
    ]
    assert dataset.element_spec["names"].shape.as_list() == [None, 2]
    assert dataset.element_spec["tags"].shape.as_list() == [None, None]


def test_ratings_go_to_the_owner_of_their_user(tmp_path):
    path = write_ratings(tmp_path / "ratings", range(1, 11))

    def users(rank, owner_of):
        dataset = data.read_ratings(path, 3, owner_of=owner_of, split="train", rank=rank, size=3)
        return [batch["user"] for batch in batches_of(dataset)]

    shares = [users(rank, lambda ids: ids // 7) for rank in range(3)]
    assert shares == [[[1, 2, 3], [4, 6]], [[7, 8, 9]], []]
    with pytest.raises(Exception, match="one rank from 0 to 2"):
        users(0, lambda ids: ids)


def test_ratings_with_text_ids(tmp_path):
    path = write_ratings(tmp_path / "ratings", ["007", "7", "é1"])

    def owner_of(ids):
        return [len(user) % 2 for user in ids]

    dataset = data.read_ratings(path, 3, text_ids=True, owner_of=owner_of, rank=1, size=2)
    assert batches_of(dataset) == [{"user": [b"007", b"7"], "item": [b"7"] * 2, "rating": [1, 1]}]


def test_the_checksum_covers_both_ends_of_a_large_file(tmp_path, monkeypatch):
    monkeypatch.setattr("keras_sharded_emb.data.rows.SAMPLED_BYTES", 8)
    path = tmp_path / "words.txt"

    def contents(text):
        path.write_text(text)
        return Rows(TextFiles([path], read_file), Selection(1)).contents

    read_file = functools.partial(text_blocks, max_words=None, max_line_length=99)
    texts = ["a b c d e f\n", "z b c d e f\n", "a b c d e z\n"]
    assert len(set(map(contents, texts))) == 3
