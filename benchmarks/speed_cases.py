"""What each case of speed.py measures."""

import argparse
import statistics
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial

from speed_context import saved_context
from speed_engines import LAPTOP, A, B, Engines, Result, Workload
from speed_large import LARGE, large, long_context
from speed_prefetch import prefetch
from speed_split import fixed_cap, split

from stoker.bench.protocol import DECODE_PROMPT_TOKENS, Bench, measure_decode, measure_prefill
from stoker.experts.calibration.rates import link_timer, queue_timed
from stoker.hardware.memory import device_bytes
from stoker.kernels.placement import NO_CAP
from stoker.planning.speed import estimate_decode

_SHORT_RUN_TOKENS = 256


def protocol(workload: Workload, engines: Engines) -> Iterator[Result]:
    bench = engines.start(workload)
    yield _described(bench)
    for batch in (1, 8):
        row = measure_decode(bench, batch, engines.tokens(bench.default_tokens(batch)), engines.repeats)
        yield row | (_estimates(engines, bench, row["tok_s"]) if batch == 1 else {})
    for tokens in (128, 1024, 8000):
        yield measure_prefill(bench, engines.tokens(tokens), engines.repeats)


def decode_alone(workload: Workload, tokens: int, prompt_tokens: int, engines: Engines) -> Iterator[Result]:
    bench = engines.start(workload)
    yield _described(bench)
    row = measure_decode(bench, 1, engines.tokens(tokens), engines.repeats, prompt_tokens)
    yield row | _estimates(engines, bench, row["tok_s"])


def cached(engines: Engines) -> Iterator[Result]:
    """The cache starts empty, so a first run fetches all that the timed ones use."""
    workload = A.but(moe_cache_rate=1.0, max_running_requests=1)
    with fixed_cap(engines.start(workload), NO_CAP):
        engines.start(workload).decode(1, engines.tokens(_SHORT_RUN_TOKENS))
    yield from decode_alone(workload, _SHORT_RUN_TOKENS, DECODE_PROMPT_TOKENS, engines)


def context(engines: Engines) -> Iterator[Result]:
    """One run of each, over the same routes: the long prompt takes longer than its decode."""
    bench, tokens = engines.start(A), engines.tokens(384)
    bench.decode(1, tokens)
    short, _ = bench.decode(1, tokens)
    row = measure_decode(bench, 1, tokens, 1, engines.tokens(32000))
    yield row | {"short_tok_s": round(short, 1), "of_short": round(row["tok_s"] / short, 3)}


def resize(engines: Engines) -> Iterator[Result]:
    """A short chat on 8 GiB, with the default pool: the cache borrows from that, and then keeps to its own slots."""
    workload = A.but(moe_cache_rate=None, num_tokens=None, max_running_requests=None, gpu_memory="8GiB")
    plan = engines.start(workload).engine.plan
    for each in (workload, workload.but(moe_cache_size=plan.expert_slots, num_tokens=plan.num_tokens)):
        bench = engines.start(each)
        row = measure_decode(bench, 1, engines.tokens(bench.default_tokens(1)), engines.repeats)
        yield row | {"expert_slots": bench.engine.runner.stepper.room.occupancy.slots}


def link(engines: Engines) -> Iterator[Result]:
    """With the CPU idle, and the two taking turns."""
    engine = engines.start(A).engine
    cache, source = engine.backend.cache, engine.bank.records.memory[: 1 << 30]
    assert cache
    target, fetch = device_bytes(len(source), engine.device), link_timer(engine.device, cache)
    copy = partial(queue_timed, engine.device, lambda: target.copy_(source, non_blocking=True), len(source))
    kernel, memcpy = map(statistics.median, zip(*((fetch()(), copy()()) for _ in range(7)), strict=True))
    cache.clear()  # the fetches have overwritten a slot
    yield {
        "fetch_gb_s": round(kernel / 1e9, 1),
        "memcpy_gb_s": round(memcpy / 1e9, 1),
        "of_memcpy": round(kernel / memcpy, 3),
    }


def serving(engines: Engines) -> Iterator[Result]:
    from speed_serving import serve_and_measure  # the other cases do not need the server's packages

    return serve_and_measure(engines)


def _described(bench: Bench) -> Result:
    plan = bench.engine.plan
    return {
        "device": bench.engine.device.name,
        "backend": plan.backend,
        "expert_slots": plan.expert_slots,
        "threads": plan.cpu_threads,
        "calibration": {name: float(f"{value:.4g}") for name, value in asdict(bench.ceilings).items() if value},
    }


def _estimates(engines: Engines, bench: Bench, measured: float) -> Result:
    """What `stoker plan` says before this machine is calibrated, and after this run."""
    engine, calibrated = bench.engine, bench.engine.backend.calibrated
    machine = engines.machine if engine.device.is_gpu else replace(engines.machine, gpu=None)
    estimate = partial(estimate_decode, engine.plan, machine, engine.sizes)
    before, after = estimate().tok_s, estimate(calibrated.latest if calibrated else bench.ceilings).tok_s
    return {
        "plan": {"assumed_tok_s": round(before, 1), "tok_s": round(after, 1), "of_measured": round(after / measured, 3)}
    }


_ALONE = A.but(moe_cache_rate=None, max_running_requests=1)
CASES: dict[str, Callable[[Engines], Iterator[Result]]] = {
    "a": partial(protocol, A),
    "context": context,
    "link": link,
    "split": partial(split, A),
    "split-4": partial(split, A.but(moe_cpu_threads=4)),
    "split-2": partial(split, A.but(moe_cpu_threads=2)),
    "prefetch": partial(prefetch, A.but(max_running_requests=1)),
    "prefetch-75": partial(prefetch, A.but(max_running_requests=1, moe_cache_rate=0.75)),
    "resident": partial(decode_alone, _ALONE.but(moe_backend="resident"), _SHORT_RUN_TOKENS, DECODE_PROMPT_TOKENS),
    "cached": cached,
    "serving": serving,
    "saved": saved_context,
    "resize": resize,
    "no-gpu": partial(decode_alone, _ALONE.but(device="cpu"), 32, 16),
    "laptop": partial(decode_alone, LAPTOP, _SHORT_RUN_TOKENS, DECODE_PROMPT_TOKENS),
    "laptop-unpinned": partial(decode_alone, replace(LAPTOP, pinned=False), _SHORT_RUN_TOKENS, DECODE_PROMPT_TOKENS),
    **{name: partial(large, workload) for name, workload in LARGE.items()},
    "long": long_context,
    "b": partial(protocol, B),
}


def run_cases(arguments: argparse.Namespace, names: list[str], send: Callable[[Result | None], None]) -> None:
    """Sends None before each case and after the last."""
    engines = Engines(arguments)
    for name in names:
        send(None)
        if not _succeeds(CASES[name], engines, send):
            engines.close()
            engines.device.synchronize()  # raises if the device is lost, and then a new process takes over
    send(None)


def _succeeds(case: Callable[[Engines], Iterator[Result]], engines: Engines, send: Callable[[Result], None]) -> bool:
    try:
        for result in case(engines):
            send(result)
    except Exception as error:
        traceback.print_exc()
        send({"error": repr(error)})
        return False
    return True
