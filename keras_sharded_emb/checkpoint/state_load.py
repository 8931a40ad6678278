"""Moves a checkpoint's dense weights, layer state and optimizer state into a model."""

import warnings
from collections.abc import Hashable, Mapping, Sequence

import keras
import numpy as np

from keras_sharded_emb.checkpoint.matching import Matching, pair
from keras_sharded_emb.checkpoint.state import (
    OPTIMIZER,
    RANDOM,
    WEIGHT,
    ReplicatedState,
    SavedState,
    under,
)
from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.dump.manifest import StoredLayer, StoredTable
from keras_sharded_emb.internals.conventions import is_moving_average
from keras_sharded_emb.text import quoted
from keras_sharded_emb.training.replicas import layer_state

CURE = (
    "Build and compile the model as it was saved, restore chosen `tables` only, or load what "
    "matches with kse.restore(..., strict=False)."
)


class StateLoad:
    """`plan` raises ValueError if the state does not fit, and changes nothing. `run` follows it.

    Attributes:
        table_names: The saved name of each of the model's tables that has one.
    """

    def __init__(
        self,
        job: Job,
        state: ReplicatedState,
        saved: SavedState,
        tables: Mapping[str, StoredTable],
        strict: bool,
    ) -> None:
        self._job, self._state, self._saved, self._strict = job, state, saved, strict
        self._variables, self._saved_tables = state.variables, sorted(tables)
        records, shapes = state.outline.records, None
        if not strict:
            live = {name: tuple(variable.shape) for name, variable in self._variables.items()}
            stored = {name: array.shape for name, array in saved.arrays.items()}
            shapes = _shapes(records, live, state.stores), _shapes(saved.layers, stored, tables)
        self._matching = Matching(
            records, saved.layers, shapes, state.stores.keys() == tables.keys()
        )
        # Unnamed tables go by the order of their layers, which may have changed.
        moved, self.table_names = self._matching.tables, {name: name for name in state.stores}
        if not strict and saved.layers:
            unnamed = {layer.table for layer in (*records, *saved.layers)}
            self.table_names = {x: x for x in state.stores if x not in unnamed} | moved
        elif moved.keys() == set(moved.values()) <= state.stores.keys():
            self.table_names.update(moved)
        self._sources: dict[str, str] = {}
        self._states: dict[int, layer_state.State] = {}

    def plan(self, loaded_tables: dict[str, str], with_optimizer: bool) -> None:
        self.table_names, self._with_optimizer = loaded_tables, with_optimizer
        self._sources = dict(self._matching.arrays)
        if self._strict or not self._saved.layers:
            self._pair_the_rest(WEIGHT, "dense weights")
        self._check_shapes()
        if with_optimizer and under(OPTIMIZER, self._variables):
            self._pair_optimizer_state()
            self._check_shapes()
        if not self._saved.layers:
            seeds = under(RANDOM, self._variables)
            self._sources.update({name: name for name in seeds if name in self._saved.arrays})
        self._plan_layers()

    def run(self) -> None:
        layers = self._state.outline.layers
        self._load_variables()
        before = layer_state.version()
        # Inner layers first, since a layer may derive its constants from theirs.
        for place, layer in reversed(list(enumerate(layers))):
            layer_state.load(layer, self._states.get(place, {}))
        for layer in layers if layer_state.version() != before else []:
            _retrace(layer)
        self._load_pending()

    def report(self) -> dict[str, list[str]]:
        paths = {name: self._variables[name].path for name in under(WEIGHT, self._variables)}
        saved_paths = {
            array: f"{layer.name}/{name}"
            for layer in self._saved.layers
            for array, name in layer.variables.items()
        }
        saved_paths.update({x: paths[y] for y, x in self._matching.arrays.items() if y in paths})
        taken = set(self._sources.values())
        unused = [name for name in under(WEIGHT, self._saved.arrays) if name not in taken]
        return {
            "loaded": [path for name, path in paths.items() if name in self._sources],
            "new": [path for name, path in paths.items() if name not in self._sources],
            "skipped": [saved_paths.get(name, name) for name in unused],
        }

    def _pair_optimizer_state(self) -> None:
        saved, sources = self._saved, self._sources
        if not under(OPTIMIZER, saved.arrays):
            return
        is_reordered = any(sources[name] != name for name in under(WEIGHT, sources))
        known = sources | {f"table:{a}": f"table:{b}" for a, b in self.table_names.items()}
        live = {name: known.get(owner) for name, owner in self._state.owners.items()}
        sources.update(pair(live, {x: saved.owners.get(x) for x in under(OPTIMIZER, saved.arrays)}))
        for name in self._pair_the_rest(OPTIMIZER, "optimizer variables"):
            if self._strict and is_reordered and len(self._variables[name].shape):
                raise ValueError(
                    "The model lists its layers in another order than was saved, and nothing "
                    f"tells whose the optimizer's {self._variables[name].path} is. Keep the "
                    "order, or restore before compile to load the weights alone."
                )
        # The count of steps comes first in any optimizer, and the loaded state is tied to it.
        sources.setdefault(f"{OPTIMIZER}0", f"{OPTIMIZER}0")

    def _pair_the_rest(self, prefix: str, what: str) -> list[str]:
        """Gives the variables without a source one by position, and returns them."""
        saved, sources = self._saved, self._sources
        ours, theirs = under(prefix, self._variables), under(prefix, saved.arrays)
        taken = set(sources.values())
        left, spare = [x for x in ours if x not in sources], [x for x in theirs if x not in taken]
        if not self._strict:
            owned = self._state.owners if saved.layers else {}
            live = {x: tuple(self._variables[x].shape) for x in left if x not in owned}
            stored = {x: saved.arrays[x].shape for x in spare if x not in saved.owners}
            sources.update(pair(live, stored))
            return left
        if len(ours) != len(theirs):
            new = f" It has none for {self._variables[left[0]].path}." if left and taken else ""
            raise ValueError(
                f"The checkpoint has {len(theirs)} {what}, but the model has {len(ours)}.{new} "
                + CURE
            )
        sources.update(zip(left, spare, strict=True))
        return left

    def _check_shapes(self) -> None:
        for name, source in list(self._sources.items()):
            variable, shape = self._variables[name], self._saved.arrays[source].shape
            if name.startswith(RANDOM) or tuple(variable.shape) == shape:
                continue
            if self._strict:
                raise ValueError(
                    f"{variable.path} has shape {tuple(variable.shape)} in the model, but {shape} "
                    f"in the checkpoint. {CURE}"
                )
            del self._sources[name]

    def _plan_layers(self) -> None:
        saved, matching, outline = self._saved, self._matching, self._state.outline
        for ours, theirs in matching.layers.items():
            record, layer = saved.layers[theirs], outline.layers[ours]
            # A layer's other state may repeat its weights, or derive from them.
            weights = under(WEIGHT, outline.records[ours].variables)
            if all(name in self._sources for name in weights):
                self._states[ours] = {part: saved.arrays[x] for part, x in record.state.items()}
                layer_state.check(layer, record.settings, self._states[ours])
        for layer in matching.ambiguous if self._strict else []:
            raise ValueError(
                f"The model has another number of {layer.kind} layers than was saved, so nothing "
                f"tells which state belongs to {quoted(layer.name)}. {CURE}"
            )
        if self._job.rank == 0 and (doubt := self._doubt()):
            warnings.warn(doubt, stacklevel=5)

    def _doubt(self) -> str | None:
        if self._strict:
            pairs = "; ".join(self._matching.doubts)
            return pairs and (
                f"Layers are restored by position, not by name: {pairs}. To match them by name, "
                "give them the saved names, and not numbered class names."
            )
        report = self.report()
        counts = {len(self.table_names), len(self._state.stores), len(self._saved_tables)}
        if len(counts) == 1 and not (report["new"] or report["skipped"]):
            return None
        if not self._saved.layers:
            return (
                "The checkpoint names no layers, so dense weights are matched by shape and "
                "position. For a sure match, restore it into the old model, and save that again."
            )
        unnamed = ", ".join(map(quoted, self._matching.unnamed))
        return unnamed and (
            f"The model has changed, and the layers {unnamed} have no names of their own, so they "
            "are matched by shape and position, if at all. Check what kse.restore returns, and "
            "give these layers names."
        )

    def _load_variables(self) -> None:
        variables, arrays = self._variables, self._saved.arrays
        for name, source in self._sources.items():
            variable, array = variables[name], arrays[source]
            if not name.startswith(RANDOM):
                variable.assign(array)
            elif array.shape[1:] == tuple(variable.shape):
                variable.assign(array[self._job.rank % len(array)].astype(variable.dtype))
        for name, owner in self._state.owners.items():
            # Keras starts an average at its weight only in the very first step.
            if name not in self._sources and is_moving_average(variables[name]):
                variables[name].assign(variables[owner].numpy())

    def _load_pending(self) -> None:
        for table, pending in self._state.pending.items():
            width, arrays = self._state.stores[table].output_dim, self._saved.arrays
            name = ""
            if table in self.table_names and self._with_optimizer:
                name = f"pending_{self._saved_tables.index(self.table_names[table])}"
            ids = arrays.get(f"{name}_ids", np.zeros(0, np.int64))
            pending.load(ids, arrays.get(f"{name}_values", np.zeros((0, width), np.float32)))


def _shapes(
    layers: Sequence[StoredLayer], arrays: Mapping[str, Hashable], tables: Mapping[str, object]
) -> list[Hashable]:
    """For each layer, what tells it from others of its kind."""

    def size(table: object) -> Hashable:
        return getattr(table, "input_dim", None), getattr(table, "output_dim", None)

    return [
        (
            *(arrays[name] for name in under(WEIGHT, layer.variables)),
            size(tables.get(layer.table or "")),
            *sorted(layer.settings.items()),
        )
        for layer in layers
    ]


def _retrace(layer: keras.Layer) -> None:
    """The steps that Keras has traced for a plain model hold its earlier constants."""
    for kind in ("train", "test", "predict"):
        if getattr(layer, f"{kind}_function", None) is not None:
            getattr(layer, f"make_{kind}_function")(force=True)
