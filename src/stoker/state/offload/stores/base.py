"""The interface that every store implements."""

from collections.abc import Sequence
from typing import Protocol

Blob = memoryview  # an entry's bytes, which must not change once they have been handed over


class Store(Protocol):
    """Keeps blobs by name, for many threads at once. A call may block or raise, which `GuardedStore` deals with.

    A name is up to 64 lower-case letters, digits and hyphens.
    """

    tier: str  # its label in the metrics
    location: str  # for messages, without any password

    @property
    def capacity_bytes(self) -> float:
        """The most that the store holds, or infinity if it enforces its own limit. It may shrink as a disk fills."""

    @property
    def used_bytes(self) -> int | None:
        """The bytes in use, or None if finding out would need a request. It must never block."""

    def has(self, names: Sequence[str]) -> list[bool]: ...

    def get(self, name: str) -> Blob | None: ...

    def put(self, name: str, blob: Blob) -> None:
        """Writes an entry atomically, evicting others if needed."""

    def touch(self, names: Sequence[str]) -> None:
        """Marks the entries as just used, so that the first of them is evicted last. Unknown names are ignored."""

    def drop(self, name: str) -> None: ...

    def close(self) -> None: ...
