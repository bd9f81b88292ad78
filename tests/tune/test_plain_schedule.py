import time

import pytest

from stoker import LLM
from stoker.experts import self_test as module
from stoker.experts.host import HostExperts
from stoker.experts.self_test import self_test
from stoker.hardware.device import Device
from stoker.hardware.machine import Gpu, Machine
from stoker.kernels import kernels_for
from stoker.kernels.mailbox import ANSWERED, FAILED, POSTED
from stoker.options import Options
from stoker.startup import backends
from tests.support.backends import open_target
from tests.support.oracles.transformers_oracle import random_prompts, scored


@pytest.mark.parametrize("graphs", [True, False])
def test_the_self_test_passes(device, graphs):
    device = Device(device)
    assert self_test(device, kernels_for(device, 1), graphs=graphs, handshake=True) is None


def test_tritons_handshake_passes_in_the_interpreter(monkeypatch):
    kernels, device = open_target("interpreter", monkeypatch)
    assert self_test(device, kernels, graphs=False, handshake=True) is None


def test_the_self_test_notices_a_replay_that_does_nothing_or_fails(device, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("operation not permitted when stream is capturing")

    device = Device(device)
    kernels = kernels_for(device, 1)
    for capture, cause in ((lambda *_, **__: lambda: None, "gave a wrong result"), (refuse, "failed (operation not")):
        monkeypatch.setattr(device if device.is_gpu else kernels, "capture", capture)
        assert self_test(device, kernels, graphs=True, handshake=True).startswith(f"graph replay {cause}")


def test_the_self_test_notices_a_cpu_that_never_answers(device, monkeypatch):
    def deaf(*arguments, **keywords):
        host = HostExperts(*arguments, patience_seconds=0.01, **keywords)
        host.stop()
        return host

    monkeypatch.setattr(module, "HostExperts", deaf)
    device = Device(device)
    assert "handshake" in self_test(device, kernels_for(device, 1), graphs=True, handshake=True)


def test_the_self_test_notices_a_wait_that_reads_its_flag_only_once(monkeypatch):
    kernels = kernels_for(device := Device("cpu"), 1)
    combine = kernels.combine

    def read_once(rows, routes, host, *rest):
        control = host[0].control
        time.sleep(0.02)  # the time until a GPU's first read, in which a prompt worker has long answered
        control[FAILED] = int(control[ANSWERED] != control[POSTED])
        combine(rows, routes, host, *rest)

    monkeypatch.setattr(kernels, "combine", read_once)
    monkeypatch.setattr(module, "_LATE_ANSWER_SECONDS", 1.0)
    assert self_test(device, kernels, graphs=False, handshake=True) == "the handshake with the CPU gave a wrong result"


@pytest.mark.parametrize(("failure", "has_graphs"), [(None, True), ("graph replay failed", True), (None, False)])
def test_a_failed_self_test_or_a_gpu_without_graphs_makes_the_machine_plain(monkeypatch, caplog, failure, has_graphs):
    device = Device("cpu")
    device.is_gpu, device.is_cuda = True, has_graphs
    machine = Machine("A GPU", Gpu(1 << 33, 1 << 33, has_graphs), 1 << 33, 1)
    monkeypatch.setattr(Machine, "here", lambda *_: machine)
    monkeypatch.setattr(backends, "kernels_for", lambda *_: None)
    monkeypatch.setattr(backends, "self_test", lambda *_, **__: failure)
    is_plain = bool(failure) or not has_graphs
    assert backends.tested_machine(device, Options()).is_plain == is_plain
    assert ("plain schedule" in caplog.text) == is_plain and (failure or "") in caplog.text


def test_the_forced_plain_schedule_matches_resident_bitwise(tiny_model, device, monkeypatch):
    case = random_prompts(90, 20, 3), scored(20, temperature=1, seed=1)
    with LLM(tiny_model, device=device, moe_backend="resident", cuda_graph_max_bs=0) as llm:
        expected = llm.generate(*case)
    monkeypatch.setenv("STOKER_PLAIN_SCHEDULE", "1")
    with LLM(tiny_model, device=device, moe_backend="hybrid", moe_cache_size=5) as llm:
        engine = llm._loop._engine
        assert (engine.plan.backend, engine.backend.host, engine.bank.pinned_layers) == ("offload", None, 0)
        assert not engine.model_runner.graphs
        assert llm.generate(*case) == expected
