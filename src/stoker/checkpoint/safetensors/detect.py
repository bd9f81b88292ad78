"""Detects a module's quantisation scheme, and refuses what none would read correctly. Add new ones to `_SCHEMES`."""

import re
from pathlib import Path

from stoker.checkpoint.quantisation import WEIGHT_TRANSFORM, Settings
from stoker.checkpoint.safetensors import awq, fp8, gptq, mxfp4, nvfp4, packed, plain
from stoker.checkpoint.safetensors.scheme import ModuleTensors, Scheme
from stoker.errors import StokerError

_SCHEMES = nvfp4, mxfp4, fp8, packed, awq, gptq
_METHODS = "fp8", "mxfp4", "modelopt", "compressed-tensors", "awq", "gptq"
_LAYOUT_KEYS = {"awq": ("version", "format"), "gptq": ("checkpoint_format", "format")}
_LAYOUTS = "gemm", "gptq", "gptq_v2"
# Tensors that change what a weight means, so none may go unread. A module's others are biases or activation scales.
_AFFECTS_WEIGHT = re.compile(r"q?weight(?!_shape)|.*(quant|lora|transform|rotation)")


def check_settings(config_path: Path, settings: Settings) -> None:
    """Refuses unsupported settings that the tensors' names and shapes would not reveal."""

    def refuse(what: str) -> None:
        raise StokerError(f"{config_path} asks for {what}, which we cannot read. Pick a checkpoint in another format.")

    method = str(settings.get("quant_method") or "").lower()
    if method == "auto-round":  # `settings_of` has replaced the ones that we can read
        refuse(f"AutoRound's {settings.get('data_type', 'int')} weights packed as {settings.get('packing_format')}")
    if method and method not in _METHODS:
        refuse(f"the quant_method {method!r}")
    if method in _LAYOUT_KEYS and settings.get("bits", 4) != 4:
        refuse(f"{settings['bits']}-bit {method.upper()}")
    for key in _LAYOUT_KEYS.get(method, ()):
        if (layout := settings.get(key)) and str(layout).lower() not in _LAYOUTS:
            refuse(f"{method.upper()} in the {layout} layout")
    for key, value in settings.items():
        if value and (key == "is_marlin_format" or WEIGHT_TRANSFORM.search(key)):
            refuse(f"transformed weights ({key})")


def scheme_of(module: ModuleTensors) -> Scheme:
    scheme = next(filter(None, (candidate.scheme(module) for candidate in _SCHEMES)), None)
    if scheme is None and "weight" in module.entries:
        scheme = plain.scheme(module)
    used = {array.key for array in scheme.arrays} if scheme else set()
    for key, entry in module.entries.items():
        if key not in used and _AFFECTS_WEIGHT.match(key):
            raise entry.refusal("belongs to a format that we cannot read, or that the config does not name")
    if scheme is None:
        raise module.table.missing(f"{module.name}.weight")
    return scheme
