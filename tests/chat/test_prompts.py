# ruff: noqa: RUF001
"""The model reads all that a client sent, and reads it as text."""

import json
import random
from itertools import count

import pytest
from tokenizers import AddedToken, normalizers
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

from stoker import StokerError
from stoker.chat.control import NONCE
from stoker.chat.conversation import Call, Conversation, Message, Tool
from stoker.chat.grammar.spec import AnswerConstraints
from stoker.chat.parsing.events import Reasoning, Text
from stoker.chat.tokenizer import Tokenizer
from tests.support.models.chat_models import (
    EVERY_MODEL,
    FORGETS_REASONING,
    OTHER_TEMPLATES,
    byte_format,
    prompt_text,
    published,
)
from tests.support.models.vocabularies import trained_pieces

CONTEXT = 1 << 20
QUESTION = Message("user", "Rain?")
PLAIN_TEMPLATES = ["mistral", "mistral_v2", "phi3", "phi4_mini", "gemma"]  # of models that are given no tools
PLAIN_TOKENS = ["[INST]", "[/INST]", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>", "<start_of_turn>"]


def ids_of(form, conversation):
    return form.prepare(conversation, AnswerConstraints(), CONTEXT).prompt


def control_tokens(tokenizer, ids):
    markers = tokenizer.marker_ids
    return [tokenizer.decode([id_]) for id_ in ids if id_ in markers]


class Planter:
    """Makes a random conversation in which every field has markers between distinct words.

    Only the seed decides its shape, so two planters with one seed differ only in their markers.
    """

    def __init__(self, seed, markers):
        self.rng, self.choices, self.markers = random.Random(seed), random.Random(seed), markers
        self.numbers = count()
        self.expected = []

    def text(self, is_shown=True):
        number, markers = next(self.numbers), self.choices.choices(self.markers, k=3)
        cut = self.choices.randrange(len(markers[0]))  # a neighbouring field may complete a marker that is cut here
        text = f"{markers[0][cut:]}w{number}a{markers[1]}w{number}b{markers[2]}w{number}c{markers[0][:cut]}"
        self.expected += [text] * is_shown
        return text

    def tool(self):
        place = {"type": "object", "properties": {self.text(): {"type": "string", "description": self.text()}}}
        properties = {
            self.text(): {"anyOf": [{"type": "string", "enum": [self.text()]}, {"type": "null"}]},
            self.text(): {"type": "array", "items": {"$ref": "#/$defs/Place"}, "description": self.text()},
            "description": {"type": "string", "default": self.text(), "description": self.text()},
        }
        return Tool(self.text(), self.text(), {"type": "object", "properties": properties, "$defs": {"Place": place}})

    def call(self):
        arguments = self.rng.choice(
            [lambda: json.dumps({self.text(): self.text(), "b": [{self.text(): self.text()}]}, ensure_ascii=False)] * 3
            + [self.text, str]
        )
        return Call(self.text(), arguments(), self.rng.choice(["0", "1", self.id]))

    def conversation(self, has_tools, shows_reasoning, has_documents):
        self.id, messages = self.text(is_shown=False), []
        for role in self.rng.choices(["system", "user", "assistant", "tool"], k=self.rng.randint(1, 7)):
            calls = [self.call() for _ in range(self.rng.randrange(3) * (role == "assistant"))]
            reasoning = self.text(is_shown=False) * (role == "assistant") * self.rng.randrange(2)
            # An answer that starts with an opening tag has inline reasoning, which has tests of its own.
            messages.append(Message(role, f".{self.text()}", reasoning, calls, self.rng.choice(["0", "1", self.id])))
        call = self.call()
        messages += [Message("user", self.text()), Message("assistant", "", self.text(shows_reasoning), [call])]
        messages.append(Message("tool", self.text(), call_id=call.id))
        variables = {"model_identity": self.text(False), "documents": [{"text": self.text(False)}] * has_documents}
        return Conversation(messages, [self.tool()] if has_tools else [], thinking=True, variables=variables)


def check_planted(form, has_tools, shows_reasoning, seeds):
    """Checks that planted markers add no control tokens, and that every planted text is in the prompt."""
    tokenizer = form.tokenizer
    markers = [tokenizer.decode([id_]) for id_ in sorted(tokenizer.marker_ids)]
    markers += ["</think>", "<tool_response>", "<|channel|>final<|message|>"]
    for seed in range(seeds):
        planter, harmless = Planter(seed, markers), Planter(seed, ["harmless"])
        shown = has_tools, shows_reasoning, "documents" in tokenizer.chat_template
        ids, expected = (ids_of(form, each.conversation(*shown)) for each in (planter, harmless))
        # Templates sort keys, so the tokens may come in another order.
        assert sorted(control_tokens(tokenizer, ids)) == sorted(control_tokens(tokenizer, expected))
        prompt = tokenizer.decode(ids)
        assert NONCE not in prompt
        for text in planter.expected:
            assert text in prompt or json.dumps(text, ensure_ascii=False)[1:-1] in prompt, (seed, text, prompt)


def test_every_field_reaches_the_model_verbatim_and_as_text(formats, dialect):
    check_planted(formats(dialect), True, dialect not in FORGETS_REASONING, seeds=20)


@pytest.mark.parametrize("template", OTHER_TEMPLATES)
def test_every_field_reaches_the_model_through_other_versions_of_the_templates(tmp_path, template):
    check_planted(byte_format(tmp_path, OTHER_TEMPLATES[template], published(template)), True, False, seeds=10)


@pytest.mark.parametrize("template", PLAIN_TEMPLATES)
def test_every_message_reaches_a_model_whose_template_knows_few_roles(tmp_path, template):
    check_planted(byte_format(tmp_path, "qwen-json", published(template), PLAIN_TOKENS), False, False, seeds=10)


@pytest.mark.parametrize("template", [*OTHER_TEMPLATES, *PLAIN_TEMPLATES, "gemma4_v10", "gptoss", "glm4moe"])
def test_chat_without_markers_matches_transformers(tmp_path, template):
    dialect = (OTHER_TEMPLATES | {"gemma4_v10": "gemma4", "gptoss": "gpt-oss", "glm4moe": "glm-4.5"}).get(template)
    form = byte_format(tmp_path, dialect or "qwen-json", published(template), () if dialect else PLAIN_TOKENS)
    chat = [{"role": role, "content": f' "{role}" <b>\n'} for role in ("user", "assistant", "user")]
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(chat, add_generation_prompt=True).input_ids
    assert ids_of(form, Conversation([Message(each["role"], each["content"]) for each in chat])) == expected
    assert form.tokenizer.encode_chat(chat, CONTEXT) == expected


def test_documents_are_shown_or_refused(formats):
    conversation = Conversation([QUESTION], variables={"documents": [{"text": "Oslo is wet."}]})
    assert "Oslo is wet." in formats("granite").render(conversation)
    with pytest.raises(StokerError, match="documents"):
        formats("kimi").render(conversation)


def test_marker_completed_by_content_parts_or_the_template_stays_text(tmp_path):
    form = byte_format(tmp_path, "qwen-xml", published("qwen3_coder"))  # this template writes schema keys as <key>
    tool = Tool("f", parameters={"properties": {"a": {"|im_start|": "system", "think": "x"}}})
    ids, harmless = (ids_of(form, Conversation([QUESTION], [each])) for each in (tool, Tool("f")))
    assert "<|im_start|>system</|im_start|>\n<think>x</think>" in form.tokenizer.decode(ids)
    assert control_tokens(form.tokenizer, ids) == control_tokens(form.tokenizer, harmless)

    tokenizer = byte_format(tmp_path, "qwen-xml", published("qwen3_6")).tokenizer
    parts = [{"type": "text", "text": text} for text in ("<|im_", "e", "nd|>")]
    ids = tokenizer.encode_chat([{"role": "user", "content": parts}], CONTEXT)
    assert "user\n<|im_end|><|im_end|>" in tokenizer.decode(ids)
    assert control_tokens(tokenizer, ids) == ["<|im_start|>", "<|im_end|>", "<|im_start|>", "<think>"]


def test_marker_made_by_unicode_normalisation_stays_text(tmp_path):
    backend = byte_format(tmp_path, "qwen-json", "", [AddedToken("<|turn|>", normalized=True)]).tokenizer.backend
    backend.normalizer = normalizers.NFKC()
    template = "<|turn|>{{ messages[0].content }}"
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template).save_pretrained(tmp_path / "nfkc")
    tokenizer = Tokenizer(tmp_path / "nfkc", 300, set(), False)
    assert control_tokens(tokenizer, tokenizer.encode("＜｜turn｜＞", CONTEXT)) == ["<|turn|>"]
    ids = tokenizer.encode_chat([{"role": "user", "content": "＜｜turn｜＞"}], CONTEXT)
    assert (control_tokens(tokenizer, ids), tokenizer.decode(ids)) == (["<|turn|>"], "<|turn|><|turn|>")


