"""A table's variables as Keras weights, guarded against code that assumes they are replicas."""

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_sharded_emb.distributed import job
from keras_sharded_emb.internals.callers import frames, is_called_from
from keras_sharded_emb.internals.graphs import outside_any_trace
from keras_sharded_emb.tables.store import Store

_shown_rows: contextvars.ContextVar[dict[Store, int] | None]
_shown_rows = contextvars.ContextVar("shown_rows", default=None)


class Shard(keras.Variable):
    """One of a store's anchors. It shares the store's own `tf.Variable`."""

    store: Store

    @property
    def shape(self) -> Any:
        rows = _shown_rows.get()
        if rows is None:
            return super().shape
        is_first = self.value is self.store.anchors[0]
        return tf.TensorShape((rows[self.store] * is_first, self.store.output_dim))

    @property
    def overwrite_with_gradient(self) -> bool:
        # Keras's optimizers ask this before they allocate or change anything; ours never does.
        table = self.store.table
        own_rules = table.optimizer is not None or table.embeddings_constraint is not None
        if job.size() > 1 or table.input_dim is None or own_rules:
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


@contextlib.contextmanager
def shown_whole(rows: dict[Store, int]) -> Iterator[None]:
    """Makes Keras count each table's `rows`, in place of the shards on this rank."""
    token = _shown_rows.set(rows)
    try:
        yield
    finally:
        _shown_rows.reset(token)


def refuse_unsynchronised_fit() -> None:
    """For a model whose tables are all frozen, which no optimizer will ever ask about."""
    for frame in frames():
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
    if store.is_remote and is_called_from("horovod."):
        raise RuntimeError(
            "Horovod's broadcast would overwrite this rank's rows with another's. "
            f"{store.label} is sharded: use kse.broadcast_variables(model) or "
            "kse.distribute(model) instead."
        )


def _guarded_assign(variable: tf.Variable, *args: Any, **kwargs: Any) -> Any:
    _refuse_horovod(variable.sharded_store)
    return type(variable).assign(variable, *args, **kwargs)


def as_weights(store: Store) -> list[Shard]:
    def wrap() -> list[Shard]:
        return [
            Shard(anchor, name="embeddings", trainable=store.table.trainable, autocast=False)
            for anchor in store.anchors
        ]

    # Keras refuses ready-made values while it builds a parent symbolically, and a table must exist
    # from construction on.
    shards = outside_any_trace(wrap)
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
