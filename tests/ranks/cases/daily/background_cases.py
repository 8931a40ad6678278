"""Work beside a background save, after a failed restore, and without a disk's folder."""

import contextlib
import errno
import gc
import threading
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from ranks.cases.daily.saving_cases import held_back
from support.checkpoint_models import is_last_rank, on_rank_0, saved_contents, store_contents
from support.marks import runs_on
from support.storage import assert_same_bits, bits_of, fit, skewed, small_disk, two_tables

import keras_sharded_emb as kse
from keras_sharded_emb.embedding.tables.saving.snapshot import Snapshot
from keras_sharded_emb.saving.checkpoint.loading import TableLoad


class Pausing(keras.layers.Layer):
    """Runs `action` in the middle of a call."""

    action = staticmethod(lambda: None)

    def call(self, vectors):
        self.action()
        return vectors


@runs_on(1, 2)
def case_a_save_commits_while_an_export_traces_the_model(folder):
    """Only rank 0 traces, so rank 1's main thread is in a collective meanwhile."""
    layer, ids = kse.ShardedEmbedding(6, 2, name="items"), keras.Input((), dtype="int64")
    model = keras.Model(ids, Pausing()(layer(ids)))
    rows, in_graph = layer.read_rows(range(6)), []
    function = tf.function(lambda: tf.constant(tf.inside_function()))

    def let_the_save_finish():
        other = threading.Thread(target=lambda: in_graph.append(bool(function())))
        other.start()
        other.join()
        assert all(in_graph)
        gate.release(2)
        saving.wait()

    with held_back() as gate:
        saving = kse.save(model, folder / "saved", background=True)
        if kse.rank():
            gate.release(2)
        with mock.patch.object(Pausing, "action", staticmethod(let_the_save_finish)):
            kse.export(model, folder / "served")
    saving.wait()
    assert in_graph or kse.rank()
    assert saved_contents(folder / "saved") == {"items": store_contents(layer.local_table)}
    np.testing.assert_array_equal(kse.Predictor(folder / "served").predict(np.arange(6)), rows)


@contextlib.contextmanager
def saving_as_late_as_possible(model, path):
    """The save reads no row until the block ends, or until the main thread waits for it."""
    wait = Snapshot.wait

    def release_and_wait(snapshot):
        gate.release(10**4)
        wait(snapshot)

    with held_back(Snapshot, "read") as gate, mock.patch.object(Snapshot, "wait", release_and_wait):
        saving = kse.save(model, path, background=True)
        yield
    saving.wait()


@runs_on(1, slow=[2])
def case_a_save_keeps_its_moment_whatever_the_main_thread_does(folder):
    disk = small_disk(folder)

    def compile_again(model):
        model.compile(keras.optimizers.Adam(0.1), "mse")
        fit(model, 1)

    def change_rows(model):
        model.get_layer("users").delete_rows(np.arange(50) * 2**40 - 7)
        model.get_layer("users").write_rows([-7], np.ones((1, 24)))
        kse.load_rows(model.get_layer("items"), np.ones((2, 24)), ids=[0, 1])

    def add_a_table(_):
        kse.DynamicEmbedding(24, disk=disk).write_rows([1], np.ones((1, 24)))
        gc.collect()

    def export(model):
        keras.backend.clear_session()
        with mock.patch.object(Snapshot, "read", read):
            kse.export(model, folder / "served")

    read = Snapshot.read
    for options in ({"disk": disk}, {}):
        model = two_tables(**options)
        fit(model, 2)
        expected = bits_of(model)
        with saving_as_late_as_possible(model, folder / "saved"):
            for action in (change_rows, add_a_table, compile_again, change_rows, export):
                action(model)
        twin = two_tables(**options)
        kse.restore(twin, folder / "saved")
        assert_same_bits(twin, expected)


@runs_on(1, 2)
def case_a_half_restored_model_is_refused_until_a_restore_succeeds(folder):
    model = two_tables()
    ids, labels = skewed(1)
    fit(model, 1)
    kse.save(model, folder / "saved")
    expected = model.predict_on_batch(ids)
    fit(model, 1)
    items = model.get_layer("items")
    function = tf.function(model)
    function(ids)
    top_k = kse.TopK(items, 1)
    run = TableLoad.run

    def fail_at_the_second_table(load, exchange):
        if load.reader.table.name == "users" and is_last_rank():
            raise OSError(errno.EIO, "Input/output error")
        run(load, exchange)

    failing = mock.patch.object(TableLoad, "run", fail_at_the_second_table)
    with failing, pytest.raises(OSError, match="Input/output error"):
        kse.restore(model, folder / "saved")
    for use in (
        lambda: model.predict(ids, verbose=0),
        lambda: model.evaluate(ids, labels, verbose=0),
        lambda: fit(model, 1),
        lambda: model(ids),
        lambda: function(ids),
        lambda: top_k(np.ones((1, 24), np.float32)),
        lambda: items.read_rows([0]),
        items.get_weights,
        lambda: kse.save(model, folder / "refused"),
        lambda: kse.export(model, folder / "refused"),
    ):
        with pytest.raises((ValueError, tf.errors.OpError), match="a restore failed.*kse.restore"):
            use()
    if kse.size() == 1:
        with pytest.raises(ValueError, match="a restore failed"):
            model.save(folder / "refused.keras")
    assert not list(folder.glob("refused*"))
    assert kse.ShardedEmbedding(2, 1, "ones")(np.array([1])).numpy().tolist() == [[1.0]]
    kse.restore(model, folder / "saved")
    np.testing.assert_array_equal(model.predict_on_batch(ids), expected)


@runs_on(1, slow=[2])
def case_a_cleaner_may_remove_the_folder_of_a_disk(folder):
    disk = small_disk(folder)
    model = two_tables(disk=disk)
    rows = []

    def clean():
        on_rank_0((folder / "scratch").rmdir)

    def end_epoch(epoch, logs):
        rows.append(model.get_layer("items").read_rows(np.arange(100)))
        logs["score"] = float(epoch != 1)
        clean()

    stopping = keras.callbacks.EarlyStopping("score", 0, 5, mode="min", restore_best_weights=True)
    cleaning = keras.callbacks.LambdaCallback(on_epoch_end=end_epoch)
    fit(model, 1, epochs=3, callbacks=[cleaning, stopping])
    assert not np.array_equal(rows[1], rows[2])
    np.testing.assert_array_equal(model.get_layer("items").read_rows(np.arange(100)), rows[1])
    kse.save(model, folder / "saved")
    # Other initial rows make a restore ask how much room the disk has.
    twin = two_tables(disk=disk, embeddings_initializer="zeros")
    clean()
    kse.restore(twin, folder / "saved")
    assert_same_bits(twin, model)
