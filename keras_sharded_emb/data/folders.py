"""Finds the files of a table in folders as Spark writes them, and the columns in their names."""

import dataclasses
import itertools
import re
import urllib.parse
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.dataset as ds

from keras_sharded_emb.data.cells import Cells
from keras_sharded_emb.data.columns import ColumnChoices, TextColumn, infer_key_type
from keras_sharded_emb.data.files import Files, check_regular, matches, patterns_in
from keras_sharded_emb.objects.address import Address, Place, locate

# What writers leave beside the data. A glob or a list may name any other file, `_old.parquet` too.
_MARKER = re.compile(
    r"_(SUCCESS|temporary|metadata|common_metadata|spark_metadata|delta_log)"
    r"|_(started|committed)_\w+|\..*\.crc|.*_\$folder\$"
)


@dataclasses.dataclass(frozen=True)
class TableListing:
    """A table's files in order, and the text of each one's folder columns, None for a null."""

    paths: list[Place]
    folder_text: dict[Place, dict[str, str | None]]
    has_whole_folders: bool

    def folder_names(self) -> list[str]:
        return sorted({name for text in self.folder_text.values() for name in text})

    def only(self, paths: Iterable[Place]) -> "TableListing":
        kept = list(paths)
        text = {path: self.folder_text[path] for path in kept}
        return TableListing(kept, text, self.has_whole_folders)

    def folder_type(self, name: str, choices: ColumnChoices) -> str:
        values = [text.get(name) or "" for text in self.folder_text.values()]
        return choices.types.get(name) or infer_key_type(
            pa.array(values), choices.defaults.get(name)
        )

    def constant(self, path: Place, name: str, kind: str, choices: ColumnChoices) -> pa.Array:
        """The one value, in all its rows, of a column that a file does not store."""
        text = self.folder_text[path].get(name)
        if text is None and name not in choices.defaults:
            cause = "has a null for" if name in self.folder_text[path] else "lacks"
            raise ValueError(
                f"{path} {cause} the column {name!r}. Give its value with "
                f"defaults={{{name!r}: ...}}, or name the other columns in columns=."
            )
        cells = Cells(
            pa.array([text or ""]),
            lambda _, complaint: ValueError(f"{path}: the folder's column {name!r} {complaint}"),
        )
        return TextColumn(name, kind, choices.defaults.get(name)).parse(cells)


class _Found(NamedTuple):
    """The data files that one path or glob gives, and the folder where its search starts."""

    base: Place
    paths: list[Place]
    has_whole_folders: bool


def find_table(files: Files) -> TableListing:
    """Expands paths, globs and folders, in an order that is the same on every rank."""
    patterns = patterns_in(files)
    found = [_find(pattern) for pattern in patterns]
    levels = zip(*(each.base.parts for each in found), strict=False)
    depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    # Only now does a list of single files show which of their folders are inside the table.
    paths = [path for each in found for path in each.paths if not _is_marker(path.parts[depth:])]
    if not paths:
        raise FileNotFoundError(
            f"{patterns[0]} holds no data files. Markers such as _SUCCESS, and in a folder "
            'whatever starts with "_" or ".", are not data.'
        )
    check_regular(paths)
    text = {path: _folder_text(path, depth) for path in paths}
    return TableListing(paths, text, any(each.has_whole_folders for each in found))


def _find(pattern: str) -> _Found:
    base = locate(pattern)
    while not base.is_dir() and base != base.parent:
        base = base.parent
    named = matches(pattern)
    # A folder that is named alone is read whatever its name; in a list, `find_table` decides.
    named = [path for path in named if not _is_marker(path.parts[len(base.parts) :])]
    folders = [path for path in named if path.is_dir()]
    paths = [path for path in named if not path.is_dir()]
    if not paths:
        paths = [path for folder in folders for path in _discover(folder)]
        return _Found(base, list(dict.fromkeys(paths)), bool(folders))
    entered = {parent for path in paths for parent in path.parents}
    passed_over = [path for path in folders if path not in entered and _listed(path)]
    if passed_over:
        warnings.warn(
            f"{pattern} matches both files and folders, such as {passed_over[0]}. Only the files "
            f"are read. Pass {base} to read everything in it, or a glob that matches files alone.",
            stacklevel=2,
        )
    return _Found(base, paths, False)


def _is_marker(names: Sequence[str]) -> bool:
    return any(map(_MARKER.fullmatch, names))


def _discover(folder: Place) -> list[Place]:
    if (folder / "_delta_log").is_dir():
        raise ValueError(
            f"{folder} is a Delta table, whose files also hold deleted rows. Pass the list of its "
            "current files, or write it out as plain Parquet."
        )
    return _listed(folder)


def _listed(folder: Place) -> list[Place]:
    if isinstance(folder, Address):
        return [path for name, path in folder.objects().items() if _is_data(name.split("/"))]
    root = folder.resolve()
    # With a schema, Arrow opens no file. It would skip a column's folder such as `_c0=1`, which
    # Spark reads, so the rule for "_" is applied here.
    dataset = ds.dataset(root, schema=pa.schema([]), format="parquet", ignore_prefixes=["."])
    inner = [Path(name).relative_to(root) for name in sorted(dataset.files)]
    return [folder / path for path in inner if _is_data(path.parts)]


def _is_data(names: Sequence[str]) -> bool:
    is_hidden = any(x.startswith(".") or (x.startswith("_") and "=" not in x) for x in names)
    return not (is_hidden or _is_marker(names))


def _folder_text(path: Place, depth: int) -> dict[str, str | None]:
    """The columns below the first `depth` folders, and in the unbroken run of them above."""
    folders = path.parent.parts
    while depth and "=" in folders[depth - 1][1:]:
        depth -= 1
    text: dict[str, str | None] = {}
    for folder in folders[depth:]:
        if "=" in folder[1:]:
            # Asked for as text, since Arrow would take `007` for 7.
            name = urllib.parse.unquote(folder.partition("=")[0])
            try:
                condition = ds.HivePartitioning(pa.schema({name: pa.string()})).parse(f"{folder}/")
            except (pa.ArrowInvalid, UnicodeError):
                raise ValueError(
                    f"{path}: the folder's name {folder!r} is not UTF-8 once its % escapes are "
                    "decoded. Rename it."
                ) from None
            text |= ds.get_partition_keys(condition)
    return text
