"""The CUDA core's host build against the processor's core, under the compiler's sanitizers."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.kernels.sanitizers import Sanitized, run

from keras_sharded_emb.kernels.cuda.build import CORE
from keras_sharded_emb.kernels.native.build import SOURCES

DRIVER = Path(__file__).parent / "cuda" / "driver.cc"
MEMORY = "address,undefined"
THREAD = "thread"
CHECKS = ("pool", "merge", "spread", "update", "non-finite", "fill", "index", "bad input")
CHECKS += ("route", "bad id", "launches")
# ThreadSanitizer is too slow for the first, and would need shadow memory for all of the second.
RUNS = [(x, check) for x in (MEMORY, THREAD) for check in CHECKS]
RUNS += [(MEMORY, "long bag"), (MEMORY, "far rows")]
# Each is a wrong index in one kernel: a check that must then fail, and what that must report.
MISTAKES = {
    "pool": ("pool.h", "bags.Begin(bag + 1);", "bags.Begin(bag + 2);", "AddressSanitizer"),
    "merge": (
        "merge.h",
        "return order[start + position];",
        "return order[position];",
        "sum_checks.h|Sanitizer|runtime error",
    ),
    "route": (
        "route.h",
        "ids.positions[index] = position;",
        "ids.positions[position] = index;",
        "route_checks.h",
    ),
    "index": (
        "index.h",
        "list[numbers[i]] = i;",
        "list[numbers[i]] = numbers[i];",
        "key_checks.h|Sanitizer",
    ),
}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The checks take most of the build, so they are compiled once and without a sanitizer."""
    folder = tmp_path_factory.mktemp("cuda")
    wrong = shutil.copytree(SOURCES.parent, folder / "sources") / CORE.relative_to(SOURCES.parent)
    for name, right, mistake, _ in MISTAKES.values():
        text = wrong.with_name(name).read_text()
        assert text.count(right) == 1
        wrong.with_name(name).write_text(text.replace(right, mistake))
    compilers = {x: Sanitized(x, folder) for x in (MEMORY, THREAD)}
    includes = ["-I", SOURCES.parent, "-I", SOURCES / "core"]
    with ThreadPoolExecutor(1) as pool:
        checks = pool.submit(compilers[MEMORY].plain_object, "checks", *includes, DRIVER)

        def build(name, sanitizers, core):
            # The core goes first, so that the linker keeps its copies of shared functions.
            return compilers[sanitizers].program(
                name, "-x", "c++", core, "-x", "none", checks.result()
            )

        builds = {MEMORY: (MEMORY, CORE), THREAD: (THREAD, CORE), "wrong": (MEMORY, wrong)}
        yield {name: pool.submit(build, name, *own) for name, own in builds.items()}


@pytest.mark.parametrize(("sanitizers", "check"), RUNS)
def test_the_host_build_has_the_processors_results(programs, sanitizers, check):
    result = run(*programs[sanitizers].result(), check)
    assert (result.returncode, result.stdout) == (0, f"{check} passed\n"), result.stderr


@pytest.mark.parametrize("check", MISTAKES)
def test_a_wrong_index_in_a_kernel_is_found(programs, check):
    result = run(*programs["wrong"].result(), check)
    assert result.returncode and re.search(MISTAKES[check][-1], result.stderr), result.stderr
    assert run(*programs["wrong"].result(), "fill").returncode == 0
