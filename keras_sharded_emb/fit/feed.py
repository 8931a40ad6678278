"""Keeping ranks in step when their data does not divide evenly."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.fit.sources import BatchSource
from keras_sharded_emb.lookup.opening import Opened
from keras_sharded_emb.step import batches
from keras_sharded_emb.step.function import Ready

MakeReady = Callable[[Any], Ready | None]


class Wishes(NamedTuple):
    """A rank's say in what follows. `may_overlap` offers to take the next vote during this step."""

    stop: bool = False
    is_preempted: bool = False
    may_overlap: bool = False


class Vote(NamedTuple):
    """What a rank tells the others before a step, beside its messages of the step's opening.

    Attributes:
        examples: In its batch; None once it has run out.
        description: Of its batch, until some rank has given one.
        trace: The collectives of its step on that batch, if it has traced one.
        numbers: Those of the opening.
    """

    examples: int | None
    description: Any
    trace: str | None
    numbers: list[float]
    stop: bool
    is_preempted: bool
    may_overlap: bool


class Turn(NamedTuple):
    """What the ranks agreed on before a step.

    Attributes:
        batch: This rank's, which may be empty; None when no rank has any, or the step is off.
        batch_fraction: This rank's part of the joined batch.
        wishes: Whether any rank wants to stop or has been told to end, and all may overlap.
        examples: The size of the joined batch.
        ready: None unless every rank has a trace for its batch, with the same collectives.
    """

    batch: Any
    batch_fraction: float
    wishes: Wishes
    examples: int = 0
    ready: Ready | None = None


class Feed:
    """One rank's batches, padded with empty ones until every rank has run out.

    Attributes:
        empty: A batch without examples, once any rank has had a batch.
        length: The batches in the longest rank's pass, if known.
    """

    def __init__(
        self, job: Job, purpose: str, source: BatchSource, class_weight: Any, length: int | None
    ) -> None:
        self._job, self._purpose, self.length = job, purpose, length
        self.source, self._class_weight = source, class_weight
        self._iterator: Iterator[Any] | None = None
        self._held: Any = None
        self.empty: Any = None
        self.taken = 0

    @property
    def is_open(self) -> bool:
        return self._iterator is not None

    def open(self, epoch: int, skip: int = 0) -> None:
        def batches_of_pass() -> Iterator[Any]:
            yield from itertools.islice(self.source.batches(epoch), skip, None)

        # Lazy, so that a pipeline that fails to start fails inside `next_turn`.
        self._iterator, self._held, self.taken = batches_of_pass(), None, skip

    def resume(self, epoch: int, done: int, steps: int | None) -> None:
        """Opens the pass after `done` batches of an epoch. Epochs of `steps` share one pass."""
        if steps is not None:
            done += steps * (epoch % math.ceil(self.length / steps) if self.length else epoch)
        self.open(epoch, done)

    def close(self) -> None:
        self._iterator = None

    def peek(self) -> Any:
        """The next step's batch, which stays to be taken. It is collective."""
        self.next_turn(Wishes(stop=True), lambda _: None)
        return self._next_batch()

    def next_turn(self, wishes: Wishes, make_ready: MakeReady) -> Turn:
        """Votes with the other ranks. A batch that is not used, because they stop, is kept."""
        ready = None

        def vote() -> tuple[Vote, list[memoryview]]:
            nonlocal ready
            if self._held is None:
                self._held = self._read()
            batch = self._next_batch()
            examples = None if self._held is None else batches.count_examples(batch)
            is_first = self.empty is None and batch is not None
            ready = None if batch is None or wishes.stop else make_ready(batch)
            return _ballot(examples, batches.describe(batch) if is_first else None, ready, wishes)

        told, messages = self._job.all_gather_and_send(self._purpose, vote)
        votes = [Vote(*each) for each in told]
        own = votes[self._job.rank]
        if self.empty is None and any(each.description for each in votes):
            self._adopt(own.description, [each.description for each in votes])
        agreed = Wishes(
            any(each.stop for each in votes),
            any(each.is_preempted for each in votes),
            all(each.may_overlap for each in votes),
        )
        if agreed.stop or all(each.examples is None for each in votes):
            return Turn(None, 0.0, agreed)
        batch, self._held = self._next_batch(), None
        self.taken += 1
        total = sum(each.examples or 0 for each in votes)
        fraction = (own.examples or 0) / total if total else 0.0
        return Turn(batch, fraction, agreed, total, _arrived(ready, votes, messages))

    def _next_batch(self) -> Any:
        return self.empty if self._held is None else self._held

    def _read(self) -> Any:
        assert self._iterator is not None
        batch = batches.to_tensors(next(self._iterator, None))
        if batch is None or not self._class_weight:
            return batch
        return batches.with_class_weights(batch, self._class_weight)

    def _adopt(self, own: Any, descriptions: list[Any]) -> None:
        known = [(rank, other) for rank, other in enumerate(descriptions) if other is not None]
        first_rank, first = known[0]
        for rank, other in known:
            if batches.outline(other) != batches.outline(first):
                raise ValueError(
                    f"Rank {first_rank} has batches of {batches.outline(first)}, but rank {rank} "
                    f"has {batches.outline(other)}. Give every rank the same kind of batch."
                )
        self.empty = batches.empty_batch(own or first)


def send_opening(job: Job, purpose: str, batch: Any, make_ready: MakeReady) -> Ready | None:
    """For a batch that some rank had no valid trace for when they voted."""
    ready = None

    def vote() -> tuple[Vote, list[memoryview]]:
        nonlocal ready
        ready = make_ready(batch)
        return _ballot(None, None, ready, Wishes())

    told, messages = job.all_gather_and_send(purpose, vote)
    return _arrived(ready, [Vote(*each) for each in told], messages)


def _ballot(
    examples: int | None, description: Any, ready: Ready | None, wishes: Wishes
) -> tuple[Vote, list[memoryview]]:
    if ready is None:
        return Vote(examples, description, None, [], *wishes), []
    # The step's own Python code could ask to stop, or change the data.
    wishes = wishes._replace(may_overlap=wishes.may_overlap and not ready.trace.calls_python)
    vote = Vote(examples, description, ready.trace.collectives, ready.opened.numbers, *wishes)
    return vote, ready.opened.messages


def _arrived(ready: Ready | None, votes: list[Vote], messages: list[memoryview]) -> Ready | None:
    if ready is None or any(each.trace != ready.trace.collectives for each in votes):
        return None
    sums = [sum(column) for column in zip(*(each.numbers for each in votes), strict=True)]
    return ready._replace(opened=Opened(messages, sums, ready.opened.kept))
