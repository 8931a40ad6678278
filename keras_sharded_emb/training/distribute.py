"""Turning a Keras model into a distributed one, in place."""

import warnings
from typing import Any

import keras

from keras_sharded_emb.distributed.job import Job, current_job, on_joining
from keras_sharded_emb.internals.classes import insert_base
from keras_sharded_emb.internals.conventions import is_own_validation
from keras_sharded_emb.internals.patches import wrap
from keras_sharded_emb.layers.discovery import named_stores
from keras_sharded_emb.layers.embedding import OneTable
from keras_sharded_emb.layers.schedule import fuse_separate_layers
from keras_sharded_emb.training.inputs.float_ids import guard_inner_models
from keras_sharded_emb.training.model import CollectiveModel, adopt_compilation

# Beyond this many layers with a table each, their collectives outweigh their work.
MANY_SEPARATE_LAYERS = 8


def distribute(model: keras.Model) -> keras.Model:
    """Makes `fit`, `evaluate` and `predict` collective, and applies `DistributedOptimizer`.

    N ranks then train the model that one process would on their joined batches, however unevenly
    the data divides. Every rank must call it, before or after `compile`; twice is safe.

    ```python
    model = kse.distribute(keras.Model(inputs, outputs))
    ```

    Args:
        model: A functional, sequential or subclassed model.

    Returns:
        The same model.
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"model is {model!r}. Give a keras.Model.")
    if is_distributed(model):
        return model
    named_stores(model)
    job = current_job()
    loss_weights = _compiled_loss_weights(model) if model.compiled and job.size > 1 else None
    guard_inner_models(model)
    insert_base(model, CollectiveModel)
    if model.compiled:
        adopt_compilation(model, loss_weights)
    _advise_a_collection(job, model)
    return model


def is_distributed(model: keras.Model) -> bool:
    return isinstance(model, CollectiveModel)


def _distribute_for_inference() -> None:
    """A part of a model, such as a tower, is often used without `distribute`. Keras's own loops
    would leave a rank with more batches waiting for the others."""

    def run(method: Any, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        if is_own_validation(kwargs) or not any(x.is_remote for x in named_stores(model).values()):
            return method(model, *args, **kwargs)
        return getattr(CollectiveModel, method.__name__)(distribute(model), *args, **kwargs)

    for name in ("evaluate", "predict"):
        wrap(keras.Model, name, run)


on_joining(_distribute_for_inference)
on_joining(fuse_separate_layers)


def _compiled_loss_weights(model: keras.Model) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            config = keras.Model.get_compile_config(model)
    except (NotImplementedError, TypeError) as error:
        raise ValueError(
            f"The arguments of compile cannot be read back ({error}). Call kse.distribute(model) "
            "before compile."
        ) from error
    return keras.saving.deserialize_keras_object(config.get("loss_weights"))


def _advise_a_collection(job: Job, model: keras.Model) -> None:
    if isinstance(model, keras.Function):
        return
    separate = sum(isinstance(layer, OneTable) for layer in model.layers)
    if separate > MANY_SEPARATE_LAYERS and job.size > 1 and job.rank == 0:
        warnings.warn(
            f"The model calls {separate} embedding layers one by one, so each needs an exchange "
            "of its own. In a functional model or one kse.EmbeddingCollection they share one.",
            stacklevel=3,
        )
