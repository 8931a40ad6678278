"""The numbered saves in a `Checkpoint` callback's directory: which to add to, and which to drop."""

from collections.abc import Collection

from keras_sharded_emb.format.dump.errors import DumpError
from keras_sharded_emb.format.dump.folders import step_folder
from keras_sharded_emb.format.dump.manifest import MANIFEST_NAME, Manifest, new_id
from keras_sharded_emb.format.dump.parsing import load_json, parse_manifest
from keras_sharded_emb.format.locations import Location
from keras_sharded_emb.format.storage.choice import storage_at
from keras_sharded_emb.format.storage.validators import dump_validator

# The key in a save's metadata for the steps of the weights that `EarlyStopping` would go back to.
KEPT_WEIGHTS = "early_stopping"
# The key in the best save's metadata for the step of the run at which it was made.
RUN_STEP = "run_step"


def saved_steps(directory: Location, newest: int | None = None) -> list[int]:
    """Returns the steps of the callback's saves, or of the `newest` few, oldest first."""
    return storage_at(directory).saved_steps(newest)


def kept_weights_folder(directory: Location, step: int) -> Location:
    """Returns where the weights of this step are kept for `EarlyStopping`."""
    return directory / f"early-stopping-{step:09d}"


def base_step(directory: Location, step: int, keep: int | None) -> int | None:
    """Returns the step of the save that an increment at `step` should add to, if any.

    It shares no file with the newest other save, so that no damaged file can take both. Saves thus
    alternate between two chains. `keep` is how many saves the callback keeps: with 1, the newest
    is the base. None is returned if a full save is needed.
    """
    # A bucket's sweep relies on no save sharing a later one's files.
    steps = [saved for saved in saved_steps(directory, newest=3) if saved <= step]
    others = [saved for saved in steps if saved != step]
    if keep == 1 or not others:
        return max(steps, default=None)
    newest_files = _file_names(directory, others[-1])
    candidates = [saved for saved in steps if saved != others[-1]]
    for candidate in reversed(candidates[-2:]):
        files = _file_names(directory, candidate)
        if files and files.isdisjoint(newest_files):
            return candidate
    return None


class Pruner:
    """Deletes the saves that a run no longer needs. One serves a job from its first save on.

    It remembers the older saves, so that its work for each new one does not grow with their number.
    """

    def __init__(self, directory: Location, keep: int | None) -> None:
        """`keep` is how many of the newest checkpoints stay, or None for all."""
        self._directory = directory
        self._keep = keep
        self._storage = storage_at(directory)
        # For each step but the newest, which may be saved again, the kept weights that it names.
        self._weights_by_step: dict[int, set[Location]] = {}

    def prune_steps(self) -> None:
        """Deletes what killed saves left, and all but the newest `keep` checkpoints."""
        self._storage.remove_unfinished()
        steps = self._storage.saved_steps()[: -self._keep] if self._keep else []
        self._delete([step_folder(self._directory, step) for step in steps])

    def prune_kept_weights(self, wanted: list[int]) -> None:
        """Deletes `EarlyStopping`'s saved weights, unless their step is `wanted` or in a save."""
        directory = self._directory
        if not directory.is_dir():
            return
        folders = {path for path in directory.iterdir() if path.name.startswith("early-stopping-")}
        folders -= {kept_weights_folder(directory, step) for step in wanted}
        if not folders:
            return
        steps = self._storage.saved_steps()
        for step in steps:
            folders -= self._weights_named_by(step, is_newest=step == steps[-1])
        if folders:
            self._delete(folders)

    def _weights_named_by(self, step: int, is_newest: bool) -> set[Location]:
        """Returns the folders of the `EarlyStopping` weights that the save of this step needs."""
        if step in self._weights_by_step:
            return self._weights_by_step[step]
        manifest = _manifest_at(step_folder(self._directory, step))
        kept_steps = manifest.metadata.get(KEPT_WEIGHTS, []) if manifest else []
        folders = {kept_weights_folder(self._directory, kept or 0) for kept in kept_steps}
        if not is_newest:
            self._weights_by_step[step] = folders
        return folders

    def _delete(self, folders: Collection[Location]) -> None:
        """Discards the saves in some folders, and frees all space that no save needs."""
        for folder in folders:
            _discard(folder)
        self._storage.sweep_run([folder.name for folder in folders])


def step_of(directory: Location, save_id: str | None) -> int | None:
    """Returns the step of the callback's save in `directory` that has this id, or None."""
    for step in reversed(saved_steps(directory)):
        manifest = _manifest_at(step_folder(directory, step))
        if manifest is not None and manifest.id == save_id:
            return step
    return None


def set_aside(directory: Location, step: int, reason: str | None) -> None:
    """Discards a callback's save of this step, or with a `reason` renames it to start with that."""
    save = storage_at(step_folder(directory, step))
    if reason is None:
        save.discard()
    else:
        save.rename(f"{reason}-{step}-{new_id()}")


def undo_best(best: Location, step: int) -> None:
    """Renames the save at `best` to `undone-...` if it was made after this step of the run."""
    manifest = _manifest_at(best)
    if manifest is not None and manifest.metadata.get(RUN_STEP, step + 1) > step:
        storage_at(best).rename(f"undone-{best.name}-{new_id()}")


def discard_save(location: Location) -> None:
    """Deletes a checkpoint that is not one of a callback's numbered saves, and frees its space."""
    _discard(location)
    storage_at(location).sweep_save()


def _discard(location: Location) -> None:
    """Removes a checkpoint, unless someone has put other files in it, which makes it theirs."""
    storage_at(location).discard(dump_validator("checkpoint"))


def _manifest_at(folder: Location) -> Manifest | None:
    """Returns the folder's manifest, or None if that is missing or damaged."""
    file = storage_at(folder).current() / MANIFEST_NAME
    try:
        with file.open_document() as stream:
            return parse_manifest(load_json(stream, file.location), file.location)
    except (DumpError, FileNotFoundError):
        return None


def _file_names(directory: Location, step: int) -> set[str]:
    """Returns the names of a save's files, or none if its manifest cannot be read."""
    manifest = _manifest_at(step_folder(directory, step))
    return {file.name for file in manifest.files()} if manifest else set()
