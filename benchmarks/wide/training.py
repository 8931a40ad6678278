"""A small model's `fit`, `evaluate`, `predict` and custom loop, beside the same in stock Keras."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

import keras_sharded_emb as kse
from benchmarks.wide import samples
from benchmarks.wide.cases import Bench, case
from benchmarks.wide.timing import Timing, assert_close, in_turns, race

_ROWS = 400_000
_STEPS = 32
batch_case = functools.partial(case, peer="stock Keras", sizes=(64, 4_096), unit="in a batch")


def _race_steps(ours: keras.Model, peer: keras.Model, batch_size: int, steps: int) -> Timing:
    """Times a step of `fit`, once both models give the same answers after training."""
    dataset = samples.click_batches(_ROWS, batch_size)
    fits = [samples.Fit(model, dataset) for model in (ours, peer)]
    for fit in fits:
        fit.time(steps)
    inputs, _ = samples.clicks(_ROWS, batch_size)
    assert_close(ours(inputs), peer(inputs))
    return in_turns(lambda: fits[0].step_seconds(steps), lambda: fits[1].step_seconds(steps))


def _race_models(use: Callable[[keras.Model], Any]) -> Timing:
    ours = samples.our_model(_ROWS)
    stock = samples.stock_model(_ROWS)
    return race(lambda: use(ours), lambda: use(stock))


@batch_case("distribute")
def step_sgd(batch_size: int, bench: Bench) -> Timing:
    return _race_steps(samples.our_model(_ROWS), samples.stock_model(_ROWS), batch_size, _STEPS)


@batch_case("Disk", peer="the table in memory")
def step_on_disk(batch_size: int, bench: Bench) -> Timing:
    """The cache holds a quarter of the rows, and the batches come back to the same ones."""
    disk = kse.Disk(bench.folder, cache_bytes=_ROWS * samples.WIDTH)
    return _race_steps(samples.our_model(_ROWS, disk=disk), samples.our_model(_ROWS), batch_size, 8)


@case("distribute", peer="stock Keras", sizes=(4, 26), unit="tables")
def first_step(count: int, bench: Bench) -> Timing:
    """Makes a model, compiles it and trains on one batch, which is mostly tracing."""
    rows = samples.random_rows(1_000)
    ids = list(samples.random_ids(len(rows), count, 64))

    def train(make_table: Callable[..., keras.Layer], distribute: Callable[..., Any]) -> Any:
        inputs = [keras.Input((), dtype="int64") for _ in ids]
        vectors = keras.layers.Concatenate()([make_table(rows)(each) for each in inputs])
        head = keras.layers.Dense(1, kernel_initializer="ones")
        model = distribute(keras.Model(inputs, head(vectors)))
        model.compile("adagrad", "mse")
        return model.train_on_batch(ids, tf.ones(64))

    return race(
        lambda: train(samples.fixed_table, kse.distribute),
        lambda: train(samples.stock_table, lambda model: model),
    )


@batch_case("distribute")
def fit_arrays(batch_size: int, bench: Bench) -> Timing:
    inputs, labels = samples.clicks(_ROWS, _STEPS * batch_size)
    return _race_models(
        lambda model: model.fit(inputs, labels, batch_size, shuffle=False, verbose=0).history
    )


@batch_case("distribute")
def evaluate_arrays(batch_size: int, bench: Bench) -> Timing:
    inputs, labels = samples.clicks(_ROWS, _STEPS * batch_size)
    return _race_models(lambda model: model.evaluate(inputs, labels, batch_size, verbose=0))


@batch_case("distribute")
def predict_arrays(batch_size: int, bench: Bench) -> Timing:
    inputs, _ = samples.clicks(_ROWS, _STEPS * batch_size)
    return _race_models(lambda model: model.predict(inputs, batch_size, verbose=0))


@batch_case("distribute")
def train_on_batch(batch_size: int, bench: Bench) -> Timing:
    inputs, labels = samples.clicks(_ROWS, batch_size)
    return _race_models(lambda model: model.train_on_batch(inputs, labels))


@batch_case("distribute")
def predict_on_batch(batch_size: int, bench: Bench) -> Timing:
    inputs, _ = samples.clicks(_ROWS, batch_size)
    return _race_models(lambda model: model.predict_on_batch(inputs))


@batch_case("DistributedOptimizer")
def custom_loop(batch_size: int, bench: Bench) -> Timing:
    batch = tf.nest.map_structure(tf.constant, samples.clicks(_ROWS, batch_size))

    def step_of(model: keras.Model, optimizer: Any) -> Callable[[], Any]:
        @tf.function
        def step(inputs: dict[str, tf.Tensor], labels: tf.Tensor) -> tf.Tensor:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(inputs, training=True) - labels) ** 2)
            variables = model.trainable_variables
            optimizer.apply(tape.gradient(loss, variables), variables)
            return loss

        # The losses that are compared are then those after an update.
        step(*batch)
        return lambda: step(*batch)

    ours = samples.click_model(samples.fixed_table, _ROWS)
    stock = samples.click_model(samples.stock_table, _ROWS)
    return race(
        step_of(ours, kse.DistributedOptimizer(keras.optimizers.SGD(0.5))),
        step_of(stock, keras.optimizers.SGD(0.5)),
    )


@batch_case("TableStatistics", peer="fit without it")
def fit_with_statistics(batch_size: int, bench: Bench) -> Timing:
    dataset = samples.click_batches(_ROWS, batch_size).take(4 * _STEPS)

    def fit_of(callbacks: list[Any]) -> Callable[[], Any]:
        model = samples.our_model(_ROWS)
        return lambda: model.fit(dataset, shuffle=False, callbacks=callbacks, verbose=0).history[
            "loss"
        ]

    return race(fit_of([kse.TableStatistics()]), fit_of([]))
