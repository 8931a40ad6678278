"""The forms of data that `fit` takes, each as passes of batches."""

import collections
import concurrent.futures
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_sharded_emb.step.batches import to_array, to_floatx


class BatchSource(NamedTuple):
    """One rank's data.

    Attributes:
        batches: Starts the pass of an epoch.
        length: The number of batches in a pass, if known.
        on_epoch_begin, on_epoch_end: A `PyDataset`'s. An epoch may be only part of a pass.
        changes_by_epoch: Whether those may change the batches, so that none can be read early.
        may_read_ahead: Whether another thread may read the next batch during a step.
    """

    batches: Callable[[int], Iterator[Any]]
    length: int | None = None
    on_epoch_begin: Callable[[], None] = lambda: None
    on_epoch_end: Callable[[], None] = lambda: None
    changes_by_epoch: bool = False
    may_read_ahead: bool = False


def open_batches(
    data: tuple[Any, Any, Any],
    batch_size: int | None,
    steps: int | None,
    seed: Callable[[], int] | None = None,
) -> BatchSource:
    """`seed` shuffles. It is asked at each pass, since a resumed job brings back its own."""
    x = data[0]

    def order(count: int, epoch: int) -> np.ndarray:
        if seed is None:
            return np.arange(count)
        return np.random.default_rng([seed(), epoch]).permutation(count)

    if _is_arrays(x):
        return _from_arrays(data, batch_size, steps, order)
    if data[1] is not None or data[2] is not None:
        raise ValueError(
            f"x is a {type(x).__name__}, so its batches must hold the targets and sample weights. "
            "Do not pass y or sample_weight."
        )
    if isinstance(x, tf.data.Dataset):
        length = int(x.cardinality())
        return BatchSource(lambda _: iter(x), length if length >= 0 else None, may_read_ahead=True)
    if isinstance(x, keras.utils.PyDataset):
        hooks = x.on_epoch_begin, x.on_epoch_end
        read = functools.partial(_read, x, order)
        return BatchSource(read, x.num_batches, *hooks, True, may_read_ahead=x.workers > 1)
    if hasattr(x, "__iter__") and not isinstance(x, (str, list, tuple, dict)):
        return BatchSource(lambda _: iter(x))
    raise ValueError(
        f"x is a {type(x).__name__}. Give NumPy arrays or tensors, a tf.data.Dataset, a "
        "keras.utils.PyDataset or a generator of batches."
    )


def split_off(data: tuple[Any, Any, Any], fraction: float) -> tuple[Any, Any]:
    """Keeps the last `fraction` of this rank's examples for validation."""
    if not (_is_arrays(data[0]) and 0 < fraction < 1):
        raise ValueError(
            "validation_split needs arrays and a fraction between 0 and 1. Use validation_data."
        )
    count, take = _indexed(data)
    kept = math.floor(count * (1.0 - fraction))
    return take(np.arange(kept)), take(np.arange(kept, count))


def _is_arrays(x: Any) -> bool:
    def is_array(value: Any) -> bool:
        return tf.is_tensor(value) or (hasattr(value, "shape") and len(value.shape) > 0)

    values = [value for value in tf.nest.flatten(x) if value is not None]
    return bool(values) and all(map(is_array, values))


def _from_arrays(
    data: tuple[Any, Any, Any],
    batch_size: int | None,
    steps: int | None,
    order: Callable[[int, int], np.ndarray],
) -> BatchSource:
    count, take = _indexed(keras.utils.pack_x_y_sample_weight(*data))
    size = batch_size or (max(math.ceil(count / steps), 1) if steps else 32)

    def batches(epoch: int) -> Iterator[Any]:
        rows = order(count, epoch)
        return (take(rows[start : start + size]) for start in range(0, count, size))

    return BatchSource(batches, math.ceil(count / size), may_read_ahead=True)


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
    dataset: keras.utils.PyDataset, order: Callable[[int, int], np.ndarray], epoch: int
) -> Iterator[Any]:
    count = dataset.num_batches
    indices = itertools.count() if count is None else order(count, epoch).tolist()
    if dataset.workers <= 1:
        yield from map(dataset.__getitem__, indices)
        return
    # Always threads: a forked process would inherit Horovod's connections.
    with concurrent.futures.ThreadPoolExecutor(dataset.workers) as pool:
        ahead: collections.deque[Any] = collections.deque()
        for index in indices:
            ahead.append(pool.submit(dataset.__getitem__, index))
            if len(ahead) > dataset.max_queue_size:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)
