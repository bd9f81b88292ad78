"""Drives a server on loopback with more work than its KV pool holds, and checks what is left afterwards.

    python -m benchmarks soak --minutes 20
    python -m benchmarks soak --minutes 8 --device cuda

Ordinary clients mix lengths, share prefixes, send images, check known answers, leave early, read slowly and make
mistakes. Costly ones send requests that are long, wide, deep or many. Once a minute, the server sleeps. The model is
tiny and random, with an expert cache, saved context in RAM and a folder behind that, all too small. It prints one JSON
object, and exits with 1 if that lists any problem.
"""

import argparse
import itertools
import json
import logging
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, Self
from weakref import WeakSet

import numpy
import psutil
import pytest
import torch

from benchmarks.serving.soak_answers import KnownAnswer, known_answers
from benchmarks.serving.soak_clients import CONTEXT, TIMEOUT_SECONDS, Json
from benchmarks.serving.soak_costly import DESCRIPTORS
from benchmarks.serving.soak_load import CLIENTS
from benchmarks.serving.soak_watch import resident_mib
from benchmarks.serving.tiny_chat import FAMILIES, has_tower_and_head, save_model
from stoker import LLM, Sampling
from stoker.engine.group import Group
from stoker.server.limits.allocator import use_trimmable_heap
from stoker.server.limits.heap import serving_heap
from stoker.server.listen import Server, listen
from tests.support.engine_audit import borrowing_slots, discrepancies, finish_saves, inventory, is_busy, live_requests
from tests.support.sleeping import stand_in_for_a_gpu

MAX_OVERTAKEN = 4 * CLIENTS
MAX_GROWTH = 0.1  # as a share of the memory at rest, from the start to the end
MAX_PEAK_MIB = 1024  # beyond the memory at the start
KILL_AT_MIB = 4096  # beyond the memory at the start
MAX_IDLE_SHARE = 0.01
HEALTH_TARGET_MS = 200
_WARM_UP_SHARE = 0.025  # of the soak's time
_MAX_REST_SECONDS = 10
_ROOT = Path(__file__).parents[2]
_OPTIONS = {
    "moe_backend": "hybrid",
    "moe_cache_size": 9,
    "moe_collect_stats": True,
    "max_model_len": CONTEXT,
    "num_tokens": 3072,
    "max_step_tokens": 512,
    "kv_host_memory": "8MiB",
    "kv_store_size": "48MiB",
    "kv_min_load": 0,
}


class StartOrder:
    """Counts how many later requests start before each request, which does not depend on the machine's speed.

    Only a request's first choice counts, since its others are meant to wait for later requests. Nor do the one-token
    prompts of `many_connections`, hundreds of which may rightly pass a request while its context is read from disk.
    """

    def __init__(self, llm: LLM) -> None:
        self.most_overtaken, self.longest_wait_s = 0, 0.0
        self.waiting: dict[int, int] = {}  # by order of arrival, how many later requests have started
        self._seen, self._lock = WeakSet[Group](), threading.Lock()
        self._numbers, self._submit = itertools.count(), llm.submit
        llm.submit = self.submit  # type: ignore[method-assign]

    def submit(self, prompt: Any, sampling: Sampling | None, deliver: Callable[[Any], None]) -> Callable[[], None]:
        with self._lock:
            if prompt.group not in self._seen and len(prompt) > 1:
                self._seen.add(prompt.group)
                deliver = self._watched(deliver)
            return self._submit(prompt, sampling, deliver)

    def _watched(self, deliver: Callable[[Any], None]) -> Callable[[Any], None]:
        number, arrived = next(self._numbers), time.monotonic()
        self.waiting[number] = 0

        def watch(piece: Any) -> None:
            if number in self.waiting:
                self.most_overtaken = max(self.most_overtaken, self.waiting.pop(number))
                self.longest_wait_s = max(self.longest_wait_s, time.monotonic() - arrived)
                for other in list(self.waiting) if getattr(piece, "token_ids", None) else ():
                    self.waiting[other] += other < number
            deliver(piece)

        return watch


