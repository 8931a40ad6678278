"""A column from pandas, Polars or Arrow as a model's input. All but plain numbers go by Arrow."""

import operator
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import tensorflow as tf

from keras_sharded_emb.format.specs.string_keys import UTF8_ERRORS
from keras_sharded_emb.model_inputs.arrow_tensors import from_buffers, to_buffers
from keras_sharded_emb.model_inputs.arrow_values import (
    is_list,
    is_string,
    list_lengths,
    microseconds,
    plain,
)
from keras_sharded_emb.model_inputs.declared import Declared
from keras_sharded_emb.text import quoted

# A pandas or Polars Series, or a pandas, Arrow or NumPy array.
FrameColumn: TypeAlias = Any
ColumnValues: TypeAlias = np.ndarray | tf.Tensor | tf.RaggedTensor | tf.SparseTensor

_MANY_ROWS = 100
_UNTYPED_LISTS = pa.list_(pa.null())
_REFUSALS = (pa.ArrowException, OverflowError, UnicodeError, TypeError)


class FlatColumn(NamedTuple):
    """A column's innermost values, and how they are arranged.

    Attributes:
        values: Numbers in NumPy, or strings in Arrow.
        lengths: The lengths of the lists at each level, the outermost first.
        dense_shape: The column's shape, or None if it is ragged.
    """

    values: np.ndarray | pa.Array
    lengths: list[np.ndarray]
    dense_shape: list[int] | None


def column_values(column: FrameColumn, name: Hashable, declared: Declared | None) -> ColumnValues:
    """Returns a column as the array or tensor that a model's input takes.

    Lists give a dense, ragged or sparse result, as `declared` says. As in Keras, the single values
    of a pandas Series are a matrix of one column. `flatten_column` has the arguments and errors.
    """
    return _to_input(flatten_column(column, name, declared), declared, hasattr(column, "iloc"))


def plain_column(
    column: FrameColumn, name: Hashable, declared: Declared | None = None
) -> ColumnValues:
    """Returns a column as `column_values` does, but with single values always of shape `(n,)`."""
    return _to_input(flatten_column(column, name, declared), declared, is_matrix=False)


def flatten_column(column: FrameColumn, name: Hashable, declared: Declared | None) -> FlatColumn:
    """Takes a column apart, and checks it against a model's input. A missing list is empty.

    Args:
        name: Names the column in an error, unless it is None.
        declared: The input's type, shape and kind, if the model tells them.

    Raises:
        TypeError: If the values' type does not fit the input, or any tensor.
        ValueError: If a missing value cannot become NaN, or the lists do not fit a dense shape.
    """
    wanted = declared.dtype if declared else ""
    takes_lists = _takes_lists(declared)
    if hasattr(column, "iloc"):
        column = column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array
    if isinstance(column, np.ndarray) and not takes_lists and _fits_as_it_is(column, wanted):
        return FlatColumn(column, [], [len(column)])

    values = _to_arrow(column, name)
    count = len(values)
    has_fixed_length = isinstance(values, pa.FixedSizeListArray)
    lengths = []
    while is_list(values.type):
        lengths.append(list_lengths(values))
        values = plain(values.flatten())
    is_in_lists = bool(lengths)
    if takes_lists and not lengths:
        # A column of nothing but missing entries does not show that they are lists. In any other,
        # each value becomes a list of one.
        is_empty = _count_missing(values) == count
        lengths = [np.full(count, 0 if is_empty else 1, np.int64)]
        values = values[:0] if is_empty else values
    typed = _typed(values, name, wanted, is_in_lists)
    if not lengths:
        return FlatColumn(typed, [], [count])

    is_dense = has_fixed_length if declared is None else declared.kind == "dense"
    if is_dense and all((level == level[:1]).all() for level in lengths):
        return FlatColumn(typed, lengths, [count, *(int(x.max(initial=0)) for x in lengths)])
    if declared is not None and is_dense and None not in declared.shape[1:]:
        raise ValueError(
            f"{_label(name)} has lists of different lengths, but the model takes the shape "
            f"{tuple(declared.shape)}. Pad them, or use keras.Input((None,), ragged=True)."
        )
    return FlatColumn(typed, lengths, None)


def _to_input(column: FlatColumn, declared: Declared | None, is_matrix: bool) -> ColumnValues:
    """Returns dense numbers as an array, and anything else as a tensor.

    With `is_matrix`, single values get the shape `(n, 1)`.
    """
    values, lengths, shape = column
    if isinstance(values, pa.Array):
        values = from_buffers(to_buffers(values))
    if shape is None:
        ragged = tf.RaggedTensor.from_nested_row_lengths(values, lengths, validate=False)
        return ragged.to_sparse() if declared is not None and declared.kind == "sparse" else ragged
    if is_matrix and not lengths:
        shape = [*shape, 1]
    return values.reshape(shape) if isinstance(values, np.ndarray) else tf.reshape(values, shape)


def _label(name: Hashable) -> str:
    return "A column" if name is None else f"Column {quoted(name)}"


def _takes_lists(declared: Declared | None) -> bool:
    """Returns whether an input of known dtype is ragged, sparse, or of shape `(batch, None)`."""
    if declared is None or not declared.dtype:
        return False
    return declared.kind != "dense" or list(declared.shape[1:]) == [None]


