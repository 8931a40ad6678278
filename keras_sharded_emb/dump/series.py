"""The numbered saves in a `Checkpoint` callback's directory: which to add to, and which to drop."""

import os
import re
from pathlib import Path

from keras_sharded_emb.dump.errors import DumpError
from keras_sharded_emb.dump.folders import (
    discard,
    dump_objection,
    saved_steps,
    step_folder,
    surviving,
)
from keras_sharded_emb.dump.manifest import Manifest
from keras_sharded_emb.dump.parsing import read_manifest

# The key in a save's metadata for the steps of the weights that `EarlyStopping` would go back to.
KEPT_WEIGHTS = "early_stopping"
UNFINISHED = re.compile(r"\.((step|early-stopping)-[0-9]+|best)\.(saving|trash)-[0-9a-f]{16}")


def kept_weights_folder(directory: Path, step: int) -> Path:
    return directory / f"early-stopping-{step:09d}"


def base_step(directory: Path, step: int, keep: int | None) -> int | None:
    """The save that an increment at `step` should add to, if any.

    It shares no file with the newest other save, so that no damaged file can take both. Saves thus
    alternate between two chains.
    """
    steps = saved_steps(directory)
    others = [each for each in steps if each != step]
    if keep == 1 or not others:
        return max(steps, default=None)
    newest = _files(directory, others[-1])
    for candidate in [each for each in steps if each != others[-1]][:-3:-1]:
        if (files := _files(directory, candidate)) and not files & newest:
            return candidate
    return None


def prune_steps(directory: Path, keep: int | None) -> None:
    """Deletes what killed saves left, and all but the newest `keep` checkpoints."""
    names = os.listdir(directory) if directory.is_dir() else []
    for name in filter(UNFINISHED.fullmatch, names):
        discard(directory / name, step_folder(directory, 0))
    for step in saved_steps(directory)[:-keep] if keep else ():
        _discard_save(step_folder(directory, step))


def prune_kept_weights(directory: Path, wanted: list[int]) -> None:
    """Deletes those that are not `wanted`, and that no save refers to."""
    folders = set(directory.glob("early-stopping-*"))
    folders -= {kept_weights_folder(directory, step) for step in wanted}
    for step in saved_steps(directory) if folders else ():
        manifest = _manifest(directory, step)
        for kept in manifest.metadata.get(KEPT_WEIGHTS, []) if manifest else []:
            folders.discard(kept_weights_folder(directory, kept or 0))
    for folder in folders:
        _discard_save(folder)


def _discard_save(path: Path) -> None:
    folder = surviving(path)
    # A save that someone has put other files in is theirs now.
    if folder.is_dir() and not dump_objection(folder, "checkpoint"):
        discard(folder, path)


def _manifest(directory: Path, step: int) -> Manifest | None:
    try:
        return read_manifest(surviving(step_folder(directory, step)))
    except DumpError:
        return None


def _files(directory: Path, step: int) -> set[str]:
    manifest = _manifest(directory, step)
    return {file.name for file in manifest.files()} if manifest else set()
