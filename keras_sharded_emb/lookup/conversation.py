"""The three messages of a lookup across ranks: requests, answers, and their gradients."""

import tensorflow as tf

from keras_sharded_emb.distributed import job
from keras_sharded_emb.distributed.collectives import share
from keras_sharded_emb.distributed.exchange import exchange
from keras_sharded_emb.kernels.interface import Bags, Gradient
from keras_sharded_emb.kernels.portable.bags import splits_of
from keras_sharded_emb.lookup.interception import Lookup

# A fault is two int64 numbers.
FAULT_WORDS = 4


class Conversation:
    """Sends the requests when it is made.

    Attributes:
        requests: For each lookup, what all ranks ask of this one, in rank order.
        faults: int64 `(ranks, 2)`, each rank's fault, so that all fail together.
    """

    def __init__(
        self, lookups: list[Lookup], fault: tf.Tensor, name: str, wire_dtype: str | None
    ) -> None:
        self._lookups, self._name, self._wire_dtype = lookups, name, wire_dtype
        self._kernels = lookups[0].store.kernels
        with tf.name_scope("route"):
            self._routes = self._kernels.route(
                [lookup.bags for lookup in lookups],
                [lookup.store.partition for lookup in lookups],
                [not lookup.store.counts_keys for lookup in lookups],
            )
        with tf.name_scope("send_ids"):
            self._send_requests(fault)

    def answer(self, sums: list[tf.Tensor]) -> list[tf.Tensor]:
        """Returns the sums of `requests` to their ranks, and pools what comes back."""
        with tf.name_scope("return_rows"):
            answers = self._send_vectors(sums, self._served, self._asked, "answers")
        with tf.name_scope("combine"):
            return self._kernels.combine(answers, [route.answers for route in self._routes])

    def send_gradients(self, gradients: dict[int, tf.Tensor]) -> list[tf.Tensor]:
        """From the gradients of some lookups' results to those of their `requests`."""
        chosen = list(gradients)
        asked, served = tf.gather(self._asked, chosen), tf.gather(self._served, chosen)
        with tf.name_scope("send_gradients"):
            spread = self._kernels.spread(
                [Gradient(self._routes[index].answers, gradients[index]) for index in chosen],
                tf.reduce_sum(asked, 1),
                share().read_value(),
            )
            return self._send_vectors(spread, asked, served, "gradients")

    def bytes_sent(self, index: int) -> tf.Tensor:
        """What this rank sends for one lookup in a training step."""
        vectors = self._served[index] + self._asked[index]
        vector_bytes = self._lookups[index].store.output_dim * (2 if self._wire_dtype else 4)
        words = tf.add_n(self._request_sizes[index])
        total = 4 * tf.cast(words, tf.int64) + vector_bytes * tf.cast(vectors, tf.int64)
        return tf.reduce_sum(total) - total[job.rank()]

    def _send_requests(self, fault: tf.Tensor) -> None:
        ranks = job.size()
        parts = [tf.tile(_to_words(fault), [ranks])]
        self._request_sizes = []
        for lookup, route in zip(self._lookups, self._routes, strict=True):
            if _has_short_keys(lookup):
                parts.append(tf.cast(route.keys, tf.int32))
                sizes = [route.key_counts]
            else:
                parts.append(_to_words(route.keys))
                sizes = [2 * route.key_counts]
            if lookup.bags.splits is not None:
                parts.append(route.lengths)
                sizes.append(route.bag_counts)
            if route.weights is not None:
                parts.append(tf.bitcast(route.weights, tf.int32))
                sizes.append(route.key_counts)
            self._request_sizes.append(sizes)
        sizes = [[FAULT_WORDS] * ranks, *(row for rows in self._request_sizes for row in rows)]
        received, received_sizes = exchange(parts, tf.stack(sizes), f"{self._name}_ids")

        arrivals = iter(zip(received, tf.unstack(received_sizes, len(parts)), strict=True))
        self.faults = tf.reshape(_from_words(next(arrivals)[0]), (ranks, 2))
        self.requests, served = [], []
        for lookup, route in zip(self._lookups, self._routes, strict=True):
            words, counts = next(arrivals)
            if _has_short_keys(lookup):
                bags = Bags(tf.cast(words, tf.int64))
            else:
                bags, counts = Bags(_from_words(words)), counts // 2
            if lookup.bags.splits is not None:
                lengths, counts = next(arrivals)
                bags = bags._replace(splits=splits_of(lengths))
            if route.weights is not None:
                bags = bags._replace(weights=tf.bitcast(next(arrivals)[0], tf.float32))
            self.requests.append(bags)
            served.append(counts)
        self._served = tf.stack(served)
        self._asked = tf.stack([route.bag_counts for route in self._routes])

    def _send_vectors(
        self, vectors: list[tf.Tensor], counts: tf.Tensor, expected: tf.Tensor, purpose: str
    ) -> list[tf.Tensor]:
        widths = [[matrix.shape[1]] for matrix in vectors]
        received, _ = exchange(
            [tf.reshape(matrix, (-1,)) for matrix in vectors],
            counts * widths,
            f"{self._name}_{purpose}",
            expected * widths,
            self._wire_dtype,
        )
        return [
            tf.reshape(flat, (-1, *width)) for flat, width in zip(received, widths, strict=True)
        ]


def _has_short_keys(lookup: Lookup) -> bool:
    """An address is smaller than the table, so most fit in half the bytes."""
    return lookup.store.input_dim is not None and lookup.store.input_dim < 2**31


def _to_words(numbers: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.bitcast(numbers, tf.int32), (-1,))


def _from_words(words: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(tf.reshape(words, (-1, 2)), tf.int64)
