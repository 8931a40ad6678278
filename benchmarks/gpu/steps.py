"""A training step on the core and on PyTorch, from the same rows and with the same batches."""

from typing import Any

import numpy as np
import torch

from benchmarks.gpu import interface
from benchmarks.gpu.core import Core
from benchmarks.gpu.interface import counted
from benchmarks.workloads import EPSILON, INITIAL_ACCUMULATOR, LEARNING_RATE, Workload


def initial_rows(workload: Workload, table: int, device: str) -> torch.Tensor:
    torch.manual_seed(table)
    shape = workload.tables[table]
    return torch.empty((shape.rows, shape.width), device=device).uniform_(-0.05, 0.05)


class CoreStep:
    """Like the TensorFlow ops it has spoiled rows listed, but it does not wait to read the list."""

    def __init__(self, core: Core, workload: Workload, rule: str) -> None:
        self.core = core
        self._kept: list[torch.Tensor] = []
        device = core.device.name
        self.rows = [initial_rows(workload, i, device) for i in range(len(workload.tables))]
        self.sums = [torch.empty(each.shape, device=device) for each in workload.upstream]
        settings = self._put(np.array([LEARNING_RATE, 0, EPSILON, 0, 0, 0], np.float32))
        tables = []
        for rows in self.rows:
            table = interface.Table(interface.RULES.index(rule), settings, self._struct(rows))
            if rule == "adagrad":
                table.slots[0] = self._struct(torch.full_like(rows, INITIAL_ACCUMULATOR))
            tables.append(table)
        upstream = [self._put(each) for each in workload.upstream]
        most_ids = max(sum(len(ids) for ids, _ in batch) for batch in workload.batches)
        spoiled = self._put(np.zeros((most_ids, 2), np.int64)), self._put(np.zeros(1, np.int64))
        self.calls = []
        for batch in workload.batches:
            lookups, gradients = [], []
            for i, (shape, (ids, offsets)) in enumerate(zip(workload.tables, batch, strict=True)):
                splits = (
                    None if shape.shortest_bag == shape.longest_bag == 1 else self._put(offsets)
                )
                bags = interface.Bags(self._put(ids), splits, None, len(ids), len(offsets) - 1)
                lookups.append(interface.Lookup(tables[i].rows, bags, self.sums[i].data_ptr()))
                gradients.append(interface.Gradient(bags, upstream[i], i))
            update = (*counted(gradients), *counted(tables), *spoiled)
            self.calls.append({"kse_pool": counted(lookups), "kse_update": update})
        self.context = core.context(self._put(np.zeros(1, np.int32)))

    def _put(self, values: np.ndarray) -> int:
        self._kept.append(torch.from_numpy(values).to(self.core.device.name))
        return self._kept[-1].data_ptr()

    def _struct(self, matrix: torch.Tensor) -> interface.Rows:
        self._kept.append(matrix)
        return interface.rows_at([matrix.data_ptr()], matrix.shape[1], len(matrix))

    def step(self, batch: int) -> None:
        for name, arguments in self.calls[batch].items():
            while not self.core.call(name, self.context, *arguments):
                self.scratch = self.core.empty(self.context.scratch_bytes)
                self.context.scratch = self.scratch.data_ptr()

    def result(self, table: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The last step's sums, and the rows."""
        return self.sums[table], self.rows[table]


class TorchStep:
    """Sparse `EmbeddingBag`s. If `joined`, tables of one width share one, which saves launches."""

    def __init__(
        self, device: str, workload: Workload, rule: str, joined: bool, index_type: torch.dtype
    ) -> None:
        torch.sparse.check_sparse_tensor_invariants.disable()
        self.workload = workload
        by_key: dict[int, list[int]] = {}
        for i, shape in enumerate(workload.tables):
            by_key.setdefault(shape.width if joined else i, []).append(i)
        groups = list(by_key.values())
        # Each table's group, its place there, and its first row there.
        self.places = {
            table: (number, place, sum(workload.tables[i].rows for i in group[:place]))
            for number, group in enumerate(groups)
            for place, table in enumerate(group)
        }
        self.bags = [
            torch.nn.EmbeddingBag.from_pretrained(
                torch.cat([initial_rows(workload, i, device) for i in group]),
                freeze=False,
                mode="sum",
                sparse=True,
            )
            for group in groups
        ]
        weights = [bag.weight for bag in self.bags]
        self.optimizer: Any = (
            torch.optim.SGD(weights, LEARNING_RATE)
            if rule == "sgd"
            else torch.optim.Adagrad(
                weights, LEARNING_RATE, initial_accumulator_value=INITIAL_ACCUMULATOR, eps=EPSILON
            )
        )
        self.upstream = [
            torch.cat([torch.from_numpy(workload.upstream[i]).to(device) for i in group])
            for group in groups
        ]
        self.inputs = [
            [
                [torch.from_numpy(x).to(device, index_type) for x in self._join(batch, group)]
                for group in groups
            ]
            for batch in range(len(workload.batches))
        ]

    def _join(self, batch: int, group: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The group's ids, and where each bag starts."""
        bags = self.workload.batches[batch]
        lengths = np.concatenate([np.diff(bags[i].offsets) for i in group])
        ids = np.concatenate([bags[i].ids + self.places[i][2] for i in group])
        return ids, np.cumsum(lengths) - lengths

    def step(self, batch: int) -> None:
        self.sums = [
            bag(*inputs) for bag, inputs in zip(self.bags, self.inputs[batch], strict=True)
        ]
        torch.autograd.backward(self.sums, self.upstream)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def result(self, table: int) -> tuple[torch.Tensor, torch.Tensor]:
        group, place, first_row = self.places[table]
        sums = self.sums[group].detach().split(self.workload.batch_size)[place]
        return sums, self.bags[group].weight.detach()[first_row:]
