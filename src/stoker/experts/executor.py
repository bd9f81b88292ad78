"""The order in which one layer uses the CPU, the PCIe link and the GPU, so that all three work at once."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from stoker.experts.cache import ExpertCache
from stoker.experts.clock import NO_CLOCK, MissClock
from stoker.experts.device_path import DevicePath
from stoker.experts.host import HostExperts
from stoker.experts.idle import NO_IDLE_COPIES, IdleBudget, IdleLink
from stoker.experts.schedule import DeviceExperts, empty_outputs
from stoker.experts.staging import StagedPath
from stoker.experts.waves import needs_waves, run_in_waves
from stoker.hardware.device import SideStream
from stoker.kernels.interface import Kernels
from stoker.kernels.mailbox import Mailbox
from stoker.kernels.ops import Routed
from stoker.kernels.placement import Demand, Placement, SplitRule


class HybridDecodeExecutor:
    """Runs a layer's experts through the GPU's expert cache, and splits the misses between fetches and the CPU.

    Every decision is made on the device, so a whole step fits in one CUDA graph. Prefill uses a second instance,
    with a rule of its own.

    Args:
        rule: Decides how many misses are fetched. It must fetch all of them if there is no `host`.
        host: The CPU threads that run the other misses. Without them, this is the `offload` backend.
        stager: Stages experts before they are fetched, if the bank is on disk or has a ring. On disk, `rule` must not
            split an expert, nor (with a `host`) fetch more than can be staged, and `idle` must copy nothing.
        for_unpinned: Adapts `rule` to the layers that are not pinned. With a `host`, it must keep within the ring.
        aside: The stream on which router prefetch runs the next layer's router, beside this layer's hits.
        idle: What to prefetch and promote while the link has no misses to copy.
        overlap: If false, the GPU waits for the CPU's share before it starts on its own.
        scored_tokens: Only this many of a step's last tokens count as uses for the cache policy. A long prompt then
            leaves behind the experts that its end needed, and does not wipe the cache.
        may_wait: Whether the step may block the host. The driver then copies the misses of layers that are not pinned.
            Otherwise they go through the bank's ring.
        counters: [layers, COUNTERS], to which hits, misses and copied bytes are added.
        clock: Times the waits for misses.
    """

    def __init__(
        self,
        kernels: Kernels,
        cache: ExpertCache,
        link: SideStream,
        rule: SplitRule,
        host: HostExperts | None = None,
        *,
        stager: HostExperts | None = None,
        for_unpinned: Callable[[SplitRule], SplitRule] | None = None,
        aside: SideStream | None = None,
        idle: IdleLink = NO_IDLE_COPIES,
        overlap: bool = True,
        scored_tokens: int | None = None,
        may_wait: bool = False,
        counters: Tensor | None = None,
        clock: MissClock = NO_CLOCK,
    ) -> None:
        self.idle, self._stager, self._aside = idle, stager, aside or SideStream()
        self._kernels, self._cache, self._host, self._clock = kernels, cache, host, clock
        if stager:
            self._device: DevicePath = StagedPath(cache, link, clock, may_wait, kernels, stager, scored_tokens is None)
        else:
            self._device = DevicePath(cache, link, clock, may_wait)
        self._splits_experts = rule.shares
        self._rule = rule.tensor(cache.slots.memory.device)
        self._for_unpinned = for_unpinned
        self._unpinned_rule = for_unpinned(rule).tensor(self._rule.device) if for_unpinned else self._rule
        self._overlap, self._scored_tokens = overlap, scored_tokens
        self._counters = [None] * len(cache.bank.layouts) if counters is None else counters.unbind()

    def run(self, layer: int, routed: Routed, experts: DeviceExperts, residual: Tensor, scale: float) -> None:
        """Runs one layer. Unless it needs waves, `routed.routes` is rewritten to slots, with -1 for the CPU's share."""
        cache, device, next_router = self._cache, self._device, experts.next_router
        tokens, top_k = routed.routes.shape
        budget = self.idle.budget(cache.bank, cache.size, layer, tokens, top_k, next_router)
        outputs, demand = empty_outputs(routed), self._demand(layer, routed, experts, budget)
        if self._host is None and needs_waves(device, demand):
            run_in_waves(device, self._clock, routed, demand, experts, outputs)
            self._kernels.combine(outputs, routed.routes, None, residual, scale)
            return

        placement = device.assign(routed, demand)
        # The CPU starts first, so that it works all through the fetch and the GPU's share.
        from_cpu = self._post(self._host.mailbox, layer, routed, placement) if self._host else None
        fetched = device.fetch(layer, placement)
        if budget.layer_prefetch_bytes:
            device.prefetch(layer + 1, cache.assign_prefetch(layer + 1, None, budget.layer_prefetch_bytes, None))

        # The GPU does all that needs no miss while the misses are on their way.
        experts.shared()
        predicted = None
        if budget.predicts and next_router:
            with self._aside.branch():
                ids, counters = next_router.predict(), self._counters[layer + 1]
                predicted = cache.assign_prefetch(layer + 1, ids, budget.router_prefetch_bytes, counters)
        remaining = device.run_hits(layer, routed, placement, experts, outputs)
        if predicted:
            self._aside.join()

        self._clock.start(layer, placement)
        device.run_fetched(remaining, placement, fetched, experts, outputs)
        self._kernels.combine(outputs, routed.routes, from_cpu, residual, scale)  # waits for the CPU

        # The next layer's attention leaves the link idle. Any earlier, the CPU's answer would queue behind these.
        device.finish_layer(layer, placement, promotes=budget.promotion_bytes > 0)
        if predicted:
            device.prefetch(layer + 1, predicted)

    def set_rule(self, rule: SplitRule) -> None:
        """Changes the split for steps that are queued later, without waiting. Captured graphs stay valid.

        `rule.shares` is ignored: it keeps the value that the executor was made with.
        """
        _upload(rule, self._rule)
        if self._for_unpinned:
            _upload(self._for_unpinned(rule), self._unpinned_rule)

    def end_step(self) -> None:
        self._device.join()

    def abandon_step(self) -> None:
        if worker := self._host or self._stager:
            self._kernels.await_answer(worker.mailbox)
        self.end_step()
        self._cache.clear()  # its tables may list an expert that was never copied

    def _demand(self, layer: int, routed: Routed, experts: DeviceExperts, budget: IdleBudget) -> Demand:
        bank = self._cache.bank
        is_pinned = layer < bank.pinned_layers
        # An expert that is split between the GPU and the CPU only borrows its slot, which layer prefetch could take.
        splits = self._splits_experts and is_pinned and experts.runs_slices and not budget.layer_prefetch_bytes
        return Demand(
            layer,
            ids=routed.routes,
            routes=routed.routes,
            experts=range(bank.experts),
            rule=self._rule if is_pinned else self._unpinned_rule,
            slices=bank.layouts[layer].slices if splits else 1,
            scored_tokens=self._scored_tokens or len(routed.routes),
            counters=self._counters[layer],
            idle_bytes=budget.promotion_bytes,
        )

    def _post(self, mailbox: Mailbox, layer: int, routed: Routed, placement: Placement) -> tuple[Mailbox, Tensor]:
        """Hands the CPU its share through the mailbox. Returns what `combine` needs to collect the answer."""
        on_host = replace(routed, routes=placement.host, share=placement.host_share)
        self._kernels.post(mailbox, layer, on_host, placement.host_experts)
        if not self._overlap:
            with self._clock.timing(layer, placement):
                self._kernels.await_answer(mailbox)
        return mailbox, placement.host


def _upload(rule: SplitRule, target: Tensor) -> None:
    values = rule.tensor(torch.device("cpu"))
    target.copy_(values if target.is_cpu else values.pin_memory(), non_blocking=True)
