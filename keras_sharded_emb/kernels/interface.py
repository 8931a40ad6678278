"""The `Kernels` protocol, which every kernel set implements, and the types that it exchanges.

Each method takes all the features or tables of a step at once. A *bag* is the ids of one example,
whose rows are summed. An *address* is a row's position in a local table's variables. The *owner* of
an id is the rank that holds its row. `keys.py` has the part that only dynamic tables need.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import tensorflow as tf

from keras_sharded_emb.format.specs.layout import Column
from keras_sharded_emb.format.specs.partition import Partition
from keras_sharded_emb.kernels.keys import KeyKernels
from keras_sharded_emb.kernels.lag import Lag, LagLink
from keras_sharded_emb.kernels.matrices import SumMatrices
from keras_sharded_emb.kernels.rules import Rule
from keras_sharded_emb.kernels.shards import Shards, Uniform

# For each table of a lookup, its link, or None if its rows never lag. With no entries, none lag.
Links = Sequence[LagLink | None]
# A float32 matrix, or what `Kernels.unpack` or `Kernels.split` returns in its place. Only the
# kernel set that made the latter knows its type.
GradientValues: TypeAlias = Any


class Bags(NamedTuple):
    """Bags of ids or addresses, stored end to end.

    Attributes:
        ids: int64 `(n,)`, or string keys that their owner has yet to look up.
        splits: int64 `(bags + 1,)`, where each bag starts, or None when every bag has one id.
        weights: float32 `(n,)`, or None when all are 1.
        has_missing_rows: Whether some addresses may be -1, which stands for a row of zeros.
    """

    ids: tf.Tensor
    splits: tf.Tensor | None = None
    weights: tf.Tensor | None = None
    has_missing_rows: bool = False


class Messages(NamedTuple):
    """A message for each rank, joined in rank order. `lengths` is int32 `(ranks,)`."""

    values: tf.Tensor
    lengths: tf.Tensor


class RequestSpec(NamedTuple):
    """What all ranks know of a feature's requests before any are sent.

    Attributes:
        may_merge: Whether repeats of an id may be sent once. Otherwise the owner sees every
            occurrence, and can count them.
    """

    partition: Partition
    may_merge: bool
    has_splits: bool
    has_weights: bool


class Routes(NamedTuple):
    """The requests that one rank sends to the owners, for all features.

    A *request* is a bag to sum: either an owner's part of one of a feature's bags, or one distinct
    row. Rows are requested when there are no more of them than parts, so that neither direction is
    larger. The owner need not know which it is. An *answer* is a request's sum.

    Attributes:
        messages: int32 words. Each message starts with the sender's `Kernels.find_bad_id`, as two
            int64 numbers. Then come each feature's number of keys and, with splits, of requests.
            Last come each feature's keys (see `Partition.key`; one word if short, else two), any
            lengths of its requests, and any weights.
        request_counts: int32 `(features, ranks)`, the number of requests for each owner.
        word_counts: int32 `(features, ranks)`, each feature's part of each message.
        answers: For each feature, the bags that pool the answers into the feature's own bags. The
            native set joins them in one tensor.
    """

    messages: Messages
    request_counts: tf.Tensor
    word_counts: tf.Tensor
    answers: list[Bags] | tf.Tensor


class Requests(NamedTuple):
    """The requests that one owner has received from all ranks.

    Attributes:
        features: Each feature's requests, in rank order.
        request_counts: int32 `(features, ranks)`, how many of them came from each rank.
        bad_ids: int64 `(ranks, 2)`, each rank's `Kernels.find_bad_id`.
    """

    features: list[Bags]
    request_counts: tf.Tensor
    bad_ids: tf.Tensor


class PackedLayout(NamedTuple):
    """The sizes of the parts of a `PackedVectors`.

    Attributes:
        counts: int32 `(features, ranks)`, how many vectors each feature has for each rank.
        widths: The length of each feature's vectors.
    """

    counts: tf.Tensor
    widths: list[int]
    own_rank: int
    ranks: int


class PackedVectors(NamedTuple):
    """A vector for each request, laid out for an all-to-all: its sum, or that sum's gradient.

    Attributes:
        messages: float32, each with its rank's vectors in the order of the features. This rank's
            own message is empty.
        own: The vectors that stay on this rank, flat: a tensor for each feature, or one for all in
            the native set.
    """

    messages: Messages
    own: list[tf.Tensor] | tf.Tensor
    layout: PackedLayout


class Gradient(NamedTuple):
    """The gradients `(bags, width)` of the sums over some bags of addresses.

    `values` that came from `Kernels.unpack`, `split` or `unpack_replicas` may be passed only to the
    same kernel set's `merge`, `pack_replicas` and `update`. Any others are ordinary tensors.
    """

    bags: Bags
    values: GradientValues


class RowIds(NamedTuple):
    """A table's seed and a way to find each row's id, which together fix its random numbers.

    A row's key `k` is its address, or what `keys` has at that address. With `n` starts, its id is
    `starts[k % n] + k // n * step`.
    """

    seed: tf.Variable
    keys: Shards | None
    starts: list[int]
    step: int

    @property
    def variables(self) -> list[tf.Variable]:
        return [self.seed, *(self.keys or [])]

    @property
    def numbers(self) -> list[int]:
        """The fields other than variables, as `RowIdsSpec` in native/ops/variables.h reads them."""
        return [int(self.keys is not None), self.step, len(self.starts), *self.starts]


class Rounding(NamedTuple):
    """The inputs that fix a step's stochastic rounding of rows to 16 bits. `step` is int64."""

    ids: RowIds
    step: tf.Tensor


