"""Two hosts on one machine: network namespaces, joined by a veth pair and to nothing else."""

import contextlib
import json
import secrets
import shlex
import shutil
import subprocess
from dataclasses import dataclass

INTERFACE = "eth0"
ADDRESSES = ("10.77.0.1", "10.77.0.2")


class NoNamespacesError(Exception):
    pass


@dataclass
class Host:
    namespace: str
    address: str

    def command(self, *arguments):
        """Gloo listens where the host's name points, so the name is the address itself."""
        enter = [shutil.which("ip"), "netns", "exec", self.namespace, "unshare", "--uts"]
        named = ["sh", "-c", 'hostname "$0" && exec "$@"', self.address]
        return [*enter, *named, *map(str, arguments)]

    def bytes_sent(self, interface=INTERFACE):
        (link,) = json.loads(_ip("-n", self.namespace, "-s", "-j", "link", "show", interface))
        return link["stats64"]["tx"]["bytes"]

    def processes(self):
        return _ip("netns", "pids", self.namespace).split()

    def write_ssh(self, folder):
        """An `ssh` that reaches this host alone and, like the real one, passes no variables."""
        script = folder / "ssh"
        script.write_text(
            "#!/bin/sh\n"
            'while [ "$1" = -o ]; do shift 2; done\n'
            f'[ "$1" = {self.address} ] || exit 255\n'
            "shift\n"
            'while [ "$1" = -o ]; do shift 2; done\n'
            f'exec {shlex.join(self.command("env", "-i"))} PATH="$PATH" sh -c "$*"\n'
        )
        script.chmod(0o755)


@contextlib.contextmanager
def two_hosts():
    token = secrets.token_hex(4)
    hosts = [Host(f"kse-{token}-{place}", address) for place, address in enumerate(ADDRESSES)]
    with contextlib.ExitStack() as cleanup:
        try:
            for host in hosts:
                _ip("netns", "add", host.namespace)
                cleanup.callback(_ip, "netns", "delete", host.namespace)
            ends = [("name", INTERFACE, "netns", host.namespace) for host in hosts]
            _ip("link", "add", *ends[0], "type", "veth", "peer", *ends[1])
            for host in hosts:
                _ip("-n", host.namespace, "address", "add", f"{host.address}/30", "dev", INTERFACE)
                for interface in ("lo", INTERFACE):
                    _ip("-n", host.namespace, "link", "set", interface, "up")
        except (OSError, subprocess.CalledProcessError) as error:
            raise NoNamespacesError(getattr(error, "stderr", None) or str(error)) from error
        yield hosts


def _ip(*arguments):
    return subprocess.run(["ip", *arguments], capture_output=True, text=True, check=True).stdout
