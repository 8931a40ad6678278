"""The DeepFM, DCNv2, DIN and SASRec of `recommenders.py` in PyTorch, with FBGEMM's tables."""

import collections
import itertools
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.nn.functional as functional
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)

from benchmarks.contenders.base import Contender, known_values
from benchmarks.contenders.torch_tables import FBGEMM_SETTINGS
from benchmarks.workloads import BATCHES, EPSILON, INITIAL_ACCUMULATOR, LEARNING_RATE

Batch: TypeAlias = Mapping[str, torch.Tensor]
Layer: TypeAlias = Callable[..., torch.Tensor]

_KERAS_NORM_EPSILON = 1e-3


class TorchRecommender(Contender):
    """A model whose batches and first weights are those of its Keras twin.

    Args:
        arrays: A .npz file. "3/item" is an input of batch 3, and "Dense/2/0" is the first weight
            of the third `Dense` that the twin made.
        rows: The rows of each table.
        width: The width of a row.
        length: The number of features, or of items in a history.
    """

    def __init__(self, arrays: str, rows: int, width: int, length: int) -> None:
        self.arrays = dict(np.load(arrays))
        self.rows = rows
        self.width = width
        self.length = length
        self.dropout = 0.0
        self.tables: list[torch.Tensor] = []
        self.parameters: list[torch.Tensor] = []
        self.layers_taken = collections.Counter[str]()
        self.make_layers()
        self.optimizer = torch.optim.Adagrad(
            self.parameters,
            LEARNING_RATE,
            initial_accumulator_value=INITIAL_ACCUMULATOR,
            eps=EPSILON,
            fused=True,
        )
        self.batches = itertools.cycle(
            [self.convert(self._tensors_under(f"{index}/")) for index in range(BATCHES)]
        )

    def make_layers(self) -> None:
        raise NotImplementedError

    def convert(self, batch: Batch) -> Batch:
        """Joins a batch's ids as FBGEMM takes them, outside the timed step."""
        raise NotImplementedError

    def loss(self, batch: Batch) -> torch.Tensor:
        raise NotImplementedError

    def step(self) -> None:
        self.loss(next(self.batches)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def configurations(self) -> list[str]:
        return [str(threads) for threads in sorted({1, len(os.sched_getaffinity(0))})]

    def configure(self, configuration: str) -> None:
        torch.set_num_threads(int(configuration))

    def set_dropout(self, rate: float) -> None:
        self.dropout = rate

    def first_rows(self, count: int) -> list[Any]:
        return [table[:count].tolist() for table in self.tables]

    def embedding(self, tables: int, *widths: int) -> Layer:
        """Returns a layer from ids `(tables, n)` to their rows, joined as `(n, tables * width)`.

        A row has a part for each of `widths`, and is padded to the multiple of 4 that FBGEMM needs.
        """
        padded = 4 * math.ceil(sum(widths) / 4)
        bags = SplitTableBatchedEmbeddingBagsCodegen(
            [(self.rows, padded, EmbeddingLocation.HOST, ComputeDevice.CPU)] * tables,
            optimizer=EmbOptimType.EXACT_ADAGRAD,
            **FBGEMM_SETTINGS,
        )
        for width, stop in zip(widths, itertools.accumulate(widths), strict=True):
            rows = torch.from_numpy(known_values((self.rows, width), seed=width, limit=0.05))
            for table in bags.split_embedding_weights():
                self.tables.append(table.detach()[:, stop - width : stop].copy_(rows))
        for (accumulators,) in bags.split_optimizer_states():
            accumulators.fill_(INITIAL_ACCUMULATOR)
        return lambda ids: bags(ids.ravel(), torch.arange(ids.numel() + 1))

    def weights(self, kind: str) -> list[torch.Tensor]:
        """Returns the weights of the twin's next layer of this class, to be trained."""
        prefix = f"{kind}/{self.layers_taken[kind]}/"
        self.layers_taken[kind] += 1
        weights = [each.requires_grad_() for each in self._tensors_under(prefix).values()]
        self.parameters += weights
        return weights

    def dense(self) -> Layer:
        return _linear(*self.weights("Dense"))

    def _tensors_under(self, prefix: str) -> dict[str, torch.Tensor]:
        return {
            name.removeprefix(prefix): torch.from_numpy(array)
            for name, array in self.arrays.items()
            if name.startswith(prefix)
        }


def _linear(kernel: torch.Tensor, bias: torch.Tensor | None = None) -> Layer:
    return lambda values: functional.linear(values, kernel.T, bias)


def _click_loss(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    return functional.binary_cross_entropy_with_logits(logits, batch["labels"])


class FeatureModel(TorchRecommender):
    def convert(self, batch: Batch) -> Batch:
        ids = [batch[f"feature_{index}"] for index in range(self.length)]
        return {**batch, "ids": torch.stack(ids)}


class DeepFm(FeatureModel):
    def make_layers(self) -> None:
        self.features = self.embedding(self.length, 1, self.width)
        self.hidden = [(self.dense(), self.weights("BatchNormalization")) for _ in range(2)]
        self.head = self.dense()

    def loss(self, batch: Batch) -> torch.Tensor:
        rows = self.features(batch["ids"]).unflatten(1, (self.length, -1))
        vectors = rows[..., 1 : 1 + self.width].contiguous()
        pairs = vectors.sum(1).square() - vectors.square().sum(1)
        hidden = torch.cat([vectors.flatten(1), batch["numbers"]], 1)
        for dense, (scale, offset, mean, variance) in self.hidden:
            moments = (mean.detach(), variance.detach())
            hidden = functional.batch_norm(
                dense(hidden), *moments, scale, offset, training=True, eps=_KERAS_NORM_EPSILON
            ).relu_()
        shallow = rows[..., 0].sum(1, True) + 0.5 * pairs.sum(1, True)
        return _click_loss(shallow + self.head(hidden), batch)


class Dcn(FeatureModel):
    def make_layers(self) -> None:
        self.features = self.embedding(self.length, self.width)
        self.crosses = [self.weights("LowRankCross") for _ in range(3)]
        self.hidden = [self.dense() for _ in range(2)]
        self.head = self.dense()

    def loss(self, batch: Batch) -> torch.Tensor:
        first = torch.cat([self.features(batch["ids"]), batch["numbers"]], 1)
        crossed = first
        for down, up, bias in self.crosses:
            crossed = torch.addcmul(crossed, first, torch.addmm(bias, crossed @ down, up))
        deep = first
        for dense in self.hidden:
            deep = dense(deep).relu_()
        return _click_loss(self.head(torch.cat([crossed, deep], 1)), batch)


class Din(TorchRecommender):
    def make_layers(self) -> None:
        self.items = self.embedding(1, self.width)
        self.users = self.embedding(1, self.width)
        scorer = self.weights("AttentionPooling")
        self.scorer = [_linear(*scorer[start : start + 2]) for start in (0, 2, 4)]
        self.hidden = [(self.dense(), *self.weights("PReLU")) for _ in range(2)]
        self.head = self.dense()

    def convert(self, batch: Batch) -> Batch:
        return {**batch, "items": torch.cat([batch["item"], batch["history"].ravel()])}

    def loss(self, batch: Batch) -> torch.Tensor:
        count = len(batch["item"])
        candidate, history = self.items(batch["items"]).split([count, count * self.length])
        history = history.view(count, self.length, self.width)
        query = candidate[:, None].expand_as(history)
        scores = torch.cat([query, history, query - history, query * history], -1)
        for dense in self.scorer[:-1]:
            scores = dense(scores).sigmoid_()
        scores = self.scorer[-1](scores).squeeze(-1) * (batch["history"] != 0)
        interest = torch.einsum("bl,bld->bd", scores, history)
        user = self.users(batch["user"])
        hidden = torch.cat([user, candidate, interest, candidate * interest], -1)
        for dense, slopes in self.hidden:
            hidden = functional.prelu(dense(hidden), slopes)
        return _click_loss(self.head(hidden), batch)


class SasRec(TorchRecommender):
    def make_layers(self) -> None:
        self.items = self.embedding(1, self.width)
        (self.positions,) = self.weights("AddPositions")
        self.blocks = [
            (self._norm(), self._attention(), self._norm(), self.dense(), self.dense())
            for _ in range(2)
        ]
        self.last_norm = self._norm()

    def _norm(self) -> Layer:
        weights = self.weights("LayerNormalization")
        return lambda x: functional.layer_norm(x, (self.width,), *weights, _KERAS_NORM_EPSILON)

    def _attention(self) -> Layer:
        *inputs, output_kernel, output_bias = self.weights("MultiHeadAttention")

        def attend(states: torch.Tensor) -> torch.Tensor:
            query, key, value = (
                _linear(kernel.flatten(1), bias.ravel())(states)
                .unflatten(-1, bias.shape)
                .transpose(1, 2)
                for kernel, bias in zip(inputs[::2], inputs[1::2], strict=True)
            )
            # The padding comes last, so the causal mask hides it from every item.
            mixed = functional.scaled_dot_product_attention(
                query, key, value, dropout_p=self.dropout, is_causal=True
            )
            output = _linear(output_kernel.flatten(0, 1), output_bias)
            return output(mixed.transpose(1, 2).flatten(2))

        return attend

    def convert(self, batch: Batch) -> Batch:
        ids = [batch[name] for name in ("history", "positives", "negatives")]
        return {**batch, "ids": torch.stack(ids)}

    def loss(self, batch: Batch) -> torch.Tensor:
        history, *candidates = self.items(batch["ids"]).view(*batch["ids"].shape, self.width)
        states = functional.dropout(history * self.width**0.5 + self.positions, self.dropout)
        for first_norm, attend, second_norm, widen, narrow in self.blocks:
            states = states + attend(first_norm(states))
            hidden = narrow(widen(second_norm(states)).relu_())
            states = states + functional.dropout(hidden, self.dropout)
        states = self.last_norm(states)
        logits = torch.stack([(states * items).sum(-1) for items in candidates], -1)
        is_item = batch["history"] != 0
        return _click_loss(logits[is_item], {"labels": batch["labels"][is_item]})
