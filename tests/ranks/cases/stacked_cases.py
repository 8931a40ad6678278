"""A collection's `output="concat"` and `"stack"`, against its dict and against stock Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.against_stock import StockTable, joined_notices, own_part
from support.marks import runs_on
from support.reference import close, using_kernels
from support.steps import sent_by

import keras_sharded_emb as kse

ROWS = 11
NAMES = ["z", "a", "m", "b"]


def all_rows(collection):
    return [table.read_rows(np.arange(ROWS)) for table in collection.tables.values()]


def mixed_collection(output, widths):
    """Has sharded, replicated and dynamic tables, a shared one, and each way to pool."""
    narrow, wide = widths
    shared = kse.Table("shared", ROWS, narrow, placement="rows", seed=1)
    small = kse.Table("small", ROWS, wide, placement="replicated", seed=2)
    keyed = kse.Table("keyed", None, wide, seed=3)
    frozen = kse.Table("frozen", ROWS, narrow, placement="rows", seed=4, trainable=False)
    features = {
        "sum": kse.Feature(shared, combiner="sum"),
        "one": kse.Feature(small),
        "padded": kse.Feature(keyed, padding_id=0),
        "frozen": kse.Feature(frozen),
        "mean": kse.Feature(small, combiner="mean", padding_id=0),
        "column": kse.Feature(shared),
        "weighted": kse.Feature(shared, combiner="sqrtn"),
        "last": kse.Feature(keyed, combiner="sqrtn"),
    }
    return kse.EmbeddingCollection(features, output=output), list(features)


def mixed_ids(count):
    random = np.random.default_rng(kse.rank())
    lengths = random.integers(0, 4, count)
    ragged = tf.RaggedTensor.from_row_lengths(random.integers(ROWS, size=lengths.sum()), lengths)
    ids = {name: random.integers(ROWS, size=count) for name in ("one", "padded", "frozen")}
    for name, length in (("mean", 3), ("column", 1), ("weighted", 2)):
        ids[name] = random.integers(ROWS, size=(count, length))
    return {**tf.nest.map_structure(tf.constant, ids), "sum": ragged, "last": ragged}


def train_mixed(output, widths, rule, count):
    """Returns the outputs of three steps, the gradients of the bags' weights, and the rows."""
    collection, order = mixed_collection(output, widths)
    optimizer = kse.DistributedOptimizer(rule())
    kse.broadcast_variables(collection)
    ids = mixed_ids(count)
    weights = tf.constant(np.random.default_rng(0).uniform(1, 2, (count, 2)), tf.float32)

    def step():
        with tf.GradientTape() as tape:
            tape.watch(weights)
            vectors = collection(ids, {"weighted": weights}, training=True)
            if output == "dict":
                vectors = tf.concat([tf.reshape(vectors[name], (count, -1)) for name in order], 1)
            flat = tf.reshape(vectors, (count, -1))
            loss = tf.reduce_mean(tf.sin(flat * 9 + tf.range(flat.shape[1], dtype=tf.float32)))
        variables = collection.trainable_variables
        *gradients, of_weights = tape.gradient(loss, [*variables, weights])
        optimizer.apply(gradients, variables)
        return flat, of_weights

    traced = tf.function(step)
    return [*step(), *traced(), *traced(), *all_rows(collection)]


@runs_on(1, 2, slow=[3])
def case_a_joined_output_has_the_values_and_gradients_of_the_dict():
    settings = [
        ("native", "concat", (3, 5), lambda: keras.optimizers.Adagrad(0.5), 300),
        ("native", "stack", (4, 4), lambda: keras.optimizers.Adam(0.01, global_clipnorm=0.1), 7),
        ("portable", "stack", (2, 2), lambda: keras.optimizers.SGD(0.5), 7),
    ]
    for kernels, output, *arguments in settings:
        with using_kernels(kernels):
            found = train_mixed(output, *arguments)
            expected = train_mixed("dict", *arguments)
        for one, other in zip(found, expected, strict=True):
            close(one, other)


