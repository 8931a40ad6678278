"""One table under one optimizer: its rule, its slots, and gradients that wait for an update."""

from typing import Any

import keras
import tensorflow as tf

from keras_sharded_emb.kernels.interface import Bags, Gradient, Update
from keras_sharded_emb.kernels.portable.rows import gather_rows, scatter_rows
from keras_sharded_emb.tables.dynamic import DynamicStore
from keras_sharded_emb.tables.memory import check_fit
from keras_sharded_emb.tables.optimizers import rule_for
from keras_sharded_emb.tables.plan import Plan
from keras_sharded_emb.tables.store import Store


class TableTrainer:
    """What an optimizer keeps for one table.

    Attributes:
        optimizer: The table's own, or else the compiled one.
        pending: The addresses and summed gradients since the last update, under accumulation.
    """

    def __init__(self, store: Store, compiled: keras.optimizers.Optimizer) -> None:
        self.store = store
        self.optimizer = store.table.optimizer or compiled
        self.rule = rule_for(self.optimizer, store.label)
        self.slots: list[Any] = []
        self.pending: list[tf.Variable] = []
        if compiled.gradient_accumulation_steps:
            width = store.output_dim
            with tf.init_scope():
                self.pending = [
                    tf.Variable(tf.zeros(0, tf.int64), shape=(None,), trainable=False),
                    tf.Variable(tf.zeros((0, width)), shape=(None, width), trainable=False),
                ]

    def claim(self) -> None:
        """Takes the table back from another optimizer that has trained it since."""
        store, slots = self.store, self.rule.slots()
        ours = zip(slots, self.slots, strict=True)
        if store.counts_keys and any(store.variables.get(x.name) is not kept for x, kept in ours):
            raise RuntimeError(
                f"{store.label} moves its rows as it evicts, and another optimizer has taken over "
                "their state. Train it with one optimizer, or compile with a new one."
            )
        store.set_slots(type(self.optimizer).__name__, slots, self.slots)

    def update(self, gradients: list[Gradient], rate: tf.Tensor, step: tf.Tensor) -> Update:
        store = self.store
        if isinstance(store, DynamicStore):
            for slot, shards in zip(self.rule.slots(), self.slots, strict=True):
                store.kernels.reserve(shards, store.keyed.size.read_value(), slot.fill)
        return Update(self.rule, rate, step, store.variables["rows"], self.slots, gradients)

    def constrain(self, gradients: list[Gradient]) -> None:
        """Applies the table's constraint to the rows that `gradients` have changed."""
        constraint, shards = self.store.table.embeddings_constraint, self.store.variables["rows"]
        if constraint is not None:
            addresses = tf.unique(tf.concat([gradient.bags.ids for gradient in gradients], 0))[0]
            addresses = tf.boolean_mask(addresses, addresses >= 0)
            scatter_rows(shards, addresses, constraint(gather_rows(shards, addresses)))

    def pending_gradient(self) -> Gradient:
        return Gradient(Bags(self.pending[0].read_value()), self.pending[1].read_value())

    def set_pending(self, gradient: Gradient, applied: Any = False) -> None:
        count = tf.where(applied, 0, tf.size(gradient.bags.ids))
        self.pending[0].assign(gradient.bags.ids[:count], read_value=False)
        self.pending[1].assign(gradient.values[:count], read_value=False)


def build_trainers(
    stores: list[Store], compiled: keras.optimizers.Optimizer
) -> dict[Store, TableTrainer]:
    trainers = {store: TableTrainer(store, compiled) for store in stores}
    sizes = []
    states: dict[Plan, dict[str, int]] = {}
    for store, trainer in trainers.items():
        store.drop_slots()
        state = sum(1 if slot.per_row else store.output_dim for slot in trainer.rule.slots())
        sizes.append((store.table, store.partition, store.output_dim + state, state))
        if store.plan is not None and store.table.name is not None:
            states.setdefault(store.plan, {})[store.table.name] = state
    for plan, widths in states.items():
        plan.check_budget(widths)
    check_fit(sizes)
    for store, trainer in trainers.items():
        trainer.slots = store.set_slots(type(trainer.optimizer).__name__, trainer.rule.slots())
    return trainers
