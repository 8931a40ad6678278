"""Runs the core's cases on one, two and three real ranks, in one launch for each."""

import functools

import pytest
from launch import Launch, case_names

EVERYWHERE = ["lookup_cases", "dynamic_cases", "equivalence_cases"]
MODULES = {
    1: [*EVERYWHERE, "docs_cases", "single_cases"],
    2: [*EVERYWHERE, "training_cases"],
    3: EVERYWHERE,
}
CASES = [
    (ranks, name)
    for ranks, modules in MODULES.items()
    for module in modules
    for name in case_names(module)
]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    @functools.cache
    def launch(ranks):
        folder = tmp_path_factory.mktemp(f"ranks_{ranks}")
        return Launch(",".join(MODULES[ranks]), ranks, folder, deadline=1500)

    return launch


@pytest.mark.parametrize(("ranks", "name"), CASES)
def test_case(job, ranks, name):
    job(ranks).result(name)


@pytest.mark.parametrize(
    "name",
    ["case_initial_values_ignore_the_sharding", "case_only_training_and_writing_create_rows"],
)
def test_initial_values_ignore_the_number_of_ranks(job, name):
    alone = job(1).result(name)[0]
    assert all(rows == alone for ranks in (2, 3) for rows in job(ranks).result(name))
