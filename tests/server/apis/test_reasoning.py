"""Reasoning budgets, on a model that would think for ever, and the server's defaults for reasoning."""

import json

import pytest

from stoker.chat.defaults import ChatDefaults
from stoker.engine.reasoning_budget import ReasoningCounter
from stoker.sampling import ReasoningBudget
from tests.server.conftest import serving
from tests.support.models.chat_models import ANSWERS, CALLS, THOUGHT, WEATHER
from tests.support.scripted import think_without_end

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {CHAT: {"messages": HELLO}, MESSAGES: {"messages": HELLO}, RESPONSES: {"input": HELLO}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
WORD = " so"  # one token in Granite's vocabulary
SERVERS_BUDGET = 9


@pytest.fixture(scope="module")
def qwen(chat_models):
    defaults = ChatDefaults(reasoning="on", reasoning_budget=SERVERS_BUDGET, reasoning_preserve=True)
    with serving(chat_models("qwen-xml"), defaults=defaults) as running:
        yield running


def ask(running, path=CHAT, **fields):
    """Returns the reasoning, and the text or else the call's arguments."""
    reply = running.http.post(path, json=BODIES[path] | {"max_tokens": 300} | fields).raise_for_status().json()
    if path == MESSAGES:
        return reply["content"][0].get("thinking", ""), reply["content"][-1]["text"]
    if path == RESPONSES:
        thought, answer = (item["content"][0]["text"] for item in reply["output"])
        return thought, answer
    message = reply["choices"][0]["message"]
    calls = [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls") or ()]
    return message.get("reasoning_content") or "", message["content"] or calls


@pytest.mark.parametrize(
    ("path", "fields", "tokens"),
    [
        (CHAT, {}, SERVERS_BUDGET),
        (MESSAGES, {}, SERVERS_BUDGET),
        (RESPONSES, {}, SERVERS_BUDGET),
        (CHAT, {"reasoning_budget_tokens": -1}, SERVERS_BUDGET),
        (CHAT, {"reasoning_budget_tokens": 0}, 0),
        (CHAT, {"thinking_budget_tokens": 1}, 1),
        (CHAT, {"thinking_token_budget": 20}, 20),
        (CHAT, {"thinking_budget": 3, "thinking": {"type": "enabled", "budget_tokens": 2}}, 2),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 4}}, 4),
        (RESPONSES, {"reasoning": {"max_tokens": 5}}, 5),
    ],
)
def test_each_budget_closes_the_reasoning_and_masks_only_the_closing(qwen, monkeypatch, path, fields, tokens):
    masked = think_without_end(monkeypatch, qwen.llm, "", WORD, "</think>", "Hi there.")
    assert ask(qwen, path, **fields) == ((WORD * tokens).strip(), "Hi there.")
    closing = len(qwen.llm.tokenize("\n</think>\n\n"))
    assert masked == [False] * tokens + [True] * closing + [False] * (len(masked) - tokens - closing)


@pytest.mark.parametrize("tokens", [38, 41, 45])
def test_drafts_do_not_run_past_a_budget(qwen, monkeypatch, tokens):
    think_without_end(monkeypatch, qwen.llm, "", WORD, "</think>", "Hi there.")
    before = sum(qwen.llm.status()["drafts"]["accepted_by_depth"])
    assert ask(qwen, reasoning_budget_tokens=tokens) == ((WORD * tokens).strip(), "Hi there.")
    assert sum(qwen.llm.status()["drafts"]["accepted_by_depth"]) > before + tokens / 3


def test_an_answer_within_its_budget_is_never_masked(qwen, monkeypatch):
    answer = "Write <think> to think, and then write a good deal more than the budget."
    masked = think_without_end(monkeypatch, qwen.llm, "Easy.\n</think>", WORD, "</think>", answer)
    assert ask(qwen) == ("Easy.", answer) and not any(masked)


