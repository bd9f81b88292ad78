"""Qwen3.8-Flash-Next beside its vision tower, which we leave out."""

from stoker.models.qwen4_exp_text import build, rename

__all__ = ["build", "rename"]
