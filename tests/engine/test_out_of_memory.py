"""The engine keeps serving if the driver refuses to pin host memory, or the GPU runs out of memory."""

import logging
import queue
from dataclasses import replace

import pytest
import torch

from stoker import LLM, EngineError, StokerError
from stoker.engine.core import Engine
from stoker.engine.step import Mode
from stoker.hardware import memory
from stoker.hardware.device import Device
from stoker.output import join
from stoker.planning.ram_cache import ram_classes
from stoker.startup import final_plan
from tests.support.models.checkpoints import save_tiny
from tests.support.oracles.recording import recording
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, random_prompts, scored


def refuse_pinning(monkeypatch, refuses):
    pin = memory._pin
    monkeypatch.setattr(memory, "_pin", lambda mapping, part, device: not refuses(part) and pin(mapping, part, device))


@pytest.mark.parametrize("pinned_layers", [0, 1, 2])
@pytest.mark.parametrize("backend", ["offload", "hybrid"])
@recording()
def test_layers_that_cannot_be_pinned_are_served(tiny_model, device, monkeypatch, caplog, backend, pinned_layers):
    prompts, sampling = random_prompts(90, 20, 3), scored(20)
    with LLM(tiny_model, device=device, moe_backend="resident") as llm:
        expected, bank_bytes = llm.generate(prompts, sampling), 24 * max(llm._loop._engine.plan.slot_classes)
    refuse_pinning(
        monkeypatch, lambda part: part.untyped_storage().nbytes() == bank_bytes < 3 * len(part) / (pinned_layers + 0.5)
    )
    with caplog.at_level(logging.WARNING), LLM(tiny_model, device=device, moe_backend=backend, moe_cache_size=9) as llm:
        outputs = llm.generate(prompts, sampling)
        assert {key.mode for key in llm._loop._engine.model_runner.graphs} == {Mode.DECODE}
        assert llm._loop._engine.bank.ring.memory.any()
    assert f"{3 - pinned_layers} layers stay unpinned" in caplog.text
    if backend == "offload":
        assert outputs == expected
    else:
        assert_as_close_as_bf16(tiny_model, prompts, outputs)


@pytest.mark.parametrize("backend", ["offload", "hybrid"])
@pytest.mark.parametrize("ram_slots", [0, 8], ids=["in RAM", "on disk"])
@recording()
def test_with_pinning_turned_off_decode_fills_the_cache_through_the_ring(
    tiny_model, device, monkeypatch, backend, ram_slots
):
    prompts, sampling = random_prompts(40, 3), scored(20)
    with LLM(tiny_model, device=device, moe_backend="resident") as llm:
        expected = llm.generate(prompts, sampling)
    if ram_slots:
        plan = final_plan.agreed_plan
        monkeypatch.setattr(
            final_plan, "agreed_plan", lambda *args: replace(plan(*args), ram_classes=ram_classes(args[2], ram_slots))
        )
    with LLM(tiny_model, device=device, moe_backend=backend, moe_cache_size=9, moe_pinned_memory=0) as llm:
        outputs, engine = llm.generate(prompts, sampling), llm._loop._engine
        assert (engine.bank.pinned_layers, engine.plan.ram_slots) == (0, ram_slots)
        assert engine.model_runner.graphs and engine.bank.ring.memory.any()
    if backend == "offload":
        assert outputs == expected
    else:
        assert_as_close_as_bf16(tiny_model, prompts, outputs)


def test_a_bank_that_is_pinned_whole_has_no_ring_and_offload_no_threads(tiny_model, device):
    with LLM(tiny_model, device=device, moe_backend="offload", moe_cache_size=9) as llm:
        assert (llm._loop._engine.bank.ring, llm._loop._engine.backend.host) == (None, None)


def test_the_rings_share_of_the_limit_is_kept_only_if_the_bank_is_not_pinned_whole(monkeypatch):
    asked = []
    refuse_pinning(monkeypatch, lambda part: asked.append(len(part)) or len(part) > 4096)
    for lengths in ([4096], [16384, 8192, 4096]):
        assert memory.partly_pinned_bytes(lengths[0], Device("cpu"), lengths, 100, 200)[1] == 4096
    assert asked == [100, 4096, 100, 16384, 200, 8192, 4096]


def test_a_mailbox_that_cannot_be_pinned_is_refused(tiny_model, device, monkeypatch):
    refuse_pinning(monkeypatch, lambda part: True)
    with pytest.raises(StokerError, match=r"could not pin \d+ MiB"):
        LLM(tiny_model, device=device, moe_backend="hybrid")


@pytest.mark.gpu
def test_an_embedding_table_that_cannot_be_pinned_goes_to_the_gpu(tiny_model, monkeypatch):
    case = random_prompts(40, 3), scored(8)
    with LLM(tiny_model, device="cuda") as llm:
        expected, table_bytes = llm.generate(*case), llm._loop._engine.plan.host_table_bytes
    assert table_bytes
    refuse_pinning(monkeypatch, lambda part: len(part) == table_bytes)
    with LLM(tiny_model, device="cuda") as llm:
        assert not llm._loop._engine.plan.host_table_bytes
        assert llm.generate(*case) == expected


@pytest.mark.gpu
def test_the_drivers_refusal_to_pin_leaves_no_error_behind():
    device = Device("cuda")
    pinned = memory.host_bytes(1 << 20, device)
    assert not memory._pin(memory._map(1), pinned, device)  # pinning memory twice is refused
    assert torch.ones(2, device="cuda").sum() == 2


@pytest.mark.parametrize("runs_ahead", [False, True], ids=["synchronous", "run_ahead"])
@pytest.mark.parametrize(
    ("family", "backend"), [("qwen3_moe", "hybrid"), ("qwen3_next", "offload"), ("gpt_oss", "cpu")]
)
@recording()
def test_running_out_of_gpu_memory_fails_one_request_and_no_other(
    tmp_path, device, monkeypatch, family, backend, runs_ahead
):
    model, (short, long) = save_tiny(tmp_path, family), random_prompts(40, 150)
    monkeypatch.setattr(Engine, "_may_run_ahead", lambda self, pending: runs_ahead)
    with LLM(model, device=device, moe_backend=backend) as llm:
        kernels = llm._loop._engine.model_runner.ranks.kernels
        failures, delivered = queue.SimpleQueue(), queue.SimpleQueue()
        combine = kernels.combine

        def combine_or_run_out(rows, *arguments):
            if len(rows) > 100:
                raise torch.OutOfMemoryError
            combine(rows, *arguments)

        def deliver(output):
            delivered.put(output)
            if delivered.qsize() == 3:  # so the long prompt shares a step with this request
                llm.submit(long, scored(5), failures.put)

        monkeypatch.setattr(kernels, "combine", combine_or_run_out)
        llm.submit(short, scored(20), deliver)
        assert isinstance(failure := failures.get(timeout=60), EngineError)
        assert "out of memory" in str(failure)
        monkeypatch.setattr(kernels, "combine", combine)
        [again] = llm.generate([long], scored(30, prompt_logprobs=None))
        survivor = join(delivered.get(timeout=60) for _ in range(20))
    assert (again.cached_tokens, len(survivor.token_ids)) == (0, 20)
    assert_as_close_as_bf16(model, [short, long], [survivor, again])
