"""Gemma 4 beside its vision tower, which we leave out."""

from stoker.models.gemma4_text import build

__all__ = ["build"]
