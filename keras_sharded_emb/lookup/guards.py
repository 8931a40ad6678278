"""Refusing lookups that would leave ranks waiting for each other, or a table without rows."""

import warnings
import weakref

import tensorflow as tf

from keras_sharded_emb.distributed import job
from keras_sharded_emb.distributed.collectives import require_same, sum_over_ranks
from keras_sharded_emb.distributed.errors import refuse_if
from keras_sharded_emb.internals.callers import in_input_pipeline, time_distributed_inputs
from keras_sharded_emb.internals.graphs import in_control_flow
from keras_sharded_emb.kernels.interface import Bags
from keras_sharded_emb.lookup import phase
from keras_sharded_emb.lookup.interception import Lookup
from keras_sharded_emb.tables.store import Store

WHOLE_TENSOR = "Call the table on the whole tensor, without TimeDistributed: it takes any shape."

_filled: "weakref.WeakSet[Store]" = weakref.WeakSet()


def in_lockstep(lookups: list[Lookup]) -> list[Lookup]:
    """The lookups, made to wait for a check if the ranks might repeat them unequally often."""
    remote = [lookup.store for lookup in lookups if lookup.store.is_remote]
    if tf.executing_eagerly() and not remote:
        return lookups
    steps, label = time_distributed_inputs(), (remote or [lookups[0].store])[0].label
    if steps is not None and steps.shape[0] is None:
        raise ValueError(f"{label} is in a TimeDistributed of varying length. {WHOLE_TENSOR}")
    if not remote:
        return lookups
    if in_input_pipeline():
        raise ValueError(
            f"{label} is looked up inside a tf.data pipeline, whose threads cannot exchange rows "
            "with the other ranks. Pass the ids to the model, and look them up there."
        )
    if in_control_flow() and phase.in_step():
        refuse_control_flow(remote)
    if steps is None:
        return lookups
    message = f"{label} is in a TimeDistributed whose length differs between the ranks. "
    with tf.control_dependencies([require_same(steps.shape[0], message + WHOLE_TENSOR)]):
        return [
            lookup._replace(bags=lookup.bags._replace(ids=tf.identity(lookup.bags.ids)))
            for lookup in lookups
        ]


def refuse_control_flow(stores: list[Store]) -> None:
    for store in (store for store in stores if store.is_remote):
        raise ValueError(
            f"{store.label} is looked up inside tf.cond, tf.while_loop or an RNN cell, which the "
            f"{job.size()} ranks need not run equally often. Look the ids up before it and pass "
            'the vectors in, or give a small table placement="replicated".'
        )


def note_filled(stores: set[Store]) -> None:
    """These have rows on some rank, or a lookup that creates them."""
    _filled.update(stores)


def require_rows(store: Store, served: list[Bags], running: tf.Tensor) -> tf.Tensor:
    """Fails on every rank if a lookup without a flag is training keys that have no row."""
    missing = tf.add_n([tf.math.count_nonzero(bags.ids < 0) for bags in served])
    (total,) = sum_over_ranks([tf.ensure_shape(missing, ())], "kse_missing_rows")
    return refuse_if(
        (total > 0) & tf.equal(running, 0),
        f"{store.label} is being trained, but it was called without `training`, so it made no "
        "rows for new keys and they would never learn. Call the model or the layer with "
        "training=True, or with training=False to train only the rows that exist.",
    )


def warn_if_never_filled(store: Store) -> None:
    with tf.init_scope():
        is_empty = store not in _filled and not store.local_rows()
    if is_empty:
        warnings.warn(
            f"{store.label} is being trained, but it is empty and was only called with "
            "training=False, which creates no rows. Pass training=True, or freeze the table.",
            stacklevel=1,
        )
