"""Rules for products of matrices, and for `einsum`."""

import tensorflow as tf

from keras_sharded_emb.analysis.values import Batched, Mean, Result, Sum, Value, is_same, mixed

# An axis is named by a letter, or by its place from the end among those that are broadcast.
Labels = list[str | int]


def matrix_product(op: tf.Operation, inputs: list[Value]) -> Result:
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    left = "...ki" if op.get_attr(flags[0]) else "...ik"
    right = "...jk" if op.get_attr(flags[1]) else "...kj"
    return _follow(op, inputs, f"{left},{right}->...ij")


def einsum(op: tf.Operation, inputs: list[Value]) -> Result:
    return _follow(op, inputs, op.get_attr("equation").decode())


def _follow(op: tf.Operation, inputs: list[Value], equation: str) -> Result:
    tensors, others = [*op.inputs, op.outputs[0]], [x for x in inputs if not is_same(x)]
    if len(others) == 1 and isinstance(others[0], Sum | Mean):
        return others[0]
    if not all(isinstance(x, Batched) for x in others) or any(
        x.shape.rank is None for x in tensors
    ):
        return None
    terms = equation.replace("->", ",").split(",")
    *given, result = (_labels(term, x.shape.rank) for term, x in zip(terms, tensors, strict=True))
    operands = list(zip(op.inputs, inputs, given, strict=True))
    batched = {labels[x.axis]: x.count for _, x, labels in operands if isinstance(x, Batched)}
    if len(batched) > 1:
        return mixed(op)
    ((label, count),) = batched.items()
    for tensor, value, labels in operands:
        own = value.axis if isinstance(value, Batched) else None
        places = [place for place, x in enumerate(labels) if x == label and place != own]
        if any(isinstance(label, str) or tensor.shape[place] != 1 for place in places):
            return None
    return Batched(result.index(label), count) if label in result else Sum(op)


def _labels(term: str, rank: int) -> Labels:
    before, _, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - rank, 0), *after]
