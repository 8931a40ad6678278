"""A program for each optimizer, schedule, regularizer, constraint, callback and argument.

A program whose name ends in " alike" is the nearest one that must equal stock Keras, for a name
that differs from it or is refused.
"""

import contextlib
import csv
import http.server
import io
import json
import threading

import keras
import numpy as np
import tensorflow as tf
from end_to_end.conformance.programs import CLASSES, COUNT, IDS, NUMBERS, ROWS, WEIGHTS, Program
from keras import callbacks, constraints, ops, optimizers, regularizers
from keras.optimizers import schedules

# Any two neighbours have every row but the last.
SAME_ROWS = np.arange(COUNT * 4).reshape(COUNT, 4) % 8
OPTIMIZERS, SCHEDULES, REGULARIZERS, CONSTRAINTS, CALLBACKS = {}, {}, {}, {}, {}


def optimized(make, **more):
    return lambda place: Program(compile={"optimizer": make()}, **more)


def every_row_in_each_batch():
    """Two lookups, so that even the last batch has all the rows."""
    return {"x": SAME_ROWS, "body": lambda _, ids, table: table(ids * 0 + ROWS - 1)}


class OwnOptimizer(optimizers.Optimizer):
    def update_step(self, gradient, variable, learning_rate):
        self.assign_sub(variable, learning_rate * ops.tanh(gradient))


