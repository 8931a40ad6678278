"""Plain text: the words of each line."""

import functools
import unicodedata
from collections.abc import Generator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_sharded_emb.data.lines import MAX_LINE_LENGTH, Lines, lengths, read_lines
from keras_sharded_emb.data.shares import Block, block_of_lines
from keras_sharded_emb.format.locations import Location


def text_blocks(
    path: Location, *, max_words: int | None = None, max_line_length: int = MAX_LINE_LENGTH
) -> Generator[Block, None, None]:
    """Yields one file's non-blank lines in blocks. `read_text` describes the options."""
    if max_words is not None and max_words < 1:
        raise ValueError(f"max_words is {max_words!r}, but must be None or at least 1.")
    parse = functools.partial(_parse, max_words=max_words)
    for lines in read_lines(path, max_line_length, strict=True):
        trimmed = lines.with_text(pc.utf8_trim_whitespace(lines.text))
        block = block_of_lines(trimmed.take(np.flatnonzero(lengths(trimmed.text))), parse)
        yield block._replace(cuts_rows=max_words is not None)


def _parse(lines: Lines, max_words: int | None) -> pa.RecordBatch:
    """Splits each line into a list of words. A line of over `max_words` gives several rows."""
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines.text), "\n")
    # Some systems store an accent apart from its letter, which must not make another word.
    normalized = pa.array([unicodedata.normalize("NFC", joined[0].as_py())])
    rows = pc.utf8_split_whitespace(pc.split_pattern(normalized, "\n").values)
    if max_words is not None:
        offsets = np.asarray(rows.offsets)
        words = rows.values
        position_in_line = np.arange(len(words)) - np.repeat(offsets[:-1], np.diff(offsets))
        cuts = np.append(np.flatnonzero(position_in_line % max_words == 0), len(words))
        rows = pa.ListArray.from_arrays(cuts.astype(np.int32), words)
    return pa.record_batch({"words": rows})
