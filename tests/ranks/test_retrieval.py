"""Softmax losses and top-k: in one process, and on two and three uneven ranks."""

import pytest
from support.launch import EVERYTHING, Launch, case_names

MODULES = ["retrieval.loss_cases", "retrieval.search_cases"]
CASES = [name for module in MODULES for name in case_names(module)]
# Unless everything runs, these are left to one process and two ranks.
SLOW = ("case_a_model_predicts", "case_a_tied_sequence", "case_a_checkpoint", "case_a_step_that")
CHOSEN = {1: CASES, 2: CASES, 3: [x for x in CASES if EVERYTHING or not x.startswith(SLOW)]}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return [Launch(",".join(MODULES), n, tmp_path_factory.mktemp("job"), CHOSEN[n]) for n in CHOSEN]


@pytest.mark.parametrize("name", CASES)
def test_on_one_two_and_three_ranks(jobs, name):
    first, *others = (x for job in jobs if name in CHOSEN[job.ranks] for x in job.result(name))
    assert others == [first] * (5 if name in CHOSEN[3] else 2)
