"""Builds a program's compiled model, with a sharded table or as stock Keras."""

import keras
import numpy as np
import tensorflow as tf
from ranks.cases.random_steps import forms, ops
from ranks.cases.random_steps.programs import ROWS

import keras_sharded_emb as kse

RATE = 0.2


class StockTable(keras.Layer):
    """A whole table with a dense gradient, which sums a repeated id's. -1 pads a bag."""

    def __init__(self, values, kind):
        super().__init__()
        self.kind = kind
        self.rows = self.add_weight(shape=values.shape, initializer="zeros")
        self.rows.assign(values)

    def compute_output_spec(self, ids):
        if self.kind in ("sum", "mean"):
            return keras.KerasTensor((None, ops.SIZE))
        return keras.KerasTensor(ops.SHAPE)

    def compute_mask(self, ids, previous_mask=None):
        if self.kind == "masked":
            return keras.ops.not_equal(ids, 0)
        return None

    def call(self, ids):
        hot = tf.one_hot(ids, ROWS)
        if self.kind in ("sum", "mean"):
            hot = tf.reduce_sum(hot, 1)
        if self.kind == "mean":
            hot = tf.math.divide_no_nan(hot, tf.reduce_sum(hot, 1, keepdims=True))
        return hot @ self.rows


class Mix(keras.Layer):
    """Scales the table's vectors by a weight, and adds the other inputs."""

    def __init__(self):
        super().__init__()
        self.supports_masking = True
        self.gamma = self.add_weight(shape=(ops.WIDTH,), initializer="ones", name="gamma")

    def compute_output_spec(self, vectors, noise, history=None):
        return keras.KerasTensor(ops.SHAPE)

    def call(self, vectors, noise, history=None):
        if vectors.shape.rank == 2:
            vectors = ops.back(vectors)
        if history is not None:
            noise += ops.column(tf.reduce_sum(history, 1))
        return vectors * self.gamma + noise


class Penalty(keras.Layer):
    def __init__(self, loss):
        super().__init__()
        self.supports_masking = True
        self.loss_of = loss

    def compute_output_spec(self, x, target):
        return keras.KerasTensor(ops.SHAPE)

    def call(self, x, target):
        self.add_loss(self.loss_of(target, x))
        return x


