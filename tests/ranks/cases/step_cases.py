"""What a step of `fit` waits for, and what travels while it runs. For two ranks."""

import os
import threading
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.marks import runs_on
from support.reference import PlainTable, close, kernel_sets, whole
from support.steps import SGD, sent_by

import keras_sharded_emb as kse
from keras_sharded_emb.distributed.host import Host
from keras_sharded_emb.distributed.job import current_job
from keras_sharded_emb.training.loop.feed import Feed

WORDS = np.array(["a", "b", "c", "d", "e", "f"])
BATCH = 4


def examples(rank, count):
    random = np.random.default_rng(rank)
    x = {
        "word": random.choice(WORDS, count).astype(object),
        "history": random.integers(-1, 30, (count, 3)),
        "user": random.integers(40, size=count),
    }
    x["history"][:, 0] = np.abs(x["history"][:, 0])
    y = {"click": random.integers(2, size=(count, 1)), "next": random.integers(3, size=(count, 3))}
    return x, y, {"click": random.random(count), "next": random.random((count, 3))}


def tasks_model(embed, **options):
    """Two outputs, one of them masked, with metrics of several types."""
    inputs = {
        "word": keras.Input((), dtype="string", name="word"),
        "history": keras.Input((3,), dtype="int64", name="history"),
        "user": keras.Input((), dtype="int64", name="user"),
    }
    word = keras.layers.StringLookup(vocabulary=WORDS.tolist())(inputs["word"])
    vectors = embed({**inputs, "word": word})
    first = keras.initializers.GlorotUniform(1)
    joined = keras.layers.Concatenate()([vectors["word"], vectors["user"]])
    outputs = {
        "click": keras.layers.Dense(1, "sigmoid", kernel_initializer=first)(joined),
        "next": keras.layers.Dense(3, "softmax", kernel_initializer=first)(vectors["history"]),
    }
    model = keras.Model(inputs, outputs)
    model.compile(
        SGD(0.5),
        {"click": "binary_crossentropy", "next": "sparse_categorical_crossentropy"},
        metrics={"click": [keras.metrics.AUC(name="auc"), "accuracy"], "next": ["accuracy"]},
        **options,
    )
    return model


def collection(users):
    tables = {
        "word": kse.Table("words", 7, 2, seed=1, placement="rows"),
        "history": kse.Table("items", 30, 4, seed=2, placement="rows"),
        "user": users,
    }
    padding = {"history": -1}
    features = {x: kse.Feature(table, padding_id=padding.get(x)) for x, table in tables.items()}
    return kse.EmbeddingCollection(features)


def changing_users(capacity):
    return kse.Table("users", None, 2, seed=3, admit_after=2, capacity=capacity)


def batches(rank, count):
    return tf.data.Dataset.from_tensor_slices(examples(rank, count)).batch(BATCH)


def early_synchronizations(action):
    """How often `action` synchronizes while a step runs."""
    threads, next_round = [], Feed.next_round

    def noting(*arguments):
        threads.append(threading.current_thread())
        return next_round(*arguments)

    with mock.patch.object(Feed, "next_round", noting):
        action()
    return sum(thread is not threading.main_thread() for thread in threads)


@runs_on(2)
def case_overlapped_steps_equal_stock_keras():
    layer = collection(kse.Table("users", 40, 2, seed=3, placement="rows"))
    plain = {x: PlainTable(whole(layer.tables[f.table.name])) for x, f in layer.features.items()}
    stock = tasks_model(lambda ids: {name: table(ids[name]) for name, table in plain.items()})
    model, counts, logs = kse.distribute(tasks_model(layer)), (22, 13), {}

    def joined(step):
        parts = [tf.nest.flatten(examples(rank, count)) for rank, count in enumerate(counts)]
        rows = slice(step * BATCH, (step + 1) * BATCH)
        leaves = [tf.constant(np.concatenate([x[rows], y[rows]])) for x, y in zip(*parts)]  # noqa: B905
        return tf.nest.pack_sequence_as(examples(0, 1), leaves)

    data = batches(kse.rank(), counts[kse.rank()])
    assert (
        early_synchronizations(lambda: logs.update(model.fit(data, epochs=2, verbose=0).history))
        >= 6
    )
    all_joined = tf.data.Dataset.from_generator(
        lambda: map(joined, range(6)), output_signature=data.element_spec
    )
    expected = stock.fit(all_joined, epochs=2, verbose=0).history
    for name in (name for name in expected if name == "loss" or "loss" not in name):
        close(logs[name], expected[name])
    for name, feature in layer.features.items():
        close(whole(layer.tables[feature.table.name]), plain[name].table.numpy())


@runs_on(slow=[2])
def case_outputs_and_metrics_add_no_collective():
    model, data = (
        kse.distribute(tasks_model(collection(changing_users(99)))),
        batches(kse.rank(), 48),
    )
    for run, expected in ((model.fit, 4), (model.evaluate, 3), (model.predict, 2)):
        _, short, long = (
            sent_by(lambda: run(data.take(steps), verbose=0))["collectives"] for steps in (1, 3, 8)
        )
        assert long - short == expected * 5


