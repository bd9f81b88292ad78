"""SmolVLM and Idefics3: a Llama with a vision tower."""

import re

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Weights
from stoker.layers.decoder import Decoder, require
from stoker.models import llama


def build(config: Config, weights: Weights) -> Decoder:
    require(config, model_type="llama")
    return llama.build(config, weights)


def rename(name: str, config: Config) -> list[str]:
    return [re.sub(r"^model\.text_model\.", "model.", name)]
