"""Ratings: a user, an item and a score per line."""

import dataclasses
import re
from collections.abc import Generator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_sharded_emb.data.cells import NUMBER, Cells, excerpt
from keras_sharded_emb.data.fields import EMPTY_ROW, Fields, find_separator
from keras_sharded_emb.data.lines import MAX_LINE_LENGTH, Lines, read_lines
from keras_sharded_emb.data.rows import Block, block_of_lines

_HEADER_NAMES = {
    "user": re.compile("(user|customer|u)(id)?"),
    "item": re.compile("(item|movie|product|book|imdb|i)(id)?"),
    "rating": re.compile("rating|score|stars"),
}
_SAMPLE_LINES = 100
_HIGHEST_USUAL_RATING = 100
_LOWEST_TIMESTAMP = 1e8
_CURE = "Pass columns=(user, item, rating), as header names or as positions from 0."


def ratings_blocks(
    path: Path,
    *,
    columns: Sequence[str | int] | None = None,
    max_line_length: int = MAX_LINE_LENGTH,
) -> Generator[Block, None, None]:
    if columns is not None and (isinstance(columns, str) or len(columns) != 3):
        raise ValueError(f"columns is {columns!r}. {_CURE}")
    layout = None
    for block in read_lines(path, max_line_length):
        lines = block.without_blanks(EMPTY_ROW)
        if lines:
            layout = layout or _find_layout(lines.head(_SAMPLE_LINES), columns)
            yield block_of_lines(lines.after(layout.header_line), layout.parse)


@dataclasses.dataclass(frozen=True)
class _RatingsLayout:
    separator: str
    width: int
    positions: list[int]
    header_line: int

    def parse(self, lines: Lines) -> pa.RecordBatch:
        fields = Fields(lines, self.separator)
        fields.refuse_beyond(self.width)
        short = np.flatnonzero(fields.counts < self.width)
        if len(short):
            count = fields.counts[short[0]]
            raise lines.error(
                short[0], f"the line has {count} field(s), but {self.width} are expected."
            )
        users, items, ratings = (
            fields.cells({f"the {role}": position})
            for role, position in zip(_HEADER_NAMES, self.positions, strict=True)
        )
        if self.separator != "," and lines.may_contain(","):
            # "3,5" has a decimal comma. "3,500" could be thousands, so it stays an error.
            text = pc.replace_substring_regex(ratings.text, r"^(-?\d+),(\d\d?)$", r"\1.\2")
            ratings = Cells(text, ratings.error)
        scores = ratings.floats()
        ratings.require(scores < _LOWEST_TIMESTAMP, f"which looks like a timestamp. {_CURE}")
        return pa.record_batch(
            {"user": users.integers(), "item": items.integers(), "rating": scores}
        )


def _find_layout(sample: Lines, columns: Sequence[str | int] | None) -> _RatingsLayout:
    separator = find_separator(sample, ("\t", "::", ";", ",", "|"))
    rows = Fields(sample, separator).to_lists()
    first = rows[0]
    # Separators at the end of the first line do not make columns.
    width = max((index + 1 for index, field in enumerate(first) if field), default=0)
    if width < 3:
        raise sample.error(
            0,
            f"{excerpt(sample.text[0].as_py())} is neither a header nor a user, an item and a "
            'rating separated by commas, tabs, semicolons or "::".',
        )
    has_header = not any(re.fullmatch(NUMBER, field) for field in first)
    if columns is not None:
        positions = [_position(sample, first[:width], column) for column in columns]
    elif has_header:
        positions = [_position_of_role(sample, first, role) for role in _HEADER_NAMES]
    else:
        _refuse_unclear_columns(sample, rows, width)
        positions = [0, 1, 2]
    return _RatingsLayout(separator, width, positions, int(sample.numbers[0]) if has_header else 0)


def _position(sample: Lines, first: list[str], column: str | int) -> int:
    if isinstance(column, str) and first.count(column) == 1:
        return first.index(column)
    if isinstance(column, int) and 0 <= column < len(first):
        return column
    shown = excerpt(", ".join(first))
    raise sample.error(0, f"there is no single column {column!r} among {shown}. {_CURE}")


def _position_of_role(sample: Lines, header: list[str], role: str) -> int:
    names = [re.sub("[^a-z0-9]", "", field.lower()) for field in header]
    found = [index for index, name in enumerate(names) if _HEADER_NAMES[role].fullmatch(name)]
    if len(found) != 1:
        shown = excerpt(", ".join(header))
        raise sample.error(
            0, f"the header {shown} does not say which column is the {role}. {_CURE}"
        )
    return found[0]


def _refuse_unclear_columns(sample: Lines, rows: list[list[str]], width: int) -> None:
    """A row number in front would shift every column, and each would still parse."""
    fourth = [field for row in rows for field in row[3:width]]
    numbers = [float(field) for field in fourth if re.fullmatch(NUMBER, field)]
    if width > 4 or 0 < max(numbers, default=0) <= _HIGHEST_USUAL_RATING:
        raise sample.error(
            0,
            f"the file has no header, and its {width} columns do not look like user, item, rating "
            f"and timestamp. {_CURE}",
        )
