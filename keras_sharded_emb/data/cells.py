"""Turns many pieces of text into numbers at once, and names the first that is not one."""

import bisect
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from keras_sharded_emb.model_inputs.arrow_values import string_buffers

NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"
# How a spreadsheet saves a number of twelve digits or more.
ROUNDED_ID = r"[1-9]([.,][0-9]+)?E\+(1[1-9]|[2-9][0-9])"
DECIMAL_COMMA = r"^(-?\d+),(\d\d?|\d{4,})$"

# Takes a value's index and a complaint, and returns an error that names its file, row and column.
ErrorAt = Callable[[int, str], ValueError]

_FLOAT32 = pa.float32()
# From this size on, a float64 may not hold all the digits of a whole number.
_LARGE_FLOAT = 1e15
_AS_ZONED_MICROSECONDS = [
    (r"^([0-9-]{10})$", r"\1T00"),
    (r"(\.[0-9]{6})[0-9]+", r"\1"),
    (r"([T ][0-9:.]+)$", r"\1Z"),
]


def excerpt(text: str) -> str:
    """Returns a user's text for a message: quoted, short, and with invisible characters escaped."""
    return repr(text if len(text) <= 60 else text[:60] + "...")


def first_refused(count: int, attempt: Callable[[int], object]) -> int:
    """Returns the index of the first of `count` items that Arrow refuses. Its errors do not tell.

    `attempt(n)` gives Arrow the first `n` items.
    """

    def fails(index: int) -> bool:
        try:
            attempt(index + 1)
        except pa.ArrowException:
            return True
        return False

    return bisect.bisect_left(range(count - 1), True, key=fails)


def cast_if_plain(text: pa.StringArray, kind: pa.DataType) -> pa.Array | None:
    """Returns Arrow's own reading of the text, or None if any cell needs a closer look.

    Those are the cells that Arrow refuses, integers such as `007` and `0x7`, and floats that are
    not finite or very large.
    """
    try:
        values = text.cast(kind)
    except pa.ArrowInvalid:
        return None
    if values.null_count == len(values):
        return values
    if pa.types.is_floating(kind):
        numbers = np.asarray(values.fill_null(0) if values.null_count else values)
        return values if max(numbers.max(), -numbers.min()) < _LARGE_FLOAT else None
    if pa.types.is_integer(kind):
        content, offsets = string_buffers(text)
        starts = offsets[:-1]
        first_digits = starts + (content.take(starts, mode="clip") == ord("-"))
        is_zero = content.take(first_digits, mode="clip") == ord("0")
        return None if (is_zero & (np.diff(offsets) > 1)).any() else values
    return values


