"""Sharing values and errors between steps, on ranks that are threads."""

import numpy as np
import pytest
import tensorflow as tf
from support.threads import on_threads

import keras_sharded_emb as kse


def test_values_and_arrays_arrive_in_rank_order():
    def program(job):
        arrays = job.all_gather_array("a test", np.arange(job.rank))
        (first,) = job.broadcast_arrays("a test", [np.full(2, job.rank + 5)])
        values = job.all_gather_object("a test", {"é": job.rank})
        return values, [array.tolist() for array in arrays], first.tolist()

    expected = [{"é": rank} for rank in range(3)], [[], [0], [0, 1]], [5, 5]
    assert on_threads(3, program) == [expected] * 3


def test_one_ranks_failure_is_raised_on_all_and_the_job_goes_on():
    def program(job):
        try:
            with job.fail_on_all_ranks("a test"):
                if job.rank == 2:
                    raise FileNotFoundError("no data")
        except FileNotFoundError as error:
            return str(error), job.all_gather_result("a test", lambda: job.rank)

    told, ranks = "On rank 2: no data", [0, 1, 2]
    assert on_threads(3, program) == [(told, ranks), (told, ranks), ("no data", ranks)]


def test_ranks_in_different_calls_are_told():
    errors = on_threads(2, lambda job: job.all_gather_object(["kse.save", "model.fit"][job.rank]))
    assert all("Rank 0 is in kse.save, but rank 1 is in model.fit" in str(x) for x in errors)


def test_agree_names_the_first_difference_that_matters():
    def outcomes(*values):
        def objection(found):
            return None if found.other == "harmless" else "{} {} {} {}".format(*found)

        found = on_threads(
            len(values), lambda job: job.agree("a test", values[job.rank], objection)
        )
        return {(type(outcome), str(outcome)) for outcome in found}

    assert outcomes("a", None, "a") == outcomes("a", "harmless") == {(type(None), "None")}
    assert outcomes(None, "a", "harmless", "b", "c") == {(ValueError, "1 a 3 b")}


def test_a_vote_carries_a_message_for_each_rank():
    def program(job):
        messages = [memoryview(b"\n" * job.rank + bytes([other])) for other in range(job.size)]
        values, arrived = job.all_gather_and_send("a test", lambda: (-job.rank, messages))
        return values, list(map(bytes, arrived)), job.traffic()["collectives"]

    for rank, result in enumerate(on_threads(3, program)):
        assert result == ([0, -1, -2], [b"\n" * other + bytes([rank]) for other in range(3)], 1)


def test_integers_stay_exact_in_a_sum_with_floats():
    numbers = np.array([[2**61 + 1, -5, 4095], [2**24 + 1, 2, 4095], [-7, -(2**40), 1]])

    def program(job):
        return job.sum_over_ranks([tf.constant(0.5), tf.constant(numbers[job.rank])], "a test")

    for half, total in on_threads(3, program):
        assert half == 1.5 and total.numpy().tolist() == numbers.sum(0).tolist()


def test_a_process_that_has_run_alone_cannot_become_a_rank(monkeypatch):
    """As a scheduler's reused worker would."""
    kse.init()
    monkeypatch.setenv("HOROVOD_SIZE", "2")
    with pytest.raises(RuntimeError, match="already run alone"):
        kse.init()


def test_a_broadcast_keeps_the_bits_of_arrays_of_any_type_and_layout():
    def arrays_of(rank):
        matrix = np.arange(6.0).reshape(2, 3) + rank
        floats = np.array([-0.0, np.nan, rank], np.float32)
        return [np.array(rank == 0), matrix.T, np.zeros((0, 2)), floats, np.array(rank - 7)]

    for received in on_threads(2, lambda job: job.broadcast_arrays("a test", arrays_of(job.rank))):
        for found, expected in zip(received, arrays_of(0), strict=True):
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
            assert found.tobytes() == expected.tobytes()
