"""A tiny model that chats and calls tools, for `random_weights`. It needs no download: a token is a byte."""

from pathlib import Path
from typing import Any

from tokenizers import pre_tokenizers
from transformers import AutoConfig, GPT2Tokenizer

from stoker.vision.qwen import QwenTower

FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_5_moe": {  # KV pages, recurrent state, an MTP head and a vision tower
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 16,
        "num_experts": 8,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 96,
    },
    "gpt_oss": {"num_local_experts": 8, "intermediate_size": 128, "sliding_window": 40},  # KV pages and sliding windows
}
_COMMON = {
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts_per_tok": 2,
}
_TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 128}
# With the variable `hide_tools`, a tool whose schema is larger than the context can still be called.
_TEMPLATE = (
    "{% if tools and not hide_tools %}"
    "<|im_start|>system\n{{ tools | tojson }}\nCall them inside <tool_call>.<|im_end|>{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content if message.content is string else message.content | map(attribute='text') | join }}"
    "<|im_end|>{% endfor %}"
    "<|im_start|>assistant\n"
)


def has_tower_and_head(family: str) -> bool:
    return family in QwenTower.model_types


def save_model(folder: Path, family: str, context: int) -> Path:
    tokenizer = GPT2Tokenizer({byte: id_ for id_, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>"], special_tokens=True)
    tokenizer.add_tokens([*QwenTower.markers, QwenTower.filler], special_tokens=True)
    tokenizer.eos_token, tokenizer.chat_template = "<|im_end|>", _TEMPLATE
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": 320, "max_position_embeddings": context, "eos_token_id": tokenizer.eos_token_id}
    fields = _COMMON | FAMILIES[family] | sizes
    if has_tower_and_head(family):
        fields = {"text_config": fields, "vision_config": _TOWER}
    AutoConfig.for_model(family, **fields).save_pretrained(folder)
    return folder
