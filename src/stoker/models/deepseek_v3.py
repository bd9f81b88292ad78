"""DeepSeek-V3 and R1: latent attention, a few dense layers, and then experts chosen by biased sigmoids in groups."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from gguf import ExpertGatingFuncType

from stoker.checkpoint.config import Config
from stoker.checkpoint.gguf.deepseek2 import implied_keys
from stoker.checkpoint.gguf.family import GgufFamily
from stoker.checkpoint.gguf.file import GgufFile
from stoker.checkpoint.gguf.metadata import Metadata
from stoker.checkpoint.gguf.rope import rope_base, rope_scaling
from stoker.checkpoint.weights import Weights
from stoker.errors import StokerError
from stoker.kernels.ops import Score
from stoker.layers.attention import Attention
from stoker.layers.decoder import Decoder, Mixer
from stoker.layers.latent_attention import LatentAttention
from stoker.layers.mlp import Mlp
from stoker.layers.moe import Moe, scoring_of, separate_experts, stacked_experts
from stoker.layers.mtp import MTP_LAYER, MtpHead
from stoker.layers.pre_norm import pre_norm_decoder, pre_norm_head

_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.(.+)")
_MTP_MODULES = {
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "shared_head.norm": "mtp.norm",
}

BIASED_TENSORS = {
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.shared_experts.gate_proj": "ffn_gate_shexp",
    "mlp.shared_experts.up_proj": "ffn_up_shexp",
    "mlp.shared_experts.down_proj": "ffn_down_shexp",
}


def biased_fields(file: GgufFile) -> dict[str, Any]:
    """Reads the GGUF keys that DeepSeek-V3 shares with Kimi and GLM.

    GLM-4.7-Flash's files name no gating function, so the routers' biases are what shows that it is the sigmoid.
    """
    metadata = file.metadata
    metadata.require("expert_gating_func", int(ExpertGatingFuncType.SIGMOID))
    if not file.has_kind("exp_probs_b.bias"):
        raise metadata.invalid("its routers have no exp_probs_b, as in DeepSeek-V2, and we have only those of V3")
    return {
        "intermediate_size": metadata.size("feed_forward_length"),
        "first_k_dense_replace": metadata.setting("leading_dense_block_count", 0),
        "n_routed_experts": metadata.size("expert_count"),
        "n_shared_experts": metadata.setting("expert_shared_count", 0),
        "moe_intermediate_size": metadata.size("expert_feed_forward_length"),
        "n_group": metadata.get(f"{metadata.architecture}.expert_group_count", int),
        "topk_group": metadata.get(f"{metadata.architecture}.expert_group_used_count", int),
        "norm_topk_prob": metadata.setting("expert_weights_norm", False),
        "routed_scaling_factor": metadata.number("expert_weights_scale"),
    }


def _latent_fields(metadata: Metadata) -> dict[str, Any]:
    """Files with attn_k_b describe the latent as one large head, and give a real head's sizes in other keys."""
    metadata.require("attention.temperature_scale", 0.0)
    suffix = "_mla" if metadata.setting("attention.key_length_mla", 0) else ""
    rope_dim, scaling = metadata.size("rope.dimension_count"), rope_scaling(metadata, own_keys=["yarn_log_multiplier"])
    if scaling["rope_type"] == "yarn" and metadata.setting("rope.scaling.yarn_log_multiplier", 0.0):
        # The key holds a tenth of mscale_all_dim, in float32. No key holds mscale, which every published config sets to
        # the same value.
        magnitude = round(10 * metadata.number("rope.scaling.yarn_log_multiplier"), 6)
        scaling |= {"mscale": magnitude, "mscale_all_dim": magnitude}
    return {
        "num_key_value_heads": metadata.size("attention.head_count"),
        "head_dim": rope_dim,
        "q_lora_rank": metadata.setting("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": metadata.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": metadata.size(f"attention.key_length{suffix}") - rope_dim,
        "v_head_dim": metadata.size(f"attention.value_length{suffix}"),
        "rope_parameters": rope_base(metadata, rope_dim) | scaling,
    }


GGUF = GgufFamily(
    "deepseek2",  # also Kimi and GLM-4.7-Flash
    fields=_latent_fields,
    tensor_fields=biased_fields,
    implied_keys=implied_keys,
    tensors={
        **BIASED_TENSORS,
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": "attn_kv_b",  # only in early files
        "self_attn.k_b_proj": "attn_k_b",
        "self_attn.v_b_proj": "attn_v_b",
    },
)


def rename(name: str, config: Config) -> list[str]:
    """Gives an MTP head's names to the layer that is numbered after the model's own, and drops any further head."""
    layer, drafts = _LAYER.match(name), getattr(config, "num_nextn_predict_layers", 0) or 0
    if not layer or not 0 <= (depth := int(layer[1]) - config.num_hidden_layers) < drafts:
        return [name]
    module, _, key = layer[2].rpartition(".")
    return [] if depth else [f"{_MTP_MODULES[module]}.{key}" if module in _MTP_MODULES else f"{MTP_LAYER}.{layer[2]}"]


def build(config: Config, weights: Weights) -> Decoder:
    return build_biased(config, weights, lambda module: LatentAttention(weights, module, config), first_dense(config))


def build_mtp(config: Config, weights: Weights, model: Decoder) -> MtpHead:
    return build_biased_mtp(config, weights, model, LatentAttention(weights, f"{MTP_LAYER}.self_attn", config))


def first_dense(config: Config) -> range:
    return range(config.first_k_dense_replace or 0)


def build_biased(config: Config, weights: Weights, attention: Callable[[str], Mixer], dense: Sequence[int]) -> Decoder:
    """Builds the decoder that DeepSeek-V3 shares with Kimi and GLM. `dense` lists the layers without experts."""
    for key, only in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"), ("moe_layer_freq", 1)):
        if getattr(config, key, only) != only:
            raise StokerError(f"The config sets {key} to {getattr(config, key)!r}; we can run only {only!r} there.")

    def blocks(layer: str, index: int) -> tuple[Mixer, Moe | Mlp]:
        mixer, mlp = attention(f"{layer}.self_attn"), f"{layer}.mlp"
        if index in dense:
            return mixer, Mlp(weights, mlp, config.hidden_size, config.intermediate_size)
        return mixer, _moe(config, weights, mlp)

    return pre_norm_decoder(weights, config, blocks)


def build_biased_mtp(
    config: Config, weights: Weights, model: Decoder, attention: Attention | LatentAttention
) -> MtpHead:
    return pre_norm_head(model, weights, config, attention, _moe(config, weights, f"{MTP_LAYER}.mlp"))


def _moe(config: Config, weights: Weights, mlp: str) -> Moe:
    hidden, count, width = config.hidden_size, config.n_routed_experts, config.moe_intermediate_size
    if weights.source.has(f"{mlp}.experts.0.gate_proj"):
        experts = separate_experts(f"{mlp}.experts", count, hidden, width)
    else:
        experts = stacked_experts(f"{mlp}.experts.gate_up_proj", f"{mlp}.experts.down_proj", count, hidden, width)
    bias = weights.vector(f"{mlp}.gate.e_score_correction_bias", count)
    groups = config.n_group or 1, config.topk_group or 1
    scoring = scoring_of(weights, config, Score.SIGMOID, bool(config.norm_topk_prob), bias, *groups)
    shared_width = width * (config.n_shared_experts or 0)
    shared = Mlp(weights, f"{mlp}.shared_experts", hidden, shared_width) if shared_width else None
    return Moe(weights, f"{mlp}.gate", experts, config.num_experts_per_tok, scoring=scoring, shared=shared)
