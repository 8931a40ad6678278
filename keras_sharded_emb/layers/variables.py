"""A table's variables as Keras weights, guarded against code that assumes they are replicas."""

import concurrent.futures
import inspect
import warnings
from typing import Any

import keras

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
        frame = inspect.currentframe() if self.store.is_remote else None
        while frame is not None:
            if str(frame.f_globals.get("__name__")).startswith("horovod."):
                raise RuntimeError(
                    f"Horovod's broadcast would overwrite this rank's rows with another's. "
                    f"{self.store.label} is sharded: use kse.broadcast_variables(model) or "
                    "kse.distribute(model) instead."
                )
            frame = frame.f_back
        return super().assign(value)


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
    return shards


def store_of(variable: Any) -> Store | None:
    """The store behind a Keras or TensorFlow variable; None for a replicated weight."""
    if isinstance(variable, Shard):
        return variable.store
    return getattr(variable, "sharded_store", None)
