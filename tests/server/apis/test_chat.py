"""Chat Completions, through the openai package."""

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from stoker import Sampling
from stoker.chat.dialects import DIALECTS
from tests.support.pinned_date import PINNED_DATE

HELLO = [{"role": "user", "content": "Hello there"}]
GREEDY = Sampling(max_tokens=8, temperature=0)


def chat(client, **fields):
    defaults = {"model": "any name", "messages": HELLO, "max_tokens": 8, "temperature": 0}
    return client.chat.completions.create(**defaults | fields)


def test_chat_matches_llm_chat(client, llm):
    expected = llm.chat(HELLO, GREEDY)
    reply = ChatCompletion.model_validate(chat(client).to_dict())
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (choice.index, choice.finish_reason, choice.logprobs) == (0, "length", None)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (expected.prompt_tokens, 8)
    assert reply.usage.total_tokens == expected.prompt_tokens + 8
    assert reply.model == "tiny"


def test_stream_has_role_then_text_then_finish_then_usage(client):
    whole = chat(client)
    stream = chat(client, stream=True, stream_options={"include_usage": True})
    *chunks, last = [ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream]
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert "".join(choice.delta.content for choice in choices) == whole.choices[0].message.content
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["length"]
    assert all(chunk.usage is None and chunk.id == last.id for chunk in chunks)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_stream_ends_with_done_and_has_no_usage_unless_asked(http):
    response = http.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 2, "stream": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.text.endswith("\n\ndata: [DONE]\n\n")
    assert '"usage"' not in response.text


def test_text_parts_are_joined_and_developer_is_read_as_system(client, llm):
    sent = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]},
    ]
    meant = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "One\nTwo"}]
    reply, expected = chat(client, messages=sent), llm.chat(meant, GREEDY)
    assert (reply.usage.prompt_tokens, reply.choices[0].message.content) == (expected.prompt_tokens, expected.text)


def test_an_answer_can_be_sent_back_and_its_prompt_is_reused(client):
    messages = [{"role": "user", "content": "Tell me about boilers. " * 30}]
    first = chat(client, messages=messages)
    second = chat(client, messages=[*messages, first.choices[0].message.model_dump(), *HELLO])
    assert first.usage.prompt_tokens // 2 < second.usage.prompt_tokens_details.cached_tokens
    assert second.usage.prompt_tokens_details.cached_tokens < second.usage.prompt_tokens


def test_every_sampling_field_reaches_the_engine(client, llm, monkeypatch):
    seen, submit = [], llm.submit
    monkeypatch.setattr(llm, "submit", lambda ids, sampling, to: seen.append(sampling) or submit(ids, sampling, to))
    fields = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "seed": 3, "ignore_eos": True}
    fields |= {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": -0.4}
    fields |= {"stop_token_ids": [5], "logit_bias": {7: 1.5}}
    chat(client, max_completion_tokens=3, extra_body=fields)
    assert seen == [Sampling(max_tokens=3, keep_special=DIALECTS["granite"].markers, **fields)]


@pytest.mark.parametrize("stream", [False, True])
def test_stop_string_ends_the_text_before_it(client, stream):
    text = chat(client).choices[0].message.content
    stop = text[len(text) // 2 :][:3]
    reply = chat(client, stop=[stop], stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert "".join((each.delta if stream else each.message).content for each in choices) == text[: text.index(stop)]
    assert choices[-1].finish_reason == "stop"


def test_choices_differ_and_a_seed_repeats_them_in_a_stream(client):
    whole = chat(client, n=3, temperature=1, seed=7)
    texts = [choice.message.content for choice in whole.choices]
    streamed = ["", "", ""]
    for chunk in chat(client, n=3, temperature=1, seed=7, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert len(set(texts)) == 3
    assert streamed == texts
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (chat(client).usage.prompt_tokens, 24)


def test_logprobs_match_llm_chat_streamed_and_not(client, llm):
    expected = llm.chat(HELLO, Sampling(max_tokens=8, temperature=0, logprobs=3)).logprobs
    content = chat(client, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert [each.logprob for each in content] == pytest.approx([each.logprob for each in expected], abs=0.05)
    assert [each.token for each in content] == [llm.detokenize([each.token_id]) for each in expected]
    assert all(len(each.top_logprobs) == 3 and each.top_logprobs[0].logprob == each.logprob for each in content)
    assert all(bytes(each.bytes).decode() == each.token for each in content if "\ufffd" not in each.token)
    choices = [chunk.choices[0] for chunk in chat(client, logprobs=True, stream=True)]
    streamed = [each for choice in choices if choice.logprobs for each in choice.logprobs.content]
    assert [(each.token, each.top_logprobs) for each in streamed] == [(each.token, []) for each in content]


def test_nulls_unknown_fields_and_harmless_values_change_nothing(client):
    fields = dict.fromkeys(["top_p", "stop", "n", "stream", "stream_options", "seed", "logprobs", "audio"])
    fields |= {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "logit_bias": {}, "new": [1]}
    assert chat(client, extra_body=fields).choices == chat(client).choices


@pytest.mark.slow
def test_granite_answers_and_stops(serve, granite):
    messages = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
    running = serve(granite, defaults=PINNED_DATE)
    [choice] = chat(running.client, messages=messages, max_tokens=64).choices
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"