class Update(NamedTuple):
    """One table's optimizer step. Repeated addresses in `gradients` are summed.

    Attributes:
        rate: The learning rate.
        step: The step's number, from 1, as a float.
        slots: The optimizer's state, in the order of `rule.slots()`.
        changed_bits: uint8 `(n,)`. The row at an address `a` below `8 * n` sets bit `a % 8` of byte
            `a // 8` when it changes.
        rounding: None for rows in float32. Its step is the same in all updates of a call.
        lag: If given, each touched row first catches up, and is stamped with the next step of its
            history. A row in 16 bits is then also rounded in between, as for the negated step.
    """

    rule: Rule
    rate: tf.Tensor
    step: tf.Tensor
    rows: Shards
    slots: list[Shards]
    gradients: list[Gradient]
    changed_bits: tf.Variable
    rounding: Rounding | None = None
    lag: Lag | None = None


class BestRows(NamedTuple):
    """Each query's top scores and their ids, `(queries, k)`. An empty entry scores `-inf`."""

    scores: tf.Tensor
    ids: tf.Tensor


class ScoredBlock(NamedTuple):
    """Queries, and one block of the rows that a softmax scores them against.

    Attributes:
        targets: For each query, the position in `rows` of the row that its sum leaves out. One that
            is out of range leaves out none.
    """

    queries: tf.Tensor
    rows: tf.Tensor
    targets: tf.Tensor


class ExpSums(NamedTuple):
    """For each query, sums over rows of `exp(logit - peak)`, where `peak` is its highest logit.

    Attributes:
        total: The sum of those terms.
        rows: The sum of the rows, each times its term. Its width is 0 unless the caller needs it.
    """

    peak: tf.Tensor
    total: tf.Tensor
    rows: tf.Tensor


