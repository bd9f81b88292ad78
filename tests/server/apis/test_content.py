"""Nothing that a client meant for the model is lost between its JSON and the conversation."""

import base64
import copy
from collections import Counter

import pytest

from stoker import StokerError
from stoker.chat.conversation import Message
from stoker.chat.images import ImageMarks
from tests.server.apis.test_settings import CHAT, HELLO, MESSAGES, RESPONSES, chat_request_of, checked
from tests.server.test_any_body import VALUES, members
from tests.support.answers import call_of

BILLING = "x-anthropic-billing-header: cc_version=1.0; cch=a1;"
NEEDLE = "Zażółć"
TEXT = {"type": "text", "text": NEEDLE}
FILE = f"data:text/plain;base64,{base64.b64encode(NEEDLE.encode()).decode()}"
PDF = base64.b64encode(b"%PDF-1.4 " * 200).decode()
DESCRIBED = {"type": "object", "properties": {"a": {"description": NEEDLE}}}
PATCH = {"type": "custom", "name": "apply_patch"}


def with_message(*parts, role="user", **more):
    return {"messages": [*HELLO, {"role": role, "content": list(parts), **more}]}


def with_items(*given):
    return {"input": [*HELLO, *given]}


def result(content):
    return with_message({"type": "tool_result", "tool_use_id": "a", "content": content})


def prompt_text(path, given):
    cannot_see = ImageMarks(None, None, 0)
    conversation = cannot_see.in_conversation(chat_request_of(path, **given).conversation)
    texts = [f"{message.text} {message.reasoning}" for message in conversation.messages]
    return "\n".join([*texts, *(tool.description for tool in conversation.tools if not tool.deferred)])


