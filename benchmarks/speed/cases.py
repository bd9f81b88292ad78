"""Measures the engine's speed on models with random weights, and prints the figures as lines of JSON.

INPUTS is the folder that `python -m benchmarks inputs` wrote. Workload B also needs its recorded trace there, G and R
need g.gguf, F needs f.gguf, and the lookup cases need what `python -m benchmarks lookup --save-to INPUTS` writes.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import pairwise

import torch

from benchmarks.common import Figures, case_parser, empty_folder_as, positive, print_case
from benchmarks.speed.comparisons import prefetch_gain, split_against_caps, statistics_cost
from benchmarks.speed.drafts import head_gain, lookup_gain
from benchmarks.speed.engines import COMMON_OPTIONS, A, Answer, B, Session, Workload, random_prompt
from benchmarks.speed.gguf_cases import F, G, R, agent_turn, decode_and_prompts
from benchmarks.speed.images import screenshots
from benchmarks.speed.saved_context import saved_context
from benchmarks.workloads.inputs import QWEN_CONFIG
from stoker.bench.protocol import DECODE_PROMPT_TOKENS, Bench, measure_decode, measure_prefill
from stoker.kernels.placement import NO_CAP
from stoker.planning.speed import estimate_decode

_SHORT_RUN_TOKENS = 256
_STREAMS = 8

_CACHED = A.with_options(moe_cache_rate=1.0, moe_hybrid_max_fetch=NO_CAP, max_running_requests=1)
_HALF_CACHED = A.with_options(moe_cache_rate=0.5)
_NO_GPU = A.with_options(device="cpu", moe_cache_rate=None, max_running_requests=1)
_LAPTOP = replace(A, config=QWEN_CONFIG, cpu_isa="avx2").with_options(
    random_format="iq3_s", gpu_memory="7GiB", moe_cpu_threads=6, moe_cache_rate=None, max_running_requests=None
)
_LARGE_OPTIONS = replace(COMMON_OPTIONS, kv_host_memory=0)
_GLM = Workload("GLM-4.7-Flash.json", _LARGE_OPTIONS, miss_rate=0.2)
_GEMMA = Workload("gemma-4-26B-A4B.json", _LARGE_OPTIONS, miss_rate=0.2).with_options(random_format="nvfp4")
_V4 = Workload("DeepSeek-V4-Flash.json", _LARGE_OPTIONS, miss_rate=0.2, layers=16)
_V3 = Workload("DeepSeek-V3.json", _LARGE_OPTIONS, miss_rate=0.2, layers=8)
_FLASH_NEXT = Workload("Qwen3.8-Flash-Next.json", _LARGE_OPTIONS, miss_rate=0.06).with_options(
    random_format="nvfp4",
    moe_cache_rate=None,
    moe_cache_size=8984,
    num_tokens=262144,
    ple_backend="pinned",
    kv_cache_dtype="fp8",
)


def whole_protocol(workload: Workload, session: Session) -> Iterator[Figures]:
    with session.start(workload) as bench:
        yield _describe(bench)
        decode = _decode(session, bench, 1)
        yield decode | _plan_estimates(session, bench)
        yield _decode(session, bench, 8)
        for tokens in (128, 1024, 8000):
            yield measure_prefill(bench, session.tokens(tokens), session.repeats)


def decode_only(workload: Workload, tokens: int, prompt_tokens: int, session: Session) -> Iterator[Figures]:
    with session.start(workload) as bench:
        yield _describe(bench)
        bench.decode(1, session.tokens(tokens), prompt_tokens)  # fills the cache
        decode = measure_decode(bench, 1, session.tokens(tokens), session.repeats, prompt_tokens)
        yield decode | _plan_estimates(session, bench)


def few_rows(workload: Workload, session: Session) -> Iterator[Figures]:
    """Times decode steps of one, two and four sequences, each with the part of it that is the GPU's own."""
    with session.start(workload) as bench:
        yield _describe(bench)
        bench.decode(1, session.tokens(bench.default_tokens(1)))  # fills the cache
        for batch in (1, 2, 4):
            yield _decode(session, bench, batch)


def after_long_context(session: Session) -> Iterator[Figures]:
    """Decodes the same routes after a short prompt and after a long one. Each runs once, since the prompt is slow."""
    with session.start(A) as bench:
        tokens = session.tokens(384)
        bench.decode(1, tokens)  # fills the cache
        short, _ = bench.decode(1, tokens)
        long = measure_decode(bench, 1, tokens, 1, session.tokens(32000))
        yield long | {"short_tok_s": round(short, 1), "of_short": round(long["tok_s"] / short, 3)}


