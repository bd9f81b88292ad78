"""SmolVLM's tower. An image is cut into square tiles, and a small copy of the whole follows them."""

import math
from functools import cached_property
from importlib import import_module
from typing import Any

import torch
import transformers
from PIL.Image import Image
from torch import Tensor, nn

from stoker.vision.tower import Inputs, Layout, Tower


class Idefics3Tower(Tower):
    model_types = ("idefics3",)
    prefixes = "vision_model", "connector"
    filler = "<image>"
    markers = ("<fake_token_around_image>",)
    absorbed = "(?<=User:) "

    @property
    def vision_config(self) -> Any:
        return self._config.vision_config

    def patches_at_once(self, tokens: int | None) -> int:
        """The tower takes one tile at a time."""
        return (self.vision_config.image_size // self.vision_config.patch_size) ** 2

    def processor(self) -> Any:
        edge = self.vision_config.image_size
        settings = {"max_image_size": {"longest_edge": edge}, "return_row_col_info": True}
        processor = transformers.Idefics3ImageProcessorPil(**self.source.processor | settings)
        if self.source.max_tokens:
            tiles_across = max(1, math.isqrt(max(0, self.source.max_tokens // self._tile_tokens - 1)))
            processor.size.longest_edge = min(processor.size.longest_edge, tiles_across * edge)
        return processor

    def prepare(self, processor: Any, picture: Image) -> tuple[Layout, Inputs]:
        processed = processor([picture], return_tensors="pt")
        layout = self._layout(int(processed["rows"][0][0]), int(processed["cols"][0][0]))
        return layout, {"tiles": processed["pixel_values"][0]}

    def _layout(self, rows: int, columns: int) -> Layout:
        [around] = self.markers
        lines = (
            "".join(f"{around}<row_{row + 1}_col_{column + 1}>{self.filler}" for column in range(columns))
            for row in range(rows)
        )
        tiles = "\n".join(lines) + "\n\n" if rows else ""
        return Layout(f"{tiles}{around}<global-img>{self.filler}{around}", [self._tile_tokens] * (rows * columns + 1))

    def modules(self) -> nn.ModuleDict:
        classes = import_module("transformers.models.idefics3.modeling_idefics3")
        encoder = classes.Idefics3VisionTransformer(self.vision_config)
        return nn.ModuleDict({"vision_model": encoder, "connector": classes.Idefics3Connector(self._config)})

    def embed(self, modules: nn.ModuleDict, inputs: Inputs) -> Tensor:
        encoded = (modules["vision_model"](tile[None]).last_hidden_state for tile in inputs["tiles"])
        return torch.cat([modules["connector"](tile)[0] for tile in encoded])

    @property
    def _tile_tokens(self) -> int:
        vision = self.vision_config
        return (vision.image_size // vision.patch_size // self._config.scale_factor) ** 2

    @cached_property
    def _config(self) -> Any:
        return transformers.Idefics3Config.from_dict(dict(self.source.config), attn_implementation="sdpa")
