"""Moves rows between a table and a .npy file or a stock Keras embedding."""

import os
from collections.abc import Callable
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_sharded_emb.distributed.job import current_job
from keras_sharded_emb.dump.arrays import as_array, spans
from keras_sharded_emb.dump.manifest import ROWS
from keras_sharded_emb.specs.layout import ROW_DTYPE
from keras_sharded_emb.tables.census import count_rows
from keras_sharded_emb.tables.store import Store

RowSource: TypeAlias = str | os.PathLike[str] | keras.layers.Embedding | np.ndarray


def load_rows(table: Any, source: RowSource, *, ids: Any = None) -> None:
    """Fills a table with pretrained rows, a chunk at a time. Every rank must call it.

    Args:
        table: A `ShardedEmbedding`, a `DynamicEmbedding`, or `collection.tables[name]`.
        source: The path of a .npy file, a built `keras.layers.Embedding`, or an array, of
            shape `(rows, output_dim)`.
        ids: The id of each row of `source`. By default they are 0, 1, 2, …, and a fixed table
            must have as many rows as `source`.
    """
    job = current_job()
    with job.fail_on_all_ranks("kse.load_rows"):
        store = _store_of(table)
        shape, read = _open(source)
        if len(shape) != 2 or shape[1] != store.output_dim:
            raise ValueError(
                f"The table needs rows of shape (n, {store.output_dim}), but the source has "
                f"shape {shape}."
            )
        targets = _targets(store, shape[0], ids)
        chunks = list(spans(shape[0], 8 * (store.output_dim + 1)))
        for start, stop in chunks if store.table.storage_dtype != ROW_DTYPE else ():
            store.check_range(read(start, stop))
    with job.fail_on_all_ranks("kse.load_rows"):
        for start, stop in chunks:
            chunk = as_array(targets[start:stop])
            owned = store.owns(chunk)
            if owned.any():
                store.write(chunk[owned], {ROWS: read(start, stop)[owned].astype(ROW_DTYPE)})
    count_rows(job, "kse.load_rows", [store])


def to_keras_embedding(table: Any, *, ids: Any = None, **kwargs: Any) -> keras.layers.Embedding:
    """Copies a table into a stock `Embedding` on every rank, which must all call it.

    Args:
        table: A `ShardedEmbedding`, a `DynamicEmbedding`, or `collection.tables[name]`.
        ids: The ids to copy, in the order of the new rows. A dynamic table needs them.
        **kwargs: For `keras.layers.Embedding`, such as `name`.

    Shapes:
        The result is built, with weights `(len(ids) or input_dim, output_dim)`.
    """
    with current_job().fail_on_all_ranks("kse.to_keras_embedding"):
        store = _store_of(table)
        if ids is None and store.input_dim is None:
            raise ValueError("A dynamic table's rows have no order. Pass ids=[...] to give one.")
        wanted = range(store.input_dim or 0) if ids is None else _integers(ids)
    rows = np.empty((len(wanted), store.output_dim), ROW_DTYPE)
    for start, stop in spans(len(wanted), 8 * (store.output_dim + 1)):
        rows[start:stop] = table.read_rows(as_array(wanted[start:stop]))
    layer = keras.layers.Embedding(*rows.shape, **{"embeddings_initializer": "zeros", **kwargs})
    layer.build(None)
    layer.set_weights([rows])
    return layer


def _store_of(table: Any) -> Store:
    if not isinstance(getattr(table, "store", None), Store):
        raise TypeError(
            "table must be a ShardedEmbedding, a DynamicEmbedding or collection.tables[name], "
            f"but is {type(table).__name__}."
        )
    return table.store


def _open(source: RowSource) -> tuple[tuple[int, ...], Callable[[int, int], np.ndarray]]:
    if isinstance(source, keras.layers.Embedding):
        if not source.built:
            raise ValueError(f"Embedding {source.name!r} has no rows yet. Build it first.")
        rows = source.embeddings
        _check_floats(keras.backend.standardize_dtype(rows.dtype), f"Embedding {source.name!r}")
        return tuple(rows.shape), lambda start, stop: keras.ops.convert_to_numpy(rows[start:stop])
    if isinstance(source, np.ndarray):
        _check_floats(source.dtype.name, "The array")
        return source.shape, lambda start, stop: source[start:stop]
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            "source must be the path of a .npy file, a keras.layers.Embedding or an array, but "
            f"is {type(source).__name__}."
        )
    try:
        mapped = np.lib.format.open_memmap(source, "r")
    except (ValueError, EOFError) as error:
        raise ValueError(
            f"{source} is not a whole .npy file of numbers ({error}). Write it with numpy.save."
        ) from None
    _check_floats(mapped.dtype.name, str(source))
    # A new map for each chunk, since pages that stay mapped count as this process's memory.
    return mapped.shape, lambda start, stop: np.lib.format.open_memmap(source, "r")[start:stop]


def _check_floats(dtype: str, what: str) -> None:
    if "float" not in dtype:
        raise TypeError(f"{what} holds {dtype}, but rows are floats. Convert or dequantize it.")


def _targets(store: Store, count: int, ids: Any) -> range | np.ndarray:
    if ids is None:
        if store.input_dim not in (None, count):
            raise ValueError(
                f"The table has {store.input_dim:,} rows, but the source has {count:,}. Pass "
                "ids=[...] to say which rows those are."
            )
        return range(count)
    ids = _integers(ids)
    if len(ids) != count or len(np.unique(ids)) != count:
        raise ValueError(f"ids must be {count:,} distinct ids, one for each row of the source.")
    for place in store.out_of_range(ids):
        raise ValueError(f"The table has {store.input_dim:,} rows, but ids holds {ids[place]}.")
    return ids


def _integers(ids: Any) -> np.ndarray:
    array = np.asarray(ids)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise TypeError(f"ids must be a list of integers, but is {array.dtype} {array.shape}.")
    return array.astype(np.int64)
