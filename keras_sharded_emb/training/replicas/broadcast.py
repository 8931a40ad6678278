"""Making sure that the ranks have built one model, and hold one copy of its dense part."""

import itertools
import zlib

import keras
import numpy as np
import tensorflow as tf

from keras_sharded_emb.compat.conventions import is_rank_state
from keras_sharded_emb.compat.members import all_layers, pipeline_layers
from keras_sharded_emb.distributed.agreement import Disagreement, raw_bytes
from keras_sharded_emb.distributed.job import Job, current_job
from keras_sharded_emb.embedding.layers.discovery import named_tables, replicated_weights
from keras_sharded_emb.embedding.layers.groups import GroupEmbedding
from keras_sharded_emb.embedding.layers.variables import local_table_of
from keras_sharded_emb.text import quoted
from keras_sharded_emb.training.optimizers.wrapper import DistributedOptimizer
from keras_sharded_emb.training.replicas import layer_state
from keras_sharded_emb.training.replicas.adapted import take_applied

BROADCAST = "kse.broadcast_variables"
ADAPT_CURE = (
    "Give every rank the same: adapt on the same data, or on each rank's part joined by "
    "kse.all_gather."
)


def broadcast_variables(
    model: keras.Layer, *, optimizer: keras.optimizers.Optimizer | None = None
) -> None:
    """Copies rank 0's dense weights, replicated tables and their optimizer state to all ranks.

    Every rank must call it, once the model is built and before a custom loop's first step. A model
    that was given to `distribute` does this by itself. Shards and their state are never touched.

    It also compares the ranks' models, and the vocabularies and other state of their preprocessing
    layers. After it, the model's `BatchNormalization` layers take the moments of all ranks'
    batches, and its random layers draw other numbers on each rank.

    Args:
        model: A Keras model or layer.
        optimizer: A custom loop's optimizer. The default is the compiled one.

    Raises:
        ValueError: If the ranks have built different models, or a layer's state differs between
            them. The message says what differs.

    Example:

    ```python
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    optimizer = kse.DistributedOptimizer("adagrad")
    kse.broadcast_variables(model, optimizer=optimizer)
    ```
    """
    job = current_job()
    make_replicas_equal(job, model, optimizer)
    if job.size > 1:
        _compare_fingerprints(job, BROADCAST, take_applied())
        # The mark tells layers in a custom loop that every rank calls them; see `was_broadcast`.
        for variable in model.variables:
            variable.value.sharded_replica = True


def was_broadcast(variable: keras.Variable) -> bool:
    """Returns whether the variable belongs to a model that was given to `broadcast_variables`."""
    return hasattr(variable.value, "sharded_replica")


def make_replicas_equal(
    job: Job, model: keras.Layer, optimizer: keras.optimizers.Optimizer | None = None
) -> None:
    """Gives every rank the replicated weights, optimizer state and random seeds of rank 0.

    It is collective, and raises if the ranks' models or their layers' vocabularies differ.
    """
    if job.size == 1:
        return
    copy_replicas(job, model, optimizer)
    _compare_layers(job, BROADCAST, all_layers(model))
    weight_ids = set(map(id, model.weights))
    seed_states = [variable for variable in model.variables if id(variable) not in weight_ids]
    copy_seeds(job, BROADCAST, seed_states)


def copy_seeds(job: Job, purpose: str, states: list[keras.Variable | tf.Variable]) -> None:
    """Gives every rank's random generators the states of rank 0's.

    It is collective. `purpose` is the user's call, which names the collective.
    """
    first = job.all_gather_object(purpose, [state.numpy().tolist() for state in states])[0]
    for state, value in zip(states, first, strict=True):
        state.assign(value)


def check_pipeline(job: Job, purpose: str, data: object) -> None:
    """Raises if the ranks differ in the preprocessing layers that `data` has passed through.

    It is collective. Those layers are outside the model: in a pipeline, or applied by hand.
    """
    if job.size > 1:
        _compare_fingerprints(job, purpose, take_applied())
        layers = [inner for layer in pipeline_layers(data) for inner in all_layers(layer)]
        _compare_layers(job, purpose, list(filter(layer_state.is_preprocessing, layers)))


