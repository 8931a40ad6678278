"""Small training steps and models that the cases share."""

import keras
import numpy as np
import tensorflow as tf
from support.reference import mine, ragged

import keras_sharded_emb as kse

SGD = keras.optimizers.SGD


def descend(layer, loss, optimizer=None, is_uneven=True):
    """One step of a custom loop, on the sum of all ranks' losses."""
    optimizer = optimizer or kse.DistributedOptimizer(keras.optimizers.SGD(1.0))
    with tf.GradientTape() as tape:
        value = kse.global_sum(tf.reduce_sum(loss())) if is_uneven else loss() * kse.size()
    optimizer.apply(tape.gradient(value, layer.trainable_variables), layer.trainable_variables)


def sent_by(action):
    before = kse.traffic()
    action()
    return {name: count - before[name] for name, count in kse.traffic().items()}


def output_as_loss(y_true, y_pred):
    return y_pred[..., 0]


def bags_model(layer, optimizer=None, **options):
    ids = keras.Input((None,), dtype="int64", ragged=True)
    model = kse.distribute(keras.Model(ids, layer(ids)))
    model.compile(optimizer or SGD(1.0), output_as_loss, **options)
    return model


def train(model, *by_rank, **options):
    bags = mine(*by_rank)
    return model.train_on_batch(ragged(bags), np.zeros(len(bags)), **options)


def batches_of(*by_rank):
    yield from ((ragged(bags), np.zeros(len(bags))) for bags in mine(*by_rank))
