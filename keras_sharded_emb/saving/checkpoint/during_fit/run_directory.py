"""The directory of a `Checkpoint` callback. Every rank calls these methods together."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import keras
import msgspec

from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.format.dump.errors import DumpError
from keras_sharded_emb.format.dump.folders import step_folder
from keras_sharded_emb.format.dump.reader import Dump
from keras_sharded_emb.format.dump.verification import verify
from keras_sharded_emb.format.locations import Location
from keras_sharded_emb.format.storage import series
from keras_sharded_emb.format.storage.choice import storage_at
from keras_sharded_emb.format.storage.series import saved_steps
from keras_sharded_emb.profiling import stage
from keras_sharded_emb.saving.checkpoint.background import BackgroundSave, finish_saves
from keras_sharded_emb.saving.checkpoint.model_config import json_array, read_json_array
from keras_sharded_emb.saving.checkpoint.saving import save_checkpoint
from keras_sharded_emb.saving.checkpoint.shared_folder import checking_files, shared_dump
from keras_sharded_emb.training.inputs.contents import Contents, DataComparison
from keras_sharded_emb.training.loop.hooks import Position

Result = TypeVar("Result")
# What `Progress.capture` gives: all that one rank needs, besides the model, to resume.
RankProgress = dict[str, Any]

PURPOSE = "fit with the kse.Checkpoint callback"
BEST = "best"
# The array in which a save holds each rank's progress.
FIT = "fit"
# In a save's metadata: callbacks that come after the Checkpoint have yet to change its state.
PROVISIONAL = "provisional"


class StepSave(NamedTuple):
    """The save from which a fit may go on.

    Attributes:
        is_chosen: Whether it is the one that the user has restored.
        follows_damage: Whether a newer one was passed over because it is damaged.
    """

    dump: Dump
    step: int
    position: Position
    is_chosen: bool
    follows_damage: bool


def has_saves(job: Job, path: Location) -> bool:
    """Returns, on every rank, whether the directory has a save. Raises if it is not writable.

    Only rank 0 looks, since another host might remember that the directory was missing.
    """

    def look() -> bool:
        storage_at(path).check_writable()
        return bool(saved_steps(path, newest=1))

    return job.all_gather_result(PURPOSE, lambda: job.rank == 0 and look())[0]


class RunDirectory:
    """The saves of one run. The options are those of `Checkpoint`.

    Attributes:
        saving: The latest background save, until `finish` has waited for it.
    """

    def __init__(
        self,
        job: Job,
        model: keras.Model,
        path: Location,
        keep: int | None,
        incremental: bool,
        background: bool,
    ) -> None:
        """Keeps the options for the saves in the directory `path`, without touching it.

        Args:
            keep: How many of the newest saves to keep, or None for all.
            incremental: Whether to write only the rows that have changed since an earlier save.
            background: Whether to write each save while training goes on.
        """
        self._job = job
        self._model = model
        self.path = path
        self._keep = keep
        self._pruner = series.Pruner(path, keep)
        self._incremental = incremental
        self._background = background
        self.saving: BackgroundSave | None = None
        # By step, the saves that are damaged or provisional, and those that a rollback undoes.
        self._passed_over: dict[int, DumpError | None] = {}
        self._undone: list[int] = []

    def resume(self, load: Callable[[StepSave], None], restored: str | None) -> int | None:
        """Calls `load` on the newest usable save, and returns its step, or None without saves.

        It passes over damaged saves, and raises DumpError if that leaves none. It also prefers an
        earlier save to a provisional one, whose state later callbacks had yet to change.

        Args:
            restored: The id of a checkpoint that the user has restored. If it is one of the saves,
                no later one is used.
        """
        self.finish()
        steps = self._on_rank_0(lambda: saved_steps(self.path))
        chosen = None
        if restored:
            chosen = self._on_rank_0(lambda: series.step_of(self.path, restored))
        if chosen is not None:
            self._undone = [step for step in steps if step > chosen]
            steps = [chosen]
        passed_over = self._passed_over
        for step in reversed(steps):
            try:
                with shared_dump(self._job, step_folder(self.path, step), PURPOSE) as dump:
                    if dump.manifest.metadata.get(PROVISIONAL) and step != steps[0]:
                        passed_over[step] = None
                        continue
                    follows_damage = any(passed_over.values())
                    position = self._read_position(dump)
                    load(StepSave(dump, step, position, step == chosen, follows_damage))
                return step
            except DumpError as error:
                passed_over[step] = error
        if passed_over:
            raise next(filter(None, passed_over.values()))
        return None

    def set_aside_later_saves(self, resumed: int | None) -> None:
        """Takes the saves after step `resumed` out of the run, since they would seem newer."""
        self._on_rank_0(lambda: self._set_aside(resumed))

    def best_value(self, monitor: str, contents: Contents) -> float | None:
        """Returns the best save's value, unless it is of another metric or of other examples.

        `monitor` names the metric, and `contents` describes the examples that it is now measured
        on. The result is also None without a readable best save.
        """
        try:
            with shared_dump(self._job, self.path / BEST, PURPOSE) as dump:
                metadata = dump.manifest.metadata
            measured_on = msgspec.json.decode(str(metadata.get("contents", "{}")), type=Contents)
        except (FileNotFoundError, DumpError, msgspec.DecodeError):
            return None
        if contents.compare(measured_on) is DataComparison.OTHER:
            return None
        value = metadata.get("value")
        return value if metadata.get("monitor") == monitor and type(value) is float else None

    def save_step(
        self, step: int, metadata: dict[str, Any], states: list[RankProgress], amends: bool = False
    ) -> None:
        """Saves the model and each rank's progress as `step-<step>`, then removes old saves.

        With `amends`, it replaces the save that was just made, and keeps its tables' files.
        """
        self.finish()
        base = step if amends else None
        if self._incremental and not amends:
            base = self._on_rank_0(lambda: series.base_step(self.path, step, self._keep))

        def prune(job: Job) -> None:
            """Removes, on rank 0, the saves beyond `keep`, unless the new one awaits a rewrite."""
            with stage("save/prune"), job.fail_on_all_ranks(PURPOSE):
                if job.rank == 0 and not metadata.get(PROVISIONAL):
                    self._pruner.prune_steps()
                    self._pruner.prune_kept_weights([])

        arrays = {FIT: json_array(states)}
        folder = step_folder(self.path, step)
        self._write(folder, base, metadata=metadata, arrays=arrays, afterwards=prune)

    def save_beside(self, folder: Location, step: int, metadata: dict[str, Any]) -> None:
        """Writes a checkpoint of this step that no run resumes from, such as the best."""
        self.finish()
        base = None
        if self._incremental:
            base = self._on_rank_0(lambda: series.base_step(self.path, step, keep=1))
        self._write(folder, base, metadata=metadata)

    def prune_kept_weights(self, wanted: list[int]) -> None:
        """Removes the `EarlyStopping` weights that no save names, but for the `wanted` steps."""
        self.finish()
        self._on_rank_0(lambda: self._pruner.prune_kept_weights(wanted))

    def finish(self) -> None:
        """Waits for the background save, if there is one, and raises its failure on every rank."""
        with stage("save/wait_for_saves"):
            finish_saves(self._job, PURPOSE)
        self.saving = None

    def finish_alone(self, error: Exception) -> None:
        """Waits for the background save after an `error` on this rank, and warns if it fails too.

        It is not collective: the save's thread needs no rank's main thread.
        """
        if self.saving is not None and self.saving.failure is not error:
            try:
                self.saving.wait()
            except Exception as failure:
                warnings.warn(f"The last save has failed too: {failure}", stacklevel=1)

    def _write(self, folder: Location, base: int | None, **more: Any) -> None:
        """Saves to `folder`, as an increment on step `base` if given. See `save_checkpoint`."""
        previous = None if base is None else step_folder(self.path, base)
        self.saving = save_checkpoint(
            self._job, self._model, folder, previous=previous, background=self._background, **more
        )

    def _read_position(self, dump: Dump) -> Position:
        """Returns where in its fit a save was made, or raises ValueError if it does not say."""
        metadata = dump.manifest.metadata
        arrays = dump.manifest.arrays
        epoch = metadata.get("epoch")
        batches = metadata.get("batches")
        if type(epoch) is not int or type(batches) is not int or min(epoch, batches) < 0:
            raise ValueError(
                f"{dump.folder} was not saved by the Checkpoint callback, so it does not say where "
                "to resume. Load it with kse.restore, and give the callback another directory."
            )
        with checking_files(self._job, PURPOSE):
            verify(dump.folder, dump.manifest, [arrays[FIT]] if FIT in arrays else [])
        states = read_json_array(dump, FIT) or []
        return Position(epoch, batches, states, metadata.get("shuffle_seeds") or [])

    def _set_aside(self, resumed: int | None) -> None:
        """Takes out the saves that `resume` undid or passed over, and warns of damaged ones.

        `resumed` is the step of the save from which training goes on, if any.
        """
        if self._undone and resumed is not None:
            series.undo_best(self.path / BEST, resumed)
        # The newest goes last, so that a kill in between leaves the run as it was.
        for step in self._undone:
            series.set_aside(self.path, step, "undone")
        for step, problem in self._passed_over.items():
            series.set_aside(self.path, step, None if problem is None else "damaged")
            if problem is not None:
                warnings.warn(f"Resuming from step {resumed}. {problem}", stacklevel=1)
        # Before the first save needs the room that a killed one still takes.
        self._pruner.prune_steps()

    def _on_rank_0(self, work: Callable[[], Result]) -> Result:
        """Calls `work` on rank 0 alone, and returns its result or raises its error on all ranks."""
        own_work = work if self._job.rank == 0 else lambda: None
        results: list[Any] = self._job.all_gather_result(PURPOSE, own_work)
        return results[0]
