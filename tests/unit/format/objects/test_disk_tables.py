"""A table on disk goes to a bucket a window of its file at a time."""

import numpy as np
from support.checkpoint_models import plain_model
from support.reference import close

import keras_sharded_emb as kse
from keras_sharded_emb.embedding.tables.disk import scan


def test_a_save_and_an_export_of_many_windows_come_back(proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "MIN_WINDOW_BYTES", 128 << 10)
    random = np.random.default_rng(0)
    keys = random.integers(2**62, size=10_000)
    rows = random.random((len(keys), 16), np.float32)
    layer = kse.DynamicEmbedding(16, disk=kse.Disk(tmp_path / "scratch", 50_000), name="items")
    for part in np.split(np.arange(len(keys)), 10):
        layer.write_rows(keys[part], rows[part])
    kse.save(plain_model(layer), f"{proxy.root}/saved")
    kse.export(plain_model(layer), f"{proxy.root}/export")

    in_memory = kse.DynamicEmbedding(16, name="items")
    kse.restore(plain_model(in_memory), f"{proxy.root}/saved")
    close(in_memory.read_rows(keys), rows, 0)
    close(kse.Predictor(f"{proxy.root}/export").predict(keys), rows, 0)
