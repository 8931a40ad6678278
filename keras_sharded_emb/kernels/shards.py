"""The types that describe a column of a rank's rows, and its initial values."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

# One column of a rank's rows. Address `a` is row `a // len(shards)` of shard `a % len(shards)`.
# For a table on disk, which only the native set has, it is one `DiskColumn`.
Shards = list[tf.Variable]
# The value that a column's new rows hold.
Fill = float | bytes


class Uniform(NamedTuple):
    """A uniform distribution of initial values, from `offset` to `offset + scale`."""

    offset: float
    scale: float


def fill_value(shards: Shards, fill: Fill) -> np.ndarray:
    """Returns a column's fill as a scalar of the column's type."""
    return np.array(fill, shards[0].dtype.as_numpy_dtype)
