"""The memory and cores that this process may use: the machine's, and its cgroups'.

Slurm, systemd and containers set a limit on a cgroup, and it binds all that are nested in it.
psutil and `os.cpu_count` see only the machine. This module does not import TensorFlow.
"""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

PROCESS = Path("/proc/self")
MACHINE = "machine"


class MemoryLimit(NamedTuple):
    """In bytes. All processes under this limit find one `group`, and `label` is for users."""

    group: str
    label: str
    total: int
    free: int


class CpuQuota(NamedTuple):
    group: str
    cores: float


def memory_limits() -> list[MemoryLimit]:
    """The machine's memory, and each cgroup's limit that is lower."""
    machine = psutil.virtual_memory()
    limits = [MemoryLimit(MACHINE, "the host", machine.total, machine.available)]
    for depth, (folder, is_top) in enumerate(_cgroups("memory")):
        # A cgroup may vanish, or be closed to us, and is then no reason to stop.
        with contextlib.suppress(OSError):
            if depth and _number(folder / "memory.use_hierarchy") == 0:
                continue
            total, used = _memory_of(folder, is_top)
            if total < machine.total:
                free = int(min(total, max(total - used, 0)))
                limits.append(MemoryLimit(_group(folder), f"the cgroup {folder}", int(total), free))
    return limits


def cpu_quotas() -> list[CpuQuota]:
    quotas = []
    for folder, _ in _cgroups("cpu"):
        words = _text(folder / "cpu.max").split() or [
            _text(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        # Without a quota, version 2 has "max" and version 1 has -1.
        with contextlib.suppress(OSError, ValueError, IndexError, ZeroDivisionError):
            if (cores := int(words[0]) / int(words[1])) > 0:
                quotas.append(CpuQuota(_group(folder), cores))
    return quotas


def allowed_cores() -> frozenset[int]:
    """Those that this process may run on. A cgroup's cpuset shows here too."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """How many threads this process can keep busy, if it shares nothing."""
    return max(1, int(min([len(allowed_cores()), *(quota.cores for quota in cpu_quotas())])))


def _memory_of(folder: Path, is_top: bool) -> tuple[float, float]:
    """A cgroup's limit, and the bytes in it that the kernel cannot take back."""
    stat = {
        name: int(value)
        for name, value in re.findall(r"^(\w+) (\d+)$", _text(folder / "memory.stat"), re.MULTILINE)
    }
    if (folder / "memory.limit_in_bytes").exists():
        total = _number(folder / "memory.limit_in_bytes")
        if is_top:
            # Version 1 also tells of the ancestors that a container cannot see.
            total = min(total, stat.get("hierarchical_memory_limit", total))
        usage, spare = "memory.usage_in_bytes", ["total_active_file", "total_inactive_file"]
    else:
        # Above memory.high nothing is killed, but the process all but stops.
        total = min(_number(folder / "memory.max"), _number(folder / "memory.high"))
        usage, spare = "memory.current", ["active_file", "inactive_file", "slab_reclaimable"]
    # The counters "file" and "cache" would include shared memory, which cannot be dropped.
    return total, _number(folder / usage, 0) - sum(stat.get(name, 0) for name in spare)


def _cgroups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The folder of this process's cgroup and then its ancestors', and whether each is the last."""
    paths = {
        name: PurePosixPath(path)
        for names, path in re.findall(
            r"^\d+:([^:]*):(.*)$", _text(PROCESS / "cgroup"), re.MULTILINE
        )
        for name in names.split(",")
    }
    # A controller that version 1 has is missing from version 2, whose line names none.
    is_first_version = controller in paths
    path = paths.get(controller if is_first_version else "")
    views = []
    for line in _text(PROCESS / "mountinfo").splitlines():
        mount, _, source = (part.split(" ") for part in line.partition(" - "))
        is_ours = source[0] == "cgroup2"
        if is_first_version:
            is_ours = source[0] == "cgroup" and controller in source[-1].split(",")
        if is_ours and path is not None:
            # A container may mount only its own part of the tree.
            root, point = map(_unescaped, mount[3:5])
            if path.is_relative_to(root) and ".." not in (below := path.relative_to(root)).parts:
                views.append([Path(point, part) for part in (below, *below.parents)])
    # A later mount may hide an earlier one.
    folders = max((view for view in views if os.path.isdir(view[0])), key=len, default=[])
    return ((folder, folder == folders[-1]) for folder in folders)


def _group(folder: Path) -> str:
    """Not its path, which differs between containers that share it and repeats in others."""
    status = folder.stat()
    return f"{status.st_dev:x}.{status.st_ino:x}"


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)


def _number(path: Path, default: float = math.inf) -> float:
    text = _text(path)
    return int(text) if text.isdecimal() else default


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
