# ruff: noqa: RUF001
"""Tiny chat models: each dialect's published template and tokens, added to Granite's vocabulary or to bytes."""

import json
from importlib.metadata import distribution

from tokenizers import AddedToken, pre_tokenizers
from transformers import AutoTokenizer, GPT2Tokenizer

from stoker.chat.control import without_nonces
from stoker.chat.format import ChatFormat
from stoker.chat.grammar.vetting import new_matcher
from stoker.chat.tokenizer import Tokenizer
from tests.support.models.checkpoints import save_tiny

_QWEN = ["<|im_start|>", "<|im_end|>"], ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_HARMONY = [f"<|{name}|>" for name in ("start", "end", "message", "channel", "constrain", "call", "return")], []
MODELS = {  # the family, the template's name in trl, the special and the plain added tokens, and the end token
    "granite": ("granitemoe", None, ([], []), "<|end_of_text|>"),
    "qwen-json": ("qwen3_moe", "qwen3", _QWEN, "<|im_end|>"),
    "qwen-xml": ("qwen3_5_moe_text", "qwen3_6", _QWEN, "<|im_end|>"),
    "gpt-oss": ("gpt_oss", "gptoss", _HARMONY, "<|return|>"),
}
_THINK = ["<think>", "</think>"]
_GLM = (
    ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"],
    _THINK + [f"<{end}{tag}>" for tag in ("tool_call", "arg_key", "arg_value") for end in ("", "/")],
)
_DEEPSEEK_END = "<｜end▁of▁sentence｜>"
_DEEPSEEK = (
    ["<｜begin▁of▁sentence｜>", _DEEPSEEK_END],
    [*_THINK, "<｜User｜>", "<｜Assistant｜>", "<｜tool▁sep｜>", "｜DSML｜"]
    + [f"<｜tool▁{name}▁{end}｜>" for name in ("calls", "call", "outputs", "output") for end in ("begin", "end")],
)
_KIMI = (  # all special, as in its GGUF files
    _THINK
    + [f"<|im_{name}|>" for name in ("system", "user", "assistant", "middle", "end")]
    + [f"<|tool_{name}_{end}|>" for name in ("calls_section", "call", "call_argument") for end in ("begin", "end")],
    [],
)
_GEMMA = ['<|"|>', *(tag for name in ("turn", "channel", "tool_call") for tag in (f"<|{name}>", f"<{name}|>"))], []
# trl has no template for Kimi, so this one writes K2.5's layout.
_KIMI_TEMPLATE = (
    "{% if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_{{ 'system' if m.role == 'tool' else m.role }}|>{{ m.role }}<|im_middle|>"
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.role == 'tool' %}## Return of {{ m.tool_call_id }}\n{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for call in m.tool_calls %}<|tool_call_begin|>{{ call.id }}"
    "<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "<|im_assistant|>assistant<|im_middle|><think>{% if thinking is false %}</think>{% endif %}"
)
BORROWED_MODELS = {  # these dialects run on another family's weights
    "glm-4.5": ("qwen3_moe", "glm4moe", _GLM, "<|user|>"),
    "glm-4.7": ("qwen3_moe", "glm4_7", _GLM, "<|user|>"),
    "deepseek-v3": ("qwen3_moe", "deepseekv3_v2", _DEEPSEEK, _DEEPSEEK_END),
    "deepseek-v3.1": ("qwen3_moe", "deepseekv3_v5", _DEEPSEEK, _DEEPSEEK_END),
    "deepseek-v4": ("qwen3_moe", None, _DEEPSEEK, _DEEPSEEK_END),
    "kimi": ("qwen3_moe", None, _KIMI, "<|im_end|>"),
    "gemma4": ("qwen3_moe", "gemma4_v10", _GEMMA, "<turn|>"),
}
EVERY_MODEL = MODELS | BORROWED_MODELS
OTHER_TEMPLATES = {  # other published versions, and the dialect whose tokens they use
    **dict.fromkeys(["gemma4", "gemma4_v2", "gemma4_v7"], "gemma4"),
    **dict.fromkeys(["qwen3_8", "qwen3_coder", "qwen3_coder_v2", "qwen3_coder_next", "qwen3_5_think"], "qwen-xml"),
    **dict.fromkeys(["qwen3_instruct_2507", "qwen3_thinking_2507"], "qwen-json"),
    **dict.fromkeys(["deepseekv3", "deepseekv3_v3", "deepseekv3_v4"], "deepseek-v3"),
}
# when thinking, their prompt opens the reasoning
OPENS_REASONING = {"qwen-xml", "glm-4.7", "deepseek-v3.1", "deepseek-v4", "kimi"}
# their template drops even the reasoning before the last call
FORGETS_REASONING = {"granite", "deepseek-v3", "deepseek-v3.1"}
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
    "additionalProperties": False,
}
ARGUMENTS = {"city": "Łódź", "days": 2}
_JSON = '{"city": "Łódź", "days": 2}'
THOUGHT = "I need the forecast."
CALLS = {  # each dialect's call of the weather tool, as written after its generation prompt
    "granite": f'<|tool_call|>[{{"name": "weather", "arguments": {_JSON}}}]',
    "qwen-json": (
        f'<think>\n{THOUGHT}\n</think>\n\n<tool_call>\n{{"name": "weather", "arguments": {_JSON}}}\n</tool_call>'
    ),
    "qwen-xml": (
        f"{THOUGHT}\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\nŁódź\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
    ),
    "gpt-oss": (
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}<|call|>"
    ),
    "glm-4.5": (
        f"\n<think>{THOUGHT}</think>\n<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Łódź</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>"
    ),
    "glm-4.7": (
        f"{THOUGHT}</think><tool_call>weather<arg_key>city</arg_key><arg_value>Łódź</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>"
    ),
    "deepseek-v3": (
        f"<think>\n{THOUGHT}\n</think>\n<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n"
        f"```json\n{_JSON}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "deepseek-v3.1": (
        f"{THOUGHT}</think><｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{_JSON}"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "deepseek-v4": (
        f'{THOUGHT}</think>\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="weather">\n'
        '<｜DSML｜parameter name="city" string="true">Łódź</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>'
    ),
    "kimi": (
        f"{THOUGHT}</think><|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
        f"<|tool_call_argument_begin|>{_JSON}<|tool_call_end|><|tool_calls_section_end|>"
    ),
    "gemma4": (
        f'<|channel>thought\n{THOUGHT}\n<channel|><|tool_call>call:weather{{city:<|"|>Łódź<|"|>,days:2}}<tool_call|>'
    ),
}
ANSWERS = {  # each dialect's plain answer, with {} for the text
    "granite": "{}",
    "qwen-json": "<think>\nEasy.\n</think>\n\n{}",
    "qwen-xml": "Easy.\n</think>\n\n{}",
    "gpt-oss": "<|channel|>analysis<|message|>Easy.<|end|><|start|>assistant<|channel|>final<|message|>{}",
    "glm-4.5": "\n<think>Easy.</think>\n{}",
    "deepseek-v3": "<think>\nEasy.\n</think>\n{}",
    "gemma4": "<|channel>thought\nEasy.\n<channel|>{}",
    **dict.fromkeys(["glm-4.7", "deepseek-v3.1", "deepseek-v4", "kimi"], "Easy.</think>{}"),
}


