"""Sums over bags, and the gradients of those sums, with stock ops."""

from collections.abc import Callable

import tensorflow as tf

from keras_sharded_emb.compat.gpus import has_gpu, on_host
from keras_sharded_emb.kernels.interface import Bags, Gradient, Shards
from keras_sharded_emb.kernels.portable.rows import gather_rows, split_by_shard

# As in native/core/sums.h and merge.h: beyond these, a sum in float32 would lose too much.
LONGEST_RUN = 1024
MANY_IDS = 1 << 20

# Does a sum in the given type.
SumIn = Callable[[tf.DType], tf.Tensor]


def bag_count(bags: Bags) -> tf.Tensor:
    """Returns the number of bags, as an int32 scalar."""
    return tf.size(bags.ids) if bags.splits is None else tf.size(bags.splits) - 1


def bag_numbers(bags: Bags) -> tf.Tensor:
    """Returns for each id the int32 number of the bag that it is in."""
    count = tf.size(bags.ids)
    if bags.splits is None:
        return tf.range(count)
    # Several times as fast as tf.repeat, which builds a (bags, longest) mask.
    return tf.cumsum(count_occurrences(bags.splits[1:], count + 1)[:-1])


def count_occurrences(numbers: tf.Tensor, count: tf.Tensor | int) -> tf.Tensor:
    """Returns how often each number below `count` occurs, in int32: a GPU cannot sum int64."""
    return tf.math.unsorted_segment_sum(tf.ones_like(numbers, tf.int32), numbers, count)


def splits_of(lengths: tf.Tensor) -> tf.Tensor:
    """Returns the int64 row splits of bags that have these lengths."""
    return tf.concat([tf.zeros(1, tf.int64), tf.cumsum(tf.cast(lengths, tf.int64))], 0)


def keep_ids(bags: Bags, is_kept: tf.Tensor) -> Bags:
    """Returns the same number of bags, with only the ids at which `is_kept` is true."""
    kept_before = splits_of(is_kept)
    splits = kept_before if bags.splits is None else tf.gather(kept_before, bags.splits)
    return single_ids_at(bags, tf.where(is_kept))._replace(splits=splits)


def single_ids_at(bags: Bags, positions: tf.Tensor) -> Bags:
    """Returns the ids and weights at `(n, 1)` positions, each id as a bag of its own."""
    weights = None if bags.weights is None else tf.gather_nd(bags.weights, positions)
    return Bags(tf.gather_nd(bags.ids, positions), weights=weights)


def sum_shards(shards: Shards, bags: Bags) -> tf.Tensor:
    """Returns each bag's weighted sum, by pooling each shard's addresses and adding the results."""
    if len(shards) == 1:
        return sum_bags(shards[0], bags)
    if bags.splits is None and bags.weights is None:
        return gather_rows(shards, bags.ids)
    numbers = bag_numbers(bags)
    by_shard = split_by_shard(len(shards), bags.ids, tf.range(tf.size(bags.ids)))
    sums = []
    for shard, (offsets, positions) in zip(shards, by_shard, strict=True):
        weights = None if bags.weights is None else tf.gather(bags.weights, positions)
        own_numbers = tf.gather(numbers, positions)
        sums.append(_look_up_sparse(shard, offsets, own_numbers, weights, bag_count(bags)))
    return tf.add_n(sums)


def sum_bags(source: tf.Tensor | tf.Variable, bags: Bags) -> tf.Tensor:
    """Returns the weighted sum of each bag's rows of the matrix `source`."""
    if bags.splits is None and bags.weights is None:
        return tf.gather(source, bags.ids)
    return _look_up_sparse(source, bags.ids, bag_numbers(bags), bags.weights, bag_count(bags))


def pool_bags(gather: Callable[[tf.Tensor], tf.Tensor], bags: Bags) -> tf.Tensor:
    """Returns the weighted sum of each bag's rows, which `gather` fetches by id.

    Unless every bag is one id without a weight, each distinct row is fetched once.
    """
    if bags.splits is None and bags.weights is None:
        return gather(bags.ids)
    distinct, positions = tf.unique(bags.ids)
    rows = gather(distinct)
    return _look_up_sparse(rows, positions, bag_numbers(bags), bags.weights, bag_count(bags))


