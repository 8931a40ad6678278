"""CSV and TSV tables with any columns."""

import dataclasses
import functools
import re
from collections.abc import Generator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_sharded_emb.data.cells import NUMBER, Cells, blank_to_null, excerpt, join_cells
from keras_sharded_emb.data.columns import ColumnChoices
from keras_sharded_emb.data.delimited import (
    TITLE_CURE,
    Dialect,
    likeliest_delimiter,
    read_records,
)
from keras_sharded_emb.data.folders import TableListing
from keras_sharded_emb.data.lines import MAX_LINE_LENGTH, Lines, lengths
from keras_sharded_emb.data.shares import Block, block_of_lines, first_rows
from keras_sharded_emb.data.text_columns import TextColumn, infer_column, parse_columns
from keras_sharded_emb.format.locations import Location

_FLOATS = ("float32", "float64")
_PRINTED_LIST = r"\[ *([-0-9'\"][^\]]*)?\]"


@dataclasses.dataclass(frozen=True)
class CsvOptions:
    """The arguments of `read_csv` that say how the files are written."""

    names: Sequence[str] | None = None
    separators: Mapping[str, str] = dataclasses.field(default_factory=dict)
    delimiter: str | None = None
    quotes: bool = True
    missing: Sequence[str] = ()
    max_line_length: int = MAX_LINE_LENGTH

    def __post_init__(self) -> None:
        if self.names is not None and not (_are_words(self.names) and len(self.names)):
            raise ValueError(f"names is {self.names!r}, but must be a list of column names.")
        for name, separator in self.separators.items():
            if not isinstance(separator, str) or not separator:
                raise ValueError(
                    f"separators[{name!r}] is {separator!r}, but must be text such as '|'."
                )
        if self.delimiter is not None and not re.fullmatch("[\x01-\t !#-~]", str(self.delimiter)):
            raise ValueError(
                f"delimiter is {self.delimiter!r}, but must be one ASCII character, such as ','."
            )
        if not _are_words(self.missing):
            raise ValueError(f"missing is {self.missing!r}, but must be a list such as ['NA'].")


@dataclasses.dataclass(frozen=True)
class _CsvLayout:
    """The arrangement of one CSV file.

    Attributes:
        first: The file's first record.
        names: The name of each field, "" if it has none.
        has_header: Whether the first record is a header.
        is_padded: Whether a space follows each delimiter, as in `a, b, c`.
        skippable: How many of the first fields may have values but no name. They are those that
            `names=` covers, or the index that pandas and R write.
    """

    first: Lines
    names: list[str]
    dialect: Dialect
    has_header: bool
    is_padded: bool
    skippable: int

    def cells(self, records: Lines, wanted: Sequence[str]) -> dict[str, Cells]:
        """Splits data records, and returns the cells of each `wanted` column that the file has.

        Raises ValueError if the header comes again, or a field that has no name has a value.
        """

        def error(name: str, index: int, complaint: str) -> ValueError:
            return records.error(index, f"column {name!r} {complaint}")

        if self.has_header and len(self.names) > 1:
            self._refuse_second_header(records)
        positions = {name: position for position, name in enumerate(self.names)}
        names = [name for name in wanted if name in positions]
        unnamed = [i for i in range(self.skippable, len(self.names)) if not self.names[i]]
        chosen = [positions[name] for name in names] + unnamed
        texts = self.dialect.split(records, len(self.names), chosen or [0])
        if self.is_padded:
            texts = [blank_to_null(pc.ascii_ltrim(text, " ")) for text in texts]
        for position, text in zip(unnamed, texts[len(names) :], strict=False):
            if text.null_count < len(text):
                cause = f"field {position + 1} has a value, but no name. Name it."
                raise records.error(int(np.argmax(text.is_valid())), f"{cause} {TITLE_CURE}")
        return {
            name: Cells(text, functools.partial(error, name))
            for name, text in zip(names, texts, strict=False)
        }

    def _refuse_second_header(self, records: Lines) -> None:
        header = self.first.text[0].as_py()
        # A second file's byte-order mark comes along when files are joined.
        for line in (header, "\ufeff" + header):
            index = pc.index(records.text, line).as_py()
            if index >= 0:
                raise records.error(index, "the header comes again, as in joined files. Delete it.")


