"""`SoftmaxLoss` against plain TensorFlow on the joined batch, on any number of ranks."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.marks import runs_on
from support.reference import PlainTable, close, kernel_sets, mine, using_kernels
from support.retrieval import FIVE, KINDS, own_part, small_blocks, table_of

import keras_sharded_emb as kse
from keras_sharded_emb.compat import graphs

RANDOM = np.random.default_rng(0)
ROWS, QUERIES = (RANDOM.normal(size=(n, 3)).astype(np.float32) for n in (23, 9))
TARGETS, WEIGHTS = np.array([3, 22, 3, 0, 7, 11, 1, 3, 8]), RANDOM.random(9).astype(np.float32)
SEQUENCES = RANDOM.integers(1, 23, (3, 8, 5)) * (np.arange(5) < RANDOM.integers(2, 6, (3, 8, 1)))


def tensor(keys):
    return tf.constant(keys, tf.string if keys.dtype == object else tf.int64)


def stepped(layer, queries, ids, weights=1.0, **arguments):
    """The losses and the queries' gradient. The table takes a step of SGD on the weighted sum."""
    queries, variables = tf.constant(queries, tf.float32), layer.trainable_variables
    with tf.GradientTape() as tape:
        tape.watch(queries)
        losses = layer(queries, tensor(ids), training=True, **arguments)
        loss = kse.global_sum(tf.reduce_sum(losses * weights)) / kse.size()
    of_queries, *gradients = tape.gradient(loss, [queries, *(x.value for x in variables)])
    kse.DistributedOptimizer(keras.optimizers.SGD(float(kse.size()))).apply(gradients, variables)
    return losses.numpy(), of_queries.numpy()


def assert_plain_step(table, keys, found, biases, temperature=1.0):
    """`biases` are added to the logits, with -inf for a row that is not scored."""
    rows, queries, own = tf.Variable(ROWS), tf.Variable(QUERIES), own_part(len(QUERIES))
    with tf.GradientTape() as tape:
        logits = tf.matmul(queries, rows, transpose_b=True) / temperature + np.float32(biases)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(TARGETS, logits)
        loss = tf.reduce_sum(losses * WEIGHTS)
    of_queries, of_rows = tape.gradient(loss, [queries, rows])
    close(found[0], losses[own])
    close(found[1], of_queries[own])
    close(table.read_rows(keys), ROWS - of_rows)


@runs_on(1, 2, 3)
def case_the_shared_softmax_cases():
    def run(query, targets, **arguments):
        layer = kse.SoftmaxLoss(table_of("mod", FIVE)[0], **arguments)
        return stepped(layer, np.tile(query, (len(targets), 1)), np.array(targets, int))

    losses, gradient = run([0, 0], [2])
    close([*losses, *gradient[0]], [np.log(5), -0.8, -0.4])
    losses, gradient = run([1000, 0], [2])
    close([*losses, *gradient[0]], [np.log(2), 0, -0.5])
    targets = mine([0, 2], [2], default=[])
    close(run([0, 0], targets, negatives="batch")[0], [np.log(2)] * len(targets))


@runs_on(1, slow=[2, 3])
def case_every_kind_of_table_takes_the_plain_step(folder):
    own, counts = own_part(9), np.arange(1.0, 24.0)
    in_batch = np.where(np.isin(range(23), TARGETS), -np.log(counts), -np.inf)
    variants = [(None, 0.0), (23, 0.0), ("batch", in_batch)]
    for kind, kernels in [
        *((x, "native") for x in KINDS),
        ("div", "portable"),
        ("strings", "portable"),
    ]:
        for negatives, biases in variants:
            with using_kernels(kernels), small_blocks():
                table, keys = table_of(kind, ROWS, folder)
                layer = kse.SoftmaxLoss(table, negatives=negatives, temperature=0.5)
                extra = {"probabilities": counts[TARGETS[own]]} if negatives == "batch" else {}
                found = stepped(layer, QUERIES[own], keys[TARGETS[own]], WEIGHTS[own], **extra)
            assert_plain_step(table, keys, found, biases, 0.5)


