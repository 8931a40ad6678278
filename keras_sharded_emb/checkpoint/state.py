"""Everything that a checkpoint holds besides the tables' columns."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_sharded_emb.checkpoint.matching import Matching, pair
from keras_sharded_emb.checkpoint.outline import Outline
from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.dump.manifest import StoredLayer
from keras_sharded_emb.internals.classes import overrides
from keras_sharded_emb.internals.members import slot_owners
from keras_sharded_emb.layers.discovery import named_stores, replicated_weights
from keras_sharded_emb.optimizers.table_trainer import PendingGradient
from keras_sharded_emb.optimizers.wrapper import DistributedOptimizer
from keras_sharded_emb.replicas import layer_state
from keras_sharded_emb.replicas.broadcast import copy_replicas
from keras_sharded_emb.text import quoted

WEIGHT, RANDOM, OPTIMIZER = "weight_", "random_", "optimizer_"
CURE = "Build and compile the model as it was saved, or restore chosen `tables` only."


class SavedState(NamedTuple):
    """The fields are a manifest's, with the arrays themselves in place of their files."""

    arrays: dict[str, np.ndarray]
    layers: tuple[StoredLayer, ...]
    owners: dict[str, str]


class ReplicatedState:
    """Dense weights, the layers' other state, the optimizer's, and pending gradients.

    Making it builds the optimizer, and so the tables' slots.
    """

    def __init__(self, job: Job, model: keras.Model, optimizer: Any = None) -> None:
        # Keras never marks a model without a `call` as built.
        has_parts = not overrides(model, "call") and all(layer.built for layer in model.layers)
        if not (model.built or has_parts):
            raise ValueError(
                "The model has no weights yet. Build it, or call it on a batch or on a keras.Input."
            )
        self._job, self._model = job, model
        self._optimizer: Any = getattr(model, "optimizer", None) if optimizer is None else optimizer
        self.has_optimizer = self._optimizer is not None
        stores = named_stores(model)
        if self._optimizer is not None and not self._optimizer.built:
            if not isinstance(self._optimizer, DistributedOptimizer) and stores:
                raise ValueError(
                    "The tables' optimizer state belongs to kse.DistributedOptimizer. Call "
                    "kse.distribute(model) first."
                )
            self._optimizer.build(model.trainable_variables)

        known = set(map(id, model.weights))
        self._variables = {
            **_numbered(WEIGHT, replicated_weights(model)),
            **_numbered(RANDOM, [each for each in model.variables if id(each) not in known]),
        }
        self._names = {id(variable): name for name, variable in self._variables.items()}
        self._stores, self._tables = stores, sorted(stores)
        self._pending: dict[str, PendingGradient] = {}
        slots, owners = [], {}
        if isinstance(self._optimizer, DistributedOptimizer):
            self._optimizer.claim_tables()
            slots, owners = self._optimizer.replicated_variables, self._optimizer.owners()
            for name in self._tables:
                trainer = self._optimizer.trainers.get(stores[name])
                if trainer is not None and trainer.pending is not None:
                    self._pending[name] = trainer.pending
        elif self._optimizer is not None:
            slots, owners = self._optimizer.variables, slot_owners(self._optimizer)
        self._variables.update(_numbered(OPTIMIZER, slots))
        names = {id(store): f"table:{name}" for name, store in stores.items()} | self._names
        self._owners = {
            name: names[id(owners.get(id(slot)))]
            for name, slot in _numbered(OPTIMIZER, slots).items()
            if id(owners.get(id(slot))) in names
        }

    @property
    def step(self) -> int:
        return int(tf.convert_to_tensor(self._optimizer.iterations)) if self.has_optimizer else 0

    @property
    def optimizer_name(self) -> str | None:
        core = getattr(self._optimizer, "core", self._optimizer)
        return type(getattr(core, "inner_optimizer", core)).__name__ if self.has_optimizer else None

    def collect(self, purpose: str) -> SavedState:
        """It is collective. Rank 0's result is the one to write."""
        job = self._job
        copy_replicas(job, self._model, self._optimizer)
        with job.fail_on_all_ranks(purpose):
            outline = self._outline
        arrays = {name: np.asarray(variable.numpy()) for name, variable in self._variables.items()}
        for name in _under(RANDOM, arrays):
            by_rank = job.all_gather_array(purpose, arrays[name].astype("i8")[None])
            arrays[name] = np.concatenate(by_rank)
        for table, pending in self._pending.items():
            name, is_remote = f"pending_{self._tables.index(table)}", self._stores[table].is_remote
            for part, array in zip(("ids", "values"), pending.by_id(), strict=True):
                parts = job.all_gather_array(purpose, array) if is_remote else [array]
                arrays[f"{name}_{part}"] = np.concatenate(parts)
        return SavedState(arrays | outline.arrays, tuple(outline.records), self._owners)

    @functools.cached_property
    def _outline(self) -> Outline:
        return Outline(self._model, self._names)

    def match(self, layers: tuple[StoredLayer, ...]) -> Matching:
        return Matching(self._outline.records, layers)

    def plan(self, saved: SavedState) -> Callable[[], None]:
        """Raises ValueError if the state does not fit. Returns the function that loads it."""
        outline, matching = self._outline, self.match(saved.layers)
        sources = self._sources(saved, matching)
        states: dict[int, layer_state.State] = {}
        for ours, theirs in matching.layers.items():
            record = saved.layers[theirs]
            states[ours] = {part: saved.arrays[name] for part, name in record.state.items()}
            layer_state.check(outline.layers[ours], record.settings, states[ours])
        for layer in matching.ambiguous:
            raise ValueError(
                f"The model has another number of {layer.kind} layers than was saved, so nothing "
                f"tells which state belongs to {quoted(layer.name)}. {CURE}"
            )
        if matching.doubts and self._job.rank == 0:
            warnings.warn(
                f"Layers are restored by position, not by name: {'; '.join(matching.doubts)}. To "
                "match them by name, give them the saved names, and not numbered class names.",
                stacklevel=3,
            )

        def load() -> None:
            self._load_variables({name: saved.arrays[source] for name, source in sources.items()})
            before = layer_state.version()
            # Inner layers first, since a layer may derive its constants from theirs.
            for place, layer in reversed(list(enumerate(outline.layers))):
                layer_state.load(layer, states.get(place, {}))
            for layer in outline.layers if layer_state.version() != before else []:
                _retrace(layer)
            self._load_pending(saved.arrays, matching.tables)

        return load

    def _sources(self, saved: SavedState, matching: Matching) -> dict[str, str]:
        """The saved array for each variable."""
        sources = dict(matching.arrays)
        self._pair_the_rest(WEIGHT, "dense weights", saved, sources)
        if _under(OPTIMIZER, self._variables) and _under(OPTIMIZER, saved.arrays):
            is_reordered = any(sources[name] != name for name in _under(WEIGHT, sources))
            known = sources | {f"table:{a}": f"table:{b}" for a, b in matching.tables.items()}
            live = {name: known.get(owner, owner) for name, owner in self._owners.items()}
            sources.update(
                pair(live, {x: saved.owners.get(x) for x in _under(OPTIMIZER, saved.arrays)})
            )
            for name in self._pair_the_rest(OPTIMIZER, "optimizer variables", saved, sources):
                if is_reordered and len(self._variables[name].shape):
                    raise ValueError(
                        "The model lists its layers in another order than was saved, and nothing "
                        f"tells whose the optimizer's {self._variables[name].path} is. Keep the "
                        "order, or restore before compile to load the weights alone."
                    )
        for name, source in sources.items():
            variable, shape = self._variables[name], saved.arrays[source].shape
            if not name.startswith(RANDOM) and tuple(variable.shape) != shape:
                raise ValueError(
                    f"{variable.path} has shape {tuple(variable.shape)} in the model, but {shape} "
                    f"in the checkpoint. {CURE}"
                )
        if not saved.layers:
            sources.update({x: x for x in _under(RANDOM, self._variables) if x in saved.arrays})
        return sources

    def _pair_the_rest(
        self, prefix: str, what: str, saved: SavedState, sources: dict[str, str]
    ) -> list[str]:
        """Adds the variables without a source to `sources`, by position, and returns them."""
        ours, theirs = _under(prefix, self._variables), _under(prefix, saved.arrays)
        taken = set(sources.values())
        left = [name for name in ours if name not in sources]
        if len(ours) != len(theirs):
            new = f" It has none for {self._variables[left[0]].path}." if left and taken else ""
            raise ValueError(
                f"The checkpoint has {len(theirs)} {what}, but the model has {len(ours)}.{new} "
                + CURE
            )
        sources.update(zip(left, (name for name in theirs if name not in taken), strict=True))
        return left

    def _load_variables(self, arrays: dict[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            variable = self._variables[name]
            if not name.startswith(RANDOM):
                variable.assign(array)
            elif array.shape[1:] == tuple(variable.shape):
                variable.assign(array[self._job.rank % len(array)].astype(variable.dtype))

    def _load_pending(self, arrays: dict[str, np.ndarray], saved_as: dict[str, str]) -> None:
        for table, pending in self._pending.items():
            name = f"pending_{self._tables.index(saved_as.get(table, table))}"
            none = np.zeros(0, np.int64), np.zeros((0, self._stores[table].output_dim), np.float32)
            pending.load(arrays.get(f"{name}_ids", none[0]), arrays.get(f"{name}_values", none[1]))


def _retrace(layer: keras.Layer) -> None:
    """The steps that Keras has traced for a plain model hold its earlier constants."""
    for kind in ("train", "test", "predict"):
        if getattr(layer, f"{kind}_function", None) is not None:
            getattr(layer, f"make_{kind}_function")(force=True)


def _numbered(prefix: str, variables: list[Any]) -> dict[str, Any]:
    return {f"{prefix}{place}": variable for place, variable in enumerate(variables)}


def _under(prefix: str, names: dict[str, Any]) -> list[str]:
    """The names that `_numbered` gave, in its order."""
    return sorted((name for name in names if name.startswith(prefix)), key=lambda x: (len(x), x))
