"""What Claude Code, Codex and opencode send, and what they need back."""

import json
import re

import anthropic
import openai
import pytest

from stoker import EngineError
from stoker.output import Output
from stoker.server import reply
from stoker.server.apis import response_store
from tests.support.models.chat_models import ANSWERS, CALLS, THOUGHT, WEATHER

HELLO = {"role": "user", "content": "Hello"}
LONG = "You are a careful agent. " * 60
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
TOOL = {"name": "weather", "input_schema": WEATHER}
HI = ANSWERS["qwen-xml"].format("Hi.")


@pytest.fixture
def running(servers):
    return servers("qwen-xml")


def create(running, messages=(HELLO,), **fields):
    return running.claude.messages.create(model="m", messages=messages, **{"max_tokens": 32000} | fields)


def test_the_billing_header_is_left_out_of_the_prompt(running, say):
    prompts = say(running, "Hi.", "Hi.")
    for version in "12":
        texts = f"x-anthropic-billing-header: v={version}", LONG
        usage = create(running, system=[{"type": "text", "text": text} for text in texts]).usage
    assert prompts[0] == prompts[1]
    counted = running.claude.messages.count_tokens(model="m", messages=[HELLO], system=LONG).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == counted == len(running.llm.tokenize(prompts[0]))
    assert usage.input_tokens <= 128


def test_an_edited_call_without_its_thinking_still_reuses_the_earlier_prefix(running, say):
    prompts = say(running, CALLS["qwen-xml"], HI, HI)
    fields = {"system": "Edited. " + LONG, "tools": [TOOL], "thinking": {"type": "adaptive"}}
    use = create(running, **fields).content[-1].to_dict()
    create(running, [{"role": "user", "content": "Make a title. " * 40}], thinking={"type": "adaptive"})
    use["input"] = {"days": 2, "units": "C", "city": "Łódź"}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use["id"], "content": "Wet."}]}
    usage = create(running, [HELLO, {"role": "assistant", "content": [use]}, result], **fields).usage
    assert usage.cache_read_input_tokens == (len(running.llm.tokenize(prompts[0])) - 1) // 128 * 128


def test_omitted_thinking_comes_back_in_its_signature(running, say):
    prompts = say(running, CALLS["qwen-xml"], HI)
    fields = {"tools": [TOOL], "thinking": {"type": "adaptive", "display": "omitted"}}
    with running.claude.messages.stream(model="m", messages=[HELLO], max_tokens=99, **fields) as events:
        thought, use = content = events.get_final_message().content
    result = {"type": "tool_result", "tool_use_id": use.id, "content": [IMAGE], "is_error": True}
    create(running, [HELLO, {"role": "assistant", "content": content}, {"role": "user", "content": [result]}], **fields)
    assert thought.thinking == ""
    assert all(part in prompts[1] for part in (THOUGHT, "failed", "(image) is left out"))


def test_a_deferred_tool_appears_at_its_reference(running, say):
    prompts = say(running, "Hi.", CALLS["qwen-xml"].partition("</think>")[2])
    search = {"name": "search", "input_schema": {"type": "object"}}
    create(running, tools=[search])
    use = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "weather"}]}
    messages = [HELLO, {"role": "assistant", "content": [use]}, {"role": "user", "content": [found]}]
    assert create(running, messages, tools=[TOOL | {"defer_loading": True}, search]).content[-1].input["days"] == 2
    assert prompts[1].startswith(prompts[0]) and '"city"' in prompts[1]


def test_a_message_with_an_image_and_a_merged_prompt_is_answered(running, say):
    prompts = say(running, "I cannot see it.", "Fine.")
    for blocks in ([IMAGE], [IMAGE, {"type": "text", "text": "Never mind"}]):
        create(running, [{"role": "user", "content": blocks}])
    assert "(image) is left out" in prompts[0] and "you cannot see it.]\nNever mind" in prompts[1]


def test_an_item_reference_stands_for_the_stored_item(running, say):
    prompts, responses = say(running, CALLS["qwen-xml"], HI, HI), running.client.responses
    tools = [{"type": "function", "name": "weather", "parameters": WEATHER}]
    first = responses.create(input=[HELLO], tools=tools)
    thought, call = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Wet."}
    references = [{"type": "item_reference", "id": thought.id}, {"id": call.id}]
    for items in (references, first.output):
        responses.create(input=[HELLO, *items, result], tools=tools)
    assert prompts[1] == prompts[2] and CALLS["qwen-xml"] in prompts[1]
    responses.delete(first.id)
    with pytest.raises(openai.BadRequestError, match=thought.id):
        responses.create(input=[HELLO, *references, result], tools=tools)


