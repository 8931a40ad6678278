"""Copying runs of rows straight to and from a shard's memory.

Going through TensorFlow ops would copy each chunk twice, and checkpoints would wait on that.
"""

import ctypes
import threading

import numpy as np
import tensorflow as tf

from keras_sharded_emb.kernels.portable.rows import scatter_rows

# While a view is alive, a sparse op on its shard would copy the whole shard first.
_one_view_at_a_time = threading.Lock()


def read_run(shard: tf.Variable, start: int, stop: int) -> np.ndarray:
    if "CPU" not in shard.device or start >= stop:
        return np.asarray(shard.sparse_read(np.arange(start, stop, dtype=np.int64)))
    with _one_view_at_a_time:
        return _view(shard)[start:stop].copy()


def write_run(shard: tf.Variable, start: int, values: np.ndarray) -> None:
    stop = start + len(values)
    if "CPU" in shard.device and start < stop:
        with _one_view_at_a_time:
            # Writing no rows makes TensorFlow part the buffer from any tensor read earlier.
            scatter_rows([shard], tf.zeros(0, tf.int64), tf.zeros((0, shard.shape[1])))
            if _overwrite(shard, start, values):
                return
    offsets = tf.constant(np.arange(start, stop, dtype=np.int64))
    scatter_rows([shard], offsets, tf.convert_to_tensor(np.asarray(values, np.float32)))


def _overwrite(shard: tf.Variable, start: int, values: np.ndarray) -> bool:
    view = _view(shard)
    if _view(shard).ctypes.data != view.ctypes.data:
        # This TensorFlow hands out copies, where a write would be lost.
        return False
    memory = (ctypes.c_char * view.nbytes).from_address(view.ctypes.data)
    np.ndarray(view.shape, view.dtype, memoryview(memory))[start : start + len(values)] = values
    return True


def _view(shard: tf.Variable) -> np.ndarray:
    tf.raw_ops.DisableCopyOnRead(resource=shard.handle)
    return np.asarray(memoryview(shard.read_value()))
