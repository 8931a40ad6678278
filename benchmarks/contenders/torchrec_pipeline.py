"""TorchRec's `TrainPipelineSparseDist`, which sends the next batch's ids during this step.

Its fused pipeline gains only through a CUDA stream, and its semi-synchronous one reads stale rows.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist


class Pipeline(TrainPipelineSparseDist):
    """On CPUs it has no streams, and the overlap comes from Gloo's own threads.

    The backward pass and the update are the contender's, as in its plain step.
    """

    def __init__(self, model: Any, batches: Iterator[Any], finish: Callable[[Any], None]) -> None:
        def forward(batch: Any) -> tuple[Any, Any]:
            # Not waiting here lets the next ids travel together with these vectors.
            outputs = model(batch)
            return outputs, outputs

        super().__init__(model, _NoOptimizer(), torch.device("cpu"), custom_model_fwd=forward)
        self._finish, self._is_open = finish, True
        self._source = itertools.takewhile(lambda _: self._is_open, batches)

    def step(self) -> Any:
        outputs = self.progress(self._source)
        if not self._pipelined_modules:
            raise RuntimeError("TorchRec did not pipeline the tables.")
        return outputs

    def close(self) -> None:
        """Trains on the batches that are under way, and gives the model back as it was."""
        self._is_open = False
        with contextlib.suppress(StopIteration):
            while True:
                self.progress(self._source)
        self.detach()

    def _backward(self, losses: Any) -> None:
        self._finish(losses)


class _NoOptimizer:
    def zero_grad(self) -> None:
        pass

    def step(self) -> None:
        pass
