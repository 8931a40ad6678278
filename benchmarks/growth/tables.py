"""Saving, restoring and exporting 1,000 small tables, over 100.

python -m benchmarks.growth.tables

The tables are trained by Adam, so a save has their history. Every restored row is checked.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_sharded_emb as kse
from benchmarks.growth.turns import least_seconds
from benchmarks.harness.session import Verdict
from benchmarks.storage.fitting import report

COUNTS = (100, 1000)
ROWS = 100
WIDTH = 4


class Trained:
    """A model of `count` tables that has taken two steps, and the folders for its files."""

    def __init__(self, count: int, folder: Path) -> None:
        names = [f"f{number}" for number in range(count)]
        inputs = {name: keras.Input((), dtype="int64", name=name) for name in names}
        self.collection = kse.EmbeddingCollection(
            {name: kse.Feature(kse.Table(name, ROWS, WIDTH)) for name in names}
        )
        joined = keras.layers.Concatenate()(list(self.collection(inputs).values()))
        self.model = kse.distribute(keras.Model(inputs, keras.layers.Dense(1)(joined)))
        self.model.compile("adam", "mse", run_eagerly=True)
        for step in range(2):
            self.model.train_on_batch(
                {name: tf.constant([step]) for name in names}, np.ones((1, 1))
            )
        self.checkpoint = folder / f"checkpoint-{count}"
        self.export = folder / f"export-{count}"
        self.trained_rows = self.rows()

    def rows(self) -> np.ndarray:
        return np.array([table.read_rows([0, 1, 2]) for table in self.collection.tables.values()])

    def check_restored(self) -> None:
        """Compares the rows with the trained ones, and then changes them for the next restore."""
        assert np.array_equal(self.rows(), self.trained_rows)
        self.collection.tables["f0"].write_rows([0], np.zeros((1, WIDTH)))

    def check_exported(self) -> None:
        predictor = kse.Predictor(self.export)
        found = [predictor.read_rows(name, [0, 1, 2]) for name in self.collection.tables]
        assert np.array_equal(found, self.rows())


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        models = [Trained(count, Path(folder)) for count in COUNTS]
        saves = [partial(kse.save, each.model, each.checkpoint) for each in models]
        restores = [partial(kse.restore, each.model, each.checkpoint) for each in models]
        exports = [partial(kse.export, each.model, each.export) for each in models]
        seconds = {
            # The restores check the saves.
            "Saving": least_seconds(saves, lambda *_: None, 2),
            "Restoring": least_seconds(restores, lambda n, _: models[n].check_restored(), 2),
            "Exporting": least_seconds(exports, lambda n, _: models[n].check_exported(), 1),
        }
    return report(
        Verdict(f"{verb} 1,000 tables, {many:.3g} s over {few:.3g} s for 100", many / few, None, 13)
        for verb, (few, many) in seconds.items()
    )


if __name__ == "__main__":
    sys.exit(main())
