"""JSON Lines through Python's `json`: the first rows, and any block that Arrow's reader refuses.

Arrow takes one kind of value for a column, and may refuse NaN even in a column that is not read.
"""

import json
from collections.abc import Collection
from typing import Any

import pyarrow as pa

from keras_sharded_emb.data.cells import excerpt
from keras_sharded_emb.data.lines import Lines

_ONE_OBJECT_CURE = "Write one whole object on each line."
_INT64 = range(-(2**63), 2**63)


class WrittenFloat(float):
    """A number with a point or an exponent, which remembers its digits."""

    def __init__(self, text: str) -> None:
        self.text = text


_DECODER = json.JSONDecoder(parse_float=WrittenFloat, parse_constant=WrittenFloat)


def parse_object(lines: Lines, index: int, line: str) -> dict[str, Any]:
    """Parses `line`, the one at `index`. Raises ValueError unless it is a JSON object."""
    try:
        row = _DECODER.decode(line)
    except (ValueError, RecursionError) as failure:
        cause = getattr(failure, "msg", failure)
        raise lines.error(
            index, f"{excerpt(line)} is not JSON ({cause}). {_ONE_OBJECT_CURE}"
        ) from None
    if not isinstance(row, dict):
        raise lines.error(index, f"{excerpt(line)} is no JSON object. {_ONE_OBJECT_CURE}")
    return row


def read_objects(lines: Lines, schema: pa.Schema, as_text: Collection[str]) -> pa.Table:
    """Returns the lines' fields in `schema`. Raises ValueError for the first that does not fit.

    The columns `as_text` take values of any kind, and give them as strings, with all their digits.
    """
    row_type = pa.struct(schema)
    rows = []
    for index, line in enumerate(lines.to_list()):
        row = parse_object(lines, index, line)
        try:
            rows.append(_fitted(row, row_type, "", as_text))
        except ValueError as misfit:
            raise lines.error(index, str(misfit)) from None
    return pa.Table.from_pylist(rows, pa.schema(_with_text(row_type, "", as_text)))


def _with_text(kind: pa.DataType, name: str, as_text: Collection[str]) -> pa.DataType:
    """Returns the type of the column `name`, with strings for the values of those `as_text`."""
    if pa.types.is_struct(kind):
        return pa.struct({x.name: _with_text(x.type, _inner(name, x.name), as_text) for x in kind})
    if pa.types.is_list(kind):
        return pa.list_(_with_text(kind.value_type, name, as_text))
    return pa.string() if name in as_text else kind


def _fitted(value: Any, kind: pa.DataType, name: str, as_text: Collection[str]) -> Any:
    """Returns a value of the column `name` for Arrow, or raises ValueError if it does not fit."""
    if value is None:
        return None
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {
            x.name: _fitted(value.get(x.name), x.type, _inner(name, x.name), as_text) for x in kind
        }
    if isinstance(value, list) and pa.types.is_list(kind):
        return [_fitted(item, kind.value_type, name, as_text) for item in value]
    misfit = f"a value does not fit the type that the first rows gave column {name!r}"
    if isinstance(value, dict | list) or pa.types.is_nested(kind):
        raise ValueError(
            f"{misfit}: it is {value!r:.40}. Make the column single values, arrays or objects "
            "from the first row on, or leave it out of columns=."
        )
    if isinstance(value, str) and (name in as_text or kind == pa.string()):
        return _valid_text(value, name)
    if name in as_text:
        return value.text if isinstance(value, WrittenFloat) else json.dumps(value)
    if isinstance(value, bool):
        if kind == pa.bool_():
            return value
    elif isinstance(value, int) and value in _INT64 and kind in (pa.int64(), pa.float64()):
        return value if kind == pa.int64() else float(value)
    elif isinstance(value, float) and kind == pa.float64():
        return value
    raise ValueError(
        f"{misfit}: it is {value!r:.40}. Pass types= with 'float64' for fractions or 'string' for "
        "long ids and words, or leave the column out of columns=."
    )


def _valid_text(value: str, name: str) -> str:
    """Returns the string, or raises ValueError if it has half of a surrogate pair."""
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(
            f"column {name!r} has half a character in {value!a:.40}, as text has that was cut "
            "short. Mend it, or leave the column out of columns=."
        ) from None
    return value


def _inner(outer: str, key: str) -> str:
    return f"{outer}.{key}" if outer else key
