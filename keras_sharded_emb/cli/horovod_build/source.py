"""Fetches Horovod's last release, and adapts it to today's TensorFlow, Python and CUDA."""

import hashlib
import tarfile
from pathlib import Path
from typing import NamedTuple

from keras_sharded_emb.cli.errors import CommandError
from keras_sharded_emb.cli.processes import Steps, pip

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
INDEX_CURE = "Check that pip can reach your package index (see `pip config list`)."


class Patch(NamedTuple):
    path: str
    old: str
    new: str


PATCHES = (
    # The XLA ops need headers that TensorFlow's wheel does not ship. Nothing here uses them.
    Patch(
        "horovod/tensorflow/CMakeLists.txt",
        'list(APPEND TF_SOURCES "${PROJECT_SOURCE_DIR}/horovod/tensorflow/xla_mpi_ops.cc")',
        "",
    ),
    # Python 3.12 has no distutils, and horovodrun imports this file.
    Patch(
        "horovod/runner/js_run.py",
        "from distutils.spawn import find_executable",
        "from shutil import which as find_executable",
    ),
    # A template assigns to this member, which new compilers refuse even though it is never used.
    Patch(
        "third_party/flatbuffers/include/flatbuffers/stl_emulation.h",
        "const size_type count_;",
        "size_type count_;",
    ),
    # CMake runs first, outside pip, so the wheel takes the finished library as data.
    Patch(
        "setup.py",
        "packages=find_packages(),",
        "packages=find_packages(), package_data={'': ['mpi_lib*.so', 'metadata.json']},",
    ),
    # The rest matter only with CUDA. TensorFlow has moved its streams and dropped this accessor.
    Patch(
        "horovod/tensorflow/mpi_ops.cc",
        '#include "tensorflow/compiler/xla/stream_executor/stream.h"',
        '#include "xla/stream_executor/stream.h"\n'
        "GpuStreamHandle stream_executor::gpu::AsGpuStreamValue(Stream* stream) {\n"
        "  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);\n"
        "}",
    ),
    Patch(
        "horovod/common/ops/cuda/CMakeLists.txt",
        "set(CMAKE_CUDA_STANDARD 11)",
        "set(CMAKE_CUDA_STANDARD 17)",
    ),
)


def fetch(cache: Path, scratch: Path, steps: Steps) -> Path:
    """Returns the release's archive, downloading it unless the cache has a sound copy."""
    archive = cache / f"horovod-{VERSION}.tar.gz"
    if archive.exists() and _digest(archive) == SHA256:
        return archive
    archive.unlink(missing_ok=True)
    # pip runs setup.py to read the metadata, so pip must check the hash first.
    requirement = scratch / "requirement.txt"
    requirement.write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
    options = ["--no-deps", "--no-binary=horovod", "--use-pep517", "--require-hashes"]
    steps.run(
        f"Downloading Horovod {VERSION}",
        pip("download", *options, "--requirement", requirement, "--dest", cache),
        cure=INDEX_CURE,
    )
    if not archive.exists() or _digest(archive) != SHA256:
        raise CommandError(f"{archive} is not Horovod's release (sha256 {SHA256}). {INDEX_CURE}")
    return archive


def unpack(archive: Path, scratch: Path) -> Path:
    """Returns the folder of the patched source."""
    with tarfile.open(archive) as members:
        members.extraction_filter = getattr(tarfile, "data_filter", None)
        members.extractall(scratch)
    folder = scratch / f"horovod-{VERSION}"
    for patch in PATCHES:
        path = folder / patch.path
        text = path.read_text(encoding="utf-8")
        if text.count(patch.old) != 1:
            raise CommandError(f"{patch.path} in {archive} is not as Horovod {VERSION} has it.")
        path.write_text(text.replace(patch.old, patch.new), encoding="utf-8")
    return folder


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
