"""What each API's client gets of an answer: calls as they are written, cut or broken calls, and stop strings."""

import json

import anthropic
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.answers import WRITE, call, is_json, written

QUESTION = [{"role": "user", "content": "Write it."}]
FILE = "".join(f'print("Łódź", {number} < 9)\n' for number in range(6))
WRITE_CALL = call("write", path="a.py", content=FILE)
MARKUP = written("glm-4.7", WRITE_CALL)
CALL = f"Plan.</think>Writing.{MARKUP}"
ENDS_MID_FILE = CALL[: CALL.index("3 < 9")]  # the model ends its turn here
TOKENS_TO_MID_FILE = 90  # tokens


@pytest.fixture
def running(servers):
    return servers("glm-4.7")


def chat(running, **fields):
    tools = [{"type": "function", "function": {"name": "write", "parameters": WRITE}}]
    return running.client.chat.completions.create(model="m", messages=QUESTION, tools=tools, **fields)


def messages(running, **fields):
    given = {"tools": [{"name": "write", "input_schema": WRITE}], "thinking": {"type": "adaptive"}, "max_tokens": 999}
    return running.claude.messages.create(model="m", messages=QUESTION, **given | fields)


def responses(running, **fields):
    given = {"tools": [{"type": "function", "name": "write", "parameters": WRITE}]} | fields
    reply = running.client.responses.create(model="m", input=QUESTION, **given)
    if not fields.get("stream"):
        return reply
    return TypeAdapter(list[ResponseStreamEvent]).validate_python([event.to_dict() for event in reply])


def chat_pieces(chunks):
    return [each.function.arguments for chunk in chunks for each in chunk.choices[0].delta.tool_calls or ()]


def messages_pieces(events):
    deltas = (event.delta for event in events if event.type == "content_block_delta")
    return [delta.partial_json for delta in deltas if delta.type == "input_json_delta"]


def responses_pieces(events):
    return [event.delta for event in events if event.type == "response.function_call_arguments.delta"]


def test_arguments_stream_in_pieces_that_add_up_to_the_unstreamed_call(running, say):
    say(running, *[CALL] * 6)
    streams = [
        chat_pieces(chat(running, stream=True)),
        messages_pieces(messages(running, stream=True)),
        responses_pieces(responses(running, stream=True)),
    ]
    assert all(len(pieces) > 50 and "".join(pieces) == WRITE_CALL.arguments for pieces in streams)
    assert chat(running).choices[0].message.tool_calls[0].function.arguments == WRITE_CALL.arguments
    assert messages(running).content[-1].input == {"path": "a.py", "content": FILE}
    assert responses(running).output[-1].arguments == WRITE_CALL.arguments


def is_partial(arguments):
    return "print" in arguments and WRITE_CALL.arguments.startswith(arguments) and not is_json(arguments)


def test_chat_leaves_the_json_of_a_truncated_call_incomplete(running, say):
    say(running, CALL, CALL)
    chunks, [whole] = (
        list(chat(running, stream=True, max_tokens=TOKENS_TO_MID_FILE)),
        chat(running, max_tokens=TOKENS_TO_MID_FILE).choices,
    )
    assert chunks[-1].choices[0].finish_reason == whole.finish_reason == "length"
    assert is_partial(arguments := "".join(chat_pieces(chunks)))
    assert (whole.message.content, whole.message.tool_calls[0].function.arguments) == ("Writing.", arguments)


def test_messages_never_closes_the_block_of_a_truncated_call(running, say):
    say(running, CALL, CALL)
    events, whole = (
        list(messages(running, stream=True, max_tokens=TOKENS_TO_MID_FILE)),
        messages(running, max_tokens=TOKENS_TO_MID_FILE),
    )
    assert events[-2].delta.stop_reason == whole.stop_reason == "max_tokens"
    assert is_partial("".join(messages_pieces(events)))
    assert [event.index for event in events if event.type == "content_block_stop"] == [0, 1]
    assert [block.type for block in whole.content] == ["thinking", "text"]


def test_responses_never_marks_a_truncated_call_as_done(running, say):
    prompts = say(running, CALL, CALL, "</think>Sorry.")
    events = responses(running, stream=True, max_output_tokens=TOKENS_TO_MID_FILE)
    assert [event.item.type for event in events if event.type == "response.output_item.done"] == [
        "reasoning",
        "message",
    ]
    for response in (events[-1].response, responses(running, max_output_tokens=TOKENS_TO_MID_FILE)):
        assert response.status == response.output[-1].status == "incomplete"
        assert is_partial(response.output[-1].arguments)
    responses(running, previous_response_id=response.id)
    assert "Writing." in prompts[2] and "Łódź" not in prompts[2]


