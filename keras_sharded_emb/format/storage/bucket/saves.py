"""Opens the save that a URL holds, and keeps it whole while it is read.

A save's *commit marker* is its `manifest.json` or `export.json`. Writing that object is the
commit, and the id in it names the save's index.
"""

import bisect
import contextlib
import dataclasses
import io
import itertools
import re
from collections.abc import Container, Iterable, Iterator
from typing import BinaryIO, ClassVar

import msgspec

from keras_sharded_emb.format.dump.arrays import spans
from keras_sharded_emb.format.dump.checksums import crc32
from keras_sharded_emb.format.dump.errors import DumpError
from keras_sharded_emb.format.dump.export_format import DESCRIPTION_NAME
from keras_sharded_emb.format.dump.folders import SAVES, SHARDS, STEP, step_folder
from keras_sharded_emb.format.dump.manifest import MANIFEST_NAME, File
from keras_sharded_emb.format.dump.paths import CURE, SavePath, size_problem
from keras_sharded_emb.format.objects.client import ObjectMetadata
from keras_sharded_emb.format.objects.errors import ObjectStoreError
from keras_sharded_emb.format.objects.pages import PageCache, RangeFile, read_ahead
from keras_sharded_emb.format.objects.requests import map_concurrently
from keras_sharded_emb.format.objects.url import ObjectUrl
from keras_sharded_emb.format.storage.bucket import arrays
from keras_sharded_emb.format.storage.bucket.index import Entry, SaveIndex, entries_of, read_index
from keras_sharded_emb.format.storage.bucket.leases import Lease, reader_url

MARKERS = (DESCRIPTION_NAME, MANIFEST_NAME)


@dataclasses.dataclass(frozen=True)
class CommitMarker:
    """A save's `manifest.json` or `export.json`, as it was read.

    `url` has the metadata of the object that `content` is from.
    """

    url: ObjectUrl
    content: bytes

    @property
    def id(self) -> str | None:
        """The save's id, or None if the marker is damaged, which parsing it in full explains."""
        with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            save_id = msgspec.json.decode(self.content, type=_Identified).id
            return save_id if re.fullmatch("[0-9a-f]{16}", save_id) else None
        return None

    def is_current(self) -> bool:
        """Returns whether the bucket still has this marker, neither replaced nor deleted."""
        with contextlib.suppress(FileNotFoundError):
            return self.url.bucket.metadata(self.url.key).etag == self.url.stat().etag
        return False


class _Identified(msgspec.Struct):
    """The one field of a commit marker that is needed to find the save's index."""

    id: str


def read_marker(folder: ObjectUrl) -> CommitMarker | None:
    """Returns the commit marker of the export or dump in this very folder, or None.

    The marker is its `export.json` or `manifest.json`, which is written last.
    """
    for url in (folder / name for name in MARKERS):
        with contextlib.suppress(FileNotFoundError):
            content, metadata = url.bucket.get(url.key)
            return CommitMarker(dataclasses.replace(url, metadata=metadata), content)
    return None


def has_marker(folder: ObjectUrl) -> bool:
    """Returns whether this very folder has a `manifest.json` or an `export.json`."""
    return any((folder / name).is_file() for name in MARKERS[::-1])


def committed_steps(
    directory: ObjectUrl, newest: int | None = None, known: Container[str] = ()
) -> list[int]:
    """Returns the steps of the committed saves in a callback's directory, oldest first.

    Args:
        newest: If given, only so many of the newest are looked for.
        known: The names of folders that need no request, since they are known to be committed.
    """

    def is_committed(step: int) -> bool:
        folder = step_folder(directory, step)
        return folder.name in known or (folder / MANIFEST_NAME).is_file()

    matches = (STEP.fullmatch(url.name) for url in directory.iterdir())
    unseen = sorted(int(match[1]) for match in matches if match)
    wanted = newest or len(unseen)
    found: list[int] = []
    while unseen and len(found) < wanted:
        batch = unseen[len(found) - wanted :]
        del unseen[-len(batch) :]
        found[:0] = itertools.compress(batch, map_concurrently(is_committed, batch))
    return found


