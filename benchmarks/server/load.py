"""A load generator that leaves the processor to the server: ready-made bytes, over one thread."""

import json
import re
import selectors
import socket
import time
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

from benchmarks.server.processes import PREDICT

_LENGTH = re.compile(rb"Content-Length: (\d+)", re.IGNORECASE)


class Reply(NamedTuple):
    request: int
    sent: float
    received: float
    status: int
    body: bytes


def post(document: Any) -> bytes:
    body = json.dumps(document, separators=(",", ":")).encode()
    head = f"POST {PREDICT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


def replies(port: int, requests: Sequence[bytes], clients: int) -> Generator[Reply, None, None]:
    """Each client sends the next request as soon as it has an answer. It ends when closed."""
    selector, turn = selectors.DefaultSelector(), 0
    connections = [socket.create_connection(("127.0.0.1", port)) for _ in range(clients)]
    pending: dict[Any, tuple[int, float, bytearray]] = {}

    def send(connection: Any) -> None:
        nonlocal turn
        turn = (turn + 1) % len(requests)
        pending[connection] = turn, time.monotonic(), bytearray()
        connection.sendall(requests[turn])

    try:
        for connection in connections:
            selector.register(connection, selectors.EVENT_READ, connection)
            send(connection)
        while ready := selector.select(60):
            for key, _ in ready:
                request, sent, data = pending[key.data]
                data += (chunk := key.data.recv(1 << 16))
                if not chunk:
                    raise ConnectionError("The server closed a connection.")
                head, _, body = data.partition(b"\r\n\r\n")
                if (length := _LENGTH.search(head)) and body and len(body) == int(length[1]):
                    yield Reply(request, sent, time.monotonic(), int(head[9:12]), bytes(body))
                    send(key.data)
        raise TimeoutError("The server gave no answer for a minute.")
    finally:
        selector.close()
        for connection in connections:
            connection.close()
