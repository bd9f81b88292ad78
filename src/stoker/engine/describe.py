"""From a model's name to its blocks, with every shape checked and no matrix read."""

from dataclasses import dataclass

from stoker.chat.tokenizer import Tokenizer
from stoker.checkpoint.config import Config, Quantisation, end_token_ids, parse_config
from stoker.checkpoint.locate import Location, read_json
from stoker.checkpoint.random import RandomSource
from stoker.checkpoint.safetensors import SafetensorsSource
from stoker.checkpoint.source import TensorSource
from stoker.checkpoint.weights import Weights
from stoker.engine.options import Options
from stoker.hardware.device import Device
from stoker.layers.decoder import Decoder
from stoker.models import builder_for


@dataclass(frozen=True)
class Described:
    model: Decoder
    weights: Weights
    tokenizer: Tokenizer


def describe(name: str, options: Options, device: Device) -> Described:
    location = Location.find(name)
    fields = read_json(location.config)
    build_model = builder_for(fields.get("model_type"))
    config = parse_config(location.config, fields)
    location.fetch_small_files()
    tokenizer = Tokenizer(location.folder, config.vocab_size, end_token_ids(location, config), options.random_weights)
    weights = Weights(_source(location, config, options), device)
    return Described(build_model(config, weights), weights, tokenizer)


def _source(location: Location, config: Config, options: Options) -> TensorSource:
    if options.random_weights:
        return RandomSource(Quantisation.announced(location, config), options.random_format)
    return SafetensorsSource(location.weight_files())
