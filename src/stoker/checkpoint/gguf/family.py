"""Describes how a model family is stored in GGUF, and lists the tensor names that all families share."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.gguf.file import GgufFile
from stoker.checkpoint.gguf.metadata import Metadata

GATE, UP, DOWN, GATE_UP = "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps", "ffn_gate_up_exps"
NGRAM_TABLE = "per_layer_token_embd"  # one layer reads this table, but its name has no "blk.N." prefix

_COMMON_TENSORS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_proj": GATE,
    "mlp.experts.up_proj": UP,
    "mlp.experts.down_proj": DOWN,
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.fc": "nextn.eh_proj",
    "mtp.norm": "nextn.shared_head_norm",
}
_MODULE = re.compile(r"(?:model\.layers\.(?P<layer>\d+)\.)?(?P<head>.+?)(?:\.(?P<expert>\d+)(?P<tail>\..+))?")


@dataclass(frozen=True)
class GgufName:
    prefix: str  # such as "blk.7."
    kind: str  # such as "attn_q"
    expert: int  # the expert's index, if the module's name has one, or else 0


@dataclass(frozen=True)
class GgufFamily:
    """A family's GGUF names and quirks. A tensor's "kind" is its GGUF name without the block, such as "attn_q".

    Metadata keys are given without the architecture's prefix.
    """

    architecture: str
    # Returns config fields that add to the common ones, or replace them.
    fields: Callable[[Metadata], dict[str, Any]] = lambda metadata: {}
    # Maps module names to kinds, beyond `_COMMON_TENSORS`. Names leave out the layer's prefix and the expert's index.
    # For a parameter that is neither a weight nor a bias, or that the file keeps elsewhere, both names include their
    # suffix.
    tensors: Mapping[str, str] = field(default_factory=dict)
    # For each kind, a function that turns a vector's stored values back into the published ones.
    conversions: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    # For each kind, a function that restores the published order of rows. Moving whole rows is safe for every type.
    row_orders: Mapping[str, Callable[[Tensor, Config], Tensor]] = field(default_factory=dict)
    partial_rope: bool = False  # whether only part of a head may rotate
    yarn_truncates: bool = True  # the default for whether YaRN's ramp starts and ends at whole pairs
    # Returns config fields that depend on which tensors the file has, or on what they hold.
    tensor_fields: Callable[[GgufFile], dict[str, Any]] = lambda file: {}
    # Suffixes of tensors that no layer asks for, and that are safe to ignore.
    spare: Collection[str] = ()
    # Maps the names of integer parameters to the metadata keys that hold them.
    constants: Mapping[str, str] = field(default_factory=dict)
    # Returns the published model's values for keys that a file may lack.
    implied_keys: Callable[[Metadata], Mapping[str, Any]] = lambda metadata: {}
    # Maps a kind that some files have to the dense matrices whose rows it concatenates.
    merged: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: {"attn_qkv": ("attn_q", "attn_k", "attn_v")})
    is_dense: bool = False  # a dense family and one with experts may share an architecture, as Llama and Mixtral do

    def knows(self, module: str) -> bool:
        _, key, _ = _parse(module)
        return key in self.tensors or key in _COMMON_TENSORS

    def name_of(self, module: str) -> GgufName:
        prefix, key, expert = _parse(module)
        kind = self.tensors.get(key) or _COMMON_TENSORS[key]
        return GgufName("" if kind == NGRAM_TABLE else prefix, kind, expert)

    def constant_key(self, name: str) -> str | None:
        return self.constants.get(_parse(name)[1])


def _parse(module: str) -> tuple[str, str, int]:
    match = _MODULE.fullmatch(module)
    assert match
    prefix = f"blk.{match['layer']}." if match["layer"] else ""
    return prefix, match["head"] + (match["tail"] or ""), int(match["expert"] or 0)


def layer_types(metadata: Metadata, kind: str, flags_key: str, period_key: str, period: int) -> list[str]:
    """Returns each layer's type: `kind` or full attention.

    The file may have a flag for each block, set for `kind`. Without flags, the last layer of each period is full.
    """
    key, layers = f"{metadata.architecture}.{flags_key}", metadata.layers
    if isinstance(metadata.values.get(key), list):
        flags = metadata.listed(flags_key, int, layers)
    else:
        flags = [(index + 1) % metadata.size(period_key, period) for index in range(layers)]
    return [kind if flag else "full_attention" for flag in flags]


def pairs_to_halves(rows: Tensor, config: Config) -> Tensor:
    """Reorders rows for RoPE. The two that rotate together are neighbours in the file, and half a head apart for us."""
    return rows.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
