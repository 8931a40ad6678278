"""What the layers that own tables have in common."""

import hashlib
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_sharded_emb.analysis.regions import by_example, declared, same_result
from keras_sharded_emb.analysis.values import Value
from keras_sharded_emb.distributed.job import current_job
from keras_sharded_emb.embedding.layers import fusion, keras_files
from keras_sharded_emb.embedding.layers.arguments import LookupArgument, Shape, TensorOrSymbolic
from keras_sharded_emb.embedding.layers.batch_axis import looked_up
from keras_sharded_emb.embedding.layers.discovery import count_params_of_whole_tables
from keras_sharded_emb.embedding.layers.keras_files import check_keras_files
from keras_sharded_emb.embedding.layers.keras_patches import patch_keras
from keras_sharded_emb.embedding.layers.variables import (
    as_weights,
    loading_file,
    refuse_unsynchronised_fit,
)
from keras_sharded_emb.embedding.lookup import inputs, running_step
from keras_sharded_emb.embedding.lookup.engine import look_up
from keras_sharded_emb.embedding.lookup.inputs import AnyTensor
from keras_sharded_emb.embedding.lookup.interception import Lookup, interceptor
from keras_sharded_emb.embedding.lookup.penalty import Penalty
from keras_sharded_emb.embedding.lookup.side_by_side import sharing_matrices
from keras_sharded_emb.embedding.tables.build import build_local_tables
from keras_sharded_emb.embedding.tables.local_table import LocalTable
from keras_sharded_emb.embedding.tables.table import Feature, Table, mark_as_made
from keras_sharded_emb.format.specs.layout import ROW_DTYPE
from keras_sharded_emb.format.specs.string_keys import as_bytes
from keras_sharded_emb.kernels.matrices import side_by_side
from keras_sharded_emb.text import quoted

WIRE_DTYPES = (None, "float16", "bfloat16")


