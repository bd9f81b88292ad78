"""Granite MoE: fixed multipliers all along the residual stream, and a layer's experts stacked in two tensors."""

from stoker.checkpoint.config import Config
from stoker.checkpoint.gguf.family import DOWN, GATE_UP, GgufFamily, pairs_to_halves
from stoker.checkpoint.weights import Weights
from stoker.layers.attention import Attention
from stoker.layers.decoder import Decoder, Scales
from stoker.layers.moe import Moe, stacked_experts
from stoker.layers.pre_norm import pre_norm_decoder

GGUF = GgufFamily(
    "granitemoe",
    fields=lambda metadata: {
        "num_local_experts": metadata.size("expert_count"),
        "intermediate_size": metadata.size("feed_forward_length"),
        "attention_multiplier": metadata.number("attention.scale"),
        "embedding_multiplier": metadata.number("embedding_scale"),
        "residual_multiplier": metadata.number("residual_scale"),
        "logits_scaling": metadata.number("logit_scale"),
    },
    tensors={
        "block_sparse_moe.router.layer": "ffn_gate_inp",
        "block_sparse_moe.input_linear": GATE_UP,
        "block_sparse_moe.output_linear": DOWN,
    },
    row_orders={"attn_q": pairs_to_halves, "attn_k": pairs_to_halves},
)


def build(config: Config, weights: Weights) -> Decoder:
    shape = config.num_local_experts, config.hidden_size, config.intermediate_size

    def blocks(layer: str, index: int) -> tuple[Attention, Moe]:
        module = f"{layer}.block_sparse_moe"
        experts = stacked_experts(f"{module}.input_linear", f"{module}.output_linear", *shape)
        return (
            Attention(weights, f"{layer}.self_attn", config, scale=config.attention_multiplier),
            # A softmax over the top logits equals the renormalised top of a softmax over all.
            Moe(weights, f"{module}.router.layer", experts, config.num_experts_per_tok, renormalise=True),
        )

    scales = Scales(config.embedding_multiplier, config.residual_multiplier, 1 / config.logits_scaling)
    return pre_norm_decoder(weights, config, blocks, scales)
