"""Gemma 4's tower. An image keeps its shape, and is scaled to a fixed budget of tokens."""

from functools import cached_property
from importlib import import_module
from typing import Any

import transformers
from torch import Tensor, nn

from stoker.vision.tower import DecoderRules, Layout, Tower

_BUDGETS = 70, 140, 280, 560, 1120  # those that the model was trained with


class Gemma4Tower(Tower):
    model_types = "gemma4", "gemma4_text"
    prefixes = "vision_tower", "embed_vision"
    filler = "<|image|>"
    markers = "<|image>", "<image|>"

    @property
    def rules(self) -> DecoderRules:
        return DecoderRules(is_bidirectional=self.source.text_config.use_bidirectional_attention == "vision")

    def processor(self) -> Any:
        settings = {"patch_size": self._config.patch_size, "pooling_kernel_size": self._config.pooling_kernel_size}
        if limit := self.source.max_tokens:
            settings["max_soft_tokens"] = max((each for each in _BUDGETS if each <= limit), default=_BUDGETS[0])
        return transformers.Gemma4ImageProcessorPil(**self.source.processor | settings)

    def layout(self, inputs: Any) -> Layout:
        return Layout(self.filler.join(self.markers), [int(inputs["num_soft_tokens_per_image"][0])])

    def modules(self) -> nn.ModuleDict:
        classes = import_module("transformers.models.gemma4.modeling_gemma4")
        projection = classes.Gemma4MultimodalEmbedder(self._config, self.source.text_config)
        return nn.ModuleDict({"vision_tower": classes.Gemma4VisionModel(self._config), "embed_vision": projection})

    def embed(self, modules: nn.ModuleDict, inputs: Any) -> Tensor:
        encoded = modules["vision_tower"](inputs["pixel_values"], inputs["image_position_ids"])
        return modules["embed_vision"](encoded.last_hidden_state)

    @cached_property
    def _config(self) -> Any:
        return transformers.Gemma4VisionConfig(**self.source.config["vision_config"], attn_implementation="sdpa")
