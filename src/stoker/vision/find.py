"""Finds a model's vision tower. A model without one cannot see, which is no error."""

import logging
import math
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.gguf.metadata import Metadata
from stoker.checkpoint.gguf.mmproj_file import find_mmproj_file
from stoker.checkpoint.locate import Location, read_json
from stoker.checkpoint.safetensors import SafetensorsSource
from stoker.errors import StokerError
from stoker.formats import noise
from stoker.vision.gemma4 import Gemma4Tower
from stoker.vision.idefics3 import Idefics3Tower
from stoker.vision.mmproj import tower_in_mmproj
from stoker.vision.qwen import QwenTower
from stoker.vision.tower import Tower, TowerSource

log = logging.getLogger("stoker")

_KINDS: tuple[type[Tower], ...] = QwenTower, Gemma4Tower, Idefics3Tower
TOWERS = {model_type: kind for kind in _KINDS for model_type in kind.model_types}


def tower_in_safetensors(
    folder: Path, fields: dict[str, Any], text_config: Config, tensors: SafetensorsSource, max_tokens: int | None
) -> Tower | None:
    """`fields` is the whole of config.json."""
    if not (kind := TOWERS.get(fields["model_type"])) or not fields.get("vision_config"):
        return None
    root = "model." if tensors.has(f"model.{kind.prefixes[0]}.") else ""
    if not all(tensors.has(f"{root}{prefix}.") for prefix in kind.prefixes):
        return None
    if not all(tensors.is_unquantised(f"{root}{prefix}.") for prefix in kind.prefixes):
        log.warning("This checkpoint's vision tower is quantised, which Stoker cannot read. The model will not see.")
        return None

    def read(name: str, *shape: int) -> Tensor:
        return tensors.vector(root + name, *shape)

    return kind(TowerSource(fields, text_config, _processor_settings(folder), read, max_tokens))


def random_tower(folder: Path, fields: dict[str, Any], text_config: Config, max_tokens: int | None) -> Tower | None:
    """Returns the tower that config.json describes, with seeded weights that keep activations of order one."""
    if not (kind := TOWERS.get(fields["model_type"])) or not fields.get("vision_config"):
        return None

    def read(name: str, *shape: int) -> Tensor:
        if len(shape) < 2:
            return torch.full(shape, 0.0 if name.endswith("bias") else 1.0)
        std, seed = math.prod(shape[1:]) ** -0.5, zlib.crc32(name.encode())
        return noise.normal(math.prod(shape[:-1]), shape[-1], std, seed).float().reshape(shape)

    return kind(TowerSource(fields, text_config, _processor_settings(folder), read, max_tokens))


def tower_for_gguf(
    location: Location, model_type: str, model: Metadata, config: Config, mmproj: str | None, max_tokens: int | None
) -> Tower | None:
    """A file that the user has named as `mmproj` must fit. One that is only found may be left out."""
    kind = TOWERS.get(model_type)
    if mmproj:
        if not kind:
            raise StokerError(f"Stoker has no vision tower for {model_type} models. Leave out --mmproj.")
        return tower_in_mmproj(Path(mmproj.strip()).expanduser(), kind, model, config, max_tokens)
    if not kind or not (path := find_mmproj_file(location.config, location.repo)):
        return None
    try:
        return tower_in_mmproj(path, kind, model, config, max_tokens)
    except StokerError as error:
        log.warning("The model will not see. %s", error)
        return None


def _processor_settings(folder: Path) -> dict[str, Any]:
    """transformers 5 nests them in one file, and earlier versions gave them another to themselves."""
    nested, own = (
        read_json(path) if path.exists() else {}
        for path in (folder / "processor_config.json", folder / "preprocessor_config.json")
    )
    return nested.get("image_processor") or own
