"""Llama 2 and 3, and the many dense models that are published with their `model_type`, such as SmolLM2."""

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Weights
from stoker.layers.attention import Attention
from stoker.layers.decoder import Decoder, require
from stoker.layers.mlp import Mlp
from stoker.layers.pre_norm import pre_norm_decoder


def build(config: Config, weights: Weights) -> Decoder:
    require(config, mlp_bias=None, rope_interleaved=None)

    def blocks(layer: str, index: int) -> tuple[Attention, Mlp]:
        return (
            Attention(weights, f"{layer}.self_attn", config),
            Mlp(weights, f"{layer}.mlp", config.hidden_size, config.intermediate_size),
        )

    return pre_norm_decoder(weights, config, blocks)
