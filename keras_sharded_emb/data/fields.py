"""Splits delimited lines into fields, by position."""

import csv
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_sharded_emb.data.cells import Cells
from keras_sharded_emb.data.lines import Lines, lengths

# What spreadsheets leave in a row without content.
EMPTY_ROW = ' \t,;"'


def find_separator(sample: Lines, candidates: tuple[str, ...]) -> str:
    """The candidate that the sample uses most; the first of them on a tie."""
    return max(candidates, key="".join(sample.text.to_pylist()).count)


class Fields:
    """The fields of some lines, which need not all have the same number of them."""

    def __init__(self, lines: Lines, separator: str) -> None:
        self.lines = lines
        if len(separator) == 1 and lines.may_contain('"'):
            rows = _split_quoted(lines, separator)
        else:
            rows = pc.split_pattern(lines.text, separator)
        self._text = rows.values
        if lines.may_contain(" "):
            self._text = pc.ascii_trim_whitespace(self._text)
        self._offsets = np.asarray(rows.offsets)
        self.counts = np.diff(self._offsets)

    def to_lists(self) -> list[list[str]]:
        return list(pa.ListArray.from_arrays(self._offsets, self._text).to_pylist())

    def refuse_beyond(self, width: int) -> None:
        """Refuses a line with anything after its first `width` fields."""
        if self.counts.max(initial=0) > width:
            filled = np.concatenate([[0], np.cumsum(lengths(self._text))])
            ends = self._offsets[1:]
            extra = filled[ends] > filled[np.minimum(self._offsets[:-1] + width, ends)]
            if extra.any():
                index = int(np.argmax(extra))
                raise self.lines.error(
                    index, f"the line has {self.counts[index]} fields, but {width} are expected."
                )

    def cells(self, columns: Mapping[str, int]) -> Cells:
        """The named columns, line after line. Fields past the end of a line are empty."""
        names, positions = list(columns), np.array(list(columns.values()), np.int32)
        indices = (self._offsets[:-1, None] + positions).ravel()
        if self.counts.min(initial=positions.max() + 1) > positions.max():
            text = self._text.take(indices)
        else:
            absent = (positions >= self.counts[:, None]).ravel()
            text = self._text.take(pa.array(indices, mask=absent)).fill_null("")

        def error(index: int, complaint: str) -> ValueError:
            row, column = divmod(index, len(names))
            return self.lines.error(row, f"{names[column]} {complaint}")

        return Cells(text, error)


def _split_quoted(lines: Lines, separator: str) -> pa.ListArray:
    rows: list[list[str]] = []
    for index, line in enumerate(lines.text.to_pylist()):
        try:
            # One line at a time, so that an open quote cannot swallow the rows after it.
            rows.extend(csv.reader([line], delimiter=separator, strict=True, skipinitialspace=True))
        except csv.Error as failure:
            cause = f"a quoted field is malformed ({failure}). It must end on its own line."
            raise lines.error(index, cause) from None
    return pa.array(rows, pa.list_(pa.string()))
