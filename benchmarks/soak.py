"""Trains for 5,000 steps on two ranks, with batches whose shapes keep changing.

    python -m benchmarks.soak

It fails unless memory stays flat, the step is traced a bounded number of times, and the ranks end
with the same bits in everything that is replicated.
"""

import argparse
import hashlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

RANKS, ROWS, SMALL_ROWS, KEYS, WIDTH = 2, 20_011, 13, 500, 8
MOST_MEMORY_RATIO, MOST_TRACES = 1.02, 4


def batches(rank: int, steps: int) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
    """Each rank draws its own batch size (sometimes 0), padded length and bag lengths."""
    import tensorflow as tf

    random = np.random.default_rng(rank)
    for _ in range(steps):
        size = int(random.integers(0, 65))
        lengths = random.integers(0, 9, size)
        padded = random.integers(0, ROWS, (size, int(random.integers(1, 21))))
        inputs = {
            "ragged": tf.RaggedTensor.from_row_lengths(
                random.integers(0, ROWS, lengths.sum()), lengths
            ),
            "padded": np.where(random.random(padded.shape) < 0.3, -1, padded),
            "small": random.integers(0, SMALL_ROWS, size),
            "keys": random.integers(0, KEYS, size) << 40,
        }
        yield inputs, (inputs["small"] % 2).astype(np.float32)[:, None]


def build(traces: list[None]) -> tuple[Any, Any]:
    """The model, which adds to `traces` each time Python runs its step, and its collection."""
    import keras

    import keras_sharded_emb as kse

    class Counting(keras.Model):
        def train_step(self, data: Any) -> Any:
            traces.append(None)
            return super().train_step(data)

    items = kse.Table("items", ROWS, WIDTH, placement="rows")
    collection = kse.EmbeddingCollection(
        {
            "ragged": kse.Feature(items, combiner="mean"),
            "padded": kse.Feature(items, combiner="sum", padding_id=-1),
            "small": kse.Feature(kse.Table("small", SMALL_ROWS, WIDTH, placement="replicated")),
            "keys": kse.Feature(kse.Table("keys", None, WIDTH)),
        }
    )
    shapes = {"ragged": (None,), "padded": (None,), "small": (), "keys": ()}
    inputs = {
        name: keras.Input(shape, dtype="int64", ragged=name == "ragged", name=name)
        for name, shape in shapes.items()
    }
    joined = keras.layers.Concatenate()(list(collection(inputs).values()))
    hidden = keras.layers.Dense(16, activation="relu")(keras.layers.BatchNormalization()(joined))
    score = keras.layers.Dense(1, activation="sigmoid")(hidden)
    model = kse.distribute(Counting(inputs, score), coupling="refuse")
    model.compile(keras.optimizers.Adam(), "binary_crossentropy", metrics=["auc"])
    return model, collection


def soak(steps: int) -> bool:
    import horovod.tensorflow as horovod
    import keras
    import psutil

    import keras_sharded_emb as kse

    kse.init()
    # The ranks start apart, so equal replicas at the end are the library's doing.
    keras.utils.set_random_seed(kse.rank())
    traces: list[None] = []
    model, collection = build(traces)
    resident: dict[int, int] = {}
    # The first tenth is warm-up: tracing, the allocator's pools, the dynamic table's growth.
    warm, last = steps // 10, steps - 1

    def measure(step: int, logs: Any) -> None:
        if step in (warm, last):
            resident[step] = psutil.Process().memory_info().rss

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=measure)
    history = model.fit(batches(kse.rank(), steps), callbacks=[callback], verbose=0)

    dense = [
        weight for layer in model.layers if layer is not collection for weight in layer.weights
    ]
    replicas = [*dense, *model.optimizer.replicated_variables, *collection.tables["small"].shards]
    arrays = [np.asarray(replica.numpy()) for replica in replicas]
    digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()
    own = [resident[warm], resident[last], len(traces), *np.frombuffer(digest, np.int64)]
    ranks = horovod.allgather(np.array([own], np.int64)).numpy()

    claims = {
        f"Rank {rank}: memory went from {start / 2**20:.1f} MiB at step {warm:,} to "
        f"{end / 2**20:.1f} MiB, a ratio of {end / start:.4f} (at most {MOST_MEMORY_RATIO})": (
            end / start <= MOST_MEMORY_RATIO
        )
        for rank, (start, end) in enumerate(ranks[:, :2])
    }
    done, loss = int(model.optimizer.iterations), history.history["loss"][-1]
    counts, digests = ranks[:, 2], ranks[:, 3:]
    claims[f"Traces by rank: {counts.tolist()} (at most {MOST_TRACES})"] = (
        max(counts) <= MOST_TRACES
    )
    claims[f"{len(arrays)} replicated variables are bit-equal"] = (digests == digests[0]).all()
    claims[f"{done:,} steps left finite weights and a mean loss of {loss:.4f}"] = (
        done == steps and all(np.isfinite(array).all() for array in [*arrays, loss])
    )
    for claim, holds in claims.items() if kse.rank() == 0 else []:
        print("ok    " if holds else "FAILED", claim, flush=True)
    return all(claims.values()) or kse.rank() != 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    steps = parser.parse_args().steps
    if steps < 10:
        parser.error("--steps must be 10 or more")
    if "HOROVOD_SIZE" not in os.environ:
        launcher = [str(Path(sys.executable).with_name("horovodrun")), "-np", str(RANKS), "--gloo"]
        os.execv(launcher[0], [*launcher, sys.executable, __file__, "--steps", str(steps)])
    sys.exit(0 if soak(steps) else 1)


if __name__ == "__main__":
    main()
