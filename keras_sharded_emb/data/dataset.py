"""Hands Arrow's blocks to `tf.data`. This is the only reader module that imports TensorFlow.

Python runs once for each block. A block's columns get a first axis that counts its batches, along
which `tf.data` slices them without copying. The dense columns of one type cross from Python as one
tensor, since each tensor costs most of a millisecond whenever a pass begins.
"""

import collections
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
from keras_sharded_emb.model_inputs.arrow_values import is_list

# For each group of columns, the tensors that hold its values and, if it is ragged, its row splits.
_BlockTensors = tuple[tuple[tf.Tensor, ...], ...]


def to_dataset(rows: Rows) -> tf.data.Dataset:
    """Returns a dataset with a dict of tensors for each batch of `rows`.

    Lists become ragged tensors, and fixed-length lists become matrices.
    """
    no_rows = pa.RecordBatch.from_pylist([], rows.schema)
    groups = _group_columns(rows.schema)
    no_arrays = tuple(_to_arrays(no_rows, names) for names in groups)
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
        arrays = [array for names in groups for array in _to_arrays(block, names)]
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
            tensor.set_shape([None] * array.ndim)
        with tf.control_dependencies([require(tf.equal(problem, ""), problem)]):
            return tf.ensure_shape(shape, [2]), tf.nest.pack_sequence_as(no_arrays, tensors)

    @tf.autograph.experimental.do_not_convert
    def has_batches(shape: tf.Tensor, _: _BlockTensors) -> tf.Tensor:
        return shape[0] > 0

    @tf.autograph.experimental.do_not_convert
    def batches_of(shape: tf.Tensor, block: _BlockTensors) -> tf.data.Dataset:
        columns: dict[str, tf.Tensor | tf.RaggedTensor] = {}
        for names, tensors in zip(groups, block, strict=True):
            kind = rows.schema.field(names[0]).type
            columns.update(zip(names, _to_batches(tensors, kind, len(names), shape), strict=True))
        return tf.data.Dataset.from_tensor_slices({x: columns[x] for x in rows.schema.names})

    blocks = tf.data.Dataset.range(1).flat_map(handles_of_new_pass).map(next_block)
    dataset = blocks.take_while(has_batches).prefetch(1).flat_map(batches_of)
    # A resumed `fit` looks for the reader in the user's pipeline.
    setattr(dataset, READER, rows)
    return dataset


def _on_one_thread(blocks: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yields the same blocks, but makes them all on one thread of its own, one block ahead.

    TensorFlow calls from any thread of its pool, and each would keep a heap of its own.
    """
    with background.Pool(1, "data reader") as pool:
        task = pool.submit(next, blocks, None)
        while (block := task.result()) is not None:
            task = pool.submit(next, blocks, None)
            yield block


def _group_columns(schema: pa.Schema) -> list[list[str]]:
    """Returns the names of the dense columns of each type, and of each ragged column alone."""
    groups = collections.defaultdict(list)
    for field in schema:
        is_ragged = isinstance(field.type, pa.ListType)
        groups[field.type, field.name if is_ragged else None].append(field.name)
    return list(groups.values())


def _to_arrays(block: pa.RecordBatch, names: list[str]) -> tuple[np.ndarray, ...]:
    """Returns the buffers of a group's columns end to end, and then any row splits."""
    column = pa.concat_arrays(block.select(names).columns) if names[1:] else block[names[0]]
    buffers = to_buffers(column.flatten() if is_list(column.type) else column)
    if isinstance(column, pa.ListArray):
        offsets = np.asarray(column.offsets, np.int64)
        buffers.append(offsets - offsets[0])
    return tuple(buffers)


def _to_batches(
    tensors: tuple[tf.Tensor, ...], kind: pa.DataType, count: int, shape: tf.Tensor
) -> list[tf.Tensor | tf.RaggedTensor]:
    """Returns a group's `count` columns, from the result of `_to_arrays`.

    Their first two axes have `shape`, the number of batches and their size.
    """
    batches, batch_size = tf.unstack(shape)
    if isinstance(kind, pa.ListType):
        *buffers, row_splits = tensors
        splits = [tf.range(batches + 1) * batch_size, row_splits]
        return [
            tf.RaggedTensor.from_nested_row_splits(from_buffers(buffers), splits, validate=False)
        ]
    row_shape = [kind.list_size] if is_list(kind) else []
    stacked = tf.reshape(from_buffers(tensors), [count, batches, batch_size, *row_shape])
    return list(tf.unstack(stacked))
