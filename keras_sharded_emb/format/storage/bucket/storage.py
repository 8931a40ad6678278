"""The storage at a URL in an object store."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import BinaryIO

from keras_sharded_emb.format.dump.errors import DumpError
from keras_sharded_emb.format.dump.export_format import (
    DESCRIPTION_NAME,
    EXTRA,
    GRAPH_NAME,
    UNCHECKED_NOTE,
    VARIABLE_NAMES,
    check_shards,
    read_description,
)
from keras_sharded_emb.format.dump.folders import SHARDS
from keras_sharded_emb.format.dump.parsing import read_manifest
from keras_sharded_emb.format.dump.paths import SavePath
from keras_sharded_emb.format.dump.verification import StartProgress, Verdict, find_all_problems
from keras_sharded_emb.format.locations import Location
from keras_sharded_emb.format.objects.errors import ObjectStoreError
from keras_sharded_emb.format.objects.url import ObjectUrl
from keras_sharded_emb.format.storage.bucket import leases, sweeping
from keras_sharded_emb.format.storage.bucket.downloads import copy_files, download
from keras_sharded_emb.format.storage.bucket.export_copy import ExportCopy
from keras_sharded_emb.format.storage.bucket.replacement import BucketReplacement
from keras_sharded_emb.format.storage.bucket.saves import (
    committed_steps,
    has_marker,
    holding_dump,
    holding_save,
)
from keras_sharded_emb.format.storage.interface import NameFilter, Storage, Validator
from keras_sharded_emb.format.storage.validators import dump_validator, validate_export


class BucketStorage(Storage):
    """A URL in an object store. `Storage` says what each method does."""

    location: ObjectUrl
    seek_buffer_bytes = 1 << 20

    def __init__(self, url: ObjectUrl) -> None:
        self.location = url
        self._sweeper = sweeping.RunSweeper(url)

    def __truediv__(self, name: str) -> "BucketStorage":
        return BucketStorage(self.location / name)

    def absolute_name(self) -> str:
        return str(self.location)

    def find(self) -> ObjectUrl | None:
        """Returns the object's URL with its metadata, or a folder's URL, or None if neither."""
        if self.location.is_file():
            return dataclasses.replace(self.location, metadata=self.location.stat())
        return self.location if self.location.is_dir() else None

    def may_hold_files(self) -> bool:
        """Returns False for a URL that a listing gave as an object, and True for any other."""
        return self.location.metadata is None

    def is_broken_link(self) -> bool:
        return False

    def files_below(self, is_wanted: NameFilter) -> list[Location]:
        objects = self.location.objects()
        return [url for name, url in objects.items() if all(map(is_wanted, name.split("/")))]

    def open_document(self) -> BinaryIO:
        try:
            return self.open_for_seeking()
        except FileNotFoundError:
            raise DumpError(f"{self.location} is missing. Copy the folder again, whole.") from None

    def open_for_seeking(self) -> BinaryIO:
        return self.location.open("rb", buffering=0)

    def local_copy(self, scratch: Path, is_wanted: NameFilter = bool) -> Path:
        return download(self.location, scratch, is_wanted)

    def current(self) -> "BucketStorage":
        """Returns itself, since a crash in a commit never leaves a bucket's save elsewhere."""
        return self

    def has_commit_marker(self) -> bool:
        return has_marker(self.location)

    def holds_dump(self) -> bool:
        """Returns whether it is a save, an export's shards, or a callback's directory of saves."""
        is_shards = self.location.name == SHARDS and has_marker(self.location.parent)
        return is_shards or has_marker(self.location) or bool(self.saved_steps(newest=1))

    def open_dump(self, *, keep: bool = True) -> contextlib.AbstractContextManager[SavePath]:
        # Objects are read where they are, and so are always kept.
        return holding_dump(self.location)

    def verify_save(self, progress: StartProgress) -> Verdict | None:
        """Reads every file of the dump or export there. Returns None if there is neither."""
        if not self.holds_dump():
            return None
        with holding_save(self.location) as save:
            if not (save / DESCRIPTION_NAME).exists():
                with holding_dump(save.resolve()) as dump:
                    return Verdict(find_all_problems(dump, read_manifest(dump), progress), [])
            problems = save.altered_files()
            problems += [
                f"{url} is missing. Export again."
                for name, url in save.save.missing.items()
                if not name.startswith((f"{SHARDS}/", f"{EXTRA}/"))
            ]
            description = read_description(save)
            for name in (GRAPH_NAME, VARIABLE_NAMES[0]):
                # Raises DumpError if the file is missing.
                (save / name).open().close()
            if description.table_uses:
                manifest = read_manifest(save / SHARDS)
                check_shards(save, description, manifest)
                problems += find_all_problems(save / SHARDS, manifest, progress)
        return Verdict(problems, [UNCHECKED_NOTE])

    def mirror_export(self, needs_rows: bool) -> Callable[[], Path]:
        """Returns a function that updates a local copy of the export, and gives its folder.

        Unless `needs_rows`, the copy may lack the tables' rows.
        """
        return ExportCopy(self.location, needs_rows).update

    def check_writable(self) -> None:
        leases.check_access(self.location)

    def stage(
        self,
        validator: Validator | None = None,
        token: str | None = None,
        source: Storage | None = None,
    ) -> BucketReplacement:
        """Returns a new save that will replace what is at this URL once it is committed.

        `validator` returns why existing files must stay, or None; without it they always must.
        `token` names the save, alike on all ranks. `source`, of which it is a copy, matters only
        for a local folder's permissions.
        """

        def validate() -> str | None:
            return validator(self) if validator else "it is not empty"

        return BucketReplacement(self.location, validate, token)

    def mode_of_copy(self, copy: Path) -> int:
        # A bucket's policy says nothing about the users of this host.
        return 0o777

    def copy_save(self, destination: Storage, progress: StartProgress) -> None:
        """Downloads the save into the destination's staging folder, checks it, and commits it."""
        with holding_save(self.location) as save:
            if (save / DESCRIPTION_NAME).exists():
                validator: Validator = validate_export
            else:
                validator = dump_validator(read_manifest(save).kind)
            with destination.stage(validator, source=self) as staging:
                copy_files(save, list(save.save.entries), staging, {}, set(), progress)

    def rename(self, name: str) -> None:
        sweeping.set_aside(self.location, self.location.parent / name)

    def discard(self, validator: Validator | None = None) -> None:
        """Deletes the checkpoint's manifest alone, unless `validator` gives a reason to keep it."""
        if validator is None or (has_marker(self.location) and not validator(self)):
            sweeping.discard(self.location)

    def sweep_save(self) -> None:
        """Deletes the objects of a discarded checkpoint that shares none with another."""
        sweeping.sweep_alone(self.location)

    def saved_steps(self, newest: int | None = None) -> list[int]:
        return committed_steps(self.location, newest, self._sweeper.committed)

    def remove_unfinished(self) -> None:
        """Does nothing, since `sweep_run` also deletes what killed saves have left."""

    def sweep_run(self, discarded: Collection[str]) -> None:
        """Deletes what a callback's discarded and killed saves left. A failure only warns."""
        try:
            self._sweeper.sweep(discarded)
        except (ObjectStoreError, DumpError) as error:
            warnings.warn(f"The saves are whole, but older objects remain. {error}", stacklevel=1)
