"""A table's regularizer, counted once for each distinct row of the global batch."""

import tensorflow as tf

from keras_sharded_emb.kernels.interface import Bags, Gradient
from keras_sharded_emb.kernels.portable.bags import tally
from keras_sharded_emb.lookup.gradients import with_table_gradients
from keras_sharded_emb.tables.store import Store


class Penalty:
    """Remembers the rows that earlier calls in the same forward pass have paid for."""

    def __init__(self) -> None:
        self._last_loss: tf.Tensor | None = None
        self._counted: dict[Store, tf.Tensor] = {}

    def charge(self, served: dict[Store, list[Bags]], losses: list[tf.Tensor]) -> tf.Tensor:
        """The loss for the rows not yet counted. `losses` are the layer's, which Keras clears
        when a pass begins."""
        if not any(loss is self._last_loss for loss in losses):
            self._counted = {}
        own, copied = tf.constant(0.0), tf.constant(0.0)
        for store, requests in served.items():
            loss = store.table.embeddings_regularizer(self._fresh_rows(store, requests))
            if store.partition.replicated:
                copied += loss
            else:
                own += loss
        (total,) = store.job.sum_over_ranks([own], "kse_penalty")
        # Every rank reports the whole penalty, and takes the gradient of its own rows.
        self._last_loss = total + (own - tf.stop_gradient(own)) + copied
        return self._last_loss

    def _fresh_rows(self, store: Store, requests: list[Bags]) -> tf.Tensor:
        addresses = tf.concat([bags.ids for bags in requests], 0)
        if store.partition.replicated:
            marks = tally(addresses, store.partition.rows)
            addresses = tf.where(store.job.sum_over_ranks([marks], "kse_touched")[0] > 0)[:, 0]
        # Starting with -1 leaves out the keys that have no row.
        counted = self._counted.get(store, tf.constant([-1], tf.int64))
        self._counted[store] = tf.unique(tf.concat([counted, addresses], 0))[0]
        fresh = Bags(self._counted[store][tf.size(counted) :])
        rows = store.kernels.pool([store.rows], [fresh])
        return with_table_gradients(rows, [store], lambda up: {store: [Gradient(fresh, up[0])]})[0]
