"""One rank of a worker: holds a contender at a time and answers the harness in JSON."""

import ctypes
import gc
import importlib
import json
import os
import sys
import traceback
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

_RANK_VARIABLES = ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "RANK")


class Rank:
    contender: Any = None

    def build(self, factory: str, options: dict[str, Any]) -> None:
        module, name = factory.split(":")
        make = getattr(importlib.import_module(f"benchmarks.contenders.{module}"), name)
        self.idle_bytes = _status_bytes("VmRSS")
        # Restarts the kernel's record of the peak, which earlier contenders have raised.
        Path("/proc/self/clear_refs").write_text("5")
        self.contender = make(**options)

    def memory(self) -> dict[str, int]:
        return {"idle": self.idle_bytes, "peak": _status_bytes("VmHWM")}

    def release(self) -> int:
        """Drops the contender, and returns the bytes that it leaves behind."""
        self.contender = None
        # Graphs free their variables only in a second collection.
        gc.collect()
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        return _status_bytes("VmRSS") - self.idle_bytes


def _status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def main(address: str, checkout: str | None = None) -> None:
    if checkout:
        # PYTHONPATH would come after the working folder, which has this checkout's package.
        sys.path.insert(0, checkout)
        sys.dont_write_bytecode = True
    connection = Client(address)

    def send(**fields: Any) -> None:
        connection.send_bytes(json.dumps(fields).encode())

    number = next((int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ), 0)
    send(rank=number, process=os.getpid())
    rank = Rank()
    while True:
        method, *arguments = json.loads(connection.recv_bytes())
        target = rank if hasattr(rank, method) else rank.contender
        try:
            send(result=getattr(target, method)(*arguments))
        except Exception as error:
            traceback.print_exc()
            send(error=type(error).__name__, message=str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
