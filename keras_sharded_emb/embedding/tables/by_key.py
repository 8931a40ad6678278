"""One rank's rows by the keys that users give: int64 ids, or strings as `bytes` objects.

Nothing here is collective, and all of it is for use between steps.
"""

from collections.abc import Iterator, Set

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from keras_sharded_emb.embedding.tables.local_table import LocalTable
from keras_sharded_emb.format.dump.arrays import spans
from keras_sharded_emb.format.specs.layout import ROW_DTYPE
from keras_sharded_emb.format.specs.partition import are_uint64_ids
from keras_sharded_emb.format.specs.string_keys import (
    STRING_KEY_COLUMN,
    as_bytes,
    as_str,
    collision_message,
)
from keras_sharded_emb.kernels.portable.string_keys import key_hashes_of


def as_keys(
    local_table: LocalTable, ids: ArrayLike | Set[int | str | bytes], may_be_outside: bool = False
) -> np.ndarray:
    """Returns the ids that a user gave as an array of int64, or of `bytes` for string keys.

    Raises TypeError if they are not of the table's type. Unless they `may_be_outside`, raises
    ValueError for an id outside a fixed table's range.
    """
    given = list(ids) if isinstance(ids, Set) else ids
    if local_table.has_string_keys:
        return as_bytes(given, local_table.label)
    array = np.asarray(given).astype(np.int64) if are_uint64_ids(given) else np.asarray(given)
    if array.size and (array.dtype.kind not in "iu" or array.max() >= 2**63):
        is_text = isinstance(array.flat[0], str | bytes)
        cure = ', or the table be dynamic with key_dtype="string"' if is_text else ""
        raise TypeError(
            f"{local_table.label} got ids of type {array.dtype}. Use integers that fit int64{cure}."
        )
    array = array.astype(np.int64, copy=False)
    if may_be_outside:
        return array
    outside = local_table.out_of_range(array)
    if len(outside):
        raise ValueError(
            f"{local_table.label} has {local_table.input_dim:,} rows, so it has no id "
            f"{array.flat[outside[0]]}. Use ids from 0 to {local_table.partition.rows - 1}."
        )
    return array


def numbers(local_table: LocalTable, keys: np.ndarray) -> np.ndarray:
    """Returns integer keys as they are, and for string keys their key hashes, which may collide."""
    return np.asarray(key_hashes_of(_string_tensor(keys))) if local_table.has_string_keys else keys


def owners(local_table: LocalTable, keys: np.ndarray) -> np.ndarray:
    """Returns the rank that owns each key. For a table that every rank holds, that is this rank."""
    if not local_table.is_remote:
        return np.full(keys.shape, local_table.job.rank, np.int64)
    return local_table.partition.owner(numbers(local_table, keys)).astype(np.int64)


def _own_distinct(local_table: LocalTable, keys: np.ndarray) -> np.ndarray | slice:
    """Returns an index into flat `keys` for those that this rank owns.

    Of a repeated key, it takes only the last. It is a slice if it takes all, so that the keys'
    rows need no copy.
    """
    if not local_table.is_remote:
        return _last_of_each(keys) if _has_repeats(keys) else slice(None)
    positions = np.flatnonzero(owners(local_table, keys) == local_table.job.rank)
    own = keys[positions]
    return positions[_last_of_each(own)] if _has_repeats(own) else positions


def _has_repeats(keys: np.ndarray) -> bool:
    """Returns whether a key comes twice, which is far quicker to learn than where it does."""
    if keys.dtype == object:
        return len(set(keys)) < len(keys)
    ascending = np.sort(keys)
    return bool(np.any(ascending[1:] == ascending[:-1]))


def _last_of_each(keys: np.ndarray) -> np.ndarray:
    """Returns the last position of each distinct key."""
    if keys.dtype == object:
        last_position_of = dict(zip(keys, range(len(keys)), strict=True))
        return np.fromiter(last_position_of.values(), np.int64)
    _, from_the_end = np.unique(keys[::-1], return_index=True)
    return len(keys) - 1 - from_the_end


def ids_for(local_table: LocalTable, keys: np.ndarray, create: bool = False) -> np.ndarray:
    """Returns the int64 ids of flat keys that this rank owns. An integer key is its own id.

    An unknown string gets -1 or, with `create`, an unused id. Raises ValueError if none is free.
    """
    if not local_table.has_string_keys:
        return keys
    ids, colliding = local_table.string_ids(_string_tensor(keys), create)
    colliding = colliding.numpy()
    if len(colliding):
        raise ValueError(collision_message(local_table.label, colliding[0]))
    return np.asarray(ids)


def write(local_table: LocalTable, keys: np.ndarray, rows: np.ndarray) -> None:
    """Sets the row of `keys[i]` to `rows[i]`, for the keys that this rank owns."""
    positions = _own_distinct(local_table, keys)
    own = keys[positions]
    if not len(own):
        return
    values = {"rows": rows[positions].astype(ROW_DTYPE, copy=False)}
    if local_table.has_string_keys:
        values[STRING_KEY_COLUMN] = own[:, None]
    local_table.write(ids_for(local_table, own, create=True), values)


def delete(local_table: LocalTable, keys: np.ndarray) -> None:
    """Deletes those of flat `keys` that this rank owns, also from the candidates for admission.

    Every rank logs the deletion, even one that owns none of the keys. Later saves then do not build
    on files that may still hold them.
    """
    own = keys[_own_distinct(local_table, keys)]
    if local_table.candidates is not None:
        # A string that waits for admission has only an id: its key hash, or the number after it.
        ids = numbers(local_table, own)
        local_table.candidates.delete(
            np.union1d(ids, ids + 1) if local_table.has_string_keys else ids
        )
    local_table.delete(ids_for(local_table, own))
    if len(keys):
        local_table.changes.note_deletion()
        if local_table.candidates is not None:
            local_table.candidates.changes.note_deletion()


def local_rows(local_table: LocalTable, chunk_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields this rank's keys and their float32 rows, in chunks. Each row comes on one rank only.

    Rows are read by id, so the table may change between chunks.
    """
    names = ["rows", STRING_KEY_COLUMN] if local_table.has_string_keys else ["rows"]
    for listed_ids in _local_ids(local_table, chunk_size):
        ids = listed_ids[local_table.contains(listed_ids)]
        if len(ids):
            values = local_table.read_columns(ids, names)
            keys = as_str(values[STRING_KEY_COLUMN][:, 0]) if local_table.has_string_keys else ids
            yield keys, np.array(values["rows"], ROW_DTYPE)


def _local_ids(local_table: LocalTable, chunk_size: int) -> Iterator[np.ndarray]:
    """Returns the ids that this rank has now, in chunks. The ranks divide a replicated table's."""
    partition = local_table.partition
    job = local_table.job
    if local_table.input_dim is None:
        ids = np.empty(local_table.local_rows(), np.int64)
        start = 0
        for part in local_table.held_ids():
            ids[start : start + len(part)] = part
            start += len(part)
        return (ids[start:stop] for start, stop in spans(len(ids), 1, chunk_size))
    first = 0
    last = local_table.local_rows()
    if partition.replicated:
        first = last * job.rank // job.size
        last = last * (job.rank + 1) // job.size
    return (
        partition.ids_of(np.arange(first + start, first + stop), job.rank)
        for start, stop in spans(last - first, 1, chunk_size)
    )


def _string_tensor(keys: np.ndarray) -> tf.Tensor:
    return tf.constant(keys, tf.string)
