"""A model's layers as a checkpoint lists them."""

import keras

from keras_sharded_emb.compat.conventions import is_named
from keras_sharded_emb.compat.members import all_layers, sublayers
from keras_sharded_emb.embedding.layers.collection import EmbeddingCollection
from keras_sharded_emb.embedding.layers.discovery import named_tables
from keras_sharded_emb.embedding.layers.embedding import OneTable
from keras_sharded_emb.format.dump.manifest import StoredLayer
from keras_sharded_emb.training.replicas import layer_state


class Outline:
    """A list of the model's layers that have state, or hold one that does, each after its parent.

    Attributes:
        layers: The Keras layers.
        records: Their entries in the manifest.
        arrays: Their state other than variables, by the names of the arrays.
    """

    def __init__(self, model: keras.Layer, array_names: dict[int, str]) -> None:
        """Lists the model's layers that have state, or hold one that does, each after its parent.

        Args:
            array_names: The name in the checkpoint of each variable to be saved, by its `id`.
        """
        self.layers: list[keras.Layer] = []
        # Each layer's entry in the manifest, and the layers' state that is in no variable.
        self.records: list[StoredLayer] = []
        self.arrays: layer_state.State = {}
        self._array_names = dict(array_names)
        self._seen = {id(model)}
        # The names that tables get if the user gave them none.
        self._automatic_names = {
            local_table: name
            for name, local_table in named_tables(model).items()
            if not local_table.table.name
        }
        self._add(model, None, None)

    def _add(self, layer: keras.Layer, parent: int | None, attribute: str | None) -> None:
        """Appends a layer and its sublayers, depth first, unless none of them has state.

        Args:
            parent: The index of the layer that holds it, or None for the model.
            attribute: Where that layer holds it, if that is a public attribute.
        """
        index = len(self.layers)
        children = sublayers(layer)
        variables = self._claim_variables(layer, children)
        state = layer_state.state_of(layer)
        state_names = {part: f"layer_{index}_{number}" for number, part in enumerate(state)}
        self.arrays.update({state_names[part]: array for part, array in state.items()})
        table = None
        if isinstance(layer, OneTable):
            table = self._automatic_names.get(layer.local_table)
        self.layers.append(layer)
        self.records.append(
            StoredLayer(
                parent=parent,
                kind=type(layer).__name__,
                name=layer.name,
                is_named=is_named(layer),
                attribute=attribute,
                variables=variables,
                settings=layer_state.settings_of(layer),
                state=state_names,
                table=table,
                feature_orders=_feature_orders(layer) if parent is None else (),
            )
        )
        attributes = _sublayer_attributes(layer)
        for child in children:
            if id(child) not in self._seen:
                self._seen.add(id(child))
                self._add(child, index, attributes.get(id(child)))
        if parent is None or len(self.layers) > index + 1:
            return
        if not (variables or table or layer_state.may_have_state(layer)):
            self.layers.pop()
            self.records.pop()

    def _claim_variables(self, layer: keras.Layer, children: list[keras.Layer]) -> dict[str, str]:
        """Returns the names of the layer's own variables, by the names of their arrays.

        A variable that several layers share goes to the first that asks.
        """
        in_children = {id(variable) for child in children for variable in child.variables}
        own = [
            variable
            for variable in layer.variables
            if id(variable) in self._array_names and id(variable) not in in_children
        ]
        return {self._array_names.pop(id(variable)): variable.name for variable in own}


def _feature_orders(model: keras.Layer) -> tuple[tuple[str, ...], ...]:
    """Returns the features of each collection that joins them in one output, in that order."""
    return tuple(
        tuple(layer.features)
        for layer in all_layers(model)
        if isinstance(layer, EmbeddingCollection) and layer.joins_features
    )


def _sublayer_attributes(layer: keras.Layer) -> dict[int, str]:
    """Returns the public attribute that holds each sublayer, by the sublayer's `id`.

    A layer in a dict gets "attribute/key", as in Keras's own files.
    """
    found: dict[int, str] = {}
    for name, value in vars(layer).items():
        if name.startswith("_"):
            continue
        members = value if isinstance(value, dict) else {"": value}
        for key, member in members.items():
            if isinstance(member, keras.Layer) and isinstance(key, str):
                found.setdefault(id(member), f"{name}/{key}" if key else name)
    return found
