"""The forms that a loss, a metric or a step's treatment of its gradients can take.

As in the catalogue, `APART_*` keep examples apart up to a mean or a metric's sum, and `ALONG_*` do
not. `errors` is always a `(batch, LENGTH, WIDTH)` tensor of squares.
"""

import horovod.tensorflow as hvd
import keras
import tensorflow as tf
from ranks.cases.random_steps.ops import VECTOR, count, flat, number, swap, tokens

mean = tf.reduce_mean
total = tf.reduce_sum


def by_example(errors):
    return mean(errors, [1, 2])


def large(errors):
    return number(errors > 0.2)


def keras_loss(errors, reduction, is_weighted=False):
    weights = None
    if is_weighted:
        weights = 0.2 + large(errors)[..., 0]
    loss = keras.losses.LogCosh(reduction=reduction)
    return loss(-tf.ones_like(errors), errors, sample_weight=weights)


def in_batch_negatives(errors):
    logits = tf.matmul(errors[:, 0], errors[:, 1], transpose_b=True) / 2
    return mean(tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(count(errors)), logits))


# From the errors to one number.
APART_REDUCTIONS = {
    "mean": mean,
    "mean by keras.ops": keras.ops.mean,
    "mean of sums": lambda errors: mean(total(errors, -1)) / 4,
    "mean of roots": lambda errors: mean(tf.sqrt(0.5 + by_example(errors))),
    "mean of folded tokens": lambda errors: mean(tokens(errors)),
    "mean with the batch second": lambda errors: mean(mean(swap(errors), 1)),
    "sum of batch means": lambda errors: total(mean(errors, 0) * VECTOR) / 8,
    "two means and a constant": lambda errors: 0.7 * mean(errors) - mean(errors[:, 0]) / 4 + 1,
    "sum over the batch size": lambda errors: total(by_example(errors)) / number(count(errors)),
    "a Keras loss": lambda errors: keras_loss(errors, "sum_over_batch_size"),
    "a weighted Keras loss": lambda errors: keras_loss(errors, "mean_with_sample_weight", True),
}
ALONG_REDUCTIONS = {
    "sum": lambda errors: total(errors / 30),
    "half a sum": lambda errors: 0.5 * total(by_example(errors)),
    "mean of batch sums": lambda errors: mean(total(errors, 0)) / 2,
    "a Keras loss that sums": lambda errors: keras_loss(errors, "sum") / 8,
    "mean plus a sum": lambda errors: mean(errors) + total(errors[:, 0, 0]) / 5,
    "mean times the batch size": lambda errors: mean(errors) * number(count(errors)) / 3,
    "mean over the batch size": lambda errors: 3 * mean(errors) / number(count(errors)),
    "sum over one more": lambda errors: total(by_example(errors)) / number(count(errors) + 1),
    "sum over the size squared": lambda errors: total(errors) / number(count(errors) ** 2) / 4,
    "sum over a mask's sum": lambda e: total(e * large(e)) / (0.01 + total(large(e))),
    "ratio of means": lambda errors: mean(errors[:, 0]) / (0.3 + mean(errors[:, 1])),
    "mean of the picked": lambda e: mean(tf.boolean_mask(e, e >= mean(e, [1, 2], True) / 2)),
    "mean of the first two": lambda errors: mean(errors[:2]),
    "mean of every other": lambda errors: mean(errors[::2]),
    "mean with a padded example": lambda errors: mean(tf.pad(flat(errors), [[0, 1], [0, 0]])),
    "maximum": lambda errors: tf.reduce_max(by_example(errors)),
    "maximum of batch means": lambda errors: tf.reduce_max(mean(errors, 0)) / 2,
    "logsumexp": lambda errors: tf.reduce_logsumexp(by_example(errors)),
    "root of a sum": lambda errors: tf.sqrt(0.1 + total(errors)) / 3,
    "roots of batch means": lambda errors: mean(tf.sqrt(0.1 + mean(errors, 0))),
    "square of a mean": lambda errors: tf.square(mean(errors[:, 0, 0])) / 2,
    "logarithm of a mean": lambda errors: tf.math.log(0.3 + mean(errors[:, 0])),
    "product of means": lambda errors: mean(errors[:, 0, 0]) * mean(errors[:, 1, 1]),
    "mean over its own value": lambda e: mean(e) / tf.stop_gradient(0.3 + mean(e[:, 0, 0])),
    "variance": lambda errors: mean(tf.math.reduce_variance(tf.sqrt(0.1 + errors), 0)) * 3,
    "in-batch negatives": in_batch_negatives,
}
# One process has nothing to exchange, so its reference for these is the plain mean.
HOROVOD_REDUCTIONS = {
    "hvd.allgather": lambda errors: mean(hvd.allgather(errors)),
    "hvd.allreduce": lambda errors: hvd.allreduce(mean(errors)),
}
REDUCTIONS = {**APART_REDUCTIONS, **ALONG_REDUCTIONS, **HOROVOD_REDUCTIONS}

KERAS_LOSSES = ("MeanSquaredError", "Huber", "LogCosh", "MeanAbsoluteError")
KERAS_REDUCTIONS = ("sum_over_batch_size", "mean", "mean_with_sample_weight", "sum")


class OwnLoss(keras.losses.Loss):
    def __init__(self, function, reduction):
        super().__init__(reduction=reduction)
        self.function = function

    def call(self, y_true, y_pred):
        return self.function(y_true, y_pred)


