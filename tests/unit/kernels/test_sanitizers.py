"""The native kernels' core against naive references, under the compiler's sanitizers."""

import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from keras_sharded_emb.kernels.native.build import FLAGS, SOURCES, find_compiler, processor_flags

DRIVER = Path(__file__).parent / "native" / "driver.cc"
CHECKS = ("pool", "spread", "merge", "update", "route", "index", "mapping", "uniform")
CHECKS += ("exchange", "replicas", "ranking", "halves", "disk", "texts", "retrieval", "export")
# Each build, with a mistake that it must report.
BUILDS = {
    "thread": ("race", "data race"),
    "address,undefined": ("overrun", "heap-buffer-overflow"),
}


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def fixed_addresses():
    """Older sanitizers crash under the wide address randomisation of newer kernels."""
    works = shutil.which("setarch") and run("setarch", "-R", "true").returncode == 0
    return ["setarch", "-R"] if works else []


def build(sanitizers, folder):
    """Returns the command that runs the driver."""
    program = folder / sanitizers
    # Without optimisation the build is quick, and no access is optimised away unchecked.
    command = [find_compiler(), *FLAGS, *processor_flags(), "-O0", "-g1"]
    command += [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-pthread", "-o", program]
    launch = [*fixed_addresses(), program]
    trial = run(*command, "-x", "c++", "-", input="int main() {}")
    trial = trial if trial.returncode else run(*launch)
    if trial.returncode:
        pytest.skip(f"-fsanitize={sanitizers} does not work here: {trial.stderr[-300:]}")
    built = run(*command, "-I", SOURCES / "core", DRIVER)
    assert built.returncode == 0, built.stderr
    return launch


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    if find_compiler() is None:
        pytest.skip("there is no C++ compiler")
    folder = tmp_path_factory.mktemp("native")
    with ThreadPoolExecutor() as pool:
        yield {sanitizers: pool.submit(build, sanitizers, folder) for sanitizers in BUILDS}


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("sanitizers", BUILDS)
def test_the_core_is_right_and_clean(builds, sanitizers, check):
    result = run(*builds[sanitizers].result(), check)
    assert (result.returncode, result.stdout) == (0, f"{check} passed\n"), result.stderr


@pytest.mark.parametrize("sanitizers", BUILDS)
def test_a_planted_mistake_is_reported(builds, sanitizers):
    mistake, report = BUILDS[sanitizers]
    result = run(*builds[sanitizers].result(), mistake)
    assert result.returncode != 0 and report in result.stderr


def test_the_driver_reaches_every_header():
    core = list((SOURCES / "core").glob("*.h"))
    text = "".join(path.read_text() for path in (*core, *DRIVER.parent.iterdir()))
    assert {path.name for path in core} <= set(re.findall(r'#include "(.+)"', text))
