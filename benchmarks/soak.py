"""Drives a server on loopback with more work than its KV pool holds, and then checks its books.

    python benchmarks/soak.py --minutes 20
    python benchmarks/soak.py --minutes 5 --device cuda

Seeded clients mix lengths, share prefixes, leave early, read slowly and make mistakes. The model is tiny and random,
with an expert cache, saved context in RAM and a folder behind that, all too small. It prints one JSON object, and
exits with 1 if that lists any problem.
"""

import argparse
import itertools
import json
import logging
import socket
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch
from soak_accounts import discrepancies, live_requests, stock
from soak_clients import CONTEXT, PATIENCE_SECONDS, Client, Json, Library
from tiny_chat import FAMILIES, save_model

from stoker import LLM
from stoker.engine import layout
from stoker.engine.options import Options
from stoker.server.listen import Server, listen

CLIENTS = 24
MOST_OVERTAKEN = 4 * CLIENTS
MOST_GROWTH_MIB = 16
MOST_IDLE_SHARE = 0.01
_LEAST_ACTS = 10  # for each client, however slow the machine
_IDLE_SECONDS, _SAMPLES = 5, 100
_OPTIONS = {
    "random_weights": True,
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


class Line:
    """Watches the order in which answers start, which does not depend on the machine's speed."""

    def __init__(self, llm: LLM) -> None:
        self.most_overtaken, self.longest_wait_s = 0, 0.0
        self.waiting: dict[int, int] = {}  # by arrival, how many later ones have started
        self._numbers, self._submit = itertools.count(), llm.submit
        llm.submit = self.submit  # type: ignore[method-assign]

    def submit(self, prompt: Any, sampling: Any, deliver: Callable[[Any], None]) -> Callable[[], None]:
        number, arrived = next(self._numbers), time.monotonic()

        def watch(piece: Any) -> None:
            if number in self.waiting:
                self.most_overtaken = max(self.most_overtaken, self.waiting.pop(number))
                self.longest_wait_s = max(self.longest_wait_s, time.monotonic() - arrived)
                for other in list(self.waiting) if getattr(piece, "token_ids", None) else ():
                    self.waiting[other] += other < number
            deliver(piece)

        self.waiting[number] = 0
        try:
            return self._submit(prompt, sampling, watch)
        except BaseException:
            del self.waiting[number]
            raise


def drive(port: int, seed: int, seconds: float, problems: list[str]) -> tuple[Counter[str], dict[str, list[float]]]:
    """Returns how often each act was done, and samples of the memory in use."""
    library, ends_at = Library(seed), time.monotonic() + seconds

    def act(number: int) -> Counter[str]:
        client, done = Client(port, library, f"{seed}/{number}"), Counter[str]()
        while (time.monotonic() < ends_at or done.total() < _LEAST_ACTS) and len(problems) < 20:
            step = client.pick()
            done[step.__name__] += 1
            try:
                step()
            except Exception as error:
                problems.append(f"{step.__name__}: {error!r}"[:400])
        return done

    memory: dict[str, list[float]] = {"host": [], "device": []}
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(act, number) for number in range(CLIENTS)]
        while wait(clients, seconds / _SAMPLES).not_done:
            memory["host"].append(psutil.Process().memory_info().rss / 2**20)
            memory["device"].append(torch.cuda.memory_reserved() / 2**20)
    return sum((client.result() for client in clients), Counter()), memory


def settle(llm: LLM, server: Server) -> None:
    deadline, engine = time.monotonic() + PATIENCE_SECONDS, llm._loop._engine
    assert engine and engine.scheduler.offloading, llm.error
    while server.server_state.tasks or engine.busy:
        assert time.monotonic() < deadline and not llm.error, llm.error or "it never came to rest"
        time.sleep(0.1)
    engine.scheduler.offloading.connector.tiers.flush()
    time.sleep(1)  # for threads that spin


def idle_share() -> float:
    began = time.process_time()
    time.sleep(_IDLE_SECONDS)
    return (time.process_time() - began) / _IDLE_SECONDS


def soak(llm: LLM, server: Server, port: int, seed: int, minutes: float) -> Json:
    new, line, problems, complaints = stock(llm), Line(llm), list[str](), BufferingHandler(10**6)
    complaints.setLevel(logging.WARNING)
    complaints.addFilter(lambda record: "has gone from" not in record.getMessage())  # as from any full store
    for name in ("stoker", "uvicorn", "asyncio"):
        logging.getLogger(name).addHandler(complaints)
    process = psutil.Process()
    files = process.num_fds()
    acts, memory = drive(port, seed, 60 * minutes, problems)
    settle(llm, server)
    idle, status = idle_share(), llm.status()
    quarter = max(1, len(memory["host"]) // 4)
    quarters = {
        name: [round(statistics.median(samples[at * quarter :][:quarter] or samples), 1) for at in range(4)]
        for name, samples in memory.items()
    }
    hits = {tier: figures["hit_tokens"] for tier, figures in status["kv_tiers"].items()}
    failed = {
        "requests are still in memory": live_requests(),
        "answers never started": line.waiting,
        "files or sockets were left open": process.num_fds() > files,
        "a request starved": line.most_overtaken > MOST_OVERTAKEN,
        "memory grew in the second half": any(each[3] - each[1] > MOST_GROWTH_MIB for each in quarters.values()),
        "it is busy while idle": idle > MOST_IDLE_SHARE,
        "the load was too light to preempt and to use every tier": not all([status["preemptions"], *hits.values()]),
    }
    problems += discrepancies(llm, new) + [problem for problem, is_so in failed.items() if is_so]
    return {
        "requests": acts.total(),
        "acts": acts,
        "preemptions": status["preemptions"],
        "hit_tokens": hits,
        "kv_faults": status["kv_faults"],
        "most_overtaken": line.most_overtaken,
        "longest_wait_s": round(line.longest_wait_s, 1),
        "mib_by_quarter": quarters,
        "idle_share": round(idle, 4),
        "accounted": {kind: things.total() for kind, things in new.items()},
        "problems": problems + [f"logged: {record.getMessage()}" for record in complaints.buffer[:20]],
    }


def spare_slots(options: Options, *rest: Any, planned: Callable[..., int] = layout._spare_slots) -> int:
    """A cache of a given size borrows no pages, and so small a model would otherwise get a slot for every expert."""
    return planned(replace(options, moe_cache_size=None), *rest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--family", choices=FAMILIES, default="qwen3_next")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, listen("127.0.0.1", 0) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)  # so that a slow reader is felt
        model = save_model(Path(folder), given.family, CONTEXT)
        with patch.object(layout, "_spare_slots", spare_slots):
            llm = LLM(model, device=given.device, moe_cpu_threads=given.threads, kv_store=folder, **_OPTIONS)
        server = Server(llm, "soak")
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            while not server.started and thread.is_alive():
                time.sleep(0.01)
            report = soak(llm, server, listener.getsockname()[1], given.seed, given.minutes)
        finally:
            server.should_exit = True
            thread.join()
    print(json.dumps(report))
    sys.exit(bool(report["problems"]))


if __name__ == "__main__":
    main()
