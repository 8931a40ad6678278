"""The compiled loss of a model whose output is already each example's loss."""

from collections.abc import Mapping
from typing import Any

import keras


class _OutputAsLoss(keras.losses.Loss):
    def call(self, y_true: Any, y_pred: Any) -> Any:
        return y_pred


@keras.saving.register_keras_serializable("keras_sharded_emb")
class PrecomputedLoss(_OutputAsLoss):
    """Takes a model's output, such as that of `SoftmaxLoss`, for each example's loss.

    Keras then applies the sample weights and the mask, and takes the mean. It needs no `y`, and
    ignores any. Every rank must compile with the same loss.

    ```python
    model.compile("adagrad", kse.PrecomputedLoss())
    model.fit({"history": history, "target": target})
    ```

    Args:
        reduction: As for any Keras loss.
        name: The loss's name.
        dtype: As for any Keras loss.

    Shapes:
        The output is `(batch, ...)`, and the sample weights `(batch,)` or shaped alike.
    """

    def __init__(
        self,
        reduction: str | None = "sum_over_batch_size",
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, reduction=reduction, dtype=dtype)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        loss, *arguments = self.as_plain(y_pred, sample_weight)
        return loss(*arguments)

    def as_plain(self, y_pred: Any, sample_weight: Any) -> tuple[Any, Any, Any, Any]:
        """A loss with Keras's own `__call__`, which would cast `y` to floats, and its arguments."""
        if "float" not in (dtype := keras.backend.standardize_dtype(y_pred.dtype)):
            raise TypeError(
                f"PrecomputedLoss got an output of {dtype}, which is no loss. Name the output that "
                'is, as in loss={"loss": kse.PrecomputedLoss()}.'
            )
        if sample_weight is not None:
            sample_weight = keras.ops.convert_to_tensor(sample_weight)
            lacking = len(y_pred.shape) - len(sample_weight.shape)
            sample_weight = sample_weight[(..., *[None] * lacking)]
        return _OutputAsLoss(self.name, self.reduction, self.dtype), y_pred, y_pred, sample_weight


def with_dummy_targets(losses: Any, batch: Any) -> Any:
    """Keras wants a target under each output's name, also where the loss has no use for one."""
    if not (isinstance(losses, Mapping) and isinstance(batch, tuple) and len(batch) > 1):
        return batch
    x, y, *weights = batch
    names = [name for name, loss in losses.items() if isinstance(loss, PrecomputedLoss)]
    if not (names and isinstance(y, dict) and y):
        return batch
    return x, {**dict.fromkeys(names, keras.tree.flatten(y)[0]), **y}, *weights
