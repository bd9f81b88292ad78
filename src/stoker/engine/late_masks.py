"""Lets the batch go on without a request whose grammar mask is late.

A mask is computed while the forward pass runs, and is nearly always ready in time. If it is not, the request's logits
are set aside, and it is sampled with whichever later step finds its mask ready. The scheduler skips it meanwhile,
because it has no token to compute.
"""

from collections.abc import Iterable, Sequence
from concurrent import futures

import torch
from torch import Tensor

from stoker.engine.request import Request


class LateMasks:
    def __init__(self) -> None:
        self._logits: dict[Request, Tensor] = {}

    def __bool__(self) -> bool:
        return bool(self._logits)

    def take_ready(
        self, requests: Sequence[Request], logits: Tensor | None, patience_seconds: float
    ) -> tuple[Sequence[Request], Tensor | None]:
        """Returns the requests that can be sampled now, from these and from earlier steps, and their logits.

        It first waits up to `patience_seconds` for the masks of `requests`, which have a row of `logits` each.
        """
        if masks := _masks(requests):
            futures.wait(masks, patience_seconds)
        if not self._logits and all(request.needs_token and request.has_mask for request in requests):
            return requests, logits
        candidates = self._logits | dict(zip(requests, () if logits is None else logits, strict=True))
        ready, self._logits = {}, {}
        for request, row in candidates.items():
            if not request.needs_token:  # it has finished, or has been preempted and will be computed again
                continue
            if request.has_mask:
                ready[request] = row
            else:
                self._logits[request] = row.clone() if request in requests else row
        return list(ready), torch.stack(list(ready.values())) if ready else None

    def wait(self, seconds: float) -> None:
        """Waits until the mask of any request that was set aside is ready."""
        futures.wait(_masks(self._logits), seconds, futures.FIRST_COMPLETED)

    def forget(self, request: Request) -> None:
        self._logits.pop(request, None)


def _masks(requests: Iterable[Request]) -> list[futures.Future[bytes]]:
    return [request.constraint.mask for request in requests if request.constraint and request.needs_token]
