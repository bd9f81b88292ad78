import os

import pytest

from stoker import LLM, EngineError
from stoker.options import Options
from stoker.planning.preview import preview
from tests.support.models.checkpoints import save_tiny, tiny_config
from tests.support.oracles.recording import recording
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, random_prompts, scored


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("ngrams"), "qwen4_exp_text", num_experts=2)


@recording()
def test_table_on_disk_equals_pinned_and_ngrams_restart_after_an_end_token(model, device):
    prompts = [[0 if token > 200 else 7 if token < 60 else token for token in ids] for ids in random_prompts(70, 9, 1)]
    answers = []
    for backend in ("pinned", "disk"):
        with LLM(model, device=device, moe_backend="resident", ple_backend=backend, max_step_tokens=32) as llm:
            answers.append(
                llm.generate(prompts, scored(8)) + llm.generate(prompts[1:2], scored(3, prompt_logprobs=None))
            )
    assert answers[0] == answers[1]
    assert_as_close_as_bf16(model, prompts, answers[0][:3])


def test_random_table_is_the_same_on_disk_and_pinned(tmp_path):
    tiny_config("qwen4_exp_text").save_pretrained(tmp_path)
    answers = []
    for backend in ("pinned", "disk"):
        with LLM(tmp_path, device="cpu", random_weights=True, random_format="nvfp4", ple_backend=backend) as llm:
            answers.append(llm.generate(random_prompts(9), scored(3)))
    assert answers[0] == answers[1]


def test_table_moves_to_disk_before_experts_when_ram_is_short(tmp_path):
    tiny_config("qwen4_exp_text", ngram_vocab_size_base=100_000_000).save_pretrained(tmp_path)  # 24 GiB

    def planned(host, backend="auto"):
        return preview(str(tmp_path), Options(gpu_memory="8GiB", host_memory=host, ple_backend=backend))

    roomy, short, insisting = planned("64GiB"), planned("16GiB"), planned("16GiB", "pinned")
    assert (roomy.plan.ple_backend, roomy.plan.host.parts["n-gram table"] >> 30) == ("pinned", 23)
    assert (short.plan.ple_backend, short.plan.fits, short.plan.ram_slots) == ("disk", True, 0)
    assert not insisting.plan.fits and "--ple-backend disk" in insisting.remedies


def test_error_names_a_truncated_file(tmp_path):
    save_tiny(tmp_path, "qwen4_exp_text")
    with LLM(tmp_path, device="cpu", ple_backend="disk") as llm:
        os.truncate(tmp_path / "model.safetensors", 100)
        with pytest.raises(EngineError, match=r"model\.safetensors has become shorter"):
            llm.generate([[1, 2, 3]])
