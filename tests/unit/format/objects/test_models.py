"""Saving, resuming, exporting and reading data, each with a URL in place of a path."""

import gzip
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from support import server
from support.checkpoint_models import batch, build, plain_model, state_of, train

import keras_sharded_emb as kse
from keras_sharded_emb.cli.main import main
from keras_sharded_emb.format.dump.errors import DumpError
from keras_sharded_emb.format.dump.parsing import read_manifest
from keras_sharded_emb.format.locations import locate
from keras_sharded_emb.format.storage.bucket import leases
from keras_sharded_emb.format.storage.choice import storage_at
from keras_sharded_emb.format.storage.series import Pruner, discard_save, saved_steps


def row_bytes(counter):
    total = sum(size for key, size in counter.items() if ".npy" in key)
    counter.clear()
    return total


def test_a_model_comes_back_and_nothing_is_local(proxy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, _ = build(rows=5000)
    with pytest.raises(FileNotFoundError, match=f"{proxy.root}: it does not exist"):
        kse.restore(model, proxy.root)
    train(model, range(2))
    kse.save(model, proxy.root)
    whole = row_bytes(proxy.received)
    train(model, range(2, 4))
    saving, state = kse.save(model, proxy.root, incremental=True, background=True), state_of(model)
    train(model, [4])
    saving.wait()
    assert row_bytes(proxy.received) < whole / 3
    assert state_of(kse.load_model(proxy.root)) == state
    row_bytes(proxy.sent)
    kse.restore(model, proxy.root, tables=["tags"])
    assert 0 < row_bytes(proxy.sent) < 1000

    # The history of steps is read before anything changes, and the rows after that.
    with storage_at(proxy.root).open_dump() as folder:
        arrays = tuple(file.name for file in read_manifest(folder).arrays.values())
    proxy.choose = lambda x: (
        "deny" if x.key.endswith(".npy") and not x.key.endswith(arrays) else None
    )
    with pytest.raises(OSError, match="AccessDenied"):
        kse.restore(model, proxy.root, tables=["tags"])
    proxy.choose = lambda _: None
    with pytest.raises(ValueError, match="a restore failed"):
        kse.save(model, proxy.root)
    kse.restore(model, proxy.root)
    assert state_of(model) == state
    kse.save(model, proxy.root)
    discard_save(locate(proxy.root))
    assert not locate(proxy.root).exists() and not list(tmp_path.iterdir())


def test_a_run_shares_objects_cleans_up_and_goes_back_past_damage(proxy, monkeypatch):
    run = locate(proxy.root)

    def fit(epochs, **options):
        model, _ = build(rows=500)
        callbacks = [kse.Checkpoint(proxy.root, incremental=True, **options)] if options else []
        model.fit(*batch(0, 12), 6, epochs, verbose=0, shuffle=False, callbacks=callbacks)
        return state_of(model)

    def unneeded():
        needed = set()
        for folder in (x for x in run.iterdir() if (x / "manifest.json").is_file()):
            assert main(["verify", str(folder)]) == 0
            with storage_at(folder).open_dump() as held:
                entries = held.save.entries.values()
                needed |= {x.folder_url(folder) / name for x in entries for name in x.names()}
        return {x for name, x in run.objects().items() if ".npy" in name} - needed

    proxy.choose = lambda x: "deny" if x.method == "POST" else None
    with pytest.raises(OSError, match="AccessDenied"):
        fit(1, keep=1)
    proxy.choose = lambda _: None
    assert not saved_steps(run)
    killed = run / "step-000000001"
    leases.writer_url(killed, "0" * 16).write_bytes(b"")
    (leftover := killed / f"{'0' * 16}-0-0.npy").write_bytes(b"x")
    fit(5, monitor="loss")
    assert saved_steps(run) == [8, 10] and unneeded() == {leftover}
    with storage_at(run).open_dump() as held:
        assert {x.folder for x in held.save.entries.values()} > {None, "step-000000002"}
    next(x for x in (run / "step-000000010").iterdir() if x.metadata).write_bytes(b"damaged")
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0)
    with pytest.warns(UserWarning, match="Resuming from step 8"):
        assert fit(7, keep=1) == fit(7)
    (aside,) = (x for x in run.iterdir() if x.name.startswith("damaged-10-"))
    discard_save(aside)
    Pruner(run, 1).prune_steps()
    assert saved_steps(run) == [14] and not unneeded()


def test_a_copy_of_the_newest_export_is_a_version_for_tensorflow_serving(proxy, tmp_path):
    table = kse.ShardedEmbedding(3, 1)
    model = plain_model(table)
    for value in (1, 2):
        table.write_rows([0], [[value]])
        kse.export(model, proxy.root, self_contained=True)
    assert main(["copy", proxy.root, str(tmp_path / "clicks" / "2")]) == 0
    saved = tf.saved_model.load(str(tmp_path / "clicks" / "2"))
    (output,) = saved.signatures["serving_default"](tf.constant([0], tf.int64)).values()
    assert output.numpy().tolist() == [[2]]


def test_verify_notices_an_export_that_has_lost_its_variables(proxy, capsys):
    kse.export(kse.distribute(plain_model(kse.ShardedEmbedding(3, 1, name="items"))), proxy.root)
    assert main(["verify", proxy.root]) == 0
    (lost,) = [x for name, x in locate(proxy.root).objects().items() if "variables.data" in name]
    lost.bucket.delete([lost.key])
    assert main(["verify", proxy.root]) == 1
    assert f"{lost} is missing" in "".join(capsys.readouterr())


