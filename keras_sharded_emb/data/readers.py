"""The public readers. None is collective: a rank reads without waiting for the others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_sharded_emb.data.criteo import criteo_blocks
from keras_sharded_emb.data.files import Files
from keras_sharded_emb.data.libsvm import libsvm_blocks
from keras_sharded_emb.data.lines import MAX_LINE_LENGTH
from keras_sharded_emb.data.parquet import parquet_blocks
from keras_sharded_emb.data.ratings import ratings_blocks
from keras_sharded_emb.data.rows import FileReader, Rows, Selection
from keras_sharded_emb.data.text import text_blocks

if TYPE_CHECKING:
    import tensorflow as tf


def read_criteo(
    files: Files,
    batch_size: int,
    *,
    missing_integer: float = 0.0,
    max_line_length: int = MAX_LINE_LENGTH,
    **selection: Any,
) -> tf.data.Dataset:
    """Reads this rank's part of Criteo click logs. No other rank needs to call it.

    ```python
    train = read_criteo("logs/day_*.gz", 1024, split="train", shuffle=100_000)
    ```

    Args:
        files: A path, a glob or a list of them.
        batch_size: The rows in each of this rank's batches; the last may have fewer.
        missing_integer: The value of an empty integer field.
        max_line_length: A line with more characters is refused.
        **selection: Which rows to give, the same for every reader:
            `split` is `"all"` (the default), `"test"` for data rows 5, 10, ... or `"train"` for
            the others, and `test_every` replaces the 5. `shuffle` is how many rows to shuffle at a
            time, anew in each epoch, from `seed`. `rank` and `size` default to the job's;
            `rank=0, size=1` gives every row.

    Returns:
        A dataset of dicts: `"integers"`, float32 `(batch, 13)`; `"categories"`, int64
        `(batch, 26)`, with -1 for an empty field; and, if the files have it, `"label"`, float32
        `(batch,)`.
    """
    read_file = functools.partial(
        criteo_blocks, missing_integer=missing_integer, max_line_length=max_line_length
    )
    return _dataset(files, read_file, batch_size, selection)


def read_ratings(
    files: Files,
    batch_size: int,
    *,
    columns: Sequence[str | int] | None = None,
    owner_of: Callable[[Any], Any] | None = None,
    max_line_length: int = MAX_LINE_LENGTH,
    **selection: Any,
) -> tf.data.Dataset:
    """Reads this rank's part of `user, item, rating` lines. No other rank needs to call it.

    Args:
        files, batch_size, max_line_length, **selection: As for `read_criteo`.
        columns: The user's, item's and rating's columns, as header names or positions from 0.
            By default the header tells, or they are the first three.
        owner_of: Maps user ids to ranks, as `layer.owner_of` does. Each row then goes to the rank
            that owns its user.

    Returns:
        A dataset of dicts: `"user"` and `"item"`, int64, and `"rating"`, float32, all `(batch,)`.
    """
    read_file = functools.partial(ratings_blocks, columns=columns, max_line_length=max_line_length)
    owners = None if owner_of is None else lambda rows: owner_of(np.asarray(rows["user"]))
    return _dataset(files, read_file, batch_size, selection, owners)


def read_libsvm(
    files: Files,
    batch_size: int,
    *,
    binary: bool = True,
    first_id: int = 0,
    max_line_length: int = MAX_LINE_LENGTH,
    **selection: Any,
) -> tf.data.Dataset:
    """Reads this rank's part of LIBSVM files. No other rank needs to call it.

    Args:
        files, batch_size, max_line_length, **selection: As for `read_criteo`.
        binary: Whether labels are two classes, to be given as 1 and 0. Otherwise they are any
            numbers, given as written.
        first_id: Subtracted from every id: 0 keeps ids as written, and 1 makes ids that count
            from 1 count from 0.

    Returns:
        A dataset of dicts: `"label"`, float32 `(batch,)`; `"ids"`, int64, and `"values"`, float32,
        both ragged `(batch, None)`.
    """
    read_file = functools.partial(
        libsvm_blocks, binary=binary, first_id=first_id, max_line_length=max_line_length
    )
    return _dataset(files, read_file, batch_size, selection)


def read_parquet(
    files: Files,
    batch_size: int,
    *,
    columns: Sequence[str] | None = None,
    defaults: Mapping[str, Any] | None = None,
    **selection: Any,
) -> tf.data.Dataset:
    """Reads this rank's part of Parquet files. No other rank needs to call it.

    Args:
        files, batch_size, **selection: As for `read_criteo`.
        columns: The columns to read; all of them by default.
        defaults: The value of a null, by column. A null without one is an error, except that a
            null list is empty.

    Returns:
        A dataset of dicts, by column: `(batch,)` for a scalar, ragged `(batch, None)` for a list
        and `(batch, n)` for a list of fixed length. Integers are int64.
    """
    read_file = functools.partial(parquet_blocks, columns=columns, defaults=defaults)
    return _dataset(files, read_file, batch_size, selection)


def read_text(
    files: Files,
    batch_size: int,
    *,
    max_words: int | None = None,
    max_line_length: int = MAX_LINE_LENGTH,
    **selection: Any,
) -> tf.data.Dataset:
    """Reads this rank's lines of UTF-8 text, as words. No other rank needs to call it.

    Args:
        files, batch_size, max_line_length, **selection: As for `read_criteo`.
        max_words: A line with more words is cut into several examples.

    Returns:
        A dataset of dicts: `"words"`, ragged strings `(batch, None)`, split at white space.
    """
    read_file = functools.partial(text_blocks, max_words=max_words, max_line_length=max_line_length)
    return _dataset(files, read_file, batch_size, selection)


def _dataset(
    files: Files,
    read_file: FileReader,
    batch_size: int,
    selection: dict[str, Any],
    owners: Callable[[Any], Any] | None = None,
) -> tf.data.Dataset:
    # These imports wait until here so that the parsers load without TensorFlow.
    if "rank" not in selection and "size" not in selection:
        from keras_sharded_emb.distributed import job

        selection = {**selection, "rank": job.rank(), "size": job.size()}
    elif "rank" not in selection or "size" not in selection:
        raise ValueError("Pass both rank and size, or neither to use the job's.")
    rows = Rows(files, read_file, Selection(batch_size, **selection), owners)

    from keras_sharded_emb.data.dataset import to_dataset

    return to_dataset(rows)
