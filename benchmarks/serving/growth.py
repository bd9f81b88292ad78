"""Measures the CPU time and memory of jobs at a usual size and at ten times that.

    python -m benchmarks growth [JOB ...]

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

from benchmarks.serving.tiny_chat import save_model
from stoker import LLM, Sampling
from stoker.hardware.device import Device
from stoker.hardware.memory import release_heap
from stoker.layers.decoder import Decoder
from stoker.llm import chat_format
from stoker.server.limits.allocator import use_trimmable_heap
from stoker.server.listen import Server, listen
from stoker.state.offload.slabs import SlabAllocator
from stoker.state.offload.stores.folder import FolderStore
from stoker.state.offload.stores.memory import MemoryStore

Json = dict[str, Any]
Job = Iterator[Callable[[], object]]  # sets up, yields the work, and cleans up

_CONTEXT, _CHAT, _RESPONSES = 400_000, "/v1/chat/completions", "/v1/responses"
_NOISE_MIB = 4  # less than this says nothing of growth


class RunningServer:
    def __init__(self, llm: LLM, port: int) -> None:
        self.llm, self._port = llm, port

    def send(self, body: Json, path: str = _CHAT) -> HTTPConnection:
        connection = HTTPConnection("127.0.0.1", self._port, timeout=600)
        connection.request("POST", path, json.dumps(body))
        return connection

    def ask(self, body: Json, path: str = _CHAT) -> bytes:
        reply = receive(self.send(body, path))
        self.wait_until(lambda status: not status["kv_tokens_used"])  # for the saves
        return reply

    def wait_until(self, condition: Callable[[Json], bool]) -> None:
        deadline = time.monotonic() + 600
        while not condition(self.llm.status()):
            assert time.monotonic() < deadline
            time.sleep(0.02)


def receive(connection: HTTPConnection) -> bytes:
    with closing(connection):
        response = connection.getresponse()
        body = response.read()
        assert body and response.status == 200 and b'"error":{' not in body, body[-300:]
    return body


def question(text: str = "Hi", **fields: Any) -> Json:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 16, "temperature": 0} | fields


@contextmanager
def running_server(folder: Path, **options: Any) -> Iterator[RunningServer]:
    def skip(model: Decoder, context: Any, layers: object = None) -> torch.Tensor:
        return torch.zeros(len(context.batch.ids), model.residual_size)

    model = save_model(folder, "qwen3_5_moe", _CONTEXT)
    sizes = {"num_tokens": _CONTEXT, "max_step_tokens": 2048, "cuda_graph_max_bs": 0, "kv_host_memory": 0}
    llm = LLM(model, device="cpu", random_weights=True, moe_cpu_threads=1, **sizes | options)
    with listen("127.0.0.1", 0) as listener, patch.object(Decoder, "forward", skip):
        server, running = Server(llm, "tiny"), RunningServer(llm, listener.getsockname()[1])
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            running.ask(question(structured_outputs={"regex": "a"}))
            yield running
        finally:
            server.should_exit = True
            thread.join()


def conversation(tokens: int) -> list[Json]:
    """Returns messages of 500 tokens each."""
    rng = random.Random(0)
    return [{"role": ("user", "assistant")[at % 2], "content": rng.randbytes(244).hex()} for at in range(tokens // 500)]


def prompt(folder: Path, tokens: int, saved: bool = False) -> Job:
    """Sends one long conversation."""
    turns = conversation(tokens)
    with running_server(folder, **{"kv_store": folder, "kv_host_memory": "1GiB"} if saved else {}) as running:
        yield partial(running.ask, question(messages=turns))


def answer(folder: Path, tokens: int, token: str, **fields: Any) -> Job:
    """Streams an answer of one token over and over, as from a model that is stuck in a loop."""
    with running_server(folder) as running:
        bias = {chat_format(running.llm, "auto").tokenizer.backend.token_to_id(token): 100}
        yield partial(running.ask, question(max_tokens=tokens, logit_bias=bias, ignore_eos=True, stream=True, **fields))


def stop_strings(folder: Path, characters: int) -> Job:
    """Streams an answer that keeps matching all but the end of each of 256 stop strings."""
    return answer(folder, 2000, "a", stop=["a" * (characters - 3) + f"{number:03}" for number in range(256)])


def item_references(folder: Path, count: int) -> Job:
    """Sends a conversation in which every answer is a reference to a stored item of 16 tokens."""
    with running_server(folder) as running:
        stored = json.loads(running.ask(question(input="Hi", guided_regex="a{16}"), _RESPONSES))
        turn = [{"role": "user", "content": "Again"}, {"type": "item_reference", "id": stored["output"][0]["id"]}]
        yield partial(running.ask, question(input=[*turn * count, turn[0]]), _RESPONSES)


def previous_response(folder: Path, tokens: int) -> Job:
    """Continues a stored conversation of this many tokens."""
    with running_server(folder) as running:
        stored = json.loads(running.ask(question(input=conversation(tokens)), _RESPONSES))
        yield partial(running.ask, question(input="And then?", previous_response_id=stored["id"]), _RESPONSES)


def echo(folder: Path, choices: int) -> Job:
    """Scores a prompt of 2,000 tokens with 20 alternatives, and echoes it in each choice."""
    body = {"prompt": "coal " * 400, "echo": True, "logprobs": 20, "max_tokens": 1, "n": choices}
    with running_server(folder) as running:
        yield partial(running.ask, body, "/v1/completions")


def queue(folder: Path, requests: int) -> Job:
    """Queues requests on a connection each. Once all are waiting, every second client leaves."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    def work() -> None:
        gate, submitted, submit = threading.Event(), threading.Semaphore(0), running.llm.submit

        def counting_submit(*arguments: Any) -> Callable[[], None]:
            submitted.release()
            return submit(*arguments)

        def hold_the_engine(piece: object) -> None:
            gate.wait()

        running.llm.submit([1], Sampling(max_tokens=1), hold_the_engine)
        with patch.object(running.llm, "submit", counting_submit):
            connections = [running.send(question(f"Question {number}")) for number in range(requests)]
            assert all(submitted.acquire(timeout=600) for _ in connections)
        gate.set()
        for connection in connections[::-2]:
            connection.close()
        for connection in connections[-2::-2][::-1]:
            receive(connection)

    with running_server(folder) as running:
        yield work


