"""Exports a model for serving."""

import os
import shutil
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_sharded_emb.checkpoint.dump_write import DumpWrite
from keras_sharded_emb.checkpoint.shared_folder import NewFolder
from keras_sharded_emb.checkpoint.spoilage import CAUSES, find_spoilage
from keras_sharded_emb.checkpoint.table_save import TableSave
from keras_sharded_emb.distributed.job import current_job
from keras_sharded_emb.dump.encoding import check_dtype
from keras_sharded_emb.dump.export_format import (
    EXTRA,
    Description,
    LookupNames,
    SearchNames,
    export_objection,
)
from keras_sharded_emb.dump.folders import SHARDS
from keras_sharded_emb.dump.manifest import Manifest, new_id
from keras_sharded_emb.dump.reader import Dump
from keras_sharded_emb.exporting.embedded import EmbeddedTable
from keras_sharded_emb.exporting.signatures import Signatures, Stages, whole_signature
from keras_sharded_emb.exporting.tracing import ModelGraph, trace_model
from keras_sharded_emb.internals.members import captured_objects
from keras_sharded_emb.layers.discovery import named_stores
from keras_sharded_emb.tables.store import Store

EXPORT = "kse.export"


def export(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    self_contained: bool = False,
    dtype: str = "float32",
    incremental: bool = False,
    input_signature: Any = None,
) -> dict[str, Any]:
    """Writes a SavedModel of stock TensorFlow ops at `path`, and the tables in `path/shards`.

    Every rank must call it. An earlier export at `path` is replaced atomically, and anything
    else there is refused. So are rows or weights that training has made NaN or infinite.

    ```python
    kse.export(model, "serving")
    scores = kse.Predictor("serving").predict(inputs)
    ```

    Args:
        model: A built model, or a part of one such as a tower. Only the tables that it looks up
            are written.
        path: A folder that all ranks share.
        self_contained: Put the tables inside the SavedModel, so that `serving_default` takes raw
            inputs. Rank 0 must have the memory for them.
        dtype: The tables' type: `"float32"`, `"float16"`, or `"int8"` with a scale for each row.
        incremental: Write only the rows that have changed since the export at `path`.
        input_signature: `tf.TypeSpec`s, nested as the model takes its inputs. The default is a
            functional model's inputs, or those of a distributed model's last call.

    Returns:
        On every rank, `{"bytes", "new_bytes", "tables"}`: the size of all tables, how much of it
        this call wrote, and for each table by name its `"bytes"`, `"max_error"` and `"rms_error"`.

    Shapes:
        The signatures take any batch size. A ragged or sparse input `x` is served as `x_values`
        `(values, ...)` and `x_row_lengths` `(batch,)`.
    """
    job = current_job()
    folder = NewFolder(job, path, export_objection, EXPORT)
    with folder.committing(job):
        draft = None
        with job.fail_on_all_ranks(EXPORT):
            _check_arguments(model, self_contained, dtype, incremental)
            stores = named_stores(model)
            if job.rank == 0:
                draft = _Draft(trace_model(model, input_signature), stores, self_contained)
        told = draft and [draft.id, list(draft.tables.values())]
        export_id, used = job.all_gather_object(EXPORT, told)[0]
        stores = {name: store for name, store in stores.items() if name in used}
        if spoilage := find_spoilage(job, EXPORT, model, stores, weights_only=True):
            raise ValueError(
                f"{spoilage.describe()} Nothing was written to {path}. Export a good save, after "
                f"kse.restore. {CAUSES}"
            )
        with job.fail_on_all_ranks(EXPORT):
            saves = {
                ("tables", name): TableSave(name, x, True, dtype) for name, x in stores.items()
            }
        staging, shards = folder.staging / SHARDS, folder.path / SHARDS
        dump = DumpWrite(
            job, saves, staging, shards, EXPORT, previous=shards if incremental else None
        )
        manifest = dump.run(job, {"export": export_id})
        with job.fail_on_all_ranks(EXPORT):
            if draft is not None:
                draft.write(folder.staging)
                if (folder.path / EXTRA).exists():
                    shutil.copytree(folder.path / EXTRA, folder.staging / EXTRA, symlinks=True)
    return _report(manifest)


class _Draft:
    """Rank 0's part. It finds what is wrong with a model before any row is written."""

    def __init__(self, trace: ModelGraph, stores: dict[str, Store], self_contained: bool) -> None:
        self.id = new_id()
        self._trace, self._self_contained = trace, self_contained
        used = {x.store for x in trace.lookups} | {x.store for x in trace.searches}
        self.tables = {store: name for name, store in stores.items() if store in used}
        for store in used - self.tables.keys():
            raise ValueError(
                f"{store.label} is looked up, but its layer is no part of the model. Make the "
                "layer an attribute of the model or of the layer that calls it."
            )
        self._lookups: list[LookupNames] = []
        self._searches: list[SearchNames] = []
        if not self_contained:
            stages = Stages(trace, self.tables)
            self._lookups, self._searches = stages.lookups, stages.searches
            self._signatures = stages.signatures()

    def write(self, folder: Path) -> None:
        trace = self._trace
        if self._self_contained:
            dump = Dump(folder / SHARDS, streaming=True)
            held = {store: EmbeddedTable(dump.tables[name]) for store, name in self.tables.items()}
            shutil.rmtree(folder / SHARDS)
            self._signatures = whole_signature(
                trace,
                lambda lookups: [held[each.store].pool(each.bags) for each in lookups],
                lambda search: held[search.store].search(search),
            )
        _save(self._signatures, self.id, folder)
        Description(
            self.id,
            self._self_contained,
            trace.inputs,
            trace.input_structure,
            trace.outputs,
            trace.output_structure,
            self._lookups,
            self._searches,
        ).write(folder)


def _check_arguments(model: Any, self_contained: bool, dtype: str, incremental: bool) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"model is {model!r:.80}. Give a keras.Model, and the path second.")
    if not model.built:
        raise ValueError("The model is not built. Call it on a batch, or restore it, first.")
    check_dtype(dtype)
    if self_contained and incremental:
        raise ValueError(
            "A self-contained export is always written whole. Drop incremental or self_contained."
        )


def _save(signatures: Signatures, export_id: str, folder: Path) -> None:
    # Tracking the model would bring in its shards and its optimizer.
    root = tf.Module()
    root.captured = captured_objects(signatures.values())
    root.export_id = tf.Variable(export_id, trainable=False)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, str(folder), signatures, options)


def _report(manifest: Manifest) -> dict[str, Any]:
    tables = {
        name: {
            "bytes": sum(len(file.header) + file.data_bytes for file in table.files()),
            "max_error": table.error["max"] if table.error else 0.0,
            "rms_error": table.error["rms"] if table.error else 0.0,
        }
        for name, table in manifest.tables.items()
    }
    return {"bytes": manifest.total_bytes, "new_bytes": manifest.new_bytes, "tables": tables}
