"""The large families, on synthetic routing, against the speed that their bytes allow."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from speed_engines import Engines, Result, Workload

from stoker.bench.protocol import measure_decode, measure_prefill
from stoker.options import Options

_COMMON = Options(random_weights=True, num_tokens=32768, max_running_requests=8, moe_cache_rate=0.25, kv_host_memory=0)
_FLASH_NEXT = replace(
    _COMMON, random_format="nvfp4", moe_cache_rate=None, moe_cache_size=8984, num_tokens=262144, ple_backend="pinned"
)
FLASH_NEXT = Workload("Qwen3.8-Flash-Next.json", None, _FLASH_NEXT, miss_rate=0.06).but(kv_cache_dtype="fp8")
LARGE = {
    "flash-next": FLASH_NEXT,
    "glm": Workload("GLM-4.7-Flash.json", None, _COMMON, miss_rate=0.2),
    "gemma": Workload("gemma-4-26B-A4B.json", None, replace(_COMMON, random_format="nvfp4"), miss_rate=0.2),
    "v4": Workload("DeepSeek-V4-Flash.json", None, _COMMON, miss_rate=0.2, layers=16),
    "v3": Workload("DeepSeek-V3.json", None, _COMMON, miss_rate=0.2, layers=8),
}
_LONG_TOKENS = 262000


def large(workload: Workload, engines: Engines) -> Iterator[Result]:
    """In turn, the GPU reads its part at its ceiling, and then the link and DRAM carry the misses at theirs."""
    bench = engines.start(workload)
    sizes, plan, found = bench.engine.sizes, bench.engine.plan, bench.ceilings
    yield {"moe_layers": sizes.layers, "expert_slots": plan.expert_slots, "cached": plan.expert_slots / sizes.experts}
    bench.decode(1, engines.tokens(bench.default_tokens(1)))  # fills the cache
    row = measure_decode(bench, 1, engines.tokens(bench.default_tokens(1)), engines.repeats)
    device, missed = row["breakdown"]["device"], row["breakdown"]["misses"]["bytes"]
    seconds = device["bytes"] / device["ceiling_gb_s"] / 1e9 + missed / (
        found.link_bytes_per_s + found.dram_bytes_per_s
    )
    yield row | {"in_turn_tok_s": round(1 / seconds, 1), "of_in_turn": round(row["tok_s"] * seconds, 3)}
    for tokens in (128, 8000):
        yield measure_prefill(bench, engines.tokens(tokens), engines.repeats)


def long_context(engines: Engines) -> Iterator[Result]:
    """The peaks are of torch's allocator, and should not grow with the prompt."""
    bench = engines.start(FLASH_NEXT)
    for tokens in (engines.tokens(_LONG_TOKENS // 16), engines.tokens(_LONG_TOKENS)):
        if is_gpu := engines.device.is_gpu:
            torch.accelerator.reset_peak_memory_stats()
        stamps = bench.run([0], tokens, 33)
        yield {
            "prompt_tokens": tokens,
            "ttft_s": round(stamps[0], 2),
            "tok_s_after": round(32 / (stamps[-1] - stamps[0]), 1),
            "peak_mib": torch.accelerator.max_memory_allocated() >> 20 if is_gpu else None,
        }
