"""The Keras callback that keeps an export, and a store, up to date during training."""

import concurrent.futures
import inspect
import math
import numbers
import sys
import time
import warnings
from typing import Any

import keras

from keras_sharded_emb.dump.remote.copies import LocalExport
from keras_sharded_emb.exporting.export import Exporter, export
from keras_sharded_emb.interrupts import uninterrupted
from keras_sharded_emb.objects.address import PlaceLike, locate
from keras_sharded_emb.objects.client import ObjectStoreError
from keras_sharded_emb.serving.errors import StoreError
from keras_sharded_emb.serving.store.connection import StoreClient
from keras_sharded_emb.serving.store.publishing import KEPT_VERSIONS, Publication, check_kept
from keras_sharded_emb.training.distribute import is_distributed
from keras_sharded_emb.training.loop.runner import runner_of

PURPOSE = "kse.Publisher"


class Publisher(keras.callbacks.Callback):
    """Exports during `fit`, and when it ends. After the first, an export writes only the changes.

    Give it to `fit` on every rank. The model needs `kse.distribute`, also in one process.

    ```python
    model.fit(data, callbacks=[kse.Publisher("serving", every_seconds=60)])
    ```

    Args:
        path: As for `export`.
        every_steps: Export after every so many batches.
        every_seconds: Export once training has run this long since the last export. With neither
            interval, it exports after each epoch.
        store: A `redis://` address, to which rank 0 sends the rows while training goes on. An
            export that is due meanwhile waits. If the store fails, there is a warning, and the
            next export tries again.
        name: Tells this model from another in the store whose tables have the same names.
        keep: How many versions stay readable in the store.
        **export_arguments: For `export`, such as `dtype`. `model` may be a part of the one that
            trains, such as a tower.
    """

    def __init__(
        self,
        path: PlaceLike,
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        store: str | None = None,
        name: str | None = None,
        keep: int = KEPT_VERSIONS,
        **export_arguments: Any,
    ) -> None:
        super().__init__()
        if every_steps is not None and not (hasattr(every_steps, "__index__") and every_steps > 0):
            raise ValueError(f"every_steps is {every_steps!r}. Use a positive integer, or None.")
        if every_seconds is not None and not (
            isinstance(every_seconds, numbers.Real) and 0 < float(every_seconds) < math.inf
        ):
            raise ValueError(f"every_seconds is {every_seconds!r}. Use a positive number, or None.")
        check_kept(keep, "keep")
        inspect.signature(export).bind(path=path, **{"model": None, **export_arguments})
        is_whole = export_arguments.get("self_contained", False)
        if is_whole and store is not None:
            raise ValueError(
                "A self-contained export holds its own rows. Drop store or self_contained."
            )
        self.path, self.every_steps, self.every_seconds = locate(path), every_steps, every_seconds
        self._arguments = {"incremental": not is_whole, **export_arguments}
        self._client, self._name = None if store is None else StoreClient(store), name
        self._keep, self._is_training = keep, False
        self._local: LocalExport | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        if not is_distributed(self.model):
            raise ValueError(
                "Publisher needs a distributed model. Call kse.distribute(model) first."
            )
        self._job, self._steps, self._batches = runner_of(self.model).job, 0, 0
        self._exporter = Exporter(self._job, **{"model": self.model, **self._arguments})
        self._exporter.check_path(self.path)
        with self._job.fail_on_all_ranks(PURPOSE):
            self._check_on_rank_0()
        self._sending: concurrent.futures.Future[None] | None = None
        self._has_failed = self._is_store_sound = self._is_overdue = False
        self._since, self._is_training, self._published = time.monotonic(), True, 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._batches = 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        before, self._steps = self._steps, self._steps + batch + 1 - self._batches
        self._batches = batch + 1
        if self.every_steps and self._steps // self.every_steps > before // self.every_steps:
            self._publish_unless_busy()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not (self.every_steps or self.every_seconds):
            self._publish_unless_busy()

    def on_train_end(self, logs: Any = None) -> None:
        self._is_training = False
        with self._job.fail_on_all_ranks(PURPOSE):
            self._finish_sending()
        self._publish()
        with self._job.fail_on_all_ranks(PURPOSE):
            self._finish_sending()

    def needs_attention(self) -> bool:
        """Rank 0's clock decides; see `fit.hooks.Attentive`."""
        if (
            not (self._is_training and self._job.rank == 0 and self._steps > self._published)
            or self._is_busy()
        ):
            return False
        return self._is_overdue or time.monotonic() - self._since >= (
            self.every_seconds or math.inf
        )

    def on_attention(self) -> None:
        if self._is_training and self._job.all_gather_object(PURPOSE, self.needs_attention())[0]:
            self._publish()

    def _check_on_rank_0(self) -> None:
        if self._job.rank != 0:
            return
        if self._client is not None:
            self._client.check_access()
        part: Any = self._arguments.get("model", self.model)
        exported = set(map(id, part.weights))
        if exported and exported.isdisjoint(map(id, self.model.weights)):
            warnings.warn(
                "Publisher's model shares no weight with the one that trains, so its exports will "
                "not change. Build both from the same layers.",
                stacklevel=1,
            )

    def _is_busy(self) -> bool:
        return self._sending is not None and not self._sending.done()

    def _publish_unless_busy(self) -> None:
        # A server can take an export only while the store has it, so the store must not lag.
        self._is_overdue = self._job.all_gather_object(PURPOSE, self._is_busy())[0]
        if not self._is_overdue:
            self._publish()

    def _publish(self) -> None:
        self._exporter.write(self.path)
        self._since, self._is_overdue, self._published = time.monotonic(), False, self._steps
        with self._job.fail_on_all_ranks(PURPOSE):
            self._finish_sending()
            if self._client is not None and self._job.rank == 0:
                thread = concurrent.futures.ThreadPoolExecutor(1)
                with uninterrupted():
                    self._sending = thread.submit(self._send, self._client)
                    thread.shutdown(wait=False)

    def _finish_sending(self) -> None:
        sending, self._sending = self._sending, None
        if sending is not None:
            sending.result()

    def _send(self, client: StoreClient) -> None:
        try:
            self._local = self._local or LocalExport(self.path)
            Publication(self._local.update(), client, self._name).run(
                self._keep, checks_store=not self._is_store_sound
            )
        except (StoreError, ObjectStoreError) as error:
            cure = "Training goes on, and the next export tries again."
            if not self._is_training:
                cure = f"The export is whole: run `keras-sharded-emb publish {self.path} URL`."
            if not (self._has_failed and self._is_training):
                warnings.warn(f"{error} {cure}", stacklevel=1)
            self._has_failed, self._is_store_sound = True, False
            return
        if self._has_failed:
            print(f"The store at {client.shown} has caught up.", file=sys.stderr, flush=True)
        self._has_failed, self._is_store_sound = False, True
