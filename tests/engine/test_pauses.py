"""The watchdogs notice a step that hangs, but not a paused process or a step that is only slow."""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stoker import LLM, EngineError, Sampling
from stoker.engine import watchdog
from stoker.engine.model_runner import ModelRunner
from stoker.hardware.pauses import wait_while_running
from stoker.kernels.mailbox import ANSWERED, POSTED, Mailbox
from tests.support.backends import open_target
from tests.support.context import PATIENCE_S

WATCHDOG_SECONDS = 3
# This script runs one request twice. The second time, it stops its own process at the worst moments: while reading an
# expert, and just after queueing a GPU step that waits for the CPU. Each pause outlasts every watchdog's timeout.
PAUSING_SCRIPT = f"""
import itertools, os, signal, sys, torch
from dataclasses import replace
from stoker import LLM, Sampling
from stoker.startup import final_plan
from stoker.engine import watchdog
from stoker.planning.ram_cache import ram_classes
from stoker.engine.model_runner import ModelRunner
from stoker.experts.disk.reads import DiskReads
from stoker.kernels import _native

model, device, backend, ram_slots = sys.argv[1:]
watchdog.HANG_SECONDS = {WATCHDOG_SECONDS}
_native.ReadQueue = lambda _, make=_native.ReadQueue: make({WATCHDOG_SECONDS})
_native.MailboxWatchdog = lambda control, _, make=_native.MailboxWatchdog: make(control, {WATCHDOG_SECONDS})
if int(ram_slots):
    plan = final_plan.agreed_plan
    final_plan.agreed_plan = lambda *args: replace(plan(*args), ram_classes=ram_classes(args[2], int(ram_slots)))
reads = replays = itertools.repeat(None)

def read(*args, read=DiskReads._read):
    if next(reads) == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
    read(*args)

def replay_and_stop(graph):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(10**9)  # cycles, so that the step begins after the process has stopped
    start.record()
    graph.replay()
    end.record()
    os.kill(os.getpid(), signal.SIGSTOP)
    end.synchronize()
    assert start.elapsed_time(end) > 1000, "the GPU did not have to wait for the stopped process"

def replay(runner, key, *arguments, replay=ModelRunner._replay):
    graph = runner.graphs[key]
    if device == "cuda" and next(replays) == 2:
        runner.graphs[key] = replace(graph, replay=lambda: replay_and_stop(graph))
    output = replay(runner, key, *arguments)
    runner.graphs[key] = graph
    return output

DiskReads._read, ModelRunner._replay = read, replay
options = dict(moe_backend=backend, moe_cache_size=4, moe_cpu_threads=1, max_running_requests=1, max_step_tokens=16)
if backend == "hybrid":
    options.update(moe_hybrid_max_fetch=0)
with LLM(model, device=device, num_tokens=512, **options) as llm:
    sampling = Sampling(max_tokens=8, temperature=0, ignore_eos=True)
    [expected] = llm.generate([[1, 2, 3]], sampling)
    reads, replays = itertools.count(), itertools.count()
    assert llm.generate([[1, 2, 3]], sampling)[0].token_ids == expected.token_ids
"""


def run_with_pauses(*arguments):
    """Returns how often the process stopped, its exit status and its stderr."""
    command, pauses = [sys.executable, "-c", PAUSING_SCRIPT, *map(str, arguments)], 0
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, ThreadPoolExecutor(1) as reader:
        errors = reader.submit(process.stderr.read)
        try:
            while os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_code == os.CLD_STOPPED:
                time.sleep(WATCHDOG_SECONDS + 1)
                process.send_signal(signal.SIGCONT)
                pauses += 1
            return pauses, process.wait(), errors.result()
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("where", "backend", "ram_slots", "pauses"),
    [
        pytest.param("cpu", "cpu", 5, 1, marks=pytest.mark.slow),
        pytest.param("cpu", "offload", 5, 1, marks=[pytest.mark.slow, pytest.mark.exhaustive]),
        pytest.param("cuda", "hybrid", 0, 1, marks=pytest.mark.gpu),
        pytest.param("cuda", "cpu", 0, 1, marks=pytest.mark.gpu),
        pytest.param("cuda", "hybrid", 5, 2, marks=pytest.mark.gpu),
        pytest.param("cuda", "offload", 5, 2, marks=pytest.mark.gpu),
    ],
)
def test_an_answer_continues_after_sigstop(tiny_model, where, backend, ram_slots, pauses):
    stopped, status, errors = run_with_pauses(tiny_model, where, backend, ram_slots)
    assert (stopped, status) == (pauses, 0), errors


