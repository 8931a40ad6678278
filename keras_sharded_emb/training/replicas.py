"""Making sure that the ranks have built one model, and hold one copy of its dense part."""

import hashlib
import itertools
import zlib
from typing import Any

import keras
import numpy as np

from keras_sharded_emb.distributed import job
from keras_sharded_emb.distributed.meeting import broadcast_arrays, meet
from keras_sharded_emb.layers.discovery import named_stores, replicated_weights
from keras_sharded_emb.text import quoted
from keras_sharded_emb.training.optimizer import DistributedOptimizer


def broadcast_variables(model: keras.Layer, *, optimizer: Any = None) -> None:
    """Copies rank 0's replicated weights and their optimizer state to the other ranks.

    Shards and their state are never touched. Ranks that built different models are told what
    differs. Every rank must call it, once the model is built; `distribute` does so for you.

    Args:
        model: A Keras model or layer.
        optimizer: A custom loop's optimizer. The default is the compiled one.
    """
    if job.size() == 1:
        return
    optimizer = optimizer or getattr(model, "optimizer", None)
    variables = replicated_weights(model)
    if optimizer is not None:
        variables += getattr(optimizer, "replicated_variables", optimizer.variables)
    check_same("kse.broadcast_variables", _describe(model, optimizer, variables))
    values = [np.asarray(variable.numpy()) for variable in variables]
    for variable, value in zip(
        variables, broadcast_arrays("kse.broadcast_variables", values), strict=True
    ):
        if job.rank() != 0:
            variable.assign(value)
    if isinstance(optimizer, DistributedOptimizer):
        optimizer.note_broadcast()


def check_replicas(model: keras.Model) -> None:
    """Catches a second, plain optimizer, or a callback that changes weights on one rank."""
    if job.size() == 1:
        return
    weights = [weight for weight in replicated_weights(model) if weight.trainable]
    first, *others = meet("model.fit", [zlib.crc32(weight.numpy().tobytes()) for weight in weights])
    for rank, other in enumerate(others, 1):
        for weight, ours, theirs in zip(weights, first, other, strict=False):
            if ours != theirs:
                raise RuntimeError(
                    f"{weight.path} differs between ranks 0 and {rank}, so their models have "
                    "parted. Wrap every optimizer of the model in kse.DistributedOptimizer, and "
                    "change weights on every rank alike."
                )


def check_same(purpose: str, facts: list[str]) -> None:
    """Raises on every rank, with the first fact that differs between two ranks."""
    if len(set(meet(purpose, hashlib.sha256(ascii(facts).encode()).hexdigest()))) == 1:
        return
    first, *others = meet(purpose, facts)
    for rank, other in enumerate(others, 1):
        for ours, theirs in itertools.zip_longest(first, other, fillvalue="nothing more"):
            if ours != theirs:
                raise ValueError(
                    f"The ranks differ: rank 0 has {ours}, but rank {rank} has {theirs}. Every "
                    "rank must build the same model and train it with the same arguments."
                )


def _describe(model: keras.Layer, optimizer: Any, variables: list[keras.Variable]) -> list[str]:
    facts = []
    for name, store in named_stores(model).items():
        config = store.table.get_config()
        config["optimizer"] = _settings(store.table.optimizer)
        config.update(partitioning=store.partition, lookups=store.features)
        facts += [f"table {quoted(name)} with {key}={value}" for key, value in config.items()]
    facts += [
        f"layer {place} of type {type(layer).__name__}"
        for place, layer in enumerate(getattr(model, "layers", []))
    ]
    facts.append(f"the optimizer {_settings(optimizer)}")
    losses = keras.tree.flatten(getattr(model, "loss", None))
    facts.append(f"the losses {[getattr(loss, 'reduction', None) for loss in losses]}")
    facts += [
        f"a {'trainable' if variable.trainable else 'fixed'} {variable.dtype} weight of shape "
        f"{tuple(variable.shape)} at position {place}"
        for place, variable in enumerate(variables)
    ]
    facts += [f"a table that is {'trainable' * w.trainable or 'frozen'}" for w in _tables(model)]
    return facts


def _tables(model: keras.Layer) -> list[keras.Variable]:
    by_store = {id(weight.store): weight for weight in model.weights if hasattr(weight, "store")}
    return list(by_store.values())


def _settings(optimizer: Any) -> Any:
    if optimizer is None:
        return None
    core = optimizer.core if isinstance(optimizer, DistributedOptimizer) else optimizer
    # The rate is left out: it is broadcast, and a schedule need not be serializable.
    settings = {
        key: value
        for key, value in vars(core).items()
        if isinstance(value, (int, float)) and not key.startswith("_") and key != "built"
    }
    return f"{type(core).__name__}({settings})"
