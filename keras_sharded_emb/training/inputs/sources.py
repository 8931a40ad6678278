"""The forms of data that `fit` takes, each as passes of batches."""

import collections
import functools
import itertools
import math
import multiprocessing.pool
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np
import tensorflow as tf

from keras_sharded_emb.internals.pipelines import reader_behind, readers_in, remembers_passes
from keras_sharded_emb.training.inputs.batches import to_array, to_floatx


class FileRows(Protocol):
    """What is behind a dataset of `kse.data`. `passes` decides how the next one is shuffled."""

    passes: int

    def seek(self, batches: int, is_repeated: bool) -> None: ...


class BatchSource(NamedTuple):
    """One rank's data.

    Attributes:
        batches: Starts the pass of an epoch, after so many batches if it `can_seek`.
        length: The number of batches in a pass, if known.
        py_dataset: Its epoch hooks may change the batches, so that none can be read early.
        may_read_ahead: Whether another thread may read the next batch during a step.
        may_stall: Whether a batch may take long to come.
        remembers: Whether a pass may depend on those before it, other than through `readers`.
        readers: Those of `kse.data` that it reads from.
        in_order: For arrays, gives their examples as they lie, in batches of any size.
    """

    batches: Callable[[int, int], Iterator[Any]]
    length: int | None = None
    py_dataset: keras.utils.PyDataset | None = None
    may_read_ahead: bool = False
    may_stall: bool = True
    can_seek: bool = False
    remembers: bool = False
    readers: Sequence[FileRows] = ()
    in_order: Callable[[int], Iterator[Any]] | None = None
    batch_size: int | None = None

    def rewind(self) -> None:
        """Keras does so before it starts, and a `PyDataset` may shuffle on that call."""
        if self.py_dataset is not None:
            self.py_dataset.on_epoch_end()


def open_batches(
    data: tuple[Any, Any, Any],
    batch_size: int | None,
    steps: int | None,
    match: Callable[[Any], Any],
    seed: Callable[[], int] | None = None,
) -> BatchSource:
    """`match` turns the frames in the data, or in each batch, into arrays.

    `seed` shuffles. It is asked at each pass, since a resumed job brings back its own.
    """
    data = match(data)
    x = data[0]

    def order(count: int, epoch: int) -> np.ndarray:
        if seed is None:
            return np.arange(count)
        return np.random.default_rng([seed(), epoch]).permutation(count)

    if is_arrays(x):
        return _from_arrays(data, batch_size, steps, order)
    if data[1] is not None or data[2] is not None:
        raise ValueError(
            f"x is a {type(x).__name__}, so its batches must hold the targets and sample weights. "
            "Do not pass y or sample_weight."
        )
    if isinstance(x, tf.data.Dataset):
        return _from_pipeline(x)
    if isinstance(x, keras.utils.PyDataset):
        read = functools.partial(_read, x, order, steps, match)
        return BatchSource(read, x.num_batches, x, may_read_ahead=x.workers > 1, can_seek=True)
    if hasattr(x, "__iter__") and not isinstance(x, (str, list, tuple, dict)):
        return BatchSource(lambda *_: map(match, x), remembers=True)
    raise ValueError(
        f"x is a {type(x).__name__}. Give NumPy arrays or tensors, a DataFrame or an Arrow table, "
        "a tf.data.Dataset, a keras.utils.PyDataset or a generator of batches."
    )


def split_off(data: tuple[Any, Any, Any], fraction: float) -> tuple[Any, Any]:
    """Keeps the last `fraction` of this rank's examples for validation."""
    if not (is_arrays(data[0]) and 0 < fraction < 1):
        raise ValueError(
            "validation_split needs arrays and a fraction between 0 and 1. Use validation_data."
        )
    count, take = _indexed(data)
    kept = math.floor(count * (1.0 - fraction))
    return take(np.arange(kept)), take(np.arange(kept, count))


def is_arrays(x: Any) -> bool:
    def is_array(value: Any) -> bool:
        return tf.is_tensor(value) or (hasattr(value, "shape") and len(value.shape) > 0)

    values = [value for value in tf.nest.flatten(x) if value is not None]
    return bool(values) and all(map(is_array, values))


