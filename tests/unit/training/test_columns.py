"""Which column goes to which input, and what each type of column becomes."""

import datetime

import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorflow as tf
from support.keys import counting_model
from support.reference import close

import keras_sharded_emb as kse
from keras_sharded_emb.model_inputs.declared import Declared
from keras_sharded_emb.model_inputs.frame_columns import column_values
from keras_sharded_emb.training.inputs.columns import ColumnMatcher

STRINGS = ["007", "é", "a\0"]
BAGS = [[2**62 + 1], [], [3, 4]]
BIG = [2**62 + 1, 2, 3]
DAY = datetime.datetime(1970, 1, 2)


def plain(values):
    """Returns a ragged or sparse tensor as nested lists, and an array as one flat list."""
    if isinstance(values, tf.SparseTensor):
        values = tf.RaggedTensor.from_sparse(values)
    if isinstance(values, tf.RaggedTensor):
        return values.to_list()
    return [x.decode() if isinstance(x, bytes) else x for x in np.ravel(values).tolist()]


@pytest.mark.parametrize(
    "column, expected",
    [
        *((pd.Series(STRINGS, dtype=kind), STRINGS) for kind in (object, "string", "category")),
        *(
            (pa.array(STRINGS, x), STRINGS)
            for x in (pa.string(), pa.large_string(), pa.string_view())
        ),
        (pa.chunked_array([pa.array(STRINGS).dictionary_encode()] * 2), STRINGS * 2),
        *((pd.Series(BIG, dtype=x), BIG) for x in (object, "Int64", "category", "int64[pyarrow]")),
        (pd.Series(BAGS), BAGS),
        (pd.Series([BAGS[0], np.nan, tuple(BAGS[2])]), BAGS),
        (pa.array(BAGS).to_pandas(), BAGS),
        (pa.array(BAGS * 50).to_pandas(), BAGS * 50),
        (pd.Series(BAGS, dtype=pd.ArrowDtype(pa.list_(pa.int64()))), BAGS),
        *(
            (pa.array([[9], BAGS[0], None, BAGS[2]], kind(pa.int64()))[1:], BAGS)
            for kind in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)
        ),
        (pa.array([[1, 2], [3, 4]], pa.list_(pa.int64(), 2)), [1, 2, 3, 4]),
        (pd.Series([["a\0"], [], ["b", "c"]]), [[b"a\0"], [], [b"b", b"c"]]),
        (pd.Series([[[1], []], [[2, 3]]]), [[[1], []], [[2, 3]]]),
        (pd.Series([np.array([1, 2]), np.array([])]), [[1, 2], []]),
        (pd.Series([np.ones((1, 2), int), np.ones((2, 2), int)]), [[[1, 1]], [[1, 1], [1, 1]]]),
        (pd.Series([2**64 - 1, 1], dtype=object), [2**64 - 1, 1]),
        (pd.Series([[2**64 - 1], [1, 2]]), [[2**64 - 1], [1, 2]]),
        (pd.Series([["\udcff"], []], dtype=object), [[b"\xff"], []]),
        (pd.Series([0, 7], dtype="Sparse[int64]"), [0, 7]),
        (pl.Series(BIG, dtype=pl.Object), BIG),
        (pd.Series([DAY]), [86_400_000_000]),
        (pd.Series([DAY]).dt.tz_localize("UTC"), [86_400_000_000]),
        (pa.array([DAY.date()]), [86_400_000_000]),
        *((pl.Series(STRINGS, dtype=kind), STRINGS) for kind in (pl.String, pl.Categorical)),
        (pl.Series(BIG), BIG),
        (pl.Series([BAGS[0], None, BAGS[2]]), BAGS),
        (pl.Series([["a"], [], ["b", "c"]]), [[b"a"], [], [b"b", b"c"]]),
        (pl.Series([[1, 2], [3, 4]], dtype=pl.Array(pl.Int64, 2)), [1, 2, 3, 4]),
        (pl.Series([DAY]).dt.replace_time_zone("UTC"), [86_400_000_000]),
    ],
)
def test_each_type_of_column_keeps_its_values(column, expected):
    assert plain(column_values(column, "x", None)) == expected


def test_lists_take_the_declared_kind():
    assert (
        plain(column_values(pd.Series(BAGS), "x", Declared("int64", (None, 9), "sparse"))) == BAGS
    )
    pairs = column_values(pd.Series([[1, 2], [3, 4]]), "x", Declared("int64", (None, 2), "dense"))
    assert pairs.tolist() == [[1, 2], [3, 4]]
    empty = column_values(pd.Series([[], []]), "x", Declared("string", (None, None), "ragged"))
    assert empty.dtype == tf.string and empty.to_list() == [[], []]


