"""One lookup for several layers that are about to be called in a row.

The first one's `call` looks up for all, and each takes its own results. Keras still calls every
layer, so masks, activity regularizers and losses stay each layer's own.
"""

import collections
import contextlib
import contextvars
import itertools
from collections.abc import Callable
from typing import NamedTuple

import keras
import tensorflow as tf

from keras_sharded_emb.compat.graphs import is_taping
from keras_sharded_emb.compat.patches import setting
from keras_sharded_emb.embedding.layers.arguments import (
    LookupArgument,
)
from keras_sharded_emb.embedding.layers.usage import Usage
from keras_sharded_emb.embedding.lookup.engine import look_up
from keras_sharded_emb.embedding.lookup.interception import Lookup
from keras_sharded_emb.embedding.tables.local_table import LocalTable
from keras_sharded_emb.kernels.interface import Bags

# As `engine.look_up` returns them: the results, and the addresses that each table served.
Found = tuple[list[tf.Tensor], dict[LocalTable, list[Bags]]]


class LayerCall(NamedTuple):
    """What one call of a layer looks up.

    Attributes:
        arguments: The call's ids and weights.
        outputs_from: Turns the lookups' results into the layer's float32 outputs.
        learning: The layer's tables that are not frozen.
    """

    arguments: tuple[LookupArgument, LookupArgument | None]
    lookups: list[Lookup]
    outputs_from: Callable[[list[tf.Tensor]], list[tf.Tensor]]
    learning: set[LocalTable]


class SharedLookup:
    """One lookup for several announced calls, its *members*, which come in the given order."""

    def __init__(
        self, members: list[tuple[keras.Layer, LayerCall]], wire_dtype: str | None
    ) -> None:
        """Prepares one lookup for several layers' calls.

        Args:
            members: Each layer with what it will look up, in the order of the calls.
            wire_dtype: The 16-bit type in which vectors travel between ranks, or None for float32.
        """
        self._members = collections.deque(members)
        self._wire_dtype = wire_dtype
        # Once looked up, each remaining call's result, or None if it must look up by itself.
        self._found: collections.deque[Found | None] = collections.deque()

    def is_next(
        self, layer: keras.Layer, arguments: tuple[LookupArgument, LookupArgument | None]
    ) -> bool:
        """Returns whether the next expected call is this layer's, on these very tensors.

        A layer may also have calls that were not announced, so the layer alone does not tell.
        """
        if not self._members:
            return False
        next_layer, next_call = self._members[0]
        if next_layer is not layer:
            return False
        expected = tf.nest.flatten(next_call.arguments)
        given = tf.nest.flatten(arguments)
        return list(map(id, expected)) == list(map(id, given))

    def take(self, training: bool) -> tuple[LayerCall, Found]:
        """Returns the next of the calls that share the lookup, and what was found for it.

        The first use looks up for all the calls. They all have the same `training` flag, since
        nothing runs between them.
        """
        if not self._found:
            self._look_up_members(training)
        _, call = self._members.popleft()
        found = self._found.popleft()
        if found is None:
            found = look_up(call.lookups, call.learning, training, self._wire_dtype)
        return call, found

    def _look_up_members(self, training: bool) -> None:
        """Queues each waiting call's result, or None for a call that must look up by itself."""
        calls = [call for _, call in self._members]
        can_share = [not _needs_own_lookup(call, training) for call in calls]
        sharing = list(itertools.compress(calls, can_share))
        found = iter(_look_up_together(sharing, training, self._wire_dtype) if sharing else [])
        self._found.extend(next(found) if shares else None for shares in can_share)


_announced: contextvars.ContextVar[SharedLookup | None]
_announced = contextvars.ContextVar("announced", default=None)


def scope() -> contextlib.AbstractContextManager[None]:
    """Surrounds a run of a model, so that an error leaves no shared lookup pending."""
    return setting(_announced, None)


def announce(members: list[tuple[keras.Layer, LayerCall]], wire_dtype: str | None) -> None:
    """Declares that these calls come next, in this order, and are to share one lookup."""
    _announced.set(SharedLookup(members, wire_dtype))


def shared_lookup_for(
    layer: keras.Layer, ids: LookupArgument, weights: LookupArgument | None
) -> SharedLookup | None:
    """Returns the shared lookup that this call of the layer belongs to, if any."""
    shared = _announced.get()
    return shared if shared is not None and shared.is_next(layer, (ids, weights)) else None


def _needs_own_lookup(call: LayerCall, training: bool) -> bool:
    """Returns whether the call reads a trainable dynamic table under a tape, outside training.

    Such a table refuses a backward pass, and the refusal must not hit the other layers' gradients.
    """
    is_dynamic = any(local_table.input_dim is None for local_table in call.learning)
    return not training and is_dynamic and is_taping()


def _look_up_together(
    calls: list[LayerCall], training: bool, wire_dtype: str | None
) -> list[Found]:
    """Runs the lookups of all calls as one, and returns each call's part of what was found."""
    learning = {local_table for call in calls for local_table in call.learning}
    # Keeps the calls that do not reach the loss from giving their tables zero gradients.
    usage = Usage([call.lookups for call in calls], learning)
    results, served = look_up(usage.lookups(), learning, training, wire_dtype, usage.used_terms)
    return [
        (call_results, {lookup.local_table: served[lookup.local_table] for lookup in call.lookups})
        for call, call_results in zip(calls, usage.results(results), strict=True)
    ]
