"""DeepSeek-V4's GGUF files. They rename the published tensors, but change none of them."""

from typing import Any

from stoker.checkpoint.gguf.family import DOWN, GATE, UP, GgufFamily
from stoker.checkpoint.gguf.file import GgufFile
from stoker.checkpoint.gguf.metadata import Metadata
from stoker.checkpoint.gguf.rope import implied_yarn

_SQRT_SOFTPLUS = 4  # an expert_gating_func that the gguf package does not have yet
_RATIOS = {0, 4, 128}
_MIXES = {"model.hc_head": "output_hc", "hc_attn": "hc_attn", "hc_ffn": "hc_ffn"}
_MIX_PARTS = {"fn": "fn", "base": "base.weight", "scale": "scale.weight"}
_COMPRESSORS = {"attn.compressor": "attn_compressor", "attn.indexer.compressor": "indexer_compressor"}
_COMPRESSOR_PARTS = {"wkv": "kv", "wgate": "gate", "norm": "norm", "ape": "ape.weight"}


def _fields(metadata: Metadata) -> dict[str, Any]:
    metadata.require("expert_gating_func", _SQRT_SOFTPLUS)
    metadata.require("expert_weights_norm", True)
    metadata.require("expert_shared_count", 1)
    return {
        "rope_theta": metadata.number("rope.freq_base"),
        "compress_rope_theta": metadata.number("attention.compress_rope_freq_base"),
        "qk_rope_head_dim": metadata.size("rope.dimension_count"),
        "q_lora_rank": metadata.size("attention.q_lora_rank"),
        "o_groups": metadata.size("attention.output_group_count"),
        "o_lora_rank": metadata.size("attention.output_lora_rank"),
        "sliding_window": metadata.size("attention.sliding_window"),
        "index_n_heads": metadata.size("attention.indexer.head_count"),
        "index_head_dim": metadata.size("attention.indexer.key_length"),
        "index_topk": metadata.size("attention.indexer.top_k"),
        "hc_mult": metadata.size("hyper_connection.count"),
        "hc_sinkhorn_iters": metadata.size("hyper_connection.sinkhorn_iterations"),
        "hc_eps": metadata.number("hyper_connection.epsilon"),
        "num_hash_layers": metadata.get(f"{metadata.architecture}.hash_layer_count", int),
        "n_routed_experts": metadata.size("expert_count"),
        "moe_intermediate_size": metadata.size("expert_feed_forward_length"),
        "routed_scaling_factor": metadata.number("expert_weights_scale"),
    }


def _layer_fields(file: GgufFile) -> dict[str, Any]:
    """Returns the per-layer fields, and the true number of layers.

    Some files set nextn_predict_layers although they have no MTP block. Their last block is an ordinary layer.
    """
    metadata, layers = file.metadata, file.metadata.layers
    while f"blk.{layers}.attn_norm.weight" in file.tensors and not file.has_kind("nextn.eh_proj.weight"):
        layers += 1
    layers = min(layers, metadata.size("block_count"))
    ratios = metadata.listed("attention.compress_ratios", int, layers)
    if others := set(ratios) - _RATIOS:
        raise metadata.invalid(f"attention.compress_ratios has {min(others)}, and we have {sorted(_RATIOS)}")
    limits = set(metadata.listed("swiglu_clamp_exp", float, layers))
    if f"{metadata.architecture}.swiglu_clamp_shexp" in metadata.values:
        limits.update(metadata.listed("swiglu_clamp_shexp", float, layers))
    if len(limits) > 1 or not min(limits) > 0:
        raise metadata.invalid("swiglu_clamp_exp and swiglu_clamp_shexp must be one positive limit for all layers")
    return {"num_hidden_layers": layers, "compress_ratios": ratios, "swiglu_limit": limits.pop()}


GGUF = GgufFamily(
    "deepseek4",
    fields=_fields,
    tensor_fields=_layer_fields,
    tensors={
        **{f"{mix}_{part}": f"{stem}_{end}" for mix, stem in _MIXES.items() for part, end in _MIX_PARTS.items()},
        **{
            f"{module}.{part}": f"{stem}_{end}"
            for module, stem in _COMPRESSORS.items()
            for part, end in _COMPRESSOR_PARTS.items()
        },
        "attn_norm": "attn_norm",
        "attn.wq_a": "attn_q_a",
        "attn.q_norm": "attn_q_a_norm",
        "attn.wq_b": "attn_q_b",
        "attn.wkv": "attn_kv",
        "attn.kv_norm": "attn_kv_a_norm",
        "attn.attn_sink": "attn_sinks.weight",
        "attn.wo_a": "attn_output_a",
        "attn.wo_b": "attn_output_b",
        "attn.indexer.wq_b": "indexer.attn_q_b",
        "attn.indexer.weights_proj": "indexer.proj",
        "ffn_norm": "ffn_norm",
        "ffn.gate": "ffn_gate_inp",
        "ffn.gate.bias": "exp_probs_b.bias",
        "ffn.gate.tid2eid": "ffn_gate_tid2eid.weight",
        "ffn.experts.w1": GATE,
        "ffn.experts.w3": UP,
        "ffn.experts.w2": DOWN,
        "ffn.shared_experts.w1": "ffn_gate_shexp",
        "ffn.shared_experts.w3": "ffn_up_shexp",
        "ffn.shared_experts.w2": "ffn_down_shexp",
    },
    partial_rope=True,
    implied_keys=lambda metadata: implied_yarn(metadata) | {"rope.freq_base": 1e4},
    spare=[".exp_probs_b_vl.bias"],  # the router's bias for image tokens
)
