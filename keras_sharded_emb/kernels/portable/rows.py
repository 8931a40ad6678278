"""Reading and writing rows by address, without ever reading a whole shard."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from keras_sharded_emb.kernels.interface import Gradient, Shards, Update
from keras_sharded_emb.kernels.rules import Adagrad, Rule
from keras_sharded_emb.specs.layout import row_chunks


def split_by_shard(
    count: int, addresses: tf.Tensor, values: tf.Tensor
) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Each shard's row numbers, with their part of `values`."""
    if count == 1:
        return [(addresses, values)]
    shards = tf.cast(addresses % count, tf.int32)
    offsets = tf.dynamic_partition(addresses // count, shards, count)
    return list(zip(offsets, tf.dynamic_partition(values, shards, count), strict=True))


def gather_rows(shards: Shards, addresses: tf.Tensor) -> tf.Tensor:
    if len(shards) == 1:
        return shards[0].sparse_read(addresses)
    parts = split_by_shard(len(shards), addresses, tf.range(tf.size(addresses)))
    rows = [shard.sparse_read(offsets) for shard, (offsets, _) in zip(shards, parts, strict=True)]
    return tf.dynamic_stitch([places for _, places in parts], rows)


def gather_or_fill(shards: Shards, addresses: tf.Tensor, fill: float = 0) -> tf.Tensor:
    """`gather_rows`, with `fill` for a negative address."""
    present = addresses >= 0
    rows = gather_rows(shards, tf.boolean_mask(addresses, present))
    rows = tf.pad(rows, [[1, 0], [0, 0]], constant_values=tf.cast(fill, rows.dtype))
    numbers = tf.cast(present, tf.int64)
    return tf.gather(rows, tf.cumsum(numbers) * numbers)


def scatter_rows(shards: Shards, addresses: tf.Tensor, values: tf.Tensor) -> None:
    """Writes rows in place. The addresses are distinct."""
    parts = split_by_shard(len(shards), addresses, values)
    for shard, (offsets, rows) in zip(shards, parts, strict=True):
        tf.raw_ops.ResourceScatterUpdate(resource=shard.handle, indices=offsets, updates=rows)


def replace(shard: tf.Variable, values: tf.Tensor) -> None:
    """Gives a shard another size. A store takes a call of `assign` for the user's."""
    tf.raw_ops.AssignVariableOp(resource=shard.handle, value=values)


def fill_in_chunks(
    shard: tf.Variable, ids: range, values: Callable[[tf.Tensor], tf.Tensor]
) -> None:
    """Sets each row of a shard from its id, with small temporaries."""
    for start, stop in row_chunks(len(ids), shard.shape[1]):
        offsets = tf.range(start, stop, dtype=tf.int64)
        scatter_rows([shard], offsets, values(offsets * ids.step + ids.start))


def _is_stock_adagrad(rule: Rule) -> bool:
    """TensorFlow's fused op has no epsilon under the root. So it serves where epsilon is worth
    under a millionth of a step, as by default."""
    return (
        isinstance(rule, Adagrad)
        and not (rule.per_row or rule.weight_decay)
        and rule.epsilon < 2e-6 * rule.initial_accumulator_value
    )


def apply_rule(update: Update, merged: Gradient) -> tf.Tensor:
    """Returns the addresses of the rows that it has spoiled; see `Kernels.update`."""
    addresses, columns = merged.bags.ids, [update.rows, *update.slots]
    mark(update.marks, addresses)

    def in_general() -> tf.Tensor:
        row, *slots = before = [gather_rows(column, addresses) for column in columns]
        if update.rule.weight_decay:
            row -= row * (update.rule.weight_decay * update.rate)
        after = update.rule.apply(update.rate, update.step, merged.values, row, *slots)
        for column, values in zip(columns, after, strict=True):
            scatter_rows(column, addresses, values)
        return spoiled_rows(addresses, before, after)

    def fused() -> tf.Tensor:
        parts = split_by_shard(len(update.rows), addresses, merged.values)
        for shard, slot, (offsets, values) in zip(update.rows, update.slots[0], parts, strict=True):
            tf.raw_ops.ResourceSparseApplyAdagradV2(
                var=shard.handle,
                accum=slot.handle,
                lr=update.rate,
                epsilon=1e-30,
                grad=values,
                indices=offsets,
            )
        return addresses[:0]

    # On wider rows the fused op is slower than a gather and a scatter.
    if update.rows[0].shape[1] != 1 or not _is_stock_adagrad(update.rule):
        return in_general()
    # It shows no rows, so it takes only steps that are too small to spoil one.
    is_small = tf.nn.l2_loss(merged.values) + tf.abs(update.rate) < 1e25
    return tf.cond(is_small, fused, in_general)


def spoiled_rows(
    addresses: tf.Tensor, before: Sequence[tf.Tensor], after: Sequence[tf.Tensor]
) -> tf.Tensor:
    """The addresses at which a change to some columns has made a value non-finite."""

    def search() -> tf.Tensor:
        by_column = [
            tf.reduce_any(~(tf.math.is_finite(new) | tf.math.is_nan(old) | (new == old)), 1)
            for old, new in zip(before, after, strict=True)
        ]
        return tf.boolean_mask(addresses, tf.reshape(tf.reduce_any(by_column, 0), (-1,)))

    total = tf.add_n([tf.reduce_sum(values) for values in after])
    return tf.cond(tf.math.is_finite(total), lambda: addresses[:0], search)


def numbered(place: int, addresses: tf.Tensor) -> tf.Tensor:
    """One update's part of what `Kernels.update` returns."""
    return tf.pad(tf.reshape(addresses, (-1, 1)), [[0, 0], [1, 0]], constant_values=place)


def mark(marks: tf.Variable, addresses: tf.Tensor) -> None:
    """Sets the bits of distinct addresses in `Update.marks`."""
    with tf.device("/CPU:0"):
        size = tf.raw_ops.VariableShape(input=marks.handle, out_type=tf.int64)[0]
        places = tf.bitwise.right_shift(addresses, 3)
        inside = tf.reshape(tf.where(places < size), (-1,))
        places, offsets = tf.gather(places, inside), tf.cast(tf.gather(addresses, inside), tf.uint8)
        bits = tf.bitwise.left_shift(tf.constant(1, tf.uint8), offsets & 7)
        # No stock op scatters an OR, but adding the bits that are not yet set is the same.
        fresh = bits & tf.bitwise.invert(marks.sparse_read(places))
        tf.raw_ops.ResourceScatterAdd(resource=marks.handle, indices=places, updates=fresh)
