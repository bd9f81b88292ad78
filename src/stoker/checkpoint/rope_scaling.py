"""Replaces a config's RoPE scaling with the one that `--rope-scaling`, `--rope-scale` and `--yarn-orig-ctx` ask for."""

import copy
from typing import Any

from stoker.checkpoint.config import Config
from stoker.errors import StokerError

_UNSCALED_KEYS = "rope_theta", "partial_rotary_factor"


def with_rope_scaling(
    config: Config, kind: str | None, factor: float | None, original_context: int | None
) -> tuple[Config, dict[str, Any]]:
    """Returns the config that these flags make. Whatever they leave unset stays as the model has it.

    Also returns what has changed, for the fingerprint of saved context. That is empty if the flags repeat the config.
    """
    if kind is None and factor is None and original_context is None:
        return config, {}
    own = config.rope_parameters
    if "rope_theta" not in own:
        raise StokerError(f"The layers of {config.model_type} differ in their RoPE, so --rope-scaling cannot set it.")
    own_kind = own.get("rope_type", "default")
    kind = "default" if kind == "none" else kind or own_kind
    if kind == "default" and (factor or original_context):
        raise StokerError("--rope-scale and --yarn-orig-ctx need --rope-scaling yarn or linear. Qwen publishes yarn.")
    if original_context and kind != "yarn":
        raise StokerError(f"--yarn-orig-ctx is for --rope-scaling yarn, not {kind}.")

    rope = dict(own) if kind == own_kind else {key: own[key] for key in _UNSCALED_KEYS if key in own}
    context = original_context or own.get("original_max_position_embeddings") or config.max_position_embeddings
    rope["rope_type"] = kind
    if factor and factor != rope.get("factor"):
        rope["factor"] = float(factor)
        rope.pop("attention_factor", None)  # it was worked out for the model's own factor
    if kind != "default" and not rope.get("factor"):
        raise StokerError(f"--rope-scaling {kind} needs --rope-scale: how many times as long the context becomes.")
    if kind == "yarn":
        rope["original_max_position_embeddings"] = context
    if rope == own:
        return config, {}
    scaled = copy.deepcopy(config)
    scaled.rope_parameters, scaled.max_position_embeddings = rope, int(context * rope.get("factor", 1))
    return scaled, dict(sorted(rope.items()))