@runs_on(1, slow=[2, 3])
def case_sampled_rows_stand_for_all_and_spare_the_target():
    """Returns the rows that two steps have drawn, which must not depend on the ranks."""
    own, drawn = own_part(9), []
    for kind in ("div", "replicated", "dynamic", "strings"):
        table, keys = table_of(kind, ROWS)
        layer = kse.SoftmaxLoss(table, negatives=10, seed=1)
        for _ in range(2):
            # A step with one example shows which rows are drawn, but for its target, row 0.
            state, spare = layer.draws.numpy(), np.zeros(mine(1, default=0), int)
            with small_blocks():
                stepped(layer, np.ones((len(spare), 3)), keys[spare])
                first = (table.read_rows(keys) != ROWS).any(1)
                table.write_rows(keys, ROWS)
                layer.draws.assign(state)
                found = stepped(layer, QUERIES[own], keys[TARGETS[own]], WEIGHTS[own])
            first[0] = first[1:].sum() < 10
            assert first.sum() == 10
            biases = np.tile(np.where(first, np.log(23 / 10), -np.inf), (9, 1))
            biases[range(9), TARGETS] = 0
            assert_plain_step(table, keys, found, biases)
            table.write_rows(keys, ROWS)
            drawn.append(np.flatnonzero(first).tolist())
        assert drawn[-1] != drawn[-2]
    return drawn


@runs_on(1, 2, slow=[3])
def case_a_large_dynamic_tables_draw_depends_on_its_keys_alone():
    """Returns the drawn keys, which neither the ranks, the kernels nor the order of rows change."""
    keys = np.arange(-1500, 1500)
    targets = np.zeros(mine(1, default=0), int)
    drawn = []
    for name in kernel_sets():
        table = kse.DynamicEmbedding(1)
        written = keys if name == "native" else keys[::-1]
        for part in np.split(written, 3):
            table.write_rows(part, np.zeros((len(part), 1)))
        stepped(kse.SoftmaxLoss(table, negatives=20, seed=1), np.ones((len(targets), 1)), targets)
        # The target's row rises, and those of the negatives fall.
        drawn.append(keys[table.read_rows(keys)[:, 0] < 0].tolist())
    assert len(drawn[0]) == 20
    assert drawn[0] == drawn[1]
    return drawn[0]


class PlainLoss(keras.Layer):
    """Scores the next id at every position with a stock softmax, over the tied table."""

    def __init__(self, table):
        super().__init__()
        self.table = table

    def call(self, queries):
        return queries @ tf.transpose(self.table.table)

    def compute_mask(self, queries, mask=None):
        return mask


def assert_fits_as_plain(kind, make_optimizer, folder=None, model_class=keras.Model, **arguments):
    """Returns whether the gradient for every row was held whole."""
    table, keys = table_of(kind, ROWS, folder, padding=0, **arguments)
    ids, targets = (keras.Input((4,), dtype=tensor(keys).dtype.name) for _ in range(2))
    vectors = table.collection({"x": ids})["x"] if kind == "replicated" else table(ids)
    dense = keras.layers.Dense(3, "tanh")
    model = kse.distribute(
        model_class([ids, targets], kse.SoftmaxLoss(table)(dense(vectors), targets))
    )
    model.compile(make_optimizer(), kse.PrecomputedLoss())

    plain_table, plain_dense, ids = (
        PlainTable(ROWS),
        keras.layers.Dense(3, "tanh"),
        keras.Input((4,), dtype="int64"),
    )
    plain = keras.Model(ids, PlainLoss(plain_table)(plain_dense(plain_table(ids))))
    plain_dense.set_weights(dense.get_weights())
    plain.compile(make_optimizer(), keras.losses.SparseCategoricalCrossentropy(True))

    own, weights = own_part(8), np.linspace(0.5, 2, 32, dtype=np.float32).reshape(8, 4)
    batches = [((keys[x[own, :-1]], keys[x[own, 1:]]), None, weights[own]) for x in SEQUENCES]
    with small_blocks(), mock.patch.object(graphs, "is_needed", side_effect=recorded(needs := [])):
        logs = model.fit(iter(batches), verbose=0).history
    batches = [(np.where(x[:, 1:], x[:, :-1], -1), x[:, 1:], weights) for x in SEQUENCES]
    losses = []
    for batch in batches:
        # Keras 3.12 would return a running mean.
        plain.reset_metrics()
        losses.append(plain.train_on_batch(*batch))
    close(logs["loss"], np.mean(losses, keepdims=True))
    close(table.read_rows(keys), plain_table.table, 2e-5)
    close(dense.kernel, plain_dense.kernel, 2e-5)
    assert needs
    return any(needs)


