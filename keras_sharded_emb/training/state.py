"""Everything that a checkpoint holds besides the tables' columns."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_sharded_emb.distributed import job
from keras_sharded_emb.distributed.meeting import gather_arrays
from keras_sharded_emb.kernels.interface import Bags, Gradient
from keras_sharded_emb.layers.discovery import named_stores, replicated_weights
from keras_sharded_emb.training.optimizer import DistributedOptimizer
from keras_sharded_emb.training.replicas import broadcast_variables
from keras_sharded_emb.training.table_trainer import TableTrainer


class ReplicatedState:
    """Dense weights and optimizer state by position, random states, and pending gradients.

    Making it builds the optimizer, and so the tables' slots.
    """

    def __init__(self, model: keras.Model, optimizer: Any = None) -> None:
        if not model.built:
            raise ValueError("The model has no weights yet. Build it, or call it on a batch.")
        self._model = model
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
        if isinstance(self._optimizer, DistributedOptimizer):
            self._optimizer.claim_tables()

        weights = replicated_weights(model)
        self._variables = {f"weight_{place}": weight for place, weight in enumerate(weights)}
        self._pending: dict[str, TableTrainer] = {}
        if self._optimizer is not None:
            state = getattr(self._optimizer, "replicated_variables", self._optimizer.variables)
            self._variables.update({f"optimizer_{place}": each for place, each in enumerate(state)})
            trainers = getattr(self._optimizer, "trainers", {})
            for place, name in enumerate(sorted(stores)):
                if stores[name] in trainers and trainers[stores[name]].pending:
                    self._pending[f"pending_{place}"] = trainers[stores[name]]
        known = set(map(id, model.weights))
        self._random = [variable for variable in model.variables if id(variable) not in known]

    @property
    def step(self) -> int:
        return int(tf.convert_to_tensor(self._optimizer.iterations)) if self.has_optimizer else 0

    @property
    def optimizer_name(self) -> str | None:
        core = getattr(self._optimizer, "core", self._optimizer)
        return type(getattr(core, "inner_optimizer", core)).__name__ if self.has_optimizer else None

    def collect(self) -> dict[str, np.ndarray]:
        """It is collective, and gives every rank the same arrays."""
        broadcast_variables(self._model, optimizer=self._optimizer)
        arrays = {name: np.asarray(variable.numpy()) for name, variable in self._variables.items()}
        for place, variable in enumerate(self._random):
            states = gather_arrays("kse.save", variable.numpy().astype(np.int64)[None])
            arrays[f"random_{place}"] = np.concatenate(states)
        for name, trainer in self._pending.items():
            addresses, values = (variable.numpy() for variable in trainer.pending)
            for part, array in (("ids", trainer.store.ids_at(addresses)), ("values", values)):
                parts = gather_arrays("kse.save", array) if trainer.store.is_remote else [array]
                arrays[f"{name}_{part}"] = np.concatenate(parts)
        return arrays

    def check(self, arrays: dict[str, np.ndarray]) -> None:
        for prefix, what in (("weight_", "dense weights"), ("optimizer_", "optimizer variables")):
            ours = {name: each for name, each in self._variables.items() if name.startswith(prefix)}
            saved = {name for name in arrays if name.startswith(prefix)}
            if prefix == "optimizer_" and not (ours and saved):
                continue
            cure = "Build and compile the model as it was saved, or restore chosen `tables` only."
            if saved != set(ours):
                raise ValueError(
                    f"The checkpoint has {len(saved)} {what}, but the model has {len(ours)}. {cure}"
                )
            for name, variable in ours.items():
                if tuple(variable.shape) != arrays[name].shape:
                    raise ValueError(
                        f"{variable.path} has shape {tuple(variable.shape)} in the model, but "
                        f"{arrays[name].shape} in the checkpoint. {cure}"
                    )

    def load(self, arrays: dict[str, np.ndarray]) -> None:
        for name, variable in self._variables.items():
            if name in arrays:
                variable.assign(arrays[name])
        for place, variable in enumerate(self._random):
            states = arrays.get(f"random_{place}")
            if states is not None and states.shape[1:] == tuple(variable.shape):
                variable.assign(states[job.rank() % len(states)].astype(variable.dtype))
        for name, trainer in self._pending.items():
            store = trainer.store
            ids = arrays.get(f"{name}_ids", np.zeros(0, np.int64))
            values = arrays.get(f"{name}_values", np.zeros((0, store.output_dim), np.float32))
            own = store.owns(ids)
            trainer.set_pending(Gradient(Bags(store.addresses_of(ids[own])), values[own]))
