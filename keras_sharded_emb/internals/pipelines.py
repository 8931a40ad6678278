"""Reading the stages of a `tf.data` pipeline, which it does not list in public."""

import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_sharded_emb.internals.ops import all_nodes

# Stages, and ops in a stage's function, that remember earlier passes or may do so.
REMEMBERING_STAGE = re.compile("Shuffle|Random|Directed|Cache|Snapshot|Service")
REMEMBERING_OP = re.compile("Shuffle|Random|Rng|Multinomial|Normal|Sampler|PyFunc|Assign|Scatter")
ONE_FOR_ONE = re.compile(r"_?(Map|ParallelMap|Prefetch|Options)Dataset")
# The attribute in which one of our readers' datasets holds the reader.
READER = "sharded_reader"


def readers_in(dataset: tf.data.Dataset) -> list[Any]:
    return [vars(stage)[READER] for stage in _stages(dataset) if READER in vars(stage)]


def remembers_passes(dataset: tf.data.Dataset) -> bool:
    """Whether a pass may depend on those before it, in other ways than through our readers."""
    return any(
        REMEMBERING_STAGE.search(type(stage).__name__) or _has_state(stage)
        for stage in _stages(dataset)
        if READER not in vars(stage)
    )


def reader_behind(dataset: tf.data.Dataset) -> tuple[Any, bool] | None:
    """The reader that gives one batch for each of the dataset's, and whether it is repeated."""
    is_repeated = False
    for stage in _stages(dataset):
        if READER in vars(stage):
            return vars(stage)[READER], is_repeated
        if type(stage).__name__.endswith("RepeatDataset") and int(stage._count) < 0:
            is_repeated = True
        elif not ONE_FOR_ONE.fullmatch(type(stage).__name__) or _has_state(stage):
            break
    return None


def _stages(dataset: tf.data.Dataset) -> Iterator[Any]:
    yield dataset
    for source in dataset._inputs() if READER not in vars(dataset) else ():
        yield from _stages(source)


def _has_state(stage: Any) -> bool:
    graphs = (wrapper.function.graph for wrapper in stage._functions())
    return any(REMEMBERING_OP.search(node.op) for graph in graphs for node in all_nodes(graph))
