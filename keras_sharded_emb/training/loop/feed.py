"""Keeping ranks in step when their data does not divide evenly."""

import collections
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from keras_sharded_emb.distributed import faults
from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.training.inputs import batches
from keras_sharded_emb.training.inputs.patience import NotYetError, PatientIterator
from keras_sharded_emb.training.inputs.sources import BatchSource
from keras_sharded_emb.training.loop.votes import Ballot, Offer, Wishes, take_vote
from keras_sharded_emb.training.resume.bookmark import Bookmark
from keras_sharded_emb.training.resume.epoch_hooks import EpochHooks
from keras_sharded_emb.training.resume.passes import Passes
from keras_sharded_emb.training.step.function import Ready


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
        is_patient: Whether to vote again and again while the input stalls.
    """

    def __init__(
        self,
        job: Job,
        purpose: str,
        source: BatchSource,
        class_weight: Any,
        length: int | None,
        check: Callable[[Any], None],
    ) -> None:
        """`check` sees each batch in a vote, so that its errors reach every rank."""
        self._check = check
        self._job, self._purpose, self.length = job, purpose, length
        self.source, self.passes, self.hooks = (
            source,
            Passes(source, class_weight),
            EpochHooks(source),
        )
        self.is_patient = False
        # When no rank was last held up by another's input.
        self._all_waited = time.monotonic()
        self._iterator: Iterator[Any] | None = None
        self._held: collections.deque[Any] = collections.deque()
        self.empty: Any = None
        self.taken = 0

    @property
    def is_open(self) -> bool:
        return self._iterator is not None

    def open(self, epoch: int) -> None:
        self._start(self.passes.open(epoch), 0)

    def resume(
        self, mark: Bookmark, epoch: int, steps: int | None, is_inside: bool, is_same: bool
    ) -> None:
        """Opens the pass at `mark`. It is collective; `Passes.resume` has the arguments."""
        started = None if self._iterator is None else itertools.chain([*self._held], self._iterator)
        self.close()
        # Epochs that end with the data never see that it has ended.
        limit = self.length if steps and self.length and not self.length % steps else None
        self._start(
            *self.passes.resume(
                self._job, mark, epoch, started, limit=limit, is_inside=is_inside, is_same=is_same
            )
        )

    def note_done(self, turns: list[Turn]) -> None:
        """A vote may be taken ahead of its steps, so only this moves the bookmark."""
        for turn in turns:
            self.passes.note_step(None if turn.batch is self.empty else turn.batch)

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
            if not self._read(steps):
                return Ballot(wishes._replace(waiting=1), [Offer(None, None)] * steps)
            offers = [offer(batch, True) for batch in itertools.islice(self._held, steps)]
            if missing := steps - len(offers):
                offers += [offer(self.empty, False)] * missing
            is_first = self.empty is None and self._held
            return Ballot(wishes, offers, batches.describe(self._held[0]) if is_first else None)

        tally, rank, turns = take_vote(self._job, self._purpose, ballot), self._job.rank, []
        if tally.wishes.waiting in (0, self._job.size):
            self._all_waited = time.monotonic()
        if self.empty is None and any(tally.descriptions):
            self._adopt(tally.descriptions[rank], tally.descriptions)
        for examples, ready in zip(tally.examples, tally.ready, strict=True):
            if (
                tally.wishes.stop
                or tally.wishes.waiting
                or all(count is None for count in examples)
            ):
                break
            batch = self._held.popleft() if self._held else self.empty
            total = sum(filter(None, examples))
            turns.append(Turn(batch, (examples[rank] or 0) / (total or 1), total, ready))
        self.taken += len(turns)
        return Round(tally.wishes, turns)

    def _start(self, batches: Iterator[Any], taken: int) -> None:
        self._iterator, self.taken = batches, taken
        self._held.clear()

    def _read(self, count: int) -> bool:
        """Fills the held batches up to `count`. Returns False if they are still on their way."""
        assert self._iterator is not None
        if self.is_patient and not isinstance(self._iterator, PatientIterator):
            self._iterator = PatientIterator(self._iterator)
        try:
            while len(self._held) < count and (batch := next(self._iterator, None)) is not None:
                self._check(batch)
                self._held.append(batch)
        except NotYetError:
            if time.monotonic() - max(self._all_waited, self.passes.moved) > faults.timeout():
                raise TimeoutError(
                    f"This rank's input has given no batch for {faults.timeout():g} seconds, while "
                    "others wait. If that is expected, raise kse.init(timeout=...) or "
                    "KERAS_SHARDED_EMB_TIMEOUT."
                ) from None
            return False
        return True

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
