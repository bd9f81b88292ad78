"""Llama 2 and 3, and the many dense models that are published with their `model_type`, such as SmolLM2."""

from typing import Any

from stoker.checkpoint.config import Config
from stoker.checkpoint.gguf.family import GgufFamily, pairs_to_halves
from stoker.checkpoint.gguf.file import GgufFile
from stoker.checkpoint.gguf.rope import DIVISORS, rope_divisors
from stoker.checkpoint.weights import Weights
from stoker.layers.attention import Attention
from stoker.layers.decoder import Decoder, require
from stoker.layers.mlp import Mlp
from stoker.layers.pre_norm import pre_norm_decoder


def _tensor_fields(file: GgufFile) -> dict[str, Any]:
    """A file has no keys for the RoPE scaling of Llama 3.1 and later. It has a divisor for each frequency instead."""
    if DIVISORS not in file.tensors:
        return {}
    metadata = file.metadata
    head_dim = metadata.size("embedding_length") // metadata.size("attention.head_count")
    divisors = rope_divisors(file, metadata.size("attention.key_length", head_dim) // 2)
    return {} if divisors is None else {"rope_divisors": divisors.tolist()}


GGUF = GgufFamily(
    "llama",
    is_dense=True,
    tensor_fields=_tensor_fields,
    row_orders={"attn_q": pairs_to_halves, "attn_k": pairs_to_halves},
    spare=[DIVISORS],
    implied_keys=lambda metadata: {"rope.freq_base": 1e4},  # Llama 2's config has no base, and so its files have none
)


def build(config: Config, weights: Weights) -> Decoder:
    require(config, mlp_bias=None, rope_interleaved=None)

    def blocks(layer: str, index: int) -> tuple[Attention, Mlp]:
        return (
            Attention(weights, f"{layer}.self_attn", config),
            Mlp(weights, f"{layer}.mlp", config.hidden_size, config.intermediate_size),
        )

    return pre_norm_decoder(weights, config, blocks)
