"""Moves rows between a table and files of vectors, an array or a stock Keras embedding."""

import collections
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import keras
import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import Unpack

from keras_sharded_emb import keywords
from keras_sharded_emb.distributed.job import current_job
from keras_sharded_emb.embedding.layers.arguments import LayerOptions
from keras_sharded_emb.embedding.layers.collection import CollectionTable
from keras_sharded_emb.embedding.layers.embedding import OneTable
from keras_sharded_emb.embedding.layers.fixed_weights import read_fixed
from keras_sharded_emb.embedding.tables import by_key
from keras_sharded_emb.embedding.tables.census import count_rows
from keras_sharded_emb.embedding.tables.local_table import LocalTable
from keras_sharded_emb.format.conversion import vectors
from keras_sharded_emb.format.conversion.vectors import Vectors
from keras_sharded_emb.format.dump.arrays import as_array, spans
from keras_sharded_emb.format.locations import locate
from keras_sharded_emb.format.specs.layout import ROW_DTYPE
from keras_sharded_emb.format.specs.string_keys import format_key

RowSource: TypeAlias = str | os.PathLike[str] | keras.layers.Embedding | np.ndarray
AnyTable: TypeAlias = OneTable | CollectionTable
# Returns the rows or the keys from a start to a stop.
ReadRange = Callable[[int, int], np.ndarray]


class EmbeddingOptions(LayerOptions, total=False):
    """The arguments of `keras.layers.Embedding` that say neither its shape nor its rows."""

    mask_zero: bool
    embeddings_initializer: str | keras.Initializer
    embeddings_regularizer: str | keras.Regularizer | None
    embeddings_constraint: str | keras.constraints.Constraint | None
    lora_rank: int | None
    lora_alpha: int | None


def load_rows(
    table: AnyTable,
    source: RowSource,
    *,
    ids: ArrayLike | None = None,
    columns: Sequence[str] | None = None,
) -> None:
    """Fills a table with pretrained rows, a chunk at a time.

    Every rank must call it, and each reads the whole source, which is checked before a row changes.
    Rows that the source lacks stay as they are, and so does the optimizer state.

    Args:
        table: A `ShardedEmbedding`, a `DynamicEmbedding`, or `collection.tables[name]`.
        source: Either rows with their keys, or rows alone. Rows with keys are a Parquet file or
            folder, or what `convert --to parquet` or `--to npy` wrote, in which the table is found
            by its name. Rows alone have the shape `(rows, output_dim)`, and are an array, a built
            `keras.layers.Embedding` or a .npy file. A path may be an address such as
            `s3://bucket/vectors`, which each rank first copies to its temporary folder.
        ids: For rows alone, the id of each. By default they are 0, 1, 2, …, and a fixed table
            must have as many rows as `source`.
        columns: For Parquet, the names of the column of keys and of the column of vectors, if they
            are not `("key", "vector")`.

    Raises:
        TypeError: If `table` is no table, or `source` holds no floats.
        ValueError: If the source's shape or keys do not fit the table, or a key is repeated.

    Example:

    ```python
    np.save("vectors.npy", np.ones((2, 4), "float32"))
    items = kse.DynamicEmbedding(4)
    kse.load_rows(items, "vectors.npy", ids=[17, 90210])
    assert items.num_rows() == 2
    ```
    """
    job = current_job()
    with tempfile.TemporaryDirectory() as scratch:
        with job.fail_on_all_ranks("kse.load_rows"):
            local_table = _local_table_of(table)
            if isinstance(source, str | os.PathLike):
                source = vectors.fetched(locate(source), Path(scratch))
            chunks = _open_source(local_table, source, ids, columns)
            _check_source(local_table, chunks)
        with job.fail_on_all_ranks("kse.load_rows"):
            for keys, rows in chunks():
                by_key.write(local_table, by_key.as_keys(local_table, keys), rows)
    count_rows(job, "kse.load_rows", [local_table])


