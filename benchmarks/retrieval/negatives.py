"""A step that draws its negatives from a dynamic table, at two sizes of table.

python -m benchmarks.retrieval.negatives
"""

import argparse
import sys

import keras
import numpy as np

import keras_sharded_emb as kse
from benchmarks.harness.session import Verdict
from benchmarks.retrieval.speed import BATCH, WIDTH, timed
from benchmarks.storage.fitting import SCATTERING_PRIME, report

SMALL = 100_000
KEYS_PER_WRITE = 100_000
WARM_UP = 5


def zero_table(size: int) -> tuple[kse.DynamicEmbedding, np.ndarray]:
    """A table with `size` rows of zeros, and its keys."""
    table = kse.DynamicEmbedding(WIDTH)
    keys = np.arange(size) * SCATTERING_PRIME
    for part in np.array_split(keys, -(-size // KEYS_PER_WRITE)):
        table.write_rows(part, np.zeros((len(part), WIDTH), np.float32))
    return table, keys


def tied_model(table: kse.DynamicEmbedding, negatives: int) -> keras.Model:
    ids = keras.Input((2,), dtype="int64")
    queries = keras.layers.Dense(WIDTH)(table(ids[:, 0]))
    losses = kse.SoftmaxLoss(table, negatives=negatives)(queries, ids[:, 1])
    model = kse.distribute(keras.Model(ids, losses), coupling="refuse")
    model.compile(keras.optimizers.SGD(0.05), kse.PrecomputedLoss())
    return model


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keys", type=int, default=5_000_000, help="of the larger table")
    parser.add_argument("--negatives", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    kse.init()
    random = np.random.default_rng(kse.rank())
    contenders = []
    for size in (SMALL, options.keys):
        table, keys = zero_table(size)
        model = tied_model(table, options.negatives)
        # All logits are 0, so a draw that stands for the whole table gives this loss.
        loss = model.train_on_batch(random.choice(keys, (BATCH, 2)))
        if not np.isclose(loss, np.log(size), atol=2 / options.negatives):
            sys.exit(f"The first loss on {size:,} keys is {loss}.")
        contenders.append((model, keys))
    times = [
        [timed(model.train_on_batch, random.choice(keys, (BATCH, 2))) for model, keys in contenders]
        for _ in range(WARM_UP + options.steps)
    ]
    small, large = np.median(times[WARM_UP:], 0)
    claim = (
        f"A step with {options.negatives:,} negatives from {options.keys:,} keys "
        f"({1e3 * large:.1f} ms) over one from {SMALL:,} ({1e3 * small:.1f} ms)"
    )
    return report([Verdict(claim, float(large / small), at_most=1.5)])


if __name__ == "__main__":
    sys.exit(main())
