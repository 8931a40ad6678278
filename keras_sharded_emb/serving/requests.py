"""Turns a batch, given as the model takes it, into the arrays of the export's signature."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import tensorflow as tf

from keras_sharded_emb.format.dump.export_format import Description, Field
from keras_sharded_emb.format.specs.partition import are_uint64_ids
from keras_sharded_emb.format.specs.string_keys import UTF8_ERRORS, object_array
from keras_sharded_emb.model_inputs import frames
from keras_sharded_emb.model_inputs.declared import Declared, Nest, integer_out_of_range
from keras_sharded_emb.model_inputs.flat import (
    Arrays,
    example_count_error,
    inner_shape,
    outermost_name,
)
from keras_sharded_emb.model_inputs.frame_columns import FrameColumn, flatten_column
from keras_sharded_emb.text import quoted

# What a user gives for one input: an array, nested lists, a frame's column, a SciPy matrix, or a
# dense, ragged or sparse tensor.
InputValue: TypeAlias = Any

_ANY_MATRIX = [None, None]


class RaggedRows(NamedTuple):
    """Values in row-major order, the lengths that divide them, and a sparse input's columns."""

    values: InputValue
    lengths: list[np.ndarray]
    columns: np.ndarray | None = None


def signature_arrays(description: Description, batch: Nest) -> Arrays:
    """Returns the batch as arrays of the signature's names, types and shapes.

    Raises ValueError or TypeError, naming the input, if the batch does not fit the export.
    """
    arrays = {}
    names_by_count = {}
    for field, value in zip(description.inputs, _values_in_order(description, batch), strict=True):
        if type(value) is np.ndarray and _needs_no_conversion(field, value):
            arrays[field.values] = value
            names_by_count[len(value)] = field.name
            continue
        if isinstance(value, Iterator):
            value = list(value)
        if frames.is_column(value):
            value = _column_value(field, value)
        if field.kind == "dense":
            arrays[field.values] = _dense_array(field, value)
        else:
            arrays.update(_ragged_arrays(field, value))
        if field.shape[:1] == [None]:
            names_by_count[len(arrays[outermost_name(field)])] = field.name
    if len(names_by_count) > 1:
        raise example_count_error({count: quoted(name) for count, name in names_by_count.items()})
    return arrays


def _values_in_order(description: Description, batch: Nest) -> list[InputValue]:
    """Returns the batch's value for each input. As in Keras, they may also be given by name."""
    fields = description.inputs
    structure = description.input_structure
    names = [field.name for field in fields]
    if frames.is_frame(batch):
        # A frame is one matrix for a model's only input, or else has a column for each input.
        takes_dict = isinstance(structure, dict) and "dict" in structure
        is_alone = len(fields) == 1 and not takes_dict
        if not (is_alone and frames.is_matrix(batch, names[0], Declared.of_field(fields[0]))):
            present = frames.column_names(batch)
            if set(names) <= set(present):
                columns = frames.pick_arrays(batch, names)
                return [_column_value(field, columns[field.name]) for field in fields]
            batch = frames.pick_columns(batch, present)
    if isinstance(batch, Iterator):
        batch = list(batch)
    if isinstance(batch, Mapping) and all(map(batch.__contains__, names)):
        return [batch[name] for name in names]
    if len(fields) == 1 and not isinstance(batch, Mapping):
        # `[x]` is either a list of the one input, or a batch of one example. Its axes tell which.
        has_one_item = isinstance(batch, list | tuple) and len(batch) == 1
        if has_one_item and _count_axes(batch[0]) >= len(fields[0].shape):
            return [batch[0]]
        return [batch]
    try:
        return _leaves_by_structure(structure, batch)
    except KeyError:
        given = batch if isinstance(batch, Mapping) else {}
        missing = ", ".join(quoted(name) for name in names if name not in given)
        raise ValueError(
            f"The batch lacks the input {missing}. Nest the inputs as the model takes them, or "
            "give a dict of all of them by name."
        ) from None


