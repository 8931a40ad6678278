"""Finds the files that a user means."""

import fnmatch
import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from keras_sharded_emb.objects.address import Address, Place, PlaceLike, locate

Files = PlaceLike | Sequence[PlaceLike]


def find_files(files: Files) -> list[Place]:
    """Expands paths and globs, in an order that is the same on every rank."""
    return [path for pattern in patterns_in(files) for path in _expand(pattern)]


def patterns_in(files: Files) -> list[str]:
    patterns = [files] if isinstance(files, str | os.PathLike | Address) else list(files)
    if not patterns:
        raise ValueError("The list of files is empty. Pass a path, a glob or a list of them.")
    return list(map(_as_text, patterns))


def matches(pattern: str) -> list[Place]:
    # A name such as "day[1].tsv" is a file before it is a glob.
    found: list[Place]
    if isinstance(place := locate(pattern), Address):
        found = sorted(set(_exactly(place) or _glob(Address(place.root), place.parts[1:])))
        found = [each for each in found if not (pattern.endswith("/") and each.is_file())]
    elif os.path.exists(pattern):
        found = [place]
    else:
        found = list(map(Path, sorted(glob.glob(pattern, recursive=True))))
    if not found:
        raise FileNotFoundError(f"No file matches {pattern}.")
    return found


def check_regular(paths: list[Place]) -> None:
    for path in paths:
        if not path.is_file():
            raise ValueError(
                f"{path} is not a regular file. Every rank and every epoch reads the data anew, "
                "so write it to a file first."
            )


def _as_text(pattern: PlaceLike) -> str:
    place = locate(pattern)
    if isinstance(place, Address):
        # A glob that ends in a slash matches only folders.
        return str(place) + "/" * str(pattern).endswith("/")
    assert not isinstance(pattern, Address)
    return os.path.expanduser(pattern)


def _expand(pattern: str) -> list[Place]:
    found = matches(pattern)
    paths = [path for path in found if not path.is_dir()]
    if not paths:
        raise IsADirectoryError(
            f"{found[0]} is a folder. Name its files with a glob, such as {found[0] / '*'}."
        )
    check_regular(paths)
    return paths


def _exactly(address: Address) -> list[Address]:
    if address.is_file():
        return [Address(address.root, address.key, address.stat())]
    return [address] * address.is_dir()


def _glob(folder: Address, names: Sequence[str]) -> Iterator[Address]:
    """By the rules of `glob`, and listing only the folders that could match."""
    if not names:
        yield folder
    elif folder.facts is not None:
        return
    elif not any(sign in names[0] for sign in "*?["):
        inner = folder / names[0]
        yield from _glob(inner, names[1:]) if names[1:] else _exactly(inner)
    else:
        entries = [x for x in folder.iterdir() if x.name[0] != "." or names[0][0] == "."]
        if names[0] == "**":
            yield from _glob(folder, names[1:]) if entries else ()
            yield from (x for x in entries if x.facts and not names[1:])
        for entry in (x for x in entries if fnmatch.fnmatchcase(x.name, names[0])):
            yield from _glob(entry, names if names[0] == "**" else names[1:])
