"""What one process can see of a table on disk. `storage/disk_cases.py` compares its bits."""

import contextlib
import fcntl
import gc
import os
import resource

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from support.checkpoint_models import plain_model
from support.reference import close, using_kernels
from support.steps import descend
from support.storage import (
    assert_same_bits,
    bits_of,
    files_under,
    fit,
    skewed,
    small_disk,
    two_tables,
)

import keras_sharded_emb as kse
from keras_sharded_emb.cli.main import main
from keras_sharded_emb.format.dump.reader import Dump
from keras_sharded_emb.format.specs.disk import CacheDemand, divide_cache

initializers, constraints = keras.initializers, keras.constraints


def written_table(folder, rows=20_000, cache_bytes=300_000):
    layer = kse.ShardedEmbedding(rows, 32, disk=kse.Disk(folder, cache_bytes), name="items")
    layer.write_rows(range(rows), np.repeat(np.arange(rows)[:, None], 32, 1))
    return layer


@contextlib.contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_hot_rows_stay_cached_through_a_scan(tmp_path):
    layer, hot = written_table(tmp_path), np.arange(0, 20_000, 20)
    assert len(hot) < layer.local_table.disk_counts().cache_rows < 2000
    for ids in [*np.split(hot, 10)] * 4 + np.split(np.arange(20_000), 200):
        close(layer(ids)[:, 0], ids, 0)
    before = layer.local_table.disk_counts()
    layer(hot)
    assert (
        before.rows_read > 17_000 and layer.local_table.disk_counts().rows_read == before.rows_read
    )


def test_space_stays_bounded_under_long_rewriting(tmp_path):
    layer, random = written_table(tmp_path), np.random.default_rng(0)
    expected = np.arange(20_000.0)
    for value in range(300):
        ids = random.integers(20_000, size=1000)
        layer.write_rows(ids, np.full((1000, 32), value))
        expected[ids] = value
    close(layer.read_rows(range(20_000))[:, 31], expected, 0)
    (descriptor,) = files_under(tmp_path)
    size = 20_000 * 32 * 4
    assert layer.local_table.disk_counts().bytes_written > 10 * size
    assert size < os.fstat(descriptor).st_blocks * 512 < 2.1 * size


def test_files_have_no_names_skip_the_page_cache_and_go_with_their_table(tmp_path):
    folder = tmp_path / "it's a {new} dossier é %s"
    layers = [written_table(folder), written_table(folder)]
    assert not os.listdir(folder) and len(files_under(folder)) == 2
    assert all(fcntl.fcntl(each, fcntl.F_GETFL) & os.O_DIRECT for each in files_under(folder))
    del layers
    gc.collect()
    assert not files_under(folder)


def test_rows_that_are_only_read_take_no_space(tmp_path):
    layer = kse.ShardedEmbedding(100_000, 32, disk=kse.Disk(tmp_path, 100_000), seed=1)
    twin = kse.ShardedEmbedding(100_000, 32, seed=1)
    for ids in np.split(np.arange(100_000), 200):
        close(layer(ids), twin(ids), 0)
    assert layer.local_table.disk_counts().file_bytes == 0


@pytest.mark.parametrize("part", [0.001, 0.02, 0.03, 0.05])
def test_a_full_disk_ends_a_step_before_it_changes_anything(tmp_path, part):
    disk = two_tables("adam", fixed={"disk": small_disk(tmp_path, part)})
    memory, batches = two_tables("adam"), [skewed(1, seed) for seed in range(60)]
    full = pytest.raises(
        tf.errors.ResourceExhaustedError,
        match=f'"items" keeps its rows in {tmp_path}/scratch.* write.*File too large. Free some',
    )
    with files_limited_to(200_000), full:
        for batch in batches:
            disk.train_on_batch(*batch)
    kse.save(disk, tmp_path / "saved")
    for batch in batches[int(disk.optimizer.iterations) :]:
        disk.train_on_batch(*batch)
    for batch in batches:
        memory.train_on_batch(*batch)
    assert_same_bits(disk, memory)