def _from_pipeline(dataset: tf.data.Dataset) -> BatchSource:
    length, behind = int(dataset.cardinality()), reader_behind(dataset)

    def batches(epoch: int, skip: int) -> Iterator[Any]:
        if behind is not None:
            behind[0].seek(skip, is_repeated=behind[1])
        return iter(dataset)

    return BatchSource(
        batches,
        length if length >= 0 else None,
        may_read_ahead=True,
        can_seek=behind is not None,
        remembers=remembers_passes(dataset),
        readers=readers_in(dataset),
    )


def _from_arrays(
    data: tuple[Any, Any, Any],
    batch_size: int | None,
    steps: int | None,
    order: Callable[[int, int], np.ndarray],
) -> BatchSource:
    # Without y, Keras would drop the weights too.
    count, take = _indexed(keras.utils.pack_x_y_sample_weight(*data) if data[2] is None else data)
    size = batch_size or (max(math.ceil(count / steps), 1) if steps else 32)

    def batches(epoch: int, skip: int) -> Iterator[Any]:
        rows = order(count, epoch)
        return (take(rows[start : start + size]) for start in range(skip * size, count, size))

    def in_order(length: int) -> Iterator[Any]:
        starts = range(0, count, length)
        return (take(np.arange(start, min(start + length, count))) for start in starts)

    return BatchSource(
        batches,
        math.ceil(count / size),
        may_read_ahead=True,
        may_stall=False,
        can_seek=True,
        in_order=in_order,
        batch_size=size,
    )


def _indexed(data: Any) -> tuple[int, Callable[[np.ndarray], Any]]:
    arrays = [to_array(value) for value in tf.nest.flatten(data)]
    counts = sorted({int(array.shape[0]) for array in arrays if array is not None})
    if len(counts) > 1:
        raise ValueError(f"The arrays hold {counts} examples. Give them all the same number.")
    takers = list(map(_taker, arrays))

    def take(rows: np.ndarray) -> Any:
        return tf.nest.pack_sequence_as(data, [to_floatx(taker(rows)) for taker in takers])

    return counts[0], take


def _taker(array: Any) -> Callable[[np.ndarray], Any]:
    if array is None:
        return lambda rows: None
    if isinstance(array, np.ndarray):
        return lambda rows: array[rows]
    if not isinstance(array, tf.SparseTensor):
        return lambda rows: tf.gather(array, rows)
    ordered = tf.sparse.reorder(array)
    by_row = tf.RaggedTensor.from_value_rowids(
        tf.range(tf.size(ordered.values)), ordered.indices[:, 0], array.shape[0]
    )

    def take(rows: np.ndarray) -> tf.SparseTensor:
        entries = tf.gather(by_row, rows)
        columns = tf.gather(ordered.indices, entries.values)[:, 1:]
        return tf.SparseTensor(
            tf.concat([entries.value_rowids()[:, None], columns], 1),
            tf.gather(ordered.values, entries.values),
            (len(rows), *array.shape[1:]),
        )

    return take


def _read(
    dataset: keras.utils.PyDataset,
    order: Callable[[int, int], np.ndarray],
    steps: int | None,
    match: Callable[[Any], Any],
    epoch: int,
    skip: int,
) -> Iterator[Any]:
    def item(index: int) -> Any:
        return match(dataset[index])

    count = dataset.num_batches
    indices = itertools.count(skip) if count is None else order(count, epoch)[skip:].tolist()
    if dataset.workers <= 1:
        yield from map(item, indices)
        return
    # Always threads: a forked process would inherit Horovod's connections. These are daemons, so
    # a stalled one does not hold up a preempted process.
    with multiprocessing.pool.ThreadPool(dataset.workers) as pool:
        ahead: collections.deque[Any] = collections.deque()
        for asked, index in enumerate(indices, skip + 1):
            ahead.append(pool.apply_async(item, (index,)))
            # The next epoch's batches wait for the hooks that may change them.
            is_last = steps is not None and asked % steps == 0
            while len(ahead) > (0 if is_last else dataset.max_queue_size):
                yield ahead.popleft().get()
        yield from (result.get() for result in ahead)