class OwnSchedule(schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.05 / ops.cast(1 + step, "float32")


def two_optimizers():
    by_path = optimizers.OptimizerMap(optimizers.SGD(0.02), {".*bias": optimizers.Adam(0.1)})
    return optimizers.MultiOptimizer(by_path)


FROZEN = {"table": {"trainable": False}}
for name in ("Adam", "AdamW", "Ftrl", "RMSprop"):
    kind = getattr(optimizers, name)
    OPTIMIZERS[name] = optimized(lambda kind=kind: kind(0.02))
    OPTIMIZERS[f"{name} alike"] = optimized(
        lambda kind=kind: kind(0.02), **every_row_in_each_batch()
    )
for name in "Adadelta Adafactor Adamax Lamb Lion Muon Nadam ScheduleFreeAdamW".split():
    OPTIMIZERS[name] = optimized(lambda name=name: getattr(optimizers, name)(0.02))
    OPTIMIZERS[f"{name} alike"] = optimized(
        lambda name=name: getattr(optimizers, name)(0.02), **FROZEN
    )
# Built inside Keras's trace, this one would set its state anew at every step.
OPTIMIZERS["ScheduleFreeAdamW alike"] = optimized(
    lambda: optimizers.ScheduleFreeAdamW(0.02), builds_optimizer=True, **FROZEN
)
for name, make in {
    "Optimizer": lambda: OwnOptimizer(0.02),
    "MultiOptimizer": two_optimizers,
    "OptimizerMap": two_optimizers,
}.items():
    OPTIMIZERS[name], OPTIMIZERS[f"{name} alike"] = optimized(make), optimized(make, **FROZEN)
for name, make in {
    "SGD": lambda: optimizers.SGD(0.02, global_clipnorm=1.0, gradient_accumulation_steps=2),
    "Adagrad": lambda: optimizers.Adagrad(0.05, clipnorm=0.5),
    "LossScaleOptimizer": lambda: optimizers.LossScaleOptimizer(optimizers.SGD(0.02), 64.0, 2),
    "get": lambda: optimizers.get("adagrad"),
    "serialize": lambda: optimizers.get(optimizers.serialize(optimizers.SGD(0.02))),
    "deserialize": lambda: optimizers.deserialize(optimizers.serialize(optimizers.SGD(0.02))),
    "legacy": lambda: optimizers.legacy.SGD(),
    "schedules": lambda: optimizers.SGD(schedules.CosineDecay(0.05, 5)),
}.items():
    OPTIMIZERS[name] = optimized(make)

for name, make in {
    "CosineDecay": lambda: schedules.CosineDecay(0.01, 3, warmup_target=0.04, warmup_steps=2),
    "CosineDecayRestarts": lambda: schedules.CosineDecayRestarts(0.04, 2),
    "ExponentialDecay": lambda: schedules.ExponentialDecay(0.04, 2, 0.5, staircase=True),
    "InverseTimeDecay": lambda: schedules.InverseTimeDecay(0.04, 1, 0.5),
    "PiecewiseConstantDecay": lambda: schedules.PiecewiseConstantDecay([1, 3], [0.04, 0.01, 0.02]),
    "PolynomialDecay": lambda: schedules.PolynomialDecay(0.04, 4, 0.01, 2.0),
    "LearningRateSchedule": OwnSchedule,
    "serialize": lambda: schedules.CosineDecay(
        **schedules.serialize(schedules.CosineDecay(0.04, 5))["config"]
    ),
    "deserialize": lambda: schedules.deserialize(
        schedules.serialize(schedules.CosineDecay(0.04, 5))
    ),
}.items():
    SCHEDULES[name] = optimized(lambda make=make: optimizers.SGD(make()))


class OwnRegularizer(regularizers.Regularizer):
    def __call__(self, x):
        return 0.01 * ops.sum(x**4)


class OwnConstraint(constraints.Constraint):
    def __call__(self, w):
        return ops.clip(w, -0.1, 0.9)


def dense_with(**arguments):
    return lambda x, *_: keras.layers.Dense(3, **arguments)(x)


def penalising(make, on_table=False, **more):
    def program(place):
        on_outputs = {} if isinstance(make(), regularizers.OrthogonalRegularizer) else make()
        body = dense_with(kernel_regularizer=make(), activity_regularizer=on_outputs or None)
        table = {"embeddings_regularizer": make()} if on_table else {}
        return Program(**{"body": body, "table": table, "evaluate": {}, **more})

    return program


def constraining(make, on_table=False):
    def program(place):
        table = {"embeddings_constraint": make()} if on_table else {}
        return Program(dense_with(kernel_constraint=make()), table=table)

    return program


for name, make in {
    "L1": lambda: regularizers.L1(0.01),
    "L2": lambda: regularizers.L2(0.01),
    "L1L2": lambda: regularizers.L1L2(0.01, 0.02),
}.items():
    REGULARIZERS[name] = penalising(make, True)
    REGULARIZERS[f"{name} alike"] = penalising(make, True, **every_row_in_each_batch())
for name, make in {
    "OrthogonalRegularizer": regularizers.OrthogonalRegularizer,
    "Regularizer": OwnRegularizer,
}.items():
    REGULARIZERS[name], REGULARIZERS[f"{name} alike"] = penalising(make, True), penalising(make)
REGULARIZERS["get"] = penalising(lambda: regularizers.get("l2"))
REGULARIZERS["serialize"] = penalising(
    lambda: regularizers.get(regularizers.serialize(regularizers.L1()))
)
REGULARIZERS["deserialize"] = penalising(
    lambda: regularizers.deserialize(regularizers.serialize(regularizers.L1L2(0.01, 0.01)))
)

# The initial rows meet these. With others, the first step differs.
CONSTRAINTS["NonNeg"] = constraining(constraints.NonNeg, True)
for name, make in {
    "MaxNorm": lambda: constraints.MaxNorm(1.5, axis=1),
    "MinMaxNorm": lambda: constraints.MinMaxNorm(1.0, 1.5, axis=1),
    "UnitNorm": lambda: constraints.UnitNorm(axis=1),
    "Constraint": OwnConstraint,
}.items():
    CONSTRAINTS[name], CONSTRAINTS[f"{name} alike"] = constraining(make, True), constraining(make)
CONSTRAINTS["get"] = constraining(lambda: constraints.get("non_neg"))
CONSTRAINTS["serialize"] = constraining(
    lambda: constraints.get(constraints.serialize(constraints.MaxNorm(0.5)))
)
CONSTRAINTS["deserialize"] = constraining(
    lambda: constraints.deserialize(constraints.serialize(constraints.UnitNorm()))
)


def validation(place):
    return {"validation_data": place.mine((IDS[::-1], NUMBERS))}


def watched(make, epochs=2, **more):
    def program(place):
        return Program(
            fit={"callbacks": [make(place)], "epochs": epochs, **validation(place)}, **more
        )

    return program


class StopsInMidEpoch(callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        logs["doubled"] = 2 * logs["loss"]

    def on_train_batch_end(self, batch, logs):
        self.model.stop_training = int(self.model.optimizer.iterations) == 5


def callback_list(place):
    def make(model, recorder):
        return callbacks.CallbackList([recorder], True, model=model, epochs=2, steps=3, verbose=0)

    return Program(fit={"callbacks": make})


def csv_logger(place):
    def read():
        with open(place.folder / "log.csv") as file:
            return [{name: float(x) for name, x in row.items()} for row in csv.DictReader(file)]

    return watched(lambda _: callbacks.CSVLogger(place.folder / "log.csv"), observe=read)(place)


def tensor_board(place):
    def read():
        files = sorted(map(str, place.folder.rglob("events.*")))
        events = [event for file in files for event in tf.compat.v1.train.summary_iterator(file)]
        values = [(event.step, value) for event in events for value in event.summary.value]
        return [[x.tag, step, tf.make_ndarray(x.tensor)] for step, x in values if "epoch" in x.tag]

    board = callbacks.TensorBoard(place.folder, write_graph=False)
    return watched(lambda _: board, observe=read)(place)


def remote_monitor(place):
    posts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monitor = callbacks.RemoteMonitor(f"http://127.0.0.1:{server.server_port}", send_as_json=True)
    return watched(lambda _: monitor, observe=lambda: server.shutdown() or posts)(place)


def model_checkpoint(place):
    saver = callbacks.ModelCheckpoint(place.folder / "{epoch}.weights.h5", save_weights_only=True)
    names = lambda: sorted(path.name for path in place.folder.iterdir())  # noqa: E731
    return watched(lambda _: saver, observe=names)(place)


def orbax(place):
    class WithoutOrbax(callbacks.OrbaxCheckpoint):
        """Orbax needs JAX. Whether the callback is let through depends only on its class."""

        __init__ = callbacks.Callback.__init__
        on_train_batch_end = on_epoch_end = on_train_end = __del__ = lambda *_, **__: None
        set_model = callbacks.Callback.set_model

    return WithoutOrbax()


def printing(make):
    """Compares the lines that `make`'s calls print, without their numbers of seconds."""

    def program(place):
        found, output = make(place), io.StringIO()
        redirection = contextlib.redirect_stdout(output)
        redirection.__enter__()

        def read():
            lines = output.getvalue().splitlines()
            return [
                " ".join(x for x in line.split(" - ") if ":" in x or "s" not in x) for line in lines
            ]

        found.observe = read
        return found

    return program


CALLBACKS.update(
    BackupAndRestore=watched(lambda place: callbacks.BackupAndRestore(str(place.folder))),
    CSVLogger=csv_logger,
    Callback=watched(lambda _: StopsInMidEpoch(), 3),
    CallbackList=callback_list,
    EarlyStopping=watched(
        lambda _: callbacks.EarlyStopping(min_delta=9, patience=2, restore_best_weights=True), 9
    ),
    History=watched(lambda _: callbacks.History()),
    LambdaCallback=watched(
        lambda _: callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(n=epoch))
    ),
    LearningRateScheduler=watched(
        lambda _: callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2), 3
    ),
    ModelCheckpoint=model_checkpoint,
    OrbaxCheckpoint=watched(orbax),
    ProgbarLogger=printing(
        lambda place: Program(fit={"callbacks": [callbacks.ProgbarLogger()], "verbose": 2})
    ),
    ReduceLROnPlateau=watched(lambda _: callbacks.ReduceLROnPlateau(min_delta=9, patience=1), 4),
    RemoteMonitor=remote_monitor,
    SwapEMAWeights=lambda place: watched(
        lambda _: callbacks.SwapEMAWeights(),
        compile={"optimizer": optimizers.SGD(0.02, use_ema=True)},
        **FROZEN,
    )(place),
    TensorBoard=tensor_board,
    TerminateOnNaN=watched(
        lambda _: callbacks.TerminateOnNaN(), y=np.where(np.arange(COUNT)[:, None] == 8, np.inf, 1)
    ),
)


