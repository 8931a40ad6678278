"""Finds the files that a user means."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def find_files(files: Files) -> list[Path]:
    """Expands paths and globs, in an order that is the same on every rank."""
    return [path for pattern in patterns_in(files) for path in _expand(pattern)]


def patterns_in(files: Files) -> list[str]:
    patterns = [files] if isinstance(files, str | os.PathLike) else list(files)
    if not patterns:
        raise ValueError("The list of files is empty. Pass a path, a glob or a list of them.")
    return [os.path.expanduser(pattern) for pattern in patterns]


def matches(pattern: str) -> list[str]:
    # A name such as "day[1].tsv" is a file before it is a glob.
    names = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
    if not names:
        raise FileNotFoundError(f"No file matches {pattern}.")
    return names


def check_regular(paths: list[Path]) -> None:
    for path in paths:
        if not path.is_file():
            raise ValueError(
                f"{path} is not a regular file. Every rank and every epoch reads the data anew, "
                "so write it to a file first."
            )


def _expand(pattern: str) -> list[Path]:
    names = matches(pattern)
    paths = [Path(name) for name in names if not os.path.isdir(name)]
    if not paths:
        raise IsADirectoryError(
            f"{names[0]} is a folder. Name its files with a glob, such as "
            f"{os.path.join(names[0], '*')}."
        )
    check_regular(paths)
    return paths
