"""A table's keys and rows in files that any tool opens: Parquet, or a pair of NumPy arrays."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from keras_sharded_emb.format.conversion.foreign import Chunks
from keras_sharded_emb.format.dump.arrays import CHUNK_BYTES, spans
from keras_sharded_emb.format.dump.encoding import decode
from keras_sharded_emb.format.dump.folders import SHARDS
from keras_sharded_emb.format.dump.manifest import MANIFEST_NAME, StoredTable
from keras_sharded_emb.format.dump.parsing import read_json
from keras_sharded_emb.format.locations import Location
from keras_sharded_emb.format.specs.layout import ROW_DTYPE
from keras_sharded_emb.format.specs.string_keys import STRING_KEY_COLUMN, as_str, format_key
from keras_sharded_emb.format.storage.choice import storage_at
from keras_sharded_emb.text import quoted

if TYPE_CHECKING:
    import pyarrow

FORMAT = "keras_sharded_emb.vectors"
VERSION = 1
# Spark and pyarrow skip a file whose name starts so.
INDEX_NAME = "_tables.json"
COLUMNS = ("key", "vector")
KEYS_SUFFIX = ".keys.npy"
ROWS_SUFFIX = ".rows.npy"
SUFFIXES = {"parquet": (".parquet",), "npy": (ROWS_SUFFIX, KEYS_SUFFIX)}
_PLAIN_NAME = re.compile(r"[\w-][\w.-]*")
_BUFFER_BYTES = 1 << 20

# Each chunk is some keys and their rows.
Vectors = Iterator[tuple[np.ndarray, np.ndarray]]


class StringSurvey(NamedTuple):
    """What a file's header must know of all the string keys.

    Attributes:
        longest: In characters.
        ending_in_nul: One such key, if there is any.
    """

    longest: int = 1
    is_utf8: bool = True
    ending_in_nul: bytes | None = None

    @staticmethod
    def of(chunks: Chunks) -> "StringSurvey":
        """Reads all chunks of a table's string keys, and returns what it found."""
        longest, is_utf8, ending_in_nul = StringSurvey()
        for _, values in chunks:
            keys = values[STRING_KEY_COLUMN][:, 0]
            strings = as_str(keys)
            longest = max(longest, max(map(len, strings), default=0))
            # Bytes that are not UTF-8 have been decoded as lone surrogates.
            is_utf8 &= not re.search("[\udc80-\udcff]", "".join(strings))
            if ending_in_nul is None:
                ending_in_nul = next((key for key in keys if key.endswith(b"\0")), None)
        return StringSurvey(longest, is_utf8, ending_in_nul)


def file_names(stem: str, to: str) -> list[str]:
    """Returns the names of a table's files in the format `to`, that with the rows first."""
    return [stem + suffix for suffix in SUFFIXES[to]]


def write_index(folder: Path, files: dict[str, str]) -> None:
    """Writes the index that names the file of each table's rows, given in `files`.

    It is needed since a table's name may not suit a path.
    """
    document = {"format": FORMAT, "version": VERSION, "tables": files}
    (folder / INDEX_NAME).write_text(json.dumps(document, indent=2) + "\n", encoding="ascii")


def write_parquet(path: Path, table: StoredTable, chunks: Chunks, survey: StringSurvey) -> None:
    """Writes a table to a new Parquet file, with a column of keys and one of float32 vectors.

    `survey` tells whether all string keys are UTF-8. If not, their column is binary.
    """
    pa = _pyarrow()
    width = table.output_dim
    if not table.has_string_keys:
        key_type = pa.int64()
    elif survey.is_utf8:
        key_type = pa.string()
    else:
        key_type = pa.binary()
    schema = pa.schema(zip(COLUMNS, (key_type, pa.list_(pa.float32(), width)), strict=True))
    with (
        open(path, "xb") as file,
        pa.parquet.ParquetWriter(file, schema, use_dictionary=False) as out,
    ):
        for keys, rows in _decoded(chunks):
            vectors = pa.FixedSizeListArray.from_arrays(rows.reshape(-1), width)
            out.write_table(pa.table([pa.array(keys, key_type), vectors], schema=schema))


