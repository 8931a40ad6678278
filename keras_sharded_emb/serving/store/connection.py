"""Reaching the store, and naming it without its password."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from keras_sharded_emb.serving.errors import StoreError

PASSWORD_VARIABLE = "KERAS_SHARDED_EMB_STORE_PASSWORD"
SECONDS_TO_CONNECT, SECONDS_TO_ANSWER = 2, 10
# A script holds up every other client while it runs.
KEYS_PER_SCRIPT = 1000


class StoreClient:
    """Threads may share it. `shown` is its address for messages."""

    def __init__(self, url: str) -> None:
        if not (isinstance(url, str) and re.match(r"(rediss?|unix)://", url)):
            raise ValueError("The store's address must start with redis://, rediss:// or unix://.")
        scheme, _, rest = url.partition("://")
        self.shown = f"{scheme}://{re.split('[?#]', rest.rpartition('@')[2])[0]}"
        if re.search(r"[/?#].*@", rest):
            raise ValueError(
                'The store\'s password has a "/", "?", "#" or "@". Write those as %2F, %3F, %23 '
                f"and %40, or give the password in {PASSWORD_VARIABLE}."
            )
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError:
            raise ValueError(
                'A store needs its client. Install it with: pip install "keras_sharded_emb[store]"'
            ) from None
        self._errors = redis.exceptions
        try:
            self.redis: Any = redis.Redis.from_url(
                url,
                password=os.environ.get(PASSWORD_VARIABLE),
                socket_connect_timeout=SECONDS_TO_CONNECT,
                socket_timeout=SECONDS_TO_ANSWER,
                # Once, for a connection from before the store's restart.
                retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),
            )
            self.redis.connection_pool.connection_class(
                **self.redis.connection_pool.connection_kwargs
            )
        except (TypeError, ValueError):
            # Its own message may quote the password.
            raise ValueError(
                "The store's address cannot be read, or has an unknown option. Write it as "
                "redis://:PASSWORD@HOST:PORT/0."
            ) from None

    @contextlib.contextmanager
    def talking(self) -> Iterator[None]:
        try:
            yield
        except self._errors.RedisError as error:
            cause, cure = str(error).rstrip("."), "Check that it is up, and has memory to spare"
            if isinstance(error, self._errors.AuthenticationError):
                cause, cure = (
                    "it refuses the password",
                    f"Give it in the address or {PASSWORD_VARIABLE}",
                )
            elif "DB index" in cause:
                cure = "Check the number at the end of the address"
            raise StoreError(f"The store at {self.shown} failed: {cause:.300}. {cure}.") from None

    def check_access(self) -> None:
        """Raises if the store answers with a refusal, which waiting would not mend."""
        with self.talking():
            try:
                self.redis.ping()
            except (self._errors.ConnectionError, self._errors.TimeoutError) as error:
                if isinstance(error, self._errors.AuthenticationError):
                    raise

    def evaluate(self, pipeline: Any, script: str, keys: Sequence[str], *arguments: Any) -> None:
        """Queues a script for some keys at a time."""
        for start in range(0, len(keys), KEYS_PER_SCRIPT):
            part = keys[start : start + KEYS_PER_SCRIPT]
            pipeline.eval(script, len(part), *part, *arguments)
