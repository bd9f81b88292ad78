"""The order in which one layer uses the CPU, the link and the GPU. Nothing else knows it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from stoker.experts.cache import ExpertCache
from stoker.experts.host import HostExperts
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
    """

    def __init__(
        self,
        kernels: Kernels,
        cache: ExpertCache,
        link: SideStream,
        rule: SplitRule,
        host: HostExperts | None = None,
        *,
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
        self._host = host
        self._overlap = overlap
        self._scored_tokens = scored_tokens
        self._counters = counters
        self._wait_weight = wait_weight

    def run(self, layer: int, routed: Routed, experts: DeviceExperts, residual: Tensor, scale: float) -> None:
        """Rewrites `routed.routes` to slots, with -1 for the CPU's, unless the layer has to run in waves."""
        rows, demand = new_rows(routed), self._demand(layer, routed, experts)
        if self._host is None and min(routed.routes.numel(), len(demand.experts)) > self._cache.slots_for(layer):
            experts.shared()
            self._run_in_waves(routed, demand, replace(experts, shared=lambda: None), rows)
            self._kernels.combine(rows, routed.routes, None, residual, scale)
            return

        placement, answer = self._cache.assign(demand), None
        if self._host:  # first, so that the CPU works all through the fetch and the GPU's part
            answer = self._host.mailbox, placement.host
            on_host = replace(routed, routes=placement.host, share=placement.host_share)
            self._kernels.post(self._host.mailbox, layer, on_host, placement.host_experts)
            if not self._overlap:
                with self._waiting(layer, placement):
                    self._kernels.await_answer(self._host.mailbox)
        self._run_on_device(layer, routed, placement, experts, rows)
        self._kernels.combine(rows, routed.routes, answer, residual, scale)
        # The rest of a shared expert follows while the next layer's attention leaves the link idle. Any earlier,
        # and the CPU's answer would queue behind it.
        if placement.slices > 1 or self._wait_weight:
            with self._link.branch():
                self._clock(layer, placement, _STOP)  # here, the next layer does not wait for it
                if placement.slices > 1:
                    self._cache.fetch(layer, placement, rest=True)

    def set_rule(self, rule: SplitRule) -> None:
        """For the steps that are queued after this. Graphs hold and nothing waits; `rule.shares` stays as it was."""
        values = rule.tensor(torch.device("cpu"))
        self._rule.copy_(values if self._rule.is_cpu else values.pin_memory(), non_blocking=True)

    def end_step(self) -> None:
        """A shared expert counts as a hit from the next step on, so all of it must have landed by then."""
        self._link.join()

    def abandon_step(self) -> None:
        if self._host:
            self._kernels.await_answer(self._host.mailbox)
        self._link.join()
        self._cache.clear()  # it may list an expert that was never copied

    def _demand(self, layer: int, routed: Routed, experts: DeviceExperts) -> Demand:
        bank = self._cache.bank
        is_pinned = layer < bank.pinned_layers
        return Demand(
            layer,
            ids=routed.routes,
            routes=routed.routes,
            experts=range(bank.experts),
            rule=self._rule if is_pinned else self._unpinned_rule,
            slices=bank.layouts[layer].slices if self._shares and is_pinned and experts.runs_slices else 1,
            scored_tokens=self._scored_tokens or len(routed.routes),
            counters=None if self._counters is None else self._counters[layer],
        )

    def _run_in_waves(self, routed: Routed, demand: Demand, experts: DeviceExperts, rows: Tensor) -> None:
        """For more experts than slots, with no CPU to take the rest: a cacheful of ids at a time."""
        size = self._cache.slots_for(demand.layer)
        for first in demand.experts[::size]:
            wave = replace(demand, routes=torch.empty_like(routed.routes), experts=demand.experts[first:][:size])
            placement = self._cache.assign(wave)
            self._run_on_device(demand.layer, replace(routed, routes=wave.routes), placement, experts, rows)
            self._clock(demand.layer, placement, _STOP)

    def _run_on_device(
        self, layer: int, routed: Routed, placement: Placement, experts: DeviceExperts, rows: Tensor
    ) -> None:
        """Leaves the clock running."""
        # All copies share one stream. So if a later layer evicts a slot that is still being promoted, the two
        # writes land in the order in which they were decided.
        with self._link.branch(), nullcontext() if self._link.overlaps else self._waiting(layer, placement):
            if layer < self._cache.bank.pinned_layers:
                self._cache.fetch(layer, placement)
            elif self._may_wait:
                self._cache.fetch_unpinned(layer, placement)
            fetched = self._link.mark()
        experts.shared()
        if experts.skips_inactive:
            experts(replace(routed, routes=placement.hits), self._cache.slots, rows)
            routed = replace(routed, routes=placement.fetched)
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
