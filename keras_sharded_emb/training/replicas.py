"""Making sure that the ranks have built one model, and hold one copy of its dense part."""

import hashlib
import itertools
import warnings
import zlib
from typing import Any

import keras
import numpy as np

from keras_sharded_emb.distributed import job
from keras_sharded_emb.distributed.meeting import broadcast_arrays, meet, shared, together
from keras_sharded_emb.internals.members import all_layers, pipeline_layers
from keras_sharded_emb.layers.discovery import named_stores, replicated_weights
from keras_sharded_emb.layers.groups import GroupEmbedding
from keras_sharded_emb.text import quoted
from keras_sharded_emb.training import layer_state
from keras_sharded_emb.training.optimizer import DistributedOptimizer

BROADCAST = "kse.broadcast_variables"
ADAPT_CURE = (
    "Give every rank the same: adapt on the same data, or on each rank's part joined by "
    "kse.all_gather."
)


def broadcast_variables(model: keras.Layer, *, optimizer: Any = None) -> None:
    """Copies rank 0's replicated weights and their optimizer state to the other ranks.

    Shards and their state are never touched. Ranks that built different models, or whose layers
    have different vocabularies or other state, are told what differs. Every rank must call it,
    once the model is built; `distribute` does so for you.

    Args:
        model: A Keras model or layer.
        optimizer: A custom loop's optimizer. The default is the compiled one.
    """
    if job.size() > 1:
        copy_replicas(model, optimizer)
        _compare_layers(BROADCAST, all_layers(model))


def check_pipeline(purpose: str, data: Any) -> None:
    """Preprocessing layers in a `tf.data` pipeline decide what a row means, too."""
    if job.size() > 1:
        layers = [inner for layer in pipeline_layers(data) for inner in all_layers(layer)]
        _compare_layers(purpose, list(filter(layer_state.is_preprocessing, layers)))


def copy_replicas(model: keras.Layer, optimizer: Any) -> None:
    if job.size() == 1:
        return
    optimizer = optimizer or getattr(model, "optimizer", None)
    variables = replicated_weights(model)
    if optimizer is not None:
        variables += getattr(optimizer, "replicated_variables", optimizer.variables)
    check_same(BROADCAST, _describe(model, optimizer, variables))
    own = [np.asarray(variable.numpy()) for variable in variables]
    changed = {}
    for variable, before, value in zip(
        variables, own, broadcast_arrays(BROADCAST, own), strict=True
    ):
        if before.tobytes() != value.tobytes():
            variable.assign(value)
            changed[id(variable)] = before
    with together(BROADCAST):
        for layer in all_layers(model) if changed else []:
            if any(id(weight) in changed for weight in layer.weights):
                _warn_of_lost_statistics(layer, changed)
                layer_state.refresh(layer)
    if isinstance(optimizer, DistributedOptimizer):
        optimizer.note_broadcast()


def check_replicas(model: keras.Model) -> None:
    """Catches a second, plain optimizer, or code that changes weights on one rank."""
    if job.size() == 1:
        return
    weights = [weight for weight in replicated_weights(model) if not is_rank_state(weight)]
    first, *others = meet("model.fit", [zlib.crc32(weight.numpy().tobytes()) for weight in weights])
    for rank, other in enumerate(others, 1):
        for weight, ours, theirs in zip(weights, first, other, strict=False):
            if ours == theirs:
                continue
            parted = (
                f"{weight.path} differs between ranks 0 and {rank}, so their models have parted."
            )
            if weight.trainable:
                raise RuntimeError(
                    f"{parted} Wrap every optimizer of the model in kse.DistributedOptimizer, and "
                    "change weights on every rank alike."
                )
            # No answer need depend on it: it may only keep something for the user to look at.
            warnings.warn(f"{parted} Change it by kse.global_sum of the changes.", stacklevel=1)


def is_rank_state(weight: keras.Variable) -> bool:
    """A stateful RNN's state belongs to the rank's own examples."""
    return bool(weight.name == "rnn_state")


def check_same(purpose: str, facts: list[str]) -> None:
    """Raises on every rank, with the first fact that differs between two ranks."""
    if len(set(meet(purpose, hashlib.sha256(ascii(facts).encode()).hexdigest()))) == 1:
        return
    first, *others = meet(purpose, facts)
    for rank, other in enumerate(others, 1):
        for ours, theirs in itertools.zip_longest(first, other, fillvalue="nothing more"):
            if ours != theirs:
                raise shared(
                    ValueError(
                        f"The ranks differ: rank 0 has {ours}, but rank {rank} has {theirs}. Every "
                        "rank must build the same model and train it with the same arguments."
                    )
                )


def _compare_layers(purpose: str, layers: list[keras.Layer]) -> None:
    with together(purpose):
        own = [(layer, layer_state.fingerprints(layer)) for layer in layers]
        own += [(x, {"groups": x.checksum}) for x in layers if isinstance(x, GroupEmbedding)]
    by_rank = meet(purpose, [[layer.name, facts] for layer, facts in own if facts])
    # A rank without data need not have the others' pipeline.
    having = [(rank, found) for rank, found in enumerate(by_rank) if found]
    for (first_rank, first), (rank, other) in itertools.pairwise(having):
        for (name, ours), (_, theirs) in zip(first, other, strict=False):
            for what in (key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)):
                raise shared(
                    ValueError(
                        f"Layer {quoted(name)} differs between ranks {first_rank} and {rank} in "
                        f"its {what}, so one input would mean two things. {ADAPT_CURE}"
                    )
                )


def _warn_of_lost_statistics(layer: keras.Layer, before: dict[int, np.ndarray]) -> None:
    if not isinstance(layer, keras.layers.Normalization):
        return
    mean, variance = (before.get(id(weight), weight.numpy()) for weight in layer.weights[:2])
    deviation = np.sqrt(layer.weights[1].numpy())
    shift = np.abs(mean - layer.weights[0].numpy()) + np.abs(np.sqrt(variance) - deviation)
    was_adapted = mean.any() or (variance != 1).any()
    if was_adapted and (shift > 1e-3 * deviation).any():
        warnings.warn(
            f"Layer {quoted(layer.name)} was adapted on other data on rank {job.rank()}, and now "
            f"takes rank 0's statistics. {ADAPT_CURE}",
            stacklevel=1,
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
