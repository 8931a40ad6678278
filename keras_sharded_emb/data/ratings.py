"""Ratings: a user, an item and a score per line."""

import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_sharded_emb.data.cells import DECIMAL_COMMA, NUMBER, Cells, cast_if_plain, excerpt
from keras_sharded_emb.data.delimited import EMPTY_ROW, TITLE_CURE, Dialect, read_records
from keras_sharded_emb.data.lines import MAX_LINE_LENGTH, Lines
from keras_sharded_emb.data.shares import Block, block_of_lines
from keras_sharded_emb.format.locations import Location

# Which ids are read as strings: both, neither, or one column's.
TextIds = bool | Literal["user", "item"]

# The usual names of each role's column.
_HEADER_NAMES = {
    "user": re.compile("(user|customer|u)(id)?"),
    "item": re.compile("(item|movie|product|book|imdb|i)(id)?"),
    "rating": re.compile("rating|score|stars"),
}
# These count only where a header has none of the names above.
_RARER_NAMES = {
    "user": re.compile("reviewer(id)?"),
    "item": re.compile("isbn|asin|parentasin"),
    "rating": re.compile("bookrating|overall"),
}
_TYPE_SUFFIX = re.compile(r":\w+$")
_SEPARATORS = ("\t", "::", ";", ",", "|")
_ID = pa.int64()
_SAMPLE_LINES = 100
_HIGHEST_USUAL_RATING = 100
_LOWEST_TIMESTAMP = 1e8
_CURE = "Pass columns=(user, item, rating), as header names or as positions from 0."


def ratings_blocks(
    path: Location,
    *,
    columns: Sequence[str | int] | None = None,
    text_ids: TextIds = False,
    max_line_length: int = MAX_LINE_LENGTH,
    padded_ids: "PaddedIds | None" = None,
) -> Generator[Block, None, None]:
    """Yields one file's data lines in blocks. `read_ratings` describes the options.

    `padded_ids` checks that no id is both `007` and `7`. Files that are read together share it.
    """
    if columns is not None and (isinstance(columns, str) or len(columns) != 3):
        raise ValueError(f"columns is {columns!r}. {_CURE}")
    if text_ids not in (False, True, "user", "item"):
        raise ValueError(f'text_ids is {text_ids!r}, but must be True, False, "user" or "item".')
    as_text = tuple(role for role in ("user", "item") if text_ids in (True, role))
    read_file = functools.partial(
        _data_lines, columns=columns, as_text=as_text, max_line_length=max_line_length
    )
    check = functools.partial((padded_ids or PaddedIds([path])).check, read_file)
    for layout, lines in read_file(path):
        yield block_of_lines(lines, functools.partial(layout.parse, check_padded=check))


def _data_lines(
    path: Location,
    columns: Sequence[str | int] | None,
    as_text: tuple[str, ...],
    max_line_length: int,
) -> Iterator[tuple["_RatingsLayout", Lines]]:
    """Yields the file's layout with each block of its lines, less the header and blank lines.

    `as_text` has the roles, of "user" and "item", whose ids are read as strings.
    """
    layout = None
    # Replacing what is not UTF-8 would merge text ids.
    blocks = read_records(path, _find_separator, max_line_length, strict=bool(as_text))
    for delimiter, block in blocks:
        lines = block.without_blanks(EMPTY_ROW + delimiter)
        if lines and layout is None:
            layout = _find_layout(lines[:_SAMPLE_LINES], Dialect(delimiter), columns, as_text)
            lines = lines[1:] if layout.has_header else lines
        if lines and layout is not None:
            yield layout, lines


class PaddedIds:
    """The check that no column which is read as numbers has both `007` and `7`.

    The two may lie in the shares of different ranks. So the rank that meets a leading zero scans
    all the files, once.
    """

    def __init__(self, paths: Sequence[Location]) -> None:
        """Takes all files that are read together, to be scanned if an id has a leading zero."""
        self._paths = paths
        # The columns, of "user" and "item", in which no id has two spellings.
        self._checked: set[str] = set()
        self._lock = threading.Lock()

    def check(
        self, read_file: Callable[[Location], Iterator[tuple["_RatingsLayout", Lines]]], role: str
    ) -> None:
        """Raises ValueError if the files spell one id of `role`, "user" or "item", in two ways.

        Only the first successful call for a role scans the files, with `read_file`.
        """

        def ids() -> Iterator[Cells]:
            for path in self._paths:
                for layout, lines in read_file(path):
                    yield layout.cells(lines)[role]

        with self._lock:
            if role not in self._checked:
                _refuse_two_spellings(role, ids)
                self._checked.add(role)