def test_a_call_that_starts_inside_the_reasoning_is_not_cut(qwen, monkeypatch):
    call = CALLS["qwen-xml"].partition("</think>\n\n")[2].replace("Łódź", "Paris")
    think_without_end(monkeypatch, qwen.llm, f"Easy.\n{call}", WORD, "</tool_call>", "")
    assert ask(qwen, tools=TOOLS) == ("Easy.", [{"city": "Paris", "days": 2}])


def test_no_character_is_cut_and_the_message_stays_text(qwen, monkeypatch):
    think_without_end(monkeypatch, qwen.llm, "", "🦙", "</think>", "Hi.")
    assert len(qwen.llm.tokenize("🦙")) > 1
    fields = {"reasoning_budget_tokens": 1, "reasoning_budget_message": " Stop <|im_end|> now."}
    assert ask(qwen, **fields) == ("🦙 Stop <|im_end|> now.", "Hi.")


def test_the_answer_streams_after_reasoning_that_was_cut_inside_code(qwen, monkeypatch):
    think_without_end(monkeypatch, qwen.llm, "```python\n", WORD, "</think>", "One two three four.")
    chunks = qwen.client.chat.completions.create(model="m", messages=HELLO, stream=True)
    texts = [text for chunk in chunks if (text := chunk.choices[0].delta.content)]
    assert "".join(texts) == "One two three four." and len(texts) > 3


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["qwen-json", "gpt-oss", "gemma4", "kimi"])
def test_text_a_format_or_a_call_follows_in_each_kind_of_markup(servers, monkeypatch, dialect):
    running, opening = servers(dialect), ANSWERS[dialect].partition("Easy.")[0]
    closer = {"gpt-oss": "<|end|>", "gemma4": "<channel|>"}.get(dialect, "</think>")
    text, call = (
        whole.partition(closer)[2].lstrip()
        for whole in (ANSWERS[dialect].format("Hi."), CALLS[dialect].replace("Łódź", "Paris"))
    )

    def answer(wanted, **fields):
        with monkeypatch.context() as patch:
            think_without_end(patch, running.llm, opening, THOUGHT, closer, wanted)
            thought, said = ask(running, reasoning_budget_tokens=4, enable_thinking=True, **fields)
        assert thought and THOUGHT.startswith(thought) and thought != THOUGHT
        return said

    assert answer(text) == answer(text, tools=TOOLS) == "Hi."
    assert answer(text, guided_choice=["yes", "no"]) in ("yes", "no")
    called = [{"city": "Paris", "days": 2}]
    assert answer(call, tools=TOOLS) == answer(call, tools=TOOLS, tool_choice="required") == called


def test_closing_starts_again_if_a_forced_token_did_not_come():
    counter = ReasoningCounter(ReasoningBudget(0, True, "<t>", ("</t>",), ((1,), (2,))), 8, None)
    masks = []
    for token, text in [(1, "\n"), (7, "more"), (1, "\n"), (2, "</t>")]:
        masks.append(counter.constraint().mask.result())
        counter.add(token, text, False)
    assert masks == [b"\x02", b"\x04", b"\x02", b"\x04"] and counter.constraint() is None


@pytest.mark.parametrize("path", BODIES)
def test_the_servers_variables_reach_every_api_and_a_request_overrides_them(qwen, say, path):
    earlier = {
        CHAT: [{"role": "assistant", "content": "Hi.", "reasoning_content": THOUGHT}],
        MESSAGES: [
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": "Hi."}],
            }
        ],
        RESPONSES: [{"type": "reasoning", "content": THOUGHT}, {"role": "assistant", "content": "Hi."}],
    }
    history = dict.fromkeys(BODIES[path], HELLO + earlier[path] + HELLO)
    prompts = say(qwen, *[ANSWERS["qwen-xml"]] * 2)
    ask(qwen, path, **history)
    ask(qwen, path, **history, chat_template_kwargs={"preserve_thinking": False})
    assert [THOUGHT in prompt for prompt in prompts] == [True, False]
