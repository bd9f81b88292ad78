"""Qwen3-Next: mostly Gated DeltaNet, gated attention in the other layers, a shared expert, and norms of 1 + w."""

from typing import Any

from stoker.checkpoint.config import Config
from stoker.checkpoint.gguf.family import GgufFamily, layer_types
from stoker.checkpoint.gguf.metadata import Metadata
from stoker.checkpoint.weights import Weights
from stoker.layers.attention import Attention
from stoker.layers.decoder import Decoder, Mixer, layer_kinds, require
from stoker.layers.delta_net import DeltaNet
from stoker.layers.mlp import Mlp
from stoker.layers.moe import Moe, separate_experts, stacked_experts
from stoker.layers.mtp import MTP_LAYER, MtpHead
from stoker.layers.pre_norm import pre_norm_decoder, pre_norm_head

_SHIFTED_NORMS = ["attn_norm", "post_attention_norm", "attn_q_norm", "attn_k_norm", "output_norm"]
_SHIFTED_NORMS += ["nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"]


def delta_net_fields(metadata: Metadata) -> dict[str, Any]:
    """GGUF describes a DeltaNet in the keys that it has for Mamba."""
    value_heads = metadata.size("ssm.time_step_rank")
    kinds = layer_types(metadata, "linear_attention", "attention.recurrent_layers", "full_attention_interval", 4)
    return {
        "layer_types": kinds,
        "linear_num_key_heads": metadata.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": metadata.size("ssm.state_size"),
        "linear_value_head_dim": metadata.size("ssm.inner_size") // value_heads,
        "linear_conv_kernel_dim": metadata.size("ssm.conv_kernel"),
    }


def _gguf_fields(metadata: Metadata) -> dict[str, Any]:
    return delta_net_fields(metadata) | {
        "num_experts": metadata.size("expert_count"),
        "moe_intermediate_size": metadata.size("expert_feed_forward_length"),
        "shared_expert_intermediate_size": metadata.size("expert_shared_feed_forward_length"),
        "norm_topk_prob": True,  # the file has no key for it: the architecture decides
    }


GGUF = GgufFamily(
    "qwen3next",
    fields=_gguf_fields,
    tensors={
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkvz": "ssm_in",  # only in early files
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_ba": "ssm_ba",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
        "mlp.shared_expert.up_proj": "ffn_up_shexp",
        "mlp.shared_expert.down_proj": "ffn_down_shexp",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    },
    conversions=dict.fromkeys(_SHIFTED_NORMS, lambda stored: stored - 1) | {"ssm_a": lambda stored: (-stored).log()},
    partial_rope=True,
)


def build(config: Config, weights: Weights) -> Decoder:
    require(config, decoder_sparse_step=1)
    return build_hybrid(config, weights, "model", renormalise=config.norm_topk_prob, may_be_fused=True)


def build_hybrid(config: Config, weights: Weights, root: str, *, renormalise: bool, may_be_fused: bool) -> Decoder:
    """Builds the decoder that Qwen3-Next shares with Qwen3.5."""
    require(config, mlp_only_layers=None)
    kinds = layer_kinds(config, "linear_attention", "full_attention")

    def mixer(layer: str, index: int) -> Mixer:
        if kinds[index] == "linear_attention":
            return DeltaNet(weights, f"{layer}.linear_attn", config, may_be_fused=may_be_fused)
        return Attention(weights, f"{layer}.self_attn", config, qk_norm="head", norm_offset=1, gated=True)

    def blocks(layer: str, index: int) -> tuple[Mixer, Moe | Mlp]:
        return mixer(layer, index), _feed_forward(weights, f"{layer}.mlp", config, renormalise)

    return pre_norm_decoder(weights, config, blocks, root=root, norm_offset=1)


def build_mtp(config: Config, weights: Weights, model: Decoder) -> MtpHead:
    return build_hybrid_mtp(config, weights, model, renormalise=config.norm_topk_prob)


def build_hybrid_mtp(config: Config, weights: Weights, model: Decoder, *, renormalise: bool) -> MtpHead:
    module = f"{MTP_LAYER}.self_attn"
    attention = Attention(weights, module, config, qk_norm="head", norm_offset=1, gated=True, drafts=True)
    mlp = _feed_forward(weights, f"{MTP_LAYER}.mlp", config, renormalise)
    return pre_norm_head(model, weights, config, attention, mlp, norm_offset=1)


def _feed_forward(weights: Weights, mlp: str, config: Config, renormalise: bool) -> Moe | Mlp:
    if config.model_type == "qwen3_5_text":
        return Mlp(weights, mlp, config.hidden_size, config.intermediate_size)
    return moe_with_shared(weights, mlp, config, renormalise)


def moe_with_shared(weights: Weights, mlp: str, config: Config, renormalise: bool) -> Moe:
    shape = config.num_experts, config.hidden_size, config.moe_intermediate_size
    if weights.source.has(f"{mlp}.experts.gate_up_proj"):
        experts = stacked_experts(f"{mlp}.experts.gate_up_proj", f"{mlp}.experts.down_proj", *shape)
    else:
        experts = separate_experts(f"{mlp}.experts", *shape)
    shared = Mlp(weights, f"{mlp}.shared_expert", config.hidden_size, config.shared_expert_intermediate_size)
    gate, top_k = f"{mlp}.shared_expert_gate", config.num_experts_per_tok
    return Moe(weights, f"{mlp}.gate", experts, top_k, renormalise, shared=shared, shared_gate=gate)
