"""The commands and variables that start a worker's ranks."""

import contextlib
import dataclasses
import os
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.environments import python_for
from benchmarks.harness.link import INTERFACE, Link

# A stopped job must not take its own silence for a dead rank.
PATIENCE_SECONDS = 24 * 3600
_VARIABLES = {
    # oneDNN's matrix products, which TensorFlow turns on by itself only for newer processors.
    "project": {"TF_ENABLE_ONEDNN_OPTS": "1"},
    # Huge pages for large tensors, which PyTorch leaves off by default.
    "torch": {"THP_MEM_ALLOC_ENABLE": "1", "GLOO_SOCKET_IFNAME": "lo"},
    "tfra": {"TF_USE_LEGACY_KERAS": "1"},
}
_MPI_AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


@dataclasses.dataclass(frozen=True)
class Launch:
    """How a worker is started. Contenders with equal launches can use one worker in turn.

    Attributes:
        transport: "gloo", or for this library also "mpi".
        delayed: Whether the two ranks are on the two hosts of a `Link`.
        checkout: Another copy of the project, whose package the worker imports.
    """

    environment: str = "project"
    ranks: int = 1
    kernels: str = "native"
    transport: str = "gloo"
    delayed: bool = False
    checkout: Path | None = None

    def __post_init__(self) -> None:
        if self.delayed and (self.ranks, self.transport) != (2, "gloo"):
            raise ValueError("The delayed link joins two ranks over Gloo.")


class Process(NamedTuple):
    command: list[str]
    variables: dict[str, str]


def plan_processes(
    launch: Launch, socket: Path, link: Link | None, cleanup: contextlib.ExitStack
) -> list[Process]:
    """One launcher, or else a process for each rank. The ranks will report to `socket`."""
    command = [str(python_for(launch.environment)), "-m", "benchmarks.harness.serve", str(socket)]
    variables = {
        **os.environ,
        **_VARIABLES[launch.environment],
        "CUDA_VISIBLE_DEVICES": "",
        "KERAS_SHARDED_EMB_KERNELS": launch.kernels,
        "RENDEZVOUS_FILE": str(socket.with_name("rendezvous")),
    }
    if launch.checkout:
        command.append(str(launch.checkout))
    if launch.ranks == 1:
        return [Process(command, variables)]
    if launch.environment == "project" and not link:
        return [_horovodrun(launch, command, variables)]

    if launch.environment == "project" and link:
        ranks = _horovod_ranks(link, cleanup)
    else:
        common = {
            "WORLD_SIZE": str(launch.ranks),
            "GLOO_SOCKET_IFNAME": INTERFACE if link else "lo",
        }
        ranks = [{**common, "RANK": str(rank)} for rank in range(launch.ranks)]
    return [
        Process(link.hosts[rank].command(command) if link else command, {**variables, **own})
        for rank, own in enumerate(ranks)
    ]


def _horovodrun(launch: Launch, command: list[str], variables: dict[str, str]) -> Process:
    horovodrun = [str(Path(sys.executable).with_name("horovodrun")), "-np", str(launch.ranks)]
    if launch.transport == "mpi":
        mpi = ["--mpi", "--network-interface", "lo"]
        return Process([*horovodrun, *mpi, *command], {**variables, **_MPI_AS_ROOT})
    patience = ["--gloo-timeout-seconds", str(PATIENCE_SECONDS)]
    return Process([*horovodrun, "--gloo", *patience, *command], variables)


def _horovod_ranks(link: Link, cleanup: contextlib.ExitStack) -> list[dict[str, str]]:
    """Does what `horovodrun --gloo` does for two hosts, which it could only reach by ssh."""
    # Benchmarks of one process run without Horovod.
    from horovod.runner.common.util.hosts import HostInfo, get_host_assignments
    from horovod.runner.gloo_run import create_run_env_vars, create_slot_env_vars
    from horovod.runner.http.http_server import RendezvousServer

    slots = get_host_assignments([HostInfo(host.address, 1) for host in link.hosts], 2)
    server = RendezvousServer()
    port = link.hosts[0].call(server.start)
    cleanup.callback(server.stop)
    server.init(slots)
    # Each rank believes that it has a host to itself, but the two still share the cores.
    threads = str(max(1, len(os.sched_getaffinity(0)) // len(slots)))
    common = {
        **create_run_env_vars(link.hosts[0].address, [INTERFACE], str(port)),
        "HOROVOD_GLOO_TIMEOUT_SECONDS": str(PATIENCE_SECONDS),
        "TF_NUM_INTRAOP_THREADS": threads,
        "TF_NUM_INTEROP_THREADS": threads,
    }
    return [{**common, **create_slot_env_vars(slot)} for slot in slots]
