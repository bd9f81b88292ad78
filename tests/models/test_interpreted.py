"""Whole models through the Triton kernels in the interpreter, for the strides and types that real layers pass."""

import pytest

from stoker import LLM
from tests.support.backends import open_target
from tests.support.models.checkpoints import LATENT, save_tiny
from tests.support.models.seeing import picture, save_seeing_model, user
from tests.support.oracles.image_oracle import assert_sees_as_transformers
from tests.support.oracles.recording import recording
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, random_prompts, scored

SMALLER = {  # so that a short prompt exceeds every window and every top-k
    "glm4_moe_lite": {"num_hidden_layers": 2, "n_routed_experts": 2, "kv_lora_rank": LATENT["kv_lora_rank"] - 16},
    "deepseek_v4": {"n_routed_experts": 2, "sliding_window": 9, "index_topk": 3, "compress_rate_hca": 8},
    "gemma4_text": {"num_experts": 2, "sliding_window": 9},
    "qwen4_exp_text": {"num_experts": 2, "indexer_budget": 12},
}


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    kernels, _ = open_target("interpreter", monkeypatch)
    monkeypatch.setattr("stoker.startup.load.kernels_for", lambda *_: kernels)
    monkeypatch.setattr(kernels, "compiling", lambda rehearsal: monkeypatch.context())
    monkeypatch.setattr("stoker.kernels.gpu.latent_attention._PROGRAMS", 2)
    monkeypatch.setattr("stoker.kernels.gpu.selection._PROGRAMS", 1)


@pytest.mark.slow
@pytest.mark.parametrize("family", SMALLER)
@recording()
def test_the_triton_kernels_match_transformers(tmp_path, family):
    prompts, model = random_prompts(26), save_tiny(tmp_path, family, **SMALLER[family])
    with LLM(model, device="cpu", cuda_graph_max_bs=0, max_step_tokens=17, kv_host_memory=0) as llm:
        assert_as_close_as_bf16(model, prompts, llm.generate(prompts, scored(3)))


@pytest.mark.slow
@recording()
def test_they_match_with_an_image_whose_rope_leaves_them_no_norm(tmp_path):
    model, chat = save_seeing_model(tmp_path, "qwen4_exp", **SMALLER["qwen4_exp_text"]), [user(picture(32, 24))]
    with LLM(model, device="cpu", cuda_graph_max_bs=0, max_step_tokens=17, kv_host_memory=0) as llm:
        assert_sees_as_transformers(model, chat, llm.chat(chat, scored(2)))
