"""Pooling fixed groups of another layer's rows."""

import itertools
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from typing_extensions import Unpack

from keras_sharded_emb.analysis.regions import declared
from keras_sharded_emb.analysis.values import SAME
from keras_sharded_emb.compat.classes import WithoutAutoConfig
from keras_sharded_emb.compat.graphs import custom_gradient
from keras_sharded_emb.distributed.errors import require
from keras_sharded_emb.embedding.layers.arguments import (
    LayerOptions,
    Shape,
    TensorOrSymbolic,
)
from keras_sharded_emb.embedding.layers.base import output_shape
from keras_sharded_emb.embedding.layers.batch_axis import looked_up
from keras_sharded_emb.embedding.layers.borrowing import BorrowedTable, BorrowingLayer
from keras_sharded_emb.embedding.lookup.inputs import AnyTensor, flatten
from keras_sharded_emb.embedding.lookup.interception import Lookup, interceptor
from keras_sharded_emb.embedding.tables.local_table import LocalTable
from keras_sharded_emb.embedding.tables.table import COMBINERS, CombinerName
from keras_sharded_emb.format.specs.string_keys import as_bytes, as_str, format_key, join_strings
from keras_sharded_emb.kernels.interface import Bags, Gradient
from keras_sharded_emb.kernels.portable.bags import bag_numbers, splits_of
from keras_sharded_emb.kernels.portable.string_keys import key_hashes_of

# What a user gives as `groups`: each group's members, by the group's id or position.
Members: TypeAlias = Collection[int] | Collection[str] | Collection[bytes]
GroupsArgument: TypeAlias = Mapping[Any, Members] | Iterable[Members] | tf.RaggedTensor


class Memberships:
    """The group ids and their members, in variables so that no graph holds a copy.

    Attributes:
        ids: The group ids. Integers ascend, and strings are in the order of their key hashes.
        splits: Group `i` has the members from `splits[i]` up to `splits[i + 1]`.
        members: The members of all groups, end to end.
        checksum: A CRC-32 of those three.
    """

    def __init__(self, ids: np.ndarray, splits: np.ndarray, members: np.ndarray) -> None:
        """Puts the groups into variables.

        Args:
            ids: The group ids, ascending, or for strings in the order of their hashes.
            splits: Group `i` has the members from `splits[i]` up to `splits[i + 1]`.
            members: The table's ids that the groups consist of, end to end.
        """
        self.has_string_keys = ids.dtype == object
        with tf.init_scope():
            self.ids = _frozen_variable(ids)
            self.splits = _frozen_variable(splits)
            self.members = _frozen_variable(members)
            self._sort_keys = self.ids
            if self.has_string_keys:
                self._sort_keys = tf.Variable(key_hashes_of(ids), trainable=False)
            self._first = int(self._sort_keys[0])
            self._last = int(self._sort_keys[-1])
        self.checksum = _checksum([ids, splits, members])
        # Without gaps between the ids, a subtraction finds a group, and no search is needed.
        self._consecutive = self._last - self._first == len(ids) - 1

    def bags(self, groups: tf.Tensor, owner: str) -> Bags:
        """Returns the members of each group id in `groups`, as one bag for each.

        An unknown id fails when the ops run, with a message that starts with `owner`.
        """
        indices = self._indices_of(groups)
        with tf.control_dependencies([self._assert_known(groups, indices, owner)]):
            starts = self.splits.sparse_read(indices)
            ends = self.splits.sparse_read(indices + 1)
        # As tf.ragged.range, which has no GPU kernel.
        splits = splits_of(ends - starts)
        steps = tf.range(splits[-1])
        positions = steps + tf.gather(starts - splits[:-1], bag_numbers(Bags(steps, splits)))
        return Bags(self.members.sparse_read(positions), splits)

    def _indices_of(self, groups: tf.Tensor) -> tf.Tensor:
        """Returns each group's index in `self.ids`. An unknown group gets that of another."""
        known = self._sort_keys.read_value()
        wanted = key_hashes_of(groups) if self.has_string_keys else groups
        if self._consecutive:
            return tf.clip_by_value(wanted, self._first, self._last) - self._first
        return tf.minimum(tf.searchsorted(known, wanted), tf.size(known) - 1)

    def _assert_known(self, groups: tf.Tensor, indices: tf.Tensor, owner: str) -> tf.Operation:
        """Returns an op that fails unless each of `groups` is the id at its index in `self.ids`.

        `owner` names the layer in the message.
        """
        found = tf.gather(self.ids.read_value(), indices)
        unknown = tf.boolean_mask(groups, tf.not_equal(found, groups))[:1]
        named = tf.strings.reduce_join(
            unknown if self.has_string_keys else tf.strings.as_string(unknown)
        )
        message = tf.strings.join([f"{owner} has no group ", named, ". Add it to `groups`."])
        return require(tf.size(unknown) == 0, message)


