"""Thins out the numbered saves in a `Checkpoint` callback's directory."""

import os
import re
from pathlib import Path

from keras_sharded_emb.dump.folders import (
    discard,
    dump_objection,
    saved_steps,
    step_folder,
    surviving,
)

UNFINISHED = re.compile(r"\.step-[0-9]+\.(saving|trash)-[0-9a-f]{16}")


def prune_steps(directory: Path, keep: int | None) -> None:
    """Deletes what killed saves left, and all but the newest `keep` checkpoints."""
    for name in filter(UNFINISHED.fullmatch, os.listdir(directory)):
        discard(directory / name, step_folder(directory, 0))
    for step in saved_steps(directory)[:-keep] if keep else ():
        path = step_folder(directory, step)
        folder = surviving(path)
        # A save that someone has put other files in is theirs now.
        if folder.is_dir() and not dump_objection(folder, "checkpoint"):
            discard(folder, path)