def command(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", f"benchmarks.serving.{module}", *map(str, arguments)]


@dataclass(frozen=True)
class Load:
    """Runs the clients against the server on `port`."""

    port: int
    seed: int
    answers: list[KnownAnswer]

    def run(self, seconds: float, costly_clients: int) -> Json:
        clients = command("soak_load", self.port, self.seed, seconds, costly_clients)
        return json.loads(subprocess.check_output(clients, input=json.dumps(self.answers).encode(), cwd=_ROOT))

    def run_watched(self, seconds: float, costly_clients: int, kill_at_mib: float) -> tuple[Json, Json]:
        """Returns the clients' results, and the samples of `/health` and of memory."""
        watch = command("soak_watch", self.port, os.getpid(), kill_at_mib)
        with subprocess.Popen(watch, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=_ROOT) as watcher:
            return self.run(seconds, costly_clients), json.loads(watcher.communicate()[0])


def wait_until_idle(llm: LLM, server: Server) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while server.server_state.connections or server.server_state.tasks or is_busy(llm):
        assert time.monotonic() < deadline and not llm.error, llm.error or "it never came to rest"
        time.sleep(0.1)
    finish_saves(llm)
    time.sleep(1)  # for threads that spin


@dataclass(frozen=True)
class IdleSample:
    """The memory, descriptors and CPU that the server uses while it has no clients."""

    mib: float
    device_mib: float
    descriptors: int
    busy_share: float

    @classmethod
    def of(cls, llm: LLM, server: Server, seconds: float) -> Self:
        wait_until_idle(llm, server)
        process, began = psutil.Process(), time.process_time()
        time.sleep(seconds)
        busy_share = (time.process_time() - began) / seconds
        return cls(resident_mib(process), torch.cuda.memory_reserved() / 2**20, process.num_fds(), busy_share)


def own_peak_mib() -> float:
    """Returns this process's peak resident memory. `getrusage` would count the process that started this one."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def record_warnings() -> list[logging.LogRecord]:
    warnings = BufferingHandler(10**6)
    warnings.setLevel(logging.WARNING)
    warnings.addFilter(lambda record: "has gone from" not in record.getMessage())  # any full store logs its evictions
    warnings.addFilter(lambda record: record.funcName != "_log_line")  # the clients judge each request's status
    for name in ("stoker", "uvicorn", "asyncio"):
        logging.getLogger(name).addHandler(warnings)
    return warnings.buffer


def soak(llm: LLM, server: Server, load: Load, seconds: float, costly_clients: int) -> Json:
    """Runs the soak and returns its report.

    The starting memory is measured after ordinary clients alone have filled the caches and loaded the code they need.
    """
    new, order, warnings = inventory(llm), StartOrder(llm), record_warnings()
    new_mib, rest_seconds = resident_mib(psutil.Process()), min(_MAX_REST_SECONDS, seconds / 12)
    warm_up = load.run(_WARM_UP_SHARE * seconds, costly_clients=0)["ordinary"]
    start = IdleSample.of(llm, server, rest_seconds)
    clients, samples = load.run_watched(seconds, costly_clients, start.mib + KILL_AT_MIB)
    end, status = IdleSample.of(llm, server, rest_seconds), llm.status()

    waits, mib = sorted(samples["health_ms"]), samples["mib"]
    peak_mib = max(*mib, own_peak_mib())  # samples can miss a brief peak
    hits = {tier: figures["hit_tokens"] for tier, figures in status["kv_tiers"].items()}
    accepted = sum(status["drafts"]["accepted_by_depth"])
    failed = {
        "requests are still in memory": live_requests(),
        "answers never started": order.waiting,
        "files or sockets were left open": end.descriptors > start.descriptors,
        "a request starved": order.most_overtaken > MAX_OVERTAKEN,
        "/health failed": samples["health_failures"],
        "memory went beyond its cap": peak_mib > start.mib + MAX_PEAK_MIB,
        "memory grew": end.mib > (1 + MAX_GROWTH) * start.mib or end.device_mib > (1 + MAX_GROWTH) * start.device_mib,
        "it is busy while idle": end.busy_share > MAX_IDLE_SHARE,
        "the load was too light to preempt and to use every tier": not all([status["preemptions"], *hits.values()]),
        "no draft was accepted": not accepted,
    }
    problems = [*warm_up["faults"], *clients["ordinary"].pop("faults"), *clients["costly"].pop("faults")]
    problems += discrepancies(llm, new) + [problem for problem, has_happened in failed.items() if has_happened]
    problems += [f"logged: {record.getMessage()}" for record in warnings[:20]]
    return {
        "requests": {kind: sum(results["actions"].values()) for kind, results in clients.items()},
        **clients,
        "preemptions": status["preemptions"],
        "hit_tokens": hits,
        "drafts": {"verified": status["drafts"]["drafted_tokens"], "accepted": accepted},
        "kv_faults": status["kv_faults"],
        "most_overtaken": order.most_overtaken,
        "longest_wait_s": round(order.longest_wait_s, 1),
        "health": {
            "asked": len(waits),
            "beyond_target": sum(wait > HEALTH_TARGET_MS for wait in waits),
            "median_ms": round(statistics.median(waits)),
            "slowest_ms": round(waits[-1]),
        },
        "mib": {
            "new": round(new_mib),
            "start": round(start.mib),
            "median_by_quarter": [round(statistics.median(quarter)) for quarter in numpy.array_split(mib, 4)],
            "peak": round(peak_mib),
            "end": round(end.mib),
            "device": [start.device_mib, end.device_mib],
        },
        "idle_share": round(end.busy_share, 4),
        "accounted": {kind: things.total() for kind, things in new.items()},
        "problems": problems,
    }


def start_model(folder: Path, family: str, device: str, threads: int, seed: int) -> tuple[LLM, list[KnownAnswer]]:
    """Returns the engine to soak, and the answers that a plain one has given."""
    model, is_whole = save_model(folder, family, CONTEXT), has_tower_and_head(family)
    start = partial(LLM, model, device=device, moe_cpu_threads=threads, random_weights=True)
    with start(moe_backend="resident", speculate="off", kv_host_memory=0, num_tokens=CONTEXT) as plain:
        answers = known_answers(plain, seed, with_images=is_whole)
    if device == "cpu":
        stand_in_for_a_gpu(pytest.MonkeyPatch())  # or it could not sleep
    with borrowing_slots():  # with random weights, any `draft_model` gives a random head, and lookup stays on
        return start(kv_store=folder, draft_model="random" if is_whole else None, **_OPTIONS), answers


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--family", choices=FAMILIES, default="qwen3_5_moe")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--costly-clients", type=int, default=2)
    given = parser.parse_args(argv)
    use_trimmable_heap()
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with tempfile.TemporaryDirectory() as folder, listen("127.0.0.1", 0) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)  # so that a slow reader is felt
        llm, answers = start_model(Path(folder), given.family, given.device, given.threads, given.seed)
        server = Server(llm, "soak")
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            while not server.started and thread.is_alive():
                time.sleep(0.01)
            with serving_heap():
                load = Load(listener.getsockname()[1], given.seed, answers)
                report = soak(llm, server, load, 60 * given.minutes, given.costly_clients)
        finally:
            server.should_exit = True
            thread.join()
    print(json.dumps(report))
    sys.exit(bool(report["problems"]))
