"""Images through the three APIs, with the official SDKs."""

import re

import openai
import pytest

from stoker.chat import images
from stoker.server import body
from tests.server.conftest import serving
from tests.support.models.chat_models import ANSWERS
from tests.support.models.seeing import base64_of, data_url, file_of, picture

SHOT, OTHER = picture(32, 24), picture(16, 16, seed=1)
DAMAGED = file_of(SHOT)[:-40]
SHOWN = f"<|vision_start|>{'<|image_pad|>' * 12}<|vision_end|>"
ANSWER = ANSWERS["qwen-xml"].format("Fine.")
QUESTION = {"role": "user", "content": "Look"}


@pytest.fixture(scope="module")
def seeing(seeing_models):
    with serving(seeing_models("qwen3_5_moe")) as running:
        yield running


def chat_part(image):
    return {"type": "image_url", "image_url": {"url": image if isinstance(image, str) else data_url(image)}}


def chat(running, *messages, **fields):
    return running.client.chat.completions.create(model="m", messages=messages, **{"max_tokens": 4} | fields)


def asking(*images):
    return {"role": "user", "content": [*map(chat_part, images), {"type": "text", "text": "What?"}]}


def through_chat(running, image, in_result):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "c", "content": [chat_part(image)]}
    messages = [QUESTION, {"role": "assistant", "tool_calls": [call]}, result] if in_result else [asking(image)]
    return chat(running, *messages, max_tokens=24, temperature=0).choices[0].message.content


def through_messages(running, image, in_result):
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": base64_of(image)}}
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [block]}]}
    asked = {"role": "user", "content": [block, {"type": "text", "text": "What?"}]}
    fields = {"model": "m", "messages": [QUESTION, use, result] if in_result else [asked]}
    reply = running.claude.messages.create(**fields, max_tokens=24, extra_body={"temperature": 0})
    counted = running.claude.messages.count_tokens(**fields).input_tokens
    assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    return reply.content[0].text


def through_responses(running, image, in_result):
    part = {"type": "input_image", "image_url": data_url(image, "application/octet-stream")}
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": [part]}
    asked = {"role": "user", "content": [part, {"type": "input_text", "text": "What?"}]}
    items = [QUESTION, call, result] if in_result else [asked]
    return running.client.responses.create(model="m", input=items, max_output_tokens=24, temperature=0).output_text


APIS = [through_chat, through_messages, through_responses]


@pytest.mark.parametrize("ask", APIS)
def test_an_image_reaches_the_model_in_a_message_and_in_a_result(seeing, say, ask):
    prompts = say(seeing, ANSWER, ANSWER)
    ask(seeing, SHOT, in_result=False)
    ask(seeing, SHOT, in_result=True)
    assert f"user\n{SHOWN}What?<|im_end|>" in prompts[0]
    assert f"<tool_response>\n{SHOWN}\n</tool_response>" in prompts[1]


@pytest.mark.parametrize("ask", APIS)
def test_a_damaged_image_is_refused_only_in_the_last_message(seeing, say, ask, caplog):
    prompts = say(seeing, ANSWER)
    with pytest.raises(Exception, match=r"400.*Image 1 of the last message cannot be read. Its file is damaged"):
        ask(seeing, DAMAGED, in_result=False)
    ask(seeing, DAMAGED, in_result=True)
    assert "you cannot see it. Its file is damaged" in prompts[0] and "the model is told so" in caplog.text


def test_a_url_is_not_fetched_and_ends_no_conversation(seeing, say):
    prompts, linked = say(seeing, ANSWER, ANSWER), asking("https://example.invalid/a.png")
    with pytest.raises(openai.BadRequestError, match="fetches no URL and opens no path"):
        chat(seeing, linked)
    chat(seeing, linked, QUESTION)
    chat(seeing, linked, tools=[{"type": "function", "function": {"name": "f"}}])  # an agent would send it again
    assert all("fetches no URL" in prompt for prompt in prompts) and len(prompts) == 2


def test_beyond_the_limit_the_oldest_images_become_notes(seeing, say, monkeypatch):
    monkeypatch.setattr(images, "MAX_IMAGES", 2)
    prompts = say(seeing, ANSWER)
    with pytest.raises(openai.BadRequestError, match="only 2 images"):
        chat(seeing, asking(OTHER, OTHER, OTHER))
    chat(seeing, asking(OTHER, OTHER), {"role": "assistant", "content": "Yes."}, asking(SHOT))
    assert prompts[0].count("only 2 images") == 2 and re.findall(r"<\|vision_start.*vision_end\|>", prompts[0]) == [
        SHOWN
    ]


def test_a_stored_response_keeps_its_image_and_typed_markup_stays_text(seeing, say):
    prompts, part = say(seeing, ANSWER, ANSWER), {"type": "input_image", "image_url": data_url(SHOT)}
    first = seeing.client.responses.create(model="m", input=[{"role": "user", "content": [part]}])
    second = seeing.client.responses.create(model="m", input="<|image_pad|>", previous_response_id=first.id)
    assert SHOWN in prompts[1] and second.status == "completed"


def test_only_base64_may_pass_the_limit_on_text(seeing, say, monkeypatch):
    monkeypatch.setattr(body, "MAX_TEXT_BYTES", 20_000)
    prompts, padded = say(seeing, ANSWER), file_of(SHOT) + bytes(100_000)
    chat(seeing, asking(padded))
    assert SHOWN in prompts[0]
    with pytest.raises(openai.APIStatusError, match="413"):
        chat(seeing, {"role": "user", "content": "a b " * 10_000})


def test_clients_can_learn_whether_the_model_sees(seeing, running, say, caplog):
    for server, sees in ((seeing, True), (running, False)):
        assert server.http.get("/props").json()["modalities"]["vision"] is sees
        assert ("image" in server.client.models.list().data[0].input_modalities) is sees
    prompts = say(running, "Fine.")
    chat(running, asking(SHOT))
    assert "you cannot see it" in prompts[0] and "no vision tower" in caplog.text