@keras.saving.register_keras_serializable("keras_sharded_emb")
class GroupEmbedding(WithoutAutoConfig, BorrowingLayer):
    """Maps a group's id to the pooled rows of its members, in another layer's table.

    The layer has no rows of its own. Its gradients join those of the table's other lookups in one
    update. Every rank keeps all the member lists, which are part of the model's definition and of
    its exports, and not of the state that `restore` loads.

    Every rank must make the layer, with the same groups, and call it on data.

    Args:
        embedding: A `ShardedEmbedding`, a `DynamicEmbedding` or `collection.tables[name]`.
        groups: A dict from int64 or string group ids to lists of the table's ids. It may also be a
            list of lists or a ragged tensor, whose groups count from 0. Groups may overlap or be
            empty.
        combiner: How to pool a group's rows. `"sum"` adds them up, `"mean"` divides that by their
            number, and `"sqrtn"` by its square root. An empty group gives zeros.
        **kwargs: Keras's layer arguments `name` and `dtype`. To freeze the rows, freeze
            `embedding`.

    Shapes:
        Group ids `(...)` give `(..., output_dim)`. Ragged and sparse ones give a mask too.

    Raises:
        TypeError: If `embedding` or `groups` is of another kind.
        ValueError: If `groups` is empty, a member is outside a fixed table, `combiner` is unknown,
            or `trainable` is False.

    Example:

    ```python
    items = kse.ShardedEmbedding(10, 8)
    categories = kse.GroupEmbedding(items, {0: [0], 1: [2, 3, 4], 2: [5, 6, 7, 8, 9]})
    assert np.allclose(categories([1])[0], items.read_rows([2, 3, 4]).mean(0), atol=1e-7)
    ```
    """

    def __init__(
        self,
        embedding: BorrowedTable,
        groups: GroupsArgument,
        *,
        combiner: CombinerName = "mean",
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        if combiner not in COMBINERS[:-1]:
            raise ValueError(f"combiner is {combiner!r}. Use one of {COMBINERS[:-1]}.")
        super().__init__(embedding, **kwargs)
        self.combiner = combiner
        ids, splits, members = _sorted_groups(groups, self.local_table)
        outside = self.local_table.out_of_range(members)
        if len(outside):
            group = format_key(ids[np.searchsorted(splits, outside[0], "right") - 1])
            raise ValueError(
                f"{self.local_table.label} has {self.local_table.input_dim:,} rows, but group "
                f"{group} has the member {members[outside[0]]}. Raise input_dim, or mend the group."
            )
        self._memberships = Memberships(ids, splits, members)

    @property
    def checksum(self) -> int:
        """A checksum of the groups and their members, for the ranks to compare."""
        return self._memberships.checksum

    def call(self, ids: AnyTensor, training: bool | None = None) -> tf.Tensor:
        """Looks up the members of each group, and pools their rows.

        Every rank must make the call. The ranks' batches may differ.

        Args:
            ids: Group ids of any shape, in a dense, ragged or sparse tensor.
            training: Keras's flag. With True, a dynamic table creates rows for new members. A
                training step of `fit` also creates them for any call under its gradient tape.

        Returns:
            A dense tensor of shape `(*ids.shape, output_dim)`.

        Raises:
            tf.errors.InvalidArgumentError: If an id is not among the layer's `groups`.
        """
        local_table = self.local_table
        # Tells the batch-axis analysis that the vectors keep the batch axis of `ids`.
        return declared(
            lambda op, values: looked_up(op, local_table, values[0], SAME, None),
            ids,
            lambda: self._vectors(ids, training),
            acts=True,
        )

    def _vectors(self, ids: AnyTensor, training: bool | None) -> tf.Tensor:
        """Pools the members of the groups in `ids`, and returns a vector for each id."""
        flat, reshape = flatten(
            ids, None, False, None, self.label, None, self._memberships.has_string_keys
        )
        if self.local_table.counts_keys and interceptor.get() is None:
            # Admission and eviction count every occurrence, however the ranks share the batch.
            groups = flat.ids
            positions = tf.range(tf.size(flat.ids, tf.int64))
        else:
            groups, positions = tf.unique(flat.ids, tf.int64)
        bags = self._memberships.bags(groups, self.label)
        (pooled,) = self.embedding.look_up(
            [Lookup(None, self.local_table, bags, self.combiner)], training
        )
        return tf.cast(reshape(self._gather_pooled(pooled, Bags(positions))), self.compute_dtype)

    def compute_output_spec(
        self, ids: keras.KerasTensor, training: bool | None = None
    ) -> keras.KerasTensor:
        return self._output_spec(
            ids, self.local_table.output_dim, False, self.label, self._memberships.has_string_keys
        )

    def compute_output_shape(self, ids_shape: Shape) -> Shape:
        return output_shape(ids_shape, self.local_table.output_dim, False)

    def compute_mask(
        self, ids: TensorOrSymbolic, previous_mask: TensorOrSymbolic | None = None
    ) -> TensorOrSymbolic | None:
        return self._output_mask(ids, None, previous_mask)

    def get_config(self) -> dict[str, Any]:
        """Returns a config that lists every group's id and members, in a form that JSON holds."""
        memberships = self._memberships
        members = np.split(_json_values(memberships.members), memberships.splits.numpy()[1:-1])
        return {
            **super().get_config(),
            "group_ids": _json_values(memberships.ids).tolist(),
            "members": [group.tolist() for group in members],
            "combiner": self.combiner,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> BorrowingLayer:
        config = dict(config)
        groups = dict(zip(config.pop("group_ids"), config.pop("members"), strict=True))
        return super().from_config({**config, "groups": groups})

    def _gather_pooled(self, pooled: tf.Tensor, positions: Bags) -> tf.Tensor:
        """Returns the rows of `pooled` at `positions.ids`, as `tf.gather` does.

        Outside an export, the table's kernels do the gathering and sum its gradient.
        """
        if interceptor.get() is not None:
            return tf.gather(pooled, positions.ids)
        kernels = self.local_table.kernels

        @custom_gradient
        def gather(source: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            def gradient(upstream: tf.Tensor) -> tf.Tensor:
                values = tf.ensure_shape(tf.convert_to_tensor(upstream), (None, source.shape[1]))
                count = tf.shape(source)[:1]
                one = tf.constant(1.0)
                return kernels.spread([Gradient(positions, values)], count, one)[0]

            return kernels.combine([source], [positions])[0], gradient

        return gather(pooled)


def _sorted_groups(
    groups: GroupsArgument, local_table: LocalTable
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Checks a user's `groups`, and returns the ids, splits and members for `Memberships`."""
    if isinstance(groups, tf.RaggedTensor):
        ids = np.arange(groups.nrows())
        lengths = groups.row_lengths().numpy()
        members: Any = np.asarray(groups.values)
    elif isinstance(groups, Mapping):
        ids, order = _sorted_ids(list(groups))
        lists = list(groups.values())
        lengths, members = _joined([lists[position] for position in order.tolist()], local_table)
    else:
        lengths, members = _joined(groups, local_table)
        ids = np.arange(len(lengths))
    if not len(ids):
        raise ValueError("groups is empty. Give at least one group.")
    splits = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)
    if local_table.has_string_keys:
        return ids, splits, as_bytes(members, local_table.label)
    return ids, splits, _as_int64("members", members)


def _joined(groups: Iterable[Members], local_table: LocalTable) -> tuple[np.ndarray, ArrayLike]:
    """Returns each group's length, and all their members end to end."""
    try:
        lists = list(groups)
        if _has_strings(lists):
            raise TypeError("A group is a string.")
        lengths = np.fromiter(map(len, lists), np.int64)
        members: list[Any] = list(itertools.chain.from_iterable(lists))
        return lengths, members if local_table.has_string_keys else np.array(members)
    except (TypeError, ValueError) as error:
        raise TypeError(
            "groups must be a dict of lists, a list of lists or a ragged tensor."
        ) from error


def _sorted_ids(keys: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the group ids sorted, strings by key hash, and the position in `keys` of each."""
    if _has_strings(keys):
        with tf.init_scope():
            ids = as_bytes(keys, "A GroupEmbedding")
            order = np.argsort(key_hashes_of(ids).numpy())
    else:
        ids = _as_int64("group ids", np.array(keys))
        order = np.argsort(ids)
    return ids[order], order


def _has_strings(values: list[Any]) -> bool:
    return any(issubclass(kind, str | bytes) for kind in set(map(type, values)))


def _as_int64(what: str, array: np.ndarray) -> np.ndarray:
    """Returns a vector of integers as int64, or raises a TypeError that names `what`."""
    if array.size and (array.ndim != 1 or array.dtype.kind not in "iu" or array.max() >= 2**63):
        raise TypeError(f"The {what} are {array.dtype} of shape {array.shape}. Use int64 ids.")
    return array.astype(np.int64)


def _json_values(variable: tf.Variable) -> np.ndarray:
    """Returns the variable's values, with `str` in place of the `bytes` that JSON cannot hold."""
    return as_str(variable.numpy()) if variable.dtype == tf.string else variable.numpy()


def _frozen_variable(array: np.ndarray) -> tf.Variable:
    return tf.Variable(array, trainable=False, dtype=tf.as_dtype(array.dtype))


def _checksum(arrays: list[np.ndarray]) -> int:
    """Returns the CRC-32 of the contents of arrays of numbers or of `bytes` objects."""
    parts: list[np.ndarray] = []
    for array in arrays:
        parts += join_strings(array) if array.dtype == object else [array]
    return zlib.crc32(b"".join(part.tobytes() for part in parts))
