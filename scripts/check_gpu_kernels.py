"""Checks that each op of a training step has a GPU kernel, or is on the host deliberately.

It traces the portable kernels and reads TensorFlow's kernel registry, so it needs the GPU build
of TensorFlow and Horovod with NCCL, but no GPU. See docs/gpu.md.
"""

import argparse
import collections
import functools
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

# The registry has no public reader.
from tensorflow.python.framework.kernels import get_registered_kernels_for_op

import keras_sharded_emb as kse
from keras_sharded_emb.distributed import job
from keras_sharded_emb.distributed.horovod_transport import HorovodTransport
from keras_sharded_emb.kernels import KERNELS_VARIABLE
from keras_sharded_emb.step.function import Compiled, Step

# For each reason, ops by name or by signature.
DELIBERATELY_ON_THE_HOST = {
    "A dynamic table's index is a hash table, which TensorFlow has for the host alone": (
        "LookupTableFindV2",
        "LookupTableInsertV2",
        "LookupTableRemoveV2",
    ),
    "Error messages are text": (
        "AsString",
        "Const(dtype=string)",
        "PyFunc",
        "ReduceJoin",
        "StringJoin",
    ),
}
# TensorFlow replaces these with their bodies, or with tensors passed in, before it places ops.
STRUCTURE = {"Placeholder", "If", "While", "PartitionedCall"}
HOST, STAND_IN_GPU = "/device:CPU:0", "/device:CPU:1"
OPTIMIZERS = (
    keras.optimizers.SGD,
    functools.partial(keras.optimizers.SGD, momentum=0.9, nesterov=True),
    functools.partial(keras.optimizers.Adagrad, clipnorm=1.0),
    functools.partial(kse.RowWiseAdagrad, clipvalue=1.0),
    functools.partial(keras.optimizers.RMSprop, momentum=0.9, centered=True),
    functools.partial(keras.optimizers.AdamW, amsgrad=True),
    keras.optimizers.Ftrl,
    functools.partial(keras.optimizers.Ftrl, learning_rate_power=-0.3),
)
ON_GPU = "have a GPU kernel"
IN_HOST_MEMORY = "have a GPU kernel that TensorFlow runs in host memory (shapes, int32, checks)"
PINNED = "are pinned to the host by this package (routing, key indexes)"
LISTED = "are on the host deliberately"
MISSING = "fall to the host by accident"


class Lookups(keras.Model):
    """Looks up each feature with the ids and weights of its name, and the groups if any."""

    def __init__(self, features: dict[str, kse.Feature], wire_dtype: str | None = None) -> None:
        super().__init__()
        self.collection = kse.EmbeddingCollection(features, wire_dtype=wire_dtype)
        shared = self.collection.tables.get("shared")
        # Consecutive group ids and scattered ones are found by different ops.
        forms = ([[0, 1], [2]], {0: [0, 1], 7: [2]}) if shared else ()
        self.groups = [kse.GroupEmbedding(shared, form) for form in forms]
        self.scale = self.add_weight(shape=(), initializer="ones")
        self.built = True

    def call(self, inputs: Any, training: Any = None) -> tf.Tensor:
        # Learned weights, so that the step has their gradients too.
        weights = {name: values * self.scale.value for name, values in inputs["weights"].items()}
        vectors = list(self.collection(inputs["ids"], weights, training=training).values())
        vectors += [layer(inputs["ids"]["single"], training=training) for layer in self.groups]
        return tf.add_n([tf.reduce_sum(v, list(range(1, v.shape.rank))) for v in vectors])[:, None]


def every_lookup() -> tuple[Lookups, Any, Any]:
    shared = kse.Table("shared", 99, 4, num_shards=3, partition="div", embeddings_regularizer="l2")
    copied = kse.Table("copied", 9, 4, placement="replicated", embeddings_regularizer="l1")
    pinned = kse.Table("pinned", 99, 4, placement="whole", host_memory=True)
    dynamic = kse.Table("dynamic", None, 4, embeddings_initializer="truncated_normal")
    bounded = kse.Table("bounded", None, 4, capacity=99, admit_after=2)
    dense, ragged = (
        tf.TensorSpec((None, None), tf.int64),
        tf.RaggedTensorSpec((None, None), "int64"),
    )
    sparse = tf.SparseTensorSpec((None, None), tf.int64)
    inputs = {
        "single": (kse.Feature(shared), tf.TensorSpec((None,), tf.int32)),
        "weighted": (kse.Feature(shared, combiner="sqrtn"), ragged),
        "padded": (kse.Feature(copied, combiner="mean", padding_id=-1), dense),
        "sequence": (kse.Feature(copied), ragged),
        "padded_sequence": (kse.Feature(copied, padding_id=-1), dense),
        "sparse_sequence": (kse.Feature(copied), sparse),
        "sparse": (kse.Feature(pinned, combiner="sum"), sparse),
        "dynamic": (kse.Feature(dynamic, combiner="mean"), ragged),
        "bounded": (kse.Feature(bounded, combiner="sum"), dense),
    }
    specs = {
        "ids": {name: spec for name, (_, spec) in inputs.items()},
        "weights": {"weighted": tf.RaggedTensorSpec((None, None), tf.float32)},
    }
    model = Lookups({name: feature for name, (feature, _) in inputs.items()})
    return model, specs, keras.optimizers.Adagrad()


