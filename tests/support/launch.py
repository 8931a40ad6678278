"""Running test cases on real ranks, many to a launch, with a deadline and a log for each rank.

A module in `tests/ranks/cases` has functions named `case_*`. `Launch(module, ranks)` runs them
all in one job, and `result(name)` gives what each rank's call returned, or its traceback:

    @pytest.fixture(scope="module")
    def job(tmp_path_factory):
        return Launch("lookup_cases", 2, tmp_path_factory.mktemp("job"))

    @pytest.mark.parametrize("name", case_names("lookup_cases"))
    def test_case(job, name):
        job.result(name)

A case takes no arguments, or `folder`: a path that the ranks share. It returns JSON or nothing.
To run some by hand:

    PYTHONPATH=tests horovodrun -np 2 python -m support.launch MODULE FOLDER [CASE ...]
"""

import ast
import contextlib
import importlib
import inspect
import json
import os
import subprocess
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import psutil
from support.paths import TESTS

CASES = TESTS / "ranks" / "cases"
PROGRAMS = Path(sys.executable).parent
# `make test-all`: slow cases are repeated on more numbers of ranks, and examples read real data.
EVERYTHING = os.environ.get("TESTS") == "all"


@dataclass
class Outcome:
    """`output` is the launcher's own, with all ranks in it. `survivors` outlived the launcher."""

    returncode: int
    output: str
    logs: list[str]
    survivors: list[int]
    ended: float


def environment(**extra):
    paths = [str(TESTS.parent), str(TESTS), str(TESTS.parent / "examples")]
    return {
        **os.environ,
        "PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(paths),
        "TF_CPP_MIN_LOG_LEVEL": "2",
        **extra,
    }


def run_ranks(arguments, ranks, folder, deadline=600, launcher=("--gloo",), **variables):
    """Runs `python *arguments`, under horovodrun unless there is one rank."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, *map(str, arguments)]
    if ranks > 1:
        options = ["-np", str(ranks), *launcher, "--output-filename", str(folder / "logs")]
        command = [str(PROGRAMS / "horovodrun"), *options, *command]
    outcome = run_watched(command, folder / "output.log", deadline, environment(**variables))
    for rank in sorted(folder.glob("logs/**/rank.*")):
        outcome.logs.append("".join(log.read_text(errors="replace") for log in rank.iterdir()))
    outcome.logs = outcome.logs or [outcome.output]
    return outcome


def run_watched(command, log, deadline, variables):
    """Runs a command, noting its descendants so that none can be left behind."""
    family = set()
    with open(log, "w") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=variables
        )
        end = time.monotonic() + deadline
        while process.poll() is None and time.monotonic() < end:
            with contextlib.suppress(psutil.Error):
                family.update(psutil.Process(process.pid).children(recursive=True))
            time.sleep(0.5)
    ended, late = time.time(), process.poll() is None
    process.kill()
    process.wait()
    grace = time.monotonic() + (0 if late else 8)
    while any(map(_is_alive, family)) and time.monotonic() < grace:
        time.sleep(0.1)
    survivors = list(filter(_is_alive, family))
    for survivor in survivors:
        with contextlib.suppress(psutil.Error):
            survivor.kill()
    text = Path(log).read_text(errors="replace")
    assert not late, f"Not done after {deadline} s; see {log}:\n{text[-6000:]}"
    return Outcome(process.returncode, text, [], [survivor.pid for survivor in survivors], ended)


def _is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def case_names(module):
    """Read from the source, so that collecting tests imports nothing."""
    tree = ast.parse((CASES / f"{module.replace('.', '/')}.py").read_text())
    functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    return [name for name in functions if name.startswith("case_")]


class Launch:
    """`modules` is a name, or several joined by commas."""

    def __init__(self, modules, ranks, folder, cases=(), **options):
        self.ranks, self.folder = ranks, Path(folder)
        self.outcome = run_ranks([__file__, modules, folder, *cases], ranks, folder, **options)

    def result(self, name):
        reports = []
        for rank in range(self.ranks):
            path = self.folder / f"{name}.{rank}.json"
            reports.append(json.loads(path.read_text()) if path.exists() else None)
        for rank, report in enumerate(reports):
            if report and "error" in report:
                raise AssertionError(f"{name} failed on rank {rank}:\n{report['error']}")
        assert None not in reports, f"{name} did not finish:\n{self.outcome.output[-6000:]}"
        return [report["value"] for report in reports]


def _run_cases(modules, folder, chosen):
    import keras
    import tensorflow as tf

    import keras_sharded_emb as kse
    from keras_sharded_emb.distributed.job import current_job

    if os.environ.get(
        "KERAS_SHARDED_EMB_KERNELS"
    ) == "cuda" and not tf.config.list_physical_devices("GPU"):
        importlib.import_module("support.kernels.cuda_host").install()
    kse.init(timeout=float(os.environ.get("KERAS_SHARDED_EMB_TIMEOUT", 240)))
    for module in modules.split(","):
        for name in case_names(module):
            if chosen and name not in chosen:
                continue
            case = getattr(importlib.import_module(f"ranks.cases.{module}"), name)
            started = time.monotonic()
            arguments = [folder / name] if inspect.signature(case).parameters else []
            for path in arguments:
                path.mkdir(parents=True, exist_ok=True)
            keras.utils.set_random_seed(0)
            try:
                report = {"value": case(*arguments)}
            except BaseException:
                report = {"error": traceback.format_exc()}
                print(report["error"], file=sys.stderr)
            keras.mixed_precision.set_global_policy("float32")
            (folder / f"{name}.{kse.rank()}.json").write_text(json.dumps(report))
            if kse.rank() == 0:
                verdict = "FAILED" if "error" in report else "ok"
                print(f"{name}: {verdict} in {time.monotonic() - started:.1f} s", flush=True)
            # If a failure has left the ranks out of step, the job ends here.
            current_job().all_gather_object(f"the end of {name}")


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir(parents=True, exist_ok=True)
    _run_cases(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
