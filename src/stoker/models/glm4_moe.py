"""GLM-4.5 to 4.7: DeepSeek-V3's experts, with grouped-query attention that applies RoPE to half of each head."""

from functools import partial

from stoker.checkpoint.config import Config
from stoker.checkpoint.gguf.family import GgufFamily
from stoker.checkpoint.weights import Weights
from stoker.layers.attention import Attention
from stoker.layers.decoder import Decoder
from stoker.layers.mtp import MTP_LAYER, MtpHead
from stoker.models.deepseek_v3 import BIASED_TENSORS, biased_fields, build_biased, build_biased_mtp, first_dense, rename

__all__ = ["GGUF", "build", "build_mtp", "rename"]

GGUF = GgufFamily(
    "glm4moe",
    fields=lambda metadata: {},
    tensor_fields=lambda file: biased_fields(file) | {"use_qk_norm": file.has_kind("attn_q_norm.weight")},
    tensors=BIASED_TENSORS | {"post_attention_layernorm": "post_attention_norm"},
    partial_rope=True,
    implied_keys=lambda metadata: {"expert_group_count": 1, "expert_group_used_count": 1},
)


def build(config: Config, weights: Weights) -> Decoder:
    return build_biased(config, weights, partial(_attention, config, weights), first_dense(config))


def build_mtp(config: Config, weights: Weights, model: Decoder) -> MtpHead:
    return build_biased_mtp(config, weights, model, _attention(config, weights, f"{MTP_LAYER}.self_attn", drafts=True))


def _attention(config: Config, weights: Weights, module: str, drafts: bool = False) -> Attention:
    return Attention(
        weights, module, config, qk_norm="head" if config.use_qk_norm else None, out_bias=False, drafts=drafts
    )
