"""GLM-4.5 to 4.7: DeepSeek-V3's experts, under grouped-query attention that turns half of each head."""

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Weights
from stoker.layers.attention import Attention
from stoker.layers.decoder import Decoder
from stoker.models.deepseek_v3 import build_biased, first_dense, rename

__all__ = ["build", "rename"]


def build(config: Config, weights: Weights) -> Decoder:
    def attention(module: str) -> Attention:
        return Attention(weights, module, config, qk_norm="head" if config.use_qk_norm else None, out_bias=False)

    return build_biased(config, weights, attention, first_dense(config))
