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
def test_from_disk_it_is_bitwise_pinned_and_starts_again_after_an_end_token(model, device):
    prompts = [[0 if each > 200 else 7 if each < 60 else each for each in ids] for ids in random_prompts(70, 9, 1)]
    answers = []
    for backend in ("pinned", "disk"):
        with LLM(model, device=device, moe_backend="resident", ple_backend=backend, max_step_tokens=32) as llm:
            answers.append(
                llm.generate(prompts, scored(8)) + llm.generate(prompts[1:2], scored(3, prompt_logprobs=None))
            )
    assert answers[0] == answers[1]
    assert_as_close_as_bf16(model, prompts, answers[0][:3])


def test_random_weights_have_the_same_table_in_both(tmp_path):
    tiny_config("qwen4_exp_text").save_pretrained(tmp_path)
    answers = []
    for backend in ("pinned", "disk"):
        with LLM(tmp_path, device="cpu", random_weights=True, random_format="nvfp4", ple_backend=backend) as llm:
            answers.append(llm.generate(random_prompts(9), scored(3)))
    assert answers[0] == answers[1]


def test_the_table_is_the_first_to_leave_a_short_host(tmp_path):
    tiny_config("qwen4_exp_text", ngram_vocab_size_base=100_000_000).save_pretrained(tmp_path)  # 24 GiB

    def planned(host, backend="auto"):
        return preview(str(tmp_path), Options(gpu_memory="8GiB", host_memory=host, ple_backend=backend))

    roomy, short, insisting = planned("64GiB"), planned("16GiB"), planned("16GiB", "pinned")
    assert (roomy.plan.ple_backend, roomy.plan.host.parts["n-gram table"] >> 30) == ("pinned", 23)
    assert (short.plan.ple_backend, short.plan.fits, short.plan.ram_slots) == ("disk", True, 0)
    assert not insisting.plan.fits and "--ple-backend disk" in insisting.remedies


def test_a_file_that_shrinks_is_named(tmp_path):
    save_tiny(tmp_path, "qwen4_exp_text")
    with LLM(tmp_path, device="cpu", ple_backend="disk") as llm:
        os.truncate(tmp_path / "model.safetensors", 100)
        with pytest.raises(EngineError, match=r"model\.safetensors has become shorter"):
            llm.generate([[1, 2, 3]])
