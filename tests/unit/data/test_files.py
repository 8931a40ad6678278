"""Every reader gets all the files of a glob or a folder, and names a file of another format."""

import glob
import gzip
import io
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from keras_sharded_emb import data
from keras_sharded_emb.data.files import find_files

READERS = ["criteo", "ratings", "libsvm", "text", "csv", "jsonl", "parquet"]


def read(reader, files):
    return getattr(data, f"read_{reader}")(files, 1000, rank=0, size=1)


def write_users(reader, path, users):
    path.parent.mkdir(parents=True, exist_ok=True)
    if reader == "parquet":
        pq.write_table(pa.table({"user": users}), path)
    else:
        path.write_text("user,item,rating\n" + "".join(f"{user},1,1\n" for user in users))


@pytest.mark.parametrize("reader", ["ratings", "csv", "parquet"])
def test_a_glob_reads_its_files_and_its_folders(tmp_path, reader):
    logs = tmp_path / "logs"
    write_users(reader, logs / "a.data", range(10))
    write_users(reader, logs / "b.data" / "part-0", range(10, 50))
    write_users(reader, logs / "b.data" / "part-1", range(50, 100))
    write_users(reader, logs / "b.data" / "_temporary" / "part-2", [-1])
    (logs / "b.data" / "_SUCCESS").write_text('{"committer": "magic"}')
    (logs / "b.data" / ".part-0.crc").write_bytes(b"crc\0")
    for pattern in ("", "*", "*.data", "**", "**/*"):
        (batch,) = read(reader, logs / pattern)
        assert batch["user"].numpy().tolist() == list(range(100)), pattern


def test_an_empty_path_is_not_the_current_folder():
    with pytest.raises(ValueError, match="A path is empty"):
        read("text", "")


def test_a_link_to_a_missing_file_is_not_passed_over(tmp_path):
    write_users("parquet", tmp_path / "part-0", [1])
    (tmp_path / "part-1").symlink_to(tmp_path / "absent")
    for files in (tmp_path, tmp_path / "*", tmp_path / "*" / "*.parquet"):
        with pytest.raises(FileNotFoundError, match="part-1 is a link to a missing file"):
            read("parquet", files)


def test_a_folder_that_cannot_be_listed_is_not_passed_over(tmp_path, monkeypatch):
    for day in ("open", "closed"):
        write_users("csv", tmp_path / day / "a.csv", [1])

    # Permissions would not stop root.
    def refusing(list_folder):
        def listed(path):
            if os.fspath(path).endswith("closed"):
                raise PermissionError(13, "Permission denied", os.fspath(path))
            return list_folder(path)

        return listed

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refusing(os.scandir))
        patch.setattr(Path, "iterdir", refusing(Path.iterdir))
        for pattern in ("", "*", "*/*.csv", "**/*.csv"):
            with pytest.raises(PermissionError, match="closed"):
                read("csv", tmp_path / pattern)


@pytest.mark.parametrize(
    "pattern",
    ["*.csv", "./?.csv", "*/a.csv", "**/*.csv", "d/**/[ab].csv", "d/../*.csv", ".*", "*/*/*"],
)
def test_a_glob_matches_the_files_that_pythons_does(tmp_path, monkeypatch, pattern):
    for name in ("a.csv", "B.CSV", ".a.csv", "d/a.csv", "d-2/a.csv", "d/e/b.csv", "d/.f/a.csv"):
        write_users("csv", tmp_path / name, [1])
    monkeypatch.chdir(tmp_path)
    for spelling in (pattern, f"{tmp_path}/{pattern}"):
        assert find_files(spelling) == list(map(Path, sorted(glob.glob(spelling, recursive=True))))


def test_a_spark_streams_unfinished_batch_is_left_out(tmp_path):
    for name, users in {"a b": [1], "failed": [2], "retried": [2]}.items():
        write_users("parquet", tmp_path / "day=1" / name, users)
    log = tmp_path / "_spark_metadata"
    log.mkdir()
    for batch, name in {"9.compact": "a%20b", "10": "retried", ".11.tmp": "failed"}.items():
        entry = {"path": f"hdfs://cluster/clicks/day=1/{name}", "action": "add"}
        (log / batch).write_text("v1\n" + json.dumps(entry))
    (rows,) = read("parquet", tmp_path)
    assert rows["user"].numpy().tolist() == [1, 2]
    (log / "11").write_text('v1\n{"path": "hdfs:')
    with pytest.raises(ValueError, match="11, which lists a Spark stream's files, is damaged"):
        read("parquet", tmp_path)


def saved(write):
    stream = io.BytesIO()
    write(pa.table({"user": [1, 2]}), stream)
    return stream.getvalue()


def write_stream(table, sink):
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)


REVIEWS = [{"user": 1, "item": 2, "rating": 3}] * 3
JSON_LINES = "".join(json.dumps(review) + "\n" for review in REVIEWS)
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
OTHER_FORMATS = [
    ("JSON Lines. Use read_jsonl", JSON_LINES.encode()),
    ("JSON Lines. Use read_jsonl", JSON_LINES.encode("utf-8-sig")),
    ("JSON Lines. Use read_jsonl", JSON_LINES.encode("utf-16")),
    ("JSON Lines", "\n".join(map(repr, REVIEWS)).encode()),
    ("JSON Lines", b"[1, 2, 3]\n[4, 5, 6]\n"),
    ("JSON", json.dumps(REVIEWS, indent=2).encode()),
    ("ORC", saved(pyarrow.orc.write_table)),
    ("Feather", saved(pyarrow.feather.write_feather)),
    ("Arrow IPC stream", saved(write_stream)),
    ("NumPy", saved(lambda table, sink: np.save(sink, table["user"]))),
    ("pickle", pickle.dumps(REVIEWS)),
    ("Git LFS pointer", POINTER.encode()),
    ("HTML", b"<!DOCTYPE html>\n<title>Sign in</title>\n"),
]


@pytest.mark.parametrize(("name", "content"), OTHER_FORMATS, ids=[x for x, _ in OTHER_FORMATS])
def test_another_format_is_named(tmp_path, name, content):
    (tmp_path / "plain").write_bytes(content)
    (tmp_path / "packed").write_bytes(gzip.compress(content))
    for reader in set(READERS) - ({"jsonl"} if name == "JSON Lines. Use read_jsonl" else set()):
        with pytest.raises(ValueError, match=f"plain(, line 1)?: this is .*{name}"):
            read(reader, tmp_path / "plain")
    with pytest.raises(ValueError, match=f"packed, line 1: this is .*{name}"):
        read("csv", tmp_path / "packed")


def test_text_is_not_called_damaged_parquet(tmp_path):
    write_users("csv", tmp_path / "table", [1])
    with pytest.raises(ValueError, match="this is text, not Parquet. Use read_csv"):
        read("parquet", tmp_path / "table")


@pytest.mark.parametrize("name", ["ORCID", "PAR1", "[id]", "{id}", "version"])
def test_a_header_may_start_as_another_format_does(tmp_path, name):
    (tmp_path / "table").write_text(f"{name},[n]\n1,2\n")
    (batch,) = read("csv", tmp_path / "table")
    assert batch[name].numpy().tolist() == [1]
