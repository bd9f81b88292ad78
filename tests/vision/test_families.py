"""Tiny random models with images, against transformers."""

import threading

import pytest

from stoker import LLM, Sampling
from stoker.errors import EngineError, StokerError
from stoker.layers.images import AxisOffsets
from stoker.vision.encoder import ImageEncoder
from tests.support import context
from tests.support.drafting import run_ahead
from tests.support.models.heads import save_tiny_with_head
from tests.support.models.seeing import picture, run_towers_as_on_a_gpu, save_seeing_model, user
from tests.support.oracles.image_oracle import assert_sees_as_transformers
from tests.support.oracles.recording import recording
from tests.support.oracles.transformers_oracle import assert_within_rounding, scored

FAMILIES = ["qwen3_5_moe", pytest.param("qwen4_exp", marks=pytest.mark.slow), "gemma4"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
WIDE, TALL, SMALL = picture(104, 40), picture(37, 90, seed=1), picture(24, 24, seed=2)
CHAT = [user("Compare", WIDE, "with", TALL, SMALL, "please"), {"role": "assistant", "content": "No."}, user(WIDE)]
ANSWER = scored(6, prompt_logprobs=None)


@pytest.fixture
def encoded(monkeypatch):
    """A list that fills with the digest of each image that goes through a tower."""
    digests, encode = [], ImageEncoder._encode
    monkeypatch.setattr(
        ImageEncoder, "_encode", lambda self, image, *rest: digests.append(image.digest) or encode(self, image, *rest)
    )
    return digests


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", [*FAMILIES, pytest.param("qwen3_5", marks=pytest.mark.slow)])
@recording()
def test_images_match_transformers_across_chunks_and_beside_another_prompt(seeing_models, family, device, encoded):
    model, other = seeing_models(family), [user(TALL, "What?")]
    with LLM(model, device=device, max_step_tokens=75 if family == "gemma4" else 23) as llm:
        outputs = llm.generate([CHAT, other], scored(6))
    assert_sees_as_transformers(model, CHAT, outputs[0], device, times=1)
    assert_sees_as_transformers(model, other, outputs[1], device)
    assert len(encoded) == 3


@pytest.mark.parametrize("family", FAMILIES)
@recording()
def test_a_tower_that_runs_as_on_a_gpu_matches_transformers(seeing_models, family, monkeypatch):
    run_towers_as_on_a_gpu(monkeypatch)
    with LLM(seeing_models(family), device="cpu") as llm:
        assert_sees_as_transformers(seeing_models(family), CHAT, llm.chat(CHAT, scored(6)), times=1)


def without_axes(tokens, entries, sections):
    return AxisOffsets(tokens, entries, (0, 0, 0))


def by_last_token(tokens, entries, sections):
    return AxisOffsets(tokens, tokens, sections)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "target", "fault"),
    [
        ("qwen3_5_moe", "stoker.engine.batch.AxisOffsets", without_axes),
        ("qwen3_5_moe", "stoker.engine.prompt_images.PromptImages.rope_shift", lambda *_: 0),
        ("qwen4_exp", "stoker.engine.batch.AxisOffsets", by_last_token),
        ("gemma4", "stoker.layers.images.StepImages.attend_both_ways", lambda *_: None),
    ],
)
@recording()
def test_the_oracle_notices_a_planted_fault(seeing_models, monkeypatch, family, target, fault):
    monkeypatch.setattr(target, fault)
    with LLM(seeing_models(family), device="cpu") as llm:
        output = llm.chat(CHAT, scored(6))
    with pytest.raises(AssertionError, match=r"are off by|mean error|leave out a candidate"):
        assert_sees_as_transformers(seeing_models(family), CHAT, output, times=1)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen4_exp"])
@recording()
def test_an_image_can_run_a_token_at_a_time(seeing_models, family):
    """Such a step is a decode step, and its graph knows nothing of images."""
    chat = [user("a", picture(40, 24), "b")]
    with LLM(seeing_models(family), device="cpu", max_step_tokens=1) as llm:
        assert_sees_as_transformers(seeing_models(family), chat, llm.chat(chat, scored(8, prompt_logprobs=None)))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@recording()
def test_images_are_placed_again_after_preemption(seeing_models, family, encoded):
    chats = [[user(picture(64, 64, seed), "Describe it")] for seed in range(3)]
    with LLM(seeing_models(family), device="cpu", num_tokens=288, max_model_len=256) as llm:
        outputs = llm.generate(chats, scored(70, prompt_logprobs=None, logit_bias=no_fillers(llm)))
        assert llm._scheduler.preemptions
    for chat, output in zip(chats, outputs, strict=True):
        assert_sees_as_transformers(seeing_models(family), chat, output)
    assert len(encoded) == 3


