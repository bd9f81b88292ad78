"""The real model, on its own answers: on a chat prompt's tokens, rounding alone moves log-probabilities wildly."""

import math

import pytest

from stoker import LLM
from tests.support.oracle import assert_as_close_as_bf16, scored

QUESTIONS = ["What is the capital of France?", "Write a Python function that reverses a string, and explain it."]


@pytest.mark.parametrize(
    "backend", ["cpu", *(pytest.param(b, marks=pytest.mark.slow) for b in ("resident", "offload", "hybrid"))]
)
def test_granite_matches_transformers(granite, backend):
    with LLM(granite, device="cpu", moe_backend=backend, moe_cache_rate=0.25) as llm:
        prompts = [llm.tokenize([{"role": "user", "content": question}]) for question in QUESTIONS]
        outputs = llm.generate(prompts, scored(64, prompt_logprobs=None, ignore_eos=False))
    assert "Paris" in outputs[0].text
    assert outputs[0].finish_reason == "stop"
    assert_as_close_as_bf16(granite, prompts, outputs, clip=math.inf)
