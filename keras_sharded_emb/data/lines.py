"""Streams a text file as blocks of numbered lines, whatever its compression and line ends."""

import bz2
import codecs
import contextlib
import dataclasses
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO, cast

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from keras_sharded_emb.data.formats import START_BYTES, describe_format, is_tfrecord, is_utf16
from keras_sharded_emb.format.locations import Location
from keras_sharded_emb.format.objects.errors import ObjectStoreError
from keras_sharded_emb.model_inputs.arrow_values import string_buffers

MAX_LINE_LENGTH = 1_000_000
BLOCK_BYTES = 1 << 21
LINE_ENDS = "\r\n"

GZIP_MAGIC = b"\x1f\x8b"
_DECOMPRESSORS: dict[bytes, Callable[..., io.BufferedIOBase]] = {
    GZIP_MAGIC: gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
}
_MOST_BYTES_IN_A_CHARACTER = 4


def line_error(path: Location, number: int, cause: str) -> ValueError:
    """Returns an error about line `number` of the file `path`."""
    return ValueError(f"{path}, line {number}: {cause}")


@dataclasses.dataclass(frozen=True)
class Lines:
    """Some lines of one file, each with its line end, and the numbers that an editor shows."""

    path: Location
    text: pa.StringArray
    numbers: npt.NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, span: slice) -> "Lines":
        return Lines(self.path, self.text[span], self.numbers[span])

    def take(self, indices: npt.NDArray[np.int64]) -> "Lines":
        """Returns the lines at `indices`, which must be ascending and distinct."""
        if len(indices) == len(self):
            return self
        return Lines(self.path, self.text.take(indices), self.numbers[indices])

    def with_text(self, text: pa.StringArray) -> "Lines":
        """Returns lines of the same numbers with another text."""
        return Lines(self.path, text, self.numbers)

    def without_blanks(self, characters: str = " \t") -> "Lines":
        """Returns the lines that hold anything besides `characters`."""
        blank = characters + LINE_ENDS
        content, offsets = string_buffers(self.text)
        # Most lines show by their first byte that they are not blank.
        unsure = np.flatnonzero(byte_mask(blank).take(content.take(offsets[:-1])))
        is_kept = np.ones(len(self), bool)
        is_kept[unsure] = lengths(pc.ascii_ltrim(self.text.take(unsure), blank)) > 0
        return self.take(np.flatnonzero(is_kept))

    def content(self) -> npt.NDArray[np.uint8]:
        """Returns the bytes of all the lines, without copying them."""
        return string_buffers(self.text)[0]

    def contains(self, character: str) -> bool:
        """Returns whether any line has this ASCII character."""
        return bool(len(find(self.content(), character)))

    def to_list(self) -> list[str]:
        """Returns the lines without their ends. It is for a few of them."""
        return [line.rstrip(LINE_ENDS) for line in self.text.to_pylist()]

    def error(self, index: int, cause: str) -> ValueError:
        """Returns an error that names the file and the number of the line at `index`."""
        return line_error(self.path, int(self.numbers[index]), cause)


def lengths(text: pa.Array) -> npt.NDArray[np.integer]:
    """Returns the length of each string, in bytes."""
    return np.diff(string_buffers(text)[1])


def byte_mask(characters: str) -> npt.NDArray[np.bool_]:
    """Returns a table that is true at the codes of these ASCII characters."""
    mask = np.zeros(256, bool)
    mask[list(characters.encode())] = True
    return mask


def cut_text(content: bytes | np.ndarray, offsets: npt.NDArray[np.integer]) -> pa.StringArray:
    """Returns the pieces of `content` between the `offsets`, without copying them."""
    offset_buffer = pa.py_buffer(offsets.astype(np.int32))
    return pa.StringArray.from_buffers(len(offsets) - 1, offset_buffer, pa.py_buffer(content))


def read_lines(
    path: Location, max_line_length: int, *, strict: bool = False, is_json: bool = False
) -> Iterator[Lines]:
    """Yields all of a file's lines in blocks, blank lines too.

    Args:
        strict: Whether bytes that are not UTF-8 are an error. Otherwise they become "?".
        is_json: Whether JSON is expected. Otherwise it is refused as another format.
    """
    number = 1
    unfinished = allocate(0)
    is_over = False
    with _open_as_utf8(path, is_json) as stream:
        while not is_over:
            content = allocate(len(unfinished) + BLOCK_BYTES)
            content[: len(unfinished)] = unfinished
            with _naming_damage(path, number):
                count = stream.readinto(content[len(unfinished) :].data)
            is_over = not count
            if is_over:
                # The end of the file also ends its last line.
                content[len(unfinished)] = ord("\n")
                count = min(len(unfinished), 1)
            content = content[: len(unfinished) + count]
            offsets = _line_offsets(content)
            unfinished = content[offsets[-1] :]
            if len(offsets) > 1:
                numbers = np.arange(number, number + len(offsets) - 1)
                lines = Lines(path, cut_text(content, offsets), numbers)
                # As signed numbers, only NUL and the bytes outside ASCII are not positive.
                if content.view(np.int8).min() <= 0:
                    lines = _as_text(lines, strict)
                _refuse_long_lines(lines, max_line_length)
                yield lines
                number += len(lines)
            if len(unfinished) > _MOST_BYTES_IN_A_CHARACTER * (max_line_length + 1):
                raise line_error(path, number, _too_long(max_line_length))


