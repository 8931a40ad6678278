"""Dynamic tables. Each case holds on any number of ranks."""

import keras
import numpy as np
import tensorflow as tf
from support.marks import runs_on
from support.reference import close, kernel_sets, mine, ragged
from support.steps import descend, sent_by

import keras_sharded_emb as kse

EDGE_KEYS = [0, -1, 1, 2**63 - 1, -(2**63), 2**32, 2**53 + 1, 2**53]


@runs_on(2, slow=[1, 3, "cuda"])
def case_dynamic_trains_as_fixed_does():
    keys = np.array([*EDGE_KEYS, *(np.arange(1, 13) << 40)])
    stock = keras.optimizers
    pairs = (
        ("sum", stock.Adagrad),
        ("mean", stock.Adam),
        ("sqrtn", stock.Ftrl),
        (None, kse.RowWiseAdagrad),
    )
    for _ in kernel_sets():
        for combiner, kind in pairs:
            fixed = kse.ShardedEmbedding(20, 5, combiner=combiner)
            dynamic = kse.DynamicEmbedding(5, combiner=combiner)
            dynamic.write_rows(keys, fixed.read_rows(range(20)))
            for layer, names in ((fixed, np.arange(20)), (dynamic, keys)):
                generator = np.random.default_rng(kse.rank())
                optimizer = kse.DistributedOptimizer(kind(0.1))
                for _ in range(3):
                    ids = names[generator.integers(0, 20, (4, 3))]
                    loss = lambda: tf.sin(9 * layer(ids, training=True))  # noqa: E731
                    descend(layer, loss, optimizer)
            close(dynamic.read_rows(keys), fixed.read_rows(range(20)))
            assert dynamic.num_rows() == 20


@runs_on(1, 2, 3, "cuda")
def case_only_training_and_writing_create_rows():
    found = []
    for _ in kernel_sets():
        for initializer in ("uniform", "random_normal"):
            layer = kse.DynamicEmbedding(
                3, combiner="mean", seed=4, embeddings_initializer=initializer
            )
            close(layer([[5, 6]]), np.zeros((1, 3)))
            close(layer.read_rows([5]), np.zeros((1, 3)))
            assert layer.num_rows() == 0
            layer(ragged(mine([EDGE_KEYS], [EDGE_KEYS[::-1]], default=[])), training=True)
            rows = layer.read_rows(EDGE_KEYS)
            assert layer.num_rows() == len(np.unique(rows, axis=0)) == len(EDGE_KEYS)
            close(layer([[0, 77]]), rows[:1] / 2)
            layer.trainable = False
            layer([[78]], training=True)
            assert layer.num_rows() == len(EDGE_KEYS)
            found.append(rows.tolist())
    assert found[:2] == found[2:]
    return found


@runs_on(1, 2, 3, "cuda")
def case_growth_keeps_rows_and_spreads_them():
    for _ in kernel_sets():
        layer = kse.DynamicEmbedding(40)
        keys = np.arange(60_000) << 20
        for start, stop in ((0, 10), (10, 3000), (3000, 30_000), (30_000, 60_000)):
            layer.write_rows(keys[start:stop], np.repeat(np.arange(start, stop)[:, None], 40, 1))
        close(layer.read_rows(keys[::7])[:, -1], np.arange(60_000)[::7])
        owners = layer.owner_of(keys)
        close(layer.owner_of(tf.constant(keys)), owners)
        assert layer.local_table.local_rows() == (owners == kse.rank()).sum()
        assert abs(layer.local_table.local_rows() * kse.size() / 60_000 - 1) < 0.03
        assert (
            sum(len(shard.numpy()) for shard in layer.shards) < 1.1 * layer.local_table.local_rows()
        )


@runs_on(1, 2, slow=["cuda"])
def case_own_users_never_travel():
    for _ in kernel_sets():
        layer = kse.DynamicEmbedding(100)
        users = np.arange(600) * 166_666
        own = users[layer.owner_of(users) == kse.rank()]

        def sent(ids):
            return sent_by(lambda: descend(layer, lambda: layer(ids, training=True)))["bytes"]

        assert sent(own) == sent(own[:0]) < 100
        close(layer(users[:6]), layer.read_rows(users[:6]))


