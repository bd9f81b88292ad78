"""Qwen3-Next: mostly Gated DeltaNet, gated attention in the other layers, a shared expert, and norms of 1 + w."""

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Weights
from stoker.layers.attention import Attention
from stoker.layers.decoder import Decoder, Mixer, layer_kinds, require
from stoker.layers.delta_net import DeltaNet
from stoker.layers.moe import Moe, SharedExpert, separate_experts, stacked_experts


def build(config: Config, weights: Weights) -> Decoder:
    require(config, decoder_sparse_step=1)
    return build_hybrid(config, weights, "model", renormalise=config.norm_topk_prob, may_be_fused=True)


def build_hybrid(config: Config, weights: Weights, root: str, *, renormalise: bool, may_be_fused: bool) -> Decoder:
    """What Qwen3.5 has kept of it."""
    require(config, mlp_only_layers=None)
    hidden, kinds = config.hidden_size, layer_kinds(config, "linear_attention", "full_attention")
    shape = config.num_experts, hidden, config.moe_intermediate_size

    def mixer(layer: str, index: int) -> Mixer:
        if kinds[index] == "linear_attention":
            return DeltaNet(weights, f"{layer}.linear_attn", config, may_be_fused=may_be_fused)
        return Attention(weights, f"{layer}.self_attn", config, qk_norm="head", norm_offset=1, gated=True)

    def moe(mlp: str) -> Moe:
        if weights.source.has(f"{mlp}.experts.gate_up_proj"):
            experts = stacked_experts(f"{mlp}.experts.gate_up_proj", f"{mlp}.experts.down_proj", *shape)
        else:
            experts = separate_experts(f"{mlp}.experts", *shape)
        width = config.shared_expert_intermediate_size
        shared = SharedExpert(weights, f"{mlp}.shared_expert", f"{mlp}.shared_expert_gate", hidden, width)
        return Moe(weights, f"{mlp}.gate", experts, config.num_experts_per_tok, renormalise, shared=shared)

    return Decoder(
        weights, config, lambda layer, index: (mixer(layer, index), moe(f"{layer}.mlp")), root=root, norm_offset=1
    )
