"""Turns many pieces of text into numbers at once, and names the first that is not one."""

import binascii
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from keras_sharded_emb.data.lines import lengths

NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"
# How a spreadsheet saves a number of twelve digits or more.
ROUNDED_ID = r"[1-9]([.,][0-9]+)?E\+(1[1-9]|[2-9][0-9])"
DECIMAL_COMMA = r"^(-?\d+),(\d\d?|\d{4,})$"
HASH_DIGITS = 8

_FLOAT32 = pa.float32()
_INSTANT = pa.timestamp("us", "UTC")
_AS_ZONED_MICROSECONDS = [
    (r"^([0-9-]{10})$", r"\1T00"),
    (r"(\.[0-9]{6})[0-9]+", r"\1"),
    (r"([T ][0-9:.]+)$", r"\1Z"),
]


def excerpt(text: str) -> str:
    """Shows a user's text in a message: short, and with invisible characters spelled out."""
    return repr(text if len(text) <= 60 else text[:60] + "...")


@dataclasses.dataclass(frozen=True)
class Cells:
    """Pieces of lines. `error(index, complaint)` says where a piece came from."""

    text: pa.StringArray
    error: Callable[[int, str], ValueError]

    def require(self, good: npt.ArrayLike, expected: str) -> None:
        """Raises an error about the first cell that is not `good`."""
        mask = np.asarray(good)
        if not mask.all():
            index = int(np.argmin(mask))
            value = self.text[index].as_py()
            raise self.error(index, f"is {excerpt(value) if value else 'empty'}, {expected}")

    def where(self, mask: npt.NDArray[np.bool_]) -> "Cells":
        places = np.flatnonzero(mask)
        return Cells(self.text.take(places), lambda at, cause: self.error(int(places[at]), cause))

    def trimmed(self) -> "Cells":
        return Cells(pc.ascii_trim_whitespace(self.text), self.error)

    def with_decimal_points(self) -> "Cells":
        """`3,5` becomes `3.5`. `3,500` could be thousands, so it stays, and is not a number."""
        return Cells(pc.replace_substring_regex(self.text, DECIMAL_COMMA, r"\1.\2"), self.error)

    def advising(self, cure: str) -> "Cells":
        """The same cells, whose errors end with a cure."""
        return Cells(self.text, lambda index, complaint: self.error(index, f"{complaint} {cure}"))

    def floats(
        self, *, allow_empty: bool = False, kind: pa.DataType = _FLOAT32
    ) -> npt.NDArray[Any]:
        """Finite numbers. An empty cell is 0 where it is allowed."""
        present = (lengths(self.text) > 0) | (not allow_empty)
        text = self.text.filter(present)
        try:
            parsed = np.asarray(pc.cast(text, kind))
        except pa.ArrowInvalid:
            self.require(self.matches(NUMBER) | ~present, "not a number.")
            parsed = np.asarray(pc.cast(pc.ascii_ltrim(text, "+"), kind))
        values = np.zeros(len(present), parsed.dtype)
        values[present] = parsed
        self.require(np.isfinite(values), f"not a finite {values.dtype} number.")
        return values

    def microseconds(self) -> pa.Int64Array:
        """ISO 8601 dates and times, since 1970. One without a zone is in UTC."""
        # Arrow wants a zone on all or on none, and refuses digits beyond its unit.
        text = self.text
        for pattern, replacement in _AS_ZONED_MICROSECONDS:
            text = pc.replace_substring_regex(text, pattern, replacement)
        try:
            return pc.cast(text, _INSTANT).cast(pa.int64())
        except pa.ArrowInvalid:
            good = [_is_instant(value) for value in text]
            self.require(good, "not a date or time such as 2024-03-31 or 2024-03-31 23:59:00.")
            raise

    def integers(self) -> npt.NDArray[np.int64]:
        """Exact int64 values. They never pass through a float, which would merge large ids."""
        text = self.text
        if not np.asarray(pc.ascii_is_decimal(text)).all():
            whole = self.matches(r"[+-]?[0-9]+(\.0*)?")
            if not whole.all() and self.matches(ROUNDED_ID)[np.argmin(whole)]:
                self.require(whole, "a number that a spreadsheet has rounded. Export it again.")
            self.require(whole, "not a whole number.")
            text = pc.replace_substring_regex(text, r"^\+|\.0*$", "")
        try:
            return np.asarray(pc.cast(text, pa.int64()))
        except pa.ArrowInvalid:
            fits = [fits_int64(value) for value in text.to_pylist()]
            self.require(fits, "which does not fit in int64.")
            raise

    def hashes(self, empty: int) -> npt.NDArray[np.int64]:
        """The values of eight hexadecimal digits each."""
        expected = f"not {HASH_DIGITS} hexadecimal digits."
        sizes = lengths(self.text)
        present = sizes > 0
        self.require(~present | (sizes == HASH_DIGITS), expected)
        values = np.full(len(sizes), empty, np.int64)
        if present.any():
            # Arrow stores the strings end to end, so one call decodes them all.
            _, offsets, content = self.text.buffers()
            start = int(np.frombuffer(offsets, np.int32)[self.text.offset])
            digits = content.slice(start, np.count_nonzero(present) * HASH_DIGITS)
            try:
                values[present] = np.frombuffer(binascii.unhexlify(digits), ">u4")
            except binascii.Error:
                self.require(self.matches("[0-9a-fA-F]*"), expected)
                raise
        return values

    def matches(self, pattern: str) -> npt.NDArray[np.bool_]:
        return np.asarray(pc.match_substring_regex(self.text, f"^(?:{pattern})$"))


def join_cells(parts: Sequence[Cells]) -> Cells:
    starts = np.cumsum([0, *(len(part.text) for part in parts)])

    def error(index: int, complaint: str) -> ValueError:
        place = int(np.searchsorted(starts, index, "right")) - 1
        return parts[place].error(index - int(starts[place]), complaint)

    return Cells(pa.concat_arrays([part.text for part in parts]), error)


def _is_instant(text: pa.StringScalar) -> bool:
    try:
        text.cast(_INSTANT)
    except pa.ArrowInvalid:
        return False
    return True


def fits_int64(text: str) -> bool:
    return len(text.lstrip("-0")) < 20 and -(2**63) <= int(text) < 2**63
