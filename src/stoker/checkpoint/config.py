"""A model's config, with transformers' defaults and current key names."""

from itertools import product
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from stoker.checkpoint.locate import Location, read_json
from stoker.checkpoint.quantisation import Quantisation as Quantisation
from stoker.errors import StokerError

Config = Any  # a transformers config; each family has its own fields

_BUILT_AS = {"kimi_k2": "deepseek_v3"}  # which transformers does not know by name
_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")
_POSITIVE = (*_SIZES, "rms_norm_eps", "rope_theta")
_MOST = {"heads": 1 << 10, "head_dim": 1 << 12}  # by a key's end. Layers list their rows before they look at a tensor


def parse_config(path: Path, fields: dict[str, Any]) -> Config:
    try:
        config = AutoConfig.for_model(
            **fields | {"model_type": _BUILT_AS.get(fields["model_type"], fields["model_type"])}
        )
    except Exception as error:  # its validators share no base class
        raise StokerError(f"{path} is not a valid config: {' '.join(str(error).split())}") from None
    numbers = {key: getattr(config, key) for key in _POSITIVE if hasattr(config, key)}
    numbers |= {key: each for key, each in (getattr(config, "rope_parameters", None) or {}).items() if key in _POSITIVE}
    for key, number in numbers.items():
        if not isinstance(number, int | float) or not number > 0:
            raise StokerError(f"{path} is not a valid config: {key} is {number!r}.")
    for (key, number), (end, most) in product(vars(config).items(), _MOST.items()):
        if key.endswith(end) and isinstance(number, int) and number > most:
            raise StokerError(f"{path} is not a valid config: {key} is {number}, and the limit is {most}.")
    return config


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
