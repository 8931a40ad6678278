"""LIBSVM files: a label and then `id:value` pairs on each line."""

import dataclasses
from collections.abc import Generator

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from keras_sharded_emb.data.cells import Cells
from keras_sharded_emb.data.lines import MAX_LINE_LENGTH, Lines, read_lines
from keras_sharded_emb.data.shares import Block, block_of_lines
from keras_sharded_emb.format.locations import Location

_KEEP_LABELS = "Pass binary=False to keep labels as they are written."


def libsvm_blocks(
    path: Location,
    *,
    binary: bool = True,
    first_id: int = 0,
    max_line_length: int = MAX_LINE_LENGTH,
) -> Generator[Block, None, None]:
    """Yields one file's data lines in blocks. `read_libsvm` describes the options."""
    if first_id not in (0, 1):
        raise ValueError(f"first_id is {first_id!r}, but must be 0 or 1.")
    parser = _LibsvmParser(binary, first_id)
    for lines in read_lines(path, max_line_length):
        if lines.contains("#"):
            lines = lines.with_text(pc.replace_substring_regex(lines.text, "#.*", "\n"))
        yield block_of_lines(lines.without_blanks(), parser.parse)


@dataclasses.dataclass
class _LibsvmParser:
    """The parser of one LIBSVM file. `read_libsvm` describes `binary` and `first_id`.

    Attributes:
        negative_labels: The labels for "no", 0 or -1, that the file has shown. Several threads
            add to it, and the first holds.
    """

    binary: bool
    first_id: int
    negative_labels: list[float] = dataclasses.field(default_factory=list)

    def parse(self, lines: Lines) -> pa.RecordBatch:
        """Returns the columns "label", "ids" and "values". A `qid:` field is skipped."""
        rows = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines.text))
        words = rows.values
        starts = np.asarray(rows.offsets)[:-1]
        labels = self._labels(_cells(lines, words.take(starts), np.arange(len(lines)), "the label"))

        is_feature = ~np.asarray(pc.starts_with(words, "qid:"))
        is_feature[starts] = False
        row_of = np.asarray(rows.value_parent_indices())[is_feature]
        features = _cells(lines, words.filter(is_feature), row_of, "a feature")
        pairs = pc.split_pattern(features.text, ":")
        features.require(np.asarray(pairs.value_lengths()) == 2, "not id:value.")
        id_cells = _cells(lines, pc.list_element(pairs, 0), row_of, "a feature's id")
        ids = np.asarray(id_cells.without_gaps(id_cells.integers()))
        id_cells.require(ids >= self.first_id, f"but first_id is {self.first_id}.")
        value_cells = _cells(lines, pc.list_element(pairs, 1), row_of, "a feature's value")
        values = value_cells.without_gaps(value_cells.floats())

        offsets = np.searchsorted(row_of, np.arange(len(lines) + 1)).astype(np.int32)
        return pa.record_batch(
            {
                "label": labels,
                "ids": pa.ListArray.from_arrays(offsets, ids - self.first_id),
                "values": pa.ListArray.from_arrays(offsets, values),
            }
        )

    def _labels(self, cells: Cells) -> npt.NDArray[np.float32]:
        """Parses labels. Binary ones become 1 and 0, and a file may not use both 0 and -1."""
        labels = np.asarray(cells.floats())
        if not self.binary:
            return labels
        cells.require(np.isin(labels, (-1, 0, 1)), f"not 1, 0 or -1. {_KEEP_LABELS}")
        positive: npt.NDArray[np.bool_] = labels == 1
        if not positive.all():
            if not self.negative_labels:
                self.negative_labels.append(float(labels[np.argmin(positive)]))
            negative = self.negative_labels[0]
            # A file with both 0 and -1 has three classes, or unlabelled rows.
            cells.require(
                positive | (labels == negative),
                f"but other lines use {negative:g} for no. {_KEEP_LABELS}",
            )
        return positive.astype(np.float32)


def _cells(lines: Lines, text: pa.Array, row_of: npt.NDArray[np.int64], name: str) -> Cells:
    """Returns `text` as cells whose errors call cell i `name` and blame `lines[row_of[i]]`."""
    return Cells(text, lambda index, complaint: lines.error(row_of[index], f"{name} {complaint}"))