@keywords.with_options(EmbeddingOptions)
def to_keras_embedding(
    table: AnyTable, *, ids: ArrayLike | None = None, **kwargs: Unpack[EmbeddingOptions]
) -> keras.layers.Embedding:
    """Copies a table into a stock `keras.layers.Embedding`.

    Every rank must call it, and each gets a whole copy. The new layer has the table's mask,
    regularizers, constraint, dtype policy and `trainable`. It does not pool. Keras masks only
    row 0, so a padding id must get that row, which is then zeros.

    Args:
        table: A `ShardedEmbedding`, a `DynamicEmbedding`, or `collection.tables[name]`.
        ids: The ids to copy, in the order of the new rows; by default all. A dynamic table needs
            them.
        **kwargs: Arguments of `keras.layers.Embedding`, which replace the table's own: `name`,
            `dtype`, `trainable`, `mask_zero`, `embeddings_initializer`, `embeddings_regularizer`,
            `embeddings_constraint` and `activity_regularizer`. If you give `mask_zero`, any padding
            id is copied as an ordinary row.

    Returns:
        A built layer, with weights of shape `(len(ids) or input_dim, output_dim)`.

    Raises:
        TypeError: If `table` is no table.
        ValueError: If a dynamic table gets no `ids`, or a padding id would not get row 0.

    Example:

    ```python
    items = kse.ShardedEmbedding(100, 4)
    embedding = kse.to_keras_embedding(items, ids=[17, 42])
    assert np.array_equal(embedding.get_weights()[0], items.read_rows([17, 42]))
    ```
    """
    with current_job().fail_on_all_ranks("kse.to_keras_embedding"):
        local_table = _local_table_of(table)
        if ids is None and local_table.input_dim is None:
            raise ValueError("A dynamic table's rows have no order. Pass ids=[...] to give one.")
        wanted = (
            range(local_table.input_dim or 0) if ids is None else _as_key_list(local_table, ids)
        )
        is_masked = "mask_zero" not in kwargs and _masks_first_row(table, wanted)
    rows = _read_all(table, wanted)
    owner = table.collection if isinstance(table, CollectionTable) else table
    # With mask_zero the masked id gives its row, and otherwise a padding id gives zeros.
    if is_masked and not getattr(table, "mask_zero", False):
        rows[0] = 0
    arguments = {
        "embeddings_initializer": "zeros",
        "embeddings_regularizer": local_table.table.embeddings_regularizer,
        "embeddings_constraint": local_table.table.embeddings_constraint,
        "activity_regularizer": owner.activity_regularizer,
        "mask_zero": is_masked,
        "trainable": table.trainable,
        "dtype": owner.dtype_policy,
    }
    layer = keras.layers.Embedding(*rows.shape, **{**arguments, **kwargs})
    layer.build(None)
    layer.set_weights([rows])
    if ids is None and "embeddings_initializer" not in kwargs:
        # For clones of the layer. Building with it would have drawn a second table.
        layer.embeddings_initializer = local_table.table.embeddings_initializer
    return layer


def _read_all(table: AnyTable, wanted: range | np.ndarray) -> np.ndarray:
    """Returns the rows of the `wanted` ids, of which a range is the whole table. Collective."""
    local_table = table.local_table
    if isinstance(wanted, range) and not local_table.is_remote:
        return np.asarray(read_fixed(local_table))
    rows = np.empty((len(wanted), local_table.output_dim), ROW_DTYPE)
    for start, stop in spans(len(wanted), 8 * (local_table.output_dim + 1)):
        rows[start:stop] = table.read_rows(as_array(wanted[start:stop]))
    return rows


