"""Runs most rank cases, in one launch for each number of ranks, and compares the launches."""

import pytest
import tensorflow as tf
from ranks.cases.keys import text_cases
from support.cases import Jobs, for_each_case
from support.launch import run_ranks
from support.marks import cases_in

RETRIEVAL = ["retrieval.loss_cases", "retrieval.search_cases"]
MODULES = [
    "lookup_cases",
    "update_cases",
    "dynamic_cases",
    "equivalence_cases",
    "global_cases",
    "keras_cases",
    "phase_cases",
    "state_cases",
    "daily.weights_cases",
    "single_cases",
    "training_cases",
    "optimizer_cases",
    "callback_cases",
    "storage.disk_cases",
    "storage.half_cases",
    "storage.table_cases",
    "model_cases",
    "horovod_cases",
    "step_cases",
    "fusion_cases",
    "stacked_cases",
    "keys.text_cases",
    "keys.file_cases",
    *RETRIEVAL,
    "export_cases",
]
SAVES_STRING_KEYS = "case_arbitrary_keys_agree_with_a_dict"


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    return Jobs(MODULES, request, tmp_path_factory)


@for_each_case(MODULES)
def test_case(jobs, setup, name, request):
    if name == "case_a_dropped_model_frees_its_table" and tf.__version__.startswith("2.18."):
        reason = "Its registry of gradients keeps each trace in which a Keras optimizer ran."
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    jobs.result(setup, name)


@pytest.mark.parametrize(
    "name",
    ["case_initial_values_ignore_the_sharding", "case_only_training_and_writing_create_rows"],
)
def test_initial_values_ignore_the_number_of_ranks(jobs, name):
    alone = jobs.result(1, name)[0]
    assert all(rows == alone for ranks in (2, 3) for rows in jobs.result(ranks, name))


def test_rounding_ignores_the_number_of_ranks(jobs):
    name = "case_rounding_has_the_same_bits_however_it_is_computed"
    assert jobs.result(2, name) == jobs.result(1, name) * 2


@pytest.mark.parametrize("case", cases_in(RETRIEVAL), ids=lambda case: case.name)
def test_retrieval_ignores_the_number_of_ranks(jobs, case):
    first, *others = (value for ranks in case.setups() for value in jobs.result(ranks, case.name))
    assert others == [first] * (sum(case.setups()) - 1)


def test_one_process_goes_on_from_the_string_keys_of_two_ranks(jobs, tmp_path):
    text_cases.go_on_from(jobs.folder(2, SAVES_STRING_KEYS), tmp_path)


@pytest.mark.slow
def test_three_ranks_go_on_from_the_string_keys_of_two(jobs, tmp_path):
    earlier = jobs.folder(2, SAVES_STRING_KEYS)
    outcome = run_ranks([text_cases.__file__, earlier, tmp_path], 3, tmp_path)
    assert outcome.returncode == 0, outcome.output[-6000:]
