"""The rows that a sparse table's files leave out, since nothing ever wrote them."""

import statistics
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from msgspec import Meta

from keras_sharded_emb.format.specs.layout import numpy_dtype
from keras_sharded_emb.format.specs.partition import GOLDEN_RATIO_BITS, mix

# The probability of a normal value below -2.
TAIL = statistics.NormalDist().cdf(-2)
# Keras adds it to a norm before dividing.
EPSILON = 1e-7


@dataclass(frozen=True)
class InitialRows:
    """How to compute a row that was never written, from its id and a seed.

    docs/formats.md has the formula. A table's initializer computes the same in TensorFlow.

    Attributes:
        offset: One number, or one for each column.
        norms: The least and the most that a row's norm is brought to.
        dtype: What the values were rounded to in training.
        fills: The value of each optimizer slot.
    """

    distribution: Annotated[str, Meta(pattern=r"^(uniform|normal|truncated_normal)\Z")]
    offset: tuple[float, ...]
    scale: float
    non_negative: bool
    norms: tuple[float, float] | None
    dtype: Annotated[str, Meta(pattern=r"^(float32|b?float16)\Z")]
    seed: int
    fills: dict[str, float]

    def __post_init__(self) -> None:
        # Readers give NumPy the type's name, and may have met no file of that type.
        numpy_dtype(self.dtype)

    def times(self, factor: float) -> "InitialRows":
        """Returns the description of these rows multiplied by `factor`, which is not negative."""
        norms = None if self.norms is None else (self.norms[0] * factor, self.norms[1] * factor)
        offset = tuple(value * factor for value in self.offset)
        return replace(self, offset=offset, scale=self.scale * factor, norms=norms)

    def rows(self, ids: np.ndarray, width: int) -> np.ndarray:
        """Returns the initial rows of `ids` as float32, before they are rounded to `dtype`."""
        columns = np.arange(1, width + 1, dtype=np.uint64) * np.uint64(GOLDEN_RATIO_BITS)
        bits = mix(mix(ids ^ np.int64(self.seed))[:, None] + columns) >> np.uint64(41)
        # 23 random bits for each value, as a uniform number strictly between 0 and 1.
        values = (bits.astype(np.float32) + np.float32(0.5)) * np.float32(2**-23)
        if self.distribution == "truncated_normal":
            values = np.float32(TAIL) + np.float32(1 - 2 * TAIL) * values
        if self.distribution != "uniform":
            values = np.vectorize(statistics.NormalDist().inv_cdf, "f")(values)
        rows = np.asarray(self.offset, np.float32) + np.float32(self.scale) * values
        if self.norms is not None:
            norms = np.linalg.norm(rows, axis=1, keepdims=True)
            rows = rows * (norms.clip(*self.norms) / (norms + np.float32(EPSILON)))
        return np.asarray(rows * (rows >= 0) if self.non_negative else rows, np.float32)
