"""Deletes the objects that no save needs.

What is deleted was always listed before the look at what is needed. A reader takes its lease
before it checks that its save still has its commit marker, and a writer keeps a lease on its base
until its own index is there. So nothing can come to need an object between the look and the
deletion.

A save's *bookkeeping* is the objects directly in its `.saves` folder: indexes, leases, and the note
that it was discarded.
"""

import re
from collections.abc import Collection, Iterable

from keras_sharded_emb.format.dump.errors import DumpError
from keras_sharded_emb.format.dump.export_format import GRAPH_NAME
from keras_sharded_emb.format.dump.folders import IN_A_RUN, SAVES, SHARDS, STEP
from keras_sharded_emb.format.dump.manifest import MANIFEST_NAME, new_id
from keras_sharded_emb.format.objects.requests import map_concurrently
from keras_sharded_emb.format.objects.url import ObjectUrl
from keras_sharded_emb.format.storage.bucket import index
from keras_sharded_emb.format.storage.bucket.leases import LEASE, is_live
from keras_sharded_emb.format.storage.bucket.saves import ObjectSave, has_marker, read_marker

# The relative keys that a save may have written. No others are ever deleted.
_SAVE_OBJECT = re.compile(
    rf"{index.ROW_OBJECT.pattern}|({re.escape(SAVES)}|variables|assets)/.*|{GRAPH_NAME}"
    rf"|fingerprint\.pb|{SHARDS}/{MANIFEST_NAME}"
)
_REMOVED = "removed"


def sweep_replaced(folder: ObjectUrl, save_id: str, listed: dict[str, ObjectUrl]) -> None:
    """Deletes the objects of the saves that a commit has replaced, unless they are still needed.

    The new save, a save that is being read, or another step of the same run may need one.

    Args:
        folder: Where the new save is.
        save_id: The id of the new save.
        listed: The folder's objects by relative key. They were listed before the commit, so no
            other writer of these objects can still commit.
    """
    bookkeeping = _bookkeeping_in(folder)
    needed: set[ObjectUrl] = set()
    needed_ids = {save_id}
    for lease in filter(is_live, bookkeeping):
        match = LEASE.fullmatch(lease.name)
        if match and match[2] == "reader":
            needed.add(lease)
            needed_ids.add(match[1])
    for needed_id in needed_ids:
        objects = _objects_of(folder, needed_id)
        if objects is None:
            # Without its index, there is no telling what that save needs.
            return
        needed |= objects
    garbage = {
        url
        for name, url in listed.items()
        if _SAVE_OBJECT.fullmatch(name) and not name.startswith(f"{SAVES}/{save_id}/")
    }
    garbage -= needed
    # Leases that have ended since the listing. A missing key makes a batch of deletions slow.
    garbage -= {url for url in garbage if url.parent == folder / SAVES} - bookkeeping
    has_rows = any(index.ROW_OBJECT.fullmatch(url.name) for url in garbage)
    if has_rows and IN_A_RUN.fullmatch(folder.name):
        sharers = [other for other in _folders_in(folder.parent) if _may_share(other, folder)]
        garbage -= set().union(*map_concurrently(_needed_by, sharers))
    delete(garbage)


class RunSweeper:
    """Empties the folders of a callback's discarded and killed saves, but for what others share.

    A job changes only its newest step and `best`. So what one sweep has learnt of the other saves
    serves the next, whose requests then do not grow with their number.

    Attributes:
        committed: The names of the folders that were seen to have a save.
    """

    def __init__(self, directory: ObjectUrl) -> None:
        self._directory = directory
        self.committed: set[str] = set()
        # The names of the swept folders that hold only what other saves need.
        self._shared: set[str] = set()
        # By the name of a save's folder, the names of the folders that its objects are in.
        self._sources: dict[str, set[str]] = {}

    def sweep(self, discarded: Collection[str]) -> None:
        """Sweeps once. `discarded` names the folders whose saves have gone since the last time."""
        for name in discarded:
            self.committed.discard(name)
            self._sources.pop(name, None)
            self._shared.clear()
        folders = _folders_in(self._directory)
        abandoned = self._find_abandoned(folders)
        if not abandoned:
            return
        others = [folder for folder in folders if folder not in abandoned]
        needed = self._needed_from({folder.name for folder in abandoned}, others)
        for folder, listed in abandoned.items():
            ours = {url for name, url in listed.items() if _SAVE_OBJECT.fullmatch(name)}
            bookkeeping = {url for url in ours if url.parent == folder / SAVES}
            delete(ours - bookkeeping - needed)
            # The bookkeeping shows that the folder is ours, and so goes last.
            if ours.isdisjoint(needed):
                delete(bookkeeping)
            else:
                self._shared.add(folder.name)

    def _find_abandoned(self, folders: list[ObjectUrl]) -> dict[ObjectUrl, dict[str, ObjectUrl]]:
        """Returns those of the folders that have a save's remains, each with its objects."""
        known = self.committed | self._shared
        unknown = [url for url in folders if IN_A_RUN.fullmatch(url.name) and url.name not in known]
        abandoned = {}
        for folder, is_committed in zip(
            unknown, map_concurrently(has_marker, unknown), strict=True
        ):
            if is_committed:
                self.committed.add(folder.name)
                continue
            listed = folder.objects()
            if _is_abandoned(folder, listed):
                abandoned[folder] = listed
        return abandoned

    def _needed_from(self, names: set[str], others: list[ObjectUrl]) -> set[ObjectUrl]:
        """Returns objects that the saves in `others` need, with all those in the named folders."""
        steps = (_step_of(name) or 0 for name in self.committed if STEP.fullmatch(name))
        newest = max(steps, default=0)
        sharers = [
            url for url in others if not names.isdisjoint(self._sources.get(url.name, names))
        ]
        needed: set[ObjectUrl] = set()
        for folder, objects in zip(sharers, map_concurrently(_needed_by, sharers), strict=True):
            needed |= objects
            step = _step_of(folder.name)
            if folder.name in self.committed and step is not None and step < newest:
                depth = len(self._directory.parts)
                self._sources[folder.name] = {url.parts[depth] for url in objects}
        return needed


