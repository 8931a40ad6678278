"""The methods that `distribute` puts between a model's own class and Keras's."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_sharded_emb import keywords
from keras_sharded_emb.compat.classes import copy_without_base
from keras_sharded_emb.compat.members import logs_in_order
from keras_sharded_emb.distributed.errors import readable, without_library_frames
from keras_sharded_emb.embedding.layers.discovery import count_params_of_whole_tables
from keras_sharded_emb.embedding.layers.variables import local_table_of, weights_of
from keras_sharded_emb.embedding.lookup.running_step import StepKind
from keras_sharded_emb.embedding.tables.optimizer_rules import rule_for
from keras_sharded_emb.training.aliases import (
    Batch,
    ClassWeight,
    Logs,
    StepOutput,
    UserCallbacks,
    UserData,
    ValidationFrequency,
    Verbosity,
)
from keras_sharded_emb.training.inputs.batches import has_ragged_or_sparse, join_outputs
from keras_sharded_emb.training.inputs.columns import ColumnMatcher
from keras_sharded_emb.training.inputs.float_ids import make_overflow_check, refuse_float_ids
from keras_sharded_emb.training.inputs.sources import BatchSource, open_batches, split_validation
from keras_sharded_emb.training.loop.callbacks import callback_list, check_callbacks
from keras_sharded_emb.training.loop.epochs import Training
from keras_sharded_emb.training.loop.feed import Feed
from keras_sharded_emb.training.loop.runner import Runner, has_runner, plain_logs, runner_of
from keras_sharded_emb.training.loop.sharing import Sharing, refuse_other_orders
from keras_sharded_emb.training.loop.steps import StepLoop
from keras_sharded_emb.training.loop.synchronization import ControlFlags
from keras_sharded_emb.training.loop.validation import EpochValidation, require_one_validation
from keras_sharded_emb.training.optimizers.wrapper import DistributedOptimizer
from keras_sharded_emb.training.step.body import Compiled
from keras_sharded_emb.training.step.function import PURPOSES
from keras_sharded_emb.training.step.losses import marking_compiled_losses
from keras_sharded_emb.training.summary import summarize

_STEP_OF_FUNCTION: dict[str, StepKind] = {
    "train_function": "train",
    "test_function": "test",
    "predict_function": "predict",
}


def _announcing_failure(method: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a model's method, so that an error on one rank is passed on to the others.

    Bad input is raised under the user's own frames alone, unless Keras's filtering is off.
    """

    @functools.wraps(method)
    def run(model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
        try:
            with runner_of(model).job.announcing_failure():
                return method(model, *args, **kwargs)
        except (ValueError, tf.errors.OpError) as error:
            plain = readable(error)
            if keras.config.is_traceback_filtering_enabled():
                plain.with_traceback(without_library_frames(error.__traceback__))
            raise plain  # noqa: B904

    return run


class CollectiveModel(keras.Model):
    """The base class that `distribute` gives a model, whose loops all ranks run together.

    The signatures are Keras's. A user's own overrides still come first, and reach these through
    `super()`.
    """

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the model. It refuses ids given as floats, and notes the inputs for an export."""
        if args:
            inputs = args[0]
            refuse_float_ids(self, inputs)
            if all(map(tf.is_tensor, tf.nest.flatten(inputs))):
                runner_of(self).input_spec = tf.nest.map_structure(tf.type_spec_from_value, inputs)
        return super().__call__(*args, **kwargs)

    def compile(
        self,
        optimizer: keras.optimizers.Optimizer | str | None = "rmsprop",
        loss: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Compiles as Keras does, and wraps the optimizer in a `DistributedOptimizer`."""
        arguments = keras.tree.flatten([args, kwargs])
        metrics = [argument for argument in arguments if isinstance(argument, keras.Metric)]
        # Keras lists these metrics only after their first update, which is too late for a trace.
        runner_of(self).compiled = Compiled(metrics)
        super().compile(optimizer, loss, *args, **kwargs)
        adopt_compilation(self)

    @tf.autograph.experimental.do_not_convert
    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> tf.Tensor:
        """Returns Keras's loss, and tells the running step that its losses come from `compile`.

        The step may then correct them for the examples that the other ranks have.
        """
        with marking_compiled_losses():
            return super().compute_loss(x, y, y_pred, sample_weight, training)

    @keywords.inherited
    @_announcing_failure
    def fit(
        self,
        x: UserData = None,
        y: UserData = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Verbosity = "auto",
        callbacks: UserCallbacks = None,
        validation_split: float = 0.0,
        validation_data: UserData = None,
        shuffle: bool = True,
        class_weight: ClassWeight = None,
        sample_weight: UserData = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: ValidationFrequency = 1,
    ) -> keras.callbacks.History:
        """Trains as one process would on all ranks' batches together. Every rank must call it."""
        runner = runner_of(self)
        job = runner.job
        steps = _step_limit(steps_per_epoch)
        epochs = min(epochs, keras.config.max_epochs() or epochs)

        # Check the arguments and open the data, on each rank alone.
        with job.fail_on_all_ranks("model.fit"):
            _require_compiled(self, "fit")
            match_columns = ColumnMatcher(self)
            all_data = match_columns((x, y, sample_weight))
            training_data = all_data
            if validation_split and validation_data is None:
                training_data, validation_data = split_validation(all_data, validation_split)
            if inspect.isgenerator(validation_data) and _step_limit(validation_steps) is None:
                require_one_validation(range(initial_epoch, epochs), validation_freq)
            own_seed = int(np.random.randint(2**31)) if shuffle else 0
            get_seed = (lambda: runner.shuffle_seed) if shuffle else None
            source = open_batches(training_data, batch_size, steps, match_columns, get_seed)
            source.rewind()
            callbacks_needed_by_all = check_callbacks(self, callbacks)

        # Agree on them with the other ranks.
        # With coupling="local", each rank's data is its own, even if another has the same.
        if job.size > 1 and runner.dispatcher.coupling != "local":
            # The same arrays, shuffled differently on each rank, would count once for each.
            refuse_other_orders(job, "model.fit", all_data)
        # Ranks that were given the same data must put it in the same order.
        runner.shuffle_seed = job.all_gather_object("model.fit", own_seed)[0]
        common_arguments = {
            "epochs": epochs,
            "initial_epoch": initial_epoch,
            "steps_per_epoch": steps,
            "validation": None if validation_data is None else validation_freq,
            "steps_per_execution": self.steps_per_execution,
            "callbacks": callbacks_needed_by_all,
        }
        feed = runner.open_feed("train", x, source, common_arguments, class_weight)

        # Train.
        own_callbacks = callback_list(
            self, callbacks, verbose, add_history=True, epochs=epochs, steps=steps or feed.length
        )
        # The first step copies rank 0's dense weights to the others again.
        runner.is_broadcast = False
        self.stop_training = False
        if not self.built:
            _build_from_first_batch(runner, feed, initial_epoch)
            if source.py_dataset is not None:
                # Its epoch hook, which is yet to run, may change the batch that was read.
                feed.close()
        validation_size = validation_batch_size or batch_size
        validation = EpochValidation(
            self, validation_data, validation_size, validation_steps, validation_freq
        )
        Training(runner, feed, own_callbacks, epochs, steps, validation).run(initial_epoch)
        return self.history

    @keywords.inherited
    @_announcing_failure
    def evaluate(
        self,
        x: UserData = None,
        y: UserData = None,
        batch_size: int | None = None,
        verbose: Verbosity = "auto",
        sample_weight: UserData = None,
        steps: int | None = None,
        callbacks: UserCallbacks = None,
        return_dict: bool = False,
    ) -> Logs | list[float] | float:
        """Returns the loss and the metrics over all ranks' data. Every rank must call it."""
        _require_compiled(self, "evaluate")
        data = (x, y, sample_weight)
        steps = _step_limit(steps)
        feed, own_callbacks = _open_pass(self, "test", data, batch_size, steps, callbacks, verbose)
        self.stop_evaluating = False
        own_callbacks.on_test_begin()
        self.reset_metrics()
        logs = StepLoop(runner_of(self), "test", feed, own_callbacks, steps).final_logs()
        if not (feed.taken or self.stop_evaluating):
            raise ValueError(
                "No rank has any data to evaluate. A generator gives one pass only: for more, as "
                "in validation_data, use arrays, a tf.data.Dataset or a PyDataset."
            )
        if not feed.is_open:
            feed.check_first_pass()
        own_callbacks.on_test_end(logs)
        return logs if return_dict else logs_in_order(self, logs)

    @keywords.inherited
    @_announcing_failure
    def predict(
        self,
        x: UserData,
        batch_size: int | None = None,
        verbose: Verbosity = "auto",
        steps: int | None = None,
        callbacks: UserCallbacks = None,
    ) -> StepOutput:
        """Returns the predictions for this rank's own `x`. Every rank must call it."""
        data = (x, None, None)
        steps = _step_limit(steps)
        feed, own_callbacks = _open_pass(
            self, "predict", data, batch_size, steps, callbacks, verbose
        )
        self.stop_predicting = False
        own_callbacks.on_predict_begin()
        outputs = list(StepLoop(runner_of(self), "predict", feed, own_callbacks, steps))
        own_callbacks.on_predict_end()
        if not outputs:
            raise ValueError("No rank has any data to predict. Give at least one of them some.")
        return join_outputs(outputs, has_ragged_or_sparse(feed.empty))

    @keywords.inherited
    def train_on_batch(
        self,
        x: UserData,
        y: UserData = None,
        sample_weight: UserData = None,
        class_weight: ClassWeight = None,
        return_dict: bool = False,
    ) -> Logs | list[float] | float:
        """Trains on all ranks' batches as one, and returns its logs. Every rank must call it."""
        logs = plain_logs(_one_step(self, "train", (x, y, sample_weight), class_weight))
        return logs if return_dict else logs_in_order(self, logs)

    @keywords.inherited
    def test_on_batch(
        self,
        x: UserData,
        y: UserData = None,
        sample_weight: UserData = None,
        return_dict: bool = False,
    ) -> Logs | list[float] | float:
        """Returns the loss and metrics of all ranks' batches as one. Every rank must call it."""
        logs = plain_logs(_one_step(self, "test", (x, y, sample_weight)))
        return logs if return_dict else logs_in_order(self, logs)

    @keywords.inherited
    def predict_on_batch(self, x: UserData) -> StepOutput:
        """Returns the predictions for this rank's own batch. Every rank must call it."""
        return join_outputs([_one_step(self, "predict", (x,))])

    def __setattr__(self, name: str, value: Any) -> None:
        """Sets an attribute. As in Keras, `train_function = None` drops that step's traces."""
        if value is None and name in _STEP_OF_FUNCTION and has_runner(self):
            runner_of(self).steps.pop(_STEP_OF_FUNCTION[name], None)
        super().__setattr__(name, value)

    def make_train_function(self, force: bool = False) -> None:
        """With `force`, drops the training step's traces. The next step makes new ones."""
        if force:
            runner_of(self).steps.pop("train", None)

    def make_test_function(self, force: bool = False) -> None:
        """With `force`, drops the test step's traces. The next step makes new ones."""
        if force:
            runner_of(self).steps.pop("test", None)

    def make_predict_function(self, force: bool = False) -> None:
        """With `force`, drops the prediction step's traces. The next step makes new ones."""
        if force:
            runner_of(self).steps.pop("predict", None)

    def summary(self, line_length: int | None = None, *args: Any, **kwargs: Any) -> None:
        """Prints Keras's summary on rank 0, with the sizes of whole tables."""
        summarize(runner_of(self).job, self, super().summary, line_length, *args, **kwargs)

    def count_params(self) -> int:
        """Returns the number of weights, with whole tables and not this rank's shards."""
        return count_params_of_whole_tables(self)

    def quantize(self, *args: Any, **kwargs: Any) -> Any:
        """Quantizes as Keras does, and drops the traces, which hold the replaced variables."""
        runner_of(self).steps.clear()
        return super().quantize(*args, **kwargs)

    def get_compile_config(self) -> dict[str, Any] | None:
        """Returns Keras's config, but with the wrapped optimizer, whose variables a file holds."""
        config = super().get_compile_config()
        if config and self.optimizer is not None:
            config["optimizer"] = keras.optimizers.serialize(self.optimizer)
        return config

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Compiles a loaded model as Keras would have if it had not been distributed."""
        # Keras leaves a model uncompiled if its class has a `compile`, and this one has.
        if type(self).compile is not CollectiveModel.compile:
            super().compile_from_config(config)
            return
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None and self.built:
            self.optimizer.build(self.trainable_variables)

    def __reduce__(self) -> Any:
        """Pickles the model as one of its own class, as it was before `distribute`."""
        return keras.Model.__reduce__(copy_without_base(self, CollectiveModel))

    def save(self, *args: Any, **kwargs: Any) -> Any:
        """Saves the model as one of its own class, as it was before `distribute`."""
        return keras.Model.save(copy_without_base(self, CollectiveModel), *args, **kwargs)


def adopt_compilation(model: CollectiveModel) -> None:
    """Adapts a model that Keras has just compiled to the ranks.

    It drops the old traces, makes a `DistributedOptimizer` the outermost optimizer, and on several
    ranks turns XLA off. It raises if that optimizer cannot train a table that has none of its own.
    """
    runner = runner_of(model)
    runner.steps.clear()
    if model.optimizer is not None:
        if not isinstance(model.optimizer, DistributedOptimizer):
            model.optimizer = DistributedOptimizer(model.optimizer)
        for local_table in filter(None, map(local_table_of, model.trainable_weights)):
            if local_table.table.optimizer is None:
                # This raises if the optimizer cannot update a table row by row.
                rule_for(model.optimizer.core, local_table.table, weights_of(local_table))
    if runner.job.size > 1:
        model.jit_compile = False


def _build_from_first_batch(runner: Runner, feed: Feed, epoch: int) -> None:
    """Starts to read the data, and builds the model from its first batch, which is not used up.

    Callbacks such as a checkpoint's need the weights before the first step. It is collective.
    """
    feed.open(epoch)
    if feed.peek() is not None:
        runner.prepare("train", feed.peek())


def _open_pass(
    model: CollectiveModel,
    kind: StepKind,
    data: tuple[UserData, UserData, UserData],
    batch_size: int | None,
    steps: int | None,
    callbacks: UserCallbacks,
    verbose: Verbosity,
) -> tuple[Feed, keras.callbacks.CallbackList]:
    """Starts a pass over the data for `evaluate` or `predict`. It is collective.

    Returns the `Feed` that gives this rank's batches, and this rank's callbacks.
    """
    runner = runner_of(model)
    with runner.job.fail_on_all_ranks(PURPOSES[kind]):
        source = open_batches(data, batch_size, steps, ColumnMatcher(model))
        if kind == "test":
            source.rewind()
    feed = runner.open_feed(kind, data[0], source, {"steps": steps}, None)
    feed.open(0)
    if not isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = callback_list(
            model, callbacks, verbose, add_history=False, epochs=1, steps=steps or feed.length
        )
    return feed, callbacks


@_announcing_failure
def _one_step(
    model: CollectiveModel, kind: StepKind, batch: Batch, class_weight: ClassWeight = None
) -> StepOutput:
    """Runs one step on each rank's `batch`, for the `*_on_batch` methods. It is collective."""
    if kind != "predict":
        _require_compiled(model, f"{kind}_on_batch")
        model.reset_metrics()
    runner = runner_of(model)
    runner.drop_stale_traces(kind)
    job = runner.job
    source = BatchSource(lambda *_: map(ColumnMatcher(model), [batch]))
    check_batch = make_overflow_check(model)
    # On several ranks, only the batch can tell whether all were given the same one.
    sharing = Sharing(None if job.size > 1 else False)
    feed = Feed(job, f"model.{kind}_on_batch", source, class_weight, 1, check_batch, sharing)
    feed.open(0)
    steps = feed.next_round(1, ControlFlags(), runner.step_of(kind).prepare_batch).steps
    return runner.run_steps(kind, runner.begin(kind, steps))[0]


def _step_limit(steps: int | None) -> int | None:
    """Returns the most steps that an epoch may take, or None for the whole pass.

    As in Keras, 0 and -1 mean the whole pass, and its debugging setting caps any limit.
    """
    limits = [steps, keras.config.max_steps_per_epoch()]
    return min((limit for limit in limits if limit and limit > 0), default=None)


def _require_compiled(model: keras.Model, method: str) -> None:
    if not model.compiled:
        raise ValueError(f"You must call `compile()` before `{method}()`.")
