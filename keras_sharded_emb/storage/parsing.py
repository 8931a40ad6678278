"""Reads a manifest, trusting none of it."""

import json
import math
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from keras_sharded_emb.storage import manifest as spec
from keras_sharded_emb.storage.arrays import open_regular
from keras_sharded_emb.storage.errors import DumpError
from keras_sharded_emb.storage.manifest import Column, File, Layer, Manifest, Piece, Table
from keras_sharded_emb.text import quoted

MAX_JSON_BYTES = 64 << 20
MAX_WIDTH = 1 << 20
MAX_ROWS = 1 << 56
MAX_RANK = 32
MAX_DEPTH = 16
FILE_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-z-]{1,64}\.npy")
FLOAT_DTYPES = ("float16", "float32", "float64")
INTEGER_DTYPES = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = (*FLOAT_DTYPES, *INTEGER_DTYPES, "bool")


def read_json(path: Path, *, follow_links: bool = False) -> Any:
    with open_regular(path, follow_links=follow_links) as file:
        size = file.seek(0, 2)
        if size > MAX_JSON_BYTES:
            raise DumpError(f"{path} has {size:,} bytes, too many to describe tables.")
        file.seek(0)
        text = file.read()
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise DumpError(f"{path} is not valid JSON: {error}.") from None


def read_manifest(folder: Path) -> Manifest:
    path = folder / spec.MANIFEST_NAME
    return parse_manifest(read_json(path), path)


def parse_manifest(document: Any, path: Path) -> Manifest:
    if not isinstance(document, dict) or document.get("format") != spec.FORMAT:
        raise DumpError(f'{path} is not ours: it lacks "format": "{spec.FORMAT}".')
    version = document.get("version")
    if type(version) is not int or version not in spec.VERSIONS:
        raise DumpError(
            f"{path} has format version {version!r:.40}, but this release reads up to version "
            f"{spec.VERSIONS[-1]}. Upgrade keras_sharded_emb."
        )
    try:
        _check_plain(document, MAX_DEPTH)
        _require(document.get("checksum") == spec.checksum(document), "its checksum differs")
        return _manifest(document)
    except DumpError as error:
        raise DumpError(f"{path} is damaged: {error}. Use another copy.") from None


def parse_piece(document: Any, columns: dict[str, Column]) -> Piece:
    size = _integer(document, "size", 1, MAX_ROWS)
    files = {name: parse_file(file) for name, file in _get(document, "columns", dict).items()}
    keys = None if document.get("keys") is None else parse_file(document["keys"])
    found = {name: (file.dtype, file.shape) for name, file in files.items()}
    expected = {name: (column.dtype, (size, column.width)) for name, column in columns.items()}
    _require(found == expected or (keys and not files), "a piece does not match its columns")
    _require(not keys or (keys.dtype, keys.shape) == ("int64", (size,)), "keys do not match rows")
    start, step = _integer(document, "start", 0, MAX_ROWS), _integer(document, "step", 1, MAX_ROWS)
    return Piece(size, files, keys, start, step)


