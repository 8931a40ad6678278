"""A program for each name in `keras.losses` and `keras.metrics`."""

import functools

import keras
import numpy as np
import tensorflow as tf
from end_to_end.conformance.programs import CLASSES, NUMBERS, WEIGHTS, Program
from keras import losses, metrics, ops

BINARY = {"y": (CLASSES[:, None] > 0).astype("float32"), "units": (1, "sigmoid")}
ONE_HOT = {"y": np.eye(3, dtype="float32")[CLASSES], "units": (3, "softmax")}
SPARSE = {"y": CLASSES, "units": (3, "softmax")}
REAL = {"y": np.hstack([NUMBERS, NUMBERS[::-1], NUMBERS**2]), "units": (3, "softplus")}
LOSSES, METRICS = {}, {}


def program(task, **more):
    def head(hidden):
        return keras.layers.Dense(*task["units"])(hidden)

    return Program(
        **{"head": head, "y": task["y"], "sample_weight": WEIGHTS, "evaluate": {}, **more}
    )


def made(space, name, args, kwargs):
    found = getattr(space, name)
    if isinstance(found, type):
        return found(*args, **kwargs)
    bound = functools.update_wrapper(functools.partial(found, **kwargs), found)
    return bound if kwargs else found


def loss(task, names, *args, **kwargs):
    for name in names.split():
        LOSSES[name] = lambda place, name=name: program(
            task, compile={"loss": made(losses, name, args, kwargs)}
        )


def with_metric(task, make):
    sparse = "sparse_categorical_crossentropy" if task is SPARSE else "mse"
    return program(
        task, compile={"loss": sparse, "metrics": [make()], "weighted_metrics": [make()]}
    )


def metric(task, names, *args, **kwargs):
    for name in names.split():
        METRICS[name] = lambda place, name=name: with_metric(
            task, lambda: made(metrics, name, args, kwargs)
        )


class OwnLoss(losses.Loss):
    def call(self, y_true, y_pred):
        return ops.sum(ops.abs(y_true - y_pred) ** 3, -1)


class OwnMetric(metrics.Metric):
    def __init__(self):
        super().__init__(name="own")
        self.above, self.count = (self.add_weight((), "zeros") for _ in range(2))

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.above.assign_add(ops.sum(ops.cast(y_pred > y_true, "float32")))
        self.count.assign(self.count + ops.cast(ops.size(y_true), "float32"))

    def result(self):
        return self.above / self.count


def tracking(name):
    """A step of the user's own, which gives the metric one number for the batch."""

    class Tracking(keras.Model):
        def __init__(self, *args):
            super().__init__(*args)
            self.tracker = getattr(metrics, name)(name="tracked")

        def train_step(self, batch):
            with tf.GradientTape() as tape:
                errors = ops.square(self(batch[0], training=True) - batch[1])
                mean = ops.mean(errors)
            self.optimizer.apply(
                tape.gradient(mean, self.trainable_weights), self.trainable_weights
            )
            self.tracker.update_state(mean if name == "Mean" else ops.sum(errors))
            return {"tracked": self.tracker.result(), "untracked": mean}

    return lambda place: Program(make_model=Tracking)


def with_sequences(name):
    def head(hidden):
        return keras.layers.Reshape((4, 3))(keras.layers.Dense(12)(hidden))

    labels = np.stack([CLASSES % 2 + 1, CLASSES], 1)
    return lambda place: Program(head=head, y=labels, compile={"loss": made(losses, name, (), {})})


def with_pairs(name):
    def head(hidden):
        return keras.layers.UnitNormalization()(keras.layers.Dense(3)(hidden))

    def make():
        return losses.Circle(gamma=2.0) if name == "Circle" else losses.circle

    sgd = {"optimizer": "adagrad"}
    return lambda place: Program(head=head, y=CLASSES % 2, compile={"loss": make(), **sgd})


