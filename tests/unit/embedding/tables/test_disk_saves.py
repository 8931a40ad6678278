"""Saves and exports read a table's file in order, and give the rows that a table in memory has."""

import os
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.checkpoint_models import plain_model
from support.reference import close
from support.storage import (
    assert_same_bits,
    bits_of,
    counts_of,
    files_under,
    skewed,
    small_disk,
    two_tables,
)

import keras_sharded_emb as kse
from keras_sharded_emb.embedding.tables.disk import scan
from keras_sharded_emb.format.dump import arrays, sorting
from keras_sharded_emb.format.dump.reader import Dump
from keras_sharded_emb.saving.checkpoint import table_save

ROWS = 40_000
WIDTH = 8


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    """Gives small tables several windows, each of several chunks."""
    monkeypatch.setattr(scan, "MIN_WINDOW_BYTES", 128 << 10)
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 32 << 10)
    monkeypatch.setattr(sorting, "RUN_KEYS", 8192)


def scattered_table(folder, kind):
    """Returns a table whose rows were written and rewritten in random order, its keys and rows."""
    random = np.random.default_rng(0)
    options = {"disk": kse.Disk(folder / "scratch", 50_000), "name": "items"}
    keys = np.arange(ROWS)
    if kind == "fixed":
        layer = kse.ShardedEmbedding(ROWS, WIDTH, **options)
    elif kind == "hashed":
        layer = kse.ShardedEmbedding(10**10, WIDTH, **options)
        keys = keys * 249_989
    elif kind == "dynamic":
        layer = kse.DynamicEmbedding(WIDTH, **options)
        keys = random.integers(-(2**63), 2**63 - 1, ROWS)
    else:
        layer = kse.DynamicEmbedding(WIDTH, key_dtype="string", **options)
        keys = np.array(["key" * (key % 3) + str(key) for key in keys], object)
    rows = np.zeros((ROWS, WIDTH), np.float32)
    for chosen in np.split(np.concatenate([random.permutation(ROWS)] * 2)[: ROWS * 3 // 2], 40):
        rows[chosen] = random.random((len(chosen), WIDTH), np.float32)
        layer.write_rows(keys[chosen], rows[chosen])
    return layer, keys, rows


def model_of(layer):
    keys = keras.Input((), dtype="string" if layer.local_table.has_string_keys else "int64")
    return keras.Model(keys, layer(keys))


def files_read_by(layer, work):
    """Returns how many times over `work` reads the table's file."""
    before = layer.local_table.disk_counts()
    work()
    return (layer.local_table.disk_counts().bytes_read - before.bytes_read) / before.file_bytes


@pytest.mark.parametrize("kind", ["fixed", "hashed", "dynamic", "strings"])
def test_a_save_and_an_export_read_the_file_once(tmp_path, kind):
    layer, keys, rows = scattered_table(tmp_path, kind)
    model = model_of(layer)
    assert 0.5 < files_read_by(layer, lambda: kse.save(model, tmp_path / "saved")) <= 1
    assert 0.5 < files_read_by(layer, lambda: kse.export(model, tmp_path / "export")) <= 1
    assert len(files_under(tmp_path / "scratch")) == 1

    exported = Dump(tmp_path / "export/shards").tables["items"].table
    assert [piece.size for piece in exported.pieces] == [ROWS]
    close(kse.Predictor(tmp_path / "export").predict(keys), rows, 0)
    assert Dump(tmp_path / "saved").tables["items"].count_stored_rows() == ROWS
    layer.write_rows(keys[::7], np.zeros_like(rows[::7]))
    kse.restore(model, tmp_path / "saved")
    close(layer.read_rows(keys), rows, 0)


def test_an_increment_reads_its_rows_or_the_file_whichever_is_less(tmp_path):
    layer, keys, rows = scattered_table(tmp_path, "dynamic")
    model = model_of(layer)
    kse.save(model, tmp_path / "saved")
    for step, most_read in ((1000, 0.05), (2, 1)):
        rows[::step] += 1
        layer.write_rows(keys[::step], rows[::step])
        read = files_read_by(layer, lambda: kse.save(model, tmp_path / "saved", incremental=True))
        assert read <= most_read
        saved = Dump(tmp_path / "saved").tables["items"]
        assert [piece.size for piece in saved.table.increments[-1]] == [ROWS // step]
        close(saved.read(keys), rows, 0)


@pytest.mark.parametrize("has_room", [True, False])
def test_an_export_in_int8_is_the_same_with_and_without_room_to_sort(
    tmp_path, monkeypatch, has_room
):
    layer, keys, rows = scattered_table(tmp_path, "dynamic")
    if not has_room:
        monkeypatch.setattr(table_save, "free_bytes", lambda disk: 1000)
    model = plain_model(layer)
    read = files_read_by(layer, lambda: kse.export(model, tmp_path / "export", dtype="int8"))
    assert (read <= 1) == has_room
    scale = rows.max(axis=1, keepdims=True) / 127
    close(kse.Predictor(tmp_path / "export").predict(keys), np.rint(rows / scale) * scale, 0)


def test_a_save_reports_a_file_that_has_lost_data(tmp_path):
    layer, keys, _ = scattered_table(tmp_path, "fixed")
    # A lookup waits for the writes under way, which would make the file long again.
    layer(keys)
    os.ftruncate(*files_under(tmp_path), 0)
    with pytest.raises(tf.errors.DataLossError, match="could not read them there"):
        kse.save(plain_model(layer), tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_a_background_save_has_its_moment_though_steps_move_rows_between_windows(
    tmp_path, monkeypatch
):
    evicting = {"capacity": 2500}
    model = two_tables(dynamic=evicting, disk=small_disk(tmp_path))
    model.train_on_batch(*skewed(60))
    expected = bits_of(model)
    loaded = threading.Semaphore(0)
    trained = threading.Semaphore(0)
    load = scan.FileScan.load

    def load_and_wait_for_steps(self, index):
        addresses = load(self, index)
        loaded.release()
        assert trained.acquire(timeout=60)
        return addresses

    windows = sum(-(-counts_of(model, x).file_bytes // (128 << 10)) for x in ("items", "users"))
    assert windows > 8
    with monkeypatch.context() as patches:
        patches.setattr(scan.FileScan, "load", load_and_wait_for_steps)
        saving = kse.save(model, tmp_path / "saved", background=True)
        for seed in range(windows):
            assert loaded.acquire(timeout=60)
            model.train_on_batch(*skewed(8, 1 + seed))
            trained.release()
        saving.wait()
    in_memory = two_tables(dynamic=evicting)
    kse.restore(in_memory, tmp_path / "saved")
    assert_same_bits(in_memory, expected)

    kse.save(model, tmp_path / "saved", incremental=True)
    kse.restore(in_memory, tmp_path / "saved")
    assert_same_bits(in_memory, model)
