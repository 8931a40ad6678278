"""Reading and writing rows by address, without ever reading a whole shard."""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from keras_sharded_emb.compat import gpus
from keras_sharded_emb.distributed.errors import refuse_if
from keras_sharded_emb.format.specs.layout import row_chunks
from keras_sharded_emb.kernels.native.disk import on_disk
from keras_sharded_emb.kernels.shards import Fill, Shards, fill_value


def split_by_shard(
    count: int, addresses: tf.Tensor, values: tf.Tensor
) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Returns, for each of `count` shards, its rows among `addresses` and their `values`."""
    if count == 1:
        return [(addresses, values)]
    shards = tf.cast(addresses % count, tf.int32)
    offsets = tf.dynamic_partition(addresses // count, shards, count)
    return list(zip(offsets, tf.dynamic_partition(values, shards, count), strict=True))


def gather_rows(shards: Shards, addresses: tf.Tensor) -> tf.Tensor:
    """Returns the rows of a column at `addresses`."""
    if len(shards) == 1:
        return shards[0].sparse_read(addresses)
    with gpus.beside(shards[0]):
        parts = split_by_shard(len(shards), addresses, tf.range(tf.size(addresses)))
        rows = [
            shard.sparse_read(offsets) for shard, (offsets, _) in zip(shards, parts, strict=True)
        ]
        return tf.dynamic_stitch([positions for _, positions in parts], rows)


def gather_columns(columns: Sequence[Shards], addresses: tf.Tensor) -> list[tf.Tensor]:
    """Returns the rows at `addresses` of each of a table's columns.

    A row on disk is read once for all columns.
    """
    disk_columns = [shards[0] for shards in columns if on_disk(shards)]
    from_disk: list[tf.Tensor] = []
    if disk_columns:
        _, from_disk = disk_columns[0].rows.read(addresses, disk_columns)
    return [
        from_disk.pop(0) if on_disk(shards) else gather_rows(shards, addresses)
        for shards in columns
    ]


def gather_or_fill(shards: Shards, addresses: tf.Tensor) -> tf.Tensor:
    """Returns the rows at `addresses`, with zeros or an empty string for a negative address."""
    with gpus.beside(shards[0]):
        present = addresses >= 0
        rows = gather_rows(shards, tf.boolean_mask(addresses, present))
        # Row 0 is the fill, and the rows that exist are numbered from 1.
        rows = tf.pad(rows, [[1, 0], [0, 0]], constant_values=tf.zeros((), rows.dtype))
        numbers = tf.cast(present, tf.int64)
        return tf.gather(rows, tf.cumsum(numbers) * numbers)


def scatter_rows(shards: Shards, addresses: tf.Tensor, values: tf.Tensor) -> None:
    """Writes a column's rows at distinct `addresses`, rounded to the nearest value of its type."""
    scatter_columns([shards], addresses, [values])


def scatter_columns(
    columns: Sequence[Shards], addresses: tf.Tensor, values: Sequence[tf.Tensor]
) -> None:
    """Writes the rows at distinct `addresses` of each of a table's columns.

    A row on disk is written once for all columns.
    """
    disk_columns = []
    disk_values = []
    in_memory = []
    for shards, given in zip(columns, values, strict=True):
        rows = tf.cast(given, shards[0].dtype)
        if on_disk(shards):
            disk_columns.append(shards[0])
            disk_values.append(rows)
        else:
            in_memory.append((shards, rows))
    if disk_columns:
        disk_columns[0].rows.write(addresses, disk_columns, disk_values)
    for shards, rows in in_memory:
        with gpus.beside(shards[0]):
            parts = split_by_shard(len(shards), addresses, rows)
        for shard, (offsets, part) in zip(shards, parts, strict=True):
            gpus.scatter(shard, offsets, part)


def replace_shard(shard: tf.Variable, values: tf.Tensor) -> tf.Operation | None:
    """Sets a shard to `values`, of any length. Returns the op, or None when run eagerly.

    It avoids `assign`, since the shard's table takes a call of that for a change by the user.
    """
    return tf.raw_ops.AssignVariableOp(resource=shard.handle, value=values)


def fill_in_chunks(
    shard: tf.Variable, ids: range, values: Callable[[tf.Tensor], tf.Tensor]
) -> None:
    """Sets each row of a shard to `values` of its id, a chunk at a time to spare memory."""
    for start, stop in row_chunks(len(ids), shard.shape[1]):
        offsets = tf.range(start, stop, dtype=tf.int64)
        scatter_rows([shard], offsets, values(offsets * ids.step + ids.start))


