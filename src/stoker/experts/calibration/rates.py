"""Times the GPU, the PCIe link, DRAM and the CPU's expert kernels. The bank need not be loaded."""

import itertools
import mmap
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from stoker.experts.bank import ExpertBank
from stoker.experts.cache import ExpertCache
from stoker.experts.calibration.costs import Calibration
from stoker.experts.schedule import empty_outputs
from stoker.formats import BF16, Matrix
from stoker.hardware.device import Device
from stoker.hardware.timing import start_timing
from stoker.kernels.cpu import CpuKernels
from stoker.kernels.interface import Kernels
from stoker.kernels.ops import Routed, Slots
from stoker.kernels.placement import PAIRS, Placement

LEAST_SAMPLE_BYTES = 1 << 28  # with less memory to measure in, a processor's own caches would inflate the rates
_PASSES = 5
_GPU_BYTES = 1 << 30
_GEMM_SIDE, _GEMM_CALLS = 4096, 8
_DRAM_BYTES = 1 << 31  # several times the largest caches
_LINK_BYTES = 1 << 30  # keeps the link busy for 20 ms or more
_CPU_BYTES = 1 << 27
_SETTLE_SECONDS = 0.3  # for our new threads to spread over the cores, and those that zeroed the bank to stop spinning
_MANY_TOKENS, _MANY_EXPERTS = 32, 4

Reading = Callable[[], float]  # waits for the queued work, and returns its rate


