"""Setting up many tables takes work in proportion to their number."""

import collections
import gc
import math
import resource

import numpy as np
import psutil
import pytest

import keras_sharded_emb as kse
from keras_sharded_emb.distributed import job as jobs
from keras_sharded_emb.embedding.tables.disk.shared_cache import SharedCache
from keras_sharded_emb.embedding.tables.memory_usage import MemoryNeed
from keras_sharded_emb.format.specs.disk import CacheDemand, divide_cache
from keras_sharded_emb.kernels.native.disk import DiskRows

CACHE_BYTES = 1 << 28


class CountingTable:
    """Stands in for a table, and counts how often a shared cache turns to it."""

    def __init__(self, demand):
        self.own_demand = demand
        self.share = 0
        self.visits = 0

    @property
    def demand(self):
        self.visits += 1
        return self.own_demand

    def resize_cache(self, share):
        self.visits += 1
        self.share = share


def visits_to_set_up(count):
    """Adds tables of all sizes to a cache and gives them state, and checks their shares."""
    random = np.random.default_rng(0)
    cache = SharedCache(CACHE_BYTES)
    sizes = random.choice([10, 10**4, 10**8, math.inf], count)
    tables = [CountingTable(CacheDemand(rows, 64, random.integers(1, 20))) for rows in sizes]
    for record_bytes in (64, 192, 68):
        for table in tables:
            table.own_demand = table.own_demand._replace(record_bytes=record_bytes)
            cache.update(table)
            assert sum(table.share for table in tables) <= CACHE_BYTES
        fair = divide_cache(CACHE_BYTES, [table.own_demand for table in tables])
        ratios = np.divide([table.share for table in tables], fair)
        assert ratios.min() > 0.8 and ratios.max() < 1.2
    return sum(table.visits for table in tables)


def test_ten_times_the_tables_share_a_cache_with_about_ten_times_the_work():
    assert visits_to_set_up(1000) < 12 * visits_to_set_up(100)


def test_a_table_that_is_gone_leaves_its_share_to_the_others():
    cache = SharedCache(CACHE_BYTES)
    tables = [CountingTable(CacheDemand(math.inf, 64, 1)) for _ in range(2)]
    for index in range(2):
        cache.update(tables[index])
    assert tables[0].share == CACHE_BYTES // 2
    tables.pop()
    cache.reclaim()
    assert tables[0].share == CACHE_BYTES


def test_separate_layers_do_not_visit_all_earlier_ones(tmp_path, monkeypatch):
    calls = collections.Counter()

    def count_calls(owner, name):
        method = getattr(owner, name)

        def counted(*arguments, **options):
            calls[name] += 1
            return method(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    count_calls(DiskRows, "arrange")
    count_calls(MemoryNeed, "bytes_on")
    # A job of its own, so that other tests' tables do not count.
    monkeypatch.setattr(jobs, "_job", jobs.Job())
    disk = kse.Disk(tmp_path, CACHE_BYTES)
    layers = [kse.ShardedEmbedding(10**7, 8, disk=disk, seed=1) for _ in range(100)]
    weights = [weight for layer in layers for weight in layer.trainable_variables]
    kse.DistributedOptimizer("adagrad").build(weights)
    assert calls["arrange"] < 30 * len(layers)
    assert calls["bytes_on"] < 10 * len(layers)
    cached = sum(layer.local_table.disk_counts().cache_rows for layer in layers) * (64 + 27)
    assert 0.75 * CACHE_BYTES < cached < CACHE_BYTES


def test_more_tables_than_the_limit_on_open_files(tmp_path):
    gc.collect()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    open_files = psutil.Process().num_fds()
    if open_files > 400:
        pytest.skip("Other tests have left too many files open.")
    disk = kse.Disk(tmp_path, CACHE_BYTES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files + 10, limits[1]))
    try:
        layers = [kse.ShardedEmbedding(4, 1, "ones", disk=disk) for _ in range(20)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert all(layer.read_rows([3]) == 1 for layer in layers)
