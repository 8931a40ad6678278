"""Turns many pieces of text into numbers at once, and names the first that is not one."""

import binascii
import dataclasses
from collections.abc import Callable

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from keras_sharded_emb.data.lines import lengths

NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"
HASH_DIGITS = 8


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

    def floats(self, *, allow_empty: bool = False) -> npt.NDArray[np.float32]:
        """Finite numbers. An empty cell is 0 where it is allowed."""
        present = (lengths(self.text) > 0) | (not allow_empty)
        text = self.text.filter(present)
        try:
            parsed = pc.cast(text, pa.float32())
        except pa.ArrowInvalid:
            self.require(self._matches(NUMBER) | ~present, "not a number.")
            parsed = pc.cast(pc.ascii_ltrim(text, "+"), pa.float32())
        values = np.zeros(len(present), np.float32)
        values[present] = np.asarray(parsed)
        self.require(np.isfinite(values), "not a finite float32 number.")
        return values

    def integers(self) -> npt.NDArray[np.int64]:
        """Exact int64 values. They never pass through a float, which would merge large ids."""
        text = self.text
        if not np.asarray(pc.ascii_is_decimal(text)).all():
            self.require(self._matches(r"[+-]?[0-9]+(\.0*)?"), "not a whole number.")
            text = pc.replace_substring_regex(text, r"^\+|\.0*$", "")
        try:
            return np.asarray(pc.cast(text, pa.int64()))
        except pa.ArrowInvalid:
            fits = [_fits_int64(value) for value in text.to_pylist()]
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
                self.require(self._matches("[0-9a-fA-F]*"), expected)
                raise
        return values

    def _matches(self, pattern: str) -> npt.NDArray[np.bool_]:
        return np.asarray(pc.match_substring_regex(self.text, f"^(?:{pattern})$"))


def _fits_int64(text: str) -> bool:
    return len(text.lstrip("-0")) < 20 and -(2**63) <= int(text) < 2**63
