"""DeepSeek-V4: compressed attention, four residual streams, and first layers that route by the token's id."""

import re
from dataclasses import replace

from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.gguf.deepseek4 import GGUF
from stoker.checkpoint.weights import Weights
from stoker.errors import StokerError
from stoker.formats import Activation
from stoker.kernels.ops import Score
from stoker.layers.compressed_attention import CompressedAttention
from stoker.layers.decoder import Decoder, layer_kinds, require
from stoker.layers.hyper_connections import BlendedMix, HyperConnectionLayer
from stoker.layers.mlp import Mlp
from stoker.layers.moe import Moe, scoring_of, separate_experts

__all__ = ["GGUF", "build", "rename"]

_PROJECTIONS = "w1", "w3", "w2"
_SCORES = {"sqrtsoftplus": Score.SQRT_SOFTPLUS, "sigmoid": Score.SIGMOID}
_SPARSE = "compressed_sparse_attention"
# These map the published tensor names, and those that transformers saves, to the names that `build` uses.
_RENAMES = (
    (r"^(?=layers\.|norm\.|hc_head_)", "model."),
    (r"^embed\.", "model.embed_tokens."),
    (r"^head\.", "lm_head."),
    (r"\.hc_head\.hc_", ".hc_head_"),
    (r"\.attn\.norm\.", ".attn.kv_norm."),
    (r"_fn$", "_fn.weight"),
)


def rename(name: str, config: Config) -> list[str]:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return [name]


def build(config: Config, weights: Weights) -> Decoder:
    require(config, hidden_act="silu", mlp_bias=None, n_shared_experts=1)
    if config.scoring_func not in _SCORES:
        require(config, scoring_func="sqrtsoftplus")
    kinds = layer_kinds(config, "sliding_attention", _SPARSE, "heavily_compressed_attention")
    routers = layer_kinds(config, "hash_moe", "moe", key="mlp_layer_types")
    hidden, count, width = config.hidden_size, config.n_routed_experts, config.moe_intermediate_size
    activation = Activation(config.swiglu_limit)

    def moe(module: str, by_token: bool) -> Moe:
        bias = None if by_token else weights.vector(f"{module}.gate.bias", count)
        scoring = scoring_of(weights, config, _SCORES[config.scoring_func], True, bias)
        if by_token:
            scoring = replace(scoring, by_token=_token_routes(weights, f"{module}.gate.tid2eid", config))
        experts = separate_experts(f"{module}.experts", count, hidden, width, _PROJECTIONS)
        shared = Mlp(weights, f"{module}.shared_experts", hidden, width, activation, _PROJECTIONS)
        top_k = config.num_experts_per_tok
        return Moe(weights, f"{module}.gate", experts, top_k, scoring=scoring, shared=shared, activation=activation)

    def layer(module: str, index: int) -> HyperConnectionLayer:
        tokens_per_entry = config.compress_rates.get(kinds[index], 0)
        return HyperConnectionLayer(
            BlendedMix(weights, f"{module}.hc_attn", f"{module}.attn_norm", config),
            CompressedAttention(weights, f"{module}.attn", config, tokens_per_entry, indexed=kinds[index] == _SPARSE),
            BlendedMix(weights, f"{module}.hc_ffn", f"{module}.ffn_norm", config),
            moe(f"{module}.ffn", routers[index] == "hash_moe"),
        )

    last = BlendedMix(weights, "model.hc_head", "model.norm", config, writes_back=False)
    return Decoder(weights, config, layer, lambda kernels, residual: last(kernels, residual)[0], streams=config.hc_mult)


def _token_routes(weights: Weights, name: str, config: Config) -> Tensor:
    table = weights.source.integers(name, config.n_routed_experts, config.vocab_size, config.num_experts_per_tok)
    # A table that is not downloaded yet reads as zeros. The kernels allow a token at most one route to each expert.
    if table.any() and not table.sort().values.diff().all():
        raise StokerError(f"{name} sends a token to one expert twice, which we cannot run.")
    return table.int().to(weights.device.torch)
