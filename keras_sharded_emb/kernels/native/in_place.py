"""The op inputs by which sums are written, and gradients read, in the tensors that hold them."""

from typing import NamedTuple

import tensorflow as tf

from keras_sharded_emb.kernels.interface import Gradient, PackedVectors
from keras_sharded_emb.kernels.matrices import SumMatrices
from keras_sharded_emb.kernels.native.op_inputs import OpInputs, bag_inputs, shaped


class ReceivedGradients(NamedTuple):
    """A feature's gradients, which the ops read in place in the messages that brought them."""

    packed: PackedVectors
    feature: int
    shape: tuple[None, int]


class GradientColumns(NamedTuple):
    """A feature's gradients, which the ops read in place in the columns from `first` on."""

    matrix: tf.Tensor
    first: int
    shape: tuple[None, int]


def matrix_inputs(output: SumMatrices, positions: list[int]) -> OpInputs:
    """Returns the inputs of `OutputMatrices` in ops/matrices.h, for those features of `output`."""
    numbers = _numbered_matrices(output, positions)
    continued = [matrix for matrix in numbers if matrix in output.begun]
    return {
        "begun": [output.begun[matrix] for matrix in continued],
        "continued": [numbers[matrix] for matrix in continued],
        "matrix_widths": [sum(output.widths[matrix]) for matrix in numbers],
        "matrix_of": [numbers[output.columns[position].matrix] for position in positions],
        "columns": [output.columns[position].first for position in positions],
        "outputs": len(numbers),
    }


def keep_matrices(output: SumMatrices, positions: list[int], results: list[tf.Tensor]) -> None:
    """Gives `output` the results of an op that took `matrix_inputs`."""
    for matrix, result in zip(_numbered_matrices(output, positions), results, strict=True):
        output.begun[matrix] = shaped(result, None, sum(output.widths[matrix]))


def _numbered_matrices(output: SumMatrices, positions: list[int]) -> dict[int, int]:
    """Returns the number of the op's output for each matrix that has one of those features."""
    matrices = sorted({output.columns[position].matrix for position in positions})
    return {matrix: number for number, matrix in enumerate(matrices)}


def matrices_and_columns(
    gradients: list[tf.Tensor | GradientColumns],
) -> tuple[list[tf.Tensor], list[int]]:
    """Returns the matrix that has each gradient, and the column at which the gradient starts."""
    matrices = []
    columns = []
    for gradient in gradients:
        is_part = isinstance(gradient, GradientColumns)
        matrices.append(gradient.matrix if is_part else gradient)
        columns.append(gradient.first if is_part else 0)
    return matrices, columns


def gradient_inputs(tables: list[list[Gradient]]) -> OpInputs:
    """Returns the inputs by which an op reads each table's gradients.

    A gradient is a matrix, some columns of one, or still in the message that brought it.
    `GradientKernel` in ops/gradients.cc describes the inputs.
    """
    flat = [gradient for gradients in tables for gradient in gradients]
    unpacked = []
    messages: list[PackedVectors] = []
    # The features of all messages are numbered in one sequence.
    packed_widths: list[int] = []
    first_feature: dict[int, int] = {}
    packed_indices = []
    for _, values in flat:
        if not isinstance(values, ReceivedGradients):
            unpacked.append(values)
            packed_indices.append(-1)
            continue
        if id(values.packed) not in first_feature:
            first_feature[id(values.packed)] = len(packed_widths)
            messages.append(values.packed)
            packed_widths += values.packed.layout.widths
        packed_indices.append(first_feature[id(values.packed)] + values.feature)
    matrices, columns = matrices_and_columns(unpacked)
    return {
        **bag_inputs([gradient.bags for gradient in flat]),
        "gradients": matrices,
        "columns": columns,
        "counts": [packed.layout.counts for packed in messages],
        "others": [packed.messages.values for packed in messages],
        "own": [packed.own for packed in messages],
        "table_of": [table for table, gradients in enumerate(tables) for _ in gradients],
        "widths": [gradients[0].values.shape[1] for gradients in tables],
        "packed_indices": packed_indices,
        "packed_widths": packed_widths,
        "rank": messages[0].layout.own_rank if messages else 0,
    }
