"""The types and sizes of what a table holds for each row."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

# Of rows and optimizer state as a store holds them.
ROW_DTYPE = "float32"
# Of one value of a pooled vector or a gradient, however the rows are held.
VECTOR_VALUE_BYTES = 4
# A dynamic row's key, count and age, and its part of an index that is half full.
BYTES_PER_KEY = 56
VALUES_PER_CHUNK = 1 << 21


class Column(NamedTuple):
    """The rows themselves, an optimizer slot, or a dynamic table's counts or ages."""

    width: int
    fill: float = 0.0
    dtype: str = ROW_DTYPE

    @property
    def row_bytes(self) -> int:
        return self.width * np.dtype(self.dtype).itemsize


def row_bytes(values: int, is_keyed: bool = False) -> int:
    """The memory for one row with this many values, its optimizer's included."""
    return Column(values).row_bytes + BYTES_PER_KEY * is_keyed


def row_chunks(count: int, width: int) -> Iterator[tuple[int, int]]:
    """Cuts `count` rows into (start, stop) runs that are small enough to copy."""
    step = VALUES_PER_CHUNK // width + 1
    return ((start, min(start + step, count)) for start in range(0, count, step))
