"""Streams a file of delimited fields as records, and has Arrow's CSV reader split them."""

import csv
import dataclasses
import itertools
import re
from collections.abc import Callable, Generator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from keras_sharded_emb.data.cells import excerpt
from keras_sharded_emb.data.lines import Lines, read_lines
from keras_sharded_emb.data.quoting import join_quoted_lines
from keras_sharded_emb.format.locations import Location

TITLE_CURE = "If the file starts with a title, delete it."
# What spreadsheets leave in a row without content.
EMPTY_ROW = " \t,;"
TOP_LINES = 12

# Arrow takes one character as its delimiter, so this one replaces "::".
_UNIT_SEPARATOR = "\x1f"
_BYTE_ORDER_MARK = "\ufeff"


class WidthError(ValueError):
    """A record has another number of fields than its file."""


@dataclasses.dataclass(frozen=True)
class Dialect:
    """How a file's fields are written.

    Attributes:
        quotes: Whether a field may be in double quotes.
        missing: The words that stand for an empty field.
    """

    delimiter: str
    quotes: bool = True
    missing: Sequence[str] = ()

    def to_lists(self, records: Lines) -> list[list[str]]:
        """Returns the fields of a few records, of any widths, to learn a file's layout from."""
        quote = '"' if self.quotes else None
        try:
            return list(csv.reader(records.to_list(), delimiter=self.delimiter, quotechar=quote))
        except csv.Error as failure:
            raise records.error(0, f"this is no table ({failure}). Check its delimiter.") from None

    def split(self, records: Lines, width: int, positions: Sequence[int]) -> list[pa.StringArray]:
        """Returns the text of the columns at `positions`, with null for an empty field.

        Raises `WidthError` for a record that does not have `width` fields.
        """
        content = pa.py_buffer(records.content())
        # Arrow would drop a first cell's U+FEFF for a byte-order mark, but not after a blank line.
        if records.text[0].as_py().startswith(_BYTE_ORDER_MARK):
            content = pa.py_buffer(b"\n" + content.to_pybytes())
        names = list(map(str, range(width)))
        wanted = [names[position] for position in positions]
        misfits: list[pyarrow.csv.InvalidRow] = []

        def note_misfit(row: pyarrow.csv.InvalidRow) -> str:
            misfits.append(row)
            return "error"

        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(content),
                pyarrow.csv.ReadOptions(
                    column_names=names, use_threads=False, block_size=len(content) + 1
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter,
                    quote_char=self.quotes and '"',
                    invalid_row_handler=note_misfit,
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False,
                    include_columns=wanted,
                    column_types=dict.fromkeys(wanted, pa.string()),
                    null_values=["", *self.missing],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid:
            if not misfits:
                raise
            raise self._width_error(records, misfits[0]) from None
        return [pa.concat_arrays(x.chunks) if x.num_chunks > 1 else x.chunk(0) for x in table]

    def _width_error(self, records: Lines, row: pyarrow.csv.InvalidRow) -> WidthError:
        """Returns the error for one of the `records`, which has too many or too few fields."""
        index = row.number - 1
        cause = (
            f"the line has {row.actual_columns} field(s), but {row.expected_columns} are expected."
        )
        if row.actual_columns > row.expected_columns:
            cure = "Put quotes around a field that holds the delimiter."
        else:
            cure = "Write the missing ones as empty fields, or delete the line if it is no data."
        if records.numbers[index] <= TOP_LINES:
            cure += f" {TITLE_CURE}"
        return WidthError(*records.error(index, f"{cause} {cure}").args)


def likeliest_delimiter(line: str, candidates: str = ",;|") -> str:
    """Returns a tab if the line has one outside quotes, and else its commonest candidate."""
    unquoted = re.sub('"[^"]*"', "x", line)
    # Text is full of commas, but seldom has a tab.
    return "\t" if "\t" in unquoted.strip() else max(candidates, key=unquoted.count)


def read_records(
    path: Location,
    find_delimiter: Callable[[str], str],
    max_line_length: int,
    *,
    quotes: bool = True,
    strict: bool = False,
    known_names: Sequence[str] = (),
) -> Generator[tuple[str, Lines], None, None]:
    """Yields the file's delimiter with each block of its records, blank ones too.

    Args:
        find_delimiter: Takes the first line that is not blank, and returns its delimiter. That is
            a character, "::", or "" for any run of white space.
        strict: Whether bytes that are not UTF-8 are an error.
        known_names: Columns that the user has named. A first line that is one is no title.
    """
    blocks = read_lines(path, max_line_length, strict=strict)
    for first_block in blocks:
        if top := first_block.without_blanks(EMPTY_ROW)[:TOP_LINES]:
            break
    else:
        return
    _refuse_sep_line(top)
    if top.to_list()[0].strip(EMPTY_ROW + '"') not in known_names:
        _refuse_title(top)
    delimiter = find_delimiter(top.to_list()[0])
    blocks = itertools.chain([first_block], blocks)
    if delimiter == "::":
        blocks = map(_replace_colons, blocks)
        delimiter = _UNIT_SEPARATOR
    elif not delimiter:
        blocks = map(_replace_white_space, blocks)
        delimiter = " "
    if quotes:
        blocks = join_quoted_lines(blocks, delimiter, max_line_length)
    for records in blocks:
        yield delimiter, records


def _replace_colons(lines: Lines) -> Lines:
    return lines.with_text(pc.replace_substring(lines.text, "::", _UNIT_SEPARATOR))


def _replace_white_space(lines: Lines) -> Lines:
    """Returns the lines with one space between their fields, and none around them."""
    fields = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines.text))
    return lines.with_text(pc.binary_join_element_wise(pc.binary_join(fields, " "), "\n", ""))


def _refuse_sep_line(top: Lines) -> None:
    """Raises ValueError if a file's first line is a spreadsheet's hint, such as `sep=;`."""
    first = top.to_list()[0]
    if re.match('"?sep=', first, re.IGNORECASE):
        raise top.error(
            0, f"{excerpt(first)} is a sep= line, which only spreadsheets read. Delete it."
        )


def _refuse_title(top: Lines) -> None:
    """Raises ValueError if a file starts with a single field, and goes on as a wider table.

    Any other title gives an error later, since the lines below it do not fit.
    """
    lines = top.to_list()
    delimiters = [re.findall("[\t,;]|::", re.sub('"[^"]*"', "x", line)) for line in lines]
    is_single = [not re.search("[\t,;|]|::", line.strip(EMPTY_ROW)) for line in lines]
    if not is_single[0] or all(is_single[:-1]):
        return
    start = is_single.index(False)
    if delimiters[start] and delimiters[start] == delimiters[start + 1]:
        raise top.error(
            0,
            f"{excerpt(lines[0].strip(EMPTY_ROW))} looks like a title. If it is one, delete what "
            f"is above line {top.numbers[start]}. If it is a CSV header, name it in columns=.",
        )
