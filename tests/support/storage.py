"""A model with a fixed and a dynamic table, to be held in different ways and compared."""

import contextlib
import os

import keras
import numpy as np

import keras_sharded_emb as kse
from keras_sharded_emb.embedding.layers.discovery import named_tables

ROWS, WIDTH, BATCH = 6000, 24, 32


def small_disk(folder, part=0.1):
    """For the two tables below under Adagrad."""
    return kse.Disk(folder / "scratch", part * 2 * ROWS * WIDTH * 8 / kse.size())


def two_tables(optimizer=None, fixed=None, dynamic=None, seed=1, compiling=None, **both):
    keras.utils.set_random_seed(0)
    both = {"combiner": "mean", "seed": seed, **both}
    items = kse.ShardedEmbedding(ROWS, WIDTH, name="items", **{**both, **(fixed or {})})
    users = kse.DynamicEmbedding(WIDTH, name="users", **{**both, **(dynamic or {})})
    ids = keras.Input((5,), dtype="int64")
    joined = keras.layers.Concatenate()([items(ids), users(ids * 2**40 - 7)])
    model = kse.distribute(keras.Model(ids, keras.layers.Dense(1, name="out")(joined)))
    model.compile(optimizer or keras.optimizers.Adagrad(0.5), "mse", **(compiling or {}))
    return model


def skewed(steps, seed=0, rows=ROWS):
    random = np.random.default_rng([seed, kse.rank()])
    ids = (rows * random.random((steps * BATCH, 5)) ** 2).astype(np.int64)
    return ids, np.sin(ids.sum(1, keepdims=True)).astype(np.float32)


def fit(model, steps=40, seed=0, **options):
    return model.fit(*skewed(steps, seed), BATCH, shuffle=False, verbose=0, **options).history


def bits_of(model):
    """This rank's part of the state."""
    found = {weight.name: weight.numpy().tobytes() for weight in model.get_layer("out").weights}
    for name, local_table in named_tables(model).items():
        chunks = (
            local_table.all_ids(local_table.input_dim)
            if local_table.input_dim
            else local_table.held_ids()
        )
        ids = np.sort(np.concatenate([np.zeros(0, np.int64), *chunks]))
        found[f"{name}/ids"] = ids.tobytes()
        for column, values in local_table.read_columns(ids, list(local_table.columns())).items():
            found[f"{name}/{column}"] = values.tobytes()
    return found


def assert_same_bits(left, right):
    left, right = (x if isinstance(x, dict) else bits_of(x) for x in (left, right))
    assert left.keys() == right.keys()
    assert not [name for name in left if left[name] != right[name]]


def counts_of(model, name="items"):
    return named_tables(model)[name].disk_counts()


def files_under(folder):
    """Returns this process's open file descriptors under a folder, with names or without."""
    found = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith(str(folder)):
                found.append(int(name))
    return found