@dataclasses.dataclass(frozen=True)
class Cells:
    """Text fields from a data file, with methods that parse them all at once.

    An empty field is null, and stays null when it is parsed.

    Attributes:
        text: One string for each cell.
        error: `error(index, complaint)` returns a ValueError that says where a cell came from.
    """

    text: pa.StringArray
    error: ErrorAt

    def require(self, good: npt.ArrayLike, expected: str) -> None:
        """Raises ValueError for the first cell that is false in the mask `good`, and not null.

        The message shows the cell, followed by `expected`, such as "not a number."
        """
        if not np.all(good):
            is_bad = ~np.asarray(good) & np.asarray(self.text.is_valid())
            if is_bad.any():
                raise self._refusal(int(np.argmax(is_bad)), expected)

    def without_gaps(self, values: pa.Array, expected: str = "but needs a value.") -> pa.Array:
        """Returns `values`, which were parsed from these cells. Raises if any is null."""
        if values.null_count:
            raise self.error(int(np.argmax(values.is_null())), f"is empty, {expected}")
        return values

    def matches(self, pattern: str) -> npt.NDArray[np.bool_]:
        """Returns a mask of the cells whose whole text matches the regular expression."""
        return np.asarray(pc.match_substring_regex(self.text, f"^(?:{pattern})$").fill_null(False))

    def where(self, mask: npt.ArrayLike) -> "Cells":
        """Returns the cells that are true in `mask`. Errors still name their original lines."""
        indices = np.flatnonzero(mask)
        return Cells(self.text.take(indices), lambda i, cause: self.error(int(indices[i]), cause))

    def advising(self, cure: str) -> "Cells":
        """Returns the same cells, but with the advice `cure` at the end of their error messages."""
        return Cells(self.text, lambda index, complaint: self.error(index, f"{complaint} {cure}"))

    def trimmed(self) -> "Cells":
        """Returns the cells without white space at either end. One without more becomes null."""
        return Cells(blank_to_null(pc.ascii_trim_whitespace(self.text)), self.error)

    def with_decimal_points(self) -> "Cells":
        """Returns the cells with decimal commas replaced, so that `3,5` becomes `3.5`.

        `3,500` could be thousands, so it stays, and is not a number.
        """
        if not (string_buffers(self.text)[0] == ord(",")).any():
            return self
        return Cells(
            pc.replace_substring_regex(self.trimmed().text, DECIMAL_COMMA, r"\1.\2"), self.error
        )

    def floats(self, kind: pa.DataType = _FLOAT32) -> pa.Array:
        """Parses the cells as finite floats of type `kind`."""
        values = cast_if_plain(self.text, kind)
        if values is None:
            cells = self.trimmed()
            values = self._cast(pc.ascii_ltrim(cells.text, "+"), kind, "not a number.")
            is_finite = pc.is_finite(values).fill_null(True)
            cells.require(is_finite, f"not a finite float{kind.bit_width} number.")
        return values

    def integers(self) -> pa.Int64Array:
        """Parses the cells as int64.

        `+7`, `007` and `7.0` are allowed. No value passes through a float, which would merge ids.
        """
        values = cast_if_plain(self.text, pa.int64())
        if values is None:
            cells = self.trimmed()
            cells.refuse_rounded_ids()
            cells.require(cells.matches(r"[+-]?[0-9]+(\.0*)?"), "not a whole number.")
            values = self._cast(cells.digits(), pa.int64(), "which does not fit in int64.")
        return values

    def digits(self) -> pa.StringArray:
        """Returns whole numbers with their leading zeros, but without a plus sign or a `.0`."""
        return pc.replace_substring_regex(self.text, r"^\+|\.0*$", "")

    def booleans(self) -> pa.BooleanArray:
        """Parses `true`, `false`, `1` and `0`, in either case."""
        return self._cast(self.trimmed().text, pa.bool_(), "not true, false, 1 or 0.")

    def microseconds(self) -> pa.Int64Array:
        """Parses ISO 8601 dates and times as microseconds since 1970. The default zone is UTC."""
        # Arrow wants a zone on all or on none, and refuses digits beyond its unit.
        instant = pa.timestamp("us", "UTC")
        for kind in (pa.timestamp("us"), instant):
            if (values := cast_if_plain(self.text, kind)) is not None:
                return values.cast(pa.int64())
        text = self.trimmed().text
        for pattern, replacement in _AS_ZONED_MICROSECONDS:
            text = pc.replace_substring_regex(text, pattern, replacement)
        expected = "not a date or time such as 2024-03-31 or 2024-03-31 23:59:00."
        return self._cast(text, instant, expected).cast(pa.int64())

    def refuse_rounded_ids(self) -> None:
        """Raises ValueError for a cell such as `1.00002E+19`."""
        self.require(
            ~self.matches(ROUNDED_ID),
            "which looks like a long id that a spreadsheet has rounded. Export the file again "
            "with the column as text.",
        )

    def _cast(self, text: pa.StringArray, kind: pa.DataType, expected: str) -> pa.Array:
        """Casts `text`, a tidied form of the cells. An error shows the cell, and `expected`."""
        try:
            return text.cast(kind)
        except pa.ArrowInvalid:
            index = first_refused(len(text), lambda count: text[:count].cast(kind))
            raise self._refusal(index, expected) from None

    def _refusal(self, index: int, expected: str) -> ValueError:
        return self.error(index, f"is {excerpt(self.text[index].as_py())}, {expected}")


def blank_to_null(text: pa.StringArray) -> pa.StringArray:
    """Returns the strings with null in place of each empty one."""
    return pc.if_else(pc.equal(text, ""), None, text)


def join_cells(parts: Sequence[Cells]) -> Cells:
    """Concatenates cells. Errors still name each cell's original file, line and column."""
    starts = np.cumsum([0, *(len(part.text) for part in parts)])

    def error(index: int, complaint: str) -> ValueError:
        part_index = int(np.searchsorted(starts, index, "right")) - 1
        return parts[part_index].error(index - int(starts[part_index]), complaint)

    return Cells(pa.concat_arrays([part.text for part in parts]), error)