@pytest.mark.parametrize("target", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_gpu_stops_waiting_for_the_mailbox_after_its_time_limit(target, monkeypatch):
    kernels, device = open_target(target, monkeypatch)
    mailbox = Mailbox.allocate(device, 1, 1, 64, longest_wait_seconds=0.001)
    mailbox.shadow[POSTED] = 1
    rescue = threading.Timer(PATIENCE_S, mailbox.control[ANSWERED].fill_, [1])  # ends a wait that has no limit
    rescue.start()
    kernels.await_answer(mailbox)
    device.synchronize()
    rescue.cancel()
    assert mailbox.failed


def test_a_wait_counts_its_own_timeouts_and_not_the_clock():
    timeouts = []
    assert not wait_while_running(timeouts.append, 5)
    assert sum(timeouts) == pytest.approx(5) and max(timeouts) <= 0.1
    answers = iter([False] * 40 + [True])
    assert wait_while_running(lambda _: next(answers), 5)


def test_the_watchdog_fires_only_after_all_its_checks_saw_work_but_no_progress(monkeypatch):
    monkeypatch.setattr(watchdog, "HANG_SECONDS", 0)
    idle, slow, stuck = [None] * 1000, [step for step in range(3) for _ in range(watchdog._CHECKS)], [9] * 1000
    values, left = iter(idle + slow + stuck), queue.SimpleQueue()
    watchdog.StepWatchdog(values.__next__, lambda error: left.put(len(list(values)))).start()
    assert left.get(timeout=PATIENCE_S) == len(stuck) - 1 - watchdog._CHECKS


@pytest.mark.parametrize("backend", ["resident", "hybrid"])
def test_every_op_within_a_step_is_progress_and_an_idle_engine_is_not_watched(tiny_model, monkeypatch, backend):
    options = {"moe_backend": backend, "moe_cache_size": 4, "moe_hybrid_max_fetch": 0} if backend == "hybrid" else {}
    with LLM(tiny_model, device="cpu", moe_cpu_threads=1, **options) as llm:
        loop, seen = llm._loop, []
        kernels, host = loop._engine.model_runner.ranks.kernels, loop._engine.backend.host

        def note_progress_and_route(*arguments, route=kernels.route):
            seen.append((*loop._progress(), host and host.heartbeat()))
            return route(*arguments)

        monkeypatch.setattr(kernels, "route", note_progress_and_route)
        assert loop._progress() is None
        llm.generate([[1, 2, 3]], Sampling(max_tokens=1))
    steps, heartbeats, host_heartbeats = zip(*seen, strict=True)
    assert len(set(steps)) == 1 and len(seen) == 3
    assert len(set(heartbeats)) == 3
    assert backend == "resident" or len(set(host_heartbeats)) == 3


def test_a_step_that_hangs_fails_every_caller_and_lets_the_model_close(tiny_model, monkeypatch):
    freed, delivered = threading.Event(), queue.SimpleQueue()
    monkeypatch.setattr(watchdog, "HANG_SECONDS", 0.3)
    monkeypatch.setattr("stoker.engine.loop._UNWINDING_SECONDS", 0)
    with LLM(tiny_model, device="cpu", moe_cpu_threads=1) as llm, monkeypatch.context() as patch:
        patch.setattr(ModelRunner, "forward", lambda *_: freed.wait(PATIENCE_S) and 1 / 0)
        llm.submit([1, 2], Sampling(), delivered.put)
        with pytest.raises(EngineError, match=r"no progress for 0\.3 s"):
            llm.generate([[3, 4]])
        assert "no progress" in str(delivered.get(timeout=PATIENCE_S))
        assert isinstance(llm.error, watchdog.HungError)
    assert llm._loop._thread.is_alive()
    freed.set()
    llm._loop._thread.join()
    assert delivered.empty()
