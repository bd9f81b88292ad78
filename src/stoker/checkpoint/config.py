"""Parses a model's config through transformers, which adds the defaults and renames outdated keys."""

from itertools import product
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from stoker.checkpoint.locate import Location, read_json
from stoker.checkpoint.quantisation import WEIGHT_TRANSFORM
from stoker.errors import StokerError

Config = Any  # a transformers config; each family has its own fields

_BUILT_AS = {"kimi_k2": "deepseek_v3"}  # model types that transformers does not know, and what they are built as
_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")
_POSITIVE = (*_SIZES, "rms_norm_eps", "rope_theta")
# Limits for keys with these endings. Layers build tables of these sizes before any tensor's shape can be checked.
_LIMITS = {"heads": 1 << 10, "head_dim": 1 << 12}
# Other engines, or a checkpoint's own code, apply these keys. Stoker does only if the family's config class has them.
_VARIANT_KEYS = {
    "alibi",
    "attention_chunk_size",
    "attn_logit_softcapping",
    "clip_qkv",
    "dual_chunk_attention_config",
    "final_logit_softcapping",
    "llama_4_scaling",
    "llama_4_scaling_beta",
    "logit_scale",
    "router_logit_softcapping",
    "use_alibi",
}


def parse_config(path: Path, fields: dict[str, Any]) -> Config:
    try:
        config = AutoConfig.for_model(
            **fields | {"model_type": _BUILT_AS.get(fields["model_type"], fields["model_type"])}
        )
    except Exception as error:  # transformers' validators raise errors with no common base class
        raise StokerError(f"{path} is not a valid config: {' '.join(str(error).split())}") from None
    numbers = {key: getattr(config, key) for key in _POSITIVE if hasattr(config, key)}
    rope = getattr(config, "rope_parameters", None) or {}
    numbers |= {key: value for key, value in rope.items() if key in _POSITIVE}
    for key, number in numbers.items():
        if not isinstance(number, int | float) or not number > 0:
            raise StokerError(f"{path} is not a valid config: {key} is {number!r}.")
    for (key, number), (ending, limit) in product(vars(config).items(), _LIMITS.items()):
        if key.endswith(ending) and isinstance(number, int) and number > limit:
            raise StokerError(f"{path} is not a valid config: {key} is {number}, and the limit is {limit}.")
    _refuse_unapplied_keys(path, fields | rope, config)
    return config


def _refuse_unapplied_keys(path: Path, fields: dict[str, Any], config: Config) -> None:
    """Refuses a variant of a family. transformers accepts any extra key, so it would load as the family itself."""
    for key, value in fields.items():
        is_variant = value and (key in _VARIANT_KEYS or WEIGHT_TRANSFORM.search(key)) and not hasattr(type(config), key)
        if is_variant or (key == "is_causal" and value is False):
            raise StokerError(
                f"{path} sets {key} to {value!r:.40}, which Stoker does not apply, so the answers would be wrong."
            )


def end_token_ids(location: Location, config: Config) -> set[int]:
    ids = _token_ids(location.config, config.eos_token_id)
    if location.folder and (path := location.folder / "generation_config.json").exists():
        ids |= _token_ids(path, read_json(path).get("eos_token_id"))
    return ids


def _token_ids(path: Path, value: object) -> set[int]:
    ids: list[Any] = [token for token in (value if isinstance(value, list) else [value]) if token is not None]
    if not all(isinstance(token, int) for token in ids):
        raise StokerError(f"{path} is not a valid config: eos_token_id is {value!r}, and not token ids.")
    return set(ids)
