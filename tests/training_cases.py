"""The training rows of the shared cases, and Keras's features, on two ranks."""

import csv

import keras
import numpy as np
import pytest
import tensorflow as tf
from lookup_cases import descend, sent_by
from reference import TENS, close, mine, ragged, same_on_all_ranks, tens, using_kernels, whole

import keras_sharded_emb as kse

SGD = keras.optimizers.SGD


def output_as_loss(y_true, y_pred):
    return y_pred[..., 0]


def bags_model(layer, optimizer=None, **options):
    ids = keras.Input((None,), dtype="int64", ragged=True)
    model = kse.distribute(keras.Model(ids, layer(ids)))
    model.compile(optimizer or SGD(1.0), output_as_loss, **{"run_eagerly": True, **options})
    return model


def train(model, *by_rank, **options):
    bags = mine(*by_rank)
    return model.train_on_batch(ragged(bags), np.zeros(len(bags)), **options)


def batches_of(*by_rank):
    yield from ((ragged(bags), np.zeros(len(bags))) for bags in mine(*by_rank))


def case_a_plain_model_is_averaged():
    for use_distribute in (True, False):
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((1,)), dense])
        optimizer = SGD(1.0) if use_distribute else kse.DistributedOptimizer(SGD(1.0))
        model.compile(optimizer, output_as_loss)
        if use_distribute:
            assert kse.distribute(kse.distribute(model)) is model
            assert type(model).__name__ == "Sequential" and model.layers == [dense]
        model.fit(np.array([[mine(1.0, 3.0)]]), np.zeros(1), verbose=0)
        close(dense.kernel.numpy(), [[-2]])


def case_each_example_has_equal_weight():
    for shards, first, second, changes in [
        (None, [[4]], [[0]], {0: 9.5, 4: 49.5}),
        (None, [[0], [0], [0]], [[4]], {0: 9.25, 4: 49.75}),
        (1, [[4]], [[4]], {4: 49}),
        (None, [[4]], [], {4: 49}),
    ]:
        layer = tens(num_shards=shards)
        loss = train(bags_model(layer), first, second)
        close(loss, TENS[first + second].mean())
        close(whole(layer)[:, 0], [changes.get(row, TENS[row, 0]) for row in range(6)])


def case_masked_losses_count_tokens():
    class OutputLoss(keras.losses.Loss):
        call = staticmethod(output_as_loss)

    for reduction, answer, moved in (("sum_over_batch_size", 2, 0.25), ("sum", 8, 1)):
        layer = tens(None, padding_id=-1)
        layer.write_rows([0, 1], [[1], [5]])
        model = kse.distribute(keras.Sequential([keras.Input((3,), dtype="int64"), layer]))
        model.compile(SGD(1.0), OutputLoss(reduction=reduction), run_eagerly=True)
        close(
            model.train_on_batch(np.array([mine([0, 0, 0], [1, -1, -1])]), np.zeros((1, 3))), answer
        )
        close(whole(layer)[:2, 0], [1 - 3 * moved, 5 - moved])


def case_a_loss_that_averages_over_the_batch_itself():
    """Outputs of rank 1 make Keras's `mse` one number for the batch, under any reduction."""
    y, weights, part = np.arange(4.0), np.array([1.0, 2, 3, 4]), mine(slice(0, 3), slice(3, 4))
    for reduction in ("sum", "mean", "mean_with_sample_weight"):
        layer, loss = tens(), keras.losses.MeanSquaredError(reduction)
        model = bags_model(lambda ids: layer(ids)[:, 0])
        model.compile(SGD(0.01), loss, run_eagerly=True)
        close(model.test_on_batch(ragged(mine([[0]], [])), y[: mine(1, 0)]), 100)
        rows = tf.Variable(TENS[:4, 0], dtype=tf.float32)
        with tf.GradientTape() as tape:
            expected = loss(y, rows * 1, weights)
        ids = ragged([[0], [1], [2], [3]][part])
        close(model.train_on_batch(ids, y[part], weights[part]), expected)
        close(whole(layer)[:4, 0], rows - 0.01 * tape.gradient(expected, rows))


def case_repeats_merge_across_ranks():
    layer = tens()
    train(bags_model(layer, keras.optimizers.Adagrad(1.0, 0.0)), [[1]], [[1]])
    close([whole(layer)[1], whole(layer, "accumulator")[1]], [[19], [1]])