class ObjectSave:
    """One save, with the objects of its files as they are now.

    Attributes:
        entries: The files whose objects are all there, with their present sizes and ETags.
        missing: For each other file, one of its objects that is missing.
        verified: The files whose objects still have the ETags that the save wrote them with.
        arrays: The files that have been opened as arrays, whose pages share `cache`.
    """

    def __init__(self, marker: CommitMarker) -> None:
        """Reads the index of the save that has this commit marker, and lists its objects."""
        self.marker = marker
        self.url = marker.url.parent
        save_id = marker.id
        index = read_index(self.url, save_id) if save_id else None
        if index:
            self.committed_ns = index.committed_ns
        elif marker.url.metadata:
            self.committed_ns = marker.url.metadata.st_mtime_ns
        else:
            self.committed_ns = 0
        # By file name: the objects of whole files, and a missing object of each other file.
        self.entries: dict[str, Entry] = {}
        self.missing: dict[str, ObjectUrl] = {}
        # The files whose objects still have the ETags that the save wrote them with.
        self.verified: set[str] = set()
        self._find_objects(index)
        self.cache = PageCache(arrays.CACHE_BYTES)
        self.arrays: dict[str, arrays.ObjectArray] = {}

    def _find_objects(self, index: SaveIndex | None) -> None:
        """Fills `entries`, `missing` and `verified`, by comparing the index with listings.

        Without an index, the files are whatever the save's own folder has, and none is verified.
        """
        folders = {self.url}
        if index:
            folders.update(entry.folder_url(self.url) for entry in index.files.values())
        listings = dict(zip(folders, map_concurrently(ObjectUrl.objects, folders), strict=True))
        expected = index.files if index else entries_of(listings[self.url])
        for name, entry in expected.items():
            folder = entry.folder_url(self.url)
            listing = listings[folder]
            if lost := [key for key in entry.names() if key not in listing]:
                self.missing[name] = folder / lost[0]
            elif name != self.marker.url.name:
                listed = [listing[key].stat() for key in entry.names()]
                parts = [(metadata.st_size, metadata.etag) for metadata in listed]
                self.entries[name] = dataclasses.replace(entry, parts=parts)
                if index and parts == entry.parts and all(etag for _, etag in parts):
                    self.verified.add(name)


@dataclasses.dataclass(frozen=True)
class BucketSavePath(SavePath):
    """A save's folder, or a folder or a file in it. `SavePath` describes the methods.

    Attributes:
        inner: The path relative to the save's folder, which is empty for that folder itself.
    """

    is_mapped: ClassVar[bool] = False

    save: ObjectSave
    inner: str = ""

    def __str__(self) -> str:
        return str(self.resolve())

    def __truediv__(self, name: str) -> "BucketSavePath":
        return BucketSavePath(self.save, f"{self.inner}/{name}".removeprefix("/"))

    def resolve(self) -> ObjectUrl:
        return self.save.url / self.inner if self.inner else self.save.url

    def exists(self) -> bool:
        return self.inner in ("", self.save.marker.url.name) or self.inner in self.save.entries

    def unverified(self, files: Iterable[File]) -> list[File]:
        """Returns the files whose objects are not known to have the ETags they were saved with."""
        return [file for file in files if (self / file.name).inner not in self.save.verified]

    def maybe_changed(self, files: Iterable[File]) -> list[File]:
        """Returns the files that may have been written to since the save, going by their ETags."""
        return self.unverified(files)

    def released(self) -> "BucketSavePath":
        """Returns itself, since it holds nothing that closes with the block that opened it."""
        return self

    def check_file(self, file: File) -> None:
        path = self / file.name
        if problem := size_problem(path, file, path.entry.size):
            raise DumpError(f"{problem} {CURE}")

    def read_range(self, start: int, stop: int, part_bytes: int) -> Iterator[memoryview]:
        return read_ahead(self.parts().read, start, stop, part_bytes)

    @property
    def entry(self) -> Entry:
        """This file's objects. Raises DumpError if the file or any of its objects is missing."""
        if self.inner not in self.save.entries:
            raise DumpError(
                f"{self.save.missing.get(self.inner, self)} is missing. Copy the save again with "
                "`keras-sharded-emb copy`, which brings what saves share, or use an earlier one."
            )
        return self.save.entries[self.inner]

    def open(self) -> BinaryIO:
        if self.inner == self.save.marker.url.name:
            return io.BytesIO(self.save.marker.content)
        return io.BufferedReader(RangeFile(self.parts().read, self.entry.size))

    def parts(self) -> "JoinedParts":
        """Returns a reader for this file's bytes, across the objects that hold them."""
        return JoinedParts(self.entry, self.save.url)

    def array(self, file: File, streaming: bool, files_beside: int) -> arrays.ObjectArray:
        """Opens a file of this folder as an array that streams. The save keeps one per file.

        `streaming` is ignored. `files_beside` files share the cache, which sets the size of a page.
        """
        path = self / file.name
        opened = self.save.arrays
        if path.inner not in opened:
            size = arrays.page_bytes(files_beside)
            pages = arrays.CheckedPages(path, path.parts().read, file, size, self.save.cache)
            opened[path.inner] = arrays.ObjectArray(pages, file)
        return opened[path.inner]

    def altered_files(self) -> list[str]:
        """Reads the files that the index has checksums for, and returns a message per failure.

        Those are the files that no manifest covers, such as a SavedModel's.
        """
        problems = []
        for name, entry in self.save.entries.items():
            if entry.crc32 is None:
                continue
            checksum = 0
            parts = (self / name).parts()
            for start, stop in spans(entry.size, 1):
                checksum = crc32(parts.read(start, stop), checksum)
            if checksum != entry.crc32:
                problems.append(f"{self / name} fails its checksum. Export again.")
        return problems

    def read_ahead(self, files: Iterable[File]) -> None:
        """Asks for small files together, where each would otherwise wait for the one before."""
        room = arrays.CACHE_BYTES // 2
        for file in files:
            if 0 < file.data_bytes <= min(room, arrays.page_bytes(1)):
                self.array(file, streaming=True, files_beside=1).pages.request(0)
                room -= file.data_bytes

    def finish_reading(self) -> None:
        """Reads each partly read checksum block to its end, and raises if one is damaged."""
        for array in self.save.arrays.values():
            array.pages.finish()


