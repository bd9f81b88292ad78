"""The ways in which a GPU waits for the CPU without spinning: on the host, and by a stream memory operation."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from stoker import LLM, EngineError
from stoker.hardware import stream_wait
from stoker.hardware.device import Device
from stoker.kernels.cpu import start_worker
from stoker.kernels.mailbox import BUSY, POSTED, Mailbox
from stoker.kernels.placement import SplitRule
from tests.support.backends import assert_close, open_target
from tests.support.oracles.transformers_oracle import random_prompts, scored
from tests.support.rig import HIDDEN, LAYOUTS, Rig

gpu_mailbox = pytest.importorskip("stoker.kernels.gpu.mailbox")
launch = pytest.importorskip("stoker.kernels.gpu.launch")

GPU_KERNELS = ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]


def spinning_forbidden(rig, **fields):
    """Makes the spinning kernel fail the mailbox unless the answer is there within about 50 ms."""
    rig.host.mailbox = replace(rig.host.mailbox, longest_wait_seconds=0.05 if rig.device.is_gpu else 0.001, **fields)
    return rig


def with_stream_waits(target, monkeypatch, rule, patience=60.0):
    """For the interpreter, which runs each launch at once, a loop on the host stands in for the driver's wait."""
    monkeypatch.setattr(Device, "is_laptop", True)
    rig = Rig(*open_target(target, monkeypatch), rule, patience=patience)
    if rig.device.vendor == "amd":
        pytest.skip("stream waits are NVIDIA's")
    wait = (
        rig.host.mailbox.stream_wait if target == "cuda" else SimpleNamespace(until_zero=rig.host.mailbox.wait_on_host)
    )
    assert wait
    return spinning_forbidden(rig, stream_wait=wait)


def answered_late(rig, work):
    """Returns the result of `work`, whose post is answered only after a spinning kernel would have given up."""

    def start_late(posted):
        while rig.host.mailbox.control[POSTED] == posted:
            time.sleep(0.01)
        time.sleep(2)
        return start_worker(rig.host.mailbox, rig.bank.records, LAYOUTS, 1)

    rig.host.stop()
    with ThreadPoolExecutor(1) as thread:
        late = thread.submit(start_late, int(rig.host.mailbox.control[POSTED]))
        result = work()
    late.result().stop()
    return result


@pytest.mark.parametrize("target", GPU_KERNELS)
def test_the_host_waits_for_a_slow_post_so_that_no_kernel_does(target, monkeypatch):
    rig = Rig(*open_target(target, monkeypatch), SplitRule(max_fetches=0), patience=60.0)
    rig.run(1, rig.routed(2))  # compiles
    routed = spinning_forbidden(rig, slow_from_tokens=2).routed(2)
    expected = rig.expected(1, routed)
    assert_close(answered_late(rig, lambda: rig.run(1, routed)), expected, 5e-3)
    rig.host.check()


@pytest.mark.parametrize("target", GPU_KERNELS)
def test_one_graph_with_a_stream_wait_serves_a_late_answer_and_no_post_at_all(target, monkeypatch):
    rig = with_stream_waits(target, monkeypatch, SplitRule(max_fetches=0))
    routed, residual = rig.routed([[5, 2]]), torch.zeros(1, HIDDEN, device=rig.device.torch)
    ids, expected = routed.routes.clone(), rig.expected(1, routed)

    def step():
        routed.routes.copy_(ids)
        rig.executor.run(1, routed, rig.callback(1), residual.zero_(), 1.0)
        rig.executor.end_step()

    def result():
        replay()
        return residual.cpu()

    step()  # compiles
    rig.device.synchronize()
    replay = rig.kernels.capture(step) if rig.device.is_gpu else step
    assert_close(answered_late(rig, result), expected, 5e-3)
    rig.executor.set_rule(SplitRule())  # all is fetched now, and no worker is left
    assert_close(result(), expected, 5e-3)
    assert rig.host.mailbox.control[[POSTED, BUSY]].tolist() == [2, 0]
    rig.host.check()


