"""Completions and its scoring of prompts, through the openai package."""

import json
import math
from dataclasses import replace

import pytest
import torch
from openai.types import Completion
from transformers import AutoModelForCausalLM

from stoker import Logprob, Sampling

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # openai says so of Completions

PROMPT = "The capital of France is"


def complete(client, **fields):
    return client.completions.create(**{"model": "tiny", "prompt": PROMPT, "temperature": 0} | fields)


def test_completion_matches_llm_generate_and_defaults_to_16_tokens(client, llm):
    [expected] = llm.generate([PROMPT], Sampling(max_tokens=16, temperature=0))
    reply = Completion.model_validate(complete(client).to_dict())
    [choice] = reply.choices
    assert (choice.text, choice.finish_reason, choice.logprobs) == (expected.text, "length", None)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (expected.prompt_tokens, 16)


def test_a_prompt_may_be_text_token_ids_or_a_list_of_either(client, llm):
    texts = [PROMPT, "def main():"]
    ids = [llm.tokenize(text) for text in texts]
    first, second = (complete(client, prompt=text, max_tokens=3).choices[0].text for text in texts)
    assert complete(client, prompt=ids[1], max_tokens=3).choices[0].text == second
    for prompts in (texts, ids):
        reply = complete(client, prompt=prompts, max_tokens=3, n=2)
        assert [(each.index, each.text) for each in reply.choices] == list(enumerate([first, first, second, second]))
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, ids)), 12)


def test_echoed_logprobs_match_transformers(client, llm, tiny_chat_model):
    ids = llm.tokenize("A stoker feeds the fire, so that the engine never waits for its coal. " * 4)
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(tiny_chat_model, dtype=torch.float32)
        expected = reference(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    for _ in range(2):  # the second time, the prompt is in the prefix cache
        scores = complete(client, prompt=[ids], echo=True, logprobs=1, max_tokens=1).choices[0].logprobs
        assert len(scores.tokens) == len(scores.token_logprobs) == len(scores.top_logprobs) == len(ids) + 1
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        chosen = expected[range(len(ids) - 1), ids[1:]].tolist()
        assert scores.token_logprobs[1:-1] == pytest.approx(chosen, abs=0.05)
        best = [max(top.values()) for top in scores.top_logprobs[1:-1]]
        assert best == pytest.approx(expected.amax(-1).tolist(), abs=0.05)
        assert scores.token_logprobs[-1] == max(scores.top_logprobs[-1].values())  # how a harness tells greedy


@pytest.mark.parametrize("prompt", [PROMPT, "x"])
def test_max_tokens_0_only_scores_the_prompt(client, prompt):
    reply = complete(client, prompt=prompt, echo=True, logprobs=0, max_tokens=0)
    [choice] = reply.choices
    scores = choice.logprobs
    assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == (prompt, "length", 0)
    assert "".join(scores.tokens) == prompt
    assert scores.top_logprobs[1:] == [{k: v} for k, v in zip(scores.tokens, scores.token_logprobs, strict=True)][1:]


def test_offsets_count_characters_even_where_tokens_split_one(client):
    prompt = "naïve 🦩🦩 fire"
    [choice] = complete(client, prompt=prompt, echo=True, logprobs=0, max_tokens=4).choices
    placed = list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))
    assert any("\ufffd" in token for token, _ in placed)
    assert all(choice.text.startswith(token, offset) for token, offset in placed if "\ufffd" not in token)
    assert placed[-4][1] == len(prompt)


def test_streamed_chunks_add_up_to_the_unstreamed_reply(client):
    fields = {"echo": True, "logprobs": 2, "max_tokens": 6}
    [whole] = complete(client, **fields).choices
    *chunks, last = complete(client, stream=True, stream_options={"include_usage": True}, **fields)
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.text for choice in choices) == whole.text
    for column in ("tokens", "text_offset"):
        assert [cell for each in choices for cell in getattr(each.logprobs, column)] == getattr(whole.logprobs, column)
    assert (choices[-1].finish_reason, last.usage.completion_tokens) == ("length", 6)


def test_answer_is_clamped_to_the_context(client, llm):
    reply = complete(client, prompt=[100] * (llm.max_model_len - 3), max_tokens=32000)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (llm.max_model_len, "length")


def test_json_holds_no_nan_or_infinity(http, llm, monkeypatch):
    submit, broken = llm.submit, Logprob(100, -math.inf, {101: math.nan})

    def submit_broken(ids, sampling, deliver):
        return submit(ids, sampling, lambda piece: deliver(replace(piece, logprobs=[broken])))

    monkeypatch.setattr(llm, "submit", submit_broken)
    response = http.post("/v1/completions", json={"prompt": PROMPT, "logprobs": 1, "max_tokens": 1})
    scores = json.loads(response.text, parse_constant=pytest.fail)["choices"][0]["logprobs"]
    assert (scores["token_logprobs"], set(scores["top_logprobs"][0].values())) == ([-9999], {-9999})
