"""A model's step function, traced a bounded number of times."""

import contextlib
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_sharded_emb.distributed import faults, job
from keras_sharded_emb.distributed.meeting import meet, shared, together
from keras_sharded_emb.internals.cancellation import WatchedCall
from keras_sharded_emb.lookup import phase
from keras_sharded_emb.training import layer_state
from keras_sharded_emb.training.batches import count_examples, to_floatx
from keras_sharded_emb.training.idle import padding_empty_inputs
from keras_sharded_emb.training.losses import joining_loss_objects
from keras_sharded_emb.training.metrics import OutputLossWeight, SharedState, weighing_by_share
from keras_sharded_emb.training.own_steps import checking_gradients
from keras_sharded_emb.training.sequences import folding_time, sizing_stateful_rnns

PURPOSES = {"train": "model.fit", "test": "model.evaluate", "predict": "model.predict"}


class Trace(NamedTuple):
    """`collectives` is a digest of the names of those in `function`."""

    specs: list[tf.TypeSpec]
    function: Callable[..., Any]
    collectives: str


class Step:
    """Runs `train_step`, `test_step` or `predict_step`.

    An axis that has had two sizes stays open, so changing shapes cannot retrace for ever.
    """

    def __init__(self, model: keras.Model, kind: str, given: list[keras.Metric]) -> None:
        self._model, self._kind = model, kind
        # Keras lists a metric given to `compile` only after its first update. A trace that could
        # not read one beforehand is repeated; knowing them here saves that.
        self._given, self._missed_state = given, False
        self.output_losses = OutputLossWeight(model)
        self._traces: dict[str, Trace] = {}
        self._constants = layer_state.version()
        self._found: tuple[Any, Trace | None] = (None, None)

    def __call__(self, batch: Any) -> Any:
        is_training = self._kind == "train"
        if self._model.run_eagerly:
            with phase.running_training_step() if is_training else contextlib.nullcontext():
                return self.run(batch, _is_idle(batch))
        function = (self._find(batch) or self.trace(batch)).function
        self._found = (None, None)
        tensors = [leaf for leaf in tf.nest.flatten(batch) if leaf is not None]
        with phase.running_training_step() if is_training else contextlib.nullcontext():
            if job.size() == 1:
                return function(*tensors)
            call = WatchedCall(function)
            with faults.watching_step(call.has_failed):
                return call.run(*tensors)

    def trace_for(self, batch: Any) -> str | None:
        """The collectives that a step on this batch has, if it needs no new trace."""
        if self._model.run_eagerly or job.size() == 1:
            return "any"
        trace = self._find(batch)
        return None if trace is None else trace.collectives

    def trace_together(self, batch: Any) -> None:
        """Traces where needed. Ranks whose steps would wait for different things are refused."""
        purpose = PURPOSES[self._kind]
        with together(purpose):
            own = self.trace_for(batch) or self.trace(batch).collectives
        first, *others = meet(purpose, own)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise shared(
                    ValueError(
                        f"The steps of ranks 0 and {rank} have different lookups or sums over the "
                        "ranks, so they would wait for each other. Their number must not depend on "
                        "the rank or on its batch: call the table on the whole tensor, and not "
                        "for each time step in TimeDistributed or a Python loop."
                    )
                )

    def run(self, batch: Any, is_idle: bool = False) -> Any:
        """The step's Python code. `is_idle` says that this rank's batch is empty."""
        step = getattr(self._model, f"{self._kind}_step")
        with contextlib.ExitStack() as stack:
            stack.enter_context(phase.stepping(self._kind == "train"))
            stack.enter_context(folding_time())
            stack.enter_context(sizing_stateful_rnns())
            if is_idle:
                stack.enter_context(padding_empty_inputs())
            if not tf.executing_eagerly():
                stack.enter_context(self.output_losses.weighing())
            if job.size() == 1 or self._kind == "predict":
                return step(batch)
            state = SharedState(self._model, self._kind, self._given)
            stack.enter_context(state.noting_new_variables())
            stack.enter_context(weighing_by_share(self._model))
            stack.enter_context(joining_loss_objects())
            if job.rank() == 0:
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
        if job.size() > 1:
            specs = list(map(_with_any_batch_size, specs))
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
        ops = function.graph.get_operations()
        names = [op.name.rpartition("/")[2] for op in ops if op.type.startswith("Horovod")]
        ours = sorted(name for name in names if name.startswith("kse_"))
        trace = Trace(specs, function, hashlib.sha256(ascii(ours).encode()).hexdigest()[:8])
        self._traces[_key(batch)] = trace
        return trace

    def _concrete(self, batch: Any, specs: list[tf.TypeSpec], cast: Callable[[Any], Any]) -> Any:
        present = tf.nest.map_structure(lambda leaf: leaf is not None, batch)
        is_idle, jit_compile = _is_idle(batch), bool(self._model.jit_compile) and job.size() == 1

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


def _with_any_batch_size(spec: Any) -> tf.TypeSpec:
    shape = [None, *spec.shape[1:]] if spec.shape.rank else []
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    kind = tf.SparseTensorSpec if isinstance(spec, tf.SparseTensorSpec) else tf.TensorSpec
    return kind(shape, spec.dtype)


def _fits(spec: tf.TypeSpec, tensor: Any) -> bool:
    return bool(tf.type_spec_from_value(tensor).is_subtype_of(spec))