def _masks_first_row(table: AnyTable, wanted: range | np.ndarray) -> bool:
    """Returns the `mask_zero` with which a copy of the `wanted` ids masks what the table masks.

    Raises ValueError if the padding id would get any row but the first.
    """
    local_table = table.local_table
    if isinstance(table, CollectionTable):
        features = table.collection.features.values()
        paddings = {
            feature.padding_id for feature in features if feature.table is local_table.table
        }
    else:
        paddings = {0 if table.mask_zero else table.padding_id}
    given = [padding for padding in paddings if padding is not None]
    keys = by_key.as_keys(local_table, given, may_be_outside=True)
    if isinstance(wanted, range):
        # The copy gets the table's own ids, even a padding id that has no row.
        positions = keys.tolist()
    else:
        positions = [position for key in keys for position in np.flatnonzero(wanted == key)]
    if positions and (positions != [0] or len(paddings) > 1):
        found = " and ".join(sorted(map(repr, paddings)))
        raise ValueError(
            f"{local_table.label} has padding_id={found}, but a keras.layers.Embedding can mask "
            "only its row 0. Put the padding id first in ids, or pass mask_zero=False for the "
            "rows alone."
        )
    return bool(positions)


def _local_table_of(table: AnyTable) -> LocalTable:
    """Returns this rank's rows of the user's `table`, or raises TypeError if that is no table."""
    if not isinstance(getattr(table, "local_table", None), LocalTable):
        raise TypeError(
            "table must be a ShardedEmbedding, a DynamicEmbedding or collection.tables[name], "
            f"but is {type(table).__name__}."
        )
    return table.local_table


def _open_source(
    local_table: LocalTable, source: RowSource, ids: ArrayLike | None, columns: Sequence[str] | None
) -> Callable[[], Vectors]:
    """Checks the arguments of `load_rows`, and returns a function that reads the source.

    Each call of that function starts a new pass, which yields chunks of keys and their rows.
    """
    path = None
    width = local_table.output_dim
    if isinstance(source, str | os.PathLike):
        source = path = vectors.find_file(Path(source), local_table.table.name)
    if path is not None and vectors.is_parquet(path):
        names = vectors.COLUMNS if columns is None else columns
        are_names = not isinstance(names, str) and all(isinstance(name, str) for name in names)
        if ids is not None or not are_names or len(set(names)) != 2:
            raise ValueError(
                f"{path} is Parquet, which holds its own keys. Give no ids, and for columns the "
                'names of the keys and of the vectors, as in ("key", "vector").'
            )
        return lambda: vectors.read_parquet(path, names, width, local_table.has_string_keys)
    if columns is not None:
        raise ValueError("columns is for Parquet files, and the source is none. Use ids.")
    shape, read = _open_rows(source)
    if len(shape) != 2 or shape[1] != width:
        raise ValueError(
            f"The table needs rows of shape (n, {width}), but the source has shape {shape}."
        )
    file = vectors.keys_beside(path) if path and ids is None else None
    read_keys = _open_keys(local_table, shape[0], ids, file)
    return lambda: ((read_keys(*span), read(*span)) for span in spans(shape[0], 8 * (width + 8)))


def _open_rows(source: RowSource) -> tuple[tuple[int, ...], ReadRange]:
    """Returns the shape of a source that has rows but no keys, and a function that reads them."""
    if isinstance(source, keras.layers.Embedding):
        if not source.built:
            raise ValueError(f"Embedding {source.name!r} has no rows yet. Build it first.")
        rows = source.embeddings
        _check_floats(keras.backend.standardize_dtype(rows.dtype), f"Embedding {source.name!r}")
        return tuple(rows.shape), lambda start, stop: keras.ops.convert_to_numpy(rows[start:stop])
    if isinstance(source, np.ndarray):
        _check_floats(source.dtype.name, "The array")
        return source.shape, lambda start, stop: source[start:stop]
    if not isinstance(source, Path):
        raise TypeError(
            "source must be the path of a .npy file or of Parquet, a keras.layers.Embedding or an "
            f"array, but is {type(source).__name__}."
        )
    mapped, read = vectors.open_npy(source)
    _check_floats(mapped.dtype.name, str(source))
    return mapped.shape, read


