"""Qwen3.8-Flash-Next's multimodal checkpoints. The vision tower is in `vision/qwen.py`."""

from stoker.models.qwen4_exp_text import build, build_mtp, rename

__all__ = ["build", "build_mtp", "rename"]