def case_adam_leaves_other_rows_alone():
    layer = tens()
    model, states = bags_model(layer, keras.optimizers.Adam(1.0)), []
    for row in (1, 2):
        train(model, [[row]], [[row]])
        states.append([whole(layer, column)[1, 0] for column in ("rows", "momentum", "velocity")])
    assert states[0] == states[1]
    close(states[0], [19, 0.1, 0.001], 1e-4)


def case_clipnorm_takes_the_whole_table():
    for own in (False, True):
        layer = tens(optimizer=SGD(1.0, clipnorm=1.0) if own else None)
        model = bags_model(layer, SGD(7.0) if own else SGD(1.0, clipnorm=1.0))
        train(model, [[0] * 6], [[1] * 8])
        close(whole(layer)[:2, 0], [9.4, 19.2])


def case_global_clipnorm_spans_dense_weights_and_rows():
    layer, dense = tens(), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    ids, x = keras.Input((4,), dtype="int64"), keras.Input((1,))
    model = kse.distribute(keras.Model([ids, x], layer(ids) + dense(x)))
    model.compile(SGD(1.0, global_clipnorm=1.0), output_as_loss)
    model.train_on_batch([np.ones((1, 4), int), np.array([[3.0]])], np.zeros(1))
    close([dense.kernel.numpy()[0], whole(layer)[1]], [[-0.6], [19.2]])
    same_on_all_ranks(dense.kernel.numpy())


def case_a_regularizer_counts_each_row_once():
    for placement in ("rows", "replicated"):
        table = kse.Table(
            "t", 6, 1, placement=placement, embeddings_regularizer=keras.regularizers.L2(0.01)
        )
        layer = kse.EmbeddingCollection({"x": kse.Feature(table, combiner="mean")})
        layer.tables["t"].write_rows(range(6), TENS)
        twice = lambda ids: (layer({"x": ids})["x"] + layer({"x": ids})["x"]) / 2  # noqa: E731
        model = bags_model(twice, run_eagerly=placement != "rows")
        close(train(model, [[1, 1]], mine([[1]], [[1]])), 24)
        close(whole(layer.tables["t"])[:, 0], [10, 18.6, 30, 40, 50, 60])
        close(train(model, [[1]], []), 18.6 + 0.01 * 18.6**2)


def case_stock_embeddings_and_unused_weights():
    class Mixed(keras.Model):
        def __init__(self):
            super().__init__()
            self.ours, self.stock = tens(), keras.layers.Embedding(6, 1, "zeros")
            self.unused = self.add_weight(shape=(2,))

        def call(self, ids):
            return self.ours(ids) + keras.ops.sum(self.stock(ids), 1)

    keras.utils.set_random_seed(kse.rank())
    model = kse.distribute(Mixed())
    model.compile(keras.optimizers.Adagrad(1.0, 0.0), output_as_loss)
    model.fit(np.array([mine([1, 1], [1, 2])]), np.zeros(1), verbose=0)
    close(model.stock.get_weights()[0][:, 0], [0, -1, -1, 0, 0, 0])
    same_on_all_ranks([model.unused.numpy(), model.stock.get_weights()])


def case_broadcast_spares_shards_and_their_state():
    keras.utils.set_random_seed(kse.rank())
    layer, dense = tens(), keras.layers.Dense(1)
    model = keras.Sequential([keras.Input((1,), dtype="int64"), layer, dense])
    model.compile(kse.DistributedOptimizer(keras.optimizers.Adagrad(mine(1.0, 2.0))))
    model.optimizer.build(model.trainable_variables)
    own = np.arange(kse.rank(), 6, 2)
    layer.store.write(own, {"accumulator": own[:, None]})
    kse.broadcast_variables(model)
    same_on_all_ranks([dense.get_weights(), model.optimizer.learning_rate.numpy()])
    close([whole(layer), whole(layer, "accumulator")], [TENS, np.arange(6)[:, None]])


def case_uneven_batches_of_unknown_number():
    layer, data = tens(), ([[[0]], [[1]], [[2]]], [[[4], [5], [3]]])
    model = bags_model(layer, run_eagerly=False)
    close(model.evaluate(batches_of(*data), verbose=0), 35)
    close(model.predict(batches_of(*data), verbose=0)[:, 0], mine([10, 20, 30], [50, 60, 40]))
    history = model.fit(batches_of(*data), verbose=0)
    assert int(model.optimizer.iterations.numpy()) == 3
    close(history.history["loss"], [35])
    close(whole(layer)[:, 0], [9.75, 19, 29, 39.75, 49.75, 59.75])


