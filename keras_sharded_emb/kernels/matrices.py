"""The matrices that a lookup's sums go into, each with one feature or with several side by side."""

import itertools
from typing import NamedTuple

import tensorflow as tf


class Columns(NamedTuple):
    """The `width` columns of the matrix with this index, from `first` on."""

    matrix: int
    first: int
    width: int


class SumMatrices:
    """Collects the sums of one call's features, which more than one kernel call may make.

    A kernel set either writes them into the matrices in place, or leaves each in `apart`.

    Attributes:
        widths: For each matrix, the widths of its features.
        columns: Each feature's columns. Features are numbered through all matrices.
        begun: By index, the matrices that kernels have written some or all features into.
        apart: By feature, the sums that are in tensors of their own.
    """

    def __init__(self, widths: list[list[int]]) -> None:
        self.widths = widths
        self.columns = [
            Columns(matrix, first, width)
            for matrix, own_widths in enumerate(widths)
            for first, width in zip(
                itertools.accumulate(own_widths[:-1], initial=0), own_widths, strict=True
            )
        ]
        self.begun: dict[int, tf.Tensor] = {}
        self.apart: dict[int, tf.Tensor] = {}

    def finished(self) -> list[tf.Tensor]:
        """Returns the `(bags, sum of widths)` matrices, once all features' sums have been made."""
        parts: list[list[tf.Tensor]] = [[] for _ in self.widths]
        for feature, sums in sorted(self.apart.items()):
            parts[self.columns[feature].matrix].append(sums)
        return [
            side_by_side(own_parts) if own_parts else self.begun[matrix]
            for matrix, own_parts in enumerate(parts)
        ]


def side_by_side(tensors: list[tf.Tensor]) -> tf.Tensor:
    """Joins tensors along their second axis. A single one is returned as it is."""
    return tensors[0] if len(tensors) == 1 else tf.concat(tensors, 1)
