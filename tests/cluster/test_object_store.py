"""Hosts that share nothing but a bucket, and jobs that are killed while they save to one."""

import json
import sys

import numpy as np
from cluster import object_job
from cluster.daemons import start_ssh
from cluster.nodes import NAMES, two_nodes, wait_until
from support.launch import PROGRAMS, environment, run_watched
from support.object_server import (
    BUCKET,
    FAULTS,
    FaultyProxy,
    ObjectServer,
    at_random,
    client_variables,
    minio_command,
)
from support.paths import ROOT

from keras_sharded_emb.cache import CACHE_VARIABLE

ASK = """
import sys, urllib.request
print(urllib.request.urlopen(sys.argv[1], sys.argv[2].encode() or None, 60).read().decode())
"""


def predictions_of_numpy(steps, ids):
    table, kernel = (x.astype(np.float64) for x in object_job.first_weights())
    for batch, labels in map(object_job.batch, range(steps)):
        rows = table[batch]
        change = object_job.RATE * 2 * (rows @ kernel - labels) / len(batch)
        # The model adds up two tables, and both take this step.
        np.subtract.at(table, batch, 2 * change @ kernel.T)
        kernel = kernel - rows.T @ change
    return table[ids] @ kernel


def test_two_ranks_save_three_restore_and_a_server_follows(tmp_path):
    with two_nodes(tmp_path) as nodes:
        store, address = f"{nodes.hosts[NAMES[0]].address}:9000", f"s3://{BUCKET}/run"
        nodes.variables.update(client_variables(f"http://{store}"), TMPDIR=str(nodes.local))
        nodes.start(NAMES[0], *minio_command(tmp_path / "minio", store))
        start_ssh(nodes)

        def ask(node, url, body=""):
            return nodes.run(node, sys.executable, "-c", ASK, url, body, check=False)

        def launch(slots, *arguments):
            hosts = ",".join(f"{name}:{count}" for name, count in zip(NAMES, slots, strict=True))
            options = ["-np", sum(slots), "-H", hosts, "--gloo", "--start-timeout", 120]
            # Each host's working folder is on its own disk.
            inside = ["env", "-C", nodes.local, PROGRAMS / "horovodrun", "--disable-cache"]
            job = nodes.start(NAMES[0], *inside, *options, sys.executable, *arguments)
            assert job.wait(600) == 0, job.log
            return str(job.log)

        def is_served(steps):
            ids = [*object_job.batch(0)[0][:20].tolist(), object_job.ROWS - 1]
            answer = ask(NAMES[1], f"{url}/v1/models/model:predict", json.dumps({"inputs": ids}))
            return np.allclose(
                json.loads(answer)["outputs"], predictions_of_numpy(steps, ids), 0, 1e-4
            )

        report = launch((1, 1), "-m", "keras_sharded_emb", "doctor", "--path", address)
        assert address in report and "No problems found" in report
        launch((1, 1), object_job.__file__, address, 0, 2)
        serve = [PROGRAMS / "keras-sharded-emb", "serve", f"{address}/serving", "--port", 8501]
        server = nodes.start(NAMES[1], "env", f"{CACHE_VARIABLE}={nodes.local}/cache", *serve)
        url = "http://127.0.0.1:8501"
        wait_until(lambda: ask(NAMES[1], f"{url}/ready"), 300, lambda: server.log)
        assert is_served(2) and not is_served(4)
        launch((2, 1), object_job.__file__, address, 2, 4)
        wait_until(lambda: is_served(4), 60, lambda: server.log)
    assert not list(tmp_path.rglob("s3:")) and not list((tmp_path / NAMES[0]).rglob("*.npy"))


def test_kills_and_faults_during_saves_lose_nothing(tmp_path):
    with ObjectServer(tmp_path) as server, FaultyProxy(server) as proxy:
        proxy.choose = at_random(0.02)
        options = ["--kills", 50, "--rows", 20_000, "--folder", tmp_path]
        command = [sys.executable, ROOT / "benchmarks/kill_saves.py", *options]
        command = [*map(str, command), "--address", f"s3://{BUCKET}/run"]
        outcome = run_watched(command, tmp_path / "log", 3000, environment(**proxy.variables))
    assert outcome.returncode == 0, outcome.output[-6000:]
    print(last := outcome.output.splitlines()[-1], dict(proxy.faults))
    assert json.loads(last)["left a half-done folder"] >= 10
    assert all(proxy.faults[fault] >= 10 for fault in FAULTS)
