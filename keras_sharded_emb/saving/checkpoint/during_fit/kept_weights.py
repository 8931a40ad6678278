"""The weights that `EarlyStopping(restore_best_weights=True)` holds, kept across restarts."""

import keras
import numpy as np

from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.format.dump.errors import DumpError
from keras_sharded_emb.format.storage.series import kept_weights_folder
from keras_sharded_emb.saving.checkpoint.during_fit.run_directory import PURPOSE, RunDirectory
from keras_sharded_emb.saving.checkpoint.restoring import restore_dump
from keras_sharded_emb.saving.checkpoint.shared_folder import shared_dump


class KeptWeights:
    """The best weights of each `EarlyStopping` callback of a fit, saved as checkpoints.

    They are in the run's directory, and the later saves name each by its step.

    Attributes:
        callbacks: The fit's `EarlyStopping` callbacks that restore their best weights.
        steps: For each of them, the step at which its best weights were saved, or None.
    """

    def __init__(
        self, job: Job, run: RunDirectory, callbacks: list[keras.callbacks.Callback]
    ) -> None:
        """Picks from `callbacks` each `EarlyStopping` that restores its best weights.

        Args:
            run: The directory in which those weights are saved.
        """
        self._job = job
        self._run = run
        self.callbacks = [
            callback
            for callback in callbacks
            if isinstance(callback, keras.callbacks.EarlyStopping) and callback.restore_best_weights
        ]
        # For each callback, the step at which its best weights were saved.
        self.steps: list[int | None] = [None] * len(self.callbacks)
        # For each callback, the very list of `best_weights` that was last saved or loaded.
        self._saved: list[list[np.ndarray] | None] = [None] * len(self.callbacks)

    @property
    def has_unsaved(self) -> bool:
        """Whether a callback has taken new best weights since they were last saved."""
        return any(
            callback.best_weights is not saved
            for callback, saved in zip(self.callbacks, self._saved, strict=True)
        )

    def save(self, step: int) -> None:
        """Saves the model as the best weights of each callback that has taken new ones.

        Call it before the model changes again: a callback's new best is the model as it is.
        """
        self._run.prune_kept_weights([kept for kept in self.steps if kept is not None])
        self._run.save_beside(kept_weights_folder(self._run.path, step), step, {})
        for index, callback in enumerate(self.callbacks):
            if callback.best_weights is not self._saved[index]:
                self.steps[index] = step
                self._saved[index] = callback.best_weights

    def load(self, model: keras.Model, steps: list[int | None]) -> None:
        """Reads each callback's best weights from the checkpoint of its entry in `steps`.

        It loads them through the model, so the model itself must be restored afterwards.
        """
        for index, callback in enumerate(self.callbacks):
            self.steps[index] = None
            self._saved[index] = None
            step = steps[index] if index < len(steps) else None
            if step is None:
                continue
            try:
                folder = kept_weights_folder(self._run.path, step)
                with shared_dump(self._job, folder, PURPOSE) as dump:
                    restore_dump(self._job, model, dump)
            except (DumpError, FileNotFoundError) as error:
                raise ValueError(
                    f"The best weights of EarlyStopping are lost: {error} Copy {folder} back, or "
                    "resume with restore_best_weights=False."
                ) from None
            self.steps[index] = step
            self._saved[index] = callback.model.get_weights()

    def give_to_callbacks(self) -> None:
        """Sets each callback's `best_weights` to the loaded ones.

        Call it after `on_train_begin`, in which the callbacks forget theirs.
        """
        for callback, weights in zip(self.callbacks, self._saved, strict=True):
            callback.best_weights = weights