def write_npy(
    paths: Sequence[Path], table: StoredTable, count: int, chunks: Chunks, survey: StringSurvey
) -> None:
    """Writes a table's `count` rows to the .npy file `paths[0]`, and its keys to `paths[1]`.

    `survey` has the length of the longest string key, and any key that ends in a NUL.
    """
    if survey.ending_in_nul:
        raise ValueError(
            f"Table {quoted(table.name)} has the key {format_key(survey.ending_in_nul)}, and "
            "NumPy's strings lose a NUL at their end. Use --to parquet."
        )
    key_type = f"<U{survey.longest}" if table.has_string_keys else "<i8"
    with open(paths[0], "xb") as row_file, open(paths[1], "xb") as key_file:
        _write_header(row_file, "<f4", (count, table.output_dim))
        _write_header(key_file, key_type, (count,))
        for keys, rows in _decoded(chunks):
            row_file.write(np.ascontiguousarray(rows, "<f4").data)
            for start, stop in spans(len(keys), np.dtype(key_type).itemsize):
                part = as_str(keys[start:stop]) if table.has_string_keys else keys[start:stop]
                key_file.write(part.astype(key_type).tobytes())


def fetched(location: Location, scratch: Path) -> Path:
    """Returns a local path for a file or a folder of vectors, with any keys still beside it.

    Objects are downloaded into `scratch`. Raises ValueError for a checkpoint or an export.
    """
    storage = storage_at(location)
    if storage.has_commit_marker():
        raise _is_a_save_error(location)
    if location.name.endswith(ROWS_SUFFIX):
        for name in (location.name.removesuffix(ROWS_SUFFIX) + KEYS_SUFFIX, INDEX_NAME):
            if (location.parent / name).is_file():
                storage_at(location.parent / name).local_copy(scratch)
    return storage.local_copy(scratch)


def _is_a_save_error(path: Location) -> ValueError:
    """Returns the error for a checkpoint or an export that was given in place of vectors."""
    return ValueError(
        f"{path} is a checkpoint or an export. Use kse.restore(model, path, tables=[...]), or "
        "first `keras-sharded-emb convert --to npy`."
    )


def find_file(path: Path, table: str | None) -> Path:
    """Returns the file of a table's rows if `convert` wrote the folder `path`, or else `path`.

    A `table` of None takes the folder's only table.
    """
    if path.name.endswith(KEYS_SUFFIX):
        raise ValueError(f"{path} holds keys. Give the {ROWS_SUFFIX} file beside it.")
    if any((folder / MANIFEST_NAME).is_file() for folder in (path, path / SHARDS)):
        raise _is_a_save_error(path)
    if not (path / INDEX_NAME).is_file():
        return path
    files = _read_index(path / INDEX_NAME)
    if table is None and len(files) == 1:
        table = next(iter(files))
    if table is None or table not in files:
        raise ValueError(
            f"{path} has no table {quoted(table)}. Give the path of one of its files: "
            f"{', '.join(files.values())}."
        )
    return path / files[table]


def _read_index(index: Path) -> dict[str, str]:
    """Returns the name of each table's file of rows. Raises ValueError if the index is damaged."""
    match read_json(index):
        case {"format": format_name, "version": version, "tables": dict(files)}:
            has_plain_names = all(
                isinstance(name, str) and _PLAIN_NAME.fullmatch(name) for name in files.values()
            )
            if format_name == FORMAT and version == VERSION and has_plain_names:
                return files
    raise ValueError(f"{index} is damaged, or of a later release. Give the path of a table's file.")


def open_npy(path: Path) -> tuple[np.memmap, Callable[[int, int], np.ndarray]]:
    """Returns a .npy file's map, for its shape and type, and a function `read(start, stop)`.

    The function returns those rows.
    """
    try:
        mapped = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        raise ValueError(
            f"{path} is not Parquet, or a whole .npy file of numbers or text ({error}). Write it "
            "with numpy.save, after astype(str) for strings that are objects."
        ) from None
    # A new map for each chunk, since pages that stay mapped count as this process's memory.
    return mapped, lambda start, stop: np.lib.format.open_memmap(path, "r")[start:stop]