@runs_on(1, 2)
def case_the_kernels_write_and_read_the_stack_in_place():
    placements = zip(NAMES, ["rows", "replicated"] * 2, strict=True)
    features = {
        name: kse.Feature(kse.Table(name, ROWS, 4, placement=placement), combiner="mean")
        for name, placement in placements
    }
    collection = kse.EmbeddingCollection(features, output="stack")

    @tf.function
    def gradients(ids):
        with tf.GradientTape() as tape:
            vectors = collection(dict.fromkeys(NAMES, ids), training=True)
        assert vectors.shape == (2, 4, 4)
        return tape.gradient(vectors, collection.trainable_variables)

    graph = gradients.get_concrete_function(tf.constant([[1, 2], [3, 4]])).graph
    copies = [
        op.name
        for op in graph.get_operations()
        if op.type in ("ConcatV2", "Slice", "Split", "SplitV", "Unpack")
        and op.outputs[0].dtype == tf.float32
    ]
    assert not copies, copies


def small_dlrm(is_ours, is_coupled):
    """Has a stack and a concat, which share one lookup on several ranks."""
    keras.utils.set_random_seed(0)
    rows = np.random.default_rng(0).normal(size=(2, ROWS, 4)).astype("f4")
    ids = {name: keras.Input((), dtype="int64", name=name) for name in NAMES}
    numbers = keras.Input((4,), name="numbers")
    summary = keras.layers.Dense(4, "tanh", name="bottom")(numbers)
    if is_ours:
        layers = []
        for output, values in zip(("stack", "concat"), rows, strict=True):
            table = kse.Table(output, ROWS, 4, placement="rows")
            features = {name: kse.Feature(table) for name in NAMES}
            layers.append(kse.EmbeddingCollection(features, output=output, name=output))
            layers[-1].tables[output].write_rows(np.arange(ROWS), values)
        products = kse.DotInteraction()([summary, layers[0](ids)])
        flat = layers[1](ids)
    else:
        layers = [StockTable(ROWS, 4, weights=[values]) for values in rows]
        vectors = keras.ops.stack([summary, *(layers[0](ids[name]) for name in NAMES)], 1)
        squares = keras.layers.Flatten()(keras.layers.Dot(2)([vectors, vectors]))
        products = keras.ops.take(squares, np.flatnonzero(np.tri(5, k=-1)).tolist(), axis=1)
        flat = keras.ops.concatenate([layers[1](ids[name]) for name in NAMES], 1)
    hidden = keras.ops.concatenate([products, flat], 1)
    if is_coupled:
        hidden = hidden - keras.ops.max(hidden, axis=0, keepdims=True)
    top = keras.layers.Dense(1, kernel_initializer=keras.initializers.RandomNormal(seed=1))
    model = keras.Model({**ids, "numbers": numbers}, top(hidden))
    model.get_layer("bottom").kernel.assign(rows[0, :4])
    if is_ours:
        model = kse.distribute(model)
    model.compile(keras.optimizers.Adam(0.01), "mse")
    return model, layers


@runs_on(1, 2)
def case_a_dlrm_trains_saves_and_serves_as_stock_keras(folder):
    random = np.random.default_rng(1)
    counts = (9, 3) if kse.size() > 1 else (12,)
    x = {name: random.integers(ROWS, size=12) for name in NAMES}
    x["numbers"] = random.normal(size=(12, 4)).astype("f4")
    y = random.normal(size=(12, 1)).astype("f4")
    for is_coupled in (True, False):
        stock, stock_tables = small_dlrm(False, is_coupled)
        ours, collections = small_dlrm(True, is_coupled)
        with joined_notices() as notices:
            for _ in range(3):
                stock.train_on_batch(x, y)
                sent = sent_by(lambda ours=ours: ours.train_on_batch(*own_part((x, y), counts)))
        assert len(notices) == (is_coupled and kse.size() > 1 and kse.rank() == 0)
        for collection, table in zip(collections, stock_tables, strict=True):
            close(all_rows(collection)[0], table.embeddings.numpy())
    assert sent["collectives"] <= 6, sent

    expected = stock.predict(x, verbose=0)
    kse.save(ours, folder / "saved")
    close(kse.load_model(folder / "saved")(x), expected)
    for self_contained in (False, True):
        kse.export(ours, folder / f"export{self_contained}", self_contained=self_contained)
        close(kse.Predictor(folder / f"export{self_contained}").predict(x), expected)


