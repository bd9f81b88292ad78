"""GLM-4.7-Flash: DeepSeek-V3's layers, with a config that lists the dense ones."""

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Weights
from stoker.layers.decoder import Decoder, layer_kinds
from stoker.layers.latent_attention import LatentAttention
from stoker.models.deepseek_v3 import build_biased, build_mtp, rename

__all__ = ["build", "build_mtp", "rename"]


def build(config: Config, weights: Weights) -> Decoder:
    kinds = layer_kinds(config, "dense", "sparse", key="mlp_layer_types")
    dense = [index for index, kind in enumerate(kinds) if kind == "dense"]
    return build_biased(config, weights, lambda module: LatentAttention(weights, module, config), dense)
