"""Qwen3 MoE: queries and keys are normalised head by head."""

from stoker.checkpoint.config import Config
from stoker.checkpoint.gguf.family import GgufFamily
from stoker.checkpoint.weights import Weights
from stoker.layers.attention import Attention
from stoker.layers.decoder import Decoder, require
from stoker.layers.moe import Moe, separate_experts
from stoker.layers.pre_norm import pre_norm_decoder

GGUF = GgufFamily(
    "qwen3moe",
    fields=lambda metadata: {
        "num_experts": metadata.size("expert_count"),
        "moe_intermediate_size": metadata.size("expert_feed_forward_length"),
        "norm_topk_prob": True,  # the file has no key for it: the architecture decides
    },
)


def build(config: Config, weights: Weights) -> Decoder:
    require(config, decoder_sparse_step=1, mlp_only_layers=None, sliding_window=None)
    shape = config.num_experts, config.hidden_size, config.moe_intermediate_size

    def blocks(layer: str, index: int) -> tuple[Attention, Moe]:
        experts = separate_experts(f"{layer}.mlp.experts", *shape)
        return (
            Attention(weights, f"{layer}.self_attn", config, qk_norm="head"),
            Moe(weights, f"{layer}.mlp.gate", experts, config.num_experts_per_tok, config.norm_topk_prob),
        )

    return pre_norm_decoder(weights, config, blocks)
