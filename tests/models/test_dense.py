"""Dense models in the parts of the engine that were written around experts."""

import pytest
import torch

from stoker import LLM, Sampling, StokerError
from tests.support.context import ask, hits, start, wipe_device
from tests.support.models.checkpoints import save_tiny
from tests.support.models.gguf_files import convert
from tests.support.models.heads import save_tiny_with_head
from tests.support.oracles.recording import recording
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, random_prompts, scored

PROMPTS = random_prompts(60)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), "llama")


def test_flags_for_experts_are_named_and_change_nothing(llama, device, caplog):
    with LLM(llama, device=device) as llm:
        expected = llm.generate(PROMPTS, scored(4))
    assert "ignores" not in caplog.text
    with LLM(llama, device=device, moe_backend="hybrid", moe_cache_rate=0.5, moe_collect_stats=True) as llm:
        assert llm.generate(PROMPTS, scored(4)) == expected
        assert llm.status()["is_dense"] and llm.gpu_memory()["expert_slots"] == 0
        for call in llm.decode_routing_stats, lambda: llm.set_gpu_memory("1GiB"):
            with pytest.raises(StokerError, match="dense"):
                call()
    assert "ignores --moe-backend, --moe-cache-rate, --moe-collect-stats." in caplog.text


def test_context_is_restored(llama, device):
    stem, first, second = random_prompts(384, 20, 40)
    with start(llama, device, kv_host_memory="64MiB") as llm:
        ask(llm, stem + first)
        kept = ask(llm, stem + second)
        wipe_device(llm)
        assert ask(llm, stem + second) == kept and hits(llm)["host"] == len(stem)


@pytest.mark.parametrize("drafter", ["lookup", "mtp"])
def test_drafts_change_no_answer(tmp_path, device, monkeypatch, drafter):
    """With so few tokens, both drafters are sometimes right."""
    model, outputs = save_tiny_with_head(tmp_path, "qwen3_5_text", vocab_size=4), []
    sampling = Sampling(max_tokens=60, temperature=0, logprobs=2)
    for speculate in "off", drafter:
        with LLM(model, device=device, speculate=speculate) as llm:
            outputs += llm.generate(random_prompts(60, vocab_size=4), sampling)
    plain, drafted = outputs
    assert drafted == plain and drafted.drafted_tokens > 0


@recording()
def test_a_gguf_file_of_llama_2_needs_no_rope_base_and_may_count_no_experts(llama, tmp_path):
    contents = convert(llama)
    del contents.values["{arch}.rope.freq_base"]
    contents.values |= {"{arch}.expert_count": 0, "{arch}.expert_used_count": 0}
    with LLM(contents.write(tmp_path / "m.gguf")[0], device="cpu") as llm:
        assert_as_close_as_bf16(llama, PROMPTS, llm.generate(PROMPTS, scored(3)))


@pytest.mark.parametrize(
    ("divisors", "message"),
    [
        (torch.ones(15), "of 16 floats"),
        (torch.zeros(16), "not positive"),
        (torch.full([16], torch.nan), "not positive"),
    ],
)
def test_impossible_rope_divisors_are_refused(llama, tmp_path, divisors, message):
    contents = convert(llama)
    contents.tensors["rope_freqs.weight"] = divisors
    with pytest.raises(StokerError, match=message):
        LLM(contents.write(tmp_path / "m.gguf")[0], device="cpu")
