"""Joins the lines that a quoted field spreads over, so that each piece of text is one record.

Arrow's reader cannot do this for us. It knows no line numbers, and lets a stray quote swallow the
rows that follow it.
"""

import csv
from collections.abc import Iterable, Iterator

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from keras_sharded_emb.data.lines import LINE_ENDS, Lines, byte_mask, cut_text, find
from keras_sharded_emb.model_inputs.arrow_values import string_buffers

_CURE = 'Write a quote inside quotes as "". If quotes are plain text, give read_csv quotes=False.'


def join_quoted_lines(blocks: Iterable[Lines], delimiter: str, limit: int) -> Iterator[Lines]:
    """Yields blocks of whole records, each with the number of its first line.

    Raises ValueError if a quoted field is malformed, or is still open after `limit` bytes.
    """
    unfinished = None
    for lines in blocks:
        if unfinished:
            text = pa.concat_arrays([unfinished.text, lines.text])
            lines = Lines(lines.path, text, np.append(unfinished.numbers, lines.numbers))
        content, offsets = string_buffers(lines.text)
        starts = np.append(0, _record_ends(lines, delimiter))
        yield Lines(lines.path, cut_text(content, offsets[starts]), lines.numbers[starts[:-1]])
        unfinished = lines[starts[-1] :]
        if len(unfinished.content()) > limit:
            cause = f"a quote opens a field, and none closes it within max_line_length ({limit:,})."
            raise unfinished.error(0, f"{cause} {_CURE}")
    if unfinished:
        raise unfinished.error(0, f"a quote opens a field, and none closes it. {_CURE}")


def _record_ends(lines: Lines, delimiter: str) -> npt.NDArray[np.int64]:
    """Returns, for each whole record among `lines`, how many lines there are up to its end."""
    content, offsets = string_buffers(lines.text)
    quotes = find(content, '"')
    is_edge = byte_mask(f'"{delimiter}{LINE_ENDS}')
    # Before the first byte comes the last, which ends a line.
    opens_fields = is_edge.take(content.take(quotes[::2] - 1)).all()
    closes_fields = is_edge.take(content.take(quotes[1::2] + 1)).all()
    if opens_fields and closes_fields:
        return np.flatnonzero(np.searchsorted(quotes, offsets[1:]) % 2 == 0) + 1
    return _record_ends_by_parsing(lines, delimiter)


def _record_ends_by_parsing(lines: Lines, delimiter: str) -> npt.NDArray[np.int64]:
    """Does the work of `_record_ends` where quotes do not come in pairs, as in `5" disk`."""
    # The reader asks for the added line only if a field is still open.
    reader = csv.reader([*lines.text.to_pylist(), ""], delimiter=delimiter, strict=True)
    ends = [0]
    try:
        while reader.line_num < len(lines):
            next(reader)
            ends.append(reader.line_num)
    except csv.Error as failure:
        if reader.line_num <= len(lines):
            cause = f"a quoted field is malformed ({failure})."
            raise lines.error(ends[-1], f"{cause} {_CURE}") from None
    return np.array(ends[1:], np.int64)