def recorded(results, find=graphs.is_needed):
    return lambda op: (results.append(find(op)), results[-1])[1]


@runs_on(1, slow=[2, 3])
def case_a_tied_sequence_model_fits_without_a_whole_gradient(folder):
    optimizers = keras.optimizers
    for kind, make in [
        ("div", lambda: optimizers.Adagrad(0.5)),
        ("strings", lambda: optimizers.Adam(0.05, global_clipnorm=0.1)),
        ("keyed disk", lambda: optimizers.SGD(0.5, momentum=0.5, clipvalue=0.01)),
        ("replicated", lambda: optimizers.SGD(0.5, gradient_accumulation_steps=2)),
    ]:
        assert not assert_fits_as_plain(kind, make, folder)


class Halving(keras.Model):
    def train_step(self, data):
        x, y, weights = data
        with tf.GradientTape() as tape:
            loss = self.compute_loss(x, y, self(x, training=True), weights)
            doubled = 2 * loss
        gradients = tape.gradient(doubled, self.trainable_variables)
        self.optimizer.apply([tf.scalar_mul(0.5, x) for x in gradients], self.trainable_variables)
        return {"loss": self.metrics[0](loss)}


@runs_on(1, slow=[2, 3])
def case_a_step_that_changes_the_gradient_gets_it_whole():
    assert assert_fits_as_plain("mod", lambda: keras.optimizers.Adagrad(0.5), model_class=Halving)


@runs_on(1, 2, slow=[3])
def case_a_target_without_a_row_counts_as_zeros():
    layer = kse.DynamicEmbedding(2, admit_after=100)
    close(kse.SoftmaxLoss(layer)(FIVE[:1], [7], training=True), [0])
    layer.write_rows([1, 2], FIVE[:2])
    close(kse.SoftmaxLoss(layer)(FIVE[:1], [7], training=True), [np.log(2 + np.e)])


@runs_on(1, 2, slow=[3])
def case_bad_targets_are_refused_on_every_rank():
    table, wrong = table_of("mod", FIVE)[0], kse.rank() == 0
    with pytest.raises(ValueError, match="asked for id 5"):
        kse.SoftmaxLoss(table)(FIVE[:1], [4 + wrong])
    with pytest.raises(ValueError, match="got the probability 0.0"):
        kse.SoftmaxLoss(table, negatives="batch")(FIVE[:1], [1], np.float32([not wrong]))


@runs_on(1, slow=[2, 3])
def case_a_checkpoint_goes_on_with_the_same_draws(folder):
    table, keys = table_of("dynamic", ROWS, name="items", capacity=20, storage_dtype="bfloat16")
    queries, ids = keras.Input((3,)), keras.Input((1,), dtype="int64")
    losses = kse.SoftmaxLoss(table, negatives=5)(queries, ids)
    model = kse.distribute(
        keras.Model(
            [queries, ids], losses + kse.SoftmaxLoss(table, negatives="batch")(queries, ids)
        )
    )
    model.compile("adagrad", kse.PrecomputedLoss(reduction="sum"))
    batch = [QUERIES[own_part(9)], keys[TARGETS[own_part(9)]]]
    model.train_on_batch(batch)
    kse.save(model, folder)
    again = kse.load_model(folder)
    assert again.train_on_batch(batch) == model.train_on_batch(batch)
    assert (
        again.get_layer(model.layers[2].name).embedding.read_rows(keys) == table.read_rows(keys)
    ).all()
    assert table.num_rows() == 20
