"""Finds the public names and commands that have neither a case nor a reason to have none."""

import re
import subprocess
import sys
from collections.abc import Iterable

from benchmarks.harness.environments import REPOSITORY
from benchmarks.wide.cases import Case

COMMAND = (sys.executable, "-m", "keras_sharded_emb")

NOT_TIMED = {
    "rank": "It returns a stored number.",
    "size": "It returns a stored number.",
    "traffic": "It returns two counters.",
    "active_kernels": "It returns a stored name.",
    "ShardedEmbedding.num_rows": "It returns input_dim.",
    "ShardedEmbedding.delete_rows": "A fixed table refuses it.",
    "install-horovod": "It runs once, and its time is that of the download and the compiler.",
    "doctor": "It runs once, to check an installation, and nothing else does its job.",
}


def public_names() -> set[str]:
    """Returns the names in tests/public_api.txt, and the commands that `--help` lists."""
    signatures = (REPOSITORY / "tests" / "public_api.txt").read_text()
    usage = subprocess.check_output([*COMMAND, "--help"], cwd=REPOSITORY, text=True)
    return {
        *re.findall(r"^[\w.]+", signatures, re.MULTILINE),
        *re.findall(r"^ {4}([a-z-]+)", usage, re.MULTILINE),
    }


def coverage_problems(cases: Iterable[Case]) -> list[str]:
    public = public_names()
    covered = {name for case in cases for name in case.covers} | NOT_TIMED.keys()
    return [
        *(f"{name} has no case. Add one, or a reason to NOT_TIMED." for name in public - covered),
        *(f"{name} is no public name. Delete its case or its reason." for name in covered - public),
    ]