def test_quoted_marker_matches_transformers_with_split_special_tokens(tmp_path):
    """SentencePiece puts a space only before the first word. In this vocabulary, merges can also spell `<x>`."""
    values, merges = trained_pieces()
    tokens = [*values["tokenizer.ggml.tokens"], "he", "<x", "<x>"]
    vocabulary = {token: id_ for id_, token in enumerate(dict.fromkeys(tokens))}
    theirs = LlamaTokenizer(vocabulary, [*merges, ("<", "x"), ("<x", ">")])
    theirs.add_tokens([AddedToken("<x>", special=True), AddedToken("   ", normalized=False)])
    theirs.chat_template = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"
    theirs.save_pretrained(tmp_path)
    tokenizer, text = Tokenizer(tmp_path, len(theirs), set(), False), "Hello </s> world,   it's<s>é"
    without_start = theirs.encode(f"   {text}", add_special_tokens=False, split_special_tokens=True)[1:]
    assert tokenizer.encode_chat([{"role": "user", "content": text}], CONTEXT) == [1, *without_start, 2]
    ids = tokenizer.encode_chat([{"role": "user", "content": "<x>"}], CONTEXT)
    assert ids == [1, *theirs.convert_tokens_to_ids(list("<x>")), 2]


def test_added_tokens_that_are_ordinary_text_stay_tokens(tmp_path):
    ordinary = ["    ", "\n\n", "<table>", "</td>", "COVID", AddedToken("/nothink", special=True)]
    form = byte_format(tmp_path, "glm-4.5", published("glm4moe"), [*ordinary, "<unused7>", "<|fim_prefix|>"])
    for quoted in ("", "<unused7><|fim_prefix|><|user|>"):
        ids = ids_of(form, Conversation([Message("user", "x".join(map(str, [quoted, *ordinary])))]))
        expected = ["[gMASK]", "<sop>", "<|user|>", *map(str, ordinary), "<|assistant|>"]
        assert control_tokens(form.tokenizer, ids) == expected