def no_fillers(llm):
    """transformers would take a filler in an answer for one more image."""
    return dict.fromkeys(llm._tokenizer.ids_of([llm._images.tower.filler]), -100)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_prefix_is_reused_only_with_the_same_image(seeing_models, family, tmp_path, encoded):
    """A new process restores the first prompt without running the tower."""
    model, question = seeing_models(family), "Describe it at length. " * 12
    first, second = ([user(picture(64, 64, seed), question)] for seed in range(2))
    with context.start(model, kv_store=str(tmp_path)) as llm:
        computed, other, cached = (context.ask(llm, chat) for chat in (first, second, first))
    assert other.cached_tokens == 0 and other.logprobs != computed.logprobs and cached.cached_tokens > 128
    with context.start(model, kv_store=str(tmp_path)) as llm:
        restored = context.ask(llm, first)
        assert restored.cached_tokens == cached.cached_tokens and restored.logprobs == cached.logprobs
        assert len(encoded) == 2
        assert context.ask(llm, [user(picture(64, 64, seed=2), question)]).cached_tokens == 0


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@recording()
def test_a_prefix_can_end_inside_an_image(seeing_models, family):
    model, image = seeing_models(family), picture(80, 80)
    first, second = ([user("Look closely. " * 15, image, question)] for question in ("", "Is it red?"))
    with LLM(model, device="cpu") as llm:
        llm.chat(first, ANSWER)
        output, [span] = llm.chat(second, ANSWER), llm.tokenize(second).spans
    assert span.start < output.cached_tokens < span.end
    assert_sees_as_transformers(model, second, output)


@pytest.mark.slow
def test_two_ranks_see_what_one_sees(tmp_path, monkeypatch):
    run_towers_as_on_a_gpu(monkeypatch)
    model, outputs = save_seeing_model(tmp_path, "qwen3_5_moe", num_experts_per_tok=8), []
    for ranks in (1, 2):
        with LLM(model, device="cpu", tp_size=ranks, max_step_tokens=50) as llm:
            outputs.append(llm.chat(CHAT, scored(4)))
    assert_within_rounding(*outputs, 0.1)


@pytest.mark.slow
def test_drafts_after_an_image_leave_the_answer_as_it_is(tmp_path, monkeypatch, device):
    monkeypatch.setattr("stoker.engine.speculation.controller._MOST_MIN_CONFIDENCE", 0.0)
    run_ahead(monkeypatch)
    run_towers_as_on_a_gpu(monkeypatch)
    monkeypatch.setattr("tests.support.models.heads.save_tiny", save_seeing_model)
    model, outputs = save_tiny_with_head(tmp_path, "qwen3_5_moe"), []
    for speculate in ("off", "mtp"):
        with LLM(model, device=device, speculate=speculate, max_step_tokens=50) as llm:
            outputs.append(llm.chat(CHAT, scored(24, prompt_logprobs=None)))
    assert outputs[1].drafted_tokens and outputs[0].logprobs == outputs[1].logprobs


def test_text_needs_no_tower_and_does_not_wait_for_one(seeing_models, monkeypatch):
    release, encode, outputs = threading.Event(), ImageEncoder._encode, []
    monkeypatch.setattr(ImageEncoder, "_encode", lambda *given: release.wait(60) and encode(*given))
    with LLM(seeing_models("qwen3_5_moe"), device="cpu", max_running_requests=1) as llm:
        llm.submit([user(SMALL)], Sampling(max_tokens=1), outputs.append)
        assert llm.chat([user("Hello")], Sampling(max_tokens=2)).finish_reason
        assert not outputs and "_modules" not in vars(llm._images)
        release.set()
        context.wait_until_idle(llm)
    assert outputs[0].finish_reason == "length"


def test_a_tower_that_cannot_load_fails_only_its_request(seeing_models, monkeypatch):
    with LLM(seeing_models("qwen3_5_moe"), device="cpu") as llm:
        with monkeypatch.context() as patch, pytest.raises(EngineError, match="GiB of RAM"):
            patch.setattr("stoker.vision.loading.free_host_bytes", lambda: 0)
            llm.chat([user(SMALL)], ANSWER)
        assert llm.chat([user(SMALL)], ANSWER).token_ids


def test_an_image_that_cannot_be_split_must_fit_a_step(seeing_models):
    refusal = pytest.raises(StokerError, match="raise --max-step-tokens")
    with LLM(seeing_models("gemma4"), device="cpu", max_step_tokens=32) as llm, refusal:
        llm.chat([user(SMALL)])


def test_llm_takes_an_image_in_any_form_but_never_opens_a_string(seeing_models, tmp_path):
    SMALL.save(path := tmp_path / "small.png")
    with LLM(seeing_models("qwen3_5_moe"), device="cpu", image_max_tokens=16) as llm:
        forms = [user(SMALL)], [user(path)], [user(path.read_bytes())], llm.tokenize([user(SMALL)])
        first, *others = (llm.generate([form], ANSWER)[0].logprobs for form in forms)
        assert others == [first] * 3
        with pytest.raises(StokerError, match="opens no path"):
            llm.chat([{"role": "user", "content": [{"type": "image", "image": str(path)}]}])
        [span] = llm.tokenize([user(picture(400, 400))]).spans
        assert span.end - span.start == 16


def test_without_its_tower_a_model_is_told_of_the_image(seeing_models, caplog):
    with LLM(seeing_models("qwen3_5_moe"), device="cpu", vision=False) as llm:
        assert "you cannot see it" in llm.detokenize(llm.tokenize([user(SMALL)]))
    assert "no vision tower" in caplog.text