def copy_replicas(
    job: Job, model: keras.Layer, optimizer: keras.optimizers.Optimizer | None
) -> None:
    """Copies rank 0's replicated weights and optimizer state to the other ranks.

    It is collective, and raises if the ranks have built different models.

    Args:
        optimizer: None stands for the compiled one.
    """
    if job.size == 1:
        return
    optimizer = optimizer or getattr(model, "optimizer", None)
    variables = replicated_weights(model)
    if isinstance(optimizer, DistributedOptimizer):
        variables += optimizer.replicated_variables
    elif optimizer is not None:
        variables += optimizer.variables
    check_same(job, BROADCAST, _describe_model(model, optimizer, variables))
    own_values = [np.asarray(variable.numpy()) for variable in variables]
    received = job.broadcast_arrays(BROADCAST, own_values)
    root_values = dict(zip(map(id, variables), received, strict=True))
    with job.fail_on_all_ranks(BROADCAST):
        _refuse_lost_statistics(job, model, root_values)
    changed_ids = set()
    for variable, own_value in zip(variables, own_values, strict=True):
        if not np.array_equal(raw_bytes(own_value), raw_bytes(root_values[id(variable)])):
            variable.assign(root_values[id(variable)])
            changed_ids.add(id(variable))
    with job.fail_on_all_ranks(BROADCAST):
        if changed_ids:
            _refresh_layers(model, changed_ids)
    if isinstance(optimizer, DistributedOptimizer):
        optimizer.note_broadcast()


def _refresh_layers(model: keras.Layer, changed_ids: set[int]) -> None:
    """Lets each layer derive its constants anew, if the `id` of one of its weights is listed."""
    for layer in all_layers(model):
        if any(id(weight) in changed_ids for weight in layer.weights):
            layer_state.refresh(layer)


def check_replicas(job: Job, model: keras.Model, is_local: bool) -> None:
    """Raises if a plain optimizer, or code on one rank, has made the ranks' weights differ.

    Args:
        is_local: Whether the user has chosen that each rank keeps statistics of its own.
    """
    if job.size == 1:
        return
    weights = [weight for weight in replicated_weights(model) if not is_rank_state(weight)]

    def describe_problem(found: Disagreement) -> str | None:
        """Returns the message for the first weight whose checksums differ and must not."""
        for weight, first, other in zip(weights, found.first, found.other, strict=False):
            if first == other:
                continue
            problem = (
                f"{weight.path} differs between ranks 0 and {found.rank}, so their models have "
                "parted."
            )
            if weight.trainable:
                return (
                    f"{problem} Wrap every optimizer of the model in "
                    "kse.DistributedOptimizer, and change weights on every rank alike."
                )
            if not is_local:
                return (
                    f"{problem} Change it on every rank alike, as by kse.global_sum of the "
                    "changes. A value that is each rank's own belongs in a plain attribute."
                )
        return None

    checksums = [zlib.crc32(weight.numpy().tobytes()) for weight in weights]
    job.agree("model.fit", checksums, describe_problem, RuntimeError)


def check_same(job: Job, purpose: str, descriptions: list[str]) -> None:
    """Raises on every rank, quoting the first difference, unless all give the same descriptions.

    Args:
        descriptions: Phrases that can follow "rank 0 has", such as "layer 2 of type Dense".
    """

    def describe_problem(found: Disagreement) -> str:
        pairs = itertools.zip_longest(found.first, found.other, fillvalue="nothing more")
        first, other = next((first, other) for first, other in pairs if first != other)
        return (
            f"The ranks differ: rank 0 has {first}, but rank {found.rank} has {other}. Every "
            "rank must build the same model and train it with the same arguments."
        )

    job.agree(purpose, descriptions, describe_problem)


def _compare_layers(job: Job, purpose: str, layers: list[keras.Layer]) -> None:
    """Raises on every rank if the ranks' layers differ in their settings or learnt state.

    A `GroupEmbedding` is also compared by the checksum of its groups.
    """
    with job.fail_on_all_ranks(purpose):
        named = [(layer.name, layer_state.fingerprints(layer)) for layer in layers]
        for layer in layers:
            if isinstance(layer, GroupEmbedding):
                named.append((layer.name, {"groups": layer.checksum}))
    with_state = [(name, fingerprints) for name, fingerprints in named if fingerprints]
    _compare_fingerprints(job, purpose, with_state)