@pytest.mark.parametrize(
    "column, dtype, message",
    [
        (pd.Series(["a", None]), "string", 'has 1 missing values.*fillna\\(""\\)'),
        (pd.Series([1, None], dtype="Int64"), "int64", "has 1 missing values"),
        (pa.array([[1], [None]]), "int64", "has 1 missing values"),
        (pa.array([1, np.nan]), "int64", "has 1 missing values"),
        (pl.Series([1, None]), "int64", "has 1 missing values"),
        (pl.Series([{"id": 1, "age": 2}]), "int64", "holds struct"),
        (pl.Series([[1], [None]]), "int64", "has 1 missing values"),
        (pl.Series(["a", None]), "string", "has 1 missing values"),
        (pd.Series(["007", 7]), "string", "both text and other values"),
        (pd.Series([7, 8]), "string", "holds int64, but the model takes string"),
        (pd.Series(["7"]), "int64", "holds text, but the model takes int64"),
        (pd.Series(BAGS), "int64", "lists of different lengths"),
        (pd.Series([{}]), "int64", "holds struct"),
    ],
)
def test_a_bad_column_is_named(column, dtype, message):
    with pytest.raises((TypeError, ValueError), match=f'Column "x" .*{message}'):
        column_values(column, "x", Declared(dtype, (None, 1), "dense"))


FRAME = pd.DataFrame({"b": [1, 2], "a": [3, 4]})


class ByName(keras.Model):
    def call(self, x):
        return (x["a"] - x["b"])[:, None]


class ByPosition(keras.Model):
    def call(self, x):
        return x[:, 1:] - x[:, :1]


def functional(nest):
    a, b = (keras.Input((1,), name=name) for name in "ab")
    return keras.Model(nest(a, b), a - b)


def one_matrix(name):
    x = keras.Input((2,), name=name)
    return keras.Model(x, x[:, 1:] - x[:, :1])


def one_column():
    x = keras.Input((1,), name="a")
    return keras.Model(x, x * 0 + keras.ops.minimum(x, 2.0) * keras.ops.cast(x > 2, "float32"))


@pytest.mark.parametrize(
    "make",
    [
        ByName,
        ByPosition,
        one_column,
        lambda: functional(lambda a, b: [a, b]),
        lambda: functional(lambda a, b: {"a": a, "b": b}),
        lambda: one_matrix("a"),
        lambda: one_matrix("x"),
    ],
)
def test_a_model_gets_columns_by_name_or_a_matrix_as_it_asks(make):
    model = kse.distribute(make())
    close(model.predict(FRAME, verbose=0), [[2], [2]])
    close(model.predict(iter([FRAME[:1], FRAME[1:]]), verbose=0), [[2], [2]])
    close(model.predict(pl.from_pandas(FRAME), verbose=0), [[2], [2]])


@pytest.mark.parametrize("ragged", [False, True])
def test_an_only_input_of_any_width_gets_the_column_of_its_name(tmp_path, ragged):
    items = keras.Input((None,), dtype="int64", ragged=ragged, name="item")
    layer = kse.ShardedEmbedding(10, 1, combiner="sum")
    model = kse.distribute(keras.Model(items, layer(items)))
    layer.write_rows(range(10), np.arange(10.0)[:, None])
    kse.export(model, tmp_path)
    predictor = kse.Predictor(tmp_path)
    columns = {"user": [1, 2], "item": [5, 7], "label": [1, 0]}
    for frame in (pd.DataFrame(columns), pa.table(columns), pl.DataFrame(columns)):
        close(model.predict(frame, verbose=0), [[5], [7]])
        close(predictor.predict(frame), [[5], [7]])


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
def test_a_matrix_and_its_series_train_as_in_keras(library):
    frame = library.DataFrame({"a": [1, 2, 3], "b": [0.5, 0.25, 2.0], "c": [True, False, True]})
    targets = library.Series([1.0, 0.0, 2.0])
    weights = library.Series([1.0, 2.0, 3.0])
    kernels = []
    for prepare in (lambda model: model, kse.distribute):
        dense = keras.layers.Dense(1, kernel_initializer="ones")
        model = prepare(keras.Sequential([keras.Input((3,)), dense]))
        model.compile("sgd", "mse")
        model.fit(frame, targets, sample_weight=weights, verbose=0)
        kernels.append(dense.kernel.numpy())
    close(*kernels)


def test_a_null_among_categories_is_nan():
    column = pa.chunked_array([pa.array([0.5, None]).dictionary_encode()])
    np.testing.assert_array_equal(column_values(column, "x", None), [0.5, np.nan])


NO_TAGS = pa.array([[], []], pa.list_(pa.string()))


@pytest.mark.parametrize(
    "column",
    [
        NO_TAGS,
        NO_TAGS.to_pandas(),
        NO_TAGS.to_pandas(types_mapper=pd.ArrowDtype),
        pl.Series(NO_TAGS),
    ],
    ids=["arrow", "pandas", "pandas on arrow", "polars"],
)
def test_empty_lists_of_strings_stay_strings(column):
    bags = column_values(column, "x", None)
    assert bags.dtype == tf.string and bags.to_list() == [[], []]


class TagsAndItems(keras.Model):
    def __init__(self):
        super().__init__()
        self.tags = kse.DynamicEmbedding(1, key_dtype="string", combiner="sum")
        self.seen = kse.DynamicEmbedding(1, combiner="sum")
        self.tags.write_rows(["a"], [[1]])
        self.seen.write_rows([7], [[10]])

    def call(self, x):
        return self.tags(x["tags"]) + self.seen(x["seen"])


