"""The calls that ranks make together, beside Horovod's own, and the start of a process."""

import functools
import subprocess
import sys
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import keras_sharded_emb as kse
from benchmarks.wide import samples
from benchmarks.wide.cases import Bench, case
from benchmarks.wide.timing import Timing, assert_close, race, seconds_of

_ROWS = 1_000_000
rank_case = functools.partial(case, ranks=2, peer="Horovod", sizes=(100, 300_000), unit="rows")


def _horovod() -> Any:
    # The cases of one process run without Horovod.
    import horovod.tensorflow

    return horovod.tensorflow


@case("init", peer="importing Keras", sizes=(1,), unit="process")
def start(count: int, bench: Bench) -> Timing:
    """Times each once, since a start takes seconds. This process has warmed the page cache."""

    def seconds(program: str) -> float:
        command = [sys.executable, "-c", program]
        return seconds_of(lambda: subprocess.run(command, capture_output=True, check=True))

    ours = f"import keras_sharded_emb as kse; kse.init(); assert kse.size() == {count}"
    return Timing(seconds(ours), seconds("import keras"))


@rank_case("global_sum")
def global_sum(count: int, bench: Bench) -> Timing:
    hvd = _horovod()
    rows = tf.constant(samples.random_rows(count) + kse.rank())
    return race(lambda: kse.global_sum(rows), lambda: hvd.allreduce(rows, op=hvd.Sum, name="sum"))


@rank_case("all_gather")
def all_gather(count: int, bench: Bench) -> Timing:
    hvd = _horovod()
    rows = tf.constant(samples.random_rows(count) + kse.rank())
    return race(lambda: kse.all_gather(rows), lambda: hvd.allgather(rows, name="gather"))


@rank_case("broadcast_variables", sizes=(32, 1_024), unit="units")
def broadcast_variables(units: int, bench: Bench) -> Timing:
    hvd = _horovod()

    def perceptron() -> keras.Model:
        keras.utils.set_random_seed(kse.rank())
        layers = [keras.layers.Dense(units) for _ in range(8)]
        return keras.Sequential([keras.Input((units,)), *layers])

    ours = perceptron()
    stock = perceptron()
    variables = [weight.value for weight in stock.weights]
    return race(
        lambda: kse.broadcast_variables(ours),
        lambda: hvd.broadcast_variables(variables, root_rank=0),
        check=lambda *_: assert_close(ours.get_weights(), stock.get_weights()),
    )


@rank_case("ShardedEmbedding.read_rows", peer="NumPy and Horovod's allgather")
def read_rows(count: int, bench: Bench) -> Timing:
    hvd = _horovod()
    rows = samples.random_rows(_ROWS)
    table = samples.fixed_table(rows)
    ids = samples.random_ids(_ROWS, count)

    def by_hand() -> np.ndarray:
        owners = ids % kse.size()
        joined = hvd.allgather(rows.take(ids[owners == kse.rank()], axis=0), name="rows")
        found = np.empty(joined.shape, np.float32)
        found[np.argsort(owners, kind="stable")] = joined
        return found

    return race(lambda: table.read_rows(ids), by_hand)


@rank_case("ShardedEmbedding.write_rows", peer="NumPy and a barrier")
def write_rows(count: int, bench: Bench) -> Timing:
    hvd = _horovod()
    table = kse.ShardedEmbedding(_ROWS, samples.WIDTH, "zeros")
    shard = np.zeros((_ROWS // kse.size(), samples.WIDTH), np.float32)
    ids = np.random.default_rng(0).permutation(_ROWS)[:count]
    rows = samples.random_rows(count)

    def by_hand() -> None:
        is_own = ids % kse.size() == kse.rank()
        shard[ids[is_own] // kse.size()] = rows[is_own]
        hvd.allreduce(tf.zeros(()), name="barrier")

    return race(
        lambda: table.write_rows(ids, rows),
        by_hand,
        check=lambda *_: assert_close(table.shards[0].numpy(), shard),
    )


@rank_case("ShardedEmbedding.owner_of", "DynamicEmbedding.owner_of", peer="NumPy's remainder")
def owner_of(count: int, bench: Bench) -> Timing:
    table = kse.ShardedEmbedding(_ROWS, 1)
    ids = samples.random_ids(_ROWS, count)
    ranks = kse.size()
    return race(lambda: table.owner_of(ids), lambda: ids % ranks)
