"""Making the layers, and calling them outside `fit`."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import keras_sharded_emb as kse
from benchmarks.wide import samples
from benchmarks.wide.cases import Bench, case
from benchmarks.wide.samples import WIDTH
from benchmarks.wide.timing import Timing, race

_ROWS = 100_000
_STOCK = "stock Embedding"
collection_case = functools.partial(
    case, "EmbeddingCollection.call", peer=_STOCK, sizes=(5, 100), unit="features"
)


def _built_embedding(rows: int, initializer: str = "uniform") -> keras.layers.Embedding:
    layer = keras.layers.Embedding(rows, WIDTH, initializer)
    layer.build(None)
    return layer


def _assert_same_spread(ours: Any, theirs: Any) -> None:
    """Compares two tables' random rows by their standard deviation."""
    ids = np.arange(1_000)
    np.testing.assert_allclose(np.std(ours.read_rows(ids)), np.std(theirs(ids)), rtol=0.05)


@case("ShardedEmbedding", peer=_STOCK, sizes=(1_000, 2_000_000), unit="rows")
def make_fixed(rows: int, bench: Bench) -> Timing:
    return race(
        lambda: kse.ShardedEmbedding(rows, WIDTH),
        lambda: _built_embedding(rows),
        check=_assert_same_spread,
    )


@case("ShardedEmbedding", peer=_STOCK, sizes=(1_000, 1_000_000), unit="rows")
def make_fixed_normal(rows: int, bench: Bench) -> Timing:
    return race(
        lambda: kse.ShardedEmbedding(rows, WIDTH, "truncated_normal"),
        lambda: _built_embedding(rows, "truncated_normal"),
        check=_assert_same_spread,
    )


@case("EmbeddingCollection", "Table", "Feature", peer=_STOCK, sizes=(5, 200), unit="tables")
def make_collection(count: int, bench: Bench) -> Timing:
    def ours() -> kse.EmbeddingCollection:
        names = [f"table_{index}" for index in range(count)]
        features = {name: kse.Feature(kse.Table(name, 1_000, WIDTH)) for name in names}
        return kse.EmbeddingCollection(features)

    return race(
        ours,
        lambda: [_built_embedding(1_000) for _ in range(count)],
        check=lambda found, layers: _assert_same_spread(found.tables["table_0"], layers[0]),
    )


@case("ShardedEmbedding.call", peer=_STOCK, sizes=(32, 100_000), unit="ids")
def call_eagerly(count: int, bench: Bench) -> Timing:
    rows = samples.random_rows(_ROWS)
    ours = samples.fixed_table(rows)
    stock = samples.stock_table(rows)
    ids = tf.constant(samples.random_ids(_ROWS, count))
    return race(lambda: ours(ids), lambda: stock(ids))


@case("ShardedEmbedding.call", peer="embedding_lookup_sparse", sizes=(32, 4_096), unit="bags")
def pool_weighted_bags(count: int, bench: Bench) -> Timing:
    rows = samples.random_rows(_ROWS)
    table = samples.fixed_table(rows, combiner="mean")
    variable = tf.Variable(rows)
    ids = samples.random_bags(_ROWS, count, longest=40)
    weights = tf.cast(1 + ids % 5, tf.float32)
    ours = tf.function(lambda ids, weights: table(ids, weights))
    stock = tf.function(
        lambda ids, weights: tf.nn.embedding_lookup_sparse(variable, ids, weights, "mean")
    )
    return race(lambda: ours(ids, weights), lambda: stock(ids, weights))


def _call_dynamic(keys: np.ndarray, lookup: keras.Layer, count: int) -> Timing:
    rows = samples.random_rows(len(keys))
    table = samples.dynamic_table(keys, rows)
    embedding = samples.stock_table(rows)
    asked = tf.constant(keys[samples.random_ids(len(keys), count)])
    ours = tf.function(lambda ids: table(ids))
    stock = tf.function(lambda ids: embedding(lookup(ids)))
    return race(lambda: ours(asked), lambda: stock(asked))


@case(
    "DynamicEmbedding",
    "DynamicEmbedding.call",
    peer="IntegerLookup and Embedding",
    sizes=(32, 100_000),
    unit="ids",
)
def call_dynamic(count: int, bench: Bench) -> Timing:
    keys = samples.integer_keys(_ROWS)
    lookup = keras.layers.IntegerLookup(vocabulary=keys, num_oov_indices=0)
    return _call_dynamic(keys, lookup, count)


