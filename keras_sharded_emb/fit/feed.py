"""Keeping ranks in step when their data does not divide evenly."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.fit.sources import BatchSource
from keras_sharded_emb.step import batches


class Vote(NamedTuple):
    """What a rank tells the others before a step.

    Attributes:
        examples: In its batch; None once it has run out.
        description: Of its batch, until some rank has given one.
        trace: The collectives of its step on that batch, if it has traced one.
    """

    examples: int | None
    stop: bool
    is_preempted: bool
    description: Any
    trace: str | None


class Turn(NamedTuple):
    """What the ranks agreed on before a step.

    Attributes:
        batch: This rank's, which may be empty; None when no rank has any, or the step is off.
        batch_fraction: This rank's part of the joined batch.
        stop: Whether any rank wants to stop.
        is_preempted: Whether any rank has been told to end.
        examples: The size of the joined batch.
        is_traced: Whether every rank has a trace for its batch, with the same collectives.
    """

    batch: Any
    batch_fraction: float
    stop: bool
    is_preempted: bool
    examples: int = 0
    is_traced: bool = False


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
        self.next_turn(stop=True)
        return self.empty if self._held is None else self._held

    def next_turn(
        self,
        stop: bool = False,
        is_preempted: bool = False,
        trace_for: Callable[[Any], str | None] = lambda _: None,
    ) -> Turn:
        """Votes with the other ranks. A batch that is not used, because they stop, is kept.

        `trace_for` names the trace that this rank has for a batch, if any.
        """

        def vote() -> Vote:
            if self._held is None:
                self._held = self._read()
            batch = self.empty if self._held is None else self._held
            examples = None if self._held is None else batches.count_examples(batch)
            description = (
                batches.describe(batch) if self.empty is None and batch is not None else None
            )
            trace = None if batch is None else trace_for(batch)
            return Vote(examples, bool(stop), is_preempted, description, trace)

        votes = [Vote(*told) for told in self._job.all_gather_result(self._purpose, vote)]
        self._job.count_vote()
        own = votes[self._job.rank]
        if self.empty is None and any(each.description for each in votes):
            self._adopt(own.description, [each.description for each in votes])
        stop, is_preempted = any(x.stop for x in votes), any(x.is_preempted for x in votes)
        if stop or all(each.examples is None for each in votes):
            return Turn(None, 0.0, stop, is_preempted)
        batch, self._held = self.empty if self._held is None else self._held, None
        self.taken += 1
        total = sum(each.examples or 0 for each in votes)
        fraction = (own.examples or 0) / total if total else 0.0
        is_traced = {each.trace for each in votes} == {own.trace or ""}
        return Turn(batch, fraction, False, is_preempted, total, is_traced)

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