def _column_value(field: Field, column: FrameColumn) -> np.ndarray | RaggedRows:
    """Returns a frame's column as an array, or as the values and the lengths of its lists."""
    values, lengths, shape = flatten_column(column, field.name, Declared.of_field(field))
    if isinstance(values, pa.Array):
        values = values.to_numpy(zero_copy_only=False)
    return RaggedRows(values, lengths) if shape is None else values.reshape(shape)


def _leaves_by_structure(structure: object, nest: Nest) -> list[InputValue]:
    """Flattens `nest` as a `Description`'s structure says, or raises KeyError if they differ.

    `structure` is `{container: children}`, an index for one input, or None for no input. The
    children of a "dict" are `(key, child)` pairs.
    """
    if not isinstance(structure, dict):
        if isinstance(nest, Mapping):
            raise KeyError
        return [] if structure is None else [nest]
    ((container, children),) = structure.items()
    if container == "dict" and isinstance(nest, Mapping):
        pairs = [(child, nest[key]) for key, child in children]
    elif container != "dict" and isinstance(nest, list | tuple) and len(nest) == len(children):
        pairs = list(zip(children, nest, strict=True))
    else:
        raise KeyError
    return [leaf for child, part in pairs for leaf in _leaves_by_structure(child, part)]


def _count_axes(value: InputValue) -> int:
    """Returns the number of axes of an array, a tensor or nested lists. A scalar has none."""
    if isinstance(value, list | tuple):
        return 1 + max(map(_count_axes, value), default=0)
    return len(getattr(value, "shape", ()))


def _needs_no_conversion(field: Field, array: np.ndarray) -> bool:
    """Returns whether numbers have the input's type and shape. This usual case must be quick."""
    if field.kind != "dense" or array.dtype is not _dtype(field.dtype) or array.dtype.hasobject:
        return False
    if array.ndim == 0 or array.ndim != len(field.shape):
        return False
    return field.shape in (_ANY_MATRIX, [None, *array.shape[1:]])


@functools.cache
def _dtype(name: str) -> np.dtype:
    """Returns NumPy's type for the name of one of TensorFlow's."""
    return np.dtype(tf.as_dtype(name).as_numpy_dtype)


def _dense_array(field: Field, value: InputValue) -> np.ndarray:
    """Converts the value of a dense input to the input's type, and checks its shape."""
    if isinstance(value, tf.SparseTensor):
        value = tf.sparse.to_dense(tf.sparse.reorder(value))
    elif isinstance(value, tf.RaggedTensor):
        value = value.to_list()
    elif isinstance(value, RaggedRows):
        value = tf.RaggedTensor.from_nested_row_lengths(value.values, value.lengths).to_list()
    elif hasattr(value, "toarray"):
        value = value.toarray()
    if field.padding is not None:
        value = _padded_bags(field, value)
    array = _typed_array(field, value)
    # Keras adds or drops a last axis of size 1.
    if array.ndim == len(field.shape) + 1 and array.shape[-1] == 1:
        array = array[..., 0]
    elif array.ndim == len(field.shape) - 1 > 0 and field.shape[-1] == 1:
        array = array[..., None]
    if not _shape_fits(array.shape, field.shape):
        raise _shape_error(field, f"has the shape {array.shape}")
    return array


def _padded_bags(field: Field, value: InputValue) -> InputValue:
    """Pads lists of ids to one length with the input's padding id. Other values pass unchanged."""
    is_list = isinstance(value, list | tuple) or (
        isinstance(value, np.ndarray) and value.dtype.hasobject and value.ndim == 1
    )
    if not (is_list and all(isinstance(bag, list | tuple | np.ndarray) for bag in value)):
        return value
    width = field.shape[1] or max(map(len, value), default=0)
    padding = [field.padding] * width
    return [bag if len(bag) >= width else [*bag, *padding[len(bag) :]] for bag in value]


