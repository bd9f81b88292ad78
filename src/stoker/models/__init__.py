"""The model families. Each file is named after a `model_type`, and has a `build(config, weights)`.

A family that loads from GGUF also has a `GGUF`. A family whose tensors are published under several names also has a
`rename(name, config)`, which returns the names that `build` uses for a stored tensor. A family that is published with
an MTP head also has a `build_mtp(config, weights, model)`.
"""

import pkgutil
from collections.abc import Callable
from importlib import import_module

from stoker.checkpoint.config import Config
from stoker.checkpoint.gguf.family import GgufFamily
from stoker.checkpoint.gguf.metadata import Metadata
from stoker.checkpoint.weights import Weights
from stoker.errors import StokerError
from stoker.layers.decoder import Decoder
from stoker.layers.mtp import MtpHead

FAMILIES = tuple(module.name for module in pkgutil.iter_modules(__path__))
_NOT_MODELS = {"imatrix": "an importance matrix", "mmproj": "a vision or audio tower", "adapter": "a LoRA adapter"}


def builder_for(model_type: object) -> Callable[[Config, Weights], Decoder]:
    if model_type not in FAMILIES:
        raise StokerError(f"The config's model_type is {model_type!r}. Stoker runs {', '.join(FAMILIES)}.")
    return import_module(f"{__name__}.{model_type}").build


def mtp_builder_for(model_type: str) -> Callable[[Config, Weights, Decoder], MtpHead] | None:
    return getattr(import_module(f"{__name__}.{model_type}"), "build_mtp", None)


def renamer_for(model_type: str, config: Config) -> Callable[[str], list[str]]:
    rename = getattr(import_module(f"{__name__}.{model_type}"), "rename", None)
    return lambda name: rename(name, config) if rename else [name]


def gguf_family_for(metadata: Metadata) -> tuple[str, GgufFamily]:
    """Returns the `model_type` for a GGUF file's architecture, and that family's description of its GGUF files."""
    if (kind := metadata.get("general.type", str, "model")) in _NOT_MODELS:
        raise metadata.invalid(f"it is {_NOT_MODELS[kind]}")
    modules = {model_type: import_module(f"{__name__}.{model_type}") for model_type in FAMILIES}
    families: dict[str, GgufFamily] = {name: each.GGUF for name, each in modules.items() if hasattr(each, "GGUF")}
    architecture, known = metadata.architecture, dict.fromkeys(family.architecture for family in families.values())
    if architecture not in known:
        raise metadata.invalid(f"its architecture is {architecture!r}, and we have {', '.join(known)}")
    is_dense = not metadata.setting("expert_count", 0)
    alike = {family.architecture: (name, family) for name, family in families.items() if family.is_dense == is_dense}
    if architecture not in alike:
        kind = f"{architecture} model with{'out' * is_dense} experts"
        raise metadata.invalid(f"it is a {kind}, and of such models we have only {', '.join(alike)}")
    return alike[architecture]
