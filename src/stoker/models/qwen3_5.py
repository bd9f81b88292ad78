"""Dense Qwen3.5 and Qwen3.6, which have one MLP in place of each layer's experts."""

from stoker.models.qwen3_5_moe import build, build_mtp

__all__ = ["build", "build_mtp"]
