"""Processes that run out of memory or disk, or may not use the fast way to read."""

import pytest
from support.launch import run_ranks
from support.paths import TESTS

from keras_sharded_emb.cli.main import main

SCRIPT = TESTS / "ranks" / "scripts" / "limited_process.py"
IN_ONE_PROCESS = (
    "a_long_bag_gives_its_scratch_back",
    "memory_runs_out_during_growth",
    "a_disk_works_where_aio_is_forbidden",
)


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    # With oneDNN, TensorFlow keeps the memory of every large tensor in a pool.
    return run_ranks([SCRIPT, folder, *IN_ONE_PROCESS], 1, folder, TF_ENABLE_ONEDNN_OPTS="0")


@pytest.mark.parametrize("name", IN_ONE_PROCESS)
def test_in_one_process(outcome, name):
    assert f"{name} passed" in outcome.output, outcome.output[-5000:]


def test_a_full_disk_on_one_rank_is_raised_on_both_and_loses_nothing(tmp_path):
    outcome = run_ranks([SCRIPT, tmp_path, "one_ranks_disk_fills"], 2, tmp_path, deadline=120)
    assert outcome.output.count("one_ranks_disk_fills passed") == 2, outcome.output[-5000:]
    assert main(["verify", str(tmp_path / "saved")]) == 0
    assert not list((tmp_path / "scratch").iterdir())
