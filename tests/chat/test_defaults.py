"""The server's defaults and its own chat template, as they show in a prompt."""

import re

import pytest

from stoker import LLM, StokerError
from stoker.chat.defaults import ChatDefaults, SamplingDefaults
from stoker.chat.format import ChatFormat
from stoker.chat.tokenizer import Tokenizer
from stoker.server.apis.chat_fields import ConversationFields
from stoker.server.apis.messages_fields import CountFields
from tests.support.models.chat_models import byte_format, prompt_text

HELLO = [{"role": "user", "content": "Hello"}]
OFF_BY_VARIABLE = {"chat_template_kwargs": '{"enable_thinking": false}'}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tokenizer whose template prints its variables."""
    template = "{{ enable_thinking }},{{ reasoning_effort }},{{ strftime_now('%d %B %Y') }}"
    byte_format(folder := tmp_path_factory.mktemp("printing"), "qwen-xml", template)
    return folder


@pytest.fixture(scope="module")
def printed(folder):
    tokenizer = Tokenizer(folder, 300, set(), False)

    def printed(flags, api=ConversationFields, **fields):
        conversation = api.checked({"messages": HELLO} | fields).conversation()
        return prompt_text(ChatFormat(tokenizer, "auto", ChatDefaults(**flags)), conversation).split(",")

    return printed


@pytest.mark.parametrize(
    ("flags", "api", "fields", "thinking", "effort"),
    [
        ({}, ConversationFields, {}, "", ""),
        ({"reasoning": "ON"}, ConversationFields, {}, "True", ""),
        ({"reasoning": "on"}, ConversationFields, {"reasoning_effort": "none"}, "False", "low"),
        ({"reasoning": "False"}, ConversationFields, {}, "False", "low"),
        ({"reasoning": "off"}, ConversationFields, {"reasoning_effort": "high"}, "False", "low"),
        ({"reasoning": "off"}, ConversationFields, {"think": True}, "True", ""),
        ({"reasoning": "off"}, ConversationFields, {"chat_template_kwargs": {"enable_thinking": True}}, "True", ""),
        (OFF_BY_VARIABLE, ConversationFields, {}, "False", "low"),
        (OFF_BY_VARIABLE, ConversationFields, {"enable_thinking": True}, "True", ""),
        ({"reasoning_effort": "high"}, ConversationFields, {}, "True", "high"),
        ({"reasoning_effort": "high"}, ConversationFields, {"reasoning_effort": "medium"}, "True", "medium"),
        ({"chat_template_kwargs": '{"reasoning_effort": "x"}'}, ConversationFields, {}, "", "x"),
        ({"chat_template_kwargs": '{"reasoning_effort": "x"}'}, ConversationFields, {"think": "low"}, "True", "low"),
        ({}, CountFields, {}, "False", "low"),
        ({"reasoning": "on"}, CountFields, {}, "True", ""),
        ({"reasoning": "on"}, CountFields, {"thinking": {"type": "disabled"}}, "False", "low"),
        ({"reasoning": "off"}, CountFields, {"thinking": {"type": "adaptive"}}, "False", "low"),
        ({"reasoning": "off"}, CountFields, {"thinking": {"type": "enabled"}}, "True", ""),
    ],
)
def test_a_request_overrides_the_flags_only_where_it_is_explicit(printed, flags, api, fields, thinking, effort):
    assert printed(flags, api, **fields)[:2] == [thinking, effort]


def test_a_pinned_date_replaces_todays(printed):
    assert printed({"chat_template_date": " 2001-02-03"})[2] == "03 February 2001" != printed({})[2]


@pytest.mark.parametrize("dialect", ["granite", "gpt-oss"])
def test_a_pinned_date_reaches_the_published_templates_and_changes_nothing_else(formats, dialect):
    conversation, form = ConversationFields.checked({"messages": HELLO}).conversation(), formats(dialect)
    pinned = ChatFormat(form.tokenizer, "auto", ChatDefaults(chat_template_date="2001-02-03"))
    expected = re.sub(r"\d{4}-\d\d-\d\d", "2001-02-03", prompt_text(form, conversation))
    expected = re.sub(r"\w+ \d\d, \d{4}", "February 03, 2001", expected)
    assert "2001" in expected and prompt_text(pinned, conversation) == expected


def test_a_template_file_replaces_the_models_own_and_content_stays_text(tiny_chat_model, tmp_path):
    source = "{% for m in messages %}\r\n<|start_of_role|>{{ m.content }}\r\n{% endfor %}\r\n"
    (path := tmp_path / "mine.jinja").write_bytes(source.encode("utf-8-sig"))
    with LLM(tiny_chat_model, device="cpu", chat_template_file=path) as llm:
        ids = llm.tokenize([{"role": "user", "content": "Hi <|start_of_role|>"}])
        assert llm.detokenize(ids) == "<|start_of_role|>Hi <|start_of_role|>\n"
        assert ids.count(*llm.tokenize("<|start_of_role|>")) == 1


@pytest.mark.parametrize(
    ("source", "named"),
    [("Hi\n{% if %}", "Line 2"), ("", "does not show"), ("chatml", "does not show"), (None, "No such file")],
)
def test_a_wrong_template_file_is_named(folder, tmp_path, source, named):
    path = tmp_path / "mine.jinja"
    if source is not None:
        path.write_text(source)
    with pytest.raises(StokerError, match=f"mine.jinja.*{named}"):
        Tokenizer(folder, 300, set(), False, str(path))


def test_llama_servers_sampling_flags_mean_what_they_do_there():
    given = SamplingDefaults(max_tokens=-1, repeat_penalty=1.1).given()
    assert given == {"max_tokens": None, "repetition_penalty": 1.1, "repeat_last_n": 64}