@keras.saving.register_keras_serializable("keras_sharded_emb")
class Presence(keras.Operation):
    """The mask of an unpooled feature, as a node that a functional model can use."""

    def __init__(self, padding_id: inputs.Padding, name: str | None = None) -> None:
        super().__init__(name=name)
        self.padding_id = padding_id

    def call(self, ids: AnyTensor) -> tf.Tensor:
        """Returns a dense mask, which is false at the padding id and where a bag has no entry."""
        if isinstance(ids, tf.RaggedTensor | tf.SparseTensor):
            # Tells the batch-axis analysis that each example's mask depends on it alone.
            return declared(by_example, ids, lambda: inputs.presence(ids, self.padding_id))
        return inputs.presence(ids, self.padding_id)

    def compute_output_spec(self, ids: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(ids.shape, "bool")


class FeatureCall(NamedTuple):
    """One feature's arguments in a call. `name` is None outside a collection."""

    name: str | None
    feature: Feature
    local_table: LocalTable
    ids: AnyTensor
    weights: AnyTensor | None


class IdLayer(keras.Layer):
    """A layer whose inputs are ids: never cast, and never compiled by XLA."""

    def __init__(self, **kwargs: Any) -> None:
        """Takes Keras's layer arguments, and raises unless the variables would be float32."""
        kwargs.pop("autocast", None)
        super().__init__(**{**kwargs, "name": _keras_name(kwargs.get("name"))}, autocast=False)
        self.supports_jit = False
        if self.variable_dtype != ROW_DTYPE:
            raise ValueError(
                f'Tables compute in float32, but the layer\'s dtype is "{self.dtype_policy.name}". '
                'Use dtype="float32", "mixed_float16" or "mixed_bfloat16". To hold the rows in 16 '
                "bits, use storage_dtype."
            )

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the layer, after converting the lists among the positional arguments."""
        return super().__call__(*self._as_tensors(*args), **kwargs)

    def _as_tensors(self, *arguments: Any) -> list[Any]:
        """Returns the arguments with lists as arrays, and strings as tensors, for Keras."""
        return list(map(_lists_to_arrays, arguments))

    def build(self, *shapes: Any, **named_shapes: Any) -> None:
        """Does nothing, since the rows exist from construction on."""

    def _output_spec(
        self, ids: keras.KerasTensor, width: int, pooled: bool, owner: str, wants_strings: bool
    ) -> keras.KerasTensor:
        """Returns a feature's symbolic output, after checking the type of its ids.

        `owner` names the table or feature in an error.
        """
        inputs.check_id_type(ids.dtype, owner, wants_strings)
        return keras.KerasTensor(output_shape(ids.shape, width, pooled), self.compute_dtype)

    def _output_mask(
        self,
        ids: TensorOrSymbolic,
        padding_id: inputs.Padding,
        previous_mask: TensorOrSymbolic | None,
    ) -> TensorOrSymbolic | None:
        """Returns an unpooled feature's mask. Dense ids without padding keep `previous_mask`.

        `previous_mask` is the mask that came with the ids, if any.
        """
        if isinstance(ids, keras.KerasTensor):
            has_gaps = ids.sparse or getattr(ids, "ragged", False)
        else:
            has_gaps = isinstance(ids, (tf.RaggedTensor, tf.SparseTensor))
        if has_gaps or padding_id is not None:
            return Presence(padding_id)(ids)
        return previous_mask


class TableLayer(IdLayer):
    """A layer that owns the tables of some features, and looks them up in one fused call."""

    # Whether the layer has one output, with all features' vectors side by side.
    joins_features = False

    def _make_tables(
        self,
        features: list[Feature],
        wire_dtype: str | None = None,
        batch_size: int | None = None,
        memory_budget: int | None = None,
    ) -> dict[Table, LocalTable]:
        """Builds this rank's part of each table, and makes the shards the layer's weights.

        Returns the local table for each `Table`. The other arguments are those of
        `EmbeddingCollection`.
        """
        if wire_dtype not in WIRE_DTYPES:
            raise ValueError(f"wire_dtype is {wire_dtype!r}. Use one of {WIRE_DTYPES}.")
        self.wire_dtype = wire_dtype
        self.plan, local_tables = build_local_tables(
            current_job(), features, self.name, wire_dtype, batch_size, memory_budget
        )
        # Computes the loss of the tables' `embeddings_regularizer`.
        self._penalty = Penalty()
        self._shards = [
            shard for local_table in local_tables.values() for shard in as_weights(local_table)
        ]
        layer_tables = tuple(local_tables.values())
        for shard in self._shards:
            shard.trainable = shard.trainable and self.trainable
            shard.layer_tables = layer_tables
        mark_as_made(local_tables)
        patch_keras()
        return local_tables

    def local_tables(self) -> list[LocalTable]:
        """Returns the layer's tables, each once."""
        return list(dict.fromkeys(shard.local_table for shard in self._shards))

    def prepare_lookups(
        self, ids: LookupArgument, weights: LookupArgument | None = None
    ) -> fusion.LayerCall:
        """Returns what `call` looks up for these arguments, without touching a table or a rank.

        Layers that are about to share one lookup have this called ahead of their `call`.
        """
        lookups = []
        reshapes = []
        for call in self._feature_calls(ids, weights):
            lookup, reshape = _as_lookup(call)
            lookups.append(lookup)
            reshapes.append(reshape)
        if self.joins_features:
            lookups = sharing_matrices(lookups)

        def outputs_from(results: list[tf.Tensor]) -> list[tf.Tensor]:
            if self.joins_features:
                return [side_by_side(results)]
            return [reshape(result) for reshape, result in zip(reshapes, results, strict=True)]

        return fusion.LayerCall((ids, weights), lookups, outputs_from, self.learning_tables())

    def look_up(
        self, lookups: list[Lookup], training: bool | None, is_exact: bool = False
    ) -> list[tf.Tensor]:
        """Returns each lookup's float32 `(bags, width)` result, and adds any regularization loss.

        With `is_exact`, the rows travel between ranks as float32, whatever `wire_dtype` is.
        """
        wire_dtype = None if is_exact else self.wire_dtype
        found = look_up(
            lookups, self.learning_tables(), self._is_training_call(training), wire_dtype
        )
        return self._add_regularization(found)

    def padding_ids(self, local_table: LocalTable) -> list[int | str]:
        """Returns the ids that count as padding in one of the layer's tables."""
        raise NotImplementedError

    def _feature_calls(
        self, ids: LookupArgument, weights: LookupArgument | None
    ) -> list[FeatureCall]:
        """Splits the arguments of a call by feature, in an order that is the same on all ranks."""
        raise NotImplementedError

    def _embed(
        self, ids: LookupArgument, weights: LookupArgument | None, training: bool | None
    ) -> list[tf.Tensor]:
        """Returns the layer's outputs, and declares their batch axis to the batch-axis analysis.

        That analysis of a traced step finds the ops that mix examples, which a batch that is split
        over the ranks would get wrong.
        """
        calls = self._feature_calls(ids, weights)
        features = [(call.local_table, _pooled_axis(call)) for call in calls]

        def rule(op: tf.Operation, values: list[Value]) -> list[Value]:
            """Returns each output's batch axis. `values` has each feature's ids, then weights."""
            given = zip(features, values[::2], values[1::2], strict=True)
            by_feature = [
                looked_up(op, local_table, ids_value, weights_value, pooled_axis)
                for (local_table, pooled_axis), ids_value, weights_value in given
            ]
            return [by_example(op, by_feature)] if self.joins_features else by_feature

        arguments = [[call.ids, call.weights] for call in calls]
        outputs = declared(
            rule, arguments, lambda: self._vectors(ids, weights, training), acts=True
        )
        if not tf.executing_eagerly() and interceptor.get() is None:
            # As with a stock layer, a batch of a known size keeps that size.
            for call, output in zip(calls[: len(outputs)], outputs, strict=True):
                batch_shape = call.ids.shape[:1]
                output.set_shape([*batch_shape, *output.shape[len(batch_shape) :]])
        return outputs

    def _vectors(
        self, ids: LookupArgument, weights: LookupArgument | None, training: bool | None
    ) -> list[tf.Tensor]:
        """Returns the layer's outputs, from its own lookup or one shared with others."""
        shared = fusion.shared_lookup_for(self, ids, weights)
        if shared is None:
            call = self.prepare_lookups(ids, weights)
            results = self.look_up(call.lookups, training)
        else:
            call, found = shared.take(self._is_training_call(training))
            results = self._add_regularization(found)
        return [tf.cast(output, self.compute_dtype) for output in call.outputs_from(results)]

    def learning_tables(self) -> set[LocalTable]:
        """Returns the layer's tables that are not frozen."""
        return {shard.local_table for shard in self._shards if shard.trainable and self.trainable}

    def _is_training_call(self, training: bool | None) -> bool:
        """Returns whether a call with Keras's `training` flag is part of training.

        Raises if the layer is frozen, and several ranks train its model without `kse.distribute`.
        """
        is_training = running_step.is_training(training)
        if is_training and not self.learning_tables() and self.local_tables()[0].job.size > 1:
            refuse_unsynchronised_fit()
        return is_training

    def _add_regularization(self, found: fusion.Found) -> list[tf.Tensor]:
        """Adds the regularizers' loss for the rows that were served, and returns the results.

        `found` has the lookups' results, and the rows that this rank has read for any rank.
        """
        results, served = found
        learning = self.learning_tables()
        penalised = {
            local_table: requests
            for local_table, requests in served.items()
            if local_table in learning and local_table.table.embeddings_regularizer is not None
        }
        if penalised:
            losses = self.losses
            # `declared` tells the batch-axis analysis that this loss is equal on all ranks.
            self.add_loss(
                declared(same_result, [], lambda: self._penalty.charge(penalised, losses))
            )
        return results

    def count_params(self) -> int:
        """Returns the number of parameters, counting the rows of all ranks."""
        return count_params_of_whole_tables(self)

    def save_own_variables(self, store: keras_files.SavedArrays) -> None:
        """Writes the variables and tables to a Keras file, or raises if there are several ranks.

        `store` is Keras's name for the layer's arrays in the file.
        """
        check_keras_files(self.local_tables(), keras_files.SAVE)
        super().save_own_variables(store)
        keras_files.save_positions(store, self._shard_positions())
        for position, table in enumerate(self.local_tables()):
            keras_files.save_table(table, store, f"table_{position}_")

    def load_own_variables(self, store: keras_files.SavedArrays) -> None:
        """Reads what `save_own_variables` wrote, after checking that each table's kind fits."""
        check_keras_files(self.local_tables(), keras_files.RESTORE)
        for position, table in enumerate(self.local_tables()):
            keras_files.check_table_kind(table, store, f"table_{position}_")
        with loading_file(self._shards):
            super().load_own_variables(keras_files.variables_in(store, self._shard_positions()))
        for position, table in enumerate(self.local_tables()):
            keras_files.load_table(table, store, f"table_{position}_")

    def _shard_positions(self) -> list[int]:
        """Returns each shard's position among the weights, where those made frozen come last."""
        positions = {id(weight): position for position, weight in enumerate(self.weights)}
        return [positions[id(shard)] for shard in self._shards]


def output_shape(ids_shape: Iterable[int | None], width: int, pooled: bool) -> Shape:
    """Returns the shape of a feature's output. Pooling drops the last axis, but not the batch's."""
    shape = tuple(ids_shape)
    if pooled and len(shape) > 1:
        shape = shape[:-1]
    return (*shape, width)


def _as_lookup(call: FeatureCall) -> tuple[Lookup, inputs.Reshape]:
    """Returns a feature's ids as a flat lookup, and the function that gives its result a shape.

    An `interceptor` is set while an export traces the model and answers its lookups.
    """
    name, feature, local_table, ids, weights = call
    owner = local_table.label if name is None else f"Feature {quoted(name)}"
    pooled = feature.combiner is not None
    kernels = local_table.kernels if interceptor.get() is None else None
    padding_to_drop = feature.padding_id
    padding_for_export = None
    matrix = None
    if pooled and interceptor.get() is not None:
        # An export drops the padding of all pooled features at once.
        padding_to_drop = None
        padding_for_export = feature.padding_id
        if isinstance(ids, tf.Tensor) and ids.shape.rank == 2:
            # Tracing each feature's splits would take most of a wide model's export.
            matrix = ids
            if weights is None:
                ids = tf.reshape(matrix, (-1,))
    bags, reshape = inputs.flatten(
        ids, weights, pooled, padding_to_drop, owner, kernels, local_table.has_string_keys
    )
    return Lookup(name, local_table, bags, feature.combiner, padding_for_export, matrix), reshape


def _pooled_axis(call: FeatureCall) -> int | None:
    """Returns the axis of the ids that is pooled, or None. Ids of one axis are bags of one."""
    rank = tf.TensorShape(call.ids.shape).rank or 0
    return rank - 1 if call.feature.combiner is not None and rank > 1 else None


def _keras_name(name: str | None) -> str | None:
    """Returns a layer name for a table's name, with a hash added if characters had to change.

    A table's name may be any text, but a layer's becomes a TensorFlow scope.
    """
    if not isinstance(name, str) or re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.\-]*", name):
        return name
    digest = hashlib.sha256(ascii(name).encode()).hexdigest()[:8]
    return f"table_{re.sub('[^A-Za-z0-9]+', '_', name)}_{digest}"


def _lists_to_arrays(argument: Any) -> Any:
    """Returns a list as an array, and a list or array of strings as a tensor.

    A dict's values are converted in the same way. Anything else is returned as it is.
    """
    if isinstance(argument, dict):
        return {name: _lists_to_arrays(value) for name, value in argument.items()}
    if not isinstance(argument, list | tuple | np.ndarray):
        return argument
    array = np.asarray(argument)
    if array.dtype.kind not in "SUT" and not isinstance(next(array.flat, None), str | bytes):
        return array
    # Keras takes no array of strings, and NumPy's own type drops the NULs at their ends.
    return tf.constant(as_bytes(argument, "A lookup"), tf.string)
