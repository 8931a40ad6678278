"""Passing variables to the native ops, which ops/variables.h reads."""

import tensorflow as tf

from keras_sharded_emb.kernels.native.disk import on_disk
from keras_sharded_emb.kernels.shards import Shards


def new_holder() -> tf.Variable:
    """Returns an empty variable for an op to keep a C++ object in; see ops/variables.h."""
    return tf.Variable(tf.zeros(0, tf.uint8), trainable=False)


def handles_of(columns: list[Shards]) -> list[tf.Tensor]:
    """Returns the handles of the columns' variables. A column on disk gives its table's."""
    handles = []
    for shards in columns:
        disk = on_disk(shards)
        variables = disk.variables if disk else shards
        handles += [variable.handle for variable in variables]
    return handles