def test_a_predictor_keeps_a_checked_copy_and_fetches_only_changes(proxy, tmp_path):
    table = kse.ShardedEmbedding(20_000, 4, name="items")
    model, ids = kse.distribute(plain_model(table)), np.arange(5)
    model.compile("sgd", "mse")
    with pytest.raises(FileNotFoundError, match=f"no export at {proxy.root}"):
        kse.Predictor(proxy.root)
    (extra := locate(proxy.root) / "assets.extra" / "warm").write_bytes(b"mine")
    with pytest.raises(FileExistsError):
        kse.export(model, proxy.root)
    extra.bucket.delete([extra.key])
    kse.export(model, proxy.root)
    assert (locate(proxy.root) / "saved_model.pb").is_file()
    extra.write_bytes(b"mine")
    predictor = kse.Predictor(proxy.root)
    assert row_bytes(proxy.sent) > 320_000 and not predictor.reload()

    model.fit(ids, np.ones((5, 4)), epochs=2, verbose=0, callbacks=[kse.Publisher(proxy.root)])
    proxy.choose = lambda x: "flip" if x.key.endswith(".npy") else None
    with pytest.raises(DumpError, match=f"{proxy.root}/shards/.* fails its checksum"):
        predictor.reload()
    assert not np.array_equal(predictor.predict(ids), model(ids))
    proxy.choose = lambda _: None
    assert predictor.reload() and row_bytes(proxy.sent) < 10_000 and extra.is_file()
    np.testing.assert_array_equal(predictor.predict(ids), model(ids))

    kse.Predictor(proxy.root)
    assert row_bytes(proxy.sent) == 0
    largest = max(tmp_path.glob("exports/*/*/export/shards/*.npy"), key=lambda x: x.stat().st_size)
    with open(largest, "r+b") as file:
        file.seek(300_000)
        file.write(b"rot!")
    everything = np.arange(20_000)
    np.testing.assert_array_equal(kse.Predictor(proxy.root).predict(everything), model(everything))

    for words in (["verify", proxy.root], ["copy", proxy.root, f"{tmp_path}/copy"]):
        assert main(words) == 0
    assert main(["copy", f"{tmp_path}/copy", f"{proxy.root}-2"]) == 0
    assert not predictor.reload(f"{proxy.root}-2")
    kse.restore(
        plain_model(other := kse.ShardedEmbedding(20_000, 4, name="items")),
        proxy.root,
        tables=["items"],
    )
    np.testing.assert_array_equal(other.read_rows(ids), model(ids))


def test_string_keys_a_search_and_a_self_contained_export(proxy):
    model = server.recommender()
    expected = model(server.as_tensors(server.EXAMPLES))["scores"]
    for is_whole in (False, True):
        kse.export(model, proxy.root, self_contained=is_whole)
        served = kse.Predictor(proxy.root).predict(server.as_columns(server.EXAMPLES))
        np.testing.assert_allclose(served["scores"], expected, atol=1e-5)
    assert not (locate(proxy.root) / "shards").exists()


def test_pretrained_rows(proxy):
    table = kse.DynamicEmbedding(2, name="items")
    table.write_rows([7, -3], [[1, 2], [3, 4]])
    kse.save(plain_model(table), f"{proxy.root}/save")
    for kind, inner in (("parquet", ""), ("npy", "/items.rows.npy")):
        assert main(["convert", f"{proxy.root}/save", f"{proxy.root}/{kind}", "--to", kind]) == 0
        kse.load_rows(other := kse.DynamicEmbedding(2), f"{proxy.root}/{kind}{inner}")
        assert other.read_rows([7, -3]).tolist() == [[1, 2], [3, 4]]
    with pytest.raises(ValueError, match="is a checkpoint"):
        kse.load_rows(table, f"{proxy.root}/save")


def test_the_readers_give_what_local_files_do(proxy, tmp_path):
    def parquet(values):
        pq.write_table(pa.table({"id": values}), stream := io.BytesIO())
        return stream.getvalue()

    files = {
        "t/day=1/a.parquet": parquet([1, 2]),
        "t/day=2/b c.parquet": parquet([3]),
        "t/_SUCCESS": b"",
        "t/_temporary/x.parquet": parquet([9]),
        "c/one[1].csv": b"\xef\xbb\xbfid,x\r\n4,a\r\n",
        "c/deep/two.csv.gz": gzip.compress(b"id,x\n5,b\n6,c\n"),
        "c/.hidden.csv": b"id,x\n9,z\n",
        "s/a.svm": b"1 3:0.5\n",
    }
    for name, content in files.items():
        (locate(proxy.root) / name).write_bytes(content)
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    reads = [(kse.data.read_parquet, x) for x in ("t", "t/*", "t/day=?/*.parquet", "t/day=2")]
    reads += [(kse.data.read_csv, x) for x in ("c", "c/one[1].csv", "c/**/*.csv*", "c/**", "c/*/")]
    for reader, pattern in [*reads, (kse.data.read_libsvm, "s/*")]:
        local, remote = (str(list(reader(f"{x}/{pattern}", 4))) for x in (tmp_path, proxy.root))
        assert remote == local and "numpy=" in local, pattern
    with pytest.raises(FileNotFoundError, match=f"No file matches {proxy.root}/none"):
        kse.data.read_csv(f"{proxy.root}/none/*.csv", 4)
    data = kse.data.read_parquet(f"{proxy.root}/t", 4)
    proxy.choose = lambda _: "deny"
    with pytest.raises(Exception, match="AccessDenied") as caught:
        list(data)
    assert "not a whole Parquet" not in str(caught.value)