def case_a_rank_with_no_data_in_every_form():
    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return len(ids)

        def __getitem__(self, index):
            return ids[index : index + 1], np.zeros(1)

    ids = np.array([[0], [1], [2]])[: mine(3, 0)]
    unknown = tf.data.Dataset.from_tensor_slices((ids, np.zeros(len(ids)))).filter(lambda *_: True)
    for data in (
        {"x": ids, "y": np.zeros(len(ids)), "batch_size": 1},
        {"x": tf.sparse.from_dense(ids + 1).with_values(ids[:, 0]), "y": ids * 0, "batch_size": 1},
        {"x": unknown.batch(1, drop_remainder=True)},
        {"x": Batches(workers=2)},
        {"x": ((row[None], np.zeros(1)) for row in ids)},
    ):
        layer = tens()
        model = keras.Sequential([keras.Input((1,), dtype="int64"), layer])
        model.compile(SGD(1.0), output_as_loss, run_eagerly=True)
        kse.distribute(model).fit(**data, verbose=0)
        close(whole(layer)[:4, 0], [9, 19, 29, 40])
    assert model.predict(ids, verbose=0).shape == (len(ids), 1)


def case_empty_batches_do_not_poison_normalisation():
    def build(layer):
        normalise = keras.layers.BatchNormalization(momentum=0.5)
        model = keras.Sequential([keras.Input((1,), dtype="int64"), layer, normalise])
        return model, normalise

    ids, y = np.array([[0], [1], [5], [2]]), np.arange(4.0)
    model, ours = build(tens(activity_regularizer=keras.regularizers.L2(1e-3)))
    stock = keras.layers.Embedding(
        6, 1, weights=[TENS], activity_regularizer=keras.regularizers.L2(1e-3)
    )
    plain, theirs = build(keras.Sequential([stock, keras.layers.Flatten()]))
    kse.distribute(model).compile(SGD(0.1), "mse")
    plain.compile(SGD(0.1), "mse", run_eagerly=True)
    count = mine(4, 0)
    history = model.fit(ids[:count], y[:count], 2, shuffle=False, verbose=0).history
    close(history["loss"], plain.fit(ids, y, 2, shuffle=False, verbose=0).history["loss"])
    close(ours.get_weights(), theirs.get_weights(), 1e-4)
    model.fit(ids[:2] + kse.rank(), y[:2], verbose=0)
    same_on_all_ranks(ours.get_weights())


def case_metrics_come_from_joined_state():
    model = kse.distribute(keras.Sequential([keras.Input((1,)), keras.layers.Identity()]))
    model.compile("sgd", "mse", metrics=["auc"])
    scores = np.array(mine([[0.9], [0.8]], [[0.2], [0.1]]))
    logs = model.evaluate(scores, np.array([1, 0]), verbose=0, return_dict=True)
    close(logs["auc"], 0.75)
    assert model.evaluate(scores, np.array([1, 0]), 1, verbose=0) == pytest.approx([0.325, 0.75])


def case_metric_objects_count_each_example_once():
    for distribute_first in (True, False):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
        if distribute_first:
            kse.distribute(model)
        model.compile("sgd", "mse", metrics=[keras.metrics.TruePositives()])
        ones = np.ones((mine(4, 3), 1))
        assert kse.distribute(model).evaluate(ones, ones, 1, verbose=0) == [0, 7]


def case_one_rank_stops_all():
    for hook, steps in (("on_train_batch_end", 2), ("on_epoch_end", 8)):
        model = bags_model(tens())

        def stop(number, logs):
            model.stop_training = number == 1 and kse.rank() == 1

        stopper = keras.callbacks.LambdaCallback(**{hook: stop})
        model.fit(ragged([[0]] * 4), np.zeros(4), 1, epochs=3, callbacks=[stopper], verbose=0)
        assert int(model.optimizer.iterations.numpy()) == steps


def case_an_infinite_gradient_in_one_shard_skips_the_step_everywhere():
    keras.mixed_precision.set_global_policy("mixed_float16")
    layer, dense = tens(dtype="float32"), keras.layers.Dense(1, dtype="float32")
    ids, weights = keras.Input((1,), dtype="int64"), keras.Input((1,))
    model = keras.Model([ids, weights], layer(ids, weights) + dense(keras.ops.ones_like(weights)))
    model.compile(kse.DistributedOptimizer(SGD(1.0)), output_as_loss)
    kse.distribute(model)
    for weight, scale, row, bias in ((1e36, 2**14, 20, 0), (1.0, 2**14, 19.5, -1)):
        batch = [np.array([[kse.rank()]]), np.array([[mine(1.0, weight)]])]
        model.train_on_batch(batch, np.zeros(1))
        close([model.optimizer.dynamic_scale.numpy(), whole(layer)[1, 0]], [scale, row])
        close(dense.bias.numpy(), [bias])


