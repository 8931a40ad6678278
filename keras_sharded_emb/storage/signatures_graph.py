"""Questions about a traced graph."""

import gc
import re
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from keras_sharded_emb.layers.variables import store_of

UNSERVABLE = re.compile("Horovod|Kse|(Eager)?PyFunc")


def ancestors(
    ends: Iterable[tf.Operation], through: Callable[[tf.Tensor], bool]
) -> set[tf.Operation]:
    """The ops behind `ends`. The walk reaches a tensor's op, and goes on if `through` agrees."""
    pending = list(ends)
    reached, expanded = set(pending), set()
    while pending:
        op = pending.pop()
        if op not in expanded:
            expanded.add(op)
            reached.update((*op.control_inputs, *(tensor.op for tensor in op.inputs)))
            pending += [*op.control_inputs, *(tensor.op for tensor in op.inputs if through(tensor))]
    return reached


def reads_columns(indices: tf.Tensor) -> bool:
    """Whether a sparse tensor's indices do more than order its values and divide them by row."""
    return any(
        reads_columns(op.outputs[0])
        if op.type in ("Identity", "SparseReorder")
        else op.type not in ("StridedSlice", "Reshape", "Shape", "Size")
        for op in indices.consumers()
    )


def check_servable(graph: tf.Graph) -> None:
    for store in filter(None, map(store_of, graph.variables)):
        raise ValueError(
            f"{store.label} is read through its shards, which an export cannot follow. Reach its "
            "rows only by calling the layer, outside any tf.function that needs AutoGraph."
        )
    definition = graph.as_graph_def()
    for nodes in (definition.node, *(each.node_def for each in definition.library.function)):
        for node in nodes:
            if UNSERVABLE.match(node.op):
                raise ValueError(
                    f"The model uses the op {node.op} ({node.name}), which a server cannot run. "
                    "Use TensorFlow's own ops in its place when training is False."
                )


def captured_objects(functions: Iterable[Any]) -> list[Any]:
    """The variables, vocabularies and files that concrete functions use, and nothing else."""
    objects: dict[int, Any] = {}
    handles: set[int] = set()
    for function in functions:
        objects.update({id(variable.handle): variable for variable in function.variables})
        captured = function.captured_inputs
        handles.update(id(each) for each in captured if each.dtype in (tf.resource, tf.string))
    if handles - objects.keys():
        # No public link leads from a handle to its owner, which may sit in a Lambda's closure.
        kinds = (tf.saved_model.experimental.TrackableResource, tf.saved_model.Asset)
        for owner in [each for each in gc.get_objects() if issubclass(type(each), kinds)]:
            for handle in handles.intersection(map(id, vars(owner).values())):
                objects[handle] = owner
    return list(objects.values())
