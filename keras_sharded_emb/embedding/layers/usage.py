"""Which of the calls in a shared lookup reach the loss.

A tape gives an op zeros for its unused outputs, and zeros would move rows under momentum or weight
decay. So each call's results pass through an op of their own, which a tape visits only if they are
used, and before it visits the lookup.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_sharded_emb.compat.graphs import custom_gradient, may_be_differentiated
from keras_sharded_emb.embedding.lookup.interception import Lookup
from keras_sharded_emb.embedding.lookup.side_by_side import by_matrix
from keras_sharded_emb.embedding.tables.local_table import LocalTable
from keras_sharded_emb.embedding.tables.updates import Terms


class Usage:
    """Records which calls of a shared lookup a backward pass reaches.

    `calls` has each call's lookups, and `learning` the tables that are not frozen. Each record is
    cleared when it is read, since a tape may be asked for gradients again.
    """

    def __init__(self, calls: list[list[Lookup]], learning: set[LocalTable]) -> None:
        """Takes each sharing call's lookups, and in `learning` the tables that are not frozen."""
        self._calls = calls
        self._learning = learning
        # The indices of the calls that a backward pass has reached. The tables' gradients and those
        # of the ids' weights each read and clear their own set.
        self._used_for_tables: set[int] = set()
        self._used_for_weights: set[int] = set()

    def lookups(self) -> list[Lookup]:
        """Returns all calls' lookups, with weights that get no gradient from an unused call."""
        joined = []
        for call_index, lookups in enumerate(self._calls):
            weights = [lookup.bags.weights for lookup in lookups if lookup.bags.weights is not None]
            gated = iter(_gated(weights, functools.partial(self._were_weights_used, call_index)))
            for lookup in lookups:
                own_weights = None if lookup.bags.weights is None else next(gated)
                joined.append(lookup._replace(bags=lookup.bags._replace(weights=own_weights)))
        return joined

    def results(self, joined: list[tf.Tensor]) -> list[list[tf.Tensor]]:
        """Splits the results of `self.lookups()` by call.

        Each call's results pass through an op that records when a backward pass reaches them.
        """
        remaining = iter(joined)
        results = []
        for call_index, lookups in enumerate(self._calls):
            call_results = list(itertools.islice(remaining, len(by_matrix(lookups))))
            if any(
                lookup.local_table in self._learning or lookup.bags.weights is not None
                for lookup in lookups
            ):
                results.append(_gated(call_results, functools.partial(self._note_use, call_index)))
            else:
                results.append(list(map(tf.stop_gradient, call_results)))
        return results

    def used_terms(self, terms: Terms) -> Terms:
        """Returns the tables' gradient terms without those of unused calls, and clears the record.

        A table has one term for each of its lookups, in order.
        """
        uses: dict[LocalTable, list[bool]] = {}
        for call_index, lookups in enumerate(self._calls):
            is_used = call_index in self._used_for_tables
            for lookup in lookups:
                if lookup.local_table in self._learning:
                    uses.setdefault(lookup.local_table, []).append(is_used)
        self._used_for_tables.clear()
        return {
            local_table: [
                term for term, is_used in zip(terms[local_table], used, strict=True) if is_used
            ]
            for local_table, used in uses.items()
            if any(used)
        }

    def _note_use(self, call_index: int) -> bool:
        """Records that a backward pass has reached a call. Returns True, to let the pass go on."""
        self._used_for_tables.add(call_index)
        self._used_for_weights.add(call_index)
        return True

    def _were_weights_used(self, call_index: int) -> bool:
        """Returns whether a backward pass has reached the call since this was last asked."""
        was_used = call_index in self._used_for_weights
        self._used_for_weights.discard(call_index)
        return was_used


def _gated(tensors: list[tf.Tensor], is_open: Callable[[], bool]) -> list[tf.Tensor]:
    """Returns the same tensors, through which a backward pass goes on only if `is_open()`."""
    if not (tensors and may_be_differentiated()):
        return tensors

    @custom_gradient
    def gate(*given: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[Any]]]:
        def gradient(*upstream: tf.Tensor) -> list[tf.Tensor | None]:
            return list(upstream) if is_open() else [None] * len(given)

        return list(given), gradient

    return list(gate(*tensors))