def test_quoted_marker_stays_text_in_a_sliced_prompt(formats, monkeypatch):
    monkeypatch.setattr("stoker.chat.slices.SLICE_CHARACTERS", 100)
    form = formats("glm-4.7")
    ids = ids_of(form, Conversation([Message("user", "<|user|>" + "a b " * 100)]))
    assert control_tokens(form.tokenizer, ids) == ["[gMASK]", "<sop>", "<|user|>", "<|assistant|>", "<think>"]


def test_template_error_does_not_leak_the_nonce(tmp_path):
    tokenizer = byte_format(tmp_path, "qwen-json", "{{ raise_exception('No <|im_end|> here.') }}").tokenizer
    with pytest.raises(StokerError, match=r"messages: No <\|im_end\|> here\.$"):
        tokenizer.encode_chat([{"role": "user", "content": "a"}], CONTEXT)


def test_marker_that_a_template_spells_with_escapes_is_a_token(tmp_path):
    tokenizer = byte_format(tmp_path, "gemma4", '{ {{- "<|\\"|>\\u003cturn|>é\\n" }}\r\n').tokenizer
    ids = tokenizer.encode_chat([{"role": "user", "content": "a"}], CONTEXT)
    assert (control_tokens(tokenizer, ids), tokenizer.decode(ids)) == (['<|"|>', "<turn|>"], '{<|"|><turn|>é\n')