class OwnMetric(keras.metrics.Metric):
    """Keeps one number, which `update(variable, errors)` changes."""

    def __init__(self, update, errors_of):
        super().__init__(name="own")
        self.update = update
        self.errors_of = errors_of
        self.kept = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.update(self.kept, self.errors_of(y_true, y_pred))

    def result(self):
        return tf.sqrt(1 + tf.square(self.kept))


def own_metric(update):
    return lambda errors_of: OwnMetric(update, errors_of)


def fed_metric(kind, reduce):
    """Makes a subclass of `Mean` or `Sum` that is given `reduce(errors)`."""

    def make(errors_of):
        class Fed(kind):
            def update_state(self, y_true, y_pred, sample_weight=None):
                super().update_state(reduce(errors_of(y_true, y_pred)))

        return Fed(name="fed")

    return make


def function_metric(reduce):
    def make(errors_of):
        def measured(y_true, y_pred):
            return reduce(errors_of(y_true, y_pred))

        return measured

    return make


# From a function of the targets and the predictions, which gives the errors, to a metric.
APART_METRICS = {
    "a function of each token": function_metric(lambda errors: mean(errors, -1)),
    "Mean of the examples": fed_metric(keras.metrics.Mean, by_example),
    "Mean of a mean": fed_metric(keras.metrics.Mean, mean),
    "Sum of the examples": fed_metric(keras.metrics.Sum, by_example),
    "adds a sum": own_metric(lambda kept, errors: kept.assign_add(total(errors))),
    "subtracts a sum": own_metric(lambda kept, errors: kept.assign_sub(total(large(errors)))),
    "assigns itself plus a sum": own_metric(lambda kept, e: kept.assign(kept + total(e))),
    "counts examples": own_metric(lambda kept, errors: kept.assign_add(number(count(errors)))),
}
ALONG_METRICS = {
    "a function of the batch": function_metric(tf.reduce_max),
    "Mean of a sum": fed_metric(keras.metrics.Mean, total),
    "Mean of a maximum": fed_metric(keras.metrics.Mean, tf.reduce_max),
    "Mean of batch sums": fed_metric(keras.metrics.Mean, lambda errors: total(errors, 0)),
    "Sum of a mean": fed_metric(keras.metrics.Sum, mean),
    "keeps a maximum": own_metric(lambda kept, e: kept.assign(tf.maximum(kept, tf.reduce_max(e)))),
    "keeps the latest sum": own_metric(lambda kept, errors: kept.assign(total(errors))),
    "keeps the latest mean": own_metric(lambda kept, errors: kept.assign(mean(errors))),
    "keeps the last example": own_metric(lambda kept, errors: kept.assign(total(errors[-1]))),
    "counts steps": own_metric(lambda kept, errors: kept.assign_add(1.0)),
    "adds a mean": own_metric(lambda kept, errors: kept.assign_add(mean(errors))),
    "adds a sum and one": own_metric(lambda kept, errors: kept.assign_add(total(errors) + 1)),
    "adds a sum's square": own_metric(lambda kept, errors: kept.assign_add(total(errors) ** 2)),
    "adds a maximum": own_metric(lambda kept, errors: kept.assign_add(tf.reduce_max(errors))),
    "decays and adds": own_metric(lambda kept, errors: kept.assign(kept / 2 + total(errors))),
    "adds a sum less itself": own_metric(lambda kept, e: kept.assign_add(total(e) - kept / 2)),
}
METRICS = {**APART_METRICS, **ALONG_METRICS}


def each(change):
    """Treats every dense gradient alone, with `change(gradient, weight, errors)`."""

    def treat(gradients, weights, errors):
        return [change(*pair, errors) for pair in zip(gradients, weights, strict=True)]

    return treat


# From the dense weights' gradients, those weights and the errors, to new gradients.
APART_GRADIENTS = {
    "as they are": each(lambda gradient, weight, errors: gradient),
    "scaled": each(lambda gradient, weight, errors: 0.5 * gradient),
    "with decay": each(lambda gradient, weight, errors: gradient + 0.1 * weight),
    "times the weight": each(lambda gradient, weight, errors: gradient * tf.cos(weight)),
}
ALONG_GRADIENTS = {
    "clipped by value": each(lambda gradient, *_: tf.clip_by_value(gradient, -0.03, 0.03)),
    "squashed": each(lambda gradient, *_: 0.1 * tf.tanh(20 * gradient)),
    "each clipped by norm": each(lambda gradient, *_: tf.clip_by_norm(gradient, 0.05)),
    "clipped by the dense norm": lambda gradients, *_: tf.clip_by_global_norm(gradients, 0.1)[0],
    "over the batch size": each(lambda gradient, _, errors: 3 * gradient / number(count(errors))),
    "times a mean": each(lambda gradient, _, errors: gradient * mean(errors[:, 0, 0])),
}
GRADIENTS = {**APART_GRADIENTS, **ALONG_GRADIENTS}
# These include the table's gradient, so the model applies them itself.
NORMS_OF_ALL = ("clipped by the norm of all", "the norm of all is logged")

# What the tape of a step differentiates, where that is not the loss that it reports.
ALONG_TARGETS = {
    "a vector of losses": lambda loss, errors: (loss + by_example(errors)) / 3,
    "the loss squared": lambda loss, errors: tf.square(loss + mean(errors[:, 0, 0])) / 4,
}