@runs_on(1)
def case_what_cannot_be_joined_is_refused_by_name():
    features = {"a": kse.Feature(kse.Table("a", 5, 3)), "b": kse.Feature(kse.Table("b", 5, 5))}
    with pytest.raises(ValueError, match='one width, but it is 3 for "a"; 5 for "b"'):
        kse.EmbeddingCollection(features, output="stack")
    with pytest.raises(ValueError, match='Use "dict", "concat" or "stack"'):
        kse.EmbeddingCollection(features, output="list")
    collection = kse.EmbeddingCollection(features, output="concat")
    symbolic = {"a": keras.Input((), dtype="int64"), "b": keras.Input((None,), dtype="int64")}
    for ids in (symbolic, {"a": [1], "b": [[1, 2]]}):
        with pytest.raises(ValueError, match='one vector for each example.*but "b" has ids of'):
            collection(ids)
    with pytest.raises(tf.errors.InvalidArgumentError, match="different numbers of examples"):
        collection({"a": [1], "b": [1, 2]})
    close(collection({"b": [2]}), collection.tables["b"].read_rows([2]))


@runs_on(2)
def case_ranks_must_agree_on_the_order_of_joined_features():
    names = NAMES if kse.rank() else NAMES[::-1]
    features = {name: kse.Feature(kse.Table(name, 5, 3)) for name in names}
    with pytest.raises(ValueError, match="order of a collection's features.*not from a set"):
        kse.EmbeddingCollection(features, output="concat")


@runs_on(1)
def case_exports_skip_the_padding_among_single_ids(folder):
    ids = keras.Input((), dtype="int64")
    table = kse.Table("items", 5, 2, embeddings_initializer="ones")
    joined = kse.EmbeddingCollection({"a": kse.Feature(table, padding_id=-1)}, output="concat")
    pooled = kse.ShardedEmbedding(5, 2, "ones", combiner="mean", padding_id=1)
    model = keras.Model(ids, [joined({"a": ids}), pooled(keras.ops.abs(ids))])
    for self_contained in (False, True):
        kse.export(model, folder / str(self_contained), self_contained=self_contained)
        for output in kse.Predictor(folder / str(self_contained)).predict(np.array([-1, 2])):
            close(output, [[0, 0], [1, 1]])


@runs_on(1)
def case_dense_weights_are_not_restored_behind_reordered_features(folder):
    def build(names, output="concat"):
        ids = {name: keras.Input((), dtype="int64", name=name) for name in NAMES}
        features = {name: kse.Feature(kse.Table(name, ROWS, 2)) for name in names}
        vectors = kse.EmbeddingCollection(features, output=output)(ids)
        if output == "dict":
            vectors = keras.layers.concatenate([vectors[name] for name in names])
        return keras.Model(ids, keras.layers.Dense(1)(vectors))

    x = dict.fromkeys(NAMES, np.arange(3))
    for output in ("dict", "concat"):
        saved = build(NAMES, output)
        kse.save(saved, folder / output)
        restored = build(NAMES)
        kse.restore(restored, folder / output)
        close(restored(x), saved(x))
    reordered = build(NAMES[::-1])
    with pytest.raises(ValueError, match=r"saved for \['z', 'a', 'm', 'b'\]. List them"):
        kse.restore(reordered, folder / "concat")
    kse.restore(reordered, folder / "concat", tables=NAMES)
