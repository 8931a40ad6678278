"""TorchRec over Gloo, with whole tables on each rank and FBGEMM's fused Adagrad.

Row-wise and column-wise sharding were slower on small-tables and on bags like multi-hot's.
"""

import itertools
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import (
    construct_module_sharding_plan,
    data_parallel,
    table_wise,
)
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM

from benchmarks.contenders.dlrm import BOTTOM_LAYERS, DENSE_FEATURES, TOP_LAYERS, Dlrm
from benchmarks.contenders.torch_tables import (
    FBGEMM_SETTINGS,
    TorchContender,
    join_columns,
    join_tables,
)
from benchmarks.contenders.torchrec_pipeline import Pipeline
from benchmarks.workloads import EPSILON, INITIAL_ACCUMULATOR, LEARNING_RATE, Bags

_PIPELINED, _SCHED_BATCH = ", pipelined", ", SCHED_BATCH"

dist.init_process_group(
    "gloo",
    init_method=Path(os.environ["RENDEZVOUS_FILE"]).as_uri(),
    rank=int(os.environ["RANK"]),
    world_size=int(os.environ["WORLD_SIZE"]),
)


def _adagrad(parameters: list[Any]) -> Any:
    return torch.optim.Adagrad(
        parameters,
        LEARNING_RATE,
        initial_accumulator_value=INITIAL_ACCUMULATOR,
        eps=EPSILON,
        fused=True,
    )


def _schedule_gloo(policy: int) -> None:
    """This library runs Gloo's threads under SCHED_BATCH, so TorchRec may try that too."""
    for thread in Path("/proc/self/task").iterdir():
        if "gloo" in (thread / "comm").read_text():
            os.sched_setscheduler(int(thread.name), policy, os.sched_param(0))


class _OfIds(torch.nn.Module):
    """A model of the ids alone. The pipeline needs the tables inside such a module."""

    def __init__(self, inner: torch.nn.Module, *features: torch.Tensor) -> None:
        super().__init__()
        self.inner, self.features = inner, features

    def forward(self, ids: Any) -> Any:
        return self.inner(*self.features, ids)


