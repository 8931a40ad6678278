"""One export, open for serving."""

import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_sharded_emb.dump.errors import DumpError
from keras_sharded_emb.dump.export_format import (
    PREPROCESS,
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
from keras_sharded_emb.serving.rows import pool, search
from keras_sharded_emb.step.batches import array_to_tensor

Tensors = dict[str, tf.Tensor]


class LoadedExport:
    """It never changes and never opens a file again, so it outlives its folder."""

    def __init__(self, folder: Path, description: Description) -> None:
        self.description = description
        self._tables = _open_tables(folder, description) if description.table_uses else {}
        try:
            self._model = _load_saved_model(folder)
        except Exception as error:
            raise DumpError(
                f"The SavedModel in {folder} cannot be loaded: {error}\nExport again, or copy the "
                "folder again, whole."
            ) from error
        found = getattr(self._model, "export_id", None)
        if found is None or found.numpy().decode() != description.id:
            raise mixed_export(folder, "SavedModel")
        self._signatures = dict(self._model.signatures)
        self._taken = {
            n: list(x.structured_input_signature[1]) for n, x in self._signatures.items()
        }

    def run(self, arrays: dict[str, np.ndarray]) -> Any:
        tensors = {name: array_to_tensor(array) for name, array in arrays.items()}
        if self.description.lookups:
            requests = self._call(PREPROCESS, tensors)
            for lookup in self.description.lookups:
                tensors[lookup.vectors] = pool(self._tables[lookup.table], lookup, requests)
        if self.description.searches:
            requests = self._call(QUERY, tensors)
            for each in self.description.searches:
                tensors[each.scores], tensors[each.ids] = search(
                    self._tables[each.table], each, requests
                )
        results = self._call(SERVE, tensors)
        outputs = [_output(field, results) for field in self.description.outputs]
        return assemble(self.description.output_structure, outputs)

    def _call(self, signature: str, tensors: Tensors) -> Tensors:
        try:
            return dict(
                self._signatures[signature](**{x: tensors[x] for x in self._taken[signature]})
            )
        except tf.errors.InvalidArgumentError as error:
            assertion = re.search(r"assertion failed: \[(.*)\]", error.message)
            message = re.sub(r"\\(['\"\\])", r"\1", assertion[1]) if assertion else error.message
            raise ValueError(message) from error


def load_export(path: Path) -> LoadedExport:
    """Starts over if a newer export takes the folder's place meanwhile."""
    while True:
        folder = surviving(path)
        description = read_description(folder)
        try:
            loaded = LoadedExport(folder, description)
        except (DumpError, OSError):
            if export_id(path) == description.id and surviving(path) == folder:
                raise
        else:
            if export_id(path) == description.id:
                return loaded


def export_id(path: Path) -> str:
    return read_description(surviving(path)).id


def _load_saved_model(folder: Path) -> Any:
    if not re.search(r"[\[\]*?\\]", str(folder)):
        return tf.saved_model.load(str(folder))
    # TensorFlow would take this path for a pattern.
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "export")
        link.symlink_to(folder)
        return tf.saved_model.load(str(link))


def _open_tables(folder: Path, description: Description) -> dict[str, TableReader]:
    dump = Dump(folder / SHARDS)
    check_shards(folder, description, dump.manifest)
    return dump.tables


def _output(field: Field, results: Tensors) -> Any:
    if field.kind == "dense":
        return results[field.values].numpy()
    lengths = [results[name] for name in field.row_lengths]
    return tf.RaggedTensor.from_nested_row_lengths(results[field.values], lengths, validate=False)
