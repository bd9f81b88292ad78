"""Measures how fast the link and the CPU each get through a miss, which decides how `hybrid` shares them."""

import statistics
import time
from collections.abc import Callable

import torch

from stoker.experts.bank import ExpertBank
from stoker.experts.cache import ExpertCache
from stoker.hardware.device import Device
from stoker.kernels.cpu import CpuKernels
from stoker.kernels.ops import Routed, Slots
from stoker.kernels.placement import PAIRS, Placement, SplitRule

_LINK_BYTES = 1 << 30  # keeps the link busy for 20 ms or more
_CPU_BYTES = 1 << 28
_SETTLE_SECONDS = 0.3  # for our new threads to spread over the cores, and those that loaded the bank to stop spinning
_MANY_TOKENS = 16
_TICKS_PER_SECOND = 10**7


def measure_split(device: Device, cache: ExpertCache, threads: int) -> SplitRule:
    """Both draw on the same DRAM, so they are timed together. It overwrites slot 0: the cache must still be empty."""
    if not device.is_gpu:  # the "link" is a copy by the same cores
        return SplitRule(max_promotions=1, link_cost=1, cpu_cost=1)
    bank, cpu = cache.bank, CpuKernels(threads)
    one_token, many_tokens = _timer(cpu, bank, 1), _timer(cpu, bank, _MANY_TOKENS)
    copies = max(1, min(bank.experts, _LINK_BYTES // bank.slot_bytes))
    rounds = max(1, min(64, _LINK_BYTES // (copies * bank.slot_bytes)))
    pairs = [number for expert in range(copies) for number in (expert, 0)]
    transfers = torch.tensor([copies] * PAIRS + pairs, dtype=torch.int32, device=device.torch)
    placement = Placement.empty(transfers, transfers)
    cache.fetch(0, placement)  # compiles
    settled = time.perf_counter() + _SETTLE_SECONDS
    while time.perf_counter() < settled:
        one_token(-1)

    start = device.mark(timed=True)
    for layer in range(rounds):
        cache.fetch(layer % len(bank.layouts), placement)
    end = device.mark(timed=True)
    samples = range(max(3, min(200, _CPU_BYTES // bank.slot_bytes)))
    cpu_seconds = statistics.median(one_token(sample) for sample in samples)
    token_seconds = statistics.median(many_tokens(len(samples) + sample) for sample in samples[:9]) / _MANY_TOKENS
    assert start and end
    end.synchronize()
    link_seconds = start.elapsed_time(end) / 1000 / (rounds * copies)
    link, one, each = (max(1, round(s * _TICKS_PER_SECOND)) for s in (link_seconds, cpu_seconds, token_seconds))
    return SplitRule(max_promotions=1, link_cost=link, cpu_cost=one, cpu_token_cost=each)


def _timer(cpu: CpuKernels, bank: ExpertBank, tokens: int) -> Callable[[int], float]:
    """Times one expert on this many tokens. Each sample takes another one from the bank, so that it is in DRAM."""
    layout = bank.layouts[-1]
    candidates = [bank.records.offsets[index] for index, other in enumerate(bank.layouts) if other == layout]
    slots = Slots(bank.records.memory, torch.cat(candidates).flip(0))
    x = torch.ones(tokens, layout.hidden, dtype=torch.bfloat16)
    routed = Routed(x, torch.zeros(tokens, 1, dtype=torch.int32), torch.ones(tokens, 1, dtype=torch.float32))
    replay = cpu.capture(lambda: cpu.experts(routed, layout, slots, None, torch.empty_like(x)))

    def seconds(sample: int) -> float:
        routed.routes.fill_(sample % len(slots.offsets))
        began = time.perf_counter()
        replay()
        return time.perf_counter() - began

    return seconds