class TorchRec(TorchContender):
    pipeline: Pipeline | None = None

    def __init__(self, workload: str, replicate: bool = False) -> None:
        """With `replicate`, a table that has no more rows than a batch has ids is on every rank."""
        super().__init__(workload, dist.get_rank(), dist.get_world_size())
        self.copied = [
            index
            for index, table in enumerate(self.tables)
            if replicate and table.rows <= table.mean_bag * self.whole.batch_size
        ]
        self.names = [table.name for table in self.tables]
        self.owners = self._balance()
        # TorchRec works in the order of the owners, and has nothing to permute if given that.
        whole = sorted(self.owners, key=lambda index: (self.owners[index], index))
        self.order = [*self.copied, *whole] if 0 in self.copied else [*whole, *self.copied]
        self.upstream = join_columns([self.part.upstream[index] for index in self.order])
        collection = torchrec.EmbeddingBagCollection(
            [
                torchrec.EmbeddingBagConfig(
                    table.rows, table.width, name=table.name, feature_names=[table.name]
                )
                for table in self.tables
            ],
            device=torch.device("meta"),
        )
        model, path = self.make_model(collection)
        sharder = EmbeddingBagCollectionSharder(
            fused_params={"optimizer": EmbOptimType.EXACT_ADAGRAD, **FBGEMM_SETTINGS}
        )
        plan = construct_module_sharding_plan(
            collection,
            {
                name: table_wise(self.owners[index], compute_kernel="fused")
                if index in self.owners
                else data_parallel()
                for index, name in enumerate(self.names)
            },
            sharder=sharder,
            local_size=self.ranks,
            device_type="cpu",
        )
        self.model = DistributedModelParallel(
            model, device=torch.device("cpu"), plan=ShardingPlan({path: plan}), sharders=[sharder]
        )
        self._find_tables(self.model.module.get_submodule(path))

    def make_model(self, collection: Any) -> tuple[torch.nn.Module, str]:
        """The model to shard, and the collection's path in it."""
        return _OfIds(collection), "inner"

    def _balance(self) -> dict[int, int]:
        """Gives each table, the busiest first, to the rank that has the least work so far."""
        work = [table.mean_bag * table.width for table in self.tables]
        loads, owners = [0.0] * self.ranks, {}
        for index in sorted(
            set(range(len(work))) - set(self.copied), key=lambda index: -work[index]
        ):
            owners[index] = loads.index(min(loads))
            loads[owners[index]] += work[index]
        return owners

    def _find_tables(self, sharded: Any) -> None:
        weights = sharded.state_dict()
        state = sharded.fused_optimizer.state_dict()["state"]
        self.weights, self.accumulators = {}, {}
        # TorchRec has no fused update for replicated tables.
        copies = {name: each for name, each in sharded.named_parameters() if each.requires_grad}
        self.copies_optimizer = _adagrad(list(copies.values())) if self.copied else None
        for index, name in enumerate(self.names):
            key = f"embedding_bags.{name}.weight"
            if self.copies_optimizer and index in self.copied:
                self.weights[index] = copies[key]
                self.accumulators[index] = self.copies_optimizer.state[copies[key]]["sum"]
            elif self.owners[index] == self.rank:
                self.weights[index] = weights[key].local_shards()[0].tensor
                self.accumulators[index] = state[key][f"{name}.momentum1"].local_shards()[0].tensor

    def convert(self, batch: list[Bags], index_type: torch.dtype) -> Any:
        ids, offsets = join_tables([batch[index] for index in self.order], index_type)
        names = [self.names[index] for index in self.order]
        return torchrec.KeyedJaggedTensor(names, ids, lengths=offsets.diff()).sync()

    def configurations(self) -> list[str]:
        choices = super().configurations(), ("", _PIPELINED), ("", _SCHED_BATCH)
        return ["".join(parts) for parts in itertools.product(*choices)]

    def configure(self, configuration: str) -> None:
        if self.pipeline:
            self.pipeline.close()
        super().configure(configuration.removesuffix(_SCHED_BATCH).removesuffix(_PIPELINED))
        _schedule_gloo(os.SCHED_BATCH if _SCHED_BATCH in configuration else os.SCHED_OTHER)
        is_pipelined = _PIPELINED in configuration
        self.pipeline = (
            Pipeline(self.model, self.batches, self.finish_step) if is_pipelined else None
        )

    def step(self) -> Any:
        if self.pipeline:
            return self.pipeline.step()
        outputs = self.model(next(self.batches))
        self.finish_step(outputs)
        return outputs

    def finish_step(self, outputs: Any) -> None:
        """The backward pass and the update."""
        # Unlike `wait`, an attribute keeps the result for the check.
        outputs.values().backward(self.upstream)
        if self.copies_optimizer:
            self.copies_optimizer.step()
            self.copies_optimizer.zero_grad()

    def outputs_to_numpy(self, outputs: Any) -> list[np.ndarray]:
        return [outputs[name].detach().numpy() for name in self.names]

    def read_rows(self, table: int, ids: np.ndarray) -> np.ndarray:
        rows = torch.empty(len(ids), self.tables[table].width)
        if table in self.weights:
            rows = torch.from_numpy(super().read_rows(table, ids))
        dist.broadcast(rows, self.owners.get(table, 0))
        return rows.numpy()

    def traffic(self) -> dict[str, int]:
        # PyTorch counts no bytes, but during steps Gloo is all that writes in this process.
        counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
        return {
            "collectives": dist.group.WORLD._get_sequence_number_for_group(),
            "bytes": int(counters["wchar"]),
        }


class TorchRecDlrm(TorchRec, Dlrm):
    def __init__(self, workload: str) -> None:
        super().__init__(workload)
        self.layers = [each for each in self.model.modules() if isinstance(each, torch.nn.Linear)]
        self.labels = torch.from_numpy(self.dense_features_and_labels()[1])
        self._reset_optimizer()

    def make_model(self, collection: Any) -> tuple[torch.nn.Module, str]:
        bottom = [*BOTTOM_LAYERS, self.tables[0].width]
        model = DLRM(collection, DENSE_FEATURES, bottom, list(TOP_LAYERS), torch.device("cpu"))
        features = torch.from_numpy(self.dense_features_and_labels()[0])
        return _OfIds(model, features), "inner.sparse_arch.embedding_bag_collection"

    def _reset_optimizer(self) -> None:
        self.optimizer = _adagrad([each for layer in self.layers for each in layer.parameters()])

    def finish_step(self, outputs: Any) -> None:
        torch.nn.functional.binary_cross_entropy_with_logits(outputs, self.labels).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def kernel_shapes(self) -> list[tuple[int, int]]:
        return [(layer.in_features, layer.out_features) for layer in self.layers]

    def write_layers(self, kernels: list[np.ndarray]) -> None:
        for layer, kernel in zip(self.layers, kernels, strict=True):
            layer.weight.detach().copy_(torch.from_numpy(kernel.T))
            layer.bias.detach().zero_()
        self._reset_optimizer()

    def read_kernels(self) -> list[np.ndarray]:
        return [layer.weight.detach().numpy().T for layer in self.layers]