def _fits_as_it_is(values: np.ndarray, wanted: str) -> bool:
    """Returns whether these are numbers that need no check for an input of the type `wanted`."""
    if values.dtype.kind == "f":
        return not wanted or "float" in wanted
    return values.dtype.kind in "biu" and wanted != "string"


def _to_arrow(column: FrameColumn, name: Hashable) -> pa.Array:
    """Returns a column as one Arrow array of a `plain` type."""
    if hasattr(column, "to_arrow"):
        # Polars would give the addresses of its Python objects.
        column = column.to_numpy() if str(column.dtype) == "Object" else column.to_arrow()
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        column = _from_pandas(column, name)
    if isinstance(column, pa.Array):
        return plain(column)
    if column.num_chunks == 1:
        return plain(column.chunk(0))
    # Together, the chunks may have more bytes than 32-bit offsets can count.
    if column.type in (pa.string(), pa.binary()):
        column = column.cast(pa.large_binary())
    return plain(column.combine_chunks())


def _from_pandas(column: FrameColumn, name: Hashable) -> pa.Array | pa.ChunkedArray:
    """Converts a pandas or NumPy array, which may hold Python objects. NaN becomes null."""
    try:
        if _holds_vectors(column):
            # Arrow takes several times as long over each of them.
            offsets = np.append(0, np.fromiter(map(len, column), np.int64).cumsum())
            return pa.LargeListArray.from_arrays(offsets, np.concatenate(column))
        values = pa.array(column, from_pandas=True)
    except _REFUSALS:
        return _from_objects([_to_python(item) for item in column], name)
    # pandas holds a list of strings as an array of objects, even if it is empty.
    if values.type == _UNTYPED_LISTS and any(isinstance(item, np.ndarray) for item in column):
        return values.cast(pa.list_(pa.string()))
    return values


def _holds_vectors(column: FrameColumn) -> bool:
    """Returns whether these are many vectors of one type of number, as from Parquet's lists."""
    if len(column) < _MANY_ROWS or column.dtype != object or set(map(type, column)) != {np.ndarray}:
        return False
    forms = set(map(operator.attrgetter("dtype", "ndim"), column))
    return len(forms) == 1 and column[0].ndim == 1 and column[0].dtype.kind in "biuf"


def _from_objects(items: list[Any], name: Hashable) -> pa.Array:
    """Converts Python values. Hashes may need all the 64 bits of an unsigned integer."""
    for kind in (None, pa.uint64(), pa.list_(pa.uint64())):
        try:
            return pa.array(items, kind, from_pandas=True)
        except OverflowError:
            continue
        except _REFUSALS:
            if kind is None:
                break
    held = sorted({type(item).__name__ for item in items} - {"NoneType"})
    raise TypeError(
        f"{_label(name)} holds values that do not go together ({', '.join(held)}). If it has both "
        "text and other values, read it as text: dtype=str. If it has lists, make every value one."
    )


def _to_python(item: object) -> object:
    """Returns a value in a form that Arrow takes: lists for arrays, and bytes for any text."""
    if isinstance(item, np.ndarray | np.generic):
        item = item.tolist()
    if isinstance(item, list | tuple):
        return list(map(_to_python, item))
    return item.encode(errors=UTF8_ERRORS) if isinstance(item, str) else item


def _count_missing(values: pa.Array) -> int:
    """Returns the number of nulls and NaNs."""
    if pa.types.is_floating(values.type):
        return int(np.count_nonzero(np.isnan(values.to_numpy(zero_copy_only=False))))
    return int(values.null_count)


def _typed(
    values: pa.Array, name: Hashable, wanted: str, is_in_lists: bool
) -> np.ndarray | pa.Array:
    """Returns strings as they are, and all else as NumPy's numbers, with times in microseconds.

    Raises if the values do not fit the type `wanted`, or some are missing and cannot become NaN.
    """
    kind = values.type
    is_text = is_string(kind)
    if not len(values):
        if wanted == "string" or (is_text and not wanted):
            return pa.array([], pa.binary())
        if wanted or pa.types.is_null(kind):
            return np.zeros(0, tf.as_dtype(wanted or "int64").as_numpy_dtype)
    is_time = pa.types.is_temporal(kind)
    takes_nan = (not wanted or "float" in wanted) and not (is_text or is_time)
    if not takes_nan and (missing := _count_missing(values)):
        if is_in_lists:
            raise ValueError(
                f"{_label(name)} has {missing:,} missing values in its lists. Drop them."
            )
        filler = '""' if is_text or wanted == "string" else "-1"
        raise ValueError(
            f"{_label(name)} has {missing:,} missing values. Fill them, as with fillna({filler}), "
            "and make that the layer's padding_id if they should be skipped."
        )
    if not (is_text or pa.types.is_primitive(kind) or pa.types.is_null(kind)):
        raise TypeError(
            f"{_label(name)} holds {kind}, which no tensor can. Convert it or leave it out."
        )
    if wanted and is_text != (wanted == "string"):
        advice = "Read it as text: dtype=str"
        if is_text:
            advice = 'Parse it into numbers or lists, or use keras.Input(..., dtype="string")'
        held = "text" if is_text else kind
        raise TypeError(f"{_label(name)} holds {held}, but the model takes {wanted}. {advice}.")
    if is_text:
        return values
    if is_time:
        values = microseconds(values)
    elif values.null_count and not pa.types.is_floating(kind):
        values = values.cast(pa.float64(), safe=False)
    return to_buffers(values)[0]
