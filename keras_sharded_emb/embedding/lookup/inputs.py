"""Dense, ragged and sparse ids as flat bags, and the way back to their shape."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from keras_sharded_emb.distributed.errors import require
from keras_sharded_emb.embedding.lookup.interception import interceptor
from keras_sharded_emb.embedding.lookup.padding import padded, padded_shape
from keras_sharded_emb.format.specs.string_keys import UTF8_ERRORS
from keras_sharded_emb.kernels.interface import Bags, Kernels
from keras_sharded_emb.kernels.portable.bags import (
    count_occurrences,
    keep_ids,
    single_ids_at,
    splits_of,
)

AnyTensor: TypeAlias = tf.Tensor | tf.RaggedTensor | tf.SparseTensor
# Turns one vector for each bag into a feature's dense output.
Reshape = Callable[[tf.Tensor], tf.Tensor]
# An id to skip, if any.
Padding = int | str | None


class FlatBags(NamedTuple):
    """A feature's ids as bags, and the function that turns a vector for each into its output."""

    bags: Bags
    reshape: Reshape


class FloatIdError(TypeError, NotImplementedError):
    """The error for ids that are floats.

    It is also a NotImplementedError, on which a `Sequential` without an `Input` gives up the
    float32 input that it guessed, and calls its layers on the real ids.
    """


def check_id_type(dtype: tf.DType | str, owner: str, wants_strings: bool = False) -> None:
    """Raises TypeError unless ids of `dtype` are integers, or strings if the table wants those.

    `owner` names the layer or the table in the message.
    """
    kind = tf.as_dtype(dtype)
    if wants_strings:
        if kind == tf.string:
            return
        error_type = FloatIdError if kind.is_floating else TypeError
        raise error_type(
            f"{owner} takes string keys, but got {kind.name}. Use keras.Input(..., "
            'dtype="string") and read the ids as text, or drop key_dtype.'
        )
    if kind.is_floating:
        raise FloatIdError(
            f"{owner} got ids of type {kind.name}. Ids must be integers from the start, since a "
            'float cannot hold a large id: use keras.Input(..., dtype="int64") and integer data.'
        )
    if not kind.is_integer:
        cure = 'a cast to "int64"'
        if kind == tf.string:
            cure = 'a StringLookup or Hashing layer, or use DynamicEmbedding(key_dtype="string")'
        raise TypeError(f"{owner} got ids of type {kind.name}. Make integers of them with {cure}.")


def flatten(
    ids: AnyTensor,
    weights: AnyTensor | None,
    pooled: bool,
    padding_id: Padding,
    owner: str,
    kernels: Kernels | None = None,
    wants_strings: bool = False,
) -> FlatBags:
    """Checks a feature's ids and weights, and returns them as flat bags without padding ids.

    Whether the bags have splits depends only on the arguments and the rank of `ids`, never on a
    static size, so that all ranks lay out their messages alike.

    Args:
        pooled: Whether the last axis is a bag. Otherwise each id is a bag of its own.
        owner: Names the layer or the table in errors.
        kernels: Those that will get the bags. Without them, stock ops do all the work.
    """
    check_id_type(ids.dtype, owner, wants_strings)
    if ids.shape.rank is None or (pooled and ids.shape.rank == 0):
        raise ValueError(f"{owner} got ids of shape {ids.shape}. Give them a known batch axis.")
    flat_weights = None if weights is None else _flat_weights(ids, weights, owner)
    if ids.dtype not in (tf.int32, tf.int64, tf.string):
        ids = tf.cast(ids, tf.int64)
    rows_are_bags = isinstance(ids, tf.RaggedTensor) and pooled and ids.shape.rank == 2
    kernels_check_splits = kernels is not None and kernels.checks_splits
    is_checked_later = kernels_check_splits and rows_are_bags and padding_id is None
    # An export checks its own inputs.
    if interceptor.get() is None and not is_checked_later:
        ids = _well_formed(ids, owner)
    if isinstance(ids, tf.SparseTensor):
        values, flat_weights, splits, reshape = _flatten_sparse(ids, flat_weights, pooled)
    else:
        values, splits, reshape = _flatten_rows(ids, pooled)
    bags = Bags(widened(values), splits, flat_weights)
    if padding_id is None:
        return FlatBags(bags, reshape)
    present = is_present(bags.ids, padding_id)
    if pooled:
        keep = keep_ids if kernels is None else kernels.keep_ids
        return FlatBags(keep(bags, present), reshape)
    # The output for an unpooled padding id is a vector of zeros.
    positions = tf.where(present)
    count = tf.size(present, tf.int64)
    return FlatBags(
        single_ids_at(bags, positions), lambda rows: reshape(_scatter(positions, rows, [count]))
    )


