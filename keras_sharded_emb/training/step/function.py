"""A model's step function, traced a bounded number of times."""

import contextlib
import functools
import hashlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_sharded_emb.distributed import faults
from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.internals.calls import DirectCall, WatchedCall
from keras_sharded_emb.internals.classes import overrides
from keras_sharded_emb.internals.ops import calls_python, our_collectives
from keras_sharded_emb.layers.variables import store_of
from keras_sharded_emb.lookup import mode
from keras_sharded_emb.lookup.opening import Opened, Opening, offered
from keras_sharded_emb.tables.store import Store
from keras_sharded_emb.training.inputs.batches import (
    is_idle,
    tensors_of,
    to_floatx,
    with_any_batch_size,
)
from keras_sharded_emb.training.optimizers.wrapper import DistributedOptimizer
from keras_sharded_emb.training.replicas.layer_state import vocabularies
from keras_sharded_emb.training.step.deferred_update import DeferredUpdate
from keras_sharded_emb.training.step.idle import padding_empty_inputs
from keras_sharded_emb.training.step.losses import joining_loss_objects, only_averaged
from keras_sharded_emb.training.step.metrics import (
    Join,
    OutputLossWeight,
    SharedState,
    weighing_by_fraction,
)
from keras_sharded_emb.training.step.own_steps import checking_gradients
from keras_sharded_emb.training.step.precomputed import with_dummy_targets
from keras_sharded_emb.training.step.sequences import folding_time, sizing_stateful_rnns
from keras_sharded_emb.training.step.traces import Trace, Traces, frozen_parts

PURPOSES = {"train": "model.fit", "test": "model.evaluate", "predict": "model.predict"}
UNEQUAL_STEPS = (
    "The steps of ranks 0 and {0.rank} have different lookups or sums over the ranks, so they "
    "would wait for each other. Their number must not depend on the rank or on its batch: call the "
    "table on the whole tensor, and not for each time step in TimeDistributed or a Python loop."
)
COMPILE_AGAIN = "Set `trainable` alike on every rank, and call compile again after changing it."
UNEQUAL_WEIGHTS = "The steps of ranks 0 and {0.rank} would train different weights. "


@dataclass
class Compiled:
    """What a step needs of `compile`.

    Attributes:
        metrics: Keras lists these only after their first update. A trace that could not read one
            beforehand is repeated, which knowing them saves.
        losses: See `losses.global_losses`; None in one process.
    """

    metrics: list[keras.Metric] = field(default_factory=list)
    losses: keras.Model | None = None


class Ready(NamedTuple):
    """A batch's plain tensors with their trace, and the opening of that trace on them."""

    tensors: list[Any]
    trace: Trace
    opened: Opened


