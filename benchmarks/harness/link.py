"""Two hosts on one machine: network namespaces, joined by a link with a delay and by nothing else.

Many kernels lack `tc netem`, so link.cc makes the delay, which is then the same on all of them.
"""

import concurrent.futures
import contextlib
import ctypes
import dataclasses
import fcntl
import os
import secrets
import socket
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from benchmarks.harness import probes

DELAY_MILLISECONDS = 1
INTERFACE = "delayed0"

_NETWORK, _ADDRESSES = "10.78.0.0/30", ("10.78.0.1", "10.78.0.2")
# Each packet costs the forwarder three system calls, so they are as large as IP allows.
_MTU = 65_535
_ROUND_TRIP_TOLERANCE = 1.3
_PROBE_TIMEOUT_SECONDS = 10
# From Linux's sched.h and if_tun.h.
_CLONE_NEWNET = 0x40000000
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_IFF_TUN, _IFF_NO_PI, _IFF_VNET_HDR, _TUN_F_CSUM = 0x1, 0x1000, 0x4000, 0x1

_Result = TypeVar("_Result")


class NoLinkError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    def command(self, arguments: Sequence[str]) -> list[str]:
        """The command that runs `arguments` on this host."""
        enter = ["ip", "netns", "exec", self.namespace, "unshare", "--uts", "--ipc", "--mount"]
        # Gloo listens where the host's name points, so the name is the address itself. With a
        # /dev/shm of its own, a rank cannot take a short cut through shared memory.
        script = 'hostname "$0" && mount -t tmpfs tmpfs /dev/shm && exec "$@"'
        return [*enter, "sh", "-c", script, self.address, *arguments]

    def call(self, action: Callable[[], _Result]) -> _Result:
        """Runs `action` on this host. The sockets and threads that it makes stay there."""

        def enter_and_act() -> _Result:
            with open(f"/var/run/netns/{self.namespace}") as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), f"Cannot enter {self.namespace}")
            return action()

        # Only the calling thread changes its namespace.
        with concurrent.futures.ThreadPoolExecutor(1) as executor:
            return executor.submit(enter_and_act).result()


@dataclasses.dataclass(frozen=True)
class Link:
    hosts: Sequence[Host]
    round_trip_milliseconds: float
    gigabits_per_second: float

    def __str__(self) -> str:
        return (
            f"On the delayed link a round trip takes {self.round_trip_milliseconds:.2f} ms, and "
            f"one TCP stream carries {self.gigabits_per_second:.1f} Gbit/s."
        )


@contextlib.contextmanager
def open_link() -> Iterator[Link]:
    """Raises `NoLinkError` if the link cannot be made, or if its delay is off."""
    if os.geteuid() != 0:
        raise NoLinkError("Only root can make network namespaces.")
    token = secrets.token_hex(4)
    hosts = [Host(f"kse-benchmark-{token}-{place}", each) for place, each in enumerate(_ADDRESSES)]
    with contextlib.ExitStack() as cleanup:
        try:
            devices = [_set_up(host, cleanup) for host in hosts]
            _start_forwarder(devices, cleanup)
            link = _measure(hosts)
        except (OSError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "stderr", None) or str(error)
            raise NoLinkError(f"The namespaces cannot be joined: {reason.strip()}") from error
        round_trip, expected = link.round_trip_milliseconds, 2 * DELAY_MILLISECONDS
        if not expected <= round_trip <= expected * _ROUND_TRIP_TOLERANCE:
            raise NoLinkError(f"A round trip takes {round_trip:.2f} ms, and not about {expected}.")
        yield link


def _set_up(host: Host, cleanup: contextlib.ExitStack) -> int:
    """Makes the host, and returns the descriptor of its device."""
    _run("ip", "netns", "add", host.namespace)
    cleanup.callback(_run, "ip", "netns", "delete", host.namespace)
    device = host.call(lambda: os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK))
    cleanup.callback(os.close, device)
    flags = _IFF_TUN | _IFF_NO_PI | _IFF_VNET_HDR
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", INTERFACE.encode(), flags))
    # A network card computes the checksums, so the cores should not pay for them here.
    fcntl.ioctl(device, _TUNSETOFFLOAD, _TUN_F_CSUM)
    ip = ("ip", "-n", host.namespace)
    _run(*ip, "address", "add", f"{host.address}/30", "dev", INTERFACE)
    _run(*ip, "link", "set", INTERFACE, "mtu", str(_MTU), "up")
    _run(*ip, "link", "set", "lo", "up")
    # Linux's default, whatever this machine has chosen. BBR would pace a step's bursts.
    _run(*ip, "route", "replace", _NETWORK, "dev", INTERFACE, "congctl", "cubic")
    _run(*host.command(["true"]))
    return device


def _start_forwarder(devices: list[int], cleanup: contextlib.ExitStack) -> None:
    program = cleanup.enter_context(tempfile.TemporaryDirectory()) + "/link"
    source = str(Path(__file__).with_suffix(".cc"))
    _run(os.environ.get("CXX", "c++"), "-std=c++17", "-O2", source, "-o", program)
    command = [program, *map(str, devices), str(DELAY_MILLISECONDS * 1000)]
    forwarder = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=devices)
    cleanup.callback(forwarder.wait)
    cleanup.callback(forwarder.kill)
    # The ranks keep every core busy, and waiting for one would lengthen the delay.
    os.sched_setscheduler(forwarder.pid, os.SCHED_FIFO, os.sched_param(1))


def _measure(hosts: Sequence[Host]) -> Link:
    with hosts[1].call(lambda: socket.create_server((hosts[1].address, 0))) as listener:
        address = listener.getsockname()
        near = hosts[0].call(lambda: socket.create_connection(address, _PROBE_TIMEOUT_SECONDS))
        with near, listener.accept()[0] as far:
            far.settimeout(_PROBE_TIMEOUT_SECONDS)
            round_trip = probes.round_trip_milliseconds(near, far)
            return Link(hosts, round_trip, probes.gigabits_per_second(near, far))


def _run(*command: str) -> None:
    subprocess.run(command, capture_output=True, text=True, check=True)