def _refuse_two_spellings(role: str, ids: Callable[[], Iterator[Cells]]) -> None:
    """Raises ValueError if two of the cells that `ids()` yields spell one number differently."""
    spellings = _distinct(_digits(role, cells).drop_null() for cells in ids())
    numbers = np.asarray(spellings.cast(pa.int64()))
    values, counts = np.unique(numbers, return_counts=True)
    if (counts > 1).any():
        same = spellings.filter(numbers == values[np.argmax(counts > 1)])
        first, second = same[:2].to_pylist()
        for cells in ids():
            cells.require(
                pc.not_equal(_digits(role, cells), second).fill_null(True),
                f"and an earlier one is {excerpt(first)}. As numbers they would be one "
                f"{role}. {_text_cure(role)}",
            )


def _digits(role: str, ids: Cells) -> pa.StringArray:
    """Returns the ids with their leading zeros, but without a plus sign or a final `.0`.

    Raises ValueError unless all are integers. `role` is "user" or "item", for the message.
    """
    ids.advising(_text_cure(role)).integers()
    return ids.trimmed().digits()


def _distinct(parts: Iterable[pa.StringArray]) -> pa.LargeStringArray:
    """Returns the distinct strings of all parts, in order of first appearance.

    Parts are merged as they come, so memory follows the distinct strings and not the total.
    """
    merged = pa.array([], pa.large_string())
    pending = []
    count = 0
    for part in parts:
        pending.append(pc.unique(part).cast(merged.type))
        count += len(pending[-1])
        if count > len(merged):
            merged = pc.unique(pa.chunked_array([merged, *pending]))
            pending = []
            count = 0
    return pc.unique(pa.chunked_array([merged, *pending]))


def _text_cure(role: str) -> str:
    """Returns the advice to read the ids of `role`, "user" or "item", as strings."""
    return f'To read ids as text, pass text_ids="{role}", or text_ids=True for both columns.'


@dataclasses.dataclass(frozen=True)
class _RatingsLayout:
    """The arrangement of one ratings file, and the parser of its lines.

    Attributes:
        width: The number of fields in a line.
        positions: The positions of the user, the item and the rating in a line.
        as_text: The roles, of "user" and "item", whose ids are read as strings.
    """

    dialect: Dialect
    width: int
    positions: list[int]
    has_header: bool
    as_text: tuple[str, ...]

    def parse(self, lines: Lines, check_padded: Callable[[str], None]) -> pa.RecordBatch:
        """Returns the columns "user", "item" and "rating" of some lines.

        It calls `check_padded(role)` for a column of numeric ids that has leading zeros.
        """
        cells = self.cells(lines)
        ratings = cells["rating"]
        if self.dialect.delimiter != ",":
            ratings = ratings.with_decimal_points()
        scores = ratings.without_gaps(ratings.floats())
        is_rating = np.asarray(scores) < _LOWEST_TIMESTAMP
        ratings.require(is_rating, f"which looks like a timestamp. {_CURE}")
        columns = {}
        for role in ("user", "item"):
            ids = cells[role]
            values = ids.trimmed().text if role in self.as_text else cast_if_plain(ids.text, _ID)
            if values is None:
                values = ids.advising(_text_cure(role)).integers()
                if ids.trimmed().matches("[+-]?0[0-9].*").any():
                    check_padded(role)
            columns[role] = ids.without_gaps(values, "but a rating needs both ids.")
        return pa.record_batch({**columns, "rating": scores})

    def cells(self, lines: Lines) -> dict[str, Cells]:
        """Returns the cells of "user", "item" and "rating". Raises for a line of another width."""

        def error(role: str, index: int, complaint: str) -> ValueError:
            return lines.error(index, f"the {role} {complaint}")

        texts = self.dialect.split(lines, self.width, self.positions)
        return {
            role: Cells(text, functools.partial(error, role))
            for role, text in zip(_HEADER_NAMES, texts, strict=True)
        }


