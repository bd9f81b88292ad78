"""Kimi K2.5, which is K2 with a vision tower. The tower is not loaded."""

import re

from stoker.checkpoint.config import Config
from stoker.models import deepseek_v3
from stoker.models.deepseek_v3 import build

__all__ = ["build", "rename"]


def rename(name: str, config: Config) -> list[str]:
    """Strips the language model's prefix. transformers also saves this family's layers as `blocks`."""
    text = re.sub(r"^(model\.)?language_model\.", r"\1", name)
    return deepseek_v3.rename(re.sub(r"^model\.blocks\.", "model.layers.", text), config)
