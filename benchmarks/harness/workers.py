"""Long-lived worker processes, which are stopped whenever it is not their turn."""

import contextlib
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

from benchmarks.harness.environments import REPOSITORY
from benchmarks.harness.launch import Launch, Process, plan_processes
from benchmarks.harness.link import Link, open_link

_LEAK_LIMIT_BYTES = 400 * 2**20


class WorkerError(RuntimeError):
    def __init__(self, kind: str, message: str, log: Path | None = None) -> None:
        super().__init__(f"{kind}: {message}" + (f" (see {log})" if log else ""))
        self.kind, self.message = kind, message


class Worker:
    """The ranks of one job. They run only while they have a request to answer."""

    def __init__(self, launch: Launch, log: Path, link: Link | None = None) -> None:
        self.launch, self.log = launch, log
        self._cleanup = contextlib.ExitStack()
        self._ranks: dict[int, tuple[int, Connection]] = {}
        address = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()), "socket")
        self._listener = socket.create_server(str(address), family=socket.AF_UNIX)
        self._launchers = self._start(plan_processes(launch, address, link, self._cleanup))

    def _start(self, processes: list[Process]) -> list[subprocess.Popen[bytes]]:
        with open(self.log, "wb") as log:
            return [
                subprocess.Popen(
                    command,
                    cwd=REPOSITORY,
                    env=variables,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    # The kernel hangs up a process group with a stopped member when the shell
                    # that started it exits, so a worker must not share the harness's group.
                    preexec_fn=os.setpgrp,
                )
                for command, variables in processes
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
            if launcher.poll() is None:
                # The whole group, since `horovodrun --mpi` leaves a shell between us and mpirun.
                os.killpg(launcher.pid, signal.SIGTERM)
                os.killpg(launcher.pid, signal.SIGCONT)
            launcher.wait()
        for _, stream in self._ranks.values():
            stream.close()
        self._listener.close()
        self._cleanup.close()


class Pool:
    """Lends workers, so that a framework is imported once and not for every workload."""

    def __init__(self, logs: Path) -> None:
        logs.mkdir(parents=True, exist_ok=True)
        self._logs, self._started = logs, 0
        self._workers: list[Worker] = []
        self._idle: list[Worker] = []
        self._cleanup = contextlib.ExitStack()
        self._link: Link | None = None

    def link(self) -> Link:
        """The link that all delayed workers share. It is made on first use."""
        self._link = self._link or self._cleanup.enter_context(open_link())
        return self._link

    def take(self, launch: Launch) -> Worker:
        for worker in self._idle:
            if worker.launch == launch:
                self._idle.remove(worker)
                return worker
        self._started += 1
        log = self._logs / f"{self._started}-{launch.environment}-{launch.ranks}-ranks.log"
        self._workers.append(Worker(launch, log, self.link() if launch.delayed else None))
        return self._workers[-1]

    def give_back(self, worker: Worker) -> None:
        # Delayed workers are seldom needed, and the largest heats have no memory to spare.
        if worker.launch.delayed or max(worker.call("release")) > _LEAK_LIMIT_BYTES:
            self.discard(worker)
        else:
            self._idle.append(worker)

    def discard(self, worker: Worker) -> None:
        self._workers.remove(worker)
        worker.close()

    def close(self) -> None:
        with self._cleanup:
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
