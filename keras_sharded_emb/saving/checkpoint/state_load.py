"""Moves a checkpoint's dense weights and layer state into a model."""

from collections.abc import Hashable, Mapping, Sequence

import keras
import numpy as np

from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.format.dump.manifest import StoredLayer, StoredTable
from keras_sharded_emb.saving.checkpoint.matching import LayerShapes, Matching
from keras_sharded_emb.saving.checkpoint.state import (
    RANDOM,
    WEIGHT,
    ReplicatedState,
    SavedState,
    names_with_prefix,
)
from keras_sharded_emb.text import quoted
from keras_sharded_emb.training.replicas import layer_state

CURE = (
    "Build and compile the model as it was saved, restore chosen `tables` only, or load what "
    "matches with kse.restore(..., strict=False)."
)
NAMES_CURE = (
    "To change the model, first give its layers and tables names, restore it, and save it again."
)


class StateLoad:
    """The loading of dense weights, layer state and accumulated gradients into a model.

    The constructor pairs the layers, `plan` checks that the state fits, and only `run` changes the
    model.

    Attributes:
        table_names: The saved name of each of the model's tables that has one.
        sources: The saved array of each of the model's variables that has one. `plan` drops an
            array of another shape.
    """

    def __init__(
        self,
        job: Job,
        state: ReplicatedState,
        saved: SavedState,
        tables: Mapping[str, StoredTable],
        strict: bool,
    ) -> None:
        """Pairs the model's layers, tables and variables with the saved ones. Nothing loads yet.

        Args:
            state: The live model's variables and layers.
            saved: The checkpoint's arrays and layers.
            tables: The checkpoint's tables.
            strict: Whether the model must be the one that was saved.
        """
        self._job = job
        self._state = state
        self._saved = saved
        self._strict = strict
        self._variables = state.variables
        self._saved_tables = sorted(tables)
        self._matching = self._match_layers(tables)
        # The saved name of each table, and the saved array of each variable, that has one.
        self.table_names = self._match_tables()
        self.sources = self._match_variables()
        # By layer index, the other state that `plan` has chosen, such as a vocabulary.
        self._layer_states: dict[int, layer_state.State] = {}

    def plan(self, loaded_tables: dict[str, str]) -> None:
        """Raises ValueError if the saved state does not fit the model, which it leaves unchanged.

        `loaded_tables` has the saved name of each table that will be loaded.
        """
        self.table_names = loaded_tables
        if self._strict:
            self._check_count()
        self._check_shapes()
        self._refuse_guesses()
        # An early release's checkpoint lists no layers, so its seeds go by position.
        if not self._saved.layers:
            seeds = names_with_prefix(RANDOM, self._variables)
            self.sources.update({name: name for name in seeds if name in self._saved.arrays})
        self._plan_layers()
        self._check_feature_orders()

    def run(self, with_pending: bool) -> None:
        """Loads the weights, layer state and accumulated gradients that `plan` chose.

        Without `with_pending`, the tables' accumulated gradients are emptied instead.
        """
        layers = self._state.outline.layers
        self._load_variables()
        before = layer_state.version()
        # Inner layers first, since a layer may derive its constants from its sublayers.
        for index, layer in reversed(list(enumerate(layers))):
            layer_state.load(layer, self._layer_states.get(index, {}))
        if layer_state.version() != before:
            for layer in layers:
                _retrace(layer)
        self._load_pending(with_pending)

    def report(self) -> dict[str, list[str]]:
        """Returns the weights' paths: "loaded", "new" in the model, or "skipped" in the save."""
        paths = {
            name: self._variables[name].path for name in names_with_prefix(WEIGHT, self._variables)
        }
        saved_paths = {
            array: f"{layer.name}/{name}"
            for layer in self._saved.layers
            for array, name in layer.variables.items()
        }
        for name, source in self._matching.arrays.items():
            if name in paths:
                saved_paths[source] = paths[name]
        taken = set(self.sources.values())
        unused = [
            name for name in names_with_prefix(WEIGHT, self._saved.arrays) if name not in taken
        ]
        return {
            "loaded": [path for name, path in paths.items() if name in self.sources],
            "new": [path for name, path in paths.items() if name not in self.sources],
            "skipped": [saved_paths.get(name, name) for name in unused],
        }

    def _match_layers(self, saved_tables: Mapping[str, StoredTable]) -> Matching:
        """Pairs the model's layers with the saved ones, using their shapes unless `strict`."""
        local_tables = self._state.local_tables
        records = self._state.outline.records
        shapes = None
        if not self._strict:
            live = {name: tuple(variable.shape) for name, variable in self._variables.items()}
            stored = {name: array.shape for name, array in self._saved.arrays.items()}
            shapes = LayerShapes(
                _layer_shapes(records, live, local_tables),
                _layer_shapes(self._saved.layers, stored, saved_tables),
            )
        has_same_tables = local_tables.keys() == saved_tables.keys()
        return Matching(records, self._saved.layers, shapes, has_same_tables)

    def _match_tables(self) -> dict[str, str]:
        """Returns the saved name of each of the model's tables that has one."""
        local_tables = self._state.local_tables
        # Unnamed tables go by the order of their layers, which may have changed.
        by_layer = self._matching.tables
        if not self._strict and self._saved.layers:
            unnamed = {layer.table for layer in (*self._state.outline.records, *self._saved.layers)}
            return {name: name for name in local_tables if name not in unnamed} | by_layer
        names = {name: name for name in local_tables}
        is_reordering = by_layer.keys() == set(by_layer.values())
        if is_reordering and by_layer.keys() <= local_tables.keys():
            names.update(by_layer)
        return names

    def _match_variables(self) -> dict[str, str]:
        """Returns the saved array of each of the model's variables that has one.

        With `strict`, or if the checkpoint lists no layers, unpaired weights go by position.
        """
        sources = dict(self._matching.arrays)
        if self._strict or not self._saved.layers:
            taken = set(sources.values())
            live_weights = names_with_prefix(WEIGHT, self._variables)
            saved_weights = names_with_prefix(WEIGHT, self._saved.arrays)
            unpaired = [name for name in live_weights if name not in sources]
            spare = [name for name in saved_weights if name not in taken]
            if len(unpaired) == len(spare):
                sources.update(zip(unpaired, spare, strict=True))
        return sources

    def _check_count(self) -> None:
        """Raises ValueError unless the model has as many dense weights as the checkpoint."""
        live_weights = names_with_prefix(WEIGHT, self._variables)
        saved_weights = names_with_prefix(WEIGHT, self._saved.arrays)
        if len(live_weights) != len(saved_weights):
            left = [self._variables[name].path for name in live_weights if name not in self.sources]
            new = f" It has none for {left[0]}." if left and self.sources else ""
            raise ValueError(
                f"The checkpoint has {len(saved_weights)} dense weights, but the model has "
                f"{len(live_weights)}.{new} {CURE}"
            )

    def _check_shapes(self) -> None:
        """Unpairs each weight whose saved array has another shape, or with `strict` raises."""
        for name, source in list(self.sources.items()):
            variable = self._variables[name]
            shape = self._saved.arrays[source].shape
            if name.startswith(RANDOM) or tuple(variable.shape) == shape:
                continue
            if self._strict:
                raise ValueError(
                    f"{variable.path} has shape {tuple(variable.shape)} in the model, but {shape} "
                    f"in the checkpoint. {CURE}"
                )
            del self.sources[name]

    def _plan_layers(self) -> None:
        """Chooses and checks each paired layer's state besides weights, such as a vocabulary."""
        outline = self._state.outline
        for live_index, saved_index in self._matching.layers.items():
            record = self._saved.layers[saved_index]
            # A layer's other state may repeat its weights, or derive from them.
            weights = names_with_prefix(WEIGHT, outline.records[live_index].variables)
            if all(name in self.sources for name in weights):
                state = {part: self._saved.arrays[name] for part, name in record.state.items()}
                self._layer_states[live_index] = state
                layer_state.check(outline.layers[live_index], record.settings, state)
        if self._strict and self._matching.ambiguous:
            layer = self._matching.ambiguous[0]
            raise ValueError(
                f"The model has another number of {layer.kind} layers than was saved, so nothing "
                f"tells which state belongs to {quoted(layer.name)}. {CURE}"
            )

    def _check_feature_orders(self) -> None:
        """Raises ValueError if dense weights were trained on joined features in another order."""
        if not (self._saved.layers and names_with_prefix(WEIGHT, self.sources)):
            return
        saved_orders = self._saved.layers[0].feature_orders
        for order in self._state.outline.records[0].feature_orders:
            alike = [saved for saved in saved_orders if set(saved) == set(order)]
            if alike and order not in alike:
                raise ValueError(
                    f"A collection joins its features in the order {list(order)}, but the dense "
                    f"weights were saved for {list(alike[0])}. List them in that order, or restore "
                    "only the tables, with tables=."
                )

    def _refuse_guesses(self) -> None:
        """Raises ValueError where a layer could take another's state, or miss its own."""
        if self._strict and self._matching.swapped:
            raise ValueError(
                "Layers without names of their own are in another order than was saved, so their "
                f"positions and their numbered names disagree: {self._matching.swapped[0]}. Keep "
                f"the saved order. {NAMES_CURE}"
            )
        if self._strict:
            return
        if undecided := self._matching.undecided:
            raise ValueError(
                f"The model has changed, and nothing tells which saved layer belongs to "
                f"{quoted(undecided[0].name)}, which has no name of its own. {NAMES_CURE} A layer "
                "whose name the checkpoint lacks keeps its initial weights."
            )
        live_weights = names_with_prefix(WEIGHT, self._variables)
        saved_weights = names_with_prefix(WEIGHT, self._saved.arrays)
        is_same = len(live_weights) == len(saved_weights) == len(self.sources)
        if live_weights and saved_weights and not self._saved.layers and not is_same:
            raise ValueError(
                "The dense weights have changed, and the checkpoint names no layers. Restore it "
                "into the old model and save that again, or load tables alone with tables=[...]."
            )

    def _load_variables(self) -> None:
        """Assigns each variable its saved array. Of the ranks' saved seeds, each rank takes one."""
        variables = self._variables
        arrays = self._saved.arrays
        for name, source in self.sources.items():
            variable = variables[name]
            array = arrays[source]
            if not name.startswith(RANDOM):
                variable.assign(array)
            elif array.shape[1:] == tuple(variable.shape):
                variable.assign(array[self._job.rank % len(array)].astype(variable.dtype))

    def _load_pending(self, from_checkpoint: bool) -> None:
        """Sets each table's accumulated gradient to the saved one, or else to an empty one."""
        for table, pending in self._state.pending.items():
            width = self._state.local_tables[table].output_dim
            arrays = self._saved.arrays
            name = ""
            if table in self.table_names and from_checkpoint:
                name = f"pending_{self._saved_tables.index(self.table_names[table])}"
            ids = arrays.get(f"{name}_ids", np.zeros(0, np.int64))
            pending.load(ids, arrays.get(f"{name}_values", np.zeros((0, width), np.float32)))


def _layer_shapes(
    layers: Sequence[StoredLayer], arrays: Mapping[str, Hashable], tables: Mapping[str, object]
) -> list[Hashable]:
    """Returns what tells each layer from others of its class: weight shapes, table size, settings.

    `arrays` has each array's shape by its name, and `tables` the live or the saved tables.
    """

    def size(table: object) -> Hashable:
        return getattr(table, "input_dim", None), getattr(table, "output_dim", None)

    return [
        (
            *(arrays[name] for name in names_with_prefix(WEIGHT, layer.variables)),
            size(tables.get(layer.table or "")),
            *sorted(layer.settings.items()),
        )
        for layer in layers
    ]


def _retrace(layer: keras.Layer) -> None:
    """Makes a plain Keras model trace its steps again, since they hold its earlier constants."""
    for kind in ("train", "test", "predict"):
        if getattr(layer, f"{kind}_function", None) is not None:
            getattr(layer, f"make_{kind}_function")(force=True)
