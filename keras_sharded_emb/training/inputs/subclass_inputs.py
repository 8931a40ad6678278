"""Which of a frame's columns a subclassed model wants. It declares no inputs, so it is tried."""

import contextlib
import functools
import inspect
import threading
import weakref
from typing import Any, NoReturn

import keras
import tensorflow as tf

from keras_sharded_emb.internals.classes import overrides
from keras_sharded_emb.internals.members import all_layers
from keras_sharded_emb.layers.collection import EmbeddingCollection
from keras_sharded_emb.lookup.interception import intercepted, zeros_for
from keras_sharded_emb.training.inputs.batches import to_floatx, to_tensors
from keras_sharded_emb.training.inputs.frames import column_names, holds_numbers, plain_column

# These get the inputs too, and may read a column that `call` does not.
STEP_METHODS = ("train_step", "test_step", "predict_step", "compute_loss", "compute_metrics")

_known: "weakref.WeakKeyDictionary[keras.Model, dict[tuple[Any, ...], list[Any] | None]]"
_known, _trying = weakref.WeakKeyDictionary(), threading.Lock()


def wanted_columns(model: keras.Model, frame: Any) -> list[Any] | None:
    """Their names, or None if the model takes the frame as a matrix."""
    names = tuple(column_names(frame))
    with _trying:
        known = _known.setdefault(model, {})
        if names not in known:
            known[names] = _read_columns(model, frame) if _takes_names(model, frame) else None
        return known[names]


def _takes_names(model: keras.Model, frame: Any) -> bool:
    probe = _Probe()
    with contextlib.suppress(Exception), intercepted(_stop):
        model.call(probe)
    if probe.index_type is not None:
        return issubclass(probe.index_type, str)
    return not holds_numbers(frame) or bool(_features_in(model, frame))


def _features_in(model: keras.Model, frame: Any) -> list[Any]:
    names = column_names(frame)
    collections = [x for x in all_layers(model) if isinstance(x, EmbeddingCollection)]
    features = {name for x in collections if set(x.features) <= set(names) for name in x.features}
    return [name for name in names if name in features]


def _read_columns(model: keras.Model, frame: Any) -> list[Any]:
    """All of them, unless a trace shows which the model reads."""
    names = column_names(frame)
    if any(overrides(model, method) for method in STEP_METHODS):
        return names
    # A collection that is given the whole dict refuses any other column.
    for offered in filter(None, (names, _features_in(model, frame))):
        read: set[Any] = set()
        with contextlib.suppress(Exception), intercepted(zeros_for):
            trial = functools.partial(_try, model, frame[:1], offered, read)
            tf.function(trial, autograph=False).get_concrete_function()
            return [name for name in names if name in read] or names
    return names


def _try(model: keras.Model, sample: Any, offered: list[Any], read: set[Any]) -> None:
    """Adds to `read` the columns that `call` uses, in training or outside it."""

    def fed(part: tf.Tensor) -> tf.Tensor:
        return tf.compat.v1.placeholder_with_default(part, [None, *part.shape[1:]])

    columns = {}
    for name in offered:
        # If the model needs a column that no tensor can hold, the trial fails.
        with contextlib.suppress(TypeError, ValueError):
            values = to_floatx(to_tensors(plain_column(sample[name], name)))
            columns[name] = tf.nest.map_structure(fed, values, expand_composites=True)
    takes_flag = "training" in inspect.signature(model.call).parameters
    for flags in ({"training": True}, {"training": False}) if takes_flag else ({},):
        tf.identity_n(tf.nest.flatten(model.call(dict(columns), **flags), expand_composites=True))
    for name, values in columns.items():
        if any(part.consumers() for part in tf.nest.flatten(values, expand_composites=True)):
            read.add(name)


class _Probe:
    """Sees how `call` first reaches into its inputs."""

    index_type: type | None = None

    def __getitem__(self, index: Any) -> NoReturn:
        self.index_type = type(index)
        _stop()

    def _as_dict(self, *_: Any) -> NoReturn:
        self.index_type = str
        _stop()

    get = pop = keys = values = items = _as_dict


def _stop(*_: Any) -> NoReturn:
    raise LookupError
