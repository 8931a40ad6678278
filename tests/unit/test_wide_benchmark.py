"""The wide benchmark leaves out no public name, and times nothing whose results differ."""

import numpy as np
import pytest

from benchmarks.wide.cases import all_cases
from benchmarks.wide.coverage import coverage_problems
from benchmarks.wide.timing import race


def test_every_public_name_has_a_case_or_a_reason():
    assert not coverage_problems(all_cases().values())


def test_a_name_or_a_command_without_a_case_is_reported():
    others = [case for case in all_cases().values() if not {"TopK", "copy"} & {*case.covers}]
    named = {problem.split()[0] for problem in coverage_problems(others)}
    assert named == {"TopK", "TopK.call", "copy"}


def test_results_that_differ_are_not_timed():
    with pytest.raises(AssertionError):
        race(lambda: {"rows": np.ones(3)}, lambda: {"rows": np.full(3, 1.001)})
