"""The Keras callback that saves as training goes and resumes after a restart."""

import contextlib
import math
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import keras

from keras_sharded_emb.checkpoint.during_fit.kept_weights import KeptWeights
from keras_sharded_emb.checkpoint.during_fit.outside_writes import (
    DenseCopy,
    all_writes,
    table_writes,
)
from keras_sharded_emb.checkpoint.during_fit.preemption import Preemption
from keras_sharded_emb.checkpoint.during_fit.run_directory import (
    BEST,
    PROVISIONAL,
    PURPOSE,
    RunDirectory,
    has_saves,
)
from keras_sharded_emb.checkpoint.rates import rates_of, warn_of_other_rates
from keras_sharded_emb.checkpoint.restoring import restore_dump
from keras_sharded_emb.checkpoint.shared_folder import shared_dump
from keras_sharded_emb.checkpoint.spoilage import CAUSES, find_spoilage
from keras_sharded_emb.distributed.job import current_job
from keras_sharded_emb.dump.folders import step_folder
from keras_sharded_emb.dump.reader import Dump
from keras_sharded_emb.dump.series import KEPT_WEIGHTS
from keras_sharded_emb.layers.discovery import named_stores
from keras_sharded_emb.objects.address import PlaceLike, locate
from keras_sharded_emb.training.distribute import is_distributed
from keras_sharded_emb.training.loop.hooks import Position, Progress
from keras_sharded_emb.training.loop.runner import runner_of

Logs = dict[str, Any] | None
RATE_CURE = (
    "To train at another rate, load the run with kse.restore, set optimizer.learning_rate, and "
    "give kse.Checkpoint a new directory."
)
UNDONE = (
    "The model was changed after its last fit, and resuming from {0} undoes that. To train on from "
    "the changed model, give kse.Checkpoint a new directory."
)
# For each model, its writes when its last fit with such a callback ended.
_left: "weakref.WeakKeyDictionary[keras.Model, list[int]]" = weakref.WeakKeyDictionary()


