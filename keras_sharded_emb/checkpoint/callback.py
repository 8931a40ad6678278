"""The Keras callback that saves as training goes and resumes after a restart."""

import contextlib
import math
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import keras

from keras_sharded_emb.checkpoint.save_restore import restore, save_checkpoint
from keras_sharded_emb.checkpoint.shared_folder import open_shared
from keras_sharded_emb.dump.errors import DumpError
from keras_sharded_emb.dump.folders import saved_steps, step_folder, surviving
from keras_sharded_emb.dump.manifest import new_id
from keras_sharded_emb.dump.series import prune_steps
from keras_sharded_emb.fit.distribute import is_distributed
from keras_sharded_emb.fit.hooks import Position
from keras_sharded_emb.fit.runner import runner_of

PURPOSE = "fit with the kse.Checkpoint callback"
BEST = "best"
Logs = dict[str, Any] | None


class Checkpoint(keras.callbacks.Callback):
    """Saves during `fit`, and continues from its newest save when the script runs again.

    ```python
    model.fit(data, epochs=10, callbacks=[kse.Checkpoint("run", every_steps=1000)])
    ```

    It also saves when `fit` ends, and on SIGTERM, after which every rank exits with status 143.
    Give it to `fit` on every rank. The model needs `kse.distribute`, also in one process.

    Args:
        directory: Shared by all ranks. Each save is a folder `step-<batches trained>` in it.
        every_steps: Save after every so many batches.
        every_epochs: Save after every so many epochs; 1 if neither interval is given.
        keep: How many of the newest saves to keep, or None for all.
        monitor: A name in the epoch's logs, such as "val_loss". The state at its best value is
            also kept, as `directory/best`.
        mode: "min" or "max", the better direction of `monitor`. A loss needs none.
        incremental: Write only the rows that changed since the last save.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every_steps: int | None = None,
        every_epochs: int | None = None,
        keep: int | None = 2,
        monitor: str | None = None,
        mode: str | None = None,
        incremental: bool = False,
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
        self.directory = Path(directory)
        self.every_steps = every_steps
        self.every_epochs = every_epochs or (None if every_steps else 1)
        self.keep, self.monitor, self.mode, self.incremental = keep, monitor, mode, incremental
        self.resume_position: Position | None = None
        self.is_preempted = self._is_outdated = False
        self._steps = self._epoch = self._batches = 0
        self._saved: tuple[int, int, int] | None = None
        self._best: float | None = None
        self._earlier_handler: Any = None

    def on_train_begin(self, logs: Logs = None) -> None:
        if not is_distributed(self.model):
            raise ValueError(
                "Checkpoint can resume only a distributed model. Call kse.distribute(model) "
                "before fit, also in one process."
            )
        self._job = runner_of(self.model).job
        self.resume_position, self.is_preempted, self._saved = None, False, None
        self._steps = self._epoch = self._batches = 0
        self._resume()
        self._best = self._saved_best()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if epoch != self._epoch:
            self._epoch, self._batches = epoch, 0

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        before = self._steps
        self._steps += batch + 1 - self._batches
        self._batches = batch + 1
        if self.every_steps and self._steps // self.every_steps > before // self.every_steps:
            self._save()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        # An epoch that resumes after its last batch has no training metrics.
        empty = (self._epoch, self._batches) == (self.resume_position or ())[:2]
        self._epoch, self._batches = epoch + 1, 0
        # The best goes first: a crash before the other save then repeats it instead of losing it.
        logs = {k: v for k, v in (logs or {}).items() if not empty or k.startswith("val_")}
        if self.monitor and (self.monitor in logs or not empty):
            self._save_if_best(logs)
        if self.every_epochs and self._epoch % self.every_epochs == 0:
            self._save()

    def on_train_end(self, logs: Logs = None) -> None:
        self._save()
        if any(self._job.all_gather_object(PURPOSE, self.is_preempted)):
            self.on_preemption()

    @contextlib.contextmanager
    def watching_for_preemption(self) -> Iterator[None]:
        """`fit.hooks.Resuming` describes this method and the next two."""
        if threading.current_thread() is threading.main_thread():
            self._earlier_handler = signal.signal(signal.SIGTERM, self._note_signal)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGTERM) == self._note_signal:
                signal.signal(signal.SIGTERM, self._earlier_handler or signal.SIG_DFL)

    def on_preemption(self) -> None:
        self._save()
        if self.is_preempted and callable(self._earlier_handler):
            self._earlier_handler(signal.SIGTERM, None)
        # Returning from fit would let the script go on to ship a half-trained model.
        raise SystemExit(128 + signal.SIGTERM)

    def on_weights_replaced(self) -> None:
        self._is_outdated = True

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        self.is_preempted = True

    def _resume(self) -> None:
        job = self._job
        with job.fail_on_all_ranks(PURPOSE):
            listed = saved_steps(self.directory) if job.rank == 0 else []
        steps = job.all_gather_object(PURPOSE, listed)[0]
        damage: dict[int, DumpError] = {}
        for step in reversed(steps):
            folder = step_folder(self.directory, step)
            try:
                metadata = open_shared(job, folder, PURPOSE).manifest.metadata
                position = _position(metadata, folder)
                restore(self.model, folder)
            except DumpError as error:
                damage[step] = error
                continue
            self._steps, (self._epoch, self._batches) = step, position
            seeds = metadata.get("shuffle_seeds")
            seed = seeds[job.rank] if isinstance(seeds, list) and len(seeds) == job.size else None
            self.resume_position, self._saved = Position(*position, seed), (step, *position)
            break
        if steps and self._saved is None:
            raise damage[steps[-1]]
        with job.fail_on_all_ranks(PURPOSE):
            for step, problem in damage.items() if job.rank == 0 else ():
                # Out of the series, where it would count as newer than the saves to come.
                folder = surviving(step_folder(self.directory, step))
                folder.rename(self.directory / f"damaged-{step}-{new_id()}")
                warnings.warn(f"Resuming from step {self._steps}. {problem}", stacklevel=2)

    def _saved_best(self) -> float | None:
        if not self.monitor:
            return None
        try:
            metadata = open_shared(self._job, self.directory / BEST, PURPOSE).manifest.metadata
        except (FileNotFoundError, DumpError):
            return None
        value = metadata.get("value")
        return value if metadata.get("monitor") == self.monitor and type(value) is float else None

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
        if math.isfinite(value) and (self._best is None or sign * value > sign * self._best):
            self._write(self.directory / BEST, monitor=self.monitor, value=value)
            self._best = value

    def _save(self) -> None:
        position = (self._steps, self._epoch, self._batches)
        if position == self._saved and not self._is_outdated:
            return
        self._write(step_folder(self.directory, self._steps))
        self._saved, self._is_outdated = position, False
        with self._job.fail_on_all_ranks(PURPOSE):
            if self._job.rank == 0:
                prune_steps(self.directory, self.keep)

    def _write(self, folder: Path, **more: Any) -> None:
        previous = None
        if self.incremental and self._saved:
            previous = step_folder(self.directory, self._saved[0])
        metadata = {"epoch": int(self._epoch), "batches": int(self._batches), **more}
        seed = runner_of(self.model).shuffle_seed
        metadata["shuffle_seeds"] = self._job.all_gather_object(PURPOSE, seed)
        save_checkpoint(self._job, self.model, folder, previous=previous, metadata=metadata)


def _position(metadata: dict[str, Any], folder: Path) -> tuple[int, int]:
    epoch, batches = metadata.get("epoch"), metadata.get("batches")
    if type(epoch) is not int or type(batches) is not int or min(epoch, batches) < 0:
        raise ValueError(
            f"{folder} was not saved by the Checkpoint callback, so it does not say where to "
            "resume. Load it with kse.restore, and give the callback another directory."
        )
    return epoch, batches
