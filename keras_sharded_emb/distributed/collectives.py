"""The collectives of a step, made safe for TensorFlow's graph optimizer.

Horovod's ops are stateless, so one with a constant input would be folded and never sent, and
ranks pair them by node name. Each therefore has a fixed name and a *ledger*: a variable that its
input depends on and that is written when it ends. Ops that share a ledger run in program order.
"""

import functools
import math

import tensorflow as tf

from keras_sharded_emb.distributed import job

# Each holds the number of collectives and the bytes sent.
_ledgers: dict[str, tf.Variable] = {}


def traffic() -> dict[str, int]:
    """Returns what this rank's steps have sent so far: `{"collectives": ..., "bytes": ...}`.

    An allreduce counts as a ring would send it. It takes no arguments, and any rank may call
    it alone.
    """
    totals = [ledger.numpy() for ledger in _ledgers.values()]
    return {
        "collectives": sum(int(total[0]) for total in totals),
        "bytes": sum(int(total[1]) for total in totals),
    }


@functools.cache
def share() -> tf.Variable:
    """This rank's part of the global batch, which weighs its gradients. `fit` sets it each step."""
    with tf.init_scope():
        return tf.Variable(1 / job.size(), trainable=False, dtype=tf.float32)


def sum_over_ranks(tensors: list[tf.Tensor], name: str) -> list[tf.Tensor]:
    """Sums tensors of one type and of static shapes, in one allreduce that has no gradient."""
    horovod, ranks = job.current().horovod, job.size()
    if ranks == 1 or not tensors:
        return list(map(tf.stop_gradient, tensors))
    # One ledger for all: Horovod fuses allreduces that happen to meet, which reorders their sums.
    ledger = _ledger("allreduce")
    sizes = [math.prod(tensor.shape) for tensor in tensors]
    with tf.name_scope("allreduce"):
        parts = [tf.reshape(tensor, (-1,)) for tensor in tensors]
        packed = tf.concat([*parts, tf.cast(_zero(ledger), tensors[0].dtype)], 0)
        total = horovod.allreduce(
            tf.stop_gradient(packed), op=horovod.Sum, name=name, ignore_name_scope=True
        )
        _record(ledger, total, sum(sizes) * total.dtype.size * 2 * (ranks - 1) // ranks)
        parts = tf.split(tf.stop_gradient(total), [*sizes, 1])
        return [tf.reshape(part, like.shape) for part, like in zip(parts, tensors, strict=False)]


def all_to_all(flat: tf.Tensor, counts: tf.Tensor, name: str) -> tuple[tf.Tensor, tf.Tensor]:
    """Sends `counts[r]` values to rank `r`. Returns what arrived, and how much from each rank."""
    ledger = _ledger(name)
    with tf.name_scope("all_to_all"):
        received, received_counts = job.current().horovod.alltoall(
            flat, counts + tf.cast(_zero(ledger), tf.int32), name=name, ignore_name_scope=True
        )
        _record(ledger, received, tf.size(flat, tf.int64) * flat.dtype.size)
    return received, received_counts


def _ledger(name: str) -> tf.Variable:
    if name not in _ledgers:
        with tf.init_scope(), tf.device("/CPU:0"):
            _ledgers[name] = tf.Variable([0, 0], dtype=tf.int64, trainable=False)
    return _ledgers[name]


def _zero(ledger: tf.Variable) -> tf.Tensor:
    return tf.minimum(ledger.read_value()[:1], 0)


def _record(ledger: tf.Variable, result: tf.Tensor, sent: tf.Tensor | int) -> None:
    with tf.control_dependencies([result]):
        ledger.assign_add([1, tf.convert_to_tensor(sent, tf.int64)], read_value=False)
