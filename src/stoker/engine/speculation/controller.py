"""Picks each decode step's drafts: the choice that promises the most tokens per second, which may be none."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker.engine.request import Request
from stoker.engine.speculation.costs import StepCosts, StepWork
from stoker.engine.speculation.drafter import Drafter, Proposal
from stoker.engine.speculation.lookup import LookupDrafter
from stoker.engine.speculation.mtp import MtpDrafter
from stoker.engine.step import Drafts, Step
from stoker.options import MAX_DRAFT_TOKENS
from stoker.planning.speculation import Speculation

_LEAST_GAIN = 1.03  # over a plain step, since the estimates are noisy
# A row's cost can be learned only if steps of both kinds occur. So a run of steps with drafts is broken by a plain
# step, and a run of plain steps by a trial, which drafts as if no cost were above its prior. Each pair holds the first
# and the largest limit on such a run. A limit doubles whenever it is reached.
_RUN_WITH_DRAFTS, _PLAIN_RUN = (3, 48), (48, 192)
_MOST_MIN_CONFIDENCE = 0.6


@dataclass
class DraftCounts:
    """Totals over all requests. Drafts that were dropped before they ran are not counted."""

    steps: int = 0  # the times that a sequence had drafts
    drafted_tokens: int = 0
    accepted_by_depth: list[int] = field(default_factory=lambda: [0] * MAX_DRAFT_TOKENS)


class DraftPlan(NamedTuple):
    query_len: int  # of every sequence, since a CUDA graph has one shape
    drafts: list[Drafts]  # for each sequence


class _Offer(NamedTuple):
    """The first `depth` drafts of a proposal."""

    accepted: float = 0.0  # the expected number
    used: float = 0.0
    depth: int = 0
    tokens: Sequence[int] = ()

    @property
    def head_depth(self) -> int:
        return 0 if self.tokens else self.depth


class Controller:
    """It holds host data only."""

    def __init__(self, speculation: Speculation, costs: StepCosts) -> None:
        self.counts = DraftCounts()
        self.must_repeat = speculation.must_repeat
        self._speculation, self._costs = speculation, costs
        self._drafters: dict[Request, list[Drafter]] = {}
        self._steps_with_drafts = self._plain_steps = 0  # in a row
        self._most_with_drafts, self._most_plain = _RUN_WITH_DRAFTS[0], _PLAIN_RUN[0]

    def choose(self, requests: Sequence[Request], limits: Sequence[int], max_query_len: int) -> DraftPlan | None:
        """Each request may have as many drafts accepted as its limit. Returns None for a plain step."""
        batch, all_lens = self._speculation.shapes_for(len(requests))
        query_lens = [query_len for query_len in all_lens if query_len <= max_query_len]
        if needs_plain := self._steps_with_drafts >= self._most_with_drafts:
            self._most_with_drafts = min(2 * self._most_with_drafts, _RUN_WITH_DRAFTS[1])
        if needs_plain or not query_lens:
            self._steps_with_drafts = 0
            return None
        most = min(self._speculation.max_depth, query_lens[-1] - 1)
        proposals = [self._proposals(each, min(most, limit)) for each, limit in zip(requests, limits, strict=True)]
        is_trial = self._plain_steps >= self._most_plain
        shares = self._costs.hopeful_shares if is_trial else self._costs.shares
        plain_rate = len(requests) / StepWork(len(requests) - 1, 0, 0).time(shares)
        # A draft is worth running if it is accepted at least this often.
        break_even = plain_rate * (shares.used_rows - shares.unused_rows)
        head_price = plain_rate * shares.head_depth
        best, best_rate = None, _LEAST_GAIN * plain_rate
        for depth in range(1, most + 1) if any(proposals) else ():
            query_len = next(query_len for query_len in query_lens if query_len > depth)
            offers = [_best_offer(own, depth, break_even, head_price) for own in proposals]
            used = len(requests) + sum(offer.used for offer in offers)
            work = StepWork(used - 1, batch * query_len - used, max(offer.head_depth for offer in offers))
            if (rate := (len(requests) + sum(offer.accepted for offer in offers)) / work.time(shares)) > best_rate:
                best, best_rate = (query_len, offers), rate
        if not best:
            self._steps_with_drafts, self._plain_steps = 0, self._plain_steps + 1
            return None
        self._most_plain = min(2 * self._most_plain, _PLAIN_RUN[1]) if is_trial else _PLAIN_RUN[0]
        self._steps_with_drafts, self._plain_steps = self._steps_with_drafts + 1, 0
        min_confidence = min(_MOST_MIN_CONFIDENCE, break_even * best_rate / plain_rate)
        if any(request.bench.accept for request in requests):  # a random head is never confident
            min_confidence = 0.0
        return DraftPlan(best[0], [Drafts(offer.depth, offer.tokens, min_confidence) for offer in best[1]])

    def add_time(self, step: Step, used_drafts: int, seconds: float) -> None:
        """Call it with every decode step."""
        batch, query_lens = self._speculation.shapes_for(len(step.sequences))
        if query_lens:
            used = len(step.sequences) + used_drafts
            rows = batch * step.sequences[0].query_len if step.has_drafts else used
            self._costs.add(StepWork(used - 1, rows - used, step.head_depth), seconds)

    def observe(self, request: Request, drafts: Drafts, used: int, accepted: int) -> None:
        self.counts.steps += used > 0
        self.counts.drafted_tokens += used
        for depth in range(accepted):
            self.counts.accepted_by_depth[depth] += 1
        if drafters := self._drafters.get(request):
            drafters[0 if drafts.tokens else -1].observe(drafts.depth, used, accepted)

    def forget(self, request: Request) -> None:
        self._drafters.pop(request, None)

    def _proposals(self, request: Request, depth: int) -> list[Proposal]:
        if request not in self._drafters:
            drafters = self._drafters[request] = []
            if self._speculation.has_lookup and not request.bench.accept:
                drafters.append(LookupDrafter(request.max_len))
            if self._speculation.has_mtp:
                drafters.append(MtpDrafter())
        proposals = (drafter.propose(request, depth) for drafter in self._drafters[request] if depth > 0)
        return [proposal for proposal in proposals if proposal]


def _best_offer(proposals: Sequence[Proposal], depth: int, break_even: float, head_price: float) -> _Offer:
    """Cuts each proposal at `depth` or where it stops paying, and returns the one that gains the most tokens."""
    offers = [_Offer()]
    for proposal in proposals:
        chances = list(zip(proposal.accepted[:depth], proposal.used, strict=False))
        count = next((at for at, (accepted, used) in enumerate(chances) if accepted <= break_even * used), depth)
        count = min(count, len(chances))
        offers.append(_Offer(sum(proposal.accepted[:count]), sum(proposal.used[:count]), count, proposal.tokens))
    return max(offers, key=lambda offer: offer.accepted - break_even * offer.used - head_price * offer.head_depth)
