"""Which rows a rank gets, from text and from Parquet, and the datasets that carry them."""

import functools
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.paths import ROOT

from keras_sharded_emb import data
from keras_sharded_emb.data import lines, parquet
from keras_sharded_emb.data.criteo import criteo_blocks
from keras_sharded_emb.data.parquet import parquet_blocks
from keras_sharded_emb.data.ratings import ratings_blocks
from keras_sharded_emb.data.rows import Rows, Selection


def write_ratings(path, users):
    path.write_text("user,item,rating\n" + "".join(f"{user},7,1\n\n" for user in users))
    return path


def write_parquet(path, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=7)
    return path


def users_in(rows):
    return [user for batch in rows for user in batch["user"].to_pylist()]


def parquet_examples(path, **arguments):
    rows = Rows(path, functools.partial(parquet_blocks, **arguments), Selection(2))
    return [example for batch in rows for example in batch.to_pylist()]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    counts=st.lists(st.integers(0, 30), min_size=1, max_size=3).filter(any),
    as_text=st.booleans(),
    size=st.integers(1, 4),
    batch_size=st.integers(1, 9),
    split=st.sampled_from(["all", "train", "test"]),
    shuffle=st.sampled_from([0, 4, 1000]),
)
def test_each_row_goes_to_one_rank(
    tmp_path_factory, counts, as_text, size, batch_size, split, shuffle
):
    folder, numbers = tmp_path_factory.mktemp("parts"), np.arange(1, sum(counts) + 1)
    for index, users in enumerate(np.split(numbers, np.cumsum(counts)[:-1])):
        if as_text:
            write_ratings(folder / f"part-{index}", users)
        else:
            write_parquet(folder / f"part-{index}", user=users)
    wanted = [n for n in numbers if split == "all" or (n % 5 == 0) == (split == "test")]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "BLOCK_LENGTH", 50)
        patch.setattr(parquet, "BLOCK_ROWS", 6)
        for rank in range(size):
            selection = Selection(batch_size, split, shuffle=shuffle, rank=rank, size=size)
            read_file = ratings_blocks if as_text else parquet_blocks
            batches = list(Rows(folder / "part-*", read_file, selection))
            users = users_in(batches)
            assert (sorted(users) if shuffle else users) == wanted[rank::size]
            assert all(len(batch) == batch_size for batch in batches[:-1])
            assert all(0 < len(batch) <= batch_size for batch in batches[-1:])


def test_shuffling_is_seeded_and_new_in_each_epoch(tmp_path):
    path = write_ratings(tmp_path / "ratings", range(100))

    def two_epochs(seed):
        rows = Rows(path, ratings_blocks, Selection(8, shuffle=50, seed=seed))
        return users_in(rows), users_in(rows)

    first, second = two_epochs(0)
    assert first != second
    assert sorted(first[:50]) == list(range(50)) != first[:50]
    assert two_epochs(0) == (first, second) != two_epochs(1)


def test_reading_is_lazy(tmp_path):
    path = tmp_path / "ratings"
    path.write_text("1,2,3\n" * 400_000 + "broken\n")
    batches = iter(Rows(path, ratings_blocks, Selection(1000)))
    assert len(next(batches)) == 1000
    with pytest.raises(ValueError, match="line 400001"):
        list(batches)


def test_a_name_that_looks_like_a_glob(tmp_path):
    first = write_ratings(tmp_path / "day[1].csv", [1])
    second = write_ratings(tmp_path / "day1.csv", [2])
    assert users_in(Rows([second, str(first)], ratings_blocks, Selection(5))) == [2, 1]


def test_files_that_cannot_be_read_are_refused_at_once(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").touch()
    write_ratings(tmp_path / "header", [])
    for name, error, message in [
        ("absent*", FileNotFoundError, "No file matches"),
        ("", IsADirectoryError, "Name its files with a glob"),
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
        list(Rows(tmp_path / "*", criteo_blocks, Selection(4)))


def test_parquet_types(tmp_path):
    path = write_parquet(
        tmp_path / "table",
        small=pa.array([1, 2, 3], pa.uint8()),
        bags=pa.array([[2**62, -1], None, []], pa.large_list(pa.int64())),
        pairs=pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
        names=pa.array(["a", "é", "a"]).dictionary_encode(),
        score=[0.1, None, 2.0],
        flag=[True, False, True],
    )
    examples = parquet_examples(path, defaults={"score": -1})
    assert {name: [example[name] for example in examples] for name in examples[0]} == {
        "small": [1, 2, 3],
        "bags": [[2**62, -1], [], []],
        "pairs": [[1, 2], [3, 4], [5, 6]],
        "names": [b"a", "é".encode(), b"a"],
        "score": [0.1, -1, 2],
        "flag": [True, False, True],
    }
    assert parquet_examples(path, columns=["small"]) == [{"small": n} for n in (1, 2, 3)]


@pytest.mark.parametrize(
    ("column", "arguments", "message"),
    [
        ([1] * 8 + [None], {}, "row 9: column 'x' has a null"),
        ([[1, 2], [], [3, None]], {}, "row 3: column 'x' has a null"),
        (pa.array([1, 2**63], pa.uint64()), {}, "row 2: column 'x' does not fit in int64"),
        ([[[1]]], {}, "column 'x' has the type list"),
        ([1], {"columns": ["y"]}, "no single column 'y'"),
        ([1], {"defaults": {"y": 0}}, "no single column 'y'"),
        ([1, None], {"defaults": {"x": 0.5}}, "row 2: column 'x' .* 0.5"),
    ],
)
def test_bad_parquet_columns_are_named(tmp_path, monkeypatch, column, arguments, message):
    monkeypatch.setattr(parquet, "BLOCK_ROWS", 4)
    with pytest.raises(ValueError, match=f"table.*{message}"):
        parquet_examples(write_parquet(tmp_path / "table", x=column), **arguments)


def test_a_cut_parquet_file_is_named(tmp_path):
    path = write_parquet(tmp_path / "table", x=[1, 2, 3])
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ValueError, match="table.*not a whole Parquet file"):
        parquet_examples(path)


def run_python(code):
    root = str(ROOT)
    return subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)


def test_the_parsers_load_without_tensorflow():
    result = run_python("import sys, keras_sharded_emb.data; print('tensorflow' in sys.modules)")
    assert result.stdout == "False\n"


def test_missing_pyarrow_is_explained():
    result = run_python("import sys; sys.modules['pyarrow'] = None; import keras_sharded_emb.data")
    assert 'pip install "keras_sharded_emb[data]"' in result.stderr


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


def test_ratings_go_to_the_owner_of_their_user(tmp_path):
    path = write_ratings(tmp_path / "ratings", range(1, 11))

    def users(rank, owner_of):
        dataset = data.read_ratings(path, 3, owner_of=owner_of, split="train", rank=rank, size=3)
        return [batch["user"] for batch in batches_of(dataset)]

    shares = [users(rank, lambda ids: ids // 7) for rank in range(3)]
    assert shares == [[[1, 2, 3], [4, 6]], [[7, 8, 9]], []]
    with pytest.raises(Exception, match="one rank from 0 to 2"):
        users(0, lambda ids: ids)
