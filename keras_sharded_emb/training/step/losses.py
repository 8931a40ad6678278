"""The compiled loss of the joined batch, from each rank's part of it."""

import contextlib
import contextvars
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.internals.classes import changed_copy
from keras_sharded_emb.internals.conventions import mask_of, with_mask
from keras_sharded_emb.internals.graphs import custom_gradient, in_control_flow
from keras_sharded_emb.internals.members import output_loss_trackers
from keras_sharded_emb.internals.ops import has_gathered
from keras_sharded_emb.internals.patches import setting, wrapped
from keras_sharded_emb.lookup import opening
from keras_sharded_emb.text import quoted
from keras_sharded_emb.training.step.global_batch import all_gather
from keras_sharded_emb.training.step.idle import for_any_batch
from keras_sharded_emb.training.step.loss_shapes import shape_of_values
from keras_sharded_emb.training.step.precomputed import PrecomputedLoss

# Keras's losses that compare a batch's examples with each other, as classes and as functions.
COUPLING = (keras.losses.Circle, keras.losses.Dice, keras.losses.Tversky)
COUPLING_FUNCTIONS = (keras.losses.circle, keras.losses.dice, keras.losses.tversky)

_is_joining = contextvars.ContextVar("is_joining", default=False)
_is_only_averaged = contextvars.ContextVar("is_only_averaged", default=False)
# Stands in for `GlobalLoss.__call__` while the losses of several outputs are joined together.
_together: contextvars.ContextVar[Callable[..., tf.Tensor] | None]
_together = contextvars.ContextVar("together", default=None)


class Quotient(NamedTuple):
    """This rank's part above and below the line. `divisor` is the sum of all ranks' `below`, if
    that takes no collective."""

    above: tf.Tensor
    below: tf.Tensor
    divisor: Any = None


class Unfinished(NamedTuple):
    """A loss that waits for the sums of `parts` over the ranks."""

    parts: list[tf.Tensor]
    finish: Callable[..., tf.Tensor]


class FunctionLoss(keras.losses.Loss):
    def __init__(self, function: Any, name: str) -> None:
        super().__init__(name=name)
        self.function = function

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return self.function(*_same_rank(y_true, y_pred))


