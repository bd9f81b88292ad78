"""The cases of `python -m benchmarks speed` on workloads G, R and F, which are GGUF files that llama.cpp runs too."""

import statistics
from collections.abc import Iterator

from benchmarks.common import Figures
from benchmarks.speed.engines import A, Answer, Session, Workload, random_prompt
from benchmarks.workloads import inputs
from stoker.bench.protocol import measure_decode, measure_prefill
from stoker.options import Options

_OPTIONS = Options(num_tokens=32768, moe_prefetch=False)  # these files' routes are too easy to predict
G = Workload(inputs.G_FILE, _OPTIONS).with_options(moe_cache_rate=A.options.moe_cache_rate)
R = Workload(inputs.G_FILE, _OPTIONS).with_options(moe_backend="resident", max_running_requests=8)
F = Workload(inputs.F_FILE, _OPTIONS, cpu_isa="avx2").with_options(
    gpu_memory="11GiB", host_memory="60GiB", moe_cpu_threads=6, ple_backend="disk"
)

_DECODE_TOKENS = 128  # as in the harness for llama.cpp
_CACHED_TOKENS, _NEW_TOKENS = 50_000, 1500  # of an agent's turn


def decode_and_prompts(workload: Workload, batches: tuple[int, ...], session: Session) -> Iterator[Figures]:
    with session.start(workload) as bench:
        bench.decode(1, session.tokens(_DECODE_TOKENS))  # fills the cache
        for batch in batches:
            yield measure_decode(bench, batch, session.tokens(_DECODE_TOKENS), session.repeats)
        for tokens in (128, 1024, 8000):
            yield measure_prefill(bench, session.tokens(tokens), session.repeats)


def agent_turn(session: Session) -> Iterator[Figures]:
    """A short prompt follows a long, cached context. Each turn adds to that context, and the first is not timed."""
    with session.start(G.with_options(num_tokens=65536)) as bench:
        history, first_ms, speeds = random_prompt(bench, session.tokens(_CACHED_TOKENS)), [], []
        for _ in range(1 + session.repeats):
            history += random_prompt(bench, session.tokens(_NEW_TOKENS))
            answer = Answer(bench, history, session.tokens(_DECODE_TOKENS), temperature=1)
            output, stamps = answer.wait(), answer.stamps
            history += output.token_ids
            first_ms.append(1000 * stamps[0])
            speeds.append((len(stamps) - 1) / (stamps[-1] - stamps[0]))
        yield {
            "computed_tokens": output.prompt_tokens - output.cached_tokens,  # in the last turn
            "ttft_ms": round(statistics.median(first_ms[1:]), 1),
            "tok_s": round(statistics.median(speeds[1:]), 1),
        }