def tools(folder: Path, count: int, **fields: Any) -> Job:
    """Sends a request with this many tools, each with four parameters."""

    def tool(number: int) -> Json:
        kinds: list[Json] = [{"type": "string"}, {"type": "integer"}, {"enum": ["a", f"b{number}"]}, {"type": "array"}]
        properties = {f"p{number}_{at}": kind for at, kind in enumerate(kinds)}
        schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        return {"function": {"name": f"tool_{number}", "description": "Does a thing. " * 8, "parameters": schema}}

    with running_server(folder) as running:
        yield partial(running.ask, question(tools=list(map(tool, range(count))), max_tokens=64, **fields))


def entries(folder: Path, count: int, on_disk: bool) -> Job:
    """Opens a full store of 1 KiB entries, and replaces a fifth of them. A store in RAM is filled first."""
    if on_disk:
        location = Path(FolderStore(folder, count << 10).location)
        location.mkdir()
        for number in range(count):
            (location / f"{number:064x}").write_bytes(bytes(1024))

    def work() -> None:
        slabs = SlabAllocator(Device("cpu"), count << 10, block_bytes=64)
        with closing(FolderStore(folder, count << 10) if on_disk else MemoryStore(count << 10, slabs)) as store:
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
    "stop_strings": (stop_strings, 100),
    "item_references": (item_references, 500),
    "previous_response": (previous_response, 30_000),
    "echo": (echo, 2),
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


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    names, too_steep = parser.parse_args(argv).jobs or JOBS, False
    use_trimmable_heap()
    for name in names:
        results = []
        for size in (JOBS[name][1], 10 * JOBS[name][1]):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                results.append(pool.submit(measure, name, size).result())
        usual, tenfold = results
        is_steep = tenfold["cpu_s"] > 15 * usual["cpu_s"] or tenfold["mib"] > 15 * max(usual["mib"], _NOISE_MIB)
        too_steep |= is_steep
        print(json.dumps({"job": name, "usual": usual, "tenfold": tenfold, "too_steep": is_steep}), flush=True)
    sys.exit(too_steep)
