"""The tower of Qwen3.5, Qwen3.6, Ornith and Flash-Next. An image keeps its shape, at a token for 32 by 32 pixels."""

from functools import cached_property
from typing import Any

import transformers
from torch import Tensor, nn

from stoker.vision.tower import DecoderRules, Layout, Tower

_MAX_TOKENS = 4096  # a 1440p screen takes 3,600. The published 16,384 would take the tower 16 times as long to attend
_PUBLISHED = {
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "size": {"shortest_edge": 65536, "longest_edge": 16777216},  # these are areas
}


class QwenTower(Tower):
    model_types = "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp", "qwen4_exp_text"
    prefixes = ("visual",)
    filler = "<|image_pad|>"
    markers = "<|vision_start|>", "<|vision_end|>"

    @property
    def rules(self) -> DecoderRules:
        text = self.source.text_config
        block = getattr(text, "indexer_compress_ratio", None) or 1
        return DecoderRules(tuple(text.rope_parameters.get("mrope_section", (11, 11, 10))), block - 1)

    def processor(self) -> Any:
        config = self._config
        shape = {
            "patch_size": config.patch_size,
            "temporal_patch_size": config.temporal_patch_size,
            "merge_size": config.spatial_merge_size,
        }
        processor = transformers.Qwen2VLImageProcessorPil(**_PUBLISHED | self.source.processor | shape)
        token_pixels = (config.patch_size * config.spatial_merge_size) ** 2
        size = processor.size
        size.longest_edge = min(size.longest_edge, (self.source.max_tokens or _MAX_TOKENS) * token_pixels)
        size.shortest_edge = min(size.shortest_edge, size.longest_edge)
        return processor

    def layout(self, inputs: Any) -> Layout:
        rows, columns = (inputs["image_grid_thw"][0, 1:] // self._config.spatial_merge_size).tolist()
        return Layout(self.filler.join(self.markers), [rows * columns], (rows, columns))

    def modules(self) -> nn.ModuleDict:
        return nn.ModuleDict({"visual": transformers.Qwen3_5MoeVisionModel(self._config)})

    def embed(self, modules: nn.ModuleDict, inputs: Any) -> Tensor:
        return modules["visual"](inputs["pixel_values"], grid_thw=inputs["image_grid_thw"]).pooler_output

    @cached_property
    def _config(self) -> Any:
        fields = {key: value for key, value in self.source.config["vision_config"].items() if key != "model_type"}
        return transformers.Qwen3_5MoeVisionConfig(**fields, attn_implementation="sdpa")
