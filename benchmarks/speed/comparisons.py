"""The cases of `python -m benchmarks speed` that compare engines which differ in one option."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace

from benchmarks.common import Figures
from benchmarks.speed.engines import A, Answer, Session, Workload, random_prompt
from stoker.bench.protocol import Bench
from stoker.kernels.placement import NO_CAP

_CAPS = NO_CAP, 24, 20, 16, 12, 8, 6, 4, 2, 1, 0
_SPLIT_TOKENS = {1: 128, 8: 32}  # by batch size
_SETTLING_TOKENS = 192  # they fill the cache, and let the calibration correct itself
_RANDOM_TEMPERATURE = 1000  # every token is then equally likely
_STATISTICS_TOKENS = 342  # the timed three quarters are one window of the statistics


def split_against_caps(session: Session) -> Iterator[Figures]:
    """Starts one engine with the calibrated split, and then one for each value of --moe-hybrid-max-fetch."""

    def speeds(cap: int | None) -> dict[int, float]:
        with session.start(A.with_options(moe_hybrid_max_fetch=cap)) as bench:
            settling = session.tokens(_SETTLING_TOKENS)
            bench.decode_step(1, settling, trace_start=-settling)  # the trace's end, which no timed run replays
            bench.warm_up(max(_SPLIT_TOKENS))
            return {batch: bench.decode(batch, session.tokens(tokens))[0] for batch, tokens in _SPLIT_TOKENS.items()}

    calibrated, capped = speeds(None), {"all" if cap == NO_CAP else cap: speeds(cap) for cap in _CAPS}
    for batch, speed in calibrated.items():
        fixed = {cap: round(by_batch[batch], 1) for cap, by_batch in capped.items()}
        best = max(fixed.values())
        yield {"batch": batch, "auto_tok_s": round(speed, 1), "fixed_tok_s": fixed, "of_best": round(speed / best, 3)}


def prefetch_gain(session: Session) -> Iterator[Figures]:
    """Uses the model's own routing, since a router cannot predict a replayed trace.

    Random tokens have no locality. With 75% of the experts cached, they miss about as often as A's trace does.
    """

    def speed(bench: Bench) -> float:
        answer = Answer(bench, random_prompt(bench, 1), session.tokens(96), temperature=_RANDOM_TEMPERATURE)
        answer.wait()
        stamps = answer.stamps[len(answer.stamps) // 4 :]
        return (len(stamps) - 1) / (stamps[-1] - stamps[0])

    for backend in ("offload", "hybrid"):
        workload = replace(A, trace=None).with_options(moe_backend=backend, moe_cache_rate=0.75)
        yield {"backend": backend} | _off_and_on(session, workload, "moe_prefetch", speed)


def statistics_cost(session: Session) -> Iterator[Figures]:
    def speed(bench: Bench) -> float:
        tok_s, _ = bench.decode(1, session.tokens(_STATISTICS_TOKENS))
        if recorder := bench.engine.recorder:
            recorder.statistics.wait_for_totals()  # its thread must not slow the other engine's run
        return tok_s

    yield _off_and_on(session, A, "moe_collect_stats", speed)


def _off_and_on(session: Session, workload: Workload, option: str, speed: Callable[[Bench], float]) -> Figures:
    """Alternates between two engines at batch 1. Returns the mean gain from turning the option on, over the pairs."""
    off, on = (workload.with_options(max_running_requests=1, **{option: value}) for value in (False, True))
    with session.start(off, count_misses=False) as without, session.start(on, count_misses=False) as with_option:
        speeds: dict[Bench, list[float]] = {without: [], with_option: []}
        for bench in speeds:
            bench.run([0], session.tokens(4096), 4)  # the prompt fills the cache
            speed(bench)
        for pair in range(max(2, session.repeats)):
            for bench in reversed(speeds) if pair % 2 else speeds:
                speeds[bench].append(speed(bench))
    gains = [after / before - 1 for before, after in zip(*speeds.values(), strict=True)]
    return {
        "off_on_tok_s": [round(statistics.median(runs), 1) for runs in speeds.values()],
        "gain": round(statistics.mean(gains), 4),
        "standard_error": round(statistics.stdev(gains) / len(gains) ** 0.5, 4),
    }