loss(
    BINARY,
    """BinaryCrossentropy BinaryFocalCrossentropy Dice Hinge SquaredHinge Tversky
    binary_crossentropy binary_focal_crossentropy dice hinge squared_hinge tversky""",
)
loss(
    ONE_HOT,
    """CategoricalCrossentropy CategoricalFocalCrossentropy CategoricalHinge KLDivergence
    categorical_crossentropy categorical_focal_crossentropy categorical_hinge kl_divergence""",
)
loss(
    SPARSE,
    """SparseCategoricalCrossentropy SparseCategoricalFocalCrossentropy
    CategoricalGeneralizedCrossEntropy sparse_categorical_crossentropy
    sparse_categorical_focal_crossentropy""",
)
loss(SPARSE, "categorical_generalized_cross_entropy", q=0.5)
loss(
    REAL,
    """CosineSimilarity Huber LogCosh MeanAbsoluteError MeanAbsolutePercentageError
    MeanSquaredLogarithmicError Poisson cosine_similarity huber log_cosh mean_absolute_error
    mean_absolute_percentage_error mean_squared_error mean_squared_logarithmic_error poisson""",
)
loss(REAL, "MeanSquaredError", reduction="mean_with_sample_weight")
LOSSES.update({name: with_sequences(name) for name in ("CTC", "ctc")})
LOSSES.update({name: with_pairs(name) for name in ("Circle", "circle")})
for name, make in {
    "Loss": lambda: OwnLoss(reduction="sum"),
    "get": lambda: losses.get("huber"),
    "serialize": lambda: losses.Huber(**losses.serialize(losses.Huber(0.5))["config"]),
    "deserialize": lambda: losses.deserialize(losses.serialize(losses.Huber(0.5))),
}.items():
    LOSSES[name] = lambda place, make=make: program(REAL, compile={"loss": make()})

metric(
    BINARY,
    """AUC BinaryAccuracy BinaryCrossentropy BinaryIoU FalseNegatives FalsePositives Hinge Precision
    Recall SquaredHinge TrueNegatives TruePositives binary_accuracy binary_crossentropy
    binary_focal_crossentropy hinge squared_hinge""",
)
metric(
    BINARY,
    "PrecisionAtRecall RecallAtPrecision SensitivityAtSpecificity SpecificityAtSensitivity",
    0.5,
)
metric(
    ONE_HOT,
    """CategoricalAccuracy CategoricalCrossentropy CategoricalHinge F1Score FBetaScore KLDivergence
    categorical_accuracy categorical_crossentropy categorical_focal_crossentropy categorical_hinge
    kl_divergence""",
)
metric(ONE_HOT, "TopKCategoricalAccuracy top_k_categorical_accuracy", k=2)
metric(ONE_HOT, "OneHotMeanIoU", 3)
metric(ONE_HOT, "OneHotIoU", 3, [0, 2])
metric(
    SPARSE,
    """SparseCategoricalAccuracy SparseCategoricalCrossentropy sparse_categorical_accuracy
    sparse_categorical_crossentropy""",
)
metric(SPARSE, "SparseTopKCategoricalAccuracy sparse_top_k_categorical_accuracy", k=2)
metric(SPARSE, "MeanIoU", 3, sparse_y_pred=False)
metric(SPARSE, "IoU", 3, [0, 2], sparse_y_pred=False)
metric({**BINARY, "units": (1, "relu")}, "Accuracy")
metric(
    REAL,
    """ConcordanceCorrelation CosineSimilarity LogCoshError MeanAbsoluteError
    MeanAbsolutePercentageError MeanSquaredError MeanSquaredLogarithmicError PearsonCorrelation
    Poisson R2Score RootMeanSquaredError concordance_correlation huber log_cosh mean_absolute_error
    mean_absolute_percentage_error mean_squared_error mean_squared_logarithmic_error
    pearson_correlation poisson""",
)
METRICS.update({name: tracking(name) for name in ("Mean", "Sum")})
for name, make in {
    "Metric": OwnMetric,
    "MeanMetricWrapper": lambda: metrics.MeanMetricWrapper(
        lambda y_true, y_pred: ops.mean(y_pred - y_true, -1), name="bias"
    ),
    "get": lambda: metrics.get("mae"),
    "serialize": lambda: metrics.Poisson(**metrics.serialize(metrics.Poisson())["config"]),
    "deserialize": lambda: metrics.deserialize(metrics.serialize(metrics.Poisson())),
}.items():
    METRICS[name] = lambda place, make=make: with_metric(REAL, make)
