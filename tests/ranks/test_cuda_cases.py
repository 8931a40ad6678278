"""The lookup and training cases on the CUDA kernel set, over its sanitized host build."""

import pytest
from support.cases import Jobs, for_each_case
from support.kernels import cuda_host

MODULES = [
    "cuda_cases",
    "lookup_cases",
    "update_cases",
    "dynamic_cases",
    "equivalence_cases",
    "storage.half_cases",
    "catch_up.step_cases",
]


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    return Jobs(MODULES, request, tmp_path_factory, **cuda_host.variables())


@for_each_case(MODULES, setups=["cuda"])
def test_case(jobs, setup, name):
    jobs.result(setup, name)
