"""One export, open for serving."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_sharded_emb.dump.errors import DumpError
from keras_sharded_emb.dump.export_format import (
    DESCRIPTION_NAME,
    ID_VARIABLE,
    QUERY,
    SERVE,
    Description,
    Field,
    assemble,
    check_shards,
    mixed_export,
    read_description,
)
from keras_sharded_emb.dump.folders import SHARDS, surviving
from keras_sharded_emb.dump.reader import Dump, TableReader
from keras_sharded_emb.internals.sessions import SavedSession
from keras_sharded_emb.serving.bags import JoinedBags, flat_keys
from keras_sharded_emb.serving.lookups import Arrays, LookupRunner, RowHolder
from keras_sharded_emb.serving.mapped import MappedRows
from keras_sharded_emb.serving.searches import search
from keras_sharded_emb.serving.store.reading import CachedStore
from keras_sharded_emb.specs.plan import format_bytes
from keras_sharded_emb.specs.texts import as_bytes
from keras_sharded_emb.tables.memory import free_bytes
from keras_sharded_emb.text import quoted

# A smaller request is not weighed against the free memory.
MANY_VALUES = 1 << 20
# What the steps before the pooling take for an id, and the pooling for each value of its row.
BYTES_PER_ID, BYTES_PER_VALUE = 64, 8


class LoadedExport:
    """It never changes and never opens a file again, so it outlives its folder.

    Attributes:
        created: When it was written, in seconds since 1970.
    """

    def __init__(self, folder: Path, description: Description, store: CachedStore | None) -> None:
        self.description, self.created = description, (folder / DESCRIPTION_NAME).stat().st_mtime
        if store is not None and description.self_contained:
            raise ValueError(f"{folder} is self-contained, and so needs no store. Leave it out.")
        needs_files = description.searches or (description.lookups and store is None)
        self._tables = _open_tables(folder, description) if needs_files else {}
        self._stored = store.open(description.id) if store and description.table_uses else None
        self.readers = self._stored.readers if self._stored else self._tables
        self._session = _open_session(folder, description)

    def prepare(self) -> None:
        """The slow part of loading, which needs the folder no more."""
        description, session = self.description, self._session
        self._rows: RowHolder = self._stored or MappedRows(self._tables)
        self._look_up = None
        if description.lookups:
            has_texts = {name: reader.table.has_texts for name, reader in self.readers.items()}
            self._look_up = LookupRunner(session, description.lookups, has_texts, self._rows)
        asked = [y for x in description.searches for y in (x.queries, x.excluded, x.row_lengths)]
        served = [y for x in description.outputs for y in (x.values, *x.row_lengths)]
        self._calls = {
            signature: (session.callable(signature, outputs), session.inputs[signature], outputs)
            for signature, outputs in ((QUERY, asked), (SERVE, served))
            if outputs
        }

    def take_over(self) -> None:
        self._rows.take_over()

    def run(self, arrays: Arrays) -> Any:
        """The outputs, nested as the model's."""
        results = self.run_flat(arrays)
        outputs = [_output(field, results) for field in self.description.outputs]
        return assemble(self.description.output_structure, outputs)

    def run_flat(self, arrays: Arrays) -> Arrays:
        """The outputs' tensors, by their names in the signature."""
        self._check_room(sum(array.size for array in arrays.values()))
        try:
            arrays = arrays | self._look_up(arrays) if self._look_up else dict(arrays)
            requests = self._call(QUERY, arrays) if self.description.searches else {}
            for each in self.description.searches:
                arrays[each.scores], arrays[each.ids] = search(
                    self._tables[each.table], each, requests
                )
            return self._call(SERVE, arrays)
        except tf.errors.InvalidArgumentError as error:
            assertion = re.search(r"assertion failed: \[(.*)\]", error.message)
            message = re.sub(r"\\(['\"\\])", r"\1", assertion[1]) if assertion else error.message
            raise ValueError(message) from error
        except tf.errors.ResourceExhaustedError as error:
            raise MemoryError("The request needs more memory than is free. Split it.") from error

    def read_rows(self, table: str, ids: Any) -> np.ndarray:
        if (reader := self.readers.get(table)) is None:
            known = ", ".join(map(quoted, self.readers)) or "none outside its SavedModel"
            raise ValueError(f"The export has no table {quoted(table)}. It has {known}.")
        keys = (
            as_bytes(ids, f"Table {quoted(table)}")
            if reader.table.has_texts
            else reader.checked(ids)
        )
        ones, count = np.ones(keys.size, np.int64), np.array([keys.size])
        bags = JoinedBags(*flat_keys(keys.ravel()), ones, ones.astype(np.float32), count, count)
        return self._rows.pooler([[table]])([bags])[0].reshape(*keys.shape, reader.output_dim)

    def _call(self, signature: str, arrays: Arrays) -> Arrays:
        run, inputs, outputs = self._calls[signature]
        return dict(zip(outputs, run(*map(arrays.__getitem__, inputs)), strict=True))

    def _check_room(self, values: int) -> None:
        """TensorFlow ends the process if some of its allocations fail."""
        if values < MANY_VALUES:
            return
        # Where the widths are unknown, a usual one stands in.
        width = max((lookup.width for lookup in self.description.lookups), default=16)
        needed, free = values * (BYTES_PER_ID + BYTES_PER_VALUE * width), free_bytes()
        if needed > free:
            raise MemoryError(
                f"The request has {values:,} values, which may take {format_bytes(needed)}, and "
                f"{format_bytes(free)} is free. Send fewer examples, or shorter bags."
            )


def load_export(path: Path, store: CachedStore | None = None) -> LoadedExport:
    """Starts over if a newer export takes the folder's place meanwhile."""
    while True:
        folder = surviving(path)
        description = read_description(folder)
        try:
            loaded = LoadedExport(folder, description, store)
        except (DumpError, OSError):
            if export_id(path) == description.id and surviving(path) == folder:
                raise
        else:
            if export_id(path) == description.id:
                with _loading(folder):
                    loaded.prepare()
                return loaded


def export_id(path: Path) -> str:
    return read_description(surviving(path)).id


@contextlib.contextmanager
def _loading(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise DumpError(
            f"The SavedModel in {folder} cannot be loaded: {error}\nExport again, or copy the "
            "folder again, whole."
        ) from error


def _open_session(folder: Path, description: Description) -> SavedSession:
    with tempfile.TemporaryDirectory() as scratch:
        # TensorFlow would take some paths for patterns.
        (link := Path(scratch, "export")).symlink_to(folder)
        with _loading(folder):
            found = tf.train.load_variable(str(link / "variables" / "variables"), ID_VARIABLE)
        if found.decode() != description.id:
            raise mixed_export(folder, "SavedModel")
        with _loading(folder):
            return SavedSession(link)


def _open_tables(folder: Path, description: Description) -> dict[str, TableReader]:
    dump = Dump(folder / SHARDS)
    check_shards(folder, description, dump.manifest)
    return dump.tables


def _output(field: Field, results: Arrays) -> Any:
    if field.kind == "dense":
        return results[field.values]
    values = tf.constant(results[field.values], field.dtype)
    lengths = [results[name] for name in field.row_lengths]
    return tf.RaggedTensor.from_nested_row_lengths(values, lengths, validate=False)
