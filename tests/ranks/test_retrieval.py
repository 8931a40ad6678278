"""Softmax losses and top-k: in one process, and on two and three uneven ranks."""

import concurrent.futures

import pytest
from support.launch import Launch, case_names

MODULES = ["retrieval.loss_cases", "retrieval.search_cases"]
CASES = [name for module in MODULES for name in case_names(module)]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folders = {ranks: tmp_path_factory.mktemp("job") for ranks in (1, 2, 3)}
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda n: Launch(",".join(MODULES), n, folders[n]), folders))


@pytest.mark.parametrize("name", CASES)
def test_on_one_two_and_three_ranks(jobs, name):
    first, *others = (result for job in jobs for result in job.result(name))
    assert others == [first] * 5
