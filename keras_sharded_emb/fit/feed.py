"""Keeping ranks in step when their data does not divide evenly."""

import collections
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.fit.sources import BatchSource
from keras_sharded_emb.fit.votes import Ballot, Offer, Wishes, take_vote
from keras_sharded_emb.step import batches
from keras_sharded_emb.step.function import Ready


class Turn(NamedTuple):
    """One step, as the ranks agreed on it.

    Attributes:
        batch: This rank's, which may be empty.
        batch_fraction: This rank's part of the joined batch.
        examples: The size of the joined batch.
        ready: See `Tally.ready`.
    """

    batch: Any
    batch_fraction: float
    examples: int
    ready: Ready | None


class Round(NamedTuple):
    """The steps of one vote: fewer than were asked for if no rank has more, or the ranks stop."""

    wishes: Wishes
    turns: list[Turn]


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
        self._held: collections.deque[Any] = collections.deque()
        self.empty: Any = None
        self.taken = 0

    @property
    def is_open(self) -> bool:
        return self._iterator is not None

    def open(self, epoch: int, skip: int = 0) -> None:
        def batches_of_pass() -> Iterator[Any]:
            yield from itertools.islice(self.source.batches(epoch), skip, None)

        # Lazy, so that a pipeline that fails to start fails inside `next_round`.
        self._iterator, self.taken = batches_of_pass(), skip
        self._held.clear()

    def resume(self, epoch: int, done: int, steps: int | None) -> None:
        """Opens the pass after `done` batches of an epoch. Epochs of `steps` share one pass."""
        if steps is not None:
            done += steps * (epoch % math.ceil(self.length / steps) if self.length else epoch)
        self.open(epoch, done)

    def close(self) -> None:
        self._iterator = None

    def peek(self) -> Any:
        """The next step's batch, which stays to be taken. It is collective."""
        self.next_round(1, Wishes(stop=True), lambda _: None)
        return self._held[0] if self._held else self.empty

    def next_round(
        self, steps: int, wishes: Wishes, make_ready: Callable[[Any], Ready | None]
    ) -> Round:
        """Votes with the other ranks. Batches that are not used, because they stop, are kept."""

        def offer(batch: Any, is_own: bool) -> Offer:
            examples = batches.count_examples(batch) if is_own else None
            return Offer(examples, None if batch is None or wishes.stop else make_ready(batch))

        def ballot() -> Ballot:
            while len(self._held) < steps and (batch := self._read()) is not None:
                self._held.append(batch)
            offers = [offer(batch, True) for batch in itertools.islice(self._held, steps)]
            if missing := steps - len(offers):
                offers += [offer(self.empty, False)] * missing
            is_first = self.empty is None and self._held
            return Ballot(wishes, offers, batches.describe(self._held[0]) if is_first else None)

        tally, rank, turns = take_vote(self._job, self._purpose, ballot), self._job.rank, []
        if self.empty is None and any(tally.descriptions):
            self._adopt(tally.descriptions[rank], tally.descriptions)
        for examples, ready in zip(tally.examples, tally.ready, strict=True):
            if tally.wishes.stop or all(count is None for count in examples):
                break
            batch = self._held.popleft() if self._held else self.empty
            total = sum(filter(None, examples))
            turns.append(Turn(batch, (examples[rank] or 0) / (total or 1), total, ready))
        self.taken += len(turns)
        return Round(tally.wishes, turns)

    def _read(self) -> Any:
        assert self._iterator is not None
        batch = batches.to_tensors(next(self._iterator, None))
        if batch is None or not self._class_weight:
            return batch
        return batches.with_class_weights(batch, self._class_weight)

    def _adopt(self, own: Any, descriptions: tuple[Any, ...]) -> None:
        known = [(rank, other) for rank, other in enumerate(descriptions) if other is not None]
        first_rank, first = known[0]
        for rank, other in known:
            if batches.outline(other) != batches.outline(first):
                raise ValueError(
                    f"Rank {first_rank} has batches of {batches.outline(first)}, but rank {rank} "
                    f"has {batches.outline(other)}. Give every rank the same kind of batch."
                )
        self.empty = batches.empty_batch(own or first)
