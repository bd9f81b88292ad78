"""What saved context gains and costs in workload A: the first token from each tier, and a conversation's bytes."""

import math
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from benchmarks.common import Figures, drop_from_file_cache
from benchmarks.speed.engines import A, Answer, Session, random_prompt
from stoker.bench.protocol import Bench
from stoker.engine.scheduling.offloading import Offloading
from stoker.state.offload.policy import aligned
from stoker.state.offload.staging import LOAD_THREADS
from stoker.state.offload.stores.folder import SUBFOLDER

_PROMPT_TOKENS = 32000
_TIERS = "device", "host", "disk"
_TAILS = 128, 64, 1  # tokens after the last snapshot, which must be computed: the most, the mean and the fewest
_TURNS, _QUESTION_TOKENS, _ANSWER_TOKENS = 20, 1400, 24


def saved_context(session: Session) -> Iterator[Figures]:
    workload = A.with_options(kv_host_memory=(16 << 30) // session.shrink)
    with (
        tempfile.TemporaryDirectory(dir=Path.cwd()) as folder,  # the system's temporary folder may be in RAM
        session.start(workload.with_options(kv_store=folder)) as bench,
    ):
        yield from _first_tokens(session, bench, Path(folder) / SUBFOLDER)
    del bench  # the next engine needs its memory
    with session.start(workload) as bench:
        yield _conversation(session, bench)


def _first_tokens(session: Session, bench: Bench, folder: Path) -> Iterator[Figures]:
    """Computes a prompt, and then sends it again for each tier and for each tail after its last snapshot."""
    seconds: defaultdict[tuple[int, str], list[float]] = defaultdict(list)
    computed_seconds, disk_rates, cached_tokens = [], [], set()

    def send(prompt: list[int]) -> tuple[float, int]:
        """Returns the seconds to the first token, and how many of the prompt's tokens were not computed."""
        answer = Answer(bench, prompt, 1, trace_offset=bench.trace_tokens // 2)
        output = answer.wait()
        return answer.stamps[0], output.cached_tokens

    for _ in range(session.repeats):
        prompt = random_prompt(bench, session.tokens(_PROMPT_TOKENS))
        bench.warm_cache()
        computed_seconds.append(send(prompt)[0])
        for tier, tail in product(_TIERS, _TAILS):
            _drop_faster_tiers(bench, tier, folder)
            elapsed, cached = send(prompt[: aligned(len(prompt) - 1) + tail])
            seconds[tail, tier].append(elapsed)
            cached_tokens.add(cached)
        _wait_for_saves(bench)
        disk_rates.append(_read_and_delete(folder))
    computed = statistics.median(computed_seconds)
    for tail in _TAILS:
        medians = {tier: statistics.median(seconds[tail, tier]) for tier in _TIERS}
        yield {
            "tail_tokens": tail,
            "ttft_ms": {tier: round(1000 * median, 1) for tier, median in medians.items()},
            "times_sooner": {tier: round(computed / median, 2) for tier, median in medians.items()},
        }
    loads = _offloading(bench).policy.loads
    yield {
        "computed_ms": round(1000 * computed, 1),
        "cached_tokens": sorted(cached_tokens),  # one value, unless a load failed or was declined
        "load_gb_s": {tier: round(1 / (rate.seconds_for(1e9) or math.inf), 2) for tier, rate in loads.items()},
        "disk_gb_s": round(statistics.median(disk_rates) / 1e9, 2),
    }


def _drop_faster_tiers(bench: Bench, tier: str, folder: Path) -> None:
    """Makes `tier` the fastest that holds the prompt, and evicts the experts that the prompt left in the cache."""
    bench.warm_cache()
    _wait_for_saves(bench)
    if tier != "device":
        bench.engine.scheduler.pages.forget()
        bench.engine.scheduler.rows.forget()
    if tier == "disk":
        _offloading(bench).connector.tiers.stores[0].close()  # closing the store in RAM empties it
        drop_from_file_cache(folder.iterdir())


def _read_and_delete(folder: Path) -> float:
    """Returns the bytes per second at which as many threads as a load has can read the folder's files."""
    paths = sorted(folder.iterdir(), key=lambda path: -path.stat().st_size)
    drop_from_file_cache(paths)
    began = time.perf_counter()
    with ThreadPoolExecutor(LOAD_THREADS) as pool:
        rate = sum(pool.map(lambda path: len(path.read_bytes()), paths)) / (time.perf_counter() - began)
    for path in paths:
        path.unlink()
    return rate


def _conversation(session: Session, bench: Bench) -> Figures:
    history: list[int] = []
    stored_mib = []
    for _ in range(_TURNS):
        history += random_prompt(bench, session.tokens(_QUESTION_TOKENS))
        history += Answer(bench, history, _ANSWER_TOKENS).wait().token_ids
        _wait_for_saves(bench)
        stored_mib.append((_offloading(bench).connector.tiers.stores[0].used_bytes or 0) >> 20)
    return {"conversation_tokens": len(history), "stored_mib_by_turn": stored_mib}


def _offloading(bench: Bench) -> Offloading:
    assert bench.engine.offloading
    return bench.engine.offloading


def _wait_for_saves(bench: Bench) -> None:
    while bench.engine.busy:
        time.sleep(0.005)
    _offloading(bench).connector.tiers.flush()
