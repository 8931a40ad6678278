"""Hands Arrow's blocks to `tf.data`. This is the only reader module that imports TensorFlow.

Python runs once for each block. A block's columns get a first axis that counts its batches, along
which `tf.data` slices them without copying.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import tensorflow as tf

from keras_sharded_emb import background
from keras_sharded_emb.compat.lifetimes import Handles
from keras_sharded_emb.compat.pipelines import READER, note_reading
from keras_sharded_emb.data.rows import Rows
from keras_sharded_emb.distributed.errors import require
from keras_sharded_emb.model_inputs.arrow_tensors import from_buffers, to_buffers
from keras_sharded_emb.model_inputs.arrow_values import is_list, is_string

# For each column, the tensors that hold its values and, if it is ragged, its row splits.
_BlockTensors = dict[str, tuple[tf.Tensor, ...]]


def to_dataset(rows: Rows) -> tf.data.Dataset:
    """Returns a dataset with a dict of tensors for each batch of `rows`.

    Lists become ragged tensors, and fixed-length lists become matrices.
    """
    no_rows = pa.RecordBatch.from_pylist([], rows.schema)
    no_arrays = [_to_arrays(column, 1) for column in no_rows.columns]
    # Each iterator of the dataset owns a pass over the rows, which ends when it is dropped.
    passes: Handles[Iterator[pa.RecordBatch]] = Handles()

    def begin_pass() -> tf.Tensor:
        note_reading(rows)
        return passes.add(_on_one_thread(iter(rows)))

    def next_arrays(handle: np.ndarray) -> list[np.ndarray | bytes]:
        """Returns the message of a bad row if any, and the next block's shape and columns.

        The shape is the number of batches and their size. After the last block it is (0, 1).
        """
        problem = b""
        try:
            block = next(passes.get(handle), no_rows)
        except ValueError as error:
            # An error raised from here would reach the user inside several Python stacks.
            block = no_rows
            problem = str(error).encode(errors="backslashreplace")
        batch_size = min(rows.layout["batch_size"], len(block)) or 1
        shape = np.array([len(block) // batch_size, batch_size], np.int64)
        arrays = [array for column in block.columns for array in _to_arrays(column, batch_size)]
        return [problem, shape, *arrays]

    @tf.autograph.experimental.do_not_convert
    def handles_of_new_pass(_: tf.Tensor) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensors(tf.py_function(begin_pass, [], tf.int64)).repeat()

    @tf.autograph.experimental.do_not_convert
    def next_block(handle: tf.Tensor) -> tuple[tf.Tensor, _BlockTensors]:
        examples = tf.nest.flatten(no_arrays)
        dtypes = [tf.string, tf.int64, *(tf.as_dtype(array.dtype) for array in examples)]
        problem, shape, *tensors = tf.numpy_function(next_arrays, [handle], dtypes)
        for tensor, array in zip(tensors, examples, strict=True):
            tensor.set_shape([None, None, *array.shape[2:]][: array.ndim])
        columns = map(tuple, tf.nest.pack_sequence_as(no_arrays, tensors))
        with tf.control_dependencies([require(tf.equal(problem, ""), problem)]):
            return tf.ensure_shape(shape, [2]), dict(zip(rows.schema.names, columns, strict=True))

    @tf.autograph.experimental.do_not_convert
    def has_batches(shape: tf.Tensor, _: _BlockTensors) -> tf.Tensor:
        return shape[0] > 0

    @tf.autograph.experimental.do_not_convert
    def batches_of(shape: tf.Tensor, block: _BlockTensors) -> tf.data.Dataset:
        columns = {
            field.name: _to_batches(block[field.name], field.type, shape) for field in rows.schema
        }
        return tf.data.Dataset.from_tensor_slices(columns)

    blocks = tf.data.Dataset.range(1).flat_map(handles_of_new_pass).map(next_block)
    dataset = blocks.take_while(has_batches).prefetch(1).flat_map(batches_of)
    # A resumed `fit` looks for the reader in the user's pipeline.
    setattr(dataset, READER, rows)
    return dataset


def _on_one_thread(blocks: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yields the same blocks, but makes them all on one thread of its own.

    TensorFlow calls from any thread of its pool, and each would keep a heap of its own.
    """
    with background.Pool(1, "data reader") as pool:
        while True:
            block = pool.submit(next, blocks, None).result()
            if block is None:
                return
            yield block


def _to_arrays(column: pa.Array, batch_size: int) -> list[np.ndarray]:
    """Returns the buffers of a block's column, followed by its row splits if it is ragged.

    Dense numbers come in their final shape, so that they need no op.
    """
    kind = column.type
    buffers = to_buffers(column.flatten() if is_list(kind) else column)
    if isinstance(kind, pa.ListType):
        offsets = np.asarray(column.offsets, np.int64)
        return [*buffers, offsets - offsets[0]]
    if len(buffers) > 1:
        return buffers
    return [buffers[0].reshape(len(column) // batch_size, batch_size, *_row_shape(kind))]


def _to_batches(
    tensors: tuple[tf.Tensor, ...], kind: pa.DataType, shape: tf.Tensor
) -> tf.Tensor | tf.RaggedTensor:
    """Returns a column whose first two axes have `shape`, from the result of `_to_arrays`."""
    if isinstance(kind, pa.ListType):
        *buffers, row_splits = tensors
        batch_splits = tf.range(shape[0] + 1) * shape[1]
        return tf.RaggedTensor.from_nested_row_splits(
            from_buffers(buffers), [batch_splits, row_splits], validate=False
        )
    if is_string(kind):
        return tf.reshape(from_buffers(tensors), shape)
    if is_list(kind) and is_string(kind.value_type):
        return tf.reshape(from_buffers(tensors), [shape[0], shape[1], kind.list_size])
    return from_buffers(tensors)


def _row_shape(kind: pa.DataType) -> list[int]:
    """Returns the shape of one row of a dense column."""
    return [kind.list_size] if is_list(kind) else []
