"""A distributed model's own state, and what its loops do before and after their steps."""

import warnings
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_sharded_emb.compat.classes import set_untracked
from keras_sharded_emb.compat.members import parts_of_optimizer
from keras_sharded_emb.compat.ops import draws_unsaved_numbers
from keras_sharded_emb.distributed.job import Job, current_job
from keras_sharded_emb.embedding.layers.discovery import named_tables, replicated_weights, tables_in
from keras_sharded_emb.embedding.lookup.running_step import StepKind
from keras_sharded_emb.embedding.tables.census import count_rows
from keras_sharded_emb.kernels.lag import LagLink
from keras_sharded_emb.training.aliases import Batch, ClassWeight, Logs, StepOutput, UserData
from keras_sharded_emb.training.inputs.coverage import ensure_data_coverage
from keras_sharded_emb.training.inputs.float_ids import make_overflow_check, refuse_float_ids
from keras_sharded_emb.training.inputs.sources import BatchSource
from keras_sharded_emb.training.loop.dispatch import Dispatcher
from keras_sharded_emb.training.loop.feed import Feed, ScheduledStep
from keras_sharded_emb.training.loop.sharing import find_sharing
from keras_sharded_emb.training.optimizers import dense_watch
from keras_sharded_emb.training.optimizers.wrapper import DistributedOptimizer
from keras_sharded_emb.training.replicas.broadcast import (
    check_pipeline,
    check_replicas,
    check_same,
    make_replicas_equal,
)
from keras_sharded_emb.training.resume.metrics import ResumedMetrics
from keras_sharded_emb.training.step.body import Compiled
from keras_sharded_emb.training.step.building import build_model
from keras_sharded_emb.training.step.function import PURPOSES, Step

UNSAVED_NUMBERS = (
    "The step draws random numbers from a generator that no checkpoint holds, so the resumed run "
    "draws others than an uninterrupted one. For an exact resume, give the layer a "
    "keras.random.SeedGenerator, and pass it as the seed of a keras.random function."
)
UNEQUAL_RATES = (
    "The ranks' learning rates are {0.first}, {0.other}, so their models have parted. Change the "
    "rate on every rank alike."
)


