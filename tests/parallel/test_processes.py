"""Starting ranks, and every way in which they end."""

import os
import signal
import time
from dataclasses import replace
from itertools import islice

import httpx
import psutil
import pytest

from stoker import LLM, EngineError, Sampling, StokerError
from stoker.parallel.leader import Leader
from stoker.server.listen import listen
from tests.support.oracles.transformers_oracle import random_prompts
from tests.support.processes import address_of, started

PATIENCE_S = 60  # reached only by a test that fails
ENDLESS = Sampling(max_tokens=400, ignore_eos=True)
COMPLETION = {"model": "m", "prompt": "Hi there", "max_tokens": 5, "temperature": 0}


def followers(llm):
    return [psutil.Process(pid) for pid in llm._loop._engine.other_ranks._pids.values()]


def assert_gone(processes):
    def is_running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE  # init reaps an orphan in its own time
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + PATIENCE_S
    while any(map(is_running, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_closing_leaves_no_process_and_no_folder(forked, tiny_model):
    with LLM(tiny_model, device="cpu", tp_size=2) as llm:
        ranks, folder = followers(llm), llm._loop._engine.other_ranks._folder
        assert folder.stat().st_mode & 0o777 == 0o700
        assert all(each.laddr.ip == "127.0.0.1" for each in ranks[0].net_connections("tcp"))
    assert not ranks[0].is_running() and not folder.exists()


@pytest.mark.parametrize(
    ("signal_number", "message"),
    [
        (signal.SIGKILL, "Rank . was killed"),
        pytest.param(signal.SIGSTOP, "Rank . has not answered", marks=pytest.mark.slow),
    ],
)
def test_a_rank_that_dies_or_hangs_fails_the_requests_and_stops_the_others(
    forked, tiny_model, device, signal_number, message
):
    with LLM(tiny_model, device=device, tp_size=4, max_running_requests=1) as llm:
        ranks, stream, waiting = followers(llm), llm.stream([1, 2], ENDLESS), []
        list(islice(stream, 3))
        llm.submit([3], ENDLESS, waiting.append)
        ranks[1].send_signal(signal_number)
        with pytest.raises(EngineError, match=message):
            list(stream)
        assert_gone(ranks)
    assert [type(each) for each in waiting] == [EngineError]


def test_the_error_names_the_killed_rank_even_if_another_reports_first(forked, tiny_model, monkeypatch):
    receive, killed = Leader._receive, set()
    monkeypatch.setattr(Leader, "_receive", lambda self, rank: rank in killed or receive(self, rank))
    with LLM(tiny_model, device="cpu", tp_size=4, max_running_requests=1) as llm:
        stream = llm.stream([1, 2], ENDLESS)
        list(islice(stream, 3))
        killed.add(2)
        llm._loop._engine.other_ranks._children[2].kill()
        with pytest.raises(EngineError, match="Rank 2 was killed"):
            list(stream)


@pytest.mark.slow
def test_a_rank_that_is_alive_but_never_runs_its_step_fails_the_engine(forked, tiny_model, monkeypatch):
    monkeypatch.setattr("stoker.engine.watchdog.HANG_SECONDS", 2.0)
    with LLM(tiny_model, device="cpu", tp_size=2) as llm:
        ranks, leader = followers(llm), llm._loop._engine.other_ranks
        monkeypatch.setattr(leader, "send", lambda *_, **__: None)
        with pytest.raises(EngineError, match="A step has made no progress for 2 s"):
            llm.generate([[1, 2]], ENDLESS)
        assert_gone(ranks)


@pytest.mark.slow
def test_another_ranks_work_counts_as_progress(forked, tiny_model):
    with LLM(tiny_model, device="cpu", tp_size=2) as llm:
        heartbeat, deadline = llm._loop._engine.other_ranks.heartbeat, time.monotonic() + PATIENCE_S
        llm.generate([[1, 2]], Sampling(max_tokens=1))
        while not heartbeat():
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("pauses_all", [False, True], ids=["ctrl-z", "sleep"])
def test_ranks_continue_after_a_pause_of_35_seconds(tiny_chat_model, pauses_all):
    with started("serve", tiny_chat_model, "--device", "cpu", "--port", 0, "--tp-size", 2) as server:
        body, first = COMPLETION | {"max_tokens": 400, "ignore_eos": True, "stream": True}, psutil.Process(server.pid)
        with httpx.stream("POST", f"{address_of(server)}/completions", json=body, timeout=PATIENCE_S) as stream:
            next(lines := stream.iter_lines())
            paused = [first, *(first.children() if pauses_all else ())]
            for process in paused:
                process.suspend()
            try:
                time.sleep(35)
            finally:
                for process in paused:
                    process.resume()
            rest = "".join(lines)
        assert '"finish_reason":"length"' in rest.replace(" ", "") and rest.endswith("[DONE]")


def test_a_failed_forward_pass_on_rank_0_stops_every_rank(forked, tiny_model, monkeypatch):
    with LLM(tiny_model, device="cpu", tp_size=2) as llm:
        ranks = followers(llm)
        monkeypatch.setattr(llm._loop._engine.model_runner.ranks.kernels, "route", lambda *_: bytearray(1 << 60))
        with pytest.raises(EngineError, match="MemoryError"):
            llm.generate([[1, 2]], ENDLESS)
        assert_gone(ranks)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fail", "message"),
    [(lambda *_: 1 / 0, "ZeroDivisionError"), (lambda *_: bytearray(1 << 60), "out of memory")],
    ids=["bug", "no_memory"],
)
def test_a_failure_between_the_forward_pass_and_sampling_stops_every_rank(
    forked, tiny_model, monkeypatch, fail, message
):
    """The followers are then waiting for the sampled tokens."""
    with LLM(tiny_model, device="cpu", tp_size=2) as llm:
        ranks = followers(llm)
        monkeypatch.setattr(llm._loop._engine.sampler, "sample", fail)
        with pytest.raises(EngineError, match=message):
            llm.generate([[1, 2]], ENDLESS)
        assert_gone(ranks)


def test_a_followers_loading_error_is_raised_on_rank_0(forked, tiny_model, tmp_path, monkeypatch):
    accept = Leader.accept_followers
    monkeypatch.setattr(
        Leader, "accept_followers", lambda self, spec: accept(self, replace(spec, name=str(tmp_path / "gone")))
    )
    with pytest.raises(StokerError, match=r"Rank 1: .*gone"):
        LLM(tiny_model, device="cpu", tp_size=2)


def test_statistics_add_up_across_ranks(forked, tiny_model):
    """The cache is too small for LRU ever to hit, so the totals do not depend on the routing."""
    totals = []
    for ranks in (1, 2):
        options = {"moe_cache_size": 2, "moe_cache_policy": "lru", "moe_collect_stats": True, "moe_prefetch": False}
        with LLM(tiny_model, device="cpu", tp_size=ranks, **options) as llm:
            llm.generate(random_prompts(5), Sampling(max_tokens=11, ignore_eos=True))
            totals.append(llm.decode_routing_stats()["totals"] | {"wait_seconds": None})
    assert totals[0] == totals[1] and totals[0]["missing"] == 10 * 3 * 2 and totals[0]["link_bytes"]


@pytest.mark.slow
def test_a_server_whose_rank_dies_while_idle_exits(tiny_chat_model):
    with started("serve", tiny_chat_model, "--device", "cpu", "--port", 0, "--tp-size", 2) as server:
        assert httpx.post(f"{address_of(server)}/completions", json=COMPLETION, timeout=PATIENCE_S).is_success
        [rank] = psutil.Process(server.pid).children()
        rank.kill()
        assert server.wait(PATIENCE_S) == 1 and "Rank 1 was killed" in server.stderr.read()


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_rank_0(tiny_chat_model, signal_number):
    with started("serve", tiny_chat_model, "--device", "cpu", "--port", 0, "--tp-size", 2) as server:
        assert httpx.get(f"{address_of(server)}/models", timeout=PATIENCE_S).is_success
        ranks = psutil.Process(server.pid).children()
        server.send_signal(signal_number)
        assert ranks and server.stderr.read() == ""
        assert_gone(ranks)


@pytest.mark.slow
def test_a_server_under_torchrun_answers_like_one_rank(tiny_chat_model):
    launcher = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    )
    with listen("127.0.0.1", 0) as free:
        port = free.getsockname()[1]
    with started("serve", tiny_chat_model, "--device", "cpu", "--port", port, "--tp-size", 2, launcher=launcher) as run:
        reply = httpx.post(f"{address_of(run)}/completions", json=COMPLETION, timeout=PATIENCE_S).json()
        ranks = psutil.Process(run.pid).children(recursive=True)
        run.terminate()
        assert_gone(ranks)
    with LLM(tiny_chat_model, device="cpu") as llm:
        [alone] = llm.generate([COMPLETION["prompt"]], Sampling(max_tokens=5, temperature=0))
    assert len(ranks) == 2 and reply["choices"][0]["text"] == alone.text


def test_torchrun_with_another_number_of_ranks_is_refused(tiny_model, monkeypatch):
    launched = {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "RANK": "1"}
    monkeypatch.setattr(os, "environ", os.environ | launched)
    with pytest.raises(StokerError, match="--nproc-per-node 2, on one machine"):
        LLM(tiny_model, device="cpu", tp_size=2)
    LLM(tiny_model, device="cpu").close()  # a program may give each of its ranks a whole model