def test_an_unfinished_call_fails_a_stream_and_is_text_in_an_unstreamed_reply(running, say):
    say(running, *[ENDS_MID_FILE] * 6)
    for ask, pieces_of, error in [
        (chat, chat_pieces, openai.APIError),
        (messages, messages_pieces, anthropic.APIStatusError),
    ]:
        seen = []
        with pytest.raises(error, match="unfinished"):
            seen.extend(ask(running, stream=True))
        assert is_partial("".join(pieces_of(seen)))
    events = responses(running, stream=True)
    assert (events[-1].type, events[-1].response.output[-1].status) == ("response.failed", "incomplete")
    assert is_partial("".join(responses_pieces(events))) and events[-2].type.endswith("arguments.delta")
    texts = chat(running).choices[0].message.content, messages(running).content[-1].text, responses(running).output_text
    assert set(texts) == {ENDS_MID_FILE.partition("</think>")[2]}


def test_a_call_despite_tool_choice_none_leaves_no_markup(running, say):
    say(running, *[CALL] * 3)
    [choice] = chat(running, tool_choice="none").choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == ("Writing.", None, "stop")
    assert messages(running, tool_choice={"type": "none"}).content[-1].text == "Writing."
    assert responses(running, tool_choice="none").output_text == "Writing."


def test_a_call_that_the_model_only_thinks_about_is_not_made(running, say):
    say(running, f"Perhaps\n{MARKUP}\nbut no.</think>Done.")
    message = chat(running).choices[0].message
    assert (message.content, message.tool_calls, message.reasoning_content) == (
        "Done.",
        None,
        f"Perhaps\n{MARKUP}\nbut no.",
    )


@pytest.mark.parametrize("key", ["input", "patch"])
def test_a_custom_tool_call_returns_its_input_as_text(running, say, key):
    prompts = say(running, *["</think>" + written("glm-4.7", call("apply_patch", **{key: FILE}))] * 2, "</think>Done.")
    tools = [{"type": "custom", "name": "apply_patch"}]
    events = responses(running, stream=True, tools=tools)
    deltas = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == FILE and (len(deltas) > 50 or key != "input")
    for response in (events[-1].response, responses(running, tools=tools)):
        [item] = response.output
        assert (item.type, item.name, item.input) == ("custom_tool_call", "apply_patch", FILE)
    responses(running, tools=tools, previous_response_id=response.id)
    assert written("glm-4.7", call("apply_patch", input=FILE)) in prompts[2]


def test_stop_strings_apply_to_the_text_and_not_to_reasoning_or_calls(running, say):
    answer = "One.\n\nTwo.</think>Yes.\n\nNo." + " More." * 300
    say(running, answer, answer, answer, answer, CALL)
    whole = chat(running, stop=["\n\n"])
    [choice] = whole.choices
    assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == (
        "One.\n\nTwo.",
        "Yes.",
        "stop",
    )
    assert whole.usage.completion_tokens < 25
    chunks = list(chat(running, stop=["s.\n"], stream=True, extra_body={"include_stop_str_in_output": True}))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "Yes.\n"
    stopped = messages(running, stop_sequences=["\n\n"])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[-1].text) == ("stop_sequence", "\n\n", "Yes.")
    assert chat(running, stop=["."], extra_body={"min_tokens": 20}).choices[0].message.content == "Yes.\n\nNo"
    assert (
        json.loads(chat(running, stop=["print"]).choices[0].message.tool_calls[0].function.arguments)["content"] == FILE
    )


def test_a_stop_string_ends_only_its_own_choice_and_is_counted_as_a_stop(running, say):
    def ended(reason):
        metric = next(line for line in running.http.get("/metrics").text.splitlines() if f'"{reason}"' in line)
        return float(metric.split()[-1])

    before = ended("stop"), ended("abort")
    say(running, "</think>Yes; no" + " More." * 300, "</think>A longer answer.")
    choices = chat(running, stop=[";"], n=2).choices
    assert {choice.message.content for choice in choices} == {"Yes", "A longer answer."}
    assert (ended("stop"), ended("abort")) == (before[0] + 2, before[1])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"grammar": 'root ::= "<think>x</think>y"'}, "<think>x</think>y"),
        ({"guided_choice": ["</think>"]}, "</think>"),
        ({"json_schema": {"const": "<tool_call>"}}, '"<tool_call>"'),
    ],
)
def test_a_format_may_spell_a_control_token_as_text(running, fields, expected):
    body = {"messages": QUESTION, "prompt": "A", "think": False, "max_tokens": 40} | fields
    assert running.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"] == expected
    assert running.http.post("/v1/completions", json=body).json()["choices"][0]["text"] == expected
