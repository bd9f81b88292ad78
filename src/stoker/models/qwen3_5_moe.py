"""Qwen3.5, Qwen3.6 and Ornith: Qwen3-Next's layers with a vision tower, which is in `vision/qwen.py`.

Their RoPE positions have three axes (M-RoPE), for images. For text all three are equal, which gives ordinary RoPE.
"""

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Weights
from stoker.layers.decoder import Decoder
from stoker.layers.mtp import MtpHead
from stoker.models.qwen3_next import build_hybrid, build_hybrid_mtp


def build(config: Config, weights: Weights) -> Decoder:
    root = "model.language_model" if weights.source.has("model.language_model.embed_tokens") else "model"
    return build_hybrid(config, weights, root, renormalise=True, may_be_fused=False)


def build_mtp(config: Config, weights: Weights, model: Decoder) -> MtpHead:
    return build_hybrid_mtp(config, weights, model, renormalise=True)
