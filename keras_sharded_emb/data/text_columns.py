"""Parses the text of a table's columns as their types, which the first rows may have to tell."""

import collections
import dataclasses
import re
from collections.abc import Mapping

import pyarrow as pa

from keras_sharded_emb.data.cells import Cells, cast_if_plain
from keras_sharded_emb.data.columns import TYPES, default_cure, fill_gaps, type_of_default

# Only spellings that no other shares: `007` and `+7` may be other keys than `7`.
_WHOLE = r"(0|-?[1-9][0-9]*)(\.0+)?"
_DECIMAL = r"-?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?"
_TOO_LONG_FOR_A_FLOAT = r"-?[0-9]{16,}(\.0*)?"
ID_NAME = re.compile(r"(?i:(.*[^a-z]|user|item|movie|product)?ids?|user|item)|.*[a-z]I[dD]s?")
_BOOL = "(?i)true|false"
# What programs write where they have no value, and spreadsheets where a formula has failed.
_GAP = r"(?i)n/?a|<na>|-?nan|null|none|\\N|[-?]|[-+]?inf(inity)?|#n/a|#[a-z/0]+[!?]|err:[0-9]+"
# As spreadsheets show numbers: `1,234.5`, `3,5`, `$12`, `(7)`, `40%`.
_STYLED = (
    r"[-+−(]?\p{Sc}?-?(0|[1-9１-９]\p{Nd}*([,.'\p{Zs}]\p{Nd}{3})*|０)([.,．]\p{Nd}+)?"
    r"\p{Zs}?[-)%\p{Sc}]?"
)


@dataclasses.dataclass(frozen=True)
class TextColumn:
    """The parser of one column's text.

    Attributes:
        kind: A key of `TYPES`.
        default: The value of an empty cell, or None if the user gave none.
        is_inferred: The first rows gave the type, so only values that it cannot misread pass.
        had_no_values: The first rows had only gaps, so a later number shows "string" was wrong.
    """

    name: str
    kind: str
    default: object = None
    is_inferred: bool = False
    had_no_values: bool = False

    def parse(self, cells: Cells) -> pa.Array:
        """Returns the cells' values, with the default for empty cells."""
        return self.filled(cells, self.values(cells))

    def values(self, cells: Cells) -> pa.Array:
        """Returns the cells' values, with null for empty cells."""
        if self.is_inferred:
            cells = self._check_inferred_type(cells)
        if self.kind == "string":
            return cells.text
        if self.kind == "int64":
            return cells.integers()
        if self.kind == "bool":
            return cells.booleans()
        if self.kind == "timestamp":
            return cells.microseconds()
        return cells.floats(TYPES[self.kind])

    def filled(self, cells: Cells, values: pa.Array) -> pa.Array:
        """Returns the cells' `values` with the default for each null. Only strings need none."""
        if not values.null_count:
            return values
        if self.default is not None:
            return fill_gaps(values, self.name, self.default)
        if self.kind == "string":
            return values.fill_null("")
        return cells.without_gaps(
            values, f"but the column is {self.kind}. {default_cure(self.name)}"
        )

    def _check_inferred_type(self, cells: Cells) -> Cells:
        """Raises ValueError for a cell that the inferred type could misread.

        Returns the same cells, whose later errors also advise naming the type.
        """
        cells = cells.advising(
            "If it marks a gap, list it in missing=[...], and give the column a value in defaults=."
            f" Otherwise pass types={{{self.name!r}: 'string'}} for text, or 'int64' or "
            "'float32' for numbers."
        )
        if self.kind == "string" and self.had_no_values:
            is_value = cells.trimmed().matches(f"{_DECIMAL}|{_STYLED}|{_BOOL}")
            cells.require(~is_value, "but the first rows have no value to tell the column's type.")
        if self.kind == "int64" and cast_if_plain(cells.text, pa.int64()) is None:
            cells.require(cells.trimmed().matches(_WHOLE), "but the first rows made it int64.")
        if self.kind == "float64" and cast_if_plain(cells.text, pa.float64()) is None:
            is_long = cells.trimmed().matches(_TOO_LONG_FOR_A_FLOAT)
            cells.require(~is_long, "which a float would round.")
        return cells


