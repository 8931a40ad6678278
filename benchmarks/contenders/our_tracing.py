"""The tracing of a step, through the public API alone, so that it runs on any release."""

import time
from pathlib import Path
from typing import Any

import keras_sharded_emb as kse
from benchmarks.contenders.ours import Collection


class Tracing(Collection):
    def __init__(self, workload: str, package: str) -> None:
        imported = Path(kse.__file__).parent
        if not imported.samefile(package):
            raise ImportError(f"The worker imported {imported}, and not {package}.")
        super().__init__(workload, placement="rows")

    def make_optimizer(self) -> Any:
        optimizer = super().make_optimizer()
        # Otherwise the trace would include making the optimizer's state, and would run twice.
        optimizer.build(self.collection.trainable_variables)
        return optimizer

    def trace(self) -> float:
        step: Any = self.compiled_step
        start = time.perf_counter()
        step.get_concrete_function()
        return time.perf_counter() - start