class Step:
    """Runs `train_step`, `test_step` or `predict_step`.

    An axis that has had two sizes stays open, so changing shapes cannot retrace for ever.
    """

    def __init__(self, job: Job, model: keras.Model, kind: str, compiled: Compiled) -> None:
        self._job, self._model, self._kind = job, model, kind
        self._given, self._must_retrace = compiled.metrics, False
        self.output_losses = OutputLossWeight(job, model, compiled.losses or model)
        self.has_built_model = False
        self._traces = Traces()
        self._may_open = self._may_defer = job.size > 1
        self._checked = self._on_disk() if job.size > 1 else []

    @property
    def looks_ahead(self) -> bool:
        """Whether some of a step's work can be done while the one before it runs."""
        return self._job.size > 1 or bool(self._on_disk())

    def _on_disk(self) -> list[Store]:
        stores = filter(None, map(store_of, self._model.weights))
        return [store for store in stores if store.is_on_disk]

    def prefetch(self, ready: Ready | None) -> None:
        if ready is not None and ready.trace.opening is not None:
            ready.trace.opening.prefetch(ready.tensors, ready.opened)

    def __call__(self, batch: Any, ready: Ready | None) -> Any:
        """Unless it runs eagerly, a step needs `ready`, with the opening that has arrived."""
        with mode.running_training_step() if self._kind == "train" else contextlib.nullcontext():
            if ready is None:
                return self.run(batch, is_idle(batch))
            tensors, trace, opened = ready
            if self._job.size == 1:
                return trace.call(tensors)
            call = WatchedCall(trace.call)
            with faults.watching_step(call.has_failed):
                return call.run(
                    tensors, trace.opening.further_inputs(opened) if trace.opening else ()
                )

    def make_ready(self, batch: Any) -> Ready | None:
        """None if the batch has no trace yet, or needs none. It involves no other rank."""
        # This runs in a vote, which raises an error on every rank.
        for store in self._checked:
            store.check_disk()
        trace = None if self._model.run_eagerly else self._traces.find(batch)
        if trace is None:
            return None
        tensors = tf.nest.flatten(tensors_of(batch), expand_composites=True)
        opened = trace.opening.open(tensors) if trace.opening else Opened([], [], [])
        return Ready(tensors, trace, opened)

    def is_current(self, ready: Ready | None) -> bool:
        return ready is not None and ready.trace in self._traces

    def warn_if_outdated(self) -> None:
        """Keras sees a new `trainable` when it next traces, and ranks trace at other moments."""
        frozen = self._frozen()
        if any(trace.frozen != frozen for trace in self._traces):
            warnings.warn(
                "`trainable` has changed since this model's last training step, which goes on "
                f"training the same weights as before. {COMPILE_AGAIN}",
                stacklevel=1,
            )

    def trace_on_all_ranks(self, batch: Any) -> None:
        """Traces where needed. Ranks whose steps would wait for different things are refused."""
        purpose = PURPOSES[self._kind]

        def traced() -> Trace:
            return self._traces.find(batch) or self.trace(batch)

        def collectives() -> str:
            return traced().collectives

        if len(set(self._job.all_gather_result(purpose, collectives))) == 1:
            return
        self._job.agree(purpose, traced().frozen, (UNEQUAL_WEIGHTS + COMPILE_AGAIN).format)
        # What can be sent early depends on which shapes a rank's trace knows.
        self._traces, self._may_open, self._may_defer = Traces(), False, False
        own = self._job.all_gather_result(purpose, collectives)[self._job.rank]
        self._job.agree(purpose, own, UNEQUAL_STEPS.format)

    def run(self, batch: Any, is_empty: bool = False) -> Any:
        """The step's Python code. `is_empty` says that this rank's batch has no examples."""
        job, model, kind = self._job, self._model, self._kind
        step, update = getattr(model, f"{kind}_step"), self._deferred_update()
        batch = with_dummy_targets(getattr(model, "loss", None), batch)
        with contextlib.ExitStack() as stack:
            stack.enter_context(mode.stepping(kind == "train"))
            stack.enter_context(folding_time())
            stack.enter_context(sizing_stateful_rnns())
            if is_empty:
                stack.enter_context(padding_empty_inputs())
            if not tf.executing_eagerly():
                stack.enter_context(self.output_losses.weighing())
            if job.size == 1 or kind == "predict":
                return step(batch)
            state = SharedState(job, model, kind, self._given)
            stack.enter_context(state.noting_new_variables())
            stack.enter_context(weighing_by_fraction(job, model))
            stack.enter_context(joining_loss_objects(job))
            if self._is_stock() and not overrides(model, "compute_loss"):
                stack.enter_context(only_averaged())
            if update is not None:
                stack.enter_context(update.deferring())
            if job.rank == 0:
                stack.enter_context(checking_gradients())
            logs = step(batch)
        join: Join = functools.partial(job.sum_over_ranks, name=f"kse_{kind}_metrics")
        if update is not None and update.is_waiting:
            join = update.apply
            self._may_defer = update.changes_nothing([*state.metric_variables, job.batch_fraction])
        logs = state.make_global(logs, join)
        self._must_retrace = state.was_missed or (update is not None and not self._may_defer)
        return logs

    def trace(self, batch: Any) -> Trace:
        specs = list(map(tf.type_spec_from_value, tensors_of(batch)))
        if self._job.size > 1:
            specs = list(map(with_any_batch_size, specs))
        specs = self._traces.widened(batch, specs)
        try:
            function, opening = self._concrete(batch, specs, lambda tensor: tensor)
        except (TypeError, ValueError):
            # A step of the user's own may mix the batch with the model's floats, without a cast.
            if not any(spec.dtype == tf.float64 for spec in specs):
                raise
            function, opening = self._concrete(batch, specs, to_floatx)
        frozen = self._frozen()
        names = ascii([our_collectives(function.graph), opening and opening.contents, frozen])
        digest = hashlib.sha256(names.encode()).hexdigest()[:8]
        has_python = self.looks_ahead and calls_python(function.graph.get_operations())
        trace = Trace(specs, function, DirectCall(function), digest, opening, has_python, frozen)
        self._traces.add(batch, trace)
        return trace

    def _concrete(
        self, batch: Any, specs: list[tf.TypeSpec], cast: Callable[[Any], Any]
    ) -> tuple[Any, Opening | None]:
        present = tf.nest.map_structure(lambda leaf: leaf is not None, batch)
        is_empty = is_idle(batch)
        jit_compile = bool(self._model.jit_compile) and self._job.size == 1
        opening: Opening | None = None

        def run(*tensors: Any) -> Any:
            nonlocal opening
            may_open = self._may_open if self._job.size > 1 else self.looks_ahead
            opening = Opening(tensors, vocabularies(self._model)) if may_open else None
            given = map(cast, tensors)
            leaves = [next(given) if is_there else None for is_there in tf.nest.flatten(present)]
            with offered(opening):
                return self.run(tf.nest.pack_sequence_as(present, leaves), is_empty)

        while True:
            function = tf.function(run, specs, autograph=False, jit_compile=jit_compile)
            traced = function.get_concrete_function()
            if not self._must_retrace:
                break
        if opening is not None:
            opening.finish()
        return traced, opening

    def _frozen(self) -> list[list[int]]:
        return frozen_parts(self._model) if self._kind == "train" and self._job.size > 1 else []

    def _is_stock(self) -> bool:
        return not overrides(self._model, f"{self._kind}_step")

    def _deferred_update(self) -> DeferredUpdate | None:
        optimizer = self._model.optimizer if self._kind == "train" else None
        if not (self._may_defer and self._is_stock()) or tf.executing_eagerly():
            return None
        return DeferredUpdate(optimizer) if type(optimizer) is DistributedOptimizer else None
