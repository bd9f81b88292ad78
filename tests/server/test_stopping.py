"""Draining, Ctrl-C and a failed engine. A gate in the engine's step keeps requests open however fast it runs."""

import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import httpx
import pytest

from stoker.chat.answer import Answer
from stoker.engine.model_runner import ModelRunner
from stoker.server import listen
from stoker.state.offload.stores.folder import FolderStore
from tests.support.context import ask, start

PATIENCE_S = 60  # reached only by a test that fails
PROMPT = list(range(1, 200))
BODY = {"prompt": PROMPT, "max_tokens": 20, "ignore_eos": True, "stream": True}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi", "max_tokens": 3, "max_output_tokens": 3}
# The real command, except that a step fails if a prompt's third token is 101, and hangs if it is 102.
STOKER = """
import os, sys, time
from stoker.cli import main
from stoker.engine import watchdog
from stoker.engine.model_runner import ModelRunner

def forward(runner, step, forward=ModelRunner.forward):
    commands = {id_ for sequence in step.sequences for id_ in sequence.token_ids[2:3]}
    if 101 in commands:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    if 102 in commands:
        print("stuck", flush=True)
        sys.stdin.readline()
    return forward(runner, step)

ModelRunner.forward = forward
watchdog.HANG_SECONDS = float(sys.argv.pop(1))
os.environ["PYTHONMALLOC"] = "pymalloc"  # or main would restart the process, and import torch again
main()
"""
FAILS, HANGS = BODY | {"prompt": [1, 1, 101]}, BODY | {"prompt": [1, 1, 102], "max_tokens": 1}


def gated(monkeypatch, class_, name):
    """Blocks a method. Returns an event that its first call sets, and an event that unblocks it."""
    entered, opened, method = threading.Event(), threading.Event(), getattr(class_, name)
    monkeypatch.setattr(class_, name, lambda *given: (entered.set(), opened.wait(PATIENCE_S), method(*given))[-1])
    return entered, opened


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_draining_refuses_new_requests_and_finishes_open_ones_and_saves(serve, tiny_model, tmp_path, monkeypatch):
    options = {"kv_store": tmp_path, "kv_host_memory": 0, "moe_cpu_threads": 1}
    running = serve(tiny_model, **options)
    (_, steps), (saving, saves) = gated(monkeypatch, ModelRunner, "forward"), gated(monkeypatch, FolderStore, "put")
    with running.http.stream("POST", "/v1/completions", json=BODY) as stream:
        running.server.drain()
        for response in (running.http.get("/health"), running.http.post("/v1/completions", json=BODY)):
            assert (response.status_code, "is stopping" in response.json()["error"]["message"]) == (503, True)
        assert running.http.post("/v1/messages", json=CHAT).json()["type"] == "error"
        steps.set()
        assert stream.read().count(b"text_completion") == 20
    assert saving.wait(PATIENCE_S)
    time.sleep(0.3)
    assert running.http.get("/metrics").status_code == 200 and not running.llm.error
    saves.set()
    wait_until(lambda: running.llm.error)
    with start(tiny_model, **options) as llm:
        assert ask(llm, PROMPT).cached_tokens == 128


def test_draining_fails_open_requests_at_its_deadline(serve, tiny_model, monkeypatch):
    running = serve(tiny_model, moe_cpu_threads=1)
    monkeypatch.setattr(listen, "DRAIN_SECONDS", 0)
    with running.http.stream("POST", "/v1/completions", json=BODY | {"n": 128, "max_tokens": 300}) as stream:
        running.server.drain()
        assert b"server_error" in stream.read().split(b"\n\n")[-2]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_an_error_in_parsing_an_answer_fails_only_that_request(http, monkeypatch, caplog, path):
    with monkeypatch.context() as patch:
        patch.setattr(Answer, "add", lambda *_: 1 / 0)
        last = http.post(path, json=CHAT | {"stream": True}).text.split("\n\n")[-2]
        whole = http.post(path, json=CHAT)
    assert (whole.status_code, whole.headers["connection"]) == (500, "close")  # or its next request could be lost
    assert "Stoker failed on this request" in last and "ZeroDivisionError" in caplog.text
    assert http.post(path, json=CHAT).status_code == 200


@pytest.fixture
def hang_seconds():
    return 300


@pytest.fixture
def process(tiny_model, hang_seconds):
    """Runs `stoker serve` in a child process. Its attribute `http` is a client of that server."""
    command = [sys.executable, "-c", STOKER, str(hang_seconds), "serve", tiny_model, "--device", "cpu", "--port", "0"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with ExitStack() as stack:
        usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's children ignore it
        process = stack.enter_context(subprocess.Popen([*command, "--moe-cpu-threads", "1"], text=True, **pipes))
        signal.signal(signal.SIGINT, usual)
        stack.callback(process.kill)
        address = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
        process.http = stack.enter_context(httpx.Client(base_url=address.removesuffix("/v1"), timeout=PATIENCE_S))
        yield process


@pytest.mark.slow
def test_sigterm_drains(process):
    with process.http.stream("POST", "/v1/completions", json=HANGS) as stream:
        assert process.stdout.readline() == "stuck\n"
        process.send_signal(signal.SIGTERM)
        wait_until(lambda: process.http.get("/health").status_code == 503)
        process.stdin.close()
        assert stream.read().endswith(b"[DONE]\n\n")
    assert process.wait(PATIENCE_S) == 143
    assert "Traceback" not in process.stderr.read()


@pytest.mark.slow
def test_ctrl_c_ends_a_draining_server_with_a_stuck_step(process):
    with process.http.stream("POST", "/v1/completions", json=HANGS):
        assert process.stdout.readline() == "stuck\n"
        process.send_signal(signal.SIGTERM)
        assert process.stderr.readline().startswith("Stopping")
        process.send_signal(signal.SIGINT)
        assert process.wait(listen.DRAIN_SECONDS / 2) == 130
    assert process.stderr.read() == "Exiting without waiting for a step or a save.\n"


@pytest.mark.slow
def test_a_device_error_fails_all_requests_and_health_and_then_the_process(process):
    with process.http.stream("POST", "/v1/completions", json=HANGS | {"max_tokens": 9}) as first:
        assert process.stdout.readline() == "stuck\n"
        with process.http.stream("POST", "/v1/completions", json=FAILS) as second:
            process.stdin.close()
            assert all(b"illegal memory access" in stream.read() for stream in (first, second))
    health = process.http.get("/health")
    assert (health.status_code, "illegal memory access" in health.text) == (503, True)
    assert process.wait(PATIENCE_S) == 1
    assert process.stderr.read().splitlines()[-1].startswith("Error: The engine has failed")


@pytest.mark.slow
@pytest.mark.parametrize("hang_seconds", [1])
def test_a_step_that_hangs_fails_health_and_its_requests_and_ends_the_process(process):
    with process.http.stream("POST", "/v1/completions", json=HANGS) as stream:
        wait_until(lambda: process.http.get("/health").status_code == 503)
        assert b"no progress for 1 s" in stream.read()
    assert process.wait(listen.CLOSING_SECONDS / 2) == 1
    assert "no progress for 1 s" in process.stderr.read()
