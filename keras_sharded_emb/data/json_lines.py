"""JSON Lines: one object on each line, read by Arrow's JSON reader."""

import collections
import dataclasses
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from keras_sharded_emb.data.columns import TYPES, ColumnChoices, type_of_default
from keras_sharded_emb.data.folders import TableListing
from keras_sharded_emb.data.json_objects import WrittenFloat, parse_object, read_objects
from keras_sharded_emb.data.lines import Lines, read_lines
from keras_sharded_emb.data.shares import Block, block_of_lines, first_rows
from keras_sharded_emb.data.stored_columns import StoredColumns, flat_schema, is_within
from keras_sharded_emb.data.text_columns import ID_NAME
from keras_sharded_emb.format.locations import Location

# The keys that lead to a value in nested objects.
_KeyPath = tuple[str, ...]


class JsonTable:
    """The parser of one table's JSON Lines files.

    It fixes the columns and their types from the first rows, which every rank reads alike. Arrow's
    own guess would fail on a field of mixed types even if nobody asks for it.
    """

    def __init__(self, listing: TableListing, choices: ColumnChoices, max_line_length: int) -> None:
        """Reads the first rows, and settles the schema in which Arrow is to read the files."""
        self._choices = choices
        self._max_line_length = max_line_length
        values: dict[_KeyPath, list[Any]] = collections.defaultdict(list)
        for _, lines in first_rows(listing.paths, self._lines):
            for index, line in enumerate(lines.to_list()):
                for keys, value in _leaves(parse_object(lines, index, line)):
                    values[keys].append(value)
        # An object may be null in some rows.
        for outer in {keys[:depth] for keys in values for depth in range(1, len(keys))}:
            if all(value is None for value in values.get(outer, [])):
                values.pop(outer, None)
        names = [".".join(keys) for keys in values]
        for name in choices.types.keys() - {*names, *listing.folder_names()}:
            values[tuple(name.split("."))] = []

        first = listing.paths[0]
        # Columns that are not read are only listed, in errors.
        known = pa.schema(dict.fromkeys(names, pa.null()))
        types = {
            keys: self._stored_type(first, ".".join(keys), samples)
            for keys, samples in values.items()
            if not choices.columns or any(is_within(".".join(keys), x) for x in choices.columns)
        }
        self._schema = _nested_schema(first, types)
        read = flat_schema(self._schema)
        unread = [field for field in known if field.name not in read.names]
        # pandas writes ids as `7.0` when some are missing, and a float could merge ids.
        float_ids = [x.name for x in read if x.type == pa.float64() and ID_NAME.fullmatch(x.name)]
        kinds = {**dict.fromkeys(float_ids, "int64"), **choices.types}
        # Where Arrow refuses these columns' values, they are converted from their text.
        self._as_text = set(kinds)
        choices = dataclasses.replace(choices, types=kinds)
        self._columns = StoredColumns(listing, choices, {pa.schema([*read, *unread]): first})

    def blocks(self, path: Location) -> Generator[Block, None, None]:
        """Yields one file's lines in blocks."""
        for _, lines in self._lines(path):
            yield block_of_lines(lines, self._parse)

    def _lines(self, path: Location) -> Generator[tuple[None, Lines], None, None]:
        """Yields the blocks of a file's lines that are not blank. JSON has no layout to go with."""
        for block in read_lines(path, self._max_line_length, strict=True, is_json=True):
            if lines := block.without_blanks():
                yield None, lines

    def _stored_type(self, path: Location, name: str, samples: list[Any]) -> pa.DataType:
        """Returns the type in which Arrow is to read a column, given the first rows' values."""
        is_list = any(isinstance(value, list) for value in samples)
        items = [x for value in samples for x in (value if isinstance(value, list) else [value])]
        found = {type(item) for item in items if item is not None}
        chosen = self._choices.types.get(name)
        if found == {int} and chosen not in ("float32", "float64"):
            # Hashed ids may need all 64 bits, and can still be read as strings.
            is_hash = chosen == "string" and all((item or 0) >= 0 for item in items)
            kind = pa.uint64() if is_hash else pa.int64()
        elif found and found <= {int, WrittenFloat} and chosen != "string":
            kind = pa.float64()
        elif found == {bool}:
            kind = pa.bool_()
        elif found == {str} or (found and chosen and not found & {list, dict}):
            kind = pa.string()
        elif not found:
            named = chosen or type_of_default(self._choices.defaults.get(name)) or "string"
            kind = pa.string() if named == "timestamp" else TYPES[named]
        else:
            examples = {type(item): item for item in items if item is not None}
            held = " and ".join(f"{example!r:.40}" for example in examples.values())
            raise ValueError(
                f"{path}: column {name!r} has values such as {held}, but a column is numbers, "
                "booleans or strings, or flat arrays of them. Give its type in types=, or name the "
                "other columns in columns=."
            )
        return pa.list_(kind) if is_list else kind

    def _parse(self, lines: Lines) -> pa.RecordBatch:
        """Returns a row for each line. An error names the first line that is at fault."""
        try:
            table = self._read(lines)
        except pa.ArrowException:
            table = read_objects(lines, self._schema, self._as_text)
        rows = self._columns.convert(lines.path, table, np.arange(len(lines)), lines.error)
        for name in rows.schema.names:
            if name not in self._choices.types and self._columns.forms[name].kind == "float64":
                _refuse_rounded(lines, name, rows[name])
        return rows

    def _read(self, lines: Lines) -> pa.Table:
        """Has Arrow read the lines. Raises `ArrowInvalid` unless each is one object that fits."""
        # Arrow takes any stream of objects, and some releases crash on a line that is no object.
        if not pc.all(pc.starts_with(pc.ascii_ltrim_whitespace(lines.text), "{")).as_py():
            raise pa.ArrowInvalid("the line is no object")
        content = pa.py_buffer(lines.content())
        table = pyarrow.json.read_json(
            pa.BufferReader(content),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1),
            pyarrow.json.ParseOptions(self._schema, unexpected_field_behavior="ignore"),
        )
        if len(table) != len(lines):
            raise pa.ArrowInvalid("the line is not one object")
        return table.combine_chunks()