class GlobalLoss(keras.losses.Loss):
    """Has the joined batch's value on every rank.

    Gradients are later weighed by each rank's batch fraction. This loss's own divisor may count
    tokens or weights instead, so its gradient undoes that fraction.
    """

    def __init__(self, job: Job, identifier: Any, position: int | str) -> None:
        name = identifier if isinstance(identifier, str) else getattr(identifier, "name", None)
        # It becomes a TensorFlow scope, which "<lambda>" cannot be.
        own_name = getattr(identifier, "__name__", type(identifier).__name__).strip("<>")
        super().__init__(name=name or own_name)
        self._job, self._identifier, self._position = job, identifier, position

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        if (together := _together.get()) is not None:
            return together(functools.partial(self._start, y_true, y_pred, sample_weight))
        parts, finish = self._start(y_true, y_pred, sample_weight)
        return finish(*self._job.sum_over_ranks(parts, f"kse_loss_{self._position}"))

    def _start(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Unfinished:
        with setting(_is_joining, True):
            loss = self._resolve(y_true, y_pred)
            if isinstance(loss, PrecomputedLoss):
                loss, y_true, y_pred, sample_weight = loss.as_plain(y_pred, sample_weight)
            value = self._join(loss, y_true, y_pred, sample_weight)
        return value if isinstance(value, Unfinished) else Unfinished([], lambda: value)

    def _join(self, loss: Any, y_true: Any, y_pred: Any, sample_weight: Any) -> Any:
        job, function = self._job, loss.function if isinstance(loss, FunctionLoss) else None
        if isinstance(loss, COUPLING) or function in COUPLING_FUNCTIONS:
            return loss(
                *(x if x is None else all_gather(x) for x in (y_true, y_pred, sample_weight))
            )
        if isinstance(loss, keras.losses.CTC) or function is keras.losses.ctc:
            loss = changed_copy(loss, call=for_any_batch(loss.call))
        if loss.reduction in (None, "none"):
            values = loss(y_true, y_pred, sample_weight)
            return _with_gradient_of(values, tf.math.divide_no_nan(values, _fraction(job, values)))
        first, *others = _quotients(job, loss, y_true, y_pred, sample_weight)
        if _is_only_averaged.get() and first.divisor is not None and not others:
            share = tf.cast(first.divisor, first.above.dtype) * _fraction(job, first.above)
            return tf.math.divide_no_nan(first.above, share)
        parts = [part for each in (first, *others) for part in (each.above, each.below)]
        parts = [tf.ensure_shape(tf.cast(part, tf.float64), ()) for part in parts]

        def finish(total: tf.Tensor, divisor: tf.Tensor, *weighing: tf.Tensor) -> tf.Tensor:
            factor = tf.math.divide_no_nan(*weighing) if weighing else tf.ones_like(total)
            factor = tf.math.divide_no_nan(factor, divisor)
            own = parts[0] * tf.math.divide_no_nan(factor, _fraction(job, factor))
            return tf.cast(_with_gradient_of(total * factor, own), first.above.dtype)

        return Unfinished(parts, finish)

    def _resolve(self, y_true: Any, y_pred: Any) -> keras.losses.Loss:
        identifier = self._identifier
        if str(identifier).lower() in ("crossentropy", "ce"):
            sparse = len(y_true.shape) < len(y_pred.shape) or y_true.shape[-1] == 1
            kind = "binary" if y_pred.shape[-1] == 1 else "sparse_" * sparse + "categorical"
            identifier = f"{kind}_crossentropy"
        loss = keras.losses.get(identifier)
        return loss if isinstance(loss, keras.losses.Loss) else FunctionLoss(loss, self.name)


def global_losses(job: Job, model: keras.Model, loss_weights: Any) -> keras.Model:
    """A model without layers, compiled with the global form of each of `model`'s losses.

    Keras then matches losses to outputs, weighs and tracks them just as it would have.
    """
    losses = [
        None if loss is None else GlobalLoss(job, loss, position)
        for position, loss in enumerate(keras.tree.flatten(model.loss))
    ]
    holder = keras.Model(name="global_losses")
    if hasattr(model, "output_names"):
        holder.output_names = model.output_names
    structure = keras.tree.pack_sequence_as(model.loss, losses)
    holder.compile(None, structure, loss_weights, jit_compile=False)
    return holder


def compute_together(job: Job, holder: keras.Model, *arguments: Any) -> Any:
    """`holder.compute_loss`, with at most one allreduce for all outputs.

    Keras asks for one output's loss after another, so it is called twice: to start them all, and
    to weigh and track them.
    """
    if sum(loss is not None for loss in keras.tree.flatten(holder.loss)) < 2:
        return holder.compute_loss(*arguments)
    started: list[Unfinished] = []

    def start(work: Callable[[], Unfinished]) -> tf.Tensor:
        with setting(_together, None):
            started.append(work())
        return tf.zeros(())

    def track(update: Any, metric: Any, *args: Any, **kwargs: Any) -> None:
        if not any(metric is tracker for tracker in output_loss_trackers(holder)):
            update(metric, *args, **kwargs)

    with setting(_together, start), wrapped(keras.metrics.Mean, "update_state", track):
        holder.compute_loss(*arguments)
    sums = iter(job.sum_over_ranks([x for each in started for x in each.parts], "kse_losses"))
    values = iter([finish(*(next(sums) for _ in parts)) for parts, finish in started])
    with setting(_together, lambda _: next(values)):
        return holder.compute_loss(*arguments)


def only_averaged() -> contextlib.AbstractContextManager[None]:
    """For Keras's own steps, which only differentiate a loss and average it by example. A rank's
    value may then be its own, as long as that average is the joined batch's."""
    return setting(_is_only_averaged, True)


def joining_loss_objects(job: Job) -> contextlib.AbstractContextManager[None]:
    """A Keras loss that the user's own code calls takes its mean over the joined batch, too."""

    def call(method: Any, loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        # Only these divide by something other than the number of examples.
        is_sparse = isinstance(loss, keras.losses.SparseCategoricalCrossentropy)
        is_masked = mask_of(y_pred) is not None
        is_masked |= is_sparse and loss.get_config().get("ignore_class") is not None
        is_weighed = loss.reduction == "mean_with_sample_weight" and sample_weight is not None
        is_mean = loss.reduction not in (None, "none", "sum")
        is_joined = _is_joining.get() or type(loss).__call__ is not keras.losses.Loss.__call__
        if is_mean and (is_masked or is_weighed) and not (is_joined or in_control_flow()):
            with setting(_is_only_averaged, False):
                return GlobalLoss(job, loss, "own")(y_true, y_pred, sample_weight)
        return method(loss, y_true, y_pred, sample_weight)

    return wrapped(keras.losses.Loss, "__call__", call)


def _quotients(
    job: Job, loss: keras.losses.Loss, y_true: Any, y_pred: Any, sample_weight: Any
) -> list[Quotient]:
    """The one or two whose product is the loss. They come from copies of the loss itself, so masks
    and weights count as in Keras."""
    seen: list[Any] = []

    def ones(y_true: Any, y_pred: Any) -> tf.Tensor:
        seen[:] = y_true, y_pred, (values := loss.call(y_true, y_pred))
        return with_mask(tf.ones_like(values), mask_of(values))

    def variant(reduction: str, call: Any, weights: Any) -> tf.Tensor:
        return tf.reduce_sum(
            changed_copy(loss, reduction=reduction, call=call)(y_true, y_pred, weights)
        )

    def summed(value: tf.Tensor) -> Quotient:
        return Quotient(value, tf.cast(job.rank == 0, value.dtype), 1.0)

    def averaged(value: tf.Tensor) -> Quotient:
        fraction = _fraction(job, value)
        return Quotient(tf.math.multiply_no_nan(value, fraction), fraction, 1.0)

    if type(loss).__call__ is not keras.losses.Loss.__call__:
        value = tf.reduce_sum(loss(y_true, y_pred, sample_weight))
        return [summed(value) if loss.reduction == "sum" else averaged(value)]
    weights = sample_weight if loss.reduction == "mean_with_sample_weight" else None
    count = variant("sum", ones, weights)
    if not len(seen[-1].shape):
        # The function has averaged over the batch itself, and Keras then weighs that one number.
        mean = averaged(variant("sum", loss.call, None))
        if sample_weight is None or weights is not None:
            return [mean]
        weighing = variant(loss.reduction, ones, sample_weight)
        return [mean, summed(weighing) if loss.reduction == "sum" else averaged(weighing)]
    total = variant("sum", loss.call, sample_weight)
    if loss.reduction == "sum":
        if has_gathered(total):
            raise ValueError(
                f'The loss {quoted(loss.name)} has reduction="sum" and uses kse.all_gather, so '
                "each rank could count every example. Take a mean, or sum it in compute_loss."
            )
        return [summed(total)]
    divisor = tf.math.divide_no_nan(count, variant(loss.reduction, ones, weights))
    # A rank without examples may still have gathered ones, but it has no gradient to give.
    is_active = tf.sign(_fraction(job, total))
    quotient = Quotient(tf.math.multiply_no_nan(total, is_active), divisor * is_active)
    early = opening.current.get() if _is_only_averaged.get() else None
    if early is None or (shape := shape_of_values(loss.call, *seen)) is None:
        return [quotient]

    def ones_of_targets(*_: Any) -> tf.Tensor:
        return with_mask(tf.ones(shape, seen[-1].dtype), mask_of(seen[-1]))

    count = variant("sum", ones_of_targets, weights)
    divisor = tf.math.divide_no_nan(count, variant(loss.reduction, ones_of_targets, weights))
    return [quotient._replace(divisor=early.sum_over_ranks(divisor))]


def _same_rank(y_true: Any, y_pred: Any) -> tuple[Any, Any]:
    """Keras lets a loss function's arguments differ by a last axis of 1."""
    if keras.tree.is_nested(y_true) or keras.tree.is_nested(y_pred):
        return y_true, y_pred
    pair = [y_true, y_pred]
    for longer, shorter in ((0, 1), (1, 0)):
        rank = len(pair[shorter].shape)
        if len(pair[longer].shape) == rank + 1 and pair[longer].shape[-1] == 1:
            if rank == 1:
                pair[shorter] = tf.expand_dims(pair[shorter], -1)
            else:
                pair[longer] = tf.squeeze(pair[longer], -1)
    return pair[0], pair[1]


def _fraction(job: Job, like: tf.Tensor) -> tf.Tensor:
    return tf.cast(job.batch_fraction, like.dtype)


def _with_gradient_of(value: tf.Tensor, surrogate: tf.Tensor) -> tf.Tensor:
    return custom_gradient(lambda _: (tf.stop_gradient(value), lambda up: up))(surrogate)
