"""The body of the answer to a REST request to predict."""

import base64
import functools
import itertools
import json
from typing import Any

import numpy as np

from keras_sharded_emb.dump.export_format import Field
from keras_sharded_emb.server.examples import Arrays

# Unlike msgspec, this writes -Infinity, which a top-k has in its empty places.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def answer_body(fields: list[Field], outputs: Arrays, in_rows: bool) -> bytes:
    columns = {x.name if x.row_lengths else x.values: _nested(x, outputs) for x in fields}
    if in_rows:
        counts = {len(x) if isinstance(x, list) else None for x in columns.values()}
        if len(counts) > 1 or None in counts:
            raise ValueError(
                'The outputs do not all have one row for each example. Ask with "inputs", in '
                'place of "instances".'
            )
    content: Any = columns
    if len(columns) == 1:
        (content,) = columns.values()
    elif in_rows:
        rows = zip(*columns.values(), strict=True)
        content = [dict(zip(columns, row, strict=True)) for row in rows]
    return _encode({"predictions" if in_rows else "outputs": content}).encode()


def _nested(field: Field, outputs: Arrays) -> Any:
    array = np.asarray(outputs[field.values], object if field.dtype == "string" else None)
    if field.dtype == "string":
        convert = functools.partial(_text, is_binary=field.name.endswith("_bytes"))
        array = np.array([*map(convert, array.flat)], object).reshape(array.shape)
    rows = array.tolist()
    for name in reversed(field.row_lengths):
        bounds = itertools.accumulate(outputs[name].tolist(), initial=0)
        rows = [rows[start:end] for start, end in itertools.pairwise(bounds)]
    return rows


def _text(value: bytes | str, is_binary: bool) -> Any:
    raw = value.encode() if isinstance(value, str) else value
    try:
        return _base64(raw) if is_binary else raw.decode()
    except UnicodeDecodeError:
        return _base64(raw)


def _base64(raw: bytes) -> dict[str, str]:
    return {"b64": base64.b64encode(raw).decode()}
