"""Dense Qwen3: Llama's layers, with queries and keys that are normalised head by head."""

from stoker.checkpoint.config import Config
from stoker.checkpoint.gguf.family import GgufFamily
from stoker.checkpoint.weights import Weights
from stoker.layers.attention import Attention
from stoker.layers.decoder import Decoder, require
from stoker.layers.mlp import Mlp
from stoker.layers.pre_norm import pre_norm_decoder

GGUF = GgufFamily("qwen3", is_dense=True)


def build(config: Config, weights: Weights) -> Decoder:
    require(config, sliding_window=None)

    def blocks(layer: str, index: int) -> tuple[Attention, Mlp]:
        return (
            Attention(weights, f"{layer}.self_attn", config, qk_norm="head"),
            Mlp(weights, f"{layer}.mlp", config.hidden_size, config.intermediate_size),
        )

    return pre_norm_decoder(weights, config, blocks)