def _look_up_sparse(
    source: tf.Tensor | tf.Variable,
    ids: tf.Tensor,
    numbers: tf.Tensor,
    weights: tf.Tensor | None,
    count: tf.Tensor,
) -> tf.Tensor:
    """Returns `count` weighted sums of rows of `source`. `numbers`, ascending, has each id's bag.

    It always sums: `mean` and `sqrtn` divide later, by what the whole bag holds.
    """
    if isinstance(source, tf.Variable) and tf.executing_eagerly():
        # Outside a trace, TensorFlow's function may take the fast way even if it is told not to.
        distinct, ids = tf.unique(ids)
        source = source.sparse_read(distinct)
    # If any bag is long, all ids are summed in float64. Otherwise none is. In place of a branch,
    # each of the two ways gets a slice of the ids, and one of the slices is empty.
    is_long = tf.reduce_any(tf.equal(numbers[LONGEST_RUN:], numbers[:-LONGEST_RUN]))
    long = tf.cast(is_long, tf.int32)
    exact_ids = tf.size(ids) * long
    terms = tf.cast(tf.gather(source, ids[:exact_ids]), tf.float64)
    if weights is not None:
        terms *= tf.cast(weights[:exact_ids, None], tf.float64)
        weights = weights[exact_ids:]
    exact = tf.math.unsorted_segment_sum(terms, numbers[:exact_ids], count * long)
    ids = ids[exact_ids:]
    numbers = numbers[exact_ids:]
    count = count * (1 - long)
    # Ragged, since building a sparse tensor's indices takes as long as summing a small table.
    # It counts the bags with an op that refuses determinism on a GPU. A trace prunes the count.
    with on_host():
        ragged = tf.RaggedTensor.from_value_rowids(ids, numbers, count, validate=False)
    sums = tf.nn.embedding_lookup_sparse(
        source,
        ragged,
        None if weights is None else ragged.with_values(weights),
        combiner="sum",
        # The fast way reads its source whole, and a later write would then copy a shard.
        allow_fast_lookup=not isinstance(source, tf.Variable),
    )
    # TensorFlow's function leaves out the empty bags at the end.
    empty = tf.zeros((count - tf.shape(sums)[0], source.shape[1]))
    padded = tf.concat([tf.cast(exact, tf.float32), sums, empty], 0)
    padded.set_shape((None, source.shape[1]))
    return padded


def spread_bags(gradient: Gradient, rows: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Returns the dense gradient of a matrix of `count` rows, from that of the bags' sums.

    `rows` has the row that each id of the bags read. The bags are the forward pass's own, so that
    TensorFlow computes `bag_numbers` only once.
    """
    bags, values = gradient
    if bags.splits is None:
        weighted = values if bags.weights is None else values * bags.weights[:, None]
        return tf.math.unsorted_segment_sum(weighted, rows, count)
    if has_gpu():
        add_up = _by_segments(gradient, rows, count)
    else:
        add_up = _by_product(gradient, rows, count)
    # Over very many ids, a sum in float32 would lose too much.
    spread = tf.cond(
        tf.size(rows) > MANY_IDS,
        lambda: tf.cast(add_up(tf.float64), tf.float32),
        lambda: add_up(tf.float32),
    )
    spread.set_shape((None, values.shape[1]))
    return spread


def _by_product(gradient: Gradient, rows: tf.Tensor, count: tf.Tensor) -> SumIn:
    """Returns a function that computes `spread_bags` as a sparse matrix product, in a given type.

    The result is the dense gradient of `count` rows. `rows` has the row that each id read.
    This is quicker than SparseSegmentSumGrad, which also leaves its output unset without ids.
    """
    bags, values = gradient
    indices = tf.stack([tf.cast(rows, tf.int32), bag_numbers(bags)], 1)
    weights = tf.ones_like(rows, tf.float32) if bags.weights is None else bags.weights
    shape = tf.cast(tf.stack([count, bag_count(bags)]), tf.int64)
    return lambda dtype: tf.raw_ops.SparseTensorDenseMatMul(
        a_indices=indices, a_values=tf.cast(weights, dtype), a_shape=shape, b=tf.cast(values, dtype)
    )


def _by_segments(gradient: Gradient, rows: tf.Tensor, count: tf.Tensor) -> SumIn:
    """Returns a function that computes `spread_bags` as a segment sum, in a given type.

    The result is the dense gradient of `count` rows. `rows` has the row that each id read.
    This holds a vector for each id, but on a GPU the sparse product refuses determinism.
    """
    bags, values = gradient
    numbers = bag_numbers(bags)

    def add_up(dtype: tf.DType) -> tf.Tensor:
        terms = tf.gather(tf.cast(values, dtype), numbers)
        if bags.weights is not None:
            terms *= tf.cast(bags.weights[:, None], dtype)
        return tf.math.unsorted_segment_sum(terms, rows, count)

    return add_up


def merge_gradients(gradients: list[Gradient]) -> Gradient:
    """Returns the distinct addresses in one table's gradients, each with its summed gradient."""
    if len(gradients) > 1:
        parts = [merge_gradients([gradient]) for gradient in gradients]
        addresses = tf.concat([part.bags.ids for part in parts], 0)
        gradients = [Gradient(Bags(addresses), tf.concat([part.values for part in parts], 0))]
    bags, values = gradients[0]
    distinct, positions = tf.unique(bags.ids)
    sums = spread_bags(gradients[0], positions, tf.size(distinct))
    if bags.has_missing_rows:
        present = distinct >= 0
        distinct = tf.boolean_mask(distinct, present)
        sums = tf.boolean_mask(sums, present)
    return Gradient(Bags(distinct), tf.ensure_shape(sums, (None, values.shape[1])))
