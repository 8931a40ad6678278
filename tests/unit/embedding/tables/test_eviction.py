"""What admission and eviction add to a step. `dynamic_cases.py` checks which keys stay."""

import keras
import tensorflow as tf
from support.reference import using_kernels
from support.steps import descend

import keras_sharded_emb as kse


def ops_in_a_step(tables, **arguments):
    """Counts the ops of a traced step, also those in its branches, but no inputs."""
    with using_kernels("native"):
        features = {
            f"t{number}": kse.Feature(kse.Table(f"t{number}", None, 2, **arguments))
            for number in range(tables)
        }
        layer = kse.EmbeddingCollection(features)
    optimizer = kse.DistributedOptimizer(keras.optimizers.Adagrad())

    @tf.function(autograph=False)
    def step(keys):
        inputs = dict.fromkeys(features, keys)
        descend(layer, lambda: list(layer(inputs, training=True).values()), optimizer)

    graph = step.get_concrete_function(tf.TensorSpec([None], tf.int64)).graph.as_graph_def()
    nodes = [*graph.node, *(x for function in graph.library.function for x in function.node_def)]
    return sum(node.op != "Placeholder" for node in nodes)


def test_admission_and_eviction_add_few_ops_for_each_table():
    """Tracing takes time for each op, and a model may have hundreds of tables."""
    limits = {"admit_after": 2, "capacity": 10}
    with_limits = ops_in_a_step(5, **limits) - ops_in_a_step(2, **limits)
    without = ops_in_a_step(5) - ops_in_a_step(2)
    assert with_limits - without <= 3 * 10
