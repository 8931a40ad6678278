"""Open MPI's mpirun, and horovodrun, which start the ranks of a second host through OpenSSH."""

import signal
import sys

import pytest
from cluster import example_job as job
from cluster.daemons import start_ssh
from cluster.nodes import is_running, two_nodes, wait_until

PASSED = ["PATH", "PYTHONPATH", "TF_CPP_MIN_LOG_LEVEL", "KERAS_SHARDED_EMB_CACHE"]
MPIRUN = ["mpirun", "-np", 2, "-H", "node1:1,node2:1", "--bind-to", "none", "--tag-output"]
MPIRUN += [word for name in PASSED for word in ("-x", name)]


@pytest.fixture
def nodes(tmp_path_factory):
    with two_nodes(tmp_path_factory.mktemp("ssh")) as pair:
        start_ssh(pair)
        pair.daemons = pair.processes()
        yield pair


def check_nothing_is_left(nodes):
    wait_until(lambda: nodes.processes() == nodes.daemons, 30, nodes.processes)


def test_an_mpi_job_that_loses_a_rank_ends_and_resumes(nodes, tmp_path):
    command = [*MPIRUN, sys.executable, job.TRAIN, *job.arguments(tmp_path)]
    first = nodes.start("node1", *command)
    nodes.kill(job.training_ranks(first.log)["node2"])
    assert first.wait(30) != 0
    first.log.wait_for(r"rank 1 .* on node node2 exited on signal 9")
    check_nothing_is_left(nodes)

    saved = job.saved_steps(tmp_path)[-1]
    second = nodes.start("node1", *command)
    job.check_resumed(second.log, tmp_path, saved)
    assert second.wait(30) == 0
    check_nothing_is_left(nodes)


def test_an_exception_on_the_other_host_ends_an_mpi_job(nodes, tmp_path):
    launcher = nodes.start("node1", *MPIRUN, sys.executable, job.FAILING, "exception", tmp_path)
    job.training_ranks(launcher.log)
    assert launcher.wait(30) == 1
    launcher.log.wait_for("Rank 1 of 2 failed:")
    launcher.log.wait_for("OSError: the disk is on fire")
    check_nothing_is_left(nodes)


def test_mpirun_gives_time_to_save_when_it_is_told_to(nodes, tmp_path):
    patient = [*MPIRUN, "--mca", "odls_base_sigkill_timeout", 5]
    script = [sys.executable, job.TRAIN, *job.arguments(tmp_path, job.NEVER, steps=50_000)]
    launcher = nodes.start("node1", *patient, *script)
    job.training_ranks(launcher.log)
    launcher.terminate()
    assert launcher.wait(60) != 0
    assert len(job.saved_steps(tmp_path)) == 1
    check_nothing_is_left(nodes)


def start_horovodrun(nodes, slots, *script):
    options = ["-np", 2, "-H", slots, "--gloo", "--disable-cache", "--start-timeout", 120]
    return nodes.start("node1", "horovodrun", *options, sys.executable, *script)


def test_sigterm_to_horovodrun_reaches_only_its_own_host(nodes):
    program = """
import os, signal, socket, time
signal.signal(signal.SIGTERM, lambda *_: open(f"signalled-{socket.gethostname()}", "x").close())
print(f"is process {os.getpid()} on {socket.gethostname()}", flush=True)
time.sleep(600)
"""
    launcher = start_horovodrun(nodes, "node1:1,node2:1", "-c", program)
    pids = {node: int(pid) for pid, node in launcher.log.wait_for(r"process (\d+) on (\w+)", 2)}
    launcher.terminate()
    assert 4 < job.seconds_until_gone([pids["node1"]]) < 15
    assert launcher.wait(30) != 0
    assert [path.name for path in nodes.folder.glob("signalled-*")] == ["signalled-node1"]
    assert is_running(pids["node2"])


@pytest.mark.parametrize(("slots", "saves"), [("node1:1,node2:1", 1), ("node2:2", 0)])
def test_sigterm_to_horovodrun_saves_only_through_a_local_rank(nodes, tmp_path, slots, saves):
    arguments = job.arguments(tmp_path, job.NEVER, steps=50_000)
    launcher = start_horovodrun(nodes, slots, job.TRAIN, *arguments)
    launcher.log.wait_for("Step 100:")
    launcher.terminate()
    assert launcher.wait(30) != 0
    # Ranks that have had no signal end when the example next prints.
    check_nothing_is_left(nodes)
    assert len(job.saved_steps(tmp_path)) == saves


def test_sigterm_to_a_rank_on_the_other_host_saves(nodes, tmp_path):
    arguments = job.arguments(tmp_path, job.NEVER, steps=50_000)
    launcher = start_horovodrun(nodes, "node1:1,node2:1", job.TRAIN, *arguments)
    nodes.kill(job.training_ranks(launcher.log)["node2"], signal.SIGTERM)
    assert launcher.wait(60) != 0
    assert len(job.saved_steps(tmp_path)) == 1
    check_nothing_is_left(nodes)