class Batches(keras.utils.PyDataset):
    """It notes the calls that it gets."""

    def __init__(self, batches):
        super().__init__()
        self.batches, self.calls = batches, []

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]

    def on_epoch_begin(self):
        self.calls.append("begin")

    def on_epoch_end(self):
        self.calls.append("end")


def two_outputs(**more):
    def head(hidden):
        return [keras.layers.Dense(1, name="b")(hidden), keras.layers.Dense(3, name="a")(hidden)]

    loss = ["mse", keras.losses.SparseCategoricalCrossentropy(from_logits=True)]
    return Program(head=head, y=[NUMBERS, CLASSES], compile={"loss": loss, **more}, evaluate={})


def from_batches(call, **more):
    def program(place):
        data = Batches(place.batches(IDS, NUMBERS))
        given = {
            "x": data,
            "batch_size": None,
            **({} if call == "predict" else {"y": None}),
            **more,
        }
        return Program(**{call: given}, observe=lambda: data.calls)

    return program


def from_dataset(call, **more):
    def program(place):
        data = tf.data.Dataset.from_tensor_slices(place.mine((IDS, NUMBERS)))
        data = data.batch(place.batch_size)
        return Program(**{call: {"x": data, "y": None, "batch_size": None, **more}})

    return program


def given(call, **arguments):
    return lambda place: Program(**{call: arguments})


