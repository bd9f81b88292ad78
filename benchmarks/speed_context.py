"""What saved context buys and costs in A: the first token from each tier, decode beside saves, and a conversation."""

import math
import os
import queue
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from speed_engines import A, Engines, Result

from stoker.bench.protocol import Bench
from stoker.engine.request import Request
from stoker.errors import EngineError
from stoker.hardware.device import Device
from stoker.kernels.ops import PAGE_TOKENS
from stoker.output import Output
from stoker.sampling import Sampling
from stoker.state.offload.mover import Mover
from stoker.state.offload.policy import aligned
from stoker.state.offload.staging import LOAD_THREADS
from stoker.state.offload.stores.folder import SUBFOLDER
from stoker.state.offload.tiers import Tiers

_PROMPT_TOKENS = 32000
_TAILS = 128, 64, 1  # the tokens after the last checkpoint, which are computed: the most, the mean and the least
_TURNS, _TURN_TOKENS, _ANSWER_TOKENS = 20, 1400, 24


class _Decode(NamedTuple):
    seconds: float
    save_seconds: float  # of those, until the save had ended


def saved_context(engines: Engines) -> Iterator[Result]:
    workload = A.but(kv_host_memory=(16 << 30) // engines.shrink)
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:  # the system's own may be in RAM
        bench = engines.start(workload.but(kv_store=folder))
        yield from _first_tokens(engines, bench, Path(folder) / SUBFOLDER)
        engines.close()
    bench = engines.start(workload)
    yield _conversation(engines, bench)
    yield _decode_while_saving(engines, bench)


def _first_tokens(engines: Engines, bench: Bench, folder: Path) -> Iterator[Result]:
    """A prompt is computed. Then it is sent again with each tail after its checkpoint, and found in each tier."""
    seconds: defaultdict[tuple[int, str], list[float]] = defaultdict(list)
    computed, disk_rates, cached = [], [], set()
    parts: defaultdict[str, float] = defaultdict(float)
    for _ in range(engines.repeats):
        prompt = _tokens(bench, engines.tokens(_PROMPT_TOKENS), random.getrandbits(32))
        bench.warm_cache()
        computed.append(_answer(bench, prompt, 1)[0])
        for source, tail in product(("device", "host", "disk"), _TAILS):
            _keep_only(bench, source, folder)
            with _timing_loads(parts if source == "host" else defaultdict(float)):
                elapsed, output = _answer(bench, prompt[: aligned(len(prompt) - 1) + tail], 1)
            seconds[tail, source].append(elapsed)
            cached.add(output.cached_tokens)
        _wait_for_saves(bench)
        disk_rates.append(_plain_read_rate(folder))
    recomputed = statistics.median(computed)
    for tail in _TAILS:
        medians = {source: statistics.median(times) for (each, source), times in seconds.items() if each == tail}
        yield {
            "tail_tokens": tail,
            "ttft_ms": {source: round(1000 * value, 1) for source, value in medians.items()},
            "times_sooner": {source: round(recomputed / value, 2) for source, value in medians.items()},
        }
    assert bench.engine.scheduler.offloading
    loads = bench.engine.scheduler.offloading.policy.loads
    yield {
        "recomputed_ms": round(1000 * recomputed, 1),
        "cached_tokens": sorted(cached),
        "load_gb_s": {tier: round(1 / (rate.seconds_for(1e9) or math.inf), 2) for tier, rate in loads.items()},
        "host_thread_ms": {name: round(1000 * each / engines.repeats / len(_TAILS), 1) for name, each in parts.items()},
        "disk_gb_s": round(statistics.median(disk_rates) / 1e9, 2),
    }


@contextmanager
def _timing_loads(seconds: defaultdict[str, float]) -> Iterator[None]:
    """Sums the readers' time by method. `to_device` includes nearly all of the other two."""

    def timed(method: Callable[..., object]) -> Callable[..., object]:
        def call(*arguments: object) -> object:
            began = time.perf_counter()
            result = method(*arguments)
            spans.append((method.__name__, time.perf_counter() - began))
            return result

        return call

    spans: list[tuple[str, float]] = []
    with ExitStack() as stack:
        for owner, name in ((Tiers, "read"), (Mover, "to_device"), (Device, "sleep_until")):
            stack.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        yield
    for name, span in spans:
        seconds[name] += span


def _keep_only(bench: Bench, source: str, folder: Path) -> None:
    """Drops the copies of saved context that are faster than `source`, and the experts that its prompt left cached."""
    bench.warm_cache()
    _wait_for_saves(bench)
    if source != "device":
        bench.engine.scheduler.pages.forget()
        bench.engine.scheduler.rows.forget()
    if source == "disk":
        _tiers(bench).stores[0].close()
        _leave_page_cache(folder)


def _plain_read_rate(folder: Path) -> float:
    """Of as many threads as a load has, which only read the files. It leaves the folder empty."""
    _leave_page_cache(folder)
    paths, began = sorted(folder.iterdir(), key=lambda path: -path.stat().st_size), time.perf_counter()
    with ThreadPoolExecutor(LOAD_THREADS) as pool:
        rate = sum(pool.map(lambda path: len(path.read_bytes()), paths)) / (time.perf_counter() - began)
    for path in paths:
        path.unlink()
    return rate


def _conversation(engines: Engines, bench: Bench) -> Result:
    history: list[int] = []
    stored = []
    for turn in range(_TURNS):
        history += _tokens(bench, engines.tokens(_TURN_TOKENS), 100 + turn)
        history += _answer(bench, history, _ANSWER_TOKENS)[1].token_ids
        _wait_for_saves(bench)
        stored.append((_tiers(bench).stores[0].used_bytes or 0) >> 20)
    return {"conversation_tokens": len(history), "stored_mib_by_turn": stored}


def _decode_while_saving(engines: Engines, bench: Bench) -> Result:
    """Runs take turns. In every other, a long prefix's pages are saved under new keys as soon as decode begins."""
    tokens, pages = engines.tokens(384), aligned(engines.tokens(_PROMPT_TOKENS)) // PAGE_TOKENS
    bench.decode(1, tokens)
    runs = [(_decode(bench, tokens, 0), _decode(bench, tokens, pages)) for _ in range(4 * engines.repeats)]
    costs = [saving.seconds / plain.seconds - 1 for plain, saving in runs]
    return {
        "decode_s": round(statistics.mean(plain.seconds for plain, _ in runs), 3),
        "save_s": round(statistics.mean(saving.save_seconds for _, saving in runs), 3),
        "saving_costs": round(statistics.mean(costs), 4),
        "standard_error": round(statistics.stdev(costs) / len(costs) ** 0.5, 4),
    }


def _decode(bench: Bench, tokens: int, saved_pages: int) -> _Decode:
    offloading, stamps, while_saving = bench.engine.scheduler.offloading, [], [0.0]
    assert offloading

    def on_token(_: int) -> None:  # on the engine's thread
        stamps.append(time.perf_counter())
        if saved_pages and len(stamps) == 1:
            pages = bench.engine.scheduler.pages.acquire((), saved_pages) or []
            offloading.queue_save([random.randbytes(16) for _ in pages], pages, {})
            bench.engine.scheduler.pages.release(pages)
        if offloading.busy and len(stamps) < tokens:
            while_saving.append(stamps[-1] - stamps[0])

    bench.run([-1], 1, tokens, on_token)
    _wait_for_saves(bench)
    return _Decode(stamps[-1] - stamps[0], while_saving[-1])


def _answer(bench: Bench, prompt: list[int], tokens: int) -> tuple[float, Output]:
    """With the seconds to its end."""
    pieces: queue.SimpleQueue[Output | EngineError] = queue.SimpleQueue()
    began, engine = time.perf_counter(), bench.engine
    sampling = Sampling(max_tokens=tokens, temperature=0, ignore_eos=True)
    request = Request(prompt, sampling, engine.plan.max_model_len, engine.tokenizer)
    request.trace_offset, request.deliver = bench.trace_tokens // 2, pieces.put
    bench.loop.add([request])
    while not isinstance(piece := pieces.get(), EngineError):
        if piece.finish_reason:
            piece.token_ids = request.tokens[len(prompt) :]
            return time.perf_counter() - began, piece
    raise piece


def _tokens(bench: Bench, count: int, seed: int) -> list[int]:
    return random.Random(f"context {seed}").choices(range(bench.engine.tokenizer.vocab_size), k=count)


def _tiers(bench: Bench) -> Tiers:
    assert bench.engine.scheduler.offloading
    return bench.engine.scheduler.offloading.connector.tiers


def _wait_for_saves(bench: Bench) -> None:
    while bench.engine.busy:
        time.sleep(0.005)
    _tiers(bench).flush()


def _leave_page_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
