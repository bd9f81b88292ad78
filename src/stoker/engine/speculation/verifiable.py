"""Picks the drafts that the sampler can judge. A row's draw must be the one that it would get in a step of its own."""

from collections.abc import Sequence
from concurrent import futures

from torch import Tensor

from stoker.engine.constraint import Constraint
from stoker.engine.request import Request
from stoker.engine.sampler import Draft


class VerifiableDrafts:
    """Make it once the requests' earlier tokens have been committed. It starts the grammars' masks for the drafts."""

    def __init__(self, requests: Sequence[Request], drafts: Sequence[list[int]], logits: Tensor) -> None:
        """`logits` is [requests, query length, vocabulary]."""
        self._drafts: dict[Request, Draft] = {}
        self._masks: dict[Request, futures.Future[list[bytes]]] = {}
        for request, tokens, rows in zip(requests, drafts, logits, strict=True):
            if request.needs_token and (tokens := request.unforced(tokens)):
                self._drafts[request] = Draft(tokens, rows[1:])
                if isinstance(request.constraint, Constraint):
                    self._masks[request] = request.constraint.look_ahead(tokens)

    def take(self, patience_seconds: float) -> dict[Request, Draft]:
        """Drafts end where their grammar forbids one. Those whose masks are late are all dropped."""
        futures.wait(self._masks.values(), patience_seconds)
        for request, future in self._masks.items():
            draft, masks = self._drafts[request], future.result() if future.done() else []
            self._drafts[request] = Draft(draft.tokens[: len(masks)], draft.logits, masks)
        return self._drafts
