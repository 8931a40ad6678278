"""Builds the op library for this TensorFlow and this processor, once."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from keras_sharded_emb.cache import cache_folder, exclusive

SOURCES = Path(__file__).parent
# Without contraction a sum has the same bits whichever vector instructions compute it.
FLAGS = ["-std=c++17", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]


class BuildError(RuntimeError):
    """The native kernels cannot be built here."""


def find_compiler() -> str | None:
    """The compiler that `CXX` names, or else the first usual one on the path."""
    chosen = os.environ.get("CXX")
    names = [chosen] if chosen else ["c++", "g++", "clang++"]
    return next(filter(None, map(shutil.which, names)), None)


def processor_flags() -> list[str]:
    if platform.machine() in ("x86_64", "AMD64"):
        return ["-march=native", "-mprefer-vector-width=512"]
    return ["-mcpu=native"]


def library_path() -> Path:
    """Returns the cached library, building it if need be. Ranks that start together take turns."""
    import tensorflow as tf

    identity = (tf.__version__, tf.__git_version__, tf.sysconfig.get_build_info())
    flags = tf.sysconfig.get_compile_flags(), tf.sysconfig.get_link_flags()
    return _built(f"kernels-{tf.__version__}", "library.cc", identity, *flags)


def serving_library_path() -> Path:
    """A `Predictor`'s few functions, which take seconds to build."""
    return _built("serving", "serving.cc", (), [], [])


def _built(stem: str, source: str, identity: object, *flags: list[str]) -> Path:
    digest = hashlib.sha256(repr((identity, _processor(), FLAGS)).encode())
    for path in sorted([*SOURCES.rglob("*.cc"), *SOURCES.rglob("*.h")]):
        digest.update(path.read_bytes())
    library = cache_folder() / f"{stem}-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        with exclusive(library.with_suffix(".lock")):
            if not library.exists():
                _compile(library, source, *flags)
    return library


def _compile(library: Path, source: str, compile_flags: list[str], link_flags: list[str]) -> None:
    compiler = find_compiler()
    if compiler is None:
        raise BuildError("no C++ compiler was found. Install g++ or clang++, or name one in CXX")
    print("keras_sharded_emb: building the native kernels, once...", file=sys.stderr, flush=True)
    partial = library.with_suffix(".partial")
    command = [compiler, *FLAGS, *processor_flags(), "-shared", "-fPIC", "-DNDEBUG", "-w"]
    command += [*compile_flags, str(SOURCES / source), "-o", str(partial), *link_flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        log = library.with_suffix(".log")
        log.write_text(" ".join(command) + "\n" + result.stderr)
        raise BuildError(f"{compiler} failed; its output is in {log}. It must support C++17")
    partial.replace(library)


def _processor() -> str:
    """The instruction sets, since hosts of different ages may share one home folder."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return f"{platform.machine()} {platform.processor()} {platform.node()}"
    return next((line for line in lines if line.startswith(("flags", "Features"))), platform.node())
