"""The work for a prompt grows linearly with its length, and stops at the context. These tests count it, not time it."""

import json
import random

import pytest
from jinja2.sandbox import SandboxedEnvironment
from transformers import AutoTokenizer, LlamaTokenizer

from stoker.chat import history, slices
from stoker.chat.control import without_nonces
from stoker.chat.conversation import Call, Conversation, Message, Tool
from stoker.chat.history import TemplateLimits
from stoker.chat.stop_strings import StopStrings
from stoker.chat.tokenizer import Tokenizer
from stoker.errors import ContextLengthError, StokerError
from tests.support.models.chat_models import byte_format, published
from tests.support.models.vocabularies import SAMPLES, trained_pieces

CONTEXT = 262_144


def mixed_text(seed):
    words = [
        *(each[:40] for each in SAMPLES),
        " ",
        "   ",
        "\n",
        "\n\n",
        ", ",
        "1234567",
        "-" * 70,
        "中文\uff0c",
        "it's",
        "e\u0301",
    ]
    return "".join(random.Random(seed).choices(words, k=300))


def test_slices_give_the_tokens_of_the_whole_text(formats, chat_models, monkeypatch, tokenized_lengths):
    monkeypatch.setattr(slices, "SLICE_CHARACTERS", 300)
    monkeypatch.setattr("stoker.chat.tokenizer.SLICE_CHARACTERS", 300)
    ours, theirs = formats("granite").tokenizer, AutoTokenizer.from_pretrained(chat_models("granite"))
    names = json.dumps({f"name_{number}": {"type": "string"} for number in range(100)})  # no word ends at a space
    for text in (names, *map(mixed_text, range(3))):
        tokenized_lengths.clear()
        assert ours.encode(text, CONTEXT) == theirs.encode(text)
        assert max(tokenized_lengths) < len(text) / 2


@pytest.mark.parametrize("dialect", ["granite", "gemma4"])
def test_slicing_does_not_change_which_markers_are_control_tokens(formats, monkeypatch, dialect):
    tokenizer = formats(dialect).tokenizer
    prompt = formats(dialect).render(Conversation([Message("user", mixed_text(0)[:1000] + "<turn|>a" * 20)] * 2))
    whole = tokenizer._encode_with_nonces(prompt)
    monkeypatch.setattr(slices, "SLICE_CHARACTERS", 50)
    assert tokenizer.encode_rendered(prompt, CONTEXT) == whole


def test_slices_keep_the_sentencepiece_start_token_and_prefix_space(tmp_path, monkeypatch):
    monkeypatch.setattr(slices, "SLICE_CHARACTERS", 300)
    monkeypatch.setattr("stoker.chat.tokenizer.SLICE_CHARACTERS", 300)
    values, merges = trained_pieces()
    vocabulary = {token: id_ for id_, token in enumerate(values["tokenizer.ggml.tokens"])}
    LlamaTokenizer(vocabulary, merges, add_bos_token=True).save_pretrained(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    ours = Tokenizer(tmp_path, len(theirs), set(), False)
    for text in map(mixed_text, range(5)):
        assert ours.encode(text, CONTEXT) == theirs.encode(text)


@pytest.mark.parametrize("is_chat", [False, True])
def test_tokenizing_stops_soon_after_the_context_is_full(formats, tokenized_lengths, is_chat):
    tokenizer = formats("glm-4.7").tokenizer
    for text in ("word " * 5_000_000, "-" * 2_000_000 + " word" * 5_000_000):
        tokenized_lengths.clear()
        with pytest.raises(ContextLengthError, match="at least"):
            tokenizer.encode_rendered(text, 4096) if is_chat else tokenizer.encode(text, 4096)
        assert sum(tokenized_lengths) < 100_000


def test_long_text_without_word_breaks_is_refused_before_it_is_tokenized_whole():
    lengths = []

    def encode(text):
        lengths.append(len(text))
        return [0] * (len(text) // 64)

    with pytest.raises(StokerError, match="1,000,000 characters"):
        slices.joined_tokens(slices.slices("-" * 30_000_000, encode, CONTEXT), encode, CONTEXT)
    assert max(lengths) == slices.SLICE_CHARACTERS


def agent_conversation(results):
    messages = [Message("user", "Go.")]
    for number in range(results):
        call = Call("f", "{}", f"call_{number}")
        messages += [Message("assistant", reasoning="Next.", calls=[call]), Message("tool", "Done.", call_id=call.id)]
    return Conversation(messages, [Tool("f")])


@pytest.mark.parametrize(
    ("dialect", "template"),
    [("gemma4", "gemma4"), ("gemma4", "gemma4_v7"), ("gemma4", "gemma4_v10"), ("gpt-oss", "gptoss")],
)
def test_template_work_is_linear_in_the_number_of_messages(tmp_path, monkeypatch, dialect, template):
    form, steps = byte_format(tmp_path, dialect, published(template)), []
    turn = agent_conversation(3).messages
    conversation = Conversation([*turn, Message("assistant", "Ready."), *turn], [Tool("f")])
    arguments = form.dialect.for_template(conversation.messages, conversation.tools)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs.apply_chat_template(*arguments, tokenize=False, add_generation_prompt=True)
    assert without_nonces(form.render(conversation)) == expected.replace('"Done."', "Done.")  # undoes gpt-oss's quoting

    read = SandboxedEnvironment.getattr
    monkeypatch.setattr(SandboxedEnvironment, "getattr", lambda *arguments: steps.append(0) or read(*arguments))
    form.render(agent_conversation(15))
    few = len(steps)
    form.render(agent_conversation(150))
    assert 0 < len(steps) - few < 11 * few


@pytest.mark.parametrize("role", ["user", "system"])
def test_run_of_messages_is_joined_once(monkeypatch, role):
    join, lengths = history._joined, []
    monkeypatch.setattr(history, "_joined", lambda *texts: lengths.append(len(join(*texts))) or join(*texts))
    [merged] = TemplateLimits(False, False, True, True, False).arranged([Message(role, "a")] * 1000)
    assert merged.text.count("a") == 1000 and lengths == [len(merged.text)]


@pytest.mark.parametrize("seed", range(10))
def test_only_text_that_begins_a_stop_string_is_held_back(seed):
    rng = random.Random(seed)
    stops = ["".join(rng.choices("abc", k=rng.randrange(1, 6))) + "!" for _ in range(6)]
    finder, text, given = StopStrings(stops), "", ""
    for _ in range(100):
        new = "".join(rng.choices("abc", k=rng.randrange(3)))
        text, given = text + new, given + finder.add(new)
        assert given == next(text[:at] for at in range(len(text) + 1) if any(s.startswith(text[at:]) for s in stops))
