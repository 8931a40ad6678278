"""Folders that imitate /proc/self and the cgroup file systems."""

import types

import psutil

from keras_sharded_emb.distributed import limits

GIB = 1 << 30
# What version 1 shows where no limit is set.
UNLIMITED = 9223372036854771712


class FakeCgroups:
    """A machine with 512 GiB and 128 cores. Version 1 has an idle version 2 beside it."""

    def __init__(self, folder, monkeypatch, version=2, root="/"):
        self.version, self.root, self._monkeypatch = version, root, monkeypatch
        self.process, self.top = folder / "proc", folder / "cgroup fs"
        self.process.mkdir()
        top = str(self.top).replace(" ", r"\040")
        mounts = [f"{root} {top} rw shared:9 - cgroup2 cgroup2 rw,nsdelegate"]
        if version == 1:
            mounts = [
                f"{root} {top}/{names} rw - cgroup cgroup rw,{names}"
                for names in ("cpuset", "cpu,cpuacct", "memory")
            ] + [f"/ {top}/unified rw - cgroup2 cgroup2 rw"]
        lines = [f"30 20 0:25 {mount}\n" for mount in ["/ / rw - ext4 /dev/sda1 rw", *mounts]]
        (self.process / "mountinfo").write_text("".join(lines))
        machine = types.SimpleNamespace(total=512 * GIB, available=500 * GIB)
        monkeypatch.setattr(limits, "PROCESS", self.process)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
        monkeypatch.setattr("os.cpu_count", lambda: 128)
        self.bind(range(128))

    def bind(self, cores):
        self._monkeypatch.setattr("os.sched_getaffinity", lambda _: set(cores))

    def enter(self, path):
        first = f"4:memory:{path}\n3:cpuset:/\n2:cpu,cpuacct:{path}\n0::/\n"
        (self.process / "cgroup").write_text(first if self.version == 1 else f"0::{path}\n")
        for controller in ("memory", "cpu,cpuacct"):
            self.write(controller, path, {})

    def limit_memory(self, path, limit, used=0, cache=0, shared=0):
        """`used` is the processes' own, beside the page cache and the shared memory."""
        usage, lists = used + cache + shared, {"active": cache // 4, "inactive": cache * 3 // 4}
        if self.version == 1:
            files = {"memory.limit_in_bytes": limit or UNLIMITED, "memory.usage_in_bytes": usage}
            stat = f"active_file 0\ninactive_file 0\ntotal_cache {cache + shared}\n"
            stat += "".join(f"total_{name}_file {size}\n" for name, size in lists.items())
        else:
            files = {"memory.max": limit or "max", "memory.high": "max", "memory.current": usage}
            stat = f"anon {used}\nfile {cache + shared}\nshmem {shared}\n"
            stat += "".join(f"{name}_file {size}\n" for name, size in lists.items())
        self.write("memory", path, {**files, "memory.stat": stat})

    def limit_cpu(self, path, cores):
        quota = cores and int(cores * 50_000)
        first = {"cpu.cfs_quota_us": quota or -1, "cpu.cfs_period_us": 50_000}
        second = {"cpu.max": f"{quota or 'max'} 50000"}
        self.write("cpu,cpuacct", path, first if self.version == 1 else second)

    def write(self, controller, path, files):
        mount = self.top / controller if self.version == 1 else self.top
        folder = mount / path.removeprefix(self.root).lstrip("/")
        folder.mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (folder / name).write_text(f"{value}\n")
