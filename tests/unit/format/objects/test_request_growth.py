"""What a restore fetches does not grow with the ranks, nor a save's requests with the saves."""

import collections
import functools

import keras
import numpy as np
import pytest
from support.checkpoint_models import plain_model
from support.dump_builders import random_rows, write_dump
from support.threads import as_ranks, assert_passes_as_ranks

import keras_sharded_emb as kse
from keras_sharded_emb.cli.main import main
from keras_sharded_emb.format.dump.errors import DumpError
from keras_sharded_emb.format.dump.folders import step_folder
from keras_sharded_emb.format.locations import locate
from keras_sharded_emb.format.storage import series
from keras_sharded_emb.format.storage.bucket.saves import BucketSavePath
from keras_sharded_emb.format.storage.choice import storage_at

IDS = np.arange(3000)
ROWS = np.random.default_rng(0).normal(size=(len(IDS), 16)).astype(np.float32)
TABLES = {
    "mod": functools.partial(kse.ShardedEmbedding, len(IDS)),
    "div": functools.partial(kse.ShardedEmbedding, len(IDS), partition="div"),
    "dynamic": kse.DynamicEmbedding,
    "strings": functools.partial(kse.DynamicEmbedding, key_dtype="string"),
}


def new_model(kind):
    table = TABLES[kind](output_dim=16, name="items", seed=1)
    keys = np.array([f"key {id}" for id in IDS]) if kind == "strings" else IDS
    inputs = keras.Input((), dtype="string" if kind == "strings" else "int64", name="ids")
    return keras.Model(inputs, table(inputs), name="model"), table, keys


@pytest.fixture
def fetched(monkeypatch):
    """The bytes of rows that each rank has asked for. Each has a save object of its own."""
    sizes = collections.defaultdict(list)
    open_parts = BucketSavePath.parts

    def parts(path):
        opened = open_parts(path)
        read = opened.read

        def counting_read(start, stop):
            sizes[path.save].append(stop - start)
            return read(start, stop)

        opened.read = counting_read
        return opened

    monkeypatch.setattr(BucketSavePath, "parts", parts)
    return sizes


@pytest.mark.parametrize(
    ("kind", "saving", "restoring"),
    [("mod", 2, 3), ("mod", 2, 2), ("div", 3, 2), ("dynamic", 2, 5), ("strings", 1, 3)],
)
def test_each_rank_fetches_its_share(proxy, monkeypatch, fetched, kind, saving, restoring):
    # The parts end inside checksums' blocks, and take several exchanges.
    monkeypatch.setattr("keras_sharded_emb.format.dump.manifest.BLOCK_BYTES", 1 << 16)
    monkeypatch.setattr("keras_sharded_emb.format.dump.arrays.CHUNK_BYTES", 1 << 15)
    expected = ROWS.copy()
    expected[::7] += 1

    def save():
        model, table, keys = new_model(kind)
        table.write_rows(keys, ROWS)
        kse.save(model, proxy.root)
        table.write_rows(keys[::7], expected[::7])
        kse.save(model, proxy.root, incremental=True)

    def restore():
        model, table, keys = new_model(kind)
        kse.restore(model, proxy.root)
        np.testing.assert_array_equal(table.read_rows(keys), expected)

    assert_passes_as_ranks(saving, save)
    stored = sum(size for key, size in proxy.received.items() if ".npy" in key)
    fetched.clear()
    assert_passes_as_ranks(restoring, restore)
    assert sum(size for key, size in proxy.sent.items() if ".npy" in key) < 1.05 * stored
    assert len(fetched) == restoring
    assert max(map(sum, fetched.values())) < 1.25 * stored / restoring


@pytest.mark.parametrize(("flips", "error"), [(1, OSError), (99, DumpError)])
def test_a_bit_that_flips_in_one_ranks_part_of_a_block_stops_all(proxy, flips, error):
    saved = write_dump(proxy.root, {"items": ("mod", random_rows(IDS.tolist(), 16))}, shards=1)
    (file,) = saved.files()
    faults = iter(["flip"] * flips)
    proxy.choose = lambda x: next(faults, None) if x.key.endswith(file.name) else None

    def restore():
        model, table, keys = new_model("mod")
        with pytest.raises(error, match=file.name):
            kse.restore(model, proxy.root, tables=["items"])
        with pytest.raises(ValueError, match="mix of old and saved rows"):
            table.read_rows(keys)

    assert_passes_as_ranks(3, restore)


def test_a_request_that_is_refused_to_one_rank_stops_all(proxy):
    saved = write_dump(proxy.root, {"items": ("hash", random_rows(IDS.tolist(), 16))}, shards=3)
    last = list(saved.files())[-1]
    proxy.choose = lambda x: "deny" if x.key.endswith(last.name) else None
    errors = as_ranks(3, lambda: kse.restore(new_model("dynamic")[0], proxy.root, tables=["items"]))
    assert all(isinstance(error, OSError) and "AccessDenied" in str(error) for error in errors)


def requests_by_epoch(proxy, keep, epochs):
    run = locate(proxy.root) / str(keep)
    model = kse.distribute(plain_model(kse.ShardedEmbedding(4, 1, seed=0)))
    model.compile("sgd", "mse")
    totals = []
    callbacks = [
        kse.Checkpoint(str(run), keep=keep, incremental=True),
        # Each epoch is the best so far. It comes later, so every save is written a second time.
        keras.callbacks.EarlyStopping("loss", restore_best_weights=True),
        keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: totals.append(proxy.faults[None])),
    ]
    model.fit(np.arange(4), np.ones((4, 1)), epochs=epochs, verbose=0, callbacks=callbacks)
    saves = [folder for folder in run.iterdir() if (folder / "manifest.json").is_file()]
    assert len(saves) == 2 * (keep or epochs) - 1
    assert all(main(["verify", str(folder)]) == 0 for folder in saves)
    return np.diff(totals).tolist()


def test_every_save_of_a_run_that_keeps_all_takes_as_many_requests(proxy):
    assert len(set(requests_by_epoch(proxy, None, 7)[3:])) == 1


def test_keeping_more_saves_takes_no_more_requests(proxy):
    assert requests_by_epoch(proxy, 6, 10)[-1] <= requests_by_epoch(proxy, 4, 8)[-1]


def test_finding_the_newest_save_asks_for_no_other(proxy):
    run = locate(proxy.root)
    requests = []
    for step in range(1, 6):
        saved = write_dump(step_folder(run, step), {"items": ("mod", random_rows(range(2)))})
        proxy.faults.clear()
        with storage_at(run).open_dump() as folder:
            assert folder.save.marker.id == saved.id
        requests.append(proxy.faults[None])
    assert len(set(requests)) == 1
    for step in (4, 5):
        series.set_aside(run, step, None)
    assert series.saved_steps(run, newest=2) == [2, 3]


def test_a_best_save_that_was_undone_outlasts_later_ones(proxy):
    best = locate(proxy.root) / "best"
    for seed in range(3):
        write_dump(best, {"items": ("mod", random_rows(range(2), seed=seed))})
        if seed == 0:
            series.undo_best(best, 0)
    (undone,) = (url for url in best.parent.iterdir() if url != best)
    assert main(["verify", str(undone)]) == 0
