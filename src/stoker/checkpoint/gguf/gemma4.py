"""Gemma 4's GGUF files. Keys that end in _swa describe the sliding-window layers, and the others the full layers."""

from typing import Any

from stoker.checkpoint.gguf.family import DOWN, GATE_UP, GgufFamily, layer_types
from stoker.checkpoint.gguf.file import GgufFile
from stoker.checkpoint.gguf.metadata import Metadata
from stoker.checkpoint.gguf.rope import DIVISORS, rope_divisors, rope_scaling

_PATTERN = "attention.sliding_window_pattern"
_UNROTATED = 1e20  # files divide the frequency of a pair that does not rotate by 1e30


def _fields(metadata: Metadata) -> dict[str, Any]:
    metadata.require("attention.shared_kv_layers", 0)
    metadata.require("embedding_length_per_layer_input", 0)
    kinds = layer_types(metadata, "sliding_attention", _PATTERN, _PATTERN, 6)
    if kinds[-1] != "full_attention":
        raise metadata.invalid(f"by its {_PATTERN} the last layer slides, which no Gemma's does")
    kv_heads = metadata.listed("attention.head_count_kv", int, len(kinds))
    if min(kv_heads) < 1:
        raise metadata.invalid(f"attention.head_count_kv has a layer of {min(kv_heads)}")
    full, sliding = metadata.size("attention.key_length"), metadata.size("attention.key_length_swa")
    metadata.require("rope.dimension_count", full)
    metadata.require("rope.dimension_count_swa", sliding)
    return {
        "layer_types": kinds,
        "head_dim": sliding,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            index: {"head_dim": full if kind == "full_attention" else sliding, "num_key_value_heads": kv_heads[index]}
            for index, kind in enumerate(kinds)
        },
        "sliding_window": metadata.size("attention.sliding_window"),
        "final_logit_softcapping": metadata.setting("final_logit_softcapping", 0.0) or None,
        "hidden_size_per_layer_input": 0,
        "intermediate_size": metadata.size("feed_forward_length"),
        "enable_moe_block": True,
        "num_experts": metadata.size("expert_count"),
        "top_k_experts": metadata.size("expert_used_count"),
        "moe_intermediate_size": metadata.size("expert_feed_forward_length"),
    }


def _tensor_fields(file: GgufFile) -> dict[str, Any]:
    metadata = file.metadata
    if (scaling := rope_scaling(metadata)["rope_type"]) != "default":
        raise metadata.invalid(f"it asks for {scaling!r} RoPE scaling, which we do not have for Gemma")
    full = {"rope_theta": metadata.number("rope.freq_base"), "partial_rotary_factor": _rotated_share(file)}
    last = f"blk.{metadata.layers - 1}"
    return {
        "attention_k_eq_v": not any(f"{last}.{kind}.weight" in file.tensors for kind in ("attn_v", "attn_qkv")),
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", **full},
            "sliding_attention": {"rope_type": "default", "rope_theta": metadata.number("rope.freq_base_swa", 1e4)},
        },
    }


def _rotated_share(file: GgufFile) -> float:
    """Returns the share of a full layer's head that RoPE rotates. No key holds it, so it is read from the divisors."""
    pairs = file.metadata.size("attention.key_length") // 2
    if (divisors := rope_divisors(file, pairs)) is None:  # no size depends on this share
        return 1.0
    rotated = int((divisors == 1).sum())
    if not rotated or not (divisors[rotated:] > _UNROTATED).all():
        raise file.metadata.invalid(f"{DIVISORS} does more than stop the last pairs of a head from rotating")
    return rotated / pairs


GGUF = GgufFamily(
    "gemma4",
    fields=_fields,
    tensor_fields=_tensor_fields,
    tensors={
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm": "post_ffw_norm",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "layer_scalar": "layer_output_scale.weight",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": f"{DOWN}.scale",
        "experts.gate_up_proj": GATE_UP,
        "experts.down_proj": DOWN,
    },
    spare=[DIVISORS],
)