@pytest.mark.parametrize("order", [1, -1], ids=["empty first", "empty last"])
def test_a_subclass_gets_empty_lists_in_the_type_that_it_takes(order):
    model = kse.distribute(TagsAndItems())
    cases = [
        ({"tags": [[], []], "seen": [[], []]}, [[0], [0]]),
        ({"tags": [None, None], "seen": [[7], []]}, [[10], [0]]),
        ({"tags": [[], ["a"]], "seen": [None, [7]]}, [[0], [11]]),
    ]
    for columns, expected in cases[::order]:
        frame = pd.DataFrame({**columns, "note": ["x", None]})
        close(model.predict(frame, verbose=0), expected)


def test_targets_go_to_outputs_by_name():
    x = keras.Input((2,))
    outputs = [keras.layers.Dense(1, name=name)(x) for name in "ab"]
    for nested in (outputs, dict(zip("ab", outputs, strict=True))):
        _, y = ColumnMatcher(keras.Model(x, nested))((np.zeros((2, 2)), FRAME))
        assert [target.tolist() for target in keras.tree.flatten(y)] == [[[3], [4]], [[1], [2]]]


def test_a_missing_column_is_named():
    with pytest.raises(ValueError, match='takes "a", but the frame has no columns.*It has "b"'):
        kse.distribute(functional(lambda a, b: [a, b])).predict(FRAME[["b"]])


def test_a_predictor_takes_frames(tmp_path):
    model, layer = counting_model()
    layer.write_rows(STRINGS, [[1], [2], [4]])
    kse.export(model, tmp_path)
    frame = pd.DataFrame({"other": [0, 1, 2], "text": [STRINGS, None, ["a", "é"]]})
    for x in (frame, pa.Table.from_pandas(frame), frame["text"]):
        close(kse.Predictor(tmp_path).predict(x), [[7], [0], [2]])


class Factors(keras.Model):
    def __init__(self, by_name):
        super().__init__()
        table = kse.Table("both", 5, 1)
        self.by_name = by_name
        self.tables = kse.EmbeddingCollection({name: kse.Feature(table) for name in "ab"})
        self.tables.tables["both"].write_rows(range(5), np.arange(5.0)[:, None])

    def call(self, x):
        vectors = self.tables({"a": x["a"], "b": x["b"]} if self.by_name else x)
        return keras.ops.sum(vectors["a"] * vectors["b"], axis=1)


@pytest.mark.parametrize("by_name", [True, False])
def test_a_subclass_gets_flat_columns_and_only_those_that_it_reads(tmp_path, by_name):
    frame = FRAME.assign(y=[3.0, 8.0], note=["x", None])
    model = kse.distribute(Factors(by_name))
    model.compile("sgd", "mse")
    for x in (frame, pa.Table.from_pandas(frame)):
        assert model.fit(x, x["y"], verbose=0).history["loss"] == [0]
        assert model.predict(x, verbose=0).tolist() == [3, 8]
    kse.export(model, tmp_path)
    assert kse.Predictor(tmp_path).predict(FRAME).tolist() == [3, 8]


def test_a_column_of_missing_lists_is_empty_lists(tmp_path):
    model, _ = counting_model()
    kse.export(model, tmp_path)
    frame = pd.DataFrame({"text": [None, None]})
    for x in (frame, pa.Table.from_pandas(frame)):
        close(model.predict(x, verbose=0), [[0], [0]])
        close(kse.Predictor(tmp_path).predict(x), [[0], [0]])


def single_ids(dtype, **options):
    """Returns a compiled model that looks up one id for each example, and its table's layer."""
    ids = keras.Input((), dtype=dtype, name="id")
    layer = kse.DynamicEmbedding(1, **options)
    model = kse.distribute(keras.Model(ids, layer(ids)))
    model.compile("sgd", "mse")
    return model, layer


def test_an_id_too_large_for_its_input_is_refused():
    model, layer = single_ids("int32")
    ids = np.array([5, 2**32 + 5])
    batches = tf.data.Dataset.from_tensor_slices((ids, ids)).batch(2)
    for data in ([pd.DataFrame({"id": ids}), ids], [ids, ids], [batches]):
        with pytest.raises(ValueError, match='"id" is int32, too narrow for 4294967301'):
            model.fit(*data, verbose=0)
    assert layer.num_rows() == 0


@pytest.mark.parametrize(
    "dtype, keys",
    [("int64", np.array([2**63 + 5], np.uint64)), ("string", np.array(["\udcff"], object))],
)
def test_a_key_that_trains_can_be_asked_for_and_served(tmp_path, dtype, keys):
    model, layer = single_ids(dtype, key_dtype=dtype)
    model.fit(keys, np.ones(1), verbose=0)
    kse.export(model, tmp_path)
    assert layer.contains(keys).all() and layer.read_rows(keys).any()
    close(kse.Predictor(tmp_path).predict(keys), layer.read_rows(keys))


def test_several_columns_are_no_target_for_one_number():
    with pytest.raises(ValueError, match="y has the columns"):
        single_ids("int64")[0].fit(FRAME["a"], FRAME)
