"""Tables on disk have the bits of tables in memory. Each case holds on any number of ranks."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.checkpoint_models import plain_model
from support.marks import runs_on
from support.reference import close, same_on_all_ranks
from support.steps import descend, output_as_loss
from support.storage import (
    ROWS,
    WIDTH,
    assert_same_bits,
    bits_of,
    counts_of,
    fit,
    skewed,
    small_disk,
    two_tables,
)

import keras_sharded_emb as kse
from keras_sharded_emb.embedding.tables.disk import scan
from keras_sharded_emb.format.dump.reader import Dump

stock = keras.optimizers


@runs_on(1, slow=[2])
def case_a_tenth_in_the_cache_gives_the_same_bits_through_restores(folder):
    memory, disk = two_tables(), two_tables(disk=small_disk(folder))
    expected = fit(memory, 120)
    logs = fit(disk, 120, callbacks=[kse.TableStatistics()])
    assert logs["loss"] == expected["loss"]
    assert_same_bits(disk, memory)
    for name in ("items", "users"):
        counts = counts_of(disk, name)
        assert counts.cache_rows < 0.1 * ROWS / kse.size()
        assert counts.bytes_read and counts.rows_prefetched > 0.7 * counts.rows_read
        assert 0.2 < logs[f"tables/{name}/hit_rate"][0] < 0.9
        assert logs[f"tables/{name}/bytes_written"][0] > 0

    kse.save(memory, folder / "memory")
    kse.save(disk, folder / "disk")
    fit(memory, seed=1)
    to_memory, to_disk = two_tables(seed=2), two_tables(seed=3, disk=small_disk(folder))
    for model, saved in ((to_memory, "disk"), (to_disk, "memory"), (to_disk, "disk")):
        kse.restore(model, folder / saved)
        fit(model, seed=1)
        assert_same_bits(model, memory)


@runs_on(slow=[1, 2])
def case_every_optimizer_gives_the_same_bits_on_disk(folder):
    optimizers = [
        lambda: stock.SGD(0.1),
        lambda: stock.SGD(0.1, momentum=0.9),
        lambda: kse.RowWiseAdagrad(0.1),
        lambda: stock.RMSprop(0.01),
        lambda: stock.RMSprop(0.01, centered=True, momentum=0.5),
        lambda: stock.AdamW(0.01),
        lambda: stock.Adam(0.01, amsgrad=True),
        lambda: stock.Ftrl(0.1),
    ]
    states = []
    for disk in (None, kse.Disk(folder, 100_000)):
        tables = [
            kse.Table(f"{n} {rows}", rows, 7, optimizer=make(), seed=1, disk=disk, placement="rows")
            for n, make in enumerate(optimizers)
            for rows in (3000, None)
        ]
        layer = kse.EmbeddingCollection({x.name: kse.Feature(x, combiner="sum") for x in tables})
        optimizer = kse.DistributedOptimizer(stock.SGD())

        @tf.function(autograph=False)
        def step(ids):
            given = dict.fromkeys(layer.features, ids)
            descend(layer, lambda: tf.sin(9 * sum(layer(given, training=True).values())), optimizer)

        for ids in np.split(skewed(60, rows=3000)[0], 30):
            step(ids)
        states.append([x.read_rows(range(3000)).tobytes() for x in layer.tables.values()])
    assert states[0] == states[1]
    assert all(x.local_table.disk_counts().rows_read for x in layer.tables.values())


@runs_on(slow=[1, 2])
def case_other_features_give_the_same_bits_on_disk(folder):
    constrained = {
        "embeddings_initializer": keras.initializers.TruncatedNormal(stddev=1.0),
        "embeddings_constraint": keras.constraints.MaxNorm(1.0, axis=1),
        "embeddings_regularizer": keras.regularizers.L2(0.01),
        "lazy_updates": True,
    }
    variants = [
        lambda: {
            "dynamic": {"capacity": 900, "admit_after": 2},
            "fixed": {"num_shards": 5, "partition": "div"},
            "storage_dtype": "bfloat16",
            "compiling": {"steps_per_execution": 4},
        },
        lambda: {
            "optimizer": stock.Adam(0.01, gradient_accumulation_steps=3, global_clipnorm=0.1),
            "dynamic": {"capacity": 1500, "eviction": "frequency"},
            **constrained,
        },
    ]
    for variant in variants:
        models = two_tables(**variant()), two_tables(disk=small_disk(folder), **variant())
        for model in models:
            stopping = keras.callbacks.EarlyStopping("loss", 99, 1, restore_best_weights=True)
            fit(model, 20, epochs=2, callbacks=[stopping])
        assert_same_bits(*models)
        kse.save(models[1], folder / "saved")
        expected, unseen = bits_of(models[0]), skewed(2, seed=9)[0]
        kse.export(models[1], folder / "export")
        close(kse.Predictor(folder / "export").predict(unseen), models[0](unseen))
        fit(models[0], 3, seed=5)
        kse.restore(models[0], folder / "saved")
        assert_same_bits(models[0], expected)


@runs_on(1, slow=[2])
def case_a_batch_larger_than_the_cache_gives_the_same_bits(folder):
    models = two_tables(), two_tables(disk=kse.Disk(folder, 1))
    for model in models:
        fit(model, 20)
    assert counts_of(models[1]).cache_rows == 1
    assert_same_bits(*models)


@runs_on(2, slow=[1])
def case_increments_and_background_saves_hold_their_moment(folder):
    with mock.patch.object(scan, "MIN_WINDOW_BYTES", 64 << 10):
        check_increments_and_background_saves(folder)


def check_increments_and_background_saves(folder):
    model = two_tables(disk=small_disk(folder), dynamic={"capacity": 2000})
    twin = two_tables(seed=4, dynamic={"capacity": 2000})
    fit(model)
    kse.save(model, folder / "saved")
    assert len(Dump(folder / "saved").manifest.tables["items"].pieces) > 2 * kse.size()
    kse.export(model, folder / "export", dtype="int8")
    for background in (False, True):
        fit(model, 2, seed=1 + background)
        expected = bits_of(model)
        saving = kse.save(model, folder / "saved", incremental=True, background=background)
        fit(model, 2, seed=3)
        saving and saving.wait()
        kse.restore(twin, folder / "saved")
        assert_same_bits(twin, expected)
    assert len(Dump(folder / "saved").manifest.tables["items"].increments) == 2
    report = kse.export(model, folder / "export", dtype="int8", incremental=True)
    assert report["new_bytes"] < report["bytes"] / 2
    ids = skewed(4, seed=7)[0]
    close(kse.Predictor(folder / "export").predict(ids), model(ids), 0.01)


@runs_on(1, slow=[2])
def case_ten_billion_rows_train_save_and_restore(folder):
    def build(seed):
        disk = kse.Disk(folder / "scratch", 50_000)
        layer = kse.ShardedEmbedding(10**10, 8, disk=disk, seed=seed, name="items")
        model = kse.distribute(plain_model(layer))
        model.compile(stock.SGD(1.0), output_as_loss)
        return layer, model

    layer, model = build(1)
    ids = np.append(np.arange(0, 10**10, 2_500_001), 10**10 - 1)
    initial = layer.read_rows(ids)
    close(initial[:1], kse.ShardedEmbedding(5, 8, seed=1, name="items").read_rows([0]), 0)
    close(model(ids), initial, 0)
    kse.save(model, folder / "saved")
    assert not Dump(folder / "saved").manifest.tables["items"].pieces

    trained = ids[:4000:2]
    own = trained[kse.rank() :: kse.size()]
    model.fit(own, np.zeros(len(own)), 100 // kse.size(), verbose=0)
    initial[:4000:2, 0] -= np.float32(0.01)
    close(layer.read_rows(ids), initial, 1e-7)
    for _ in range(2):
        model(ids + (ids < 10**9))
        kse.save(model, folder / "saved", incremental=True)
        assert Dump(folder / "saved").tables["items"].count_stored_rows() == len(trained)
    other, twin = build(2)
    kse.restore(twin, folder / "saved")
    close(other.read_rows(ids), layer.read_rows(ids), 0)
    kse.export(twin, folder / "export")
    close(kse.Predictor(folder / "export").predict(ids), layer.read_rows(ids), 0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="asked for id 10000000000"):
        model(np.array([10**10]))


@runs_on(1, slow=[2])
def case_rows_outlive_a_change_of_optimizer(folder):
    models = two_tables(), two_tables(disk=small_disk(folder))
    rows = np.random.default_rng(0).normal(size=(ROWS, WIDTH))
    for model in models:
        kse.load_rows(model.get_layer("items"), rows)
        fit(model, 15)
        model.compile(stock.Adam(0.01), "mse")
        fit(model, 60, seed=1)
    assert_same_bits(*models)
    same_on_all_ranks(models[1].get_layer("items").read_rows([3, 4]))
