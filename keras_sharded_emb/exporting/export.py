"""Exports a model for serving."""

import shutil
from typing import Any

import keras

from keras_sharded_emb.checkpoint.dump_write import DumpWrite
from keras_sharded_emb.checkpoint.shared_folder import NewFolder
from keras_sharded_emb.checkpoint.spoilage import CAUSES, find_spoilage
from keras_sharded_emb.checkpoint.table_save import TableSave
from keras_sharded_emb.distributed.job import Job, current_job
from keras_sharded_emb.dump.encoding import check_dtype
from keras_sharded_emb.dump.export_format import (
    EXTRA,
    FOLLOWS,
    MOST_FOLLOWED,
    Description,
    export_objection,
)
from keras_sharded_emb.dump.folders import SHARDS
from keras_sharded_emb.dump.manifest import Manifest, new_id
from keras_sharded_emb.dump.places import NewSave, replacing
from keras_sharded_emb.dump.reader import Dump
from keras_sharded_emb.exporting.embedded import EmbeddedTable
from keras_sharded_emb.exporting.joined import settled
from keras_sharded_emb.exporting.saved_models import SavedModelWriter
from keras_sharded_emb.exporting.signatures import Stages, whole_signatures
from keras_sharded_emb.exporting.tracing import ModelGraph, trace_model
from keras_sharded_emb.internals.ops import graph_identity
from keras_sharded_emb.layers.discovery import named_stores
from keras_sharded_emb.objects.address import PlaceLike
from keras_sharded_emb.tables.store import Store

EXPORT = "kse.export"


def export(
    model: keras.Model,
    path: PlaceLike,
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
        path: A folder that all ranks share, or an address such as `s3://bucket/serving`.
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
    options = self_contained, dtype, incremental, input_signature
    return Exporter(current_job(), model, *options).write(path)


class Exporter:
    """Exports one model any number of times, reusing its graph. Every rank calls it together."""

    def __init__(
        self,
        job: Job,
        model: keras.Model,
        self_contained: bool = False,
        dtype: str = "float32",
        incremental: bool = False,
        input_signature: Any = None,
    ) -> None:
        self._job, self._model, self._input_signature = job, model, input_signature
        self._self_contained, self._dtype, self._incremental = self_contained, dtype, incremental
        self._draft: _Draft | None = None
        self._identity: Any = None
        with job.fail_on_all_ranks(EXPORT):
            _check_arguments(model, self_contained, dtype, incremental)

    def check_path(self, path: PlaceLike) -> None:
        with self._job.fail_on_all_ranks(EXPORT):
            if self._job.rank == 0:
                trial = replacing(path, export_objection)
                try:
                    trial.prepare()
                finally:
                    trial.abandon()

    def write(self, path: PlaceLike) -> dict[str, Any]:
        job = self._job
        folder = NewFolder(job, path, export_objection, EXPORT)
        with folder.committing(job):
            with job.fail_on_all_ranks(EXPORT):
                stores = named_stores(self._model)
                draft = self._current_draft(stores) if job.rank == 0 else None
            told = draft and [new_id(), list(draft.tables.values())]
            export_id, used = job.all_gather_object(EXPORT, told)[0]
            manifest = self._write_rows({name: stores[name] for name in used}, folder, export_id)
            with job.fail_on_all_ranks(EXPORT):
                if draft is not None:
                    draft.write(folder.save, export_id)
                    folder.save.keep(EXTRA)
        return _report(manifest)

    def _current_draft(self, stores: dict[str, Store]) -> "_Draft":
        if not self._model.built:
            raise ValueError("The model is not built. Call it on a batch, or restore it, first.")
        # A callback may have changed a vocabulary or a constant, which only a new trace shows.
        trace = trace_model(self._model, self._input_signature)
        identity = graph_identity(trace.function.graph), trace.inputs
        if self._draft is None or identity != self._identity:
            self._draft, self._identity = _Draft(trace, stores, self._self_contained), identity
        return self._draft

    def _write_rows(self, stores: dict[str, Store], folder: NewFolder, export_id: str) -> Manifest:
        job = self._job
        if spoilage := find_spoilage(job, EXPORT, self._model, stores, weights_only=True):
            raise ValueError(
                f"{spoilage.describe()} Nothing was written to {folder.path}. Export a good save, "
                f"after kse.restore. {CAUSES}"
            )
        with job.fail_on_all_ranks(EXPORT):
            saves = {
                ("tables", name): TableSave(name, store, True, self._dtype, merges=True)
                for name, store in stores.items()
            }
        previous = folder.path / SHARDS if self._incremental else None
        dump = DumpWrite(job, saves, folder.save, EXPORT, inner=SHARDS, previous=previous)
        metadata: dict[str, Any] = {"export": export_id}
        if "export" in (earlier := dump.earlier_metadata):
            metadata[FOLLOWS] = [earlier["export"], *earlier.get(FOLLOWS, [])][:MOST_FOLLOWED]
        return dump.run(job, metadata)


class _Draft:
    """Rank 0's part. It finds what is wrong with a model before any row is written."""

    def __init__(self, trace: ModelGraph, stores: dict[str, Store], self_contained: bool) -> None:
        self._trace = trace
        used = {x.store for x in trace.lookups} | {x.store for x in trace.searches}
        self.tables = {store: name for name, store in stores.items() if store in used}
        for store in used - self.tables.keys():
            raise ValueError(
                f"{store.label} is looked up, but its layer is no part of the model. Make the "
                "layer an attribute of the model or of the layer that calls it."
            )
        self._stages = None if self_contained else Stages(trace, self.tables)
        self._writer = self._stages and SavedModelWriter(self._stages.signatures())

    def write(self, new: NewSave, export_id: str) -> None:
        trace, stages, folder = self._trace, self._stages, new.staging
        (self._writer or self._with_tables(new)).write(folder, export_id)
        Description(
            export_id,
            stages is None,
            trace.inputs,
            trace.input_structure,
            trace.outputs,
            trace.output_structure,
            stages.lookups if stages else [],
            stages.searches if stages else [],
            trace.obstacle,
        ).write(folder)

    def _with_tables(self, new: NewSave) -> SavedModelWriter:
        dump = Dump(new.written(shards := new.staging / SHARDS), streaming=True)
        held = {store: EmbeddedTable(dump.tables[name]) for store, name in self.tables.items()}
        dump.finish_reading()
        shutil.rmtree(shards)
        return SavedModelWriter(
            whole_signatures(
                self._trace,
                lambda lookups: [held[each.store].pool(settled(each)) for each in lookups],
                lambda search: held[search.store].search(search),
            )
        )


def _check_arguments(model: Any, self_contained: bool, dtype: str, incremental: bool) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"model is {model!r:.80}. Give a keras.Model, and the path second.")
    check_dtype(dtype)
    if self_contained and incremental:
        raise ValueError(
            "A self-contained export is always written whole. Drop incremental or self_contained."
        )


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