def parse_columns(
    columns: Mapping[str, TextColumn], cells: Mapping[str, Cells]
) -> dict[str, pa.Array]:
    """Returns the values of each column in `cells`, by name.

    The columns of one type of number are cast in one call, or a wide table would spend its time in
    Python. If any cell needs a closer look, each column is parsed by itself.
    """
    names_by_kind = collections.defaultdict(list)
    for name in cells:
        names_by_kind[columns[name].kind].append(name)
    values = {}
    for kind in ("int64", "float32", "float64"):
        texts = [cells[name].text for name in names_by_kind[kind]]
        numbers = cast_if_plain(pa.concat_arrays(texts), TYPES[kind]) if texts else None
        if numbers is None:
            continue
        start = 0
        for name, text in zip(names_by_kind[kind], texts, strict=True):
            values[name] = columns[name].filled(cells[name], numbers.slice(start, len(text)))
            start += len(text)
    for name in cells:
        if name not in values:
            values[name] = columns[name].parse(cells[name])
    return values


def infer_key_type(text: pa.StringArray, default: object) -> str:
    """Returns "int64" if integers would give all the values' text back, and else "string".

    If all values are null, the type of `default` decides.
    """
    if text.null_count == len(text):
        return type_of_default(default) or "string"
    return "string" if cast_if_plain(text, pa.int64()) is None else "int64"


def infer_column(name: str, sample: Cells, default: object) -> TextColumn:
    """Returns a parser for the column, of the type that loses nothing of the sample.

    `default` is the user's value for an empty cell, or None. Raises ValueError if the sample
    leaves the type unclear.
    """
    cells = sample.trimmed()
    cells = cells.where(cells.text.is_valid())
    kind = _infer_type(name, cells, default)
    may_be_numbers = kind == "string" and type_of_default(default) != "string"
    had_no_values = may_be_numbers and bool(cells.matches(_GAP).all())
    return TextColumn(name, kind, default, is_inferred=True, had_no_values=had_no_values)


def _infer_type(name: str, cells: Cells, default: object) -> str:
    """Returns the key of `TYPES` for the column `name`, given a sample of its non-empty cells.

    Raises ValueError for numbers that are mixed with other text, or written in a local style.
    """
    if cells.matches("-?[0-9]+").all():
        return infer_key_type(cells.text, default)
    is_bool = cells.matches(_BOOL)
    if is_bool.all():
        return "bool"
    is_number = cells.matches(_DECIMAL)
    is_id = ID_NAME.fullmatch(name)
    if is_number.all() and not is_id:
        return "float64"

    as_text = f"types={{{name!r}: 'string'}}"
    is_gap = cells.matches(_GAP)
    for kind, is_value in (("numbers", is_number), ("booleans", is_bool)):
        if is_value.any() and (is_value | is_gap).all():
            cure = f"If it marks a gap, list it in missing=[...]; else pass {as_text}."
            cells.require(~is_gap, f"among {kind}. {cure}")
    is_numeric = is_number | cells.matches(_STYLED)
    # A few odd cells must not turn a column of numbers into text without a word.
    if is_numeric.sum() > (~is_numeric & ~is_gap).sum():
        # Ids may be codes such as `A1B2`, and so may ISBNs, whose leading zeros give them away.
        has_codes = is_id or (cells.matches("0[0-9]+").any() and not cells.matches(r".*\..*").any())
        cells.require(
            (cells.matches(r"\S*[0-9]\S*") if has_codes else is_numeric) & ~is_gap,
            "among numbers. Delete the row if it is one of totals, list the value in "
            f"missing=[...] if it marks a gap, or pass {as_text}.",
        )
    # A column that is named like an id is never float, which could merge ids.
    if is_id:
        cells.refuse_rounded_ids()
        # pandas writes ids as `7.0` when some are missing.
        is_whole = cells.matches(_WHOLE) & ~cells.matches(_TOO_LONG_FOR_A_FLOAT)
        return "int64" if is_whole.all() else "string"
    if is_numeric.all():
        cells.require(
            is_number,
            f"not a plain number such as -1234.5. Pass {as_text} for text, "
            "'float32' for numbers with a decimal comma or a plus sign, or separators= for lists.",
        )
    return "string"