def published(template):
    return distribution("trl").locate_file(f"trl/chat_templates/{template}.jinja").read_text()


def prompt_text(form, conversation, **options):
    """Returns the prompt as text, in which a control token looks the same as text that spells it."""
    return without_nonces(form.render(conversation, **options))


def matcher_for(form, turn):
    """Compiles the turn's grammar without the sandbox, which would start a process for each dialect."""
    vocabulary = form.tokenizer.grammars.vocabulary
    return new_matcher(vocabulary, turn.grammar_spec.write(vocabulary))


def byte_format(folder, dialect, template, more_tokens=()):
    """Returns a chat format with no model. Its vocabulary is the bytes, the dialect's tokens and `more_tokens`."""
    _, _, (special, plain), end = EVERY_MODEL[dialect]
    tokenizer = _byte_tokenizer()
    tokenizer.add_tokens([AddedToken(each, special=each in special, normalized=False) for each in special + plain])
    tokenizer.add_tokens(list(more_tokens))
    tokenizer.eos_token, tokenizer.chat_template = end, template
    tokenizer.save_pretrained(folder)
    return ChatFormat(Tokenizer(folder, len(tokenizer), set(), False))


def save_chat_model(folder, dialect, granite, context=4096, **overrides):
    family, template, (special, plain), end = EVERY_MODEL[dialect]
    is_borrowed = dialect in BORROWED_MODELS
    tokenizer = _byte_tokenizer() if is_borrowed else AutoTokenizer.from_pretrained(granite)
    tokenizer.add_tokens([AddedToken(each, special=each in special, normalized=False) for each in special + plain])
    tokenizer.eos_token = end
    if template:
        tokenizer.chat_template = published(template)
    elif is_borrowed:
        tokenizer.chat_template = (
            _KIMI_TEMPLATE if dialect == "kimi" else _built_in_template(folder, tokenizer, "deepseek_v4")
        )
    tokenizer.save_pretrained(folder)
    size = len(tokenizer) if is_borrowed else 49200
    return save_tiny(folder, family, vocab_size=size, hidden_size=64, max_position_embeddings=context, **overrides)


def _byte_tokenizer():
    """Returns a tokenizer of single bytes, which loads far quicker than Granite's."""
    return GPT2Tokenizer({byte: id_ for id_, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])


def _built_in_template(folder, tokenizer, model_type):
    """Returns the template that Stoker supplies for a checkpoint of this type that has none."""
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return Tokenizer(folder, len(tokenizer), set(), False).chat_template
