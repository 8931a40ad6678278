"""The folders and files of a save that is open for reading, wherever it is kept."""

import abc
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, ClassVar

from keras_sharded_emb.format.dump.arrays import MappedArray, WindowedArray
from keras_sharded_emb.format.dump.errors import DumpError
from keras_sharded_emb.format.dump.files import open_regular
from keras_sharded_emb.format.dump.manifest import HEADER_BYTES, MANIFEST_NAME, File
from keras_sharded_emb.format.locations import Location

CURE = "Copy it again, or use an earlier save."


class SavePath(abc.ABC):
    """A folder or a file of one save. `Storage.open_dump` gives the folder with the manifest.

    Attributes:
        is_mapped: Whether its arrays are mapped, so that reading some rows of a file is cheap.
    """

    is_mapped: ClassVar[bool]

    @abc.abstractmethod
    def __truediv__(self, name: str) -> "SavePath":
        """Returns a file or a folder in this folder."""

    @abc.abstractmethod
    def resolve(self) -> Location:
        """Returns where it is, as an absolute path or a URL."""

    @abc.abstractmethod
    def exists(self) -> bool:
        """Returns whether the save has it."""

    @abc.abstractmethod
    def open(self) -> BinaryIO:
        """Opens the file for reading. Raises DumpError if it is missing."""

    @abc.abstractmethod
    def read_range(self, start: int, stop: int, part_bytes: int) -> Iterator[memoryview]:
        """Yields these bytes of the file, in parts that are each valid until the next."""

    def read_bytes(self, start: int, stop: int) -> bytes:
        """Returns these bytes of the file."""
        return b"".join(map(bytes, self.read_range(start, stop, max(stop - start, 1))))

    @abc.abstractmethod
    def check_file(self, file: File) -> None:
        """Raises DumpError unless this folder has the file, with its size. It reads no rows."""

    @abc.abstractmethod
    def array(self, file: File, streaming: bool, files_beside: int) -> WindowedArray | MappedArray:
        """Opens a file of this folder as an array.

        Args:
            file: Its entry in the manifest.
            streaming: Whether to hold a window of it at a time, and not all of it.
            files_beside: How many files are read side by side, and so share a cache.
        """

    @abc.abstractmethod
    def read_ahead(self, files: Iterable[File]) -> None:
        """Starts fetching files of this folder that are about to be read, if that helps."""

    @abc.abstractmethod
    def finish_reading(self) -> None:
        """Raises if what was read fails its checksums. Call it before relying on that.

        A bucket's files are checked while they are read, so a partly read block is still unchecked.
        """

    @abc.abstractmethod
    def unverified(self, files: Iterable[File]) -> list[File]:
        """Returns those of this folder's files whose checksums a reader must check beforehand."""

    @abc.abstractmethod
    def maybe_changed(self, files: Iterable[File]) -> list[File]:
        """Returns those of this folder's files that may have been written to since the save."""

    @abc.abstractmethod
    def released(self) -> "SavePath":
        """Returns the same folder, for use after the block that opened it has ended."""


@dataclass(frozen=True)
class LocalSavePath(SavePath):
    """A save's folder or file on a file system.

    Attributes:
        descriptor: Of this folder, if it is held open. Its files are then found wherever it goes.
        parent_descriptor: Of the folder that this file is in.
    """

    is_mapped: ClassVar[bool] = True

    path: Path
    descriptor: int | None = None
    parent_descriptor: int | None = None

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "LocalSavePath":
        return LocalSavePath(self.path / name, parent_descriptor=self.descriptor)

    def resolve(self) -> Path:
        return self.path.resolve()

    def exists(self) -> bool:
        return self.path.exists()

    def open(self) -> BinaryIO:
        return open_regular(self.path, folder_descriptor=self.parent_descriptor)

    def read_range(self, start: int, stop: int, part_bytes: int) -> Iterator[memoryview]:
        """Yields bytes `start` to `stop`, `part_bytes` at a time, in one buffer that is reused."""
        buffer = memoryview(bytearray(min(part_bytes, stop - start)))
        with self.open() as stream:
            while start < stop:
                count = os.preadv(stream.fileno(), [buffer[: stop - start]], start)
                if not count:
                    return
                yield buffer[:count]
                start += count

    def check_file(self, file: File) -> None:
        """Raises DumpError unless this folder has the file, with the manifest's size and header."""
        path = self / file.name
        with path.open() as stream:
            size = os.fstat(stream.fileno()).st_size
            if problem := size_problem(path, file, size):
                # A bucket holds a large file in numbered parts, which other tools do not join.
                if Path(f"{path}.1").exists():
                    raise DumpError(
                        f"{problem} Fetch a save from an object store with "
                        "`keras-sharded-emb copy`."
                    )
                raise DumpError(f"{problem} {CURE}")
            if stream.read(len(file.header)) != file.header:
                raise DumpError(f"{path} has a header that differs from the manifest. {CURE}")

    def array(self, file: File, streaming: bool, files_beside: int) -> WindowedArray | MappedArray:
        """Opens a file as an array: mapped once, or if `streaming` only the rows being read.

        `files_beside`, the number of files that share a cache, matters only in a bucket.
        """
        array = replace(file.array(self.path), folder_descriptor=self.descriptor)
        return array if streaming else MappedArray(array)

    def read_ahead(self, files: Iterable[File]) -> None:
        """Does nothing, since the kernel reads ahead."""

    def finish_reading(self) -> None:
        """Does nothing, since local files are checked before they are read."""

    def unverified(self, files: Iterable[File]) -> list[File]:
        """Returns all the files, since only their checksums can show that local ones are sound."""
        return list(files)

    def maybe_changed(self, files: Iterable[File]) -> list[File]:
        """Returns the files that were last modified no earlier than the manifest."""
        saved = (self.path / MANIFEST_NAME).stat().st_mtime_ns
        return [file for file in files if (self.path / file.name).stat().st_mtime_ns >= saved]

    def released(self) -> "LocalSavePath":
        """Returns this path without its folder's descriptor, for use once that is closed."""
        return LocalSavePath(self.path)


def as_save_path(path: SavePath | Path) -> SavePath:
    """Returns a part of an open save as it is, and a plain path as one of a save not held open."""
    return path if isinstance(path, SavePath) else LocalSavePath(path)


def size_problem(path: SavePath, file: File, size: int) -> str | None:
    """Returns what is wrong with a file of this size, if the manifest gives it another."""
    expected = HEADER_BYTES + file.data_bytes
    if size == expected:
        return None
    problem = "is cut short" if size < expected else "is too long"
    return f"{path} {problem}: it has {size:,} bytes of {expected:,}."
