"""The steps of a dynamic table that fills to its capacity, and then evicts at every step.

    python -m benchmarks.storage.eviction

Half of each batch is new keys, and half is drawn from all earlier ones. The run is made twice, and
each step counts with the lesser of its two times: noise from the machine seldom hits both.
"""

import argparse
import gc
import sys
import time

import keras
import numpy as np
import tensorflow as tf

import keras_sharded_emb as kse
from benchmarks.harness.session import Verdict
from benchmarks.storage.fitting import SCATTERING_PRIME, model_of, report

WARM_UP = 5


def own_batches(options: argparse.Namespace) -> list[tf.Tensor]:
    """This rank's keys for each step. They are made beforehand, to keep that out of the times."""
    half = options.batch // 2
    random = np.random.default_rng(0)
    batches = []
    for step in range(options.capacity // half + options.steps):
        fresh = np.arange(step * half, (step + 1) * half)
        keys = np.stack([fresh, random.integers(fresh[-1], size=half)], 1) * SCATTERING_PRIME
        own = tf.constant(keys[kse.rank() :: kse.size()].reshape(-1, 1))
        batches.append(tf.strings.as_string(own) if options.key_dtype == "string" else own)
    return batches


def step_times(
    options: argparse.Namespace, batches: list[tf.Tensor]
) -> tuple[np.ndarray, np.ndarray]:
    """The seconds of the steps before the table is full, and of those after."""
    gc.collect()
    layer = kse.DynamicEmbedding(
        options.width,
        combiner="sum",
        key_dtype=options.key_dtype,
        capacity=options.capacity,
        eviction=options.eviction,
    )
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter())
    )
    labels = tf.ones(batches[0].shape)
    model = model_of(layer, 1, key_dtype=options.key_dtype)
    model.fit(((keys, labels) for keys in batches), verbose=0, callbacks=[clock])
    if layer.num_rows() != options.capacity:
        sys.exit(f"The table ends with {layer.num_rows():,} rows.")
    filling = len(batches) - options.steps
    return np.diff(ends[WARM_UP:filling]), np.diff(ends[filling - 1 :])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--capacity", type=int, default=10_000_000)
    parser.add_argument("--batch", type=int, default=8192, help="over all ranks")
    parser.add_argument("--steps", type=int, default=3000, help="once it is full")
    parser.add_argument("--eviction", choices=("age", "frequency"), default="age")
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--key-dtype", choices=("int64", "string"), default="int64")
    options = parser.parse_args()
    kse.init()
    batches = own_batches(options)
    runs_by_phase = zip(step_times(options, batches), step_times(options, batches), strict=True)
    verdicts = []
    medians = []
    for phase, runs in zip(("filling", "full"), runs_by_phase, strict=True):
        median = float(np.median(runs))
        slowest = float(np.min(runs, 0).max())
        claim = (
            f"While {phase}, the slowest step ({1e3 * slowest:.1f} ms; {1e3 * np.max(runs):.1f} ms "
            f"in either run) over the median ({1e3 * median:.2f} ms)"
        )
        verdicts.append(Verdict(claim, slowest / median, at_most=5))
        medians.append(median)
    claim = "The median step that evicts over the median one that fills"
    verdicts.append(Verdict(claim, medians[1] / medians[0], at_most=1.5))
    return report(verdicts)


if __name__ == "__main__":
    sys.exit(main())
