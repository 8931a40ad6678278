"""Where the ops of a trace would run, if each had a GPU kernel."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

HOST, STAND_IN_GPU = "/device:CPU:0", "/device:CPU:1"
# TensorFlow replaces these with their bodies before it places ops.
CALLS = {"If", "While", "PartitionedCall"}
FORWARDING = {"Identity", "StopGradient"}


class Origin(NamedTuple):
    """A variable's handle or, with `is_value`, all that it holds."""

    is_on_host: bool
    is_shard: bool
    is_value: bool = False


class Placed(NamedTuple):
    """`origins` are those of its inputs that come straight from a variable."""

    node: Any
    is_on_host: bool
    origins: list[Origin]

    @property
    def signature(self) -> str:
        types = [
            f"{name}={tf.as_dtype(attribute.type).name}"
            for name, attribute in sorted(self.node.attr.items())
            if attribute.type
        ]
        return f"{self.node.op}({', '.join(types)})"


def add_stand_in_gpu() -> None:
    """A second logical CPU. Call it before TensorFlow runs any op."""
    tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )


def place(function: Any, shards: Iterable[tf.Variable]) -> list[Placed]:
    """Each op of a concrete function, with those in its branches and loops."""
    handles, captured = {id(shard.handle) for shard in shards}, function.captured_inputs
    known = {
        inner.name: Origin(outer.device.endswith(HOST), id(outer) in handles)
        for inner, outer in zip(function.inputs[::-1], captured[::-1], strict=False)
        if outer.dtype == tf.resource
    }
    graph = function.graph.as_graph_def()
    bodies = {each.signature.name: each for each in graph.library.function}
    return list(_walk(graph.node, known, False, bodies))


def _walk(
    nodes: Iterable[Any], known: dict[str, Origin], is_pinned: bool, bodies: dict[str, Any]
) -> Iterator[Placed]:
    """A trace lists each node after its inputs."""
    for node in nodes:
        inputs = [known.get(_tensor(name)) for name in node.input if not name.startswith("^")]
        origins = [origin for origin in inputs if origin]
        is_on_host = node.device.endswith(HOST) if node.device else is_pinned
        kind = node.op.removeprefix("Stateful").removeprefix("Stateless")
        if kind in CALLS:
            arguments = inputs[kind == "If" :]
            for body in [bodies[x.func.name] for x in node.attr.values() if x.func.name]:
                pairs = zip(body.signature.input_arg, arguments, strict=True)
                inner = {f"{argument.name}:0": origin for argument, origin in pairs if origin}
                yield from _walk(body.node_def, inner, is_on_host, bodies)
            if kind == "While":
                known.update({f"{node.name}:{n}": x for n, x in enumerate(inputs) if x})
            continue
        if origins and kind in FORWARDING:
            known[f"{node.name}:0"] = origins[0]
        elif origins and kind == "ReadVariableOp":
            known[f"{node.name}:0"] = origins[0]._replace(is_value=True)
        # An op that takes a handle runs where its variable is.
        if handles := [origin for origin in origins if not origin.is_value]:
            is_on_host = handles[0].is_on_host
        if kind != "Placeholder":
            yield Placed(node, is_on_host, origins)


def _tensor(name: str) -> str:
    """A graph names it `node` or `node:1`, and a function `node:output:1`."""
    node, *rest = name.split(":")
    return f"{node}:{rest[-1] if rest else 0}"
