"""Following a run of examples/cluster/train.py, and checking its weights against NumPy's."""

import functools
import json
import runpy
import time
from pathlib import Path

import numpy as np
from cluster.nodes import EXAMPLES, NAMES, is_running, wait_until

import keras_sharded_emb as kse

TRAIN = EXAMPLES / "train.py"
FAILING = Path(__file__).with_name("failing_job.py")
# Enough that the job is still training when a test acts, a tenth or two of the way through.
STEPS, EVERY_STEPS = 1500, 70
# With so many steps between saves, only a signal can make one.
NEVER = 10**6
RESULT = r'\{"ranks".*\}'


def arguments(checkpoint, every_steps=EVERY_STEPS, steps=STEPS):
    return ["--checkpoint", checkpoint, "--steps", steps, "--every-steps", every_steps]


def training_ranks(log):
    """Waits until the first launch has done 100 steps. Returns the pid of each node's rank."""
    log.wait_for("Step 100:")
    pids = {node: int(pid) for pid, node in log.wait_for(r"is process (\d+) on (\w+)", 2)}
    assert sorted(pids) == list(NAMES), pids
    return pids


def seconds_until_gone(pids):
    started = time.monotonic()
    wait_until(lambda: not any(map(is_running, pids)), 90, lambda: f"some of {pids} still run")
    return time.monotonic() - started


def saved_steps(checkpoint):
    return sorted(int(path.name.removeprefix("step-")) for path in checkpoint.glob("step-*"))


def check_resumed(log, checkpoint, saved, ranks=2):
    """The job went on from the save of step `saved`, and ended as if it had never stopped."""
    (result,) = map(json.loads, log.wait_for(RESULT))
    assert 0 < saved < STEPS, saved
    assert result == {"ranks": ranks, "resumed_from": saved, "steps": STEPS}, (result, saved)
    model = _example()["build_model"]()
    first = _weights(model)
    kse.restore(model, checkpoint)
    table, kernel = _weights(model)
    expected_table, expected_kernel = _train_with_numpy(*first)
    np.testing.assert_allclose(table, expected_table, rtol=0, atol=2e-5)
    np.testing.assert_allclose(kernel, expected_kernel, rtol=0, atol=2e-5)
    # The comparison is fine enough to notice one batch lost at the restart.
    assert np.abs(table - _train_with_numpy(*first, without=saved)[0]).max() > 2e-4


@functools.cache
def _example():
    return runpy.run_path(str(TRAIN))


def _weights(model):
    table = model.get_layer("items").read_rows(np.arange(_example()["ROWS"]))
    return table.astype(np.float64), model.get_layer("score").kernel.numpy().astype(np.float64)


def _train_with_numpy(table, kernel, without=None):
    """Adagrad on the mean squared error, with Keras's defaults."""
    weights = [table.copy(), kernel.copy()]
    sums = [np.full_like(weight, 0.1) for weight in weights]
    for step, (ids, scores) in enumerate(zip(*_example()["generate_data"](STEPS), strict=True)):
        if step == without:
            continue
        rows = weights[0][ids]
        errors = 2 * (rows @ weights[1] - scores[:, None]) / len(ids)
        gradients = [np.zeros_like(table), rows.T @ errors]
        np.add.at(gradients[0], ids, errors @ weights[1].T)
        for weight, total, gradient in zip(weights, sums, gradients, strict=True):
            total += gradient**2
            weight -= _example()["RATE"] * gradient / np.sqrt(total + 1e-7)
    return weights