def presence(ids: AnyTensor, padding_id: Padding) -> tf.Tensor:
    """Returns the Keras mask of an unpooled feature: true where its output has a real id's row."""
    if not isinstance(ids, (tf.RaggedTensor, tf.SparseTensor)) and padding_id is not None:
        return is_present(tf.convert_to_tensor(ids), padding_id)
    bags, reshape = flatten(
        ids,
        weights=None,
        pooled=False,
        padding_id=padding_id,
        owner="A mask",
        wants_strings=ids.dtype == tf.string,
    )
    return reshape(tf.ones_like(bags.ids, tf.float32)[:, None])[..., 0] > 0


def widened(ids: tf.Tensor) -> tf.Tensor:
    """Returns integer ids as int64, and string keys as they are."""
    return ids if ids.dtype == tf.string else tf.cast(ids, tf.int64)


def is_present(ids: tf.Tensor, padding_id: int | str) -> tf.Tensor:
    """Returns a mask of the ids that are not `padding_id`."""
    padding = padding_id.encode(errors=UTF8_ERRORS) if isinstance(padding_id, str) else padding_id
    return tf.not_equal(widened(ids), padding)


def _well_formed(ids: AnyTensor, owner: str) -> AnyTensor:
    """Returns `ids`, made to wait for a check of any sparse indices or ragged row splits.

    TensorFlow builds such tensors unchecked, and a bad one puts ids in other examples' bags.
    `owner` names the table or feature in the error.
    """

    def checked(tensor: tf.Tensor, is_valid: tf.Tensor, problem: str) -> tf.Tensor:
        with tf.control_dependencies([require(is_valid, f"{owner} got {problem}.")]):
            return tf.identity(tensor)

    if isinstance(ids, tf.SparseTensor):
        inside = tf.reduce_all((ids.indices >= 0) & (ids.indices < ids.dense_shape))
        problem = "a sparse index outside its dense_shape. Mend the indices, or widen the shape"
        sparse = tf.SparseTensor(checked(ids.indices, inside, problem), ids.values, ids.dense_shape)
        sparse.set_shape(ids.shape)
        return sparse
    if not isinstance(ids, tf.RaggedTensor) or ids.uniform_row_length is not None:
        return ids
    values = _well_formed(ids.values, owner)
    splits = ids.row_splits
    count = values.nrows() if isinstance(values, tf.RaggedTensor) else tf.shape(values)[0]
    rising = tf.equal(splits[0], 0) & tf.reduce_all(splits[1:] >= splits[:-1])
    is_valid = rising & tf.equal(splits[-1], tf.cast(count, splits.dtype))
    problem = "row splits that do not match the ids. They must rise from 0 to the number of ids"
    return tf.RaggedTensor.from_row_splits(
        values, checked(splits, is_valid, problem), validate=False
    )


def _flatten_rows(
    ids: tf.Tensor | tf.RaggedTensor, pooled: bool
) -> tuple[tf.Tensor, tf.Tensor | None, Reshape]:
    """Returns dense or ragged ids as a vector, its bags' splits, and the way back to their shape.

    The splits are None if every id is a bag of its own.
    """
    if isinstance(ids, tf.RaggedTensor):
        if pooled and ids.shape.rank == 2:
            return ids.values, tf.cast(ids.row_splits, tf.int64), lambda sums: sums
        values, splits, reshape = _flatten_rows(ids.values, pooled)
        return values, splits, lambda rows: padded(ids, reshape(rows))
    if ids.shape.rank == 1:
        return ids, None, lambda rows: rows
    shape = tf.shape(ids, tf.int64)
    static = ids.shape
    splits = None
    if pooled:
        splits = tf.range(tf.reduce_prod(shape[:-1]) + 1) * shape[-1]
        if ids.shape.rank == 2:
            return tf.reshape(ids, (-1,)), splits, lambda sums: sums
        shape = shape[:-1]
        static = static[:-1]

    def unflatten(rows: tf.Tensor) -> tf.Tensor:
        rows = tf.reshape(rows, tf.concat([shape, [rows.shape[1]]], 0))
        rows.set_shape([*static, None])
        return rows

    return tf.reshape(ids, (-1,)), splits, unflatten


