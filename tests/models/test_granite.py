"""Tests the real Granite model on its own answers. On a chat prompt's tokens, rounding alone moves logprobs wildly."""

import math
from statistics import fmean

import pytest

from stoker import LLM
from tests.support.oracles.recording import recording
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, scored
from tests.support.pinned_date import chat_prompts

QUESTIONS = ["What is the capital of France?", "Write a Python function that reverses a string, and explain it."]


@pytest.mark.parametrize(
    "backend",
    [
        "cpu",
        pytest.param("hybrid", marks=pytest.mark.slow),
        *(pytest.param(name, marks=[pytest.mark.slow, pytest.mark.exhaustive]) for name in ("resident", "offload")),
    ],
)
@recording()
def test_granite_matches_transformers(granite, backend):
    with LLM(granite, device="cpu", moe_backend=backend, moe_cache_rate=0.25) as llm:
        prompts = chat_prompts(llm, QUESTIONS)
        outputs = llm.generate(prompts, scored(64, prompt_logprobs=None, ignore_eos=False))
    assert "Paris" in outputs[0].text
    assert outputs[0].finish_reason == "stop"
    assert_as_close_as_bf16(granite, prompts, outputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "largest_times"),
    # FP8's worst position varies widely. With its keys and values cast to E4M3, transformers itself is off there by
    # 3 to 4.3 nats over three prompts, and BF16 by 0.5 to 1.
    [({"kv_cache_dtype": "fp8"}, 10), pytest.param({"dense_format": "q8_0"}, 5, marks=pytest.mark.exhaustive)],
    ids=["fp8_keys_and_values", "q8_0_dense_weights"],
)
@recording()
def test_granite_with_an_option_that_rounds(granite, option, largest_times):
    """Prints the figures that the manual gives. These options get a wider bound than the defaults."""
    questions = [*QUESTIONS, "Why is the sky blue?", "Explain a hash table.", "How do I undo a git commit?"]
    with LLM(granite, device="cpu") as llm:
        prompts = chat_prompts(llm, questions)
        answers = llm.generate(prompts, scored(96, prompt_logprobs=None, ignore_eos=False))
    with LLM(granite, device="cpu", **option) as llm:
        own = llm.generate(prompts[:2], scored(64, prompt_logprobs=None, ignore_eos=False))
        scores = llm.generate(
            [prompt + answer.token_ids for prompt, answer in zip(prompts, answers, strict=True)], scored(0)
        )
    exact = [entry for answer in answers for entry in answer.logprobs]
    rounded = [
        entry
        for prompt, score in zip(prompts, scores, strict=True)
        for entry in score.prompt_logprobs[len(prompt) - 1 :]
    ]
    same = fmean(next(iter(entry.top)) == entry.token_id for entry in rounded)
    perplexities = [math.exp(-fmean(entry.logprob for entry in entries)) for entries in (exact, rounded)]
    print(
        f"{len(exact)} tokens of the default's answers: {same:.3f} stay the first choice; perplexities {perplexities}"
    )
    assert "Paris" in own[0].text and same > 0.95
    assert_as_close_as_bf16(granite, prompts[:2], own, times=5, largest_times=largest_times)
