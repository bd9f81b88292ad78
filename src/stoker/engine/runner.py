"""Turns the scheduler's chunks into a step on every rank, and samples its tokens. The engine waits for those."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from stoker.engine.batch import Order, Orders
from stoker.engine.logprobs import Scores
from stoker.engine.request import Request
from stoker.engine.sampler import Sampler
from stoker.engine.scheduler import Chunk
from stoker.engine.stepper import Stepper
from stoker.experts.schedule import ExpertSchedule
from stoker.parallel.leader import JointMark, Team
from stoker.state.lending import LendingPages
from stoker.state.offload.completion import Transfer


@dataclass
class Flight:
    """A queued step. Its results are valid once `done` has passed."""

    sampling: list[Chunk]
    tokens: Tensor | None = None  # one for each of those
    scores: Scores | None = None
    prompt_scores: list[tuple[Chunk, int, Scores]] = field(default_factory=list)  # with the first one's position
    done: torch.Event | JointMark | None = None
    decoded: int = 0  # tokens, if it ran one of every sequence
    prefilled: int = 0  # tokens, otherwise
    transfers: list[Transfer] = field(default_factory=list)  # that start when it has ended
    launched: float = field(default_factory=time.perf_counter)


class Runner:
    def __init__(
        self,
        stepper: Stepper,
        sampler: Sampler,
        decode_experts: Sequence[ExpertSchedule],  # decode steps take them in turn
        lending: LendingPages | None,  # the scheduler's pages, if the cache borrows from them
        team: Team | None,
    ) -> None:
        self.stepper, self.lending, self.team = stepper, lending, team
        self._sampler, self._device = sampler, stepper.device
        self.take_turns(decode_experts)

    def take_turns(self, decode_experts: Sequence[ExpertSchedule]) -> None:
        """Later decode steps use these in turn. They are among those that it was made with."""
        self._turns = itertools.cycle([self.stepper.decode_experts.index(each) for each in decode_experts])

    def set_budget(self, nbytes: int, step_tokens: int) -> str | None:
        """For every rank. Returns why one cannot keep to it, if so."""
        answers = self.team.ask("budget", nbytes, step_tokens) if self.team else []
        refusals = [self.stepper.set_budget(nbytes, step_tokens), *(answer.result() for answer in answers)]
        return next(filter(None, refusals), None)

    def sample_idle(self, requests: Sequence[Request]) -> None:
        """Only while no request is running."""
        chunks = [Chunk(request, row, 0, 1, True, True, 0, []) for row, request in enumerate(requests)]
        self._sample(self.stepper.idle_logits(len(chunks)), Flight(chunks))

    def abandon_step(self) -> None:
        """After a launch that broke off. No sequence's state can be trusted."""
        self.stepper.prefill_experts.abandon_step()

    def launch(self, chunks: Sequence[Chunk]) -> Flight:
        sequences, is_decode = list(map(Order.of, chunks)), all(chunk.tokens == 1 for chunk in chunks)
        windows = self.stepper.pool.slide_windows([order.span for order in sequences])
        turn = next(self._turns) if is_decode else None
        orders = Orders(sequences, windows, turn, self.lending.before_step(is_decode) if self.lending else None)
        if not self.team:
            return self._lead(chunks, orders)
        with self.team.step(orders) as for_all:
            flight = self._lead(chunks, orders)
        flight.done = for_all(cast(torch.Event | None, flight.done))
        return flight

    def _lead(self, chunks: Sequence[Chunk], orders: Orders) -> Flight:
        flight = Flight([chunk for chunk in chunks if chunk.samples], decoded=len(chunks) * orders.is_decode)
        flight.prefilled, lookups = orders.tokens - flight.decoded, self.stepper.lookups
        for chunk in chunks:
            if chunk.admitted:
                self._sampler.admit(chunk.request, chunk.row)

        def stage(first_token: int) -> None:
            assert lookups
            lookups.stage(chunks, first_token, self.stepper.sampled)

        def score(index: int, first: int, logits: Tensor) -> None:
            request = chunks[index].request
            following = self._device.upload(torch.tensor(request.tokens[first + 1 : first + 1 + len(logits)]))
            scores = Scores(logits, following, request.sampling.prompt_logprobs or 0)
            flight.prompt_scores.append((chunks[index], first, scores))

        if (logits := self.stepper.begin(orders, stage, score)) is not None:
            self._sample(logits, flight)
        flight.done = self.stepper.end(orders)
        if lookups:
            lookups.look_ahead(chunks)
        return flight

    def _sample(self, logits: Tensor, flight: Flight) -> None:
        requests = [chunk.request for chunk in flight.sampling]
        rows = self._device.upload(torch.tensor([chunk.row for chunk in flight.sampling]))
        tokens = self._sampler.sample(logits, requests, [chunk.end for chunk in flight.sampling], rows)
        self.stepper.sampled.scatter_(0, rows, tokens.int())
        flight.tokens = tokens.to("cpu", non_blocking=True)
        tops = [request.sampling.logprobs for request in requests if request.sampling.logprobs is not None]
        flight.scores = Scores(logits, tokens, max(tops)) if tops else None
