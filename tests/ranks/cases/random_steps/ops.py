"""The catalogue of operations and layers. Each maps `(batch, LENGTH, WIDTH)` to the same shape.

Those in `APART` and `APART_LAYERS` treat each example alone. Those in `ALONG` and `ALONG_LAYERS`
give another result when the batch is divided. All accept a batch of one, and none makes ties.
"""

import keras
import numpy as np
import tensorflow as tf

LENGTH = 3
WIDTH = 4
SIZE = LENGTH * WIDTH
SHAPE = (None, LENGTH, WIDTH)
_random = np.random.default_rng(0)
MATRIX = _random.uniform(-0.8, 0.8, (WIDTH, WIDTH)).astype("float32")
VECTOR = _random.uniform(0.3, 1.0, WIDTH).astype("float32")
KERNEL = _random.uniform(-0.6, 0.6, (2, WIDTH, WIDTH)).astype("float32")
FILTER = _random.uniform(-0.8, 0.8, (2, 2, 1, 1)).astype("float32")
# One entry for each position in the largest batch.
POSITIONS = _random.uniform(-1, 1, (16, LENGTH, WIDTH)).astype("float32")


def apply(op, x):
    """Runs an operation, and bounds its result so that any other can follow."""
    result = op(x)
    result.set_shape(SHAPE)
    return tf.tanh(result)


def count(x):
    return tf.shape(x)[0]


def number(x):
    return tf.cast(x, tf.float32)


def flat(x):
    return tf.reshape(x, [-1, SIZE])


def tokens(x):
    return tf.reshape(x, [-1, WIDTH])


def back(x):
    return tf.reshape(x, [-1, LENGTH, WIDTH])


def column(x):
    """Shapes one number for each example so that it broadcasts."""
    return tf.reshape(number(x), [-1, 1, 1])


def swap(x):
    return tf.transpose(x, [1, 0, 2])


def classes(x):
    """Gives each example one of three classes."""
    return tf.argmax(x[:, 0, :3], -1, output_type=tf.int32)


def positives(x):
    """Keeps each example's positive values, as a ragged tensor."""
    return tf.ragged.boolean_mask(flat(x), flat(x) > 0)


def repeat(body, x, times=2):
    return tf.while_loop(lambda i, _: i < times, lambda i, y: (i + 1, body(y)), (0, x))[1]


def with_gradient(change):
    """Makes an identity whose gradient goes through `change`."""
    return tf.custom_gradient(lambda x: (tf.identity(x), lambda upstream: change(upstream, x)))


