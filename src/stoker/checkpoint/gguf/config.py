"""The config that a GGUF file's metadata stands for."""

from typing import Any

from stoker.checkpoint.config import Config, parse_config
from stoker.checkpoint.gguf.family import DOWN, GgufFamily
from stoker.checkpoint.gguf.file import GgufFile
from stoker.checkpoint.gguf.metadata import Metadata

_SCALING_KEYS = (
    "type",
    "factor",
    "original_context_length",
    "finetuned",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "yarn_truncate",
)


def gguf_config(file: GgufFile, model_type: str, family: GgufFamily) -> Config:
    metadata = file.metadata
    _check_expert_count(file)
    _check_layer_count(file)
    hidden, heads = metadata.size("embedding_length"), metadata.size("attention.head_count")
    head_dim = metadata.size("attention.key_length", hidden // heads)
    fields = {
        "model_type": model_type,
        "vocab_size": metadata.size("vocab_size", len(metadata.array("tokenizer.ggml.tokens", str, [])) or None),
        "hidden_size": hidden,
        "num_hidden_layers": metadata.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": metadata.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "num_experts_per_tok": metadata.size("expert_used_count"),
        "max_position_embeddings": metadata.size("context_length"),
        "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(metadata, family, head_dim) | _rope_scaling(metadata, family),
        "attention_bias": any(name.endswith(".attn_q.bias") for name in file.tensors),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        # The tokenizer reads these for itself. Left out, they would be the family's defaults.
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    return parse_config(metadata.path, fields | family.fields(metadata))


def _check_expert_count(file: GgufFile) -> None:
    """A model lists all its experts before it asks for one, which a damaged count would make endless."""
    if not file.metadata.get(f"{file.metadata.architecture}.expert_count", int, 0):
        raise file.metadata.invalid("it has no experts, and Stoker runs only MoE models")
    count = file.metadata.size("expert_count")
    stack = next((tensor for name, tensor in file.tensors.items() if name.endswith(f".{DOWN}.weight")), None)
    if stack is None:
        raise file.metadata.invalid(f"it has no {DOWN} tensors; early files that keep each expert apart are not read")
    if stack.shape[0] != count:
        raise file.metadata.invalid(f"{stack.name} holds {stack.shape[0]} experts, but expert_count is {count}")


def _check_layer_count(file: GgufFile) -> None:
    """Likewise, a config lists the type of every layer."""
    for index in range(file.metadata.layers):
        if (name := f"blk.{index}.attn_norm.weight") not in file.tensors:
            raise file.metadata.invalid(f"it has no tensor {name}, which its block_count needs")


def _rope(metadata: Metadata, family: GgufFamily, head_dim: int) -> dict[str, Any]:
    theta, turned = metadata.number("rope.freq_base", 1e4), metadata.size("rope.dimension_count", head_dim)
    if metadata.number("rope.freq_base_swa", theta) != theta:
        raise metadata.invalid("we cannot follow a rope.freq_base_swa that differs from rope.freq_base")
    if turned % 2 or turned > head_dim or (turned < head_dim and not family.partial_rope):
        raise metadata.invalid(f"rope.dimension_count is {turned}, but a head has {head_dim} dimensions")
    return {"rope_theta": theta} | ({"partial_rotary_factor": turned / head_dim} if family.partial_rope else {})


def _rope_scaling(metadata: Metadata, family: GgufFamily) -> dict[str, Any]:
    prefix = f"{metadata.architecture}.rope.scaling."
    # A factor without a type is linear, and a factor of 0 is how files say that there is none.
    kind, factor = metadata.get(f"{prefix}type", str, "linear"), metadata.get(f"{prefix}factor", float, 0.0)
    if kind == "none" or (kind == "linear" and not factor):
        return {"rope_type": "default"}
    for key in metadata.values:
        if key.startswith(prefix) and key.removeprefix(prefix) not in _SCALING_KEYS:
            raise metadata.invalid(f"we cannot follow {key}")
    if kind not in ("linear", "yarn"):
        raise metadata.invalid(f"it asks for {kind!r} RoPE scaling, and we have linear and yarn")
    scaling = {"rope_type": kind, "factor": metadata.number("rope.scaling.factor")}
    if kind == "linear":
        return scaling
    return scaling | {
        "original_max_position_embeddings": metadata.size(
            "rope.scaling.original_context_length", metadata.size("context_length")
        ),
        "beta_fast": metadata.number("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": metadata.number("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": metadata.get(f"{prefix}yarn_truncate", bool, family.yarn_truncates),
    }
