"""Two named hosts with no route out, on which tests start daemons and jobs."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
from support.host_network import INTERFACE, two_hosts
from support.launch import environment
from support.paths import ROOT

from keras_sharded_emb.cache import cache_folder

# What scripts/install_cluster.sh has put there.
INSTALLED = Path(sys.prefix) / "cluster"
DEBIAN = INSTALLED / "debian"
EXAMPLES = ROOT / "examples" / "cluster"
NAMES = ("node1", "node2")
# `ip netns exec` gives each command mounts of its own, so the machine's files stay as they are.
ENTER = """set -e
hostname "$1"
for file in hosts passwd resolv.conf; do mount --bind "$2/etc/$file" "/etc/$file"; done
mount --bind "$2/$1" "$2/local"
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/sshd
shift 2
exec "$@"
"""


class Nodes:
    """`folder` is shared, but for `folder/local`, where each host sees a disk of its own."""

    def __init__(self, hosts, folder):
        self.hosts, self.folder = dict(zip(NAMES, hosts, strict=True)), folder
        self.local, self._started = folder / "local", []
        for name in ("etc", "bin", "home", "local", "logs", *NAMES):
            (folder / name).mkdir()
        names = "".join(f"{host.address} {name}\n" for name, host in self.hosts.items())
        (folder / "etc/hosts").write_text(f"127.0.0.1 localhost\n{names}")
        (folder / "etc/resolv.conf").write_text("")
        (folder / "etc/passwd").write_text(
            f"root:*:0:0::{folder}/home:/bin/bash\nsshd:*:65534:65534::/run/sshd:/bin/false\n"
        )
        self.variables = environment(
            HOME=str(folder / "home"),
            KERAS_SHARDED_EMB_CACHE=str(cache_folder()),
            OMPI_ALLOW_RUN_AS_ROOT="1",
            OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1",
            OMPI_MCA_pml="ob1",
            OMPI_MCA_btl="self,vader,tcp",
            OMPI_MCA_btl_tcp_if_include=INTERFACE,
            # The hosts share their cores, which Open MPI cannot know.
            OMPI_MCA_mpi_yield_when_idle="1",
        )
        for name in [name for name in self.variables if name.lower().endswith("_proxy")]:
            del self.variables[name]
        self.variables["PYTHONPATH"] += f"{os.pathsep}{EXAMPLES}"
        self.variables["PATH"] = f"{folder / 'bin'}{os.pathsep}{self.variables['PATH']}"

    def provide(self, name, program, *arguments):
        """Puts an unpacked program on the hosts' PATH, with its libraries."""
        libraries = [*DEBIAN.glob("usr/lib/*-linux-*"), *DEBIAN.glob("usr/lib/*/slurm-wlm")]
        path = shlex.quote(os.pathsep.join(map(str, libraries)))
        command = shlex.join(map(str, [DEBIAN / program, *arguments]))
        script = self.folder / "bin" / name
        script.write_text(f'#!/bin/sh\nLD_LIBRARY_PATH={path} exec {command} "$@"\n')
        script.chmod(0o755)

    def command(self, node, *arguments):
        enter = ["sh", "-c", ENTER, "sh", node, self.folder]
        return self.hosts[node].command(*enter, *arguments)

    def run(self, node, *arguments, check=True):
        done = subprocess.run(
            self.command(node, *arguments),
            env=self.variables,
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert not (check and done.returncode), f"{arguments}:\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    def start(self, node, *arguments):
        """Returns the process, with its output as `log`."""
        path = self.folder / "logs" / f"{len(self._started)}-{Path(arguments[0]).name}-{node}.log"
        with path.open("w") as output:
            process = subprocess.Popen(
                self.command(node, *arguments),
                env=self.variables,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        process.log = Log(path, lambda: process.poll() is None)
        self._started.append(process)
        return process

    def processes(self):
        """Only what was started here can be in these namespaces."""
        return {int(pid) for host in self.hosts.values() for pid in host.processes()}

    def kill(self, pid, number=signal.SIGKILL):
        assert pid in self.processes(), f"Process {pid} has ended already."
        os.kill(pid, number)

    def stop(self):
        while pids := self.processes():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.1)
        for process in self._started:
            process.wait()


class Log:
    def __init__(self, path, may_grow=lambda: True):
        self.path, self._may_grow = path, may_grow

    def __str__(self):
        return self.path.read_text(errors="replace") if self.path.exists() else ""

    def wait_for(self, pattern, count=1, seconds=300):
        """Returns all the matches, once there are `count`."""

        def matches():
            may_grow, found = self._may_grow(), re.findall(pattern, str(self))
            assert may_grow or len(found) >= count, f"It ended without {pattern!r}:\n{self}"
            return len(found) >= count and found

        return wait_until(matches, seconds, lambda: f"no {pattern!r} in {self.path}:\n{self}")


def wait_until(condition, seconds, problem):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, f"After {seconds} s: {problem()}"
        time.sleep(0.1)
    return result


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def two_nodes(folder):
    assert DEBIAN.exists(), "The programs are missing. Run these tests with `make test-cluster`."
    with two_hosts() as hosts:
        nodes = Nodes(hosts, folder)
        try:
            yield nodes
        finally:
            nodes.stop()