def case_callbacks_act_together_and_write_once(folder):
    for layer in (tens(name="t"), kse.DynamicEmbedding(1, combiner="sum", name="t")):
        layer.write_rows(range(6), TENS)
        model, stock = bags_model(layer), keras.callbacks
        callbacks = [
            kse.TableStatistics(folder / "board"),
            stock.ReduceLROnPlateau("val_loss", 0.5, patience=1, mode="max"),
            stock.EarlyStopping("val_loss", patience=2, mode="max", restore_best_weights=True),
            stock.CSVLogger(folder / f"log{kse.rank()}.csv"),
            stock.TensorBoard(folder / f"board{kse.rank()}"),
        ]
        data = ragged(mine([[0], [0], [0]], [[1]])), np.zeros(mine(3, 1))
        history = model.fit(*data, validation_data=data, epochs=9, callbacks=callbacks, verbose=0)
        logs = history.history
        same_on_all_ranks(logs)
        close(logs["val_loss"], [11.875, 11.25, 10.9375])
        close(layer.read_rows([0, 1]), [[9.25], [19.75]])
    assert (folder / f"board{kse.rank()}").exists() == (kse.rank() == 0)
    assert list((folder / "board" / "tables").iterdir()) and not (folder / "log1.csv").exists()
    if kse.rank() == 0:
        with open(folder / "log0.csv") as file:
            assert len(list(csv.DictReader(file))) == 3
    assert [logs[f"tables/t/{name}"][0] for name in ("ids", "rank_0/ids", "unique_ids")] == [
        4,
        3,
        2,
    ]


def case_statistics_count_the_bytes_sent():
    model, sent = bags_model(kse.ShardedEmbedding(400, 64, combiner="sum", name="t")), []
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: sent.append(kse.traffic()["bytes"]),
        on_train_batch_end=lambda batch, logs: sent.append(kse.traffic()["bytes"]),
    )
    ids = ragged([[row] for row in range(0, 400, 2)])
    callbacks = [kse.TableStatistics(), watch]
    logs = model.fit(ids, np.zeros(200), 200, callbacks=callbacks, verbose=0).history
    assert logs[f"tables/t/rank_{kse.rank()}/bytes"][0] == pytest.approx(
        sent[1] - sent[0], rel=0.01
    )
    assert logs["tables/t/imbalance"] == [2]


def case_a_users_own_train_step():
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.table, self.seen = tens(), keras.metrics.Sum(name="seen")

        def call(self, ids):
            return self.table(ids)

        def train_step(self, batch):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self(batch[0], training=True))
            variables = self.trainable_variables
            self.optimizer.apply_gradients(
                zip(tape.gradient(loss, variables), variables, strict=True)
            )
            self.seen.update_state(tf.ones_like(batch[1]))
            return {"mean": loss, "seen": self.seen.result()}

        def fit(self, *args, **kwargs):
            return "own", super().fit(*args, **kwargs)

    model = kse.distribute(Own())
    model.compile(SGD(1.0))
    close(train(model, [[0], [0], [0]], [[4]], return_dict=True)["mean"], 20)
    close(whole(model.table)[[0, 4], 0], [9.25, 49.75])
    mark, history = model.fit(batches_of([[[1]], [[2]]], []), verbose=0)
    assert mark == "own" and history.history == {"mean": [30], "seen": [2]}


def case_steps_per_epoch_continue_one_pass():
    layer, ends = tens(), []
    model = bags_model(layer, steps_per_execution=2)
    note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: ends.append(batch))
    data = batches_of([[[row]] for row in range(6)], [])
    model.fit(data, steps_per_epoch=3, epochs=2, callbacks=[note], verbose=0)
    close(whole(layer), TENS - 1)
    assert ends == [1, 2, 1, 2]
    with pytest.warns(UserWarning, match="ran out of data"):
        model.fit(batches_of([[[0]]], []), steps_per_epoch=3, verbose=0)


