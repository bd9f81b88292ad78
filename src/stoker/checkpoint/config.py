"""A model's config, with transformers' defaults and current key names, and what it says of quantisation."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from stoker.checkpoint.locate import Location, read_json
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


@dataclass(frozen=True)
class Quantisation:
    format_name: str = "bf16"
    excluded: tuple[str, ...] = ()

    @classmethod
    def announced(cls, location: Location, config: Config) -> "Quantisation":
        """From the config, or from the file that ModelOpt leaves beside it."""
        block = getattr(config, "quantization_config", None)
        side = location.config.with_name(
            "hf_quant_config.json" if location.folder else f"{location.config.stem}.hf_quant_config.json"
        )
        if not block and side.exists():
            block = read_json(side).get("quantization")
        if not block:
            return cls()
        name = str(block.get("quant_algo") or block.get("format") or block.get("quant_method")).lower()
        excluded = (block.get(key) or () for key in ("modules_to_not_convert", "ignore", "exclude_modules"))
        return cls("nvfp4" if "nvfp4" in name else name, tuple(pattern for group in excluded for pattern in group))

    def covers(self, module: str) -> bool:
        """Exclusions mix names, globs and `re:` patterns."""
        return not any(
            re.match(pattern[3:], module) if pattern.startswith("re:") else fnmatchcase(f".{module}.", f"*.{pattern}.*")
            for pattern in self.excluded
        )
