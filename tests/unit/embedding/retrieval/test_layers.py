"""What `SoftmaxLoss` and `TopK` do in one process. `test_retrieval.py` has the main cases."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.keys import random_keys
from support.reference import close, kernel_sets, ragged, using_kernels
from support.retrieval import FIVE, as_lists, numpy_top_k, table_of

import keras_sharded_emb as kse
from keras_sharded_emb.embedding.retrieval import sampling
from keras_sharded_emb.embedding.retrieval.exchange import JoinedQueries
from keras_sharded_emb.embedding.retrieval.sampling import draw
from keras_sharded_emb.embedding.tables.scans import scan_of
from keras_sharded_emb.format.specs.partition import mix
from keras_sharded_emb.kernels.portable.string_keys import string_sort_keys


def five(**arguments):
    return table_of("mod", FIVE, **arguments)[0]


def test_strings_are_ordered_by_their_bytes():
    keys = [key.encode() for key in random_keys(np.random.default_rng(0), 300)] * 2
    assert string_sort_keys(tf.constant(keys)).numpy().tolist() == list(
        map(sorted(set(keys)).index, keys)
    )


def test_real_numbers_in_blocks_of_the_real_size():
    random = np.random.default_rng(0)
    rows, queries = (random.standard_normal((n, 37), np.float32) for n in (60_000, 41))
    rows[-1], queries[0] = rows[3], 3 * rows[3]
    logits, targets = np.float64(queries) @ rows.T, random.integers(len(rows), size=41)
    for _ in kernel_sets():
        table = kse.ShardedEmbedding(*rows.shape, weights=rows)
        scores, ids = numpy_top_k(queries, rows, np.arange(len(rows)), 9, [])
        found = kse.TopK(table, 9)(queries)
        close(found[0], scores)
        assert as_lists(found[1]) == ids
        expected = np.logaddexp.reduce(logits, 1) - logits[range(41), targets]
        close(kse.SoftmaxLoss(table)(queries, targets), expected)


@pytest.mark.parametrize("kind", ["mod", "dynamic"])
def test_each_row_is_drawn_as_often_as_its_correction_says(kind):
    local_table = table_of(kind, np.zeros((7, 1)))[0].local_table
    joined = JoinedQueries(local_table.job, tf.zeros((1, 1)), False)
    sample = tf.function(
        lambda n: draw(scan_of(local_table), joined, 3, tf.constant(0, tf.int64), n)
    )
    samples = [sample(tf.constant(step, tf.int64)) for step in range(1000)]
    counts = np.bincount(np.concatenate([positions for positions, _ in samples]))
    close(counts / 1000, np.full(7, samples[0].probability), 0.04)


def test_a_large_dynamic_table_gives_every_key_the_same_chance_without_a_scan(monkeypatch):
    """Keys that share a cell with others must be drawn as often as those that are alone."""
    monkeypatch.setattr(sampling, "_draw_by_scan", lambda *_: tf.zeros(0, tf.int64))
    count, steps = 60, 1000
    keys = np.arange(4000) * 3
    with using_kernels("native"):
        table = kse.DynamicEmbedding(1)
    table.write_rows(keys, np.zeros((len(keys), 1)))
    scan = scan_of(table.local_table)
    joined = JoinedQueries(table.local_table.job, tf.zeros((1, 1)), False)
    sample = tf.function(lambda n: draw(scan, joined, count, tf.constant(0, tf.int64), n))
    samples = [sample(tf.constant(step, tf.int64)) for step in range(steps)]
    assert {len(set(positions.numpy())) for positions, _ in samples} == {count}
    close(samples[0].probability, count / len(keys))
    positions = tf.concat([positions for positions, _ in samples], 0)
    draws = np.bincount(scan.ids(positions) // 3, minlength=len(keys))
    mean = steps * count / len(keys)
    assert 0.9 < draws.var() / mean < 1.1
    cells = (mix(keys) % 4096).astype(int)
    crowds = np.bincount(cells)[cells]
    for crowd in (1, 2, 3, 4):
        own = draws[crowds == crowd]
        assert abs(own.mean() - mean) < 4 * np.sqrt(mean / len(own))


def test_ragged_targets_and_masks_reach_the_next_layer():
    table = five()
    queries, ids = keras.Input((None, 2)), keras.Input((None,), dtype="int64", ragged=True)
    losses = kse.SoftmaxLoss(table)(keras.layers.Masking(9.0)(queries), ids)
    means = keras.layers.GlobalAveragePooling1D()(
        keras.layers.Lambda(lambda x: x[..., None], mask=lambda _, mask: mask)(losses)
    )
    x = np.zeros((2, 3, 2), np.float32)
    x[0, 1] = 9
    found = keras.Model([queries, ids], [losses, means])([tf.constant(x), ragged([[1, 2, 3], [4]])])
    close(found[0] / np.log(5), [[1, 0, 1], [1, 0, 0]])
    close(found[1] / np.log(5), [[1], [1]])


def test_an_examples_bag_is_excluded_at_all_its_positions():
    ids = kse.TopK(five(), 1)(np.ones((2, 2, 2), np.float32), exclude=[[2, 0], []])[1]
    assert ids.numpy().tolist() == [[[1], [1]], [[2], [2]]]


def test_the_loss_needs_no_target_and_keeps_its_weights():
    table, queries, ids = five(), keras.Input((2,)), keras.Input((), dtype="int64")
    outputs = {"loss": kse.SoftmaxLoss(table)(queries, ids), "ids": kse.TopK(table, 1)(queries)[1]}
    x, weights = [np.zeros((2, 2)), np.array([0, 1])], np.array([1.0, 5.0])
    trainer = kse.distribute(keras.Model([queries, ids], outputs["loss"]))
    trainer.compile(loss=kse.PrecomputedLoss())
    close(trainer.evaluate(x, sample_weight=weights, verbose=0), 3 * np.log(5))
    judge = kse.distribute(keras.Model([queries, ids], outputs))
    judge.compile(loss={"loss": kse.PrecomputedLoss()}, metrics={"ids": [kse.RecallAtK(1)]})
    logs = judge.evaluate(x, {"ids": x[1]}, verbose=0, return_dict=True)
    close([logs["loss"], logs["ids_recall_at_1"]], [np.log(5), 0.5])
    with pytest.raises(TypeError, match="int64, which is no loss"):
        kse.PrecomputedLoss()(None, tf.constant(x[1]))


def test_a_table_stays_tied_in_a_keras_file_and_in_a_checkpoint(tmp_path):
    table, ids = five(), keras.Input((), dtype="int64")
    tower = keras.Sequential([keras.Input((), dtype="int64"), table])
    outputs = [
        kse.SoftmaxLoss(table, negatives=2)(tower(ids), ids),
        *kse.TopK(table, 2)(tower(ids)),
    ]
    model = keras.Model(ids, outputs)
    model.save(tmp_path / "model.keras")
    kse.save(model, tmp_path / "saved")
    for again in (
        keras.saving.load_model(tmp_path / "model.keras"),
        kse.load_model(tmp_path / "saved"),
    ):
        assert len(again.weights) == len(model.weights)
        for pair in zip(*(x(np.arange(5), training=False) for x in (again, model)), strict=True):
            close(*pair)


def test_a_predictor_searches_keys_with_increments_and_without(tmp_path):
    (table, keys), queries = table_of("dynamic", FIVE), keras.Input((2,))
    model = keras.Model(queries, kse.TopK(table, 5)(queries))
    for expected in ([*keys[[2, 1, 4, 0, 3]]], [*keys[[2, 4, 0, 3]], -1]):
        kse.export(model, tmp_path, incremental=True)
        for _ in kernel_sets():
            assert kse.Predictor(tmp_path).predict([[1, 2]])[1].tolist() == [expected]
        # As an eviction does. After `delete_rows` the export would be a full one.
        table.local_table.delete(keys[1:2])


def test_a_history_that_is_pooled_and_excluded_may_have_any_length(tmp_path):
    table, history = five(combiner="sum", padding=0), keras.Input((None,), dtype="int64")
    kse.export(keras.Model(history, kse.TopK(table, 1)(table(history), history)[1]), tmp_path)
    assert kse.Predictor(tmp_path).predict([[1, 2], [1]]).tolist() == [[4], [2]]


def test_retrieving_and_then_ranking_is_served_whole(tmp_path):
    table, item = five(), keras.Input((), dtype="int64")
    model = keras.Model(item, table(kse.TopK(table, 2)(table(item))[1]))
    with pytest.raises(ValueError, match="self_contained=True"):
        kse.export(model, tmp_path)
    kse.export(model, tmp_path, self_contained=True, dtype="int8")
    close(kse.Predictor(tmp_path).predict([2]), FIVE[None, [2, 0]])
    with pytest.raises(ValueError, match="comes from a SoftmaxLoss"):
        kse.export(keras.Model(item, kse.SoftmaxLoss(table)(table(item), item)), tmp_path)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: kse.TopK(keras.layers.Embedding(5, 2), 1), "Give a ShardedEmbedding"),
        (lambda: kse.TopK(five(), 0), "k is 0"),
        (lambda: kse.TopK(five(), 1)(FIVE[:, :1]), "rows have width 2"),
        (lambda: kse.TopK(five(), 1)(FIVE, [[1]]), "one bag to exclude for each"),
        (lambda: kse.TopK(five(), 1)(FIVE, FIVE), "Ids must be integers"),
        (lambda: kse.SoftmaxLoss(five(), negatives="all"), "negatives is 'all'"),
        (lambda: kse.SoftmaxLoss(five(), temperature=0), "temperature is 0"),
        (lambda: kse.SoftmaxLoss(five())(FIVE, [1, 2]), r"ids of shape \(2,\)"),
        (lambda: kse.SoftmaxLoss(five())(np.arange(5), FIVE), "in that order"),
        (lambda: kse.SoftmaxLoss(five())(FIVE, np.arange(5), FIVE[:, 0]), 'for negatives="batch"'),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises((TypeError, ValueError, tf.errors.InvalidArgumentError), match=message):
        call()