def _find_separator(line: str) -> str:
    """Returns the commonest separator that makes three fields of a line, or "" for white space."""
    possible = [separator for separator in _SEPARATORS if line.count(separator) >= 2]
    # Text may hold any number of commas, but hardly a tab or "::".
    if possible and possible[0] in ("\t", "::"):
        return possible[0]
    return max(possible, key=line.count, default="")


def _find_layout(
    sample: Lines, dialect: Dialect, columns: Sequence[str | int] | None, as_text: tuple[str, ...]
) -> _RatingsLayout:
    """Works out a file's columns and header from `sample`, its first lines.

    `columns` is the user's argument to `read_ratings`, and `as_text` has the roles of string ids.
    """
    rows = [[field.strip() for field in row] for row in dialect.to_lists(sample)]
    first = rows[0]
    # Separators at the end of the first line do not make columns.
    width = max((index + 1 for index, field in enumerate(first) if field), default=0)
    if width < 3:
        raise sample.error(
            0,
            f"{excerpt(sample.to_list()[0])} is neither a header nor a user, an item and a "
            f'rating separated by commas, tabs, semicolons, spaces or "::". {TITLE_CURE}',
        )
    has_header = not any(re.fullmatch(f"{NUMBER}|{DECIMAL_COMMA}", field) for field in first)
    if columns is not None:
        positions = [_position(sample, first[:width], column) for column in columns]
    elif has_header:
        positions = [_position_of_role(sample, first, role) for role in _HEADER_NAMES]
    else:
        _refuse_unclear_columns(sample, rows, width)
        positions = [0, 1, 2]
    return _RatingsLayout(dialect, len(first), positions, has_header, as_text)


def _position(sample: Lines, first: list[str], column: str | int) -> int:
    """Returns the position of a column that the user gave by header name or by position.

    `first` has the first line's fields. Raises ValueError unless exactly one is meant.
    """
    for names in (first, _untyped(first)):
        if isinstance(column, str) and names.count(column) == 1:
            return names.index(column)
    if isinstance(column, int) and 0 <= column < len(first):
        return column
    shown = excerpt(", ".join(first))
    raise sample.error(0, f"there is no single column {column!r} among {shown}. {_CURE}")


def _untyped(header: list[str]) -> list[str]:
    """Returns the names without the type suffixes that RecBole writes, as in `user_id:token`."""
    return [_TYPE_SUFFIX.sub("", field) for field in header]


def _position_of_role(sample: Lines, header: list[str], role: str) -> int:
    """Returns the position of the one header field that names "user", "item" or "rating".

    Common synonyms count, such as `movieId`. Raises ValueError if none or several match.
    """

    def find(fields: list[str], pattern: re.Pattern[str]) -> list[int]:
        """Returns the positions of the fields that match, ignoring case and punctuation."""
        names = [re.sub("[^a-z0-9]", "", field.lower()) for field in fields]
        return [index for index, name in enumerate(names) if pattern.fullmatch(name)]

    usual = _HEADER_NAMES[role]
    untyped = _untyped(header)
    found = find(header, usual) or find(untyped, usual) or find(untyped, _RARER_NAMES[role])
    if len(found) != 1:
        shown = excerpt(", ".join(header))
        raise sample.error(
            0, f"the header {shown} does not say which column is the {role}. {_CURE} {TITLE_CURE}"
        )
    return found[0]


def _refuse_unclear_columns(sample: Lines, rows: list[list[str]], width: int) -> None:
    """Raises unless a headerless file's columns look like user, item, rating and perhaps time.

    A row number in front would shift every column, and each would still parse. The sign of that
    is a fourth column of small numbers.
    """
    fourth = [field for row in rows for field in row[3:width]]
    numbers = [float(field) for field in fourth if re.fullmatch(NUMBER, field)]
    if width > 4 or 0 < max(numbers, default=0) <= _HIGHEST_USUAL_RATING:
        raise sample.error(
            0,
            f"the file has no header, and its {width} columns do not look like user, item, rating "
            f"and timestamp. {_CURE}",
        )
