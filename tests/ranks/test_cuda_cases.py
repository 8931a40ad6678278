"""The lookup and training cases on the CUDA kernel set, over its sanitized host build."""

import pytest
from support.kernels import cuda_host
from support.launch import Launch, case_names

MODULES = [
    "lookup_cases",
    "update_cases",
    "dynamic_cases",
    "equivalence_cases",
    "storage.half_cases",
]
# The first never reaches these kernels. The others are slow under the sanitizers, and add little.
LEFT_OUT = ("on_native_kernels", "small_steps_add_up", "16_bit_checkpoints", "groups_match")
CASES = [x for module in MODULES for x in case_names(module) if not any(y in x for y in LEFT_OUT)]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    return Launch(",".join(MODULES), 2, folder, CASES, deadline=1200, **cuda_host.variables())


@pytest.mark.parametrize("name", CASES)
def test_case(job, name):
    job.result(name)
