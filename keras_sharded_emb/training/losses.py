"""The compiled loss of the joined batch, from each rank's part of it."""

import contextlib
import contextvars
from typing import Any

import keras
import tensorflow as tf

from keras_sharded_emb.distributed import job
from keras_sharded_emb.distributed.collectives import share, sum_over_ranks
from keras_sharded_emb.internals.graphs import custom_gradient, in_control_flow
from keras_sharded_emb.internals.patches import wrapped
from keras_sharded_emb.text import quoted
from keras_sharded_emb.training.global_batch import all_gather, has_gathered
from keras_sharded_emb.training.idle import for_any_batch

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

    Gradients are later weighed by each rank's share of the examples. This loss's own divisor may
    count tokens or weights instead, so its gradient undoes that share.
    """

    def __init__(self, identifier: Any, position: int | str) -> None:
        name = identifier if isinstance(identifier, str) else getattr(identifier, "name", None)
        super().__init__(name=name or getattr(identifier, "__name__", type(identifier).__name__))
        self._identifier, self._position = identifier, position

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        token = _is_joining.set(True)
        try:
            return self._join(self._resolve(y_true, y_pred), y_true, y_pred, sample_weight)
        finally:
            _is_joining.reset(token)

    def _join(self, loss: Any, y_true: Any, y_pred: Any, sample_weight: Any) -> tf.Tensor:
        if isinstance(loss, COUPLING) or getattr(loss, "function", None) in COUPLING_FUNCTIONS:
            return loss(
                *(x if x is None else all_gather(x) for x in (y_true, y_pred, sample_weight))
            )
        if (
            isinstance(loss, keras.losses.CTC)
            or getattr(loss, "function", None) is keras.losses.ctc
        ):
            loss = _changed(loss, call=for_any_batch(loss.call))
        if loss.reduction in (None, "none"):
            values = loss(y_true, y_pred, sample_weight)
            return _with_gradient_of(values, tf.math.divide_no_nan(values, _share(values)))
        fractions = _fractions(loss, y_true, y_pred, sample_weight)
        parts = [tf.ensure_shape(tf.cast(part, tf.float64), ()) for part in sum(fractions, ())]
        total, divisor, *weighing = sum_over_ranks(parts, f"kse_loss_{self._position}")
        factor = tf.math.divide_no_nan(*weighing) if weighing else tf.ones_like(total)
        factor = tf.math.divide_no_nan(factor, divisor)
        own = parts[0] * tf.math.divide_no_nan(factor, _share(factor))
        return tf.cast(_with_gradient_of(total * factor, own), fractions[0][0].dtype)

    def _resolve(self, y_true: Any, y_pred: Any) -> keras.losses.Loss:
        identifier = self._identifier
        if str(identifier).lower() in ("crossentropy", "ce"):
            sparse = len(y_true.shape) < len(y_pred.shape) or y_true.shape[-1] == 1
            kind = "binary" if y_pred.shape[-1] == 1 else "sparse_" * sparse + "categorical"
            identifier = f"{kind}_crossentropy"
        loss = keras.losses.get(identifier)
        return loss if isinstance(loss, keras.losses.Loss) else FunctionLoss(loss, self.name)


def global_losses(model: keras.Model, loss_weights: Any) -> keras.Model:
    """A model without layers, compiled with the global form of each of `model`'s losses.

    Keras then matches losses to outputs, weighs and tracks them just as it would have.
    """
    losses = [
        None if loss is None else GlobalLoss(loss, position)
        for position, loss in enumerate(keras.tree.flatten(model.loss))
    ]
    holder = keras.Model(name="global_losses")
    if hasattr(model, "output_names"):
        holder.output_names = model.output_names
    structure = keras.tree.pack_sequence_as(model.loss, losses)
    holder.compile(None, structure, loss_weights, jit_compile=False)
    return holder


def joining_loss_objects() -> contextlib.AbstractContextManager[None]:
    """A Keras loss that the user's own code calls takes its mean over the joined batch, too."""

    def call(method: Any, loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        # Only these divide by something other than the number of examples.
        is_sparse = isinstance(loss, keras.losses.SparseCategoricalCrossentropy)
        is_masked = getattr(y_pred, "_keras_mask", None) is not None
        is_masked |= is_sparse and loss.get_config().get("ignore_class") is not None
        is_weighed = loss.reduction == "mean_with_sample_weight" and sample_weight is not None
        is_mean = loss.reduction not in (None, "none", "sum")
        is_joined = _is_joining.get() or type(loss).__call__ is not keras.losses.Loss.__call__
        if is_mean and (is_masked or is_weighed) and not (is_joined or in_control_flow()):
            return GlobalLoss(loss, "own")(y_true, y_pred, sample_weight)
        return method(loss, y_true, y_pred, sample_weight)

    return wrapped(keras.losses.Loss, "__call__", call)


def _fractions(
    loss: keras.losses.Loss, y_true: Any, y_pred: Any, sample_weight: Any
) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """This rank's part above and below the line, of the one or two fractions whose product is the
    loss. They come from copies of the loss itself, so masks and weights count as in Keras."""
    is_scalar = False

    def ones(y_true: Any, y_pred: Any) -> tf.Tensor:
        nonlocal is_scalar
        values = loss.call(y_true, y_pred)
        is_scalar, result = not len(values.shape), tf.ones_like(values)
        if getattr(values, "_keras_mask", None) is not None:
            result._keras_mask = values._keras_mask
        return result

    def variant(reduction: str, call: Any, weights: Any) -> tf.Tensor:
        return tf.reduce_sum(
            _changed(loss, reduction=reduction, call=call)(y_true, y_pred, weights)
        )

    def summed(value: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return value, tf.cast(job.rank() == 0, value.dtype)

    def averaged(value: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.math.multiply_no_nan(value, _share(value)), _share(value)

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
    is_active = tf.sign(_share(total))
    return [(tf.math.multiply_no_nan(total, is_active), divisor * is_active)]


def _changed(loss: keras.losses.Loss, **attributes: Any) -> keras.losses.Loss:
    # copy.copy would save the loss to a Keras file and load it back.
    changed = object.__new__(type(loss))
    vars(changed).update(vars(loss), **attributes)
    return changed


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


def _share(like: tf.Tensor) -> tf.Tensor:
    return tf.cast(share(), like.dtype)


def _with_gradient_of(value: tf.Tensor, surrogate: tf.Tensor) -> tf.Tensor:
    return custom_gradient(lambda _: (tf.stop_gradient(value), lambda up: up))(surrogate)