def _check_floats(dtype: str, what: str) -> None:
    """Raises TypeError unless `dtype` is a float type. `what` names the source in the message."""
    if "float" not in dtype:
        raise TypeError(f"{what} holds {dtype}, but rows are floats. Convert or dequantize it.")


def _open_keys(
    local_table: LocalTable, count: int, ids: ArrayLike | None, file: Path | None
) -> ReadRange:
    """Returns a function that reads the keys of a source's `count` rows.

    The keys are `ids` if given, or else those in the .npy `file`, or else 0, 1, 2, ….
    """
    if ids is not None:
        keys = _as_key_list(local_table, ids)
        if len(keys) != count:
            raise ValueError(f"ids must be {count:,} distinct ids, one for each row of the source.")
        return lambda start, stop: keys[start:stop]
    if file is not None:
        mapped, read = vectors.open_npy(file)
        if mapped.shape != (count,):
            raise ValueError(f"{file} has shape {mapped.shape}, but there are {count:,} rows.")
        return read
    if local_table.has_string_keys or local_table.input_dim not in (None, count):
        has = "string keys" if local_table.has_string_keys else f"{local_table.input_dim:,} rows"
        raise ValueError(
            f"The table has {has}, but the source has {count:,} rows without keys. Pass ids=[...] "
            "to say which rows those are."
        )
    return np.arange


def _as_key_list(local_table: LocalTable, ids: ArrayLike) -> np.ndarray:
    """Returns `ids` as the table's type of key, or raises TypeError unless they have one axis."""
    keys = by_key.as_keys(local_table, ids)
    if keys.ndim != 1:
        raise TypeError(f"ids must be a list, but has the shape {keys.shape}.")
    return keys


def _check_source(local_table: LocalTable, chunks: Callable[[], Vectors]) -> None:
    """Reads the whole source, and raises if a key is invalid or repeated, or a value too large.

    Integer keys that ascend cannot repeat. Others take 8 bytes for each key of this rank.
    """

    def key_chunks() -> Iterator[np.ndarray]:
        return (by_key.as_keys(local_table, given) for given, _ in chunks())

    last = np.zeros(0, np.int64)
    is_ascending = not local_table.has_string_keys
    ascending_chunks = 0
    numbers = []
    for given, rows in chunks():
        keys = by_key.as_keys(local_table, given)
        local_table.check_range(rows)
        if is_ascending:
            joined = np.concatenate([last, keys])
            is_ascending = bool(np.all(joined[1:] > joined[:-1]))
            last = joined[-1:]
        if is_ascending:
            ascending_chunks += 1
        else:
            numbers.append(_own_numbers(local_table, keys))
    if numbers:
        for keys in itertools.islice(key_chunks(), ascending_chunks):
            numbers.append(_own_numbers(local_table, keys))
        _refuse_repeats(local_table, np.concatenate(numbers), key_chunks)


def _own_numbers(local_table: LocalTable, keys: np.ndarray) -> np.ndarray:
    """Returns the integer keys that this rank owns, or the key hashes of its strings."""
    own = keys[by_key.owners(local_table, keys) == local_table.job.rank]
    return by_key.numbers(local_table, own)


def _refuse_repeats(
    local_table: LocalTable, numbers: np.ndarray, chunks: Callable[[], Iterator[np.ndarray]]
) -> None:
    """Raises ValueError if a key comes twice in `chunks`, given their `_own_numbers`."""
    numbers.sort()
    repeated = numbers[1:][numbers[1:] == numbers[:-1]][:1024]
    if not len(repeated):
        return
    # Two strings may share a number, so the keys themselves decide.
    seen = collections.Counter[Any]()
    for keys in chunks():
        seen.update(keys[np.isin(by_key.numbers(local_table, keys), repeated)])
    for key, count in seen.items():
        if count > 1:
            raise ValueError(
                f"The source has {count} rows for the key {format_key(key)}. Give distinct ids, "
                "one for each row."
            )
