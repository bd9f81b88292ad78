"""Kimi K2.5: K2 beside a vision tower, which we leave out."""

import re

from stoker.checkpoint.config import Config
from stoker.models import deepseek_v3
from stoker.models.deepseek_v3 import build

__all__ = ["build", "rename"]


def rename(name: str, config: Config) -> list[str]:
    """transformers saves its layers as blocks."""
    text = re.sub(r"^(model\.)?language_model\.", r"\1", name)
    return deepseek_v3.rename(re.sub(r"^model\.blocks\.", "model.layers.", text), config)
