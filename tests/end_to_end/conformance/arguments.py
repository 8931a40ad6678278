"""A program for each argument of `compile`, `fit`, `evaluate` and `predict`."""

import keras
import tensorflow as tf
from end_to_end.conformance.callbacks import StopsInMidEpoch, printing, validation
from end_to_end.conformance.programs import CLASSES, COUNT, IDS, NUMBERS, WEIGHTS, Program
from keras import callbacks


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
