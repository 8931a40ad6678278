"""Requests to one bucket, through obstore, and errors that hold no credentials."""

import contextlib
import os
import random
import re
import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from keras_sharded_emb.objects.requests import REQUESTS_AT_ONCE, pause

Result = TypeVar("Result")

# How long requests are tried again: if the store has never answered, so that its address is
# probably wrong, and if it has.
FIRST_SECONDS, PATIENCE_SECONDS = 15.0, 180.0
QUIET_SECONDS = 5.0
# obstore's own tries, which Ctrl-C cannot interrupt. They spare a large upload from starting over.
RETRIES: Any = {"max_retries": 4, "retry_timeout": timedelta(seconds=5)}
KEYS_IN_A_DELETE = 1000
PART_BYTES, MOST_PARTS = 16 << 20, 9000
# The variables by which obstore finds an endpoint and credentials start so.
_SETTINGS = ("AWS_", "GOOGLE_", "AZURE_")
_STATUS = re.compile(r"status code: (\d{3})")
_LATE = re.compile(r"Timeout<|kind: Timeout|TimedOut")
_CREDENTIALS = (
    "Check the credentials, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and that they "
    "may list, read, write and delete there."
)
_ENDPOINT = (
    "Check the bucket's name, AWS_REGION, and for a server of your own AWS_ENDPOINT_URL, which "
    "needs AWS_ALLOW_HTTP=true unless it starts with https."
)


class ObjectStoreError(OSError):
    """The store refused a request or did not answer. It says nothing about the data."""


class ObjectChangedError(ObjectStoreError):
    """An object is no longer the one that the request named."""


class Facts(NamedTuple):
    """What a listing tells of an object. The store gives it a new `tag` whenever it changes."""

    st_size: int
    st_mtime_ns: int
    tag: str
    version: str | None = None

    @staticmethod
    def of(meta: Any) -> "Facts":
        moment = int(meta["last_modified"].timestamp() * 1e9)
        return Facts(meta["size"], moment, meta["e_tag"] or "", meta["version"])


