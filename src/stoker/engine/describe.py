"""From a model's name to its blocks, with every shape checked and no matrix read."""

from dataclasses import dataclass

from stoker.chat.gguf_tokenizer import gguf_end_ids
from stoker.chat.tokenizer import Tokenizer
from stoker.checkpoint.config import Config, Quantisation, end_token_ids, parse_config
from stoker.checkpoint.gguf.config import gguf_config
from stoker.checkpoint.gguf.file import GgufFile
from stoker.checkpoint.gguf.source import GgufSource
from stoker.checkpoint.locate import Location, read_json
from stoker.checkpoint.random import RandomSource
from stoker.checkpoint.safetensors import SafetensorsSource
from stoker.checkpoint.source import TensorSource
from stoker.checkpoint.weights import Weights
from stoker.engine.options import Options
from stoker.hardware.device import Device
from stoker.layers.decoder import Decoder
from stoker.models import builder_for, gguf_family_for


@dataclass(frozen=True)
class Described:
    model: Decoder
    weights: Weights
    tokenizer: Tokenizer


def describe(name: str, options: Options, device: Device) -> Described:
    location = Location.find(name)
    if location.is_gguf:
        return _describe_gguf(GgufFile.open(location.config), options, device)
    fields = read_json(location.config)
    build_model = builder_for(fields.get("model_type"))
    config = parse_config(location.config, fields)
    location.fetch_small_files()
    tokenizer = Tokenizer(location.folder, config.vocab_size, end_token_ids(location, config), options.random_weights)
    weights = Weights(_source(location, config, options), device)
    return Described(build_model(config, weights), weights, tokenizer)


def _describe_gguf(file: GgufFile, options: Options, device: Device) -> Described:
    model_type, family = gguf_family_for(file.metadata)
    config = gguf_config(file, model_type, family)
    source = GgufSource(file, family, config)
    weights = Weights(RandomSource(Quantisation(), options.random_format) if options.random_weights else source, device)
    model = builder_for(model_type)(config, weights)
    if not options.random_weights:
        source.refuse_unused()
    tokenizer = Tokenizer(file.metadata, config.vocab_size, gguf_end_ids(file.metadata), options.random_weights)
    return Described(model, weights, tokenizer)


def _source(location: Location, config: Config, options: Options) -> TensorSource:
    if options.random_weights:
        return RandomSource(Quantisation.announced(location, config), options.random_format)
    return SafetensorsSource(location.weight_files())
