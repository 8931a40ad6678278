"""Lookups and table updates. Each case holds on any number of ranks."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from reference import (
    TENS,
    close,
    coefficients,
    kernel_sets,
    mine,
    numpy_step,
    ragged,
    tens,
    using_kernels,
    whole,
)

import keras_sharded_emb as kse

COMBINERS = ("sum", "mean", "sqrtn")


def descend(layer, loss, optimizer=None):
    """One step of a custom loop, on the sum of all ranks' losses."""
    optimizer = optimizer or kse.DistributedOptimizer(keras.optimizers.SGD(1.0))
    with tf.GradientTape() as tape:
        value = loss() * kse.size()
    optimizer.apply(tape.gradient(value, layer.trainable_variables), layer.trainable_variables)


def case_combiners_and_weights():
    ids, weights = ragged([[0, 1, 5]]), ragged([[1, 1, 2]], tf.float32)
    for _ in kernel_sets():
        answers = zip(COMBINERS, (90, 30, 51.9615), (150, 37.5, 61.2372), strict=True)
        for combiner, plain, weighted in answers:
            layer = tens(combiner)
            close(layer(ids), [[plain]])
            close(layer(ids, weights), [[weighted]])
        close(tens("mean", padding_id=-1)([[1, -1]]), [[20]])
        close(tens("mean", padding_id=-1)(tf.constant([1, -1], tf.int32)), [[20], [0]])


def case_empty_bags_in_every_form():
    bags = ragged([[], [4], []])
    for _ in kernel_sets():
        for combiner in COMBINERS:
            for ids in (bags, bags.to_sparse(), bags.to_tensor(-1)):
                layer = tens(combiner, padding_id=-1)
                close(layer(ids), [[0], [50], [0]])
                decaying = kse.DistributedOptimizer(keras.optimizers.AdamW(0.5, weight_decay=0.5))
                descend(layer, lambda: layer(ids), decaying)
                assert np.flatnonzero(whole(layer) != TENS).tolist() == [4]


def case_zero_divisors_give_zeros_and_finite_gradients():
    for _ in kernel_sets():
        for combiner, values, answer in [
            ("mean", [0.0, 0.0], 0),
            ("sqrtn", [0.0, 0.0], 0),
            ("sum", [1.0, -1.0], -10),
            ("mean", [1.0, -1.0], 0),
        ]:
            layer, weights = tens(combiner), tf.Variable([values])
            with tf.GradientTape() as tape:
                output = layer(tf.constant([[0, 1]]), weights * 1)
            for_weights, for_rows = tape.gradient(output, [weights, layer.trainable_variables[0]])
            close(output, [[answer]])
            assert np.isfinite(for_weights).all() and np.isfinite(for_rows.values).all()


def case_two_features_share_a_table():
    for _ in kernel_sets():
        table = kse.Table("shared", 6, 1, placement="rows")
        layer = kse.EmbeddingCollection(
            {name: kse.Feature(table, combiner=name) for name in COMBINERS}
        )
        layer.tables["shared"].write_rows(range(6), TENS)
        output = layer({"sum": [[0, 5]], "mean": [[0, 5]]})
        close([output["sum"], output["mean"]], [[[70]], [[35]]])


def case_a_rank_without_examples():
    for _ in kernel_sets():
        close(tens()(ragged(mine([[4]], default=[]))), mine([[50]], default=np.zeros((0, 1))))


def case_fewer_rows_than_ranks():
    for _ in kernel_sets():
        for width, partition in ((1, "mod"), (3, "div"), (130, "mod")):
            layer = kse.ShardedEmbedding(2, width, combiner="sum", partition=partition)
            start = whole(layer)
            close(layer([[0, 1, 1]]), [start[0] + 2 * start[1]])
            descend(layer, lambda: layer([[0, 1, 1]]))
            close(whole(layer), start - [[kse.size()], [2 * kse.size()]])


