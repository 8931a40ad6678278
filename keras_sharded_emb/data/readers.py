"""The public readers. None is collective: a rank reads without waiting for the others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from typing_extensions import Unpack

from keras_sharded_emb import keywords
from keras_sharded_emb.data.columns import TypeName, by_name, choose_columns
from keras_sharded_emb.data.criteo import criteo_blocks
from keras_sharded_emb.data.csv_tables import CsvOptions, CsvTable
from keras_sharded_emb.data.files import Files, find_files
from keras_sharded_emb.data.folders import find_table
from keras_sharded_emb.data.json_lines import JsonTable
from keras_sharded_emb.data.libsvm import libsvm_blocks
from keras_sharded_emb.data.lines import MAX_LINE_LENGTH
from keras_sharded_emb.data.parquet import ParquetFiles
from keras_sharded_emb.data.ratings import PaddedIds, TextIds, ratings_blocks
from keras_sharded_emb.data.rows import RowOwners, Rows
from keras_sharded_emb.data.selection import Selection, SelectionOptions
from keras_sharded_emb.data.shares import FileSet, TextFiles
from keras_sharded_emb.data.text import text_blocks

if TYPE_CHECKING:
    import tensorflow as tf


@keywords.with_options(SelectionOptions)
def read_criteo(
    files: Files,
    batch_size: int,
    *,
    missing_integer: float = 0.0,
    max_line_length: int = MAX_LINE_LENGTH,
    **selection: Unpack[SelectionOptions],
) -> tf.data.Dataset:
    r"""Reads this rank's part of Criteo click logs. No other rank needs to call it.

    Fields are separated by tabs, commas or semicolons, and may have quotes or spaces around them.
    Empty fields at the end of a line may be cut off. Integers may be negative, or written `260.0`.

    A header has `I1` to `I13`, `C1` to `C26` and perhaps `label`, in any order and either case. An
    `Id` column and an unnamed index are skipped. Further columns are skipped too if there is a
    `label`, and are otherwise refused. Without a header, the first lines show whether a label, an
    `Id` and an index come before `I1`. A file with an `Id` but no label needs a header.

    A category is eight hexadecimal digits, and comes as their value: `000000ff` is 255. A dynamic
    table takes the values as they are. For a fixed table, take them modulo its number of rows, but
    leave -1 as it is and make it the `padding_id`.

    Args:
        files: A file, a folder, a glob, an object store's URL, or a list of them. Files are read in
            sorted order, but a list keeps its own. Give every rank the same files.
        batch_size: The rows in each of this rank's batches. The last batch may have fewer.
        missing_integer: The value of an empty integer field.
        max_line_length: A line with more characters is refused, before the rest of it is read.
        **selection: Which rows this rank gets, and in what order.

            - `split`: `"all"` (the default), `"test"` for data rows 5, 10, 15 and so on, or
              `"train"` for the others.
            - `test_every`: The spacing of the test rows, 5 by default.
            - `shuffle`: How many rows to hold in memory and shuffle at a time, differently in each
              epoch. The default, 0, keeps the order.
            - `seed`: Fixes the shuffling. The default is 0.
            - `rank`, `size`: Which part to read, of how many. Give both, or neither for the job's.
              `rank=0, size=1` reads every row.
            - `shard_by`: `"rows"` (the default) deals the rows to the ranks in turn. `"files"`
              gives each rank one stretch of the files.

    Returns:
        A batched dataset of dicts. `"integers"` is float32 `(batch, 13)`. `"categories"` is int64
            `(batch, 26)`, with -1 for an empty field. If the files have a label, `"label"` is
            float32 `(batch,)`.

    Raises:
        FileNotFoundError: If a path or a glob matches no file.
        ValueError: If an argument is invalid, the files have no rows, or the first lines are not
            Criteo logs. A bad row further on raises `tf.errors.InvalidArgumentError` when the
            dataset reaches it.

    Example:

    ```python
    with open("day_0.tsv", "w") as file:
        file.write("\t".join(["1"] + ["5"] * 13 + ["000000ff"] * 26))

    (batch,) = kse.data.read_criteo("day_0.tsv", 1024)
    assert batch["categories"][0, 0] == 255
    ```
    """
    read_file = functools.partial(
        criteo_blocks, missing_integer=missing_integer, max_line_length=max_line_length
    )
    return _dataset(TextFiles(find_files(files), read_file), batch_size, selection)


@keywords.with_options(SelectionOptions)
def read_ratings(
    files: Files,
    batch_size: int,
    *,
    columns: Sequence[str | int] | None = None,
    text_ids: TextIds = False,
    owner_of: Callable[[np.ndarray], npt.ArrayLike] | None = None,
    max_line_length: int = MAX_LINE_LENGTH,
    **selection: Unpack[SelectionOptions],
) -> tf.data.Dataset:
    r"""Reads this rank's part of `user, item, rating` lines. No other rank needs to call it.

    Fields are separated by commas, tabs, semicolons, spaces, `|` or `::`. Without a header, the
    columns are user, item, rating and perhaps a timestamp. A header may have them in any order and
    among others, under the usual names, such as `userId`, `movie_id`, `score` or `user_id:token`.

    Ids are any int64, so `0104257` is 104257. A column of numbers that has both `007` and `7` is
    refused. To find that out, a rank that meets a leading zero scans all the files once more, and
    holds that column's distinct ids in memory.

    Args:
        files: A file, a folder, a glob, an object store's URL, or a list of them. Files are read in
            sorted order, but a list keeps its own. Give every rank the same files.
        batch_size: The rows in each of this rank's batches. The last batch may have fewer.
        columns: The user's, item's and rating's columns, as header names or positions from 0.
            By default the header tells, or they are the first three.
        text_ids: `True` gives both ids as strings, as they are written, so that `007` and `7`
            differ. `"user"` or `"item"` does so for that column alone.
        owner_of: Maps user ids to ranks, as `layer.owner_of` does. It gets a NumPy array of int64
            or of `str` objects. Each row then goes to the rank that owns its user, so the ranks'
            numbers of rows may differ. Every rank parses every row, and `shard_by="files"` is
            refused.
        max_line_length: A line with more characters is refused, before the rest of it is read.
        **selection: Which rows this rank gets, and in what order.

            - `split`: `"all"` (the default), `"test"` for data rows 5, 10, 15 and so on, or
              `"train"` for the others.
            - `test_every`: The spacing of the test rows, 5 by default.
            - `shuffle`: How many rows to hold in memory and shuffle at a time, differently in each
              epoch. The default, 0, keeps the order.
            - `seed`: Fixes the shuffling. The default is 0.
            - `rank`, `size`: Which part to read, of how many. Give both, or neither for the job's.
              `rank=0, size=1` reads every row.
            - `shard_by`: `"rows"` (the default) deals the rows to the ranks in turn. `"files"`
              gives each rank one stretch of the files.

    Returns:
        A batched dataset of dicts. `"user"` and `"item"` are int64 or strings, and `"rating"` is
            float32. Each has the shape `(batch,)`.

    Raises:
        FileNotFoundError: If a path or a glob matches no file.
        ValueError: If an argument is invalid, the files have no rows, or the first lines are not
            ratings whose columns are clear. A bad row further on raises
            `tf.errors.InvalidArgumentError` when the dataset reaches it.

    Example:

    ```python
    with open("ratings.csv", "w") as file:
        file.write("userId,movieId,rating\n1,31,2.5\n1,1029,3.0\n")

    (batch,) = kse.data.read_ratings("ratings.csv", 1024)
    assert batch["item"].numpy().tolist() == [31, 1029]
    ```
    """
    paths = find_files(files)
    read_file = functools.partial(
        ratings_blocks,
        columns=columns,
        text_ids=text_ids,
        max_line_length=max_line_length,
        padded_ids=PaddedIds(paths),
    )
    text_files = TextFiles(paths, read_file)
    if owner_of is None:
        return _dataset(text_files, batch_size, selection)

    def owners(rows: pa.RecordBatch) -> npt.ArrayLike:
        return owner_of(np.asarray(rows["user"]))

    return _dataset(text_files, batch_size, selection, owners)


@keywords.with_options(SelectionOptions)
def read_libsvm(
    files: Files,
    batch_size: int,
    *,
    binary: bool = True,
    first_id: Literal[0, 1] = 0,
    max_line_length: int = MAX_LINE_LENGTH,
    **selection: Unpack[SelectionOptions],
) -> tf.data.Dataset:
    r"""Reads this rank's part of LIBSVM files. No other rank needs to call it.

    `#` comments and `qid:` fields are skipped. A row without features gives an empty list of ids.

    Args:
        files: A file, a folder, a glob, an object store's URL, or a list of them. Files are read in
            sorted order, but a list keeps its own. Give every rank the same files.
        batch_size: The rows in each of this rank's batches. The last batch may have fewer.
        binary: `True` gives the labels `+1/-1`, `1/-1` and `1/0` as 1 and 0. `False` takes any
            numbers, and gives them as written.
        first_id: Subtracted from every id. 0 keeps the ids as written. 1 makes ids that count from
            1 count from 0, and refuses the id 0.
        max_line_length: A line with more characters is refused, before the rest of it is read.
        **selection: Which rows this rank gets, and in what order.

            - `split`: `"all"` (the default), `"test"` for data rows 5, 10, 15 and so on, or
              `"train"` for the others.
            - `test_every`: The spacing of the test rows, 5 by default.
            - `shuffle`: How many rows to hold in memory and shuffle at a time, differently in each
              epoch. The default, 0, keeps the order.
            - `seed`: Fixes the shuffling. The default is 0.
            - `rank`, `size`: Which part to read, of how many. Give both, or neither for the job's.
              `rank=0, size=1` reads every row.
            - `shard_by`: `"rows"` (the default) deals the rows to the ranks in turn. `"files"`
              gives each rank one stretch of the files.

    Returns:
        A batched dataset of dicts. `"label"` is float32 `(batch,)`. `"ids"` is int64 and `"values"`
            is float32, both ragged `(batch, None)`.

    Raises:
        FileNotFoundError: If a path or a glob matches no file.
        ValueError: If an argument is invalid, the files have no rows, or the first lines are not in
            LIBSVM's format. A bad row further on raises `tf.errors.InvalidArgumentError` when the
            dataset reaches it.

    Example:

    ```python
    with open("clicks.svm", "w") as file:
        file.write("+1 3:1 11:0.5\n-1 7:2\n")

    (batch,) = kse.data.read_libsvm("clicks.svm", 1024)
    assert batch["ids"].to_list() == [[3, 11], [7]]
    ```
    """
    read_file = functools.partial(
        libsvm_blocks, binary=binary, first_id=first_id, max_line_length=max_line_length
    )
    return _dataset(TextFiles(find_files(files), read_file), batch_size, selection)


@keywords.with_options(SelectionOptions)
def read_csv(
    files: Files,
    batch_size: int,
    *,
    names: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    types: Mapping[str, TypeName | type] | None = None,
    separators: Mapping[str, str] | None = None,
    defaults: Mapping[str, object] | None = None,
    missing: Sequence[str] = (),
    delimiter: str | None = None,
    quotes: bool = True,
    max_line_length: int = MAX_LINE_LENGTH,
    **selection: Unpack[SelectionOptions],
) -> tf.data.Dataset:
    r"""Reads this rank's part of CSV or TSV files. No other rank needs to call it.

    Quoted fields may hold delimiters and line breaks. The first 1,000 rows decide the type of a
    column that `types` does not name, and a later value that does not fit is an error:

    - Integers are int64. If some have leading zeros or do not fit in int64, they are strings.
    - Numbers with a point or an exponent are float64. Under a name such as `id`, `user_id` or
      `movieId`, they are int64 if all are whole, and otherwise strings.
    - `true` and `false` are bool.
    - A column of empty cells has the type of its default, or else is a string.
    - Numbers written as `1,234.5` or `$12`, or mixed with words such as `NA`, are an error that
      says what to pass.
    - Anything else is a string, dates included.

    Args:
        files: A file, a folder, a glob, an object store's URL, or a list of them. Files are read in
            sorted order, but a list keeps its own. Give every rank the same files. A folder such as
            `label=0` gives its rows a column.
        batch_size: The rows in each of this rank's batches. The last batch may have fewer.
        names: For files without a header, a name for each field of a line. A field named `""` is
            skipped. The default takes each file's first line for its header.
        columns: The columns to read. The default is all but an unnamed first column, such as pandas
            writes.
        types: By column, `"int64"`, `"float32"`, `"float64"`, `"bool"`, `"string"` or
            `"timestamp"`. A timestamp is ISO 8601 text, in UTC unless it has a zone, and comes as
            int64 microseconds since 1970. A column named as a float may have decimal commas, unless
            commas separate the fields.
        separators: By column, what stands between the values of a cell that holds several.
        defaults: By column, the value of an empty cell. Without one, an empty string is `""`, an
            empty list has no values, and any other empty cell is an error.
        missing: Words that stand for an empty cell in every column, such as `["NA", "NULL"]`.
        delimiter: The character between fields. The default is a tab if the first line has one,
            and otherwise its commonest of comma, semicolon and `|`.
        quotes: `False` makes `"` a character like any other, as in many tab-separated files.
        max_line_length: A line with more characters is refused, before the rest of it is read.
        **selection: Which rows this rank gets, and in what order.

            - `split`: `"all"` (the default), `"test"` for data rows 5, 10, 15 and so on, or
              `"train"` for the others.
            - `test_every`: The spacing of the test rows, 5 by default.
            - `shuffle`: How many rows to hold in memory and shuffle at a time, differently in each
              epoch. The default, 0, keeps the order.
            - `seed`: Fixes the shuffling. The default is 0.
            - `rank`, `size`: Which part to read, of how many. Give both, or neither for the job's.
              `rank=0, size=1` reads every row.
            - `shard_by`: `"rows"` (the default) deals the rows to the ranks in turn. `"files"`
              gives each rank one stretch of the files.

    Returns:
        A batched dataset of dicts, by column. A column has the shape `(batch,)`, or is ragged
            `(batch, None)` if it has a separator.

    Raises:
        FileNotFoundError: If a path or a glob matches no file.
        ValueError: If an argument is invalid, the files have no rows, a named column is absent, or
            the first rows are malformed or leave a type unclear. A bad row further on raises
            `tf.errors.InvalidArgumentError` when the dataset reaches it.

    Example:

    ```python
    with open("movies.csv", "w") as file:
        file.write("movie,genres\n1,Drama|Comedy\n2,\n")

    (batch,) = kse.data.read_csv("movies.csv", 256, separators={"genres": "|"})
    assert batch["genres"].to_list() == [[b"Drama", b"Comedy"], []]
    ```
    """
    choices = choose_columns(columns, types, defaults)
    separators = by_name("separators", separators)
    options = CsvOptions(names, separators, delimiter, quotes, missing, max_line_length)
    listing = find_table(files)
    table = CsvTable(listing, choices, options)
    return _dataset(TextFiles(listing.paths, table.blocks), batch_size, selection)


@keywords.with_options(SelectionOptions)
def read_jsonl(
    files: Files,
    batch_size: int,
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, TypeName | type] | None = None,
    defaults: Mapping[str, object] | None = None,
    max_line_length: int = MAX_LINE_LENGTH,
    **selection: Unpack[SelectionOptions],
) -> tf.data.Dataset:
    r"""Reads this rank's part of JSON Lines files. No other rank needs to call it.

    Each line is one object. The first 1,000 rows decide the columns and their types, and a later
    value that does not fit is an error:

    - Numbers are int64 if none has a point or an exponent, and otherwise float64. Under a name
      such as `id`, `user_id` or `movieId`, they must be whole, and are int64.
    - `true` and `false` are bool, and strings are strings, dates included.
    - An array of such values is a ragged column.
    - An inner object's field is a column such as `"user.id"`.
    - Arrays of arrays or of objects are an error. Leave them out with `columns`.

    Args:
        files: A file, a folder, a glob, an object store's URL, or a list of them. Files are read in
            sorted order, but a list keeps its own. Give every rank the same files. A folder such as
            `label=0` gives its rows a column.
        batch_size: The rows in each of this rank's batches. The last batch may have fewer.
        columns: The columns to read. An inner object's name stands for all its fields. The default
            is all that the first rows have.
        types: By column, `"int64"`, `"float32"`, `"float64"`, `"bool"`, `"string"` or
            `"timestamp"`. The values are converted, so a column may mix numbers and strings, which
            takes longer. One that is named here may be absent from the first rows, unless it holds
            arrays.
        defaults: By column, the value for a null, and for a row that lacks the field. Without one
            these are errors, except that an array is then empty.
        max_line_length: A line with more characters is refused, before the rest of it is read.
        **selection: Which rows this rank gets, and in what order.

            - `split`: `"all"` (the default), `"test"` for data rows 5, 10, 15 and so on, or
              `"train"` for the others.
            - `test_every`: The spacing of the test rows, 5 by default.
            - `shuffle`: How many rows to hold in memory and shuffle at a time, differently in each
              epoch. The default, 0, keeps the order.
            - `seed`: Fixes the shuffling. The default is 0.
            - `rank`, `size`: Which part to read, of how many. Give both, or neither for the job's.
              `rank=0, size=1` reads every row.
            - `shard_by`: `"rows"` (the default) deals the rows to the ranks in turn. `"files"`
              gives each rank one stretch of the files.

    Returns:
        A batched dataset of dicts, by column. A column has the shape `(batch,)`, or is ragged
            `(batch, None)` if it holds arrays.

    Raises:
        FileNotFoundError: If a path or a glob matches no file.
        ValueError: If an argument is invalid, the files have no rows, a named column is absent, or
            the first rows are malformed or mix types. A bad row further on raises
            `tf.errors.InvalidArgumentError` when the dataset reaches it.

    Example:

    ```python
    with open("reviews.jsonl", "w") as file:
        file.write('{"user": {"id": "A1"}, "seen": [3, 17], "rating": 4.5}\n')

    (batch,) = kse.data.read_jsonl("reviews.jsonl", 256, columns=["user.id", "seen"])
    assert batch["user.id"][0] == "A1" and batch["seen"].to_list() == [[3, 17]]
    ```
    """
    choices = choose_columns(columns, types, defaults)
    listing = find_table(files)
    table = JsonTable(listing, choices, max_line_length)
    return _dataset(TextFiles(listing.paths, table.blocks), batch_size, selection)


@keywords.with_options(SelectionOptions)
def read_parquet(
    files: Files,
    batch_size: int,
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, TypeName | type] | None = None,
    defaults: Mapping[str, object] | None = None,
    filter: pc.Expression | None = None,
    **selection: Unpack[SelectionOptions],
) -> tf.data.Dataset:
    """Reads this rank's part of Parquet files. No other rank needs to call it.

    A column's stored type decides its tensor, unless `types` names another:

    - Integers of any width, and decimals without a fraction, are int64. For values that do not
      fit, ask for `"string"`.
    - Floats and booleans keep their type, but float16 becomes float32.
    - Strings, bytes and UUIDs are strings.
    - Timestamps and dates are int64 microseconds since 1970. Times of day and durations are
      microseconds too.
    - Decimals with a fraction are an error, unless `types` asks for a float or a string.
    - A struct's field is a column such as `"user.id"`.
    - Maps, and lists of lists or of structs, are an error. Leave them out with `columns`.

    Parquet's own compression is read, but a file that was gzipped as a whole must be unpacked.

    Args:
        files: A file, a folder, a glob, an object store's URL, or a list of them. Files are read in
            sorted order, but a list keeps its own. Give every rank the same files. A folder such as
            `label=0` gives its rows a column.
        batch_size: The rows in each of this rank's batches. The last batch may have fewer.
        columns: The columns to read. A struct's name stands for all its fields. The default is all.
        types: By column, `"int64"`, `"float32"`, `"float64"`, `"bool"`, `"string"` or
            `"timestamp"`. A stored column is converted. A folder's column is by default int64 if
            all its values are plain integers, and else a string.
        defaults: By column, the value for a null, for a file that lacks the column, and for Hive's
            null folder. Without one these are errors, except that a null list is empty.
        filter: A pyarrow expression, such as `pc.field("day") >= 3`, for the rows to read. It may
            use any column, also a folder's, and sees the values as they are stored, before `types`
            and `defaults`. Files and row groups that cannot match are skipped. `split` counts the
            rows before the filter, so a test row is one under every filter.
        **selection: Which rows this rank gets, and in what order.

            - `split`: `"all"` (the default), `"test"` for data rows 5, 10, 15 and so on, or
              `"train"` for the others.
            - `test_every`: The spacing of the test rows, 5 by default.
            - `shuffle`: How many rows to hold in memory and shuffle at a time, differently in each
              epoch. The default, 0, keeps the order.
            - `seed`: Fixes the shuffling. The default is 0.
            - `rank`, `size`: Which part to read, of how many. Give both, or neither for the job's.
              `rank=0, size=1` reads every row.
            - `shard_by`: `"rows"` (the default) deals the rows to the ranks in turn. `"files"`
              gives each rank one stretch of the files.

    Returns:
        A batched dataset of dicts, by column. A scalar column has the shape `(batch,)`, a list is
            ragged `(batch, None)`, and a list of fixed length is `(batch, n)`.

    Raises:
        FileNotFoundError: If a path or a glob matches no file.
        ValueError: If an argument is invalid, the files have no rows, a file is not Parquet, or a
            column is absent or has a type that no tensor holds. A bad row further on raises
            `tf.errors.InvalidArgumentError` when the dataset reaches it.

    Example:

    ```python
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"seen": [[3, 17], [5]], "label": [0, 1]}), "clicks.parquet")

    (batch,) = kse.data.read_parquet("clicks.parquet", 256)
    assert batch["seen"].to_list() == [[3, 17], [5]]
    ```
    """
    choices = choose_columns(columns, types, defaults)
    return _dataset(ParquetFiles(find_table(files), choices, filter), batch_size, selection)


@keywords.with_options(SelectionOptions)
def read_text(
    files: Files,
    batch_size: int,
    *,
    max_words: int | None = None,
    max_line_length: int = MAX_LINE_LENGTH,
    **selection: Unpack[SelectionOptions],
) -> tf.data.Dataset:
    r"""Reads this rank's lines of plain text, as words. No other rank needs to call it.

    Each line is an example, and is split at white space. Case and punctuation stay. The text must
    be UTF-8, or UTF-16 with a byte-order mark, and is normalised to NFC.

    Args:
        files: A file, a folder, a glob, an object store's URL, or a list of them. Files are read in
            sorted order, but a list keeps its own. Give every rank the same files.
        batch_size: The rows in each of this rank's batches. The last batch may have fewer.
        max_words: A line with more words is cut into several examples. None cuts no line.
        max_line_length: A line with more characters is refused, before the rest of it is read.
        **selection: Which rows this rank gets, and in what order.

            - `split`: `"all"` (the default), `"test"` for data rows 5, 10, 15 and so on, or
              `"train"` for the others.
            - `test_every`: The spacing of the test rows, 5 by default.
            - `shuffle`: How many rows to hold in memory and shuffle at a time, differently in each
              epoch. The default, 0, keeps the order.
            - `seed`: Fixes the shuffling. The default is 0.
            - `rank`, `size`: Which part to read, of how many. Give both, or neither for the job's.
              `rank=0, size=1` reads every row.
            - `shard_by`: `"rows"` (the default) deals the rows to the ranks in turn. `"files"`
              gives each rank one stretch of the files.

    Returns:
        A batched dataset of dicts, in which `"words"` is ragged strings `(batch, None)`.

    Raises:
        FileNotFoundError: If a path or a glob matches no file.
        ValueError: If an argument is invalid, the files have no rows, or the first lines are not
            valid text. A bad row further on raises `tf.errors.InvalidArgumentError` when the
            dataset reaches it.

    Example:

    ```python
    with open("story.txt", "w") as file:
        file.write("Once upon a time\n")

    (batch,) = kse.data.read_text("story.txt", 32, max_words=3)
    assert batch["words"].to_list() == [[b"Once", b"upon", b"a"], [b"time"]]
    ```
    """
    read_file = functools.partial(text_blocks, max_words=max_words, max_line_length=max_line_length)
    return _dataset(TextFiles(find_files(files), read_file), batch_size, selection)


def _dataset(
    files: FileSet,
    batch_size: int,
    selection: SelectionOptions,
    owners: RowOwners | None = None,
) -> tf.data.Dataset:
    """Returns a dataset of one rank's batches of `files`. The rank and size default to the job's.

    `owners`, if given, takes parsed rows and returns the rank that gets each.
    """
    # These imports wait until here so that the parsers load without TensorFlow.
    if "rank" not in selection and "size" not in selection:
        from keras_sharded_emb.distributed.job import current_job

        job = current_job()
        selection = {**selection, "rank": job.rank, "size": job.size}
    elif "rank" not in selection or "size" not in selection:
        raise ValueError("Pass both rank and size, or neither to use the job's.")
    try:
        rows = Rows(files, Selection(batch_size, **selection), owners)
    except ValueError as error:
        # The message says which line is bad, and the parser's frames would only bury it.
        raise error.with_traceback(None)  # noqa: B904

    from keras_sharded_emb.data.dataset import to_dataset

    return to_dataset(rows)