def discard(folder: ObjectUrl) -> None:
    """Deletes a checkpoint's manifest. `RunSweeper` or `sweep_alone` deletes its objects."""
    # A later sweep deletes only from a folder that has something in `.saves`.
    (folder / SAVES / _REMOVED).write_bytes(b"")
    delete([folder / MANIFEST_NAME])


def sweep_alone(folder: ObjectUrl) -> None:
    """Deletes the objects of a discarded checkpoint that no other can share objects with."""
    listed = folder.objects()
    if _is_abandoned(folder, listed):
        delete(url for name, url in listed.items() if _SAVE_OBJECT.fullmatch(name))


def set_aside(folder: ObjectUrl, destination: ObjectUrl) -> None:
    """Moves a checkpoint to a folder beside it, as a rename would on a file system.

    The objects stay where they are, and the new folder's index refers to them.
    """
    marker = read_marker(folder)
    if marker is None:
        return
    try:
        entries = ObjectSave(marker).entries
    except DumpError:
        entries = index.entries_of(folder.objects())
    moved = {name: entry.moved(folder, destination) for name, entry in entries.items()}
    index.write_index(destination, marker.id or new_id(), moved)
    (destination / MANIFEST_NAME).write_bytes(marker.content)
    discard(folder)


def delete(objects: Iterable[ObjectUrl]) -> None:
    """Deletes objects, which must all be in one bucket."""
    urls = sorted(objects)
    if urls:
        urls[0].bucket.delete([url.key for url in urls])


def _bookkeeping_in(folder: ObjectUrl) -> set[ObjectUrl]:
    """Lists the objects directly in a save's `.saves` folder, such as indexes and leases."""
    return {url for url in (folder / SAVES).iterdir() if url.metadata}


def _is_abandoned(folder: ObjectUrl, listed: dict[str, ObjectUrl]) -> bool:
    """Returns whether a folder has the remains of a save, with no commit marker or live lease.

    `listed` is the folder's objects. One with nothing in `.saves` does not count, since someone
    may be uploading it with another tool.
    """
    bookkeeping = _bookkeeping_in(folder)
    if not listed or not bookkeeping or any(map(is_live, bookkeeping)):
        return False
    # The commit marker is checked last, since a writer makes it before its lease ends.
    return not has_marker(folder)


def _folders_in(directory: ObjectUrl) -> list[ObjectUrl]:
    return [url for url in directory.iterdir() if not url.metadata]


def _step_of(name: str) -> int | None:
    """Returns the step in the name of a folder in a callback's directory, if it has one."""
    match = IN_A_RUN.fullmatch(name)
    return int(match[1]) if match and match[1] else None


def _may_share(other: ObjectUrl, folder: ObjectUrl) -> bool:
    """Returns whether a save in `other` can name objects in `folder`, which is beside it."""
    if not STEP.fullmatch(folder.name):
        # Only a step is the base of increments. Any other save is shared by being set aside.
        return f"-{folder.name}-" in other.name
    other_step = _step_of(other.name)
    return other != folder and (other_step is None or other_step >= (_step_of(folder.name) or 0))


def _needed_by(folder: ObjectUrl) -> set[ObjectUrl]:
    """Returns the objects that any of a folder's indexes names, with those indexes."""
    needed: set[ObjectUrl] = set()
    for url in (folder / SAVES).iterdir():
        if match := index.INDEX.fullmatch(url.name):
            needed |= _objects_of(folder, match[1]) or set()
    return needed


def _objects_of(folder: ObjectUrl, save_id: str) -> set[ObjectUrl] | None:
    """Returns a save's index and all the objects that it names, or None if it has no index.

    A damaged index raises DumpError, which ends the sweep.
    """
    save_index = index.read_index(folder, save_id)
    if save_index is None:
        return None
    objects = {
        entry.folder_url(folder) / name
        for entry in save_index.files.values()
        for name in entry.names()
    }
    return objects | {index.index_url(folder, save_id)}
