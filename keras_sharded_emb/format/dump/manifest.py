"""What a dump holds, as data. docs/formats.md specifies it; `parsing` reads it back."""

import json
import math
import secrets
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from keras_sharded_emb.format.dump.arrays import FileArray
from keras_sharded_emb.format.dump.initial import InitialRows
from keras_sharded_emb.format.specs.catch_up import STAMPS, CatchUp
from keras_sharded_emb.format.specs.layout import BFLOAT16, numpy_dtype
from keras_sharded_emb.format.specs.string_keys import (
    CHUNK_BYTES_PER_STRING,
    STRING,
    STRING_KEY_COLUMN,
)

FORMAT = "keras_sharded_emb.dump"
# Version 2 adds `layers`, 3 sparse tables and bfloat16, 4 string keys, and 5 rows that lag.
VERSION = 5
MANIFEST_NAME = "manifest.json"
HEADER_BYTES = 256
# One checksum covers this much, so that ranks and threads can share a large file.
BLOCK_BYTES = 64 << 20
ROWS = "rows"
SCALE = "scale"
COUNTS_AND_AGES = ("count", "last_step")
# The key in a table's state for a random id, which is new whenever the user has deleted keys.
LAST_DELETION = "last_deletion"
# The key in an exported table's state for its `CatchUp.drift`.
DRIFT = "drift"
# Optimizers that can take over another's state.
SAME_SLOTS = {"AdamW": "Adam"}

MAX_WIDTH = 1 << 20
MAX_ROWS = 1 << 56
Count = Annotated[int, Meta(ge=0, le=MAX_ROWS)]
Positive = Annotated[int, Meta(ge=1, le=MAX_ROWS)]
NUMBER_TYPES = "float(16|32|64)|bfloat16|u?int(8|16|32|64)|bool"
Dtype = Annotated[str, Meta(pattern=rf"^({NUMBER_TYPES})\Z")]
ColumnName = Annotated[str, Meta(pattern=r"^\w{1,64}\Z")]


def new_id() -> str:
    """Returns 16 random hexadecimal digits, such as a save's id."""
    return secrets.token_hex(8)


def little_endian(dtype: str) -> np.dtype:
    """Returns the NumPy type in which files hold values of `dtype`."""
    # NumPy's casts do not know a bfloat16 whose order has been set.
    return numpy_dtype(dtype) if dtype == BFLOAT16 else np.dtype(dtype).newbyteorder("<")


@dataclass(frozen=True)
class File:
    """One .npy file. `crc32` has a checksum for each block of the bytes after the header."""

    name: str
    dtype: Dtype
    shape: Annotated[tuple[Count, ...], Meta(max_length=32)]
    crc32: tuple[Count, ...]

    @property
    def data_bytes(self) -> int:
        """The file's size without its header."""
        return math.prod(self.shape) * numpy_dtype(self.dtype).itemsize

    @property
    def header(self) -> bytes:
        """The .npy header. It is compared and never parsed, so it cannot mislead a reader."""
        descriptor = little_endian("uint16" if self.dtype == BFLOAT16 else self.dtype).str
        text = f"{{'descr': '{descriptor}', 'fortran_order': False, 'shape': {self.shape}, }}"
        length = HEADER_BYTES - 10
        padded = text.ljust(length - 1).encode() + b"\n"
        return b"\x93NUMPY\x01\x00" + length.to_bytes(2, "little") + padded

    def array(self, folder: Path) -> FileArray:
        """Returns this file in `folder` as an array, without opening it. A scalar is one row."""
        shape = self.shape or (1,)
        return FileArray(folder / self.name, HEADER_BYTES, little_endian(self.dtype), shape)


@dataclass(frozen=True)
class StoredColumn:
    """One value per row: the row itself, an optimizer slot, a count, an age or a string key."""

    dtype: Annotated[str, Meta(pattern=rf"^({NUMBER_TYPES}|{STRING})\Z")]
    width: Annotated[int, Meta(ge=1, le=MAX_WIDTH)]

    @property
    def file_dtype(self) -> str:
        """The type of its file, which for strings has the offset of each end in `Piece.texts`."""
        return "int64" if self.dtype == STRING else self.dtype

    @property
    def row_bytes(self) -> int:
        """The bytes of one row's values, for sizing chunks. A string's are an estimate."""
        size = CHUNK_BYTES_PER_STRING if self.dtype == STRING else numpy_dtype(self.dtype).itemsize
        return self.width * size


@dataclass(frozen=True)
class Piece:
    """Some rows of a table, either ids `start`, `start + step`, … or the ascending `keys`.

    A piece without columns lists keys that were deleted. `texts` has the bytes of string keys.
    """

    size: Positive
    columns: dict[str, File]
    keys: File | None = None
    start: Count = 0
    step: Positive = 1
    texts: File | None = None

    @property
    def ids(self) -> range:
        """The ids of its rows, if it has no `keys`."""
        return range(self.start, self.start + self.size * self.step, self.step)

    def files(self) -> list[File]:
        """Returns the files that it has: of its keys, its columns and its string keys' bytes."""
        return list(filter(None, (self.keys, *self.columns.values(), self.texts)))