def slope(reduce, x):
    """Differentiates a reduction within the forward pass."""
    x = tf.stop_gradient(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        total = reduce(tf.sin(x))
    return tape.gradient(total, x)


@tf.function(input_signature=[tf.TensorSpec(SHAPE)], autograph=False)
def nested_sine(x):
    return x + tf.sin(x)


@tf.function(input_signature=[tf.TensorSpec(SHAPE)], autograph=False)
def nested_mean(x):
    return x + tf.reduce_mean(x, 0)


@tf.function(input_signature=[tf.TensorSpec(SHAPE)], autograph=False)
def nested_twice(x):
    return nested_mean(nested_sine(x))


def scatter_picked(x, change):
    """Picks the positive values out of the batch, changes them, and adds them where they were."""
    places = tf.where(x > 0)
    return x + tf.scatter_nd(places, change(tf.gather_nd(x, places)), tf.shape(x, tf.int64))


def sum_picked_by_example(x):
    places = tf.where(x > 0)
    sums = tf.math.unsorted_segment_sum(tf.boolean_mask(x, x > 0), places[:, 0], count(x))
    return x - 0.3 * column(sums)


def partition_and_stitch(x, change):
    sides = tf.cast(x[:, 0, 0] > 0, tf.int32)
    low, high = tf.dynamic_partition(x, sides, 2)
    places = tf.dynamic_partition(tf.range(count(x)), sides, 2)
    return tf.dynamic_stitch(places, [change(low), change(high)])


def class_sizes(x):
    _, places, sizes = tf.unique_with_counts(classes(x))
    return x + 0.4 * column(tf.gather(sizes, places))


def pair_neighbours(x):
    even = tf.pad(x, [[0, count(x) % 2], [0, 0], [0, 0]])
    pairs = tf.reshape(even, [-1, 2, LENGTH, WIDTH])
    return x + back(tf.reverse(pairs, [1]))[: count(x)]


def couple_on_second_turn(x):
    """Only the loop's second turn sums along the batch, since the first swaps the axes."""

    def body(turn, y):
        return turn + 1, swap(tf.cumsum(y, 1))

    shapes = (tf.TensorShape([]), tf.TensorShape([None, None, WIDTH]))
    return 0.4 * tf.while_loop(lambda turn, _: turn < 2, body, (0, x), shapes)[1]


def hand_on_in_loop(x):
    """The batch's mean reaches the loop's first variable only after three turns."""

    def body(turn, first, second, third):
        return turn + 1, second, third, third + tf.reduce_mean(third, 0)

    return tf.while_loop(lambda turn, *_: turn < 3, body, (0, x, x, x))[1]


def numpy_mean(x):
    mean = tf.numpy_function(lambda y: y.mean(0), [tf.stop_gradient(x)], tf.float32)
    return x + tf.reshape(mean, [LENGTH, WIDTH])


def index_pairs(rows, x):
    return tf.stack([rows, classes(x)], 1)


APART = {
    "sin": lambda x: tf.sin(2 * x),
    "cos": lambda x: x * tf.cos(x),
    "tan": lambda x: tf.tan(tf.tanh(x)),
    "asin and acos": lambda x: tf.asin(0.8 * tf.tanh(x)) * tf.acos(0.5 * tf.tanh(x)),
    "atan and atan2": lambda x: tf.atan(x) + tf.atan2(x, 2 + tf.square(x)),
    "sinh and cosh": lambda x: tf.sinh(x) / tf.cosh(0.5 * x),
    "asinh": lambda x: tf.asinh(2 * x),
    "exp": lambda x: x * tf.exp(-tf.square(x)) + tf.math.expm1(0.3 * x),
    "log": lambda x: x + tf.math.log(1 + x * x) - tf.math.log1p(0.5 * x * x),
    "roots": lambda x: x * tf.sqrt(1 + x * x) * tf.math.rsqrt(2 + x * x),
    "power": lambda x: x * tf.pow(1 + x * x, 0.3),
    "reciprocal": lambda x: x * tf.math.reciprocal(0.7 + x * x),
    "erf": lambda x: tf.math.erf(x),
    "lgamma": lambda x: x + tf.math.lgamma(2 + 0.5 * tf.tanh(x)),
    "sigmoid": lambda x: 2 * x * tf.sigmoid(x * 0.3),
    "softplus and softsign": lambda x: tf.nn.softplus(x) * tf.nn.softsign(x) + x,
    "relu": lambda x: 0.5 * x + tf.nn.relu(x) - 0.2 * tf.nn.relu6(x),
    "leaky relu": lambda x: tf.nn.leaky_relu(x, 0.5),
    "elu and selu": lambda x: 0.5 * (tf.nn.elu(x) + tf.nn.selu(x)),
    "gelu": lambda x: x + tf.nn.gelu(x),
    "abs and sign": lambda x: x + 0.3 * tf.abs(x) + 0.1 * tf.sign(x),
    "floor, ceil and round": lambda x: x + 0.1 * (tf.floor(x) + tf.math.ceil(x) + tf.round(x)),
    "maximum and minimum": lambda x: tf.maximum(x, 0.5 * x) + tf.minimum(x, 0.1),
    "clip": lambda x: x + tf.clip_by_value(x, -0.3, 0.4),
    "squared difference": lambda x: x + 0.3 * tf.math.squared_difference(x, VECTOR),
    "safe division": lambda x: tf.math.divide_no_nan(x, 1 + x * x) + tf.math.xlogy(x, VECTOR + 1),
    "add_n": lambda x: tf.add_n([x, tf.sin(x), -0.5 * x]),
    "where": lambda x: tf.where((x > 0.2) | (x <= -0.3), x, 0.5 * x),
    "logic": lambda x: x + 0.2 * number(~((x >= 0.1) & (x < 0.6))),
    "integers": lambda x: x + 0.2 * column(classes(x) % 2 + classes(x) // 2),
    "equal": lambda x: x + 0.3 * column(tf.equal(classes(x), 1)),
    "strings": lambda x: x + 0.2 * column(tf.strings.to_number(tf.as_string(classes(x)))),
    "float64": lambda x: number(tf.sin(tf.cast(x, tf.float64))),
    "ones and zeros": lambda x: x + 0.2 * tf.ones_like(x) + tf.zeros_like(x),
    "fill": lambda x: x + tf.fill(tf.shape(x), 0.2) + tf.zeros([count(x), 1, WIDTH]),
    "broadcast a constant": lambda x: x * tf.broadcast_to(VECTOR, tf.shape(x)),
    "tile a constant": lambda x: x + tf.tile(POSITIONS[:1], [count(x), 1, 1]),
    "width as a number": lambda x: 4 * x / number(tf.shape(x)[-1]),
    "stop_gradient": lambda x: x + tf.stop_gradient(tf.sin(x)),
    "check_numerics": lambda x: tf.debugging.check_numerics(tf.ensure_shape(x, SHAPE), "x"),
    "bias_add": lambda x: tf.nn.bias_add(x, 0.3 * VECTOR),
    "sum of a row": lambda x: x + 0.3 * tf.reduce_sum(x, -1, keepdims=True),
    "mean of the tokens": lambda x: x + tf.reduce_mean(x, 1)[:, None],
    "maximum of a row": lambda x: x - 0.5 * tf.reduce_max(x, 2, keepdims=True),
    "minimum of an example": lambda x: x - 0.5 * column(tf.reduce_min(x, [1, 2])),
    "product of a row": lambda x: x + 0.3 * tf.reduce_prod(1 + 0.3 * x, -1, keepdims=True),
    "any and all": lambda x: (
        x + 0.2 * number(tf.reduce_any(x > 0.5, 2, True) ^ tf.reduce_all(x > -0.5, 1, True))
    ),
    "logsumexp of a row": lambda x: x - 0.3 * tf.reduce_logsumexp(x, -1, keepdims=True),
    "variance of a row": lambda x: x * tf.math.rsqrt(0.5 + tf.nn.moments(x, [2], keepdims=True)[1]),
    "normalise an example": lambda x: 2 * tf.math.l2_normalize(x, [1, 2]),
    "softmax": lambda x: x + tf.nn.softmax(x),
    "softmax of the tokens": lambda x: x + tf.nn.softmax(x, 1),
    "log_softmax": lambda x: 1.4 + tf.nn.log_softmax(x),
    "cross-entropy": lambda x: (
        x - 0.3 * column(tf.nn.sparse_softmax_cross_entropy_with_logits(classes(x), flat(x)))
    ),
    "cumsum of the tokens": lambda x: tf.cumsum(x, 1) * 0.7,
    "cumprod of a row": lambda x: x * tf.math.cumprod(1 + 0.2 * tf.tanh(x), -1),
    "one_hot of argmax": lambda x: x + 0.3 * tf.one_hot(tf.argmax(x, -1), WIDTH),
    "one_hot before the batch": lambda x: (
        x + 0.3 * tf.transpose(tf.one_hot(tf.argmin(x, -1), WIDTH, axis=0), [1, 2, 0])
    ),
    "top_k": lambda x: x - 0.4 * tf.math.top_k(x, 2).values[..., 1:],
    "sort a row": lambda x: tf.sort(x),
    "gather by argsort": lambda x: tf.gather(x, tf.argsort(x), batch_dims=2),
    "gather tokens": lambda x: tf.gather(x, [2, 0, 1], axis=1),
    "gather with batch_dims": lambda x: x + tf.gather(x, classes(x)[:, None], batch_dims=1),
    "gather from a constant": lambda x: x + tf.gather(POSITIONS, classes(x)),
    "gather_nd with batch_dims": lambda x: (
        x + tf.gather_nd(x, classes(x)[:, None], batch_dims=1)[:, None]
    ),
    "gather_nd of its own row": lambda x: (
        x + tf.gather_nd(x, index_pairs(tf.range(count(x)), x))[:, None]
    ),
    "matmul": lambda x: x @ MATRIX,
    "matmul of folded tokens": lambda x: back(tf.matmul(tokens(x), MATRIX, transpose_b=True)),
    "matmul from the left": lambda x: back(
        tf.transpose(tf.matmul(POSITIONS[:SIZE].reshape(SIZE, SIZE) / 2, flat(x), False, True))
    ),
    "tensordot": lambda x: tf.tensordot(x, MATRIX, 1),
    "einsum with a constant": lambda x: tf.einsum("btw,wv->btv", x, MATRIX),
    "einsum with an ellipsis": lambda x: x + 0.3 * tf.einsum("...w,...w->...", x, x)[..., None],
    "einsum that moves the batch": lambda x: swap(tf.einsum("btw,wv->tbv", x, MATRIX)),
    "attention": lambda x: x + tf.nn.softmax(tf.matmul(x, x, transpose_b=True)) @ x,
    "band of a matrix": lambda x: x + tf.linalg.band_part(x, 1, 0),
    "diagonals": lambda x: x + tf.linalg.diag(tf.linalg.diag_part(x), num_rows=3, num_cols=WIDTH),
    "reshape by its shape": lambda x: tf.reshape(tf.sin(flat(x)), tf.shape(x)),
    "reshape with a free width": lambda x: back(tf.cumsum(tf.reshape(x, [count(x), -1]), 1) / 2),
    "fold all axes": lambda x: back(tf.sin(tf.reshape(x, [-1]))),
    "fold into pairs": lambda x: back(tf.reverse(tf.reshape(x, [-1, 2]), [1])),
    "fold with the batch inside": lambda x: swap(
        tf.reshape(tokens(swap(x)) @ MATRIX, [LENGTH, -1, WIDTH])
    ),
    "cumsum with the batch second": lambda x: swap(tf.cumsum(swap(x), 0)) * 0.7,
    "sum with the batch last": lambda x: tf.transpose(
        tf.transpose(x) + 0.3 * tf.reduce_sum(tf.transpose(x), 0)
    ),
    "expand and squeeze": lambda x: tf.squeeze(tf.sin(tf.expand_dims(x, 0)), 0),
    "stack before the batch": lambda x: tf.reduce_mean(tf.stack([x, tf.sin(2 * x)]), 0),
    "unstack and stack": lambda x: tf.stack(tf.unstack(x, axis=1)[::-1], 1),
    "split and concat": lambda x: tf.concat(tf.split(x, 2, -1)[::-1], -1),
    "split unevenly": lambda x: tf.concat(tf.split(x, [1, 2], 1)[::-1], 1),
    "slice and pad": lambda x: (
        x + tf.pad(tf.slice(x, [0, 1, 0], [-1, 2, -1]), [[0, 0], [0, 1], [0, 0]])
    ),
    "mirror pad": lambda x: x + tf.pad(x, [[0, 0], [0, 0], [1, 0]], "REFLECT")[..., :WIDTH] / 2,
    "tile a token": lambda x: x + tf.tile(x[:, :1], [1, LENGTH, 1]) / 2,
    "reverse a row": lambda x: tf.reverse(x, [-1])[:, ::-1],
    "roll the tokens": lambda x: tf.roll(x, 1, 1),
    "reverse_sequence": lambda x: tf.reverse_sequence(x, classes(x) + 1, seq_axis=1),
    "sequence_mask": lambda x: x + x * number(tf.sequence_mask(classes(x), LENGTH))[..., None],
    "bucketize": lambda x: x + 0.1 * number(tf.raw_ops.Bucketize(input=x, boundaries=[-0.3, 0.3])),
    "conv1d": lambda x: tf.nn.conv1d(x, KERNEL, 1, "SAME"),
    "depthwise conv": lambda x: (
        x + tf.nn.depthwise_conv2d(x[..., None], FILTER, [1] * 4, "SAME")[..., 0]
    ),
    "average pool": lambda x: x + tf.nn.avg_pool1d(x, 2, 1, "SAME") / 2,
    "max pool": lambda x: x + tf.nn.max_pool1d(x, 2, 1, "SAME") / 2,
    "boolean_mask of tokens": lambda x: (
        x + tf.reduce_mean(tf.boolean_mask(x, [True, False, True], axis=1), 1, keepdims=True)
    ),
    "boolean_mask and segments": sum_picked_by_example,
    "pick and scatter": lambda x: scatter_picked(x, tf.sin),
    "partition and stitch": lambda x: partition_and_stitch(x, tf.sin),
    "segments of an example": lambda x: (
        x + tf.math.segment_mean(tokens(x), tf.repeat(tf.range(count(x)), LENGTH))[:, None]
    ),
    "segments of the tokens": lambda x: (
        x + swap(tf.math.unsorted_segment_sum(swap(x), [1, 1, 0], LENGTH)) / 2
    ),
    "ragged round trip": lambda x: x + back(positives(x).to_tensor(shape=[None, SIZE])),
    "ragged sum": lambda x: x - 0.3 * column(tf.reduce_sum(positives(x), 1)),
    "sparse round trip": lambda x: x + tf.sparse.to_dense(tf.sparse.from_dense(tf.nn.relu(x))),
    "cond on a constant": lambda x: tf.cond(
        tf.reduce_sum(tf.sin(VECTOR)) > 0, lambda: tf.sin(x), lambda: -x
    ),
    "while_loop": lambda x: repeat(lambda y: y + 0.3 * tf.sin(y), x),
    "map_fn": lambda x: tf.map_fn(lambda example: tf.cumsum(example, 0) * 0.7, x),
    "scan of the tokens": lambda x: swap(tf.scan(lambda total, y: total / 2 + y, swap(x))),
    "nested function": nested_sine,
    "a gradient that is halved": with_gradient(lambda upstream, x: 0.5 * upstream),
    "slope of a sum": lambda x: x * slope(tf.reduce_sum, x),
}

ALONG = {
    "batch sum": lambda x: x + 0.5 * tf.reduce_sum(x, 0),
    "batch mean": lambda x: x - 0.7 * tf.reduce_mean(x, 0, keepdims=True),
    "batch maximum": lambda x: x - 0.7 * tf.reduce_max(x, 0),
    "batch minimum by a negative axis": lambda x: x - 0.7 * tf.reduce_min(x, -3),
    "batch product": lambda x: x + tf.reduce_prod(1 + 0.3 * x, 0) - 1,
    "mean of everything": lambda x: x + 3 * tf.reduce_mean(x),
    "mean of the folded tokens": lambda x: x + 2 * tf.reduce_mean(tokens(x), 0),
    "sum by a computed axis": lambda x: x + 0.5 * tf.reduce_sum(x, tf.rank(x) - 3, keepdims=True),
    "batch variance": lambda x: x * tf.math.rsqrt(0.2 + tf.nn.moments(x, [0])[1]),
    "batch any": lambda x: x + 0.5 * number(tf.reduce_any(x > 0.3, 0)),
    "batch argmax": lambda x: x + 0.3 * number(tf.argmax(x)),
    "batch logsumexp": lambda x: x - 0.5 * tf.reduce_logsumexp(x, 0),
    "normalise everything": lambda x: 3 * tf.math.l2_normalize(x),
    "l2_loss": lambda x: x + 0.1 * tf.nn.l2_loss(x),
    "batch cumsum": lambda x: tf.cumsum(x) * 0.7,
    "batch cumsum backwards": lambda x: x + tf.cumsum(x, -3, exclusive=True, reverse=True) / 2,
    "batch cumprod": lambda x: x * tf.math.cumprod(1 + 0.4 * tf.tanh(x)),
    "cumsum of the folded tokens": lambda x: back(tf.cumsum(tokens(x))) / 2,
    "cumsum with the batch moved": lambda x: swap(tf.cumsum(swap(x), 1)) * 0.7,
    "cumsum behind a new axis": lambda x: tf.cumsum(x[None], 1)[0] * 0.7,
    "cumsum behind a stack": lambda x: tf.reduce_mean(tf.cumsum(tf.stack([x, x]), 1), 0) * 0.7,
    "cumsum behind a broadcast": lambda x: tf.cumsum(x + tf.zeros([2, 1, 1, 1]), 1)[1] * 0.7,
    "cumsum behind one_hot": lambda x: (
        x + 0.4 * tf.transpose(tf.cumsum(tf.one_hot(classes(x), WIDTH, axis=0), 1))[:, None]
    ),
    "batch softmax": lambda x: x + tf.nn.softmax(x, 0),
    "softmax with the batch last": lambda x: x + tf.transpose(tf.nn.softmax(tf.transpose(x))),
    "log_softmax of a vector": lambda x: x + 0.5 * column(tf.nn.log_softmax(x[:, 0, 0])),
    "batch reverse": lambda x: tf.reverse(x, [0]),
    "batch reverse by a stride": lambda x: x[::-1],
    "batch reverse after an ellipsis": lambda x: tf.transpose(tf.transpose(x)[..., ::-1]),
    "batch reverse_sequence": lambda x: tf.reverse_sequence(x, tf.fill([LENGTH], count(x)), 0, 1),
    "batch roll": lambda x: tf.roll(x, 1, 0),
    "roll of two axes": lambda x: tf.roll(x, [1, 1], [2, 0]),
    "roll of the folded values": lambda x: back(tf.roll(tf.reshape(x, [-1]), 5, 0)),
    "first example": lambda x: x + 0.7 * x[0],
    "last example": lambda x: x + 0.7 * x[-1],
    "first example as a batch": lambda x: x + 0.7 * x[:1],
    "first example by slice": lambda x: x + 0.7 * tf.slice(x, [0, 0, 0], [1, -1, -1]),
    "first example by gather": lambda x: x + 0.7 * tf.gather(x, tf.zeros_like(classes(x))),
    "first example by gather_nd": lambda x: (
        x + 0.7 * tf.gather_nd(x, index_pairs(tf.zeros_like(classes(x)), x))[:, None]
    ),
    "next example": lambda x: tf.concat([x[1:], x[:1]], 0),
    "previous example by pad": lambda x: x + tf.pad(x, [[1, 0], [0, 0], [0, 0]])[:-1],
    "slice of the batch's own size": lambda x: tf.concat([POSITIONS[:1], x], 0)[: count(x)],
    "split of a longer batch": lambda x: tf.split(tf.concat([x[-1:], x], 0), [-1, 1])[0],
    "tile read as repeat": lambda x: (
        x + tf.reshape(tf.tile(x, [2, 1, 1]), [-1, 2, LENGTH, WIDTH])[:, 1] / 2
    ),
    "concat read as pairs": lambda x: tf.reduce_mean(
        tf.reshape(tf.concat([x, tf.sin(2 * x)], 0), [-1, 2, LENGTH, WIDTH]), 1
    ),
    "batch sort": lambda x: tf.sort(x, 0),
    "batch top_k": lambda x: x - tf.math.top_k(x[:, 0, 0], 1).values,
    "gather by a permutation": lambda x: tf.gather(x, tf.argsort(x[:, 0, 0])),
    "gather by a shifted range": lambda x: tf.gather(x, (tf.range(count(x)) + 1) % count(x)),
    "gather by its classes": lambda x: x + tf.gather(tokens(x), classes(x))[:, None],
    "scatter to the first": lambda x: tf.tensor_scatter_nd_add(x, [[0]], POSITIONS[:1]),
    "pair neighbours": pair_neighbours,
    "reshape in place of transpose": lambda x: swap(tf.reshape(x, [LENGTH, -1, WIDTH])),
    "transpose undone by reshape": lambda x: tf.reshape(swap(x), tf.shape(x)),
    "fold inside and unfold outside": lambda x: back(tokens(swap(x)) @ MATRIX),
    "reshape to the batch last": lambda x: back(tf.transpose(tf.reshape(x, [SIZE, count(x)]))),
    "halves of the values": lambda x: back(tf.reverse(tf.reshape(x, [2, -1]), [0])),
    "x @ x^T": lambda x: x + back(tf.nn.softmax(flat(x) @ tf.transpose(flat(x)) / 4) @ flat(x)),
    "rows of x @ x^T": lambda x: (
        x + 0.3 * column(tf.reduce_sum(tf.matmul(flat(x), flat(x), transpose_b=True), 1))
    ),
    "x^T @ x": lambda x: x + 0.2 * x @ tf.matmul(tokens(x), tokens(x), transpose_a=True),
    "batched matmul over the batch": lambda x: (
        x + 0.3 * swap(swap(x) @ tf.matmul(swap(x), swap(x), adjoint_a=True))
    ),
    "matmul with ones": lambda x: x + back(tf.ones([count(x), count(x)]) @ flat(x)) / 2,
    "einsum that sums the batch": lambda x: x + 0.5 * tf.einsum("btw,btw->tw", x, x),
    "einsum of two batches": lambda x: x + 0.5 * tf.einsum("btw,ctw->btw", x, x),
    "einsum that drops an axis": lambda x: x + 0.5 * tf.einsum("btw->tw", x),
    "tensordot of the batch": lambda x: x + 0.2 * x @ tf.tensordot(x, x, [[0, 1], [0, 1]]),
    "outer difference": lambda x: x + tf.reduce_mean(tf.sin(x[:, None] - 2 * x[None]), 1),
    "vector against column": lambda x: (
        x + column(tf.reduce_max(x[:, 0, :1] - 2 * x[:, 1, 0], -1)) / 2
    ),
    "band of the batch": lambda x: x + back(tf.linalg.band_part(flat(x), 0, -1)),
    "conv along the batch": lambda x: swap(tf.nn.conv1d(swap(x), KERNEL, 1, "SAME")),
    "pool along the batch": lambda x: x + tf.nn.avg_pool2d(x[None], [2, 1], 1, "SAME")[0],
    "fused batch norm": lambda x: tf.compat.v1.nn.fused_batch_norm(
        x[:, None], VECTOR, VECTOR - 0.6, epsilon=0.1
    )[0][:, 0],
    "range of the batch": lambda x: x + 0.3 * column(tf.range(count(x))),
    "cumsum of ones": lambda x: x + 0.3 * tf.cumsum(tf.ones_like(x)),
    "constant cut to the batch": lambda x: x + tf.constant(POSITIONS)[: count(x)],
    "eye of the batch": lambda x: x + tf.eye(count(x), WIDTH)[:, None],
    "linspace of the batch": lambda x: x + column(tf.linspace(-0.5, 0.5, count(x))),
    "places from where": lambda x: x + 0.3 * column(tf.where(x[:, 0, 0] > -99)),
    "stateless noise": lambda x: x + tf.random.stateless_uniform(tf.shape(x), [1, 2], -1, 1),
    "batch size": lambda x: 3 * x / number(count(x) + 1),
    "size of everything": lambda x: x + number(tf.size(x)) / 60,
    "product of the shape": lambda x: x + number(tf.reduce_prod(tf.shape(x))) / 60,
    "batch size when moved": lambda x: x + number(tf.shape(swap(x))[1]) / 5,
    "batch size from a reversed shape": lambda x: x + number(tf.shape(x)[::-1][2]) / 5,
    "batch size by shape_n": lambda x: x + number(tf.shape_n([x, tokens(x)])[1][0]) / 15,
    "fill with the batch size": lambda x: x + number(tf.fill(tf.shape(x), count(x))) / 5,
    "sum of ones": lambda x: x + tf.reduce_sum(tf.ones([count(x)])) / 5,
    "roll by the batch size": lambda x: tf.roll(x, count(x), 2),
    "gather by the batch size": lambda x: x + tf.gather(POSITIONS, count(x)),
    "unique": class_sizes,
    "bincount": lambda x: x + 0.3 * number(tf.math.bincount(classes(x), minlength=WIDTH)),
    "segments by class": lambda x: (
        x + 0.7 * tf.gather(tf.math.unsorted_segment_sum(x, classes(x), 3), classes(x))
    ),
    "segments of two examples": lambda x: (
        x + tf.gather(tf.math.segment_max(x, tf.range(count(x)) // 2), tf.range(count(x)) // 2)
    ),
    "count of the picked": lambda x: x + number(tf.size(tf.boolean_mask(x, x > 0))) / 30,
    "sum of the picked": lambda x: x - 0.1 * tf.reduce_sum(tf.boolean_mask(x, x > 0)),
    "reverse the picked": lambda x: scatter_picked(x, lambda values: values[::-1]),
    "cumsum in a partition": lambda x: partition_and_stitch(x, tf.cumsum),
    "longest ragged row": lambda x: x + number(tf.shape(positives(x).to_tensor())[1]) / 3 - 2,
    "mean over the padding": lambda x: (
        x + 4 * column(tf.reduce_mean(tf.pad(positives(x).to_tensor(), [[0, 0], [0, 1]]), 1))
    ),
    "ragged row starts": lambda x: x + column(positives(x).row_starts()) / 20,
    "sequence_mask without a length": lambda x: (
        x + column(tf.reduce_mean(number(tf.sequence_mask(tf.argmax(flat(x), 1) + 1)), 1))
    ),
    "cond on a statistic": lambda x: tf.cond(
        tf.reduce_sum(tf.square(tf.sign(x))) > 3.5 * SIZE, lambda: tf.sin(2 * x), lambda: -x
    ),
    "cond on the batch size": lambda x: tf.cond(count(x) > 3, lambda: tf.sin(2 * x), lambda: -x),
    "mean in a branch": lambda x: tf.cond(
        tf.reduce_sum(tf.sin(VECTOR)) < 0, lambda: x, lambda: x + tf.reduce_mean(x, 0)
    ),
    "switch on the batch size": lambda x: tf.switch_case(
        count(x) % 3, [lambda: -x, lambda: tf.sin(2 * x), lambda: 0.5 * x]
    ),
    "where on the batch size": lambda x: tf.where(count(x) > 3, x, -x),
    "as many turns as examples": lambda x: repeat(lambda y: 0.9 * y + 0.1, x, count(x)),
    "mean in a loop": lambda x: repeat(lambda y: y + tf.reduce_mean(y, 0) / 2, x),
    "axes swapped in a loop": couple_on_second_turn,
    "handed on in a loop": hand_on_in_loop,
    "scan of the batch": lambda x: tf.scan(lambda total, y: total / 2 + y, x),
    "map_fn that sees the batch": lambda x: tf.map_fn(lambda y: y + tf.reduce_mean(x, 0), x),
    "map_fn of the tokens": lambda x: swap(tf.map_fn(tf.cumsum, swap(x))) * 0.7,
    "mean in a nested function": nested_mean,
    "mean two functions down": nested_twice,
    "mean in NumPy": numpy_mean,
    "stop_gradient of a mean": lambda x: x - 0.7 * tf.stop_gradient(tf.reduce_mean(x, 0)),
    "slope of a mean": lambda x: x + 20 * slope(tf.reduce_mean, x),
}

# Their values keep examples apart, so only a step that differentiates them is coupled.
ALONG_BACKWARDS = {
    "a gradient that is centred": with_gradient(lambda up, x: up - tf.reduce_mean(up, 0)),
    "a gradient that is reversed": with_gradient(lambda up, x: up[::-1]),
    "a gradient times a mean": with_gradient(lambda up, x: up * 3 * tf.reduce_mean(x, 0)),
    "a gradient that is squashed": with_gradient(lambda up, x: 0.02 * tf.tanh(100 * up)),
    "a gradient with an offset": with_gradient(lambda up, x: up + 0.02 * x),
    "a mean in the gradient alone": lambda x: (
        x + tf.reduce_mean(x, 0) - tf.stop_gradient(tf.reduce_mean(x, 0))
    ),
}


class OpLayer(keras.Layer):
    """Applies an operation, and hands the mask on."""

    def __init__(self, op):
        super().__init__()
        self.op = op
        self.supports_masking = True

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return apply(self.op, x)


class WeightLayer(OpLayer):
    """Applies an operation of the input and a trainable matrix."""

    def __init__(self, op):
        super().__init__(op)
        self.kernel = self.add_weight((WIDTH, WIDTH), "zeros", name="kernel")

    def call(self, x):
        return apply(lambda y: self.op(y, tf.convert_to_tensor(self.kernel)), x)


class MaskLayer(OpLayer):
    """Applies an operation of the input and its mask, as a `(batch, LENGTH, 1)` float."""

    def call(self, x, mask=None):
        if mask is None:
            mask = x[..., 0] > -0.3
        return apply(lambda y: self.op(y, number(mask)[..., None]), x)


class StateLayer(OpLayer):
    """Adds a weight that is not trainable, and gives it the value `op(weight, x)` in training."""

    def __init__(self, op, dtype="float32", is_read_first=True):
        super().__init__(op)
        self.is_read_first = is_read_first
        self.state = self.add_weight((WIDTH,), "zeros", dtype, trainable=False, name="state")

    def call(self, x, training=False):
        state = self.state + 0
        if training:
            self.state.assign(self.op(state, x))
        if not self.is_read_first:
            state = self.state + 0
        return tf.tanh(x + 0.1 * number(state))


class SelfAttention(OpLayer):
    def __init__(self):
        super().__init__(None)
        self.attention = keras.layers.MultiHeadAttention(1, 2)
        self.attention.build(SHAPE, SHAPE)

    def call(self, x):
        return tf.tanh(x + self.attention(x, x))


def batch_normalization(**arguments):
    # The usual epsilon would magnify rounding where a batch has a single token.
    return keras.layers.BatchNormalization(momentum=0.6, epsilon=0.1, **arguments)


APART_LAYERS = {
    "Dense": lambda: keras.layers.Dense(WIDTH, "tanh"),
    "Dense with regularizers": lambda: keras.layers.Dense(
        WIDTH, "tanh", kernel_regularizer="l2", activity_regularizer="l2"
    ),
    "EinsumDense": lambda: keras.layers.EinsumDense("btw,twv->btv", (LENGTH, WIDTH), "tanh"),
    "Conv1D": lambda: keras.layers.Conv1D(WIDTH, 2, padding="same", activation="tanh"),
    "LayerNormalization": lambda: keras.layers.LayerNormalization(epsilon=0.1),
    "PReLU": keras.layers.PReLU,
    "SimpleRNN": lambda: keras.layers.SimpleRNN(WIDTH, return_sequences=True),
    "MultiHeadAttention": SelfAttention,
    "Dropout": lambda: keras.layers.Dropout(0.3, seed=5),
    "Dropout of whole features": lambda: keras.layers.Dropout(0.3, (None, 1, WIDTH), seed=6),
    "frozen BatchNormalization": lambda: batch_normalization(trainable=False),
    "matmul with a weight": lambda: WeightLayer(lambda x, kernel: x + x @ kernel),
    "einsum with a weight": lambda: WeightLayer(lambda x, w: x + tf.einsum("btw,vw->btv", x, w)),
    "gather from a weight": lambda: WeightLayer(lambda x, w: x + tf.gather(w, classes(x))[:, None]),
    "softmax down a weight": lambda: WeightLayer(lambda x, w: x + x @ tf.nn.softmax(w, 0)),
    "a weight in a loop": lambda: WeightLayer(lambda x, w: repeat(lambda y: y + y @ w / 2, x)),
    "masked mean of an example": lambda: MaskLayer(
        lambda x, mask: x + tf.reduce_sum(x * mask, 1, True) / (1 + tf.reduce_sum(mask, 1, True))
    ),
    "a weight that counts steps": lambda: StateLayer(lambda state, x: state + 1),
}

ALONG_LAYERS = {
    "BatchNormalization": batch_normalization,
    "BatchNormalization of the tokens": lambda: batch_normalization(axis=1),
    "BatchNormalization without weights": lambda: batch_normalization(center=False, scale=False),
    "synchronized BatchNormalization": lambda: batch_normalization(synchronized=True),
    "UnitNormalization of the batch": lambda: keras.layers.UnitNormalization(axis=[0, 2]),
    "masked mean of the batch": lambda: MaskLayer(
        lambda x, mask: x + 3 * tf.reduce_sum(x * mask, [0, 1]) / (1 + tf.reduce_sum(mask))
    ),
    "count of the mask": lambda: MaskLayer(lambda x, mask: x + tf.reduce_sum(mask) / 10),
    "a weight's row by position": lambda: WeightLayer(
        lambda x, w: x + tf.gather(w, tf.range(count(x)) % WIDTH)[:, None]
    ),
    "a weight that counts examples": lambda: StateLayer(lambda state, x: state + number(count(x))),
    "an integer weight that counts": lambda: StateLayer(
        lambda state, x: state + tf.reduce_sum(tf.cast(x[:, 0] > 0, "int64"), 0), "int64"
    ),
    "a weight that sums": lambda: StateLayer(lambda state, x: state + tf.reduce_sum(x, [0, 1])),
    "a weight that keeps a maximum": lambda: StateLayer(
        lambda state, x: tf.maximum(state, tf.reduce_max(x, [0, 1]))
    ),
    "a weight that keeps the last example": lambda: StateLayer(lambda state, x: state + x[-1, 0]),
    "a moving variance": lambda: StateLayer(
        lambda state, x: state / 2 + 4 * tf.math.reduce_variance(x[:, 0], 0)
    ),
    "a moving mean that is read at once": lambda: StateLayer(
        lambda state, x: state / 2 + 9 * tf.reduce_mean(x, [0, 1]), is_read_first=False
    ),
}

OPS = {**APART, **ALONG, **ALONG_BACKWARDS}
LAYERS = {**APART_LAYERS, **ALONG_LAYERS}


def make_layer(name):
    if name in LAYERS:
        return LAYERS[name]()
    return OpLayer(OPS[name])
