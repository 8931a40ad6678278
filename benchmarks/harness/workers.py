"""Long-lived worker processes, which are stopped whenever it is not their turn."""

import contextlib
import dataclasses
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.harness.environments import REPOSITORY, python_for

# A stopped job must not take its own silence for a dead rank.
PATIENCE_SECONDS = 24 * 3600
_LEAK_LIMIT_BYTES = 400 * 2**20
_VARIABLES = {
    # oneDNN's matrix products, which TensorFlow turns on by itself only for newer processors.
    "project": {"TF_ENABLE_ONEDNN_OPTS": "1"},
    # Huge pages for large tensors, which PyTorch leaves off by default.
    "torch": {"THP_MEM_ALLOC_ENABLE": "1", "GLOO_SOCKET_IFNAME": "lo"},
    "tfra": {"TF_USE_LEGACY_KERAS": "1"},
}


@dataclasses.dataclass(frozen=True)
class Launch:
    """How a worker is started. Contenders with equal launches can use one worker in turn."""

    environment: str = "project"
    ranks: int = 1
    kernels: str = "native"


class WorkerError(RuntimeError):
    def __init__(self, kind: str, message: str, log: Path | None = None) -> None:
        super().__init__(f"{kind}: {message}" + (f" (see {log})" if log else ""))
        self.kind, self.message = kind, message


class Worker:
    """The ranks of one job. They run only while they have a request to answer."""

    def __init__(self, launch: Launch, log: Path) -> None:
        self.launch, self.log = launch, log
        self._folder = tempfile.TemporaryDirectory()
        self._ranks: dict[int, tuple[int, Connection]] = {}
        address = f"{self._folder.name}/socket"
        self._listener = socket.create_server(address, family=socket.AF_UNIX)
        self._launchers = self._start(address)

    def _start(self, address: str) -> list[subprocess.Popen[bytes]]:
        launch = self.launch
        command = [str(python_for(launch.environment)), "-m", "benchmarks.harness.serve", address]
        variables = {
            **os.environ,
            **_VARIABLES[launch.environment],
            "CUDA_VISIBLE_DEVICES": "",
            "KERAS_SHARDED_EMB_KERNELS": launch.kernels,
            "RENDEZVOUS_FILE": f"{self._folder.name}/rendezvous",
        }
        environments = [variables]
        if launch.ranks > 1 and launch.environment == "project":
            horovodrun = [str(Path(sys.executable).with_name("horovodrun")), "--gloo"]
            patience = ["--gloo-timeout-seconds", str(PATIENCE_SECONDS)]
            command = [*horovodrun, "-np", str(launch.ranks), *patience, *command]
        elif launch.ranks > 1:
            environments = [
                {**variables, "RANK": str(rank), "WORLD_SIZE": str(launch.ranks)}
                for rank in range(launch.ranks)
            ]
        with open(self.log, "wb") as log:
            return [
                subprocess.Popen(
                    command,
                    cwd=REPOSITORY,
                    env=each,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    # The kernel hangs up a process group with a stopped member when the shell
                    # that started it exits, so a worker must not share the harness's group.
                    preexec_fn=os.setpgrp,
                )
                for each in environments
            ]

    def _accept_ranks(self) -> None:
        while len(self._ranks) < self.launch.ranks:
            if select.select([self._listener], [], [], 0.5)[0]:
                stream = Connection(self._listener.accept()[0].detach())
                greeting = self._receive(stream)
                self._ranks[greeting["rank"]] = greeting["process"], stream
            elif any(launcher.poll() is not None for launcher in self._launchers):
                raise WorkerError("Exit", "The worker ended while starting.", self.log)

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of `serve.Rank` or of its contender. Returns each rank's result."""
        self._accept_ranks()
        # Idle Horovod and OpenMP threads spin, and would take cores from whoever is being timed.
        self._signal(signal.SIGCONT)
        waiting = {stream: rank for rank, (_, stream) in self._ranks.items()}
        for stream in waiting:
            # A rank that has ended is reported below, when its answer is missing.
            with contextlib.suppress(ConnectionError):
                stream.send_bytes(json.dumps([method, *arguments]).encode())
        results = [None] * len(waiting)
        while waiting:
            for stream in select.select(list(waiting), [], [])[0]:
                results[waiting.pop(stream)] = self._receive(stream)["result"]
        self._signal(signal.SIGSTOP)
        return results

    def _receive(self, stream: Connection) -> Any:
        try:
            reply = json.loads(stream.recv_bytes())
        except (EOFError, ConnectionError):
            raise WorkerError("Exit", "A rank ended, perhaps out of memory.", self.log) from None
        if "error" in reply:
            raise WorkerError(reply["error"], reply["message"], self.log)
        return reply

    def _signal(self, number: int) -> None:
        for process, _ in self._ranks.values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, number)

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        for launcher in self._launchers:
            launcher.terminate()
            launcher.wait()
        for _, stream in self._ranks.values():
            stream.close()
        self._listener.close()
        self._folder.cleanup()


class Pool:
    """Lends workers, so that a framework is imported once and not for every workload."""

    def __init__(self, logs: Path) -> None:
        logs.mkdir(parents=True, exist_ok=True)
        self._logs, self._started = logs, 0
        self._workers: list[Worker] = []
        self._idle: list[Worker] = []

    def take(self, launch: Launch) -> Worker:
        for worker in self._idle:
            if worker.launch == launch:
                self._idle.remove(worker)
                return worker
        self._started += 1
        log = self._logs / f"{self._started}-{launch.environment}-{launch.ranks}-ranks.log"
        self._workers.append(Worker(launch, log))
        return self._workers[-1]

    def give_back(self, worker: Worker) -> None:
        if max(worker.call("release")) > _LEAK_LIMIT_BYTES:
            self.discard(worker)
        else:
            self._idle.append(worker)

    def discard(self, worker: Worker) -> None:
        self._workers.remove(worker)
        worker.close()

    def close(self) -> None:
        for worker in list(self._workers):
            self.discard(worker)


@contextlib.contextmanager
def open_pool(logs: Path) -> Iterator[Pool]:
    # Stopped processes never notice that the harness has gone, so it must end them itself.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    with contextlib.closing(Pool(logs)) as pool:
        yield pool
