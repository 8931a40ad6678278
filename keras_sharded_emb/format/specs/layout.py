"""The types and sizes of what a table holds for each row."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_sharded_emb.format.specs.string_keys import BYTES_PER_STRING, STRING

# The type of arithmetic, of optimizer state, and of the rows that users read and write.
ROW_DTYPE = "float32"
# NumPy knows this name only once `numpy_dtype` has been asked for it, or TensorFlow is imported.
BFLOAT16 = "bfloat16"
# The types that a table may hold its rows in.
STORAGE_DTYPES = (ROW_DTYPE, "float16", BFLOAT16)
# The size of one value of a pooled vector or a gradient, however the rows are held.
VECTOR_VALUE_BYTES = 4
# A dynamic row's key, count and age, and its part of an index that is half full.
BYTES_PER_KEY = 56
VALUES_PER_CHUNK = 1 << 21


class Column(NamedTuple):
    """One kind of data that a table has for each row: `width` values, which start as `fill`.

    It is the rows themselves, an optimizer slot, or a dynamic table's counts, ages or string keys.
    """

    width: int
    fill: Any = 0.0  # A float, except in the column of string keys, where it is bytes.
    dtype: str = ROW_DTYPE

    @property
    def row_bytes(self) -> int:
        size = BYTES_PER_STRING if self.dtype == STRING else numpy_dtype(self.dtype).itemsize
        return self.width * size


def numpy_dtype(name: str) -> np.dtype:
    """Returns NumPy's type for a column's `dtype`. Strings are Python objects."""
    if name == BFLOAT16:
        # The import takes longer than all the rest of a small command.
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(object if name == STRING else name)


def record_bytes(width: int, dtype: str, state_width: int) -> int:
    """Returns the bytes of one row together with its `state_width` values of optimizer state."""
    return Column(width, dtype=dtype).row_bytes + Column(state_width).row_bytes


def first_overflow(values: np.ndarray, dtype: str) -> float | None:
    """Returns the first finite value that would be infinite in `dtype`, or None."""
    if np.can_cast(values.dtype, numpy_dtype(dtype)):
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        lost = values[np.isinf(values.astype(dtype)) & np.isfinite(values)]
    return float(lost[0]) if lost.size else None


def row_chunks(count: int, width: int) -> Iterator[tuple[int, int]]:
    """Cuts `count` rows into (start, stop) runs that are small enough to copy."""
    step = VALUES_PER_CHUNK // width + 1
    return ((start, min(start + step, count)) for start in range(0, count, step))
