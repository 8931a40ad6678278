"""The compiled loss of the joined batch, from each rank's part of it."""

import contextlib
import contextvars
from typing import Any

import keras
import tensorflow as tf

from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.internals.classes import changed_copy
from keras_sharded_emb.internals.conventions import mask_of, with_mask
from keras_sharded_emb.internals.graphs import custom_gradient, in_control_flow
from keras_sharded_emb.internals.ops import has_gathered
from keras_sharded_emb.internals.patches import setting, wrapped
from keras_sharded_emb.step.global_batch import all_gather
from keras_sharded_emb.step.idle import for_any_batch
from keras_sharded_emb.text import quoted

# Keras's losses that compare a batch's examples with each other, as classes and as functions.
COUPLING = (keras.losses.Circle, keras.losses.Dice, keras.losses.Tversky)
COUPLING_FUNCTIONS = (keras.losses.circle, keras.losses.dice, keras.losses.tversky)

_is_joining = contextvars.ContextVar("is_joining", default=False)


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
        super().__init__(name=name or getattr(identifier, "__name__", type(identifier).__name__))
        self._job, self._identifier, self._position = job, identifier, position

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        with setting(_is_joining, True):
            return self._join(self._resolve(y_true, y_pred), y_true, y_pred, sample_weight)

    def _join(self, loss: Any, y_true: Any, y_pred: Any, sample_weight: Any) -> tf.Tensor:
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
        quotients = _quotients(job, loss, y_true, y_pred, sample_weight)
        parts = [tf.ensure_shape(tf.cast(part, tf.float64), ()) for part in sum(quotients, ())]
        total, divisor, *weighing = job.sum_over_ranks(parts, f"kse_loss_{self._position}")
        factor = tf.math.divide_no_nan(*weighing) if weighing else tf.ones_like(total)
        factor = tf.math.divide_no_nan(factor, divisor)
        own = parts[0] * tf.math.divide_no_nan(factor, _fraction(job, factor))
        return tf.cast(_with_gradient_of(total * factor, own), quotients[0][0].dtype)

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
            return GlobalLoss(job, loss, "own")(y_true, y_pred, sample_weight)
        return method(loss, y_true, y_pred, sample_weight)

    return wrapped(keras.losses.Loss, "__call__", call)


def _quotients(
    job: Job, loss: keras.losses.Loss, y_true: Any, y_pred: Any, sample_weight: Any
) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """This rank's part above and below the line, of the one or two quotients whose product is the
    loss. They come from copies of the loss itself, so masks and weights count as in Keras."""
    is_scalar = False

    def ones(y_true: Any, y_pred: Any) -> tf.Tensor:
        nonlocal is_scalar
        values = loss.call(y_true, y_pred)
        is_scalar = not len(values.shape)
        return with_mask(tf.ones_like(values), mask_of(values))

    def variant(reduction: str, call: Any, weights: Any) -> tf.Tensor:
        return tf.reduce_sum(
            changed_copy(loss, reduction=reduction, call=call)(y_true, y_pred, weights)
        )

    def summed(value: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return value, tf.cast(job.rank == 0, value.dtype)

    def averaged(value: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.math.multiply_no_nan(value, _fraction(job, value)), _fraction(job, value)

    if type(loss).__call__ is not keras.losses.Loss.__call__:
        value = tf.reduce_sum(loss(y_true, y_pred, sample_weight))
        return [summed(value) if loss.reduction == "sum" else averaged(value)]
    weights = sample_weight if loss.reduction == "mean_with_sample_weight" else None
    count = variant("sum", ones, weights)
    if is_scalar:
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
    return [(tf.math.multiply_no_nan(total, is_active), divisor * is_active)]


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
