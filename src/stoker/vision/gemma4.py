"""Gemma 4's tower. An image keeps its shape, and is scaled to a fixed budget of tokens."""

from functools import cached_property
from importlib import import_module
from typing import Any

import transformers
from PIL.Image import Image
from torch import Tensor, nn

from stoker.vision.tower import DecoderRules, Inputs, Layout, Tower

_BUDGETS = 70, 140, 280, 560, 1120  # those that the model was trained with
_DEFAULT_BUDGET = 280


class Gemma4Tower(Tower):
    model_types = "gemma4", "gemma4_text"
    prefixes = "vision_tower", "embed_vision"
    filler = "<|image|>"
    markers = "<|image>", "<image|>"

    @property
    def rules(self) -> DecoderRules:
        return DecoderRules(is_bidirectional=self.source.text_config.use_bidirectional_attention == "vision")

    def patches_at_once(self, tokens: int | None) -> int:
        return (tokens or self._max_tokens) * self.vision_config.pooling_kernel_size**2

    def processor(self) -> Any:
        config = self.vision_config
        settings = {"patch_size": config.patch_size, "pooling_kernel_size": config.pooling_kernel_size}
        if self.source.max_tokens:
            settings["max_soft_tokens"] = self._max_tokens
        return transformers.Gemma4ImageProcessorPil(**self.source.processor | settings)

    def prepare(self, processor: Any, picture: Image) -> tuple[Layout, Inputs]:
        """Cuts off the processor's padding, whose attention mask would grow with the square of the patches."""
        processed = processor([picture], return_tensors="pt")
        tokens = int(processed["num_soft_tokens_per_image"][0])
        patches = self.patches_at_once(tokens)
        inputs = {name: processed[name][:, :patches] for name in ("pixel_values", "image_position_ids")}
        return Layout(self.filler.join(self.markers), [tokens]), inputs

    def modules(self) -> nn.ModuleDict:
        classes = import_module("transformers.models.gemma4.modeling_gemma4")
        projection = classes.Gemma4MultimodalEmbedder(self.vision_config, self.source.text_config)
        return nn.ModuleDict(
            {"vision_tower": classes.Gemma4VisionModel(self.vision_config), "embed_vision": projection}
        )

    def embed(self, modules: nn.ModuleDict, inputs: Inputs) -> Tensor:
        encoded = modules["vision_tower"](inputs["pixel_values"], inputs["image_position_ids"])
        return modules["embed_vision"](encoded.last_hidden_state)

    @property
    def _max_tokens(self) -> int:
        if not (limit := self.source.max_tokens):
            return self.source.processor.get("max_soft_tokens") or _DEFAULT_BUDGET
        return max((each for each in _BUDGETS if each <= limit), default=_BUDGETS[0])

    @cached_property
    def vision_config(self) -> Any:
        return transformers.Gemma4VisionConfig(**self.source.config["vision_config"], attn_implementation="sdpa")
