"""What `fit` offers a callback that saves its progress, beyond Keras's own hooks."""

from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, runtime_checkable

import keras


class Position(NamedTuple):
    """An epoch, the batches done in it, and what ordered this rank's arrays, if that is known."""

    epoch: int
    batches: int
    shuffle_seed: int | None = None


@runtime_checkable
class Resuming(Protocol):
    """`kse.Checkpoint`, as the loop sees it.

    Attributes:
        resume_position: Where to go on from. The loop reads it after `on_train_begin`.
        is_preempted: Whether this rank has been told to end. The loop reads it for each vote.
    """

    resume_position: Position | None
    is_preempted: bool

    def watching_for_preemption(self) -> AbstractContextManager[None]:
        """Surrounds the training, however that ends."""

    def on_preemption(self) -> None:
        """Runs on every rank, between steps, once any of them is preempted."""

    def on_weights_replaced(self) -> None:
        """The weights change after the last step, to the best or the averaged ones."""


def resuming(callbacks: keras.callbacks.CallbackList) -> list[Resuming]:
    return [callback for callback in callbacks.callbacks if isinstance(callback, Resuming)]
