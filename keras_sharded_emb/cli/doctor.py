"""`doctor`: describes this installation, tries it on two ranks, and gives each problem's cure."""

import argparse
import platform
import shutil
import textwrap
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from keras_sharded_emb.cache import cache_folder
from keras_sharded_emb.cli import installed
from keras_sharded_emb.cli.errors import CommandError
from keras_sharded_emb.cli.horovod_build.toolchain import COMPILER_CURE
from keras_sharded_emb.cli.processes import version_line
from keras_sharded_emb.cli.trials import run_trial

_TOLERANCE = 1e-5
_INSTALL = "keras-sharded-emb install-horovod"


class Finding(NamedTuple):
    """One line of the report. A "note" limits what works, and a "problem" is something broken."""

    subject: str
    text: str
    level: Literal["ok", "note", "problem"] = "ok"
    cure: str = ""


def add_commands(subparsers: Any) -> None:
    summary = "check this installation, and say how to mend it"
    parser = subparsers.add_parser("doctor", help=summary, description=summary)
    parser.set_defaults(run=doctor)


def doctor(arguments: argparse.Namespace) -> int:
    problems = 0
    for finding in _examine():
        problems += finding.level == "problem"
        first, _, rest = f"{finding.text}\n{finding.cure}".strip().partition("\n")
        print(f"{finding.level:<8} {finding.subject:<18} {first}", flush=True)
        if rest:
            print(textwrap.indent(rest, " " * 28), flush=True)
    print(f"\nProblems found: {problems}." if problems else "\nNo problems found.")
    return 1 if problems else 0


def _examine() -> Iterator[Finding]:
    basics = [*_versions(), _cache()]
    yield from basics
    horovod = _horovod()
    yield horovod
    # Everything below would only fail for the same reason.
    if any(finding.level == "problem" for finding in basics):
        return
    try:
        environment = run_trial("environment", ranks=1)[0]
    except CommandError as error:
        cure = "Mend what it names, or install TensorFlow into a new environment."
        yield Finding("Start-up", f"TensorFlow or the kernels failed. {error}", "problem", cure)
        return
    yield _compiler(environment["compiler"])
    yield _kernels(environment)
    yield _devices(environment["gpus"])
    yield from _training(two_ranks=horovod.level == "ok", has_gpu=bool(environment["gpus"]))


def _versions() -> Iterator[Finding]:
    yield Finding("keras_sharded_emb", installed.version_of("keras_sharded_emb") or "a checkout")
    yield Finding("Python", f"{platform.python_version()} on {platform.platform()}")
    tensorflow = installed.tensorflow_versions()
    text = ", ".join(f"{name} {version}" for name, version in tensorflow.items())
    if not tensorflow:
        yield Finding("TensorFlow", "not installed", "problem", "Run `pip install tensorflow`.")
    elif len(set(tensorflow.values())) > 1:
        cure = "These overwrite each other's files. Uninstall all of them, then install one."
        yield Finding("TensorFlow", text, "problem", cure)
    else:
        yield Finding("TensorFlow", text)
    keras = installed.version_of("keras") or installed.version_of("keras-nightly")
    if keras is None or int(keras.partition(".")[0]) < 3:
        yield Finding("Keras", keras or "not installed", "problem", 'Run `pip install "keras>=3"`.')
    else:
        yield Finding("Keras", keras)
    yield Finding("NumPy", np.__version__)


def _cache() -> Finding:
    try:
        return Finding("Cache", str(cache_folder()))
    except OSError as error:
        return Finding("Cache", str(error), "problem")


def _horovod() -> Finding:
    problem = installed.horovod_problem()
    if problem is None:
        return Finding("Horovod", f"{installed.version_of('horovod')}, built for this TensorFlow")
    if installed.folder_of("horovod") is None:
        return Finding("Horovod", problem, "note", f"For more than one process, run `{_INSTALL}`.")
    return Finding("Horovod", problem, "problem", f"Run `{_INSTALL}` to build it again.")


def _compiler(path: str | None) -> Finding:
    if path is None:
        cure = f"The native kernels and Horovod need a C++ compiler. {COMPILER_CURE}"
        return Finding("Compiler", "none found", "note", cure)
    version = version_line(path)
    return Finding("Compiler", f"{path}: {version}" if version else path)


def _kernels(environment: dict[str, Any]) -> Finding:
    name = environment["kernels"]
    if name == "native" or environment["gpus"]:
        return Finding("Kernels", name)
    reasons = "\n".join(environment["kernel_warnings"])
    cure = reasons or "Unset KERAS_SHARDED_EMB_KERNELS to use the native ones."
    return Finding("Kernels", f"{name}, which are slower than the native ones", "note", cure)


def _devices(gpus: list[str]) -> Finding:
    if gpus or shutil.which("nvidia-smi") is None:
        return Finding("Devices", ", ".join(["CPU", *gpus]))
    return Finding(
        "Devices",
        "CPU only, though NVIDIA's driver is installed",
        "note",
        'For GPUs, install "tensorflow[and-cuda]" and check CUDA_VISIBLE_DEVICES.',
    )


def _training(*, two_ranks: bool, has_gpu: bool) -> Iterator[Finding]:
    kernels_cure = "Run again with KERAS_SHARDED_EMB_KERNELS=portable to rule out the kernels."
    try:
        alone = run_trial("training", ranks=1)[0]
    except CommandError as error:
        yield Finding("One process", f"Training failed. {error}", "problem", kernels_cure)
        return
    yield Finding("One process", "trains a small model")
    if not two_ranks:
        return
    try:
        ranks = run_trial("training", ranks=2)
    except CommandError as error:
        cure = f"Run `{_INSTALL} --force` to build Horovod again and try it by itself."
        yield Finding("Two ranks", f"Training failed. {error}", "problem", cure)
        return
    transports = ranks[0]["transports"]
    if has_gpu and "NCCL" not in transports:
        cure = f"Run `{_INSTALL} --nccl` to send data straight between GPUs."
        yield Finding("Transports", ", ".join(transports), "note", cure)
    else:
        yield Finding("Transports", ", ".join(transports))
    difference = np.abs(np.subtract([rank["weights"] for rank in ranks], alone["weights"])).max()
    text = f"weights differ from one process's by at most {difference:.1e}"
    if difference <= _TOLERANCE:
        yield Finding("Two ranks", text)
    else:
        cure = f"Do not train with this installation. Run `{_INSTALL} --force`. {kernels_cure}"
        yield Finding("Two ranks", f"{text}, where {_TOLERANCE:.0e} is allowed", "problem", cure)