def borrowing_cache(session: Session) -> Iterator[Figures]:
    """Decodes with the default plan for 8 GiB, and then with its sizes given, which stops the cache from borrowing."""
    workload = A.with_options(gpu_memory="8GiB", moe_cache_rate=None, num_tokens=None, max_running_requests=None)
    for borrows in (True, False):
        with session.start(workload) as bench:
            decode, plan = _decode(session, bench, 1), bench.engine.plan
            yield decode | {"borrows": borrows, "expert_slots": bench.engine.model_runner.resizer.occupancy.slots}
        del bench  # the next engine needs its memory
        workload = workload.with_options(moe_cache_size=plan.expert_slots, num_tokens=plan.num_tokens)


def beside_long_prompt(session: Session) -> Iterator[Figures]:
    """While one long prompt is computed, other requests decode, and a short prompt is sent every two seconds."""
    workload = A.with_options(num_tokens=131072, max_model_len=131072, max_running_requests=_STREAMS + 2)
    with session.start(workload) as bench:

        def ask(prompt_tokens: int, tokens: int) -> Answer:
            return Answer(bench, random_prompt(bench, prompt_tokens), tokens)

        streams = [ask(DECODE_PROMPT_TOKENS, 16384) for _ in range(_STREAMS)]  # they outlast the long prompt
        while any(len(stream.stamps) < 8 and not stream.is_over for stream in streams):
            time.sleep(0.01)
        long, shorts = ask(session.tokens(100_000), 1), []
        while not long.is_over:
            shorts.append(ask(DECODE_PROMPT_TOKENS, 1))
            shorts[-1].wait()
            time.sleep(2 / session.shrink)
        long.wait()
        pauses = []
        for stream in streams:
            stream.cancel()
            stream.wait()
            began = long.sent_at - stream.sent_at
            pauses += [later - earlier for earlier, later in pairwise(stream.stamps) if later > began]
        yield {
            "long_ttft_s": round(long.stamps[0], 2),
            "longest_pause_s": round(max(pauses), 3),
            "short_ttft_s": [round(short.stamps[0], 2) for short in shorts],
        }


def against_limit(workload: Workload, session: Session) -> Iterator[Figures]:
    """The limit is the time for the GPU to read its bytes, and then for PCIe and DRAM together to carry the misses."""
    with session.start(workload) as bench:
        yield _describe(bench) | {"cached": round(bench.engine.plan.expert_slots / bench.engine.sizes.experts, 3)}
        bench.decode(1, session.tokens(bench.default_tokens(1)))  # fills the cache
        decode, ceilings = _decode(session, bench, 1), bench.ceilings
        device, misses = decode["breakdown"]["device"], decode["breakdown"]["misses"]
        seconds = device["bytes"] / (1e9 * device["ceiling_gb_s"])
        seconds += misses["bytes"] / (ceilings.link_bytes_per_s + ceilings.dram_bytes_per_s)
        yield decode | {"limit_tok_s": round(1 / seconds, 1), "of_limit": round(decode["tok_s"] * seconds, 3)}
        for tokens in (128, 8000):
            yield measure_prefill(bench, session.tokens(tokens), session.repeats)


def longest_prompt(session: Session) -> Iterator[Figures]:
    """Also reports the peak of torch's GPU allocator, which should not grow with the prompt."""
    with session.start(_FLASH_NEXT) as bench:
        for tokens in map(session.tokens, (16375, 262000)):
            if is_gpu := session.device.is_gpu:
                torch.accelerator.reset_peak_memory_stats()
            stamps = bench.run([0], tokens, 33)
            yield {
                "prompt_tokens": tokens,
                "ttft_s": round(stamps[0], 2),
                "tok_s_after": round(1 / statistics.mean(later - earlier for earlier, later in pairwise(stamps)), 1),
                "peak_mib": torch.accelerator.max_memory_allocated() >> 20 if is_gpu else None,
            }


def _decode(session: Session, bench: Bench, batch: int) -> Figures:
    return measure_decode(bench, batch, session.tokens(bench.default_tokens(batch)), session.repeats)


def _describe(bench: Bench) -> Figures:
    plan = bench.engine.plan
    return {
        "device": bench.engine.device.name,
        "backend": plan.backend,
        "expert_slots": plan.expert_slots,
        "threads": plan.cpu_threads,
        "calibration": {name: float(f"{value:.4g}") for name, value in asdict(bench.ceilings).items() if value},
    }


def _plan_estimates(session: Session, bench: Bench) -> Figures:
    """Returns the speed that `stoker plan` expects with no calibration, and with the one that this run made."""
    engine, calibrated = bench.engine, bench.engine.backend.calibrated
    machine = session.machine if engine.device.is_gpu else replace(session.machine, gpu=None)
    estimate = partial(estimate_decode, engine.plan, machine, engine.sizes)
    before, after = estimate().tok_s, estimate(calibrated.latest if calibrated else bench.ceilings).tok_s
    return {"plan": {"assumed_tok_s": round(before, 1), "tok_s": round(after, 1)}}


