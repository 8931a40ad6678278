"""A model's step function: split or joined, and traced a bounded number of times."""

import hashlib
from typing import Literal, NamedTuple

import keras
import tensorflow as tf

from keras_sharded_emb.analysis.causes import describe
from keras_sharded_emb.analysis.walk import BatchAnalysis
from keras_sharded_emb.compat.calls import DirectCall, WatchedCall
from keras_sharded_emb.compat.failures import allow_silent_failures
from keras_sharded_emb.compat.graphs import current_graph
from keras_sharded_emb.compat.ops import calls_python, our_collectives, seed_states
from keras_sharded_emb.distributed import faults
from keras_sharded_emb.distributed.errors import readable
from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.embedding.layers.variables import local_table_of
from keras_sharded_emb.embedding.lookup.input_distribution import (
    DistributedInputs,
    InputDistribution,
)
from keras_sharded_emb.embedding.lookup.running_step import RunningStep, StepKind
from keras_sharded_emb.embedding.tables.local_table import LocalTable
from keras_sharded_emb.model_inputs.declared import with_shape
from keras_sharded_emb.profiling import stage
from keras_sharded_emb.training.aliases import Batch, StepOutput
from keras_sharded_emb.training.inputs.batches import inner_shapes, tensors_of
from keras_sharded_emb.training.replicas.broadcast import copy_seeds
from keras_sharded_emb.training.replicas.layer_state import vocabularies
from keras_sharded_emb.training.step.body import Compiled, StepBody, coupling_in
from keras_sharded_emb.training.step.traces import ConcreteFunction, Trace, Traces, frozen_parts

Coupling = Literal["join", "refuse", "local"]

# The user's call behind each kind of step, which names its collectives.
PURPOSES = {"train": "model.fit", "test": "model.evaluate", "predict": "model.predict"}
UNEQUAL_STEPS = (
    "The steps of ranks 0 and {0.rank} have different lookups or sums over the ranks, so they "
    "would wait for each other. Their number must not depend on the rank or on its batch: call the "
    "table on the whole tensor, and not for each time step in TimeDistributed or a Python loop."
)
COMPILE_AGAIN = "Set `trainable` alike on every rank, and call compile again after changing it."
UNEQUAL_WEIGHTS = "The steps of ranks 0 and {0.rank} would train different weights. "
EAGER = "it runs eagerly, so that no trace shows whether it keeps examples apart"


class PreparedBatch(NamedTuple):
    """A batch with all that a traced split step needs to run on it.

    Attributes:
        tensors: The batch as a flat list of dense tensors.
        trace: The trace that fits the batch.
        distributed_inputs: The ids that this rank sends, or after a synchronization has received.
        inner_shapes: The sizes of the batch's dense tensors, if the trace pads to a joined length.
    """

    tensors: list[tf.Tensor]
    trace: Trace
    distributed_inputs: DistributedInputs
    inner_shapes: list[list[int]]