def test_messages_reports_each_stop_reason_and_continues_a_prefilled_answer(running, say):
    prompts = say(running, "one two END three", "one two three", " blue.", "word " * 200)
    stopped, cut = create(running, stop_sequences=["END"]), create(running, max_tokens=2)
    begun = create(running, [HELLO, {"role": "assistant", "content": "It is"}])
    full = create(running, [{"role": "user", "content": "word " * 4000}])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[0].text) == ("stop_sequence", "END", "one two ")
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 2)
    assert prompts[2].endswith("</think>\n\nIt is") and begun.content[0].text == " blue."
    assert full.stop_reason == "model_context_window_exceeded"


def test_each_client_gets_its_own_error_for_a_history_beyond_the_context(running):
    long = [{"role": "user", "content": "word " * 5000}]
    with pytest.raises(anthropic.BadRequestError) as raised:
        create(running, long, stream=True)
    assert re.fullmatch(r"prompt is too long: 50\d\d tokens > 4095 maximum", raised.value.body["error"]["message"])
    with pytest.raises(openai.BadRequestError) as raised:
        running.client.responses.create(input=long, stream=True)
    assert raised.value.code == "context_length_exceeded"
    assert "maximum context length" in raised.value.message  # which Roo Code looks for
    assert running.claude.messages.count_tokens(model="m", messages=long).input_tokens > 5000


def test_namespaced_functions_are_callable_beside_hosted_tools(running, say):
    prompts = say(running, CALLS["qwen-xml"].replace("weather", "sky__weather"), HI)
    function = {"type": "function", "name": "weather", "parameters": WEATHER}
    fields = {"tools": [{"type": "web_search"}, {"type": "namespace", "name": "sky", "tools": [function]}]}
    fields |= {"store": False, "include": ["reasoning.encrypted_content"]}
    items = [{"role": "developer", "content": text} for text in ("First.", "Second.")] + [HELLO]
    with running.client.responses.stream(model="m", input=items, extra_body=fields) as events:
        thought, call = (event.item.to_dict() for event in events if event.type == "response.output_item.done")
    assert (call["namespace"], call["name"], json.loads(call["arguments"])["days"]) == ("sky", "weather", 2)
    output = {"type": "function_call_output", "call_id": call["call_id"], "output": [{"type": "input_image"}]}
    second = running.client.responses.create(input=[*items, thought | {"content": None}, call, output], **fields)
    assert prompts[1].startswith(prompts[0] + CALLS["qwen-xml"].replace("weather", "sky__weather"))
    assert 0 < second.usage.output_tokens_details.reasoning_tokens < second.usage.output_tokens


def test_the_store_keeps_the_latest_responses(running, say, monkeypatch):
    monkeypatch.setattr(response_store, "MAX_RESPONSES", 2)
    prompts, responses = say(running, *[HI] * 5), running.client.responses
    first = responses.create(input="One.", instructions="Only now.")
    second = responses.create(input="Two.", previous_response_id=first.id)
    unstored = responses.create(input="Three.", store=False, max_output_tokens=2)
    assert "One." in prompts[1] and "Hi." in prompts[1] and "Only now." not in prompts[1]
    assert (unstored.status, unstored.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert responses.retrieve(second.id) == second
    responses.create(input="Four.")
    responses.delete(second.id)
    for gone in (first, second, unstored):
        with pytest.raises(openai.BadRequestError, match=gone.id):
            responses.create(input="Five.", previous_response_id=gone.id)


@pytest.mark.parametrize(
    ("path", "fields", "sign", "failure"),
    [
        ("/v1/chat/completions", {}, ": working", '"server_error"'),
        ("/v1/messages", {}, "event: ping", "event: error"),
        ("/v1/messages", {"thinking": {"type": "adaptive"}}, '{"type":"thinking_delta","thinking":""}', "api_error"),
        ("/v1/responses", {}, "event: response.in_progress", "event: response.failed"),
    ],
)
def test_a_long_prefill_gets_headers_and_each_clients_keep_alive(running, monkeypatch, path, fields, sign, failure):
    delivers = []
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(running.llm, "submit", lambda prompt, sampling, to: delivers.append(to) or (lambda: None))
    body = {"messages": [HELLO], "input": "Hello", "max_tokens": 9, "stream": True} | fields
    with running.http.stream("POST", path, json=body) as response:
        lines = response.iter_lines()
        for _ in range(3):
            next(line for line in lines if sign in line)
        delivers[0](Output(text="Hi", token_ids=[1]))
        delivers[0](EngineError("The device is gone."))
        assert any(failure in line for line in lines)


def test_tokenize_and_detokenize_round_trip(running):
    text = running.http.post("/tokenize", json={"prompt": "Łódź is", "return_token_strs": True}).json()
    assert (text["count"], text["max_model_len"], text["token_strs"][-1]) == (len(text["tokens"]), 4096, "Ġis")
    assert running.http.post("/detokenize", json={"tokens": text["tokens"]}).json() == {"prompt": "Łódź is"}
    assert running.http.post("/tokenize", json={"messages": [HELLO]}).json()["tokens"] == running.llm.tokenize([HELLO])
    assert running.http.post("/detokenize", json={"tokens": [-1]}).status_code == 400