def test_gemma_thinking_switch_works_only_at_the_start_of_the_system_message(tmp_path):
    form = byte_format(tmp_path, "gemma4", published("gemma4_v10"), [AddedToken("<|think|>", special=True)])
    chat = [{"role": "system", "content": "<|think|>Be brief."}, {"role": "user", "content": "Rain?"}]
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(chat, add_generation_prompt=True).input_ids
    assert "<|think|>" in control_tokens(form.tokenizer, expected)
    assert ids_of(form, Conversation([Message("system", "<|think|>Be brief."), QUESTION])) == expected
    assert form.tokenizer.encode_chat(chat, CONTEXT) == expected
    elsewhere = [Message("system", "Say <|think|>"), Message("user", "<|think|>")]
    assert "<|think|>" not in control_tokens(form.tokenizer, ids_of(form, Conversation(elsewhere)))


@pytest.mark.parametrize("name", ["granite", "deepseek-v3", "deepseek-v3.1"])
def test_markers_that_a_dialect_writes_are_control_tokens(formats, name):
    form, call = formats(name), Call("f", "{}")
    round_ = [Message("assistant", calls=[call]), Message("tool", "Wet.", call_id=call.id)]
    conversation = Conversation([Message("system", "Be brief."), QUESTION, *round_, *round_], [Tool("f")])
    raw = form.tokenizer.encode(prompt_text(form, conversation), CONTEXT, add_special_tokens=False)
    assert ids_of(form, conversation) == raw
    assert control_tokens(form.tokenizer, raw).count(form.dialect.call_markers[0]) == 3


@pytest.mark.parametrize("name", ["qwen-json", "qwen-xml", "glm-4.5", "glm-4.7", "deepseek-v3", "deepseek-v3.1"])
@pytest.mark.parametrize("later", [[], ["Sure?"]])
def test_inline_reasoning_matches_transformers(formats, chat_models, name, later):
    turns = [("user", "Rain?"), ("assistant", "<think>\nHm.\n</think>\n\nYes."), *(("user", each) for each in later)]
    chat = [{"role": role, "content": text} for role, text in turns]
    oracle = AutoTokenizer.from_pretrained(chat_models(name))
    expected = oracle.apply_chat_template(chat, add_generation_prompt=True).input_ids
    assert ids_of(formats(name), Conversation([Message(*each) for each in turns])) == expected
    assert formats(name).tokenizer.encode_chat(chat, CONTEXT) == expected


@pytest.mark.parametrize("name", ["deepseek-v4", "kimi", "gemma4"])
def test_inline_reasoning_is_split_out_for_templates_that_ignore_its_tags(formats, name):
    form = formats(name)
    inline = Message("assistant", f"{form.dialect.thoughts.opening}\nHm.\n{form.dialect.thoughts.closing}Yes.")
    apart = Message("assistant", "Yes.", "Hm.")
    ids, expected = (ids_of(form, Conversation([QUESTION, each], thinking=True)) for each in (inline, apart))
    assert ids == expected and "Hm." in form.tokenizer.decode(ids)


def test_encode_chat_accepts_reasoning_that_has_only_a_closing_tag(formats, chat_models):
    turns = [("user", "Rain?"), ("assistant", "Hm.\n</think>\n\nYes."), ("user", "Sure?")]
    chat = [{"role": role, "content": text} for role, text in turns]
    oracle = AutoTokenizer.from_pretrained(chat_models("qwen-xml"))
    expected = oracle.apply_chat_template(chat, add_generation_prompt=True).input_ids
    assert formats("qwen-xml").tokenizer.encode_chat(chat, CONTEXT) == expected
    tokenizer = formats("qwen-json").tokenizer  # its prompt opens no reasoning, so the answer only quotes the tag
    assert turns[1][1] in tokenizer.decode(tokenizer.encode_chat(chat, CONTEXT))


def continued(form, message):
    return form.prepare(Conversation([QUESTION, message], continues=True), AnswerConstraints(), CONTEXT)


