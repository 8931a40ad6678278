"""Everything that a checkpoint holds besides the tables' columns."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_sharded_emb.checkpoint.outline import Outline
from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.dump.manifest import StoredLayer
from keras_sharded_emb.internals.classes import overrides
from keras_sharded_emb.internals.members import slot_owners
from keras_sharded_emb.layers.discovery import named_stores, replicated_weights
from keras_sharded_emb.training.optimizers.table_trainer import PendingGradient
from keras_sharded_emb.training.optimizers.wrapper import DistributedOptimizer
from keras_sharded_emb.training.replicas.broadcast import copy_replicas

WEIGHT, RANDOM, OPTIMIZER = "weight_", "random_", "optimizer_"


class SavedState(NamedTuple):
    """The fields are a manifest's, with the arrays themselves in place of their files."""

    arrays: dict[str, np.ndarray]
    layers: tuple[StoredLayer, ...]
    owners: dict[str, str]


class ReplicatedState:
    """Dense weights, the layers' other state, the optimizer's, and pending gradients.

    Making it builds the optimizer, and so the tables' slots.

    Attributes:
        variables: By the names of their arrays in a checkpoint.
        owners: As in a manifest.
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
        self.variables = {
            **_numbered(WEIGHT, replicated_weights(model)),
            **_numbered(RANDOM, [each for each in model.variables if id(each) not in known]),
        }
        self._names = {id(variable): name for name, variable in self.variables.items()}
        self.stores, self._tables = stores, sorted(stores)
        self.pending: dict[str, PendingGradient] = {}
        slots, owners = [], {}
        if isinstance(self._optimizer, DistributedOptimizer):
            self._optimizer.claim_tables()
            slots, owners = self._optimizer.replicated_variables, self._optimizer.owners()
            for name in self._tables:
                trainer = self._optimizer.trainers.get(stores[name])
                if trainer is not None and trainer.pending is not None:
                    self.pending[name] = trainer.pending
        elif self._optimizer is not None:
            slots, owners = self._optimizer.variables, slot_owners(self._optimizer)
        self.variables.update(_numbered(OPTIMIZER, slots))
        names = {id(store): f"table:{name}" for name, store in stores.items()} | self._names
        self.owners = {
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
            outline = self.outline
        arrays = {name: np.asarray(variable.numpy()) for name, variable in self.variables.items()}
        for name in under(RANDOM, arrays):
            by_rank = job.all_gather_array(purpose, arrays[name].astype("i8")[None])
            arrays[name] = np.concatenate(by_rank)
        for table, pending in self.pending.items():
            name, is_remote = f"pending_{self._tables.index(table)}", self.stores[table].is_remote
            for part, array in zip(("ids", "values"), pending.by_id(), strict=True):
                parts = job.all_gather_array(purpose, array) if is_remote else [array]
                arrays[f"{name}_{part}"] = np.concatenate(parts)
        return SavedState(arrays | outline.arrays, tuple(outline.records), self.owners)

    @functools.cached_property
    def outline(self) -> Outline:
        return Outline(self._model, self._names)


def _numbered(prefix: str, variables: list[Any]) -> dict[str, Any]:
    return {f"{prefix}{place}": variable for place, variable in enumerate(variables)}


def under(prefix: str, names: Mapping[str, Any]) -> list[str]:
    """The names that `_numbered` gave, in its order."""
    return sorted((name for name in names if name.startswith(prefix)), key=lambda x: (len(x), x))
