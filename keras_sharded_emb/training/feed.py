"""Keeping ranks in step when their data does not divide evenly."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from keras_sharded_emb.distributed.meeting import (
    describe_failure,
    meet,
    raise_first_failure,
    shared,
)
from keras_sharded_emb.training import batches
from keras_sharded_emb.training.sources import Source


class Turn(NamedTuple):
    """What the ranks agreed on before a step.

    Attributes:
        batch: This rank's, which may be empty; None when no rank has any, or the step is off.
        share: This rank's part of the global batch.
        stop: Whether any rank wants to stop.
        attention: Whether any rank's callback wants attention.
        examples: The size of the joined batch.
        is_traced: Whether every rank has a trace for its batch, with the same collectives.
    """

    batch: Any
    share: float
    stop: bool
    attention: bool
    examples: int = 0
    is_traced: bool = False


class Feed:
    """One rank's batches, padded with empty ones until every rank has run out.

    Attributes:
        empty: A batch without examples, once any rank has had a batch.
    """

    def __init__(self, purpose: str, source: Source, class_weight: Any = None) -> None:
        self._purpose, self.source, self._class_weight = purpose, source, class_weight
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

    def close(self) -> None:
        self._iterator = None

    def peek(self) -> Any:
        """The next step's batch, which stays to be taken. It is collective."""
        self.next_turn(stop=True)
        return self.empty if self._held is None else self._held

    def next_turn(
        self,
        stop: bool = False,
        attention: bool = False,
        trace_for: Callable[[Any], str | None] = lambda _: None,
    ) -> Turn:
        """Meets the other ranks. A batch that is not used, because they stop, is kept.

        `trace_for` names the trace that this rank has for a batch, if any.
        """
        error, count, description, trace = None, None, None, None
        try:
            if self._held is None:
                self._held = self._read()
            if self._held is not None:
                count = batches.count_examples(self._held)
                description = batches.describe(self._held) if self.empty is None else None
            batch = self.empty if count is None else self._held
            trace = None if batch is None else trace_for(batch)
        except Exception as caught:
            error = caught
        failure = None if error is None else describe_failure(error)
        vote = [count, bool(stop), bool(attention), description, failure, trace]
        votes = meet(self._purpose, vote)
        counts, stops, attentions, descriptions, failures, traces = zip(*votes, strict=True)
        if error is not None:
            raise shared(error)
        raise_first_failure(list(failures))
        if self.empty is None and any(descriptions):
            self._adopt(description, descriptions)
        if any(stops) or all(other is None for other in counts):
            return Turn(None, 0.0, any(stops), any(attentions))
        batch, self._held = self.empty if count is None else self._held, None
        self.taken += 1
        total = sum(filter(None, counts))
        share = (count or 0) / total if total else 0.0
        return Turn(batch, share, False, any(attentions), total, set(traces) == {trace or ""})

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