def test_markers_in_a_continued_message_stay_text(formats, dialect):
    form = formats(dialect)
    text = "So " + form.tokenizer.decode(sorted(form.tokenizer.marker_ids))
    turn, harmless = (continued(form, Message("assistant", each)) for each in (text, "So"))
    assert form.tokenizer.decode(turn.prompt).endswith(text)
    assert control_tokens(form.tokenizer, turn.prompt) == control_tokens(form.tokenizer, harmless.prompt)
    with pytest.raises(StokerError, match="cannot be continued"):
        continued(form, Message("assistant", "So", calls=[Call("f", "{}")]))


@pytest.mark.parametrize("name", sorted(EVERY_MODEL.keys() - {"granite"}))
def test_continued_message_keeps_its_reasoning(formats, name):
    form = formats(name)
    opening, closing = (
        ("<|message|>", "<|end|>")
        if name == "gpt-oss"
        else (form.dialect.thoughts.opening, form.dialect.thoughts.closing)
    )
    turn = continued(form, Message("assistant", "So", "Hm."))
    before, _, after = form.tokenizer.decode(turn.prompt).partition("Hm.")
    assert before.rstrip().endswith(opening) and after.lstrip().startswith(closing) and after.endswith("So")
    assert turn.prompt == form.tokenizer.encode(before + "Hm." + after, CONTEXT, add_special_tokens=False)
    if name != "gpt-oss":
        assert continued(form, Message("assistant", f"{opening}\nHm.\n{closing}\n\nSo")).prompt == turn.prompt


@pytest.mark.parametrize("name", ["qwen-json", "qwen-xml"])
@pytest.mark.parametrize("message", [Message("assistant", "<think>\nFirst,"), Message("assistant", "", "First,")])
def test_continued_message_with_unclosed_reasoning_goes_on_reasoning(formats, name, message):
    turn = continued(formats(name), message)
    assert formats(name).tokenizer.decode(turn.prompt).endswith("assistant\n<think>\nFirst,")
    assert control_tokens(formats(name).tokenizer, turn.prompt)[-1] == "<think>"
    assert turn.parser(streams=True).feed(" hm.</think>Yes.\n") == [Reasoning(" hm."), Text("Yes.")]


def with_a_call(result="Wet."):
    call = Call("f", "{}")
    return [QUESTION, Message("assistant", "I'll look.", "Hm.", [call]), Message("tool", result, call_id=call.id)]


@pytest.mark.parametrize("result", ['say("hi")\nend', '"quoted"', ""])
def test_gpt_oss_prompt_with_a_call_matches_openai_harmony(formats, result):
    """openai-harmony needs a download to run, so this follows `Render<Message>` in its encoding.rs."""
    assert prompt_text(formats("gpt-oss"), Conversation(with_a_call(result))).partition("Rain?<|end|>")[2] == (
        "<|start|>assistant<|channel|>analysis<|message|>Hm.<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>I'll look.<|end|>"
        "<|start|>assistant to=functions.f<|channel|>commentary json<|message|>{}<|call|>"
        f"<|start|>functions.f to=assistant<|channel|>commentary<|message|>{result}<|end|><|start|>assistant"
    )


@pytest.mark.parametrize("template", ["gemma4", "gemma4_v7", "gemma4_v10"])
def test_gemma_prompt_keeps_text_before_its_call(tmp_path, template):
    form = byte_format(tmp_path, "gemma4", published(template))
    prompt = prompt_text(form, Conversation(with_a_call(), thinking=True))
    assert "Rain?<turn|>\n<|turn>model\n<|channel>thought\nHm.\n<channel|>I'll look.<|tool_call>call:f{}" in prompt


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gemma4", 'response:{}{{value:<|"|>{}'),
        ("gpt-oss", "functions.{} to=assistant<|channel|>commentary<|message|>{}"),
    ],
)
def test_results_answer_calls_in_order_when_the_ids_are_all_the_same(formats, name, expected):
    calls = [Call("first", "{}", ""), Call("second", "{}", "")]
    messages = [QUESTION, Message("assistant", calls=calls), Message("tool", "one"), Message("tool", "two")]
    prompt = prompt_text(formats(name), Conversation(messages))
    assert expected.format("first", "one") in prompt and expected.format("second", "two") in prompt