class DictTable:
    """What a table of zeros should hold under Adagrad(1, accumulator 0) and gradients of one."""

    def __init__(self, admit_after, capacity, eviction, candidate_capacity):
        self.settings = admit_after, capacity, eviction, candidate_capacity
        self.rows, self.waiting, self.clock = {}, {}, 0

    def write(self, key, value):
        row = self.rows.setdefault(key, {"squares": 0, "count": 0})
        row.update(value=value, count=max(row["count"], self.settings[0]), seen=self.clock + 1)

    def step(self, keys):
        admit_after, capacity, eviction, candidate_capacity = self.settings
        self.clock += 1
        for key in set(keys):
            times = keys.count(key)
            if key not in self.rows:
                total = self.waiting.get(key, {"count": 0})["count"] + times
                self.waiting[key] = {"count": total, "seen": self.clock}
                if total < admit_after:
                    continue
                self.waiting[key] = {"count": 0, "seen": 0}
                self.rows[key] = {"value": 0, "squares": 0, "count": total - times}
            row = self.rows[key]
            row.update(
                squares=row["squares"] + times**2, count=row["count"] + times, seen=self.clock
            )
            row["value"] -= times / row["squares"] ** 0.5
        self.rows = self._kept(self.rows, capacity, eviction)
        self.waiting = self._kept(self.waiting, candidate_capacity, "age")

    def _kept(self, entries, capacity, eviction):
        if capacity is None or len(entries) <= capacity:
            return entries
        order = ("seen", "count") if eviction == "age" else ("count", "seen")
        best = sorted(entries, key=lambda key: [*(entries[key][name] for name in order), key])
        return {key: entries[key] for key in best[-capacity:]}


def check_against_a_dict(seed, settings, folder, steps, traced):
    generator = np.random.default_rng(seed)
    universe = np.array([*EDGE_KEYS, *generator.integers(-(2**62), 2**62, 24)])
    expected = DictTable(**settings)

    def build():
        layer = kse.DynamicEmbedding(2, embeddings_initializer="zeros", **settings)
        model = keras.Sequential([keras.Input((), dtype="int64"), layer])
        optimizer = kse.DistributedOptimizer(keras.optimizers.Adagrad(1.0, 0.0))

        def step(ids):
            descend(layer, lambda: layer(ids, training=True), optimizer)

        signature = [tf.TensorSpec([None], tf.int64)]
        return layer, model, optimizer, tf.function(step, signature, False) if traced else step

    layer, model, optimizer, step = build()
    for number in range(steps):
        if generator.random() < 0.3:
            key = int(generator.choice(universe))
            layer.write_rows([key], [[5, 5]])
            expected.write(key, 5)
        if number == steps // 2 and not traced:
            kse.save(model, folder / str(seed), optimizer=optimizer)
            layer, model, optimizer, step = build()
            layer.write_rows([12345], [[1, 1]])
            kse.restore(model, folder / str(seed), optimizer=optimizer)
        keys = generator.choice(universe, generator.integers(4, 14))
        step(tf.constant(keys[kse.rank() :: kse.size()]))
        expected.step(keys.tolist())
        values = [expected.rows.get(key, {"value": 0})["value"] for key in universe.tolist()]
        close(layer.read_rows(universe)[:, 1], values)
        assert layer.num_rows() == len(expected.rows)


@runs_on(2, slow=[1, "cuda"])
def case_admission_eviction_and_restore_match_a_dict(folder):
    for place, name in enumerate(kernel_sets()):
        for seed, (admit_after, capacity, eviction) in enumerate(
            [
                (1, None, "age"),
                (1, 12, ("age", "frequency")[place]),
                (2, 10, ("frequency", "age")[place]),
            ]
        ):
            settings = {"admit_after": admit_after, "capacity": capacity, "eviction": eviction}
            settings["candidate_capacity"] = 20
            check_against_a_dict(seed + 10 * place, settings, folder, 8, traced=False)
        if name == "native" and kse.size() == 2:
            check_against_a_dict(99, settings, folder, 30, traced=True)


@runs_on(2, slow=[1, 3, "cuda"])
def case_tables_that_share_a_step_admit_and_evict_as_each_would_alone():
    settings = {
        "unlimited": {"admit_after": 3, "capacity": None, "eviction": "age"},
        "young": {"admit_after": 1, "capacity": 150, "eviction": "age"},
        "frequent": {"admit_after": 2, "capacity": 40, "eviction": "frequency"},
    }
    universe = np.arange(-400, 400)
    for _ in kernel_sets():
        generator = np.random.default_rng(0)
        features = {}
        expected = {}
        for name, own in settings.items():
            own = {**own, "candidate_capacity": 300} if own["admit_after"] > 1 else own
            table = kse.Table(name, None, 3, embeddings_initializer="zeros", **own)
            features[name] = kse.Feature(table)
            expected[name] = DictTable(**{"candidate_capacity": 300, **own})
        layer = kse.EmbeddingCollection(features)
        optimizer = kse.DistributedOptimizer(keras.optimizers.Adagrad(1.0, 0.0))
        # One rank has all the oldest keys, and so must be asked for more than once.
        one_ranks = universe[layer.tables["young"].owner_of(universe) == 0][:150]
        for keys in [one_ranks, *(generator.choice(universe, n) for n in (170, 500, 5, 300, 300))]:
            inputs = dict.fromkeys(settings, tf.constant(keys[kse.rank() :: kse.size()]))
            descend(layer, lambda: list(layer(inputs, training=True).values()), optimizer)
            for name, table in layer.tables.items():
                expected[name].step(keys.tolist())
                rows = expected[name].rows
                values = [rows.get(key, {"value": 0})["value"] for key in universe.tolist()]
                close(table.read_rows(universe)[:, 2], values)
                assert table.num_rows() == len(rows)
