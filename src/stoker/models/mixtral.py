"""Mixtral."""

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Weights
from stoker.layers.attention import Attention
from stoker.layers.decoder import Decoder
from stoker.layers.moe import Moe, separate_experts


def build(config: Config, weights: Weights) -> Decoder:
    shape = config.num_local_experts, config.hidden_size, config.intermediate_size

    def blocks(layer: str) -> tuple[Attention, Moe]:
        experts = separate_experts(f"{layer}.block_sparse_moe.experts", *shape, names=("w1", "w3", "w2"))
        return (
            Attention(weights, f"{layer}.self_attn", config),
            Moe(weights, f"{layer}.block_sparse_moe.gate", experts, config.num_experts_per_tok, renormalise=True),
        )

    return Decoder(weights, config, blocks)
