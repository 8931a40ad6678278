"""The variables that order a step's collectives, and count them."""

import numpy as np
import tensorflow as tf

from keras_sharded_emb.internals.graphs import host_variable

# Each holds the number of collectives and the bytes sent.
_ledgers: dict[str, tf.Variable] = {}


def traffic() -> dict[str, int]:
    """Returns what this rank's steps have sent so far: `{"collectives": ..., "bytes": ...}`.

    An allreduce counts as a ring would send it. It takes no arguments, and any rank may call
    it alone.
    """
    totals = [ledger.numpy() for ledger in list(_ledgers.values())]
    return {
        "collectives": sum(int(total[0]) for total in totals),
        "bytes": sum(int(total[1]) for total in totals),
    }


def ledger_named(name: str) -> tf.Variable:
    if name not in _ledgers:
        _ledgers[name] = host_variable(np.zeros(2, np.int64))
    return _ledgers[name]


def zero_from(ledger: tf.Variable) -> tf.Tensor:
    """A zero of shape `(1,)` that TensorFlow cannot fold."""
    return tf.minimum(ledger.read_value()[:1], 0)


def record(ledger: tf.Variable, result: tf.Tensor, sent: tf.Tensor | int) -> None:
    with tf.control_dependencies([result]):
        ledger.assign_add([1, tf.convert_to_tensor(sent, tf.int64)], read_value=False)
