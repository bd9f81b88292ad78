"""A model's config, with transformers' defaults and current key names."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig

from stoker.checkpoint.locate import Location, read_json
from stoker.checkpoint.quantisation import Quantisation as Quantisation
from stoker.errors import StokerError

Config = Any  # a transformers config; each family has its own fields

_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")


def parse_config(path: Path, fields: dict[str, Any]) -> Config:
    try:
        config = AutoConfig.for_model(**fields)
    except Exception as error:  # its validators share no base class
        raise StokerError(f"{path} is not a valid config: {' '.join(str(error).split())}") from None
    for key in _SIZES:
        if isinstance(size := getattr(config, key, None), int) and size < 1:
            raise StokerError(f"{path} is not a valid config: {key} is {size}.")
    return config


def end_token_ids(location: Location, config: Config) -> set[int]:
    values = [config.eos_token_id]
    if location.folder and (path := location.folder / "generation_config.json").exists():
        values.append(read_json(path).get("eos_token_id"))
    return {token for value in values for token in (value if isinstance(value, list) else [value]) if token is not None}
