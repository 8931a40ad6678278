"""TensorFlow Serving's gRPC calls: Predict, GetModelMetadata and GetModelStatus."""

import math
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework.tensor_pb2 import TensorProto

from keras_sharded_emb.dump.export_format import SERVE
from keras_sharded_emb.server.examples import Arrays, Examples
from keras_sharded_emb.server.flat_inputs import names_error
from keras_sharded_emb.server.messages import AVAILABLE, MESSAGES, PACKAGE
from keras_sharded_emb.server.metadata import check_signature, signature_def
from keras_sharded_emb.server.refusals import Fault, Refusal, as_refusal, check_values
from keras_sharded_emb.server.service import ModelService, bytes_of, convert
from keras_sharded_emb.server.version import ModelVersion
from keras_sharded_emb.text import quoted

# TensorFlow Serving answers in these lists, and its clients read them. `tensor_content` is shorter.
_VALUE_LISTS = {
    "float32": "float_val",
    "float64": "double_val",
    "int32": "int_val",
    "int64": "int64_val",
    "bool": "bool_val",
}


class RpcMethods:
    def __init__(self, service: ModelService) -> None:
        self._service = service

    def handlers(self) -> list[Any]:
        services: dict[str, dict[str, Any]] = {
            "PredictionService": {"Predict": self._predict, "GetModelMetadata": self._metadata},
            "ModelService": {"GetModelStatus": self._status},
        }
        return [
            grpc.method_handlers_generic_handler(
                f"{PACKAGE}.{service}", {name: _handler(name, x) for name, x in methods.items()}
            )
            for service, methods in services.items()
        ]

    def _find(self, spec: Any) -> ModelVersion:
        number = spec.version.value if spec.HasField("version") else None
        return self._service.find(spec.name, number, spec.version_label)

    async def _predict(self, request: Any, response: Any) -> None:
        async def attempt() -> None:
            version = self._find(request.model_spec)
            check_signature(request.model_spec.signature_name)
            names = _chosen_outputs(version, list(request.output_filter))
            limit = service.settings.max_request_values
            examples = await convert(request.ByteSize(), _read, version, request.inputs, limit)
            outputs = await service.batcher.submit(version, examples)
            outputs = {name: outputs[name] for name in names}
            response.outputs.update(await convert(bytes_of(outputs), _write, outputs))
            self._name(response.model_spec, version)
            response.model_spec.signature_name = SERVE

        service = self._service
        if service.is_stopping:
            raise Refusal(Fault.UNAVAILABLE, "The server is stopping. Ask another.")
        await service.admit("grpc", lambda: service.on_live_version(attempt))

    async def _metadata(self, request: Any, response: Any) -> None:
        version = self._find(request.model_spec)
        if set(request.metadata_field) != {"signature_def"}:
            raise ValueError('metadata_field must be ["signature_def"], the only one there is.')
        signatures = MESSAGES["SignatureDefMap"]()
        signatures.signature_def[SERVE] = signature_def(version.description).SerializeToString()
        packed = response.metadata["signature_def"]
        packed.type_url = f"type.googleapis.com/{PACKAGE}.SignatureDefMap"
        packed.value = signatures.SerializeToString()
        self._name(response.model_spec, version)

    async def _status(self, request: Any, response: Any) -> None:
        number = self._find(request.model_spec).number
        response.model_version_status.add(version=number, state=AVAILABLE).status.SetInParent()

    def _name(self, spec: Any, version: ModelVersion) -> None:
        spec.name, spec.version.value = self._service.settings.name, version.number


def _handler(name: str, method: Callable[[Any, Any], Awaitable[None]]) -> Any:
    async def handle(message: bytes, context: Any) -> bytes:
        response = MESSAGES[f"{name}Response"]()
        try:
            await method(_parse(MESSAGES[f"{name}Request"], message), response)
        except Exception as error:
            refusal = as_refusal(error)
            await context.abort(grpc.StatusCode[refusal.fault.name], str(refusal))
        return response.SerializeToString()

    return grpc.unary_unary_rpc_method_handler(handle)


def _parse(kind: Any, message: bytes) -> Any:
    try:
        return kind.FromString(message)
    except DecodeError:
        raise ValueError(f"The request holds no valid {kind.DESCRIPTOR.name}.") from None


def _chosen_outputs(version: ModelVersion, wanted: list[str]) -> list[str]:
    names = [name for x in version.description.outputs for name in (x.values, *x.row_lengths)]
    for name in wanted:
        if name not in names:
            raise ValueError(f"There is no output {quoted(name)}. Choose from: {', '.join(names)}.")
    return wanted or names


def _read(version: ModelVersion, inputs: Any, limit: int) -> Examples:
    fields = version.flat_inputs.fields
    if set(inputs) != fields.keys():
        raise names_error(inputs, fields)
    tensors = {name: _parse(TensorProto, inputs[name]) for name in fields}
    # One value may stand for a whole tensor, so a short message can describe any size.
    sizes = {name: [axis.size for axis in x.tensor_shape.dim] for name, x in tensors.items()}
    check_values(sum(math.prod(max(x, 1) for x in shape) for shape in sizes.values()), limit)
    arrays = {}
    for name, tensor in tensors.items():
        try:
            if min(sizes[name], default=0) < 0:
                raise ValueError
            arrays[name] = tf.make_ndarray(tensor)
        except (ValueError, TypeError, KeyError):
            raise ValueError(
                f"The values of the input {quoted(name)} do not fit its dtype and its shape "
                f"{sizes[name]}. Make it with tf.make_tensor_proto."
            ) from None
    return version.flat_inputs.read(arrays)


def _write(outputs: Arrays) -> dict[str, bytes]:
    return {name: _tensor(output).SerializeToString() for name, output in outputs.items()}


def _tensor(output: Any) -> TensorProto:
    array = np.asarray(output, object if isinstance(output, bytes) else None)
    if array.dtype.name not in _VALUE_LISTS:
        return tf.make_tensor_proto(array)
    return TensorProto(
        dtype=tf.as_dtype(array.dtype).as_datatype_enum,
        tensor_shape={"dim": [{"size": size} for size in array.shape]},
        **{_VALUE_LISTS[array.dtype.name]: array.ravel().tolist()},
    )
