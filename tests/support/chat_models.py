"""Tiny models with each dialect's published template, over Granite's vocabulary with that dialect's tokens added."""

from importlib.metadata import distribution

from tokenizers import AddedToken
from transformers import AutoTokenizer

from tests.support.checkpoints import save_tiny

_QWEN = ["<|im_start|>", "<|im_end|>"], ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_HARMONY = [f"<|{name}|>" for name in ("start", "end", "message", "channel", "constrain", "call", "return")], []
MODELS = {  # the family, the template's name in trl, the special and the plain added tokens, and the end token
    "granite": ("granitemoe", None, ([], []), "<|end_of_text|>"),
    "qwen-json": ("qwen3_moe", "qwen3", _QWEN, "<|im_end|>"),
    "qwen-xml": ("qwen3_5_moe_text", "qwen3_6", _QWEN, "<|im_end|>"),
    "gpt-oss": ("gpt_oss", "gptoss", _HARMONY, "<|return|>"),
}
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
    "additionalProperties": False,
}
ARGUMENTS = {"city": "Łódź", "days": 2}
_JSON = '{"city": "Łódź", "days": 2}'
THOUGHT = "I need the forecast."
CALLS = {  # how each asks for the weather, after its generation prompt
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
}
ANSWERS = {  # and how each says TEXT
    "granite": "{}",
    "qwen-json": "<think>\nEasy.\n</think>\n\n{}",
    "qwen-xml": "Easy.\n</think>\n\n{}",
    "gpt-oss": "<|channel|>analysis<|message|>Easy.<|end|><|start|>assistant<|channel|>final<|message|>{}",
}


def save_chat_model(folder, dialect, granite, context=4096):
    family, template, (special, plain), end = MODELS[dialect]
    tokenizer = AutoTokenizer.from_pretrained(granite)
    tokenizer.add_tokens([AddedToken(each, special=each in special, normalized=False) for each in special + plain])
    tokenizer.eos_token = end
    if template:
        tokenizer.chat_template = distribution("trl").locate_file(f"trl/chat_templates/{template}.jinja").read_text()
    tokenizer.save_pretrained(folder)
    return save_tiny(folder, family, vocab_size=49200, hidden_size=64, max_position_embeddings=context)