def measure(
    device: Device, kernels: Kernels, bank: ExpertBank, cache: ExpertCache | None, scratch: Tensor | None, threads: int
) -> Calibration:
    """Times the link if there is a `cache`, the GPU if there is `scratch` memory, and the CPU unless `threads` is 0.

    It zeroes `scratch` and overwrites slot 0, so both must still be unused. The bank keeps its contents.
    """
    found = Calibration(statistics.mode(bank.layouts).record_bytes)
    if scratch is not None:
        found = replace(found, gpu_bytes_per_s=_copy_rate(device, scratch), gpu_flops=_flops(device, kernels, scratch))
    start_link = link_timer(device, cache) if cache else lambda: lambda: 0.0
    if not threads:
        return replace(found, link_bytes_per_s=statistics.median(start_link()() for _ in range(_PASSES)))

    if cache is None or bank.pinned_layers < len(bank.layouts):  # a pinned bank has its pages already
        _touch(bank.records.memory)
    cpu = CpuKernels(threads)
    timers = [_expert_timer(cpu, bank, *shape) for shape in ((1, 1), (1, _MANY_EXPERTS))]
    time_many_tokens = _expert_timer(cpu, bank, _MANY_TOKENS, _MANY_EXPERTS)
    settled = time.perf_counter() + _SETTLE_SECONDS * (len(bank.records.memory) > _CPU_BYTES)
    while time.perf_counter() < settled:
        timers[0](-1)
    firsts, count = itertools.count(0, _MANY_EXPERTS), max(1, min(40, _CPU_BYTES // bank.slot_bytes))
    links, samples, many_tokens = [], [], []
    for _ in range(_PASSES):  # the link and the CPU draw on the same DRAM, so they are timed together
        link = start_link()
        samples += [[timer(next(firsts)) for timer in timers] for _ in range(count)]
        many_tokens.append(time_many_tokens(next(firsts)))
        links.append(link())
    one, many_experts = map(statistics.median, zip(*samples, strict=True))
    each_more = min(one, max(one / _MANY_EXPERTS, (many_experts - one) / (_MANY_EXPERTS - 1)))
    return replace(
        found,
        link_bytes_per_s=statistics.median(links),
        dram_bytes_per_s=_dram_rate(cpu, bank.records.memory[:_DRAM_BYTES]),
        cpu_start_seconds=one - each_more,
        cpu_expert_seconds=each_more,
        cpu_token_seconds=statistics.median(many_tokens) / (_MANY_TOKENS * _MANY_EXPERTS),
    )


def measure_memory(device: Device, memory: Tensor, threads: int) -> Calibration:
    """Times only the device's memory, which is all that bounds a dense model's decode. A GPU's `memory` is zeroed."""
    if device.is_gpu:
        return Calibration(0, gpu_bytes_per_s=_copy_rate(device, memory))
    _touch(sample := memory[:_DRAM_BYTES])
    return Calibration(0, dram_bytes_per_s=_dram_rate(CpuKernels(threads), sample))


def link_timer(device: Device, cache: ExpertCache) -> Callable[[], Reading]:
    """Returns a function that queues about a gigabyte of fetches into slot 0. Its reading is in bytes per second."""
    bank = cache.bank
    copies = max(1, min(bank.experts, _LINK_BYTES // bank.slot_bytes))
    rounds = max(1, min(64, _LINK_BYTES // (copies * bank.slot_bytes)))
    layers = [index % (bank.pinned_layers or len(bank.layouts)) for index in range(rounds)]
    pairs = [number for expert in range(copies) for number in (expert, 0)]
    transfers = torch.tensor([copies] * PAIRS + pairs, dtype=torch.int32, device=device.torch)
    placement = Placement.empty(transfers, transfers, 1)
    fetch = cache.fetch if bank.pinned_layers or bank.ring else cache.fetch_unpinned
    fetch(0, placement)  # compiles

    def fetch_all() -> None:
        for layer in layers:
            fetch(layer, placement)

    return lambda: queue_timed(device, fetch_all, copies * sum(bank.layouts[layer].record_bytes for layer in layers))


def queue_timed(device: Device, work: Callable[[], object], amount: float) -> Reading:
    """Queues `work` on the device. Its reading is `amount` divided by the seconds that it took."""
    seconds = start_timing(device, work)
    return lambda: amount / max(seconds(), 1e-6)


def _touch(memory: Tensor) -> None:
    """Gives host memory pages of its own. Untouched ones all map to one zero page, which flatters the CPU."""
    memory[:: mmap.PAGESIZE].bitwise_or_(0)


def _best_rate(device: Device, work: Callable[[], object], amount: float) -> float:
    """The best rate of several passes. All are queued before any is read, so that launches are not timed."""
    work()
    return max(reading() for reading in [queue_timed(device, work, amount) for _ in range(2 * _PASSES)])


def _copy_rate(device: Device, scratch: Tensor) -> float:
    """The bytes per second that the driver's own copy reads and writes. That copy needs no kernel to be loaded."""
    half = min(len(scratch), _GPU_BYTES) // 512 * 256
    source, target = scratch[:half].zero_(), scratch[half : 2 * half]
    return _best_rate(device, lambda: target.copy_(source), 2 * half)


def _flops(device: Device, kernels: Kernels, scratch: Tensor) -> float:
    """The FLOP/s of our own GEMM. The vendor's library would leave its code and a workspace in GPU memory."""
    side = _GEMM_SIDE
    while 8 * side**2 > len(scratch):
        side //= 2
    weights, x, out = scratch[: 8 * side**2].zero_().split([2 * side**2, 2 * side**2, 4 * side**2])
    matrix = Matrix(BF16, side, side, weights)
    x, out = x.view(torch.bfloat16).view(side, side), out.view(torch.float32).view(side, side)

    def multiply() -> None:
        for _ in range(_GEMM_CALLS):
            kernels.linear(x, matrix, out, None, 1.0, False)

    return _best_rate(device, multiply, _GEMM_CALLS * 2 * side**3)


def _dram_rate(cpu: CpuKernels, memory: Tensor) -> float:
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        cpu.read_memory(memory)
        seconds.append(time.perf_counter() - began)
    return len(memory) / min(seconds)


def _expert_timer(cpu: CpuKernels, bank: ExpertBank, tokens: int, experts: int) -> Callable[[int], float]:
    """Returns a function that times `tokens` through `experts`. Vary its first expert, so that reads hit DRAM."""
    layout = statistics.mode(bank.layouts)
    alike = [bank.records.offsets[index] for index, other in enumerate(bank.layouts) if other == layout]
    slots = Slots(bank.records.memory, torch.cat(alike).flip(0))
    x, routes = torch.ones(tokens, layout.hidden, dtype=torch.bfloat16), torch.zeros(tokens, experts, dtype=torch.int32)
    routed = Routed(x, routes, torch.ones_like(routes, dtype=torch.float32))
    replay = cpu.capture(lambda: cpu.experts(routed, layout, slots, None, empty_outputs(routed)))

    def seconds(first: int) -> float:
        routes[:] = (first + torch.arange(experts)) % len(slots.offsets)
        began = time.perf_counter()
        replay()
        return time.perf_counter() - began

    return seconds
