"""Local copies of what an object store holds."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from keras_sharded_emb.cache import cache_folder, exclusive
from keras_sharded_emb.dump import files
from keras_sharded_emb.dump.checksums import crc32_of_file
from keras_sharded_emb.dump.errors import DumpError
from keras_sharded_emb.dump.export_format import DESCRIPTION_NAME, read_description
from keras_sharded_emb.dump.folders import SAVES, SHARDS, Replacement, surviving
from keras_sharded_emb.dump.manifest import MANIFEST_NAME
from keras_sharded_emb.dump.parsing import read_manifest
from keras_sharded_emb.dump.remote.claims import claim, remove_unclaimed
from keras_sharded_emb.dump.remote.index import ROW_OBJECT
from keras_sharded_emb.dump.remote.saves import HeldObjects, holding_save, read_mark
from keras_sharded_emb.dump.verification import CURE, Progress, find_problems, verify
from keras_sharded_emb.objects.address import Address, PlaceLike, locate
from keras_sharded_emb.objects.client import ObjectChangedError
from keras_sharded_emb.objects.pages import PageCache, PagedFile, ReadRange
from keras_sharded_emb.objects.requests import for_each, impatiently
from keras_sharded_emb.specs.plan import format_bytes

PAGE_BYTES = 8 << 20
# A copy that no process has open goes after this long. A server that restarts sooner finds it.
IDLE_SECONDS = 3600
MOST_TRIES = 5
_TAGS = "tags.json"


class LocalExport:
    """A folder that holds the export at `place`: the place itself, or else a copy."""

    def __init__(self, place: PlaceLike, needs_rows: bool = True) -> None:
        self.place = locate(place).absolute()
        self._copy = (
            _ExportCopy(self.place, needs_rows) if isinstance(self.place, Address) else None
        )

    def update(self) -> Path:
        return self._copy.update() if self._copy else Path(str(self.place))


class _ExportCopy:
    """An export's copy in the cache folder. Processes on one host share it.

    Args:
        needs_rows: False if lookups read their rows from a shared store.
    """

    def __init__(self, address: Address, needs_rows: bool = True) -> None:
        self.address, self._needs_rows = address, needs_rows
        name = hashlib.sha256(ascii([address, needs_rows]).encode()).hexdigest()[:24]
        self._home = cache_folder() / "exports" / name
        self._home.parent.mkdir(exist_ok=True)
        with exclusive(self._home.parent / "lock"):
            self._home.mkdir(exist_ok=True)
            claim(self._home, self)
            remove_unclaimed(self._home.parent.iterdir(), IDLE_SECONDS)
        self._folder, self._tag = self._home / "export", ""
        # Those that this process has checked.
        self._sound: set[str] = set()

    def update(self) -> Path:
        """Returns the folder, once it holds the newest export. Without news that is one request."""
        # A server asks again soon, and must be able to stop meanwhile. A first load waits.
        manner = impatiently() if self._tag else contextlib.nullcontext()
        with manner, contextlib.suppress(FileNotFoundError):
            facts = (self.address / DESCRIPTION_NAME).stat()
            if facts.tag == self._tag and self._folder.exists():
                os.utime(self._home)
                return self._folder
        with exclusive(self._home / "lock"):
            for _ in range(MOST_TRIES - 1):
                with contextlib.suppress(ObjectChangedError):
                    return self._fetch()
            return self._fetch()

    def _fetch(self) -> Path:
        if (mark := read_mark(self.address)) is None or mark.address.name != DESCRIPTION_NAME:
            reason = (
                f"it has no {DESCRIPTION_NAME}" if self.address.exists() else "it does not exist"
            )
            raise FileNotFoundError(
                f"There is no export at {self.address}: {reason}. Give one that kse.export wrote."
            )
        with holding_save(self.address) as held, Replacement(self._folder, lambda _: None) as new:
            names = list(held.save.entries)
            if not (self._needs_rows or read_description(held).searches):
                names = [name for name in names if not name.startswith(f"{SHARDS}/")]
            tags = {x: [held.save.entries[x].parts, held.save.entries[x].crc32] for x in names}
            sound = copy_files(held, names, new, self._reusable(tags), self._sound)
            (new / _TAGS).write_bytes(msgspec.json.encode(tags))
        self._tag, self._sound = held.save.mark.address.stat().tag, sound
        return self._folder

    def _reusable(self, tags: dict[str, list]) -> dict[str, Path]:
        folder = surviving(self._folder)
        with contextlib.suppress(OSError, msgspec.DecodeError):
            had = msgspec.json.decode((folder / _TAGS).read_bytes(), type=dict)
            now = msgspec.json.decode(msgspec.json.encode(tags))
            return {x: folder / x for x in now if had.get(x) == now[x] and (folder / x).is_file()}
        return {}


def copy_files(
    held: HeldObjects,
    names: list[str],
    folder: Path,
    reusable: dict[str, Path],
    sound: set[str],
    progress: Callable[[int], Progress] = lambda _: lambda _: None,
) -> set[str]:
    """Copies a save's mark and these files, and checks them. Returns the rows' files that it has.

    Args:
        reusable: Local files that should be the same. One that is damaged is fetched after all.
        sound: Those of them that need no check.
    """
    entries, mark = held.save.entries, held.save.mark
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name in reusable:
            files.link_or_copy(reusable[name], folder / name)
    (folder / mark.address.name).write_bytes(mark.content)
    os.utime(folder / mark.address.name, ns=(held.save.committed_ns,) * 2)

    def fetch(wanted: list[str]) -> None:
        sources = {folder / x: ((held / x).parts().read, entries[x].size) for x in wanted}
        _download(sources, str(held), progress)

    def is_altered(name: str) -> bool:
        expected = entries[name].crc32
        return expected is not None and crc32_of_file(folder / name) != expected

    fetch([name for name in names if name not in reusable])
    fetch([name for name in reusable if is_altered(name)])
    for name in filter(is_altered, names):
        raise DumpError(f"{held / name} fails its checksum. {CURE}")
    inner = SHARDS if mark.address.name == DESCRIPTION_NAME else ""
    local, remote = folder / inner, held / inner if inner else held
    if (local / MANIFEST_NAME).exists():
        manifest = read_manifest(remote)
        rows = {(remote / file.name).inner: file for file in manifest.files()}
        old = {x: file for x, file in rows.items() if x in reusable and x not in sound}
        spoiled = [x for x, file in old.items() if find_problems(local, manifest, [file])]
        fetch(spoiled)
        new = [file for x, file in rows.items() if x not in reusable or x in spoiled]
        try:
            verify(local, manifest, new)
        except DumpError as error:
            raise DumpError(str(error).replace(str(local), str(remote))) from None
    return set(filter(ROW_OBJECT.fullmatch, names))


def download(address: Address, folder: Path, is_wanted: Callable[[str], object] = bool) -> Path:
    """Copies an object, or all below a prefix, into `folder`. Returns the local path for it."""
    path = folder / (address.name or "bucket")
    objects = {"": address} if address.is_file() else address.objects()
    if not objects:
        raise FileNotFoundError(f"{address} does not exist.")
    if any(name.startswith(f"{SAVES}/") for name in objects) and not read_mark(address):
        raise DumpError(
            f"Writing {address} has not finished. Wait, or delete it and write it again."
        )
    _download(
        {
            path / name: (x.read_range, x.stat().st_size)
            for name, x in objects.items()
            if not name or is_wanted(name)
        },
        str(address),
    )
    if "" not in objects:
        path.mkdir(exist_ok=True)
    return path


def _download(
    sources: Mapping[Path, tuple[ReadRange, int]],
    shown: str,
    progress: Callable[[int], Progress] = lambda _: lambda _: None,
) -> None:
    if not sources:
        return
    for path in sources:
        path.parent.mkdir(parents=True, exist_ok=True)
    total, place = sum(size for _, size in sources.values()), next(iter(sources)).parent
    if total > (free := shutil.disk_usage(place).free):
        raise OSError(
            f"A copy of {shown} needs {format_bytes(total)} in {place}, which has "
            f"{format_bytes(free)} free. Free some, or set KERAS_SHARDED_EMB_CACHE and TMPDIR."
        )
    advance = progress(total)

    def one(path: Path) -> None:
        read, size = sources[path]
        pages = PagedFile(read, size, PAGE_BYTES, PageCache(8 * PAGE_BYTES))
        # A new file, since the old one may be a link to one that is being served.
        path.unlink(missing_ok=True)
        with files.naming(path), open(path, "xb") as file:
            file.writelines(
                pages.parts(0, size) if size > PAGE_BYTES else [read(0, size)] if size else []
            )
        advance(size)

    for_each(one, [path for path, (_, size) in sources.items() if size <= PAGE_BYTES])
    for path in [path for path, (_, size) in sources.items() if size > PAGE_BYTES]:
        one(path)
