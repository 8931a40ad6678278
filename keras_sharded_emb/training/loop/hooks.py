"""What `fit` offers a callback that saves its progress, beyond Keras's own hooks."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, runtime_checkable

import keras


class Position(NamedTuple):
    """An epoch, the batches done in it, and what each rank's `Progress.capture` gave.

    A save of the first release has no `states`, and only each rank's `shuffle_seeds`.
    """

    epoch: int
    batches: int
    states: list[dict[str, Any]]
    shuffle_seeds: list[int]


class Progress(Protocol):
    """A running `fit`, as such a callback sees it."""

    callbacks: keras.callbacks.CallbackList

    def capture(self) -> dict[str, Any]:
        """All that this rank needs, besides the model, to go on from here. It is JSON."""

    def callback_states(self) -> Any:
        """The part of that which the callbacks can change."""


@runtime_checkable
class Attentive(Protocol):
    """A callback that acts on all ranks when one of them sees a need, at no cost until then."""

    def needs_attention(self) -> bool:
        """Whether this rank has news, such as a preemption. The loop asks for each vote."""

    def on_attention(self) -> None:
        """Runs on every rank, between steps, once any such callback has news on any rank."""


@runtime_checkable
class Resuming(Attentive, Protocol):
    """`kse.Checkpoint`, as the loop sees it.

    Attributes:
        resume_position: Where to go on from. The loop reads it after `on_train_begin`.
    """

    resume_position: Position | None

    def attach(self, progress: Progress) -> bool:
        """Comes before `on_train_begin`. Returns whether there seems to be a save to resume."""

    def put_back(self) -> None:
        """Undoes what other callbacks have done to the model since it was restored."""

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the training, however that ends."""

    def after_callbacks(self) -> None:
        """Every callback has been told that a batch or an epoch has ended."""

    def on_cut_short(self) -> None:
        """A callback has stopped the training in the middle of an epoch."""

    def on_weights_replaced(self) -> None:
        """The weights change after the last step, to the best or the averaged ones."""


def resuming(callbacks: keras.callbacks.CallbackList) -> list[Resuming]:
    return [callback for callback in callbacks.callbacks if isinstance(callback, Resuming)]


def attentive(callbacks: keras.callbacks.CallbackList) -> list[Attentive]:
    return [callback for callback in callbacks.callbacks if isinstance(callback, Attentive)]


@contextlib.contextmanager
def ending(watchers: list[Resuming]) -> Iterator[None]:
    """Surrounds the callbacks' hooks for the end of a batch or an epoch."""
    try:
        yield
    except Exception:
        # The other ranks may have had no error, and then wait in this call.
        with contextlib.suppress(Exception):
            for watcher in watchers:
                watcher.after_callbacks()
        raise
    for watcher in watchers:
        watcher.after_callbacks()
