"""Supplies the keys that older `deepseek2` files lack. DeepSeek-V3, Kimi and GLM-4.7-Flash share that architecture.

llama.cpp's converter did not always write the routing groups or YaRN's beta_fast, and these models disagree on both.
Each model is recognised by constants that every file has, and that fine-tuning and quantising leave alone.
"""

from typing import Any

from stoker.checkpoint.gguf.metadata import Metadata
from stoker.checkpoint.gguf.rope import implied_yarn

_BETA_FAST = "rope.scaling.yarn_beta_fast"
_NO_GROUPS = {"expert_group_count": 1, "expert_group_used_count": 1}


def implied_keys(metadata: Metadata) -> dict[str, Any]:
    """Returns the values in the model's published config. An unknown model's file must state its groups itself."""
    constants = round(metadata.number("expert_weights_scale"), 3), metadata.number("rope.freq_base")
    experts, factor = metadata.size("expert_count"), metadata.setting("rope.scaling.factor", 0.0)
    common = implied_yarn(metadata) | {"expert_weights_norm": True}
    if factor:
        common["rope.scaling.yarn_log_multiplier"] = 0.1
    if (constants, experts, factor) == ((2.5, 1e4), 256, 40):  # DeepSeek-V3, V3.1 and R1
        return common | {"expert_group_count": 8, "expert_group_used_count": 4}
    if (constants, experts, factor) == ((1.8, 1e6), 64, 0):  # GLM-4.7-Flash
        return common | _NO_GROUPS
    if constants != (2.827, 5e4):
        return implied_yarn(metadata)
    if factor == 32:  # the first Kimi K2
        return common | _NO_GROUPS | {_BETA_FAST: 1.0}
    if factor and not metadata.has(_BETA_FAST):
        raise metadata.invalid(f"it has no deepseek2.{_BETA_FAST}, which is 1 for Kimi K2 and 32 for K2.5")
    return common | _NO_GROUPS
