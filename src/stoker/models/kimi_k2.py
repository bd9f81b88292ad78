"""Kimi K2, which is DeepSeek-V3 at other sizes."""

from stoker.models.deepseek_v3 import build, rename

__all__ = ["build", "rename"]
