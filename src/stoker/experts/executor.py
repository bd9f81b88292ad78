"""The order in which one layer uses the CPU, the link and the GPU. Nothing else knows it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from stoker.experts.cache import ExpertCache
from stoker.experts.disk.worker import DiskExperts
from stoker.experts.host import HostExperts
from stoker.experts.idle import IdleLink, Spending
from stoker.experts.schedule import DeviceExperts, new_rows
from stoker.hardware.device import SideStream
from stoker.kernels.ops import Kernels, Routed
from stoker.kernels.placement import Demand, Placement, SplitRule

_START, _STOP = -1, 1


class HybridDecodeExecutor:
    """Runs a layer's experts through the cache. Every decision is made on the device, so a step is one graph.

    Without `host` this is the offload backend: `rule` must then fetch every miss. A second instance, with its own
    rule, serves prefill; there only the last `scored_tokens` of a step count as uses, so that a long prompt leaves
    behind the experts that its end needed and does not wipe the cache.

    Only the host can fetch for a layer that is not pinned. Unless that `may_wait`, the CPU runs all its misses.

    With `disk`, what is to be fetched is staged in RAM first. Then `rule` may not share an expert, nor fetch more than
    can be staged if there is a `host`, and the link has no `idle` work.
    """

    def __init__(
        self,
        kernels: Kernels,
        cache: ExpertCache,
        link: SideStream,
        rule: SplitRule,
        host: HostExperts | None = None,
        *,
        disk: DiskExperts | None = None,
        idle: IdleLink = IdleLink(),
        overlap: bool = True,
        scored_tokens: int | None = None,
        may_wait: bool = False,
        counters: Tensor | None = None,  # [layers, COUNTERS]
        wait_weight: int = 0,  # unless 0, the time that misses take is counted, this many times over
    ) -> None:
        self._kernels = kernels
        self._cache = cache
        self._link = link
        self._shares, self._may_wait = rule.shares, may_wait
        self._rule = rule.tensor(cache.slots.memory.device)
        self._unpinned_rule = self._rule if may_wait else SplitRule(max_fetches=0).tensor(self._rule.device)
        self._host, self._disk = host, disk
        self._idle = idle
        self._guessed: dict[int, torch.Event | None] = {}  # by layer: when its guesses have landed
        self._overlap = overlap
        self._scored_tokens = scored_tokens
        self._counters = counters
        self._wait_weight = wait_weight

    def run(self, layer: int, routed: Routed, experts: DeviceExperts, residual: Tensor, scale: float) -> None:
        """Rewrites `routed.routes` to slots, with -1 for the CPU's, unless the layer has to run in waves."""
        tokens, top_k = routed.routes.shape
        spent = self._idle.spend(self._cache.bank, self._cache.size, layer, tokens, top_k, experts.guess is not None)
        rows, demand = new_rows(routed), self._demand(layer, routed, experts, spent)
        if self._host is None and min(routed.routes.numel(), len(demand.experts)) > self._wave_size(layer):
            experts.shared()
            self._run_in_waves(routed, demand, replace(experts, shared=lambda: None), rows)
            self._kernels.combine(rows, routed.routes, None, residual, scale)
            return

        placement, answer = self._assign(routed, demand), None
        if self._host:  # first, so that the CPU works all through the fetch and the GPU's part
            answer = self._host.mailbox, placement.host
            on_host = replace(routed, routes=placement.host, share=placement.host_share)
            self._kernels.post(self._host.mailbox, layer, on_host, placement.host_experts)
            if not self._overlap:
                with self._waiting(layer, placement):
                    self._kernels.await_answer(self._host.mailbox)
        fetched = self._fetch(layer, placement)
        if spent.stream:
            self._fetch_guess(layer + 1, self._cache.guess(layer + 1, None, spent.stream, None))
        left, guess = self._run_hits(layer, routed, placement, experts, rows), None
        if spent.guess and experts.guess:
            guess = self._cache.guess(layer + 1, experts.guess(), spent.guess, self._counters_of(layer + 1))
        self._run_fetched(layer, left, placement, fetched, experts, rows)
        self._kernels.combine(rows, routed.routes, answer, residual, scale)
        # The next layer's attention leaves the link idle. Any earlier, and the CPU's answer would queue behind these.
        if spent.promotion or self._wait_weight:
            with self._link.branch():
                self._clock(layer, placement, _STOP)  # here, the next layer does not wait for it
                if spent.promotion:
                    self._cache.promote(placement)
        if guess:
            self._fetch_guess(layer + 1, guess)

    def set_rule(self, rule: SplitRule) -> None:
        """For the steps that are queued after this. Graphs hold and nothing waits; `rule.shares` stays as it was."""
        values = rule.tensor(torch.device("cpu"))
        self._rule.copy_(values if self._rule.is_cpu else values.pin_memory(), non_blocking=True)

    def end_step(self) -> None:
        """A promoted expert counts as a hit from the next step on, so all of it must have landed by then."""
        self._link.join()
        self._guessed.clear()

    def abandon_step(self) -> None:
        if self._host:
            self._kernels.await_answer(self._host.mailbox)
        self.end_step()
        self._cache.clear()  # it may list an expert that was never copied

    def _demand(self, layer: int, routed: Routed, experts: DeviceExperts, spent: Spending) -> Demand:
        bank = self._cache.bank
        is_pinned = layer < bank.pinned_layers
        # Streaming could overwrite the slot that a shared expert has borrowed.
        shares = self._shares and is_pinned and experts.runs_slices and not spent.stream
        return Demand(
            layer,
            ids=routed.routes,
            routes=routed.routes,
            experts=range(bank.experts),
            rule=self._rule if is_pinned else self._unpinned_rule,
            slices=bank.layouts[layer].slices if shares else 1,
            scored_tokens=self._scored_tokens or len(routed.routes),
            counters=self._counters_of(layer),
            idle_bytes=spent.promotion,
        )

    def _assign(self, routed: Routed, demand: Demand) -> Placement:
        """Staging comes before the CPU's share is posted, since both use one mailbox, and both wait for one disk."""
        placement = self._cache.assign(demand)
        if self._disk and (demand.layer < self._cache.bank.pinned_layers or self._may_wait):
            with self._waiting(demand.layer, placement):
                self._disk.stage(self._kernels, demand.layer, routed, placement, scored=self._scored_tokens is None)
        return placement

    def _wave_size(self, layer: int) -> int:
        slots = self._cache.slots_for(layer)
        return min(slots, self._disk.most_staged) if self._disk else slots

    def _counters_of(self, layer: int) -> Tensor | None:
        return None if self._counters is None else self._counters[layer]

    def _run_in_waves(self, routed: Routed, demand: Demand, experts: DeviceExperts, rows: Tensor) -> None:
        """For more experts than slots, with no CPU to take the rest: a cacheful of ids at a time."""
        size = self._wave_size(demand.layer)
        for first in demand.experts[::size]:
            wave = replace(demand, routes=torch.empty_like(routed.routes), experts=demand.experts[first:][:size])
            placement = self._assign(routed, wave)
            fetched = self._fetch(demand.layer, placement)
            left = self._run_hits(demand.layer, replace(routed, routes=wave.routes), placement, experts, rows)
            self._run_fetched(demand.layer, left, placement, fetched, experts, rows)
            self._clock(demand.layer, placement, _STOP)

    def _fetch(self, layer: int, placement: Placement) -> torch.Event | None:
        # All copies share one stream. So two writes to one slot land in the order in which they were decided.
        with self._link.branch(), nullcontext() if self._link.overlaps else self._waiting(layer, placement):
            if layer < self._cache.bank.pinned_layers:
                self._cache.fetch(layer, placement)
            elif self._may_wait:
                self._cache.fetch_unpinned(layer, placement)
            return self._link.record_event()

    def _fetch_guess(self, layer: int, placement: Placement) -> None:
        with self._link.branch():
            self._cache.fetch(layer, placement)
            self._guessed[layer] = self._link.record_event()

    def _run_hits(
        self, layer: int, routed: Routed, placement: Placement, experts: DeviceExperts, rows: Tensor
    ) -> Routed:
        """Returns the routes that are left to the device."""
        experts.shared()
        self._link.wait_for(self._guessed.pop(layer, None))
        if not experts.skips_inactive:
            return routed
        experts(replace(routed, routes=placement.hits), self._cache.slots, rows)
        return replace(routed, routes=placement.fetched)

    def _run_fetched(
        self,
        layer: int,
        routed: Routed,
        placement: Placement,
        fetched: torch.Event | None,
        experts: DeviceExperts,
        rows: Tensor,
    ) -> None:
        """Leaves the clock running."""
        self._clock(layer, placement, _START)
        self._link.wait_for(fetched)
        experts(replace(routed, share=placement.device_share), self._cache.slots, rows)

    def _clock(self, layer: int, placement: Placement, sign: int) -> None:
        if self._wait_weight and self._counters is not None:
            self._kernels.add_clock(self._counters[layer], placement, sign * self._wait_weight)

    @contextmanager
    def _waiting(self, layer: int, placement: Placement) -> Iterator[None]:
        self._clock(layer, placement, _START)
        yield
        self._clock(layer, placement, _STOP)
