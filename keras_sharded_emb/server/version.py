"""One export in service, which runs batches so that each request gets its own answer."""

import time
from collections.abc import Sequence

import numpy as np

from keras_sharded_emb.server.examples import Arrays, Examples, join, objection_to_joining, split
from keras_sharded_emb.server.flat_inputs import FlatInputs
from keras_sharded_emb.server.json_requests import JsonReader
from keras_sharded_emb.server.refusals import log
from keras_sharded_emb.serving.errors import StoreError, VersionGoneError
from keras_sharded_emb.serving.loaded import LoadedExport

# No shape shows that a model mixes its examples, as by a mean over the batch. So this many of the
# first joined requests are also run alone, and after them one in every so many batches.
TRIAL_REQUESTS, SPOT_CHECK_BATCHES = 16, 64
# Rounding depends on the size of a batch. This is relative to an output's largest value.
TOLERANCE = 1e-3
# A store that takes longer to fail is not answering, and would do the same for each half.
QUICK_FAILURE_SECONDS = 0.2


class ModelVersion:
    def __init__(self, export: LoadedExport, number: int, max_values: int) -> None:
        self.export, self.description, self.number = export, export.description, number
        self.flat_inputs = FlatInputs(self.description)
        self.json_reader = JsonReader(self.description, self.flat_inputs, max_values)
        self.objection = objection_to_joining(self.description)
        self._trials_left, self._batches = TRIAL_REQUESTS, 0

    def answer(self, requests: Sequence[Examples]) -> Sequence[Arrays | Exception]:
        """A batch that fails is halved until the failure is with the requests that cause it."""
        start = time.monotonic()
        try:
            if len(requests) == 1:
                return [self._run(requests)]
            if self.objection is None:
                counts = [request.count for request in requests]
                answers = split(self.description, self._run(requests), counts)
                if answers is not None and self._stand_alone(requests, answers):
                    return answers
                self.objection = "an example's answer depends on the rest of its batch"
                log.warning("Version %d is not batched: %s.", self.number, self.objection)
        except Exception as error:
            is_slow = time.monotonic() - start > QUICK_FAILURE_SECONDS
            is_common = isinstance(error, StoreError if is_slow else VersionGoneError)
            if len(requests) == 1 or is_common:
                return [error] * len(requests)
        half = len(requests) // 2
        return [*self.answer(requests[:half]), *self.answer(requests[half:])]

    def _run(self, requests: Sequence[Examples]) -> Arrays:
        return self.export.run_flat(join(self.description, requests))

    def _stand_alone(self, requests: Sequence[Examples], answers: list[Arrays]) -> bool:
        """Whether the answers that are due for a check are those of their requests alone."""
        self._batches += 1
        if self._trials_left <= 0 and self._batches % SPOT_CHECK_BATCHES:
            return True
        # Copies of one request prove little, since they are their own mean and their own longest.
        distinct = {
            repr([array.ravel()[:8].tolist() for array in answer.values()]): (request, answer)
            for request, answer in zip(requests, answers, strict=True)
        }
        # The shortest requests get the most padding.
        pairs = sorted(distinct.values(), key=lambda pair: pair[0].values / pair[0].count)
        pairs = pairs[: max(self._trials_left, 1)]
        if not all(_agree(self._run([request]), answer) for request, answer in pairs):
            return False
        if len(distinct) > 1:
            self._trials_left -= len(pairs)
        return True


def _agree(alone: Arrays, joined: Arrays) -> bool:
    if any(alone[name].shape != joined[name].shape for name in alone):
        return False
    floats = [name for name, array in alone.items() if array.dtype.kind in "fV"]
    # Rounding may reorder a top-k's ids, so where there are scores, they decide.
    if not floats:
        return all(np.array_equal(alone[name], joined[name]) for name in alone)
    for name in floats:
        first, second = alone[name].astype(np.float64), joined[name].astype(np.float64)
        scale = np.abs(first[np.isfinite(first)]).max(initial=0.01)
        if not np.allclose(first, second, rtol=0, atol=TOLERANCE * scale, equal_nan=True):
            return False
    return True
