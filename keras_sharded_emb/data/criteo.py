"""Criteo click logs: a label, 13 integers and 26 hashed categories per line."""

import binascii
import dataclasses
import functools
import re
from collections.abc import Generator

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from keras_sharded_emb.data.cells import NUMBER, Cells, excerpt
from keras_sharded_emb.data.delimited import (
    EMPTY_ROW,
    TITLE_CURE,
    TOP_LINES,
    Dialect,
    WidthError,
    likeliest_delimiter,
    read_records,
)
from keras_sharded_emb.data.lines import LINE_ENDS, MAX_LINE_LENGTH, Lines, allocate, lengths
from keras_sharded_emb.data.shares import Block, block_of_lines
from keras_sharded_emb.format.locations import Location
from keras_sharded_emb.model_inputs.arrow_values import string_buffers

INTEGERS = [f"I{number}" for number in range(1, 14)]
CATEGORIES = [f"C{number}" for number in range(1, 27)]
MISSING_CATEGORY = -1
HASH_DIGITS = 8

_FEATURES = INTEGERS + CATEGORIES
_ROW_NAMES = ("", "id", "index", "unnamed: 0")
_SAMPLE_LINES = 100
# What may come before I1 in a file without a header, the most usual first.
_LEADING_COLUMNS: list[list[str]] = [["label"], [], ["id", "label"], ["", "id", "label"]]
_PATTERNS = {
    "": re.compile(".*"),
    "id": re.compile(".*"),
    "label": re.compile(r"[01](\.0*)?"),
    **dict.fromkeys(INTEGERS, re.compile(f"({NUMBER})?")),
    **dict.fromkeys(CATEGORIES, re.compile(f"([0-9a-fA-F]{{{HASH_DIGITS}}})?")),
}


def criteo_blocks(
    path: Location, *, missing_integer: float = 0.0, max_line_length: int = MAX_LINE_LENGTH
) -> Generator[Block, None, None]:
    """Yields one file's data lines in blocks. `read_criteo` describes the options."""
    find_delimiter = functools.partial(likeliest_delimiter, candidates="\t,;")
    layout = None
    for delimiter, lines in read_records(path, find_delimiter, max_line_length):
        if layout is None:
            sample = lines.without_blanks(EMPTY_ROW)[:_SAMPLE_LINES]
            if not sample:
                continue
            layout = _find_layout(sample, Dialect(delimiter), missing_integer)
            lines = lines.take(np.flatnonzero(lines.numbers > layout.header_line))
        # Without a label, a line of bare separators is an example with every field missing.
        blank = EMPTY_ROW if "label" in layout.columns else " "
        yield block_of_lines(lines.without_blanks(blank), layout.parse)


@dataclasses.dataclass(frozen=True)
class _CriteoLayout:
    """The arrangement of one Criteo file, and the parser of its lines.

    Attributes:
        columns: The name of each field of a line. Fields named "" or "id" are skipped.
        header_line: The header's line number, or 0 if there is no header.
        missing_integer: The value of an empty integer field.
    """

    dialect: Dialect
    columns: list[str]
    header_line: int
    missing_integer: float

    def parse(self, lines: Lines) -> pa.RecordBatch:
        """Returns the columns "integers", "categories" and, if the file has it, "label"."""
        names = [name for name in self.columns if name not in _ROW_NAMES]
        positions = [self.columns.index(name) for name in names]
        try:
            texts = self.dialect.split(lines, len(self.columns), positions)
        except WidthError:
            texts = self.dialect.split(self._at_full_width(lines), len(self.columns), positions)
        text_by_name = dict(zip(names, texts, strict=True))

        def cells(wanted: list[str]) -> Cells:
            """Returns the cells of the named columns, one column after another."""

            def error(index: int, complaint: str) -> ValueError:
                column, row = divmod(index, len(lines))
                return lines.error(row, f"{wanted[column]} {complaint}")

            return Cells(pa.concat_arrays([text_by_name[name] for name in wanted]), error)

        result = {}
        if "label" in names:
            result["label"] = self._labels(cells(["label"]), lines)
        result["integers"] = _by_row(self._integers(cells(INTEGERS)), len(INTEGERS))
        result["categories"] = _by_row(_hashes(cells(CATEGORIES)), len(CATEGORIES))
        return pa.record_batch(result)

    def _at_full_width(self, lines: Lines) -> Lines:
        """Returns the lines with just as many empty fields at their ends as fill the columns."""
        delimiter = self.dialect.delimiter
        text = pc.ascii_rtrim(lines.text, f" {delimiter}{LINE_ENDS}")
        lacking = len(self.columns) - 1 - np.asarray(pc.count_substring(text, delimiter))
        padding = pc.binary_repeat(delimiter, pa.array(lacking.clip(0), pa.int64()))
        return lines.with_text(pc.binary_join_element_wise(text, padding, "\n", ""))

    def _labels(self, cells: Cells, lines: Lines) -> pa.Array:
        """Parses the labels of `lines`, which must be 0 or 1."""
        if not self.header_line and lines.numbers[0] <= TOP_LINES:
            cells = cells.advising(f"If this column is an Id, add a header line. {TITLE_CURE}")
        labels = cells.without_gaps(cells.floats())
        cells.require(np.isin(labels, (0, 1)), "not 0 or 1.")
        return labels

    def _integers(self, cells: Cells) -> npt.NDArray[np.float32]:
        """Parses whole numbers, which may be written `260.0`, as floats."""
        try:
            values = cells.text.cast(pa.int32()).cast(pa.float32(), safe=False)
        except pa.ArrowInvalid:
            values = cells.floats()
            numbers = np.asarray(values.fill_null(0))
            cells.require(numbers == np.rint(numbers), "not a whole number.")
        return np.asarray(values.fill_null(self.missing_integer))


