"""Lets an export trace a model with its lookups answered by something else."""

import contextlib
import contextvars
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from keras_sharded_emb.internals.patches import setting
from keras_sharded_emb.kernels.interface import Bags
from keras_sharded_emb.kernels.portable.bags import bag_count
from keras_sharded_emb.tables.store import Store


class Lookup(NamedTuple):
    """One feature's ids in one call. `feature` is None outside a collection."""

    feature: str | None
    store: Store
    bags: Bags
    combiner: str | None = None


# Returns the float32 `(bags, width)` weighted sums. The weights already include any divisor.
Answer = Callable[[list[Lookup]], list[tf.Tensor]]

interceptor: contextvars.ContextVar[Answer | None] = contextvars.ContextVar("answer", default=None)


def zeros_for(lookups: list[Lookup]) -> list[tf.Tensor]:
    """The answer for a trace that is only looked at."""
    return [tf.zeros((bag_count(each.bags), each.store.output_dim)) for each in lookups]


def intercepted(answer: Answer) -> contextlib.AbstractContextManager[None]:
    """Inside it, layers use stock ops only and touch neither their stores nor other ranks."""
    return setting(interceptor, answer)
