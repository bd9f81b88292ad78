"""What the controller asks of a source of drafts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from stoker.engine.request import Request


@dataclass(frozen=True)
class Proposal:
    """The drafts that one drafter offers for a request's next step. The first two fields have an entry per draft."""

    accepted: Sequence[float]  # the chance that this draft is accepted, and so all before it
    used: Sequence[float]  # the chance that the device does not drop it, in which case it runs its experts
    tokens: Sequence[int] = ()  # as in `Drafts`


class Drafter(Protocol):
    """A drafter serves one request."""

    def propose(self, request: Request, depth: int) -> Proposal | None:
        """Offers `depth` drafts to follow the request's next input token, which may still be on the device."""

    def observe(self, depth: int, used: int, accepted: int) -> None:
        """Hears how many drafts of its proposal were asked for, used and accepted."""