def case_frozen_tables_and_own_rates():
    tables = [
        kse.Table("frozen", 6, 1, trainable=False, placement="rows"),
        kse.Table("own", 6, 1, optimizer=SGD(0.25), placement="rows"),
        kse.Table("follower", 6, 1, placement="whole"),
    ]
    layer = kse.EmbeddingCollection({x.name: kse.Feature(x, combiner="sum") for x in tables})
    thawing = tens(trainable=False)
    for table in layer.tables.values():
        table.write_rows(range(6), TENS)
    model = bags_model(
        lambda ids: sum(layer(dict.fromkeys(layer.tables, ids)).values(), thawing(ids))
    )
    faster = keras.callbacks.LearningRateScheduler(lambda epoch: 3.0)
    model.fit(ragged([[1]]), np.zeros(1), callbacks=[faster], verbose=0)
    moved = [whole(table)[1, 0] for table in (*(layer.tables[x.name] for x in tables), thawing)]
    close(moved, [20, 19.75, 17, 20])
    thawing.trainable = True
    model.compile(SGD(1.0), output_as_loss, jit_compile="auto", run_eagerly=True)
    train(model, [[1]], [[1]])
    close(whole(thawing)[1], [19])


def case_what_cannot_work_is_refused_at_compile():
    for optimizer, cure in (
        (keras.optimizers.Lion(), "RowWiseAdagrad"),
        (SGD(use_ema=True), "own"),
    ):
        with pytest.raises(ValueError, match=cure):
            bags_model(tens(), optimizer)
    with pytest.warns(UserWarning, match="jit_compile"):
        assert not bags_model(tens(), run_eagerly=False, jit_compile=True).jit_compile
    ids = keras.Input((1,), dtype="int64")
    many = keras.Model(ids, [tens(seed=0)(ids) for _ in range(9)])
    with (
        pytest.warns(UserWarning, match="EmbeddingCollection") if kse.rank() == 0 else np.errstate()
    ):
        kse.distribute(many)


def case_recurrent_layers_survive_a_rank_that_runs_out():
    tokens, recurrent = (
        keras.Input((None,), dtype="int64", ragged=True),
        keras.layers.SimpleRNN(1, return_sequences=True),
    )
    recurrent.supports_masking = True
    model = kse.distribute(keras.Model(tokens, recurrent(tens(None)(tokens) / 50)))
    model.compile(SGD(0.1), "mse")
    batches = [(ragged([[1, 2, 3], [4]]), np.zeros((2, 3, 1)))] * mine(2, 1)
    assert np.isfinite(model.fit(iter(batches), verbose=0).history["loss"]).all()
    assert int(model.optimizer.iterations.numpy()) == 2


def case_weights_that_are_data_cost_no_collectives():
    layer, optimizer = tens(), kse.DistributedOptimizer("sgd")

    @tf.function(input_signature=[tf.TensorSpec([None, 2], kind) for kind in ("int64", "float32")])
    def step(ids, weights):
        descend(layer, lambda: layer(ids, weights), optimizer)

    assert sent_by(lambda: step([[0, 1]], [[1.0, 2.0]]))["collectives"] == 3


def case_a_second_plain_optimizer_is_caught():
    class TwoOptimizers(keras.Sequential):
        def train_step(self, batch):
            with tf.GradientTape() as tape:
                loss = self(batch[0])
            SGD(1.0).apply(tape.gradient(loss, self.weights), self.weights)
            return {}

    model = kse.distribute(TwoOptimizers([keras.Input((1,)), keras.layers.Dense(1)]))
    model.compile("sgd", run_eagerly=True)
    with pytest.raises(RuntimeError, match="kernel differs.*DistributedOptimizer"):
        model.fit(np.array([[mine(1.0, 3.0)]]), np.zeros(1), verbose=0)


def case_groups_count_every_occurrence():
    rows = kse.DynamicEmbedding(1, admit_after=2)
    kse.GroupEmbedding(rows, [[7], [8]])(np.array(mine([0, 0], [1])), training=True)
    assert rows.num_rows() == 1


def case_reruns_give_the_same_bits():
    generator = np.random.default_rng(kse.rank())
    ids, y = generator.zipf(1.3, (600, 30)) % 5000, generator.normal(size=600)
    for kernels in ("native", "portable"):
        runs = []
        for _ in range(2):
            keras.utils.set_random_seed(1)
            with using_kernels(kernels):
                layer = kse.ShardedEmbedding(5000, 8, combiner="mean")
            model = keras.Sequential(
                [keras.Input((30,), dtype="int64"), layer, keras.layers.Dense(1)]
            )
            kse.distribute(model).compile("adam", "mse")
            model.fit(ids, y, 150, epochs=2, verbose=0)
            runs.append(layer.read_rows(np.arange(5000)).tobytes())
        assert runs[0] == runs[1]
