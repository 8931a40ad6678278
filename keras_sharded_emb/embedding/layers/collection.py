"""Many features in one fused lookup."""

import dataclasses
import types
from collections.abc import Mapping
from typing import Any, cast

import keras
import tensorflow as tf
from typing_extensions import Unpack

from keras_sharded_emb.compat.saving import mark_as_shared
from keras_sharded_emb.embedding.layers import clones
from keras_sharded_emb.embedding.layers.arguments import (
    LayerOptions,
    OutputName,
    Shape,
    TensorOrSymbolic,
    WireDtypeName,
)
from keras_sharded_emb.embedding.layers.base import FeatureCall, TableLayer, output_shape
from keras_sharded_emb.embedding.layers.joined_output import (
    agree_on_order,
    check_output,
    joined_shape,
)
from keras_sharded_emb.embedding.layers.rows import RowAccess
from keras_sharded_emb.embedding.layers.variables import Shard
from keras_sharded_emb.embedding.lookup.inputs import AnyTensor
from keras_sharded_emb.embedding.tables.local_table import LocalTable
from keras_sharded_emb.embedding.tables.table import Feature, Table, deserialize_table_config
from keras_sharded_emb.text import quoted


class CollectionTable(RowAccess):
    """One table of a collection, with the row methods."""

    def __init__(
        self, collection: "EmbeddingCollection", local_table: LocalTable, weights: list[Shard]
    ) -> None:
        """Takes this rank's part of one table of `collection`, and its Keras `weights`."""
        self.collection = collection
        self.local_table = local_table
        self.input_dim = local_table.input_dim
        self.output_dim = local_table.output_dim
        self._weights = weights

    @property
    def trainable(self) -> bool:
        """Whether training changes the table. As for a layer, compile again after setting it."""
        return bool(self.collection.trainable and self._weights[0].trainable)

    @trainable.setter
    def trainable(self, value: bool) -> None:
        if value and not self.collection.trainable:
            # A frozen collection trains nothing, so unfreeze it and freeze each table instead.
            self.collection.trainable = True
            for table in self.collection.tables.values():
                table.trainable = False
        for weight in self._weights:
            weight.trainable = value

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the table as its collection and its name."""
        return _table_in, (self.collection, self.local_table.table.name)


@keras.saving.register_keras_serializable("keras_sharded_emb")
class EmbeddingCollection(TableLayer):
    """Looks up many features at once, in tables that it places on the ranks.

    The number of collectives in a step does not depend on the number of features. Every rank must
    make the layer, and every rank must call it on data.

    Args:
        features: A dict with a `Feature` for each name. Features may share a `Table`.
        output: `"dict"` gives a tensor for each feature. `"concat"` gives one of `(batch, sum of
            widths)`, and `"stack"` one of `(batch, features, width)`, in the order of `features`.
            Those two are faster than joining the dict's tensors, and take no unpooled sequence.
        batch_size: The usual number of examples in a step, over all ranks. Only the plan reads it.
            The default is 1,024 for each rank.
        memory_budget: The most bytes of rows and optimizer state that the plan may give a rank. The
            plan is made before `compile`, so for a table without an optimizer of its own it assumes
            Adagrad's state. If the real state breaks the budget, building the optimizer raises. A
            dynamic table counts with its `capacity`, and not at all without one.
        wire_dtype: `"float16"` or `"bfloat16"` rounds the vectors and gradients that travel between
            ranks, which halves their bytes. Results then depend on the number of ranks, and large
            gradients overflow float16 unless the loss is scaled dynamically.
        **kwargs: Keras's layer arguments: `name`, `trainable`, and `dtype`, which is `"float32"` or
            a mixed policy that casts only the outputs.

    Attributes:
        tables: The tables, by name. Each has the `read_rows`, `write_rows`, `contains`,
            `delete_rows`, `local_rows`, `owner_of`, `num_rows` and `shards` of a layer with one
            table. Set its `trainable` to freeze or unfreeze it, and then compile again.
        plan: Where the tables live. Print it for each table's placement, and for an estimate of
            each rank's memory and traffic.

    Shapes:
        `collection(ids, weights=None)` takes dicts by feature name, of all features or some, and
        returns such a dict. Ids `(..., length)` give `(..., output_dim)` with a combiner, and
        `(..., length, output_dim)` without. Ids of shape `(batch,)` give `(batch, output_dim)`
        either way. With `output="concat"` or `"stack"`, it returns one tensor with the features
        that were given.

    Raises:
        TypeError: If `features` is not a dict from names to `Feature`.
        ValueError: If a table has no name, two tables have the same name, an option is invalid,
            or `output="stack"` would stack different widths.
        MemoryError: If the tables do not fit in `memory_budget`, in the host's memory or under a
            cgroup's limit.

    Example:

    ```python
    items = kse.Table("items", 1000, 32)
    collection = kse.EmbeddingCollection(
        {"item": kse.Feature(items), "history": kse.Feature(items, combiner="mean")}
    )
    vectors = collection({"item": [7], "history": [[3, 17, 42]]})
    assert vectors["item"].shape == vectors["history"].shape == (1, 32)
    assert collection.tables["items"].num_rows() == 1000
    print(collection.plan)
    ```
    """

    tables: Mapping[str, CollectionTable]

    def __init__(
        self,
        features: Mapping[str, Feature],
        *,
        output: OutputName = "dict",
        batch_size: int | None = None,
        memory_budget: int | None = None,
        wire_dtype: WireDtypeName | None = None,
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        _check_features(features)
        check_output(output, features)
        for argument, value in (("batch_size", batch_size), ("memory_budget", memory_budget)):
            if value is not None and not value > 0:
                raise ValueError(f"{argument} is {value!r}. Use a positive number, or None.")
        super().__init__(**kwargs)
        self.batch_size = batch_size
        self.memory_budget = memory_budget
        self._output_form = output
        self.joins_features = output != "dict"
        # Sorted, since Keras and JSON may reorder a dict, and ranks must agree on the order.
        by_name = dict(sorted(features.items()))
        local_tables = self._make_tables(
            list(by_name.values()), wire_dtype, batch_size, memory_budget
        )
        if self.joins_features:
            agree_on_order(self.local_tables()[0].job, list(features))
        self.features = types.MappingProxyType(dict(features) if self.joins_features else by_name)
        weights: dict[LocalTable, list[Shard]] = {
            local_table: [] for local_table in local_tables.values()
        }
        for shard in self._shards:
            weights[shard.local_table].append(shard)
        self.tables = types.MappingProxyType(
            {
                cast(str, table.name): CollectionTable(self, local_table, weights[local_table])
                for table, local_table in local_tables.items()
            }
        )
        self.built = True

    @property
    def trainable(self) -> bool:
        """Whether the layer is trained. `tables[name].trainable` is that of one table."""
        return bool(super().trainable)

    @trainable.setter
    def trainable(self, value: bool) -> None:
        keras.Layer.trainable.fset(self, value)
        if not value:
            # Keras skips a table that was made frozen, though it may since have been unfrozen.
            for shard in self._shards:
                shard.trainable = False

    def call(
        self,
        ids: Mapping[str, AnyTensor],
        weights: Mapping[str, AnyTensor] | None = None,
        training: bool | None = None,
    ) -> dict[str, tf.Tensor] | tf.Tensor:
        """Looks up the ids of some or all of the features.

        Every rank must make the call, with the same features. The ranks' batches may differ.

        Args:
            ids: A dict of dense, ragged or sparse tensors, `(..., length)`, by feature name.
            weights: For some or all of those features, a factor for each id's row, in the same kind
                of tensor as the ids. Weights get gradients.
            training: Keras's flag. With True, dynamic tables create rows for new keys. A training
                step of `fit` also creates them for any call under its gradient tape.

        Returns:
            A dict with a dense tensor for each feature in `ids`. It is `(..., output_dim)` if the
                feature has a combiner, and `(..., length, output_dim)` otherwise. With
                `output="concat"` or `"stack"`, one tensor with all of those.

        Raises:
            TypeError: If `ids` is not a dict, or a feature's ids are not of its table's key type.
            ValueError: If `ids` names an unknown feature, or `weights` one that is not in `ids`, or
                a feature of a joined output has more than one vector for an example.
            tf.errors.InvalidArgumentError: On every rank, if an id is outside a fixed table or a
                tensor holds a string key of over 1,024 bytes. The step then changes no weight.
        """
        names = self._checked_feature_names(ids, weights)
        outputs = self._embed(ids, weights, training)
        if self.joins_features:
            (joined,) = outputs
            shape = self._joined_shape(ids)
            return joined if self._output_form == "concat" else tf.reshape(joined, (-1, *shape[1:]))
        vectors = dict(zip(names, outputs, strict=True))
        return {name: vectors[name] for name in ids}

    def compute_output_spec(
        self,
        ids: Mapping[str, keras.KerasTensor],
        weights: Mapping[str, keras.KerasTensor] | None = None,
        training: bool | None = None,
    ) -> dict[str, keras.KerasTensor] | keras.KerasTensor:
        self._checked_feature_names(ids, weights)
        specs = {
            name: self._output_spec(
                ids[name],
                *self._width_and_pooling(name),
                f"Feature {quoted(name)}",
                self._local_table(name).has_string_keys,
            )
            for name in ids
        }
        if self.joins_features:
            return keras.KerasTensor(self._joined_shape(ids), self.compute_dtype)
        return specs

    def compute_output_shape(self, ids_shape: Mapping[str, Shape]) -> dict[str, Shape] | Shape:
        if self.joins_features:
            return joined_shape(self._output_form, self.features, ids_shape)
        return {
            name: output_shape(shape, *self._width_and_pooling(name))
            for name, shape in ids_shape.items()
        }

    def compute_mask(
        self,
        ids: Mapping[str, TensorOrSymbolic],
        previous_mask: Mapping[str, TensorOrSymbolic | None] | None = None,
    ) -> dict[str, TensorOrSymbolic | None] | None:
        """Returns each feature's mask. A pooled feature has none, and nor has a joined output."""
        if self.joins_features:
            return None
        masks: dict[str, TensorOrSymbolic | None] = {}
        for name, feature_ids in ids.items():
            feature = self.features[name]
            if feature.combiner:
                masks[name] = None
            else:
                previous = (previous_mask or {}).get(name)
                masks[name] = self._output_mask(feature_ids, feature.padding_id, previous)
        return masks

    def get_config(self) -> dict[str, Any]:
        # The config of a layer that uses one of our tables, such as `TopK`, holds this one too.
        mark_as_shared(self)
        features = [
            {**vars(feature), "table": feature.table.name, "name": name}
            for name, feature in self.features.items()
        ]
        return {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
            "tables": [table.local_table.table.get_config() for table in self.tables.values()],
            "features": features,
            "output": self._output_form,
            "batch_size": self.batch_size,
            "memory_budget": self.memory_budget,
            "wire_dtype": self.wire_dtype,
            "trainable_tables": [table.trainable for table in self.tables.values()],
        }

    @classmethod
    @clones.made_once
    def from_config(cls, config: dict[str, Any]) -> "EmbeddingCollection":
        config = dict(config)
        tables = {}
        features = {}
        for table in map(deserialize_table_config, config.pop("tables")):
            tables[table["name"]] = Table(**table)
        for feature in map(dict, config.pop("features")):
            name = feature.pop("name")
            table_name = feature.pop("table")
            features[name] = Feature(tables[table_name], **feature)
        flags = config.pop("trainable_tables", [])
        collection = cls(features, **config)
        for collection_table, is_trainable in zip(collection.tables.values(), flags, strict=False):
            collection_table.trainable = is_trainable
        return collection

    def padding_ids(self, local_table: LocalTable) -> list[int | str]:
        """Returns the distinct padding ids of the features that read `local_table`."""
        given = (
            feature.padding_id
            for name, feature in self.features.items()
            if self._local_table(name) is local_table
        )
        return list(dict.fromkeys(padding for padding in given if padding is not None))

    def _feature_calls(
        self, ids: Mapping[str, AnyTensor], weights: Mapping[str, AnyTensor] | None
    ) -> list[FeatureCall]:
        names = self._checked_feature_names(ids, weights)
        if self.joins_features:
            self._joined_shape(ids)
        calls = []
        for name in names:
            feature = self.features[name]
            if self.joins_features and feature.combiner is None:
                # It has one id for an example, and the sum of that bag is the id's vector.
                feature = dataclasses.replace(feature, combiner="sum")
            local_table = self._local_table(name)
            calls.append(
                FeatureCall(name, feature, local_table, ids[name], (weights or {}).get(name))
            )
        return calls

    def _joined_shape(self, ids: Mapping[str, TensorOrSymbolic]) -> Shape:
        """Returns the shape of the one output, or raises ValueError if the ids cannot give one."""
        shapes = {name: tuple(feature_ids.shape) for name, feature_ids in ids.items()}
        return joined_shape(self._output_form, self.features, shapes)

    def _local_table(self, name: str) -> LocalTable:
        """Returns the table of the feature `name`."""
        table_name = cast(str, self.features[name].table.name)
        return self.tables[table_name].local_table

    def _width_and_pooling(self, name: str) -> tuple[int, bool]:
        """Returns the width of the feature's vectors, and whether the feature is pooled."""
        return self.features[name].table.output_dim, self.features[name].combiner is not None

    def _checked_feature_names(
        self, ids: Mapping[str, TensorOrSymbolic], weights: Mapping[str, TensorOrSymbolic] | None
    ) -> list[str]:
        """Returns the names of a call's features, in the order of `self.features`.

        Raises unless `ids` is a dict of known features, and `weights` names only features in `ids`.
        """
        if not (isinstance(ids, Mapping) and ids and isinstance(weights, Mapping | None)):
            raise TypeError(
                "A collection takes a dict of ids, and optionally one of weights, by feature: "
                f"{list(self.features)}."
            )
        for given, known, what in ((ids, self.features, "ids"), (weights or {}, ids, "weights")):
            for name in given:
                if name not in known:
                    raise ValueError(f"There are {what} for {name!r}. Use one of {list(known)}.")
        return [name for name in self.features if name in ids]


def _table_in(collection: EmbeddingCollection, name: str) -> CollectionTable:
    """Returns a collection's table. Unpickling a `CollectionTable` calls it."""
    return collection.tables[name]


def _check_features(features: object) -> None:
    """Raises unless `features` maps names to `Feature`s, whose tables have distinct names."""
    if not (isinstance(features, Mapping) and features):
        raise TypeError(f"features is {features!r}. Give a dict from names to kse.Feature.")
    tables: dict[str, Table] = {}
    for name, feature in features.items():
        if not (isinstance(name, str) and isinstance(feature, Feature)):
            raise TypeError(f"features has {name!r}: {feature!r}. Map text to kse.Feature(table).")
        table = feature.table
        if table.name is None:
            raise ValueError(f"The table of feature {quoted(name)} has no name. Give it one.")
        if tables.setdefault(table.name, table) is not table:
            raise ValueError(
                f"Two different tables are named {quoted(table.name)}. To share a table, give its "
                "features the same Table object; otherwise rename one."
            )
