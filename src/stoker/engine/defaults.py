"""The sampling settings that a model's makers recommend."""

import logging
from typing import Any

from stoker.checkpoint.locate import read_json
from stoker.engine.describe import Described
from stoker.engine.sampling import Sampling
from stoker.errors import StokerError

log = logging.getLogger("stoker")

_GGUF_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def sampling_defaults(described: Described) -> dict[str, float]:
    """By `Sampling`'s names, which are also those of generation_config.json."""
    folder = described.location.folder
    stored: dict[str, Any] = {}
    if described.gguf:
        stored = {name: described.gguf.values.get(f"general.sampling.{key}") for name, key in _GGUF_KEYS.items()}
    elif folder and (path := folder / "generation_config.json").exists():
        stored = read_json(path)
    defaults = {name: stored[name] for name in _GGUF_KEYS if stored.get(name) is not None}
    try:
        Sampling(**defaults)
    except StokerError as error:
        log.warning("The model's own sampling settings are not used: %s", error)
        return {}
    return defaults
