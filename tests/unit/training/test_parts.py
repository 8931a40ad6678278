"""Cutting, lending and sending the parts of a batch."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from support.threads import on_threads

from keras_sharded_emb.training.inputs import parts
from keras_sharded_emb.training.loop.dispatch import lend
from keras_sharded_emb.training.loop.sharing import Sharing

BAGS = tf.ragged.constant([[[1], []], [], [[2, 3]], [[4]], [[], [5]]], tf.int64)
BATCH = (
    {
        "words": tf.constant(["a", "", "é", "a\0b", "c"]),
        "bags": BAGS,
        "tags": BAGS.merge_dims(1, 2).to_sparse(),
        "halves": tf.cast(np.arange(10).reshape(5, 2), tf.bfloat16),
    },
    None,
    tf.constant([True, False, True, True, False]),
)


def components(batch):
    return [np.asarray(x).tolist() for x in tf.nest.flatten(batch, expand_composites=True)]


def test_parts_that_have_travelled_join_into_the_batch():
    def program(job):
        own = parts.cut(BATCH, *parts.even_bounds(5, 3)[job.rank : job.rank + 2])
        arrived = parts.exchange(job, "a test", own, dict.fromkeys(range(3), own))
        return components(parts.join(list(arrived.values())))

    assert on_threads(3, program) == [components(BATCH)] * 3


def test_dense_batches_of_other_lengths_cannot_be_joined():
    with pytest.raises(ValueError, match=r"other axes differ: \[\[2\]\] and \[\[3\]\]"):
        parts.join([tf.zeros((1, 2)), tf.zeros((1, 3))])


def test_every_rank_gets_examples_and_each_example_one_rank_in_order():
    for counts in itertools.product((0, 1, 2, 7), repeat=4):
        if sum(counts) >= 4:
            shares = lend(counts)
            taken = [(x.source, n) for x in shares for n in range(x.start, x.stop)]
            assert taken == [(rank, n) for rank in range(4) for n in range(counts[rank])]
            assert [share.stop > share.start for share in shares] == [True] * 4


def test_a_stream_is_shared_only_until_a_batch_differs():
    sharing = Sharing(None)
    assert not sharing.review([[None, None]])
    assert sharing.review([["a", "a"]]) and sharing.is_shared
    assert sharing.review([["b", None]]) and not sharing.is_shared
    assert not sharing.review([["c", "c"]]) and not sharing.is_shared
