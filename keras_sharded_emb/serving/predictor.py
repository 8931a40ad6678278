"""The public face of serving."""

import contextlib
import os
import threading
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_sharded_emb.serving.loaded import export_id, load_export
from keras_sharded_emb.serving.requests import empty_arrays, signature_arrays


class Predictor:
    """Serves an export of either kind in one process, to any number of threads.

    Separate tables are memory-mapped, so they may be larger than memory. Nothing here is
    collective: one rank may use it alone, and it needs neither Horovod nor the model's code.

    ```python
    predictor = kse.Predictor("serving")
    scores = predictor.predict({"clicks": [[3, 17], [], [42]]})
    predictor.reload()  # after a newer export
    ```

    Args:
        path: A folder that `export` wrote. A SavedModel is a program: load only ones you trust.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).absolute()
        self._reloading = threading.Lock()
        self._export = load_export(self._path)

    def predict(self, inputs: Any) -> Any:
        """Runs the model on one batch.

        Args:
            inputs: Nested as the model takes them, a dict by name, a DataFrame or an Arrow table.
                Each is a NumPy array, nested lists, or a dense, ragged or sparse tensor.

        Shapes:
            Each input has the batch axis first. The result is NumPy arrays, nested as the
            model's outputs; a ragged output is a `tf.RaggedTensor`.
        """
        # Read once, so that a reload cannot change the export halfway through a batch.
        export = self._export
        return export.run(signature_arrays(export.description, inputs))

    def reload(self, path: str | os.PathLike[str] | None = None) -> bool:
        """Changes over to a newer export or increment, while other threads go on predicting.

        If it cannot be loaded, this raises and the earlier export stays in service.

        Args:
            path: The folder to serve from now on; by default the same one.

        Returns:
            Whether the export changed. Finding that it did not costs one small file read.
        """
        with self._reloading:
            source = self._path if path is None else Path(path).absolute()
            changed = export_id(source) != self._export.description.id
            if changed:
                export = load_export(source)
                # TensorFlow optimises a graph on its first call. No request should wait for that.
                with contextlib.suppress(ValueError, tf.errors.OpError):
                    export.run(empty_arrays(export.description))
                self._export = export
            self._path = source
            return changed
