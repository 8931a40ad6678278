"""Runs the benchmarks behind docs/performance.md, one after another, and rewrites its tables.

It takes about 25 minutes on 2 cores, and needs 22 GiB of memory, 20 GB of disk, `fio`, and root
for the delayed link.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.figures import tables
from benchmarks.harness.environments import REPOSITORY

PAGE = REPOSITORY / "docs" / "performance.md"
OUT = REPOSITORY / "build" / "figures"

# The arguments of Python for each benchmark. These write NAME.json into the folder of `--out`.
WRITING = {
    "compare": "-m benchmarks.compare",
    "adam": "-m benchmarks.adam",
    "ranks": "-m benchmarks.ranks --cases dlrm ordinary many-features",
    "coupling": "-m benchmarks.coupling --models deepfm centred-deepfm",
    "reader": "-m benchmarks.reader --only ranks --rounds 3",
    "reader_files": "-m benchmarks.readers.files --only usual criteo",
    "serving": "-m benchmarks.serving --rounds 1",
    "server_batching": "-m benchmarks.server.batching",
}
# These end their output with a line of JSON.
PRINTING = {
    "checkpoint": "-m benchmarks.checkpoint --folder build",
    "daily": "-m horovod.runner.launch -np 2 --gloo python -m benchmarks.daily --folder build",
    "disk": "-m benchmarks.storage.speed --folder build",
    "retrieval": "-m benchmarks.retrieval.speed",
}


def measure(name: str, path: Path) -> None:
    """Runs a benchmark, which leaves its results at `path`."""
    if name in WRITING:
        command = [sys.executable, *WRITING[name].split(), "--out", str(OUT)]
        subprocess.run(command, cwd=REPOSITORY, check=True)
        return
    # The exit status is 1 after a missed target too, so only a missing line means a failure.
    command = [sys.executable, *PRINTING[name].split()]
    output = subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True).stdout
    print(output, end="", flush=True)
    last_line = output.rstrip().rpartition("\n")[2].removeprefix("[0]<stdout>:")
    if not last_line.startswith("{"):
        sys.exit(f"The benchmark {name} failed. Mend it, and go on with --resume.")
    path.write_text(last_line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resume", action="store_true", help="keep the results of the last run")
    flags = parser.parse_args()
    OUT.mkdir(parents=True, exist_ok=True)
    paths = {name: OUT / f"{name}.json" for name in (*WRITING, *PRINTING)}
    if not flags.resume:
        for path in paths.values():
            path.unlink(missing_ok=True)
    results: dict[str, Any] = {}
    for name, path in paths.items():
        if not path.exists():
            measure(name, path)
        results[name] = json.loads(path.read_text())
    PAGE.write_text(tables.filled(PAGE.read_text(), results))


if __name__ == "__main__":
    main()