class Bucket:
    """Any thread may call it. A missing object is a FileNotFoundError.

    Attributes:
        is_silent: Whether the last request timed out, so that cleaning up would only wait too.
    """

    def __init__(self, url: str) -> None:
        try:
            import obstore
        except ImportError:
            raise ObjectStoreError(
                f'{url} is in an object store. Run: pip install "keras_sharded_emb[cloud]"'
            ) from None
        self.url, self._calls, self._has_answered = url, obstore, False
        self._is_reported = self.is_silent = False
        for name, value in os.environ.items():
            # obstore would panic. A file of variables from Windows has carriage returns.
            if name.startswith("AWS_") and not value.isprintable():
                raise ObjectStoreError(
                    f"{name} holds a line end or the like. Set it again without."
                )
        try:
            self._store = obstore.store.from_url(url, retry_config=RETRIES)
        except (obstore.exceptions.BaseError, ValueError) as error:
            cure = (
                "A time needs its unit, as in AWS_TIMEOUT=30s."
                if "Duration" in str(error)
                else _ENDPOINT
            )
            raise ObjectStoreError(f"{url} cannot be used: {_summary(error)} {cure}") from None

    def facts(self, key: str) -> Facts:
        return Facts.of(self._ask(key, lambda: self._calls.head(self._store, key)))

    def get(self, key: str) -> tuple[bytes, Facts]:
        def request() -> tuple[bytes, Facts]:
            answer = self._calls.get(self._store, key)
            facts = Facts.of(answer.meta)
            return bytes(answer.bytes()), facts

        return self._ask(key, request)

    def get_range(self, key: str, start: int, stop: int, tag: str) -> memoryview:
        options: Any = {"range": (start, stop), **({"if_match": tag} if tag else {})}
        try:
            data = self._ask(
                key, lambda: self._calls.get(self._store, key, options=options).bytes()
            )
        except FileNotFoundError:
            raise self._changed(key) from None
        return memoryview(data)

    def put(self, key: str, data: bytes | bytearray) -> None:
        self._ask(key, lambda: self._calls.put(self._store, key, data, use_multipart=False))

    def put_instead_of(self, key: str, data: bytes, earlier: Facts | None) -> None:
        """Raises ObjectChangedError unless the object is still the `earlier` one, or absent."""
        known = {"e_tag": earlier.tag, "version": earlier.version} if earlier else {}
        mode: Any = {name: value for name, value in known.items() if value} or "create"
        try:
            self._ask(key, lambda: self._calls.put(self._store, key, data, mode=mode))
        except (ObjectChangedError, FileNotFoundError):
            # A request whose answer was lost is sent again, and then finds its own object.
            with contextlib.suppress(FileNotFoundError):
                if self.get(key)[0] == data:
                    return
            raise self._changed(key) from None

    def upload(self, key: str, file: Path) -> None:
        size = max(PART_BYTES, file.stat().st_size // MOST_PARTS)
        options: Any = {"chunk_size": size, "max_concurrency": REQUESTS_AT_ONCE // 2}
        self._ask(key, lambda: self._calls.put(self._store, key, file, **options), in_parts=True)

    def list_all(self, prefix: str) -> dict[str, Facts]:
        found = self._ask(prefix, lambda: self._calls.list(self._store, prefix).collect())
        return {meta["path"]: Facts.of(meta) for meta in found}

    def list_level(self, prefix: str) -> tuple[Sequence[str], dict[str, Facts]]:
        """The folders and the objects just below a prefix."""
        found = self._ask(prefix, lambda: self._calls.list_with_delimiter(self._store, prefix))
        return found["common_prefixes"], {x["path"]: Facts.of(x) for x in found["objects"]}

    def delete(self, keys: Sequence[str]) -> None:
        def some(start: int) -> None:
            chosen = list(keys[start : start + KEYS_IN_A_DELETE])
            with contextlib.suppress(FileNotFoundError):
                self._ask(chosen[0], lambda: self._calls.delete(self._store, chosen))

        for start in range(0, len(keys), KEYS_IN_A_DELETE):
            some(start)

    def _ask(self, key: str, request: Callable[[], Result], in_parts: bool = False) -> Result:
        """obstore does not repeat all that S3 asks for: RequestTimeout, and answers cut short."""
        kinds, longest, began = self._calls.exceptions, 0.1, time.monotonic()
        while True:
            try:
                result, self._has_answered = request(), True
                self._is_reported = self.is_silent = False
                return result
            except (kinds.PreconditionError, kinds.AlreadyExistsError):
                raise self._changed(key) from None
            except (kinds.BaseError, OSError) as error:
                text, summary = str(error), _summary(error)
                is_missing = isinstance(error, FileNotFoundError) and "NoSuchBucket" not in text
            status = int(found[1]) if (found := _STATUS.search(text)) else None
            self.is_silent = status is None and bool(_LATE.search(text))
            self._has_answered |= status is not None or "response body" in text
            # An upload in parts is missing when the answer that completed it was lost.
            if is_missing and not (in_parts and status):
                raise FileNotFoundError(f"{self.url}/{key} does not exist.")
            waited = time.monotonic() - began
            has_time = waited < (PATIENCE_SECONDS if self._has_answered else FIRST_SECONDS)
            may_pass = has_time and (is_missing or _may_pass(status, text))
            if not (may_pass and pause(random.uniform(0, longest))):
                raise ObjectStoreError(f"{self.url}/{key}: {summary} {self._cure(status, text)}")
            if waited > QUIET_SECONDS and not self._is_reported:
                self._is_reported = True
                print(f"{self.url}: {summary} Trying again.", file=sys.stderr, flush=True)
            longest = min(2 * longest, 15 if self._has_answered else 2)

    def _cure(self, status: int | None, text: str) -> str:
        if status in (401, 403) or re.search(r"/latest/|Token</Code>", text):
            return _CREDENTIALS
        if not (self._has_answered and _may_pass(status, text)):
            return _ENDPOINT
        return "On a slow link, set AWS_TIMEOUT=5m." if _LATE.search(text) else "Try again later."

    def _changed(self, key: str) -> ObjectChangedError:
        return ObjectChangedError(
            f"{self.url}/{key} was replaced or deleted while it was in use. Open it again."
        )


_buckets: dict[Any, Bucket] = {}
_first_user: list[int] = []


def bucket_at(url: str) -> Bucket:
    _first_user[:] = _first_user or [os.getpid()]
    if _first_user != [os.getpid()]:
        # obstore's threads and sockets are then shared with the parent, and either can hang.
        raise ObjectStoreError(
            f"{url} cannot be used in a process that was forked after its parent used an object "
            'store. Use threads, or multiprocessing\'s "spawn" method.'
        )
    # A program may set other credentials as it runs.
    key = url, *((name, os.environ.get(name)) for name in os.environ if name.startswith(_SETTINGS))
    return _buckets.get(key) or _buckets.setdefault(key, Bucket(url))


def _may_pass(status: int | None, text: str) -> bool:
    if status is None:
        return "HTTP error" in text
    return (status >= 500 and status != 501) or status in (408, 429) or "RequestTimeout<" in text


def _summary(error: Exception) -> str:
    """S3's answers quote keys and tokens, and an address may hold a signature: both stay out."""
    text = str(error).partition("\n\nDebug source")[0]
    if status := _STATUS.search(text):
        told = re.search(r"<Code>(\w+)</Code>\s*<Message>([^<]{0,200})", text)
        words = f" {told[1]} ({told[2].rstrip('.')})" if told else ""
        return f"the store answered {status[1]}{words}."
    if "HTTP error" in text and "/latest/" not in text:
        if "ConnectionRefused" in str(error):
            return "the connection was refused."
        return "the request timed out." if _LATE.search(str(error)) else "the connection failed."
    return re.sub(r"\?\S*|(?<=://)[^/\s]*@", "", text.partition("<")[0])[:400].rstrip(". \n") + "."
