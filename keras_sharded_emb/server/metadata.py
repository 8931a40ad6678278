"""The one signature that the server offers: the model's raw inputs, and its outputs."""

from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from keras_sharded_emb.dump.export_format import SERVE, Description
from keras_sharded_emb.server.flat_inputs import tensor_fields
from keras_sharded_emb.text import quoted


def check_signature(name: Any) -> None:
    if name not in ("", SERVE):
        raise ValueError(f'There is no signature {quoted(name)}. Give "{SERVE}", or none.')


def signature_def(description: Description) -> SignatureDef:
    signature = SignatureDef(method_name=tf.saved_model.PREDICT_METHOD_NAME)
    sides = (signature.inputs, description.inputs), (signature.outputs, description.outputs)
    for infos, fields in sides:
        for tensor in (x for field in fields for x in tensor_fields(field)):
            info = infos[tensor.name]
            info.name, info.dtype = f"{tensor.name}:0", tf.as_dtype(tensor.dtype).as_datatype_enum
            info.tensor_shape.CopyFrom(tf.TensorShape(tensor.shape).as_proto())
    return signature
