"""The types that a user can name for a table's columns, and how text becomes each of them."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_sharded_emb.data.cells import ROUNDED_ID, Cells, fits_int64
from keras_sharded_emb.data.lines import lengths

TYPES = {
    "int64": pa.int64(),
    "float32": pa.float32(),
    "float64": pa.float64(),
    "bool": pa.bool_(),
    "string": pa.string(),
    "timestamp": pa.int64(),
}
_PYTHON_TYPES = {bool: "bool", int: "int64", float: "float64", str: "string", bytes: "string"}

# Only spellings that no other shares: `007` and `+7` may be other keys than `7`.
_INTEGER = "0|-?[1-9][0-9]*"
_WHOLE = rf"(?:{_INTEGER})(\.0+)?"
_DECIMAL = r"-?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?"
_TOO_LONG_FOR_A_FLOAT = r"-?[0-9]{16,}(\.0*)?"
_ID_NAME = re.compile(r"(?i:(.*[^a-z]|user|item|movie|product)?ids?|user|item)|.*[a-z]I[dD]s?")
_GAP = r"(?i)#?n/?a|nan|null|none|\\N|[-?]"
# As spreadsheets show numbers: `1,234.5`, `3,5`, `$12`, `(7)`, `40%`.
_STYLED = (
    r"[-+−(]?\p{Sc}?-?(0|[1-9１-９]\p{Nd}*([,.'\p{Zs}]\p{Nd}{3})*|０)([.,．]\p{Nd}+)?"
    r"\p{Zs}?[-)%\p{Sc}]?"
)


@dataclasses.dataclass(frozen=True)
class ColumnChoices:
    """The arguments about columns that `read_csv` and `read_parquet` share."""

    columns: Sequence[str] | None
    types: Mapping[str, str]
    defaults: Mapping[str, Any]

    def names(self) -> list[str]:
        return [*(self.columns or ()), *self.types, *self.defaults]


def choose_columns(
    columns: Sequence[str] | None,
    types: Mapping[str, Any] | None,
    defaults: Mapping[str, Any] | None,
) -> ColumnChoices:
    if columns is not None and (isinstance(columns, str) or not len(columns)):
        raise ValueError(f"columns is {columns!r}, but must be None or a list of column names.")
    kinds = {name: _PYTHON_TYPES.get(kind, kind) for name, kind in by_name("types", types).items()}
    for name, kind in kinds.items():
        if kind not in TYPES:
            raise ValueError(f"types[{name!r}] is {kind!r}, but must be one of {tuple(TYPES)}.")
    picked = None if columns is None else list(dict.fromkeys(columns))
    return ColumnChoices(picked, kinds, by_name("defaults", defaults))


def by_name(argument: str, value: Mapping[str, Any] | None) -> dict[str, Any]:
    if value and not isinstance(value, Mapping):
        raise ValueError(f"{argument} is {value!r}, but must be a dict by column name.")
    return dict(value or {})


def type_of_default(default: Any) -> str | None:
    return _PYTHON_TYPES.get(type(np.asarray(default).item() if np.isscalar(default) else default))


def infer_key_type(text: pa.StringArray, default: Any) -> str:
    """int64 if the numbers would give the text back, and else string."""
    values = [value for value in text.to_pylist() if value]
    if not values:
        return type_of_default(default) or "string"
    exact = all(re.fullmatch(_INTEGER, value) and fits_int64(value) for value in values)
    return "int64" if exact else "string"


def infer_type(name: str, sample: Cells, default: Any) -> str:
    """The type that loses nothing of the sample. An unclear sample is an error."""
    cells = sample.trimmed()
    cells = cells.where(lengths(cells.text) > 0)
    if cells.matches(_INTEGER).all():
        return infer_key_type(cells.text, default)
    is_number, is_gap = cells.matches(_DECIMAL), cells.matches(_GAP)
    if is_number.any() and (is_number | is_gap).all():
        cure = (
            f"If it marks a gap, list it in missing=[...]; else pass types={{{name!r}: 'string'}}."
        )
        cells.require(~is_gap, f"among numbers. {cure}")
    if _ID_NAME.fullmatch(name):
        # pandas writes ids as `7.0` when some are missing.
        whole = cells.matches(_WHOLE) & ~cells.matches(_TOO_LONG_FOR_A_FLOAT)
        return "int64" if whole.all() else "string"
    if is_number.all():
        return "float64"
    # One odd cell must not turn a column of amounts into text without a word.
    has_fractions = (is_number & cells.matches(r".*\..*")).any()
    if (has_fractions and is_number.mean() > 0.5) or (is_number | cells.matches(_STYLED)).all():
        cells.require(
            is_number,
            f"not a plain number such as -1234.5. Pass types={{{name!r}: 'string'}} for text, "
            "'float32' for numbers with a decimal comma or a plus sign, or separators= for lists.",
        )
    return "bool" if cells.matches("(?i)true|false").all() else "string"


@dataclasses.dataclass(frozen=True)
class TextColumn:
    """How a column's text is read. An inferred type takes only what it cannot misread."""

    name: str
    kind: str
    default: Any = None
    is_inferred: bool = False

    def parse(self, cells: Cells) -> pa.Array:
        if self.kind != "string":
            cells = cells.trimmed()
        present = lengths(cells.text) > 0
        if present.all() or (self.kind == "string" and self.default is None):
            return self._values(cells)
        if self.default is None:
            cure = f"Give its value with defaults={{{self.name!r}: ...}}."
            cells.require(present, f"but the column is {self.kind}. {cure}")
        places = pa.array(np.cumsum(present) - 1, mask=~present)
        return self._values(cells.where(present)).take(places).fill_null(self._default())

    def _default(self) -> pa.Scalar:
        try:
            return pa.scalar(self.default).cast(TYPES[self.kind])
        except pa.ArrowException:
            raise ValueError(
                f"defaults[{self.name!r}] is {self.default!r}, but the column is {self.kind}. "
                f"Change the default, or pass types={{{self.name!r}: ...}}."
            ) from None

    def _values(self, cells: Cells) -> pa.Array:
        if self.is_inferred:
            cells = self._unmistakable(cells)
        if self.kind == "string":
            return cells.text
        if self.kind == "int64":
            return pa.array(cells.integers())
        if self.kind == "bool":
            cells.require(cells.matches("(?i)true|false|0|1"), "not true, false, 1 or 0.")
            return pc.cast(cells.text, pa.bool_())
        if self.kind == "timestamp":
            return cells.microseconds()
        return pa.array(cells.floats(kind=TYPES[self.kind]))

    def _unmistakable(self, cells: Cells) -> Cells:
        cells = cells.advising(f"Pass types={{{self.name!r}: 'string'}}, or 'float32' for numbers.")
        if self.kind != "int64" or not cells.matches(_INTEGER).all():
            cells.require(
                ~cells.matches(ROUNDED_ID),
                "which looks like a long id that a spreadsheet has rounded. Export the file again "
                "with the column as text, unless the value is meant.",
            )
            first_rows = f"but the first rows made the column {self.kind}."
            if self.kind == "int64":
                cells.require(cells.matches(_WHOLE), first_rows)
            elif self.kind == "float64":
                cells.require(cells.matches(_DECIMAL), first_rows)
                cells.require(~cells.matches(_TOO_LONG_FOR_A_FLOAT), "which a float would round.")
        return cells
