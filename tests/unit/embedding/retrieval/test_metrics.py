import keras
import numpy as np
import pytest
import tensorflow as tf
from support.reference import close, ragged

import keras_sharded_emb as kse

IDS = np.array([[5, 7, 9, -1], [1, 2, 3, 4], [8, 8, 6, 0], [1, 2, 3, 4]])
BAGS = [[7, 9, 3, 7], [], [8], [4]]
SECOND, THIRD = 1 / np.log2([3, 4])
# For the three examples that have targets.
EXPECTED = {
    kse.RecallAtK: [2 / 3, 1, 0],
    kse.NDCGAtK: [(SECOND + THIRD) / (1 + SECOND + THIRD), 1, 0],
    kse.MeanReciprocalRank: [1 / 2, 1, 0],
}


@pytest.mark.parametrize("kind", EXPECTED)
def test_each_form_of_bags_gives_the_weighted_mean(kind):
    bags, expected = ragged(BAGS), np.average(EXPECTED[kind], weights=[1, 3, 4])
    texts = tf.where(IDS < 0, "", tf.strings.as_string(IDS))
    for targets, ids, padding_id in [
        (bags, IDS, None),
        (bags.to_sparse(), IDS, None),
        (bags.to_tensor(-1), IDS, None),
        (bags.to_tensor(99), IDS, 99),
        (tf.strings.as_string(bags), texts, None),
    ]:
        metric = keras.metrics.deserialize(keras.metrics.serialize(kind(3, padding_id=padding_id)))
        tf.function(metric.update_state)(targets, tf.constant(ids), tf.constant([1.0, 2, 3, 4]))
        close(metric.result(), expected)


def test_every_position_of_a_sequence_counts_unless_it_is_masked():
    ids, metric = tf.constant(IDS.reshape(2, 2, 4)), kse.MeanReciprocalRank()
    ids._keras_mask = tf.constant([[True, True], [True, False]])
    close(metric(np.array([[7, 4], [0, 1]]), ids), 1 / 3)
    # A position weighs as much in a shorter sequence.
    close(metric(np.array([[5]]), IDS[None, :1]), 2 / 4)


@pytest.mark.parametrize(
    "k, ids, message",
    [
        (2, IDS * 1.0, "come after the scores"),
        (5, IDS, "needs 5 ids, but gets 4"),
        (0, IDS, "k is 0"),
    ],
)
def test_a_wrong_list_is_refused(k, ids, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kse.RecallAtK(k)(np.arange(4), ids)


@pytest.mark.parametrize("length, most_targets", [(1, 1), (4, 12), (30, 5), (3, 0)])
def test_random_lists_score_as_the_definitions_say(length, most_targets):
    random = np.random.default_rng(length)
    lists = random.integers(-1, 15, (200, length))
    sizes = random.integers(most_targets + 1, size=len(lists))
    bags = [random.integers(15, size=size).tolist() for size in sizes]
    scores = {kind: [] for kind in EXPECTED}
    for ids, targets in zip(lists.tolist(), map(set, bags), strict=True):
        if targets:
            found = np.array([1 + ids.index(target) for target in targets if target in ids])
            best = 1 + np.arange(min(len(targets), length))
            gain = sum(1 / np.log2(1 + found)) / sum(1 / np.log2(1 + best))
            scores[kse.RecallAtK].append(len(found) / len(targets))
            scores[kse.NDCGAtK].append(gain)
            scores[kse.MeanReciprocalRank].append(max(1 / found, default=0))
    for kind, values in scores.items():
        close(kind()(ragged(bags), lists), np.mean(values or 0))
