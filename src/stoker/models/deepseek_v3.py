"""DeepSeek-V3 and R1: latent attention, a few dense layers, and then experts chosen by biased sigmoids in groups."""

import re
from collections.abc import Callable, Sequence

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Weights
from stoker.errors import StokerError
from stoker.kernels.ops import Score
from stoker.layers.decoder import Decoder, Mixer
from stoker.layers.latent_attention import LatentAttention
from stoker.layers.mlp import Mlp
from stoker.layers.moe import Moe, scoring_of, separate_experts, stacked_experts
from stoker.layers.pre_norm import pre_norm_decoder

_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")


def rename(name: str, config: Config) -> list[str]:
    """The drafting layers are numbered after the model's own."""
    layer, drafts = _LAYER.match(name), getattr(config, "num_nextn_predict_layers", 0) or 0
    return [] if layer and 0 <= int(layer[1]) - config.num_hidden_layers < drafts else [name]


def build(config: Config, weights: Weights) -> Decoder:
    return build_biased(config, weights, lambda module: LatentAttention(weights, module, config), first_dense(config))


def first_dense(config: Config) -> range:
    return range(config.first_k_dense_replace or 0)


def build_biased(config: Config, weights: Weights, attention: Callable[[str], Mixer], dense: Sequence[int]) -> Decoder:
    """What Kimi and GLM share with it. `dense` are the layers without experts."""
    for key, only in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"), ("moe_layer_freq", 1)):
        if getattr(config, key, only) != only:
            raise StokerError(f"The config sets {key} to {getattr(config, key)!r}; we can run only {only!r} there.")
    hidden, count, width = config.hidden_size, config.n_routed_experts, config.moe_intermediate_size

    def moe(mlp: str) -> Moe:
        if weights.source.has(f"{mlp}.experts.0.gate_proj"):
            experts = separate_experts(f"{mlp}.experts", count, hidden, width)
        else:
            experts = stacked_experts(f"{mlp}.experts.gate_up_proj", f"{mlp}.experts.down_proj", count, hidden, width)
        bias = weights.vector(f"{mlp}.gate.e_score_correction_bias", count)
        groups = config.n_group or 1, config.topk_group or 1
        scoring = scoring_of(weights, config, Score.SIGMOID, bool(config.norm_topk_prob), bias, *groups)
        shared_width = width * (config.n_shared_experts or 0)
        shared = Mlp(weights, f"{mlp}.shared_experts", hidden, shared_width) if shared_width else None
        return Moe(weights, f"{mlp}.gate", experts, config.num_experts_per_tok, scoring=scoring, shared=shared)

    def blocks(layer: str, index: int) -> tuple[Mixer, Moe | Mlp]:
        mixer, mlp = attention(f"{layer}.self_attn"), f"{layer}.mlp"
        return mixer, Mlp(weights, mlp, hidden, config.intermediate_size) if index in dense else moe(mlp)

    return pre_norm_decoder(weights, config, blocks)
