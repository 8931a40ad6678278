"""The job that runs across two hosts: `python host_job.py FOLDER`."""

import sys
from pathlib import Path

import numpy as np
import psutil

# Wide rows, so that they far outweigh the chatter of Horovod's idle thread.
ROWS, WIDTH, STEPS, BATCH_SIZE, RATE = 4001, 1024, 5, 1000, 0.5


def start():
    """The first table and kernel, and ids and labels shaped `(steps, ranks, batch)`."""
    random = np.random.default_rng(0)
    table = random.normal(0, 1, (ROWS, WIDTH)).astype(np.float32)
    kernel = random.normal(0, 0.05, (WIDTH, 1)).astype(np.float32)
    ids = random.integers(0, ROWS, (STEPS, 2, BATCH_SIZE))
    return table, kernel, ids, random.normal(0, 1, ids.shape).astype(np.float32)


def main(folder):
    import keras

    import keras_sharded_emb as kse

    kse.init(timeout=240)
    table, kernel, ids, labels = start()
    inputs = keras.Input((), dtype="int64")
    items = kse.ShardedEmbedding(ROWS, WIDTH, name="items")
    dense = keras.layers.Dense(1, use_bias=False)
    model = kse.distribute(keras.Model(inputs, dense(items(inputs))))
    items.write_rows(np.arange(ROWS), table)
    dense.kernel.assign(kernel)
    model.compile(keras.optimizers.SGD(RATE), "mse")
    x, y = ids[:, kse.rank()].ravel(), labels[:, kse.rank()].reshape(-1, 1)
    model.fit(x, y, batch_size=BATCH_SIZE, shuffle=False, verbose=0)
    kse.save(model, folder / "checkpoint")
    items.write_rows([0, 1], np.zeros((2, WIDTH)))
    kse.restore(model, folder / "checkpoint")
    np.savez(
        folder / f"rank{kse.rank()}.npz",
        shard=items.shards[0].numpy(),
        kernel=dense.kernel.numpy(),
        addresses=[each.address for link in psutil.net_if_addrs().values() for each in link],
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
