"""`python object_job.py ADDRESS FIRST_STEP LAST_STEP`: goes on from the save, saves and exports."""

import sys

import numpy as np

ROWS, WIDTH, BATCH_SIZE, RATE = 300_001, 32, 60, 0.5


def first_weights():
    random = np.random.default_rng(0)
    return [random.normal(0, 0.3, x).astype(np.float32) for x in ((ROWS, WIDTH), (WIDTH, 1))]


def batch(step):
    random = np.random.default_rng(step)
    return random.integers(40, size=BATCH_SIZE) * 7499, random.normal(size=(BATCH_SIZE, 1))


def main(address, first, last):
    import keras

    import keras_sharded_emb as kse

    kse.init(timeout=240)
    ids = keras.Input((), dtype="int64", name="ids")
    fixed = kse.ShardedEmbedding(ROWS, WIDTH, name="fixed")
    keyed = kse.DynamicEmbedding(WIDTH, embeddings_initializer="zeros", name="keyed")
    dense = keras.layers.Dense(1, use_bias=False)
    model = kse.distribute(keras.Model(ids, dense(fixed(ids) + keyed(ids))))
    model.compile(keras.optimizers.SGD(RATE), "mse")
    if first:
        kse.restore(model, f"{address}/save")
    else:
        table, kernel = first_weights()
        kse.load_rows(fixed, table)
        dense.kernel.assign(kernel)
    for step in range(first, last):
        model.train_on_batch(*(x[kse.rank() :: kse.size()] for x in batch(step)))
        kse.save(model, f"{address}/save", incremental=True)
    kse.export(model, f"{address}/serving", incremental=True)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
