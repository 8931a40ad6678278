"""A model's step function, traced a bounded number of times."""

import contextlib
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_sharded_emb.distributed import faults
from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.internals.cancellation import WatchedCall
from keras_sharded_emb.internals.ops import our_collectives
from keras_sharded_emb.lookup import mode
from keras_sharded_emb.replicas import layer_state
from keras_sharded_emb.step.batches import count_examples, to_floatx, with_any_batch_size
from keras_sharded_emb.step.idle import padding_empty_inputs
from keras_sharded_emb.step.losses import joining_loss_objects
from keras_sharded_emb.step.metrics import OutputLossWeight, SharedState, weighing_by_fraction
from keras_sharded_emb.step.own_steps import checking_gradients
from keras_sharded_emb.step.sequences import folding_time, sizing_stateful_rnns

PURPOSES = {"train": "model.fit", "test": "model.evaluate", "predict": "model.predict"}
UNEQUAL_STEPS = (
    "The steps of ranks 0 and {0.rank} have different lookups or sums over the ranks, so they "
    "would wait for each other. Their number must not depend on the rank or on its batch: call the "
    "table on the whole tensor, and not for each time step in TimeDistributed or a Python loop."
)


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


class Trace(NamedTuple):
    """`collectives` is a digest of the names of those in `function`."""

    specs: list[tf.TypeSpec]
    function: Callable[..., Any]
    collectives: str


class Step:
    """Runs `train_step`, `test_step` or `predict_step`.

    An axis that has had two sizes stays open, so changing shapes cannot retrace for ever.
    """

    def __init__(self, job: Job, model: keras.Model, kind: str, compiled: Compiled) -> None:
        self._job, self._model, self._kind = job, model, kind
        self._given, self._missed_state = compiled.metrics, False
        self.output_losses = OutputLossWeight(job, model, compiled.losses or model)
        self.has_built_model = False
        self._traces: dict[str, Trace] = {}
        self._constants = layer_state.version()
        self._found: tuple[Any, Trace | None] = (None, None)

    def __call__(self, batch: Any) -> Any:
        is_training = self._kind == "train"
        if self._model.run_eagerly:
            with mode.running_training_step() if is_training else contextlib.nullcontext():
                return self.run(batch, _is_idle(batch))
        function = (self._find(batch) or self.trace(batch)).function
        self._found = (None, None)
        tensors = [leaf for leaf in tf.nest.flatten(batch) if leaf is not None]
        with mode.running_training_step() if is_training else contextlib.nullcontext():
            if self._job.size == 1:
                return function(*tensors)
            call = WatchedCall(function)
            with faults.watching_step(call.has_failed):
                return call.run(*tensors)

    def trace_for(self, batch: Any) -> str | None:
        """The collectives that a step on this batch has, if it needs no new trace."""
        if self._model.run_eagerly or self._job.size == 1:
            return "any"
        trace = self._find(batch)
        return None if trace is None else trace.collectives

    def trace_on_all_ranks(self, batch: Any) -> None:
        """Traces where needed. Ranks whose steps would wait for different things are refused."""
        purpose = PURPOSES[self._kind]
        with self._job.fail_on_all_ranks(purpose):
            own = self.trace_for(batch) or self.trace(batch).collectives
        self._job.agree(purpose, own, UNEQUAL_STEPS.format)

    def run(self, batch: Any, is_idle: bool = False) -> Any:
        """The step's Python code. `is_idle` says that this rank's batch is empty."""
        step = getattr(self._model, f"{self._kind}_step")
        with contextlib.ExitStack() as stack:
            stack.enter_context(mode.stepping(self._kind == "train"))
            stack.enter_context(folding_time())
            stack.enter_context(sizing_stateful_rnns())
            if is_idle:
                stack.enter_context(padding_empty_inputs())
            if not tf.executing_eagerly():
                stack.enter_context(self.output_losses.weighing())
            if self._job.size == 1 or self._kind == "predict":
                return step(batch)
            state = SharedState(self._job, self._model, self._kind, self._given)
            stack.enter_context(state.noting_new_variables())
            stack.enter_context(weighing_by_fraction(self._job, self._model))
            stack.enter_context(joining_loss_objects(self._job))
            if self._job.rank == 0:
                stack.enter_context(checking_gradients())
            logs = step(batch)
        with tf.name_scope("global_metrics"):
            logs = state.make_global(logs)
        self._missed_state = state.was_missed
        return logs

    def _find(self, batch: Any) -> Trace | None:
        if self._constants != layer_state.version():
            self._traces, self._constants, self._found = {}, layer_state.version(), (None, None)
        if self._found[0] is not batch or self._found[1] is None:
            trace = self._traces.get(_key(batch))
            tensors = [leaf for leaf in tf.nest.flatten(batch) if leaf is not None]
            self._found = batch, trace if trace and all(map(_fits, trace.specs, tensors)) else None
        return self._found[1]

    def trace(self, batch: Any) -> Trace:
        specs = [tf.type_spec_from_value(x) for x in tf.nest.flatten(batch) if x is not None]
        if self._job.size > 1:
            specs = list(map(with_any_batch_size, specs))
        if earlier := self._traces.get(_key(batch)):
            pairs = zip(specs, earlier.specs, strict=True)
            specs = [new.most_specific_common_supertype([old]) or new for new, old in pairs]
        try:
            function = self._concrete(batch, specs, lambda tensor: tensor)
        except (TypeError, ValueError):
            # A step of the user's own may mix the batch with the model's floats, without a cast.
            if not any(spec.dtype == tf.float64 for spec in specs):
                raise
            function = self._concrete(batch, specs, to_floatx)
        names = ascii(our_collectives(function.graph)).encode()
        trace = Trace(specs, function, hashlib.sha256(names).hexdigest()[:8])
        self._traces[_key(batch)] = trace
        return trace

    def _concrete(self, batch: Any, specs: list[tf.TypeSpec], cast: Callable[[Any], Any]) -> Any:
        present = tf.nest.map_structure(lambda leaf: leaf is not None, batch)
        is_idle, jit_compile = (
            _is_idle(batch),
            bool(self._model.jit_compile) and self._job.size == 1,
        )

        def run(*tensors: Any) -> Any:
            given = map(cast, tensors)
            leaves = [next(given) if is_there else None for is_there in tf.nest.flatten(present)]
            return self.run(tf.nest.pack_sequence_as(present, leaves), is_idle)

        while True:
            function = tf.function(run, specs, autograph=False, jit_compile=jit_compile)
            traced = function.get_concrete_function()
            if not self._missed_state:
                return traced


def _is_idle(batch: Any) -> bool:
    return not count_examples(batch)


def _key(batch: Any) -> str:
    return repr((tf.nest.map_structure(_form, batch), _is_idle(batch)))


def _form(leaf: Any) -> Any:
    if leaf is None:
        return None
    open_axes = [size is None for size in leaf.shape] if isinstance(leaf, tf.RaggedTensor) else ()
    return repr((type(leaf).__name__, leaf.dtype.name, leaf.shape.rank, open_axes))


def _fits(spec: tf.TypeSpec, tensor: Any) -> bool:
    return bool(tf.type_spec_from_value(tensor).is_subtype_of(spec))
