"""Mixtral."""

from stoker.checkpoint.config import Config
from stoker.checkpoint.gguf.family import DOWN, GATE, UP, GgufFamily, pairs_to_halves
from stoker.checkpoint.weights import Weights
from stoker.layers.attention import Attention
from stoker.layers.decoder import Decoder
from stoker.layers.moe import Moe, separate_experts
from stoker.layers.pre_norm import pre_norm_decoder

GGUF = GgufFamily(
    "llama",
    fields=lambda metadata: {
        "num_local_experts": metadata.size("expert_count"),
        "intermediate_size": metadata.size("feed_forward_length"),
    },
    tensors={
        "block_sparse_moe.gate": "ffn_gate_inp",
        "block_sparse_moe.experts.w1": GATE,
        "block_sparse_moe.experts.w3": UP,
        "block_sparse_moe.experts.w2": DOWN,
    },
    row_orders={"attn_q": pairs_to_halves, "attn_k": pairs_to_halves},
)


def build(config: Config, weights: Weights) -> Decoder:
    shape = config.num_local_experts, config.hidden_size, config.intermediate_size

    def blocks(layer: str, index: int) -> tuple[Attention, Moe]:
        experts = separate_experts(f"{layer}.block_sparse_moe.experts", *shape, names=("w1", "w3", "w2"))
        return (
            Attention(weights, f"{layer}.self_attn", config, window=config.sliding_window),
            Moe(weights, f"{layer}.block_sparse_moe.gate", experts, config.num_experts_per_tok, renormalise=True),
        )

    return pre_norm_decoder(weights, config, blocks)
