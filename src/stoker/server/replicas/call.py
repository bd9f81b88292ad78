"""What passes between the front and a replica."""

from dataclasses import dataclass
from typing import Any

REPLICA_HEADER = "x-stoker-replica"


@dataclass(frozen=True)
class Call:
    scope: dict[str, Any]  # ASGI's
    body: bytes = b""


@dataclass(frozen=True)
class Whole:
    """A response that was not streamed."""

    status: int
    number: int  # its replica's, from 0
    replica_id: str
    headers: list[tuple[bytes, bytes]]
    body: bytes
