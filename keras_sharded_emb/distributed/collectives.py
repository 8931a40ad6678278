"""The collectives of a step, made safe for TensorFlow's graph optimizer.

Horovod's ops are stateless, so one with a constant input would be folded and never sent, and
ranks pair them by node name. Each therefore has a fixed name and a *ledger*: a variable that its
input depends on and that is written when it ends. Ops that share a ledger run in program order.
"""

import functools
import math

import tensorflow as tf

from keras_sharded_emb.distributed import job
from keras_sharded_emb.distributed.errors import refuse_if
from keras_sharded_emb.distributed.ledgers import ledger_named, record, zero_from
from keras_sharded_emb.tables.plan import ring_bytes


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
    ledger = ledger_named("allreduce")
    sizes = [math.prod(tensor.shape) for tensor in tensors]
    with tf.name_scope("allreduce"):
        parts = [tf.reshape(tensor, (-1,)) for tensor in tensors]
        packed = tf.concat([*parts, tf.cast(zero_from(ledger), tensors[0].dtype)], 0)
        total = horovod.allreduce(
            tf.stop_gradient(packed), op=horovod.Sum, name=name, ignore_name_scope=True
        )
        record(ledger, total, ring_bytes(sum(sizes) * total.dtype.size, ranks))
        parts = tf.split(tf.stop_gradient(total), [*sizes, 1])
        return [tf.reshape(part, like.shape) for part, like in zip(parts, tensors, strict=False)]


def sum_of_any_shape(tensor: tf.Tensor, name: str) -> tf.Tensor:
    """As `sum_over_ranks`, for one tensor whose shape need not be static."""
    horovod, ledger = job.current().horovod, ledger_named("allreduce")
    with tf.name_scope("allreduce"):
        packed = tf.concat([tf.reshape(tensor, (-1,)), tf.cast(zero_from(ledger), tensor.dtype)], 0)
        total = horovod.allreduce(
            tf.stop_gradient(packed), op=horovod.Sum, name=name, ignore_name_scope=True
        )
        sent = tf.size(tensor, tf.int64) * tensor.dtype.size
        record(ledger, total, 2 * sent * (job.size() - 1) // job.size())
        return tf.ensure_shape(tf.reshape(total[:-1], tf.shape(tensor)), tensor.shape)


def join_over_ranks(flat: tf.Tensor, name: str) -> tf.Tensor:
    """The ranks' flat tensors in rank order, in one allgather that has no gradient."""
    ledger = ledger_named("allreduce")
    with tf.name_scope("allgather"):
        # Signed bytes, so that Horovod never takes this for another rank's meeting.
        data = tf.reshape(tf.bitcast(tf.stop_gradient(flat), tf.int8), (-1,))
        # The last rank adds a byte, so that the message is never empty.
        end = zero_from(ledger)[0] + int(job.rank() == job.size() - 1)
        joined = job.current().horovod.allgather(
            tf.concat([data, tf.zeros([end], tf.int8)], 0), name=name, ignore_name_scope=True
        )
        record(ledger, joined, tf.size(data, tf.int64) * (job.size() - 1))
        shape = (-1,) if flat.dtype.size == 1 else (-1, flat.dtype.size)
        return tf.bitcast(tf.reshape(joined[:-1], shape), flat.dtype)


def require_same(number: int, message: str) -> tf.Tensor:
    """An op that fails on every rank, before any later allreduce, unless all give one number."""
    own = tf.constant(number, tf.int64)
    total, squares = sum_over_ranks([own, own * own], "kse_same")
    check = refuse_if(tf.not_equal(total * total, squares * job.size()), message)
    with tf.control_dependencies([check]):
        ledger_named("allreduce").assign_add([0, 0], read_value=False)
    return check


def all_to_all(flat: tf.Tensor, counts: tf.Tensor, name: str) -> tuple[tf.Tensor, tf.Tensor]:
    """Sends `counts[r]` values to rank `r`. Returns what arrived, and how much from each rank."""
    ledger = ledger_named(name)
    with tf.name_scope("all_to_all"):
        received, received_counts = job.current().horovod.alltoall(
            flat, counts + tf.cast(zero_from(ledger), tf.int32), name=name, ignore_name_scope=True
        )
        record(ledger, received, tf.size(flat, tf.int64) * flat.dtype.size)
    return received, received_counts