def _leaves(row: Mapping[str, Any], outer: _KeyPath = ()) -> Iterator[tuple[_KeyPath, Any]]:
    """Yields each value in nested objects that is no object itself, with the keys to it."""
    for key, value in row.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*outer, key))
        else:
            yield (*outer, key), value


def _nested_schema(path: Location, types: Mapping[_KeyPath, pa.DataType]) -> pa.Schema:
    """Returns the schema of objects that have values of these types at the ends of these keys."""
    by_key: dict[str, dict[_KeyPath, pa.DataType]] = collections.defaultdict(dict)
    for (key, *inner_keys), kind in types.items():
        by_key[key][tuple(inner_keys)] = kind
    fields = {}
    for key, inner in by_key.items():
        if () in inner and len(inner) > 1:
            raise ValueError(
                f"{path}: the field {key!r} is an object in only some rows. Name the other columns "
                "in columns=."
            )
        fields[key] = inner[()] if () in inner else pa.struct(_nested_schema(path, inner))
    return pa.schema(fields)


def _refuse_rounded(lines: Lines, name: str, column: pa.Array) -> None:
    """Raises ValueError if a column that was guessed to be float64 may have rounded a long id."""
    is_list = isinstance(column, pa.ListArray)
    is_large = np.abs(np.asarray(column.flatten() if is_list else column)) >= 2**53
    if is_large.any():
        index = int(np.argmax(is_large))
        raise lines.error(
            column.value_parent_indices()[index].as_py() if is_list else index,
            f"column {name!r} has a number that a float may round. Write ids in quotes, or pass "
            f"types={{{name!r}: 'float64'}}.",
        )
