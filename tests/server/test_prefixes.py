"""Where a conversation's prefix stopped matching, with the published chat templates."""

import random
from dataclasses import replace

import pytest

from stoker.chat.conversation import Call, Conversation, Message, Tool
from stoker.chat.grammar.spec import AnswerConstraints
from stoker.server.activity import prefixes
from tests.server.test_activity import rows

SYSTEM = Message("system", "Today is Monday. " + "Be brief. " * 9)
LOOP = [
    SYSTEM,
    Message("user", "What is in a.py?"),
    Message("assistant", "Reading it.", "I should read it.", [Call("read", '{"path": "a.py"}', "123456789")]),
    Message("tool", "print(1)\n" * 30, call_id="123456789"),
]
ANSWERED = [*LOOP, Message("assistant", "It prints ones."), Message("user", "Why?")]
TOOLS = [Tool("read", "Reads a file.", {"type": "object", "properties": {"path": {"type": "string"}}})]


class Session:
    def __init__(self, form):
        self.form, self.prefixes = form, prefixes.Prefixes(form.tokenizer)

    def send(self, messages, tools=TOOLS, salt="", answer=""):
        conversation = Conversation(messages, tools)
        self.prompt = self.form.prepare(conversation, AnswerConstraints(), 2**20).prompt
        turn = self.prefixes.add(conversation, self.prompt, salt)
        turn.add_answer(self.form.tokenizer.encode(answer, 2**20, add_special_tokens=False))
        turn.end()
        return turn.remark


@pytest.fixture
def session(formats):
    return lambda dialect="qwen-json": Session(formats(dialect))


def edited(messages, index, **changes):
    return [*messages[:index], replace(messages[index], **changes), *messages[index + 1 :]]


@pytest.mark.parametrize("dialect", ["qwen-json", "qwen-xml", "glm-4.7", "gpt-oss", "gemma4", "kimi"])
def test_an_edit_is_found_in_its_message_and_close_before_the_first_token_that_differs(session, dialect):
    rng = random.Random(dialect)
    for index, message in enumerate(ANSWERED[:-1]):
        chat, cut = session(dialect), rng.randrange(len(message.text) - 1)
        assert chat.send(ANSWERED) == ""
        before = chat.prompt
        remark = chat.send(edited(ANSWERED, index, text=f"{message.text[:cut]}#{message.text[cut:]}"))
        if chat.prompt == before:  # the template leaves out the text that comes with a call
            assert remark == ""
            continue
        differs = next(at for at, (old, new) in enumerate(zip(before, chat.prompt, strict=False)) if old != new)
        where, _, rest = remark.partition(", token ")
        position, cause = rest.split(": ")
        assert where == f"prefix stopped matching at message {index + 1} of 6 ({message.role})"
        assert cause == "the client changed it" and 0 <= differs - int(position) < 32


def test_a_longer_turn_a_retry_and_a_new_chat_get_no_remark(session):
    chat = session()
    other_chat = [SYSTEM, Message("user", "Hello")]
    assert [chat.send(messages) for messages in (LOOP[:2], LOOP, LOOP, other_chat, LOOP[:2], LOOP)] == [""] * 6


def test_reasoning_that_is_dropped_is_blamed_on_whoever_dropped_it(session):
    chat = session("qwen-xml")
    chat.send(LOOP)
    remark = chat.send(ANSWERED)
    assert "message 3 of 6 (assistant)" in remark and remark.endswith("the template wrote it differently")
    chat = session("qwen-xml")
    chat.send(LOOP)
    remark = chat.send(edited(LOOP, 2, reasoning=""))
    assert "message 3 of 4 (assistant)" in remark and remark.endswith("the client changed its reasoning")


@pytest.mark.parametrize(("sent_back", "cause"), [("Hi.", ""), ("Ho.", "it differs from the answer as generated")])
def test_the_answer_is_part_of_the_prefix(session, sent_back, cause):
    chat = session("granite")
    chat.send(LOOP[:2], [], answer="Hi.<|end_of_text|>")
    remark = chat.send([*LOOP[:2], Message("assistant", sent_back), Message("user", "And?")], [])
    assert remark.partition(": ")[2] == cause and ("message 3 of 4" in remark) == bool(cause)


@pytest.mark.parametrize("dialect", ["qwen-json", "qwen-xml"])  # one has the tools after the system prompt
def test_changed_tools_are_named(session, dialect):
    chat = session(dialect)
    chat.send(LOOP)
    assert "at the tools" in chat.send(LOOP, [Tool("write"), *TOOLS])


def test_only_the_same_salt_is_compared(session):
    chat, changed = session(), edited(LOOP, 0, text="Today is Tuesday.")
    chat.send(LOOP, salt="a")
    assert [bool(chat.send(changed, salt=salt)) for salt in ("b", "", "a")] == [False, False, True]


def test_a_long_session_keeps_one_fingerprint_and_no_text(session):
    chat, messages = session(), LOOP[:2]
    for number in range(9):
        chat.send(messages := [*messages, Message("assistant", f"Step {number}."), Message("user", "Go on.")])
    [kept] = chat.prefixes._known
    assert {type(value).__name__ for value in vars(kept).values()} == {"bytes", "int", "array"}


def test_the_server_compares_turns_across_apis_and_tells_only_its_log_and_page(running, say):
    say(running, *["Yes."] * 3)
    history = [{"role": "user", "content": "Is it late?"}]
    running.client.chat.completions.create(model="m", messages=[{"role": "system", "content": "Monday"}, *history])
    history += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
    for day in ("Monday", "Tuesday"):
        reply = running.http.post("/v1/messages", json={"system": day, "messages": history, "max_tokens": 9})
    changed, same = ([each for each in row["remarks"] if "prefix" in each] for row in rows(running)[:2])
    assert same == [] and "message 1 of 4 (system)" in changed[0] and "prefix" not in reply.text