def with_optimizers(optimizers: Any, wire_dtype: str | None = None) -> tuple[Lookups, Any, Any]:
    tables = [
        kse.Table(f"table{number}", 99, 4, placement="rows", optimizer=make())
        for number, make in enumerate(optimizers)
    ]
    features = {str(table.name): kse.Feature(table) for table in tables}
    specs = {"ids": dict.fromkeys(features, tf.TensorSpec((None,), tf.int64)), "weights": {}}
    compiled = keras.optimizers.SGD(global_clipnorm=1.0, gradient_accumulation_steps=2)
    return Lookups(features, wire_dtype), specs, keras.optimizers.LossScaleOptimizer(compiled)


def pretend_two_ranks() -> None:
    """Horovod's real ops are traced, and an allgather gives this rank's own answer twice."""
    import horovod.tensorflow as horovod

    horovod.init()
    echo = {**vars(horovod), "allgather": lambda tensor, **_: tf.concat([tensor, tensor], 0)}
    job._job = job.Job(size=2, transport=HorovodTransport(types.SimpleNamespace(**echo)))


def trace(make: Any) -> Any:
    """The graph of the step that `fit` runs."""
    with tf.device(STAND_IN_GPU):
        model, specs, optimizer = make()
        kse.distribute(model).compile(optimizer, "mse")
        model.optimizer.build(model.trainable_variables)
    for table in model.collection.tables.values():
        wanted = HOST if table.store.table.host_memory else STAND_IN_GPU
        for shard in tf.nest.flatten(table.store.variables):
            if not shard.device.endswith(wanted):
                sys.exit(f"{table.store.label} has a variable on {shard.device}, not {wanted}.")
    run = Step(job.current_job(), model, "train", Compiled()).run
    step = tf.function(lambda batch: run(batch), autograph=False)
    return step.get_concrete_function((specs, tf.TensorSpec((None, 1)))).graph.as_graph_def()


def walk(graph: Any) -> Iterator[tuple[Any, bool]]:
    """Each node, also inside functions, and whether it or a caller is pinned to the host."""
    bodies = {function.signature.name: function.node_def for function in graph.library.function}
    waiting = [(node, False) for node in graph.node]
    while waiting:
        node, pinned = waiting.pop()
        pinned = pinned or node.device.endswith(HOST)
        for attribute in node.attr.values():
            waiting += [(inner, pinned) for inner in bodies.get(attribute.func.name, [])]
        if node.op.removeprefix("Stateful").removeprefix("Stateless") not in STRUCTURE:
            yield node, pinned


@functools.cache
def gpu_kernels(op: str) -> list[Any]:
    # A DEFAULT kernel serves any device that has none of its own.
    kernels = get_registered_kernels_for_op(op).kernel
    return [
        kernel
        for device in ("GPU", "DEFAULT")
        for kernel in kernels
        if kernel.device_type == device and kernel.label in ("", "JITCompiledKernel")
    ]


def types_of(attribute: Any) -> list[int]:
    return [attribute.type] if attribute.type else list(attribute.list.type)


def classify(node: Any, pinned: bool) -> str:
    if pinned:
        return PINNED
    for kernel in gpu_kernels(node.op):
        if all(
            set(types_of(node.attr[rule.name])) <= set(rule.allowed_values.list.type)
            for rule in kernel.constraint
        ):
            definition = tf.compat.v1.get_default_graph().op_def_for_type(node.op)
            results = {output.name for output in definition.output_arg or definition.input_arg}
            return IN_HOST_MEMORY if results and results <= set(kernel.host_memory_arg) else ON_GPU
    return LISTED if reason(signature(node)) else MISSING


def reason(name: str) -> str | None:
    names = {name, name.partition("(")[0]}
    return next((why for why, ops in DELIBERATELY_ON_THE_HOST.items() if names & set(ops)), None)


def signature(node: Any) -> str:
    dtypes = [
        f"{name}={tf.as_dtype(attribute.type).name}"
        for name, attribute in sorted(node.attr.items())
        if attribute.type
    ]
    return f"{node.op}({', '.join(dtypes)})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="list the ops that are fine too")
    flags = parser.parse_args()
    if not gpu_kernels("MatMul"):
        sys.exit("This TensorFlow has no GPU kernels. Install tensorflow, not tensorflow-cpu.")
    os.environ[KERNELS_VARIABLE] = "portable"
    # A second logical processor stands in for the GPU, to show where variables go.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
    graphs = [trace(every_lookup), trace(lambda: with_optimizers(OPTIMIZERS))]
    pretend_two_ranks()
    graphs.append(trace(every_lookup))
    for wire_dtype in ("float16", "bfloat16"):
        graphs.append(trace(functools.partial(with_optimizers, OPTIMIZERS[:1], wire_dtype)))

    found: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for graph in graphs:
        for node, pinned in walk(graph):
            found[classify(node, pinned)].setdefault(signature(node), node.name)
    print(f"TensorFlow {tf.__version__}, counting each op once for each set of dtypes:")
    for verdict in (ON_GPU, IN_HOST_MEMORY, PINNED, LISTED, MISSING):
        print(f"{len(found[verdict]):4} {verdict}")
        if flags.all or verdict in (LISTED, MISSING):
            for name, example in sorted(found[verdict].items()):
                print(f"       {name}: {reason(name) or f'as in {example}'}")
    return 1 if found[MISSING] else 0


if __name__ == "__main__":
    sys.exit(main())
