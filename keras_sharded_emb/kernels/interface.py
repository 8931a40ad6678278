"""What a kernel set does. Each method takes all the features or tables of a step at once."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from keras_sharded_emb.kernels.rules import Rule
from keras_sharded_emb.specs.partition import Partition

# One column of a rank's rows. Address `a` is row `a // len(shards)` of shard `a % len(shards)`.
Shards = list[tf.Variable]


class Bags(NamedTuple):
    """Bags of ids or addresses, flat.

    Attributes:
        ids: int64 `(n,)`.
        splits: int64 `(bags + 1,)`, or None when every bag has one id.
        weights: float32 `(n,)`, or None when all are 1.
        gaps: Whether some addresses may be -1, which stands for a row of zeros.
    """

    ids: tf.Tensor
    splits: tf.Tensor | None = None
    weights: tf.Tensor | None = None
    gaps: bool = False


class Route(NamedTuple):
    """A feature's requests, in the order of their owners.

    A request is a bag to sum: either an owner's part of one of the feature's bags, or one
    distinct row. Rows are asked for when there are no more of them than parts, so that
    neither direction is larger. The owner need not know which it is.

    Attributes:
        keys: What the owners are asked for; see `Partition.key`.
        lengths: int32, the number of keys in each request.
        weights: One for each key, if the feature has weights.
        key_counts: int32 `(ranks,)`, the number of keys for each owner.
        bag_counts: int32 `(ranks,)`, the number of requests for each owner.
        answers: Pools the answers into the feature's own bags.
    """

    keys: tf.Tensor
    lengths: tf.Tensor
    weights: tf.Tensor | None
    key_counts: tf.Tensor
    bag_counts: tf.Tensor
    answers: Bags


class Gradient(NamedTuple):
    """The gradients `(bags, width)` of the sums over some bags of addresses."""

    bags: Bags
    values: tf.Tensor


class Update(NamedTuple):
    """One table's optimizer step. `step` counts from 1; repeats in `gradients` are summed."""

    rule: Rule
    rate: tf.Tensor
    step: tf.Tensor
    rows: Shards
    slots: list[Shards]
    gradients: list[Gradient]


class Uniform(NamedTuple):
    """Initial values from `offset` to `offset + scale`."""

    offset: float
    scale: float


@dataclass
class KeyedRows:
    """A dynamic table on one rank. Its addresses run from 0 to `size - 1`.

    Attributes:
        index: The kernel set's own map from key to address.
        keys: int64 `(rows, 1)`, the key at each address.
        rows: None for a table that only counts.
    """

    index: Any
    size: tf.Variable
    seed: tf.Variable
    keys: Shards
    rows: Shards | None
    initial: Uniform


class Kernels(Protocol):
    name: str
    # How many variables share a dynamic table's column.
    stripes: int

    def find_bad_id(self, ids: list[tf.Tensor], limits: list[int]) -> tf.Tensor:
        """The first feature with an id out of range and that id, or -1s. A limit of 0 is none."""

    def route(
        self, features: list[Bags], partitions: list[Partition], may_merge: list[bool]
    ) -> list[Route]:
        """Splits features by owner. Without `may_merge` the owner sees every occurrence."""

    def pool(self, tables: list[Shards], features: list[Bags]) -> list[tf.Tensor]:
        """The weighted sum of each bag's rows."""

    def combine(self, sources: list[tf.Tensor], features: list[Bags]) -> list[tf.Tensor]:
        """`pool` over tensors."""

    def spread(
        self, gradients: list[Gradient], counts: tf.Tensor, scale: tf.Tensor
    ) -> list[tf.Tensor]:
        """The gradients of `combine`'s sources, which have `counts` rows, times `scale`."""

    def merge(self, tables: list[list[Gradient]]) -> list[Gradient]:
        """Each table's distinct addresses, with their summed gradients."""

    def update(self, updates: list[Update]) -> None:
        """Merges the gradients and changes the touched rows and their slots."""

    def new_shard(self, ids: range, width: int, seed: int, initial: Uniform) -> tf.Variable:
        """A variable with the initial rows of `ids`, made without a second copy."""

    def reserve(self, shards: Shards, size: tf.Tensor, fill: float) -> None:
        """Grows a dynamic table's column to at least `size` addresses."""

    def new_index(self) -> Any:
        """An empty `KeyedRows.index`."""

    def find_rows(
        self, tables: list[KeyedRows], keys: list[tf.Tensor], create: bool
    ) -> list[tf.Tensor]:
        """The keys' addresses. An unknown key gets -1 or, with `create`, a new row."""

    def reindex(self, table: KeyedRows, removed: tf.Tensor) -> None:
        """Brings the index in line with `table.keys` after rows were removed and moved."""