def find(content: npt.NDArray[np.uint8], character: str) -> npt.NDArray[np.int64]:
    """Returns the positions of an ASCII character among some bytes."""
    return np.flatnonzero(np.equal(content, ord(character), allocate(len(content), bool)))


def allocate(count: int, dtype: npt.DTypeLike = np.uint8) -> np.ndarray:
    """Returns an empty array from Arrow's pool. NumPy would get fresh pages for every block."""
    return np.frombuffer(pa.allocate_buffer(count * np.dtype(dtype).itemsize), dtype)


def _line_offsets(content: npt.NDArray[np.uint8]) -> npt.NDArray[np.int64]:
    """Returns 0, and the offset after each LF, CRLF or CR. A last CR may yet get its LF."""
    ends = find(content, "\n")
    returns = find(content[:-1], "\r")
    lone_returns = returns[content[returns + 1] != ord("\n")]
    if len(lone_returns):
        ends = np.union1d(ends, lone_returns)
    return np.append(0, ends + 1)


def _as_text(lines: Lines, strict: bool) -> Lines:
    """Returns lines that are sure to be UTF-8. Raises ValueError for a NUL, or as `strict` says."""
    codes, offsets = string_buffers(lines.text)
    content = codes.tobytes()

    def error(position: int, cause: str) -> ValueError:
        return lines.error(int(np.searchsorted(offsets, position, "right")) - 1, cause)

    if b"\0" in content:
        raise error(content.index(b"\0"), "a NUL byte: the file is damaged, or is not UTF-8 text.")
    try:
        content.decode()
    except UnicodeDecodeError as failure:
        if strict:
            raise error(failure.start, "this is not UTF-8. Convert the file to UTF-8.") from None
        # Each such byte becomes one "?", so the offsets hold.
        mended = content.decode(errors="surrogateescape").encode(errors="replace")
        return lines.with_text(cut_text(mended, offsets))
    return lines


def _refuse_long_lines(lines: Lines, limit: int) -> None:
    """Raises ValueError if a line has more than `limit` characters."""
    # Only a line of more bytes than that can have more characters.
    for index in np.flatnonzero(lengths(lines.text) > limit):
        if len(lines.text[index].as_py().rstrip(LINE_ENDS)) > limit:
            raise lines.error(int(index), _too_long(limit))


def _too_long(limit: int) -> str:
    """Returns the complaint about a line of more than `limit` characters."""
    return (
        f"the line is longer than {limit:,} characters. "
        "Check the file's line ends, or raise max_line_length."
    )


@contextlib.contextmanager
def _open_as_utf8(path: Location, is_json: bool) -> Iterator[io.BufferedIOBase]:
    """Opens a text file, which may be compressed, after any byte-order mark.

    Raises ValueError if the first bytes show another format, such as Parquet.
    """
    with path.open("rb") as raw, _decompressed(raw) as stream:
        with _naming_damage(path, 1):
            start = stream.read(START_BYTES)
            stream.seek(len(codecs.BOM_UTF8) if start.startswith(codecs.BOM_UTF8) else 0)
        if description := describe_format(start, is_json):
            raise line_error(path, 1, description)
        if start.startswith(GZIP_MAGIC):
            raise line_error(path, 1, "this file is compressed twice. Unpack it once.")
        if is_utf16(start):
            yield pa.transcoding_input_stream(pa.PythonFile(stream, "r"), "utf-16", "utf-8")
        else:
            yield cast(io.BufferedIOBase, stream)


def _decompressed(raw: BinaryIO) -> BinaryIO:
    """Returns a stream that unpacks a gzip, xz or bzip2 file, or else `raw` itself."""
    # Extensions mislead, so the first bytes decide.
    start = raw.read(START_BYTES)
    raw.seek(0)
    for magic, decompress in _DECOMPRESSORS.items():
        # A TFRecord file starts with a length, which may have the bytes of a magic number.
        if start.startswith(magic) and not is_tfrecord(start):
            return cast(BinaryIO, decompress(raw, "rb"))
    return raw


@contextlib.contextmanager
def _naming_damage(path: Location, number: int) -> Iterator[None]:
    """Turns the block's read and decompression errors into a ValueError about line `number`.

    An object store's errors pass unchanged, since they do not mean that the file is damaged.
    """
    try:
        yield
    except ObjectStoreError:
        raise
    except (EOFError, OSError, UnicodeError, zlib.error, lzma.LZMAError) as failure:
        cause = f"the file is cut short or damaged, here or further on ({failure}). Copy it again."
        raise line_error(path, number, cause) from None
