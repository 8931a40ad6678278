"""kse.export on two ranks."""

import pytest
from support.launch import Launch, case_names


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Launch("export_cases", 2, tmp_path_factory.mktemp("job"))


@pytest.mark.parametrize("name", case_names("export_cases"))
def test_case(job, name):
    job.result(name)
