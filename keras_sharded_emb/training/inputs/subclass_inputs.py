"""Finding the columns of a frame that a subclassed model reads, by tracing trial calls of it."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_sharded_emb.compat.classes import overrides
from keras_sharded_emb.compat.members import all_layers
from keras_sharded_emb.embedding.layers.collection import EmbeddingCollection
from keras_sharded_emb.embedding.lookup.interception import Lookup, intercepted, zero_results
from keras_sharded_emb.model_inputs.declared import Declared
from keras_sharded_emb.model_inputs.frame_columns import ColumnValues, plain_column
from keras_sharded_emb.model_inputs.frames import (
    column_names,
    holds_numbers,
    matrix_values,
    pick_columns,
)
from keras_sharded_emb.training.inputs.batches import Batch, to_floatx, to_tensors

# A pandas or Polars DataFrame, or an Arrow table.
Frame: TypeAlias = Any
# Mostly a string, but pandas allows any hashable value.
ColumnName: TypeAlias = Any

# These get the inputs too, and may read a column that `call` does not.
STEP_METHODS = ("train_step", "test_step", "predict_step", "compute_loss", "compute_metrics")

# Each trial traces the model, and every column without values doubles their number.
_MOST_TRIALS = 32


@dataclasses.dataclass
class _KnownInputs:
    """What earlier frames have shown about a model.

    Attributes:
        wanted: By all of a frame's column names, the ones that the model reads, or None if it
            takes the frame as a matrix.
        lists: The type and shape of each column of lists, for frames in which all are empty.
    """

    wanted: dict[tuple[ColumnName, ...], list[ColumnName] | None] = dataclasses.field(
        default_factory=dict
    )
    lists: dict[ColumnName, Declared] = dataclasses.field(default_factory=dict)


_known: "weakref.WeakKeyDictionary[keras.Model, _KnownInputs]" = weakref.WeakKeyDictionary()
_trial_lock = threading.Lock()


def subclass_inputs(model: keras.Model, frame: Frame) -> Batch:
    """Returns a dict of the columns that the model reads, or the frame as a matrix."""
    names = tuple(column_names(frame))
    with _trial_lock:
        known = _known.setdefault(model, _KnownInputs())
        if names not in known.wanted:
            if _takes_columns_by_name(model, frame):
                known.wanted[names] = _find_read_columns(model, frame, known.lists)
            else:
                known.wanted[names] = None
    wanted = known.wanted[names]
    if wanted is None:
        return matrix_values(frame)
    inputs = {}
    for name, column in pick_columns(frame, wanted).items():
        values = plain_column(column, name)
        if _has_no_values(values):
            values = plain_column(column, name, known.lists.get(name))
        elif isinstance(values, tf.RaggedTensor):
            known.lists[name] = _ragged_lists_of(values.dtype.name)
        inputs[name] = values
    return inputs


def _ragged_lists_of(dtype: str) -> Declared:
    """Returns the declaration of a column of lists of any length, with items of type `dtype`."""
    return Declared(dtype, (None, None), "ragged")


def _has_no_values(values: ColumnValues) -> bool:
    """Returns whether a column has only empty lists or missing values, which may hide its type."""
    if isinstance(values, tf.RaggedTensor):
        return not values.flat_values.shape[0]
    is_floats = isinstance(values, np.ndarray) and values.dtype.kind == "f"
    return is_floats and bool(np.isnan(values).all())


def _takes_columns_by_name(model: keras.Model, frame: Frame) -> bool:
    """Returns whether the model takes a dict of columns, and not the frame as one matrix.

    The way in which `call` first indexes its inputs decides. If it does not index them, a frame
    of numbers is a matrix, unless its columns are an `EmbeddingCollection`'s features.
    """
    probe = _InputProbe()
    # The probe ends the call with an error once it is indexed, and so does a table's lookup.
    with contextlib.suppress(Exception), intercepted(_abort_call):
        model.call(probe)
    if probe.index_type is not None:
        return issubclass(probe.index_type, str)
    return not holds_numbers(frame) or bool(_feature_columns(model, frame))


def _feature_columns(model: keras.Model, frame: Frame) -> list[ColumnName]:
    """Returns the columns that feed an `EmbeddingCollection` whose features are all present."""
    names = column_names(frame)
    features: set[str] = set()
    for layer in all_layers(model):
        if isinstance(layer, EmbeddingCollection) and set(layer.features) <= set(names):
            features.update(layer.features)
    return [name for name in names if name in features]


def _find_read_columns(
    model: keras.Model, frame: Frame, lists: dict[ColumnName, Declared]
) -> list[ColumnName]:
    """Returns the names of the columns that the model reads, or of all if no trace shows which.

    It adds to `lists` the types that the model accepted for columns of empty lists.
    """
    names = column_names(frame)
    if any(overrides(model, method) for method in STEP_METHODS):
        return names
    sample = _sample_columns(frame, lists)
    # A collection that is given the whole dict refuses any other column.
    selections = list(filter(None, (names, _feature_columns(model, frame))))
    for dtypes, selection in itertools.product(_guess_list_dtypes(sample), selections):
        declared = {name: _ragged_lists_of(dtype) for name, dtype in dtypes.items()}
        retyped = {name: plain_column(frame[:1][name], name, declared[name]) for name in declared}
        first_rows = {name: values[:1] for name, values in sample.items()} | retyped
        columns = {name: values for name, values in first_rows.items() if name in selection}
        read: set[ColumnName] = set()
        # The tables answer with zeros. If the trace fails, the next guess is tried.
        with contextlib.suppress(Exception), intercepted(_zeros_that_use_inputs):
            trial = functools.partial(_trace_call, model, columns, read)
            tf.function(trial, autograph=False).get_concrete_function()
            lists.update(declared)
            return [name for name in names if name in read] or names
    return names


def _guess_list_dtypes(sample: dict[ColumnName, ColumnValues]) -> Iterator[dict[ColumnName, str]]:
    """Yields item types to try for the columns that have only empty lists, by column name.

    The types that they have now come first, and then combinations of strings and integers.
    """
    empty = [
        name
        for name, values in sample.items()
        if isinstance(values, tf.RaggedTensor) and _has_no_values(values)
    ]
    yield {name: sample[name].dtype.name for name in empty}
    if empty:
        combinations = itertools.product(("string", "int64"), repeat=len(empty))
        for dtypes in itertools.islice(combinations, _MOST_TRIALS):
            yield dict(zip(empty, dtypes, strict=True))


def _sample_columns(
    frame: Frame, lists: dict[ColumnName, Declared]
) -> dict[ColumnName, ColumnValues]:
    """Returns the first row of each column that a tensor can hold, or all if that row is empty.

    A column that has no values at all takes its type from `lists`, if it is there.
    """
    sample = {}
    for name in column_names(frame):
        # If the model needs a column that no tensor can hold, the trial fails.
        with contextlib.suppress(TypeError, ValueError):
            column = pick_columns(frame, [name])[name]
            values = plain_column(column[:1], name)
            if _has_no_values(values):
                values = plain_column(column, name)
            if _has_no_values(values):
                values = plain_column(column, name, lists.get(name))
            sample[name] = values
    return sample


def _trace_call(
    model: keras.Model, sample: dict[ColumnName, ColumnValues], read: set[ColumnName]
) -> None:
    """Calls the model on `sample` inside a trace, and adds to `read` the columns that it uses.

    If `call` takes `training`, it is called with both values.
    """

    def as_placeholder(component: tf.Tensor) -> tf.Tensor:
        return tf.compat.v1.placeholder_with_default(component, [None, *component.shape[1:]])

    columns = {}
    for name, values in sample.items():
        tensor = to_floatx(to_tensors(values))
        columns[name] = tf.nest.map_structure(as_placeholder, tensor, expand_composites=True)
    modes: list[dict[str, bool]] = [{}]
    if "training" in inspect.signature(model.call).parameters:
        modes = [{"training": True}, {"training": False}]
    for mode in modes:
        outputs = model.call(dict(columns), **mode)
        # A column that is returned as it is needs a consumer too.
        tf.identity_n(tf.nest.flatten(outputs, expand_composites=True))
    for name, values in columns.items():
        components = tf.nest.flatten(values, expand_composites=True)
        if any(component.consumers() for component in components):
            read.add(name)


def _zeros_that_use_inputs(lookups: list[Lookup]) -> list[tf.Tensor]:
    """Answers lookups with zeros, but consumes their ids and weights as a real lookup does."""
    for lookup in lookups:
        tf.identity_n([part for part in lookup.bags if tf.is_tensor(part)])
    return zero_results(lookups)


class _InputProbe:
    """A stand-in for a model's inputs, which notes how `call` first indexes them and aborts it.

    Attributes:
        index_type: The type of that index, which is `str` if the inputs were used as a dict.
    """

    index_type: type | None = None

    def __getitem__(self, index: object) -> NoReturn:
        """Notes the type of the index, and aborts the call."""
        self.index_type = type(index)
        _abort_call()

    def _note_use_as_dict(self, *_: object) -> NoReturn:
        """Notes that the model has called a method of dicts, and aborts the call."""
        self.index_type = str
        _abort_call()

    get = pop = keys = values = items = _note_use_as_dict


def _abort_call(*_: object) -> NoReturn:
    """Ends a trial call of the model, by an error that `_takes_columns_by_name` suppresses."""
    raise LookupError
