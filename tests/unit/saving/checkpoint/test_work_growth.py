"""The work of reading a save, counted as its increments, their pieces and its tables multiply."""

import zlib
from unittest import mock

import keras
import numpy as np
import pytest
from support.checkpoint_models import plain_model
from support.increments import rewrite_table, scattered_keys
from support.threads import assert_passes_as_ranks

import keras_sharded_emb as kse
from keras_sharded_emb.cli.main import main
from keras_sharded_emb.embedding.tables.local_table import LocalTable
from keras_sharded_emb.format.dump import arrays, checksums, paths, sorting, table_reader
from keras_sharded_emb.format.dump.reader import Dump
from keras_sharded_emb.kernels.history import StepHistory

KEYS = 4000
KINDS = ("dynamic", "fixed")


def new_model(kind):
    if kind == "fixed":
        table = kse.ShardedEmbedding(KEYS, 4, name="items", seed=0)
    else:
        table = kse.DynamicEmbedding(4, name="items", seed=0)
    return plain_model(table), table


def saved(path, kind, ranks):
    """Writes a checkpoint with 6 increments, and returns its ids and rows."""
    kse.save(new_model(kind)[0], path)
    if kind == "fixed":
        return rewrite_table(path, np.arange(KEYS), ranks, 6, changed=0.1)
    return rewrite_table(path, scattered_keys(KEYS), ranks, 6, changed=0.1, deleted=0.1)


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.parametrize("kind", KINDS)
def test_a_restore_opens_each_file_a_few_times_and_writes_as_often(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(sorting, "MERGE_KEYS", 400)
    monkeypatch.setattr("keras_sharded_emb.format.specs.layout.VALUES_PER_CHUNK", 4000)
    writes = []
    for ranks in (2, 8):
        ids, rows = saved(path := tmp_path / str(ranks), kind, ranks)
        model, table = new_model(kind)
        with (
            spy(paths, "open_regular") as reads,
            spy(arrays, "open_regular") as maps,
            spy(LocalTable, "write") as write,
        ):
            kse.restore(model, path)
        assert reads.call_count + maps.call_count < 5 * len(list(path.iterdir()))
        writes.append(write.call_count)
        assert table.num_rows() == len(ids)
        np.testing.assert_array_equal(table.read_rows(ids), rows)
    assert writes[0] == writes[1] <= 7


def test_keys_that_were_deleted_and_came_back_reach_their_new_owners(tmp_path):
    ids, rows = saved(tmp_path / "saved", "dynamic", 2)

    def restore():
        model, table = new_model("dynamic")
        kse.restore(model, tmp_path / "saved", tables=["items"])
        assert table.num_rows() == len(ids) < KEYS
        np.testing.assert_array_equal(table.read_rows(ids), rows)

    assert_passes_as_ranks(3, restore)


@pytest.mark.parametrize("kind", KINDS)
def test_a_conversion_visits_many_pieces_in_few_rounds(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(sorting, "MERGE_KEYS", 2000)
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 6000)
    monkeypatch.setattr("keras_sharded_emb.format.dump.table_reader.PIECES_PER_CHUNK", 4)
    ids, rows = saved(path := tmp_path / "saved", kind, 8)
    with spy(arrays, "open_regular") as maps:
        assert main(["convert", str(path), str(tmp_path / "converted")]) == 0
    assert maps.call_count < 16 * len(list(path.iterdir()))
    table = Dump(tmp_path / "converted").tables["items"]
    assert table.num_rows() == len(ids)
    np.testing.assert_array_equal(table.read(ids), rows)


def test_a_predictor_without_its_library_searches_all_increments_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("keras_sharded_emb.serving.mapped.native_library", lambda: None)
    kse.export(new_model("dynamic")[0], path := tmp_path / "export")
    keys = scattered_keys(KEYS)
    ids, rows = rewrite_table(path, keys, 8, 6, changed=0.1, deleted=0.1)
    expected = np.zeros((KEYS, 4), np.float32)
    expected[np.isin(keys, ids)] = rows
    predictor = kse.Predictor(path)
    with spy(table_reader, "_find") as searches:
        np.testing.assert_array_equal(predictor.read_rows("items", keys), expected)
    # One for each piece of the full save, and one for the rest.
    assert searches.call_count == 9


def test_comparing_rows_with_an_export_searches_once_for_each_stored_key(tmp_path):
    model, table = new_model("dynamic")
    kse.export(model, path := tmp_path / "export")
    ids, rows = rewrite_table(path, scattered_keys(KEYS), 8, 6, changed=0.05, deleted=0.05)
    stored = Dump(path).tables["items"].table
    stored_keys = sum(
        piece.size for group in (stored.pieces, *stored.increments) for piece in group
    )
    rows[::100] += 1
    model, table = new_model("dynamic")
    table.write_rows(ids, rows)
    with spy(table_reader, "_find") as searches:
        kse.export(model, path, incremental=True)
    assert 0 < sum(len(call.args[1]) for call in searches.call_args_list) <= stored_keys
    exported = Dump(path).tables["items"]
    assert sum(piece.size for piece in exported.table.increments[-1]) == len(rows[::100])
    np.testing.assert_array_equal(exported.read(ids), rows)


def test_a_merges_rounds_do_not_grow_with_its_streams(tmp_path, monkeypatch):
    monkeypatch.setattr(sorting, "MERGE_KEYS", 4000)
    keys = np.random.default_rng(0).integers(2**40, size=20_000)
    for runs in (2, 50):
        chunks = list(sorting.sort_keys(np.split(keys, runs), tmp_path))
        assert len(chunks) <= 12
        np.testing.assert_array_equal(sorting.join(chunks), [np.sort(keys), np.argsort(keys)])


def test_the_checksums_of_two_parts_give_the_wholes():
    data = np.random.default_rng(0).bytes(70_000)
    for cut in (0, 1, 4096, 69_999, 70_000):
        first = zlib.crc32(data[:cut])
        second = zlib.crc32(data[cut:])
        assert checksums.combine(first, second, len(data) - cut) == zlib.crc32(data)


def test_the_history_of_all_tables_is_laid_out_once(tmp_path):
    names = list("abcde")
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in names}
    tables = kse.EmbeddingCollection({name: kse.Feature(kse.Table(name, 4, 1)) for name in names})
    output = keras.layers.Add()(list(tables(inputs).values()))
    model = kse.distribute(keras.Model(inputs, output))
    model.compile("adam", "mse")

    def train(ids):
        for id in ids:
            model.train_on_batch(dict.fromkeys(names, np.array([id])), np.ones((1, 1)))
        return [table.read_rows(range(4)) for table in tables.tables.values()]

    train([0, 1])
    kse.save(model, tmp_path / "saved")
    expected = train([2, 0])
    with spy(StepHistory, "_lay_out") as lay_out:
        kse.restore(model, tmp_path / "saved")
    assert lay_out.call_count == 1
    np.testing.assert_array_equal(train([2, 0]), expected)
