"""What passes between the front and a replica."""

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
    id: str = ""  # by which the front confirms. A call without one is never made to wait


@dataclass(frozen=True)
class BufferedResponse:
    """A response that was not streamed."""

    status: int
    replica_index: int  # its replica's, from 0
    replica_id: str
    headers: list[tuple[bytes, bytes]]
    body: bytes
