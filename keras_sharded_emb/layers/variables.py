"""A table's variables as Keras weights, guarded against code that assumes they are replicas."""

import concurrent.futures
import functools
import inspect
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

import keras
import tensorflow as tf

from keras_sharded_emb.distributed import job
from keras_sharded_emb.tables.store import Store


class Shard(keras.Variable):
    """One of a store's anchors. It shares the store's own `tf.Variable`."""

    store: Store

    @property
    def overwrite_with_gradient(self) -> bool:
        # Keras's optimizers ask this before they allocate or change anything; ours never does.
        table = self.store.table
        if job.size() > 1 or table.input_dim is None or table.optimizer is not None:
            raise RuntimeError(
                f"{self.store.label} is being trained by a plain Keras or Horovod optimizer, which "
                "would neither keep the ranks equal nor update it row by row. Call "
                "kse.distribute(model), or in a custom loop use kse.DistributedOptimizer."
            )
        warnings.warn(
            "A plain Keras optimizer is training a sharded table, so each step costs as much as "
            "the whole table. Call kse.distribute(model).",
            stacklevel=1,
        )
        return False

    def assign(self, value: Any) -> Any:
        _refuse_horovod(self.store)
        return super().assign(value)

    def ref(self) -> Any:
        _refuse_horovod(self.store)
        return self.value.ref()

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        _refuse_horovod(self.store)
        return super().__array__(*args, **kwargs)


def refuse_unsynchronised_fit() -> None:
    """For a model whose tables are all frozen, which no optimizer will ever ask about."""
    for frame in _callers():
        model = frame.f_locals.get("self") if frame.f_code.co_name == "train_step" else None
        if isinstance(model, keras.Model) and not hasattr(model, "_runner"):
            optimizer = getattr(model, "optimizer", None)
            if optimizer is not None and not hasattr(optimizer, "replicated_variables"):
                raise RuntimeError(
                    "This model is being trained on several ranks, but nothing would keep them "
                    "equal. Call kse.distribute(model), or use kse.DistributedOptimizer."
                )


def _refuse_horovod(store: Store) -> None:
    """Horovod's broadcast looks like any other assignment, so only its caller gives it away."""
    for frame in _callers() if store.is_remote else []:
        if str(frame.f_globals.get("__name__")).startswith("horovod."):
            raise RuntimeError(
                "Horovod's broadcast would overwrite this rank's rows with another's. "
                f"{store.label} is sharded: use kse.broadcast_variables(model) or "
                "kse.distribute(model) instead."
            )


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _guarded_assign(variable: tf.Variable, *args: Any, **kwargs: Any) -> Any:
    _refuse_horovod(variable.sharded_store)
    return type(variable).assign(variable, *args, **kwargs)


def as_weights(store: Store) -> list[Shard]:
    def wrap() -> list[Shard]:
        return [
            Shard(anchor, name="embeddings", trainable=store.table.trainable, autocast=False)
            for anchor in store.anchors
        ]

    # Keras refuses ready-made values while it builds a parent symbolically. That state belongs
    # to the thread, and a table must exist from construction on.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        shards = pool.submit(wrap).result()
    for shard in shards:
        shard.store = shard.value.sharded_store = store
        if store.is_remote:
            shard.value.assign = functools.partial(_guarded_assign, shard.value)
    return shards


def store_of(variable: Any) -> Store | None:
    """The store behind a Keras or TensorFlow variable; None for a replicated weight."""
    if isinstance(variable, Shard):
        return variable.store
    return getattr(variable, "sharded_store", None)
