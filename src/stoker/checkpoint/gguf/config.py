"""Translates a GGUF file's metadata into a transformers config."""

from dataclasses import replace
from typing import Any

from stoker.checkpoint.config import Config, parse_config
from stoker.checkpoint.gguf.family import DOWN, GgufFamily
from stoker.checkpoint.gguf.file import GgufFile
from stoker.checkpoint.gguf.rope import rope_base, rope_scaling

# The values that saved context of version 1 was computed with, where a file lacked these keys. Never change an entry.
_FIRST_DEFAULTS = {"expert_group_count": 1, "expert_group_used_count": 1, "rope.freq_base": 1e4}


def with_implied_keys(file: GgufFile, family: GgufFamily) -> tuple[GgufFile, dict[str, Any]]:
    """Adds the keys that the file lacks and its family can supply.

    Also returns those that differ from `_FIRST_DEFAULTS`, since they belong in the fingerprint of saved context.
    """
    added = {key: value for key, value in family.implied_keys(file.metadata).items() if not file.metadata.has(key)}
    corrected = {key: value for key, value in added.items() if value != _FIRST_DEFAULTS.get(key)}
    return replace(file, metadata=file.metadata.with_keys(added)), corrected


def gguf_config(file: GgufFile, model_type: str, family: GgufFamily) -> Config:
    metadata = file.metadata
    if not family.is_dense:
        _check_expert_count(file)
    _check_layer_count(file)
    hidden, heads = metadata.size("embedding_length"), metadata.size("attention.head_count")
    own = family.fields(metadata) | family.tensor_fields(file)
    head_dim = metadata.size("attention.key_length", hidden // heads)
    if family.is_dense:
        own["intermediate_size"] = metadata.size("feed_forward_length")
    else:
        own["num_experts_per_tok"] = metadata.size("expert_used_count")
    if "num_key_value_heads" not in own:
        own["num_key_value_heads"] = metadata.size("attention.head_count_kv", heads)
    if "rope_parameters" not in own:
        scaling = rope_scaling(metadata, family.yarn_truncates)
        own["rope_parameters"] = rope_base(metadata, head_dim, family.partial_rope) | scaling
    fields = {
        "model_type": model_type,
        "vocab_size": metadata.size("vocab_size", len(metadata.array("tokenizer.ggml.tokens", str, [])) or None),
        "hidden_size": hidden,
        "num_hidden_layers": metadata.layers,
        "num_attention_heads": heads,
        "head_dim": head_dim,
        "max_position_embeddings": metadata.size("context_length"),
        "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
        "attention_bias": file.has_kind("attn_q.bias") or file.has_kind("attn_qkv.bias"),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        # The tokenizer reads these ids itself. If they were left out, transformers would use the family's defaults.
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    return parse_config(metadata.path, fields | own)


def _check_expert_count(file: GgufFile) -> None:
    """Checks expert_count early: a model lists all its experts before it asks for one, so a huge count would hang."""
    count = file.metadata.size("expert_count")
    stack = next((tensor for name, tensor in file.tensors.items() if name.endswith(f".{DOWN}.weight")), None)
    if stack is None:
        raise file.metadata.invalid(f"it has no {DOWN} tensors; early files that keep each expert apart are not read")
    if stack.shape[0] != count:
        raise file.metadata.invalid(f"{stack.name} holds {stack.shape[0]} experts, but expert_count is {count}")


def _check_layer_count(file: GgufFile) -> None:
    """Checks block_count early: a config lists the type of every layer, so a huge count would hang."""
    blocks = {name.split(".")[1] for name in file.tensors if name.startswith("blk.")}
    for index in range(file.metadata.layers):
        if str(index) not in blocks:
            if not index and file.has_kind("nextn.eh_proj.weight"):
                raise file.metadata.invalid("it holds only an MTP head, which is for another file's --draft-model")
            raise file.metadata.invalid(f"it has no tensor blk.{index}.*, which its block_count needs")