CASES: dict[str, tuple[Callable[[Session], Iterator[Figures]], str]] = {
    "a": (partial(whole_protocol, A), "workload A by the protocol, with the parts of a step and the plan's estimate"),
    "b": (partial(whole_protocol, B), "the same for workload B"),
    "g": (partial(decode_and_prompts, G, (1,)), "workload G, as the harness for llama.cpp runs it"),
    "r": (partial(decode_and_prompts, R, (1, 2, 4, 8)), "workload R: G with every expert on the GPU, at 1 to 8 rows"),
    "f": (partial(decode_and_prompts, F, (1,)), "workload F, with its n-gram table on disk"),
    "f-pinned": (partial(decode_and_prompts, F.with_options(ple_backend="pinned"), (1,)), "F with that table pinned"),
    "turn": (agent_turn, "an agent's turn in G: 1,500 new tokens after 50,000 cached ones"),
    "rows": (partial(few_rows, A), "A's decode steps of 1, 2 and 4 rows"),
    "rows-b": (partial(few_rows, B), "the same for workload B"),
    "rows-gemma": (partial(few_rows, _GEMMA), "the same for Gemma 4"),
    "rows-flash": (partial(few_rows, _FLASH_NEXT), "the same for Qwen3.8-Flash-Next"),
    "context": (after_long_context, "A after 32,000 tokens, against A after 128"),
    "cached": (partial(decode_only, _CACHED, _SHORT_RUN_TOKENS, DECODE_PROMPT_TOKENS), "A with every expert cached"),
    "laptop": (
        partial(decode_only, _LAPTOP, _SHORT_RUN_TOKENS, DECODE_PROMPT_TOKENS),
        "A's shapes and trace in IQ3_S, with 7 GiB and six AVX2 threads",
    ),
    "laptop-unpinned": (
        partial(decode_only, _LAPTOP.with_options(moe_pinned_memory=0), _SHORT_RUN_TOKENS, DECODE_PROMPT_TOKENS),
        "the same with no expert pinned, so that every fetch goes through the ring",
    ),
    "no-gpu": (partial(decode_only, _NO_GPU, 32, 16), "A on the CPU alone"),
    "split": (split_against_caps, "A's calibrated split of misses against fixed caps on fetches"),
    "prefetch": (prefetch_gain, "router prefetch on and off, over random tokens with 75% cached"),
    "statistics": (statistics_cost, "A with and without --moe-collect-stats"),
    "mtp": (partial(head_gain, A), "A with its MTP head against A without, at the acceptance of code and of a story"),
    "mtp-half": (partial(head_gain, _HALF_CACHED), "the same with half of the experts cached"),
    "mtp-all": (partial(head_gain, A.with_options(moe_cache_rate=1.0)), "the same with every expert cached"),
    "mtp-flash": (partial(head_gain, _FLASH_NEXT), "the same for Qwen3.8-Flash-Next"),
    "lookup": (partial(lookup_gain, _HALF_CACHED), "A with half cached, on an agent's answers with and without lookup"),
    "lookup-b": (partial(lookup_gain, B), "the same for workload B"),
    "lookup-g": (partial(lookup_gain, G), "the same for workload G"),
    "lookup-r": (partial(lookup_gain, R), "the same for workload R"),
    "lookup-f": (partial(lookup_gain, F), "the same for workload F"),
    "crowded": (beside_long_prompt, "eight streams and short prompts beside a prompt of 100,000 tokens"),
    "resize": (borrowing_cache, "A on 8 GiB, with and without slots borrowed from the KV pool"),
    "saved": (saved_context, "A's first token from each tier of saved context, and a conversation's bytes"),
    "images": (screenshots, "what a new screenshot and ten repeated ones cost A on 8 GiB, in time and in memory"),
    "flash-next": (partial(against_limit, _FLASH_NEXT), "Qwen3.8-Flash-Next, which needs 116 GiB of RAM"),
    "long": (longest_prompt, "Qwen3.8-Flash-Next with a prompt of 262,000 tokens"),
    "glm": (partial(against_limit, _GLM), "GLM-4.7-Flash in BF16"),
    "gemma": (partial(against_limit, _GEMMA), "Gemma 4 in NVFP4"),
    "v4": (partial(against_limit, _V4), "the first 16 layers of DeepSeek-V4-Flash"),
    "v3": (partial(against_limit, _V3), "the first 8 layers of DeepSeek-V3"),
}


def main(argv: list[str]) -> None:
    parser = case_parser(__doc__, {name: summary for name, (_, summary) in CASES.items()}, "inputs")
    parser.add_argument("--repeats", type=positive, default=3, help="timed runs of each measurement")
    args = parser.parse_args(argv)
    with empty_folder_as("STOKER_CACHE_DIR"):  # so that the calibration and the ceilings come from this run
        session = Session(args.inputs, args.device, args.threads, args.repeats, args.shrink)
        for name in args.cases:
            print_case(name, CASES[name][0](session))
