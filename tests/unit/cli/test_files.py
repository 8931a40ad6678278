"""inspect, verify, reshard and convert, as a user runs them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from support.dump_builders import all_rows, as_lists, random_rows, write_dump
from support.fixtures import stored

import keras_sharded_emb as kse
from keras_sharded_emb.cli.main import main
from keras_sharded_emb.format.dump.reader import Dump

TABLES = {
    "../films/é.v1": ("mod", random_rows(range(11))),
    "users\x1b[2J": ("hash", random_rows([5, -9, 2**50])),
}
FIXED, DYNAMIC = TABLES


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    arrays = {"bias": np.arange(3.0)}
    write_dump("saved", TABLES, optimizer="Adagrad", slots=["accumulator"], arrays=arrays)

    def run(*arguments):
        status = main(arguments)
        captured = capsys.readouterr()
        return status, json.loads(captured.out) if "--json" in arguments else "".join(captured)

    return run


def test_inspect_lists_tables_and_keeps_names_as_text(run):
    status, report = run("inspect", "saved", "--json")
    tables = [
        (table["name"], table["dynamic"], table["rows"], table["width"])
        for table in report["tables"]
    ]
    assert (status, report["format"]) == (0, "checkpoint")
    assert tables == [(FIXED, False, 11, 3), (DYNAMIC, True, 3, 3)]
    status, text = run("inspect", "saved")
    assert FIXED in text and "Adagrad: accumulator" in text and "\x1b" not in text


def test_verify_names_every_damaged_file_and_convert_does_not_hide_it(run, tmp_path):
    assert run("verify", "saved") == (0, "saved: no damage found.\n")
    altered, missing = sorted((tmp_path / "saved").glob("*.npy"))[:2]
    altered.write_bytes(altered.read_bytes()[:-4] + b"oops")
    status, text = run("convert", "saved", "out")
    assert status == 1 and altered.name in text and not (tmp_path / "out").exists()
    missing.unlink()
    status, report = run("verify", "saved", "--json")
    assert (status, report["ok"]) == (1, False)
    assert altered.name in report["problems"][0] and missing.name in report["problems"][1]


@pytest.mark.parametrize("lost", ["export.json", "saved_model.pb", "variables", "shards"])
def test_verify_misses_no_part_of_an_export(run, lost):
    shutil.copytree(stored("export_v1"), "export")
    assert run("verify", "export")[0] == 0
    Path("export", lost).rename("elsewhere")
    status, text = run("verify", "export")
    assert status == 1 and lost in text


@pytest.mark.parametrize("destination", ["saved", "other"])
def test_reshard_keeps_the_whole_checkpoint(run, destination):
    assert run("reshard", "saved", destination, "--shards", "3", "--partition", "div")[0] == 0
    dump = Dump(destination)
    pieces = dump.manifest.tables[FIXED].pieces
    assert [piece.ids for piece in pieces] == [range(4), range(4, 8), range(8, 11)]
    assert dump.manifest.kind == "checkpoint" and dump.read_arrays()["bias"].tolist() == [0, 1, 2]
    for name, (_, rows) in TABLES.items():
        assert all_rows(dump.tables[name], "accumulator") == as_lists(rows, 2)


def test_convert_chooses_renames_and_reports_size_and_error(run):
    options = ["--table", FIXED, "--rename", FIXED, "films", "--dtype", "int8", "--rows-only"]
    status, report = run("convert", "saved", "small", *options, "--json")
    (table,) = report["tables"]
    assert (status, table["name"], list(table["columns"])) == (0, "films", ["rows", "scale"])
    assert 0 < table["error"]["max"] < 0.02 and report["bytes"] < report["source_bytes"]
    assert 'Error in "films"' in run("inspect", "small")[1]


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["inspect", "absent"], "does not exist"),
        (["verify", "."], "is not a checkpoint"),
        (["inspect", "saved/manifest.json"], "Give its folder"),
        (["convert", "saved", "saved", "--rows-only"], "would lose part"),
        (["convert", "saved", "saved", "--to", "sok"], "Refusing to replace"),
        (["convert", "saved", "saved/inner"], "inside"),
        (["convert", "saved", "out", "--table", "nope"], 'no table "nope"'),
        (["convert", "saved", "out", "--rename", FIXED, DYNAMIC], "Two tables"),
        (["convert", "saved", "out", "--to", "hps", "--dtype", "int8"], "only with --to dump"),
    ],
)
def test_mistakes_exit_with_1_and_change_nothing(run, tmp_path, arguments, message):
    before = sorted(tmp_path.rglob("*"))
    status, text = run(*arguments)
    assert status == 1 and message in text
    status, report = run(*arguments, "--json")
    assert status == 1 and message in report["problems"][0]
    assert sorted(tmp_path.rglob("*")) == before


def test_long_work_shows_progress(run, monkeypatch):
    monkeypatch.setattr("keras_sharded_emb.cli.files.QUIET_SECONDS", 0)
    monkeypatch.setattr("keras_sharded_emb.cli.files.LOG_SECONDS", 0)
    assert "Writing: 100%" in run("convert", "saved", "out")[1]
    assert "Verifying: 100%" in run("verify", "out")[1]


def test_no_command_imports_tensorflow(run):
    script = """
import sys
import keras_sharded_emb as kse
from keras_sharded_emb.cli.main import main
for line in ["convert saved s --to sok", "convert s h --to hps", "reshard h d --shards 2"]:
    assert main(line.split()) == 0
for name in "shd":
    assert main(["inspect", name]) == main(["verify", name]) == 0
assert not {"tensorflow", "keras", "horovod"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_new_process_converts_bfloat16_without_tensorflow(tmp_path, on_disk):
    """A table on disk that was never written has no file of rows to name the type."""
    disk = kse.Disk(tmp_path / "disk", 2**20) if on_disk else None
    table = kse.ShardedEmbedding(20, 3, storage_dtype="bfloat16", disk=disk, name="items")
    kse.save(keras.Sequential([keras.Input((), dtype="int64"), table]), tmp_path / "save")
    words = ["convert", "--to", "npy", tmp_path / "save", tmp_path / "out"]
    subprocess.run([sys.executable, "-m", "keras_sharded_emb", *words], check=True)
    found = np.load(tmp_path / "out" / "items.rows.npy")
    np.testing.assert_array_equal(found, table.read_rows(np.arange(20)))
