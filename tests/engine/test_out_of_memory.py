"""The engine keeps serving if the driver refuses to pin host memory, or the GPU runs out of memory."""

import logging
import queue

import pytest
import torch

from stoker import LLM, EngineError, StokerError
from stoker.engine.core import Engine
from stoker.experts.cache import ExpertCache
from stoker.hardware import memory
from stoker.hardware.device import Device
from stoker.output import join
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
    fetch, read_by_kernels = ExpertCache.fetch, set()

    def recorded_fetch(self, layer, placement, **keywords):
        read_by_kernels.add(layer)
        fetch(self, layer, placement, **keywords)

    monkeypatch.setattr(ExpertCache, "fetch", recorded_fetch)
    with caplog.at_level(logging.WARNING), LLM(tiny_model, device=device, moe_backend=backend, moe_cache_size=9) as llm:
        outputs = llm.generate(prompts, sampling)
    assert f"{3 - pinned_layers} layers stay unpinned" in caplog.text
    assert read_by_kernels == set(range(pinned_layers))
    if backend == "offload":
        assert outputs == expected
    else:
        assert_as_close_as_bf16(tiny_model, prompts, outputs)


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
