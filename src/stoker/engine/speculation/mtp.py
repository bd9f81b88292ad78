"""The host's side of drafting with an MTP head: how often this request accepts the head's drafts."""

from itertools import accumulate
from operator import mul

from stoker.engine.request import Request
from stoker.engine.speculation.drafter import Proposal
from stoker.options import MAX_DRAFT_TOKENS

_PRIOR_RATE = 0.8  # of acceptance at one depth, as Qwen's heads have on code
_PRIOR_TRIALS = 2
# Counts fade at every step, drafted or not. So a head that was given up is tried again a few times in a thousand steps.
_DECAY = 0.99


class MtpDrafter:
    """The drafts are made on the device, as part of the step that verifies them. So this offers only their chances."""

    def __init__(self) -> None:
        # By depth: the steps that reached it with all earlier drafts accepted or used, and those that passed it.
        self._accepted, self._used = _Rates(), _Rates()

    def propose(self, request: Request, depth: int) -> Proposal:
        self._accepted.fade()
        self._used.fade()
        accepted = self._accepted.cumulative(depth)
        return Proposal(accepted, list(map(max, accepted, self._used.cumulative(depth))))

    def observe(self, depth: int, used: int, accepted: int) -> None:
        self._accepted.add(accepted, depth)
        self._used.add(used, depth)


class _Rates:
    """How often a run of drafts goes on past each depth, once it has come that far."""

    def __init__(self) -> None:
        self._passed, self._reached = [0.0] * MAX_DRAFT_TOKENS, [0.0] * MAX_DRAFT_TOKENS

    def add(self, length: int, depth: int) -> None:
        for at in range(min(length + 1, depth)):
            self._passed[at] += at < length
            self._reached[at] += 1

    def fade(self) -> None:
        self._passed, self._reached = ([_DECAY * count for count in each] for each in (self._passed, self._reached))

    def cumulative(self, depth: int) -> list[float]:
        """A depth that has seldom been reached is taken to be like the one before it."""
        rates = [_PRIOR_RATE]
        for passed, reached in zip(self._passed[:depth], self._reached, strict=False):
            rates.append((passed + _PRIOR_TRIALS * rates[-1]) / (reached + _PRIOR_TRIALS))
        return list(accumulate(rates[1:], mul))