class Kernels(KeyKernels, Protocol):
    """The arithmetic on a table's rows. The native, portable and CUDA sets implement it."""

    name: str
    # Whether a traced lookup finds a lag that was linked after the trace, without tracing again.
    follows_links: bool
    # Whether its ops refuse row splits that do not match their ids.
    checks_splits: bool

    def keep_ids(self, bags: Bags, is_kept: tf.Tensor) -> Bags:
        """Returns the same number of bags, with only the ids at which `is_kept` is true."""

    def find_bad_id(self, ids: list[tf.Tensor], limits: list[int]) -> tf.Tensor:
        """Returns the first feature that has an id out of range and that id, or `[-1, -1]`.

        A feature's ids must be from 0 to its limit minus 1. The limit 0 allows any id.
        """

    def route(self, features: list[Bags], specs: list[RequestSpec], bad_id: tf.Tensor) -> Routes:
        """Splits each feature's bags into requests for the owners, and writes the messages.

        An owner is the rank that holds a row, and a request is a bag for it to sum. Every message
        also carries `bad_id`, the result of `find_bad_id`.
        """

    def read_requests(self, arrived: Messages, specs: list[RequestSpec]) -> Requests:
        """Returns the requests in the messages of `route` that have reached this rank."""

    def write_strings(
        self, strings: tf.Tensor, key_hashes: tf.Tensor, partition: Partition, sender: int
    ) -> tuple[tf.Tensor, Messages]:
        """Returns a *string index* for each string key, and a message for each owner.

        A message lists that owner's distinct strings: their number, their lengths and their bytes,
        with zeros to fill a word. The `n`-th string in the message for `owner` has the index `(n *
        ranks + sender) * ranks + owner`.
        """

    def read_strings(self, arrived: Messages, keys: tf.Tensor, ranks: int) -> tf.Tensor:
        """Returns the string for each of `keys`, from the messages of `write_strings`.

        A key is `n * ranks + sender`, for the `n`-th string in that sender's message.
        """

    def pool_packed(
        self, tables: list[Shards], features: list[Bags], served: PackedLayout, links: Links = ()
    ) -> PackedVectors:
        """Returns the sums of `pool`, laid out to be sent to the ranks that asked for them.

        `served` says how many of each feature's bags each rank asked for.
        """

    def combine_packed(
        self, arrived: PackedVectors, routes: Routes, output: SumMatrices, positions: list[int]
    ) -> None:
        """Makes each bag's sum, by adding up the answers from the ranks that own its rows.

        The features' sums go to those `positions` of `output`.
        """

    def spread_packed(
        self,
        gradients: dict[int, GradientValues],
        routes: Routes,
        asked: PackedLayout,
        scale: tf.Tensor,
    ) -> PackedVectors:
        """Returns the gradients of some features' answers, times `scale`, laid out to be sent.

        An answer is a sum of rows that their owning rank sent.

        Args:
            gradients: The gradients of the bags' sums, by each feature's index in `routes`.
            asked: The layout of those features' requests alone.
        """

    def unpack(self, arrived: PackedVectors) -> list[GradientValues]:
        """Returns each feature's vectors in rank order, for use as `Gradient.values`."""

    def pool(
        self, tables: list[Shards], features: list[Bags], links: Links = ()
    ) -> list[tf.Tensor]:
        """Returns the weighted sum of each bag's present rows, for each feature and its table."""

    def pool_into(
        self,
        tables: list[Shards],
        features: list[Bags],
        links: Links,
        output: SumMatrices,
        positions: list[int],
    ) -> None:
        """Makes the sums of `pool`, which go to those `positions` of `output`."""

    def split(self, gradient: tf.Tensor, widths: list[int]) -> list[GradientValues]:
        """Returns each feature's columns of the gradient of a matrix that holds several."""

    def link(self, link: LagLink, lag: Lag | None) -> None:
        """Makes every lookup that takes `link` catch up by `lag`, even one traced earlier."""

    def combine(self, sources: list[tf.Tensor], features: list[Bags]) -> list[tf.Tensor]:
        """Returns the sums of `pool`, for rows that are in tensors and not in variables."""

    def spread(
        self, gradients: list[Gradient], counts: tf.Tensor, scale: tf.Tensor
    ) -> list[tf.Tensor]:
        """Returns dense gradients, times `scale`, of the matrices whose rows `combine` summed.

        `counts` has each matrix's number of rows.
        """

    def pack_replicas(
        self, tables: list[list[Gradient]], shapes: list[tuple[int, int]], scale: tf.Tensor
    ) -> tf.Tensor:
        """Returns replicated tables' gradients, times `scale`, as one vector for an allreduce.

        Each table has a dense gradient of its shape, and then a flag for every row, which is
        positive if the row was touched and `scale` is not 0.
        """

    def unpack_replicas(self, flat: tf.Tensor, shapes: list[tuple[int, int]]) -> list[Gradient]:
        """Returns each table's gradient from `pack_replicas`. Untouched rows get the address -1."""

    def merge(self, tables: list[list[Gradient]]) -> list[Gradient]:
        """Returns each table's distinct addresses, with their summed gradients."""

    def update(self, updates: list[Update]) -> tf.Tensor:
        """Merges the gradients, and changes the touched rows and their slots.

        Returns:
            int64 `(n, 2)`: the update's index and the address of each row that it has made
                *non-finite*. That is, in the row or a slot a finite value is so no longer, or an
                infinite one is now NaN.
        """

    def interact(self, parts: list[tf.Tensor], with_self: bool) -> tf.Tensor:
        """Returns the dot products among each example's vectors, in the order of `np.tril_indices`.

        Each part is `(examples, vectors, width)`. The result has gradients.
        """

    def keep_best(
        self, best: BestRows, queries: tf.Tensor, rows: tf.Tensor, ids: tf.Tensor, excluded: Bags
    ) -> BestRows:
        """Returns each query's top `k` among `best` and `rows`, in no promised order.

        A higher dot product is better, and then a lower id. A NaN score is skipped. `excluded` has
        a bag of ascending ids for each query, which are skipped too.
        """

    def add_exp_sums(self, sums: ExpSums, block: ScoredBlock) -> ExpSums:
        """Returns a softmax's running `sums`, plus `exp(logit - peak)` of the block's rows."""

    def softmax_gradient(
        self, block: ScoredBlock, peak: tf.Tensor, weighted_queries: tf.Tensor
    ) -> tf.Tensor:
        """Returns each row's sum over queries of `exp(logit - peak) * weighted_queries`.

        `peak` is each query's highest logit.
        """

    def new_shard(
        self, ids: range, column: Column, seed: int, initial: Uniform, trainable: bool = True
    ) -> tf.Variable:
        """Returns a variable with the initial rows of `ids`, made without a second copy."""