class Builder:
    """Makes one model of a program. Both kinds start from the same weights."""

    def __init__(self, program, is_stock):
        self.program = program
        self.parts = program.parts
        self.is_stock = is_stock
        self.rng = np.random.default_rng(program.seed)
        self.table = self.make_table()
        self.mix = Mix()
        slots = sorted(slot for slot in self.parts if slot.startswith("layer"))
        self.body = [ops.make_layer(self.parts[slot]) for slot in slots]
        self.penalties = []
        if program.has("add_loss"):
            self.penalties.append(Penalty(self.scalar("add_loss")))
        self.head = keras.layers.Dense(ops.WIDTH, kernel_initializer="zeros")
        self.dense_layers = [self.mix, *self.body, *self.penalties, self.head]

    def make_table(self):
        kind = self.program.table
        width = ops.SIZE if self.program.is_pooled else ops.WIDTH
        values = self.rng.uniform(-0.5, 0.5, (ROWS, width)).astype("float32")
        if self.is_stock:
            return StockTable(values, kind)
        if self.program.is_pooled:
            return kse.ShardedEmbedding(ROWS, width, weights=[values], combiner=kind)
        return kse.ShardedEmbedding(ROWS, width, weights=[values], mask_zero=kind == "masked")

    def errors(self, site):
        """Returns the function from targets and predictions to a site's errors."""
        op = ops.OPS[self.parts[f"{site} op"]]
        return lambda y_true, y_pred: tf.square(ops.apply(op, y_pred) - y_true)

    def reduction(self, slot):
        if self.is_stock and self.parts[slot] in forms.HOROVOD_REDUCTIONS:
            return tf.reduce_mean
        return forms.REDUCTIONS[self.parts[slot]]

    def scalar(self, site):
        """Returns the function from targets and predictions to a site's loss."""
        errors = self.errors(site)
        reduce = self.reduction(f"{site} reduction")
        return lambda y_true, y_pred: reduce(errors(y_true, y_pred))

    def forward(self, x, **training):
        hidden = self.mix(self.table(x["ids"]), x["noise"], x.get("history"))
        for layer in self.body:
            hidden = layer(hidden, **training)
        for layer in self.penalties:
            hidden = layer(hidden, x["noise"])
        return self.head(hidden)

    def inputs(self):
        if self.program.is_pooled and not self.is_stock:
            ids = keras.Input((None,), dtype="int64", ragged=True, name="ids")
        else:
            ids = keras.Input((ops.LENGTH,), dtype="int64", name="ids")
        inputs = {"ids": ids, "noise": keras.Input(ops.SHAPE[1:], name="noise")}
        if self.program.refusal == "other axes":
            inputs["history"] = keras.Input((None,), name="history")
        return inputs

    def dense_weights(self):
        return [weight for layer in self.dense_layers for weight in layer.weights]

    def rows(self):
        if self.is_stock:
            return self.table.rows.numpy()
        return np.asarray(self.table.read_rows(range(ROWS)))

    def model(self):
        inputs = self.inputs()
        outputs = self.forward(inputs)
        for weight in self.dense_weights():
            if weight.trainable:
                middle = 1.0 if weight.name == "gamma" else 0.0
                weight.assign(self.rng.uniform(middle - 0.7, middle + 0.7, weight.shape))
        kind = self.model_class()
        model = kind() if self.program.is_subclassed else kind(inputs, outputs)
        metrics = None
        if self.program.has("metric"):
            metrics = [forms.METRICS[self.parts["metric form"]](self.errors("metric"))]
        # A sum over every token would make the steps large enough to magnify rounding.
        is_sum = self.parts.get("loss keras_reduction") == "sum"
        model.compile(
            keras.optimizers.SGD(RATE),
            self.compiled_loss(),
            loss_weights=0.1 if is_sum else None,
            metrics=metrics,
            run_eagerly=self.is_stock,
            jit_compile=False,
        )
        return model

    def compiled_loss(self):
        form = self.parts["loss form"]
        reduction = self.parts.get("loss keras_reduction")
        if form in forms.KERAS_LOSSES:
            return getattr(keras.losses, form)(reduction=reduction)
        errors = self.errors("loss")

        def token_losses(y_true, y_pred):
            return tf.reduce_mean(errors(y_true, y_pred), -1)

        function = self.scalar("loss") if "loss reduction" in self.parts else token_losses
        if form == "function":
            return function
        return forms.OwnLoss(function, reduction)

    def model_class(self):
        """Makes a class that overrides only the methods in which the program has parts."""
        builder = self

        class Subclassed(keras.Model):
            def __init__(self):
                super().__init__()
                self.held = [builder.table, *builder.dense_layers]
                self.built = True

            def call(self, x, training=False):
                return builder.forward(x, training=training)

        class OwnLoss(keras.Model):
            def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
                compiled = super().compute_loss(x, y, y_pred, sample_weight, training)
                return compiled + builder.scalar("compute_loss")(y, y_pred)

        class OwnTrainStep(keras.Model):
            def train_step(self, data):
                return builder.train_step(self, data)

        class OwnPredictStep(keras.Model):
            def predict_step(self, data):
                op = ops.OPS[builder.parts["predict_step op"]]
                return ops.apply(op, super().predict_step(data))

        sites = {
            "compute_loss": OwnLoss,
            "train_step": OwnTrainStep,
            "predict_step": OwnPredictStep,
        }
        bases = [kind for site, kind in sites.items() if self.program.has(site)]
        if self.program.is_subclassed:
            bases.append(Subclassed)
        if not bases:
            return keras.Model
        return type("RandomModel", tuple(bases), {})

    def train_step(self, model, data):
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        dense = [weight for weight in self.dense_weights() if weight.trainable]
        weights = [*dense, *self.table.trainable_weights]
        with tf.GradientTape() as tape:
            y_pred = model(x, training=True)
            errors = self.errors("train_step")(y, y_pred)
            loss = model.compute_loss(x, y, y_pred, sample_weight)
            loss += self.reduction("train_step reduction")(errors)
            target = loss
            if "train_step target" in self.parts:
                target = forms.ALONG_TARGETS[self.parts["train_step target"]](loss, errors)
        gradients = tape.gradient(target, weights)
        logs = {"own_loss": loss, "log": self.reduction("train_step log")(errors)}
        treatment = self.parts["train_step gradients"]
        if treatment == "clipped by the norm of all":
            gradients, _ = tf.clip_by_global_norm(gradients, 0.1)
        elif treatment == "the norm of all is logged":
            logs["norm"] = tf.linalg.global_norm(gradients)
        else:
            own = [tf.convert_to_tensor(gradient) for gradient in gradients[: len(dense)]]
            gradients[: len(dense)] = forms.GRADIENTS[treatment](own, dense, errors)
        model.optimizer.apply_gradients(zip(gradients, weights, strict=True))
        return {**model.compute_metrics(x, y, y_pred, sample_weight), **logs}
