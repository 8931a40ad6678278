"""The job behind `freshness`: every rank trains on a new key in each step, and notes when."""

import itertools
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_sharded_emb as kse
from benchmarks.server.freshness import new_key

BATCH, USUAL_KEYS = 256, 100_000


def main(folder: Path, store: str | None) -> None:
    kse.init()
    keys = keras.Input((), dtype="int64", name="key")
    row = kse.DynamicEmbedding(16, name="keys")(keys)
    score = keras.layers.Dense(1)(keras.layers.Dense(32, "relu")(row))
    model = kse.distribute(keras.Model(keys, {"score": score, "row": row}))
    model.compile(keras.optimizers.Adagrad(0.1), {"score": "mse"})

    def batches() -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        random = np.random.default_rng(kse.rank())
        for step in itertools.count():
            batch = random.integers(USUAL_KEYS, size=BATCH)
            batch[0] = new_key(step, kse.rank())
            yield batch, {"score": np.ones((BATCH, 1), np.float32)}

    specs = tf.TensorSpec([None], tf.int64), {"score": tf.TensorSpec([None, 1])}
    with open(folder / f"steps{kse.rank()}", "w", buffering=1) as steps:
        clock = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda step, logs: print(step, time.monotonic(), file=steps)
        )
        model.fit(
            tf.data.Dataset.from_generator(batches, output_signature=specs),
            callbacks=[clock, kse.Publisher(folder / "serving", every_seconds=1, store=store)],
            shuffle=False,
            verbose=0,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else None)
