"""Opens the ports, serves until a signal comes, and then finishes the requests in hand."""

import asyncio
import contextlib
import signal
import socket
import time
from collections.abc import AsyncIterator

import grpc
from aiohttp import web

from keras_sharded_emb.server.refusals import log
from keras_sharded_emb.server.rest import RestRoutes
from keras_sharded_emb.server.rpc import RpcMethods
from keras_sharded_emb.server.service import ModelService
from keras_sharded_emb.server.settings import DRAIN_SECONDS, ServerSettings
from keras_sharded_emb.serving.following import FollowedExport

_BACKLOG = 1024
# Time for the requests that are already in a socket to be read.
_SETTLE_SECONDS = 0.1
# Time for the last answers to reach their clients.
_SENDING_SECONDS = 5


async def serve(followed: FollowedExport, settings: ServerSettings) -> None:
    stop = asyncio.Event()
    for ending in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(ending, stop.set)
    async with contextlib.AsyncExitStack() as stack:
        service = stack.enter_context(contextlib.closing(ModelService(followed, settings)))
        site, port = await stack.enter_async_context(_rest_site(service))
        places = [f"REST at http://{_address(settings.host, port)}/v1/models/{settings.name}"]
        if settings.grpc_port is not None:
            server, port = await _start_grpc(service, settings.grpc_port)
            places.append(f"gRPC at {_address(settings.host, port)}")
            # Stopping before the drain would cancel calls, and clients do not try those again.
            stack.push_async_callback(server.stop, _SENDING_SECONDS)
        stack.callback(asyncio.create_task(service.follow()).cancel)
        print(f"Serving {' and '.join(places)}", flush=True)

        await stop.wait()
        log.info("Stopping, with %d requests to finish.", service.in_hand)
        service.is_stopping = True
        await asyncio.gather(site.stop(), _drain(service))


async def _drain(service: ModelService) -> None:
    """aiohttp's own shutdown stops reading, which would strand a body that is on its way."""
    deadline = time.monotonic() + DRAIN_SECONDS
    await asyncio.sleep(_SETTLE_SECONDS)
    while service.in_hand and time.monotonic() < deadline:
        await asyncio.sleep(0.02)


@contextlib.asynccontextmanager
async def _rest_site(service: ModelService) -> AsyncIterator[tuple[web.SockSite, int]]:
    host, port = service.settings.host, service.settings.port
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise _port_error(host, port, "--port", error.strerror) from None
    server = web.Server(RestRoutes(service).handle, access_log=None)
    runner = web.ServerRunner(server, shutdown_timeout=_SENDING_SECONDS)
    await runner.setup()
    try:
        site = web.SockSite(runner, listener, backlog=_BACKLOG)
        await site.start()
        yield site, listener.getsockname()[1]
    finally:
        await runner.cleanup()


async def _start_grpc(service: ModelService, port: int) -> tuple[grpc.aio.Server, int]:
    settings = service.settings
    options = {
        "grpc.max_receive_message_length": min(settings.max_request_bytes, 2**31 - 1),
        # Otherwise a second server on this port would silently get a share of the requests.
        "grpc.so_reuseport": 0,
    }
    server = grpc.aio.server(handlers=RpcMethods(service).handlers(), options=[*options.items()])
    try:
        port = server.add_insecure_port(_address(settings.host, port))
    except RuntimeError:
        raise _port_error(settings.host, port, "--grpc-port", "gRPC cannot bind it") from None
    await server.start()
    return server, port


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _port_error(host: str, port: int, flag: str, cause: str | None) -> OSError:
    return OSError(
        f"Cannot listen on {_address(host, port)}: {cause}. Choose another --host or {flag}; "
        "port 0 takes any that is free."
    )
