"""The messages that pass between the front and a replica."""

from dataclasses import dataclass
from typing import Any

REPLICA_HEADER = "x-stoker-replica"
# Ray buffers a stream without limit, so the front confirms what it has passed on, and a replica waits for that.
CONFIRM_EVERY_BYTES = 256 * 1024
MAX_UNCONFIRMED_BYTES = 4 * CONFIRM_EVERY_BYTES


@dataclass(frozen=True)
class ForwardedRequest:
    scope: dict[str, Any]  # ASGI's
    body: bytes = b""
    id: str = ""  # names the request when the front confirms. Without an id there is no flow control


@dataclass(frozen=True)
class BufferedResponse:
    """A replica's complete response to a request that was sent to all replicas."""

    status: int
    replica_index: int  # from 0
    replica_id: str
    headers: list[tuple[bytes, bytes]]
    body: bytes