def _compare_fingerprints(
    job: Job, purpose: str, layers: list[tuple[str, layer_state.Fingerprints]]
) -> None:
    """Raises on every rank if two ranks have different settings or state digests for a layer.

    Args:
        layers: Each layer's name and fingerprints. They are matched by order, and not by name.
    """

    def describe_problem(found: Disagreement) -> str | None:
        """Returns the message for the first layer whose fingerprints differ, if any."""
        for (name, first), (_, other) in zip(found.first, found.other, strict=False):
            differing = [key for key in {**first, **other} if first.get(key) != other.get(key)]
            if differing:
                return (
                    f"Layer {quoted(name)} differs between ranks {found.first_rank} and "
                    f"{found.rank} in its {differing[0]}, so one input would mean two things. "
                    f"{ADAPT_CURE}"
                )
        return None

    # A rank without data need not have the others' pipeline.
    job.agree(purpose, layers or None, describe_problem)


def _refuse_lost_statistics(
    job: Job, model: keras.Layer, root_values: dict[int, np.ndarray]
) -> None:
    """Raises if the broadcast would change what a `Normalization` has learnt on this rank.

    Args:
        root_values: Rank 0's value of each weight, by the weight's `id`.
    """
    for layer in all_layers(model):
        if not (isinstance(layer, keras.layers.Normalization) and layer.weights):
            continue
        mean, variance = (weight.numpy() for weight in layer.weights[:2])
        root_mean, root_variance = (root_values[id(weight)] for weight in layer.weights[:2])
        deviation = np.sqrt(root_variance)
        shift = np.abs(mean - root_mean) + np.abs(np.sqrt(variance) - deviation)
        was_adapted = mean.any() or (variance != 1).any()
        if was_adapted and (shift > 1e-5 * (deviation + np.abs(root_mean))).any():
            raise ValueError(
                f"Layer {quoted(layer.name)} was adapted on other data on rank {job.rank} than on "
                f"rank 0, so one input would mean two things. {ADAPT_CURE}"
            )


def _describe_model(
    model: keras.Layer,
    optimizer: keras.optimizers.Optimizer | None,
    variables: list[keras.Variable],
) -> list[str]:
    """Returns a phrase for each thing that the ranks' models must share, for `check_same`.

    Args:
        variables: The replicated weights and optimizer state.
    """
    phrases = []
    for name, local_table in named_tables(model).items():
        config = local_table.table.get_config()
        config["optimizer"] = _describe_optimizer(local_table.table.optimizer)
        # Each host may have another folder and cache.
        config["disk"] = local_table.is_on_disk
        config.update(partitioning=local_table.partition, lookups=local_table.spec.lookups)
        phrases += [f"table {quoted(name)} with {key}={value}" for key, value in config.items()]
    for index, layer in enumerate(getattr(model, "layers", [])):
        phrases.append(f"layer {index} of type {type(layer).__name__}")
    phrases.append(f"the optimizer {_describe_optimizer(optimizer)}")
    losses = keras.tree.flatten(getattr(model, "loss", None))
    phrases.append(f"the losses {[getattr(loss, 'reduction', None) for loss in losses]}")
    for index, variable in enumerate(variables):
        phrases.append(
            f"a {'trainable' if variable.trainable else 'fixed'} {variable.dtype} weight of shape "
            f"{tuple(variable.shape)} at position {index}"
        )
    trainable_by_table = {
        local_table_of(weight): weight.trainable
        for weight in model.weights
        if local_table_of(weight)
    }
    for is_trainable in trainable_by_table.values():
        phrases.append(f"a table that is {'trainable' if is_trainable else 'frozen'}")
    return phrases


def _describe_optimizer(optimizer: keras.optimizers.Optimizer | None) -> str | None:
    """Returns the optimizer's class name and numeric settings as text, or None for no optimizer."""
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