class CsvTable:
    """The parser of one table's CSV files.

    It fixes the columns and their types from the first rows, which every rank reads alike.
    """

    def __init__(self, listing: TableListing, choices: ColumnChoices, options: CsvOptions) -> None:
        """Reads the first rows, and makes a parser for each column that is to be read."""
        self._listing = listing
        self._choices = choices
        self._options = options
        self._mentioned = [*choices.names(), *options.separators]
        sample = first_rows(listing.paths, self._records)
        first_layout, _ = sample[0]
        known = list(dict.fromkeys([*filter(None, first_layout.names), *listing.folder_names()]))
        for name in self._mentioned:
            if name not in known:
                cause = f"there is no column {name!r}. The file has {known}."
                cure = f"If it has no header, give all its columns in names=. {TITLE_CURE}"
                raise first_layout.first.error(0, f"{cause} {cure}")
        names = choices.columns or known
        blocks = [layout.cells(records, names) for layout, records in sample]
        self._columns = {
            name: self._column(name, [block[name] for block in blocks if name in block])
            for name in names
        }

    def blocks(self, path: Location) -> Generator[Block, None, None]:
        """Yields one file's data records in blocks, after checking its header."""
        for index, (layout, records) in enumerate(self._records(path)):
            if index == 0:
                self._check_names(layout)
            yield block_of_lines(records, functools.partial(self._parse, layout))

    def _records(self, path: Location) -> Generator[tuple[_CsvLayout, Lines], None, None]:
        """Yields the file's layout with each block of its data records."""
        options = self._options
        # What separates a cell's values is less likely to separate the cells.
        candidates = "".join(x for x in ",;|" if x not in options.separators.values())
        blocks = read_records(
            path,
            lambda line: options.delimiter or _delimiter_of(line, candidates),
            options.max_line_length,
            quotes=options.quotes,
            strict=True,
            known_names=self._mentioned,
        )
        layout = None
        for delimiter, block in blocks:
            # Spreadsheets leave rows of bare delimiters.
            records = block.without_blanks(" \t" + delimiter)
            if records and layout is None:
                dialect = Dialect(delimiter, options.quotes, options.missing)
                layout = self._layout(records[:1], dialect)
                records = records[1:] if layout.has_header else records
            if records and layout is not None:
                yield layout, records

    def _layout(self, first: Lines, dialect: Dialect) -> _CsvLayout:
        """Returns a file's layout. Raises if a header looks like data, or data like a header."""
        (written,) = dialect.to_lists(first)
        fields = [field.strip() for field in written]
        is_padded = len(written) > 1 and all(field.startswith(" ") for field in written[1:])
        if self._options.names is not None:
            names = list(self._options.names)
            if fields[: len(names)] == names:
                raise first.error(0, "the file has a header. Leave names= out.")
            # Some programs end each line with a delimiter.
            if fields[len(names) :] == [""]:
                names.append("")
            return _CsvLayout(first, names, dialect, False, is_padded, len(self._options.names))
        numbers = [field for field in fields if re.fullmatch(NUMBER, field)]
        if numbers and not self._mentioned:
            raise first.error(
                0,
                f"the first line has the number {excerpt(numbers[0])}, so it looks like data. Pass "
                "names=, or, if this is the header, name the columns to read in columns=.",
            )
        return _CsvLayout(first, fields, dialect, True, is_padded, 1)

    def _check_names(self, layout: _CsvLayout) -> None:
        """Raises if a file repeats a column that is read, or adds one to the first file's.

        An added column is allowed if the user has named the columns to read.
        """
        for name in filter(None, layout.names):
            if name not in self._columns and self._choices.columns is None:
                cause = f"the header has a column {name!r}, which the first file lacks."
                raise layout.first.error(0, f"{cause} Name the columns to read in columns=.")
            if name in self._columns and layout.names.count(name) > 1:
                cause = f"the file has the column {name!r} more than once."
                raise layout.first.error(0, f"{cause} Rename one, or leave it out of columns=.")

    def _column(self, name: str, sample: list[Cells]) -> TextColumn:
        """Returns a column's parser, of the user's type or else of one inferred from `sample`.

        A column that only the folders' names give has an empty sample.
        """
        default = self._choices.defaults.get(name)
        kind = self._choices.types.get(name)
        if not sample:
            return TextColumn(name, self._listing.folder_type(name, self._choices), default)
        cells = join_cells(sample)
        if name in self._options.separators:
            cells.require(
                ~cells.matches(_PRINTED_LIST),
                "a list as Python prints it. Join the values before saving, as with '|'.join, or "
                "save the table as Parquet.",
            )
            cells, _ = _split_lists(cells, self._options.separators[name])
        return TextColumn(name, kind, default) if kind else infer_column(name, cells, default)

    def _parse(self, layout: _CsvLayout, records: Lines) -> pa.RecordBatch:
        """Parses records. A column that the file lacks takes its folder's value or its default."""
        cells = layout.cells(records, list(self._columns))
        offsets = {}
        for name, separator in self._options.separators.items():
            offsets[name] = np.arange(len(records) + 1)
            if name in cells:
                cells[name], offsets[name] = _split_lists(cells[name], separator)
        for name in cells:
            if layout.dialect.delimiter != "," and self._choices.types.get(name) in _FLOATS:
                cells[name] = cells[name].with_decimal_points()
        parsed = parse_columns(self._columns, cells)
        result = {}
        for name, column in self._columns.items():
            values = parsed.get(name)
            if values is None:
                value = self._listing.constant(records.path, name, column.kind, self._choices)
                values = pa.repeat(value[0], len(records))
            if name in offsets:
                values = pa.ListArray.from_arrays(offsets[name].astype(np.int32), values)
            result[name] = values
        return pa.record_batch(result)


def _delimiter_of(line: str, preferred: str) -> str:
    """Returns the likeliest delimiter of a line, which is one of `preferred` if it has any."""
    has_preferred = any(candidate in line for candidate in preferred)
    return likeliest_delimiter(line, preferred) if has_preferred else likeliest_delimiter(line)


def _split_lists(cells: Cells, separator: str) -> tuple[Cells, np.ndarray]:
    """Splits cells at a separator, and returns the values and each cell's offset among them."""
    lists = pc.split_pattern(cells.text, separator)
    offsets = np.asarray(lists.offsets)

    def error(index: int, complaint: str) -> ValueError:
        return cells.error(int(np.searchsorted(offsets, index, "right")) - 1, complaint)

    values = Cells(blank_to_null(lists.values), error)
    if separator != " ":
        return values, offsets
    # A run of spaces separates once.
    is_kept = lengths(lists.values) > 0
    return values.where(is_kept), np.append(0, is_kept.cumsum())[offsets]


def _are_words(values: Sequence[str]) -> bool:
    return not isinstance(values, str) and all(isinstance(value, str) for value in values)