class Runner:
    """A distributed model's state, out of the reach of Keras's tracking.

    Attributes:
        input_spec: The inputs of the last call, for the export of a subclassed model.
        steps: The step function of each kind that has been used. Removing one drops its traces.
        shuffle_seed: Orders the arrays in the current `fit`.
        last_logs: What the latest training step returned.
        resumed_metrics: A checkpoint's metrics, which the next step carries on.
        is_resumed: Whether the next training step is the first after a checkpoint's.
        is_broadcast: Whether the ranks' replicated weights have been made equal.
    """

    def __init__(self, job: Job, model: keras.Model) -> None:
        self.job = job
        self.model = model
        # The metrics that were given to `compile`.
        self.compiled = Compiled()
        # Chooses whether a step runs on each rank's own examples, or on those of all.
        self.dispatcher = Dispatcher(job, model)
        self.input_spec: Any = None
        self.steps: dict[StepKind, Step] = {}
        self.shuffle_seed = 0
        self.last_logs: Logs | None = None
        self.resumed_metrics: ResumedMetrics | None = None
        self.is_resumed = False
        self.is_broadcast = False
        self._has_compared_replicas = False
        # For a step that only reads the tables, the number of each link's lag when it was traced.
        self._traced_lags: dict[StepKind, dict[LagLink, int]] = {}

    def open_feed(
        self,
        kind: StepKind,
        x: UserData,
        source: BatchSource,
        arguments: dict[str, object],
        class_weight: ClassWeight,
    ) -> Feed:
        """Returns the feed of `source`, which holds the batches of `x`. It is collective.

        It raises unless the ranks agree on `arguments`, and on the preprocessing in `x`.
        """
        job = self.job
        purpose = PURPOSES[kind]
        self.drop_stale_traces(kind)
        # `distribute`'s option for a step that mixes examples must agree too.
        arguments = {**arguments, "coupling": self.dispatcher.coupling}
        check_same(job, purpose, [f"{name}={value}" for name, value in arguments.items()])
        check_pipeline(job, purpose, x)
        # Whether rank 0 may read the data for all ranks, if their random orders would differ.
        may_centralize = kind != "predict" and self.dispatcher.coupling != "local"
        source = ensure_data_coverage(job, purpose, source, may_centralize)
        lengths = job.all_gather_object(purpose, source.length)
        length = None if None in lengths else max(lengths)
        # It refuses an integer that is too large for its input's type.
        check_batch = make_overflow_check(self.model)
        # Ranks that were all given the same data divide each batch between them.
        sharing = find_sharing(job, purpose, source)
        return Feed(job, purpose, source, class_weight, length, check_batch, sharing)

    def prepare(self, kind: StepKind, batch: Batch) -> bool:
        """Builds the model and its optimizer for `batch`, and gives all rank 0's dense weights.

        It is collective. Returns whether that may have changed a rank's layers.
        """
        model = self.model
        inputs = keras.utils.unpack_x_y_sample_weight(batch)[0]
        # After another `compile`, the model may use layers that it did not before.
        if not self.step_of(kind).has_built_model:
            build_model(model, kind, batch, self._new_step(kind))
            self.step_of(kind).has_built_model = True
        refuse_float_ids(model, inputs)
        self.step_of(kind).refuse_if_outdated()
        if kind == "train" and model.optimizer is not None and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
            self.is_broadcast = False
        if kind == "train" and isinstance(model.optimizer, DistributedOptimizer):
            model.optimizer.claim_tables()
        if kind != "train" and kind not in self._traced_lags:
            self._traced_lags[kind] = _lags_in_traces(model)
        if self.is_broadcast:
            return False
        # From here on, a NaN that training makes can be told from one that the user has set.
        dense_watch.watch(replicated_weights(model))
        make_replicas_equal(self.job, model)
        self.is_broadcast = True
        return True

    def drop_stale_traces(self, kind: StepKind) -> None:
        """Drops a step that a change of its tables' optimizer has made slow, between passes."""
        if any(link.number != number for link, number in self._traced_lags.get(kind, {}).items()):
            del self._traced_lags[kind]
            self.steps.pop(kind, None)

    def step_of(self, kind: StepKind) -> Step:
        """Returns the model's step function of this kind, which is made on first use."""
        if kind not in self.steps:
            self.steps[kind] = self._new_step(kind)
        return self.steps[kind]

    def begin(self, kind: StepKind, steps: list[ScheduledStep]) -> list[ScheduledStep]:
        """Prepares the model for the first steps of a pass, and returns those steps.

        If a layer may have changed, the ids that were sent for them are dropped, and sent again.
        """
        if self.prepare(kind, steps[0].batch_as_read):
            return [scheduled._replace(prepared=None) for scheduled in steps]
        return steps

    def run_steps(self, kind: StepKind, steps: list[ScheduledStep]) -> list[StepOutput]:
        """Runs the steps that one all-to-all has agreed on. Returns their logs or predictions."""
        outputs = []
        may_have_retraced = False
        for scheduled in steps:
            # A step that was not prepared may have replaced a trace on some ranks alone.
            if scheduled.prepared is None and self.job.size > 1:
                may_have_retraced = True
            if may_have_retraced:
                scheduled = scheduled._replace(prepared=None)
            outputs.append(self._run_step(kind, scheduled))
        return outputs

    def note_trained(self, logs: Logs) -> None:
        """Records a training step's logs. After the first, the ranks compare their weights."""
        self.last_logs = logs
        if not self._has_compared_replicas:
            self._has_compared_replicas = True
            self._check_replicas()

    def synchronize_epoch_end(self) -> bool:
        """Returns whether any rank wants to stop training, and sets `stop_training` on all.

        It also raises if the ranks' learning rates or replicated weights differ, and counts each
        table's rows. It is collective.
        """
        model = self.model
        stop = any(self.job.all_gather_object("model.fit", bool(model.stop_training)))
        rates = _learning_rates(model.optimizer)
        self.job.agree("model.fit", rates, UNEQUAL_RATES.format, RuntimeError)
        self._check_replicas()
        count_rows(self.job, "model.fit", named_tables(model).values())
        model.stop_training = stop
        return stop

    def _new_step(self, kind: StepKind) -> Step:
        return Step(self.job, self.model, kind, self.compiled, self.dispatcher.coupling)

    def _check_replicas(self) -> None:
        """Raises if the ranks' replicated weights differ. It is collective."""
        check_replicas(self.job, self.model, self.dispatcher.coupling == "local")

    def _run_step(self, kind: StepKind, scheduled: ScheduledStep) -> StepOutput:
        """Runs one step. If it is the first after a checkpoint, it carries on the saved metrics."""
        step = self.step_of(kind)
        resumed_metrics = self.resumed_metrics
        self.resumed_metrics = None
        if resumed_metrics is not None:
            resumed_metrics.before_first_step()
        output = self.dispatcher.run(step, scheduled)
        if resumed_metrics is not None:
            resumed_metrics.after_first_step()
        if self.is_resumed and kind == "train":
            self.is_resumed = False
            self._warn_of_unsaved_numbers(step)
        return output

    def _warn_of_unsaved_numbers(self, step: Step) -> None:
        """Warns on rank 0 if the step draws from a generator that no checkpoint holds."""
        if self.job.rank != 0:
            return
        saved = self.model.variables
        if any(draws_unsaved_numbers(function, saved) for function in step.functions()):
            warnings.warn(UNSAVED_NUMBERS, stacklevel=1)


def _learning_rates(optimizer: keras.optimizers.Optimizer | None) -> str:
    """Returns the optimizer's learning rate as text, or the rates of the optimizers inside it."""
    optimizers = parts_of_optimizer(optimizer) or filter(None, [optimizer])
    rates = [float(tf.convert_to_tensor(part.learning_rate)) for part in optimizers]
    return " and ".join(map(repr, rates))


def has_runner(model: keras.Model) -> bool:
    """Returns whether `runner_of` has been called for the model."""
    return "_own_runner" in vars(model)


def runner_of(model: keras.Model) -> Runner:
    """Returns a distributed model's `Runner`.

    It is made on first use, since Keras clones a model by calling its class.
    """
    if not has_runner(model):
        set_untracked(model, "_own_runner", Runner(current_job(), model))
    return vars(model)["_own_runner"]


def _lags_in_traces(model: keras.Model) -> dict[LagLink, int]:
    """Returns the number of the lag of each table whose kernels fix that lag in a trace."""
    return {
        local_table.link: local_table.link.number
        for local_table in tables_in(model)
        if local_table.link is not None and not local_table.kernels.follows_links
    }


def plain_logs(logs: Logs | None) -> Logs:
    """Returns the logs in one flat dict, with each scalar as a Python float."""
    flat: Logs = {}
    for name, value in (logs or {}).items():
        if isinstance(value, dict):
            flat.update(plain_logs(value))
        else:
            flat[name] = float(value) if np.ndim(value) == 0 else value
    return flat
