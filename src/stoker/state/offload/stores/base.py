"""What the tiers ask of a store."""

from collections.abc import Sequence
from typing import Protocol

Blob = memoryview  # of bytes, which never change once it has been handed over


class Store(Protocol):
    """Many threads call it at once. A call may block or raise: `Guard` bounds the one and reports the other.

    A name is up to 64 lower-case letters, digits and hyphens.
    """

    tier: str  # its label in the metrics
    location: str  # for messages, without any password

    @property
    def capacity_bytes(self) -> float:
        """Infinite where the store has a limit of its own. It may change, as a disk fills."""

    @property
    def used_bytes(self) -> int | None:
        """As far as it is known without asking, since this must never block."""

    def has(self, names: Sequence[str]) -> list[bool]: ...

    def get(self, name: str) -> Blob | None: ...

    def put(self, name: str, blob: Blob) -> None:
        """Readers see all of it or none. It may evict others."""

    def touch(self, names: Sequence[str]) -> None:
        """Counts those that it has as used now, the first being the last to go."""

    def drop(self, name: str) -> None: ...

    def close(self) -> None: ...
