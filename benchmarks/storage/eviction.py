"""The slowest step of a dynamic table that fills to its capacity, and then evicts at every step.

    python -m benchmarks.storage.eviction

Half of each batch is new keys, and half is drawn from all earlier ones. The run is made twice, and
each step counts with the lesser of its two times: noise from the machine seldom hits both.
"""

import argparse
import gc
import sys
import time
from collections.abc import Iterator

import keras
import numpy as np

import keras_sharded_emb as kse
from benchmarks.harness.session import Verdict
from benchmarks.storage.fitting import SCATTERING_PRIME, model_of, report

WARM_UP = 5


def step_times(options: argparse.Namespace) -> tuple[np.ndarray, np.ndarray]:
    """The seconds of the steps before the table is full, and of those after."""
    gc.collect()
    half, random = options.batch // 2, np.random.default_rng(0)
    filling = options.capacity // half

    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for step in range(filling + options.steps):
            fresh = np.arange(step * half, (step + 1) * half)
            keys = np.stack([fresh, random.integers(fresh[-1], size=half)], 1) * SCATTERING_PRIME
            own = keys[kse.rank() :: kse.size()].reshape(-1, 1)
            yield own, np.ones((len(own), 1), np.float32)

    layer = kse.DynamicEmbedding(
        16, combiner="sum", capacity=options.capacity, eviction=options.eviction
    )
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter())
    )
    model_of(layer, 1).fit(batches(), verbose=0, callbacks=[clock])
    if layer.num_rows() != options.capacity:
        sys.exit(f"The table ends with {layer.num_rows():,} rows.")
    return np.diff(ends[WARM_UP:filling]), np.diff(ends[filling - 1 :])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--capacity", type=int, default=10_000_000)
    parser.add_argument("--batch", type=int, default=8192, help="over all ranks")
    parser.add_argument("--steps", type=int, default=3000, help="once it is full")
    parser.add_argument("--eviction", choices=("age", "frequency"), default="age")
    options = parser.parse_args()
    kse.init()
    verdicts = []
    for phase, *runs in zip(
        ("filling", "full"), step_times(options), step_times(options), strict=True
    ):
        median, slowest = np.median(runs), np.min(runs, 0).max()
        claim = (
            f"While {phase}, the slowest step ({1e3 * slowest:.1f} ms; {1e3 * np.max(runs):.1f} ms "
            f"in either run) over the median ({1e3 * median:.1f} ms)"
        )
        verdicts.append(Verdict(claim, float(slowest / median), at_most=5))
    return report(verdicts)


if __name__ == "__main__":
    sys.exit(main())