@pytest.mark.parametrize("target", GPU_KERNELS)
def test_a_dead_worker_ends_a_stream_wait_and_nothing_more_is_posted(target, monkeypatch):
    rig = with_stream_waits(target, monkeypatch, SplitRule(max_fetches=0), patience=0.2)
    rig.host.stop()
    for _ in range(2):
        rig.run(1, rig.routed(1))
    assert rig.host.mailbox.control[POSTED] == 1
    with pytest.raises(EngineError, match="stopped answering"):
        rig.host.check()


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [None, 0])
def test_an_engine_answers_the_same_with_either_wait(tiny_model, monkeypatch, pinned):
    options = {"moe_backend": "hybrid", "moe_cache_size": 9, "moe_hybrid_max_fetch": 1, "moe_pinned_memory": pinned}
    prompts, outputs = random_prompts(1), []
    monkeypatch.setattr("stoker.startup.backends.split_rule", lambda _: SplitRule())  # no timing decides the prompt's
    for is_laptop in (False, True):
        monkeypatch.setattr(Device, "is_laptop", is_laptop)
        with LLM(tiny_model, device="cuda", **options) as llm:
            assert llm._loop._engine.plan.backend == "hybrid", "the self-test failed"
            outputs.append(llm.generate(prompts, scored(30)))
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(
    ("card", "kernels_time_out", "slow_from_tokens", "stream_waits"),
    [
        ("NVIDIA GeForce RTX 4060 Laptop GPU", False, None, True),
        ("NVIDIA GeForce RTX 2070 with Max-Q Design", True, None, True),
        ("NVIDIA GeForce RTX 4060", True, None, False),
        ("NVIDIA GeForce RTX 4060", True, 0, True),
        ("NVIDIA GeForce RTX 4060", False, 0, False),
    ],
)
def test_the_stream_waits_on_laptops_and_where_a_slow_wait_could_be_killed(
    monkeypatch, card, kernels_time_out, slow_from_tokens, stream_waits
):
    device, wait = Device("cpu"), stream_wait.StreamWait(0, kernels_time_out)
    device.name = card
    monkeypatch.setattr("stoker.kernels.mailbox.stream_wait_on", lambda *_: wait)
    assert Mailbox.allocate(device, 1, 1, 32, 1.0, slow_from_tokens).stream_wait is (wait if stream_waits else None)


def test_a_rehearsal_never_waits(monkeypatch):
    rig, wait = Rig(*open_target("interpreter", monkeypatch), SplitRule()), MagicMock()
    monkeypatch.setattr(gpu_mailbox, "_await_answer", MagicMock())  # the interpreter's kernels cannot be rehearsed
    mailbox = replace(rig.host.mailbox, stream_wait=wait)
    launch.rehearse(lambda: gpu_mailbox.await_answer(mailbox))
    gpu_mailbox.await_answer(mailbox)
    wait.until_zero.assert_called_once()


@pytest.mark.parametrize("status", [0, 801, None], ids=["supported", "refused", "missing"])
def test_a_driver_without_stream_waits_is_found_out_by_trying(monkeypatch, status):
    def writing(value):
        return lambda out, *_: setattr(out.contents, "value", value) or 0

    def wait(*arguments):
        calls.append([getattr(argument, "value", argument) for argument in arguments])
        assert [type(argument) for argument in arguments[:2]] == [ctypes.c_void_p, ctypes.c_uint64]
        return status

    calls, driver = [], SimpleNamespace(cuCtxGetDevice=writing(0), cuDeviceGetAttribute=writing(1))
    driver.cuMemHostGetDevicePointer_v2 = writing(1 << 40)
    if status is not None:
        driver.cuStreamWaitValue32_v2 = wait
    monkeypatch.setattr(stream_wait, "_driver", lambda: driver)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=7))
    device = SimpleNamespace(vendor="nvidia", synchronize=lambda: None)
    found = stream_wait.stream_wait_on(device, torch.zeros(1, dtype=torch.int32))
    assert found == (stream_wait.StreamWait(1 << 40, True) if status == 0 else None)
    assert calls == ([] if status is None else [[7, 1 << 40, 0, 1]])