def test_a_disk_that_loses_data_is_reported(tmp_path):
    layer = written_table(tmp_path)
    # This leaves no changed row in the cache. A late write would make the file long again.
    layer.read_rows(range(20_000))
    os.ftruncate(*files_under(tmp_path), 0)
    for read in (layer, layer.read_rows):
        with pytest.raises(tf.errors.DataLossError, match=f"{tmp_path}.* read.*Input/output error"):
            read(np.arange(5000))


@pytest.mark.parametrize(
    "options",
    [
        {"storage_dtype": "bfloat16"},
        {"embeddings_initializer": "random_normal", "embeddings_constraint": "non_neg"},
        {"embeddings_initializer": "he_normal", "embeddings_constraint": constraints.UnitNorm(1)},
        {"embeddings_constraint": constraints.MinMaxNorm(0.05, 0.06, axis=1)},
        {"embeddings_initializer": initializers.Constant([1.0, 2.0, 3.0])},
        {"embeddings_initializer": initializers.Constant(np.arange(150.0).reshape(50, 3))},
    ],
)
def test_every_reader_makes_the_rows_that_a_save_leaves_out(tmp_path, options):
    layer = kse.ShardedEmbedding(50, 3, disk=kse.Disk(tmp_path, 999), name="t", seed=1, **options)
    twin = kse.ShardedEmbedding(50, 3, name="t", seed=1, **options)
    for each in (layer, twin):
        each.write_rows([3, 40], np.ones((2, 3)))
    expected = twin.read_rows(range(50))
    close(layer.read_rows(range(50)), expected, 0)
    saved = tmp_path / "saved"
    kse.save(plain_model(layer), saved)
    close(Dump(saved).tables["t"].read(np.arange(50)), expected)
    assert main(["reshard", str(saved), str(tmp_path / "three"), "--shards", "3"]) == 0
    assert (
        Dump(tmp_path / "three").tables["t"].count_stored_rows()
        == Dump(saved).tables["t"].count_stored_rows()
    )
    assert main(["convert", str(saved), str(tmp_path / "hps"), "--to", "hps"]) == 0
    close(np.fromfile(tmp_path / "hps/t/emb_vector", np.float32).reshape(50, 3), expected)
    for disk in (None, kse.Disk(tmp_path, 999)):
        for given, tolerance in ((options, 0), ({"embeddings_initializer": "ones"}, 1e-5)):
            other = kse.ShardedEmbedding(50, 3, name="t", seed=2, disk=disk, **given)
            other.write_rows([4], [[9, 9, 9]])
            kse.restore(plain_model(other), tmp_path / "three")
            close(other.read_rows(range(50)), expected, tolerance)
    kse.export(plain_model(layer), tmp_path / "export", self_contained=True)
    close(kse.Predictor(tmp_path / "export").predict(np.arange(50)), expected)


def test_what_would_write_ten_billion_rows_is_refused(tmp_path, capsys):
    def build(initializer):
        disk = kse.Disk(tmp_path, 10**6)
        return plain_model(kse.ShardedEmbedding(10**10, 4096, initializer, disk=disk, name="t"))

    kse.save(build("uniform"), tmp_path / "saved")
    with pytest.raises(ValueError, match="other initial rows.*embeddings_initializer"):
        kse.restore(build("zeros"), tmp_path / "saved")
    with pytest.raises(MemoryError, match="Make it a fixed table on disk"):
        kse.restore(plain_model(kse.DynamicEmbedding(4096, name="t")), tmp_path / "saved")
    with pytest.raises(MemoryError, match="Drop self_contained"):
        kse.export(build("uniform"), tmp_path / "export", self_contained=True)
    assert main(["convert", str(tmp_path / "saved"), str(tmp_path / "sok"), "--to", "sok"]) == 1
    assert "would hold all 10,000,000,000" in capsys.readouterr().err


