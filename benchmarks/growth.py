"""CPU time and memory of jobs at a usual size and at ten times that.

    python benchmarks/growth.py [JOB ...]

Requests go over HTTP to a tiny model whose layers are skipped: attention is quadratic by nature, and would hide the
rest. Each size runs in a new process. Time is the process's CPU time, the client's included, and memory is the rise in
its resident size. It exits with 1 if either grows more than fifteenfold.
"""

import argparse
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch
from tiny_chat import save_model

from stoker import LLM, Sampling
from stoker.hardware.memory import release_heap
from stoker.layers.decoder import Decoder
from stoker.server.listen import Server, listen
from stoker.state.offload.stores.folder import FolderStore
from stoker.state.offload.stores.memory import MemoryStore

Json = dict[str, Any]
Job = Iterator[Callable[[], object]]  # sets up, yields the work, and cleans up

_CONTEXT, _CHAT = 400_000, "/v1/chat/completions"
_NOISE_MIB = 4  # less than this says nothing of growth


class Service:
    def __init__(self, llm: LLM, port: int) -> None:
        self.llm, self._port = llm, port

    def send(self, body: Json) -> HTTPConnection:
        connection = HTTPConnection("127.0.0.1", self._port, timeout=600)
        connection.request("POST", _CHAT, json.dumps(body))
        return connection

    def ask(self, body: Json) -> None:
        receive(self.send(body))
        self.wait_until(lambda status: not status["kv_tokens_used"])  # for the saves

    def wait_until(self, holds: Callable[[Json], bool]) -> None:
        deadline = time.monotonic() + 600
        while not holds(self.llm.status()):
            assert time.monotonic() < deadline
            time.sleep(0.02)


def receive(connection: HTTPConnection) -> None:
    with closing(connection):
        response = connection.getresponse()
        assert (body := response.read()) and response.status == 200 and b'"error"' not in body, body[-300:]


def question(text: str = "Hi", **fields: Any) -> Json:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 16, "temperature": 0} | fields


@contextmanager
def service(folder: Path, **options: Any) -> Iterator[Service]:
    def skip(model: Decoder, step: Any) -> torch.Tensor:
        return torch.zeros(len(step.batch.ids), model.residual_size)

    model = save_model(folder, "qwen3_next", _CONTEXT)
    sizes = {"num_tokens": _CONTEXT, "max_step_tokens": 2048, "cuda_graph_max_bs": 0, "kv_host_memory": 0}
    llm = LLM(model, device="cpu", random_weights=True, moe_cpu_threads=1, **sizes | options)
    with listen("127.0.0.1", 0) as listener, patch.object(Decoder, "forward", skip):
        server, running = Server(llm, "tiny"), Service(llm, listener.getsockname()[1])
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            running.ask(question(structured_outputs={"regex": "a"}))
            yield running
        finally:
            server.should_exit = True
            thread.join()


