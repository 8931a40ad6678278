"""Saves and restores the whole training state."""

import os
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import keras

from keras_sharded_emb.checkpoint.loading import TableLoad
from keras_sharded_emb.checkpoint.shared_folder import (
    checking_files,
    open_shared,
    replacing_folder,
    write_dump,
)
from keras_sharded_emb.checkpoint.snapshot import TableSnapshot
from keras_sharded_emb.checkpoint.state import ReplicatedState, SavedState
from keras_sharded_emb.distributed.job import Job, current_job
from keras_sharded_emb.dump.folders import dump_objection
from keras_sharded_emb.dump.manifest import SAME_SLOTS
from keras_sharded_emb.dump.reader import Dump
from keras_sharded_emb.dump.verification import verify
from keras_sharded_emb.layers.discovery import named_stores
from keras_sharded_emb.tables.census import count_rows
from keras_sharded_emb.tables.store import Store
from keras_sharded_emb.text import quoted

SAVE = "kse.save"
RESTORE = "kse.restore"
OPTIMIZER_CURE = "Use the saved optimizer, or restore before compile to load the weights alone."


def save(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    optimizer: keras.optimizers.Optimizer | None = None,
    incremental: bool = False,
) -> None:
    """Saves the tables, the dense weights, the layers' other state, the optimizer and the step.

    Every rank must call it. An earlier checkpoint at `path` is replaced atomically, and
    anything else there is refused.

    Args:
        model: The model, compiled or not.
        path: A folder that all ranks share.
        optimizer: The optimizer of a custom loop; by default the compiled one.
        incremental: Write only the rows that differ from the checkpoint at `path`. Finding
            them reads that checkpoint.
    """
    save_checkpoint(current_job(), model, path, optimizer, previous=path if incremental else None)


def restore(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    optimizer: keras.optimizers.Optimizer | None = None,
    tables: Sequence[str] | Mapping[str, str] | None = None,
) -> None:
    """Loads a checkpoint, whatever the number of ranks or shards that saved it.

    Every rank must call it. A mismatch or a damaged file raises ValueError before any weight
    changes. Layers are matched by name, and those with Keras's automatic names by position. An
    uncompiled model gets its weights only.

    Args:
        model: A built model. Its fixed tables may have more rows than were saved.
        path: A checkpoint, or the directory of a `Checkpoint` callback. With `tables`, also
            an export or a converted dump.
        optimizer: The optimizer of a custom loop; by default the compiled one.
        tables: Load only these tables and leave the rest of the model alone. A dict maps
            names in the model to names in the checkpoint.
    """
    job = current_job()
    dump = open_shared(job, path, RESTORE)
    with checking_files(job, RESTORE):
        state = ReplicatedState(job, model, optimizer)
        stores = named_stores(model)
        names = _all_names(stores, dump) if tables is None else _chosen_names(stores, dump, tables)
        readers = [
            section[saved]
            for saved in dict.fromkeys(names.values())
            for section in (dump.tables, dump.candidates)
            if saved in section
        ]
        files = [file for reader in readers for file in reader.table.files()]
        files += dump.manifest.arrays.values() if tables is None else ()
        verify(dump.folder, dump.manifest, files, part=(job.rank, job.size))
    with job.fail_on_all_ranks(RESTORE):
        manifest = dump.manifest
        # Unnamed tables go by the order of their layers, which may have changed.
        moved = state.match(manifest.layers).tables if tables is None else {}
        names.update(moved if moved.keys() <= names.keys() else {})
        loads = _plan(job, stores, dump, names, whole=tables is None)
        if tables is None:
            _check_optimizer(manifest.metadata.get("optimizer"), state.optimizer_name)
            load_state = state.plan(
                SavedState(dump.read_arrays(), manifest.layers, manifest.owners)
            )
    with job.fail_on_all_ranks(RESTORE):
        for name in names:
            if (candidates := stores[name].candidates) is not None:
                candidates.clear()
        for load in loads:
            load.run()
        if tables is None:
            load_state()
    count_rows(job, RESTORE, stores.values())


def save_checkpoint(
    job: Job,
    model: keras.Model,
    path: str | os.PathLike[str],
    optimizer: keras.optimizers.Optimizer | None = None,
    *,
    previous: str | os.PathLike[str] | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """As `save`, with any checkpoint as the base of an increment, and more metadata."""
    with replacing_folder(job, path, partial(dump_objection, kind="checkpoint"), SAVE) as folder:
        with job.fail_on_all_ranks(SAVE):
            state = ReplicatedState(job, model, optimizer)
        saved = state.collect(SAVE)
        with job.fail_on_all_ranks(SAVE):
            snapshots = {}
            for name, store in named_stores(model).items():
                snapshots["tables", name] = TableSnapshot(name, store, False, None)
                if store.candidates is not None:
                    snapshots["candidates", name] = TableSnapshot(
                        name, store.candidates, False, None
                    )
        metadata = {"step": state.step, "optimizer": state.optimizer_name, **(metadata or {})}
        write_dump(job, snapshots, folder, SAVE, previous=previous, state=saved, metadata=metadata)


def _all_names(stores: dict[str, Store], dump: Dump) -> dict[str, str]:
    if dump.manifest.kind != "checkpoint":
        raise ValueError(
            f"{dump.folder} holds tables but no dense weights. To load those, pass "
            f"tables=[{_listed(dump.tables)}]."
        )
    if stores.keys() != dump.tables.keys():
        raise ValueError(
            f"The model has the tables [{_listed(stores)}], but {dump.folder} has "
            f"[{_listed(dump.tables)}]. Build the same model, or choose some with tables=[...]."
        )
    return {name: name for name in stores}


def _chosen_names(
    stores: dict[str, Store], dump: Dump, tables: Sequence[str] | Mapping[str, str]
) -> dict[str, str]:
    if isinstance(tables, str):
        tables = [tables]
    names = dict(tables) if isinstance(tables, Mapping) else {name: name for name in tables}
    for name, saved in names.items():
        if name not in stores:
            raise ValueError(f"The model has no table {quoted(name)}, only [{_listed(stores)}].")
        if saved not in dump.tables:
            raise ValueError(
                f"{dump.folder} has no table {quoted(saved)}, only [{_listed(dump.tables)}]. "
                "To load under another name, pass tables={name in the model: saved name}."
            )
    return names


def _plan(
    job: Job, stores: dict[str, Store], dump: Dump, names: dict[str, str], whole: bool
) -> list[TableLoad]:
    loads = []
    for name, saved in names.items():
        load = TableLoad(name, stores[name], dump.tables[saved])
        if load.optimizer_mismatch and whole:
            raise ValueError(f"{load.optimizer_mismatch} {OPTIMIZER_CURE}")
        if load.optimizer_mismatch and job.rank == 0:
            warnings.warn(f"{load.optimizer_mismatch} Its state starts afresh.", stacklevel=3)
        loads.append(load)
        candidates = stores[name].candidates
        if candidates is not None and saved in dump.candidates:
            loads.append(TableLoad(name, candidates, dump.candidates[saved]))
    return loads


def _check_optimizer(saved: Any, live: str | None) -> None:
    """Shapes alone would let SGD's momenta pass for Adagrad's accumulators."""
    if saved and live and SAME_SLOTS.get(str(saved), saved) != SAME_SLOTS.get(live, live):
        raise ValueError(
            f"The model was saved with the optimizer {quoted(saved)}, but now has {quoted(live)}. "
            + OPTIMIZER_CURE
        )


def _listed(names: Mapping[str, object]) -> str:
    return ", ".join(map(quoted, names))