def case_float_ids_are_refused():
    with pytest.raises(TypeError, match="int64"):
        tens()(np.array([[1.0]]))
    with pytest.raises(TypeError, match="int64"):
        tens()(keras.Input((1,)))
    with pytest.raises(TypeError, match="int64"):
        tens().read_rows([1.0])
    ids, count = keras.Input((1,), dtype="int64", name="ids"), keras.Input((1,), dtype="int32")
    model = kse.distribute(
        keras.Model([ids, count], tens()(ids) + keras.ops.cast(count, "float32"))
    )
    model.compile("sgd", "mse")
    for call in (lambda x: model.fit(x, np.ones(1), verbose=0), model):
        with pytest.raises(TypeError, match='input "ids".*int64'):
            call([np.ones((1, 1)), np.ones((1, 1), int)])
    close(model([np.ones((1, 1), int), np.ones((1, 1))]), [[21]])


def case_large_weights_under_mixed_precision():
    for _ in kernel_sets():
        layer = tens(dtype="mixed_float16")
        layer.write_rows([0], [[0.001]])
        output = layer(tf.constant([[0]]), tf.constant([[70000.0]]))
        assert output.dtype == tf.float16 and output.numpy().tolist() == [[70]]


def case_a_bad_id_is_named_on_every_rank():
    last = kse.size() - 1
    for _ in kernel_sets():
        layer = tens(name="shop/café", partition="div")
        for bad, call in ((6, layer), (-1, layer), (2**40, tf.function(layer))):
            where = f" .on rank {last}." if last else ""
            with pytest.raises(
                tf.errors.InvalidArgumentError, match=f'"shop/café".* id {bad}{where}'
            ):
                call(ragged([[0, bad if kse.rank() == last else 1]]))
        close(layer([[1]]), [[20]])


def case_unpooled_ids_carry_a_mask():
    bags, weights = ragged([[1, 2], [], [5]]), ragged([[1, 2], [], [0.5]], tf.float32)
    forms = [(bags, weights), (bags.to_sparse(), weights.to_sparse())]
    for _ in kernel_sets():
        layer = tens(None, padding_id=-1)
        for ids, scales in [*forms, (bags.to_tensor(-1), weights.to_tensor(9))]:
            output = layer(ids, scales)
            close(output[..., 0], [[20, 60], [0, 0], [30, 0]])
            assert output._keras_mask.numpy().tolist() == [[1, 1], [0, 0], [1, 0]]
    tokens = keras.Input((None,), dtype="int64", ragged=True)
    recurrent = keras.layers.GRU(2)
    output = keras.Model(tokens, recurrent(tens(None)(tokens) / 50, mask=None))(
        ragged([[1], [1, 2]])
    )
    assert output.shape == (2, 2)
    averaged = keras.Model(tokens, keras.layers.GlobalAveragePooling1D()(tens(None)(tokens)))
    close(averaged(ragged([[1], [1, 2]])), [[20], [25]])


def case_the_last_of_several_axes_is_pooled():
    nested = tf.ragged.constant([[[0, 1], [2]], [[5]]], tf.int64)
    sparse = nested.to_sparse()
    shuffled = tf.SparseTensor(sparse.indices[::-1], sparse.values[::-1], sparse.dense_shape)
    for ids in (nested, shuffled, nested.to_tensor(-1)):
        close(tens("mean", padding_id=-1)(ids)[..., 0], [[15, 30], [60, 0]])
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="one weight for each"):
        tens()(ragged([[0], [1, 2]]), ragged([[1, 1], [1]], tf.float32))


def random_table(generator, name):
    placement = str(generator.choice(["rows", "rows", "whole", "replicated", "auto"]))
    return kse.Table(
        name,
        int(generator.integers(1, 40)),
        int(generator.choice([1, 3, 8, 16, 33, 64])),
        placement=placement,
        num_shards=int(generator.integers(1, 8)) if placement == "rows" else None,
        partition=str(generator.choice(["mod", "div"])),
    )


