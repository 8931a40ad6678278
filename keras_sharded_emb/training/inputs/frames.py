"""A DataFrame or an Arrow table as the dict of its columns, and a column as a model's input.

Both are known by their attributes, since neither pandas nor pyarrow need be installed.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_sharded_emb.text import quoted

LISTS = (list, tuple, np.ndarray)


class Declared(NamedTuple):
    """What a model says of an input or an output. `kind` is "dense", "ragged" or "sparse"."""

    dtype: str
    shape: Sequence[int | None]
    kind: str


def is_frame(value: Any) -> bool:
    return hasattr(value, "column_names") or (hasattr(value, "iloc") and value.ndim == 2)


def is_column(value: Any) -> bool:
    return hasattr(value, "null_count") or (hasattr(value, "isna") and value.ndim == 1)


def column_names(frame: Any) -> list[Any]:
    return list(frame.columns if hasattr(frame, "iloc") else frame.column_names)


def pick_columns(frame: Any, names: Sequence[Any]) -> dict[Any, Any]:
    present = column_names(frame)
    for name in names:
        if (count := present.count(name)) != 1:
            raise ValueError(
                f"The model takes {quoted(name)}, but the frame has {count or 'no'} columns of "
                f"that name. It has {', '.join(map(quoted, present[:50]))}. Name the inputs after "
                "the columns, or give a dict."
            )
    return {name: frame[name] for name in names}


def holds_numbers(frame: Any) -> bool:
    return bool(np.asarray(frame[:0] if hasattr(frame, "iloc") else frame[:1]).dtype.kind in "biuf")


def is_matrix(frame: Any, name: str, declared: Declared) -> bool:
    """Whether a model's only input takes all the columns side by side, as it does in Keras."""
    names = column_names(frame)
    if name not in names:
        return holds_numbers(frame) or declared.dtype == "string" or len(names) == 1
    return holds_numbers(frame) and list(declared.shape[1:]) in ([None], [len(names)])


def plain_column(column: Any, name: Any) -> Any:
    """A frame's column for a model that declares nothing: `(n,)`, from pandas as from Arrow."""
    values = column_values(column, name, None)
    return values[:, 0] if hasattr(column, "iloc") and isinstance(values, np.ndarray) else values


def column_values(column: Any, name: Any, declared: Declared | None) -> Any:
    """An array, or for lists a tensor of the declared kind. A missing list is an empty one."""
    label = "A column" if name is None else f"Column {quoted(name)}"
    lengths, (values, missing) = [], _unnested(column)
    while isinstance(values, tuple):
        lengths.append(values[1])
        values, missing = _unnested(values[0])
    if not lengths and missing.all() and _takes_lists(declared):
        lengths, values, missing = [np.zeros(len(values), np.int64)], values[:0], missing[:0]
    if lengths and missing.any() and "float" not in (declared.dtype if declared else "float"):
        raise ValueError(f"{label} has {missing.sum():,} missing values in its lists. Drop them.")
    values = _typed(values, missing, label, declared)
    if not lengths:
        # As in Keras, a Series is a matrix of one column.
        return values[:, None] if hasattr(column, "iloc") else values
    if declared is None:
        is_dense = hasattr(getattr(column, "type", None), "list_size")
    else:
        is_dense = declared.kind == "dense"
    if is_dense and all(len(np.unique(each)) <= 1 for each in lengths):
        return values.reshape(len(column), *(int(each.max(initial=0)) for each in lengths))
    if declared is not None and is_dense and None not in declared.shape[1:]:
        raise ValueError(
            f"{label} has lists of different lengths, but the model takes the shape "
            f"{tuple(declared.shape)}. Pad them, or use keras.Input((None,), ragged=True)."
        )
    ragged = tf.RaggedTensor.from_nested_row_lengths(tf.constant(values), lengths)
    return ragged.to_sparse() if declared is not None and declared.kind == "sparse" else ragged


def _takes_lists(declared: Declared | None) -> bool:
    if declared is None or not declared.dtype:
        return False
    return declared.kind != "dense" or list(declared.shape[1:]) == [None]


def _unnested(column: Any) -> tuple[Any, np.ndarray]:
    """An array and its missing places. For lists, the pair of their items and their lengths."""
    if hasattr(column, "null_count"):
        import pyarrow.compute as pc

        missing = np.asarray(pc.is_null(column))
        if hasattr(column.type, "value_field"):
            lengths = np.asarray(pc.list_value_length(column).fill_null(0), np.int64)
            return (pc.list_flatten(column), lengths), missing
        return np.asarray(column), missing
    # With a time zone, pandas would give objects.
    values = np.asarray(column, "M8[us]" if getattr(column.dtype, "tz", None) else None)
    if hasattr(column, "isna"):
        missing = np.asarray(column.isna())
    elif values.dtype == object:
        missing = np.fromiter((item is None for item in values), bool, len(values))
    else:
        missing = np.zeros(len(values), bool)
    if values.dtype != object or not isinstance(next(iter(values[~missing]), None), LISTS):
        return values, missing
    lists = [() if is_missing else item for item, is_missing in zip(values, missing, strict=True)]
    for item in itertools.filterfalse(lambda item: isinstance(item, LISTS), lists):
        raise TypeError(f"A column has both lists and the single value {item!r:.60}. Use lists.")
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    filled = list(filter(len, lists))
    if filled and all(isinstance(item, np.ndarray) and item.ndim == 1 for item in filled):
        return (np.concatenate(filled), lengths), missing
    return (np.fromiter(itertools.chain(*filled), object, lengths.sum()), lengths), missing


def _typed(
    values: np.ndarray, missing: np.ndarray, label: str, declared: Declared | None
) -> np.ndarray:
    wanted = declared.dtype if declared else ""
    if not len(values) and (wanted or values.dtype == object):
        return values.astype(tf.as_dtype(wanted or "int64").as_numpy_dtype)
    kinds = set(map(type, values[~missing])) if values.dtype == object else set()
    is_text = values.dtype.kind in "SUT" or any(issubclass(kind, str | bytes) for kind in kinds)
    if missing.any() and (
        is_text or values.dtype.kind in "mM" or "float" not in (wanted or "float")
    ):
        filler = '""' if is_text or wanted == "string" else "-1"
        raise ValueError(
            f"{label} has {missing.sum():,} missing values. Fill them, as with fillna({filler}), "
            "and make that the layer's padding_id if they should be skipped."
        )
    if is_text and not all(issubclass(kind, str | bytes) for kind in kinds):
        raise TypeError(f"{label} holds both text and other values. Read it as text: dtype=str.")
    if values.dtype == object and not is_text:
        values = np.array(np.where(missing, np.nan, values).tolist())
    if values.dtype.kind in "mM":
        values = values.astype(f"{values.dtype.kind}8[us]").astype(np.int64)
    if not is_text and values.dtype.kind not in "biuf":
        shown = type(values.flat[0]).__name__
        raise TypeError(f"{label} holds {shown}, which no tensor can. Convert it or leave it out.")
    if wanted and is_text != (wanted == "string"):
        cure = "Read it as text: dtype=str"
        if is_text:
            cure = 'Parse it into numbers or lists, or use keras.Input(..., dtype="string")'
        has = "text" if is_text else values.dtype.name
        raise TypeError(f"{label} holds {has}, but the model takes {wanted}. {cure}.")
    return values.astype(object, copy=False) if is_text else values