def _ragged_arrays(field: Field, value: InputValue) -> Arrays:
    """Returns the values, the row lengths and any columns of a ragged or sparse input."""
    rows = _ragged_rows(field, value)
    values = _typed_array(field, rows.values)
    inner = inner_shape(field)
    if not len(values):
        values = values.reshape(0, *(size or 0 for size in inner))
    if len(rows.lengths) != len(field.row_lengths) or not _shape_fits(values.shape, [None, *inner]):
        raise _shape_error(field, "has other axes")
    arrays = {field.values: values, **dict(zip(field.row_lengths, rows.lengths, strict=True))}
    # A sparse input either has a tensor of column indices or, if packed, allows no gaps.
    if field.columns or field.packed:
        lengths = rows.lengths[0]
        # The columns of values that fill each row from its start.
        packed = np.arange(len(values)) - np.repeat(lengths.cumsum() - lengths, lengths)
        columns = packed if rows.columns is None else rows.columns
        if field.columns:
            arrays[field.columns] = columns
        elif not np.array_equal(columns, packed):
            raise ValueError(
                f"The sparse input {quoted(field.name)} has gaps within its rows. Move each "
                "row's values to its start, or declare the input's width and export again."
            )
    return arrays


def _ragged_rows(field: Field, value: InputValue) -> RaggedRows:
    """Flattens as many axes of `value` as the input has ragged ones, and records their lengths."""
    if isinstance(value, RaggedRows):
        return value
    if hasattr(value, "tocoo"):
        # SciPy's matrices. The conversion to CSR adds up repeated entries.
        entries = value.tocsr().tocoo()
        return _sparse_rows(field, entries.row, entries.col, entries.data, entries.shape[0])
    if isinstance(value, tf.SparseTensor):
        if value.shape.rank != 2:
            raise _shape_error(field, f"has the shape {value.shape}")
        rows, columns = value.indices.numpy().T
        return _sparse_rows(field, rows, columns, value.values.numpy(), value.shape[0])
    lengths = []
    while isinstance(value, tf.RaggedTensor):
        splits = np.asarray(value.row_splits, np.int64)
        lengths.append(splits[1:] - splits[:-1])
        value = value.values
    if tf.is_tensor(value):
        value = value.numpy()
    while len(lengths) < len(field.row_lengths):
        if isinstance(value, np.ndarray) and value.ndim > 1:
            lengths.append(np.full(len(value), value.shape[1], np.int64))
            value = value.reshape(len(value) * value.shape[1], *value.shape[2:])
            continue
        if not np.iterable(value) or any(
            isinstance(row, (str, bytes)) or not np.iterable(row) for row in value
        ):
            raise _shape_error(field, "lacks a list for each example")
        value = [row if isinstance(row, Sized) else list(row) for row in value]
        lengths.append(np.array([len(row) for row in value], np.int64))
        value = list(itertools.chain.from_iterable(value))
    return RaggedRows(value, lengths)


def _sparse_rows(
    field: Field, rows: np.ndarray, columns: np.ndarray, values: np.ndarray, row_count: int
) -> RaggedRows:
    """Checks the indices of a sparse matrix's entries, and puts them in row-major order."""
    width = field.shape[1] if field.columns else None
    is_outside = (rows < 0) | (rows >= row_count) | (columns < 0) | (columns >= (width or np.inf))
    if is_outside.any():
        first = is_outside.argmax()
        raise ValueError(
            f"The sparse input {quoted(field.name)} has the index ({rows[first]}, "
            f"{columns[first]}), outside its shape ({row_count}, {width}). Mend the indices."
        )
    order = np.lexsort((columns, rows))
    lengths = np.bincount(rows, minlength=row_count).astype(np.int64)
    return RaggedRows(values[order], [lengths], columns[order].astype(np.int64))


