"""The types of the layers' arguments."""

from collections.abc import Mapping
from typing import Literal, TypeAlias, TypedDict

import keras

from keras_sharded_emb.embedding.lookup.inputs import AnyTensor

# A tensor with values, or its symbolic stand-in while a functional model is built.
TensorOrSymbolic: TypeAlias = AnyTensor | keras.KerasTensor
Shape: TypeAlias = tuple[int | None, ...]
# The ids or weights of a call: one tensor, or for a collection one for each feature.
LookupArgument: TypeAlias = AnyTensor | Mapping[str, AnyTensor]

OutputName: TypeAlias = Literal["dict", "concat", "stack"]
WireDtypeName: TypeAlias = Literal["float16", "bfloat16"]


class LayerOptions(TypedDict, total=False):
    """The arguments of every Keras layer, which ours take as `**kwargs`."""

    name: str | None
    trainable: bool
    dtype: str | keras.DTypePolicy | None
    activity_regularizer: str | keras.Regularizer | None