class Checkpoint(keras.callbacks.Callback):
    """Saves during `fit`, and continues from its newest save when the script runs again.

    ```python
    model.fit(data, epochs=10, callbacks=[kse.Checkpoint("run", every_steps=1000)])
    ```

    It also saves when `fit` ends, and on SIGTERM, after which every rank exits with status 143.
    If training makes a NaN or an infinite value, `fit` ends, and the earlier saves stay.
    Give it to `fit` on every rank. The model needs `kse.distribute`, also in one process.

    Args:
        directory: A folder that all ranks share, or an address such as `s3://bucket/run`. Each
            save is a folder `step-<batches trained>` in it.
        every_steps: Save after every so many batches.
        every_epochs: Save after every so many epochs; 1 if neither interval is given.
        keep: How many of the newest saves to keep, or None for all.
        monitor: A name in the epoch's logs, such as "val_loss". The state at its best value is
            also kept, as `directory/best`.
        mode: "min" or "max", the better direction of `monitor`. A loss needs none.
        incremental: Write only the rows that have changed since an earlier save.
        background: Write each save while training goes on.
    """

    def __init__(
        self,
        directory: PlaceLike,
        *,
        every_steps: int | None = None,
        every_epochs: int | None = None,
        keep: int | None = 2,
        monitor: str | None = None,
        mode: str | None = None,
        incremental: bool = False,
        background: bool = False,
    ) -> None:
        super().__init__()
        counts = {"every_steps": every_steps, "every_epochs": every_epochs, "keep": keep}
        for name, count in counts.items():
            if count is not None and (not hasattr(count, "__index__") or count < 1):
                raise ValueError(f"{name} must be a positive integer or None, but is {count!r}.")
        if mode is None and monitor is not None and monitor.endswith("loss"):
            mode = "min"
        if mode not in (("min", "max") if monitor else (None,)):
            raise ValueError(
                f'mode must be "min" or "max" with a monitor, and None without, but is {mode!r} '
                f"with monitor={monitor!r}."
            )
        self.directory = locate(directory)
        self.every_steps = every_steps
        self.every_epochs = every_epochs or (None if every_steps else 1)
        self.keep, self.monitor, self.mode, self.incremental = keep, monitor, mode, incremental
        self.background = background
        self.resume_position: Position | None = None
        self._preemption, self._is_watching = Preemption(), False

    @property
    def is_preempted(self) -> bool:
        """Whether this rank has had SIGTERM."""
        return self._preemption.has_come

    def attach(self, progress: Progress) -> bool:
        """`fit.hooks.Resuming` describes this method, and the others that Keras does not call."""
        self._progress = progress
        return has_saves(current_job(), self.directory)

    def on_train_begin(self, logs: Logs = None) -> None:
        if not is_distributed(self.model):
            raise ValueError(
                "Checkpoint can resume only a distributed model. Call kse.distribute(model) "
                "before fit, also in one process."
            )
        job = self._job = runner_of(self.model).job
        options = self.keep, self.incremental, self.background
        self._run = RunDirectory(job, self.model, self.directory, *options)
        self._kept = KeptWeights(job, self._run, self._progress.callbacks.callbacks)
        self._stores, self._preemption = named_stores(self.model), Preemption()
        self._steps = self._epoch = self._batches = 0
        self._saved: tuple[int, int, int] | None = None
        # What other callbacks can change, as the last save found it, until they have all run.
        self._seen: Any = None
        # Each rank's progress when the epoch was cut short, which the later saves keep.
        self._cut: list[Any] | None = None
        self._is_due = self._is_provisional = self._is_outdated = self._is_final = False
        self._is_spoiled, self._had_finite_loss = False, True
        self._rates = rates_of(self.model)
        self.resume_position = None
        self._restored: tuple[DenseCopy, list[int]] | None = None
        was_changed = _left.pop(self.model, None) not in (None, all_writes(self.model))
        self._saved_step = self._run.resume(self._load)
        if self.resume_position is not None and self._saved_step is not None:
            self._steps, (self._epoch, self._batches) = self._saved_step, self.resume_position[:2]
            self._saved = self._position
            self._restored = DenseCopy(self.model), table_writes(self.model)
            if was_changed and job.rank == 0:
                warnings.warn(UNDONE.format(self.directory), stacklevel=1)
        self._best = self._run.best_value(self.monitor) if self.monitor else None

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if epoch != self._epoch:
            self._epoch, self._batches = epoch, 0
        self._is_final = False

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        before, self._restored = self._steps, None
        self._steps += batch + 1 - self._batches
        self._batches = batch + 1
        # The loss is a running mean, so only its first NaN is news.
        loss, was_finite = (logs or {}).get("loss"), self._had_finite_loss
        self._had_finite_loss = not isinstance(loss, float) or math.isfinite(loss)
        if was_finite and not self._had_finite_loss:
            self._is_sound()
        if self.every_steps and self._steps // self.every_steps > before // self.every_steps:
            self._save_among_callbacks()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        # An epoch that resumes after its last batch may have no training metrics.
        empty = (self._epoch, self._batches) == (self.resume_position or ())[:2]
        if self._cut is None:
            self._epoch, self._batches = epoch + 1, 0
        # The best goes first: a crash before the other save then repeats it instead of losing it.
        if self.monitor and (self.monitor in (logs or {}) or not empty):
            self._save_if_best(logs or {})
        if self.every_epochs and self._epoch % self.every_epochs == 0:
            self._save_among_callbacks()

    def on_train_end(self, logs: Logs = None) -> None:
        self._save()
        self._run.finish()
        _left[self.model], self._restored = all_writes(self.model), None
        if any(self._job.all_gather_object(PURPOSE, self.is_preempted)):
            self._preemption.end_process()

    def put_back(self) -> None:
        assert self._restored is not None and self._saved_step is not None
        dense, writes = self._restored
        if any(self._job.all_gather_object(PURPOSE, writes != table_writes(self.model))):
            with shared_dump(
                self._job, step_folder(self.directory, self._saved_step), PURPOSE
            ) as dump:
                restore_dump(self._job, self.model, dump)
            self._restored = dense, table_writes(self.model)
        dense.put_back()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._kept.hand_back()
        with self._preemption.listening():
            try:
                self._is_watching = True
                yield
            except Exception as error:
                self._run.finish_alone(error)
                raise
            finally:
                self._is_watching = False

    def needs_attention(self) -> bool:
        # The same list of callbacks may be given to `evaluate` and `predict`.
        if not self._is_watching:
            return False
        is_suspect = any(store.suspects.step is not None for store in self._stores.values())
        return self.is_preempted or self._has_failed() or (is_suspect and not self._is_spoiled)

    def on_attention(self) -> None:
        news = self._job.all_gather_object(PURPOSE, [self.is_preempted, self._has_failed()])
        is_preempted, has_failed = map(any, zip(*news, strict=True))
        if has_failed:
            self._run.finish()
        self._is_sound()
        if is_preempted:
            self._save()
            self._run.finish()
            self._preemption.end_process()

    def after_callbacks(self) -> None:
        seen, is_due, self._seen, self._is_due = self._seen, self._is_due, None, False
        if is_due:
            self._save()
        elif seen is not None:
            has_changed = any(self._job.all_gather_object(PURPOSE, seen != self._changeable()))
            if has_changed or self._is_provisional:
                self._save(amends=True)
            # Callbacks that have changed a save's state will probably do so again.
            self._is_provisional = has_changed
        self._save_kept_weights()

    def on_cut_short(self) -> None:
        self._save()
        self._cut = self._job.all_gather_result(PURPOSE, self._progress.capture)

    def on_weights_replaced(self) -> None:
        if not self._is_final:
            self._is_outdated = self._is_final = True

    @property
    def _position(self) -> tuple[int, int, int]:
        return self._steps, self._epoch, self._batches

    def _load(self, dump: Dump, position: Position) -> None:
        metadata = dump.manifest.metadata
        self._is_final = bool(metadata.get("final"))
        self._kept.load(self.model, metadata.get(KEPT_WEIGHTS, []))
        restore_dump(self._job, self.model, dump)
        # That a scheduler has changed the rate since it was compiled is no news.
        if self._rates != metadata.get("compiled_rates"):
            warn_of_other_rates(self._job, self._rates, rates_of(self.model), RATE_CURE)
        self.resume_position = position

    def _has_failed(self) -> bool:
        return self._run.saving is not None and self._run.saving.failure is not None

    def _is_sound(self) -> bool:
        """Raises if training has spoiled the state, unless Keras's callback for that is present."""
        if self._is_spoiled:
            return False
        if (spoilage := find_spoilage(self._job, PURPOSE, self.model, self._stores)) is None:
            return True
        self._run.finish()
        kept = f"A new run resumes from the save of step {self._saved_step}."
        message = (
            f"{spoilage.describe(self._steps)} This state is not saved. "
            f"{'There is no earlier save.' if self._saved_step is None else kept} {CAUSES}"
        )
        callbacks = self._progress.callbacks.callbacks
        ends = any(isinstance(each, keras.callbacks.TerminateOnNaN) for each in callbacks)
        if not any(self._job.all_gather_object(PURPOSE, ends)):
            raise ValueError(message)
        if self._job.rank == 0:
            warnings.warn(message, stacklevel=1)
        self._is_spoiled = self.model.stop_training = True
        return False

    def _save_if_best(self, logs: dict[str, Any]) -> None:
        assert self.monitor is not None
        if self.monitor not in logs:
            # With validation_freq, only some epochs have validation results.
            if not (self.monitor.startswith("val_") and self.monitor[len("val_") :] in logs):
                raise ValueError(
                    f"Checkpoint monitors {self.monitor!r}, but the logs have {sorted(logs)}."
                )
            return
        value, sign = float(logs[self.monitor]), 1 if self.mode == "max" else -1
        is_better = self._best is None or sign * value > sign * self._best
        if math.isfinite(value) and is_better and self._is_sound():
            place = {"epoch": int(self._epoch), "batches": int(self._batches)}
            facts = {**place, "monitor": self.monitor, "value": value}
            self._run.save_beside(self.directory / BEST, facts)
            self._best = value

    def _save_among_callbacks(self) -> None:
        """Later callbacks may expect to find the save, and may also change what it should hold."""
        if self.background:
            self._is_due = True
        elif self._save(is_provisional=self._is_provisional):
            self._seen = self._changeable()

    def _changeable(self) -> Any:
        return all_writes(self.model), repr(self._progress.callback_states()), self._kept.has_news

    def _save_kept_weights(self) -> None:
        if self._kept.has_news and self._is_sound():
            self._kept.save(self._steps)

    def _save(self, *, amends: bool = False, is_provisional: bool = False) -> bool:
        """Returns whether it has written."""
        is_news = self._position != self._saved or self._is_outdated or amends
        if not (is_news and self._is_sound()):
            return False
        self._save_kept_weights()
        states = self._cut or self._job.all_gather_result(PURPOSE, self._progress.capture)
        metadata = {
            "epoch": int(self._epoch),
            "batches": int(self._batches),
            "compiled_rates": self._rates,
            "final": self._is_final,
            KEPT_WEIGHTS: [] if self._is_final else list(self._kept.steps),
            PROVISIONAL: is_provisional,
        }
        self._run.save_step(self._steps, metadata, states, amends)
        self._saved, self._saved_step, self._is_outdated = self._position, self._steps, False
        return True
