"""The tables' part of an optimizer step, in agreement with Keras's part for the dense weights."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_sharded_emb.distributed.collectives import sum_over_ranks
from keras_sharded_emb.tables.dynamic import DynamicStore
from keras_sharded_emb.training import gradients
from keras_sharded_emb.training.gradients import Terms


class TableStep:
    """Unscales, accumulates, clips and applies table gradients, in the order that Keras does.

    Attributes:
        accumulated: Dense gradients since the last update, kept only if a global norm needs them.
    """

    def __init__(self, optimizer: keras.optimizers.Optimizer, dense_variables: list[Any]) -> None:
        self.optimizer = optimizer
        self._core = core = getattr(optimizer, "inner_optimizer", optimizer)
        self._steps = core.gradient_accumulation_steps or 1
        self.accumulated = {
            id(variable): keras.Variable("zeros", variable.shape, variable.dtype, trainable=False)
            for variable in (dense_variables if core.global_clipnorm and self._steps > 1 else [])
        }

    def __call__(
        self, tables: Terms, variables: list[Any], dense: list[tf.Tensor]
    ) -> list[tf.Tensor]:
        """Returns the dense gradients that make Keras skip or clip as the tables did."""
        core, steps = self._core, self._steps
        may_skip = self.optimizer is not core
        by_norm = core.global_clipnorm or any(trainer.optimizer.clipnorm for trainer in tables)
        by_value = any(trainer.optimizer.clipvalue for trainer in tables)
        if not (may_skip or core.loss_scale_factor or steps > 1 or by_norm or by_value):
            self._update(tables)
            return dense

        scale = tf.cast(self.optimizer.scale_loss(tf.constant(1.0)), tf.float32)
        merged = gradients.scaled(gradients.merge(tables), 1 / scale)
        finite = due = tf.constant(True)
        if steps > 1:
            # The first variable counts every call, where `iterations` counts updates.
            due = tf.equal((core.variables[0].value + 1) % steps, 0)
            totals = gradients.merge({key: [key.pending_gradient(), merged[key]] for key in merged})
            merged = gradients.scaled(totals, 1 / steps)
        norms = gradients.squared_norms(merged) if by_norm or may_skip else {}
        if may_skip:
            checks = [tf.reduce_all(tf.math.is_finite(part)) for part in (*dense, *norms.values())]
            finite = tf.reduce_all(checks)
        if steps > 1:
            when(finite, lambda: _keep_pending(totals, due))
        if core.global_clipnorm:
            squares = list(norms.values())
            dense, factor = self._clip_dense(variables, dense, squares, scale, finite, due)
            merged = gradients.scaled(merged, factor)
            norms = {key: norm * tf.cast(factor, tf.float64) ** 2 for key, norm in norms.items()}
        clipped = {key: [each] for key, each in gradients.clip_each(merged, norms).items()}
        if not (may_skip or steps > 1):
            self._update(clipped)
            return dense
        when(finite & due, lambda: self._update(clipped))
        # A NaN makes the loss scaler skip the step.
        poison = tf.where(finite, 0.0, float("nan"))
        return [gradient + tf.cast(poison, gradient.dtype) for gradient in dense]

    def _clip_dense(
        self,
        variables: list[Any],
        dense: list[tf.Tensor],
        squares: list[tf.Tensor],
        scale: tf.Tensor,
        finite: tf.Tensor,
        due: tf.Tensor,
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Clips by the norm of everything, which leaves Keras's own clipping nothing to do."""
        sums = []
        for variable, gradient in zip(variables, dense, strict=True):
            kept, by = self.accumulated.get(id(variable)), tf.cast(scale, gradient.dtype)
            earlier = 0.0 if kept is None else kept.value * by
            total = gradient + earlier
            sums.append((total, earlier))
            mean = tf.cast(total / (by * self._steps), tf.float64)
            squares = [*squares, tf.reduce_sum(tf.square(mean))]
            if kept is not None:
                waiting = tf.where(due, tf.zeros_like(total), total)
                kept.assign(tf.where(finite, waiting, earlier) / by)
        factor = gradients.clip_factor(tf.add_n(squares), self._core.global_clipnorm)
        # Keras adds the earlier gradients again, so they are taken off here.
        clipped = [
            tf.where(due, total * tf.cast(factor, total.dtype) - earlier, gradient)
            for gradient, (total, earlier) in zip(dense, sums, strict=True)
        ]
        return clipped, factor

    def _update(self, tables: Terms) -> None:
        done = tf.cast(self._core.iterations, tf.int64)
        step, rates = tf.cast(done + 1, tf.float32), {}
        for optimizer in dict.fromkeys(trainer.optimizer for trainer in tables):
            if optimizer is not self._core:
                # Keras reads a schedule at the number of calls, also while it accumulates.
                optimizer.iterations.assign(tf.cast(self._core.variables[0].value, tf.int64))
            rates[optimizer] = tf.cast(tf.convert_to_tensor(optimizer.learning_rate), tf.float32)
        for kernels, trainers in gradients.by_kernels(tables).items():
            kernels.update(
                [key.update(tables[key], rates[key.optimizer], step) for key in trainers]
            )

        counting: list[DynamicStore] = []
        for trainer in tables:
            trainer.constrain(tables[trainer])
            if isinstance(trainer.store, DynamicStore) and trainer.store.counts_keys:
                counting += filter(None, (trainer.store, trainer.store.candidates))
        sizes = [tf.cast(store.keyed.size, tf.float64) for store in counting]
        for store, total_rows in zip(counting, sum_over_ranks(sizes, "kse_rows"), strict=True):
            store.end_step(total_rows)


def _keep_pending(totals: gradients.Merged, applied: tf.Tensor) -> None:
    for trainer, total in totals.items():
        trainer.set_pending(total, applied)


def when(condition: tf.Tensor, action: Callable[[], Any]) -> None:
    def act() -> tf.Tensor:
        action()
        return tf.constant(True)

    tf.cond(condition, act, lambda: tf.constant(False))
