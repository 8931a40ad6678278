"""The names of a save's folders, and where on a file system a path's dump is."""

import contextlib
import os
import re
from pathlib import Path
from typing import TypeVar

from keras_sharded_emb.format.dump.errors import DumpError
from keras_sharded_emb.format.dump.manifest import MANIFEST_NAME
from keras_sharded_emb.format.dump.parsing import FILE_NAME
from keras_sharded_emb.format.locations import Location

SHARDS = "shards"
STEP = re.compile(r"step-([0-9]{9,18})")
# The saves in a `Checkpoint` callback's directory. Group 1 is the step, which `best` lacks.
IN_A_RUN = re.compile(r"(?:step|early-stopping)-([0-9]+)|best")
# In a bucket, the folder inside a save's own for its index and its leases.
SAVES = ".saves"
# That, and what file systems and file browsers leave in any folder.
IGNORED_FILES = re.compile(r"\.saves|\.DS_Store|Thumbs\.db|\.nfs[0-9a-f]+|\.fuse_hidden[0-9a-f]+")
AnyLocation = TypeVar("AnyLocation", bound=Location)


def step_folder(directory: AnyLocation, step: int) -> AnyLocation:
    """Returns where the `Checkpoint` callback saves this step."""
    return directory / f"step-{step:09d}"  # type: ignore[return-value]


def hidden_sibling(path: Path, suffix: str) -> Path:
    """Returns `.<name>.<suffix>` beside `path`, for a save that is being written or removed."""
    return path.parent / f".{path.name}.{suffix}"


def surviving_folder(path: Path) -> Path:
    """Returns `path`, or the folder that was there if a crash came between a swap's two renames."""
    if not path.exists():
        previous = hidden_sibling(path.resolve(), "previous")
        if previous.is_dir():
            return previous
    return path


def steps_in(directory: Path) -> list[int]:
    """Returns the steps at which the `Checkpoint` callback has saved there, oldest first."""
    names: list[str] = []
    # Another job may be swapping the folder.
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        names = os.listdir(directory)
    pattern = r"step-([0-9]{9,18})|\.step-([0-9]{9,18})\.previous"
    matches = (re.fullmatch(pattern, name) for name in names)
    return sorted({int(match[1] or match[2]) for match in matches if match})


def find_dump(path: Path) -> Path:
    """Returns the folder with the manifest: `path`, its `shards`, or a callback's newest save."""
    found = surviving_folder(path)
    # These first: a save beside them is older, since it cannot be replaced once they are there.
    if steps := steps_in(found):
        return surviving_folder(step_folder(found, steps[-1]))
    for folder in (found, surviving_folder(found / SHARDS)):
        if os.path.lexists(folder / MANIFEST_NAME):
            return folder
    if found.is_dir() and any(map(FILE_NAME.fullmatch, os.listdir(found))):
        raise DumpError(f"{found / MANIFEST_NAME} is missing. Copy the folder again, whole.")
    if found.is_file():
        raise FileNotFoundError(
            f"{path} is a file, and a checkpoint or an export is a folder. Keras's own files open "
            "with keras.saving.load_model."
        )
    if found.exists():
        raise FileNotFoundError(
            f"{path} is not a checkpoint or an export: {path / MANIFEST_NAME} is missing."
        )
    raise FileNotFoundError(f"There is no checkpoint or export at {path}: it does not exist.")
