"""The cases that need a stand-in for a GPU, which a process can only get when it starts."""

import pytest
from support.launch import Launch, case_names


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Launch("storage.gpu_cases", 1, tmp_path_factory.mktemp("job"))


@pytest.mark.parametrize("name", case_names("storage.gpu_cases"))
def test_case(job, name):
    job.result(name)
