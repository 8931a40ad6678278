"""Reads one table of a dump by id, or all its rows in order, through any increments."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_sharded_emb.format.dump import arrays, sorting
from keras_sharded_emb.format.dump.arrays import (
    MappedArray,
    WindowedArray,
    as_array,
    as_records,
    indices_by_value,
    spans,
    take_strings,
)
from keras_sharded_emb.format.dump.encoding import decode, encode
from keras_sharded_emb.format.dump.errors import DumpError
from keras_sharded_emb.format.dump.manifest import ROWS, SCALE, File, Piece, StoredTable
from keras_sharded_emb.format.dump.paths import CURE, SavePath
from keras_sharded_emb.format.specs.layout import numpy_dtype
from keras_sharded_emb.format.specs.string_keys import (
    IDS_PER_HASH,
    MAX_KEY_BYTES,
    STRING_KEY_COLUMN,
)
from keras_sharded_emb.text import quoted

# Is given ids, and returns a mask of those that are wanted.
Select = Callable[[np.ndarray], np.ndarray]
# The position of a row that the files do not have.
ABSENT = -1
# Visiting so many pieces takes about as long as copying a chunk. With more, chunks are joined.
PIECES_PER_CHUNK = 64
MOST_JOINED_CHUNKS = 8
# The index of the increments' keys takes 16 bytes for each.
MOST_INDEXED_CHANGES = 1 << 24
# Searching for so many keys costs less than choosing a better way.
FEW_KEYS = 64


class _Overlap(NamedTuple):
    """The ids that a range shares with `piece`, as indices into the range and into the piece."""

    piece: Piece
    in_range: slice
    in_piece: range


class TableReader:
    """One table of a dump. Its answers never change, so threads may share it.

    A row's *position* is its number when all pieces are laid end to end, oldest first.

    Attributes:
        keyed: The indices of the pieces that have keys, newest first.
    """

    def __init__(self, folder: SavePath, table: StoredTable, streaming: bool) -> None:
        """Opens the table's files.

        Args:
            folder: The dump's folder.
            table: The table's entry in the manifest.
            streaming: Whether to map only the rows being read, and not each whole file.
        """
        self.table = table
        self.input_dim = table.input_dim
        # A piece is the files of some rows. The full save's come first, then each increment's.
        self._pieces = [*table.pieces, *(piece for group in table.increments for piece in group)]
        # Computes the never-written rows that the files leave out, before rounding.
        self.initial_rows: Callable[[np.ndarray], np.ndarray] | None
        self.initial_rows = (
            functools.partial(table.initial.rows, width=table.output_dim) if table.initial else None
        )
        # The position of each piece's first row.
        self._offsets = np.cumsum([0] + [piece.size for piece in self._pieces])
        self.keyed = [index for index, piece in enumerate(self._pieces) if piece.keys][::-1]
        # Whether `locate` may keep the increments' keys in memory, to search them all at once.
        changed_keys = self._offsets[-1] - self._offsets[len(table.pieces)]
        self._indexes_changes = not streaming and 0 < changed_keys <= MOST_INDEXED_CHANGES
        files = table.files()
        self._arrays = {file.name: folder.array(file, streaming, len(files)) for file in files}

    @property
    def output_dim(self) -> int:
        return self.table.output_dim

    def with_initial_rows(self, rows: Callable[[np.ndarray], np.ndarray]) -> "TableReader":
        """Returns a copy that computes a sparse table's unwritten rows with `rows(ids)`.

        It is for a caller who can make them with the very bits that training had.
        """
        reader = copy.copy(self)
        reader.initial_rows = rows
        return reader

    def without_keyed_pieces(self) -> "TableReader":
        """Returns a copy that reads a fixed table as it would be without the pieces that have keys.

        That is its last full save or, if the table is sparse, its initial rows.
        """
        reader = copy.copy(self)
        reader.keyed = []
        return reader

    def stored_names(self, names: Sequence[str]) -> list[str]:
        """Returns the columns of the files from which `present` makes the columns `names`."""
        return list(names)

    def present(self, stored: dict[str, np.ndarray], names: Sequence[str]) -> dict[str, np.ndarray]:
        """Returns the columns `names` as this reader gives them, from what the files have."""
        return stored

    def read(self, ids: np.ndarray) -> np.ndarray:
        """Returns the rows of `ids`, of any shape, as floats. Unknown keys give zeros."""
        ids = self.checked(ids)
        names = [name for name in (ROWS, SCALE) if name in self.table.columns]
        # One file has all rows in the order of their ids, so no search is needed.
        if len(self._pieces) == 1 and not self.keyed:
            files = self._pieces[0].columns
            values = {name: self._array(files[name]).take(ids.reshape(-1)) for name in names}
        else:
            values = self.read_columns(ids.reshape(-1), names)[0]
        return decode(values).reshape(*ids.shape, self.output_dim)

    def read_strings(self, strings: np.ndarray, key_hashes: np.ndarray) -> np.ndarray:
        """Returns the rows of a vector of string keys, as floats. Unknown keys give zeros.

        A key's id is its key hash, or the next id after a collision; see `specs.string_keys`.
        """
        positions = np.full(len(strings), ABSENT)
        pending = np.arange(len(strings))
        for offset in range(IDS_PER_HASH):
            found = self.locate(key_hashes[pending] + offset)
            stored_keys = self.gather(found, [STRING_KEY_COLUMN])[STRING_KEY_COLUMN][:, 0]
            is_match = (found != ABSENT) & (stored_keys == strings[pending])
            positions[pending[is_match]] = found[is_match]
            pending = pending[~is_match]
        names = [name for name in (ROWS, SCALE) if name in self.table.columns]
        return decode(self.gather(positions, names))

    def read_columns(
        self, ids: np.ndarray, names: Sequence[str]
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Returns the named columns for `ids`, as stored, and a mask of ids that the files lack.

        Those ids get their initial values if the table can compute them, and otherwise zeros.
        """
        positions = self.locate(ids)
        values = self.gather(positions, names)
        lacking = positions == ABSENT
        if self.table.initial is not None and lacking.any():
            for name, column in self._initial_values(ids[lacking], names).items():
                values[name][lacking] = column
        return values, lacking

    def contents(self, file: File) -> np.ndarray:
        """Returns the whole array in one of the table's files."""
        return self._array(file).window(0, file.shape[0])

    def contains(self, ids: np.ndarray) -> np.ndarray:
        """Returns whether the table has a row for each id. A fixed table has all in range."""
        ids = self.checked(ids)
        is_held = self.locate(ids.reshape(-1)) != ABSENT
        return np.asarray(is_held | (self.input_dim is not None)).reshape(ids.shape)

    def num_rows(self) -> int:
        """Returns the size of a fixed table, or the number of keys in a dynamic one."""
        return self.count_stored_rows() if self.input_dim is None else self.input_dim

    def count_stored_rows(self) -> int:
        """Returns how many ids have a row in the files, which may take reading all keys."""
        if not (self.table.has_keys and self.table.increments):
            return sum(piece.size for piece in self.table.pieces)
        return self._live_keys

    @functools.cached_property
    def _live_keys(self) -> int:
        """The number of keys that no increment has deleted."""
        return sum(len(keys) for keys, _ in self.keys())

    def chunks(
        self,
        names: Sequence[str] | None = None,
        select: Select | None = None,
        only_held: bool = False,
    ) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """Yields chunks of ids, ascending, with their stored values in the columns `names`.

        By default it gives all columns and all rows. `select` returns a mask of the ids to keep.

        With `only_held`, the never-written rows that the files leave out are skipped, not computed.
        """
        names = list(self.table.columns) if names is None else names
        if self.input_dim is None or (only_held and self.table.has_keys):
            for keys, positions in self.keys(select):
                for start, stop in self._spans(len(keys)):
                    yield keys[start:stop], self.gather(positions[start:stop], names)
            return
        for start, stop in self._spans(self.input_dim):
            ids = as_array(range(start, stop))
            kept = slice(None) if select is None else select(ids)
            values = self.read_range(range(start, stop), names)
            yield ids[kept], {name: column[kept] for name, column in values.items()}

    def unordered_chunks(self) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """Yields chunks of ids with their rows and any scales and string keys, in any order.

        Unlike `chunks`, it can mostly give views of the files instead of copies.
        """
        table = self.table
        names = self.table.vector_columns
        if table.increments or table.initial or table.has_string_keys:
            yield from self.chunks(names)
            return
        for piece in table.pieces:
            ids = piece.ids if piece.keys is None else self.contents(piece.keys)
            for start, stop in spans(piece.size, table.row_bytes):
                values = {
                    name: self._array(piece.columns[name]).window(start, stop) for name in names
                }
                yield as_array(ids[start:stop]), values

    def read_range(self, ids: range, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Returns stored columns for evenly spaced ids of a fixed table. They may be read-only."""
        overlaps = self._overlaps(ids)
        if len(overlaps) == 1 and overlaps[0].in_piece.step == 1 and not self.keyed:
            # The rows are side by side in one piece, and so need no copy.
            piece, _, rows = overlaps[0]
            return {
                name: self._array(piece.columns[name]).window(rows.start, rows.stop, populate=True)
                for name in names
            }
        values = {name: self._allocate(len(ids), name) for name in names}
        self.read_into(ids, values)
        return values

    def read_into(self, ids: range, values: dict[str, np.ndarray]) -> None:
        """Fills the caller's arrays, by column, with evenly spaced ids' rows of a fixed table.

        The arrays must have the stored types. Newer pieces are written over older ones.
        """
        for name, column in self._initial_values(ids, list(values)).items():
            values[name][:] = column
        for piece, targets, rows in self._overlaps(ids):
            for name, column in values.items():
                self._copy_rows(piece.columns[name], rows, as_records(column)[targets])
        for index in reversed(self.keyed):
            self._overlay_keyed_piece(self._pieces[index], ids, values)

    def keys(self, select: Select | None = None) -> Iterator[sorting.Keyed]:
        """Yields chunks of the keys that the files list, ascending, with positions for `gather`.

        Each key comes once, with its newest row, and deleted keys are left out. `select` returns a
        mask of the keys to keep.
        """
        for keys, positions in self._newest_rows(self.keyed, select):
            is_live = positions != ABSENT
            yield keys[is_live], positions[is_live]

    def _newest_rows(self, indices: list[int], select: Select | None) -> Iterator[sorting.Keyed]:
        """Yields what `keys` does for some pieces, newest first, but deleted keys with ABSENT."""
        steps = sorting.keys_per_stream([self._pieces[index].size for index in indices])

        def stream(index: int, step: int) -> Iterator[sorting.Keyed]:
            """Yields the selected keys of one piece in chunks, with their positions."""
            piece = self._pieces[index]
            for start in range(0, piece.size, step):
                keys = self._array(piece.keys).window(start, min(start + step, piece.size))
                kept = np.arange(len(keys)) if select is None else np.flatnonzero(select(keys))
                positions = kept + (self._offsets[index] + start)
                # A piece without columns lists deleted keys.
                chunk = keys[kept], positions if piece.columns else np.full_like(kept, ABSENT)
                del keys  # Its map holds a descriptor, and there may be hundreds of streams.
                yield chunk

        for keys, positions in sorting.merge(list(map(stream, indices, steps))):
            # Of a key's copies, the first is the newest.
            is_newest = np.concatenate([[True], keys[1:] != keys[:-1]])
            yield keys[is_newest], positions[is_newest]

    def locate(self, ids: np.ndarray) -> np.ndarray:
        """Returns the position of each id's newest row, or ABSENT.

        A position counts through the rows of all pieces (sets of files), oldest piece first. The
        ids of a fixed table must be in range.
        """
        positions = np.full(len(ids), ABSENT, np.int64)
        if self.input_dim and not self.table.has_keys:
            step = self._pieces[0].step
            if step == 1:
                positions[:] = ids
            else:
                positions = self._offsets[ids % step] + ids // step
        if not (self.keyed and len(ids)):
            return positions
        # Ascending queries walk each file of keys once, which spares the caches and the disk.
        wanted, firsts, inverse = np.unique(ids, return_index=True, return_inverse=True)
        positions = positions[firsts]
        # Newer pieces overrule older ones.
        for index in reversed(self.keyed):
            if self._indexes_changes and index >= len(self.table.pieces):
                changed_keys, changed_positions = self._changes
                found, places = _find(changed_keys, wanted)
                positions[found] = changed_positions[places]
                break
            piece = self._pieces[index]
            found, in_piece = _find_from_fewer(self._array(piece.keys), wanted)
            # A piece without columns lists deleted keys.
            positions[found] = self._offsets[index] + in_piece if piece.columns else ABSENT
        return positions[inverse]

    @functools.cached_property
    def _changes(self) -> sorting.Keyed:
        """The keys in the increments, ascending, each with its newest position or ABSENT."""
        indices = [index for index in self.keyed if index >= len(self.table.pieces)]
        return sorting.join(list(self._newest_rows(indices, None)))

    def gather(self, positions: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Returns the stored columns `names` at `positions`, with zeros for ABSENT.

        A position, as `locate` gives it, counts through the rows of all pieces (sets of files).
        """
        values = {name: self._allocate(len(positions), name, zeros=True) for name in names}
        for piece, chosen, in_piece in self._by_piece(positions):
            for name in names:
                if name == STRING_KEY_COLUMN:
                    values[name][chosen, 0] = self._string_keys(piece, in_piece)
                    continue
                rows = self._array(piece.columns[name]).take(in_piece)
                as_records(values[name])[chosen] = as_records(rows)
        return values

    def ids_at(self, positions: np.ndarray) -> np.ndarray:
        """Returns the id of the row at each position, none of which may be ABSENT."""
        ids = np.empty(len(positions), np.int64)
        for piece, chosen, in_piece in self._by_piece(positions):
            if piece.keys:
                ids[chosen] = self._array(piece.keys).take(in_piece)
            else:
                ids[chosen] = piece.start + piece.step * in_piece
        return ids

    def _by_piece(self, positions: np.ndarray) -> Iterator[tuple[Piece, np.ndarray, np.ndarray]]:
        """Yields each piece that has some of the positions, with their indices and their rows."""
        # The pieces are counted from 1 here, and ABSENT gets 0.
        for number, chosen in indices_by_value(self._offsets.searchsorted(positions, "right")):
            if number:
                yield (
                    self._pieces[number - 1],
                    chosen,
                    positions[chosen] - self._offsets[number - 1],
                )

    def _string_keys(self, piece: Piece, rows: np.ndarray) -> np.ndarray:
        """Returns the string keys of these rows of a piece, as `bytes`."""
        end_offsets = self._array(piece.columns[STRING_KEY_COLUMN])
        ends = end_offsets.take(rows)[:, 0]
        # A key starts where the one before it ends.
        starts = end_offsets.take(np.maximum(rows - 1, 0))[:, 0]
        starts[rows == 0] = 0
        check_string_places(piece, starts, ends)
        return take_strings(self._array(piece.texts), starts, ends)

    def _spans(self, count: int) -> Iterator[tuple[int, int]]:
        """Cuts `count` rows into chunks, which are longer if each must visit many pieces."""
        chunks = min(len(self._pieces) // PIECES_PER_CHUNK + 1, MOST_JOINED_CHUNKS)
        return spans(count, self.table.row_bytes, chunks * arrays.CHUNK_BYTES)

    def _overlaps(self, ids: range) -> list[_Overlap]:
        """Returns what `ids` shares with each piece of the full save, or [] if those have keys."""
        if self.table.has_keys:
            return []
        overlaps = (_overlap(ids, piece) for piece in self.table.pieces)
        return [overlap for overlap in overlaps if overlap is not None]

    def _initial_values(
        self, ids: range | np.ndarray, names: Sequence[str]
    ) -> dict[str, np.ndarray | float]:
        """Returns the named columns of some rows as they were before any training.

        An optimizer slot has one value for all ids. It returns {} unless the table is one whose
        files leave out the never-written rows.
        """
        initial = self.table.initial
        if initial is None or self.initial_rows is None:
            return {}
        values: dict[str, np.ndarray | float] = dict(initial.fills)
        if ROWS in names or SCALE in names:
            rows = self.initial_rows(as_array(ids)).astype(initial.dtype).astype(np.float32)
            values.update(encode(rows, self.table.columns[ROWS].dtype))
        return {name: values[name] for name in names}

    def _copy_rows(self, file: File, rows: range, target: np.ndarray) -> None:
        """Copies evenly spaced rows of a file into `target`, a view from `as_records`."""
        array = self._array(file)
        for start, stop in array.spans(rows):
            part = rows[start:stop]
            window = array.window(part[0], part[-1] + 1, populate=True)
            target[start:stop] = as_records(window)[:: rows.step]

    def _overlay_keyed_piece(self, piece: Piece, ids: range, values: dict[str, np.ndarray]) -> None:
        """Writes the rows that a piece with keys has for `ids` over those in `values`.

        Each array in `values` has one row for each of `ids`.
        """
        keys = self._array(piece.keys)
        first = keys.bisect(ids.start)
        last = keys.bisect(ids.stop)
        for start, stop in spans(last - first, 8):
            distances = keys.window(first + start, first + stop) - ids.start
            inside = (distances >= 0) & (distances < ids.stop - ids.start)
            chosen = np.flatnonzero(inside & (distances % ids.step == 0))
            for name, column in values.items():
                rows = self._array(piece.columns[name]).take(chosen + (first + start))
                column[distances[chosen] // ids.step] = rows

    def checked(self, ids: np.ndarray) -> np.ndarray:
        """Returns the ids as int64. Raises unless they are integers within the table's range."""
        ids = np.asarray(ids)
        if ids.size and ids.dtype.kind not in "iu":
            raise TypeError(f"Ids of table {quoted(self.table.name)} must be integers.")
        ids = ids.astype(np.int64, copy=False)
        # As unsigned numbers, negative ids are large ones.
        if self.input_dim is not None and ids.size and ids.view(np.uint64).max() >= self.input_dim:
            wrong = ids[(ids < 0) | (ids >= self.input_dim)][0]
            raise ValueError(
                f"Table {quoted(self.table.name)} has {self.input_dim:,} rows, but id {wrong} "
                "was asked for."
            )
        return ids

    def _array(self, file: File | None) -> WindowedArray | MappedArray:
        """Returns the open array of one of the table's files."""
        assert file is not None
        return self._arrays[file.name]

    def _allocate(self, count: int, name: str, zeros: bool = False) -> np.ndarray:
        """Returns a new array for `count` rows of the column `name`, unset or of zeros."""
        column = self.table.columns[name]
        make = np.zeros if zeros else np.empty
        return make((count, column.width), numpy_dtype(column.dtype))


def _find(
    keys: np.ndarray | WindowedArray | MappedArray, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of the `wanted` keys that ascending `keys` has, and their places."""
    places = np.minimum(keys.searchsorted(wanted), len(keys) - 1)
    found = np.flatnonzero(keys.take(places) == wanted)
    return found, places[found]


def _find_from_fewer(
    keys: WindowedArray | MappedArray, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns what `_find` does for distinct, ascending `wanted` keys, by searching the longer.

    Many small pieces then cost what their keys do, and not a search for every wanted key in each.
    """
    if len(wanted) <= FEW_KEYS:
        return _find(keys, wanted)
    first = keys.bisect(wanted[0])
    stop = min(keys.bisect(wanted[-1]) + 1, len(keys))
    if stop - first >= len(wanted):
        return _find(keys, wanted)
    in_window, found = _find(wanted, keys.window(first, stop))
    return found, first + in_window


def check_string_places(piece: Piece, starts: np.ndarray, ends: np.ndarray) -> None:
    """Raises DumpError unless these offsets can be those of string keys in the piece's `texts`."""
    assert piece.texts is not None
    lengths = ends - starts
    is_inside = (starts >= 0) & (ends <= piece.texts.shape[0])
    if not (is_inside & (lengths >= 0) & (lengths <= MAX_KEY_BYTES)).all():
        raise DumpError(
            f"{piece.columns[STRING_KEY_COLUMN].name} has places outside its keys. {CURE}"
        )


def _overlap(ids: range, piece: Piece) -> _Overlap | None:
    """Returns the ids that a range shares with a piece without keys, or None if there are none."""
    divisor = math.gcd(ids.step, piece.step)
    if (piece.start - ids.start) % divisor:
        return None
    # Solves ids.start + k * ids.step = piece.start (mod piece.step) for k.
    period = piece.step // divisor
    first = (piece.start - ids.start) // divisor * pow(ids.step // divisor, -1, period) % period
    shared = ids[first::period]
    # Leaves out the ids before the piece's first, and after its last.
    skipped = max(0, -((shared.start - piece.start) // shared.step))
    shared = range(shared.start + skipped * shared.step, min(ids.stop, piece.ids.stop), shared.step)
    if not shared:
        return None
    targets = slice(ids.index(shared[0]), ids.index(shared[-1]) + 1, period)
    rows = range(piece.ids.index(shared[0]), piece.ids.index(shared[-1]) + 1, ids.step // divisor)
    return _Overlap(piece, in_range=targets, in_piece=rows)
