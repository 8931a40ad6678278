"""Reads a table's pieces as they are stored, from end to end or in one part for each rank."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from keras_sharded_emb.format.dump import arrays
from keras_sharded_emb.format.dump.errors import DumpError
from keras_sharded_emb.format.dump.manifest import (
    HEADER_BYTES,
    File,
    Piece,
    StoredTable,
    little_endian,
)
from keras_sharded_emb.format.dump.part_checksums import PartChecksums
from keras_sharded_emb.format.dump.paths import CURE, SavePath
from keras_sharded_emb.format.dump.table_reader import check_string_places
from keras_sharded_emb.format.specs.string_keys import STRING_KEY_COLUMN, cut_strings

# Some ids, and their values in each column.
Rows = tuple[np.ndarray, dict[str, np.ndarray]]
# A part may be this much longer or shorter at each end, if it then ends with a piece.
SLACK = 1 / 8


class PartReader:
    """Streams one table's pieces. It reads each byte of its part once, and no other.

    Attributes:
        checksums: Checks all that is read. Of a block that lies in two parts, it keeps the sum.
    """

    def __init__(self, folder: SavePath, table: StoredTable) -> None:
        self._folder = folder
        self._table = table
        self.checksums = PartChecksums(folder, table)

    def chunks(
        self, pieces: Sequence[Piece], names: Sequence[str], part: tuple[int, int]
    ) -> Iterator[Rows]:
        """Yields ids with their stored columns `names`. Small pieces are joined into one chunk.

        With `part=(index, count)`, it reads that one of so many parts of the pieces' rows.
        """
        # A list of deleted keys has no columns.
        row_bytes = self._table.row_bytes if names else 8
        step = max(arrays.CHUNK_BYTES // row_bytes, 1)
        waiting: list[Rows] = []
        count = 0
        for piece, rows in _rows_of_part(pieces, *part):
            for chunk in self._piece_chunks(piece, rows, names, step):
                waiting.append(chunk)
                count += len(chunk[0])
                # Only a piece's last chunk is short, so none waits while its buffer is reused.
                if count >= step:
                    yield join_rows(waiting)
                    waiting = []
                    count = 0
        if waiting:
            yield join_rows(waiting)

    def _piece_chunks(
        self, piece: Piece, rows: range, names: Sequence[str], step: int
    ) -> Iterator[Rows]:
        """Yields some rows of a piece, `step` at a time. Each chunk is valid until the next."""
        columns = {name: self._file_chunks(piece.columns[name], rows, step) for name in names}
        if STRING_KEY_COLUMN in columns:
            columns[STRING_KEY_COLUMN] = self._strings(piece, rows, columns[STRING_KEY_COLUMN])
        if piece.keys:
            id_chunks = self._file_chunks(piece.keys, rows, step)
        else:
            ids = piece.ids[rows.start : rows.stop]
            id_chunks = (arrays.as_array(ids[at : at + step]) for at in range(0, len(ids), step))
        for id_chunk, *values in zip(id_chunks, *columns.values(), strict=True):
            yield id_chunk, dict(zip(columns, values, strict=True))

    def _file_chunks(self, file: File, rows: range, step: int) -> Iterator[np.ndarray]:
        """Returns an iterator over some rows of a file, `step` at a time, and starts to read."""
        row_bytes = file.data_bytes // file.shape[0]
        path = self._folder / file.name
        parts = path.read_range(
            HEADER_BYTES + rows.start * row_bytes,
            HEADER_BYTES + rows.stop * row_bytes,
            step * row_bytes,
        )

        def checked() -> Iterator[np.ndarray]:
            for start in rows[::step]:
                data = next(parts, memoryview(b""))
                if len(data) != min(step, rows.stop - start) * row_bytes:
                    raise DumpError(f"{path} is cut short. {CURE}")
                self.checksums.add(file, start * row_bytes, data)
                yield np.frombuffer(data, little_endian(file.dtype)).reshape(-1, *file.shape[1:])

        return checked()

    def _strings(
        self, piece: Piece, rows: range, end_chunks: Iterator[np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Yields the string keys of some rows of a piece, given the offsets at which they end."""
        texts = piece.texts
        assert texts is not None
        first = 0
        if rows.start:
            # If this offset arrived damaged, the parts of `texts` would fail its checksum.
            path = self._folder / piece.columns[STRING_KEY_COLUMN].name
            offset = HEADER_BYTES + 8 * rows.start
            first = int(np.frombuffer(path.read_bytes(offset - 8, offset), "<i8")[0])
        for column in end_chunks:
            ends = column[:, 0]
            starts = np.concatenate([[first], ends[:-1]])
            check_string_places(piece, starts, ends)
            last = int(ends[-1])
            data = (self._folder / texts.name).read_bytes(HEADER_BYTES + first, HEADER_BYTES + last)
            self.checksums.add(texts, first, memoryview(data))
            yield cut_strings(np.frombuffer(data, np.uint8), starts - first, ends - first)[:, None]
            first = last


def join_rows(chunks: Sequence[Rows]) -> Rows:
    """Returns a copy of some chunks of rows, end to end."""
    ids, values = zip(*chunks, strict=True)
    columns = {name: np.concatenate([each[name] for each in values]) for name in values[0]}
    return np.concatenate(ids), columns


def select_rows(rows: Rows, indices: np.ndarray) -> Rows:
    """Returns the rows at some ascending indices, which are copied unless they are all."""
    ids, values = rows
    if len(indices) == len(ids):
        return rows
    return ids[indices], {name: column.take(indices, axis=0) for name, column in values.items()}


def _rows_of_part(pieces: Sequence[Piece], index: int, count: int) -> Iterator[tuple[Piece, range]]:
    """Yields the pieces in part `index` of `count`, each with the range of its rows in that part.

    So if `count` ranks wrote pieces of about one size, each part is one of those pieces.
    """
    offsets = [0, *itertools.accumulate(piece.size for piece in pieces)]
    total = offsets[-1]

    def cut(number: int) -> int:
        """Returns the row, counted through all pieces, at which this part starts."""
        even = total * number // count
        after = bisect.bisect_left(offsets, even)
        nearest = min(offsets[max(after - 1, 0) : after + 1], key=lambda at: abs(at - even))
        return nearest if abs(nearest - even) <= SLACK * total / count else even

    start = cut(index)
    stop = cut(index + 1)
    for piece, offset in zip(pieces, offsets, strict=False):
        rows = range(max(start - offset, 0), min(stop - offset, piece.size))
        if rows:
            yield piece, rows
