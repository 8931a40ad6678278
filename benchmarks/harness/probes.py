"""Measures a TCP connection whose two ends are both in this process."""

import concurrent.futures
import socket
import statistics
import time

_ROUND_TRIPS = 100
_BLOCK_BYTES, _BLOCKS, _TRANSFERS = 2**20, 64, 5


def round_trip_milliseconds(near: socket.socket, far: socket.socket) -> float:
    milliseconds = []
    for _ in range(_ROUND_TRIPS):
        start = time.perf_counter()
        near.sendall(b"?")
        far.sendall(far.recv(1))
        near.recv(1)
        milliseconds.append((time.perf_counter() - start) * 1e3)
    return statistics.median(milliseconds)


def gigabits_per_second(near: socket.socket, far: socket.socket) -> float:
    """In one direction, and a median, since TCP's window is still growing in the first transfer."""
    rates = []
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        for _ in range(_TRANSFERS):
            start = time.perf_counter()
            sending = executor.submit(_send, near)
            _receive(far)
            sending.result()
            rates.append(8 * _BLOCK_BYTES * _BLOCKS / (time.perf_counter() - start) / 1e9)
    return statistics.median(rates)


def _send(end: socket.socket) -> None:
    block = bytes(_BLOCK_BYTES)
    for _ in range(_BLOCKS):
        end.sendall(block)


def _receive(end: socket.socket) -> None:
    block, missing = bytearray(_BLOCK_BYTES), _BLOCK_BYTES * _BLOCKS
    while missing:
        count = end.recv_into(block)
        if not count:
            raise ConnectionError("The connection closed during a transfer.")
        missing -= count