def non_finite_rows(
    addresses: tf.Tensor, before: Sequence[tf.Tensor], after: Sequence[tf.Tensor]
) -> tf.Tensor:
    """Returns the addresses at which a change to some columns has made a value non-finite.

    `before` and `after` have each column's rows at `addresses`. A value counts if it was finite and
    is so no longer, or if it was infinite and has changed.
    """
    after = [tf.cast(values, tf.float32) for values in after]

    def search() -> tf.Tensor:
        by_column = [
            tf.reduce_any(~(tf.math.is_finite(new) | tf.math.is_nan(old) | (new == old)), 1)
            for old, new in zip(before, after, strict=True)
        ]
        return tf.boolean_mask(addresses, tf.reshape(tf.reduce_any(by_column, 0), (-1,)))

    # A finite total shows cheaply that there is nothing to search for.
    total = tf.add_n([tf.reduce_sum(values) for values in after])
    return tf.cond(tf.math.is_finite(total), lambda: addresses[:0], search)


def with_update_index(index: int, addresses: tf.Tensor) -> tf.Tensor:
    """Returns `(index, address)` pairs: one update's part of what `Kernels.update` returns."""
    with gpus.on_host():
        return tf.pad(tf.reshape(addresses, (-1, 1)), [[0, 0], [1, 0]], constant_values=index)


def mark_changed(changed_bits: tf.Variable, addresses: tf.Tensor) -> None:
    """Sets the bits of distinct addresses in `Update.changed_bits`, skipping any beyond its end."""
    with tf.device("/CPU:0"):
        size = tf.raw_ops.VariableShape(input=changed_bits.handle, out_type=tf.int64)[0]
        byte_indices = tf.bitwise.right_shift(addresses, 3)
        inside = tf.reshape(tf.where(byte_indices < size), (-1,))
        byte_indices = tf.gather(byte_indices, inside)
        offsets = tf.cast(tf.gather(addresses, inside), tf.uint8)
        bits = tf.bitwise.left_shift(tf.constant(1, tf.uint8), offsets & 7)
        # No stock op scatters an OR, but adding the bits that are not yet set is the same.
        unset_bits = bits & tf.bitwise.invert(changed_bits.sparse_read(byte_indices))
        tf.raw_ops.ResourceScatterAdd(
            resource=changed_bits.handle, indices=byte_indices, updates=unset_bits
        )


def reserve_in_turn(
    shards: Shards, size: tf.Tensor, fill: Fill, after: list[tf.Tensor]
) -> list[tf.Tensor]:
    """Grows a column to at least `size` addresses, once the ops in `after` have run.

    Returns the ops to wait for. One stripe, a variable of `shards`, grows at a time, so that only
    one is held twice.
    """
    if not shards:
        return after
    needed = (size + len(shards) - 1) // len(shards)
    # One branch for all stripes, since each takes long to trace. The last is never the longer.
    with tf.control_dependencies(after):
        grow = functools.partial(_grow_stripes, shards, needed, fill)
        return [tf.cond(needed > length_of(shards[-1]), grow, lambda: tf.constant(False))]


def length_of(shard: tf.Variable) -> tf.Tensor:
    """Returns a shard's present number of rows, without reading its values."""
    return tf.raw_ops.VariableShape(input=shard.handle, out_type=tf.int64)[0]


def _grow_stripes(shards: Shards, needed: tf.Tensor, fill: Fill) -> tf.Tensor:
    """Lengthens each variable in turn to a sixteenth more than `needed` rows, padded with `fill`.

    Returns True, since a branch of `tf.cond` needs an output.
    """
    length = needed + needed // 16
    done: list[tf.Operation] = []
    if gpus.is_on_gpu(shards[0]):
        message = (
            "A dynamic table has outgrown this rank's GPU, where TensorFlow can write at most "
            f"{gpus.MOST_SHARD_ROWS:,} rows of a variable. Run on more ranks, or give the table "
            "a capacity or host_memory=True."
        )
        with tf.control_dependencies([refuse_if(needed > gpus.MOST_SHARD_ROWS, message)]):
            length = tf.minimum(length, gpus.MOST_SHARD_ROWS)
    value = fill_value(shards, fill)
    for shard in shards:
        # Left to itself, TensorFlow would take a variable from the host to the GPU to lengthen it.
        with gpus.beside(shard), tf.control_dependencies(done):
            # A variable may be longer already, if memory ran out before the last had grown.
            added = tf.fill((tf.maximum(length - length_of(shard), 0), shard.shape[1]), value)
            # Otherwise both the read and the assignment would make a further copy.
            tf.raw_ops.DisableCopyOnRead(resource=shard.handle)
            written = replace_shard(shard, tf.concat([shard.read_value(), added], 0))
            done = [] if written is None else [written]
    return tf.constant(True)
