"""The collective loops behind `fit`, `evaluate` and `predict`."""

import contextlib
import functools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_sharded_emb.distributed import faults
from keras_sharded_emb.distributed.job import Job, current_job
from keras_sharded_emb.internals.classes import overrides, set_untracked
from keras_sharded_emb.internals.members import all_layers, parts_of_optimizer
from keras_sharded_emb.internals.ops import draws_unsaved_numbers
from keras_sharded_emb.layers.discovery import named_stores, replicated_weights
from keras_sharded_emb.tables.census import count_rows
from keras_sharded_emb.training.inputs.batches import count_examples
from keras_sharded_emb.training.inputs.float_ids import overflow_check, refuse_float_ids
from keras_sharded_emb.training.inputs.sources import BatchSource
from keras_sharded_emb.training.loop import overlap
from keras_sharded_emb.training.loop.feed import Feed, Round, Turn
from keras_sharded_emb.training.loop.hooks import attentive, ending, resuming
from keras_sharded_emb.training.loop.votes import Ballot, Offer, Wishes, take_vote
from keras_sharded_emb.training.optimizers import dense_watch
from keras_sharded_emb.training.optimizers.wrapper import DistributedOptimizer
from keras_sharded_emb.training.replicas.broadcast import (
    check_pipeline,
    check_replicas,
    check_same,
    make_replicas_equal,
)
from keras_sharded_emb.training.replicas.layer_state import lacks_vocabulary
from keras_sharded_emb.training.resume.metrics import ResumedMetrics
from keras_sharded_emb.training.step.function import PURPOSES, Compiled, Step
from keras_sharded_emb.training.step.idle import padding_empty_inputs
from keras_sharded_emb.training.step.sequences import folding_time

STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}
# The most steps that share a vote. Their batches are all in memory at once.
LONGEST_ROUND = 32
IDLE = (
    "\nThis rank had no examples in this step, so it ran on an empty batch. Make your own layers, "
    "losses and steps accept one, or give every rank the same number of batches."
)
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
        shuffle_seed: Orders this rank's arrays in the current `fit`.
        last_result: What the latest training step returned.
        is_resumed: Whether the next training step is the first after a checkpoint's.
    """

    def __init__(self, job: Job, model: keras.Model) -> None:
        self.job, self.model = job, model
        self.compiled = Compiled()
        self.input_spec: Any = None
        self.steps: dict[str, Step] = {}
        self.shuffle_seed = 0
        self.last_result: Any = None
        self.resumed_metrics: ResumedMetrics | None = None
        self.is_resumed = self.is_broadcast = False
        self._has_compared = False

    def open_feed(
        self, kind: str, x: Any, source: BatchSource, arguments: dict[str, Any], class_weight: Any
    ) -> Feed:
        """The ranks must agree on `arguments`, and on the preprocessing in `x`."""
        job, purpose = self.job, PURPOSES[kind]
        check_same(job, purpose, [f"{name}={value}" for name, value in arguments.items()])
        check_pipeline(job, purpose, x)
        lengths = job.all_gather_object(purpose, source.length)
        length = None if None in lengths else max(lengths)
        return Feed(job, purpose, source, class_weight, length, overflow_check(self.model))

    def prepare(self, kind: str, batch: Any) -> bool:
        """Builds the model and its optimizer, and makes the replicas equal.

        Returns whether that may have changed a rank's layers.
        """
        model = self.model
        inputs = keras.utils.unpack_x_y_sample_weight(batch)[0]
        # After another `compile`, the model may use layers that it did not before.
        if not self.step_of(kind).has_built_model:
            with faults.waiting(PURPOSES[kind]):
                self._build(kind, batch)
            self.step_of(kind).has_built_model = True
        refuse_float_ids(model, inputs)
        self.step_of(kind).warn_if_outdated()
        if kind == "train" and model.optimizer is not None and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
            self.is_broadcast = False
        if kind == "train" and isinstance(model.optimizer, DistributedOptimizer):
            model.optimizer.claim_tables()
        if self.is_broadcast:
            return False
        dense_watch.watch(replicated_weights(model))
        make_replicas_equal(self.job, model)
        self.is_broadcast = True
        return True

    def _build(self, kind: str, batch: Any) -> None:
        """Keras builds during the first step, but the ranks must agree before it."""
        model, is_called = self.model, False

        def is_whole() -> bool:
            return model.built and all(layer.built for layer in model.layers)

        # A lookup that waits for a checkpoint's vocabulary can be traced, but cannot run.
        can_run = not any(map(lacks_vocabulary, all_layers(model))) or model.run_eagerly
        if can_run and not is_whole():
            padding = contextlib.nullcontext() if count_examples(batch) else padding_empty_inputs()
            try:
                with padding, folding_time():
                    model(keras.utils.unpack_x_y_sample_weight(batch)[0])
                is_called = True
            except Exception as error:
                # A step of the user's own need not call the model so, or at all.
                if not overrides(model, f"{kind}_step") or isinstance(error, tf.errors.OpError):
                    raise
                model.built = True
        if not is_whole() and not (is_called and model.run_eagerly):
            Step(self.job, model, kind, self.compiled).trace(batch)

    def step_of(self, kind: str) -> Step:
        if kind not in self.steps:
            self.steps[kind] = Step(self.job, self.model, kind, self.compiled)
        return self.steps[kind]

    def begin(self, kind: str, turns: list[Turn]) -> list[Turn]:
        """Prepares for the first steps of a pass."""
        has_changed = self.prepare(kind, turns[0].batch)
        return [turn._replace(ready=None) for turn in turns] if has_changed else turns

    def step(self, kind: str, turn: Turn) -> Any:
        step, ready, purpose = self.step_of(kind), turn.ready, PURPOSES[kind]
        step.output_losses.set_for(turn.examples)
        if self.model.run_eagerly:
            ready = None
        elif not step.is_current(ready):
            step.trace_on_all_ranks(turn.batch)
            (ready,) = take_vote(
                self.job, purpose, lambda: Ballot(Wishes(), [Offer(0, step.make_ready(turn.batch))])
            ).ready
        if self.is_resumed and kind == "train":
            self.is_resumed = False
            if (
                ready
                and self.job.rank == 0
                and draws_unsaved_numbers(ready.trace.function, self.model.variables)
            ):
                warnings.warn(UNSAVED_NUMBERS, stacklevel=1)
        resumed, self.resumed_metrics = self.resumed_metrics, None
        if resumed is not None:
            resumed.before_first_step()
        with faults.waiting(purpose), _weighing(self.job, turn.batch_fraction):
            try:
                result = step(turn.batch, ready)
            except tf.errors.OpError as error:
                if turn.batch_fraction or faults.is_shutdown(error):
                    raise
                raise type(error)(error.node_def, error.op, error.message + IDLE) from None
        if resumed is not None:
            resumed.after_first_step()
        return result

    def run_pass(
        self, kind: str, feed: Feed, callbacks: Any, limit: int | None, done: int = 0
    ) -> Iterator[Any]:
        """Steps until the data ends, `limit` is reached or a rank stops. Yields each result."""
        model, first = self.model, done
        per_call, end = model.steps_per_execution or 1, math.inf if limit is None else limit
        watchers, is_unwatched = attentive(callbacks), overlap.is_unwatched(callbacks, kind)
        savers = resuming(callbacks)
        may_overlap = overlap.is_enabled() and feed.source.may_read_ahead
        may_overlap = may_overlap and self.step_of(kind).looks_ahead

        def starts_call(step: int) -> bool:
            return (step - first) % per_call == 0

        def length_at(step: int) -> int:
            return int(min(per_call - (step - first) % per_call, end - step, LONGEST_ROUND))

        def vote(step: int) -> Round:
            is_start, after = starts_call(step), step + length_at(step)
            has_hooks = not is_unwatched and (is_start or starts_call(after))
            wishes = Wishes(
                is_start and step > first and bool(getattr(model, STOP_FLAGS[kind])),
                is_start and any(each.needs_attention() for each in watchers),
                may_overlap and step > first and after < end and not has_hooks,
            )
            return feed.next_round(after - step, wishes, self.step_of(kind).make_ready)

        def vote_early(step: int) -> Round:
            taken = vote(step)
            for turn in taken.turns:
                self.step_of(kind).prefetch(turn.ready)
            return taken

        results: list[Any] = []
        feed.is_patient = bool(watchers) and feed.source.may_stall
        feed.hooks.begin()

        def end_batch() -> None:
            logs = {"outputs": results[-1]} if kind == "predict" else results[-1]
            with ending(savers if kind == "train" else []):
                getattr(callbacks, f"on_{kind}_batch_end")(done - 1, logs)

        with contextlib.closing(overlap.EarlyVotes()) as early:
            while done < end:
                wishes, turns = early.result() or vote(done)
                for watcher in watchers if wishes.needs_attention else []:
                    watcher.on_attention()
                if wishes.stop:
                    setattr(model, STOP_FLAGS[kind], True)
                    for saver in savers if kind == "train" else []:
                        saver.on_cut_short()
                    break
                if wishes.waiting:
                    continue
                if len(turns) < length_at(done):
                    feed.close()
                if not turns:
                    break
                if done == first:
                    turns = self.begin(kind, turns)
                is_plain = feed.is_open and all(turn.ready for turn in turns)
                with contextlib.ExitStack() as stack:
                    if wishes.may_overlap and is_plain and not wishes.needs_attention:
                        stack.enter_context(
                            early.during(functools.partial(vote_early, done + len(turns)))
                        )
                    if starts_call(done):
                        getattr(callbacks, f"on_{kind}_batch_begin")(done)
                    results = [self.step(kind, turn) for turn in turns]
                feed.note_done(turns)
                if kind == "train":
                    self.last_result = results[-1]
                if kind == "train" and not self._has_compared:
                    self._has_compared = True
                    check_replicas(self.job, model)
                yield from results
                done += len(turns)
                if not feed.is_open:
                    break
                if starts_call(done):
                    end_batch()
        if not starts_call(done):
            end_batch()
        if not getattr(model, STOP_FLAGS[kind]):
            feed.hooks.end()

    def final_logs(self, results: Iterator[Any]) -> dict[str, Any]:
        """Runs a pass, and returns its metrics, or else what its last step logged."""
        logs = None
        for logs in results:  # noqa: B007
            pass
        return self._logs_after(logs)

    def epoch_logs(self) -> dict[str, Any]:
        """What the present epoch would log if it ended here."""
        return self._logs_after(self.last_result)

    def _logs_after(self, logs: Any) -> dict[str, Any]:
        if logs is None:
            return {}
        metrics = self.model.get_metrics_result()
        return plain(metrics if set(logs) == set(metrics) else logs)

    def train_epoch(
        self, feed: Feed, callbacks: Any, epoch: int, steps: int | None, done: int
    ) -> dict[str, Any]:
        if not feed.is_open:
            feed.open(epoch)
        logs = self.final_logs(self.run_pass("train", feed, callbacks, steps, done))
        if not feed.is_open and (steps is not None or not feed.taken):
            warnings.warn(
                "Your input ran out of data on every rank, so this epoch is short. Repeat the "
                "dataset, or lower steps_per_epoch. A generator gives only one pass.",
                stacklevel=6,
            )
        if steps is None or (feed.length is not None and feed.taken >= feed.length):
            feed.close()
        if not feed.is_open:
            feed.passes.note_end()
        return logs

    def agree_to_stop(self) -> bool:
        model = self.model
        stop = any(self.job.all_gather_object("model.fit", bool(model.stop_training)))
        optimizers = parts_of_optimizer(model.optimizer) or filter(None, [model.optimizer])
        rate = " and ".join(repr(float(tf.convert_to_tensor(x.learning_rate))) for x in optimizers)
        self.job.agree("model.fit", rate, UNEQUAL_RATES.format, RuntimeError)
        check_replicas(self.job, model)
        count_rows(self.job, "model.fit", named_stores(model).values())
        model.stop_training = stop
        return stop


def runner_of(model: keras.Model) -> Runner:
    """Made on first use, since Keras clones a model by calling its class."""
    if "_own_runner" not in vars(model):
        set_untracked(model, "_own_runner", Runner(current_job(), model))
    return vars(model)["_own_runner"]


def plain(logs: Any) -> dict[str, Any]:
    """Logs as Python numbers, or as arrays where they are not scalars."""
    flat: dict[str, Any] = {}
    for name, value in (logs or {}).items():
        if isinstance(value, dict):
            flat.update(plain(value))
        else:
            flat[name] = float(value) if np.ndim(value) == 0 else value
    return flat


@contextlib.contextmanager
def _weighing(job: Job, fraction: float) -> Iterator[None]:
    even = 1 / job.size
    if fraction == even:
        yield
        return
    job.batch_fraction.assign(fraction)
    try:
        yield
    finally:
        job.batch_fraction.assign(even)
