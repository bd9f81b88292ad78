"""A tool's round trip through each API, with the official packages."""

import json

import pytest
from anthropic.types import Message
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.server.conftest import serving
from tests.support.models.chat_models import (
    ANSWERS,
    ARGUMENTS,
    BORROWED_MODELS,
    CALLS,
    FORGETS_REASONING,
    MODELS,
    THOUGHT,
    WEATHER,
)
from tests.support.pinned_date import PINNED_DATE

QUESTION = {"role": "user", "content": "What is the weather in Paris? Use the weather tool."}
RESULT = "Hail, and 41 degrees."
FUNCTION = {"name": "weather", "description": "Get the weather forecast for a city."}


def chat(running, stream, **fields):
    """Runs a round trip, and returns the first reasoning and arguments, then the second text and cached tokens.

    `messages` and `responses` do the same through their APIs.
    """

    def ask(messages, **more):
        tools = [{"type": "function", "function": FUNCTION | {"parameters": WEATHER, "strict": True}}]
        given = {"model": "m", "messages": messages, "tools": tools, "max_tokens": 200, **fields, **more}
        if not stream:
            return ChatCompletion.model_validate(running.client.chat.completions.create(**given).to_dict())
        with running.client.chat.completions.stream(**given, stream_options={"include_usage": True}) as events:
            return events.get_final_completion()

    [choice] = ask([QUESTION]).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = ask([QUESTION, choice.message.to_dict(), result], tool_choice="none")
    assert second.choices[0].finish_reason == "stop"
    cached = second.usage.prompt_tokens_details.cached_tokens
    reasoning = choice.message.to_dict().get("reasoning_content")
    return reasoning, json.loads(call.function.arguments), second.choices[0].message.content, cached


def messages(running, stream, **fields):
    def ask(messages, **more):
        given = {"model": "m", "messages": messages, "tools": [FUNCTION | {"input_schema": WEATHER}], "max_tokens": 300}
        given |= {"thinking": {"type": "adaptive"}, "extra_body": fields, **more}
        if not stream:
            return Message.model_validate(running.claude.messages.create(**given).to_dict())
        with running.claude.messages.stream(**given) as events:
            return events.get_final_message()

    first = ask([QUESTION])
    *thoughts, use = first.content
    assert (first.stop_reason, use.type, use.name) == ("tool_use", "tool_use", "weather")
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": RESULT}]}
    second = ask([QUESTION, {"role": "assistant", "content": first.content}, result], tool_choice={"type": "none"})
    assert second.stop_reason == "end_turn"
    reasoning = thoughts[0].thinking if thoughts else None
    return reasoning, use.input, second.content[-1].text, second.usage.cache_read_input_tokens


def responses(running, stream, **fields):
    def ask(items, **more):
        tools = [FUNCTION | {"type": "function", "parameters": WEATHER, "strict": False}]
        given = {"model": "m", "input": items, "tools": tools, "max_output_tokens": 200, **fields, **more}
        if not stream:
            return Response.model_validate(running.client.responses.create(**given).to_dict())
        events = [event.to_dict() for event in running.client.responses.create(**given, stream=True)]
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        return TypeAdapter(list[ResponseStreamEvent]).validate_python(events)[-1].response

    first = ask([QUESTION])
    *thoughts, call = first.output
    assert (first.status, call.type, call.name) == ("completed", "function_call", "weather")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    if stream:
        second = ask([QUESTION, *(item.to_dict() for item in first.output), result], tool_choice="none", store=False)
    else:
        second = ask([result], previous_response_id=first.id, tool_choice="none")
    reasoning = thoughts[0].content[0].text if thoughts else None
    return reasoning, json.loads(call.arguments), second.output_text, second.usage.input_tokens_details.cached_tokens


