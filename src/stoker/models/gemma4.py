"""Gemma 4's multimodal checkpoints. The vision tower is not loaded."""

from stoker.models.gemma4_text import build

__all__ = ["build"]