def _hashes(cells: Cells) -> npt.NDArray[np.int64]:
    """Parses cells of eight hexadecimal digits as int64."""
    expected = f"not {HASH_DIGITS} hexadecimal digits."
    sizes = lengths(cells.text)
    is_present = sizes == HASH_DIGITS
    if np.count_nonzero(is_present) + cells.text.null_count < len(sizes):
        cells = cells.trimmed()
        is_present = lengths(cells.text) == HASH_DIGITS
        cells.require(is_present, expected)
    values = allocate(len(sizes), np.int64)
    values.fill(MISSING_CATEGORY)
    try:
        # Arrow stores the strings end to end, so one call decodes them all.
        raw = binascii.unhexlify(string_buffers(cells.text)[0].data)
    except binascii.Error:
        cells.require(cells.matches("[0-9a-fA-F]*"), expected)
        raise
    values[is_present] = np.frombuffer(raw, ">u4")
    return values


def _by_row(values: np.ndarray, width: int) -> pa.FixedSizeListArray:
    """Returns the rows of `width` columns, whose values come one column after another."""
    rows = allocate(len(values), values.dtype)
    rows.reshape(-1, width)[:] = values.reshape(width, -1).T
    return pa.FixedSizeListArray.from_arrays(rows, width)


def _find_layout(sample: Lines, dialect: Dialect, missing_integer: float) -> _CriteoLayout:
    """Works out a file's columns and header from `sample`, its first lines."""
    rows = [[field.strip() for field in row] for row in dialect.to_lists(sample)]
    if {"label", "i1", "c1"} & {field.lower() for field in rows[0]}:
        columns = _columns_from_header(sample, rows[0])
        return _CriteoLayout(dialect, columns, int(sample.numbers[0]), missing_integer)
    return _CriteoLayout(dialect, _columns_from_content(sample, rows), 0, missing_integer)


def _columns_from_header(sample: Lines, header: list[str]) -> list[str]:
    """Returns the standard name of each header field, or "" for a column to skip.

    Raises ValueError if a feature is absent or repeated, or the label may have another name.
    """
    known = {name.lower(): name for name in ["label", *_FEATURES]}
    expected = "The columns are label (optional), I1 to I13 and C1 to C26."
    unknown = [field for field in header if field.lower() not in (*known, *_ROW_NAMES)]
    # Further columns are skipped, unless one of them may be the label under another name.
    if unknown and "label" not in map(str.lower, header):
        raise sample.error(
            0,
            f"the header has an unknown column {excerpt(unknown[0])}, and no label. {expected} "
            f"Rename it if it is the label, and else remove it or use read_csv. {TITLE_CURE}",
        )
    columns = [known.get(field.lower(), "") for field in header]
    for name in known.values():
        if columns.count(name) > 1:
            raise sample.error(0, f"the header has the column {name} more than once.")
        if name not in columns and name != "label":
            raise sample.error(0, f"the header lacks the column {name}. {expected}")
    return columns


def _columns_from_content(sample: Lines, rows: list[list[str]]) -> list[str]:
    """Returns the column names of a file without a header, from `rows`, the sample's fields.

    It goes by where the integers end and the hashes start, since lines may be cut short.
    """
    widest = max(map(len, rows))
    if widest <= len(INTEGERS) + 1:
        raise sample.error(
            0,
            f"the line has {len(rows[0])} field(s), but Criteo logs have a label, 13 integers and "
            f"26 categories, separated by tabs or commas. {TITLE_CURE}",
        )
    candidates = [leading + _FEATURES for leading in _LEADING_COLUMNS]
    penalties = [sum(_mismatch_penalty(row, columns) for row in rows) for columns in candidates]
    best = candidates[penalties.index(min(penalties))]
    if penalties.count(0) > 1 and widest != len(best):
        raise sample.error(
            0,
            "so many fields are empty or cut off that the lines do not show which is the label "
            "and which is I1. Add a header line.",
        )
    return best


def _mismatch_penalty(row: list[str], columns: list[str]) -> int:
    """Returns how badly a line's fields fit these column names: 0 if they all do."""
    pairs = zip(columns, row, strict=False)
    wrong = [name for name, field in pairs if not _PATTERNS[name].fullmatch(field)]
    surplus = [field for field in row[len(columns) :] if field]
    penalty = 2 * (len(wrong) + len(surplus))
    # A wrong label is reported as one, rather than taken for a sign of another layout.
    if "label" in wrong:
        penalty -= 1
    return penalty
