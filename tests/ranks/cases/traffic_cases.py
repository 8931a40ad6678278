"""What lookups send. Each case holds on any number of ranks."""

import os

import numpy as np
import tensorflow as tf
from support.reference import close, kernel_sets, whole
from support.steps import descend, sent_by

import keras_sharded_emb as kse


def case_collectives_do_not_grow_with_features():
    counts = []
    for features in (1, 5):
        tables = [kse.Table(f"t{place}", 9, 2, placement="rows") for place in range(features)]
        layer = kse.EmbeddingCollection({table.name: kse.Feature(table) for table in tables})
        ids = dict.fromkeys(layer.features, np.arange(4))
        loss = lambda: tf.add_n(list(layer(ids).values()))  # noqa: E731
        counts.append(sent_by(lambda: descend(layer, loss))["collectives"])
    assert counts == [3 * (kse.size() > 1)] * 2


def case_long_bags_return_sums_and_hot_ids_return_rows():
    def answered(rows, ids):
        """What a rank sends back when rank 0 alone asks."""
        layer = kse.ShardedEmbedding(rows, 4, combiner="sum")
        return sent_by(lambda: layer(ids if kse.rank() == 0 else ids[:0]))["bytes"]

    for _ in kernel_sets():
        idle = answered(100, np.zeros((0, 1), int))
        sizes = [
            answered(rows, np.arange(8 * length).reshape(8, length)) - idle
            for rows, length in ((1000, 12), (1000, 120), (100_000, 120))
        ]
        hot = answered(1000, np.tile(np.arange(kse.size()), (8, 20))) - idle
        if kse.rank() > 0:
            assert sizes == [8 * 4 * 4] * 3 and hot == 4 * 4


def case_a_narrow_wire_halves_the_vectors():
    for wire, tolerance in (("float16", 1e-3), ("bfloat16", 1e-2)):
        wide, narrow = (kse.ShardedEmbedding(60, 64, seed=1, wire_dtype=x) for x in (None, wire))
        ids = np.arange(60)
        close(narrow(ids) * 20, wide(ids) * 20, tolerance)
        sizes = [sent_by(lambda: descend(x, lambda: x(ids)))["bytes"] for x in (narrow, wide)]
        assert sizes[0] <= 0.52 * sizes[1]
        close(whole(narrow), whole(wide), tolerance * kse.size())


def case_only_horovods_threads_give_way():
    policies = {os.sched_getscheduler(int(task)) for task in os.listdir("/proc/self/task")}
    assert os.sched_getscheduler(0) == os.SCHED_OTHER
    assert (os.SCHED_BATCH in policies) == (kse.size() > 1)
