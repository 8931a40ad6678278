"""Many features' messages in one all-to-all."""

import tensorflow as tf

from keras_sharded_emb.distributed.job import Job


def exchange(
    job: Job,
    parts: list[tf.Tensor],
    sizes: tf.Tensor,
    name: str,
    expected: tf.Tensor | None = None,
    wire_dtype: str | None = None,
) -> tuple[list[tf.Tensor], tf.Tensor]:
    """Sends each rank its piece of every part. A rank's own pieces stay where they are.

    Args:
        parts: Flat tensors of one type, each in the order of the ranks.
        sizes: int32 `(parts, ranks)`, the length of each piece.
        name: The collective's name, the same on every rank.
        expected: The sizes that will arrive, if known. Otherwise the parts are int32, and each
            message starts with its sizes.
        wire_dtype: A 16-bit float type to travel in.

    Returns:
        Each part's pieces from all ranks, joined in rank order, and their sizes.
    """
    me, ranks, count = job.rank, job.size, len(parts)
    others = [rank for rank in range(ranks) if rank != me]
    pieces = [
        tf.split(part, part_sizes, num=ranks)
        for part, part_sizes in zip(parts, tf.unstack(sizes, count), strict=True)
    ]
    own = [by_rank[me] for by_rank in pieces]
    columns = tf.unstack(sizes, ranks, axis=1)
    lengths = tf.reduce_sum(sizes, 0)
    if expected is None:
        pieces.insert(0, columns)
        lengths += count
    outgoing = tf.concat([by_rank[rank] for rank in others for by_rank in pieces], 0)
    lengths *= [int(rank != me) for rank in range(ranks)]

    if wire_dtype is None:
        incoming, incoming_lengths = job.all_to_all(outgoing, lengths, name)
    else:
        # Horovod has no bfloat16, so both types travel as their bits.
        narrowed = tf.bitcast(tf.cast(outgoing, wire_dtype), tf.int16)
        incoming, incoming_lengths = job.all_to_all(narrowed, lengths, name)
        incoming = tf.cast(tf.bitcast(incoming, wire_dtype), tf.float32)

    if expected is None:
        starts = tf.gather(tf.cumsum(incoming_lengths, exclusive=True), others)
        headers = tf.gather(incoming, starts[:, None] + tf.range(count))
        expected = tf.transpose(tf.concat([headers[:me], columns[me][None], headers[me:]], 0))
        layout = tf.pad(headers, [[0, 0], [1, 0]], constant_values=count)
    else:
        layout = tf.gather(tf.transpose(expected), others)
    stride = len(pieces)
    arrived = tf.split(incoming, tf.reshape(layout, (-1,)), num=stride * len(others))
    joined = []
    for part, own_piece in enumerate(own):
        from_others = arrived[stride - count + part :: stride]
        joined.append(tf.concat([*from_others[:me], own_piece, *from_others[me:]], 0))
    return joined, expected