@runs_on(slow=[2])
def case_overlap_keeps_the_bits_while_rows_come_and_go():
    def outcome(overlap):
        layer = collection(changing_users(8))
        model, data = kse.distribute(tasks_model(layer)), batches(kse.rank(), 48)
        with mock.patch.dict(os.environ, KERAS_SHARDED_EMB_OVERLAP=overlap):
            early = early_synchronizations(lambda: model.fit(data, verbose=0))
        users = layer.tables["users"]
        assert 0 < users.num_rows() <= 8
        state = [*model.weights, *model.metrics_variables, users.read_rows(range(40))]
        return early, [np.asarray(each).tobytes() for each in state]

    (early, overlapped), (none, plain) = outcome("1"), outcome("0")
    assert (early, none) == (11, 0) and overlapped == plain


@runs_on(2)
def case_ranks_overlap_by_default_only_with_a_spare_core_or_another_host():
    layer = collection(kse.Table("users", 40, 2, seed=3, placement="rows"))
    model, data = kse.distribute(tasks_model(layer)), batches(kse.rank(), 48)
    job = current_job()

    def early(threads, local_size):
        with (
            mock.patch.dict(os.environ),
            mock.patch.object(Host, "threads", return_value=threads),
            mock.patch.object(job, "local_size", local_size),
        ):
            os.environ.pop("KERAS_SHARDED_EMB_OVERLAP", None)
            return early_synchronizations(lambda: model.fit(data, verbose=0))

    assert [early(1, 2), early(2, 2), early(1, 1)] == [0, 11, 11]


@runs_on(2)
def case_nothing_is_read_early_past_a_callback_or_a_limit():
    ids = keras.Input((), dtype="int64")
    model = kse.distribute(keras.Model(ids, kse.ShardedEmbedding(9, 1)(ids)))
    model.compile(SGD(0.1), "mse")
    x, y = np.arange(24) % 9, np.ones(24)

    def stop(batch, logs):
        model.stop_training = batch == 3

    def fit(*data, **options):
        before = int(model.optimizer.iterations)
        early = early_synchronizations(lambda: model.fit(*data, verbose=0, **options))
        return early, int(model.optimizer.iterations) - before

    hooks = [keras.callbacks.LambdaCallback(on_train_batch_end=stop)] * kse.rank()
    assert fit(x, y, batch_size=2, callbacks=hooks) == (0, 4)
    assert fit(x, y, batch_size=2, steps_per_epoch=5) == (3, 5)
    assert fit((x[:2], y[:2]) for _ in range(5)) == (0, 5)

    def failing(step):
        with tf.control_dependencies([tf.Assert(step < 4 + 9 * kse.rank(), ["a bad file"])]):
            return tf.identity(x[:2]), y[:2]

    before = int(model.optimizer.iterations)
    with pytest.raises(Exception, match="a bad file"):
        model.fit(tf.data.Dataset.range(9).map(failing), verbose=0)
    assert int(model.optimizer.iterations) == before + 4
    with (
        mock.patch.dict(os.environ, KERAS_SHARDED_EMB_OVERLAP="no"),
        pytest.raises(ValueError, match="Give 0 or 1"),
    ):
        model.fit(x, y, verbose=0)


@runs_on(2)
def case_ids_from_a_vocabulary_suit_a_rank_without_examples():
    for _ in kernel_sets():
        word, user = keras.Input((), dtype="string"), keras.Input((), dtype="int64")
        words = kse.DynamicEmbedding(1, embeddings_initializer="zeros")
        ids = keras.layers.StringLookup(vocabulary=["a"])(word)
        vectors = keras.layers.Concatenate()([kse.ShardedEmbedding(3, 3)(user), words(ids)])
        model = kse.distribute(keras.Model([user, word], vectors[:, 3:]))
        model.compile(SGD(0.25), "mse")
        batch = (np.zeros(2, int), ["a", "a"]), np.ones(2, "float32")
        model.fit(tf.data.Dataset.from_tensors(batch).repeat(2 - kse.rank()), verbose=0)
        close(words.read_rows([1]), [[0.75]])


@runs_on(2)
def case_a_change_of_trainable_needs_compile():
    ids = keras.Input((), dtype="int64")
    tables = [kse.ShardedEmbedding(4, 1, embeddings_initializer="zeros") for _ in range(2)]
    model = kse.distribute(keras.Model(ids, tables[0](ids) + tables[1](ids)))

    def fit(count):
        model.fit(np.arange(count), np.ones(count), batch_size=4, verbose=0)

    model.compile(SGD(1.0), "mse")
    model.optimizer.build(model.trainable_variables)
    tables[1].trainable = False
    fit(4)
    tables[0].trainable, tables[1].trainable = False, True
    with pytest.raises(ValueError, match="`trainable` has changed"):
        fit(4 * (kse.rank() == 0))
    model.compile(SGD(1.0), "mse")
    fit(4 * (kse.rank() == 0))
    close([whole(table) for table in tables], [[[0.5]] * 4, [[0.25]] * 4])


@runs_on(1, 2)
def case_a_second_fit_uses_the_first_ones_trace():
    traces = []

    class Counting(keras.Model):
        def train_step(self, data):
            traces.append(None)
            return super().train_step(data)

    ids = keras.Input((), dtype="int64")
    model = kse.distribute(Counting(ids, kse.ShardedEmbedding(9, 1)(ids)))
    model.compile("sgd", "mse")
    x = np.arange(4) + kse.rank()
    model.fit(x, np.ones(4), verbose=0)
    after_first = len(traces)
    model.fit(x, np.ones(4), verbose=0)
    assert len(traces) == after_first > 0
    model.train_function = None
    model.fit(x, np.ones(4), verbose=0)
    assert len(traces) > after_first
