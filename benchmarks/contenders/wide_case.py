"""A case of the wide benchmark, on each rank of a worker."""

import tempfile
from pathlib import Path

import keras_sharded_emb as kse
from benchmarks.harness.launch import PATIENCE_SECONDS
from benchmarks.harness.workers import open_pool
from benchmarks.wide.cases import all_cases
from benchmarks.wide.timing import Timing


class CaseOnRanks:
    def __init__(self, name: str) -> None:
        kse.init(timeout=PATIENCE_SECONDS)
        self.case = all_cases()[name]

    def run(self, size: int) -> Timing:
        with tempfile.TemporaryDirectory() as logs, open_pool(Path(logs)) as pool:
            return self.case.run(size, pool)
