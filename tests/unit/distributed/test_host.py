"""Limits on memory and cores, and which ranks share them, on imitations of the kernel's files."""

import secrets
from unittest import mock

import pytest
import tensorflow as tf
from support.cgroups import GIB, FakeCgroups

import keras_sharded_emb as kse
from keras_sharded_emb.distributed import host, job, launcher, limits
from keras_sharded_emb.distributed.host import Host, Tenant


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def cgroups(request, tmp_path, monkeypatch):
    return FakeCgroups(tmp_path, monkeypatch, request.param)


def memory():
    return [(x.total / GIB, x.free / GIB) for x in limits.memory_limits()[1:]]


def test_every_ancestor_limits_memory_and_page_cache_is_free(cgroups):
    cgroups.enter("/slurm/job:7/step/task")
    cgroups.limit_memory("/slurm", 16 * GIB, used=15 * GIB)
    cgroups.limit_memory("/slurm/job:7", 4 * GIB, used=GIB, cache=2 * GIB, shared=GIB // 2)
    cgroups.limit_memory("/slurm/job:7/step", None, used=GIB)
    cgroups.limit_memory("/slurm/other", GIB)
    assert memory() == [(4, 2.5), (16, 1)]


@pytest.mark.parametrize("version", [1, 2])
def test_a_container_mounts_only_its_part_of_the_tree(tmp_path, monkeypatch, version):
    cgroups = FakeCgroups(tmp_path, monkeypatch, version, root="/docker/abc")
    cgroups.enter("/docker/abc/inner")
    cgroups.limit_memory("/docker/abc", 8 * GIB)
    cgroups.limit_memory("/docker/abc/inner", 4 * GIB)
    cgroups.limit_cpu("/docker/abc", 2.5)
    assert (memory(), limits.usable_cores()) == ([(4, 4), (8, 8)], 2)
    cgroups.enter("/docker/abcd")
    assert (memory(), limits.usable_cores()) == ([], 128)


def test_version_1_has_hidden_ancestors_and_some_that_do_not_bind(tmp_path, monkeypatch):
    cgroups = FakeCgroups(tmp_path, monkeypatch, 1, root="/pod/container")
    cgroups.enter("/pod/container/inner")
    cgroups.limit_memory("/pod/container", None)
    top = {"memory.stat": f"hierarchical_memory_limit {4 * GIB}"}
    cgroups.write("memory", "/pod/container", top)
    assert memory() == [(4, 4)]
    cgroups.write("memory", "/pod/container", {"memory.use_hierarchy": 0})
    assert memory() == []


def test_version_2_throttles_at_memory_high(tmp_path, monkeypatch):
    cgroups = FakeCgroups(tmp_path, monkeypatch)
    cgroups.enter("/job")
    cgroups.limit_memory("/job", 8 * GIB, used=5 * GIB)
    cgroups.write("memory", "/job", {"memory.high": 4 * GIB})
    assert memory() == [(4, 0)]


def test_missing_or_strange_files_set_no_limit(cgroups):
    assert (memory(), limits.usable_cores()) == ([], 128)
    cgroups.enter("/job")
    cgroups.write("memory", "/job", {"memory.max": "", "memory.stat": "a b c"})
    cgroups.write("cpu,cpuacct", "/job", {"cpu.max": "5", "cpu.cfs_quota_us": "x"})
    assert (memory(), limits.usable_cores()) == ([], 128)
    # A process that was moved out of its cgroup namespace.
    cgroups.limit_memory("/", GIB)
    cgroups.enter("/../outside")
    assert memory() == []


@pytest.mark.parametrize(
    ("cores", "quotas", "expected"),
    [
        ([range(128)] * 4, {}, [32] * 4),
        ([range(8)] * 4, {}, [2] * 4),
        ([range(n, n + 8) for n in (0, 8, 16, 24)], {}, [8] * 4),
        ([range(64), range(64, 96), range(96, 128), range(96, 128)], {}, [64, 32, 16, 16]),
        ([range(8), range(4, 12)], {}, [6, 6]),
        ([range(6)] * 3, {"/job": None}, [2] * 3),
        ([range(2)] * 4, {}, [1] * 4),
        ([range(128)] * 4, {"/job": 8}, [2] * 4),
        ([range(128)] * 4, {f"/job/{n}": 8 for n in range(4)}, [8] * 4),
        ([range(128)] * 2, {"/job": 8, "/job/0": 2}, [2, 4]),
    ],
)
def test_ranks_divide_only_what_they_share(cgroups, cores, quotas, expected):
    def become(rank):
        cgroups.enter(f"/job/{rank}")
        cgroups.bind(cores[rank])
        return Tenant.of_this_process()

    for path, quota in quotas.items():
        cgroups.limit_cpu(path, quota)
    tenants = {rank: become(rank) for rank in range(len(cores))}
    threads = [Host(rank, tuple(tenants), tenants).threads() for rank in tenants if become(rank)]
    assert threads == expected


def test_ranks_find_their_own_jobs_notes(monkeypatch):
    key, other_key = secrets.token_hex(6), secrets.token_hex(6)
    wide = Tenant(frozenset(range(500, 1024, 3)), frozenset({"1a.2b", "1a.ffff"}), 123)
    host.post(key, 5, wide)
    host.post(other_key, 1, wide)
    found = host.find_host(key, 2, local_size=2)
    assert (found.ranks, found.tenants[5]) == ((2, 5), wide)
    assert found.tenants[2].cores == limits.allowed_cores()
    monkeypatch.setattr(host, "WAIT_SECONDS", 0.01)
    assert host.find_host(other_key, 0, local_size=3) is None


def test_jobs_on_one_host_have_different_keys(monkeypatch):
    first = launcher.job_key()
    monkeypatch.setenv("HOROVOD_GLOO_RENDEZVOUS_PORT", "1")
    assert launcher.job_key() != first


def test_unseen_ranks_share_the_machine_and_no_cgroup(cgroups):
    cgroups.enter("/job")
    assert host.assumed_host(5, 1, 4).threads() == 32
    cgroups.limit_cpu("/job", 8)
    assert host.assumed_host(5, 1, 4).threads() == 8
    assert host.assumed_host(5, 1, 4).sharing(limits.MACHINE) == (4, 5, 6, 7)


@pytest.mark.parametrize(("quota", "calls"), [(2.5, [mock.call(2)]), (200, []), (None, [])])
def test_one_process_keeps_to_its_quota(cgroups, monkeypatch, quota, calls):
    cgroups.enter("/job")
    cgroups.limit_cpu("/job", quota)
    threading = mock.Mock()
    threading.get_intra_op_parallelism_threads.return_value = 0
    threading.get_inter_op_parallelism_threads.return_value = 7
    monkeypatch.setattr(tf.config, "threading", threading)
    monkeypatch.delenv("TF_NUM_INTRAOP_THREADS", raising=False)
    monkeypatch.setattr(job, "_job", None)
    kse.init()
    assert threading.set_intra_op_parallelism_threads.mock_calls == calls
    threading.set_inter_op_parallelism_threads.assert_not_called()
