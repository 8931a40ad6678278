"""A tiny model, its data, and ways to stop its training."""

import signal

import keras
import numpy as np

import keras_sharded_emb as kse


class CrashError(Exception):
    pass


def examples(count):
    random = np.random.default_rng([count, kse.rank()])
    return random.integers(20, size=count), random.normal(size=(count, 1)).astype(np.float32)


def small_model(optimizer=None, **options):
    ids = keras.Input((), dtype="int64")
    rows = kse.ShardedEmbedding(20, 2, name="items", seed=0)(ids)
    head = keras.layers.Dense(1, kernel_initializer="ones", name="head")
    model = kse.distribute(keras.Model(ids, head(keras.layers.Dropout(0.2, seed=0)(rows))))
    model.compile(optimizer or keras.optimizers.Adam(0.1), "mse", metrics=["mae"], **options)
    return model


class Batches(keras.utils.PyDataset):
    """It shuffles itself with NumPy's global generator, from which one worker also draws noise."""

    def __init__(self, ids, labels, size, **options):
        super().__init__(**options)
        self.ids, self.labels, self.size = ids, labels, size
        self.order, self.read = np.arange(len(ids)), []

    def __len__(self):
        return -(-len(self.ids) // self.size)

    def __getitem__(self, index):
        self.read.append(index)
        rows = self.order[index * self.size :][: self.size]
        return self.ids[rows], self.labels[rows] + np.float32(
            self.workers > 1 or np.random.random()
        )

    def on_epoch_end(self):
        np.random.shuffle(self.order)


class Stopper(keras.callbacks.LambdaCallback):
    """Stops a run when its hook has been called so many times in this process."""

    WAYS = ("crash", "crash at an epoch's end", "SIGTERM", "SIGTERM in validation", "stop_training")

    def __init__(self, way, calls):
        self.way, self.calls, self._seen = str(way), calls, []
        hooks = {1: "on_epoch_end", 3: "on_test_begin"}
        super().__init__(**{hooks.get(self.WAYS.index(way), "on_train_batch_end"): self._note})

    @property
    def has_stopped(self):
        return len(self._seen) >= self._due

    @property
    def _due(self):
        return self.calls if self.WAYS.index(self.way) % 2 == 0 else 1 + self.calls % 2

    def _note(self, *_, **__):
        self._seen.append(None)
        if len(self._seen) != self._due:
            return
        if self.way.startswith("crash"):
            raise CrashError
        if kse.rank() == kse.size() - 1 and self.way == "stop_training":
            self.model.stop_training = True
        elif kse.rank() == kse.size() - 1:
            signal.raise_signal(signal.SIGTERM)