def prompt(folder: Path, tokens: int, saved: bool = False) -> Job:
    """A conversation in turns of 500 tokens."""
    rng = random.Random(0)
    turns = [
        {"role": ("user", "assistant")[at % 2], "content": rng.randbytes(244).hex()} for at in range(tokens // 500)
    ]
    with service(folder, **{"kv_store": folder, "kv_host_memory": "1GiB"} if saved else {}) as running:
        yield partial(running.ask, question(messages=turns))


def answer(folder: Path, tokens: int, token: str) -> Job:
    """Of one token over and over, as from a model that is lost."""
    with service(folder) as running:
        bias = {running.llm._tokenizer.backend.token_to_id(token): 100}
        yield partial(running.ask, question(max_tokens=tokens, logit_bias=bias, ignore_eos=True, stream=True))


def queue(folder: Path, requests: int) -> Job:
    """Each on its own connection. Once all wait, every second client leaves."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    def work() -> None:
        gate = threading.Event()

        def hold_the_engine(piece: object) -> None:
            gate.wait()

        running.llm.submit([1], Sampling(max_tokens=1), hold_the_engine)
        connections = [running.send(question(f"Question {number}")) for number in range(requests)]
        inbox, deadline = running.llm._loop._inbox, time.monotonic() + 600
        while inbox.qsize() + running.llm.status()["waiting"] < requests and time.monotonic() < deadline:
            time.sleep(0.02)
        gate.set()
        for connection in connections[::-2]:
            connection.close()
        for connection in connections[-2::-2][::-1]:
            receive(connection)

    with service(folder) as running:
        yield work


def tools(folder: Path, count: int, **fields: Any) -> Job:
    """Each with four parameters."""

    def tool(number: int) -> Json:
        kinds: list[Json] = [{"type": "string"}, {"type": "integer"}, {"enum": ["a", f"b{number}"]}, {"type": "array"}]
        properties = {f"p{number}_{at}": kind for at, kind in enumerate(kinds)}
        schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        return {"function": {"name": f"tool_{number}", "description": "Does a thing. " * 8, "parameters": schema}}

    with service(folder) as running:
        yield partial(running.ask, question(tools=list(map(tool, range(count))), max_tokens=64, **fields))


def entries(folder: Path, count: int, on_disk: bool) -> Job:
    """Opens a full store of 1 KiB entries, and replaces a fifth of them. In RAM it first fills it."""
    if on_disk:
        place = Path(FolderStore(folder, count << 10).location)
        for number in range(count):
            (place / f"{number:064x}").write_bytes(bytes(1024))

    def work() -> None:
        with closing(FolderStore(folder, count << 10) if on_disk else MemoryStore(count << 10)) as store:
            for name in (f"{number:064x}" for number in range(count * on_disk, count + count // 5)):
                store.has([name])
                store.put(name, memoryview(bytearray(1024)))
                store.touch([name])

    yield work


JOBS: dict[str, tuple[Callable[[Path, int], Job], int]] = {  # with their usual sizes
    "prompt": (prompt, 30_000),
    "saved_prompt": (partial(prompt, saved=True), 30_000),
    "answer": (partial(answer, token="a"), 2000),
    "answer_of_end_tokens": (partial(answer, token="<|im_end|>"), 2000),
    "answer_of_stray_bytes": (partial(answer, token="ÿ"), 2000),
    "queue": (queue, 400),
    "tools": (tools, 50),
    "forced_tools": (partial(tools, tool_choice="required"), 50),
    "entries_in_ram": (partial(entries, on_disk=False), 10_000),
    "entries_on_disk": (partial(entries, on_disk=True), 10_000),
}


def measure(name: str, size: int) -> Json:
    process, done, sizes, own_seconds = psutil.Process(), threading.Event(), [], []

    def watch() -> None:
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)
        own_seconds.append(time.thread_time())

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        work = stack.enter_context(contextmanager(JOBS[name][0])(folder, size))
        release_heap()
        before, began, watcher = process.memory_info().rss, time.process_time(), threading.Thread(target=watch)
        watcher.start()
        try:
            work()
        finally:
            done.set()
        watcher.join()
        seconds = time.process_time() - began - own_seconds[0]
        mib = (max([*sizes, process.memory_info().rss]) - before) / 2**20
    return {"size": size, "cpu_s": round(seconds, 3), "mib": round(mib, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    too_steep = False
    for name in parser.parse_args().jobs or JOBS:
        results = []
        for size in (JOBS[name][1], 10 * JOBS[name][1]):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                results.append(pool.submit(measure, name, size).result())
        usual, tenfold = results
        is_steep = tenfold["cpu_s"] > 15 * usual["cpu_s"] or tenfold["mib"] > 15 * max(usual["mib"], _NOISE_MIB)
        too_steep |= is_steep
        print(json.dumps({"job": name, "usual": usual, "tenfold": tenfold, "too_steep": is_steep}), flush=True)
    sys.exit(too_steep)


if __name__ == "__main__":
    main()
