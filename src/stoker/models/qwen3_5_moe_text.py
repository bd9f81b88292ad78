"""Qwen3.5 saved without its vision tower."""

from stoker.models.qwen3_5_moe import build

__all__ = ["build"]
