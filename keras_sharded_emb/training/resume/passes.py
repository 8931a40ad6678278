"""One rank's passes over its data, and its place in them."""

import functools
import itertools
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.training.inputs import batches
from keras_sharded_emb.training.inputs.sources import BatchSource
from keras_sharded_emb.training.resume.bookmark import Bookmark, after_skipping, fingerprint

SKIPS = (
    "The run still skips the {0} batches that it had done, so some examples may be seen twice, and "
    "others not at all."
)


class Passes:
    """Nothing but `resume` is collective.

    Attributes:
        moved: When the source last gave a batch, also one that was skipped.
    """

    def __init__(self, source: BatchSource, class_weight: Any) -> None:
        self._source, self._class_weight = source, class_weight
        self._mark, self.moved = Bookmark(), time.monotonic()
        # Batches whose fingerprints are taken only when a save wants them.
        self._first: Any = None
        self._last: Any = None

    def open(self, epoch: int) -> Iterator[Any]:
        mark, counters = self._mark, [reader.passes for reader in self._source.readers]
        self._mark, self._last = Bookmark(epoch, mark.passes, 0, counters=counters), None
        if self._source.remembers and mark.passes:
            self._mark.first = mark.first
        else:
            self._first = None
        return self._read(epoch)

    def note_step(self, own_batch: Any) -> None:
        """A step of this pass is done, on `own_batch` or, if that is None, on no examples."""
        mark = self._mark
        mark.steps = (mark.steps or 0) + 1
        if own_batch is not None:
            if not mark.own and self._first is None and mark.first is None:
                self._first = own_batch
            mark.own, self._last = mark.own + 1, own_batch

    def note_end(self) -> None:
        self._mark = Bookmark(self._mark.epoch, self._mark.passes + 1, first=self._mark.first)
        self._last = None

    def bookmark(self) -> Bookmark:
        mark = self._mark
        mark.first, self._first = mark.first or fingerprint(self._first), None
        mark = replace(mark, last=fingerprint(self._last) or mark.last)
        if mark.steps is None and not mark.counters:
            mark.counters = [reader.passes for reader in self._source.readers]
        return mark

    def adopt(self, mark: Bookmark) -> None:
        self._mark, self._first, self._last = mark, None, None

    def resume(
        self,
        job: Job,
        mark: Bookmark,
        epoch: int,
        started: Iterator[Any] | None,
        *,
        limit: int | None,
        is_inside: bool,
        is_same: bool,
    ) -> tuple[Iterator[Any], int]:
        """Returns the batches from `mark` on, and the steps that their pass has had.

        Args:
            started: The first pass, if it is open already.
            limit: How many batches of a pass were read, if it was left before its end was seen.
            is_inside: Whether the mark is inside an epoch.
            is_same: False if the data is known to be another.
        """
        source, mark = self._source, self._opening(mark, epoch)
        opened = started if source.remembers and started is not None else self._start(mark)
        head: list[Any] = []

        def starts_alike() -> bool:
            # A PyDataset's batch may be costly, or random.
            if mark.first is None or source.py_dataset is not None:
                return is_same
            head.extend(itertools.islice(opened, 1))
            return is_same and mark.first == fingerprint(next(iter(head), None))

        verdicts, done = job.all_gather_result("model.fit", starts_alike), mark.steps or 0
        if not all(verdicts):
            if done and job.rank == 0:
                result = SKIPS.format(done) if is_inside else "It is read from its beginning."
                _warn(verdicts.index(False), result)
            first, done = fingerprint(next(iter(head), None)), done if is_inside else 0
            mark = replace(mark, passes=0, steps=done, own=done, first=first, last=None)
        self.adopt(mark)
        on_mismatch = functools.partial(_warn, job.rank, SKIPS.format(done))
        if source.can_seek and mark.own:
            # Its threads must end before the readers are set.
            opened = iter(())
            # The last batch is read again, to be compared.
            again = int(source.py_dataset is None and mark.last is not None)
            sought = self._start(mark, mark.own - again)
            return after_skipping(sought, again, mark.last, on_mismatch), done
        passes = mark.passes if source.remembers else 0
        later = functools.partial(self._read, mark.epoch)
        whole = _after_passes(itertools.chain(head, opened), passes, limit, later)
        return after_skipping(whole, mark.own, mark.last, on_mismatch), done

    def _opening(self, mark: Bookmark, epoch: int) -> Bookmark:
        """The mark as one inside a pass, with counters that fit the source."""
        source = self._source
        if mark.steps is None:
            first = mark.first if source.remembers else None
            mark = replace(mark, epoch=epoch, steps=0, first=first)
        if len(mark.counters) != len(source.readers) or source.remembers:
            mark = replace(mark, counters=[reader.passes for reader in source.readers])
        return mark

    def _start(self, mark: Bookmark, skip: int = 0) -> Iterator[Any]:
        for reader, count in zip(self._source.readers, mark.counters, strict=True):
            reader.passes = count
        return self._read(mark.epoch, skip)

    def _read(self, epoch: int, skip: int = 0) -> Iterator[Any]:
        # Lazy, so that a pipeline that fails to start fails inside a vote.
        for batch in map(batches.to_tensors, self._source.batches(epoch, skip)):
            self.moved = time.monotonic()
            yield (
                batches.with_class_weights(batch, self._class_weight)
                if self._class_weight
                else batch
            )


def _after_passes(
    first: Iterator[Any], count: int, limit: int | None, start: Callable[[], Iterator[Any]]
) -> Iterator[Any]:
    """A pipeline's shuffles can be brought to a later pass only by running the earlier ones."""
    for _ in range(count):
        for _ in itertools.islice(first, limit):
            pass
        first = start()
    yield from first


def _warn(rank: int, result: str) -> None:
    warnings.warn(
        f"The data on rank {rank} is not that of the saved run, or comes in another order. "
        f"{result} For an exact resume, give the same data, and a seed to each shuffle.",
        stacklevel=1,
    )
