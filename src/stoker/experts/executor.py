"""The order in which one layer uses the CPU, the link and the GPU. Nothing else knows it."""

from dataclasses import replace

import torch
from torch import Tensor

from stoker.experts.cache import ExpertCache
from stoker.experts.host import HostExperts
from stoker.experts.schedule import DeviceExperts, new_rows
from stoker.hardware.device import SideStream
from stoker.kernels.ops import Kernels, Routed
from stoker.kernels.placement import Placement, SplitRule


class HybridDecodeExecutor:
    """Runs a layer's experts through the cache. Every decision is made on the device, so a step is one graph.

    Without `host` this is the offload backend: `rule` must then fetch every miss. A second instance, with its own
    rule, serves prefill; there only the last `scored_tokens` of a step count as uses, so that a long prompt leaves
    behind the experts that its end needed and does not wipe the cache.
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
        counters: Tensor | None = None,  # [layers, 4] int64: active, missing and fetched experts
    ) -> None:
        self._kernels = kernels
        self._cache = cache
        self._link = link
        self._rule = rule.tensor(cache.slots.memory.device)
        self._promotes = rule.max_promotions > 0
        self._host = host
        self._overlap = overlap
        self._scored_tokens = scored_tokens
        self._counters = counters

    def run(self, layer: int, routed: Routed, experts: DeviceExperts, residual: Tensor, scale: float) -> None:
        """Rewrites `routed.routes` to slots, with -1 for the CPU's, unless the layer has to run in waves."""
        rows, everyone = new_rows(routed), range(self._cache.bank.experts)
        answer = None
        if self._host is None and min(routed.routes.numel(), len(everyone)) > self._cache.size:
            # More experts than slots, and no CPU to take the rest: they run in waves, a cacheful of ids at a time.
            for first in everyone[:: self._cache.size]:
                wave = replace(routed, routes=torch.empty_like(routed.routes))
                placement = self._assign(layer, routed.routes, wave.routes, everyone[first : first + self._cache.size])
                self._run_on_device(layer, wave, placement, experts, rows)
        else:
            placement = self._assign(layer, routed.routes, routed.routes, everyone)
            if self._host:  # first, so that the CPU works all through the fetch and the GPU's part
                answer = self._host.mailbox, placement.host
                self._kernels.post(
                    self._host.mailbox, layer, replace(routed, routes=placement.host), placement.host_experts
                )
                if not self._overlap:
                    self._kernels.await_answer(self._host.mailbox)
            self._run_on_device(layer, routed, placement, experts, rows)
        self._kernels.combine(rows, routed.routes, answer, residual, scale)

    def end_step(self) -> None:
        """Promoted experts count as hits from the next step on, so their copies must have landed by then."""
        self._link.join()

    def _assign(self, layer: int, ids: Tensor, routes: Tensor, experts: range) -> Placement:
        counters = None if self._counters is None else self._counters[layer]
        return self._cache.assign(layer, ids, routes, self._rule, experts, self._scored_tokens or len(ids), counters)

    def _run_on_device(
        self, layer: int, routed: Routed, placement: Placement, experts: DeviceExperts, rows: Tensor
    ) -> None:
        # All copies share one stream. So if a later layer evicts a slot that is still being promoted, the two
        # writes land in the order in which they were decided.
        with self._link.branch():
            self._cache.fetch(layer, placement)
            fetched = self._link.mark()
            if self._promotes:
                self._cache.fetch(layer, placement, promotions=True)
        if experts.skips_inactive:
            experts(replace(routed, routes=placement.hits), self._cache.slots, rows)
            routed = replace(routed, routes=placement.fetched)
        self._link.wait_for(fetched)
        experts(routed, self._cache.slots, rows)
