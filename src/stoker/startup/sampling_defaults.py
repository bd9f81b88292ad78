"""The sampling settings that a model's makers recommend."""

import logging
import re
from typing import Any, NamedTuple

from stoker.checkpoint.gguf.metadata import Metadata
from stoker.checkpoint.locate import read_json
from stoker.errors import StokerError
from stoker.planning.describe import ModelDescription
from stoker.sampling import USUAL_REPEAT_LAST_N, Sampling

log = logging.getLogger("stoker")

_GGUF_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class _Published(NamedTuple):
    """The sampling settings on a model card, and how to recognise a GGUF file of that model."""

    model: str
    architectures: tuple[str, ...]
    settings: dict[str, float]
    name: str = ""  # a regex to search for in the file's name and its `general.name`
    experts: int | None = None


_QWEN3 = "qwen3", "qwen3moe", "qwen3next"
_QWEN3_INSTRUCT = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
# The first entry that matches is used. Where a model card has settings for several modes, these are for its default
# mode. Penalties that a card only suggests against loops are left out, as they are in its generation_config.json.
_PUBLISHED = (
    _Published("Flash-Next", ("qwen4exp",), {"temperature": 1.0, "top_k": 20, "top_p": 0.95}),
    _Published("Qwen3.5", ("qwen35", "qwen35moe"), {"temperature": 1.0, "top_k": 20, "top_p": 0.95}),
    _Published("Qwen3-Coder", ("qwen3moe",), _QWEN3_INSTRUCT | {"repetition_penalty": 1.05}, name="coder"),
    _Published("Qwen3 Instruct", _QWEN3, _QWEN3_INSTRUCT, name="instruct"),
    _Published("Qwen3", _QWEN3, {"temperature": 0.6, "top_k": 20, "top_p": 0.95}),
    _Published("DeepSeek-V4", ("deepseek4",), {"temperature": 1.0, "top_p": 1.0}),
    _Published("GLM-4.7-Flash", ("deepseek2",), {"temperature": 1.0, "top_p": 0.95}, experts=64),
    _Published("Kimi K2.5", ("deepseek2",), {"temperature": 1.0, "top_p": 0.95}, name=r"k2\.\d", experts=384),
    _Published("Kimi K2 Thinking", ("deepseek2",), {"temperature": 1.0}, name="thinking", experts=384),
    _Published("Kimi K2", ("deepseek2",), {"temperature": 0.6}, experts=384),
    _Published("DeepSeek-R1", ("deepseek2",), {"temperature": 0.6, "top_p": 0.95}),
    _Published("GLM-4.7", ("glm4moe",), {"temperature": 1.0, "top_p": 0.95}, name=r"4\.7"),
    _Published("GLM-4.6", ("glm4moe",), {"temperature": 1.0}),
    _Published("Gemma 4", ("gemma4",), {"temperature": 1.0, "top_k": 64, "top_p": 0.95}),
    _Published("gpt-oss", ("gpt-oss",), {"temperature": 1.0, "top_p": 1.0}),
)


def sampling_defaults(described: ModelDescription) -> dict[str, Any]:
    """Returns the recommended settings as keywords for `Sampling`. generation_config.json uses the same names."""
    folder, defaults = described.location.folder, {}
    if described.gguf:
        defaults = gguf_sampling_defaults(described.gguf)
    elif folder and (path := folder / "generation_config.json").exists():
        stored = read_json(path)
        defaults = {name: stored[name] for name in _GGUF_KEYS if stored.get(name) is not None}
    try:
        Sampling(**defaults)
    except StokerError as error:
        log.warning("The model's own sampling settings are not used: %s", error)
        return {}
    return defaults


def gguf_sampling_defaults(metadata: Metadata) -> dict[str, Any]:
    """Returns the file's own settings. Older converters wrote none, so it falls back to the model card's."""
    stored = {name: metadata.values.get(f"general.sampling.{key}") for name, key in _GGUF_KEYS.items()}
    if defaults := {name: value for name, value in stored.items() if value is not None}:
        if defaults.get("repetition_penalty", 1) != 1:  # in a GGUF file this is llama.cpp's penalty, which has a window
            defaults["repeat_last_n"] = metadata.values.get("general.sampling.penalty_last_n", USUAL_REPEAT_LAST_N)
        return defaults
    if not (published := next((card for card in _PUBLISHED if _matches(card, metadata)), None)):
        return {}
    listed = ", ".join(f"{name} {value}" for name, value in published.settings.items())
    log.info("The GGUF has no sampling settings, so those published for %s are used: %s.", published.model, listed)
    return dict(published.settings)


def _matches(published: _Published, metadata: Metadata) -> bool:
    name = f"{metadata.values.get('general.name', '')} {metadata.path.name}"
    return (
        metadata.architecture in published.architectures
        and published.experts in (None, metadata.setting("expert_count", 0))
        and re.search(published.name, name, re.IGNORECASE) is not None
    )
