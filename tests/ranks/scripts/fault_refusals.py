"""Mistakes that every rank refuses with an exception, after which the job can go on."""

import json
import traceback

import horovod.tensorflow.keras as horovod
import keras
import numpy as np
import tensorflow as tf
from horovod.tensorflow import broadcast_variables
from ranks.scripts.fault_scenarios import IDS, LABELS, compiled, distributed_model, plain_model

import keras_sharded_emb as kse

EARLIER_FILE = b"an earlier model"


def fit(model, ids=IDS, **options):
    model.fit(ids, LABELS, verbose=0, **options)


def by_rank(*choices):
    return choices[kse.rank()]


def plain_fit_of_frozen_tables(folder):
    fit(compiled(plain_model(trainable=False)))


def plain_fit(folder):
    fit(compiled(plain_model()))


def stock_optimizer_in_plain_fit(folder):
    fit(compiled(plain_model(), horovod.DistributedOptimizer(keras.optimizers.SGD())))


def stock_optimizer(folder):
    optimizer = horovod.DistributedOptimizer(keras.optimizers.SGD())
    fit(compiled(kse.distribute(plain_model()), optimizer))


def plain_fit_of_frozen_tables_after_another_model(folder):
    distributed_model()
    plain_fit_of_frozen_tables(folder)


def broadcast_callback(folder):
    fit(distributed_model(), callbacks=[horovod.callbacks.BroadcastGlobalVariablesCallback(0)])


def broadcast_callback_in_plain_fit(folder):
    model = compiled(plain_model(), kse.DistributedOptimizer("sgd"))
    fit(model, callbacks=[horovod.callbacks.BroadcastGlobalVariablesCallback(0)])


def keeping_the_rows(choose):
    model = plain_model(rows=10)
    before = model.layers[1].read_rows(np.arange(10))
    try:
        broadcast_variables(list(map(choose, model.variables)), root_rank=0)
    finally:
        after = model.layers[1].read_rows(np.arange(10))
        assert np.array_equal(after, before), "The rows are overwritten."


def broadcast_of_shards(folder):
    keeping_the_rows(lambda variable: variable)


def broadcast_of_shard_values(folder):
    keeping_the_rows(lambda variable: variable.value)


def custom_loop_without_broadcast(folder):
    keras.utils.set_random_seed(kse.rank())
    model, optimizer = plain_model(seed=1), kse.DistributedOptimizer("sgd")
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(IDS, training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)


def different_rows(folder):
    fit(distributed_model(rows=by_rank(11, 12)))


def different_table_names(folder):
    fit(distributed_model(name=by_rank("items", "users")))


def different_combiners(folder):
    fit(distributed_model(combiner=by_rank("sum", "mean")))


def different_numbers_of_tables(folder):
    ids = keras.Input((None,), dtype="int64")
    names = by_rank(["items"], ["items", "users"])
    pooled = [kse.ShardedEmbedding(11, 1, combiner="sum", name=name, seed=1)(ids) for name in names]
    fit(compiled(kse.distribute(keras.Model(ids, sum(pooled)))))


def different_dense_layers(folder):
    fit(distributed_model(units=by_rank(1, 3)))


def different_optimizers(folder):
    fit(compiled(kse.distribute(plain_model()), by_rank("sgd", "adagrad")))


def different_epochs(folder):
    fit(distributed_model(), epochs=by_rank(1, 2))


def validation_on_one_rank(folder):
    fit(distributed_model(), validation_data=by_rank((IDS, LABELS), None))


def different_batches(folder):
    fit(distributed_model(), by_rank(IDS, {"clicks": IDS}))


def keeping_a_file(path, write):
    path = path.with_name(f"{kse.rank()}_{path.name}")
    path.write_bytes(EARLIER_FILE)
    try:
        write(path)
    finally:
        assert path.read_bytes() == EARLIER_FILE, "The earlier file is lost."


def keras_save(folder):
    keeping_a_file(folder / "model.keras", distributed_model().save)


def keras_save_weights(folder):
    keeping_a_file(folder / "model.weights.h5", distributed_model().save_weights)


def keras_save_of_plain_model(folder):
    plain_model().save(folder / f"plain{kse.rank()}.keras")


def keras_save_weights_of_plain_model(folder):
    plain_model().save_weights(folder / f"plain{kse.rank()}.weights.h5")


def model_checkpoint(folder):
    keeping_a_file(
        folder / "model.keras",
        lambda path: fit(distributed_model(), callbacks=[keras.callbacks.ModelCheckpoint(path)]),
    )


def run_all(folder):
    """Writes what each of this module's mistakes raised, in the order of the source."""
    horovod.init()
    kse.init()
    kse.init()
    raised = {"init": [kse.rank(), kse.size(), horovod.rank(), horovod.size()]}
    for name, mistake in list(globals().items()):
        code = getattr(mistake, "__code__", None)
        if code is None or code.co_filename != __file__ or mistake is run_all:
            continue
        if code.co_varnames[: code.co_argcount] == ("folder",):
            keras.utils.set_random_seed(0)
            try:
                mistake(folder)
                raised[name] = "Nothing was raised."
            except Exception as error:
                traceback.print_exc()
                raised[name] = f"{type(error).__name__}: {error}"
            (folder / f"raised.{kse.rank()}.json").write_text(json.dumps(raised))
