"""Helpers that build the inputs of the native and the CUDA ops, and set their outputs' shapes."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import tensorflow as tf

from keras_sharded_emb.kernels.interface import Bags, GradientValues, RequestSpec, Update
from keras_sharded_emb.kernels.rules import NATIVE_RULES

# The order of `Sharding::Kind` in core/shared/partition.h.
PARTITION_KINDS = ("mod", "div", "hash")

# An op's inputs and attributes, by name.
OpInputs = dict[str, tf.Tensor | int | Sequence[tf.Tensor | int]]


class FusedUpdates(NamedTuple):
    """Those of a call's updates that one fused op can apply. The others need stock ops.

    Attributes:
        indices: Each update's index in the call.
        rules: Each update's index in `NATIVE_RULES`.
        settings: Each update's float32 `Settings`; see core/shared/formulas.h.
    """

    updates: list[Update]
    indices: list[int]
    rules: list[int]
    settings: list[tf.Tensor]

    @staticmethod
    def among(updates: list[Update]) -> "FusedUpdates":
        """Returns the updates whose optimizer the fused C++ or CUDA op implements."""
        fused = FusedUpdates([], [], [], [])
        by_optimizer: dict[Hashable, tuple[int, tf.Tensor] | None] = {}
        for index, update in enumerate(updates):
            # Most tables share their optimizer, and so the few ops that give its settings.
            optimizer = (update.rule, update.rate.ref(), update.step.ref())
            if optimizer not in by_optimizer:
                by_optimizer[optimizer] = _rule_and_settings(update)
            rule_and_settings = by_optimizer[optimizer]
            if rule_and_settings is None:
                continue
            rule, settings = rule_and_settings
            fused.updates.append(update)
            fused.indices.append(index)
            fused.rules.append(rule)
            fused.settings.append(settings)
        return fused

    @property
    def step(self) -> tf.Tensor | int:
        """The step that seeds the rounding of 16-bit rows, or 0 if all rows are float32."""
        return next((update.rounding.step for update in self.updates if update.rounding), 0)

    def renumbered(self, non_finite: tf.Tensor) -> tf.Tensor:
        """Returns the op's `(update, address)` pairs, with each update's index in the call.

        The op numbers only the fused updates, and the caller of `Kernels.update` all of them.
        """
        if self.indices[-1] == len(self.indices) - 1:
            # No update before the last fused one was left out, so the numbers agree.
            return shaped(non_finite, None, 2)
        indices = tf.gather(tf.constant(self.indices, tf.int64), non_finite[:, 0])
        return tf.stack([indices, non_finite[:, 1]], 1)


def bag_inputs(features: list[Bags]) -> dict[str, list[tf.Tensor]]:
    """Returns an op's `ids`, `splits` and `weights`. An empty tensor stands for None."""
    no_splits = tf.constant([], tf.int64)
    no_weights = tf.constant([], tf.float32)
    return {
        "ids": [bags.ids for bags in features],
        "splits": [no_splits if bags.splits is None else bags.splits for bags in features],
        "weights": [no_weights if bags.weights is None else bags.weights for bags in features],
    }


def partition_numbers(specs: list[RequestSpec]) -> list[int]:
    """Returns the `partitions` attribute of a routing op: six numbers for each feature."""
    numbers = []
    for spec in specs:
        partition = spec.partition
        numbers += [
            PARTITION_KINDS.index(partition.kind),
            partition.rows,
            partition.num_shards,
            partition.ranks,
            partition.first_rank,
            int(spec.may_merge),
        ]
    return numbers


def spec_numbers(specs: list[RequestSpec]) -> list[int]:
    """Returns three flags for each feature, as `RequestSpec` in core/requests.h has them."""
    numbers = []
    for spec in specs:
        numbers += [int(spec.partition.has_short_keys), int(spec.has_splits), int(spec.has_weights)]
    return numbers


def shaped(tensor: tf.Tensor, *shape: int | None) -> tf.Tensor:
    """Sets the static shape of an op's output, and returns the output."""
    tensor.set_shape(shape)
    return tensor


def as_wide_as(tensors: list[tf.Tensor], others: list[GradientValues]) -> list[tf.Tensor]:
    """Sets each tensor's static shape to a matrix as wide as its match in `others`."""
    return [
        shaped(tensor, None, other.shape[1]) for tensor, other in zip(tensors, others, strict=True)
    ]


def _rule_and_settings(update: Update) -> tuple[int, tf.Tensor] | None:
    """Returns an update's rule number and six settings, or None if the fused op lacks the rule.

    The settings are the learning rate, the weight decay times that rate, and four of the rule's
    own.
    """
    rule = update.rule.native(update.rate, update.step)
    if rule is None:
        return None
    decay = update.rate * (update.rule.weight_decay or 0.0)
    unused = [0.0] * (4 - len(rule.settings))
    numbers = [update.rate, decay, *rule.settings, *unused]
    settings = tf.stack([tf.cast(number, tf.float32) for number in numbers])
    return NATIVE_RULES.index(rule.name), settings
