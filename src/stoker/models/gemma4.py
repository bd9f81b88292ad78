"""Gemma 4's multimodal checkpoints. The vision tower is in `vision/gemma4.py`."""

from stoker.models.gemma4_text import build

__all__ = ["build"]