WITH_NEEDLE = [
    (CHAT, with_message(name=NEEDLE)),
    (CHAT, with_message(role="tool", name=NEEDLE)),
    (CHAT, with_message(role="assistant", refusal=NEEDLE)),
    (CHAT, with_message(role="assistant", reasoning_content="Other", reasoning=NEEDLE)),
    (CHAT, with_message({"type": "thinking", "thinking": NEEDLE}, role="assistant")),
    (CHAT, with_message({"type": "input_text", "text": NEEDLE})),
    (CHAT, with_message({"type": "file", "file": {"file_data": FILE}})),
    (CHAT, with_message({"type": "new_kind", "note": NEEDLE})),
    (CHAT, {"messages": [{"role": "tool", "content": {"city": NEEDLE}}]}),
    (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": {}, "description": NEEDLE}}}),
    (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": DESCRIBED}}}),
    (MESSAGES, with_message({"type": "document", "source": {"type": "content", "content": [TEXT]}})),
    (MESSAGES, with_message({"type": "document", "source": {"type": "text", "data": "a"}, "title": NEEDLE})),
    (MESSAGES, with_message({"type": "document", "source": {"type": "url", "url": "a"}, "context": NEEDLE})),
    (MESSAGES, with_message({"type": "search_result", "source": NEEDLE, "title": "a", "content": []})),
    (MESSAGES, result([{"type": "search_result", "source": "a", "title": "a", "content": [TEXT]}])),
    (MESSAGES, result({"signature": NEEDLE})),
    (MESSAGES, result([{"type": "file", "name": NEEDLE}])),
    (MESSAGES, with_message({"type": "mcp_tool_result", "tool_use_id": "a", "content": [TEXT]}, role="assistant")),
    (MESSAGES, with_message({"type": "compaction", "content": NEEDLE}, role="assistant")),
    (MESSAGES, with_message({"type": "tool_addition", "tool": {"definition": {"name": NEEDLE}}}, role="system")),
    (MESSAGES, {"system": [{"type": "document", "source": {"type": "text", "data": NEEDLE}}]}),
    (MESSAGES, {"tools": [{"name": "f", "input_examples": [{"city": NEEDLE}]}]}),
    (MESSAGES, {"tools": [{"name": "f", "description": NEEDLE}, {"name": "f"}]}),
    (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": DESCRIBED}}}),
    (RESPONSES, with_items({"role": "user", "content": [{"type": "input_file", "file_data": FILE}]})),
    (RESPONSES, with_items({"type": "function_call_output", "call_id": "a", "output": [NEEDLE, 1]})),
    (RESPONSES, with_items({"type": "local_shell_call_output", "id": "a", "output": NEEDLE})),
    (RESPONSES, with_items({"type": "web_search_call", "id": "a", "results": [{"snippet": NEEDLE}]})),
    (RESPONSES, with_items({"type": "additional_tools", "tools": [{"type": "function", "name": NEEDLE}]})),
    (RESPONSES, {"tools": [PATCH | {"format": {"type": "grammar", "syntax": "lark", "definition": NEEDLE}}]}),
    (RESPONSES, {"tools": [{"type": "namespace", "name": "n", "description": NEEDLE, "tools": [PATCH]}]}),
    (RESPONSES, {"tools": [{"type": "function", "name": "f", "output_schema": DESCRIBED}]}),
    (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": {}, "description": NEEDLE}}}),
]


@pytest.mark.parametrize(("path", "given"), WITH_NEEDLE)
def test_each_kind_of_content_reaches_the_model(path, given):
    assert NEEDLE in prompt_text(path, given)


@pytest.mark.parametrize(("path", "given"), WITH_NEEDLE)
def test_any_value_anywhere_is_read_or_refused(path, given):
    given, outcomes = copy.deepcopy(given), Counter()
    for parent, key in list(members(given)):
        original = parent[key]
        for parent[key] in VALUES:
            try:
                outcomes[type(prompt_text(path, given))] += 1
            except StokerError:
                outcomes[StokerError] += 1
        parent[key] = original
    assert outcomes.keys() == {str, StokerError}


@pytest.mark.parametrize(
    ("path", "given"),
    [
        (CHAT, with_message({"type": "image_url", "image_url": {"url": PDF}})),
        (CHAT, with_message({"type": "file", "file": {"file_data": f"data:application/pdf;base64,{PDF}"}})),
        (CHAT, with_message(images=[PDF])),
        (MESSAGES, with_message({"type": "document", "source": {"type": "base64", "data": PDF}})),
        (MESSAGES, result([{"type": "image", "source": {"type": "base64", "data": PDF}}])),
        (RESPONSES, with_items({"role": "user", "content": [{"type": "input_audio", "data": PDF}]})),
        (RESPONSES, with_items({"type": "image_generation_call", "id": "a", "result": PDF})),
    ],
)
def test_an_attachment_becomes_a_note_even_in_the_newest_message(path, given):
    text = prompt_text(path, given)
    assert "you cannot see it" in text and PDF[:20] not in text


@pytest.mark.parametrize(
    ("path", "given"),
    [
        (MESSAGES, {"system": f"{BILLING}\nAnswer in French only."}),
        (MESSAGES, {"system": [{"type": "text", "text": text} for text in (BILLING, "Answer in French only.")]}),
        (CHAT, {"messages": [{"role": "system", "content": f"{BILLING}\n\nAnswer in French only."}, *HELLO]}),
        (RESPONSES, {"instructions": f"{BILLING}\r\nAnswer in French only."}),
    ],
)
def test_only_the_billing_line_is_dropped(path, given):
    assert chat_request_of(path, **given).conversation.messages[0] == Message("system", "Answer in French only.")


def test_a_user_may_quote_the_billing_line():
    assert BILLING in prompt_text(MESSAGES, with_message({"type": "text", "text": BILLING}))


def test_a_name_is_shown_only_where_it_tells_speakers_apart():
    def texts(*names):
        call = {"id": "a", "function": {"name": "f"}}
        answers = [{"role": "assistant", "name": name, "content": "Hi", "tool_calls": [call]} for name in names]
        answered = {"role": "tool", "name": "f", "tool_call_id": "a", "content": "Wet"}
        return [message.text for message in chat_request_of(CHAT, messages=[*answers, answered]).conversation.messages]

    assert texts("Ann", "Ann") == ["Hi", "Hi", "Wet"]
    assert texts("Ann", "Bob") == ["Ann: Hi", "Bob: Hi", "Wet"]


def test_a_format_without_descriptions_leaves_the_prompt_alone_and_verbosity_joins_the_system_prompt():
    system = {"role": "system", "content": "Be kind."}
    given = {"messages": [system, *HELLO], "response_format": {"type": "json_object"}}
    assert chat_request_of(CHAT, **given).conversation.messages[0].text == "Be kind."
    assert (
        chat_request_of(CHAT, **given, verbosity="low").conversation.messages[0].text
        == "Be kind.\n\nKeep your answers short."
    )


def test_a_system_message_may_expire_and_may_set_the_effort():
    note = {"role": "system", "content": NEEDLE, "clear_at": "next_user_message", "output_config": {"effort": "low"}}
    assert NEEDLE in prompt_text(MESSAGES, {"messages": [*HELLO, note]})
    assert NEEDLE not in prompt_text(MESSAGES, {"messages": [*HELLO, note, *HELLO]})
    assert (
        chat_request_of(MESSAGES, messages=[*HELLO, note], output_config={"effort": "max"}).conversation.effort == "low"
    )


def test_a_custom_tool_is_a_function_of_one_string():
    call = {"type": "custom_tool_call", "call_id": "a", "name": "apply_patch", "input": '{"é": 1}\n'}
    given = with_items(call) | {"tools": [{"type": "web_search"}, PATCH], "tool_choice": PATCH}
    chat_request = chat_request_of(RESPONSES, **given)
    [tool] = chat_request.conversation.tools
    assert (tool.parameters["properties"], tool.parameters["required"]) == ({"input": {"type": "string"}}, ["input"])
    assert chat_request.conversation.messages[-1].calls == [call_of("apply_patch", {"input": '{"é": 1}\n'})]
    assert chat_request.constraints.tool_choice == "required" and chat_request.constraints.only_tool == "apply_patch"
    assert [each.type for _, each in checked(RESPONSES, **given).functions()] == ["custom"]


def test_tool_choice_finds_a_tool_in_a_namespace():
    tools = [{"type": "namespace", "name": "n", "tools": [PATCH]}, {"type": "function", "name": "f"}]
    for choice in (PATCH, {"type": "allowed_tools", "tools": [{"type": "namespace", "name": "n"}]}):
        constraints = chat_request_of(RESPONSES, tools=tools, tool_choice=choice).constraints
        assert constraints.allows("n__apply_patch") and not constraints.allows("f")


def test_a_tool_in_the_shape_of_another_api_is_refused_and_not_skipped():
    with pytest.raises(StokerError, match=r"tools\[0\].*needs a name"):
        chat_request_of(RESPONSES, tools=[{"type": "function", "function": {"name": "f"}}])
