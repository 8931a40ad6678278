"""The floor: the time just to touch a step's distinct rows."""

import ctypes
import itertools
import mmap
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders.base import Contender
from benchmarks.workloads import TableShape, Workload


class Floor(Contender):
    def __init__(self, workload: str) -> None:
        loaded = Workload.load(workload)
        self.library = _compile()
        self.storage = [(_allocate(table), _allocate(table)) for table in loaded.tables]
        self.ids = [[_distinct(bags.ids) for bags in batch] for batch in loaded.batches]

    def configurations(self) -> list[str]:
        """When a core is taken, one thread beats several, and a slow floor would flatter us."""
        return [f"threads={count}" for count in sorted({1, len(os.sched_getaffinity(0))})]

    def configure(self, configuration: str) -> None:
        self.library.omp_set_num_threads(int(configuration.removeprefix("threads=")))
        self.batches = itertools.cycle([self._describe(batch) for batch in self.ids])

    def _describe(self, batch: list[np.ndarray]) -> np.ndarray:
        """The `Table` structures of floor.cc."""
        return np.array(
            [
                [rows.ctypes.data, state.ctypes.data, ids.ctypes.data, len(ids), rows.shape[1]]
                for (rows, state), ids in zip(self.storage, batch, strict=True)
            ],
            np.int64,
        )

    def step(self) -> Any:
        tables = next(self.batches)
        self.library.touch(ctypes.c_void_p(tables.ctypes.data), ctypes.c_int64(len(tables)))


def _compile() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library, source = f"{folder}/floor.so", str(Path(__file__).with_suffix(".cc"))
        flags = ["-std=c++17", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library)


def _allocate(table: TableShape) -> np.ndarray:
    memory = mmap.mmap(-1, table.rows * table.width * 4, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.float32).reshape(table.rows, table.width)
    array.fill(1)
    return array


def _distinct(ids: np.ndarray) -> np.ndarray:
    """Keeps the order of arrival: sorted ids would be easier on the memory than real ones."""
    return ids[np.sort(np.unique(ids, return_index=True)[1])]
