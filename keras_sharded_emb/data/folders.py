"""What the folders around a table's files say: more columns, or that the files hold old rows."""

import contextlib
import dataclasses
import urllib.parse
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.dataset as ds

from keras_sharded_emb.data.cells import Cells
from keras_sharded_emb.data.columns import ColumnChoices
from keras_sharded_emb.data.files import Files, search_files
from keras_sharded_emb.data.text_columns import TextColumn, infer_key_type
from keras_sharded_emb.format.locations import Location
from keras_sharded_emb.format.objects.errors import AccessDeniedError
from keras_sharded_emb.format.objects.requests import map_concurrently


@dataclasses.dataclass(frozen=True)
class TableListing:
    """A table's files in order, with their folder columns: Hive partitions such as `day=3/`.

    Attributes:
        folder_text: For each file, the text of its folder columns by name, None for a null.
        listed: The files that a glob or a folder gave.
    """

    paths: list[Location]
    folder_text: dict[Location, dict[str, str | None]]
    listed: list[Location]

    def folder_names(self) -> list[str]:
        """Returns the sorted names of the columns that folders such as `day=3/` give."""
        return sorted({name for text in self.folder_text.values() for name in text})

    def only(self, paths: Iterable[Location]) -> "TableListing":
        """Returns the listing narrowed to `paths`."""
        kept = list(paths)
        text = {path: self.folder_text[path] for path in kept}
        return TableListing(kept, text, self.listed)

    def folder_type(self, name: str, choices: ColumnChoices) -> str:
        """Returns a folder column's type: the user's choice, or else what its values suggest.

        A folder column is one that folders' names give, as `day=3/` does.
        """
        values = [text.get(name) or None for text in self.folder_text.values()]
        return choices.types.get(name) or infer_key_type(
            pa.array(values, pa.string()), choices.defaults.get(name)
        )

    def constant(self, path: Location, name: str, kind: str, choices: ColumnChoices) -> pa.Array:
        """Returns, as an array of one, the value of a column that the file does not store.

        It comes from a folder's name or from the user's defaults. Raises ValueError if neither
        has it.
        """
        text = self.folder_text[path].get(name)
        if text is None and name not in choices.defaults:
            cause = "has a null for" if name in self.folder_text[path] else "lacks"
            raise ValueError(
                f"{path} {cause} the column {name!r}. Give its value with "
                f"defaults={{{name!r}: ...}}, or name the other columns in columns=."
            )
        cells = Cells(
            pa.array([text or None], pa.string()),
            lambda _, complaint: ValueError(f"{path}: the folder's column {name!r} {complaint}"),
        )
        return TextColumn(name, kind, choices.defaults.get(name)).parse(cells)


def find_table(files: Files) -> TableListing:
    """Expands paths, globs and folders, and reads the columns in the folders' names."""
    found = search_files(files)
    text = {path: _folder_text(path, found.depth) for path in found.paths}
    return TableListing(found.paths, text, found.listed)


def refuse_versioned_tables(paths: Iterable[Location]) -> None:
    """Raises ValueError if a file is anywhere inside a Delta, Hudi or Iceberg table.

    Only such a table's log says which of its rows are current.
    """
    parents = {path.parent.resolve() for path in paths}
    ancestors = {folder for parent in parents for folder in (parent, *parent.parents)}
    folders = sorted(ancestors, key=str)
    for folder, kind in zip(folders, map_concurrently(_versioned_format, folders), strict=True):
        if kind:
            raise ValueError(
                f"{folder} is {kind} table, whose files also hold deleted and replaced rows. "
                "Write the rows out as plain Parquet. If every change to the table rewrites whole "
                "files (copy-on-write), you may instead pass the list of its current files."
            )


def _versioned_format(folder: Location) -> str | None:
    """Returns words such as "a Delta" if the folder is a versioned table's root, else None."""
    # A policy may allow the data's prefix and nothing above it.
    with contextlib.suppress(AccessDeniedError, PermissionError):
        if (folder / "_delta_log").is_dir():
            return "a Delta"
        if (folder / ".hoodie").is_dir():
            return "a Hudi"
        metadata = folder.parent / "metadata"
        if folder.name == "data" and metadata.is_dir():
            names = [entry.name for entry in metadata.iterdir()]
            if any(name.endswith(".metadata.json") for name in names):
                return "the data of an Iceberg"
    return None


def _folder_text(path: Location, depth: int) -> dict[str, str | None]:
    """Returns the values, by name, of the `name=value` folders in a file's path.

    It reads the folders after the path's first `depth` parts, where the search began, and the
    unbroken run of such folders just above.
    """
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
