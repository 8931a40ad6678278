"""What can be done at a location, whether it is in a folder or in a bucket."""

import abc
import contextlib
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import BinaryIO

from keras_sharded_emb.format.dump.manifest import File
from keras_sharded_emb.format.dump.paths import SavePath
from keras_sharded_emb.format.dump.sinks import Sinks
from keras_sharded_emb.format.dump.verification import StartProgress, Verdict
from keras_sharded_emb.format.locations import Location

# Is given a folder with files in it. Returns why it must not be replaced, or None if it may be.
Validator = Callable[["Storage"], str | None]
NameFilter = Callable[[str], object]


class NewSave(abc.ABC):
    """A save on its way to `path`, where a crash at any moment leaves the old one or the new one.

    The stages are `prepare`, writing into `staging`, and `commit`. A `with` block runs them, and
    abandons the save on an exception. Of several ranks, each makes this object with the same token,
    and only one prepares and commits.

    Attributes:
        path: Where the save will be.
        staging: A local folder for its files.
    """

    path: Location
    staging: Path

    @abc.abstractmethod
    def prepare(self) -> None:
        """Makes `staging`. Raises FileExistsError if what is at `path` must not be replaced."""

    @abc.abstractmethod
    def is_visible(self) -> bool:
        """Returns whether this rank sees what another has prepared."""

    @abc.abstractmethod
    def sinks(self, folder: Path, save_id: str, overlaps: bool) -> Sinks:
        """Returns where to write the rows of the dump in `folder`: `staging`, or a folder in it.

        `save_id` starts the files' names. `overlaps` lets local writes run in the background.
        """

    @abc.abstractmethod
    def carry_over(self, kept: Iterable[File], source: SavePath, folder: Path) -> None:
        """Gives the dump in `folder` files of an earlier dump, without copying them if possible."""

    @abc.abstractmethod
    def keep(self, name: str) -> None:
        """Lets a folder of the user's that is in `path` stay there."""

    @abc.abstractmethod
    def written(self, folder: Path) -> SavePath:
        """Opens the dump in `folder`, to read it back before the commit."""

    @abc.abstractmethod
    def commit(self) -> None:
        """Makes it the save at `path`, and removes the one that was there."""

    @abc.abstractmethod
    def abandon(self) -> None:
        """Removes what has been written, unless that is committed, and then closes."""

    @abc.abstractmethod
    def close(self) -> None:
        """Frees what this rank holds. Every rank calls it last."""

    def __enter__(self) -> Path:
        try:
            self.prepare()
        except BaseException:
            self.abandon()
            raise
        return self.staging

    def __exit__(self, error_type: type | None, *_: object) -> None:
        """Commits unless the block has failed. `abandon` then cleans up, and spares a commit."""
        try:
            if error_type is None:
                self.commit()
        finally:
            self.abandon()