class JoinedParts:
    """Reads the objects of one file of the save in the folder `save`, as if they were one."""

    def __init__(self, entry: Entry, save: ObjectUrl) -> None:
        """Takes a file's `entry` in the index of the save at `save`, which lists its objects."""
        folder_url = entry.folder_url(save)
        named = zip(entry.names(), entry.parts, strict=True)
        self._parts = [
            dataclasses.replace(folder_url / name, metadata=ObjectMetadata(size, 0, etag))
            for name, (size, etag) in named
        ]
        # Where each object starts in the file, and last where the file ends.
        self._offsets = [0, *itertools.accumulate(size for size, _ in entry.parts)]

    def read(self, start: int, stop: int) -> memoryview:
        """Returns bytes `start` to `stop` of the file, with one request for each object."""
        chunks = []
        while start < stop:
            number = bisect.bisect_right(self._offsets, start) - 1
            part_start = self._offsets[number]
            chunk_stop = min(self._offsets[number + 1], stop)
            chunks.append(
                self._parts[number].read_range(start - part_start, chunk_stop - part_start)
            )
            start = chunk_stop
        return chunks[0] if len(chunks) == 1 else memoryview(b"".join(chunks))


@contextlib.contextmanager
def holding_save(url: ObjectUrl) -> Iterator[BucketSavePath]:
    """Opens the save or export at `url`, or a callback's newest save.

    A reader's lease keeps its objects until the block ends. If the save is replaced while it is
    being opened, the new one is opened instead.
    """
    while True:
        with contextlib.ExitStack() as stack:
            marker = _find_marker(url)
            # Credentials that can only read get no lease. Then a later save can end the reading.
            with contextlib.suppress(ObjectStoreError):
                lease = Lease(reader_url(marker.url.parent, marker.id or "0" * 16))
                stack.callback(lease.end)
            save = ObjectSave(marker)
            # A writer that came before the lease has replaced the commit marker by now.
            if marker.is_current():
                yield BucketSavePath(save)
                return


@contextlib.contextmanager
def holding_dump(url: ObjectUrl) -> Iterator[BucketSavePath]:
    """Opens a save as `holding_save` does, but of an export gives the `shards` folder."""
    is_shards = url.name == SHARDS and (url.parent / DESCRIPTION_NAME).is_file()
    with holding_save(url.parent if is_shards else url) as root:
        is_export = root.save.marker.url.name == DESCRIPTION_NAME
        if is_export and not (root / SHARDS / MANIFEST_NAME).exists():
            raise FileNotFoundError(
                f"The export {root} has no {SHARDS} folder. A self-contained one keeps its tables "
                "inside the SavedModel: use a checkpoint or a default export."
            )
        yield root / SHARDS if is_export else root


def _find_marker(url: ObjectUrl) -> CommitMarker:
    """Returns the commit marker of a callback's newest save at `url`, or else of `url` itself.

    A callback's saves are newer than one beside them; see `folders.find_dump`. Raises
    FileNotFoundError if there is no save.
    """
    while steps := committed_steps(url, newest=1):
        if marker := read_marker(step_folder(url, steps[-1])):
            return marker
    if marker := read_marker(url):
        return marker
    names = [child.name for child in url.iterdir()]
    reason = f"it has no {MANIFEST_NAME}" if names else "it does not exist"
    if SAVES in names or any(map(STEP.fullmatch, names)):
        reason = "no save there has finished"
    raise FileNotFoundError(f"There is no checkpoint or export at {url}: {reason}.")