def _typed_array(field: Field, value: InputValue) -> np.ndarray:
    """Returns `value` as an array of the input's type. Raises if the cast would change an id."""
    dtype = _dtype(field.dtype)
    try:
        array = np.asarray(value, object if field.dtype == "string" else None)
        if array.dtype == object and field.dtype != "string":
            array = np.array(array.tolist())
    except ValueError:
        raise ValueError(
            f"The input {quoted(field.name)} is dense, but its rows differ in length. Pad them, "
            "or declare it with ragged=True and export again."
        ) from None
    if field.dtype == "string":
        return _as_utf8(field, array)
    if dtype.kind in "iu" and array.dtype.kind == "f" and isinstance(value, list | tuple):
        array = _exact_integers(field, value, array)
    # A uint64 hash is a sound int64 id: the cast keeps its bits.
    is_hash = field.is_id and are_uint64_ids(array, dtype)
    if array.dtype == dtype or is_hash or not array.size or are_uint64_ids(value, dtype):
        return array.astype(dtype, copy=False)
    _check_cast(field, array, dtype)
    return array.astype(dtype)


def _check_cast(field: Field, array: np.ndarray, dtype: np.dtype) -> None:
    """Raises for values that are no numbers, ids that are floats, and integers out of range."""
    if array.dtype.kind in "OSU":
        raise TypeError(
            f"The input {quoted(field.name)} takes numbers that fit {field.dtype}, and got others."
        )
    if field.is_id and array.dtype.kind not in "iu":
        raise TypeError(
            f"The input {quoted(field.name)} got ids of type {array.dtype}. Ids must be integers "
            "from the start, since a float cannot hold a large id."
        )
    if dtype.kind in "iu" and array.dtype.kind in "iu":
        extreme = integer_out_of_range(array, dtype)
        if extreme is not None:
            raise ValueError(
                f"The input {quoted(field.name)} is {field.dtype}, too narrow for {extreme}."
            )


def _as_utf8(field: Field, array: np.ndarray) -> np.ndarray:
    """Returns an object array of `str` or `bytes` as one of `bytes` alone."""
    types = set(map(type, array.flat))
    if not all(issubclass(item_type, str | bytes) for item_type in types):
        raise TypeError(
            f"The input {quoted(field.name)} takes text, in rows of its shape {field.shape}."
        )
    if types <= {bytes}:
        return array
    encoded = (
        item if isinstance(item, bytes) else item.encode(errors=UTF8_ERRORS) for item in array.flat
    )
    try:
        return object_array(encoded, array.size).reshape(array.shape)
    except UnicodeEncodeError as error:
        raise ValueError(
            f"The input {quoted(field.name)} has the text {error.object[:60]!a}, which has "
            "half a surrogate pair, and so no UTF-8 form. Mend the text, or give bytes."
        ) from None


def _exact_integers(field: Field, lists: Sequence[InputValue], floats: np.ndarray) -> np.ndarray:
    """Returns `lists` as uint64 if they hold only integers, and otherwise `floats` as they are.

    NumPy makes such `floats` of lists that have integers on both sides of 2**63, and loses bits.
    """
    items = np.array(lists, object)
    if not all(isinstance(item, int | np.integer) for item in items.flat):
        return floats
    if field.dtype == "uint64" and floats.min(initial=0) < 0:
        raise ValueError(f"The input {quoted(field.name)} is uint64, and got a negative number.")
    bits = np.fromiter((int(item) % 2**64 for item in items.flat), np.uint64, items.size)
    return bits.reshape(items.shape)


def _shape_fits(shape: tuple[int, ...], declared: list[int | None]) -> bool:
    """Returns whether `shape` matches `declared`, in which None stands for any size."""
    return len(shape) == len(declared) and all(
        size is None or size == given for given, size in zip(shape, declared, strict=True)
    )


def _shape_error(field: Field, finding: str) -> ValueError:
    """Returns the error for an input of the wrong shape. `finding` says what is wrong with it."""
    return ValueError(
        f"The input {quoted(field.name)} {finding}, but the export takes {field.kind} "
        f"{tuple(field.shape)}, with the batch axis first."
    )