class Storage(abc.ABC):
    """The operations on one `location` that a folder and a bucket do differently.

    For those that they do alike, such as `iterdir`, an `ObjectUrl` has the methods of a `Path`.

    Attributes:
        seek_buffer_bytes: How much a reader that jumps about a file should ask for at once.
    """

    location: Location
    seek_buffer_bytes: int

    # Files

    @abc.abstractmethod
    def __truediv__(self, name: str) -> "Storage":
        """Returns the storage of a file or a folder in this folder."""

    @abc.abstractmethod
    def absolute_name(self) -> str:
        """Returns the location in a form that is the same from any working directory."""

    @abc.abstractmethod
    def find(self) -> Location | None:
        """Returns the location as a listing would give it, or None if nothing has this name."""

    @abc.abstractmethod
    def may_hold_files(self) -> bool:
        """Returns False if it is known, without a request, not to be a folder."""

    @abc.abstractmethod
    def is_broken_link(self) -> bool:
        """Returns whether it is a symbolic link to nothing."""

    @abc.abstractmethod
    def files_below(self, is_wanted: NameFilter) -> list[Location]:
        """Returns the files at any depth, in order, for which each name on the way is wanted."""

    @abc.abstractmethod
    def open_document(self) -> BinaryIO:
        """Opens a file of a save, to read it whole. Raises DumpError if it is missing."""

    @abc.abstractmethod
    def open_for_seeking(self) -> BinaryIO:
        """Opens a file for a reader that jumps about it, so nothing is fetched ahead."""

    @abc.abstractmethod
    def local_copy(self, scratch: Path, is_wanted: NameFilter = bool) -> Path:
        """Returns a local path with the same contents: the location, or a copy in `scratch`.

        A folder's copy may lack the files whose relative paths are not wanted.
        """

    # Reading saves

    @abc.abstractmethod
    def current(self) -> "Storage":
        """Returns where this location's save is: after a crash in a commit, perhaps beside it."""

    @abc.abstractmethod
    def has_commit_marker(self) -> bool:
        """Returns whether this very folder has a manifest or an export's description."""

    @abc.abstractmethod
    def holds_dump(self) -> bool:
        """Returns whether it is a checkpoint, an export or a `Checkpoint` callback's directory.

        It may raise FileNotFoundError if nothing at all is there.
        """

    @abc.abstractmethod
    def open_dump(self, *, keep: bool = True) -> contextlib.AbstractContextManager[SavePath]:
        """Opens the dump there, an export's shards, or a callback's newest save.

        Args:
            keep: Whether its files must stay until the block ends, even if a newer save replaces
                it. They are then removed by the save after that.
        """

    @abc.abstractmethod
    def verify_save(self, progress: StartProgress) -> Verdict | None:
        """Reads every file of the save there. Returns None if there is no save."""

    @abc.abstractmethod
    def mirror_export(self, needs_rows: bool) -> Callable[[], Path]:
        """Returns a function that gives a local folder with the newest export at this location.

        Unless `needs_rows`, a copy may lack the tables' rows.
        """

    # Writing saves

    @abc.abstractmethod
    def check_writable(self) -> None:
        """Raises now if credentials would not allow a later save there."""

    @abc.abstractmethod
    def stage(
        self,
        validator: Validator | None = None,
        token: str | None = None,
        source: "Storage | None" = None,
    ) -> NewSave:
        """Returns the save that is to replace what is there.

        Args:
            validator: Decides on a folder with files in it. By default none is replaced.
            token: Names the save while it is written. All ranks give the same.
            source: What it is a copy of. A new folder is closed to those who cannot read that.
        """

    @abc.abstractmethod
    def mode_of_copy(self, copy: Path) -> int:
        """Returns the mode for the folder of a local copy, so that it lets nobody new read it."""

    @abc.abstractmethod
    def copy_save(self, destination: "Storage", progress: StartProgress) -> None:
        """Copies the save there, or a callback's newest, unchanged and checked."""

    @abc.abstractmethod
    def rename(self, name: str) -> None:
        """Gives the checkpoint there another name in the same directory."""

    @abc.abstractmethod
    def discard(self, validator: Validator | None = None) -> None:
        """Removes the checkpoint there, unless `validator` gives a reason to keep it.

        In a bucket, only a later `sweep_save` or `sweep_run` frees its space.
        """

    @abc.abstractmethod
    def sweep_save(self) -> None:
        """Frees the space of a discarded checkpoint that shares no files with another."""

    # A `Checkpoint` callback's directory

    @abc.abstractmethod
    def saved_steps(self, newest: int | None = None) -> list[int]:
        """Returns the steps at which the callback has saved there, oldest first.

        With `newest`, it looks only for so many of the last ones.
        """

    @abc.abstractmethod
    def remove_unfinished(self) -> None:
        """Removes what killed saves left, where `sweep_run` does not. No save may be running."""

    @abc.abstractmethod
    def sweep_run(self, discarded: Collection[str]) -> None:
        """Frees the space of the discarded saves, but for the files that other saves share.

        This object may remember the saves that it has seen, so as not to ask for each again. So
        `discarded` must name the folders whose saves were discarded since its last call.
        """


def refusal(location: Location, reason: str) -> FileExistsError:
    """Returns the error for something that a save must not replace."""
    return FileExistsError(
        f"Refusing to replace {location}: {reason}. Choose a new folder, such as one inside or "
        "beside it."
    )
