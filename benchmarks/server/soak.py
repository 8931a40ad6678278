"""Checks 100,000 answers through 200 reloads and a restart of the store, and watches for leaks."""

import collections
import contextlib
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import psutil

from benchmarks.harness.environments import REPOSITORY
from benchmarks.harness.session import Verdict, make_parser, open_session
from benchmarks.server.load import post, replies
from benchmarks.server.processes import ServerProcess, empty_store, free_port, running, wait_until

REQUESTS, RELOADS, CLIENTS = 100_000, 200, 8
KEYS, WIDTH, PARTS = 20_000, 8, 16
# Less than the table, so that both the cache and the store are read all along.
CACHE_BYTES = 256 << 10
# Beyond its share of the requests, a generation gets a slower stream, to leave the exports a core.
PAUSE_SECONDS = 0.002


def rows_of(keys: np.ndarray, generation: int) -> np.ndarray:
    """Each generation rewrites a part of the rows. A row holds its key, and when it was written."""
    written = generation - (generation - keys) % PARTS
    return np.tile(np.stack([keys, written], 1), WIDTH // 2).astype(np.float32)


class Traffic:
    """Sends requests, and checks each answer's rows against the generation of its dense part."""

    def __init__(self) -> None:
        random = np.random.default_rng(0)
        self.bags = [random.integers(KEYS, size=random.integers(1, 9)) for _ in range(5000)]
        self.counts: collections.Counter[str] = collections.Counter()
        self.outage = [float("inf"), float("inf")]
        self.quota, self.generation, self.stop = 0, -1, threading.Event()

    def run(self, port: int) -> None:
        requests = [post({"instances": [bag.tolist()]}) for bag in self.bags]
        for reply in replies(port, requests, CLIENTS):
            if reply.status == 200:
                (answer,) = json.loads(reply.body)["predictions"]
                generation = int(answer["generation"][0])
                expected = rows_of(self.bags[reply.request], generation).sum(axis=0)
                self.counts["right" if answer["sum"] == expected.tolist() else "wrong"] += 1
                self.generation = max(self.generation, generation)
            elif reply.received > self.outage[0] and reply.sent < self.outage[1]:
                self.counts["refused without the store"] += 1
            else:
                self.counts["failed"] += 1
                if self.counts["failed"] <= 5:
                    print(f"A request failed: {reply.body.decode()}")
            if self.stop.is_set():
                return
            if self.counts["right"] > self.quota:
                time.sleep(PAUSE_SECONDS)


def publish(job: Any, generation: int) -> None:
    job.stdin.write(b"%d\n" % generation)
    job.stdin.flush()
    if job.stdout.readline().strip() != b"0":
        raise SystemExit(f"Generation {generation} was not published. See soak_job.log in --out.")


def main() -> None:
    flags = make_parser(__doc__).parse_args()
    reloads, requests = max(8, int(RELOADS * flags.scale)), int(REQUESTS * flags.scale)
    with open_session("server_soak", flags) as session, contextlib.ExitStack() as stack:
        folder, port, traffic = session.scratch, free_port(), Traffic()
        store = stack.enter_context(contextlib.ExitStack())
        url = store.enter_context(empty_store(port, folder))
        command = [sys.executable, "-m", "benchmarks.server.soak_job", folder / "serving", url]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": REPOSITORY}
        job = stack.enter_context(running(command, flags.out / "soak_job.log", **pipes))
        publish(job, 0)
        options = ["--store", url, "--cache-bytes", CACHE_BYTES, "--poll-seconds", 0.05]
        log = flags.out / "soak_server.log"
        server = stack.enter_context(ServerProcess(folder / "serving", log, *options))
        sending = stack.enter_context(ThreadPoolExecutor(1)).submit(traffic.run, server.port)
        stack.callback(traffic.stop.set)

        def has_caught_up() -> bool:
            if sending.done():
                sending.result()
            done = traffic.counts["right"] + traffic.counts["wrong"]
            return traffic.generation == generation and done >= traffic.quota

        watched, samples, start = psutil.Process(server.process.pid), [], time.monotonic()
        for generation in range(1, reloads + 1):
            traffic.quota = requests * generation // reloads
            publish(job, generation)
            wait_until(has_caught_up, f"generation {generation}", 60)
            samples.append((watched.memory_info().rss / 2**20, watched.num_fds()))
            if generation == reloads // 2:
                traffic.outage[0] = time.monotonic()
                store.close()
                time.sleep(1)
                store.enter_context(empty_store(port, folder))
                time.sleep(1)
                publish(job, generation)
                traffic.outage[1] = time.monotonic()
        traffic.stop.set()
        sending.result()

        counts, taken = traffic.counts, server.metrics()["kse_reloads_total"]
        print(f"{counts.total():,} requests and {taken:.0f} reloads in", end=" ")
        print(f"{time.monotonic() - start:.0f} s:", end=" ")
        outcomes = ("right", "wrong", "failed", "refused without the store")
        print(", ".join(f"{counts[outcome]:,} {outcome}" for outcome in outcomes))
        # The first quarter is the warm-up.
        early, late = (np.median(np.array_split(samples, 4)[part], axis=0) for part in (1, 3))
        print(
            f"Memory {early[0]:.0f} MiB, then {late[0]:.0f}. Files {early[1]:g}, then {late[1]:g}."
        )
        verdicts = [
            Verdict(f"{name}, the last quarter over the second", ratio, at_most=1.05)
            for name, ratio in zip(("Memory", "Open files"), late / early, strict=True)
        ]
        session.finish(verdicts, {"counts": dict(counts), "reloads": taken, "samples": samples})
        if counts["wrong"] or counts["failed"] or not counts["refused without the store"]:
            raise SystemExit("There were wrong answers or failures, or the outage went unnoticed.")


if __name__ == "__main__":
    main()
