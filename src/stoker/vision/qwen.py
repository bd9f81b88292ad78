"""The tower of Qwen3.5, Qwen3.6, Ornith and Flash-Next. An image keeps its shape, at a token for 32 by 32 pixels."""

from functools import cached_property
from typing import Any

import numpy as np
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
        """Only resizes, as the processor would. Its other steps take NumPy as long as the whole tower takes a GPU."""
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side, areas = self.vision_config.patch_size * self.vision_config.spatial_merge_size, processor.size
        height, width = smart_resize(picture.height, picture.width, side, areas.shortest_edge, areas.longest_edge)
        rows, columns = height // side, width // side
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
        inputs = {
            "pixels": torch.from_numpy(np.array(picture.resize((width, height), processor.resample))),
            "scale": torch.tensor(processor.rescale_factor if processor.do_rescale else 1.0),
            "mean": torch.tensor(mean).view(-1, 1),
            "std": torch.tensor(std).view(-1, 1),
        }
        return Layout(self.filler.join(self.markers), [rows * columns], (rows, columns)), inputs

    def modules(self) -> nn.ModuleDict:
        return nn.ModuleDict({"visual": transformers.Qwen3_5MoeVisionModel(self.vision_config)})

    def embed(self, modules: nn.ModuleDict, inputs: Inputs) -> Tensor:
        """The tower takes an image as a still video, in patches. Those that merge into one token are adjacent."""
        config, (height, width, _) = self.vision_config, inputs["pixels"].shape
        size, merge = config.patch_size, config.spatial_merge_size
        cut = inputs["pixels"].view(-1, merge, size, width // (merge * size), merge, size, 3)
        patches = cut.permute(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, size * size)
        patches = ((patches * inputs["scale"] - inputs["mean"]) / inputs["std"]).to(next(modules.parameters()).dtype)
        frames = patches.repeat(1, 1, config.temporal_patch_size).flatten(1)
        grid = torch.tensor([[1, height // size, width // size]], device=frames.device)
        return modules["visual"](frames, grid_thw=grid).pooler_output

    @property
    def _max_tokens(self) -> int:
        return min(self.source.max_tokens or _DEFAULT_TOKENS, _PUBLISHED_TOKENS)

    @cached_property
    def vision_config(self) -> Any:
        fields = {key: value for key, value in self.source.config["vision_config"].items() if key != "model_type"}
        return transformers.Qwen3_5MoeVisionConfig(**fields, attn_implementation="sdpa")
