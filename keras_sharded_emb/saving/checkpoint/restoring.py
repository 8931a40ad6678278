"""Restores the training state, into the saved model, a changed one, or a new one."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import keras

from keras_sharded_emb.background import uninterrupted
from keras_sharded_emb.distributed.agreement import Disagreement
from keras_sharded_emb.distributed.job import Job, current_job
from keras_sharded_emb.embedding.layers.discovery import named_tables
from keras_sharded_emb.embedding.layers.variables import local_table_of
from keras_sharded_emb.embedding.tables.census import count_rows
from keras_sharded_emb.embedding.tables.local_table import LocalTable
from keras_sharded_emb.embedding.tables.saving.failed_restores import restoring
from keras_sharded_emb.format.dump.manifest import File
from keras_sharded_emb.format.dump.reader import Dump
from keras_sharded_emb.format.dump.verification import verify
from keras_sharded_emb.format.locations import LocationLike
from keras_sharded_emb.kernels.history import loading_together
from keras_sharded_emb.profiling import stage
from keras_sharded_emb.saving.checkpoint.background import finish_saves
from keras_sharded_emb.saving.checkpoint.loading import TableLoad, plan_loads
from keras_sharded_emb.saving.checkpoint.model_config import build_model
from keras_sharded_emb.saving.checkpoint.non_finite import inherit_non_finite
from keras_sharded_emb.saving.checkpoint.optimizers.load import (
    FRESH_CURE,
    OPTIMIZER_CURE,
    OptimizerLoad,
)
from keras_sharded_emb.saving.checkpoint.provenance import note_restore
from keras_sharded_emb.saving.checkpoint.row_exchange import RowExchange
from keras_sharded_emb.saving.checkpoint.shared_folder import checking_files, shared_dump
from keras_sharded_emb.saving.checkpoint.state import ReplicatedState, SavedState
from keras_sharded_emb.saving.checkpoint.state_load import StateLoad
from keras_sharded_emb.text import quoted
from keras_sharded_emb.training.optimizers.discovery import Optimizers

RESTORE = "kse.restore"
LOAD_MODEL = "kse.load_model"
Report = dict[str, list[str]]
Tables = Sequence[str] | Mapping[str, str]


def restore(
    model: keras.Model,
    path: LocationLike,
    *,
    optimizer: Optimizers = None,
    tables: Tables | None = None,
    strict: bool = True,
    fresh_optimizer: bool = False,
) -> Report:
    """Loads a checkpoint into a model, whatever the number of ranks or shards that saved it.

    Every rank must call it. Checksums, names and shapes are checked before any weight changes. If
    reading fails after that, the model refuses every use until a restore has succeeded.

    Layers are matched by the names that you gave them. A layer with an automatic name, such as
    `dense_2`, is matched by the attribute that holds it, or else by its position among the layers
    of its class. Layers and tables may have been frozen or unfrozen since the save. An uncompiled
    model gets its weights only, and a compiled one also takes the saved learning rate.

    Args:
        model: A built model. A fixed table may have more rows than were saved, and the added rows
            keep their values. A dynamic table may take the place of a fixed one, and the reverse
            works if every saved key is a valid id. A dynamic table is emptied first.
        path: A checkpoint, or the directory of a `Checkpoint` callback, which stands for its newest
            save. It is a folder that all ranks share, or an address such as `s3://bucket/run`.
            With `tables`, it may also be an export, or a dump that the `convert` command wrote.
        optimizer: The optimizer of a custom loop, or a list of them in the order of the save; by
            default the compiled one. Those that the model or its layers hold as attributes are
            restored in either case. An optimizer that has taken no step is built for the weights
            that it had, so call its `build` first if it is to train others.
        tables: The names of the only tables to load, with their optimizer state. The rest of the
            model and the step count stay as they are. A dict maps names in the model to names in
            the checkpoint.
        strict: With False, load whatever matches by name and shape, with its optimizer state, and
            leave the rest as it is. That is how to add or drop a feature. A match that would be a
            guess is still refused, as is a vocabulary that contradicts the saved one.
        fresh_optimizer: Load no optimizer state, which lets you change the optimizer. The
            optimizers start anew at step 0, with the learning rates that they have. With `tables`,
            only those tables' state starts anew.

    Returns:
        A dict with three lists of table names and weight paths: what was `"loaded"`, what is
            `"new"` in the model, and what was `"skipped"` in the checkpoint. A weight whose shape
            has changed is both new and skipped.

    Raises:
        FileNotFoundError: If there is no checkpoint at `path`.
        OSError: If the object store refuses or stays out of reach.
        ValueError: If the checkpoint is damaged, or does not match the model or its optimizers.

    Example:

    ```python
    def build(rows):
        items = kse.ShardedEmbedding(rows, 4, name="items")
        return keras.Sequential([keras.Input((), dtype="int64"), items])


    kse.save(build(100), "checkpoint")
    report = kse.restore(build(150), "checkpoint")
    assert report["loaded"] == ["items"]
    ```
    """
    job = current_job()
    with stage("restore/wait_for_saves"):
        finish_saves(job, RESTORE)
    with shared_dump(job, path, RESTORE) as dump:
        report = restore_dump(job, model, dump, optimizer, tables, strict, fresh_optimizer)
    if tables is None:
        note_restore(model, dump.manifest.id, strict and not fresh_optimizer)
    return report


def load_model(
    path: LocationLike,
    *,
    custom_objects: dict[str, Any] | None = None,
    safe_mode: bool = True,
) -> keras.Model:
    """Builds, distributes, compiles and restores the model of a checkpoint, without its code.

    Every rank must call it. Their number may differ from that which saved. As with
    `keras.saving.load_model`, your own classes need a `get_config`. A model that Keras cannot
    describe is still saved, and `restore` loads it.

    Args:
        path: A checkpoint, or the directory of a `Checkpoint` callback, which stands for its newest
            save. It is a folder that all ranks share, or an address such as `s3://bucket/run`.
        custom_objects: Your own layers, losses and functions by name, unless they are registered
            with Keras.
        safe_mode: With True, refuse a model with a Python `lambda`, since loading that would run
            code from the file.

    Returns:
        The distributed model. It is compiled if it was when it was saved.

    Raises:
        FileNotFoundError: If there is no checkpoint at `path`.
        OSError: If the object store refuses or stays out of reach.
        ValueError: If the checkpoint is damaged, or Keras could not describe the saved model.

    Example:

    ```python
    model = keras.Sequential([keras.Input((), dtype="int64"), kse.ShardedEmbedding(100, 4)])
    kse.save(model, "checkpoint")

    loaded = kse.load_model("checkpoint")
    assert np.array_equal(loaded(np.arange(3)), model(np.arange(3)))
    ```
    """
    job = current_job()
    with stage("restore/wait_for_saves"):
        finish_saves(job, LOAD_MODEL)
    with shared_dump(job, path, LOAD_MODEL) as dump:
        with stage("restore/verify_arrays"), checking_files(job, LOAD_MODEL):
            verify(dump.folder, dump.manifest, dump.manifest.arrays.values())
        with stage("restore/build_model"), job.announcing_failure():
            model = build_model(dump, custom_objects, safe_mode)
        restore_dump(job, model, dump)
    note_restore(model, dump.manifest.id, True)
    return model


class _DenseLoad(NamedTuple):
    """The loads of everything besides the tables, which only a restore of the whole model has."""

    layers: StateLoad
    optimizers: OptimizerLoad


def restore_dump(
    job: Job,
    model: keras.Model,
    dump: Dump,
    optimizer: Optimizers = None,
    tables: Tables | None = None,
    strict: bool = True,
    fresh_optimizer: bool = False,
) -> Report:
    """Restores a model from an open checkpoint. The options and the result are as in `restore`.

    It is collective. Everything is verified and planned before the first weight changes.
    """
    manifest = dump.manifest
    with stage("restore/verify_arrays"), checking_files(job, RESTORE):
        state = ReplicatedState(job, model, optimizer)
        local_tables = named_tables(model)
        if tables is None:
            names = _all_names(local_tables, dump, strict)
            verify(dump.folder, manifest, manifest.arrays.values(), part=(job.rank, job.size))
        else:
            names = _chosen_names(local_tables, dump, tables, strict)
    wanted = list(names)
    with stage("restore/read_arrays"), checking_files(job, RESTORE):
        arrays = dump.read_arrays() if tables is None else {}
    dense = None
    with stage("restore/match_layers"), job.fail_on_all_ranks(RESTORE):
        if tables is None:
            saved = SavedState(arrays, manifest.layers, manifest.owners)
            dense = _DenseLoad(
                StateLoad(job, state, saved, manifest.tables, strict),
                OptimizerLoad(state.optimizers, saved, manifest.metadata, strict, fresh_optimizer),
            )
            names = dense.layers.table_names
    with stage("restore/verify_rows"), checking_files(job, RESTORE):
        _verify_tables(job, dump, names)
    with stage("restore/plan"), job.fail_on_all_ranks(RESTORE):
        if dense is not None:
            dense.optimizers.build(dense.layers.sources, names)
        else:
            state.prepare_optimizers()
        loads = plan_loads(local_tables, dump, names, strict, with_slots=not fresh_optimizer)
        names = {name: names[name] for name in loads}
        if not fresh_optimizer:
            loads_with_slots = {
                name: load
                for name, load in loads.items()
                if dense is None or dense.optimizers.has_slots_of(names[name])
            }
            _refuse_lost_slots(model, state, loads_with_slots, is_whole=tables is None)
        if dense is not None:
            dense.layers.plan(names)
            dense.optimizers.plan(dense.layers.sources, names)
    # Without `strict`, a rank leaves out a table for which it has no room.
    job.agree(RESTORE, list(loads), _describe_unequal_tables)
    loaded = [local_tables[name] for name in loads]
    # From here on, a failure leaves the tables marked as half restored.
    with restoring(job, loaded):
        exchange = RowExchange(job, RESTORE)
        histories = {table.lag.history for table in loaded if table.lag is not None}
        with stage("restore/load_rows"), exchange.sharing_errors(), loading_together(histories):
            for load in loads.values():
                load.run(exchange)
            dump.finish_reading()
        # Only once every rank has its rows, so that a failure leaves the replicas equal.
        with stage("restore/load_dense"), job.fail_on_all_ranks(RESTORE), uninterrupted():
            variables = {}
            if dense is not None:
                dense.layers.run(with_pending=not fresh_optimizer)
                dense.optimizers.run(state.variables)
                variables = state.variables | dense.optimizers.variables
            inherit_non_finite(dump, variables, loaded)
    with stage("restore/count_rows"):
        count_rows(job, RESTORE, local_tables.values())
    return _report(dump, wanted, names, dense)


def _describe_unequal_tables(found: Disagreement) -> str:
    """Returns the error message for two ranks that would load different tables."""
    return (
        f"Rank {found.first_rank} would restore the tables [{_quoted_list(found.first)}], but rank "
        f"{found.rank} [{_quoted_list(found.other)}]. Build the same model on every rank, and pass "
        "the same arguments. With strict=True, the error says why a table does not fit."
    )


def _verify_tables(job: Job, dump: Dump, names: dict[str, str]) -> None:
    """Checks this rank's share of the files of some saved tables, and raises if one is damaged.

    `names` maps the model's table names to the saved ones.
    """
    manifest = dump.manifest
    files: list[File] = []
    for saved_name in dict.fromkeys(names.values()):
        for section in (manifest.tables, manifest.candidates):
            if saved_name in section:
                files += section[saved_name].files()
    histories = {
        manifest.tables[name].history for name in names.values() if name in manifest.tables
    }
    files += [manifest.arrays[name] for name in sorted(filter(None, histories))]
    verify(dump.folder, manifest, files, part=(job.rank, job.size))


def _report(
    dump: Dump, wanted: list[str], loaded: dict[str, str], dense: _DenseLoad | None
) -> Report:
    """Returns the result of `restore`: the tables and weights that were loaded, new or skipped.

    Args:
        wanted: The model's tables that the restore was asked for.
        loaded: The saved name of each of them that was loaded.
        dense: The load of the dense weights, or None if only tables were restored.
    """
    weights = dense.layers.report() if dense else {"loaded": [], "new": [], "skipped": []}
    unused = [name for name in dump.manifest.tables if name not in loaded.values()]
    return {
        "loaded": [*loaded, *weights["loaded"]],
        "new": [name for name in wanted if name not in loaded] + weights["new"],
        "skipped": unused + weights["skipped"],
    }


def _all_names(local_tables: dict[str, LocalTable], dump: Dump, strict: bool) -> dict[str, str]:
    """Maps each of the model's table names to itself, for a restore of the whole model.

    Raises ValueError if the dump is no checkpoint, or, with `strict`, has other tables.
    """
    if dump.manifest.kind != "checkpoint":
        raise ValueError(
            f"{dump.folder} holds tables but no dense weights. To load those, pass "
            f"tables=[{_quoted_list(dump.manifest.tables)}]."
        )
    if strict and local_tables.keys() != dump.manifest.tables.keys():
        raise ValueError(
            f"The model has the tables [{_quoted_list(local_tables)}], but {dump.folder} has "
            f"[{_quoted_list(dump.manifest.tables)}]. Build the same model, choose some with "
            "tables=[...], or load what matches with kse.restore(..., strict=False)."
        )
    return {name: name for name in local_tables}


def _chosen_names(
    local_tables: dict[str, LocalTable], dump: Dump, tables: Tables, strict: bool
) -> dict[str, str]:
    """Returns the saved name of each table that the `tables` argument of `restore` chooses.

    Raises ValueError if the model lacks one of them, or, with `strict`, if the dump does.
    """
    if isinstance(tables, str):
        tables = [tables]
    names = dict(tables) if isinstance(tables, Mapping) else {name: name for name in tables}
    for name, saved in names.items():
        if name not in local_tables:
            raise ValueError(
                f"The model has no table {quoted(name)}, only [{_quoted_list(local_tables)}]."
            )
        if strict and saved not in dump.manifest.tables:
            raise ValueError(
                f"{dump.folder} has no table {quoted(saved)}, only "
                f"[{_quoted_list(dump.manifest.tables)}]. To load under another name, pass "
                "tables={name in the model: saved name}."
            )
    return names


def _refuse_lost_slots(
    model: keras.Model, state: ReplicatedState, loads: dict[str, TableLoad], is_whole: bool
) -> None:
    """Raises ValueError if a table would train on without its saved optimizer state.

    `is_whole` says whether the whole model is being restored, and not only chosen tables.
    """
    optimizers = state.optimizers
    trainable = set(map(local_table_of, model.trainable_weights))
    unbuilt = [name for name, held in optimizers.held.items() if not held.optimizer.built]
    for name, load in loads.items():
        if state.local_tables[name] not in trainable:
            continue
        if load.optimizer_mismatch:
            raise ValueError(f"{load.optimizer_mismatch} {OPTIMIZER_CURE}")
        # With several optimizers, it is not known yet which one will train this table.
        is_undecided = optimizers.secondary_names and unbuilt and name not in optimizers.trainers
        if is_undecided and load.reader.table.slots and not is_whole:
            raise ValueError(
                f"The model has several optimizers, and none is built for table {quoted(name)} "
                f"yet. Call build on the one that trains it. {FRESH_CURE}"
            )


def _quoted_list(names: Iterable[str]) -> str:
    return ", ".join(map(quoted, names))
