"""A DataFrame or an Arrow table as the dict of its columns, or as one matrix.

Frames are known by their attributes, since neither pandas nor Polars need be installed.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from keras_sharded_emb.compat.data_frames import column_array
from keras_sharded_emb.model_inputs.declared import Declared
from keras_sharded_emb.model_inputs.frame_columns import FrameColumn
from keras_sharded_emb.text import quoted

# A pandas or Polars DataFrame, or an Arrow table or record batch.
Frame: TypeAlias = Any


def is_frame(value: object) -> bool:
    """Returns whether `value` is a pandas or Polars DataFrame, or an Arrow table or batch."""
    # The class is asked, since pandas shows each column as an attribute.
    kind = type(value)
    if hasattr(kind, "iloc"):
        return hasattr(kind, "columns")
    return hasattr(kind, "column_names") or hasattr(kind, "get_columns")


def is_column(value: object) -> bool:
    """Returns whether `value` is a pandas or Polars Series, or a pandas or Arrow array."""
    kind = type(value)
    if hasattr(kind, "isna"):
        return not is_frame(value)
    return hasattr(kind, "null_count") and hasattr(kind, "is_null")


def column_names(frame: Frame) -> list[Any]:
    if hasattr(type(frame), "iloc"):
        return list(frame.columns.tolist())
    return list(frame.column_names if hasattr(type(frame), "column_names") else frame.columns)


def pick_columns(frame: Frame, names: Sequence[Any]) -> dict[Any, FrameColumn]:
    """Returns the named columns by name. Raises unless the frame has exactly one of each."""
    return {name: frame[name] for name in _positions(frame, names)}


def pick_arrays(frame: Frame, names: Sequence[Any]) -> dict[Any, FrameColumn]:
    """Does what `pick_columns` does in less time, but gives pandas' columns as bare arrays."""
    positions = _positions(frame, names)
    if hasattr(type(frame), "iloc"):
        return {name: column_array(frame, position) for name, position in positions.items()}
    columns = _columns(frame)
    return {name: columns[position] for name, position in positions.items()}


def _positions(frame: Frame, names: Sequence[Any]) -> dict[Any, int]:
    """Returns the position of each named column. Raises unless there is exactly one."""
    present = column_names(frame)
    positions = {name: position for position, name in enumerate(present)}
    has_repeats = len(positions) < len(present)
    for name in names:
        if name not in positions or (has_repeats and present.count(name) > 1):
            raise ValueError(
                f"The model takes {quoted(name)}, but the frame has {present.count(name) or 'no'} "
                f"columns of that name. It has {', '.join(map(quoted, present[:50]))}. Name the "
                "inputs after the columns, or give a dict."
            )
    return {name: positions[name] for name in names}


def holds_numbers(frame: Frame) -> bool:
    """Returns whether every column holds single numbers or booleans, going by the first row."""
    columns = [np.asarray(column) for column in _columns(frame[:1])]
    return all(column.ndim == 1 and column.dtype.kind in "biuf" for column in columns)


def is_matrix(frame: Frame, name: str, declared: Declared) -> bool:
    """Returns whether a model's only input takes all the columns side by side, as in Keras.

    If a column has the input's `name`, the input takes that column alone, unless only the whole
    frame has the input's width.
    """
    names = column_names(frame)
    if name not in names:
        return holds_numbers(frame) or declared.dtype == "string" or len(names) == 1
    return len(names) > 1 and list(declared.shape[1:]) == [len(names)] and holds_numbers(frame)


def matrix_values(frame: Frame) -> np.ndarray:
    """Returns all the columns side by side, as one matrix.

    pandas' own conversion would make objects of booleans beside numbers.
    """
    return np.column_stack([np.asarray(column) for column in _columns(frame)])


def _columns(frame: Frame) -> list[FrameColumn]:
    """Returns the columns of a frame from pandas, Polars or Arrow, in order."""
    if hasattr(frame, "iloc"):
        return [column for _, column in frame.items()]
    return list(frame.get_columns() if hasattr(frame, "get_columns") else frame.columns)