class Step:
    """A model's `train_step`, `test_step` or `predict_step`, with its split and joined traces.

    An axis that has had two sizes stays open, so changing shapes cannot retrace for ever.

    Attributes:
        has_built_model: Whether the layers that this step uses have been built.
    """

    def __init__(
        self, job: Job, model: keras.Model, kind: StepKind, compiled: Compiled, coupling: Coupling
    ) -> None:
        self._job = job
        self._model = model
        self.kind = kind
        self._purpose = PURPOSES[kind]
        self._is_local = coupling == "local"
        self.body = StepBody(job, model, compiled)
        self.has_built_model = False
        # The traces for this rank's own examples. On one rank, every trace is among them.
        self._traces = Traces()
        # The traces for steps in which every rank runs on the examples of all.
        self._joined_traces = Traces()
        # Why every step must run in that way, if a trace has shown it.
        self._traced_join_cause: str | None = None
        # Their disks' errors are looked for before each step, where all ranks hear of them.
        self._disk_tables_to_check = self._tables_on_disk() if job.size > 1 else []

    @property
    def join_cause(self) -> str | None:
        """Why every rank must run on all ranks' examples, as a clause. None if it need not."""
        if self._model.run_eagerly and self._job.size > 1 and not self._is_local:
            return EAGER
        return self._traced_join_cause

    @property
    def looks_ahead(self) -> bool:
        """Whether some of a step's work can be done while the one before it runs."""
        return self._job.size > 1 or self.has_tables_on_disk

    @property
    def has_tables_on_disk(self) -> bool:
        """Whether any of the model's tables keeps its rows on a `Disk`."""
        return bool(self._tables_on_disk())

    def prepare_batch(self, batch: Batch) -> PreparedBatch | None:
        """Finds the trace for this rank's batch, and sorts its ids by the rank with their rows.

        Returns None if there is no such trace. It sends nothing, and involves no other rank.
        """
        # This runs in a synchronization, which raises an error on every rank.
        for local_table in self._disk_tables_to_check:
            local_table.check_disk()
        if self._model.run_eagerly or self._traced_join_cause:
            return None
        with stage("input_distribution"):
            trace = self._traces.find(batch)
            if trace is None:
                return None
            tensors = _plain_tensors(batch)
            input_distribution = trace.input_distribution
            if input_distribution is None:
                return PreparedBatch(tensors, trace, DistributedInputs([], [], []), [])
            axes = inner_shapes(batch) if any(input_distribution.are_lengths) else []
            return PreparedBatch(tensors, trace, input_distribution.open(tensors), axes)

    def is_current(self, prepared: PreparedBatch | None) -> bool:
        """Returns whether `prepare_batch` found a trace for the batch that is still in use."""
        if prepared is None or self._model.run_eagerly:
            return False
        return prepared.trace in self._traces

    def prefetch(self, prepared: PreparedBatch | None) -> None:
        """Has the tables on disk fetch the rows that a coming batch will look up."""
        if prepared is None:
            return
        input_distribution = prepared.trace.input_distribution
        if input_distribution is not None:
            input_distribution.prefetch(prepared.tensors, prepared.distributed_inputs)

    def run_split(self, batch: Batch, prepared: PreparedBatch | None) -> StepOutput:
        """Runs the step on this rank's examples. It is collective.

        It calls the trace of `prepared`, whose ids must have arrived. With None it runs eagerly.
        """
        if prepared is None:
            return self.body.run(RunningStep(self.kind, is_local=self._is_local), batch)
        input_distribution = prepared.trace.input_distribution
        further_inputs = []
        if input_distribution is not None and self._job.size > 1:
            further_inputs = input_distribution.further_inputs(prepared.distributed_inputs)
        return self._call(prepared.trace, prepared.tensors, further_inputs)

    def run_joined(self, batch: Batch) -> StepOutput:
        """Runs the step on the examples of all ranks, which every rank has. It is collective."""
        if self._model.run_eagerly:
            return self.body.run(RunningStep(self.kind, is_joined=True), batch)
        trace = self._joined_traces.find(batch)
        digests = self._job.all_gather_object(self._purpose, trace and trace.digest)
        if trace is None or len(set(digests)) > 1:
            with self._job.fail_on_all_ranks(self._purpose):
                trace = trace or self.trace_whole(batch)
            self._agree_on(trace)
        return self._call(trace, _plain_tensors(batch), [])

    def trace_split(self, batch: Batch) -> None:
        """Makes a split trace that fits every rank's batch, or sets `join_cause`. Collective.

        A split trace runs on a rank's own examples. `join_cause` says why the step needs all
        ranks'.
        """
        job = self._job
        if job.size == 1:
            if self._traces.find(batch) is None:
                self.trace_whole(batch)
            return
        specs = _common_specs(job, self._purpose, self._traces.widened(batch, _specs_of(batch)))
        causes = job.all_gather_result(self._purpose, lambda: self._add_split_trace(batch, specs))
        self._traced_join_cause = next(filter(None, causes), None)
        if self._traced_join_cause is None:
            self._agree_on(self._traces.find(batch))
        else:
            self._traces = Traces()

    def trace_whole(self, batch: Batch) -> Trace:
        """Makes, keeps and returns a trace for all ranks' examples. It is not collective."""
        is_joined = self._job.size > 1
        traces = self._joined_traces if is_joined else self._traces
        specs = traces.widened(batch, _specs_of(batch))
        trace = self._trace(batch, specs, [], is_joined=is_joined)
        traces.add(batch, trace)
        return trace

    def functions(self) -> list[ConcreteFunction]:
        """Returns the concrete function of each trace."""
        return [trace.function for trace in (*self._traces, *self._joined_traces)]

    def refuse_if_outdated(self) -> None:
        """Raises if `trainable` has changed since the step was traced.

        Keras sees a new `trainable` when it next traces, and ranks trace at other moments.
        """
        frozen = self._frozen()
        if any(trace.frozen != frozen for trace in (*self._traces, *self._joined_traces)):
            raise ValueError(
                f"`trainable` has changed since this model's last training step. {COMPILE_AGAIN}"
            )

    def _call(
        self, trace: Trace, tensors: list[tf.Tensor], further_inputs: list[tf.Tensor]
    ) -> StepOutput:
        """Calls a trace on a batch's tensors, and on `further_inputs`, such as the ids that came.

        On several ranks the call is watched, since an op that fails would leave the others waiting.
        """
        try:
            if self._job.size == 1:
                return trace.call(tensors)
            call = WatchedCall(trace.call)
            with faults.watching_step(call.has_failed):
                return call.run(tensors, further_inputs)
        except tf.errors.OpError as error:
            raise readable(error) from None

    def _add_split_trace(self, batch: Batch, specs: list[tf.TypeSpec]) -> str | None:
        """Adds a trace for a rank's own examples, of `specs`, unless there is one. Returns None.

        If the step needs all ranks' examples, it returns the cause instead. It raises if such a
        step calls `kse.global_sum` or `kse.all_gather`, since it cannot run on the whole batch
        either.
        """
        known = self._traces.find(batch)
        if known and known.specs == specs:
            return None
        records: list[RunningStep] = []
        try:
            trace = self._trace(batch, specs, records, is_joined=False)
        except Exception as error:
            if self._is_local or any(record.rank_calls for record in records):
                raise
            problem = _first_line(error)
            # As in Keras, a joined step is traced for a batch of a known size. It may fail too.
            self._trace(batch, _specs_of(batch), [], is_joined=True)
            return (
                f"it cannot be traced for a batch of any size ({type(error).__name__}: {problem})"
            )
        step = records[-1]
        coupling = coupling_in(step)
        if coupling is None:
            self._traces.add(batch, trace)
            return None
        if step.rank_calls:
            raise ValueError(
                "The step calls kse.global_sum or kse.all_gather, so it runs on each rank's own "
                f"examples. But {describe(coupling)}, and the ranks do not join that. Use one of "
                "those two functions there too, or nowhere in the step."
            )
        return describe(coupling)

    def _agree_on(self, trace: Trace | None) -> None:
        """Raises unless every rank's trace trains the same weights and has the same collectives.

        It then gives the trace's random generators the same seeds on all ranks. It is collective.
        """
        assert trace is not None
        job = self._job
        job.agree(self._purpose, trace.frozen, (UNEQUAL_WEIGHTS + COMPILE_AGAIN).format)
        job.agree(self._purpose, trace.digest, UNEQUAL_STEPS.format)
        copy_seeds(job, self._purpose, seed_states(trace.function))

    def _trace(
        self, batch: Batch, specs: list[tf.TypeSpec], records: list[RunningStep], *, is_joined: bool
    ) -> Trace:
        """Returns a new trace for batches that are nested like `batch`, with tensors of `specs`.

        The record of each attempt is added to `records`, even if tracing fails. `is_joined` says
        whether the batch has all ranks' examples.
        """
        function = self._concrete_function(batch, specs, records, is_joined)
        input_distribution = records[-1].input_distribution
        frozen = self._frozen()
        if input_distribution is not None:
            input_distribution.finish()
        common_to_all_ranks = (
            our_collectives(function.graph),
            input_distribution and input_distribution.contents,
            frozen,
            [spec.shape.as_list() for spec in specs],
            len(seed_states(function)),
        )
        digest = hashlib.sha256(ascii(common_to_all_ranks).encode()).hexdigest()[:8]
        has_python = self.looks_ahead and calls_python(function.graph.get_operations())
        return Trace(
            specs, function, DirectCall(function), digest, input_distribution, has_python, frozen
        )

    def _concrete_function(
        self, batch: Batch, specs: list[tf.TypeSpec], records: list[RunningStep], is_joined: bool
    ) -> ConcreteFunction:
        """Traces the step's body, again and again until the body asks for no other trace.

        The function takes the batch's tensors in a flat list. Each attempt adds to `records`.
        `is_joined` says whether the batch has all ranks' examples.
        """
        # This keeps the batch's structure, and not its tensors, alive with the trace.
        is_present = tf.nest.map_structure(lambda leaf: leaf is not None, batch)
        jit_compile = bool(self._model.jit_compile) and self._job.size == 1

        def run(*tensors: tf.Tensor) -> StepOutput:
            allow_silent_failures()
            records.append(self._new_record(tensors, is_joined))
            given = iter(tensors)
            leaves = [next(given) if present else None for present in tf.nest.flatten(is_present)]
            return self.body.run(records[-1], tf.nest.pack_sequence_as(is_present, leaves))

        while True:
            function = tf.function(run, specs, autograph=False, jit_compile=jit_compile)
            traced = function.get_concrete_function()
            if not self.body.must_retrace:
                return traced

    def _new_record(self, tensors: tuple[tf.Tensor, ...], is_joined: bool) -> RunningStep:
        """Returns the record of the trace that is beginning, whose inputs are `tensors`.

        Unless `is_joined`, where the batch has all ranks' examples, it may get an input
        distribution, which sends ids ahead of the step, and an analysis of whether the step mixes
        examples.
        """
        is_alone = self._job.size == 1
        graph = current_graph()
        step = RunningStep(self.kind, is_joined, self._is_local and not is_joined, graph)
        if self.looks_ahead and not is_joined:
            step.input_distribution = InputDistribution(
                tensors, vocabularies(self._model), is_alone
            )
        if not (is_alone or is_joined):
            step.analysis = BatchAnalysis(graph)
            step.analysis.add_inputs(tensors)
        return step

    def _tables_on_disk(self) -> list[LocalTable]:
        local_tables = filter(None, map(local_table_of, self._model.weights))
        return [local_table for local_table in local_tables if local_table.is_on_disk]

    def _frozen(self) -> list[list[int]]:
        """Returns the indices of the layers, weights and tables that are not trainable.

        They matter only in training on several ranks, and otherwise the list is empty.
        """
        return frozen_parts(self._model) if self.kind == "train" and self._job.size > 1 else []


def _plain_tensors(batch: Batch) -> list[tf.Tensor]:
    """Returns a batch's tensors in a flat list, with ragged and sparse ones as their components."""
    return list(tf.nest.flatten(tensors_of(batch), expand_composites=True))


def _specs_of(batch: Batch) -> list[tf.TypeSpec]:
    """Returns the exact type and shape of each of a batch's tensors."""
    return list(map(tf.type_spec_from_value, tensors_of(batch)))


def _common_specs(job: Job, purpose: str, specs: list[tf.TypeSpec]) -> list[tf.TypeSpec]:
    """Returns `specs` with None for the batch size, and for each size in which two ranks differ.

    All ranks then trace alike. It is collective.
    """
    by_rank = job.all_gather_object(purpose, [spec.shape.as_list() for spec in specs])
    common = []
    for spec, shapes in zip(specs, zip(*by_rank, strict=True), strict=True):
        shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]
        if shape:
            shape[0] = None
        common.append(with_shape(spec, shape))
    return common


def _first_line(error: Exception) -> str:
    """Returns the first line of an error's message that is not blank, or ""."""
    return next(filter(None, map(str.strip, str(error).splitlines())), "")