def validated(**arguments):
    return lambda place: Program(fit={**validation(place), **arguments})


def mixed_precision(place):
    keras.mixed_precision.set_global_policy("mixed_float16")

    def head(hidden):
        return keras.layers.Dense(1, dtype="float32")(hidden)

    return Program(head=head, compile={"auto_scale_loss": False})


COMPILE = {
    "optimizer": given("compile", optimizer="sgd"),
    "loss": lambda place: two_outputs(),
    "loss_weights": lambda place: two_outputs(loss_weights=[0.3, 2.0]),
    "metrics": lambda place: two_outputs(metrics=[["mae"], ["accuracy"]]),
    "weighted_metrics": lambda place: Program(
        sample_weight=WEIGHTS, compile={"weighted_metrics": ["mae"]}, evaluate={}
    ),
    "run_eagerly": lambda place: two_outputs(run_eagerly=True),
    "steps_per_execution": given("compile", steps_per_execution=2),
    "steps_per_execution alike": given("compile", steps_per_execution=3),
    "jit_compile": given("compile", jit_compile=True),
    "auto_scale_loss": mixed_precision,
}
FIT = {
    "x": from_batches("fit"),
    "y": lambda place: Program(y=NUMBERS[:, 0].astype("float64")),
    "batch_size": given("fit", batch_size=None),
    "epochs": given("fit", epochs=3),
    "verbose": printing(given("fit", verbose=2)),
    "callbacks": lambda place: Program(fit={"callbacks": [[StopsInMidEpoch()]]}),
    "validation_split": given("fit", validation_split=0.25),
    "validation_data": lambda place: Program(
        fit={"validation_data": Batches(place.batches(IDS[::-1], NUMBERS, WEIGHTS))}
    ),
    "shuffle": given("fit", shuffle=True),
    "shuffle alike": given("fit", shuffle=True, batch_size=COUNT),
    "class_weight": lambda place: Program(y=CLASSES, fit={"class_weight": {0: 0.5, 2: 3.0}}),
    "sample_weight": lambda place: Program(sample_weight=WEIGHTS),
    "initial_epoch": given("fit", initial_epoch=1, epochs=3),
    "steps_per_epoch": from_batches("fit", steps_per_epoch=2, epochs=4),
    "validation_steps": validated(validation_steps=2),
    "validation_batch_size": validated(validation_batch_size=COUNT),
    "validation_freq": validated(validation_freq=[1, 3], epochs=3),
}
EVALUATE = {
    "x": from_dataset("evaluate"),
    "y": lambda place: Program(evaluate={"y": place.mine(NUMBERS[::-1])}),
    "batch_size": given("evaluate", batch_size=COUNT),
    "verbose": printing(given("evaluate", verbose=2)),
    "sample_weight": lambda place: Program(evaluate={"sample_weight": place.mine(WEIGHTS)}),
    "steps": from_batches("evaluate", steps=2),
    "callbacks": lambda place: Program(evaluate={"callbacks": [callbacks.History()]}),
    "return_dict": given("evaluate", return_dict=True),
}
PREDICT = {
    "x": from_batches("predict"),
    "batch_size": given("predict", batch_size=COUNT),
    "verbose": printing(given("predict", verbose=2)),
    "steps": given("predict", steps=2),
    "callbacks": lambda place: Program(predict={"callbacks": [callbacks.History()]}),
}
