"""The native kernels' core against naive references, under the compiler's sanitizers."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.kernels.sanitizers import Sanitized, run

from keras_sharded_emb.kernels.native.build import SOURCES

DRIVER = Path(__file__).parent / "native" / "driver.cc"
CHECKS = ("pool", "spread", "merge", "update", "route", "index", "mapping", "uniform", "catch_up")
CHECKS += ("exchange", "replicas", "ranking", "halves", "disk", "strings", "retrieval", "export")
CHECKS += ("interaction", "columns", "admission", "eviction")
# Each build, with a mistake that it must report.
BUILDS = {
    "thread": ("race", "data race"),
    "address,undefined": ("overrun", "heap-buffer-overflow"),
}


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    sources = ["-I", SOURCES / "core", DRIVER]
    with ThreadPoolExecutor() as pool:
        yield {x: pool.submit(Sanitized(x, folder).program, x, *sources) for x in BUILDS}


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
    core = list((SOURCES / "core").rglob("*.h"))
    text = "".join(path.read_text() for path in (*core, *DRIVER.parent.iterdir()))
    assert {path.name for path in core} <= set(re.findall(r'#include "(?:\w+/)?(.+)"', text))
