"""The storage at a path on a file system."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import BinaryIO

from keras_sharded_emb.format.dump.errors import DumpError
from keras_sharded_emb.format.dump.export_format import (
    DESCRIPTION_NAME,
    UNCHECKED_NOTE,
    check_export,
    check_shards,
    is_export,
)
from keras_sharded_emb.format.dump.files import open_regular
from keras_sharded_emb.format.dump.folders import (
    IGNORED_FILES,
    SHARDS,
    find_dump,
    step_folder,
    steps_in,
    surviving_folder,
)
from keras_sharded_emb.format.dump.manifest import MANIFEST_NAME
from keras_sharded_emb.format.dump.parsing import read_manifest
from keras_sharded_emb.format.dump.paths import LocalSavePath, SavePath
from keras_sharded_emb.format.dump.verification import (
    StartProgress,
    Verdict,
    find_all_problems,
    verify,
)
from keras_sharded_emb.format.locations import Location
from keras_sharded_emb.format.storage.folder.locking import discard_folder, holding_folder
from keras_sharded_emb.format.storage.folder.permissions import SavePermissions, mode_behind_parents
from keras_sharded_emb.format.storage.folder.replacement import FolderReplacement
from keras_sharded_emb.format.storage.interface import NameFilter, Storage, Validator
from keras_sharded_emb.format.storage.validators import dump_validator, validate_export

UNFINISHED = re.compile(r"\.((step|early-stopping)-[0-9]+|best)\.(saving|trash)-[0-9a-f]{16}")
COPY_BYTES = 8 << 20


class FolderStorage(Storage):
    """A path on a file system. `Storage` says what each method does."""

    location: Path
    seek_buffer_bytes = 1 << 16

    def __init__(self, path: Path) -> None:
        self.location = path

    def __truediv__(self, name: str) -> "FolderStorage":
        return FolderStorage(self.location / name)

    def absolute_name(self) -> str:
        # Links are not followed: one that moves from export to export stands for one model.
        return os.path.abspath(self.location)

    def find(self) -> Path | None:
        return self.location if self.location.is_symlink() or self.location.exists() else None

    def may_hold_files(self) -> bool:
        return self.location.is_dir()

    def is_broken_link(self) -> bool:
        return self.location.is_symlink() and not self.location.exists()

    def files_below(self, is_wanted: NameFilter) -> list[Location]:
        # A link that leads nowhere is kept, so that it is reported and not passed over.
        paths: list[Location] = []
        for entry in self.location.iterdir():
            if is_wanted(entry.name):
                paths += FolderStorage(entry).files_below(is_wanted) if entry.is_dir() else [entry]
        return sorted(paths, key=str)

    def open_document(self) -> BinaryIO:
        return open_regular(self.location)

    def open_for_seeking(self) -> BinaryIO:
        return self.location.open("rb")

    def local_copy(self, scratch: Path, is_wanted: NameFilter = bool) -> Path:
        """Returns the path itself, since it is already local."""
        return self.location

    def current(self) -> "FolderStorage":
        """Returns where the save is: here, or beside it if a crash has interrupted a swap."""
        return FolderStorage(surviving_folder(self.location))

    def has_commit_marker(self) -> bool:
        return any((self.location / name).is_file() for name in (MANIFEST_NAME, DESCRIPTION_NAME))

    def holds_dump(self) -> bool:
        """Returns whether it is a save or a callback's directory. Raises if nothing is there."""
        try:
            find_dump(self.location)
        except FileNotFoundError:
            if not self.location.exists():
                raise FileNotFoundError(f"{self.location} does not exist.") from None
            return False
        return True

    def open_dump(self, *, keep: bool = True) -> contextlib.AbstractContextManager[SavePath]:
        """Opens the dump there. With `keep`, a lock keeps its files even if it is replaced."""
        if keep:
            return holding_folder(self.location)
        return contextlib.nullcontext(LocalSavePath(find_dump(self.location)))

    def verify_save(self, progress: StartProgress) -> Verdict | None:
        """Reads every file of the dump or export there. Returns None if there is neither."""
        folder = surviving_folder(self.location)
        if is_export(folder):
            return Verdict(_verify_export(folder, progress), [UNCHECKED_NOTE])
        if self.holds_dump():
            return Verdict(_verify_dump(self.location, progress), [])
        return None

    def mirror_export(self, needs_rows: bool) -> Callable[[], Path]:
        """Returns a function that gives the export's own folder, since it needs no local copy."""
        return lambda: self.location

    def check_writable(self) -> None:
        """Does nothing, since a folder needs no credentials."""

    def stage(
        self,
        validator: Validator | None = None,
        token: str | None = None,
        source: Storage | None = None,
    ) -> FolderReplacement:
        """Returns a new save that will replace this folder once it is committed.

        `validator` returns why existing files must stay, or None; without it they always must.
        `token` names the save, alike on all ranks. If it is a copy of `source`, a new folder is
        closed to those who cannot read that.
        """

        def validate(folder: Path) -> str | None:
            return validator(FolderStorage(folder)) if validator else "it is not empty"

        mode = source.mode_of_copy(self.location) if source else 0o777
        return FolderReplacement(self.location, validate, token, mode)

    def mode_of_copy(self, copy: Path) -> int:
        """Returns the mode for a copy's folder, so that it lets nobody new read the save."""
        folder = surviving_folder(self.location)
        return SavePermissions(folder).mode_of_copy & mode_behind_parents(folder, copy)

    def copy_save(self, destination: Storage, progress: StartProgress) -> None:
        folder = surviving_folder(self.location).absolute()
        if is_export(folder):
            self._copy_export(folder, destination, progress)
        else:
            self._copy_dump(destination, progress)

    def rename(self, name: str) -> None:
        surviving_folder(self.location).rename(self.location.parent / name)

    def discard(self, validator: Validator | None = None) -> None:
        """Deletes the checkpoint's folder, unless `validator` gives a reason to keep it."""
        current = self.current()
        if current.location.is_dir() and not (validator and validator(current)):
            discard_folder(current.location, self.location)

    def sweep_save(self) -> None:
        """Does nothing, since `discard` has deleted the files."""

    def saved_steps(self, newest: int | None = None) -> list[int]:
        steps = steps_in(self.location)
        return steps[-newest:] if newest else steps

    def remove_unfinished(self) -> None:
        """Deletes the hidden folders that killed saves have left in a callback's directory."""
        if self.location.is_dir():
            for name in filter(UNFINISHED.fullmatch, os.listdir(self.location)):
                # The second path only gives the name for a folder that a reader still holds.
                discard_folder(self.location / name, step_folder(self.location, 0))

    def sweep_run(self, discarded: Collection[str]) -> None:
        """Does nothing, since the file system frees a shared file with its last link."""

    def _copy_export(self, folder: Path, destination: Storage, progress: StartProgress) -> None:
        """Copies the export in `folder`, and commits the copy only if it passes its checks."""

        def ignored(_: str, names: list[str]) -> list[str]:
            return list(filter(IGNORED_FILES.fullmatch, names))

        with destination.stage(validate_export, source=self) as staging:
            for entry in folder.iterdir():
                if IGNORED_FILES.fullmatch(entry.name):
                    continue
                # One by one, since `copytree` would give the staging folder the source's mode.
                if entry.is_dir():
                    shutil.copytree(entry, staging / entry.name, ignore=ignored)
                else:
                    shutil.copy2(entry, staging)
            # Checked afterwards, since a newer export may take the folder's place meanwhile.
            try:
                problems = _verify_export(staging, progress)
            except DumpError as error:
                problems = [str(error)]
            if problems:
                raise DumpError(problems[0].replace(str(staging), str(folder)))

    def _copy_dump(self, destination: Storage, progress: StartProgress) -> None:
        """Checks the dump here, and copies its files and its manifest."""
        with self.open_dump() as folder:
            manifest = read_manifest(folder)
            with destination.stage(dump_validator(manifest.kind), source=self) as staging:
                verify(folder, manifest, progress=progress(manifest.total_bytes))
                for name in (*(file.name for file in manifest.files()), MANIFEST_NAME):
                    with (folder / name).open() as old, open(staging / name, "xb") as new:
                        shutil.copyfileobj(old, new, COPY_BYTES)


def _verify_export(folder: Path, progress: StartProgress) -> list[str]:
    """Returns the problems in an export's rows, and raises DumpError for one in its other files."""
    description = check_export(folder)
    if not description.table_uses:
        return []
    shards = find_dump(folder / SHARDS)
    check_shards(folder, description, read_manifest(shards))
    return _verify_dump(shards, progress)


def _verify_dump(path: Path, progress: StartProgress) -> list[str]:
    """Reads all files of the dump at `path`, and returns a message for each damaged one."""
    with holding_folder(path) as folder:
        return find_all_problems(folder, read_manifest(folder), progress)
