"""Qwen3.5 saved without its vision tower, as it is in GGUF."""

from dataclasses import replace

from stoker.models import qwen3_next
from stoker.models.qwen3_5_moe import build, build_mtp

__all__ = ["GGUF", "build", "build_mtp"]

# In the file, value head i reads key head i % key_heads. The heads run in that order, because restoring the original
# order would move columns of ssm_out between quantised blocks.
GGUF = replace(
    qwen3_next.GGUF,
    architecture="qwen35moe",
    fields=lambda metadata: qwen3_next.GGUF.fields(metadata) | {"linear_tiled_value_heads": True},
)