@dataclass(frozen=True)
class StoredTable:
    """One table: the pieces of its last full save, then those of each increment.

    A fixed table with `initial` is *sparse*: its pieces have keys, and leave out the other rows.

    Attributes:
        input_dim: The size of a fixed table, or None for a dynamic one.
        error: The largest and the root-mean-square error from rounding its rows, if they were.
        catch_up: If the stored rows lag behind their optimizer, how they catch up.
        history: With `catch_up`, the name in `Manifest.arrays` of the table's history.
    """

    name: str
    input_dim: Count | None
    columns: Annotated[dict[ColumnName, StoredColumn], Meta(min_length=1, max_length=32)]
    optimizer: str | None = None
    state: dict[str, Any] = field(default_factory=dict)
    error: dict[Annotated[str, Meta(pattern=r"^(max|rms)\Z")], float] | None = None
    pieces: tuple[Piece, ...] = ()
    increments: tuple[tuple[Piece, ...], ...] = ()
    initial: InitialRows | None = None
    catch_up: CatchUp | None = None
    history: str | None = None

    @property
    def has_keys(self) -> bool:
        """Whether its full save lists keys: it is dynamic, or leaves out never-written rows."""
        return self.input_dim is None or self.initial is not None

    @property
    def has_string_keys(self) -> bool:
        return STRING_KEY_COLUMN in self.columns

    @property
    def vector_columns(self) -> list[str]:
        """The columns that serving needs: the rows, with any scales and string keys."""
        return [name for name in self.columns if name in (ROWS, SCALE, STRING_KEY_COLUMN)]

    @property
    def output_dim(self) -> int:
        return self.columns[ROWS].width

    @property
    def slots(self) -> list[str]:
        """The columns that hold optimizer state."""
        return [
            name
            for name in self.columns
            if name not in (ROWS, SCALE, STRING_KEY_COLUMN, STAMPS, *COUNTS_AND_AGES)
        ]

    @property
    def row_bytes(self) -> int:
        """The bytes of one row in all columns, with its id."""
        return 8 + sum(column.row_bytes for column in self.columns.values())

    def files(self) -> list[File]:
        """Returns the files of its full save and of all its increments."""
        pieces = [piece for group in (self.pieces, *self.increments) for piece in group]
        return [file for piece in pieces for file in piece.files()]


@dataclass(frozen=True)
class StoredLayer:
    """A layer that has state, or holds one that does.

    Attributes:
        parent: The index in `Manifest.layers` of the layer that holds it; None for the model.
        kind: The name of its class.
        name: Its name, which `is_named` says whether the user chose.
        attribute: Where its parent keeps it, if that is the user's own code.
        variables: The names of its own variables, by the names of their arrays.
        settings: What gives its outputs their meaning, and must match.
        state: The names of the arrays of its other state, by what they hold.
        table: The name that the files give to its table, if the user gave it none.
        feature_orders: For the model, the features of each output that joins them, in its order.
    """

    parent: int | None
    kind: str
    name: str
    is_named: bool
    attribute: str | None
    variables: dict[str, str]
    settings: dict[str, str]
    state: dict[str, Any]
    table: str | None
    feature_orders: tuple[tuple[str, ...], ...] = ()


@dataclass(frozen=True)
class Manifest:
    """Everything in a dump.

    Attributes:
        id: Different for every save.
        kind: "checkpoint", or "tables" for a dump without the rest of a model.
        candidates: For a table with admission, the keys still waiting, under its name.
        arrays: A checkpoint's replicated state.
        metadata: Small JSON data, such as the step.
        layers: The layers that the `arrays` belong to. Without any, arrays go by position.
        owners: For an array of the optimizer, that of its weight, or `table:` and a table's name.
    """

    id: Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]
    kind: Annotated[str, Meta(pattern=r"^(checkpoint|tables)\Z")]
    tables: dict[str, StoredTable]
    candidates: dict[str, StoredTable] = field(default_factory=dict)
    arrays: dict[str, File] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    layers: tuple[StoredLayer, ...] = ()
    owners: dict[str, str] = field(default_factory=dict)

    def files(self) -> Iterator[File]:
        """Yields every file of the dump but the manifest itself."""
        for table in (*self.tables.values(), *self.candidates.values()):
            yield from table.files()
        yield from self.arrays.values()

    @property
    def total_bytes(self) -> int:
        return sum(HEADER_BYTES + file.data_bytes for file in self.files())

    @property
    def new_bytes(self) -> int:
        """The bytes that this save wrote, as opposed to those kept from earlier ones."""
        own = (file for file in self.files() if file.name.startswith(self.id))
        return sum(HEADER_BYTES + file.data_bytes for file in own)

    def to_json(self) -> str:
        """Returns the text of `manifest.json`, with its checksum."""
        document = {"format": FORMAT, "version": VERSION, **asdict(self)}
        for section in ("tables", "candidates"):
            document[section] = list(document[section].values())
        # Through JSON once, so that the checksum sees what a reader will.
        document = json.loads(json.dumps(document, allow_nan=False))
        return json.dumps({**document, "checksum": checksum(document)}) + "\n"


def checksum(document: dict[str, Any]) -> int:
    """Returns the CRC-32 of a JSON document without its "checksum", in any spacing and order."""
    content = {key: value for key, value in document.items() if key != "checksum"}
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
