"""Reads RoPE's frequencies from a config."""

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from stoker.checkpoint.config import Config
from stoker.errors import StokerError
from stoker.kernels.ops import Rotary

_FIXED_SCALINGS = ("linear", "yarn", "llama3", "proportional")  # the others change with the sequence's length


def rotary_of(config: Config, dim: int, device: torch.device, kind: str | None = None) -> Rotary:
    """Returns the RoPE for heads of `dim` columns. `kind` names a set of parameters, where the config has several."""
    parameters = config.rope_parameters[kind] if kind else config.rope_parameters
    scaling = parameters.get("rope_type", "default")
    rotated = int(dim * (parameters.get("partial_rotary_factor") or 1))
    if rotated % 2 or not 0 < rotated <= dim:
        raise StokerError(
            f"The config's partial_rotary_factor rotates {rotated} of a head's {dim} columns, which cannot be."
        )
    if scaling == "default":
        frequencies, magnitude = 1 / parameters["rope_theta"] ** (torch.arange(0, rotated, 2).float() / rotated), 1.0
    elif scaling in _FIXED_SCALINGS:
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[scaling](config, layer_type=kind)
    else:
        raise StokerError(f"The config asks for {scaling!r} RoPE scaling; we have {', '.join(_FIXED_SCALINGS)}.")
    if divisors := getattr(config, "rope_divisors", None):  # from a GGUF file, which keeps Llama 3's scaling this way
        frequencies = frequencies / torch.tensor(divisors)
    return Rotary(frequencies.to(device), float(magnitude))
