"""One file per family, named after its `model_type`, with a `build(config, weights)` and, for GGUF, a `GGUF`.

A family whose tensors are published under several names also has a `rename(name, config)`, which gives ours for each.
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

FAMILIES = tuple(module.name for module in pkgutil.iter_modules(__path__))


def builder_for(model_type: object) -> Callable[[Config, Weights], Decoder]:
    if model_type not in FAMILIES:
        raise StokerError(f"The config's model_type is {model_type!r}. Stoker runs {', '.join(FAMILIES)}.")
    return import_module(f"{__name__}.{model_type}").build


def renamer_for(model_type: str, config: Config) -> Callable[[str], list[str]]:
    rename = getattr(import_module(f"{__name__}.{model_type}"), "rename", None)
    return lambda name: rename(name, config) if rename else [name]


def gguf_family_for(metadata: Metadata) -> tuple[str, GgufFamily]:
    """The `model_type` of a GGUF file's architecture, and what that family knows of such files."""
    modules = {model_type: import_module(f"{__name__}.{model_type}") for model_type in FAMILIES}
    known = {each.GGUF.architecture: (name, each.GGUF) for name, each in modules.items() if hasattr(each, "GGUF")}
    if metadata.architecture not in known:
        raise metadata.invalid(f"its architecture is {metadata.architecture!r}, and we have {', '.join(known)}")
    return known[metadata.architecture]
