"""Reads a tower from the `mmproj` file that llama.cpp's converter writes, under transformers' names."""

import copy
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.gguf.file import GgufFile
from stoker.checkpoint.gguf.metadata import Metadata
from stoker.checkpoint.gguf.source import read_floats
from stoker.checkpoint.gguf.types import MATRIX_TYPES, VECTOR_TYPES
from stoker.errors import StokerError
from stoker.vision.gemma4 import Gemma4Tower
from stoker.vision.qwen import QwenTower
from stoker.vision.tower import Tower, TowerSource

# Patterns for parts of transformers' names, and what each is in the file. They are applied in order.
_QWEN_NAMES = {
    r"visual\.blocks": "v.blk",
    r"visual\.patch_embed\.proj": "v.patch_embd",
    r"visual\.pos_embed": "v.position_embd",
    r"visual\.merger\.norm": "v.post_ln",
    r"visual\.merger\.linear_fc1": "mm.0",
    r"visual\.merger\.linear_fc2": "mm.2",
    r"norm(\d)": r"ln\1",
    r"attn\.qkv": "attn_qkv",
    r"attn\.proj": "attn_out",
    r"mlp\.linear_fc1": "ffn_up",
    r"mlp\.linear_fc2": "ffn_down",
}
_GEMMA_NAMES = {
    r"\.linear\.": ".",
    r"vision_tower\.encoder\.layers": "v.blk",
    r"vision_tower\.patch_embedder\.input_proj": "v.patch_embd",
    r"vision_tower\.patch_embedder\.position_embedding_table": "v.position_embd.weight",
    r"vision_tower": "v",
    r"embed_vision\.embedding_projection": "mm.input_projection",
    r"self_attn\.o_proj": "attn_out",
    r"self_attn\.(\w)_proj": r"attn_\1",
    r"self_attn\.(\w)_norm": r"attn_\1_norm",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
}


def tower_in_mmproj(path: Path, kind: type[Tower], model: Metadata, config: Config, max_tokens: int | None) -> Tower:
    """Refuses a tower that cannot be this model's. `model` and `config` are the language model's."""
    file = GgufFile.open(path)
    metadata, (projector, reader_class) = file.metadata, _READERS[kind]
    found = metadata.values.get("clip.vision.projector_type") or metadata.values.get("clip.projector_type")
    if found != projector or metadata.size("vision.projection_dim") != config.hidden_size:
        raise StokerError(f"{path} is not this model's vision tower: a {projector} for {config.hidden_size} columns.")
    if unknown := {each.type.name for each in file.tensors.values() if each.type not in (*MATRIX_TYPES, *VECTOR_TYPES)}:
        raise StokerError(f"{path} has tensors of type {min(unknown)}, which Stoker cannot read. Pick its F16 file.")
    reader = reader_class(file)
    fields = {
        "hidden_size": metadata.size("vision.embedding_length"),
        "intermediate_size": metadata.size("vision.feed_forward_length"),
        "patch_size": metadata.size("vision.patch_size"),
    }
    vision_config, text_config = fields | reader.vision_fields(), reader.completed(copy.copy(config), model)
    source = TowerSource(
        {"vision_config": vision_config}, text_config, reader.processor(), reader.read, max_tokens, file.parts
    )
    return kind(source)


class _Reader:
    names: Mapping[str, str]

    def __init__(self, file: GgufFile) -> None:
        self._file, self._metadata = file, file.metadata

    def vision_fields(self) -> dict[str, Any]:
        raise NotImplementedError

    def completed(self, config: Config, model: Metadata) -> Config:
        """Adds to the language model's config what only images need."""
        raise NotImplementedError

    def processor(self) -> dict[str, Any]:
        return {}

    def read(self, name: str, *shape: int) -> Tensor:
        for pattern, stored in self.names.items():
            name = re.sub(pattern, stored, name)
        values = self._stored(name)
        if values.squeeze().shape != tuple(size for size in shape if size != 1):
            raise StokerError(f"{self._metadata.path}: {name} is {list(values.shape)}, and should be {list(shape)}.")
        return values.reshape(shape)

    def _stored(self, name: str) -> Tensor:
        shape = self._shape(name)
        return read_floats(self._file.tensors[name], 0, math.prod(shape[:-1])).view(shape)

    def _shape(self, name: str) -> tuple[int, ...]:
        if name not in self._file.tensors:
            raise StokerError(f"{self._metadata.path} has no tensor {name}, which the vision tower needs.")
        return self._file.tensors[name].shape


class _QwenReader(_Reader):
    names = _QWEN_NAMES

    def vision_fields(self) -> dict[str, Any]:
        if self._file.has_kind("fc1.weight"):
            raise StokerError(f"{self._metadata.path} is Qwen3-VL's vision tower, which feeds several layers.")
        return {
            "depth": self._metadata.size("vision.block_count"),
            "num_heads": self._metadata.size("vision.attention.head_count"),
            "spatial_merge_size": self._metadata.size("vision.spatial_merge_size", 2),
            "out_hidden_size": self._metadata.size("vision.projection_dim"),
            "num_position_embeddings": self._shape("v.position_embd.weight")[0],
        }

    def completed(self, config: Config, model: Metadata) -> Config:
        sections = model.array(f"{model.architecture}.rope.dimension_sections", int, [])
        config.rope_parameters = config.rope_parameters | ({"mrope_section": sections[:3]} if sections else {})
        return config

    def processor(self) -> dict[str, Any]:
        return {key: self._metadata.array(f"clip.vision.{key}", float) for key in ("image_mean", "image_std")}

    def _stored(self, name: str) -> Tensor:
        if name == "v.patch_embd.weight":  # each of a patch's two frames has a tensor of its own
            return torch.stack([super()._stored(name), super()._stored(f"{name}.1")], 2)
        return super()._stored(name)


class _GemmaReader(_Reader):
    names = _GEMMA_NAMES

    def vision_fields(self) -> dict[str, Any]:
        heads, head_dim = (
            self._metadata.size("vision.attention.head_count"),
            self._shape("v.blk.0.attn_q_norm.weight")[0],
        )
        return {
            "num_hidden_layers": self._metadata.size("vision.block_count"),
            "num_attention_heads": heads,
            "num_key_value_heads": self._shape("v.blk.0.attn_k.weight")[0] // head_dim,
            "head_dim": head_dim,
            "position_embedding_size": self._shape("v.position_embd.weight")[1],
            "standardize": "v.std_bias" in self._file.tensors,
            "use_clipped_linears": "v.blk.0.attn_q.input_max" in self._file.tensors,
        }

    def completed(self, config: Config, model: Metadata) -> Config:
        config.use_bidirectional_attention = "vision"  # the file has no key for it, and the MoE model has it
        return config

    def _stored(self, name: str) -> Tensor:
        values = super()._stored(name)
        return values.permute(0, 2, 3, 1).flatten(1) if name == "v.patch_embd.weight" else values


_READERS: dict[type[Tower], tuple[str, type[_Reader]]] = {
    QwenTower: ("qwen3vl_merger", _QwenReader),
    Gemma4Tower: ("gemma4v", _GemmaReader),
}
