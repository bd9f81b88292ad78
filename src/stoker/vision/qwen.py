"""The tower of Qwen3.5, Qwen3.6, Ornith and Flash-Next. An image keeps its shape, at a token for 32 by 32 pixels."""

from functools import cached_property
from typing import Any

import torch
import transformers
from PIL.Image import Image
from torch import Tensor, nn

from stoker.vision.tower import DecoderRules, Inputs, Layout, Tower

_PUBLISHED_TOKENS = 16384
_DEFAULT_TOKENS = (
    4096  # a 1440p screen takes 3,600. The published limit would take the tower 16 times as long to attend
)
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

    def patches_at_once(self, tokens: int | None) -> int:
        return (tokens or self._max_tokens) * self.vision_config.spatial_merge_size**2

    def processor(self) -> Any:
        config = self.vision_config
        shape = {
            "patch_size": config.patch_size,
            "temporal_patch_size": config.temporal_patch_size,
            "merge_size": config.spatial_merge_size,
        }
        processor = transformers.Qwen2VLImageProcessorPil(**_PUBLISHED | self.source.processor | shape)
        token_pixels = (config.patch_size * config.spatial_merge_size) ** 2
        size = processor.size
        size.longest_edge = min(size.longest_edge, self._max_tokens * token_pixels)
        size.shortest_edge = min(size.shortest_edge, size.longest_edge)
        return processor

    def prepare(self, processor: Any, picture: Image) -> tuple[Layout, Inputs]:
        """The pixels stay bytes, of one frame. `embed` normalises and repeats them, which NumPy does slowly."""
        processed = processor(
            [picture], do_rescale=False, do_normalize=False, temporal_patch_size=1, return_tensors="pt"
        )
        grid = processed["image_grid_thw"]
        rows, columns = (grid[0, 1:] // self.vision_config.spatial_merge_size).tolist()
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
        inputs = {
            "pixels": torch.from_numpy(processed["pixel_values"].numpy().astype("uint8")),
            "grid": grid,
            "scale": torch.tensor(processor.rescale_factor if processor.do_rescale else 1.0),
            "mean": torch.tensor(mean).view(-1, 1),
            "std": torch.tensor(std).view(-1, 1),
        }
        return Layout(self.filler.join(self.markers), [rows * columns], (rows, columns)), inputs

    def modules(self) -> nn.ModuleDict:
        return nn.ModuleDict({"visual": transformers.Qwen3_5MoeVisionModel(self.vision_config)})

    def embed(self, modules: nn.ModuleDict, inputs: Inputs) -> Tensor:
        pixels = inputs["pixels"].unflatten(1, (3, -1))  # [patches, colours, the rest]
        pixels = ((pixels * inputs["scale"] - inputs["mean"]) / inputs["std"]).to(next(modules.parameters()).dtype)
        frames = pixels.repeat(
            1, 1, self.vision_config.temporal_patch_size
        )  # the tower takes an image as a still video
        return modules["visual"](frames.flatten(1), grid_thw=inputs["grid"]).pooler_output

    @property
    def _max_tokens(self) -> int:
        return min(self.source.max_tokens or _DEFAULT_TOKENS, _PUBLISHED_TOKENS)

    @cached_property
    def vision_config(self) -> Any:
        fields = {key: value for key, value in self.source.config["vision_config"].items() if key != "model_type"}
        return transformers.Qwen3_5MoeVisionConfig(**fields, attn_implementation="sdpa")
