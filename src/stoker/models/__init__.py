"""One file per family, named after its `model_type`, with a `build(config, weights)`."""

import pkgutil
from collections.abc import Callable
from importlib import import_module

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Weights
from stoker.errors import StokerError
from stoker.layers.decoder import Decoder

FAMILIES = tuple(module.name for module in pkgutil.iter_modules(__path__))


def builder_for(model_type: object) -> Callable[[Config, Weights], Decoder]:
    if model_type not in FAMILIES:
        raise StokerError(f"The config's model_type is {model_type!r}. Stoker runs {', '.join(FAMILIES)}.")
    return import_module(f"{__name__}.{model_type}").build
