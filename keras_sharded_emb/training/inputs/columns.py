"""Gives each of a model's inputs and outputs its column of a DataFrame or an Arrow table."""

from typing import Any, TypeAlias

import keras
import tensorflow as tf

from keras_sharded_emb.model_inputs.declared import Declared, nested_inputs, nested_outputs
from keras_sharded_emb.model_inputs.frame_columns import column_values
from keras_sharded_emb.model_inputs.frames import (
    column_names,
    is_column,
    is_frame,
    is_matrix,
    matrix_values,
    pick_columns,
)
from keras_sharded_emb.training.inputs.batches import Batch
from keras_sharded_emb.training.inputs.subclass_inputs import ColumnName, Frame, subclass_inputs

# A model's symbolic inputs or outputs: a `KerasTensor`, or lists, tuples and dicts of them.
KerasTensors: TypeAlias = Any


class ColumnMatcher:
    """A function that turns the frames and columns in a batch into the arrays that a model takes.

    It serves one call of `fit`, `evaluate` or `predict`.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model

    def __call__(self, batch: Batch) -> Batch:
        """Converts `x`, or `(x, y, ...)`. A batch without frames and columns passes unchanged."""
        if not any(is_frame(leaf) or is_column(leaf) for leaf in tf.nest.flatten(batch)):
            return batch
        x, *targets = batch if isinstance(batch, list | tuple) else [batch]
        return (self._match_inputs(x), *map(self._match_targets, targets))

    def _match_inputs(self, x: Batch) -> Batch:
        """Returns `x` with arrays for its frames and columns, arranged as the model's inputs."""
        # The model's `keras.Input`s, or None for a subclassed or unbuilt model.
        declared = nested_inputs(self._model)
        if is_frame(x) and declared is None:
            return subclass_inputs(self._model, x)
        if is_frame(x):
            x = _pick_nested(x, declared, [spec.name for spec in tf.nest.flatten(declared)])
        if isinstance(x, dict) and declared is not None and not isinstance(declared, dict):
            declared = {spec.name: spec for spec in tf.nest.flatten(declared)}
        return _convert_inputs(x, declared)

    def _match_targets(self, y: Batch) -> Batch:
        """Returns targets or sample weights as arrays. A frame's columns go to outputs by name."""
        outputs = nested_outputs(self._model)
        loss = self._model.loss
        if is_frame(y) and outputs is not None:
            names = getattr(self._model, "output_names", [""])
            if tf.nest.is_nested(outputs) or names[0] in column_names(y):
                y = _pick_nested(y, outputs, names)
            elif outputs.shape[1:] in ((), (1,)) and len(column_names(y)) > 1:
                raise ValueError(
                    f"The model has one output of width 1, but y has the columns "
                    f"{column_names(y)[:50]}. Give the target's column alone."
                )
        elif is_frame(y) and isinstance(loss, dict):
            y = pick_columns(y, list(loss))
        return tf.nest.map_structure(_convert_target, y)


def _pick_nested(frame: Frame, declared: KerasTensors, names: list[str]) -> Batch:
    """Returns a column of the frame for each of the model's symbolic tensors, nested alike.

    A tensor's key in a dict chooses its column. Its name in `names` does if it has no key, or if
    the frame has only that name. An only tensor may get the whole frame as a matrix.
    """
    specs = tf.nest.flatten(declared)
    is_alone = len(specs) == 1 and not isinstance(declared, dict)
    if is_alone and is_matrix(frame, names[0], Declared.of_tensor(specs[0])):
        return matrix_values(frame)
    keys = [path[-1] if path else None for path, _ in keras.tree.flatten_with_path(declared)]
    present = column_names(frame)
    chosen = [
        key if isinstance(key, str) and (key in present or name not in present) else name
        for key, name in zip(keys, names, strict=True)
    ]
    columns = pick_columns(frame, chosen)
    return tf.nest.pack_sequence_as(declared, [columns[name] for name in chosen])


def _convert_inputs(x: Batch, declared: KerasTensors | None, name: ColumnName = None) -> Batch:
    """Returns `x` with each column converted to the type and shape of its declared input.

    Args:
        declared: The model's `keras.Input`s for `x`, or None if it has none.
        name: The key of `x` in a dict. Errors use it for a column that has no name of its own.
    """
    if isinstance(x, dict):
        by_key = declared if isinstance(declared, dict) else {}
        return {key: _convert_inputs(value, by_key.get(key), key) for key, value in x.items()}
    listed = declared if isinstance(declared, list | tuple) else [declared]
    if isinstance(x, list | tuple):
        specs = listed if len(listed) == len(x) else [None] * len(x)
        converted = list(map(_convert_inputs, x, specs))
        return converted if isinstance(x, list) else tuple(converted)
    if not is_column(x):
        return x
    spec = listed[0] if len(listed) == 1 and isinstance(listed[0], keras.KerasTensor) else None
    name = getattr(x, "name", None) or name or getattr(spec, "name", None)
    return column_values(x, name, None if spec is None else Declared.of_tensor(spec))


def _convert_target(y: Batch) -> Batch:
    """Returns a column as a dense array, with lists as its rows. Other values pass unchanged.

    The column keeps its type, since the loss casts it.
    """
    if not is_column(y):
        return y
    return column_values(y, getattr(y, "name", None), Declared("", (None, None), "dense"))
