"""The job behind `soak`. For each number on its input, it exports and publishes that generation."""

import contextlib
import sys

import keras
import numpy as np

import keras_sharded_emb as kse
from benchmarks.server.soak import KEYS, WIDTH, rows_of
from keras_sharded_emb.cli.main import main as run_command


def main(path: str, store: str) -> None:
    bags = keras.Input((None,), dtype="int64", ragged=True, name="bag")
    table = kse.DynamicEmbedding(WIDTH, combiner="sum", name="keys")
    stamp = keras.layers.Dense(1, kernel_initializer="zeros")
    sums = table(bags)
    model = keras.Model(bags, {"sum": sums, "generation": stamp(sums)})
    keys, held = np.arange(KEYS), np.full((KEYS, WIDTH), np.nan)
    for line in sys.stdin:
        rows = rows_of(keys, int(line))
        changed = (rows != held).any(axis=1)
        # The same number again only fills the store.
        if changed.any():
            table.write_rows(keys[changed], rows[changed])
            stamp.bias.assign([int(line)])
            kse.export(model, path, incremental=True)
        held = rows
        with contextlib.redirect_stdout(sys.stderr):
            status = run_command(["publish", path, store])
        print(status, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
