"""The start-up check on whole models: on a GPU as users start them, and elsewhere in Triton's interpreter."""

import itertools

import pytest
import torch

from stoker import LLM, Sampling, StokerError
from stoker.hardware.device import Device
from stoker.kernels.check.inputs import Inputs
from stoker.options import Options
from stoker.startup import load
from stoker.startup.build import build_engine
from stoker.startup.warm_up import WarmUp
from tests.support.backends import open_target
from tests.support.models.checkpoints import DENSE_FAMILIES, FAMILIES, TOWERS, tiny_config

planting = pytest.importorskip("tests.support.planting")

DISTINCT_FAMILIES = sorted(FAMILIES.keys() - TOWERS.keys())
# Between them, these launch every kernel.
CHECK_KERNELS = WarmUp.check_kernels  # which some tests replace
EVERY_KERNEL = {
    "gpt_oss": {"moe_backend": "hybrid"},
    "deepseek_v4": {"moe_backend": "resident", "kv_cache_dtype": "fp8"},
    "qwen4_exp_text": {"moe_backend": "offload"},
    "gemma4_text": {"moe_backend": "resident"},
}
SEEDS = itertools.count(1)
SMALL_STEPS = {"max_step_tokens": 18, "max_running_requests": 3, "max_model_len": 192, "cuda_graph_max_bs": 0}


def checker_of(family, device, folder, monkeypatch):
    """Builds an engine, and returns a function that runs the kernel check on it."""
    tiny_config(family).save_pretrained(folder)
    monkeypatch.setattr(WarmUp, "check_kernels", lambda *_, **__: None)
    if device == "cpu":
        kernels, _ = open_target("interpreter", monkeypatch)
        planting.allow_rehearsals(monkeypatch)
        monkeypatch.setattr(load, "kernels_for", lambda *_: kernels)
    engine = build_engine(
        str(folder), Options(device=device, random_weights=True, **SMALL_STEPS, **EVERY_KERNEL[family])
    )
    return lambda: CHECK_KERNELS(WarmUp(engine.plan, engine.model_runner, None, {17}), saves_context=True)


@pytest.mark.slow
def test_an_interpreted_model_passes_and_its_second_check_runs_nothing(tmp_path, monkeypatch, cache_folder):
    check, cases = checker_of("gpt_oss", "cpu", tmp_path / "model", monkeypatch), planting.count_cases(monkeypatch)
    check()
    assert {"linear", "experts", "assign", "fetch", "rope_store"} < set(cases)
    cases.clear()
    check()
    assert cases == []


@pytest.mark.parametrize("family", EVERY_KERNEL)
@pytest.mark.parametrize(
    "where",
    [
        pytest.param("cpu", marks=[pytest.mark.slow, pytest.mark.exhaustive]),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_fault_in_any_one_kernel_is_caught(family, where, tmp_path, monkeypatch):
    """Each check spoils the first kernel that has not been caught yet, and the last check finds them all right."""
    check = checker_of(family, where, tmp_path / "model", monkeypatch)
    monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path / "cache"))
    caught, spoiled = [], []

    def spoil_one(name, arguments, run):
        if not spoiled and name not in caught:
            spoiled.append(name)
        return planting.spoil_first_writes(arguments, run) if name in spoiled else run()

    # Otherwise scratch that an earlier check left in memory could hide what a kernel writes.
    def with_a_new_seed(workspace):
        inputs = Inputs(workspace)
        inputs._generator.manual_seed(next(SEEDS))
        return inputs

    monkeypatch.setattr("stoker.kernels.gpu.checker.Inputs", with_a_new_seed)
    monkeypatch.setattr("stoker.kernels.gpu.tiles.fallback_tiles", lambda *_: [])  # a GEMV would replace a skinny GEMM
    planting.plant(monkeypatch, spoil_one)
    while True:
        try:
            check()
            break
        except StokerError as error:
            assert f"kernel: {spoiled[0]}(" in str(error) and "should be" in str(error)
            caught.append(spoiled.pop())
    assert not spoiled
    assert {"gemv", "gemm", "skinny_gemm", "_embed", "_combine", "_move"} < set(caught)

    cases = planting.count_cases(monkeypatch)
    check()
    assert cases == []


@pytest.mark.gpu
@pytest.mark.parametrize("family", DISTINCT_FAMILIES)
def test_every_family_passes_and_its_second_start_checks_nothing(family, tmp_path, monkeypatch, cache_folder, caplog):
    tiny_config(family).save_pretrained(tmp_path / "model")
    cases = planting.count_cases(monkeypatch)
    LLM(tmp_path / "model", device="cuda", random_weights=True).close()
    expected = {"linear"} if family in DENSE_FAMILIES else {"linear", "experts", "combine"}
    assert expected < set(cases) and "is wrong here" not in caplog.text
    cases.clear()
    LLM(tmp_path / "model", device="cuda", random_weights=True).close()
    assert cases == []


@pytest.mark.gpu
def test_the_check_leaves_no_memory_behind(tiny_model, cache_folder, monkeypatch):
    """Anything that stayed would keep the allocator from reusing the one block that steps are planned to have."""
    growth = []

    def measured(*arguments, **keywords):
        before = torch.cuda.memory_stats()["allocated_bytes.large_pool.current"]
        CHECK_KERNELS(*arguments, **keywords)
        growth.append(torch.cuda.memory_stats()["allocated_bytes.large_pool.current"] - before)

    Device("cuda").release_matmul_workspace()  # which earlier tests may have left
    monkeypatch.setattr(WarmUp, "check_kernels", measured)
    LLM(tiny_model, device="cuda").close()
    assert growth[0] <= 0


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["resident", "offload"])
def test_a_wrong_tile_is_replaced_and_the_answer_is_right(tiny_model, backend, tmp_path, monkeypatch, caplog):
    def prompt_logprobs(cache):
        monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path / cache))
        with LLM(tiny_model, device="cuda", moe_backend=backend) as llm:
            [output] = llm.generate([list(range(100))], Sampling(max_tokens=1, prompt_logprobs=0))
        return torch.tensor([entry.logprob for entry in output.prompt_logprobs[1:]])

    def is_wrong(name, arguments):
        return name == "gemm" and arguments["BLOCK_N"] >= 64

    expected = prompt_logprobs("sound card")
    planting.plant(monkeypatch, planting.spoil_one_output_column(is_wrong))
    first = prompt_logprobs("faulty card")
    assert "experts is wrong here" in caplog.text and "linear is wrong here" in caplog.text
    assert (first - expected).abs().max() < 0.02

    cases = planting.count_cases(monkeypatch)
    assert torch.equal(prompt_logprobs("faulty card"), first) and cases == []

    monkeypatch.setattr(WarmUp, "check_kernels", lambda *_, **__: None)
    assert (prompt_logprobs("unchecked") - expected).abs().max() > 0.2


@pytest.mark.gpu
def test_a_wrong_kernel_fails_the_start_with_a_report(tiny_model, monkeypatch, cache_folder):
    def spoil_attention(name, arguments, run):
        run()
        if name == "_attend_prompt":
            arguments["out"][-1, -1] *= 1.2  # one head of one token

    planting.plant(monkeypatch, spoil_attention)
    for _ in range(2):
        with pytest.raises(StokerError, match="Please file this report") as error:
            LLM(tiny_model, device="cuda")
        for part in (torch.cuda.get_device_name(), "triton: 3.", "op: attention", "kernel: _attend_prompt(", "dim=64"):
            assert part in str(error.value)
