"""Translates a GGUF file's RoPE keys into transformers' `rope_parameters`."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from stoker.checkpoint.gguf.file import GgufFile
from stoker.checkpoint.gguf.metadata import Metadata
from stoker.checkpoint.gguf.source import read_floats
from stoker.checkpoint.gguf.types import VECTOR_TYPES
from stoker.checkpoint.hub import is_on_hub

DIVISORS = "rope_freqs.weight"
_SCALING_KEYS = (
    "type",
    "factor",
    "original_context_length",
    "finetuned",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "yarn_truncate",
)


def rope_base(metadata: Metadata, head_dim: int, partial: bool = False) -> dict[str, Any]:
    """Returns RoPE's base and, if `partial`, the share of a head that rotates. Neither has a safe default."""
    theta = metadata.number("rope.freq_base")
    rotated = metadata.size("rope.dimension_count", None if partial else head_dim)
    if metadata.number("rope.freq_base_swa", theta) != theta:
        raise metadata.invalid("we cannot follow a rope.freq_base_swa that differs from rope.freq_base")
    if rotated % 2 or rotated > head_dim or (rotated < head_dim and not partial):
        raise metadata.invalid(f"rope.dimension_count is {rotated}, but a head has {head_dim} dimensions")
    return {"rope_theta": theta} | ({"partial_rotary_factor": rotated / head_dim} if partial else {})


def rope_divisors(file: GgufFile, pairs: int) -> Tensor | None:
    """Returns what the frequency of each pair is divided by, or None if that tensor is still on the hub."""
    tensor = file.tensors.get(DIVISORS)
    if tensor is None or tensor.shape != (pairs,) or tensor.type not in VECTOR_TYPES:
        raise file.metadata.invalid(f"it has no tensor {DIVISORS} of {pairs} floats, which its metadata needs")
    if is_on_hub(tensor.file.path):
        return None
    if not ((divisors := read_floats(tensor, 0, 1)) > 0).all():
        raise file.metadata.invalid(f"{DIVISORS} holds a divisor that is not positive")
    return divisors


def implied_yarn(metadata: Metadata) -> dict[str, Any]:
    """Supplies the scaling type for a family that is published only with YaRN. Some files have just its factor."""
    return {"rope.scaling.type": "yarn"} if metadata.setting("rope.scaling.factor", 0.0) else {}


def rope_scaling(metadata: Metadata, truncates: bool = True, own_keys: Collection[str] = ()) -> dict[str, Any]:
    """Returns the scaling parameters. Unknown keys under rope.scaling are refused, unless the caller reads them itself
    and lists them in `own_keys`.
    """
    prefix = f"{metadata.architecture}.rope.scaling."
    # A factor without a type is linear, and a factor of 0 is how files say that there is none.
    kind, factor = metadata.get(f"{prefix}type", str, "linear"), metadata.get(f"{prefix}factor", float, 0.0)
    if kind == "none" or (kind == "linear" and not factor):
        return {"rope_type": "default"}
    for key in metadata.values:
        if key.startswith(prefix) and key.removeprefix(prefix) not in (*_SCALING_KEYS, *own_keys):
            raise metadata.invalid(f"we cannot follow {key}")
    if kind not in ("linear", "yarn"):
        raise metadata.invalid(f"it asks for {kind!r} RoPE scaling, and we have linear and yarn")
    scaling = {"rope_type": kind, "factor": metadata.number("rope.scaling.factor")}
    if kind == "linear":
        return scaling
    return scaling | {
        "original_max_position_embeddings": metadata.size("rope.scaling.original_context_length"),
        "beta_fast": metadata.number("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": metadata.number("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": metadata.get(f"{prefix}yarn_truncate", bool, truncates),
    }
