"""The HTTP routes: TensorFlow Serving's REST protocol, health, readiness and metrics."""

import asyncio
import re

import prometheus_client
from aiohttp import web
from google.protobuf.json_format import MessageToDict

from keras_sharded_emb.dump.export_format import SERVE
from keras_sharded_emb.server.json_answers import answer_body
from keras_sharded_emb.server.metadata import signature_def
from keras_sharded_emb.server.refusals import Fault, Refusal, as_refusal
from keras_sharded_emb.server.service import ModelService, bytes_of, convert
from keras_sharded_emb.server.settings import BODY_SECONDS
from keras_sharded_emb.server.version import ModelVersion

_MODEL_PATH = re.compile(
    r"/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<number>[0-9]{1,19})|/labels/(?P<label>[^/:]+))?"
    r"(?P<action>:predict|/metadata|)",
    re.IGNORECASE,
)
# The second is the path in TensorFlow Serving's manual.
_METRICS_PATHS = ("/metrics", "/monitoring/prometheus/metrics")


class RestRoutes:
    def __init__(self, service: ModelService) -> None:
        self._service = service

    async def handle(self, request: web.BaseRequest) -> web.Response:
        try:
            path = _MODEL_PATH.fullmatch(request.path)
            action = path["action"].lower() if path else None
            if path and action == ":predict" and request.method == "POST":
                response = await self._service.admit("rest", lambda: self._predict(request, path))
            elif path and action != ":predict" and request.method == "GET":
                response = self._metadata(path) if action else self._status(path)
            else:
                response = self._operations(request)
        except Exception as error:
            refusal = as_refusal(error)
            response = web.json_response({"error": str(refusal)}, status=refusal.fault.value)
        if self._service.is_stopping:
            response.force_close()
        return response

    def _find(self, path: re.Match[str]) -> ModelVersion:
        number = int(path["number"]) if path["number"] else None
        return self._service.find(path["name"], number, path["label"])

    async def _predict(self, request: web.BaseRequest, path: re.Match[str]) -> web.Response:
        async def attempt() -> web.Response:
            version = self._find(path)
            examples, in_rows = await convert(len(body), version.json_reader.read, body)
            outputs = await self._service.batcher.submit(version, examples)
            fields = version.description.outputs
            answer = await convert(bytes_of(outputs), answer_body, fields, outputs, in_rows)
            headers = {"Content-Type": "application/json", "Model-Version": str(version.number)}
            return web.Response(body=answer, headers=headers)

        body = await _read_body(request, self._service.settings.max_request_bytes)
        return await self._service.on_live_version(attempt)

    def _status(self, path: re.Match[str]) -> web.Response:
        # Protobuf's JSON has 64-bit integers as strings.
        status = {
            "version": str(self._find(path).number),
            "state": "AVAILABLE",
            "status": {"error_code": "OK", "error_message": ""},
        }
        return web.json_response({"model_version_status": [status]})

    def _metadata(self, path: re.Match[str]) -> web.Response:
        version = self._find(path)
        signature = MessageToDict(
            signature_def(version.description),
            always_print_fields_with_no_presence=True,
            preserving_proto_field_name=True,
        )
        spec = {"name": path["name"], "signature_name": "", "version": str(version.number)}
        metadata = {"signature_def": {"signature_def": {SERVE: signature}}}
        return web.json_response({"model_spec": spec, "metadata": metadata})

    def _operations(self, request: web.BaseRequest) -> web.Response:
        service = self._service
        path = request.path if request.method in ("GET", "HEAD") else None
        if path in _METRICS_PATHS:
            text = prometheus_client.generate_latest(service.metrics.registry)
            return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4"})
        if path == "/ready" and service.is_stopping:
            raise Refusal(Fault.UNAVAILABLE, "The server is stopping.")
        if path == "/ready" and service.in_hand >= service.settings.max_queue:
            raise Refusal(Fault.UNAVAILABLE, "The queue is full.")
        if path in ("/health", "/ready"):
            return web.json_response({"status": "ok"})
        model = f"/v1/models/{service.settings.name}"
        raise Refusal(
            Fault.INVALID_ARGUMENT if request.path.startswith("/v1/") else Fault.NOT_FOUND,
            f"There is no route {request.method} {request.path[:200]}. POST to {model}:predict, "
            f"or GET {model}, {model}/metadata, /health, /ready or /metrics.",
        )


async def _read_body(request: web.BaseRequest, limit: int) -> bytes:
    stream, size, chunks = request.content, 0, []

    async def read() -> None:
        nonlocal size
        # A body in chunks or compressed shows its size only as it is read.
        while chunk := await stream.readany():
            _check_bytes(size := size + len(chunk), limit)
            chunks.append(chunk)

    _check_bytes(request.content_length or 0, limit)
    try:
        if stream.is_eof():
            await read()
        else:
            if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            await asyncio.wait_for(read(), BODY_SECONDS)
    except asyncio.TimeoutError:
        message = f"The body did not arrive within {BODY_SECONDS:g} seconds."
        raise Refusal(Fault.DEADLINE_EXCEEDED, message) from None
    except (web.RequestPayloadError, ConnectionError) as error:
        raise ValueError(f"The body cannot be read: {error}") from None
    return b"".join(chunks)


def _check_bytes(size: int, limit: int) -> None:
    if size > limit:
        raise Refusal(
            Fault.RESOURCE_EXHAUSTED,
            f"The body is larger than {limit:,} bytes. Split it, or raise --max-request-bytes.",
        )