APIS = pytest.mark.parametrize("api", [chat, messages, responses])
STREAM = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@APIS
@STREAM
@pytest.mark.parametrize("dialect", MODELS)
def test_a_tool_call_round_trips_in_each_dialect(servers, say, dialect, api, stream):
    running = servers(dialect)
    prompts = say(running, CALLS[dialect], ANSWERS[dialect].format("Stay in."))
    reasoning, arguments, text, cached = api(running, stream)
    first, second = prompts
    assert (reasoning, arguments, text) == (None if dialect == "granite" else THOUGHT, ARGUMENTS, "Stay in.")
    assert second.startswith(first)
    assert all(part in second[len(first) :] for part in ("Łódź", RESULT, reasoning or ""))
    assert cached >= (len(running.llm.tokenize(first)) - 1) // 128 * 128 > 0


@pytest.mark.parametrize("dialect", BORROWED_MODELS)
def test_a_tool_call_round_trips_in_the_dialects_of_the_largest_models(servers, say, dialect):
    running = servers(dialect)
    prompts = say(
        running, CALLS[dialect], "Stay in." if dialect in FORGETS_REASONING else ANSWERS[dialect].format("Stay in.")
    )
    reasoning, arguments, text, cached = messages(running, stream=True)
    assert (reasoning, arguments, text) == (THOUGHT, ARGUMENTS, "Stay in.")
    assert cached and RESULT in prompts[1]
    assert dialect in FORGETS_REASONING or prompts[1].startswith(prompts[0] + CALLS[dialect])


@pytest.fixture(scope="module")
def granite_server(granite):
    with serving(granite, defaults=PINNED_DATE) as running:
        yield running


@pytest.mark.slow
@APIS
@STREAM
def test_a_tool_call_round_trips_on_granite(granite_server, api, stream):
    _, arguments, text, cached = api(granite_server, stream, temperature=0)
    assert arguments["city"] == "Paris"
    assert "41" in text and cached


class Verdict(BaseModel):
    is_wet: bool


def test_the_sdks_parse_structured_output_from_random_weights(servers):
    running, question = servers("granite"), {"model": "m", "messages": [QUESTION], "max_tokens": 60}
    parsed = [
        running.client.chat.completions.parse(**question, response_format=Verdict).choices[0].message.parsed,
        running.client.responses.parse(model="m", input="Wet?", text_format=Verdict).output_parsed,
        running.claude.messages.parse(**question, output_format=Verdict).parsed_output,
    ]
    assert all(isinstance(each, Verdict) for each in parsed)
    fields = {"prompt": "A", "structured_outputs": {"regex": "[ab]{3}"}}
    assert len(running.http.post("/v1/completions", json=fields).json()["choices"][0]["text"]) == 3


@pytest.mark.parametrize("dialect", ["granite", "qwen-json", "qwen-xml"])
def test_tool_choice_forces_a_call_from_random_weights(servers, dialect):
    schema = {"properties": {"wet": {"type": "boolean"}}, "required": ["wet"], "additionalProperties": False}
    tools = [{"name": name, "input_schema": {"type": "object"} | schema} for name in ("other", "note")]
    reply = servers(dialect).claude.messages.create(
        model="m", messages=[QUESTION], max_tokens=99, tools=tools, tool_choice={"type": "tool", "name": "note"}
    )
    [use] = reply.content
    assert (reply.stop_reason, use.name, type(use.input["wet"])) == ("tool_use", "note", bool)


@pytest.mark.parametrize("parallel", [True, False])
def test_parallel_calls_have_their_own_ids_and_indexes(servers, say, parallel):
    running = servers("granite")
    say(running, '<|tool_call|>[{"name": "a"}, {"name": "b"}]')
    tools = [{"type": "function", "function": {"name": name}} for name in "ab"]
    chunks = running.client.chat.completions.create(
        model="m", messages=[QUESTION], tools=tools, parallel_tool_calls=parallel, stream=True
    )
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert [(call.index, call.function.name) for call in calls] == [(0, "a"), (1, "b")][: 1 + parallel]
    assert len({call.id for call in calls}) == len(calls)
