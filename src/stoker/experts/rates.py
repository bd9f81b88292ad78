"""Measures how fast the link and the CPU each get through a miss, which decides how `hybrid` shares them."""

import itertools
import logging
import statistics
import time
from collections.abc import Callable

import torch

from stoker.experts.bank import ExpertBank
from stoker.experts.cache import ExpertCache
from stoker.experts.schedule import new_rows
from stoker.hardware.device import Device
from stoker.kernels.cpu import CpuKernels
from stoker.kernels.ops import Routed, Slots
from stoker.kernels.placement import PAIRS, Placement, SplitRule

log = logging.getLogger("stoker")

_LINK_BYTES = 1 << 30  # keeps the link busy for 20 ms or more
_CPU_BYTES = 1 << 27
_SETTLE_SECONDS = 0.3  # for our new threads to spread over the cores, and those that zeroed the bank to stop spinning
_MANY_TOKENS, _MANY_EXPERTS = 16, 4
# The rest of a shared expert crosses the link between two layers. Of a larger one, it would delay the next fetch.
_SHARE_BELOW_SECONDS = 200e-6
_AFTER_FETCH_SECONDS = 11e-6  # two more launches follow a fetch, which favours the CPU by that much
_TICKS_PER_SECOND = 10**7
# Assumed: the driver copies at one core's rate, and all cores together read four times as fast.
_UNPINNED_RULE = SplitRule(link_cost=16, cpu_cost=4, cpu_token_cost=1)


def measure_split(device: Device, cache: ExpertCache, threads: int) -> SplitRule:
    """Both draw on the same DRAM, so they are timed together. The bank need not be loaded yet.

    It overwrites slot 0, so the cache must still be empty.
    """
    if not device.is_gpu:  # the "link" is a copy by the same cores
        return SplitRule(link_cost=1, cpu_cost=1, shares=True)
    if not cache.bank.pinned_layers:
        return _UNPINNED_RULE
    bank, cpu = cache.bank, CpuKernels(threads)
    timers = [_timer(cpu, bank, *shape) for shape in ((1, 1), (1, _MANY_EXPERTS), (_MANY_TOKENS, 1))]
    copies = max(1, min(bank.experts, _LINK_BYTES // bank.slot_bytes))
    rounds = max(1, min(64, _LINK_BYTES // (copies * bank.slot_bytes)))
    pairs = [number for expert in range(copies) for number in (expert, 0)]
    transfers = torch.tensor([copies] * PAIRS + pairs, dtype=torch.int32, device=device.torch)
    placement = Placement.empty(transfers, transfers, 1)
    cache.fetch(0, placement)  # compiles
    settled = time.perf_counter() + _SETTLE_SECONDS
    while time.perf_counter() < settled:
        timers[0](-1)

    start = device.mark(timed=True)
    for layer in range(rounds):
        cache.fetch(layer % bank.pinned_layers, placement)
    end = device.mark(timed=True)
    firsts = itertools.count(0, _MANY_EXPERTS)
    samples = [[timer(next(firsts)) for timer in timers] for _ in range(max(1, min(40, _CPU_BYTES // bank.slot_bytes)))]
    one, many_experts, many_tokens = map(statistics.median, zip(*samples, strict=True))
    assert start and end
    end.synchronize()
    link = start.elapsed_time(end) / 1000 / (rounds * copies)
    log.info("One missed expert takes the link %.0f µs and the CPU %.0f µs", link * 1e6, one * 1e6)
    each_more = min(one, max(one / _MANY_EXPERTS, (many_experts - one) / (_MANY_EXPERTS - 1)))
    return SplitRule(
        link_cost=_ticks(link),
        cpu_cost=_ticks(each_more),
        cpu_token_cost=_ticks(many_tokens / _MANY_TOKENS),
        cpu_start_cost=_ticks(one - each_more - _AFTER_FETCH_SECONDS),
        shares=link < _SHARE_BELOW_SECONDS,
    )


def _ticks(seconds: float) -> int:
    return max(1, round(seconds * _TICKS_PER_SECOND))


def _timer(cpu: CpuKernels, bank: ExpertBank, tokens: int, experts: int) -> Callable[[int], float]:
    """Times this many tokens through this many experts, from a given one on: fresh ones come from DRAM."""
    layout = statistics.mode(bank.layouts)
    alike = [bank.records.offsets[index] for index, other in enumerate(bank.layouts) if other == layout]
    slots = Slots(bank.records.memory, torch.cat(alike).flip(0))
    x, routes = torch.ones(tokens, layout.hidden, dtype=torch.bfloat16), torch.zeros(tokens, experts, dtype=torch.int32)
    routed = Routed(x, routes, torch.ones_like(routes, dtype=torch.float32))
    replay = cpu.capture(lambda: cpu.experts(routed, layout, slots, None, new_rows(routed)))

    def seconds(first: int) -> float:
        routes[:] = (first + torch.arange(experts)) % len(slots.offsets)
        began = time.perf_counter()
        replay()
        return time.perf_counter() - began

    return seconds