@case("DynamicEmbedding.call", peer="StringLookup and Embedding", sizes=(32, 100_000), unit="ids")
def call_strings(count: int, bench: Bench) -> Timing:
    keys = samples.string_keys(_ROWS)
    lookup = keras.layers.StringLookup(vocabulary=keys.tolist(), num_oov_indices=0)
    return _call_dynamic(keys, lookup, count)


def _collection_and_peer(count: int, output: Any) -> tuple[Any, Any, dict[str, tf.Tensor]]:
    """Returns a collection, a call of stock layers that gives a dict, and a batch of ids."""
    rows = samples.random_rows(10_000)
    ids = {
        f"table_{index}": tf.constant(samples.random_ids(len(rows), 512, seed=index))
        for index in range(count)
    }
    features = {name: kse.Feature(kse.Table(name, len(rows), WIDTH)) for name in ids}
    collection = kse.EmbeddingCollection(features, output=output)
    for table in collection.tables.values():
        kse.load_rows(table, rows)
    layers = {name: samples.stock_table(rows) for name in ids}
    return collection, lambda ids: {name: layers[name](ids[name]) for name in layers}, ids


@collection_case()
def call_collection_eagerly(count: int, bench: Bench) -> Timing:
    ours, stock, ids = _collection_and_peer(count, "dict")
    return race(lambda: ours(ids), lambda: stock(ids))


def _race_joined(count: int, output: str, join: Callable[..., tf.Tensor]) -> Timing:
    collection, look_up, ids = _collection_and_peer(count, output)
    ours = tf.function(collection)
    stock = tf.function(lambda ids: join(list(look_up(ids).values()), axis=1))
    return race(lambda: ours(ids), lambda: stock(ids))


@collection_case()
def concat_features(count: int, bench: Bench) -> Timing:
    return _race_joined(count, "concat", tf.concat)


@collection_case()
def stack_features(count: int, bench: Bench) -> Timing:
    return _race_joined(count, "stack", tf.stack)


@case("DotInteraction", peer="stock ops", sizes=(64, 4_096), unit="examples")
def dot_interaction(count: int, bench: Bench) -> Timing:
    """Times the forward and the backward pass for 27 vectors, as in a DLRM."""
    vectors = tf.constant(samples.random_rows(27 * count).reshape(count, 27, WIDTH))
    rows, columns = np.tril_indices(27, -1)

    def stock_dots(vectors: tf.Tensor) -> tf.Tensor:
        dots = tf.matmul(vectors, vectors, transpose_b=True)
        return tf.gather(tf.reshape(dots, (count, -1)), rows * 27 + columns, axis=1)

    def both_passes(interact: Callable[[tf.Tensor], tf.Tensor]) -> Callable[[], Any]:
        @tf.function
        def run(vectors: tf.Tensor) -> list[tf.Tensor]:
            with tf.GradientTape() as tape:
                tape.watch(vectors)
                dots = interact(vectors)
            return [dots, tape.gradient(dots, vectors, output_gradients=dots)]

        return lambda: run(vectors)

    return race(both_passes(kse.DotInteraction()), both_passes(stock_dots))


@case("GroupEmbedding", peer="a ragged tensor of the lists", sizes=(100, 100_000), unit="groups")
def make_groups(count: int, bench: Bench) -> Timing:
    rows = samples.random_rows(_ROWS)
    table = samples.fixed_table(rows)
    groups = dict(enumerate(samples.random_bags(_ROWS, count, longest=20).to_list()))

    def ragged() -> tf.RaggedTensor:
        members = np.fromiter(itertools.chain.from_iterable(groups.values()), np.int64)
        lengths = np.fromiter(map(len, groups.values()), np.int64)
        return tf.RaggedTensor.from_row_lengths(members, lengths)

    def check(layer: kse.GroupEmbedding, members: tf.RaggedTensor) -> None:
        means = tf.reduce_mean(tf.gather(rows, members), axis=1)
        np.testing.assert_allclose(layer(np.arange(count)), means, atol=1e-6)

    return race(lambda: kse.GroupEmbedding(table, groups), ragged, check=check)


@case("GroupEmbedding.call", peer="embedding_lookup_sparse", sizes=(32, 4_096), unit="ids")
def call_groups(count: int, bench: Bench) -> Timing:
    rows = samples.random_rows(_ROWS)
    members = samples.random_bags(_ROWS, 10_000, longest=40)
    layer = kse.GroupEmbedding(samples.fixed_table(rows), members)
    variable = tf.Variable(rows)
    ids = tf.constant(samples.random_ids(10_000, count))
    ours = tf.function(lambda ids: layer(ids))
    stock = tf.function(
        lambda ids: tf.nn.embedding_lookup_sparse(variable, tf.gather(members, ids), None, "mean")
    )
    return race(lambda: ours(ids), lambda: stock(ids))