def parse_file(document: Any) -> File:
    name = _get(document, "name", str)
    _require(FILE_NAME.fullmatch(name), f"{quoted(name[:80])} is not a file of this folder")
    shape, sums = _get(document, "shape", list), _get(document, "crc32", list)
    counts = all(type(number) is int and 0 <= number <= MAX_ROWS for number in shape + sums)
    _require(counts and len(shape) <= MAX_RANK, f"{name} has a bad shape or checksum")
    _require(math.prod(max(size, 1) for size in shape) <= MAX_ROWS, f"{name} is too large")
    file = File(name, _dtype(document), tuple(shape), tuple(sums))
    _require(len(sums) == -(-file.data_bytes // spec.BLOCK_BYTES), f"{name} lacks checksums")
    return file


def _manifest(document: dict[str, Any]) -> Manifest:
    tables, candidates = (_tables(_get(document, key, list)) for key in ("tables", "candidates"))
    for table in tables.values():
        _check_rows(table)
    for name, table in candidates.items():
        _require(name in tables and table.input_dim is None, "candidates lack their table")
    manifest = Manifest(
        _get(document, "id", str),
        _get(document, "kind", str),
        tables,
        candidates,
        {name: parse_file(file) for name, file in _get(document, "arrays", dict).items()},
        _get(document, "metadata", dict),
    )
    if document["version"] > 1:
        listed = enumerate(_get(document, "layers", list))
        layers = tuple(_layer(place, layer, manifest.arrays) for place, layer in listed)
        manifest = replace(manifest, layers=layers, owners=_texts(document, "owners"))
    _require(re.fullmatch("[0-9a-f]{16}", manifest.id), '"id" is not 16 hexadecimal digits')
    _require(manifest.kind in ("checkpoint", "tables"), '"kind" is unknown')
    for name, uses in Counter(file.name for file in manifest.files()).items():
        _require(uses == 1, f"{name} is listed twice")
    return manifest


def _layer(place: int, document: Any, arrays: dict[str, File]) -> Layer:
    layer = Layer(
        _integer(document, "parent", 0, place - 1) if place else None,
        _get(document, "kind", str),
        _get(document, "name", str),
        _get(document, "is_named", bool),
        _get(document, "attribute", str, type(None)),
        _texts(document, "variables"),
        _texts(document, "settings"),
        _texts(document, "state"),
        _get(document, "table", str, type(None)),
    )
    named = {*layer.variables, *layer.state.values()}
    _require(named <= arrays.keys(), f"layer {quoted(layer.name[:80])} lacks an array")
    return layer


def _texts(document: Any, key: str) -> dict[str, str]:
    texts: dict[str, str] = _get(document, key, dict)
    _require(all(type(text) is str for text in texts.values()), f'"{key}" holds more than text')
    return texts


def _tables(documents: list[Any]) -> dict[str, Table]:
    tables: dict[str, Table] = {}
    for document in documents:
        name = _get(document, "name", str)
        _require(name not in tables, f"table {quoted(name)} is listed twice")
        try:
            tables[name] = _table(name, document)
        except DumpError as error:
            raise DumpError(f"in table {quoted(name)}, {error}") from None
    return tables


def _table(name: str, document: dict[str, Any]) -> Table:
    columns = {
        key: Column(_dtype(column), _integer(column, "width", 1, MAX_WIDTH))
        for key, column in _get(document, "columns", dict).items()
    }
    _require(0 < len(columns) <= 32, "there must be 1 to 32 columns")
    _require(all(re.fullmatch(r"\w{1,64}", key) for key in columns), "a column has a bad name")
    groups = [_get(document, "pieces", list), *_get(document, "increments", list)]
    _require(all(isinstance(group, list) for group in groups), "an increment is not a list")
    base, *increments = (tuple(parse_piece(p, columns) for p in group) for group in groups)
    dynamic = _get(document, "input_dim", int, type(None)) is None
    input_dim = None if dynamic else _integer(document, "input_dim", 0, MAX_ROWS)
    changes = [piece for group in increments for piece in group]
    _require(all(piece.keys for piece in changes), "an increment lacks keys")
    _require(all(bool(p.keys) == dynamic and p.columns for p in base), "a piece is misplaced")
    if input_dim is not None:
        _require(all(piece.columns for piece in changes), "a fixed table has deletions")
        _require(_covers(base, input_dim), f"the pieces do not hold ids 0 to {input_dim - 1} once")
    error = _get(document, "error", dict, type(None))
    if error is not None:
        error = {key: _get(error, key, float) for key in ("max", "rms")}
    optimizer, state = _get(document, "optimizer", str, type(None)), _get(document, "state", dict)
    return Table(name, input_dim, columns, optimizer, state, error, base, tuple(increments))


def _covers(pieces: tuple[Piece, ...], rows: int) -> bool:
    """Whether the pieces, in order, are consecutive runs or the classes of one modulus."""
    step = pieces[0].step if pieces else 1
    covered = 0
    for number, piece in enumerate(pieces):
        if piece.step != step or piece.start != (covered if step == 1 else number):
            return False
        if step > 1 and (number >= step or piece.size != len(range(number, rows, step))):
            return False
        covered += piece.size
    return covered == rows


def _check_rows(table: Table) -> None:
    rows = table.columns.get(spec.ROWS)
    scale = table.columns.get(spec.SCALE)
    scaled = rows and rows.dtype == "int8" and scale == Column("float32", 1)
    plain = rows and rows.dtype in FLOAT_DTYPES and scale is None
    _require(scaled or plain, f"table {quoted(table.name)} lacks float rows or scaled int8 rows")


def _check_plain(value: Any, depth: int) -> None:
    _require(depth > 0, "it is nested too deeply")
    _require(not isinstance(value, float) or math.isfinite(value), "a number is not finite")
    _require(not isinstance(value, int) or -(2**63) <= value < 2**63, "a number is too large")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_plain(item, depth - 1)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) != value:
            raise ValueError(f"{quoted(key)} is given twice, with different values")
    return result


def _get(document: Any, key: str, *types: type) -> Any:
    present = isinstance(document, dict) and key in document
    _require(present and type(document[key]) in types, f'"{key}" is missing or of the wrong type')
    return document[key]


def _integer(document: Any, key: str, low: int, high: int) -> int:
    value: int = _get(document, key, int)
    _require(low <= value <= high, f'"{key}" is not between {low} and {high}')
    return value


def _dtype(document: Any) -> str:
    dtype: str = _get(document, "dtype", str)
    _require(dtype in DTYPES, f"dtype {quoted(dtype[:40])} is unknown")
    return dtype


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise DumpError(problem)
