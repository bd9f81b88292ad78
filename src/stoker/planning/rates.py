"""The rates that the estimates of speed divide by: measured, taken from the makers' figures, or assumed.

docs/architecture.md gives the formulas, and the measurements that the constants come from.
"""

from dataclasses import asdict, dataclass, replace

from stoker.experts.calibration.costs import Calibration
from stoker.hardware.machine import Machine
from stoker.planning.plan import Plan
from stoker.planning.sizes import ModelSizes

_GPU_SHARE, _LINK_SHARE, _RAM_SHARE = 0.9, 0.75, 0.8  # of the maker's peak bandwidth
# A prompt reaches this share of a card's peak arithmetic, until the work around the matrix products bounds it.
_PROMPT_SHARE, _MOST_PROMPT_TFLOPS = 0.45, 170.0
_CORE_GB_S, _CORE_TFLOPS = 15, 0.075
_CORE_WEIGHTS_PER_S = 14e9  # that a core decodes, or half as many from a codebook's rows
_DISK_GB_S, _READING_CORE_GB_S = 2.0, 1.0  # an NVMe drive, and a core that reads and repacks


@dataclass(frozen=True)
class Rates:
    """What one rank reaches, given its share of the host."""

    gpu_gb_s: float
    link_gb_s: float
    cpu_gb_s: float  # through experts
    ram_gb_s: float  # the link and the CPU together, which both read RAM
    gpu_tflops: float  # over a whole prompt
    cpu_tflops: float


@dataclass(frozen=True)
class _Typical:
    gpu_gb_s: float
    gpu_tflops: float
    link_gb_s: float = 20
    cpu_gb_s: float = 45


# The size of a card's memory predicts its class, and that of its host, fairly well.
_TYPICAL_FROM_GIB = {
    0: _Typical(270, 30),
    10: _Typical(500, 55),
    18: _Typical(950, 120),
    60: _Typical(3000, 989, 48, 85),
}


def rates_of(plan: Plan, machine: Machine, sizes: ModelSizes, calibration: Calibration | None) -> Rates:
    rates = _unmeasured(plan.cpu_threads, machine, sizes)
    if calibration:
        rates = _with_measured(rates, calibration, sizes)
    return Rates(**{name: float(f"{rate:.3g}") for name, rate in asdict(rates).items()})


def disk_gb_s(plan: Plan, sizes: ModelSizes) -> float:
    return min(_DISK_GB_S / sizes.ranks, plan.cpu_threads * _READING_CORE_GB_S)


def _unmeasured(threads: int, machine: Machine, sizes: ModelSizes) -> Rates:
    card_gib, peak = machine.gpu.total_bytes / 2**30 if machine.gpu else 0, machine.specification
    typical = _TYPICAL_FROM_GIB[max(gib for gib in _TYPICAL_FROM_GIB if gib <= card_gib)]
    link = _LINK_SHARE * peak.link_gb_s if peak.link_gb_s else typical.link_gb_s
    cpu, ram = typical.cpu_gb_s / sizes.ranks, typical.cpu_gb_s / sizes.ranks + link
    if peak.ram_gb_s:
        cpu = ram = _RAM_SHARE * peak.ram_gb_s / sizes.ranks
    weights_per_s = _CORE_WEIGHTS_PER_S / (2 if sizes.arithmetic.has_grid_experts else 1)
    return Rates(
        gpu_gb_s=_GPU_SHARE * peak.gpu_gb_s if peak.gpu_gb_s else typical.gpu_gb_s,
        link_gb_s=min(link, ram),
        cpu_gb_s=min(cpu, threads * min(_CORE_GB_S, weights_per_s * _bytes_per_weight(sizes) / 1e9)),
        ram_gb_s=ram,
        gpu_tflops=_prompt_tflops(peak.gpu_tflops or typical.gpu_tflops),
        cpu_tflops=threads * _CORE_TFLOPS,
    )


def _bytes_per_weight(sizes: ModelSizes) -> float:
    """The average size of the weights that bound the CPU's speed: the experts', or in a dense model all of them."""
    if sizes.is_dense:
        return sizes.dense_bytes / (sizes.arithmetic.dense_weights + sizes.vocab_size * sizes.hidden_size / sizes.ranks)
    return sizes.expert_bytes / sizes.experts / sizes.arithmetic.expert_weights


def _with_measured(rates: Rates, calibration: Calibration, sizes: ModelSizes) -> Rates:
    """A calibration has zeros for the parts of the machine that its backend does not use."""
    rates = replace(
        rates,
        gpu_gb_s=calibration.gpu_bytes_per_s / 1e9 or rates.gpu_gb_s,
        gpu_tflops=_prompt_tflops(calibration.gpu_flops / 1e12) or rates.gpu_tflops,
        link_gb_s=calibration.link_bytes_per_s / 1e9 or rates.link_gb_s,
    )
    if calibration.dram_bytes_per_s:
        cpu_gb_s = min(calibration.dram_bytes_per_s, calibration.cpu_bytes_per_s) / 1e9
        cpu_tflops = 2 * sizes.arithmetic.expert_weights / calibration.cpu_token_seconds / 1e12
        rates = replace(rates, cpu_gb_s=cpu_gb_s, cpu_tflops=cpu_tflops)
    return replace(rates, ram_gb_s=rates.link_gb_s + rates.cpu_gb_s)  # they were timed while both ran


def _prompt_tflops(peak: float) -> float:
    return min(_PROMPT_SHARE * peak, _MOST_PROMPT_TFLOPS)
