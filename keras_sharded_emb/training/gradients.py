"""A step's gradients, dense and per table, and what is done to all of them together."""

import tensorflow as tf

from keras_sharded_emb.distributed import job
from keras_sharded_emb.distributed.collectives import share, sum_over_ranks
from keras_sharded_emb.kernels.interface import Bags, Gradient, Kernels
from keras_sharded_emb.training.table_trainer import TableTrainer

Terms = dict[TableTrainer, list[Gradient]]
Merged = dict[TableTrainer, Gradient]


def by_kernels(tables: Terms) -> dict[Kernels, list[TableTrainer]]:
    grouped: dict[Kernels, list[TableTrainer]] = {}
    for trainer in tables:
        grouped.setdefault(trainer.store.kernels, []).append(trainer)
    return grouped


def merge(tables: Terms) -> Merged:
    merged: Merged = {}
    for kernels, trainers in by_kernels(tables).items():
        merged.update(zip(trainers, kernels.merge([tables[key] for key in trainers]), strict=True))
    return merged


def scaled(tables: Merged, factor: tf.Tensor | float) -> Merged:
    return {key: each._replace(values=each.values * factor) for key, each in tables.items()}


def average_replicas(dense: list[tf.Tensor], tables: Terms) -> tuple[list[tf.Tensor], Terms]:
    """Averages dense gradients and those of replicated tables, in one allreduce."""
    if job.size() == 1:
        return dense, tables
    copied = {key: terms for key, terms in tables.items() if not key.store.is_remote}
    wide = tf.float64 if any(gradient.dtype == tf.float64 for gradient in dense) else tf.float32
    # A rank without examples may have NaN gradients, and its share is zero.
    weight = tf.cast(share(), wide)
    parts = [tf.math.multiply_no_nan(tf.cast(gradient, wide), weight) for gradient in dense]
    whole = _whole_gradients(copied)
    parts += [tf.cast(part, wide) for pair in whole.values() for part in pair]
    sums = iter(sum_over_ranks(parts, "kse_gradients"))
    dense = [tf.cast(next(sums), gradient.dtype) for gradient in dense]
    tables = dict(tables)
    for trainer in whole:
        values, touched = tf.cast(next(sums), tf.float32), tf.reshape(next(sums), (-1,))
        addresses = tf.where(touched > 0, tf.range(touched.shape[0], dtype=tf.int64), -1)
        tables[trainer] = [Gradient(Bags(addresses, gaps=True), values)]
    return dense, tables


def _whole_gradients(tables: Terms) -> dict[TableTrainer, list[tf.Tensor]]:
    """Each replicated table's gradient in its full shape, and a column that marks touched rows."""
    whole = {}
    for kernels, trainers in by_kernels(tables).items():
        terms, counts = [], []
        for trainer in trainers:
            for bags, values in tables[trainer]:
                ones = tf.ones((tf.shape(values)[0], 1))
                terms += [Gradient(bags, values), Gradient(bags._replace(weights=None), ones)]
                counts += [trainer.store.partition.rows] * 2
        spread = iter(kernels.spread(terms, tf.constant(counts), share().read_value()))
        for trainer in trainers:
            pairs = [(next(spread), next(spread)) for _ in tables[trainer]]
            whole[trainer] = [tf.add_n(list(column)) for column in zip(*pairs, strict=True)]
            for part in whole[trainer]:
                part.set_shape((trainer.store.partition.rows, None))
    return whole


def squared_norms(tables: Merged) -> dict[TableTrainer, tf.Tensor]:
    """Of each whole table's gradient; not finite if any of its values is not."""
    squares = [
        tf.reduce_sum(tf.square(tf.cast(gradient.values, tf.float64)))
        * (1.0 if trainer.store.is_remote or job.rank() == 0 else 0.0)
        for trainer, gradient in tables.items()
    ]
    return dict(zip(tables, sum_over_ranks(squares, "kse_norms"), strict=True))


def clip_factor(squared_norm: tf.Tensor, limit: float) -> tf.Tensor:
    return tf.cast(limit / tf.maximum(tf.sqrt(squared_norm), limit), tf.float32)


def clip_each(tables: Merged, norms: dict[TableTrainer, tf.Tensor]) -> Merged:
    """Applies the `clipnorm` or `clipvalue` of each table's optimizer."""
    clipped = dict(tables)
    for trainer, gradient in tables.items():
        norm, value = trainer.optimizer.clipnorm, trainer.optimizer.clipvalue
        if norm:
            clipped.update(scaled({trainer: gradient}, clip_factor(norms[trainer], norm)))
        elif value:
            values = tf.clip_by_value(gradient.values, -value, value)
            clipped[trainer] = gradient._replace(values=values)
    return clipped
