"""What both protocols share: the version in service, the limit on the queue, and the batches."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from keras_sharded_emb.internals.collector import free_cycles
from keras_sharded_emb.server.batching import Batcher
from keras_sharded_emb.server.examples import Arrays
from keras_sharded_emb.server.metrics import ServerMetrics
from keras_sharded_emb.server.refusals import Fault, Refusal, as_refusal, log
from keras_sharded_emb.server.settings import ServerSettings
from keras_sharded_emb.server.version import ModelVersion
from keras_sharded_emb.serving.errors import VersionGoneError
from keras_sharded_emb.serving.following import FollowedExport
from keras_sharded_emb.text import quoted

Result = TypeVar("Result")

# Converting more than this on the event loop would hold up the other connections.
INLINE_BYTES = 64 << 10
# A store may drop the next version too, while it loads.
_ATTEMPTS = 3
# An export's files come before its rows are in the store, so a short wait for them is no failure.
_PUBLISHING_SECONDS = 2.0


class ModelService:
    def __init__(self, followed: FollowedExport, settings: ServerSettings) -> None:
        self.settings, self._followed = settings, followed
        self.in_hand, self.is_stopping = 0, False
        self.metrics = ServerMetrics(followed)
        self.metrics.in_hand.set_function(lambda: self.in_hand)
        self.batcher = Batcher(settings, self.metrics.batch_size.observe)
        self._loader, self._reloading = ThreadPoolExecutor(1, "loader"), asyncio.Lock()
        self._last_failure, self._failing_since = "", math.inf
        self.version = self._open_version(None)

    def close(self) -> None:
        self.batcher.close()
        self._loader.shutdown(cancel_futures=True)

    def find(self, name: str, number: int | None, label: str | None) -> ModelVersion:
        if name != self.settings.name:
            known = quoted(self.settings.name)
            fault = Fault.NOT_FOUND if name else Fault.INVALID_ARGUMENT
            raise Refusal(fault, f"There is no model {quoted(name)}. This server has {known}.")
        if label:
            raise ValueError(f"Versions have no labels here. Leave {quoted(label)} out.")
        if number not in (None, self.version.number):
            raise Refusal(
                Fault.NOT_FOUND,
                f"Version {number} is not in service. Ask for {self.version.number}, or for none.",
            )
        return self.version

    async def admit(self, protocol: str, work: Callable[[], Awaitable[Result]]) -> Result:
        """Does the work of one request to predict, if there is room. Raises only `Refusal`."""
        start, status = time.perf_counter(), "CANCELLED"
        self.in_hand += 1
        try:
            if self.in_hand > self.settings.max_queue:
                raise Refusal(
                    Fault.UNAVAILABLE,
                    f"The queue is full, with {self.settings.max_queue} requests. Try again, add "
                    "servers, or raise --max-queue.",
                )
            result, status = await work(), "OK"
            return result
        except Exception as error:
            refusal = as_refusal(error)
            status = refusal.fault.name
            raise refusal from None
        finally:
            self.in_hand -= 1
            self.metrics.latency(protocol, status).observe(time.perf_counter() - start)

    async def on_live_version(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        """Starts over on the newer export if the store has dropped the one in service."""
        for _ in range(_ATTEMPTS - 1):
            version = self.version
            try:
                return await attempt()
            except VersionGoneError:
                await asyncio.shield(self._reload(version))
                if self.version is version:
                    raise
        return await attempt()

    async def follow(self) -> None:
        while True:
            start = time.monotonic()
            succeeded = await self._reload(self.version)
            # A damaged export may take long to fail, and must not take the server's time.
            rest = 0 if succeeded else min(4 * (time.monotonic() - start), 10)
            await asyncio.sleep(max(self.settings.poll_seconds, rest))

    async def _reload(self, old: ModelVersion) -> bool:
        async with self._reloading:
            if self.version is not old:
                return True
            try:
                loop = asyncio.get_running_loop()
                self.version = await loop.run_in_executor(self._loader, self._newest, old)
            except Exception as error:
                self._report(error)
                return False
            self._last_failure, self._failing_since = "", math.inf
            if self.version is not old:
                self.metrics.reloads.inc()
            return True

    def _report(self, error: Exception) -> None:
        self._failing_since = min(self._failing_since, time.monotonic())
        is_new = time.monotonic() - self._failing_since < _PUBLISHING_SECONDS
        if is_new and isinstance(error, VersionGoneError):
            return
        self.metrics.reload_failures.inc()
        if str(error) != self._last_failure:
            log.warning("Version %d stays in service. %s", self.version.number, error)
        self._last_failure = str(error)

    def _newest(self, old: ModelVersion) -> ModelVersion:
        self._followed.reload()
        if self._followed.export is old.export:
            return old
        free_cycles()
        return self._open_version(old)

    def _open_version(self, old: ModelVersion | None) -> ModelVersion:
        # Servers that share a folder agree on this number, also after a restart.
        export = self._followed.export
        number = int(export.created * 1000)
        number += old is not None and old.number == number
        version = ModelVersion(export, number, self.settings.max_request_values)
        self.metrics.version.set(number)
        is_unbatched = self.settings.batching and version.objection
        note = f" It is not batched: {version.objection}." if is_unbatched else ""
        log.info("Version %d is in service.%s", number, note)
        return version


async def convert(size: int, function: Callable[..., Result], *arguments: Any) -> Result:
    """Reads or writes a message of `size` bytes."""
    if size <= INLINE_BYTES:
        return function(*arguments)
    return await asyncio.to_thread(function, *arguments)


def bytes_of(outputs: Arrays) -> int:
    return sum([getattr(array, "nbytes", 0) for array in outputs.values()])
