"""The collective loops behind `fit`, `evaluate` and `predict`."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_sharded_emb.distributed import faults, job
from keras_sharded_emb.distributed.collectives import share
from keras_sharded_emb.distributed.meeting import meet
from keras_sharded_emb.internals.members import all_layers
from keras_sharded_emb.layers.census import count_rows
from keras_sharded_emb.layers.discovery import named_stores
from keras_sharded_emb.training.batches import count_examples
from keras_sharded_emb.training.feed import Feed, Turn
from keras_sharded_emb.training.float_ids import refuse_float_ids
from keras_sharded_emb.training.idle import padding_empty_inputs
from keras_sharded_emb.training.layer_state import lacks_vocabulary
from keras_sharded_emb.training.metrics import overrides
from keras_sharded_emb.training.optimizer import DistributedOptimizer
from keras_sharded_emb.training.replicas import broadcast_variables, check_replicas
from keras_sharded_emb.training.sequences import folding_time
from keras_sharded_emb.training.steps import PURPOSES, Step

STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}
IDLE = (
    "\nThis rank had no examples in this step, so it ran on an empty batch. Make your own layers, "
    "losses and steps accept one, or give every rank the same number of batches."
)


class Runner:
    """A distributed model's state, out of the reach of Keras's tracking.

    Attributes:
        losses: See `losses.global_losses`; None in one process.
        input_spec: The inputs of the last call, for the export of a subclassed model.
        shuffle_seed: Orders this rank's arrays in the current `fit`.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.losses: keras.Model | None = None
        self.input_spec: Any = None
        self.given_metrics: list[keras.Metric] = []
        self.steps: dict[str, Step] = {}
        self.shuffle_seed = 0
        self.is_broadcast = False
        self._has_compared = False
        self._built_for: set[str] = set()

    def prepare(self, kind: str, batch: Any) -> None:
        """Builds the model and its optimizer, and makes the replicas equal."""
        model = self.model
        inputs = keras.utils.unpack_x_y_sample_weight(batch)[0]
        if kind not in self._built_for:
            with faults.waiting(PURPOSES[kind]):
                self._build(kind, batch)
            self._built_for.add(kind)
        refuse_float_ids(model, inputs)
        if kind == "train" and model.optimizer is not None and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
            self.is_broadcast = False
        if kind == "train" and isinstance(model.optimizer, DistributedOptimizer):
            model.optimizer.claim_tables()
        if not self.is_broadcast:
            broadcast_variables(model)
            self.is_broadcast = True

    def _build(self, kind: str, batch: Any) -> None:
        """Keras builds during the first step, but the ranks must agree before it."""
        model, is_called = self.model, False

        def is_whole() -> bool:
            return all(layer.built for layer in model.layers)

        # A lookup that waits for a checkpoint's vocabulary can be traced, but cannot run.
        can_run = not any(map(lacks_vocabulary, all_layers(model))) or model.run_eagerly
        if can_run and not (model.built and is_whole()):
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
        if not (model.built and is_whole()) and not (is_called and model.run_eagerly):
            Step(model, kind, self.given_metrics).trace(batch)

    def step_of(self, kind: str) -> Step:
        if kind not in self.steps:
            self.steps[kind] = Step(self.model, kind, self.given_metrics)
        return self.steps[kind]

    def step(self, kind: str, turn: Turn) -> Any:
        self.step_of(kind).output_losses.set_for(turn.examples)
        if not turn.is_traced and job.size() > 1:
            self.step_of(kind).trace_together(turn.batch)
        with faults.waiting(PURPOSES[kind]), _sharing(turn.share):
            try:
                return self.step_of(kind)(turn.batch)
            except tf.errors.OpError as error:
                if turn.share or faults.is_shutdown(error):
                    raise
                raise type(error)(error.node_def, error.op, error.message + IDLE) from None

    def run_pass(
        self, kind: str, feed: Feed, callbacks: Any, limit: int | None, done: int = 0
    ) -> Iterator[Any]:
        """Steps until the data ends, `limit` is reached or a rank stops. Yields each result."""
        model, first = self.model, done
        per_call = model.steps_per_execution or 1
        watchers = [each for each in callbacks.callbacks if hasattr(each, "wants_attention")]
        result, open_call = None, False
        while limit is None or done < limit:
            stop = done > first and not open_call and getattr(model, STOP_FLAGS[kind])
            attention = any(each.wants_attention for each in watchers)
            turn = feed.next_turn(stop, attention and not open_call, self.step_of(kind).trace_for)
            for watcher in watchers if turn.attention else []:
                watcher.on_attention()
            if turn.stop or (turn.attention and any(meet("model.fit", model.stop_training))):
                setattr(model, STOP_FLAGS[kind], True)
                break
            if turn.batch is None:
                feed.close()
                break
            if done == first:
                self.prepare(kind, turn.batch)
            if not open_call:
                getattr(callbacks, f"on_{kind}_batch_begin")(done)
            result = self.step(kind, turn)
            if kind == "train" and not self._has_compared:
                self._has_compared = True
                check_replicas(model)
            yield result
            done += 1
            open_call = (done - first) % per_call != 0
            if not open_call:
                _end_batch(callbacks, kind, done - 1, result)
        if open_call:
            _end_batch(callbacks, kind, done - 1, result)

    def final_logs(self, results: Iterator[Any]) -> dict[str, Any]:
        """Runs a pass, and returns its metrics, or else what its last step logged."""
        logs = None
        for logs in results:  # noqa: B007
            pass
        if logs is None:
            return {}
        metrics = self.model.get_metrics_result()
        return plain(metrics if set(logs) == set(metrics) else logs)

    def train_epoch(
        self,
        feed: Feed,
        callbacks: Any,
        epoch: int,
        steps: int | None,
        length: int | None,
        done: int,
    ) -> dict[str, Any]:
        if not feed.is_open:
            feed.open(epoch)
        feed.source.on_epoch_begin()
        logs = self.final_logs(self.run_pass("train", feed, callbacks, steps, done))
        if not self.model.stop_training:
            feed.source.on_epoch_end()
        if not feed.is_open and (steps is not None or not feed.taken):
            warnings.warn(
                "Your input ran out of data on every rank, so this epoch is short. Repeat the "
                "dataset, or lower steps_per_epoch. A generator gives only one pass.",
                stacklevel=4,
            )
        if steps is None or (length is not None and feed.taken >= length):
            feed.close()
        return logs

    def agree_to_stop(self) -> bool:
        model = self.model
        optimizers = getattr(model.optimizer, "optimizers", filter(None, [model.optimizer]))
        rate = " and ".join(repr(float(tf.convert_to_tensor(x.learning_rate))) for x in optimizers)
        stops, rates = zip(*meet("model.fit", [bool(model.stop_training), rate]), strict=True)
        if len(set(rates)) > 1:
            raise RuntimeError(
                f"The ranks' learning rates are {', '.join(rates)}, so their models have parted. "
                "Change the rate on every rank alike."
            )
        check_replicas(model)
        count_rows("model.fit", named_stores(model).values())
        model.stop_training = any(stops)
        return any(stops)


def resumed_batches(epoch: int, done: int, steps: int | None, length: int | None) -> int:
    """How many batches of a pass lie before a position, when epochs share one pass."""
    if steps is None:
        return done
    return (epoch % math.ceil(length / steps) if length else epoch) * steps + done


def plain(logs: Any) -> dict[str, Any]:
    """Logs as Python numbers, or as arrays where they are not scalars."""
    flat: dict[str, Any] = {}
    for name, value in (logs or {}).items():
        if isinstance(value, dict):
            flat.update(plain(value))
        else:
            flat[name] = float(value) if np.ndim(value) == 0 else value
    return flat


def _end_batch(callbacks: Any, kind: str, batch: int, result: Any) -> None:
    logs = {"outputs": result} if kind == "predict" else result
    getattr(callbacks, f"on_{kind}_batch_end")(batch, logs)


@contextlib.contextmanager
def _sharing(fraction: float) -> Iterator[None]:
    even = 1 / job.size()
    if fraction == even:
        yield
        return
    share().assign(fraction)
    try:
        yield
    finally:
        share().assign(even)
