"""The Keras callback that saves as training goes and resumes after a restart."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import keras
import msgspec

from keras_sharded_emb.embedding.layers.discovery import named_tables
from keras_sharded_emb.format.dump.folders import step_folder
from keras_sharded_emb.format.locations import LocationLike, locate
from keras_sharded_emb.format.storage.series import KEPT_WEIGHTS, RUN_STEP
from keras_sharded_emb.profiling import stage
from keras_sharded_emb.saving.checkpoint.during_fit.kept_weights import KeptWeights
from keras_sharded_emb.saving.checkpoint.during_fit.outside_writes import (
    DenseCopy,
    all_writes,
    table_writes,
)
from keras_sharded_emb.saving.checkpoint.during_fit.preemption import Preemption
from keras_sharded_emb.saving.checkpoint.during_fit.run_directory import (
    BEST,
    PROVISIONAL,
    PURPOSE,
    RankProgress,
    RunDirectory,
    StepSave,
    has_saves,
)
from keras_sharded_emb.saving.checkpoint.during_fit.start import FitPlan, FitPlanner, Visit, visits
from keras_sharded_emb.saving.checkpoint.non_finite import CAUSES, find_non_finite
from keras_sharded_emb.saving.checkpoint.provenance import forget_restore, state_summary
from keras_sharded_emb.saving.checkpoint.rates import rate_variables, rates_of
from keras_sharded_emb.saving.checkpoint.restoring import restore_dump
from keras_sharded_emb.saving.checkpoint.shared_folder import shared_dump
from keras_sharded_emb.saving.checkpoint.state import ReplicatedState
from keras_sharded_emb.training.distribute import is_distributed
from keras_sharded_emb.training.inputs.contents import Contents
from keras_sharded_emb.training.loop.hooks import Progress, Resumption
from keras_sharded_emb.training.loop.runner import runner_of
from keras_sharded_emb.training.resume.history import Action, FirstBatch, joint_digest

Logs = dict[str, Any] | None
# A copy of the dense variables, and each table's count of writes, at one moment.
ModelState = tuple[DenseCopy, list[int]]
UNSEEDED = (
    "kse.Checkpoint would save in the middle of a pass over a dataset whose order is random, so no "
    "new process could tell which examples are done. Call keras.utils.set_random_seed before you "
    "make the dataset, or give each shuffle a seed. Or pass resume_data=False, so that a resumed "
    "run reads its data from the beginning."
)
NO_VALIDATION = (
    "Checkpoint monitors {0!r}, but no epoch of this fit ends with a validation. Give fit "
    "validation_data, or monitor a training metric."
)


class Checkpoint(keras.callbacks.Callback):
    """Saves during `fit`, and continues from its newest save when the script runs again.

    Give it to `fit` on every rank, best as the last callback. The model needs `kse.distribute`,
    also in one process. It also saves when `fit` ends, and on SIGTERM, after which every rank
    exits with status 143. A damaged save is renamed `damaged-…`, and the one before it is used.

    If training makes a NaN or an infinite value, `fit` raises ValueError, and the earlier saves
    stay. With Keras's `TerminateOnNaN` among the callbacks, it warns and returns instead.

    A save includes the position in the data, the running metrics and the other callbacks' state.
    Of your own callbacks it holds the attributes that are numbers or variables of up to 1,024
    values. For other state, give the callback `get_state()` and `set_state(state)`, where the
    state consists of numbers, text, lists, dicts and arrays. Arrays come back as lists.

    Args:
        directory: A folder that all ranks share, or an address such as `s3://bucket/run`. Each
            save is a folder `step-<batches trained>` in it, such as `step-000001000`.
        every_steps: Save after every so many batches.
        every_epochs: Save after every so many epochs; 1 if neither interval is given.
        keep: How many of the newest saves to keep, or None for all. The disk needs room for one
            more.
        monitor: A name in the epoch's logs, such as "val_loss". The state at its best value is
            also kept, as `directory/best`. A fit that measures it on other examples starts anew.
        mode: "min" or "max", the better direction of `monitor`. A loss needs none.
        incremental: Write only the rows that have changed since an earlier save. Unless `keep` is
            1, the saves alternate between two chains that share no file, so that one damaged file
            cannot spoil both of the newest. The first two saves are then full ones.
        background: Write each save while training goes on. A save waits for the one before it,
            and `fit` waits for the last.
        resume_data: With False, a resumed run reads its data from the beginning, and does not
            look for its position in it. That suits a live stream.

    Raises:
        ValueError: If an interval or `keep` is no positive integer, or `mode` does not go with
            `monitor`. Also from `fit`, if the run in `directory` cannot be continued exactly.

    Example:

    ```python
    layers = [keras.Input((), dtype="int64"), kse.ShardedEmbedding(100, 1)]
    model = kse.distribute(keras.Sequential(layers))
    model.compile("sgd", "mse")
    saves = kse.Checkpoint("run", every_steps=1000, keep=3)
    model.fit(np.arange(100), np.ones(100), callbacks=[saves])
    ```
    """

    def __init__(
        self,
        directory: LocationLike,
        *,
        every_steps: int | None = None,
        every_epochs: int | None = None,
        keep: int | None = 2,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        incremental: bool = False,
        background: bool = False,
        resume_data: bool = True,
    ) -> None:
        """Checks and keeps the options, which the class's docstring describes."""
        super().__init__()
        counts = {"every_steps": every_steps, "every_epochs": every_epochs, "keep": keep}
        for name, count in counts.items():
            if count is not None and (not hasattr(count, "__index__") or count < 1):
                raise ValueError(f"{name} must be a positive integer or None, but is {count!r}.")
        if mode is None and monitor is not None and monitor.endswith("loss"):
            mode = "min"
        allowed_modes = ("min", "max") if monitor else (None,)
        if mode not in allowed_modes:
            raise ValueError(
                f'mode must be "min" or "max" with a monitor, and None without, but is {mode!r} '
                f"with monitor={monitor!r}."
            )
        self.directory = locate(directory)
        self.every_steps = every_steps
        self.every_epochs = every_epochs or (None if every_steps else 1)
        self.keep = keep
        self.monitor = monitor
        self.mode = mode
        self.incremental = incremental
        self.background = background
        self.resume_data = resume_data
        # Where and how the current fit goes on from a save. None if there is no save.
        self.resumption: Resumption | None = None
        # The SIGTERM handler, and whether the training loop is running.
        self._preemption = Preemption()
        self._is_watching = False

    @property
    def is_preempted(self) -> bool:
        """Whether this rank has had SIGTERM."""
        return self._preemption.has_arrived

    def attach(self, progress: Progress) -> bool:
        """Takes the running `fit`, before `on_train_begin`. Returns whether there is any save.

        `CheckpointHooks` describes this and the other hooks that Keras does not call.
        """
        job = runner_of(self.model).job
        self._job = job
        self._progress = progress
        self._check_fit_arguments()
        self._planner = FitPlanner(job, self.model, self.directory, progress, self.resume_data)
        self._monitored_data = self._monitored_contents()
        self._state_at_attach = _current_state(self.model)
        return has_saves(job, self.directory)

    def on_train_begin(self, logs: Logs = None) -> None:
        """Resets the callback, and resumes from the newest undamaged save, if there is one."""
        if not is_distributed(self.model):
            raise ValueError(
                "Checkpoint can resume only a distributed model. Call kse.distribute(model) "
                "before fit, also in one process."
            )
        job = self._job
        self._run = RunDirectory(
            job, self.model, self.directory, self.keep, self.incremental, self.background
        )
        self._kept_weights = KeptWeights(job, self._run, self._progress.callbacks.callbacks)
        self._local_tables = named_tables(self.model)
        self._preemption = Preemption()
        # The batches of the whole run, the current epoch, and the batches done in that epoch.
        self._steps = 0
        self._epoch = 0
        self._batches = 0
        self._saved_position: tuple[int, int, int] | None = None
        # What other callbacks can change, as the last save found it, until they have all run.
        self._state_at_save: object = None
        # Each rank's progress when the epoch was cut short, which the later saves keep.
        self._progress_at_stop: list[RankProgress] | None = None
        # Whether a background save waits for the other callbacks to have run.
        self._is_due = False
        # Whether the other callbacks are expected to change the state of the next save.
        self._is_provisional = False
        # Whether the best or the averaged weights have replaced those of the last step, and
        # whether the last save lacks them.
        self._is_final = False
        self._is_outdated = False
        self._is_non_finite = False
        self._had_finite_loss = True
        # The learning rates that the script compiled, before a restore replaces them.
        self._compiled_rates = rates_of(self.model)
        # The run's calls of `fit`, and how many of them the script has come past after this one.
        self._fits = [self._planner.this_fit]
        self._fits_passed = 1
        # Whether the model has changes of the user's that no save holds.
        self._has_unsaved_changes = False
        # The best value of `monitor` so far.
        self._best: float | None = None
        self.resumption = None
        # The state from which this fit resumes, until its first batch has ended.
        self._restored: ModelState | None = None
        self._saved_step = self._run.resume(self._start_from, self._planner.this_fit.origin)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        """Restarts the count of batches, unless this epoch resumes where a save left it."""
        if epoch != self._epoch:
            self._epoch = epoch
            self._batches = 0
        # Training goes on, so the model no longer holds the best or the averaged weights.
        self._is_final = False

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        """Counts the batches, checks the state if the loss is not finite, and saves when due."""
        before = self._steps
        self._restored = None
        # With steps_per_execution, one call stands for several batches.
        self._steps += batch + 1 - self._batches
        self._batches = batch + 1
        # The loss is a running mean, so only its first NaN tells anything.
        loss = (logs or {}).get("loss")
        was_finite = self._had_finite_loss
        self._had_finite_loss = not isinstance(loss, float) or math.isfinite(loss)
        if was_finite and not self._had_finite_loss:
            self._check_finite()
        if self.every_steps and self._steps // self.every_steps > before // self.every_steps:
            self._save_or_defer()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        """Saves the best state if this epoch has it, and makes the regular save if it is due."""
        # An epoch that resumes after its last batch may have no training metrics.
        has_no_batches = self._restored is not None
        # An epoch that a callback has cut short does not count as done.
        if self._progress_at_stop is None:
            self._epoch = epoch + 1
            self._batches = 0
        # The best goes first: a crash before the other save then repeats it instead of losing it.
        if self.monitor and (self.monitor in (logs or {}) or not has_no_batches):
            self._save_if_best(logs or {})
        if self.every_epochs and self._epoch % self.every_epochs == 0:
            self._save_or_defer()

    def on_train_end(self, logs: Logs = None) -> None:
        """Saves, waits for the commit, and exits the process if any rank has had SIGTERM."""
        self._save()
        self._run.finish()
        self._restored = None
        if any(self._job.all_gather_object(PURPOSE, self.is_preempted)):
            self._preemption.end_process()

    def undo_callbacks(self) -> None:
        """Undoes what other callbacks have written into the model since it was restored.

        Dense variables come back from a copy. Tables, if any was written, come from the save again.
        """
        assert self._restored is not None and self._saved_step is not None
        dense, writes = self._restored
        if any(self._job.all_gather_object(PURPOSE, writes != table_writes(self.model))):
            if self._has_unsaved_changes:
                raise ValueError(
                    "A callback writes into a table as a fit or an epoch begins, which the saved "
                    "run has done already. That cannot be undone without losing your changes to "
                    "the model. Give kse.Checkpoint a new directory."
                )
            folder = step_folder(self.directory, self._saved_step)
            with shared_dump(self._job, folder, PURPOSE) as dump:
                restore_dump(self._job, self.model, dump)
            self._restored = dense, table_writes(self.model)
        dense.put_back()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds the training loop: tidies the directory, and listens for SIGTERM meanwhile.

        However the loop ends, it records the outcome for the next `fit` of this process.
        """
        # Only now, so that a fit which is refused leaves the directory as it was.
        self._run.set_aside_later_saves(self._saved_step)
        if self.monitor:
            self._best = self._run.best_value(self.monitor, self._monitored_data)
        self._kept_weights.give_to_callbacks()
        forget_restore(self.model)
        has_failed = True
        with self._preemption.listening():
            try:
                self._is_watching = True
                yield
                has_failed = False
            except Exception as error:
                self._run.finish_alone(error)
                raise
            finally:
                self._is_watching = False
                self._note_visit(has_failed)

    def needs_attention(self) -> bool:
        """Returns whether this rank has had SIGTERM, a failed save or a non-finite row."""
        # The same list of callbacks may be given to `evaluate` and `predict`.
        if not self._is_watching:
            return False
        has_non_finite_row = any(
            local_table.non_finite_reports.step is not None
            for local_table in self._local_tables.values()
        )
        return (
            self.is_preempted
            or self._has_save_failed()
            or (has_non_finite_row and not self._is_non_finite)
        )

    def on_attention(self) -> None:
        """Acts, on every rank, once any has had SIGTERM, a failed save or a non-finite row.

        It raises a failed save's error, checks for non-finite values, and on SIGTERM saves and
        exits.
        """
        flags = self._job.all_gather_object(PURPOSE, [self.is_preempted, self._has_save_failed()])
        is_preempted, has_failed = map(any, zip(*flags, strict=True))
        if has_failed:
            self._run.finish()
        self._check_finite()
        if is_preempted:
            self._save()
            self._run.finish()
            self._preemption.end_process()

    def after_callbacks(self) -> None:
        """Makes a deferred save, or rewrites the last one if later callbacks changed its state.

        The training loop calls it once all callbacks have handled an event, such as an epoch's end.
        """
        state_at_save = self._state_at_save
        is_due = self._is_due
        self._state_at_save = None
        self._is_due = False
        if is_due:
            self._save()
        elif state_at_save is not None:
            differs_here = state_at_save != self._state_callbacks_can_change()
            has_changed = any(self._job.all_gather_object(PURPOSE, differs_here))
            if has_changed or self._is_provisional:
                self._save(amends=True)
            # Callbacks that have changed a save's state will probably do so again.
            self._is_provisional = has_changed
        self._save_kept_weights()

    def on_cut_short(self) -> None:
        """Saves when a callback stops training inside an epoch, and keeps each rank's progress."""
        self._save()
        self._progress_at_stop = self._job.all_gather_result(PURPOSE, self._progress.capture)

    def on_weights_replaced(self) -> None:
        """Notes that the best or the averaged weights are now in the model, and need a save."""
        if not self._is_final:
            self._is_outdated = True
            self._is_final = True

    @property
    def _position(self) -> tuple[int, int, int]:
        """The batches of the whole run, the current epoch, and the batches done in that epoch."""
        return self._steps, self._epoch, self._batches

    @property
    def _is_behind(self) -> bool:
        """Whether the run's newest save is from a later `fit` of the script than this one."""
        return self.resumption is not None and self.resumption.is_behind

    def _check_fit_arguments(self) -> None:
        """Raises ValueError if this fit's data could not be resumed, or `monitor` never comes."""
        progress = self._progress
        # Whether a save may fall in the middle of a pass over the data.
        saves_inside = self.every_steps or progress.steps_per_epoch
        if saves_inside and self.resume_data and progress.has_unseeded_order():
            raise ValueError(UNSEEDED)
        if self.monitor and self.monitor.startswith("val_") and not progress.validates:
            # One of the user's callbacks may validate, and write the logs.
            has_own = any(map(_may_write_logs, progress.callbacks.callbacks))
            if not any(self._job.all_gather_object(PURPOSE, has_own)):
                raise ValueError(NO_VALIDATION.format(self.monitor))

    def _monitored_contents(self) -> Contents:
        """Returns a description of the data on which `monitor` is measured, as far as is known."""
        if not (self.monitor and self.monitor.startswith("val_")):
            return self._planner.this_fit.contents
        return self._progress.validation_contents() if self._progress.validates else Contents()

    def _start_from(self, save: StepSave) -> None:
        """Brings the model and the callback's counts to where this fit goes on from `save`."""
        plan = self._planner.plan(save)
        resumption = plan.resumption
        if plan.loads:
            self._load(save, resumption)
        self._choose_compiled_rates(save, plan)
        self.resumption = resumption
        # The run's calls of `fit`, and how many of them the script has come past after this one.
        self._fits = plan.fits
        self._fits_passed = plan.fits_passed
        self._has_unsaved_changes = resumption.keeps_model
        self._steps = save.step
        # Only a new fit starts at its own first epoch.
        if resumption.action is not Action.BEGIN:
            self._epoch = save.position.epoch
            self._batches = save.position.batches
            self._is_final = bool(save.dump.manifest.metadata.get("final"))
            restored = _current_state(self.model)
            self._restored = restored if plan.loads else self._state_at_attach
        self._saved_position = self._position

    def _load(self, save: StepSave, resumption: Resumption) -> None:
        """Restores the model from `save`, and `EarlyStopping`'s best weights if its fit goes on."""
        metadata = save.dump.manifest.metadata
        # "Behind" means that the save is from a later `fit` of the script than this one.
        goes_on = resumption.action is not Action.BEGIN and not resumption.is_behind
        self._kept_weights.load(self.model, metadata.get(KEPT_WEIGHTS, []) if goes_on else [])
        # A script may compile another optimizer before the fit that made the save.
        optimizer = ReplicatedState(self._job, self.model, None).optimizer_name
        is_fresh = resumption.is_behind and optimizer != metadata.get("optimizer")
        restore_dump(self._job, self.model, save.dump, fresh_optimizer=is_fresh)

    def _choose_compiled_rates(self, save: StepSave, plan: FitPlan) -> None:
        """Decides which learning rates later saves record as the ones that the script compiled.

        If a rerun of the script compiles other rates, they replace the restored ones.
        """
        compiled = save.dump.manifest.metadata.get("compiled_rates")
        # This process's last fit of the model in this directory, if any.
        visit = self._planner.visit
        if visit is not None:
            self._compiled_rates = visit.rates
        # The user has restored this save, or it is from a later fit of the script.
        elif compiled is not None and (save.is_chosen or plan.resumption.is_behind):
            self._compiled_rates = compiled
        elif compiled is not None and plan.loads:
            self._keep_edited_rates(compiled)

    def _keep_edited_rates(self, compiled: list[float]) -> None:
        """Sets each learning rate that the script now compiles with another value than it did.

        `compiled` has the rates that the script compiled when it made the save.
        """
        rates = zip(
            rate_variables(self.model).values(), self._compiled_rates, compiled, strict=False
        )
        for variable, rate, earlier in rates:
            if rate != earlier:
                variable.assign(rate)

    def _note_visit(self, has_failed: bool) -> None:
        """Records how this fit ended, for the next `fit` of this model in this directory."""
        is_skipped = self.resumption is not None and self.resumption.action is Action.SKIP
        fits_passed = self._fits_passed
        # The script has not come past a fit that failed.
        if has_failed and not self._is_behind:
            fits_passed -= 1
        visits.setdefault(self.model, {})[str(self.directory)] = Visit(
            step=self._saved_step,
            state=None if self._has_unsaved_changes else state_summary(self.model),
            fits_passed=fits_passed,
            rates=self._compiled_rates,
            is_behind=self._is_behind,
            has_failed=has_failed,
            has_trained=not is_skipped,
        )

    def _has_save_failed(self) -> bool:
        """Returns whether the latest background save is known, on this rank, to have failed."""
        return self._run.saving is not None and self._run.saving.failure is not None

    def _check_finite(self) -> bool:
        """Returns True if training has made no NaN or infinite value. It is collective.

        Otherwise it raises ValueError. But if `fit` has a `TerminateOnNaN` callback, it warns,
        stops the training and returns False.
        """
        if self._is_non_finite:
            return False
        with stage("save/check_finite"):
            non_finite = find_non_finite(self._job, PURPOSE, self.model, self._local_tables)
        if non_finite is None:
            return True
        self._run.finish()
        if self._saved_step is None:
            fallback = "There is no earlier save."
        else:
            fallback = f"A new run resumes from the save of step {self._saved_step}."
        message = f"{non_finite.describe(self._steps)} This state is not saved. {fallback} {CAUSES}"
        terminates = any(
            isinstance(callback, keras.callbacks.TerminateOnNaN)
            for callback in self._progress.callbacks.callbacks
        )
        if not any(self._job.all_gather_object(PURPOSE, terminates)):
            raise ValueError(message)
        if self._job.rank == 0:
            warnings.warn(message, stacklevel=1)
        self._is_non_finite = True
        self.model.stop_training = True
        return False

    def _save_if_best(self, logs: dict[str, Any]) -> None:
        """Saves to `directory/best` if the monitored value in an epoch's logs is the best so far.

        If the logs lack that value and always will, it makes a regular save and raises ValueError.
        """
        assert self.monitor is not None
        if self.monitor not in logs:
            is_validation = self.monitor.startswith("val_") and self.monitor[len("val_") :] in logs
            # With validation_freq, only some epochs have validation results.
            if is_validation and self._progress.validates:
                return
            self._save()
            self._run.finish()
            if is_validation:
                raise ValueError(NO_VALIDATION.format(self.monitor))
            raise ValueError(
                f"Checkpoint monitors {self.monitor!r}, but the logs have {sorted(logs)}."
            )
        value = float(logs[self.monitor])
        sign = 1 if self.mode == "max" else -1
        is_better = self._best is None or sign * value > sign * self._best
        if math.isfinite(value) and is_better and self._check_finite():
            metadata = {
                "epoch": int(self._epoch),
                "batches": int(self._batches),
                "monitor": self.monitor,
                "value": value,
                RUN_STEP: self._steps,
                # As text, since a manifest's numbers have fewer bits than a checksum.
                "contents": msgspec.json.encode(self._monitored_data).decode(),
            }
            self._run.save_beside(self.directory / BEST, self._steps, metadata)
            self._best = value

    def _save_or_defer(self) -> None:
        """Saves now, or leaves a background save to `after_callbacks`.

        Later callbacks may expect to find the save, and may also change what it should hold.
        """
        if self.background:
            self._is_due = True
        elif self._save(is_provisional=self._is_provisional):
            self._state_at_save = self._state_callbacks_can_change()

    def _state_callbacks_can_change(self) -> object:
        """Returns a value that differs once a callback has changed the model or its own state."""
        return (
            all_writes(self.model),
            repr(self._progress.callback_states()),
            self._kept_weights.has_unsaved,
        )

    def _save_kept_weights(self) -> None:
        """Saves the model as `EarlyStopping`'s best weights, if it has just taken new ones."""
        if self._kept_weights.has_unsaved and self._check_finite():
            self._kept_weights.save(self._steps)

    def _save(self, *, amends: bool = False, is_provisional: bool = False) -> bool:
        """Saves the current step, and returns whether it did.

        It does not if the step is saved already, the run has a later save, or the state is not
        finite.

        Args:
            amends: Whether to replace the save of this very step.
            is_provisional: Whether later callbacks will probably change the state, so that a
                resumed run should prefer the save before.
        """
        is_unsaved = self._position != self._saved_position or self._is_outdated or amends
        if not is_unsaved or self._is_behind or not self._check_finite():
            return False
        self._save_kept_weights()
        states = self._progress_at_stop
        if not states:
            states = self._job.all_gather_result(PURPOSE, self._progress.capture)
        metadata = {
            "epoch": int(self._epoch),
            "batches": int(self._batches),
            "compiled_rates": self._compiled_rates,
            "final": self._is_final,
            KEPT_WEIGHTS: [] if self._is_final else list(self._kept_weights.steps),
            PROVISIONAL: is_provisional,
        }
        self._run.save_step(self._steps, metadata, self._with_history(states), amends)
        self._has_unsaved_changes = False
        self._saved_position = self._position
        self._saved_step = self._steps
        self._is_outdated = False
        return True

    def _with_history(self, states: list[RankProgress]) -> list[RankProgress]:
        """Returns each rank's progress, with the run's list of fits added to rank 0's.

        It also notes this fit's first batch in that list, once every rank has had one.
        """
        firsts = [state["first_batch"] for state in states]
        if self._fits[-1].first_batch is None and None not in firsts:
            digest = joint_digest(first["fingerprint"] for first in firsts)
            first_batch = FirstBatch(digest, firsts[0]["epoch"], states[0]["shuffle_seed"])
            self._fits[-1] = replace(self._fits[-1], first_batch=first_batch)
        return [{**states[0], "fits": msgspec.to_builtins(self._fits)}, *states[1:]]


def _current_state(model: keras.Model) -> ModelState:
    """Returns a copy of the model's dense variables, and each table's count of writes."""
    return DenseCopy(model), table_writes(model)


def _may_write_logs(callback: keras.callbacks.Callback) -> bool:
    """Returns whether a callback runs the user's own code, which might add to the logs."""
    package = type(callback).__module__.partition(".")[0]
    is_stock = package in ("keras", "keras_sharded_emb")
    return not is_stock or isinstance(callback, keras.callbacks.LambdaCallback)