def _flatten_sparse(
    ids: tf.SparseTensor, weights: tf.Tensor | None, pooled: bool
) -> tuple[tf.Tensor, tf.Tensor | None, tf.Tensor | None, Reshape]:
    """Returns sparse ids as a vector, their weights, the bags' splits, and the way back.

    `weights` is flat already. Pooled ids and their weights are put in row-major order.
    """
    if not pooled:
        shape = padded_shape(ids)
        return ids.values, weights, None, lambda rows: _scatter(ids.indices, rows, shape, ids.shape)
    ordered = tf.sparse.reorder(ids.with_values(tf.range(tf.size(ids.values))))
    outer_rank = max(ids.shape.rank - 1, 1)
    outer = padded_shape(ids, outer_rank)
    strides = tf.math.cumprod(tf.stack(outer), exclusive=True, reverse=True)
    bag_of_id = tf.reduce_sum(ordered.indices[:, :outer_rank] * strides, 1)
    lengths = count_occurrences(bag_of_id, tf.reduce_prod(outer))
    return (
        tf.gather(ids.values, ordered.values),
        None if weights is None else tf.gather_nd(weights, ordered.values[:, None]),
        splits_of(lengths),
        lambda sums: sums if outer_rank == 1 else tf.reshape(sums, [*outer, sums.shape[1]]),
    )


def _scatter(
    indices: tf.Tensor,
    rows: tf.Tensor,
    shape: list[tf.Tensor],
    static_shape: tf.TensorShape | tuple[None] = (None,),
) -> tf.Tensor:
    """Returns a tensor of `(*shape, width)` with `rows` at `indices`, and zeros elsewhere."""
    spread = tf.scatter_nd(indices, rows, tf.stack([*shape, tf.constant(rows.shape[1], tf.int64)]))
    spread.set_shape([*static_shape, rows.shape[1]])
    return spread


def _flat_weights(ids: AnyTensor, weights: AnyTensor, owner: str) -> tf.Tensor:
    """Returns the weights as a float32 vector, after checks that they are laid out like `ids`.

    `owner` names the table or feature in an error.
    """
    message = f"{owner} needs one weight for each id: the same kind of tensor, shaped alike."
    values, layout = _values_and_layout(weights)
    _, expected = _values_and_layout(ids)
    if (
        isinstance(ids, tf.SparseTensor) != isinstance(weights, tf.SparseTensor)
        or len(layout) != len(expected)
        or not ids.shape.is_compatible_with(weights.shape)
    ):
        raise ValueError(f"{message} The ids are {ids.shape} and the weights {weights.shape}.")
    checks = [
        require(_are_equal(part, expected_part), message)
        for part, expected_part in zip(layout, expected, strict=True)
    ]
    with tf.control_dependencies(checks):
        values = tf.identity(values)
    return tf.reshape(tf.cast(values, tf.float32), (-1,))


def _values_and_layout(tensor: AnyTensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Returns a tensor's dense values, and the indices, shape or row splits that arrange them."""
    if isinstance(tensor, tf.SparseTensor):
        return tensor.values, [tensor.indices]
    if isinstance(tensor, tf.RaggedTensor):
        values = tensor.flat_values
        return values, [tf.shape(values), *tensor.nested_row_splits]
    return tensor, [tf.shape(tensor)]


def _are_equal(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """Returns whether two integer tensors, whose sizes may differ, are equal when flattened."""
    left = tf.cast(tf.reshape(left, (-1,)), tf.int64)
    right = tf.cast(tf.reshape(right, (-1,)), tf.int64)
    common = tf.minimum(tf.size(left), tf.size(right))
    same_size = tf.equal(tf.size(left), tf.size(right))
    return same_size & tf.reduce_all(tf.equal(left[:common], right[:common]))
