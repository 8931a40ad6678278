"""String keys, vectors in files and frames: on two ranks, in one process, and then on three."""

import importlib

import pytest
from ranks.cases.keys import text_cases
from support.launch import Launch, case_names

MODULES = ["keys.text_cases", "keys.file_cases"]
GOING_ON = "case_another_job_goes_on_from_those_keys"
CASES = [(module, name) for module in MODULES for name in case_names(module) if name != GOING_ON]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Launch(",".join(MODULES), 2, tmp_path_factory.mktemp("job"), [x for _, x in CASES])


@pytest.mark.parametrize("name", [name for _, name in CASES])
def test_on_two_ranks(job, name):
    job.result(name)


@pytest.mark.parametrize("module, name", CASES)
def test_in_one_process(module, name, tmp_path):
    case = getattr(importlib.import_module(f"ranks.cases.{module}"), name)
    case(*[tmp_path][: case.__code__.co_argcount])


def test_one_process_goes_on_from_two_ranks(job, tmp_path, monkeypatch):
    monkeypatch.setenv("EARLIER_JOB", str(job.folder))
    text_cases.case_another_job_goes_on_from_those_keys(tmp_path)


def test_three_ranks_go_on_from_two(job, tmp_path):
    Launch(MODULES[0], 3, tmp_path, [GOING_ON], EARLIER_JOB=str(job.folder)).result(GOING_ON)