def keys_beside(path: Path) -> Path | None:
    """Returns the file with the keys of a .rows.npy file, and None for any other .npy file."""
    if not path.name.endswith(ROWS_SUFFIX):
        return None
    keys = path.with_name(path.name.removesuffix(ROWS_SUFFIX) + KEYS_SUFFIX)
    if not keys.exists():
        raise FileNotFoundError(
            f"{keys.name} is missing, so the rows of {path.name} have no keys. Put the two files "
            "side by side, or pass ids."
        )
    return keys


def is_parquet(path: Path) -> bool:
    """Returns whether a file starts as Parquet does. Any folder counts as Parquet."""
    if path.is_dir():
        return True
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1"


def read_parquet(path: Path, columns: Sequence[str], width: int, has_string_keys: bool) -> Vectors:
    """Yields the keys and rows of a Parquet file, or of a folder of parts, a chunk at a time.

    `columns` names the column of keys and that of vectors, each of which must have `width` values.
    """
    pa = _pyarrow()
    file = path
    try:
        files = pa.dataset.dataset(path, schema=pa.schema([]), format="parquet").files
        if not files:
            raise ValueError(f"{path} has no Parquet files.")
        for file in files:
            with pa.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False) as parts:
                _check_columns(file, parts.schema_arrow, columns, has_string_keys)
                size = max(1, CHUNK_BYTES // (8 * width + 64))
                for batch in parts.iter_batches(size, columns=list(columns), use_threads=False):
                    yield _keys_and_rows(file, batch[columns[0]], batch[columns[1]], width)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(
            f"{file} is not a whole Parquet file ({error}). Give a .npy file, a Parquet file or "
            "folder, or what `convert --to parquet` or `--to npy` wrote."
        ) from None


def _check_columns(
    file: Path, schema: "pyarrow.Schema", columns: Sequence[str], has_string_keys: bool
) -> None:
    """Raises unless a Parquet file has the two `columns`, with types for keys and for vectors."""
    if missing := [name for name in columns if name not in schema.names]:
        raise ValueError(
            f"{file} has no column {quoted(missing[0])}. It has "
            f"{', '.join(map(quoted, schema.names))}. Name those of the keys and of the vectors "
            "with columns=(..., ...). If the keys were pandas' index, save after reset_index()."
        )
    keys = schema.field(columns[0]).type
    if has_string_keys and _pyarrow().types.is_integer(keys):
        raise TypeError(
            f"Column {quoted(columns[0])} of {file} is {keys}, but the table has string keys. Save "
            "the keys as text."
        )
    vectors = schema.field(columns[1]).type
    if not _pyarrow().types.is_floating(getattr(vectors, "value_type", _pyarrow().null())):
        raise TypeError(f"Column {quoted(columns[1])} of {file} is {vectors}, not lists of floats.")


def _keys_and_rows(
    file: Path, keys: "pyarrow.Array", vectors: "pyarrow.Array", width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a batch's keys and its matrix of rows, in NumPy.

    Raises ValueError for a null, or for a vector that is not `width` long.
    """
    values = vectors.flatten()
    if keys.null_count or vectors.null_count or values.null_count:
        raise ValueError(f"{file} has missing keys or values. Leave those rows out.")
    lengths = np.asarray(vectors.value_lengths())
    wrong = lengths[lengths != width]
    if len(wrong):
        raise ValueError(f"The table has width {width}, but {file} has a vector of {wrong[0]}.")
    return keys.to_numpy(zero_copy_only=False), np.asarray(values).reshape(len(keys), width)


def _decoded(chunks: Chunks) -> Iterable[tuple[np.ndarray, np.ndarray]]:
    """Yields each chunk's keys, as strings if the table has those, and its rows as float32."""
    for ids, values in chunks:
        keys = values[STRING_KEY_COLUMN][:, 0] if STRING_KEY_COLUMN in values else ids
        yield keys, decode(values).astype(ROW_DTYPE, copy=False)


def _write_header(file: BinaryIO, dtype: str, shape: tuple[int, ...]) -> None:
    """Writes the .npy header for a row-major array."""
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def _pyarrow() -> ModuleType:
    """Imports and returns pyarrow, which the other formats need not wait for."""
    import pyarrow.dataset
    import pyarrow.parquet

    return pyarrow