def check_random_collection(seed, wrap):
    """Outputs, weight gradients and updated rows, against matrix products."""
    generator = np.random.default_rng(seed)
    tables = [random_table(generator, f"t{place}") for place in range(generator.integers(1, 4))]
    chosen = [*tables, tables[0]]
    features = {
        f"f{place}": kse.Feature(table, combiner=str(generator.choice(COMBINERS)))
        for place, table in enumerate(chosen)
    }
    layer = kse.EmbeddingCollection(features)
    start = {table: whole(layer.tables[table.name]) for table in tables}
    expected, ids, weights, upstream, answers = dict(start), {}, {}, {}, {}
    for name, feature in features.items():
        table, longest, weighted = feature.table, generator.choice([2, 9]), generator.random() < 0.5
        for rank in range(kse.size()):
            lengths = generator.integers(0, longest, generator.integers(0, 7))
            bags = [generator.integers(0, table.input_dim, length).tolist() for length in lengths]
            scales = [generator.uniform(0.5, 2, n).tolist() for n in lengths] if weighted else None
            matrix = coefficients(bags, scales, feature.combiner, table.input_dim)
            above = generator.normal(size=(len(bags), table.output_dim))
            expected[table] = expected[table] - matrix.T @ above
            if rank == kse.rank():
                ids[name], upstream[name] = ragged(bags), tf.constant(above, tf.float32)
                answers[name] = matrix @ start[table]
                if weighted:
                    weights[name] = ragged(scales, tf.float32)
    optimizer = kse.DistributedOptimizer(keras.optimizers.SGD(1.0))

    def step():
        watched = {name: scales.values for name, scales in weights.items()}
        with tf.GradientTape() as tape:
            tape.watch(watched)
            outputs = layer(ids, weights)
            loss = sum(tf.reduce_sum(outputs[name] * upstream[name]) for name in ids) * kse.size()
        for_rows, for_weights = tape.gradient(loss, [layer.trainable_variables, watched])
        optimizer.apply(for_rows, layer.trainable_variables)
        return outputs, for_weights

    outputs, for_weights = wrap(step)()
    for name, feature in features.items():
        close(outputs[name], answers[name])
        if name in weights:
            close(
                for_weights[name] / kse.size(),
                weight_gradients(feature, start, ids[name], weights[name], upstream[name]),
                1e-4,
            )
    for table in tables:
        close(whole(layer.tables[table.name]), expected[table])


def weight_gradients(feature, start, ids, weights, upstream):
    """By central differences."""
    bags, flat, table = ids.to_list(), weights.values.numpy().astype(float), start[feature.table]

    def loss(values):
        scales = np.split(values, weights.row_splits[1:-1])
        return (
            coefficients(bags, scales, feature.combiner, len(table)) @ table * upstream.numpy()
        ).sum()

    return [(loss(flat + nudge) - loss(flat - nudge)) / 2e-6 for nudge in np.eye(len(flat)) * 1e-6]


def case_random_collections():
    for _ in kernel_sets():
        for seed in range(5):
            check_random_collection(
                seed + 100 * kse.size(),
                tf.function if seed == 0 and kse.size() == 2 else lambda f: f,
            )


