"""Saying so when a checkpoint's learning rate replaces the compiled one."""

import warnings
from typing import Any

import keras

from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.internals.members import parts_of_optimizer
from keras_sharded_emb.layers.discovery import named_stores


def rates_of(model: keras.Model, optimizer: Any = None) -> list[float]:
    """Those of the optimizer and of the tables' own. A schedule is code, which no save holds."""
    optimizer = optimizer or getattr(model, "optimizer", None)
    if optimizer is None:
        return []
    own = [store.table.optimizer for store in named_stores(model).values()]
    optimizers = [*(parts_of_optimizer(optimizer) or [optimizer]), *filter(None, own)]
    rates = (each.learning_rate for each in optimizers)
    return [float(rate.numpy()) for rate in rates if isinstance(rate, keras.Variable)]


def warn_of_other_rates(job: Job, before: list[float], after: list[float], cure: str) -> None:
    changed = [(old, new) for old, new in zip(before, after, strict=True) if old != new]
    for old, new in changed[:1] if job.rank == 0 else []:
        warnings.warn(
            f"The learning rate is now the checkpoint's {new:.6g}, and no longer {old:.6g}. {cure}",
            stacklevel=3,
        )
