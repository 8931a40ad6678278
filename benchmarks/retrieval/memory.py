"""The memory that `TopK` and a full softmax need besides their table, at two sizes of table.

python -m benchmarks.retrieval.memory
"""

import concurrent.futures
import multiprocessing
import sys
from pathlib import Path

import numpy as np

import keras_sharded_emb as kse
from benchmarks.checkpoint import mebibytes
from benchmarks.harness.session import Verdict
from benchmarks.retrieval.speed import BATCH, QUERIES, WIDTH, our_step, search_of
from benchmarks.storage.fitting import report

# The smaller number of rows, and the copies of the table that are its rows and Adagrad's state.
SIZES = {"TopK": (1_000_000, 1), "A full softmax's step": (200_000, 2)}


def extra_mebibytes(name: str, rows: int) -> float:
    """The peak from before the table is made, less the table. It includes the trace."""
    random = np.random.default_rng(0)
    kse.ShardedEmbedding(1, 1)
    Path("/proc/self/clear_refs").write_text("5")
    before = mebibytes("VmRSS")
    batch: np.ndarray
    if name == "TopK":
        work = search_of(kse.ShardedEmbedding(rows, WIDTH), 100)
        batch = random.standard_normal((QUERIES, WIDTH), np.float32)
    else:
        work, batch = our_step(rows), random.integers(rows, size=(BATCH, 2))
    # As many blocks at either size, since each thread that has run one keeps its buffers.
    for _ in range(20 * SIZES[name][0] // rows):
        work(batch)
    return mebibytes("VmHWM") - before - SIZES[name][1] * rows * WIDTH * 4 / 2**20


def main() -> int:
    verdicts, context = [], multiprocessing.get_context("spawn")
    for name, (rows, copies) in SIZES.items():
        extras = []
        for count in (rows, 10 * rows):
            # A process for each, so that none reuses what another has freed.
            with concurrent.futures.ProcessPoolExecutor(1, context) as one:
                extras.append(one.submit(extra_mebibytes, name, count).result())
        claim = f"{name} takes {extras[0]:.0f} MiB, and {extras[1]:.0f} for {10 * rows:,} rows"
        growth = max(extras[1] - extras[0], 0) / (copies * 9 * rows * WIDTH * 4 / 2**20)
        verdicts.append(Verdict(f"{claim}; its growth over the table's", growth, None, 0.01))
    return report(verdicts)


if __name__ == "__main__":
    sys.exit(main())
