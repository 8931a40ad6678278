"""The DLRM that both frameworks train: its sizes, data, first weights and comparison."""

from typing import Any

import numpy as np

from benchmarks.contenders.base import CHECKED_STEPS, TableContender, known_values

DENSE_FEATURES = 13
BOTTOM_LAYERS = (512, 256, 64)  # A last layer has the tables' width.
TOP_LAYERS = (512, 256, 1)
_COMPARED_VALUES = 2_000


class Dlrm(TableContender):
    """A step trains the whole model, with Adagrad on the tables and the dense layers."""

    def kernel_shapes(self) -> list[tuple[int, int]]:
        """The (inputs, outputs) of each dense layer, bottom first."""
        raise NotImplementedError

    def write_layers(self, kernels: list[np.ndarray]) -> None:
        """Sets the kernels, with zero biases and fresh optimizer state."""
        raise NotImplementedError

    def read_kernels(self) -> list[np.ndarray]:
        raise NotImplementedError

    def dense_features_and_labels(self) -> tuple[np.ndarray, np.ndarray]:
        features = known_values((self.part.batch_size, DENSE_FEATURES), self.rank, limit=1.0)
        return features, (features[:, :1] > 0.5).astype(np.float32)

    def check(self) -> dict[str, Any]:
        """Returns how far rows and kernels move from a known start, for the harness to compare."""
        known = self.write_known_rows()
        kernels = [
            known_values(shape, seed, limit=(6 / sum(shape)) ** 0.5)
            for seed, shape in enumerate(self.kernel_shapes())
        ]
        self.write_layers(kernels)
        self.time(CHECKED_STEPS)
        movements = {
            f"table {index}": self.read_rows(index, ids) - rows
            for index, (ids, rows) in enumerate(known)
        }
        for index, (after, before) in enumerate(zip(self.read_kernels(), kernels, strict=True)):
            movements[f"kernel {index}"] = after - before
        return {
            "movements": {
                name: values.ravel()[:_COMPARED_VALUES].tolist()
                for name, values in movements.items()
            }
        }
