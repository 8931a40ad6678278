"""Arrays in memory, as passes of batches."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf

from keras_sharded_emb.embedding.lookup.inputs import AnyTensor
from keras_sharded_emb.training.inputs.batches import Batch, to_array, to_floatx
from keras_sharded_emb.training.inputs.hashing import Hashes, example_hashes

Indices = npt.NDArray[np.int64]
# The arguments `x`, `y` and `sample_weight` of `fit`.
FitData: TypeAlias = tuple[Batch, Batch, Batch]
# How many examples are hashed at a time.
EXAMPLES_PER_BLOCK = 1 << 16


class ArrayBatches:
    """One rank's arrays of inputs, targets and sample weights.

    Attributes:
        count: The number of examples.
        seed: Returns the seed of the shuffle, or is None for no shuffle.
    """

    def __init__(
        self,
        data: FitData,
        batch_size: int | None = None,
        steps: int | None = None,
        seed: Callable[[], int] | None = None,
    ) -> None:
        """Takes `(x, y, sample_weight)`. Without a `batch_size`, `steps` decides the size.

        `steps` is the number of batches in an epoch. `seed` returns the seed of the shuffle, or is
        None for no shuffle.
        """
        # Without y, Keras would drop the weights too.
        packed = keras.utils.pack_x_y_sample_weight(*data) if data[2] is None else data
        self.count, self._take = make_indexer(packed)
        if not batch_size:
            batch_size = max(math.ceil(self.count / steps), 1) if steps else 32
        self.batch_size = batch_size
        self.seed = seed

    def batches(
        self, epoch: int, skip: int, done: npt.NDArray[np.bool_] | None = None
    ) -> Iterator[Batch]:
        """Returns an epoch's batches after the first `skip`, without the `done` examples."""
        rows = pass_order(self.count, self.seed() if self.seed else None, epoch)
        if done is not None:
            rows = rows[~done[rows]]
        return self._batches_of(rows[skip * self.batch_size :], self.batch_size)

    def in_order(self, length: int) -> Iterator[Batch]:
        """Returns the examples unshuffled, in batches of `length`."""
        starts = range(0, self.count, length)
        return (self._take(np.arange(start, min(start + length, self.count))) for start in starts)

    @functools.cached_property
    def hashes(self) -> Hashes:
        """A hash of each example."""
        return example_hashes(self.in_order(EXAMPLES_PER_BLOCK))

    def _batches_of(self, rows: Indices, length: int) -> Iterator[Batch]:
        """Returns the examples at the indices `rows`, in batches of `length`."""
        return (self._take(rows[start : start + length]) for start in range(0, len(rows), length))


def pass_order(count: int, seed: int | None, epoch: int) -> Indices:
    """Returns the order in which an epoch takes `count` items. Without a seed it is ascending."""
    if seed is None:
        return np.arange(count)
    return np.random.default_rng([seed, epoch]).permutation(count)


def is_arrays(x: object) -> bool:
    """Returns whether `x` is an array or a tensor, or a structure of them."""

    def is_array(value: object) -> bool:
        return tf.is_tensor(value) or (hasattr(value, "shape") and len(value.shape) > 0)

    values = [value for value in tf.nest.flatten(x) if value is not None]
    return bool(values) and all(map(is_array, values))


def make_indexer(data: Batch) -> tuple[int, Callable[[np.ndarray], Batch]]:
    """Returns the number of examples, and a function from their indices to a batch of them."""
    arrays = [to_array(value) for value in tf.nest.flatten(data)]
    counts = sorted({int(array.shape[0]) for array in arrays if array is not None})
    if len(counts) > 1:
        raise ValueError(f"The arrays hold {counts} examples. Give them all the same number.")
    gatherers = list(map(_row_gatherer, arrays))

    def take(rows: np.ndarray) -> Batch:
        return tf.nest.pack_sequence_as(data, [to_floatx(gather(rows)) for gather in gatherers])

    return counts[0], take


def _row_gatherer(
    array: np.ndarray | AnyTensor | None,
) -> Callable[[np.ndarray], np.ndarray | AnyTensor | None]:
    """Returns a function that gives the rows of `array` at some indices."""
    if array is None:
        return lambda rows: None
    if isinstance(array, np.ndarray):
        return lambda rows: array[rows]
    if isinstance(array, tf.RaggedTensor):
        return _ragged_row_gatherer(array)
    if isinstance(array, tf.SparseTensor):
        return _sparse_row_gatherer(array)
    if isinstance(array, tf.Tensor):
        # `tf.gather` spends longer on its arguments than the op does on a batch.
        first_axis = tf.constant(0)
        return lambda rows: tf.raw_ops.GatherV2(params=array, indices=rows, axis=first_axis)
    return lambda rows: tf.gather(array, rows)


def _ragged_row_gatherer(ragged: tf.RaggedTensor) -> Callable[[np.ndarray], tf.RaggedTensor]:
    """Returns a function that gives rows of `ragged`, in a fraction of the time of `tf.gather`."""
    if ragged.uniform_row_length is not None:
        return lambda rows: tf.gather(ragged, rows)
    row_splits = ragged.row_splits.numpy()
    gather_values = _row_gatherer(ragged.values)

    def gather(rows: np.ndarray) -> tf.RaggedTensor:
        starts = row_splits[rows]
        lengths = row_splits[rows + 1] - starts
        splits = np.append(0, lengths.cumsum()).astype(row_splits.dtype)
        values = gather_values(np.arange(splits[-1]) + np.repeat(starts - splits[:-1], lengths))
        return tf.RaggedTensor.from_row_splits(values, tf.constant(splits), validate=False)

    return gather


def _sparse_row_gatherer(sparse: tf.SparseTensor) -> Callable[[np.ndarray], tf.SparseTensor]:
    """Returns a function that gives the rows of `sparse` at some indices, as `tf.gather` cannot."""
    ordered = tf.sparse.reorder(sparse)
    entries_by_row = tf.RaggedTensor.from_value_rowids(
        tf.range(tf.size(ordered.values)), ordered.indices[:, 0], sparse.shape[0]
    )

    def gather(rows: np.ndarray) -> tf.SparseTensor:
        entries = tf.gather(entries_by_row, rows)
        columns = tf.gather(ordered.indices, entries.values)[:, 1:]
        return tf.SparseTensor(
            tf.concat([entries.value_rowids()[:, None], columns], 1),
            tf.gather(ordered.values, entries.values),
            (len(rows), *sparse.shape[1:]),
        )

    return gather
