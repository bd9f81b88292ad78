"""Dense Qwen3.5 saved without its vision tower, as it is in GGUF."""

from dataclasses import replace

from stoker.models import qwen3_next
from stoker.models.qwen3_5 import build, build_mtp

__all__ = ["GGUF", "build", "build_mtp"]

GGUF = replace(
    qwen3_next.GGUF,
    architecture="qwen35",
    is_dense=True,
    # The value heads are in the order that `qwen3_5_moe_text` describes.
    fields=lambda metadata: qwen3_next.delta_net_fields(metadata) | {"linear_tiled_value_heads": True},
    merged={
        **qwen3_next.GGUF.merged,
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    },
)