@pytest.mark.parametrize("saved_as", ["fixed", "on disk", "dynamic"])
def test_rows_that_a_checkpoint_lacks_keep_their_values(tmp_path, saved_as):
    def trained(layer, ids):
        model = kse.distribute(plain_model(layer))
        model.compile("adagrad", "mse")
        model.train_on_batch(np.array(ids), np.ones((len(ids), 2)))
        return model

    disk = kse.Disk(tmp_path, 99) if saved_as == "on disk" else None
    old = (
        kse.DynamicEmbedding(2, name="t")
        if saved_as == "dynamic"
        else kse.ShardedEmbedding(30, 2, name="t", disk=disk, seed=1)
    )
    kse.save(trained(old, [1, 2]), tmp_path / "saved")
    found = []
    for disk in (None, kse.Disk(tmp_path, 99)):
        layer = kse.ShardedEmbedding(40, 2, name="t", disk=disk, seed=1 + (saved_as != "on disk"))
        model = trained(layer, [2, 3, 35])
        kse.restore(model, tmp_path / "saved")
        found.append(
            [layer.local_table.read(np.arange(40), name) for name in ("rows", "accumulator")]
        )
    close(*found, 0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_keras_files_and_load_model_keep_the_tables_and_their_shared_disk(tmp_path, dtype):
    ids = keras.Input((5,), dtype="int64")
    disk, options = small_disk(tmp_path), {"combiner": "sum", "storage_dtype": dtype}
    layers = [
        kse.ShardedEmbedding(6000, 24, name="items", disk=disk, **options),
        kse.DynamicEmbedding(24, name="users", disk=disk, **options),
        kse.ShardedEmbedding(6000, 24, name="held", **options),
    ]
    outputs = keras.layers.Dense(1, name="out")(keras.layers.add([x(ids) for x in layers]))
    model = kse.distribute(keras.Model(ids, outputs))
    model.compile("adagrad", "mse")
    fit(model)
    model.save(tmp_path / "model.keras")
    kse.save(model, tmp_path / "saved")
    trained = []
    for load, name in ((keras.models.load_model, "model.keras"), (kse.load_model, "saved")):
        twin = load(tmp_path / name)
        close(twin(skewed(9, 5)[0]), model(skewed(9, 5)[0]), 0)
        assert (
            twin.get_layer("items").local_table.table.disk
            is twin.get_layer("users").local_table.table.disk
        )
        for each in [twin] + [model] * (name == "saved"):
            fit(each, 3, seed=1)
        trained.append(bits_of(twin))
    for bits in trained:
        assert_same_bits(bits, model)
    layer = kse.ShardedEmbedding(6000, 24, name="items", **options)
    plain_model(layers[0]).save_weights(tmp_path / "t.weights.h5")
    with pytest.raises(ValueError, match="fixed and in memory, but the file"):
        plain_model(layer).load_weights(tmp_path / "t.weights.h5")


def test_a_table_in_control_flow_trains_as_in_memory(tmp_path):
    found = []
    for disk in (None, kse.Disk(tmp_path, 99)):
        layer = kse.ShardedEmbedding(9, 2, seed=1, disk=disk, storage_dtype="float16")
        optimizer = kse.DistributedOptimizer(keras.optimizers.Adagrad(1.0))
        ids = tf.constant([[1, 2], [2, 5]], tf.int64)

        def loss():
            return tf.map_fn(lambda own: layer(own) ** 2, ids, fn_output_signature=tf.float32)

        tf.function(lambda: descend(layer, loss, optimizer))()
        descend(layer, tf.function(lambda: layer(ids)), optimizer)
        found.append(layer.read_rows(range(9)))
    close(*found, 0)
    assert (found[0][[1, 2, 5]] < -0.5).all()


def test_tables_divide_a_cache_by_need_and_the_plan_says_so(tmp_path, capsys):
    claims = [CacheDemand(10, 73, 1), CacheDemand(np.inf, 73, 1), CacheDemand(10**9, 73, 3)]
    assert divide_cache(41_150, claims) == [1150, 10_000, 30_000]
    disk = kse.Disk(tmp_path, 2**20)
    tables = [kse.Table("small", 100, 8, disk=disk), kse.Table("large", 10**6, 8, disk=disk)]
    layer = kse.EmbeddingCollection({table.name: kse.Feature(table) for table in tables})
    small, large = (
        layer.tables[name].local_table.disk_counts().cache_rows for name in ("small", "large")
    )
    assert small == 100 and 0.7 * 2**20 < large * (32 + 27) < 2**20
    assert layer.plan.memory[0] == pytest.approx(2**20 + 8 * 1_000_100, abs=2)
    assert "up to 91.6 MiB" in str(layer.plan)

    command = "plan --ranks 2 --table items 1e10 64 1 --optimizer sgd --storage-dtype bfloat16"
    assert main([*command.split(), "--cache", "2GiB"]) == 0
    printed = capsys.readouterr().out
    assert "64 bfloat16" in printed and "2.0 GiB" in printed and "up to 894.1 GiB" in printed
    assert "up to 64 B of memory for each id" in printed
    lines = []
    two_tables(disk=disk, storage_dtype="float16").summary(print_fn=lambda x, **_: lines.append(x))
    assert "6,000 rows of 24 float16, 281.2 KiB" in lines[-2] and "On disk" in lines[-2]


def test_what_cannot_work_is_refused(tmp_path):
    (tmp_path / "file").touch()
    disk, memory = kse.Disk(tmp_path, 999), psutil.virtual_memory().total
    attempts = {
        "cache_bytes='1GB'. Give bytes": lambda: kse.Disk(tmp_path, "1GB"),
        "cache_bytes=0. Use a positive": lambda: kse.Disk(tmp_path, 0),
        "folder=None": lambda: kse.Disk(None, 1),
        r"Use kse.Disk\(folder": lambda: kse.Table("t", 1, 1, disk=tmp_path),
        'placement="replicated"': lambda: kse.Table("t", 1, 1, disk=disk, placement="replicated"),
        "storage_dtype='int8'. Use one of": lambda: kse.Table("t", 1, 1, storage_dtype="int8"),
        "cannot keep its rows in .*file/x: Not a directory": lambda: kse.DynamicEmbedding(
            1, disk=kse.Disk(tmp_path / "file/x", 1)
        ),
        "such as 100000, which would be infinite": lambda: kse.ShardedEmbedding(
            1, 1, initializers.Constant(1e5), storage_dtype="float16"
        ),
        "100000 would be infinite": lambda: kse.ShardedEmbedding(
            1, 1, storage_dtype="float16"
        ).set_weights([np.full((1, 1), 1e5)]),
        "Lower cache_bytes": lambda: kse.DynamicEmbedding(1, disk=kse.Disk(tmp_path, 2 * memory)),
        "disk=kse.Disk": lambda: kse.ShardedEmbedding(10**12, 64),
    }
    for message, attempt in attempts.items():
        with pytest.raises((TypeError, ValueError, OSError, MemoryError), match=message):
            attempt()
    with using_kernels("portable"), pytest.raises(ValueError, match="needs the native kernels"):
        kse.DynamicEmbedding(1, disk=disk)
    layer = kse.ShardedEmbedding(4, 1, disk=disk)
    first, second = (kse.DistributedOptimizer("adagrad") for _ in range(2))
    for optimizer in (first, second):
        descend(layer, lambda: layer([1]), optimizer)
    with pytest.raises(RuntimeError, match="on disk, and another optimizer"):
        descend(layer, lambda: layer([1]), first)