def case_every_optimizer_matches_numpy_on_touched_rows():
    stock = keras.optimizers
    falling = stock.schedules.ExponentialDecay(0.3, 1, 0.5)
    penalties = {"l1_regularization_strength": 0.2, "l2_regularization_strength": 0.1, "beta": 0.3}
    for _ in kernel_sets():
        optimizers = [
            stock.SGD(falling),
            stock.SGD(0.1, momentum=0.9),
            stock.SGD(0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
            stock.Adagrad(0.1),
            kse.RowWiseAdagrad(0.1),
            stock.RMSprop(0.1),
            stock.RMSprop(0.01, momentum=0.5, centered=True),
            stock.Adam(0.1),
            stock.Adam(0.1, beta_2=0.5, amsgrad=True),
            stock.AdamW(0.1, weight_decay=0.2),
            stock.Ftrl(0.1, l2_shrinkage_regularization_strength=0.1, **penalties),
            stock.Ftrl(0.1, learning_rate_power=-0.7, **penalties),
        ]
        names = [f"t{place}" for place in range(len(optimizers))]
        tables = [
            kse.Table(name, 7, 19, placement="rows", optimizer=optimizer)
            for name, optimizer in zip(names, optimizers, strict=True)
        ]
        layer = kse.EmbeddingCollection({table.name: kse.Feature(table) for table in tables})
        wrapper = kse.DistributedOptimizer(stock.Lion(5.0))
        rows = [whole(layer.tables[name]) for name in names]
        states = [[{} for _ in range(7)] for _ in names]
        generator = np.random.default_rng(0)
        for step in (1, 2, 3):
            ids = generator.integers(0, 6, (kse.size(), 3))
            above = generator.normal(size=(kse.size(), 3, 19)).astype("float32")

            own = dict.fromkeys(names, ids[kse.rank()])
            descend(layer, lambda: sum(layer(own).values()) * above[kse.rank()], wrapper)
            for optimizer, table, state in zip(optimizers, rows, states, strict=True):
                rate = float(
                    falling(step - 1)
                    if optimizer is optimizers[0]
                    else optimizer.learning_rate.numpy()
                )
                for row in np.unique(ids):
                    total = above[ids == row].sum(0)
                    table[row] = numpy_step(optimizer, rate, step, table[row], total, state[row])
        for name, table in zip(names, rows, strict=True):
            close(whole(layer.tables[name]), table, 2e-5)


def case_repeats_merge_across_calls_and_changed_gradients_count():
    for _ in kernel_sets():
        for shards, factor in ((None, 1), (5, 2)):
            layer = tens(num_shards=shards)
            optimizer = kse.DistributedOptimizer(keras.optimizers.Adagrad(1.0, 0.0))

            @tf.function(autograph=False)
            def step():
                with tf.GradientTape() as tape:
                    loss = layer(tf.constant([[1, 1]])) + layer(tf.constant([[1, 2]]))
                found = tape.gradient(loss, layer.trainable_variables)
                if factor != 1:
                    found = [tf.IndexedSlices(g.values * factor, g.indices) for g in found]
                optimizer.apply(found, layer.trainable_variables)

            step()
            close(whole(layer)[:4, 0], [10, 19, 29, 40])
            close(whole(layer, "accumulator")[:4, 0], [0, 9 * factor**2, factor**2, 0])


def case_initial_values_ignore_the_sharding():
    found = []
    for initializer in (
        "uniform",
        "random_normal",
        "truncated_normal",
        "glorot_uniform",
        "he_normal",
    ):
        tables = [
            whole(kse.ShardedEmbedding(500, 8, seed=3, embeddings_initializer=initializer, **more))
            for _ in kernel_sets()
            for more in ({}, {"num_shards": 7, "partition": "div"})
        ]
        assert all(np.array_equal(tables[0], table) for table in tables)
        stock = keras.initializers.get(initializer)((500, 8)).numpy()
        assert tables[0].std() == pytest.approx(stock.std(), rel=0.06)
        assert abs(tables[0].mean()) < stock.std() / 10
        found.append(tables[0][-1].tolist())
    for seed in (5, 5 + kse.rank()):
        keras.utils.set_random_seed(seed)
        found.append(whole(kse.ShardedEmbedding(4, 2)).tolist())
    assert found[-1] == found[-2] != whole(kse.ShardedEmbedding(4, 2)).tolist()
    given = keras.initializers.Constant(TENS)
    close(whole(kse.ShardedEmbedding(6, 1, embeddings_initializer=given)), TENS)
    return found


def case_shards_and_row_methods():
    layer = tens(num_shards=4, partition="div")
    contents = [[10, 20], [30, 40], [50], [60]][kse.rank() :: kse.size()]
    assert [shard.numpy()[:, 0].tolist() for shard in layer.shards] == contents
    owners = np.array([0, 0, 1, 1, 2, 3]) % kse.size()
    close(layer.owner_of(range(6)), owners)
    close(list(tf.data.Dataset.range(6).map(layer.owner_of).as_numpy_iterator()), owners)
    assert len(tens(num_shards=1).shards) == (kse.rank() == 0)
    layer.write_rows([5, 5], [[1], [2]])
    close(layer.read_rows([[5, 0], [5, 2]]), [[[2], [10]], [[2], [30]]])
    assert layer.read_rows([]).shape == (0, 1)
    with pytest.raises(ValueError, match="no id 6"):
        layer.read_rows([6 * (kse.rank() == 0)])
    if kse.size() > 1:
        with pytest.raises(ValueError, match="same arguments"):
            layer.write_rows([kse.rank()], [[0]])


def case_configs_round_trip():
    table = kse.Table("a/b", 9, 2, seed=1, optimizer="adam", embeddings_regularizer="l2")
    ids = keras.Input((2,), dtype="int64")
    single = kse.ShardedEmbedding(9, 2, combiner="mean", seed=2, optimizer=kse.RowWiseAdagrad(0.5))
    outputs = [
        single(ids),
        kse.DynamicEmbedding(2, combiner="sum", capacity=5, name="é")(ids),
        kse.EmbeddingCollection({"x": kse.Feature(table, padding_id=0)})({"x": ids})["x"],
    ]
    model = keras.Model(ids, outputs)
    config = json.loads(json.dumps(model.get_config()))
    twin = keras.Model.from_config(config)
    assert [layer.get_config()["name"] for layer in twin.layers] == [x.name for x in model.layers]
    assert [layer.store.table.name for layer in twin.layers[1:3]] == [None, "é"]
    for ours, theirs in zip(model(np.array([[0, 8]])), twin(np.array([[0, 8]])), strict=True):
        close(ours, theirs)
    assert float(twin.layers[1].store.table.optimizer.learning_rate.numpy()) == 0.5


def sent_by(action):
    before = kse.traffic()
    action()
    return {name: count - before[name] for name, count in kse.traffic().items()}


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


def case_groups_match_numpy():
    groups = {7: [0], -3: [2, 3, 4], 2**40: [9, 1, 4, 4], 5: []}
    asked = np.array([[7, -3], [2**40, 5], [-3, -3]])
    for _ in kernel_sets():
        for combiner, dynamic in (("mean", False), ("sqrtn", True), ("sum", False)):
            start = np.random.default_rng(0).normal(size=(10, 3))
            rows = kse.DynamicEmbedding(3) if dynamic else kse.ShardedEmbedding(10, 3)
            rows.write_rows(range(10), start)
            layer = kse.GroupEmbedding(rows, groups, combiner=combiner)
            matrix = coefficients([groups[key] for key in asked.ravel()], None, combiner, 10)
            close(layer(asked), (matrix @ start).reshape(3, 2, 3))
            optimizer = kse.DistributedOptimizer(keras.optimizers.Adagrad(1.0, 1.0))

            def step():
                both = lambda: tf.reduce_sum(layer(asked)) + tf.reduce_sum(rows([4, 8]))  # noqa: E731
                descend(layer, both, optimizer)

            (tf.function(step, autograph=False) if combiner == "sum" else step)()
            gradient = (matrix.sum(0) + np.isin(np.arange(10), [4, 8]))[:, None] * kse.size()
            close(rows.read_rows(range(10)), start - gradient / np.sqrt(1 + gradient**2))
    table = tens(None)
    for form in ([[0], [4, 5]], ragged([[0], [4, 5]])):
        close(kse.GroupEmbedding(table, form)([1, 0]), [[55], [10]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="no group 6"):
        layer(np.array([5, 6]))
    with pytest.raises(ValueError, match="group 1 has the member 6"):
        kse.GroupEmbedding(table, [[0], [6]])


def case_cancelling_gradients_give_the_same_bits():
    above = tf.constant([[1e8], [1.0], [-1e8]] * 5)
    results = []
    for _ in kernel_sets():
        runs = set()
        for _ in range(20):
            layer = tens(seed=0)
            descend(layer, lambda: layer(np.ones((15, 1), int)) * above)
            runs.add(layer.read_rows([1]).tobytes())
        results.append(len(runs))
    assert results == [1, 1]


def case_large_batches_agree_between_kernel_sets():
    """Large enough that the native kernels divide a table between tasks."""
    generator, results = np.random.default_rng(kse.rank()), []
    ids = (generator.zipf(1.2, (2000, 20)) * 7919) % 50_000
    above = generator.normal(size=(2000, 16)).astype("float32") / 100
    for name in ("native", "portable"):
        with using_kernels(name):
            layer = kse.ShardedEmbedding(50_000, 16, combiner="sum", seed=1)
        optimizer = kse.DistributedOptimizer(keras.optimizers.Adagrad(0.1))
        loss = lambda: layer(ids) * above  # noqa: E731
        tf.function(lambda x=layer, loss=loss, o=optimizer: descend(x, loss, o), autograph=False)()
        results.append(layer.read_rows(np.arange(50_000)))
    close(*results)
