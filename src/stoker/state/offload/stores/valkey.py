"""A store in a Valkey or Redis server, which evicts by its own settings."""

import math
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from stoker.errors import StokerError
from stoker.state.offload.stores.base import Blob
from stoker.state.offload.stores.guard import CALL_SECONDS

SCHEMES = ("valkey", "valkeys", "redis", "rediss", "unix")
_PREFIX = "stoker:kv:"


class ValkeyStore:
    tier, capacity_bytes, used_bytes = "valkey", math.inf, None

    def __init__(self, url: str) -> None:
        """Checks the URL. The client does not connect until its first call."""
        try:
            from valkey import Valkey
        except ImportError:
            advice = "Run `pip install '.[valkey]'` in Stoker's clone."
            raise StokerError(f"--kv-store with a URL needs an extra. {advice}") from None
        try:
            parts = urlsplit(url)
            # A bare /, ? or # in a password ends the host, and the client would take the rest for something else.
            misread = not re.fullmatch(r"/?\d*/?", parts.path) or "@" in parts.query + parts.fragment
            if misread and parts.scheme != "unix":
                raise ValueError
            self._client: Any = Valkey.from_url(url, socket_timeout=CALL_SECONDS, socket_connect_timeout=CALL_SECONDS)
        except ValueError:  # its message may quote a part of the password
            raise StokerError(
                "--kv-store is not a valid URL. It looks like valkey://:PASSWORD@HOST:6379/0, "
                "with the password percent-encoded."
            ) from None
        self.location = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def has(self, names: Sequence[str]) -> list[bool]:
        pipeline = self._client.pipeline(transaction=False)
        for name in names:
            pipeline.exists(_PREFIX + name)
        return list(map(bool, pipeline.execute()))

    def get(self, name: str) -> Blob | None:
        value = self._client.get(_PREFIX + name)
        return None if value is None else memoryview(value)

    def put(self, name: str, blob: Blob) -> None:
        self._client.set(_PREFIX + name, blob)

    def touch(self, names: Sequence[str]) -> None:
        if names:
            self._client.touch(*(_PREFIX + name for name in reversed(names)))

    def drop(self, name: str) -> None:
        self._client.unlink(_PREFIX + name)

    def close(self) -> None:
        self._client.close()
